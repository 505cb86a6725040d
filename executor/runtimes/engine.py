"""Finding the Docker engine, here or on another machine. The client library is imported only when there is one."""

from __future__ import annotations

import os
import socket
from typing import TYPE_CHECKING

from executor.model.errors import RuntimeUnavailable

if TYPE_CHECKING:
    import docker
    from docker.context.context import Context
    from docker.tls import TLSConfig

_DEFAULT_SOCKET = "/var/run/docker.sock"


def _context() -> Context | None:
    config = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    if os.environ.get("DOCKER_HOST") or not os.path.isdir(os.path.join(config, "contexts")):
        return None
    from docker.context import ContextAPI

    return ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT"))


def address() -> str:
    context = _context()
    return os.environ.get("DOCKER_HOST") or (context and context.Host) or f"unix://{_DEFAULT_SOCKET}"


def is_remote() -> bool:
    """Whether it is reached over the network. `sharing` decides whether a local one can mount."""
    return not address().startswith("unix://")


def socket_path() -> str:
    return address().removeprefix("unix://")


def silence() -> str | None:
    """Why no local engine answers, or None when one does. A remote one was asked for by name, so it counts."""
    if is_remote():
        return None
    path = socket_path()
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(2)
        try:
            probe.connect(path)
        except OSError as error:
            return f"no Docker engine answers at {path}: {error.strerror or error}"
    return None


def _verified_tls() -> TLSConfig:
    from docker.utils import kwargs_from_env

    context = _context()
    tls: TLSConfig | None = context.TLSConfig if context else kwargs_from_env().get("tls")
    if not (tls and tls.verify):
        raise RuntimeUnavailable(
            f"the Docker engine at {address()} would get the workspace over a connection that is not verified. "
            "Use an ssh:// address, or set DOCKER_TLS_VERIFY=1 and DOCKER_CERT_PATH."
        )
    return tls


def connect(workspace: str | None = None) -> docker.APIClient:
    """No program is taken from `workspace`."""
    if problem := silence():
        raise RuntimeUnavailable(f"{problem}. Start one, or use the bubblewrap runtime.")
    import docker

    from executor.runtimes.ssh import SshAdapter

    tunnel = SshAdapter(address(), workspace) if address().startswith("ssh://") else None

    def client(version: str) -> docker.APIClient:
        if tunnel:
            api = docker.APIClient("unix://ssh", version)
            api.mount("http+docker://", tunnel)
        else:
            api = docker.APIClient(address(), version, tls=is_remote() and _verified_tls())
        # REQUESTS_CA_BUNDLE would take the place of the engine's own authority.
        api.trust_env = False
        return api

    try:
        if not is_remote():
            return client("auto")
        return client(
            client(docker.constants.MINIMUM_DOCKER_API_VERSION).version(api_version=False)["ApiVersion"]
        )
    except (docker.errors.DockerException, OSError) as error:
        cause = (tunnel and tunnel.error_output()) or error
        raise RuntimeUnavailable(f"the Docker engine at {address()} does not respond: {cause}") from error
