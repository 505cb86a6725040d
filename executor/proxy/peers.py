"""Sockets that another thread can end."""

import resource
import select
import socket
import ssl
import threading
from contextlib import suppress

from executor.util.forks import drop_on_fork, no_fork

CHUNK = 1 << 16
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
MAX_CONNECTIONS = 400
_SPARE_DESCRIPTORS = 128


def connection_limit() -> int:
    """Each takes two descriptors, and the journal must never find none left."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors < 0:
        return MAX_CONNECTIONS
    return max(8, min(MAX_CONNECTIONS, (descriptors - _SPARE_DESCRIPTORS) // 2))


class PeerGroup:
    """All the open sockets of one grant."""

    def __init__(self) -> None:
        self.lock = threading.Condition(threading.Lock())
        self.open: set[Peer] = set()
        self.ended = False

    def await_end(self, seconds: float) -> None:
        """Give the connections that long to end by themselves."""
        with self.lock:
            self.lock.wait_for(lambda: not self.open, seconds)

    def end(self) -> None:
        """Wake every thread that waits on one. Each then closes its own."""
        with self.lock:
            self.ended = True
            for peer in self.open:
                # Not SSLSocket's own method, after which a write would go out unencrypted.
                with suppress(OSError):
                    socket.socket.shutdown(peer.socket, socket.SHUT_RDWR)


class Peer:
    """One end of a connection. `unread` was received, and belongs to the next message."""

    def __init__(self, connection: socket.socket, peers: PeerGroup) -> None:
        self.socket = connection
        self.unread = b""
        self._peers = peers
        drop_on_fork(self)
        with peers.lock:
            if peers.ended:
                connection.close()
                raise ConnectionAbortedError("the grant has ended")
            peers.open.add(self)
        # Without this, each small response waits 40 ms for an acknowledgement. A socketpair has no such option.
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def fileno(self) -> int:
        return self.socket.fileno()

    def receive(self, limit: int = CHUNK) -> bytes:
        if not self.unread:
            return self.socket.recv(limit)
        data, self.unread = self.unread[:limit], self.unread[limit:]
        return data

    def secure(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """Start TLS: as a client of `server_name`, or else as the server."""
        # For a moment, neither the old socket nor the new one has the descriptor.
        with no_fork, self._peers.lock:
            self.socket = secured = context.wrap_socket(
                self.socket, server_name is None, do_handshake_on_connect=False, server_hostname=server_name
            )
        secured.do_handshake()

    def close(self) -> None:
        with self._peers.lock:
            self._peers.open.discard(self)
            self.socket.close()
            self._peers.lock.notify_all()


def relay(one: Peer, other: Peer) -> None:
    """Carry bytes both ways until both have ended. One thread does it, as a TLS socket must not be shared."""
    partner = {one: other, other: one}
    reading = {one, other}
    for peer in partner:
        peer.socket.setblocking(False)
    while reading:
        poller, events, moved = select.poll(), dict.fromkeys(partner, 0), False
        for source in list(reading):
            sink = partner[source]
            try:
                source.unread = source.unread or source.socket.recv(CHUNK)
            except _WOULD_BLOCK:
                events[source] |= select.POLLIN
                continue
            if not source.unread:
                if isinstance(sink.socket, ssl.SSLSocket):
                    return
                reading.remove(source)
                sink.socket.shutdown(socket.SHUT_WR)
                moved = True
                continue
            try:
                source.unread = source.unread[sink.socket.send(source.unread) :]
                moved = True
            except _WOULD_BLOCK:
                events[sink] |= select.POLLOUT
        if not moved:
            for peer, wanted in events.items():
                if wanted:
                    poller.register(peer.socket, wanted)
            poller.poll()
