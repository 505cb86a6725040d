"""The guest's end of the stream to the host. When it closes, the guest exits."""

from __future__ import annotations

import os

from executor.guest.protocol import Decoder, frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class GuestChannel:
    def __init__(self, incoming: int, outgoing: int) -> None:
        self.fd = incoming
        self.outgoing = outgoing
        self.unsent = bytearray()
        self._decoder = Decoder()
        self._waiting: list[list[bytes]] = []
        self.on_network_message: Callable[..., None] = lambda *fields: None
        self.on_terminal_message: Callable[..., None] = lambda *fields: None
        # Answers a request that the host makes while a command runs.
        self.on_aside: Callable[[list[bytes]], list[bytes]] = lambda fields: []
        self.on_saved: Callable[[], None] = lambda: None
        self.on_close: Callable[[], None] = lambda: None

    def never_block(self) -> None:
        """From now on, what the host does not read waits in `unsent`, and the caller must `flush` it."""
        os.set_blocking(self.outgoing, False)

    def send_with_next(self, *fields: bytes) -> None:
        self.unsent += frame(*fields)

    def send(self, *fields: bytes) -> None:
        self.send_with_next(*fields)
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: os.write(self.outgoing, self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._exit()

    def _exit(self) -> None:
        """The owner is gone. When PID 1 exits, the kernel kills everything else in the sandbox."""
        self.on_close()
        os._exit(0)

    def fill(self) -> None:
        data = os.read(self.fd, 1 << 16)
        if not data:
            self._exit()
        self._decoder.feed(data)
        for message in iter(self._decoder.next, None):
            if message[0] == b"net":
                self.on_network_message(*message[1:])
            elif message[0] == b"tty":
                self.on_terminal_message(*message[1:])
            elif message[0] == b"saved":
                self.on_saved()
            else:
                self._waiting.append(message)

    def next(self) -> list[bytes] | None:
        while self._waiting and self._waiting[0][0] == b"aside":
            self.send(b"aside", *self.on_aside(self._waiting.pop(0)[1:]))
        return self._waiting.pop(0) if self._waiting else None

    def receive(self) -> list[bytes]:
        while (message := self.next()) is None:
            self.fill()
        return message
