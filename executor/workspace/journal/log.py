"""Finding entries in the log by what a person types."""

import time
from collections.abc import Container
from dataclasses import replace

from executor.model.changes import EntryKind, LogEntry
from executor.model.errors import JournalError
from executor.workspace.journal.lock import WorkspaceLock
from executor.workspace.journal.plan import deleted_by_jobs, is_git_bookkeeping
from executor.workspace.journal.store import JournalStore, LoggedEntry
from executor.workspace.journal.version import changes_of


class EntryLog:
    def __init__(self, store: JournalStore, lock: WorkspaceLock) -> None:
        self._store = store
        self._lock = lock

    def with_changes(self, found: LoggedEntry) -> LogEntry:
        position, entry = found
        return entry if is_quiet(entry) else replace(entry, changes=changes_of(self._store.deltas(position)))

    def find(self, prefix: str) -> LoggedEntry:
        prefix = prefix.strip()
        if exact := self._store.entry(prefix):
            return _unexpired(exact)
        matches = [found for found in self._store.entries() if _starts_with(found[1].id, prefix)]
        quiet = self._lock.quiet_actions()
        if prefix in quiet or not matches:
            matches = [
                (position, LogEntry(action_id, EntryKind.ACTION, 0, ""))
                for action_id, position in quiet.items()
                if _starts_with(action_id, prefix)
            ]
        matches = [found for found in matches if found[1].id == prefix][:1] or matches
        if not matches:
            raise JournalError(f"this workspace has no action {prefix!r}. `executor log` lists them.")
        if len(matches) > 1:
            ids = ", ".join(entry.id for _, entry in matches[:5])
            raise JournalError(f"{prefix!r} starts more than one id ({ids}). Give more of it.")
        return _unexpired(matches[0])

    def last_action(self) -> LoggedEntry | None:
        """The newest action in effect that, itself or by its jobs, changed something that a person would miss."""
        had_jobs: set[str] = set()
        for position, entry in self._store.entries():
            had_jobs.update(entry.jobs_of)
            if entry.kind == EntryKind.ACTION and not entry.undone:
                _unexpired((position, entry))
                if not is_git_bookkeeping(self._store, self._store.deltas(position)) or (
                    entry.id in had_jobs and deleted_by_jobs(self._store, [(position, entry)])
                ):
                    return position, entry
        return None

    def since(self, first: LoggedEntry) -> list[LoggedEntry]:
        """`first` and the actions and undos after it, newest first."""
        later = [
            _unexpired((position, entry))
            for position, entry in self._store.entries(first[0])
            if entry.kind != EntryKind.BACKGROUND
        ]
        return later if is_quiet(first[1]) else [*later, first]

    def later_changing(self, after: int, paths: Container[bytes]) -> list[str]:
        """The ids of the later actions in effect, and jobs' entries, that changed any of `paths`."""
        return [
            entry.id
            for position, entry in self._store.entries(after)
            if entry.kind != EntryKind.UNDO and not entry.undone
            if any(delta.path in paths for delta in self._store.deltas(position))
        ]

    def left_by_jobs(self, after: int) -> tuple[str, ...]:
        """A sentence on the jobs' entries that an undo leaves, since a person's edits may be among them."""
        entries = self._store.entries(after)
        ids = [entry.id for _, entry in entries if entry.kind == EntryKind.BACKGROUND and not entry.undone]
        if not ids:
            return ()
        listed = ", then ".join(ids[:5]) + (", ..." if len(ids) > 5 else "")
        return (
            f"Files also changed later, while background jobs ran. To take that back too: executor undo {listed}",
        )

    def paths_changed_in_background(self, after: int) -> set[bytes]:
        return {
            delta.path
            for position, entry in self._store.entries(after)
            if entry.kind == EntryKind.BACKGROUND
            for delta in self._store.deltas(position)
        }


def is_quiet(entry: LogEntry) -> bool:
    """Of an action that changed nothing, only the id is kept."""
    return not entry.time


def _starts_with(entry_id: str, prefix: str) -> bool:
    return bool(prefix) and entry_id.lower().startswith(prefix.lower())


def _unexpired(found: LoggedEntry) -> LoggedEntry:
    entry = found[1]
    if entry.expired:
        day = time.strftime("%Y-%m-%d", time.localtime(entry.time))
        raise JournalError(
            f"action {entry.id} of {day} has expired: the journal no longer holds its changes. "
            "Actions expire after limits.journal_days, or by `executor log prune`."
        )
    return found
