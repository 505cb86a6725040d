"""A user's home folder, with toolchains and the credentials that lie beside them."""

import io
import os
import subprocess
import tarfile

import pytest

from executor.model.errors import RuntimeUnavailable
from executor.runtimes.bubblewrap import BubblewrapRuntime
from executor.runtimes.docker import DockerRuntime

SECRET = "f3a9c1d27be64085a1c9"
CREDENTIALS = {
    ".cargo/credentials.toml": f'[registry]\ntoken = "{SECRET}"\n',
    ".npmrc": f"update-notifier=false\n//npm.example.com/:_authToken={SECRET}\n",
    ".npm/_logs/debug.log": f"argv --token {SECRET}\n",
    ".m2/settings.xml": f"<settings><servers><server><password>{SECRET}</password></server></servers></settings>",
    ".gradle/gradle.properties": f"nexusPassword={SECRET}\n",
    ".condarc": f"channels:\n  - https://conda.example.com/t/{SECRET}/team\n",
    ".netrc": f"machine example.com password {SECRET}\n",
    ".local/share/uv/credentials/credentials.toml": f'[[credential]]\npassword = "{SECRET}"\n',
    ".local/share/keyrings/login": SECRET,
}
_OWN_VARIABLES = (
    "pip_",
    "uv_",
    "npm_config_",
    "pnpm_",
    "cargo_",
    "rustup_",
    "pyenv_",
    "conda_",
    "go",
    "xdg_c",
    "xdg_d",
)


def lay(folder, files):
    """A text that starts with `#!` is a program, and one that starts with `-> ` is a link. @ is `folder`."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif content.startswith("-> "):
            path.symlink_to(content[3:].replace("@/", f"{folder}/"))
        else:
            path.write_text(content.replace("@/", f"{folder}/"))
            path.chmod(0o755 if content.startswith("#!") else 0o644)


def tarball(top, files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"{top}/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


def in_terminal(folder, command):
    done = subprocess.run(["bash", "-ec", command], cwd=folder, capture_output=True, text=True, input="")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def readable_secrets(box, home):
    """Every file and variable in which the sandbox finds the secret."""
    places = f"{home} ~/ /opt/executor/settings /opt/executor/user-caches"
    result = box.run(f"grep -rlsa {SECRET} {places}; env | grep {SECRET}; echo searched")
    assert result.stdout.endswith("searched\n"), result
    return result.stdout.splitlines()[:-1]


@pytest.fixture
def home(outside, monkeypatch):
    folder = outside / "home"
    lay(folder, {".gitconfig": "[user]\nname = Ada\nemail = ada@example.com\n", **CREDENTIALS})
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin:/usr/sbin")
    for name in list(os.environ):
        if (
            name.lower().startswith(_OWN_VARIABLES)
            or name.lower().endswith("_proxy")
            or name == "VIRTUAL_ENV"
        ):
            monkeypatch.delenv(name)
    return folder


@pytest.fixture
def on_path(monkeypatch):
    return lambda folder: monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


@pytest.fixture(params=["overlay", "links"])
def way(request, monkeypatch):
    """How caches are shown: as overlays, and as the folders of links that bubblewrap before 0.11 gets."""

    def refusing_overlays(start):
        def refuse(self, spec, command):
            if any(mount.layer for mount in spec.mounts):
                raise RuntimeUnavailable("no overlays here")
            return start(self, spec, command)

        return refuse

    for runtime in (BubblewrapRuntime, DockerRuntime) if request.param == "links" else ():
        monkeypatch.setattr(runtime, "start", refusing_overlays(runtime.start))
