"""Talking to a service on a unix socket, and starting one.

Invariant: a command is sent at most once to a service that may run it, and is never run here.
"""

from __future__ import annotations

import _socket
import json
import os
import sys

from executor.model.errors import ExecutorError
from executor.service import places
from executor.util.paths import state_home

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# -P and -E: the working folder is the agent's, and nothing may be imported from there.
LAUNCHER = (sys.executable, "-EPm", "executor")


class Refused(ExecutorError):
    """The service's own error. `kind` is the name that it gave."""

    def __init__(self, answer: dict[str, Any]) -> None:
        super().__init__(answer["message"])
        self.kind: str = answer["error"]


def exchange(sock: _socket.socket, method: str, path: str, body: object = None) -> Iterator[Any]:
    """Each JSON line of the answer. Under HTTP/1.0 a body has no framing: it ends with the connection."""
    content = b"" if body is None else json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n"
    with open(sock.fileno(), "rb", closefd=False) as answer:
        try:
            sock.sendall(head.encode() + content)
            failed = answer.readline()[9:10] != b"2"
            while answer.readline().strip():
                pass
            for line in answer:
                value = json.loads(line)
                if failed or value.get("event") == "error":
                    raise Refused(value)
                yield value
                if value.get("event", "result") == "result":
                    return
        except (OSError, ValueError):
            pass
        finally:
            sock.close()
    raise ExecutorError(
        "the service went away before it answered. Nothing is retried; `executor log` shows what changed."
    )


def start_service(path: str, arguments: list[str]) -> _socket.socket:
    """Start a service that ends with its last sandbox, unless another client just has, and connect to it."""
    import fcntl
    import subprocess

    places.make_service_folder()
    log_path = path.removesuffix(".sock") + ".log"
    with open(log_path, "a+", errors="replace") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if sock := places.connect(path):
            return sock
        turn.truncate(0)
        command = [*LAUNCHER, "serve", "--on-demand", f"--socket={path}", *arguments]
        # Through sh, so that it is no descendant of this process: agents kill whole trees.
        with (
            open(log_path, "ab") as log,
            subprocess.Popen(
                ["/bin/sh", "-c", '"$@" &', "sh", *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                env={**os.environ, "EXECUTOR_HOME": state_home()},
                start_new_session=True,
            ) as starter,
        ):
            assert starter.stdout is not None
            starter.stdout.readline()
        if sock := places.connect(path):
            return sock
        turn.seek(0)
        cause = turn.read()[-2000:].strip().removeprefix("executor: ")
    raise ExecutorError(f"{cause or 'the service did not start.'}\nNothing ran.")


def _reach(key: str, shared: bool, arguments: list[str]) -> _socket.socket:
    if shared and os.environ.get("EXECUTOR_SOCKET"):
        if sock := places.connect(places.shared_socket()):
            return sock
        raise ExecutorError(f"no service listens on {places.shared_socket()} (EXECUTOR_SOCKET). Nothing ran.")
    return (
        places.connect(places.own_socket(key))
        or (places.connect(places.shared_socket()) if shared else None)
        or start_service(places.own_socket(key), arguments)
    )


def run_events(name: str, request: dict[str, Any], key: str, shared: bool, idle: int) -> Iterator[Any]:
    """Run in the sandbox `name`: in the service `key`, else `executor serve` if `shared`, else a new service."""
    opening = request["open"]
    settings = {"workspace": opening.get("workspace_if_new"), **opening, "idle": idle}
    names = ("workspace", "policy", "runtime", "image", "idle")
    arguments = [f"--{option}={settings[option]}" for option in names if settings.get(option) is not None]
    path = f"/v1/sandboxes/{places.checked_name(name)}/run"
    try:
        yield from exchange(_reach(key, shared, arguments), "POST", path, request)
    except Refused as refusal:
        # That service was on its way out, and took no part of the request.
        if refusal.kind != "Retired":
            raise
        yield from exchange(_reach(key, shared, arguments), "POST", path, request)
