"""Whether the journal's disk is full, and the room that is set aside for when it is."""

import os
from contextlib import suppress

from executor.util.files import private_opener
from executor.util.system import allocate

_LEAST_FREE_BYTES = 1024 * 1024
# Even pruning needs a little room on the disk, so this much is set aside for it.
_RESERVE_BYTES = 2 * 1024 * 1024


def disk_is_full(folder: str, after_writing: int = 0) -> bool:
    """Whether the disk lacks the room to log an action."""
    disk = os.statvfs(folder)
    return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES + after_writing


def keep_reserve(folder: str, quota: int) -> None:
    size = min(_RESERVE_BYTES, quota // 64)
    with suppress(OSError), open(_reserve(folder), "xb", opener=private_opener) as reserve:
        allocate(reserve.fileno(), size)


def spend_reserve_if_full(folder: str) -> None:
    if disk_is_full(folder):
        with suppress(FileNotFoundError):
            os.unlink(_reserve(folder))


def _reserve(folder: str) -> str:
    return os.path.join(folder, "journal.reserve")
