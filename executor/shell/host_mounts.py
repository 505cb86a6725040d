"""Noticing what raises no event for the workspace's files: a mount inside it, or another folder in its place."""

import os
import select
from contextlib import suppress

from executor.guest import files
from executor.runtimes.verification.mounts import MountLine, parse_mountinfo
from executor.util.paths import is_within
from executor.util.system import HOLD_ONLY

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
        # Held open, so that no new folder can get the inode of one of them.
        self._folders = {root: _hold(root) for root in roots}

    def _read(self) -> list[MountLine]:
        lines = parse_mountinfo(files.read_or_empty(_TABLE))
        return [line for line in lines if any(is_within(line.target, root) for root in self._roots)]

    def changed(self) -> bool:
        """Whether a running sandbox no longer sees what the host has at the workspace's path."""
        replaced = [root for root, folder in self._folders.items() if not _is_at(folder, root)]
        for root in replaced:
            old, self._folders[root] = self._folders[root], _hold(root)
            if old is not None:
                os.close(old)
        return self._mounts_changed() or bool(replaced)

    def _mounts_changed(self) -> bool:
        if not self._poller.poll(0):
            return False
        before, self._inside = self._inside, self._read()
        return before != self._inside

    def close(self) -> None:
        for descriptor in (self._fd, *self._folders.values()):
            if descriptor is not None:
                os.close(descriptor)
        self._fd, self._folders = None, {}


def _hold(root: str) -> int | None:
    with suppress(OSError):
        return os.open(root, HOLD_ONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    return None


def _is_at(folder: int | None, root: str) -> bool:
    try:
        status = os.lstat(root)
    except OSError:
        return folder is None
    return folder is not None and os.path.samestat(status, os.fstat(folder))
