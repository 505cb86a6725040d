"""What the person types, on its way to the sandbox."""

import re
import threading
from collections.abc import Callable

from executor.guest.terminal import WINDOW

_KEPT_BYTES = 1 << 20
_PASTE_MARK = re.compile(rb"\x1b\[20[01]~")


def typed_lines(keys: bytes) -> list[str]:
    """The lines that these keys finish, as far as typing, pasting and rubbing out tell."""
    lines = []
    for raw in re.split(rb"\r\n?|\n", _PASTE_MARK.sub(b"", keys))[:-1]:
        kept: list[str] = []
        for character in raw.decode(errors="surrogateescape"):
            if character in "\x7f\b":
                del kept[-1:]
            else:
                kept.append(character)
        lines.append("".join(kept))
    return lines


class Keys:
    """It outlasts a sandbox, so that a new shell gets the keys that the last one had not acted on.

    Positions count from the first key. Any thread may call it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._kept = bytearray()
        self._first_kept = 0
        self._has_ended = False
        self._send: Callable[[bytes], None] | None = None
        # Where the present sandbox's input began, how far it was sent and taken, and how far its shell has read.
        self._origin = self._sent = self._taken = self._read = 0

    def add(self, data: bytes) -> None:
        """It waits while the sandbox is far behind. Empty is the end of the input."""
        with self._changed:
            self._changed.wait_for(lambda: self._first_kept + len(self._kept) - self._sent < WINDOW)
            if (old := self._sent - self._first_kept - _KEPT_BYTES) > _KEPT_BYTES:
                del self._kept[:old]
                self._first_kept += old
            self._kept += data
            self._has_ended = not data
            self._pass_on()

    def connect(self, send: Callable[[bytes], None]) -> None:
        with self._changed:
            self._send = send
            self._origin = self._taken = self._read = self._sent
            self._pass_on()

    def disconnect(self, send_again: bool) -> None:
        with self._changed:
            self._send = None
            if send_again and self._read >= self._first_kept:
                self._sent = self._read

    def note_taken(self, count: int) -> None:
        with self._changed:
            self._taken += count
            self._pass_on()

    def note_read(self, count: int) -> bytes:
        """The shell has read `count` bytes in all. Gives those that it has read since the last call."""
        with self._changed:
            start, self._read = self._read, min(max(self._read, self._origin + count), self._sent)
            if start < self._first_kept:
                return b""
            return bytes(self._kept[start - self._first_kept : self._read - self._first_kept])

    def _pass_on(self) -> None:
        if self._send is None:
            return
        start = self._sent - self._first_kept
        if data := bytes(self._kept[start : max(start, self._taken + WINDOW - self._first_kept)]):
            self._sent += len(data)
            self._send(data)
            self._changed.notify_all()
        if self._has_ended and self._sent == self._first_kept + len(self._kept):
            self._has_ended = False
            self._send(b"")
