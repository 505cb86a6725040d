"""One small project for each toolchain. The terminal fills the cache, and the sandbox then works with no network."""

import hashlib
import json
import os
import shutil
import sys
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.contracts.test_projects import wheel
from tests.support import git, ok, repository, snapshot
from tests.tools.homes import SECRET, home, in_terminal, lay, on_path, readable_secrets, tarball, way

__all__ = ["home", "on_path", "way"]
pytestmark = pytest.mark.local

# Read before a fixture moves the home folder.
CONDA = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "contained-executor/toolchains/bin"
CARGO = shutil.which("cargo")
RUSTUP_HOME = os.environ.get("RUSTUP_HOME") or str(Path.home() / ".rustup")


@contextmanager
def serving(folder):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def uv(home, site, url, on_path, monkeypatch):
    (home / ".local/bin").mkdir()
    shutil.copy(Path(sys.executable).with_name("uv"), home / ".local/bin")
    on_path(home / ".local/bin")
    (site / "simple/greet").mkdir(parents=True)
    wheel(site / "simple/greet", "greet")
    lay(home, {".config/uv/uv.toml": f'[[index]]\nurl = "{url}/simple"\ndefault = true\n'})
    files = {
        "pyproject.toml": '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.8"\ndependencies = ["greet"]'
    }
    return files, "uv sync -q", "uv run -q greet"


def npm_registry(home, site, url):
    package = tarball(
        "package",
        {"package.json": '{"name": "greet", "version": "1.0.0"}', "index.js": "console.log('greet')"},
    )
    version = {"name": "greet", "version": "1.0.0"}
    version["dist"] = {"tarball": f"{url}/greet.tgz", "shasum": hashlib.sha1(package).hexdigest()}
    listing = {"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    lay(site, {"greet.tgz": package, "greet": json.dumps(listing)})
    lay(
        home,
        {
            ".npmrc": f"registry={url}/\n//npm.example.com/:_authToken={SECRET}\naudit=false\nupdate-notifier=false\n"
        },
    )
    scripts = {"test": "node -r greet -e 0"}
    return {"package.json": json.dumps({"name": "app", "scripts": scripts, "dependencies": {"greet": "1"}})}


def npm(home, site, url, on_path, monkeypatch):
    return npm_registry(home, site, url), "npm install --silent", "npm test --silent"


def pnpm(home, site, url, on_path, monkeypatch):
    on_path(CONDA)
    return npm_registry(home, site, url), "pnpm install --silent", "pnpm --silent test"


def cargo(home, site, url, on_path, monkeypatch):
    on_path(os.path.dirname(CARGO))
    monkeypatch.setenv("RUSTUP_HOME", RUSTUP_HOME)
    manifest = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    crate = tarball(
        "greet-1.0.0", {"Cargo.toml": manifest.format("greet"), "src/lib.rs": 'pub const N: &str = "greet";'}
    )
    entry = {
        "name": "greet",
        "vers": "1.0.0",
        "deps": [],
        "features": {},
        "cksum": hashlib.sha256(crate).hexdigest(),
    }
    lay(
        site,
        {
            "config.json": json.dumps({"dl": url}),
            "gr/ee/greet": json.dumps(entry),
            "greet/1.0.0/download": crate,
        },
    )
    mirror = f'[registries.team]\nindex = "sparse+{url}/"\n[source.crates-io]\nreplace-with = "team"\n'
    lay(home, {".cargo/config.toml": f'{mirror}[registry]\ntoken = "{SECRET}"\n'})
    files = {
        "Cargo.toml": manifest.format("app") + '[dependencies]\ngreet = "1"\n',
        "src/main.rs": 'fn main() { println!("{}", greet::N) }',
    }
    return files, "cargo fetch -q", "cargo run -q"


def go(home, site, url, on_path, monkeypatch):
    on_path(CONDA)
    module, versions = "module example.com/greet\n", site / "example.com/greet/@v"
    lay(versions, {"v1.0.0.info": '{"Version": "v1.0.0"}', "v1.0.0.mod": module})
    with zipfile.ZipFile(versions / "v1.0.0.zip", "w") as archive:
        archive.writestr("example.com/greet@v1.0.0/go.mod", module)
        archive.writestr("example.com/greet@v1.0.0/greet.go", 'package greet\nconst N = "greet"\n')
    lay(home, {".config/go/env": f"GOPROXY={url}\nGOSUMDB=off\nGOTOOLCHAIN=local\n"})
    in_terminal(home, "go telemetry off")
    files = {
        "go.mod": "module example.com/app\n\ngo 1.18\n\nrequire example.com/greet v1.0.0\n",
        "app.go": 'package app\nimport "example.com/greet"\nconst N = greet.N\n',
    }
    return files, "go mod tidy", "go build ./... && go list -f '{{.Name}}' example.com/greet"


def maven(home, site, url, on_path, monkeypatch):
    monkeypatch.setenv("MAVEN_OPTS", f"-Duser.home={home}")
    parent = "<groupId>example</groupId><artifactId>base</artifactId><version>1</version>"
    pom = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
    lay(site, {"example/base/1/base-1.pom": pom.format(f"{parent}<description>greet</description>")})
    server = f"<servers><server><id>other</id><password>{SECRET}</password></server></servers>"
    mirror = f"<mirrors><mirror><id>team</id><mirrorOf>*</mirrorOf><url>{url}</url></mirror></mirrors>"
    lay(home, {".m2/settings.xml": f"<settings>{server}{mirror}</settings>"})
    files = {"pom.xml": pom.format(f"<parent>{parent}<relativePath/></parent><artifactId>greet</artifactId>")}
    return files, "true", "mvn -B validate | grep -o 'Building greet' | cut -c10-"


@pytest.mark.parametrize("toolchain", [uv, npm, pnpm, cargo, go, maven])
def test_a_project_is_installed_run_and_committed_as_in_the_terminal(
    toolchain, open_box, project, home, outside, on_path, monkeypatch, way
):
    with serving(site := outside / "site") as url:
        files, install, run = toolchain(home, site, url, on_path, monkeypatch)
        repository(project, {**files, ".gitignore": "node_modules\ntarget\n"})
        assert in_terminal(project, f"{install}; {run}") == "greet\n"
        git(project, "add", "-A")
        expected = git(project, "write-tree")
    git(project, "reset", "-q", "--hard")
    git(project, "clean", "-qfdx")
    before = snapshot(home)
    with open_box() as box:
        assert (
            ok(box, f"{install} && {run} && git add -A && git commit -q --allow-empty -m Built") == "greet\n"
        )
        assert readable_secrets(box, home) == []
    assert git(project, "rev-parse", "HEAD^{tree}") == expected
    assert snapshot(home) == before
    assert in_terminal(project, f"{install}; {run}") == "greet\n"


@pytest.mark.parametrize("first", ["terminal", "sandbox"])
def test_pnpm_changes_a_project_from_either_side(open_box, project, home, on_path, first):
    on_path(CONDA)
    for name in ("one", "two", "three"):
        lay(
            project,
            {
                f"{name}.tgz": tarball(
                    "package", {"package.json": f'{{"name": "{name}", "version": "1.0.0"}}'}
                )
            },
        )
    lay(project, {"package.json": "{}"})
    sides = [partial(in_terminal, project), partial(ok, open_box())][:: 1 if first == "terminal" else -1]
    for side, name in zip([*sides, sides[0]], ("one", "two", "three"), strict=True):
        side(f"pnpm add --offline ./{name}.tgz")
    assert sides[1]("ls node_modules") == "one\nthree\ntwo\n"


def test_uv_fills_the_venv_that_a_command_made(open_box, project, home, on_path):
    on_path(Path(sys.executable).parent)
    wheel(project, "greet")
    result = open_box().run("uv venv -q && uv pip install -q --no-index ./greet-*.whl && .venv/bin/greet")
    assert (result.stdout, result.stderr) == ("greet\n", "")
    assert in_terminal(project, ".venv/bin/greet") == "greet\n"
