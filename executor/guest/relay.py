"""Carrying connections over the channel, where a socket cannot be handed to the host. Both ends run this.

Each side may have WINDOW bytes unacknowledged per connection, so a slow reader holds up only its own.
"""

from __future__ import annotations

import _socket as socket
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

WINDOW = 2 << 20
_CHUNK = 1 << 18


class _Connection:
    def __init__(self, key: bytes, sock: socket.socket) -> None:
        self.key = key
        self.socket = sock
        self.unwritten = bytearray()
        self.credit = WINDOW
        self.reading = True
        self.other_side_ended = False


class Relay:
    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._by_key: dict[bytes, _Connection] = {}
        self._by_fd: dict[int, _Connection] = {}

    def add(self, key: bytes, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._by_key[key] = self._by_fd[sock.fileno()] = _Connection(key, sock)

    def _drop(self, connection: _Connection) -> None:
        del self._by_key[connection.key], self._by_fd[connection.socket.fileno()]
        connection.socket.close()

    def receive(self, kind: bytes, key: bytes, data: bytes) -> None:
        connection = self._by_key.get(key)
        if connection is None:
            return
        if kind == b"data" and len(connection.unwritten) + len(data) <= WINDOW:
            connection.unwritten += data
        elif kind == b"taken":
            connection.credit += int(data)
        elif kind == b"end":
            connection.other_side_ended = True
        else:
            self._drop(connection)
            return
        if kind != b"taken":
            self._guarded(connection, self._write)

    def interest(self) -> list[tuple[int, int]]:
        wishes = (
            (fd, select.POLLIN * (each.reading and each.credit > 0) | select.POLLOUT * bool(each.unwritten))
            for fd, each in self._by_fd.items()
        )
        return [(fd, events) for fd, events in wishes if events]

    def service(self, fd: int) -> None:
        if fd in self._by_fd and self._by_fd[fd].unwritten:
            self._guarded(self._by_fd[fd], self._write)
        if fd in self._by_fd:
            self._guarded(self._by_fd[fd], self._read)

    def _guarded(self, connection: _Connection, step: Callable[[_Connection], None]) -> None:
        try:
            step(connection)
        except BlockingIOError:
            return
        except OSError:
            self._send(b"net", b"reset", connection.key, b"")
            self._drop(connection)
            return
        if connection.other_side_ended and not (connection.reading or connection.unwritten):
            self._drop(connection)

    def _read(self, connection: _Connection) -> None:
        if connection.reading and connection.credit > 0:
            data = connection.socket.recv(min(_CHUNK, connection.credit))
            connection.credit -= len(data)
            connection.reading = bool(data)
            self._send(b"net", b"data" if data else b"end", connection.key, data)

    def _write(self, connection: _Connection) -> None:
        if connection.unwritten:
            count = connection.socket.send(connection.unwritten)
            del connection.unwritten[:count]
            self._send(b"net", b"taken", connection.key, b"%d" % count)
        if connection.other_side_ended and not connection.unwritten:
            connection.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        for connection in list(self._by_key.values()):
            self._drop(connection)
