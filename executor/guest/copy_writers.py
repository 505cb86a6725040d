"""Which action wrote each path of a copy, while jobs of several actions are running.

Only the sandbox writes to a copy, so nothing is claimed or saved here. The host asks, as it takes each change back.
"""

from __future__ import annotations

import os

from executor.guest import open_files, system_calls
from executor.guest.owners import ProcessOwners

_DATABASE_SIDES = (b"-wal", b"-journal")


class CopyWriters:
    def __init__(self, owners: ProcessOwners) -> None:
        self._owners = owners
        # Path -> the action whose call last named it: since the last exchange began, and in the two spans before.
        self._heard: dict[bytes, bytes] = {}
        self._present: dict[bytes, bytes] = {}
        self._earlier: dict[bytes, bytes] = {}
        self._below: dict[bytes, bytes] = {}
        self._holders: dict[int, tuple[int, str]] | None = None

    def hear(
        self, thread: int, targets: tuple[tuple[int, int | None, int | None], ...], arguments: tuple[int, ...]
    ) -> None:
        """On the listener's thread."""
        if not self._owners.is_only_one:
            for effect, given in system_calls.named_paths(thread, targets, arguments):
                self._heard[system_calls.resolve(thread, given, effect)[0]] = self._owners.of(thread)

    def begin_exchange(self) -> None:
        self._earlier, self._present, self._heard = self._present, self._heard, {}
        self._below, self._holders = {}, None
        for path, owner in list(self._present.items()):
            while (path := os.path.dirname(path)) not in self._below:
                self._below[path] = owner

    def of(self, path: bytes) -> bytes:
        """Empty if nothing speaks against the action in hand."""
        if self._owners.is_only_one and not self._present:
            return b""
        names = [path, *(path + ending for ending in _DATABASE_SIDES)]
        heard = (table[name] for table in (self._heard, self._present) for name in names if name in table)
        # A call is heard before it is made, so its change may have missed the last exchange.
        return next(heard, b"") or self._holder_of(path) or self._earlier.get(path) or self._by_folder(path)

    def _holder_of(self, path: bytes) -> bytes:
        if self._holders is None:
            self._holders = open_files.writers()
        try:
            return self._owners.of(self._holders[os.lstat(path).st_ino][0])
        except (OSError, KeyError):
            return b""

    def _by_folder(self, path: bytes) -> bytes:
        """A folder goes with what is in it, and a file with a folder that was moved."""
        owner = self._below.get(path)
        while not owner and path != b"/":
            owner = self._present.get(path := os.path.dirname(path))
        return owner or b""
