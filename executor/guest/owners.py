"""Which action a process belongs to. Each command's shell starts a session, which its jobs keep."""

from __future__ import annotations

import os

from executor.guest import files, processes


class LineOwners:
    """In a terminal, one shell starts every job. A process is of the line during which it or its group appeared.

    The listener's thread only reads. Each change replaces the table.
    """

    def __init__(self) -> None:
        # The interactive shell. Where a program runs in its place, all that it does is of the present action.
        self.shell = 0
        self.current = b""
        self.is_running = False
        # The number of a process or a group -> the line that left it running.
        self._earlier: dict[int, bytes] = {}

    def begin(self, action: bytes) -> None:
        self.end()
        self.current, self.is_running = action, True

    def end(self) -> None:
        self.is_running = False
        if self.shell:
            earlier = {}
            for process in processes.snapshot({self.shell}).values():
                earlier[process.pid] = owner = self.of(process.pid)
                earlier.setdefault(process.group, owner)
            earlier.pop(self.shell, None)
            self._earlier = earlier

    def of(self, pid: int) -> bytes:
        earlier = self._earlier
        try:
            while earlier and pid > 1 and pid != self.shell:
                process = processes.Process(pid, files.read(f"/proc/{pid}/stat"))
                if owner := earlier.get(pid) or earlier.get(process.group):
                    return owner
                pid = process.parent
        except (OSError, IndexError):
            pass
        return self.current


class ProcessOwners:
    """The listener's thread only reads. Each change replaces the table."""

    def __init__(self) -> None:
        self._sessions: dict[int, bytes] = {}
        # The last that left a job. A daemon whose parents have all gone is taken for one of its.
        self._last_with_jobs = b""
        # The owner of every process, while there is just one.
        self._only: bytes | None = b""
        # A sandbox that has a terminal runs nothing else.
        self.of_terminal: LineOwners | None = None

    def _replace(self, sessions: dict[int, bytes], last: bytes) -> None:
        self._only = None
        self._sessions = sessions
        if set(sessions.values()) <= {last}:
            self._only = last

    def begin(self, session: int, action: bytes) -> bytes | None:
        """Gives the action that had this session before, as with one call of the Python session after another."""
        earlier = self._sessions.get(session)
        self._replace({**self._sessions, session: action}, action)
        return earlier

    def end(self, action: bytes, has_jobs: bool, python: int | None, spare: int | None) -> None:
        """What the action left behind is its own, also in sessions of their own."""
        if not has_jobs:
            self._replace(
                {session: owner for session, owner in self._sessions.items() if session == python}, action
            )
            return
        sessions = {}
        for process in processes.snapshot({spare} if spare else ()).values():
            if process.session not in sessions:
                sessions[process.session] = self._known(process.pid) or action
        if action in sessions.values():
            self._last_with_jobs = action
        self._replace(sessions, self._last_with_jobs)

    @property
    def is_only_one(self) -> bool:
        """Whether every process is of one action."""
        return self._only is not None and not self.of_terminal

    def of(self, thread: int) -> bytes:
        if self.of_terminal:
            return self.of_terminal.of(thread)
        only = self._only
        return (self._known(thread) or self._last_with_jobs) if only is None else only

    def _known(self, pid: int) -> bytes | None:
        try:
            while pid > 1:
                if owner := self._sessions.get(os.getsid(pid)):
                    return owner
                pid = processes.Process(pid, files.read(f"/proc/{pid}/stat")).parent
        except (OSError, IndexError):
            pass
        return None
