"""Real package managers install from stand-ins for their public registries.

The stand-ins are on loopback, behind a company proxy that knows no other name.
"""

import pytest

from tests.clients import registries
from tests.clients.conftest import CLIENTS
from tests.proxy.servers import company_proxy, packages
from tests.support import ok, told, write

POM = """\
<project><modelVersion>4.0.0</modelVersion><artifactId>app</artifactId><packaging>pom</packaging>
<parent><groupId>com.example</groupId><artifactId>base</artifactId><version>1</version><relativePath/></parent>
</project>
"""
GRADLE = """\
repositories { mavenCentral(); gradlePluginPortal() }
configurations { used }
dependencies { used 'com.example:greet:1', 'com.example:plugin:1' }
println configurations.used.files*.name.sort()
"""


@pytest.fixture
def behind(serve, monkeypatch, company_ca, client_box):
    """Gives a sandbox of the shipped policy, and the server that has these pages."""

    def open_(pages, settings=""):
        hosts = sorted({url.partition("/")[0] for url in pages})
        server = serve(registries.site(pages), names=hosts)
        proxy = serve(company_proxy({f"{host}:443": server for host in hosts}))
        monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
        monkeypatch.setattr("executor.proxy.registries._has", lambda roots, *names: True)
        return client_box(f'[profiles.networked]\nca_file = "{company_ca}"\n{settings}'), server

    return open_


def installed(box, command):
    result = box.run(command, timeout=240)
    assert result.exit_code == 0, result.stderr + told(result)
    assert [request for request in result.requests if not request.allowed] == []
    return result.stdout


def test_cargo(behind, project, monkeypatch):
    manifest = '[package]\nname = "app"\nversion = "1.0.0"\nedition = "2021"\n[dependencies]\ngreet = "1"\n'
    manifest += 'other = { package = "greet", version = "1", registry = "team" }\n'
    write(project, {"Cargo.toml": manifest, "src/lib.rs": "pub const N: u8 = greet::N + other::N;"})
    monkeypatch.setenv("CARGO_REGISTRIES_TEAM_INDEX", "sparse+https://team.test/index/")
    box, server = behind(registries.crates() | registries.crates("team.test/index", "files.test/dl"))
    installed(box, "cargo check")
    assert {"GET /crates/greet/1.0.0/download", "GET /dl/greet/1.0.0/download"} <= set(server.seen)


def test_go(behind, project):
    main = 'package app\nimport "example.com/greet"\nconst N = greet.N\n'
    write(project, {"go.mod": "module example.com/app\ngo 1.21\n", "app.go": main})
    box, server = behind(registries.go_modules())
    installed(box, "GOFLAGS=-modcacherw GONOSUMDB=example.com go mod tidy && go build ./...")
    assert any("Signature" in line for line in server.seen)


def test_maven(behind, project):
    write(project, {"pom.xml": POM})
    box, server = behind(registries.maven_artifacts())
    installed(box, "mvn --batch-mode --quiet validate")
    assert "GET /maven2/com/example/base/1/base-1.pom" in server.seen


def test_gradle(behind, project):
    write(project, {"build.gradle": GRADLE, "settings.gradle": ""})
    box, _ = behind(registries.maven_artifacts())
    assert "[greet-1.jar, plugin-1.jar]" in installed(box, "gradle --quiet --no-daemon help")


@pytest.mark.parametrize("client", ["pnpm", "yarn", "berry"])
@pytest.mark.parametrize("named_by", ["default", "policy"])
def test_npms_kin(behind, project, own_settings, client, named_by):
    write(
        project, {"package.json": "{}", ".yarnrc.yml": "nodeLinker: node-modules\nenableTelemetry: false\n"}
    )
    write(own_settings, {".npmrc": "registry=https://registry.npmjs.org/\n"})
    if named_by == "policy":
        listed = '[[profiles.networked.hosts]]\nurl = "https://team.test/npm"\npreset = "npm-registry"\n'
        box, _ = behind(registries.npm_packages("team.test/npm"), listed)
    else:
        box, _ = behind(registries.npm_packages("registry.npmjs.org", "registry.yarnpkg.com"))
    assert installed(box, f"{client} add greet >&2 && node -p 'require(\"greet\")'") == "42\n"


def test_uv_uses_its_own_index(client_box, serve, monkeypatch, company_ca, project):
    index = serve(packages(), names=["uv.test"])
    proxy = serve(company_proxy({"uv.test:443": index}))
    monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
    monkeypatch.setenv("PIP_INDEX_URL", "https://pip.test/simple")
    monkeypatch.setenv("UV_DEFAULT_INDEX", "https://me:hunter2@uv.test/simple")
    write(project, {"pyproject.toml": '[project]\nname = "app"\nversion = "1"\n'})
    box = client_box(f'[profiles.networked]\nca_file = "{company_ca}"\n')
    assert "hunter2" not in installed(
        box, "uv add --python /usr/bin/python3 alpha && uv run python -c 'import alpha' && env"
    )
    assert "https://uv.test/files/alpha" in (project / "uv.lock").read_text()


@pytest.mark.parametrize("client", ["conda", "micromamba"])
def test_conda(behind, project, client):
    box, _ = behind(registries.conda_packages())
    installed(
        box,
        f"{client} create --yes --prefix ./env --override-channels -c conda-forge greet",
    )
    assert (project / "env/share/greet").read_text() == "7"


JAVA = """\
import java.net.*;
import java.net.http.*;
public class Get {
    public static void main(String[] words) throws Exception {
        var direct = HttpClient.newBuilder().proxy(HttpClient.Builder.NO_PROXY).build();
        var request = HttpRequest.newBuilder(URI.create(words[0])).build();
        System.out.println(direct.send(request, HttpResponse.BodyHandlers.ofString()).body());
        System.out.println(new String(URI.create(words[0]).toURL().openStream().readAllBytes()));
        System.out.println(System.getProperty("own"));
    }
}
"""
AIOHTTP = """\
import aiohttp, asyncio, sys
async def main():
    async with aiohttp.ClientSession() as session, session.get(sys.argv[1]) as response:
        print(await response.text())
asyncio.run(main())
"""


def test_clients_that_ignore_proxy_variables(client_box, serve, entry, project):
    api, url = serve(names=["eu.api.test"]), "https://eu.api.test:8443/"
    fetch = "fetch(process.argv[2]).then(answer => answer.text()).then(console.log)"
    write(project, {"Get.java": JAVA, "get.py": AIOHTTP, "get.js": fetch})
    box = client_box(entry("https://*.api.test:8443", api))
    assert ok(box, f"NODE_USE_ENV_PROXY= node get.js {url}") == "fine\n"
    assert ok(box, f"{CLIENTS}/bin/python get.py {url}") == "fine\n"
    ok(box, "export JAVA_TOOL_OPTIONS=-Down=kept")
    assert ok(box, f"java Get.java {url}") == "fine\nfine\nkept\n"
    assert "executor policy allow https://other.test" in told(box.run("node get.js https://other.test/"))
