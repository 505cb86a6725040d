"""The life of an action in the journal: sync, begin, finish, and perhaps undo.

Invariant: a version leaves the baseline only in the transaction that logs it, unless no action was in
progress and no job could write. So whatever the sandbox destroyed is in the store, whenever we are killed.
"""

import errno
import os
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, Self

from executor.model.changes import Change, Coverage, EntryKind, JournalLimits, LogEntry, Pruned
from executor.model.errors import ExecutorError, JournalError
from executor.util.forks import drop_on_fork
from executor.workspace.journal.baseline import Baseline, Recorder
from executor.workspace.journal.capture import Progress
from executor.workspace.journal.lock import PendingAction, Sleep, WorkspaceLock
from executor.workspace.journal.log import new_entry_id
from executor.workspace.journal.retention import Retention
from executor.workspace.journal.selection import Paths
from executor.workspace.journal.store import (
    JournalStore,
    disk_is_full,
    spend_reserve_if_full,
    using,
)
from executor.workspace.journal.undo import Undoer
from executor.workspace.journal.version import Delta, changes_of, is_folder
from executor.workspace.state import workspace_state
from executor.workspace.tree import Tree
from executor.workspace.tree.open_files import files_open_for_writing, mapped_files
from executor.workspace.tree.permissions import Permissions

LOCK_SECONDS = 30.0
_BY_JOBS = "changes made while background jobs could write"
_DEFAULT_LIMITS = JournalLimits()


class LiveJobs(NamedTuple):
    """The sandbox's background jobs."""

    running: bool = False
    # As the host numbers them. Empty where the host cannot see them.
    pids: tuple[int, ...] = ()
    # As the sandbox numbers its jobs. A new one was started by the action that has just run.
    numbers: frozenset[int] = frozenset()


NO_JOBS = LiveJobs()


class Journal:
    """Not thread-safe: like its tree, it is called under one lock."""

    def __init__(self, tree: Tree, limits: JournalLimits = _DEFAULT_LIMITS, progress: Progress | None = None):
        self.folder = workspace_state(tree.root)
        self.tree = tree
        # Its watches count against the user's limit. A remote sandbox runs the tree too, without util/.
        drop_on_fork(tree)
        self._limits = limits
        self._store = JournalStore(self.folder)
        with using(self._store):
            self._lock = WorkspaceLock(self.folder)
        self._permissions = Permissions(tree, self.folder)
        self._baseline = Baseline(tree, self._store, self._lock, self._permissions, limits, progress)
        self._retention = Retention(self._store, self._lock, self._baseline, limits)
        self._earlier_jobs = NO_JOBS
        # Job number -> the action that started it.
        self._starters: dict[int, str] = {}
        self._mapped: set[bytes] = set()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Call once the sandbox is dead."""
        if self._closed or self._lock.inherited:
            return
        if self._lock.has_own_jobs:
            # If this fails, the note about the jobs stays, and the next open records their changes.
            with suppress(ExecutorError):
                self.recover()
        self._closed = True
        self._store.close()
        self._lock.close()

    @property
    def coverage(self) -> Coverage:
        return self._baseline.coverage

    @contextmanager
    def lock(self, timeout: float = LOCK_SECONDS, sleep: Sleep = time.sleep) -> Iterator[None]:
        """Exclude every other process. Held from `sync` to `finish`. It calls `sleep` between tries."""
        if self._closed:
            raise JournalError("the journal is closed")
        self._lock.acquire(timeout, sleep)
        try:
            yield
        finally:
            self._lock.release()

    def sync(self, jobs: LiveJobs = NO_JOBS) -> Coverage:
        """Take in what changed since the last action, so that none of it is put down to the next."""
        self._require_lock()
        with using(self._store):
            self._catch_up(jobs, tolerate_full_disk=False)
            if self._retention.make_room():
                self._update(self._between_actions(), jobs, tolerate_full_disk=False)
            if disk_is_full(self.folder):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self._baseline.coverage

    def recover(self) -> None:
        """Log what a process that died left unlogged. `sync` and `undo` do so too."""
        with self.lock(timeout=0), using(self._store):
            self._catch_up(NO_JOBS, tolerate_full_disk=True)

    def begin(self, action_id: str, text: str) -> None:
        self._require_lock()
        if self._lock.pending:
            raise JournalError("an earlier action is not logged yet: sync first")
        with using(self._store):
            self._lock.note_pending(EntryKind.ACTION, action_id, text)

    def finish(self, action_id: str, jobs: LiveJobs = NO_JOBS) -> tuple[Change, ...]:
        self._require_lock()
        pending = self._lock.pending
        if not pending or pending.id != action_id:
            raise JournalError(f"action {action_id} was not begun")
        with using(self._store):
            if jobs.running:
                self._lock.note_jobs(own=True)
            self._note_starters({number: self._starters.get(number, action_id) for number in jobs.numbers})
            return self._record(pending, jobs, interrupted=False)

    def _note_starters(self, starters: dict[int, str]) -> None:
        if starters != self._starters:
            others = set(self._lock.job_starters).difference(self._starters.values())
            self._lock.note_job_starters(others.union(starters.values()))
            self._starters = starters

    def _require_lock(self) -> None:
        if not self._lock.held:
            raise JournalError("the journal was used without its lock")

    def _catch_up(self, jobs: LiveJobs, *, tolerate_full_disk: bool) -> None:
        self._lock.mark_open()
        if pending := self._lock.pending:
            self._recover(pending, jobs)
        if jobs.running:
            self._lock.note_jobs(own=True)
        had_jobs = self._lock.has_own_jobs
        # Asked before the look at the files: jobs that are gone by now can write nothing after it.
        others = self._lock.jobs_noted and not jobs.running and self._lock.others_have_jobs()
        if self._lock.jobs_noted and not (had_jobs or others):
            # Their owner died, perhaps long ago, so most of what changed since is a person's.
            self._lock.note_job_starters(())
        self._update(self._between_actions(), jobs, tolerate_full_disk=tolerate_full_disk)
        if not jobs.running:
            self._note_starters({})
        self._lock.note_jobs(own=jobs.running, others=others)
        self._earlier_jobs = jobs

    def _between_actions(self) -> Recorder | None:
        return self._log_background if self._lock.jobs_noted else None

    def _update(self, recorder: Recorder | None, jobs: LiveJobs, *, tolerate_full_disk: bool) -> None:
        suspects = self._mapped
        if jobs.pids or suspects:
            self._mapped = mapped_files(self.tree, jobs.pids)
            suspects = suspects | self._mapped
        try:
            self._baseline.update(recorder, suspects)
        except (sqlite3.Error, OSError) as error:
            if not (tolerate_full_disk and _is_out_of_space(error)):
                raise
            spend_reserve_if_full(self.folder)
            # What was destroyed is in the store already. Logging that much lets undo free the disk.
            self._baseline.update(recorder, suspects, store_content=False)
            self._baseline.retry_gaps()

    def _record(self, pending: PendingAction, jobs: LiveJobs, *, interrupted: bool) -> tuple[Change, ...]:
        own: list[Delta] = []

        def log_action(deltas: list[Delta]) -> None:
            theirs = self._written_after_crash(deltas) if interrupted else self._appended_by_jobs(deltas)
            own[:] = [delta for delta in deltas if delta.path not in theirs]
            if own:
                entry = LogEntry(
                    pending.id, pending.kind, pending.time, pending.text, interrupted=interrupted
                )
                self._store.save_entry(entry, own)
            text = f"changes made after action {pending.id} was cut short" if interrupted else _BY_JOBS
            self._log_background([delta for delta in deltas if delta.path in theirs], text)

        self._update(log_action, jobs, tolerate_full_disk=True)
        if not own:
            self._record_unchanged(pending)
        self._lock.clear_pending()
        return changes_of(own) if own else ()

    def _record_unchanged(self, pending: PendingAction) -> None:
        """An action that left a job gets an entry all the same, as there may yet be something to take back."""
        if pending.id in self._starters.values() and not disk_is_full(self.folder):
            with self._baseline.writing():
                self._store.save_entry(LogEntry(pending.id, pending.kind, pending.time, pending.text), ())
        else:
            self._lock.note_quiet(pending.id, self._baseline.last_position)

    def _written_after_crash(self, deltas: list[Delta]) -> set[bytes]:
        """A deletion bears no time, so it stays with the action. Undoing one overwrites nothing."""
        late = set()
        with self.tree.folders() as folders:
            for path, before, after in deltas:
                if after and not (is_folder(before) and is_folder(after)):
                    with suppress(OSError):
                        entry = self.tree.get(path)
                        # The index keeps no time for a folder, and reading a mode-000 file moves a file's.
                        changed = (entry and entry.ctime_ns) or folders.lstat(path).st_ctime_ns
                        if changed > self._lock.last_holder_gone_ns:
                            late.add(path)
        return late

    def _appended_by_jobs(self, deltas: list[Delta]) -> set[bytes]:
        """Logs that grew meanwhile. Only appends: a command that overwrites such a file answers for it."""
        if not (deltas and self._earlier_jobs.pids):
            return set()
        held = files_open_for_writing(self.tree, self._earlier_jobs.pids)
        return {
            path for path, before, after in deltas if path in held and self._store.only_grew(before, after)
        }

    def _log_background(self, deltas: list[Delta], text: str = _BY_JOBS) -> None:
        if deltas:
            entry = LogEntry(new_entry_id(), EntryKind.BACKGROUND, time.time(), text, started_by=None)
            self._store.save_entry(entry, deltas)

    def _recover(self, pending: PendingAction, jobs: LiveJobs) -> None:
        newest = next(self._store.entries(), None) if self._store.exists else None
        logged = newest if newest and newest[1].id == pending.id else None
        if pending.kind == EntryKind.ACTION and not logged:
            self._record(pending, jobs, interrupted=True)
        elif logged and logged[1].kind == EntryKind.UNDO and logged[1].interrupted:
            self._undoer(jobs).resume(logged)
        else:
            self._lock.clear_pending()

    def undo(
        self,
        action_id: str | None = None,
        *,
        back_to: bool = False,
        skip_conflicts: bool = False,
        paths: Paths | None = None,
        jobs: LiveJobs = NO_JOBS,
    ) -> LogEntry:
        """Take back one entry, the last action if none is named. `back_to` takes back all later ones too."""
        with self.lock(), using(self._store):
            self._catch_up(jobs, tolerate_full_disk=True)
            return self._undoer(jobs).undo(action_id, back_to, skip_conflicts, paths)

    def _undoer(self, jobs: LiveJobs) -> Undoer:
        take_in = partial(self._store_undone_paths, jobs)
        return Undoer(self.tree, self._store, self._lock, self._baseline, self._permissions, take_in)

    def _store_undone_paths(self, jobs: LiveJobs, paths: Collection[bytes]) -> None:
        def log_the_rest(deltas: list[Delta]) -> None:
            if self._lock.jobs_noted:
                self._log_background([delta for delta in deltas if delta.path not in paths])

        self._update(log_the_rest, jobs, tolerate_full_disk=True)

    def prune(self, older_than_days: float | None = None) -> Pruned:
        """Drop the entries past that age. With none given: the oldest, until there is ample room."""
        with self.lock(), using(self._store):
            return self._retention.prune(older_than_days)


def _is_out_of_space(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # SQLite reports a quota or a file size limit as a failed write.
    return getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
