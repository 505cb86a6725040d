"""What the index knows about one path, and how paths are spelled: bytes, relative to the workspace."""

from __future__ import annotations

import os
import re
import stat
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

ROOT = b"."
# A file is written under such a name, and then renamed into place.
DRAFT_PREFIX = b".executor-draft-"

# An entry is kept packed, as a "stamp": a quarter of the memory of a tuple, and compared in one step.
_LAYOUT = struct.Struct("<IIIIQqqQQ")
STAMP_BYTES = _LAYOUT.size

_SECOND = 10**9
_CLOCK_TICK = _SECOND // 40
_LATEST = 2**63 - 1


class Entry(NamedTuple):
    """The result of `lstat`. A folder's links, size and times are 0: they only echo its content."""

    mode: int
    uid: int
    gid: int
    links: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    device: int

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)


def stamp_of(status: os.stat_result) -> bytes:
    mode, inode, device, links, uid, gid, size = status[:7]
    if stat.S_ISDIR(mode):
        return _LAYOUT.pack(mode, uid, gid, 0, 0, 0, 0, inode, device)
    mtime = status.st_mtime_ns
    if not -_LATEST < mtime < _LATEST:
        mtime = _LATEST if mtime > 0 else -_LATEST
    return _LAYOUT.pack(mode, uid, gid, links, size, mtime, status.st_ctime_ns, inode, device)


def unpack(stamp: bytes) -> Entry:
    return tuple.__new__(Entry, _LAYOUT.unpack_from(stamp))


def pack(entry: Entry) -> bytes:
    return _LAYOUT.pack(*entry)


def identity(entry: Entry) -> tuple[int, int, int]:
    """What a file keeps when it is renamed or changes mode, and loses when it is written."""
    return entry.inode, entry.size, entry.mtime_ns


def set_id_bits(entry: Entry) -> int:
    """Those that make a program run as its owner or group. On a folder they mean something else."""
    if not (entry.mode & (stat.S_ISUID | stat.S_ISGID) and entry.is_file):
        return 0
    return entry.mode & (stat.S_ISUID | stat.S_ISGID if entry.mode & 0o111 else stat.S_ISUID)


def is_recent(ctime_ns: int, now_ns: int) -> bool:
    """Whether a write after `now_ns` could leave the same timestamp behind."""
    resolution = _CLOCK_TICK if ctime_ns % _SECOND else 2 * _SECOND
    return ctime_ns > now_ns - resolution


def draft_prefix(workspace: str) -> bytes:
    """Each workspace has its own, as sandboxes on two of them can share a folder."""
    return DRAFT_PREFIX + b"%08x" % zlib.crc32(os.fsencode(workspace))


def is_draft(path: bytes) -> bool:
    if DRAFT_PREFIX not in path:
        return False
    return bool(re.fullmatch(re.escape(DRAFT_PREFIX) + rb"[0-9a-f]{16}", os.path.basename(path)))


def parent_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] or ROOT


def child_of(folder: bytes, name: bytes) -> bytes:
    return name if folder == ROOT else folder + b"/" + name


def ancestors(path: bytes) -> Iterator[bytes]:
    """The folders above `path`, nearest first. A path under an extra root is not below ROOT."""
    while path not in (ROOT, b".."):
        path = parent_of(path)
        yield path
