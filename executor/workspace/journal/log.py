"""Finding entries in the log by what a person types."""

import os
import time
from collections.abc import Container
from dataclasses import replace

from executor.model.changes import EntryKind, LogEntry
from executor.model.errors import InputError, JournalError
from executor.secrets.redaction import Redactor
from executor.workspace.journal.lock import WorkspaceLock
from executor.workspace.journal.plan import is_git_bookkeeping
from executor.workspace.journal.store import JournalStore, LoggedEntry
from executor.workspace.journal.version import changes_of

RANGE_MARK = ".."
_DONE_ON_PURPOSE = (EntryKind.ACTION, EntryKind.UNDO)


class EntryLog:
    def __init__(self, store: JournalStore, lock: WorkspaceLock) -> None:
        self._store = store
        self._lock = lock

    def with_changes(self, found: LoggedEntry) -> LogEntry:
        position, entry = found
        if is_quiet(entry) or entry.kind == EntryKind.CHECKPOINT:
            return entry
        # Version 1 of the journal kept a command's text as it was typed.
        text = Redactor().text(entry.text)
        return replace(entry, text=text, changes=changes_of(self._store.deltas(position)))

    def find(self, prefix: str) -> LoggedEntry:
        """By its id or the start of it, or the newest checkpoint of that name."""
        if not isinstance(prefix, str):
            raise InputError(f"an id or a checkpoint's name must be a str, not {type(prefix).__name__}.")
        prefix = prefix.strip().encode(errors="backslashreplace").decode()
        if exact := self._store.entry(prefix) or self.checkpoint(prefix):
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
            raise JournalError(
                f"this workspace has no action {prefix!r}, and no such checkpoint. `executor log` lists them."
            )
        if len(matches) > 1:
            ids = ", ".join(entry.id for _, entry in matches[:5])
            raise JournalError(f"{prefix!r} starts more than one id ({ids}). Give more of it.")
        return _unexpired(matches[0])

    def checkpoint(self, name: str) -> LoggedEntry | None:
        return next((found for found in self._store.checkpoints() if found[1].text == name), None)

    def sandbox_work(self, after: int, through: int | None = None) -> list[LoggedEntry]:
        """Newest first: the actions, undos and jobs' changes between two places in the log."""
        return [
            _unexpired((position, entry))
            for position, entry in self._store.entries(after)
            if through is None or position <= through
            if entry.kind in _DONE_ON_PURPOSE
            or (entry.kind == EntryKind.BACKGROUND and (entry.started_by or entry.expired))
        ]

    def in_range(self, text: str) -> list[LoggedEntry]:
        """Newest first: the sandbox's work after FROM, up to and with TO. Either may be left out."""
        ends = text.split(RANGE_MARK)
        if len(ends) != 2 or "..." in text:
            raise InputError(f"{text!r} is no range. Write FROM..TO, FROM.. or ..TO, with two dots.")
        start, end = (self.find(name)[0] if name.strip() else None for name in ends)
        if start is not None and end is not None and start > end:
            raise InputError(f"{ends[0]} is later than {ends[1]}. Name the earlier one first.")
        return self.sandbox_work(start or 0, end)

    def last_action(self) -> LoggedEntry | None:
        """The newest action in effect that, itself or by its jobs, changed something that a person would miss."""
        had_busy_jobs: set[str] = set()
        for position, entry in self._store.entries():
            if entry.kind == EntryKind.BACKGROUND and entry.started_by and not entry.undone:
                if not is_git_bookkeeping(self._store, self._store.deltas(position)):
                    had_busy_jobs.add(entry.started_by)
            elif entry.id in had_busy_jobs:
                return _unexpired((position, entry))
            elif entry.kind == EntryKind.ACTION and not entry.undone:
                _unexpired((position, entry))
                if not is_git_bookkeeping(self._store, self._store.deltas(position)):
                    return position, entry
        return None

    def to_take_back(self, first: LoggedEntry, back_to: bool) -> list[LoggedEntry]:
        """Newest first: `first`, with `back_to` all actions and undos after it, and what their jobs changed."""
        if first[1].kind == EntryKind.CHECKPOINT:
            return self.sandbox_work(first[0])
        later = list(self._store.entries(first[0]))
        if back_to:
            ids = {first[1].id, *(entry.id for _, entry in later if entry.kind in _DONE_ON_PURPOSE)}
            chosen = [found for found in later if found[1].id in ids or found[1].started_by in ids]
        else:
            chosen = [found for found in later if found[1].started_by == first[1].id and not found[1].undone]
        if not is_quiet(first[1]) and (back_to or not first[1].undone):
            chosen.append(first)
        return list(map(_unexpired, chosen))

    def later_changing(self, targets: list[LoggedEntry], paths: Container[bytes]) -> list[str]:
        """The ids of the sandbox's other entries in effect that changed any of `paths` since `targets` began."""
        return [
            entry.id
            for position, entry in self._store.entries(targets[-1][0])
            if entry.kind in (EntryKind.ACTION, EntryKind.BACKGROUND) and not entry.undone
            if (position, entry) not in targets
            and any(delta.path in paths for delta in self._store.deltas(position))
        ]

    def left_alone(self, after: int) -> tuple[str, ...]:
        """A sentence on the later entries that no action answers for."""
        ids = [
            entry.id
            for _, entry in self._store.entries(after)
            if entry.kind in (EntryKind.OUTSIDE, EntryKind.BACKGROUND)
            and not (entry.started_by or entry.undone)
        ]
        if not ids:
            return ()
        listed = ", ".join(ids[:5]) + (", ..." if len(ids) > 5 else "")
        return (
            f"Changes that no command is known to have made were left alone. To see them: executor diff {listed}",
        )

    def paths_changed_by_jobs(self, after: int) -> set[bytes]:
        return {
            delta.path
            for position, entry in self._store.entries(after)
            if entry.kind == EntryKind.BACKGROUND
            for delta in self._store.deltas(position)
        }


def new_entry_id() -> str:
    return os.urandom(6).hex()


def is_quiet(entry: LogEntry) -> bool:
    """Of an action that changed nothing, only the id is kept."""
    return not entry.time


def _starts_with(entry_id: str, prefix: str) -> bool:
    return bool(prefix) and entry_id.lower().startswith(prefix.lower())


def _unexpired(found: LoggedEntry) -> LoggedEntry:
    entry = found[1]
    if entry.expired:
        day = time.strftime("%Y-%m-%d", time.localtime(entry.time))
        what, lost = f"action {entry.id}", "its changes"
        if entry.kind == EntryKind.CHECKPOINT:
            what, lost = f"checkpoint {entry.text}", "all that changed after it"
        raise JournalError(
            f"{what} of {day} has expired: the journal no longer holds {lost}. "
            "Actions expire after limits.journal_days, or by `executor log prune`."
        )
    return found
