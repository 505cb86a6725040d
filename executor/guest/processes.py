"""The sandbox's process table."""

from __future__ import annotations

import ctypes
import os
import signal
import time

from executor.guest import files

_MADV_POPULATE_WRITE = 23
_LARGEST_RECLAIMED = 4 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


class Process:
    def __init__(self, pid: int, stat_line: bytes) -> None:
        fields = stat_line.rpartition(b") ")[2].split()
        self.pid = pid
        self.parent = int(fields[1])
        self.group = int(fields[2])
        self.session = int(fields[3])
        self.threads = int(fields[17])
        self.resident_pages = int(fields[21])
        # A thread group whose leader has exited shows as a zombie while its other threads run on.
        self.running = fields[0] != b"Z" or self.threads > 1
        self.is_awake = self.running and fields[0] not in (b"T", b"t")

    def is_subshell_of(self, shell: int) -> bool:
        """Whether it is a copy of that shell, and none of its jobs."""
        command = files.read_or_empty(f"/proc/{self.pid}/cmdline") if self.group == shell else None
        return command == files.read_or_empty(f"/proc/{shell}/cmdline")

    def _status(self) -> dict[bytes, bytes]:
        lines = files.read_or_empty(f"/proc/{self.pid}/status").splitlines()
        return {name: value for name, _, value in (line.partition(b":\t") for line in lines)}

    def handles(self, number: int) -> bool:
        """Also where the system does not tell."""
        return _has_signal(self._status().get(b"SigCgt", b"-1"), number)

    def is_stopping(self) -> bool:
        """Whether it has stopped by now, or will before it runs any more of its own code."""
        status = self._status()
        # Between the two, a signal that was taken is neither pending nor in force.
        return _has_signal(status.get(b"ShdPnd", b"0"), signal.SIGSTOP) or any(
            each.get(b"State", b"X")[:1] in b"TtZX" for each in (status, self._status())
        )


def _has_signal(mask: bytes, number: int) -> bool:
    return bool(int(mask, 16) >> (number - 1) & 1)


def pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name[0] <= "9"} - {1}


def snapshot(but_for: set[int] | tuple[()] = ()) -> dict[int, Process]:
    lines = ((pid, files.read_or_empty(f"/proc/{pid}/stat")) for pid in pids().difference(but_for))
    return {pid: Process(pid, line) for pid, line in lines if line}


def family(table: dict[int, Process], roots: set[int]) -> set[int]:
    """The roots that exist, and all their descendants."""
    children: dict[int, list[int]] = {}
    for process in table.values():
        children.setdefault(process.parent, []).append(process.pid)
    found = set()
    queue = [pid for pid in roots if pid in table]
    while queue:
        pid = queue.pop()
        if pid not in found:
            found.add(pid)
            queue += children.get(pid, ())
    return found


def parents_first() -> list[Process]:
    table = snapshot()
    order = [process for process in table.values() if process.parent not in table]
    for parent in order:
        order += [process for process in table.values() if process.parent == parent.pid]
    return order


def await_stop(pid: int) -> None:
    """Only for a moment: one that waits in a system call of ours stops when that has ended."""
    for _ in range(20):
        line = files.read_or_empty(f"/proc/{pid}/stat")
        if not (line and Process(pid, line).is_awake):
            return
        time.sleep(0.001)


def send(pid: int, number: int) -> None:
    try:  # noqa: SIM105 - importing contextlib would slow every start
        os.kill(pid, number)
    except ProcessLookupError:
        pass


def kill_child(pid: int) -> None:
    send(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def reclaim_pages() -> None:
    """After a fork, the first write to each of our pages is a fault. Take them all now, where the kernel can."""
    for line in files.read_or_empty("/proc/self/maps").splitlines():
        place, _, rest = line.partition(b" ")
        if rest.startswith(b"rw-p"):
            start, end = (int(edge, 16) for edge in place.split(b"-"))
            if end - start <= _LARGEST_RECLAIMED:
                _madvise(start, end - start, _MADV_POPULATE_WRITE)


def kill_descendants(root: int, spared: set[int]) -> None:
    """Kill all under a stopped subreaper. Nothing can escape it, and its zombies keep a fork bomb from growing."""
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        table = snapshot()
        victims = [
            pid for pid in family(table, {root}) - family(table, spared) - {root} if table[pid].running
        ]
        if not victims:
            return
        for pid in victims:
            send(pid, signal.SIGKILL)
        time.sleep(0.001)


def kill_families(roots: set[int]) -> None:
    """Kill these processes and their descendants, all stopped first so that none is orphaned out of sight."""
    stopped: set[int] = set()
    while fresh := family(snapshot(), roots | stopped) - stopped:
        for pid in fresh:
            send(pid, signal.SIGSTOP)
        stopped |= fresh
    for pid in stopped:
        send(pid, signal.SIGKILL)
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline and any(p.running for p in snapshot().values() if p.pid in stopped):
        time.sleep(0.001)
