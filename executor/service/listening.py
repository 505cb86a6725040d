"""The socket that a server listens on, and the HTTP server on it."""

import asyncio
import os
import resource
import signal
import socket
import stat
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from executor import InputError
from executor.model.errors import explained
from executor.service import client
from executor.util.ports import mark_as_own

_BACKLOG = 1024
_DESCRIPTORS = 16384


class Listener:
    """`hosts` is what `Authenticator` takes."""

    def __init__(self, sock: socket.socket, address: str, hosts: list[str] | None) -> None:
        self.sock, self.address, self.hosts = sock, address, hosts
        self._linked = hosts is None
        # So that no policy can give a sandbox this port as a service.
        self._mark = None if hosts is None else mark_as_own(sock.getsockname()[1])

    @classmethod
    def on_tcp(cls, address: str, other_hosts: list[str]) -> "Listener":
        host, _, port = address.rpartition(":")
        if not (port.isascii() and port.isdigit() and int(port) < 65536):
            raise InputError(f"{address!r} is neither PORT nor HOST:PORT.")
        name = host.strip("[]") or "127.0.0.1"
        family, host = (socket.AF_INET6, f"[{name}]") if ":" in name else (socket.AF_INET, name)
        with explained(f"listen on {host}:{port}"):
            sock = socket.create_server((name, int(port)), family=family, backlog=_BACKLOG)
        # Connections inherit it. Without it, each answer's body waits 40 ms behind its head.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        named = [] if name in ("0.0.0.0", "::") else [host]
        return cls(sock, f"http://{host}:{sock.getsockname()[1]}", [*named, *other_hosts])

    @classmethod
    def on_path(cls, path: str) -> "Listener":
        client.make_service_folder()
        with explained(f"listen on {path}"):
            if os.path.lexists(path):
                if not stat.S_ISSOCK(os.lstat(path).st_mode):
                    raise InputError(f"{path} exists, and is not a socket.")
                if other := client.connect(path):
                    other.close()
                    raise InputError(f"a service already listens on {path}.")
                os.unlink(path)
            sock = socket.socket(socket.AF_UNIX)
            client.attach(sock, path, bind=True)
            # Nobody can connect before listen().
            os.chmod(path, 0o600)
            sock.listen(_BACKLOG)
        return cls(sock, path, None)

    def withdraw(self) -> None:
        """Only once: afterwards the path may be a newer service's."""
        if self._mark:
            self._mark.close()
        if self._linked:
            self._linked = False
            with suppress(FileNotFoundError):
                os.unlink(self.address)


class _UvicornServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would wait for running commands, which must be stopped first."""
        yield


def on_ending_signals(action: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up stays ignored.
        if signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, action)


def _make_room_for_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_DESCRIPTORS, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def serve_http(
    app: ASGIApp, listener: Listener, stop: asyncio.Event, close: Callable[[], Awaitable[None]]
) -> None:
    """Until `stop` is set, which a signal also does. `close` ends the work, and then the connections end."""
    _make_room_for_descriptors()
    on_ending_signals(stop.set)
    config = uvicorn.Config(
        app,
        # `client.exchange` relies on h11's way of answering HTTP/1.0.
        http="h11",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
    )
    server = _UvicornServer(config)
    serving = asyncio.create_task(server.serve([listener.sock]))
    serving.add_done_callback(lambda _: stop.set())
    try:
        await stop.wait()
    finally:
        listener.withdraw()
        await close()
        server.should_exit = True
        await serving
