"""Every commit that a ref in the workspace has named, in order, with who put it there.

The file is a header with its own length, and then a line for each tip. A commit costs one small append.
"""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from executor.util.files import write_atomically

_HEADER = b"tips 1 %012d\n"
_HEADER_BYTES = len(_HEADER % 0)
_LINES = re.compile(rb"(?>(?:[ps](?:[0-9a-f]{64}|[0-9a-f]{40})\n)*)")
_RECENT_TIPS = 10_000


class TipLog:
    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "tips")
        self._stamp: tuple[int, int] | None = None
        # True for a person's, oldest first. A tip stays with whoever had it first.
        self.tips: dict[bytes, bool] = {}

    def load(self) -> bool:
        """False if the file is missing or damaged."""
        with suppress(FileNotFoundError):
            if self._stamp == self._stamp_now():
                return True
            with open(self._path, "rb") as file:
                header, lines = file.read(_HEADER_BYTES), file.read()
            length = re.fullmatch(rb"tips 1 (\d{12})\n", header)
            # A kill between the append and the header leaves more than it says, and never less.
            if length and len(lines) >= int(length[1]) and _LINES.fullmatch(lines):
                self.tips = {line[1:]: line.startswith(b"p") for line in lines.split()}
                self._stamp = self._stamp_now()
                return True
        return False

    def _stamp_now(self) -> tuple[int, int]:
        status = os.stat(self._path)
        return status.st_size, status.st_ctime_ns

    def add(self, tips: Iterable[tuple[bytes, bool]]) -> None:
        new: dict[bytes, bool] = {}
        for tip, by_person in tips:
            if tip not in self.tips:
                new.setdefault(tip, by_person)
        if new:
            with open(self._path, "r+b") as file:
                file.seek(0, os.SEEK_END)
                file.write(_lines(new))
                length = file.tell() - _HEADER_BYTES
                file.seek(0)
                file.write(_HEADER % length)
            self.tips |= new
            self._stamp = self._stamp_now()

    def rewrite(self, tips: dict[bytes, bool]) -> None:
        lines = _lines(tips)
        write_atomically(self._path, _HEADER % len(lines) + lines)
        self.tips, self._stamp = tips, self._stamp_now()

    def trim(self, current: Collection[bytes]) -> None:
        """Keep the tips that refs name now, and each side's latest."""
        if len(self.tips) > len(current) + 3 * _RECENT_TIPS:
            kept = set(current)
            for side in (True, False):
                kept.update(
                    [tip for tip, by_person in self.tips.items() if by_person is side][-_RECENT_TIPS:]
                )
            self.rewrite({tip: by_person for tip, by_person in self.tips.items() if tip in kept})


def _lines(tips: dict[bytes, bool]) -> bytes:
    return b"".join((b"p%s\n" if by_person else b"s%s\n") % tip for tip, by_person in tips.items())
