"""Run a command with DOCKER_HOST naming a private engine, and stop that engine when the command ends."""

import fcntl
import grp
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

CACHE = os.environ.get("EXECUTOR_ENGINE_CACHE") or "/var/cache/contained-executor"
# The text of its daemon.json.
SETTINGS = os.environ.get("EXECUTOR_ENGINE_SETTINGS") or "{}"
SECONDS_TO_START_OR_STOP = 60


def main(command: list[str]) -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    # Not TMPDIR: a socket's path has about 100 bytes, and the engine's own take most of them.
    folder = Path(tempfile.mkdtemp(prefix="executor-", dir="/tmp"))
    owner = (folder / "owner").open("w")
    fcntl.flock(owner, fcntl.LOCK_EX)
    launched = False
    try:
        launched = launch(folder)
        if launched:
            wait_until(lambda: answers(folder) or (folder / "stopped").exists())
        if not answers(folder):
            log = (folder / "log").read_text(errors="replace").splitlines()[-15:]
            print(*log, "executor: the private Docker engine did not start.", sep="\n", file=sys.stderr)
            return 125
        return run(command, folder)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        (folder / "stopping").touch()
        owner.close()
        if launched:
            wait_until((folder / "stopped").exists)
        shutil.rmtree(folder, ignore_errors=True)


def launch(folder: Path) -> bool:
    """Start engine.sh in a session of its own, where Ctrl-C does not reach it before the command is done."""
    if os.geteuid():
        sudo, group = ["sudo", "-n"], os.getegid()
    else:
        # The socket is as good as root. The docker group has that power already, and so may use it.
        sudo, group = [], next((entry.gr_gid for entry in grp.getgrall() if entry.gr_name == "docker"), 0)
        folder.chmod(0o711)
    (folder / "daemon.json").write_text(SETTINGS)
    script = Path(__file__).with_name("engine.sh")
    with (folder / "log").open("w") as log:
        launcher = [*sudo, "setsid", "--fork", "bash", script, folder, str(group), os.path.abspath(CACHE)]
        return subprocess.call(launcher, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/") == 0


def run(command: list[str], folder: Path) -> int:
    environment = {**os.environ, "DOCKER_HOST": f"unix://{folder}/docker.sock"}
    environment["EXECUTOR_ENGINE_IS_PRIVATE"] = "1"
    environment.pop("DOCKER_CONTEXT", None)
    child = subprocess.Popen(command, env=environment, close_fds=False)
    # Ctrl-C and a hang-up reach the whole process group. A SIGTERM is meant for the command.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    status = child.wait()
    return status if status >= 0 else 128 - status


def answers(folder: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as engine:
        engine.settimeout(1)
        try:
            engine.connect(str(folder / "docker.sock"))
            engine.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
            return b" 200 " in engine.recv(64)
        except OSError:
            return False


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + SECONDS_TO_START_OR_STOP
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
