"""What the kernel knows about a file beyond `lstat`: when it was made, and what a mapping of it shows."""

import struct
from enum import Enum, auto

from executor.util.system import file_system_type, libc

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


def mappings_in(folder: int) -> Mappings:
    return _MAPPINGS.get(file_system_type(folder) or 0, Mappings.UNSEEN)


def birth_ns(folder: int, name: bytes) -> int:
    """When the inode was made, which no call can set on Linux. 0 if that is not known."""
    import ctypes

    statx = ctypes.create_string_buffer(_STATX_BYTES)
    call = getattr(libc(), "statx", None)
    if call is None or call(folder, name, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, statx):
        return 0
    known, seconds, nanoseconds = _STATX.unpack_from(statx)
    return int(seconds * 10**9 + nanoseconds) if known & _STATX_BTIME else 0
