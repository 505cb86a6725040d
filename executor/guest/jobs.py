"""Processes that outlive their command, and the output that they go on writing."""

from __future__ import annotations

import os

from executor.guest import files, processes
from executor.guest.protocol import RUN_FOLDER

STATUS_FOLDER = f"{RUN_FOLDER}/jobs"
UNKNOWN_STATUS = b"unknown"
_FINISHED_JOBS_KEPT = 64


class Backlog:
    """The newest unread output of the jobs that one command left behind."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._data = bytearray()
        self._dropped = 0

    def add(self, chunk: bytes) -> None:
        self._data += chunk
        if (excess := len(self._data) - self._limit) > 0:
            del self._data[:excess]
            self._dropped += excess

    def take(self) -> bytes:
        note = b"[%d earlier bytes dropped]\n" % self._dropped if self._dropped else b""
        data, self._data, self._dropped = bytes(self._data), bytearray(), 0
        return note + data


class TrackedJob:
    def __init__(self, pids: list[int], text: bytes, session: int, backlog: Backlog) -> None:
        self.number = 0
        self.pids = pids
        self.text = text
        self.session = session
        self.backlog = backlog
        self.alive = set(pids)
        self.status = UNKNOWN_STATUS
        # Bash would wait for it. A daemon that detached itself is listed, and not waited for.
        self.waitable = True
        # Finished within its command: remembered only so that `wait PID` can answer.
        self.listed = True


def _parse_listing(listing: bytes, session: int, backlog: Backlog) -> list[TrackedJob]:
    """Read `jobs -l`: a job's first line has its number, and each further process of a pipeline a line."""
    jobs: list[TrackedJob] = []
    for line in listing.splitlines():
        words = line.split(None, 2)
        if len(words) == 3 and line.startswith(b"[") and words[1].isdigit():
            condition, _, text = words[2].partition(b"  ")
            job = TrackedJob([int(words[1])], text.strip(), session, backlog)
            if condition == b"Done" or condition.startswith(b"Exit "):
                job.status = condition[5:] or b"0"
            jobs.append(job)
        elif jobs and len(words) == 3 and words[0].isdigit() and b"| " in line:
            jobs[-1].pids.append(int(words[0]))
            jobs[-1].alive.add(int(words[0]))
            jobs[-1].text += b" " + line[line.index(b"| ") :]
            jobs[-1].status = UNKNOWN_STATUS
        elif jobs:
            jobs[-1].text += b" " + line.strip()
    return jobs


class JobTable:
    def __init__(self, backlog_bytes: int, first_number: int) -> None:
        self.jobs: dict[int, TrackedJob] = {}
        self.pipes: dict[int, Backlog] = {}
        self.next_number = first_number
        self._backlog_bytes = backlog_bytes
        os.makedirs(STATUS_FOLDER, exist_ok=True)

    def new_backlog(self) -> Backlog:
        return Backlog(self._backlog_bytes)

    def adopt(
        self, listing: bytes, last_job: bytes, session: int, backlog: Backlog, exits: dict[int, int]
    ) -> None:
        """Take over the jobs of a shell that has exited. `exits` has those that were reaped since."""
        found = _parse_listing(listing, session, backlog)
        pid, _, status = last_job.partition(b" ")
        if pid.isdigit() and status.isdigit():
            if not any(job.pids[-1] == int(pid) for job in found):
                found.append(TrackedJob([int(pid)], b"", session, backlog))
                found[-1].listed = False
            next(job for job in found if job.pids[-1] == int(pid)).status = status
        existing = processes.pids()
        for job in found:
            job.text = job.text.rstrip(b" &")
            job.alive &= existing
            if job.pids[-1] in exits:
                job.status = b"%d" % exits[job.pids[-1]]
            self._add(job)

    def adopt_strays(self, ours: set[int], backlog: Backlog) -> None:
        """List each daemon that detached itself as a job of its own."""
        known = ours.union(*[job.alive for job in self.jobs.values()])
        backlogs = {job.session: job.backlog for job in self.jobs.values()}
        for pid, process in processes.snapshot(known).items():
            if process.parent == 1 and process.running:
                text = files.read_or_empty(f"/proc/{pid}/cmdline", 400).replace(b"\0", b" ").strip()
                job = TrackedJob([pid], text, process.session, backlogs.get(process.session, backlog))
                job.waitable = False
                self._add(job)

    def _add(self, job: TrackedJob) -> None:
        # Unlisted jobs count downwards, so that the visible numbers have no gaps.
        job.number = self.next_number if job.listed else min([0, *self.jobs]) - 1
        self.next_number += job.listed
        self.jobs[job.number] = job
        if not job.alive:
            self._publish(job)
        finished = [number for number, other in self.jobs.items() if not other.alive]
        for number in finished[:-_FINISHED_JOBS_KEPT]:
            del self.jobs[number]
            files.remove(f"{STATUS_FOLDER}/{number}")

    def note_exit(self, pid: int, status: int) -> None:
        for job in self.jobs.values():
            if pid in job.alive:
                job.alive.remove(pid)
                if pid == job.pids[-1]:
                    job.status = b"%d" % status
                if not job.alive:
                    self._publish(job)

    @staticmethod
    def _publish(job: TrackedJob) -> None:
        try:  # noqa: SIM105 - a command can fill or remove the folder; `wait` then keeps waiting
            files.write(f"{STATUS_FOLDER}/{job.number}", job.status + b"\n")
        except OSError:
            pass

    def drain(self, fd: int) -> None:
        if chunk := os.read(fd, 65536):
            self.pipes[fd].add(chunk)
        else:
            del self.pipes[fd]
            os.close(fd)

    def drain_now(self, backlog: Backlog) -> None:
        for fd in [fd for fd, owner in self.pipes.items() if owner is backlog]:
            if files.waiting_bytes(fd):
                self.drain(fd)

    def release(self, backlog: Backlog) -> None:
        for fd in [fd for fd, owner in self.pipes.items() if owner is backlog]:
            del self.pipes[fd]
            os.close(fd)

    def running(self) -> list[TrackedJob]:
        return [job for job in self.jobs.values() if job.alive]
