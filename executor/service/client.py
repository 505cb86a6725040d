"""Finding a service's unix socket, talking to it, and starting one.

Invariant: a command is sent at most once to a service that may run it, and is never run here.
"""

from __future__ import annotations

import _socket
import json
import os
import re
import sys

from executor.model.errors import ExecutorError, InputError, explained
from executor.util.paths import shipped, state_home

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# -P and -E: the working folder is the agent's, and nothing may be imported from there.
LAUNCHER = (sys.executable, "-EPm", "executor")
SETTINGS = ("workspace", "policy", "runtime", "image")
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
_MAX_SOCKET_PATH = 103
_START_SECONDS = 60


class ServiceError(ExecutorError):
    """The service's own error. `kind` is the name that it gave."""

    def __init__(self, answer: dict[str, Any]) -> None:
        super().__init__(answer["message"])
        self.kind: str = answer["error"]


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(
            f"{name[:80]!r} cannot be a name. Use up to 64 letters, digits, dots, dashes and underscores, "
            "and start with a letter or digit."
        )
    return name


def service_folder() -> str:
    """For sockets and tokens. It is in the state folder, which no workspace may contain."""
    return os.path.join(state_home(), "service-v1")


def make_service_folder() -> str:
    with explained(f"create {service_folder()}"):
        for level in (state_home(), service_folder()):
            os.makedirs(level, 0o700, exist_ok=True)
    return service_folder()


def shared_socket() -> str:
    """That of `executor serve`."""
    return os.path.abspath(os.environ.get("EXECUTOR_SOCKET") or os.path.join(service_folder(), "serve.sock"))


def own_socket(key: str) -> str:
    """That of a service which a client started for itself."""
    return os.path.join(service_folder(), f"{key}.sock")


def attach(sock: _socket.socket, path: str, *, bind: bool = False) -> None:
    """Connect or bind. A path too long for a socket's address is reached from its folder."""
    join = sock.bind if bind else sock.connect
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
        join(path)
        return
    here = os.open(".", os.O_RDONLY)
    try:
        os.chdir(os.path.dirname(path))
        join(os.path.basename(path))
    finally:
        os.fchdir(here)
        os.close(here)


def connect(path: str) -> _socket.socket | None:
    """None if nothing listens there."""
    sock = _socket.socket(_socket.AF_UNIX)
    with explained(f"connect to {path}"):
        try:
            attach(sock, path)
        except (FileNotFoundError, ConnectionRefusedError):
            sock.close()
            return None
    return sock


def _wait_for_answer(sock: _socket.socket, seconds: float) -> None:
    import select

    if not select.select([sock], [], [], seconds)[0]:
        raise ExecutorError(
            f"the sandbox was still opening, or busy with a command, after {seconds:g} seconds. Try again when that "
            "has ended. Start a server with `&`, so that it holds up nothing."
        )


def exchange(
    sock: _socket.socket, method: str, path: str, body: object = None, seconds: float | None = None
) -> Iterator[Any]:
    """Each JSON line of the answer. Under HTTP/1.0 a body has no framing: it ends with the connection."""
    content = b"" if body is None else json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n"
    with open(sock.fileno(), "rb", closefd=False) as answer:
        try:
            sock.sendall(head.encode() + content)
            if seconds is not None:
                _wait_for_answer(sock, seconds)
            failed = answer.readline()[9:10] != b"2"
            while answer.readline().strip():
                pass
            for line in answer:
                value = json.loads(line)
                if failed or value.get("event") == "error":
                    raise ServiceError(value)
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


def _launch(path: str, arguments: list[str], log_path: str) -> bytes:
    """The service's first line, which is JSON: its address once it listens, or its error."""
    import subprocess

    command = [*LAUNCHER, "serve", "--on-demand", "--json", f"--socket={path}", *arguments]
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
        return starter.stdout.readline()


def _start_service(path: str, arguments: list[str]) -> _socket.socket:
    """Start a service that ends with its last sandbox, unless another client just has, and connect to it."""
    import time

    from executor.util.locks import LockFile

    make_service_folder()
    log_path = path.removesuffix(".sock") + ".log"
    deadline = time.monotonic() + _START_SECONDS
    with LockFile(log_path) as log:
        # The client that holds the lock may have been suspended, before or after its service came up.
        while not log.try_acquire():
            if sock := connect(path):
                return sock
            if time.monotonic() > deadline:
                raise ExecutorError("another client began to start the service, and is stuck. Nothing ran.")
            time.sleep(0.02)
        if sock := connect(path):
            return sock
        os.ftruncate(log.fileno(), 0)
        first_line = _launch(path, arguments, log_path)
        if sock := connect(path):
            return sock
        try:
            cause = json.loads(first_line)["message"]
        except (ValueError, KeyError):
            cause = log.read()[-2000:].decode(errors="replace").strip() or "the service did not start."
    raise ExecutorError(f"{cause}\nNothing ran.")


def _reach(key: str, shared: bool, arguments: list[str]) -> _socket.socket:
    if shared and os.environ.get("EXECUTOR_SOCKET"):
        if sock := connect(shared_socket()):
            return sock
        raise ExecutorError(f"no service listens on {shared_socket()} (EXECUTOR_SOCKET). Nothing ran.")
    return (
        connect(own_socket(key))
        or (connect(shared_socket()) if shared else None)
        or _start_service(own_socket(key), arguments)
    )


def opening_for(options: dict[str, Any]) -> dict[str, str]:
    """A request's `open`, from the options of a command line."""
    opening = {name: options[name] for name in (*SETTINGS, "folder") if options.get(name)}
    if "workspace" in opening:
        opening["workspace"] = os.path.abspath(os.path.expanduser(opening["workspace"]))
    else:
        opening["workspace_if_new"] = os.path.abspath(".")
    policy = opening.get("policy", "auto")
    if policy.lower() != "auto" and f"{policy.lower()}.toml" not in os.listdir(shipped("policies")):
        opening["policy"] = os.path.abspath(os.path.expanduser(policy))
    if "runtime" in opening:
        opening["runtime"] = opening["runtime"].lower()
    return {**opening, "caller": sys.prefix}


def run_events(
    name: str,
    request: dict[str, Any],
    key: str,
    shared: bool,
    idle: int,
    operation: str = "run",
    seconds: float | None = None,
) -> Iterator[Any]:
    """Run in the sandbox `name`: in the service `key`, else `executor serve` if `shared`, else a new service.

    `seconds` is how long to wait for the answer to begin.
    """
    opening = request["open"]
    settings = {"workspace": opening.get("workspace_if_new"), **opening, "idle": idle}
    names = (*SETTINGS, "idle")
    arguments = [f"--{option}={settings[option]}" for option in names if settings.get(option) is not None]
    path = f"/v1/sandboxes/{checked_name(name)}/{operation}"
    try:
        yield from exchange(_reach(key, shared, arguments), "POST", path, request, seconds)
    except ServiceError as refusal:
        # That service was on its way out, and took no part of the request.
        if refusal.kind != "Retired":
            raise
        yield from exchange(_reach(key, shared, arguments), "POST", path, request, seconds)
