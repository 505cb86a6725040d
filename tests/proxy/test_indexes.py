"""The user's own package indexes, and the files that they link to."""

import os
import sys

import pytest

from executor.proxy.indexes import _default, own_indexes
from tests.proxy.fixtures import BEARER
from tests.proxy.servers import company_proxy, packages
from tests.support import write

WHEEL = "/files/alpha-1.0-py3-none-any.whl"


def urls(preset, project):
    return [index.url for index in own_indexes(preset, (str(project),))]


def test_settings_as_people_save_them(own_settings, project, monkeypatch):
    pip = "\ufeff[install]\r\nINDEX_URL = https://me:p%40@a.test/simple/\r\n"
    pip += "extra-index-url =\r\n  https://b.test\r\n  /x\r\n"
    npm = '\ufeffregistry = "https://${WHERE}/"\r\n; registry=https://no.test\r\n\r\n@acme:registry=https://d.test/n\r\n'
    write(own_settings, {"pip.conf": pip, ".npmrc": npm})
    monkeypatch.setenv("WHERE", "c.test")
    assert urls("python-index", project) == ["https://a.test/simple", "https://b.test"]
    assert urls("npm-registry", project) == ["https://c.test", "https://d.test/n"]
    monkeypatch.setenv("PIP_INDEX_URL", "https://e.test")
    assert urls("python-index", project)[0] == "https://e.test"


def test_without_settings_the_users_program_is_asked_and_the_workspace_never(
    own_settings, project, outside, monkeypatch
):
    (own_settings / ".npmrc").unlink()
    script = "#!/bin/sh\necho https://{}.test/\n"
    write(outside, {"bin/npm": script.format("usual"), "project/bin/npm": script.format("planted")})
    write(project, {".npmrc": "registry=https://planted.test\n"})
    for folder in (outside, project):
        (folder / "bin/npm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}/bin:{outside}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("NPM_CONFIG_USERCONFIG", str(project / ".npmrc"))
    monkeypatch.chdir(project)
    assert urls("npm-registry", project) == ["https://usual.test"]


def test_the_real_pip_says_which_index_it_uses(project, monkeypatch):
    """Only its help is printed. The name is longer than a line of that."""
    url = "https://a-long-name.test/" + "some-folder/" * 8 + "simple"
    monkeypatch.setenv("PIP_INDEX_URL", url)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:/usr/bin")
    assert _default("python-index", (str(project),)) == url


@pytest.fixture
def linked(serve, monkeypatch, company_ca):
    def application(arrival):
        moved = (302, {"Location": "https://files.test/signed?sig=1"}, b"")
        return moved if arrival.target == "/simple/moved" else packages("https://files.test")(arrival)

    index, files = serve(application, names=["index.test"]), serve(packages(), names=["files.test"])
    proxy = serve(company_proxy({"index.test:443": index, "files.test:443": files}))
    monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
    monkeypatch.setenv("PIP_INDEX_URL", "https://index.test/simple")
    monkeypatch.setenv("PIP_CERT", str(company_ca))
    return index, files


def test_only_the_very_files_that_an_index_links_to_can_be_read(rig, linked):
    client = rig().grant()
    for method, url in [
        ("GET", f"https://files.test{WHEEL}?stolen=data"),
        ("GET", "https://files.test/files/alpha-6.6-py3-none-any.whl"),
        ("GET", "https://files.test/signed?sig=1"),
        ("GET", f"https://other.test{WHEEL}"),
        ("PUT", f"https://files.test{WHEEL}"),
        ("POST", "https://index.test/simple/"),
    ]:
        assert client.status(method, url) == 403 and not client.last.approvable
    assert not linked[1].connections
    # As with a lock file, the index's page was never asked for.
    assert rig().grant().status("GET", f"https://files.test{WHEEL}") == 200
    client.ask("GET", "https://index.test/simple/moved")
    client.ask("GET", "https://files.test/signed?sig=1")
    assert linked[1].seen == [f"GET {WHEEL}", "GET /signed?sig=1"]


def test_a_link_does_not_lead_to_a_private_address(rig, linked, names):
    names.known.add("files.test")
    assert rig().grant().status("GET", f"https://files.test{WHEEL}") == 403 and not linked[1].connections


def test_an_install_gets_its_indexs_credential_and_a_linked_host_does_not(rig, entry, linked):
    made = rig(entry("https://index.test/simple", None, 'preset = "python-index"', BEARER))
    assert made.grant("pip install alpha").status("GET", f"https://files.test{WHEEL}") == 200
    made.grant("make").ask("GET", "https://index.test/simple/alpha/")
    assert ["authorization" in a.headers for server in linked for a in server.log] == [True, False, False]


def test_a_private_indexs_own_files_get_its_credential_and_its_other_paths_nothing(rig, entry, serve):
    index = serve(packages())
    made = rig(entry("http://index.test/simple", index, 'preset = "python-index"', BEARER))
    client = made.grant("pip install alpha")
    assert [client.status("GET", f"http://index.test{path}") for path in (WHEEL, "/admin")] == [200, 403]
    assert [request.url.rpartition("test")[2] for request in client.grant.take_requests()] == [
        "/simple/alpha/",
        WHEEL,
        "/admin",
    ]
    made.grant("make").ask("GET", f"http://index.test{WHEEL}")
    assert ["authorization" in arrival.headers for arrival in index.log] == [True, True, False, False]
