"""scripts/executor in a scratch checkout, where stand-ins play the CLI, apt-get, sudo and dockerd."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
TOOLS = "bash cat cp env flock mkdir readlink rm setsid touch true umount".split()  # noqa: SIM905
CLI = """
import json, os, signal, sys, time
signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
seen = {"arguments": sys.argv[1:], "folder": os.getcwd(), "stdin": sys.stdin.read()}
print(json.dumps({**seen, "engine": os.environ["DOCKER_HOST"]}), flush=True)
time.sleep(60 * ("linger" in sys.argv))
sys.exit(7)
"""
DOCKERD = """
import os, socket, sys
open(os.environ["ENGINE_PID"], "w").write(str(os.getpid()))
server = socket.create_server(sys.argv[sys.argv.index("--host") + 1][len("unix://"):], family=socket.AF_UNIX)
while True:
    with server.accept()[0] as client:
        client.recv(64)
        client.sendall(b"HTTP/1.0 200 OK")
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "bin"
        checkout = folder / "a checkout"
        shutil.copytree(ROOT / "scripts", checkout / "scripts")
        self.script = checkout / "scripts/executor"
        (checkout / "pyproject.toml").write_text("[project]")
        self.program(checkout / ".venv/bin/python", f'exec "{sys.executable}" "$@"')
        self.program(checkout / ".venv/bin/executor", CLI, sys.executable)
        (checkout / ".venv/installed").write_text(f"{checkout}[project]")
        self.program("sudo", 'shift; exec "$@"')
        self.program("unshare", 'shift; exec "$@"')
        self.program("apt-get", f'echo noise; cat; echo "$*" >>"{folder}/apt.log"')
        self.program("dockerd", DOCKERD, sys.executable)
        self.program("mmdebstrap", "")
        self.program("newuidmap", "")
        for tool in TOOLS:
            (self.bin / tool).symlink_to(shutil.which(tool))

    def program(self, name, body, interpreter="/bin/sh"):
        path = self.bin / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!{interpreter}\n{body}\n")
        path.chmod(0o755)

    def start(self, *arguments):
        environment = {
            "PATH": str(self.bin),
            "HOME": str(self.folder),
            "DOCKER_HOST": f"unix://{self.folder}/absent.sock",
            "EXECUTOR_ENGINE_CACHE": str(self.folder / "cache"),
            "ENGINE_PID": str(self.folder / "engine.pid"),
        }
        (self.folder / "stdin").write_text("input")
        with open(self.folder / "stdin") as stdin:
            return subprocess.Popen(
                [self.script, *arguments],
                cwd=self.folder,
                env=environment,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )

    def engine_runs(self):
        return psutil.pid_exists(int((self.folder / "engine.pid").read_text()))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_once_set_up_it_only_passes_things_through(machine):
    process = machine.start("classify", "a  b", "")
    stdout, stderr = process.communicate()
    seen = json.loads(stdout)
    assert seen["arguments"] == ["classify", "a  b", ""]
    assert (seen["folder"], seen["stdin"], stderr, process.returncode) == (
        str(machine.folder),
        "input",
        "",
        7,
    )


def test_with_no_engine_it_installs_bubblewrap_and_says_so_off_stdout(machine):
    stdout, stderr = machine.start("run", "--json", "ls").communicate()
    assert json.loads(stdout)["stdin"] == "input"
    assert "install the system packages bubblewrap" in stderr
    update, install = (machine.folder / "apt.log").read_text().splitlines()
    assert update.startswith("update") and install.endswith(" bubblewrap")
    assert not (machine.folder / "engine.pid").exists()


def test_a_private_engine_lasts_as_long_as_the_command(machine):
    process = machine.start("demo", "--runtime", "docker")
    seen = json.loads(process.communicate()[0])
    assert (seen["stdin"], process.returncode) == ("input", 7)
    assert not machine.engine_runs()
    assert not Path(seen["engine"].removeprefix("unix://")).parent.exists()


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGKILL)]
)
def test_a_private_engine_stops_however_the_run_ends(machine, send, number):
    with machine.start("run", "--runtime=docker", "linger") as process:
        folder = Path(json.loads(process.stdout.readline())["engine"].removeprefix("unix://")).parent
        assert machine.engine_runs()
        send(process.pid, number)
        assert process.wait(20) == (-number if number == signal.SIGKILL else 128 + number)
    deadline = time.monotonic() + 20
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not machine.engine_runs()
    assert not folder.exists()


def test_an_engine_that_cannot_start_is_a_failure_with_its_cause(machine):
    machine.program("dockerd", "echo 'no cgroups here' >&2; exit 1")
    process = machine.start("image", "build")
    stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (125, "")
    assert "no cgroups here" in stderr
