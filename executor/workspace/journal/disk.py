"""Room on the store's disk. Even pruning needs a little, so a reserve is set aside for that."""

import os
import sys
from contextlib import suppress

from executor.util.files import private_opener

_LEAST_FREE_BYTES = 1024 * 1024
_RESERVE_BYTES = 2 * 1024 * 1024


def is_full(folder: str, after_writing: int = 0) -> bool:
    """Whether the disk lacks the room to log an action."""
    disk = os.statvfs(folder)
    return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES + after_writing


def keep_reserve(folder: str, quota: int) -> None:
    size = min(_RESERVE_BYTES, quota // 64)
    with suppress(OSError), open(_reserve(folder), "xb", opener=private_opener) as reserve:
        if sys.platform == "linux":
            os.posix_fallocate(reserve.fileno(), 0, size)
        else:
            reserve.write(bytes(size))


def spend_reserve_if_full(folder: str) -> None:
    if is_full(folder):
        with suppress(FileNotFoundError):
            os.unlink(_reserve(folder))


def _reserve(folder: str) -> str:
    return os.path.join(folder, "journal.reserve")
