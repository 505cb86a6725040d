"""Noticing a file system being mounted inside the workspace, which raises no event for its files."""

import os
import select
from contextlib import suppress

from executor.guest import files
from executor.runtimes.verification.mounts import MountLine, parse_mountinfo
from executor.util.paths import is_within

_TABLE = "/proc/self/mountinfo"


class HostMounts:
    def __init__(self, roots: tuple[str, ...]) -> None:
        self._roots = roots
        self._poller = select.poll()
        self._fd: int | None = None
        # Without /proc there is no inotify either, and every look is a scan.
        with suppress(FileNotFoundError):
            self._fd = os.open(_TABLE, os.O_RDONLY)
            self._poller.register(self._fd, select.POLLPRI)
        self._inside = self._read()

    def _read(self) -> list[MountLine]:
        lines = parse_mountinfo(files.read_or_empty(_TABLE))
        return [line for line in lines if any(is_within(line.target, root) for root in self._roots)]

    def changed(self) -> bool:
        if not self._poller.poll(0):
            return False
        before, self._inside = self._inside, self._read()
        return before != self._inside

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
