"""The socket to a guest. It closes when the owner dies, and that is what ends the sandbox."""

import os
import socket
import weakref

from executor.model.errors import SandboxLost

_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_inherited() -> None:
    # A forked child that kept the socket open would keep the sandbox alive after the owner's death.
    for inherited in list(_open):
        if inherited.fileno() >= 0:
            os.close(inherited.detach())


os.register_at_fork(after_in_child=_close_inherited)
close_on_fork = _open.add


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        connection.settimeout(30)
        close_on_fork(connection)

    def last_words(self) -> str:
        """What the runtime or the guest wrote to its error stream."""
        return ""

    def _lost(self) -> SandboxLost:
        words = self.last_words().strip()[-2000:]
        return SandboxLost(f"the sandbox ended: {words}" if words else "the sandbox ended")

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, data: bytes) -> None:
        try:
            self._connection.sendall(data)
        except OSError as error:
            raise self._lost() from error

    def receive(self) -> bytes:
        try:
            data = self._connection.recv(1 << 17)
        except OSError as error:
            raise self._lost() from error
        if not data:
            raise self._lost()
        return data

    def hang_up(self) -> None:
        self._connection.close()
