"""A workspace's history, for a process that has no sandbox."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice

from executor.model.changes import Change, EntryKind, JournalLimits, LogEntry, Pruned
from executor.model.errors import InputError, JournalError, WorkspaceError
from executor.workspace.hiding import hidden_paths
from executor.workspace.journal.checkpoints import add_checkpoint, check_name
from executor.workspace.journal.diff import unified_diff
from executor.workspace.journal.disk_space import spend_reserve_if_full
from executor.workspace.journal.journal import LOCK_SECONDS, Journal
from executor.workspace.journal.lock import WorkspaceBusy, WorkspaceLock
from executor.workspace.journal.log import RANGE_MARK, EntryLog, is_quiet
from executor.workspace.journal.selection import Paths
from executor.workspace.journal.store import JournalStore, LoggedEntry, using
from executor.workspace.journal.version import changes_of, merged, net
from executor.workspace.root import resolve_workspace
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
        """One entry with its changes, by its id, the start of it, or its name. By default, the last action in effect.

        Raises JournalError if there is no such entry, or it has expired.
        """
        with self._reading() as (_, log):
            return log.with_changes(_find(log, action_id))

    def diff(self, action_id: str | None = None, paths: Iterable[str] = ()) -> str:
        """What an entry changed, as a unified diff. By default, the last action in effect.

        "FROM..TO" gives what actions changed after one entry or checkpoint, up to and with another. Either end may
        be left out, and a checkpoint alone means all since. What a person changed in between is not shown.
        `paths` are relative to the workspace, and limit it to those and what lies below them.
        """
        with self._reading() as (store, log):
            histories = defaultdict(list)
            for position in _positions(log, action_id):
                for delta in store.deltas(position):
                    histories[delta.path].append(delta)
            # Where a person edited a file between two actions, it comes twice, and so shows none of their lines.
            deltas = [delta for history in histories.values() for delta in reversed(merged(history))]
            return unified_diff(deltas, store.read, hidden_paths(self.workspace), paths)

    def changes(self, action_id: str | None = None) -> tuple[Change, ...]:
        """What became of each path in the entry or range that `diff` would show."""
        with self._reading() as (store, log):
            return changes_of(net(map(store.deltas, reversed(_positions(log, action_id)))))

    def has_checkpoint(self, name: str) -> bool:
        """Whether a checkpoint has that name, even one that has expired."""
        if not self.exists:
            return False
        with self._reading() as (_, log):
            return log.checkpoint(name) is not None

    def checkpoint(
        self, name: str | None = None, *, note: str = "", timeout: float = LOCK_SECONDS
    ) -> LogEntry:
        """Name the present place in the history, for `undo` and `diff`. A name that is in use moves here.

        `note` is shown in the log. `timeout` is how many seconds to wait for a running command.
        """
        check_name(name)
        folder = workspace_state(resolve_workspace(self.workspace))
        with closing(JournalStore(folder)) as store, using(store), closing(WorkspaceLock(folder)) as lock:
            lock.acquire(timeout)
            if not (store.exists and (lock.pending or lock.jobs_noted)):
                # No sandbox has written since the last entry, so there is no need to look at the files.
                lock.announce_write()
                with store.writing():
                    return add_checkpoint(store, name, note)
        with self._journal() as journal, journal.lock(timeout):
            return journal.checkpoint(name, note)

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
            extra_roots, limits = store.setting("opened_with", ((), ()))
            extra_roots = self._all_roots(store, extra_roots)
        with (
            Tree(self.workspace, extra_roots, watch=False) as tree,
            Journal(tree, JournalLimits(*limits)) as journal,
        ):
            yield journal

    def _all_roots(self, store: JournalStore, last: list[str]) -> list[str]:
        return last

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


def _positions(log: EntryLog, text: str | None) -> list[int]:
    """Of the entry, of the range, or of all since the checkpoint. Newest first."""
    if isinstance(text, str) and RANGE_MARK in text:
        return [position for position, _ in log.in_range(text)]
    position, entry = _find(log, text)
    if entry.kind == EntryKind.CHECKPOINT:
        return [later for later, _ in log.sandbox_work(position)]
    return [] if is_quiet(entry) else [position]


def _find(log: EntryLog, action_id: str | None) -> LoggedEntry:
    found = log.last_action() if action_id is None else log.find(action_id)
    if found is None:
        raise JournalError(
            "no action in this workspace has changes that are in effect. `executor log` lists all."
        )
    return found
