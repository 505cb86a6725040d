"""What the kernel knows about a file beyond `lstat`: when it was made, and whether anyone can write to it."""

import fcntl
import signal
import struct
import sys
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from typing import Any

_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_STATX = struct.Struct("=I76xqI")
_STATX_BYTES = 256


class Mappings(Enum):
    """What a file system shows of a shared, writable mapping."""

    # It counts as a writer, and its first write moves the file's ctime.
    TIMED = auto()
    # It counts as a writer, and moves no time.
    UNTIMED = auto()
    # Neither can be relied on, as on overlayfs.
    UNSEEN = auto()


_EXT, _XFS, _BTRFS, _F2FS, _ZFS, _TMPFS = 0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0x01021994
_MAPPINGS = dict.fromkeys((_EXT, _XFS, _BTRFS, _F2FS, _ZFS), Mappings.TIMED) | {_TMPFS: Mappings.UNTIMED}


@cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)


def _buffer() -> Any:
    import ctypes

    return ctypes.create_string_buffer(_STATX_BYTES)


def mappings_in(folder: int) -> Mappings:
    statfs = _buffer()
    if sys.platform != "linux" or _libc().fstatfs(folder, statfs):
        return Mappings.UNSEEN
    return _MAPPINGS.get(struct.unpack_from("L", statfs)[0] & 0xFFFFFFFF, Mappings.UNSEEN)


def birth_ns(folder: int, name: bytes) -> int:
    """When the inode was made, which no call can set on Linux. 0 if that is not known."""
    statx = _buffer()
    call = getattr(_libc(), "statx", None)
    if call is None or call(folder, name, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, statx):
        return 0
    known, seconds, nanoseconds = _STATX.unpack_from(statx)
    return int(seconds * 10**9 + nanoseconds) if known & _STATX_BTIME else 0


def may_have_writer(descriptor: int) -> bool:
    """The kernel grants a read lease only on a file that nobody has open for writing, under any name."""
    if sys.platform == "linux":
        with suppress(OSError):
            # An open that meets the lease signals its holder. SIGIO would end this process; SIGURG is ignored.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            return False
    return True
