"""The guest's end of the stream to the host. When it closes, the guest exits."""

from __future__ import annotations

import os

from executor.guest import files
from executor.guest.protocol import Decoder, frame


class Channel:
    def __init__(self, incoming: int, outgoing: int) -> None:
        self.fd = incoming
        self._outgoing = outgoing
        self.decoder = Decoder()

    def send(self, *fields: bytes) -> None:
        try:
            files.write_all(self._outgoing, frame(*fields))
        except OSError:
            os._exit(0)

    def fill(self) -> None:
        data = os.read(self.fd, 1 << 16)
        if not data:
            # The owner is gone. When PID 1 exits, the kernel kills everything else in the sandbox.
            os._exit(0)
        self.decoder.feed(data)

    def receive(self) -> list[bytes]:
        while (message := self.decoder.next()) is None:
            self.fill()
        return message
