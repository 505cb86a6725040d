"""The socket to a guest. It closes when the owner dies, and that is what ends the sandbox."""

import os
import socket

from executor.model.errors import SandboxLost
from executor.util.forks import drop_on_fork


class Channel:
    inventory: str | None = None

    def __init__(self, connection: socket.socket) -> None:
        """The caller opens `connection` and calls this in one `no_fork` block."""
        self._connection = connection
        self._owner = os.getpid()
        connection.settimeout(30)
        drop_on_fork(connection)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which must not stop the parent's sandbox."""
        return os.getpid() != self._owner

    def error_output(self) -> str:
        """What the runtime or the guest wrote to its error stream."""
        return ""

    def _lost(self) -> SandboxLost:
        words = self.error_output().strip()[-2000:]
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
