"""The guest's stream with a terminal's messages taken out of it, so that no lock comes between a key and its echo."""

import queue
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from executor.guest.protocol import Decoder, frame
from executor.model.errors import SandboxLost
from executor.model.spec import Stream
from executor.runtimes.channel import Channel
from executor.util.forks import drop_on_fork


class TerminalStream(Channel):
    """`on_message` is called on a thread of its own, and may take its time: the guest's window bounds what waits."""

    def __init__(self, stream: Stream, on_message: Callable[[list[bytes]], None], decoder: Decoder) -> None:
        ours, self._forward = socket.socketpair()
        super().__init__(ours)
        drop_on_fork(self._forward)
        self._stream = stream
        self._decoder = decoder
        self._on_message = on_message
        self._sending = threading.Lock()
        self._messages: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        for work in (self._sort, self._deliver):
            threading.Thread(target=work, name="executor-terminal", daemon=True).start()

    def send(self, data: bytes) -> None:
        with self._sending:
            self._stream.send(data)

    def tell(self, kind: bytes, data: bytes) -> None:
        """A message that has no reply. The loss of the sandbox shows in other ways."""
        with suppress(SandboxLost):
            self.send(frame(b"tty", kind, data))

    def _sort(self) -> None:
        decoder, poller = self._decoder, select.poll()
        with self._forward, suppress(SandboxLost, OSError, ValueError):
            poller.register(self._stream.fileno(), select.POLLIN)
            # Readable only once our own end has been closed.
            poller.register(self._forward, select.POLLIN)
            while self._forward.fileno() not in dict(poller.poll()):
                decoder.feed(self._stream.receive())
                for message in iter(decoder.next, None):
                    if message[0] == b"tty":
                        self._messages.put(message[1:])
                    else:
                        self._forward.sendall(frame(*message))
        self._messages.put(None)

    def _deliver(self) -> None:
        try:
            for message in iter(self._messages.get, None):
                self._on_message(message)
        except ValueError:
            # The guest broke the protocol. Whoever next uses the link finds it closed.
            with suppress(OSError):
                self._forward.shutdown(socket.SHUT_RDWR)
