"""Which registries the user's settings list, and what can be read at each."""

import pytest

from executor.policy.network import INDEX_PRESETS
from executor.proxy import registries
from executor.proxy.indexes import own_indexes
from tests.clients.registries import crates, site
from tests.proxy.fixtures import BEARER
from tests.proxy.servers import TOKEN
from tests.support import write

# The fixtures replace it.
HAS = registries._has
MAVEN = """\
\ufeff
<settings xmlns="http://maven.apache.org/SETTINGS/1.2.0">
  <servers><server><password>hunter2</password></server></servers>
  <mirrors><mirror><mirrorOf>*</mirrorOf><url> https://me:hunter2@maven.test/all/ </url></mirror></mirrors>
  <profiles><profile><repositories><repository><url>https://maven.test/team</url></repository>
  <repository><url>file:///repository</url></repository></repositories></profile></profiles>
</settings>
"""
CONDA = """\
channel_alias: https://conda.test/t/hunter2  # https://comment.test
channels:
  - team
# - old

  - https://other.test/t/hunter2/channel
  - defaults
default_channels: [https://conda.test/main]
"""
SETTINGS = {
    ".cargo/config.toml": '[source.crates-io]\nreplace-with = "m"\n[source.m]\nregistry = "sparse+https://cargo.test/i/"',
    ".config/go/env": "GOPROXY=https://me:hunter2@go.test|go2.test,direct,https://never.test\nGOSUMDB=off\n",
    ".m2/settings.xml": MAVEN,
    ".condarc": CONDA,
    ".config/uv/uv.toml": '[[index]]\nurl = "https://me:hunter2@uv.test/simple"\n',
    ".yarnrc.yml": 'npmRegistryServer: "https://yarn.test"\nnpmScopes:\n  a:\n    npmRegistryServer: https://a.test\n',
}


def listed(project):
    return {index.url for preset in INDEX_PRESETS for index in own_indexes(preset, (str(project),))}


@pytest.fixture
def installed(monkeypatch):
    def install(*programs):
        monkeypatch.setattr(registries, "_has", HAS)
        monkeypatch.setattr(registries, "host_program", lambda name, workspace: name in programs)

    return install


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_mirrors_stand_in_for_public_registries_and_lose_their_logins(
    own_settings, project, installed, newline
):
    installed("cargo", "go", "mvn", "conda")
    write(own_settings, {name: text.replace("\n", newline) for name, text in SETTINGS.items()})
    assert listed(project) == {
        *("https://cargo.test/i", "https://go.test", "https://go2.test", "https://uv.test/simple"),
        *("https://maven.test/all", "https://maven.test/team", "https://yarn.test", "https://a.test"),
        *(f"https://conda.test{path}" for path in ("", "/team", "/conda-forge", "/bioconda", "/main")),
        "https://other.test/channel",
    }


def test_a_public_registry_is_listed_only_with_its_program(project, installed):
    installed()
    assert listed(project) == set()
    installed("go")
    assert listed(project) == {"https://proxy.golang.org", "https://sum.golang.org"}


def test_settings_in_the_workspace_list_nothing(project, own_settings, monkeypatch):
    write(project, SETTINGS)
    for name, path in {"CARGO_HOME": ".cargo", "GOENV": ".config/go/env", "CONDARC": ".condarc"}.items():
        monkeypatch.setenv(name, str(project / path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project / ".config"))
    for name in (".m2", ".yarnrc.yml"):
        (own_settings / name).symlink_to(project / name)
    assert listed(project) == set()


@pytest.mark.parametrize("text", ["<<[[\0", "source = 1\nindex = 2\npip = 3\nhttp = 4", "channels:\n"])
def test_broken_settings_stop_nothing(own_settings, project, text):
    write(own_settings, dict.fromkeys(SETTINGS, text))
    assert not any(".test" in url for url in listed(project))


def test_only_crates_can_be_read_where_a_registry_keeps_them(rig, entry, serve):
    server = serve(site(crates("cargo.test/index", "cargo.test/dl")), names=["cargo.test"])
    made = rig(entry("https://cargo.test/index", server, 'preset = "cargo-registry"', BEARER))
    client = made.grant("cargo fetch")
    assert client.status("GET", "https://cargo.test/dl/greet/1.0.0/download") == 200
    assert server.log[-1].headers["authorization"] == TOKEN
    for method, url in [
        ("GET", "https://cargo.test/dl/greet/1.0.0/download?data=1"),
        ("GET", "https://cargo.test/dl/../1.0.0/download"),
        ("GET", "https://cargo.test/admin/greet/1.0.0/download"),
        ("GET", "https://other.test/dl/greet/1.0.0/download"),
        ("PUT", "https://cargo.test/dl/greet/1.0.0/download"),
    ]:
        assert client.status(method, url) == 403
    assert server.seen == ["GET /index/config.json", "GET /dl/greet/1.0.0/download"]


def test_a_download_address_with_a_marker_in_its_host_leads_nowhere(rig, entry, serve):
    server = serve(
        site({"cargo.test/config.json": {"dl": "https://{crate}.test/{version}"}}), names=["cargo.test"]
    )
    client = rig(entry("https://cargo.test", server, 'preset = "cargo-registry"')).grant("cargo fetch")
    assert client.status("GET", "https://chosen.test/1.0.0") == 403 and client.last.unlisted
