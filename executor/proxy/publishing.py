"""Published ports: the host listens on its loopback, and joins each connection to one that the guest makes inside."""

import itertools
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from executor.model.errors import SandboxLost, explained
from executor.model.verification import Check
from executor.proxy.control_ports import controller_at
from executor.proxy.peers import Peer, PeerGroup, connection_limit, relay
from executor.util.forks import drop_on_fork, no_fork
from executor.util.ports import LOOPBACK, listen_on_loopback

# Asks the guest to connect to a port, and to pass that connection out under a key.
Dial = Callable[[bytes, int], None]

_CHOICES = 20
_ANSWER_SECONDS = 30
_PAUSE_SECONDS = 0.1


def _listen(wanted: int) -> list[socket.socket]:
    # An engine's clients must not find a sandbox where they look for the engine.
    if not controller_at(wanted):
        with suppress(OSError):
            return listen_on_loopback(wanted)
    # The number that IPv4 chooses may be taken on IPv6.
    for _ in range(_CHOICES):
        with suppress(OSError):
            return listen_on_loopback(0)
    return listen_on_loopback(0)


class _PublishedPort:
    def __init__(self, inner: int, on_client: Callable[[socket.socket, "_PublishedPort"], None]) -> None:
        self.inner = inner
        self.peers = PeerGroup()
        self._on_client = on_client
        self._listeners = _listen(inner)
        self.addresses: list[tuple[str, int]] = [one.getsockname()[:2] for one in self._listeners]
        with no_fork:
            self._stop, self._stopped = socket.socketpair()
            drop_on_fork(self._stop, self._stopped)
        self._thread = threading.Thread(target=self._accept, name="executor-published", daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        listeners, poller = {one.fileno(): one for one in self._listeners}, select.poll()
        for one in (self._stopped, *self._listeners):
            one.setblocking(False)
            poller.register(one, select.POLLIN)
        while self._stopped.fileno() not in (ready := dict(poller.poll())):
            for fd in ready:
                try:
                    self._on_client(listeners[fd].accept()[0], self)
                except (BlockingIOError, ConnectionError):
                    pass
                except OSError:
                    # Out of descriptors.
                    time.sleep(_PAUSE_SECONDS)

    def close(self) -> None:
        self._stop.close()
        self.peers.end()
        # The garbage collector may close a sandbox on any thread.
        if self._thread is not threading.current_thread():
            self._thread.join(_ANSWER_SECONDS)
        for one in (self._stopped, *self._listeners):
            one.close()


class _Answer:
    """The guest's connection, which one thread waits for and another brings."""

    def __init__(self) -> None:
        self.given = threading.Event()
        self.connection: socket.socket | None = None


class Publisher:
    """One session's published ports. They outlast each of its sandboxes, and lead to the one that is attached."""

    def __init__(self) -> None:
        self._ports: dict[int, _PublishedPort] = {}
        self._lock = threading.Lock()
        self._dial: Dial | None = None
        self._waiting: dict[bytes, _Answer] = {}
        self._keys = itertools.count()
        self._free_connections = threading.Semaphore(connection_limit())

    @property
    def ports(self) -> dict[int, int]:
        """Each port of the sandbox, and its port on the host."""
        return {inner: port.addresses[0][1] for inner, port in list(self._ports.items())}

    def publish(self, inner: int) -> int:
        if inner not in self._ports:
            with explained(f"publish port {inner}"):
                self._ports[inner] = _PublishedPort(inner, self._on_client)
        return self.ports[inner]

    def unpublish(self, inner: int) -> None:
        self._ports.pop(inner).close()

    def close(self) -> None:
        self.attach(None)
        for inner in list(self._ports):
            self.unpublish(inner)

    def attach(self, dial: Dial | None) -> None:
        """With None, no sandbox is running, and each connection is closed at once."""
        with self._lock:
            self._dial = dial
            if dial is None:
                for answer in self._waiting.values():
                    answer.given.set()

    def round_trip(self) -> None:
        """The guest answers for port 0 as for any port with no server, and in order."""
        if connection := self._connect(0):
            connection.close()

    def check(self) -> Check:
        """From the addresses that the kernel reported for the listening sockets."""
        places = [(port.inner, *address) for port in self._ports.values() for address in port.addresses]
        observed = ", ".join(f"{inner} at port {outer} of {address}" for inner, address, outer in places)
        holds = all(address in LOOPBACK for _, address, _ in places)
        return Check.that(holds, "configuration", "published ports", observed)

    def on_connection(self, key: bytes, connection: socket.socket) -> None:
        """Takes what the guest passes out. Only one that was asked for is kept."""
        with self._lock:
            if answer := self._waiting.pop(key, None):
                answer.connection = connection
                answer.given.set()
                return
        connection.close()

    def _on_client(self, client: socket.socket, port: _PublishedPort) -> None:
        peer = Peer(client, port.peers)
        if not self._free_connections.acquire(blocking=False):
            peer.close()
            return
        try:
            threading.Thread(
                target=self._serve, args=(peer, port), name="executor-proxy", daemon=True
            ).start()
        except RuntimeError:
            self._free_connections.release()
            peer.close()

    def _serve(self, client: Peer, port: _PublishedPort) -> None:
        try:
            with closing(client), suppress(OSError):
                if connection := self._connect(port.inner):
                    with closing(Peer(connection, port.peers)) as server:
                        relay(client, server)
        finally:
            self._free_connections.release()

    def _connect(self, inner: int) -> socket.socket | None:
        key, answer = b"%d" % next(self._keys), _Answer()
        with self._lock:
            if (dial := self._dial) is None:
                return None
            self._waiting[key] = answer
        with suppress(OSError, SandboxLost):
            dial(key, inner)
            answer.given.wait(_ANSWER_SECONDS)
        with self._lock:
            self._waiting.pop(key, None)
            return answer.connection
