"""Which action a process belongs to. Each command's shell starts a session, which its jobs keep."""

from __future__ import annotations

import os

from executor.guest import files, processes


class ProcessOwners:
    """The listener's thread only reads. Each change replaces the table."""

    def __init__(self) -> None:
        self._sessions: dict[int, bytes] = {}
        # The last that left a job. A daemon whose parents have all gone is taken for one of its.
        self._last_with_jobs = b""
        # The owner of every process, while there is just one.
        self._only: bytes | None = b""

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

    def of(self, thread: int) -> bytes:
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
