"""Finding a Docker engine on this machine. The client library is imported only when there is one."""

from __future__ import annotations

import os
import socket
from typing import TYPE_CHECKING

from executor.model.errors import RuntimeUnavailable

if TYPE_CHECKING:
    import docker

_DEFAULT_SOCKET = "/var/run/docker.sock"


def _address() -> str:
    if host := os.environ.get("DOCKER_HOST"):
        return host
    config = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    if os.path.isdir(os.path.join(config, "contexts")):
        from docker.context import ContextAPI

        context = ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT"))
        if context is not None and context.Host:
            return str(context.Host)
    return f"unix://{_DEFAULT_SOCKET}"


def socket_path() -> str:
    address = _address()
    if not address.startswith("unix://"):
        raise RuntimeUnavailable(
            f"the Docker engine at {address} is not on a local socket, so it cannot be trusted to mount this "
            "machine's workspace. Point DOCKER_HOST at a unix:// socket, or use the bubblewrap runtime."
        )
    return address.removeprefix("unix://")


def silence() -> str | None:
    """Why no engine answers, or None when one does."""
    path = socket_path()
    with socket.socket(socket.AF_UNIX) as knock:
        knock.settimeout(2)
        try:
            knock.connect(path)
        except OSError as error:
            return f"no Docker engine answers at {path}: {error.strerror or error}"
    return None


def connect() -> docker.APIClient:
    if problem := silence():
        raise RuntimeUnavailable(f"{problem}. Start one, or use the bubblewrap runtime.")
    import docker

    try:
        return docker.APIClient(f"unix://{socket_path()}", version="auto")
    except docker.errors.DockerException as error:
        raise RuntimeUnavailable(f"the Docker engine does not respond: {error}") from error
