"""Hints from the kernel about which paths to look at again.

Every file has a watch of its own. A folder's watch alone misses a write through another name of the same
file (`ln a b; echo x >> b; rm b`), and a new hard link from outside.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import threading

from executor.util.system import IS_LINUX, file_system_type, has_casefold, libc
from executor.workspace.tree.entry import child_of

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE, _DELETE_SELF, _MOVE_SELF = 0x40, 0x80, 0x100, 0x200, 0x400, 0x800
_OVERFLOW, _DONT_FOLLOW = 0x4000, 0x2000000
FOLDER_EVENTS = (
    _ATTRIB | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF | _DONT_FOLLOW
)
# A write through mmap raises nothing but CLOSE_WRITE.
ALL_EVENTS = FOLDER_EVENTS | _MODIFY | _CLOSE_WRITE

_EVENT = struct.Struct("iIII")
_READ_BYTES = 64 * 1024
_LONGEST_EVENT = _EVENT.size + 272
# A job that writes without pause must not keep a refresh going. This is more than the kernel queues.
_MOST_READS = 256

# File systems on which every write passes through this kernel. Not NFS, 9p, FUSE or SMB.
_LOCAL_FILE_SYSTEMS = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0x01021994: "tmpfs",
    0xF2F52010: "f2fs",
    0x2FC12FC1: "zfs",
    0xCA451A4E: "bcachefs",
    0x794C7630: "overlay",
}

UNWATCHED = 0


def watch_budget() -> int:
    """The limit is per user, and editors need their share of it."""
    with open("/proc/sys/fs/inotify/max_user_watches", "rb") as limit:
        return int(limit.read()) * 3 // 4


class Inotify:
    """Maps watches to paths. The names of one file share a watch."""

    def __init__(self) -> None:
        if not IS_LINUX:
            raise OSError(errno.ENOSYS, "inotify is Linux's")
        self._budget = watch_budget()
        self._libc = libc()
        self._add_watch = self._libc.inotify_add_watch
        self.descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), "inotify_init1")
        self._paths: dict[int, bytes] = {}
        self._other_paths: dict[int, set[bytes]] = {}
        self._local_devices: dict[int, bool] = {}

    def close(self) -> None:
        # The kernel takes a grace period of many milliseconds to free an instance.
        try:
            threading.Thread(target=os.close, args=[self.descriptor], daemon=True).start()
        except RuntimeError:
            # No thread can start in an exit handler.
            os.close(self.descriptor)

    def sees_all_writes(self, folder: int) -> bool:
        device = os.fstat(folder).st_dev
        if device not in self._local_devices:
            self._local_devices[device] = file_system_type(folder) in _LOCAL_FILE_SYSTEMS
        # Where case is ignored, `lstat` finds a name that an event says is gone. Only a listing tells.
        return self._local_devices[device] and not has_casefold(folder)

    def add(self, location: bytes, path: bytes, events: int) -> int:
        if len(self._paths) >= self._budget:
            return UNWATCHED
        watch: int = self._add_watch(self.descriptor, location, events)
        if watch < 0:
            if ctypes.get_errno() == errno.ENOSPC:
                self._budget = len(self._paths) * 3 // 4
            return UNWATCHED
        if self._paths.setdefault(watch, path) != path:
            self._other_paths.setdefault(watch, set()).add(path)
        return watch

    def remove(self, watch: int, path: bytes) -> None:
        others = self._other_paths.get(watch)
        if others:
            if self._paths[watch] == path:
                self._paths[watch] = others.pop()
            others.discard(path)
            if not others:
                del self._other_paths[watch]
        elif self._paths.get(watch) == path:
            del self._paths[watch]
            self._libc.inotify_rm_watch(self.descriptor, watch)

    def surplus(self) -> list[bytes]:
        """The paths to stop watching, after other programs turned out to hold much of the user's limit."""
        if len(self._paths) <= self._budget:
            return []
        return [path for watch in list(self._paths)[self._budget :] for path in self._paths_of(watch)]

    def read(self) -> tuple[set[bytes], bool]:
        """The paths that events name, and whether events were lost."""
        events: set[tuple[int, bytes]] = set()
        lost = False
        for _ in range(_MOST_READS):
            try:
                data = os.read(self.descriptor, _READ_BYTES)
            except BlockingIOError:
                break
            offset = 0
            while offset < len(data):
                watch, mask, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                events.add((watch, data[offset - length : offset].rstrip(b"\0")))
                if mask & _OVERFLOW:
                    lost = True
            if len(data) < _READ_BYTES - _LONGEST_EVENT:
                break
        else:
            lost = True
        return {
            child_of(path, name) if name else path for watch, name in events for path in self._paths_of(watch)
        }, lost

    def _paths_of(self, watch: int) -> tuple[bytes, ...]:
        return (self._paths[watch], *self._other_paths.get(watch, ())) if watch in self._paths else ()
