"""Noticing that a command ran into the memory or process limit, and standing in for a missing cgroup."""

from __future__ import annotations

import os
import signal
import time

from executor.guest import files, processes
from executor.guest.view import LIMIT_FILES, cgroup_file

# Slots that must stay free for the next command to start and do something.
PROCESS_HEADROOM = 8

_EVENT_FILES = {
    b"memory": (("memory/memory.oom_control", "memory.events"), b"oom_kill "),
    b"processes": (("pids/pids.events", "pids.events"), b"max "),
}
_PAGE = os.sysconf("SC_PAGE_SIZE")


def _number_after(label: bytes, text: bytes) -> int:
    return int(text.partition(label)[2].split()[0]) if label in text else 0


class LimitWatch:
    def __init__(self, memory_bytes: int, max_processes: int) -> None:
        self._memory_bytes = memory_bytes
        self._max_processes = max_processes
        self._counters = {}
        for limit, (names, label) in _EVENT_FILES.items():
            ceiling = files.read_or_empty(cgroup_file("", LIMIT_FILES[limit.decode()]) or "").strip()
            path = cgroup_file("", names)
            if path and ceiling.isdigit() and int(ceiling) <= max(memory_bytes, max_processes):
                self._counters[limit] = (os.open(path, os.O_RDONLY), label)
        self._counts = self._read_counters()
        self._hit: set[bytes] = set()
        self.needs_watching = len(self._counters) < len(_EVENT_FILES)
        self._next_look = 0.0

    def _read_counters(self) -> dict[bytes, int]:
        return {
            name: _number_after(label, os.pread(fd, 512, 0)) for name, (fd, label) in self._counters.items()
        }

    def take_hits(self) -> set[bytes]:
        """The limits that were run into since the last call."""
        before, self._counts = self._counts, self._read_counters()
        hit, self._hit = self._hit, set()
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
        resident = sum(process.resident_pages for process in table.values()) * _PAGE
        if b"memory" not in self._counters and resident > self._memory_bytes:
            self._kill_largest_if_over(table)
        self._next_look = started + max(0.02, 5 * (time.monotonic() - started))

    def _kill_largest_if_over(self, table: dict[int, processes.Process]) -> None:
        # Resident sizes count shared pages once per process; proportional ones are slower and exact.
        sizes = {}
        for pid, process in table.items():
            rollup = files.read_or_empty(f"/proc/{pid}/smaps_rollup")
            own = _number_after(b"\nPss:", rollup) - _number_after(b"\nPss_File:", rollup)
            sizes[pid] = own * 1024 if rollup else process.resident_pages * _PAGE
        if sum(sizes.values()) > self._memory_bytes:
            processes.send(max(sizes, key=sizes.__getitem__), signal.SIGKILL)
            self._hit.add(b"memory")
