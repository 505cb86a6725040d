"""A Docker engine behind ssh, reached as the docker command does: with the user's own ssh and its settings."""

import shlex
import socket
import subprocess
import tempfile
import threading
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.constants import DEFAULT_TIMEOUT_SECONDS, MINIMUM_DOCKER_API_VERSION
from docker.transport.unixconn import UnixHTTPAdapter, UnixHTTPConnection, UnixHTTPConnectionPool

from executor.model.errors import RuntimeUnavailable
from executor.model.programs import host_program
from executor.runtimes.channel import close_on_fork


class _Dialer:
    def __init__(self, address: str, workspace: str | None) -> None:
        program = host_program("ssh", workspace)
        if program is None:
            raise RuntimeUnavailable(f"the Docker engine at {address} needs ssh, which is not installed.")
        parts = urlsplit(address)
        remote = [
            "docker",
            *["--host", f"unix://{parts.path}"] * bool(parts.path.strip("/")),
            "system",
            "dial-stdio",
        ]
        options = ["-T", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=30"]
        self._command = [program, *options, "--", f"ssh://{parts.netloc}", shlex.join(remote)]
        self.complaints = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the adapter

    def dial(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            # Its own session spares it the Ctrl-C that is meant for a command.
            process = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self.complaints,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, name="executor-ssh", daemon=True).start()
        close_on_fork(ours)
        return ours


class _Connection(UnixHTTPConnection):
    dialer: _Dialer

    def connect(self) -> None:
        self.sock = self.dialer.dial()
        self.sock.settimeout(self.timeout)


class _Pool(UnixHTTPConnectionPool):
    dialer: _Dialer

    def _new_conn(self) -> Any:
        connection = _Connection(self.base_url, "", DEFAULT_TIMEOUT_SECONDS)
        connection.dialer = self.dialer
        return connection


class _Adapter(UnixHTTPAdapter):
    """One pool for all requests, since each new connection costs a login."""

    def __init__(self, dialer: _Dialer) -> None:
        super().__init__("")
        self._pool = _Pool("", "")
        self._pool.dialer = dialer

    def get_connection(self, url: Any, proxies: Any = None) -> _Pool:
        return self._pool

    def close(self) -> None:
        self._pool.close()
        self._pool.dialer.complaints.close()


def connect(address: str, workspace: str | None) -> docker.APIClient:
    dialer = _Dialer(address, workspace)

    def client(version: str) -> docker.APIClient:
        api = docker.APIClient("unix://ssh", version=version)
        api.mount("http+docker://", adapter)
        return api

    adapter = _Adapter(dialer)
    try:
        return client(client(MINIMUM_DOCKER_API_VERSION).version(api_version=False)["ApiVersion"])
    except (docker.errors.DockerException, OSError) as error:
        dialer.complaints.seek(0)
        cause = dialer.complaints.read(2000).decode(errors="replace").strip() or error
        adapter.close()
        raise RuntimeUnavailable(f"the Docker engine at {address} does not respond: {cause}") from error
