"""Stopping a command before it fills the disk: `limits.disk_bytes`.

A disk's free space is cheap to ask for, but falls for anybody's writes. So it only says when to measure, and bounds
the answer. The measurement walks the folders that the sandbox can write, and counts real blocks.
"""

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from executor.model import wording
from executor.util.paths import is_within

# A disk is nearly full with this much left, or half of what it had at the start if that is less.
_RESERVE_BYTES = 1 << 30
# Free space must fall by this share of the limit, or of itself once it is short, before each measurement.
_STEP = 1 / 8
_BLOCK_BYTES = 512
# A file's timestamp lags the clock by up to a tick.
_TICK_NS = 20_000_000
_IN_MEMORY = ("/memfd:", "/dev/shm/", "/SYSV")
# The kernel keeps this folder of a dry run's layer unreadable.
_OVERLAY_WORK = "/work/work"


class DiskUsage(NamedTuple):
    total: int
    # The part of it in files that have changed since the start.
    changed: int
    # False if a folder that changed could not be read.
    is_complete: bool


class DiskLimit:
    """It shares nothing with the index or the journal. Its callers take turns, under the watcher's lock.

    `folders` are those that the sandbox can write, as the host names them. `pids` gives its processes.
    """

    def __init__(self, limit: int, folders: Iterable[str], pids: Callable[[], Iterable[int]]) -> None:
        self._limit = limit
        self._pids = pids
        given = set(folders)
        self._folders = [each for each in given if not any(is_within(each, top) for top in given - {each})]
        # Device -> a folder on it.
        self._disks: dict[int, str] = {}
        for folder in self._folders:
            with suppress(OSError):
                self._disks[os.stat(folder).st_dev] = folder
        self._reset()

    def start(self, *, has_jobs: bool = False) -> None:
        """Call before each action. While jobs run the count goes on, or each action would renew their allowance."""
        if not has_jobs:
            self._reset()

    def _reset(self) -> None:
        self._started_ns = time.time_ns() - _TICK_NS
        self._free = self._free_at_start = self._free_space()
        # Falls only, so that room which another program frees hides nothing.
        self._fallen = self._fallen_when_measured = 0
        self._added = 0
        self._total: int | None = None

    def exceeded(self) -> str | None:
        """If the sandbox's processes must be stopped now, a sentence on why. The count then starts again."""
        free, before = self._free_space(), self._free
        self._free = free
        self._fallen += sum(max(0, before.get(disk, 0) - left) for disk, left in free.items())
        fall = self._fallen - self._fallen_when_measured
        if not fall:
            return None
        short = [disk for disk, left in free.items() if left < self._reserve(disk)]
        least = min((free[disk] for disk in short), default=None)
        if fall < self._fall_worth_measuring(least):
            return None
        growth = self._measure(fall)
        if self._added > self._limit:
            reason = (
                f"The sandbox added {wording.size(self._added)} to the disk, past limits.disk_bytes "
                f"({wording.size(self._limit)}). Delete what is not needed, or raise that limit in the policy."
            )
        # Where the fall is mostly another program's, stopping this one would not save the disk.
        elif least is not None and 4 * growth >= fall:
            reason = (
                f"The sandbox added {wording.size(self._added)} to a disk that has only {wording.size(least)} left, "
                "and may not fill it, whatever limits.disk_bytes allows. Delete what is not needed, and try again."
            )
        else:
            return None
        self._reset()
        return reason

    def _reserve(self, disk: int) -> int:
        return min(_RESERVE_BYTES, self._free_at_start.get(disk, 0) // 2)

    def _fall_worth_measuring(self, least_free: int | None) -> float:
        step = self._limit * _STEP
        if least_free is not None:
            return min(step, least_free * _STEP)
        return step if self._total is None else max(step, self._limit - self._added)

    def _measure(self, fall: int) -> int:
        """Gives the growth since the last measurement."""
        usage = self._usage()
        # No walk came before the first, so there a file that changed counts whole.
        growth = usage.changed if self._total is None else usage.total - self._total
        growth = min(growth, fall) if usage.is_complete else fall
        self._added += growth
        self._total, self._fallen_when_measured = usage.total, self._fallen
        return growth

    def _free_space(self) -> dict[int, int]:
        free = {}
        for disk, folder in self._disks.items():
            try:
                status = os.statvfs(folder)
            except OSError:
                continue
            free[disk] = status.f_bavail * status.f_frsize
        return free

    def _usage(self) -> DiskUsage:
        total = changed = 0
        unread: list[str] = []
        counted: set[tuple[int, int]] = set()
        for status in (*self._deleted_but_open(), *self._walk(unread)):
            if status.st_nlink != 1:
                if (status.st_dev, status.st_ino) in counted:
                    continue
                counted.add((status.st_dev, status.st_ino))
            total += status.st_blocks * _BLOCK_BYTES
            if status.st_ctime_ns >= self._started_ns:
                changed += status.st_blocks * _BLOCK_BYTES
        return DiskUsage(total, changed, not unread)

    def _walk(self, unread: list[str]) -> Iterator[os.stat_result]:
        """`unread` receives the folders that changed and cannot be read."""
        pending = [(folder, self._started_ns) for folder in self._folders]
        while pending:
            folder, changed_ns = pending.pop()
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        with suppress(FileNotFoundError):
                            status = entry.stat(follow_symlinks=False)
                            if stat.S_ISDIR(status.st_mode):
                                pending.append((entry.path, status.st_ctime_ns))
                            yield status
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError:
                if changed_ns >= self._started_ns and not folder.endswith(_OVERLAY_WORK):
                    unread.append(folder)

    def _deleted_but_open(self) -> Iterator[os.stat_result]:
        for pid in self._pids():
            with suppress(OSError):
                for name in os.listdir(f"/proc/{pid}/fd"):
                    link = f"/proc/{pid}/fd/{name}"
                    with suppress(OSError):
                        status = os.stat(link)
                        is_deleted = stat.S_ISREG(status.st_mode) and not status.st_nlink
                        if is_deleted and not os.readlink(link).startswith(_IN_MEMORY):
                            yield status
