"""Noticing that a command ran into the memory or process limit, and standing in for a missing cgroup."""

from __future__ import annotations

import os
import signal
import time

from executor.guest import files, lockdown, processes
from executor.guest.protocol import RUN_FOLDER
from executor.guest.view import LIMIT_FILES, cgroup_file

# Slots that must stay free for the next command to start and do something.
PROCESS_HEADROOM = 8
SHARED_MEMORY = "/dev/shm"

_EVENT_FILES = {
    b"memory": (("memory/memory.oom_control", "memory.events"), b"oom_kill "),
    b"processes": (("pids/pids.events", "pids.events"), b"max "),
}
_PAGE = os.sysconf("SC_PAGE_SIZE")


def tmpfs_sizes(memory_bytes: int) -> dict[str, int]:
    """The folders whose files take memory. Full, they leave enough for the command that empties them."""
    return {SHARED_MEMORY: memory_bytes // 2, RUN_FOLDER: memory_bytes // 4}


def _bytes_in(folder: str) -> int:
    usage = os.statvfs(folder)
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


def _number_after(label: bytes, text: bytes) -> int:
    return int(text.partition(label)[2].split()[0]) if label in text else 0


class LimitWatch:
    def __init__(self, memory_bytes: int, max_processes: int) -> None:
        self._memory_bytes = memory_bytes
        self._max_processes = max_processes
        self._counters = {}
        asked = {b"memory": memory_bytes, b"processes": max_processes}
        for limit, (names, label) in _EVENT_FILES.items():
            ceiling = files.read_or_empty(cgroup_file("", LIMIT_FILES[limit.decode()]) or "").strip()
            path = cgroup_file("", names)
            if path and ceiling.isdigit() and int(ceiling) <= asked[limit]:
                self._counters[limit] = (os.open(path, os.O_RDONLY), label)
        self._counts = self._read_counters()
        self._hit: set[bytes] = set()
        self.needs_watching = len(self._counters) < len(_EVENT_FILES)
        self._next_look = 0.0
        self._in_files = 0
        self._shared_memory_was_full = False

    def _read_counters(self) -> dict[bytes, int]:
        return {
            name: _number_after(label, os.pread(fd, 512, 0)) for name, (fd, label) in self._counters.items()
        }

    def take_hits(self) -> set[bytes]:
        """The limits that were run into since the last call."""
        before, self._counts = self._counts, self._read_counters()
        hit, self._hit = self._hit, set()
        usage = os.statvfs(SHARED_MEMORY)
        is_full = usage.f_blocks > 0 and usage.f_bfree == 0
        if is_full and not self._shared_memory_was_full:
            hit.add(b"shared memory")
        self._shared_memory_was_full = is_full
        if self.needs_watching:
            # The next command answers only for what it adds.
            self._left_for_processes()
        return hit | {name for name, count in self._counts.items() if count > before[name]}

    def table_is_full(self, table: dict[int, processes.Process]) -> bool:
        return sum(process.threads for process in table.values()) >= self._max_processes - PROCESS_HEADROOM

    def watch(self) -> None:
        started = time.monotonic()
        if not self.needs_watching or started < self._next_look:
            return
        table = processes.snapshot()
        if b"processes" not in self._counters and self.table_is_full(table):
            self._hit.add(b"processes")
        if b"memory" not in self._counters and table:
            allowance = self._left_for_processes()
            if sum(process.resident_pages for process in table.values()) * _PAGE > allowance:
                self._kill_largest_if_over(table, allowance)
        self._next_look = started + max(0.02, 5 * (time.monotonic() - started))

    def _left_for_processes(self) -> int:
        sizes = tmpfs_sizes(self._memory_bytes)
        before, self._in_files = self._in_files, sum(map(_bytes_in, sizes))
        # Where the runtime could set no size, a command that fills them further ends, and one that empties them runs.
        counted = self._in_files if self._in_files > before else min(self._in_files, sum(sizes.values()))
        return self._memory_bytes - counted

    def _kill_largest_if_over(self, table: dict[int, processes.Process], allowance: int) -> None:
        # Resident sizes count shared pages once per process; proportional ones are slower and exact.
        sizes, mapped = {}, 0
        for pid, process in table.items():
            rollup = files.read_or_empty(f"/proc/{pid}/smaps_rollup")
            own = _number_after(b"\nPss:", rollup) - _number_after(b"\nPss_File:", rollup)
            sizes[pid] = own * 1024 if rollup else process.resident_pages * _PAGE
            mapped += _number_after(b"\nPss_Shmem:", rollup) * 1024
        # A file in memory that is also mapped has been counted already.
        used = sum(sizes.values()) - min(mapped, self._in_files)
        if lockdown.is_on_gvisor():
            # gVisor has no proportional sizes, but its totals are those of this sandbox alone.
            totals = files.read_or_empty("/proc/meminfo")
            used = (_number_after(b"AnonPages:", totals) - _number_after(b"Shmem:", totals)) * 1024
        if used > allowance:
            processes.send(max(sizes, key=sizes.__getitem__), signal.SIGKILL)
            self._hit.add(b"memory")
