"""Where services keep their sockets and tokens: in the state folder, which no workspace may contain."""

import _socket
import os
import re

from executor.model.errors import InputError, explained
from executor.util.paths import state_home

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
_MAX_SOCKET_PATH = 103


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(
            f"{name[:80]!r} cannot be a name. Use up to 64 letters, digits, dots, dashes and underscores, "
            "and start with a letter or digit."
        )
    return name


def service_folder() -> str:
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
