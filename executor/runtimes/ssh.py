"""A Docker engine behind ssh, reached as the docker command does: with the user's own ssh and its settings."""

import shlex
import socket
import subprocess
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from docker.constants import DEFAULT_TIMEOUT_SECONDS
from docker.transport.unixconn import UnixHTTPAdapter, UnixHTTPConnection, UnixHTTPConnectionPool

from executor.model.errors import RuntimeUnavailable
from executor.util.forks import drop_on_fork, no_fork
from executor.util.programs import host_program


class _SshConnection(UnixHTTPConnection):
    dial: Callable[[], socket.socket]

    def connect(self) -> None:
        self.sock = self.dial()
        self.sock.settimeout(self.timeout)


class _SshPool(UnixHTTPConnectionPool):
    dial: Callable[[], socket.socket]

    def _new_conn(self) -> Any:
        connection = _SshConnection(self.base_url, "", DEFAULT_TIMEOUT_SECONDS)
        connection.dial = self.dial
        return connection


class SshAdapter(UnixHTTPAdapter):
    """One pool for all requests, since each new connection costs a login."""

    def __init__(self, address: str, workspace: str | None) -> None:
        super().__init__("")
        program = host_program("ssh", workspace)
        if program is None:
            raise RuntimeUnavailable(f"the Docker engine at {address} needs ssh, which is not installed.")
        parts = urlsplit(address)
        engine = ["--host", f"unix://{parts.path}"] if parts.path.strip("/") else []
        remote = shlex.join(["docker", *engine, "system", "dial-stdio"])
        options = ["-T", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=30"]
        self._command = [program, *options, "--", f"ssh://{parts.netloc}", remote]
        self._pool = _SshPool("", "")
        self._pool.dial = self._dial
        self._errors = b""
        self._last_login: threading.Thread | None = None

    def _dial(self) -> socket.socket:
        with no_fork:
            ours, theirs = socket.socketpair()
            drop_on_fork(ours, theirs)
        with no_fork, theirs:
            # A session of its own spares it the Ctrl-C that is meant for a command.
            process = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        self._last_login = threading.Thread(
            target=self._await_end, args=[process], name="executor-ssh", daemon=True
        )
        self._last_login.start()
        return ours

    def _await_end(self, process: "subprocess.Popen[bytes]") -> None:
        self._errors = process.communicate()[1]

    def error_output(self) -> str:
        """What ssh, or the docker command behind it, said as it ended."""
        if self._last_login:
            self._last_login.join(2)
        return self._errors[-2000:].decode(errors="replace").strip()

    def get_connection(self, url: Any, proxies: Any = None) -> _SshPool:
        return self._pool

    def close(self) -> None:
        self._pool.close()
