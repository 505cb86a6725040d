"""A workspace's history, for a process that has no sandbox."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice

from executor.model.changes import JournalLimits, LogEntry, Pruned
from executor.model.errors import InputError, JournalError, WorkspaceError
from executor.workspace.hiding import hidden_paths
from executor.workspace.journal.diff import unified_diff
from executor.workspace.journal.journal import Journal
from executor.workspace.journal.lock import WorkspaceBusy, WorkspaceLock
from executor.workspace.journal.log import EntryLog, is_quiet
from executor.workspace.journal.selection import Paths
from executor.workspace.journal.store import JournalStore, LoggedEntry, spend_reserve_if_full, using
from executor.workspace.state import workspace_state
from executor.workspace.tree import Tree


class JournalHistory:
    """Reads and undoes a workspace's journal. `executor.History` adds the evidence and the quarantine."""

    def __init__(self, workspace: str | os.PathLike[str] = ".") -> None:
        """Open the history of the folder `workspace`. Raises WorkspaceError if it is no folder."""
        self.workspace = os.path.realpath(workspace)
        if not os.path.isdir(self.workspace):
            raise WorkspaceError(f"the workspace {self.workspace} is not a folder")
        self._folder = workspace_state(self.workspace, create=False)

    @property
    def exists(self) -> bool:
        """Whether any command has run in this workspace, so that it has a journal."""
        with closing(JournalStore(self._folder)) as store:
            return store.exists

    def log(self, limit: int | None = None) -> list[LogEntry]:
        """The journal's entries with their changes, newest first, and at most `limit` of them.

        Actions that changed nothing are left out.
        """
        if not self.exists:
            return []
        with self._reading() as (store, log):
            return [log.with_changes(found) for found in islice(store.entries(), limit)]

    def entry(self, action_id: str | None = None) -> LogEntry:
        """One entry with its changes, by its id or the start of it. By default, the last action in effect.

        Raises JournalError if there is no such entry, or it has expired.
        """
        with self._reading() as (_, log):
            return log.with_changes(_find(log, action_id))

    def diff(self, action_id: str | None = None, paths: Iterable[str] = ()) -> str:
        """What an entry changed, as a unified diff. By default, the last action in effect.

        `paths` are relative to the workspace, and limit it to those and what lies below them.
        """
        with self._reading() as (store, log):
            position, entry = _find(log, action_id)
            deltas = [] if is_quiet(entry) else store.deltas(position)
            return unified_diff(deltas, store.read, hidden_paths(self.workspace), paths)

    def undo(
        self,
        action_id: str | None = None,
        *,
        back_to: bool = False,
        skip_conflicts: bool = False,
        paths: Paths | None = None,
    ) -> LogEntry:
        with self._journal() as journal:
            return journal.undo(action_id, back_to=back_to, skip_conflicts=skip_conflicts, paths=paths)

    def prune(self, older_than_days: float | None = None) -> Pruned:
        """Free the journal's space by expiring entries, which can then be neither shown nor undone.

        With `older_than_days`, those past that age expire. Without, the oldest do, until there is ample room.
        """
        if older_than_days is not None and not older_than_days >= 0:
            raise InputError(f"the age to prune from must be 0 days or more, not {older_than_days}")
        with self._journal() as journal, journal.lock():
            if older_than_days == 0:
                # So that the journal's copy of the workspace keeps no file that has been deleted since.
                journal.recover()
            return journal.prune(older_than_days)

    @contextmanager
    def _store(self) -> Iterator[JournalStore]:
        if not self.exists:
            raise JournalError(
                f"no command has run in the workspace {self.workspace}, so it has no history. "
                "--workspace names another."
            )
        with closing(JournalStore(self._folder)) as store, using(store):
            spend_reserve_if_full(self._folder)
            yield store

    @contextmanager
    def _journal(self) -> Iterator[Journal]:
        """With the roots and limits of the sandbox that last wrote."""
        with self._store() as store:
            extra_roots, limits = store.setting("opened_with", None)
        with (
            Tree(self.workspace, extra_roots, watch=False) as tree,
            Journal(tree, JournalLimits(*limits)) as journal,
        ):
            yield journal

    @contextmanager
    def _reading(self) -> Iterator[tuple[JournalStore, EntryLog]]:
        with self._store() as store, closing(WorkspaceLock(self._folder)) as lock:
            with suppress(WorkspaceBusy):
                self._recover_from_crash(lock)
            with store.reading():
                yield store, EntryLog(store, lock)

    def _recover_from_crash(self, lock: WorkspaceLock) -> None:
        lock.acquire(timeout=0)
        abandoned = lock.pending or (lock.jobs_noted and not lock.others_have_jobs())
        lock.release()
        if abandoned:
            with self._journal() as journal:
                journal.recover()


def _find(log: EntryLog, action_id: str | None) -> LoggedEntry:
    found = log.last_action() if action_id is None else log.find(action_id)
    if found is None:
        raise JournalError(
            "no action in this workspace has changes that are in effect. `executor log` lists all."
        )
    return found
