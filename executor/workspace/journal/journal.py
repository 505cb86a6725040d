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
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

from executor.model.changes import Change, Coverage, EntryKind, JournalLimits, LogEntry, Pruned
from executor.model.errors import ExecutorError, JournalError
from executor.util.forks import drop_on_fork
from executor.workspace.edits import EditNotes, FileEdit
from executor.workspace.journal.adoption import adopt
from executor.workspace.journal.attribution import Owner, attribute, is_claimed
from executor.workspace.journal.baseline import Baseline
from executor.workspace.journal.capture import Progress
from executor.workspace.journal.checkpoints import add_checkpoint, check_name
from executor.workspace.journal.claims import Claim, ClaimFile, ClaimState, WorkspaceClaims
from executor.workspace.journal.disk_space import disk_is_full, spend_reserve_if_full
from executor.workspace.journal.entries import ChangeLogger
from executor.workspace.journal.lock import PendingAction, Sleep, WorkspaceLock
from executor.workspace.journal.log import new_entry_id
from executor.workspace.journal.ongoing import OngoingActions
from executor.workspace.journal.retention import Retention
from executor.workspace.journal.selection import Paths
from executor.workspace.journal.store import JournalStore, LoggedEntry, using
from executor.workspace.journal.undo import Undoer
from executor.workspace.journal.version import Delta, changes_of, net
from executor.workspace.state import workspace_state
from executor.workspace.tree import Tree, ancestors
from executor.workspace.tree.open_files import mapped_files
from executor.workspace.tree.permissions import Permissions

LOCK_SECONDS = 30.0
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
        self._claims = WorkspaceClaims(self.folder, tree)
        self._edits = EditNotes(tree.root, self.folder)
        # The action that this process began last, until it is recorded, and the position of the entry before it.
        self._action: PendingAction | None = None
        self._began_at = 0
        self._ongoing = OngoingActions(self.folder)
        # The action of this process that runs unlocked, and the position of the entry before it.
        self._unlocked: tuple[PendingAction, int] | None = None
        self._job_numbers: frozenset[int] = frozenset()
        self._unattributed = tree.cursor()
        self._written: set[bytes] = set()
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
            # If this fails, the claims and the note about the jobs stay, and the next open records their changes.
            with suppress(ExecutorError):
                self.recover()
        self._closed = True
        self._claims.close(is_recorded=not (self._lock.has_own_jobs or self._action))
        self._store.close()
        self._lock.close()

    def open_claims(self) -> ClaimFile:
        """From now on, only what is claimed in this file is the sandbox's. Without, all during an action is."""
        with using(self._store):
            return self._claims.open_own()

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
                self._update(jobs, tolerate_full_disk=False)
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
        self._action, self._began_at = self._lock.pending, self._baseline.last_position

    def save(self, paths: Collection[bytes], jobs: LiveJobs) -> None:
        """In an action or between two: take in all that has changed, since the sandbox is about to change `paths`."""
        self._require_lock()
        with using(self._store):
            if (pending := self._lock.pending) and pending != self._action:
                self._recover(pending, jobs)
            self._update(jobs, self._action if self._is_running_action() else None, suspects=paths)

    def finish(self, action_id: str, jobs: LiveJobs = NO_JOBS) -> tuple[Change, ...]:
        self._require_lock()
        action = self._action
        if not (action and action.id == action_id and self._is_running_action()):
            raise JournalError(f"action {action_id} was not begun")
        with using(self._store):
            if jobs.running:
                self._lock.note_jobs(own=True)
            left_a_job, self._job_numbers = bool(jobs.numbers - self._job_numbers), jobs.numbers
            was_logged = self._baseline.last_position != self._began_at
            deltas = self._update(jobs, action).get(action.id, [])
            if was_logged and (entries := self._logger(action).entries_of_action()):
                deltas = net(self._store.deltas(position) for position, _ in entries)
            elif not deltas:
                self._record_unchanged(action, left_a_job)
            self._lock.clear_pending()
        self._action = None
        return changes_of(deltas) if deltas else ()

    def begin_unlocked(self, action_id: str, text: str) -> None:
        """The lock may be let go until `finish_unlocked`. Only what is claimed for the action is its own."""
        self._require_lock()
        assert self._claims.own
        action = PendingAction(EntryKind.ACTION, action_id, time.time(), text)
        with using(self._store):
            self._lock.note_jobs(own=True)
            self._ongoing.note(action, self._claims.own.path)
        self._unlocked = action, self._baseline.last_position

    def finish_unlocked(self, jobs: LiveJobs, with_jobs: Collection[str]) -> tuple[Change, ...]:
        """`with_jobs` are the actions that still have a process. One with no entry gets it with its first change."""
        self._require_lock()
        assert self._unlocked
        action, began_at = self._unlocked
        with using(self._store):
            self._catch_up(jobs, tolerate_full_disk=True)
            logger = ChangeLogger(self._store, action, began_at, self._ongoing)
            entries = logger.entries_of_action() if self._baseline.last_position != began_at else []
            if entries:
                self._ongoing.keep_only(set(with_jobs) - {action.id})
            else:
                self._record_unchanged(action, left_a_job=False)
                self._ongoing.keep_only({*with_jobs, action.id})
            self._unlocked = None
            return changes_of(net(self._store.deltas(position) for position, _ in entries))

    @property
    def last_position(self) -> int:
        """Where the log ends, as of the last `sync`."""
        return self._baseline.last_position

    def adopt(
        self, text: str, edits: list[FileEdit], after: int, put_back: Collection[bytes] = ()
    ) -> LogEntry:
        """After a `sync`: log as an action what an agent's file tool has changed since that position."""
        self._require_lock()
        action = LogEntry(new_entry_id(), EntryKind.ACTION, time.time(), text)
        with using(self._store), self._baseline.writing():
            deltas = adopt(
                self._store, action, {os.fsencode(edit.path): edit for edit in edits}, after, put_back
            )
        return replace(action, changes=changes_of(deltas))

    def take_written(self) -> set[bytes]:
        """The paths that changed since the last call, and are as a sandbox or its agent left them. It needs no lock."""
        written, self._written = self._written, set()
        if changed := self._unattributed.take():
            self._claims.read()
            written -= changed
            written.update(path for path in changed if is_claimed(path, self._claims.find, self.tree))
        return written.union(self._edits.written(surely=True))

    def is_claimed(self, path: bytes) -> bool:
        """Whether the path, as the tree has it, is as a sandbox left it. It needs no lock."""
        if is_claimed(path, self._claims.find, self.tree):
            return True
        self._claims.read()
        return is_claimed(path, self._claims.find, self.tree)

    def _changed_by_jobs(self, paths: Collection[bytes]) -> set[bytes]:
        self._claims.read()
        return {path for path in paths if self._claims.find(path, 0)}

    def _is_running_action(self) -> bool:
        return self._action is not None and self._action == self._lock.pending

    def _require_lock(self) -> None:
        if not self._lock.held:
            raise JournalError("the journal was used without its lock")

    def _catch_up(self, jobs: LiveJobs, *, tolerate_full_disk: bool) -> None:
        if self._lock.mark_open():
            self._claims.find_others(self._lock.last_holder_gone_ns if self._lock.pending else 0)
        if pending := self._lock.pending:
            self._recover(pending, jobs)
        if jobs.running:
            self._lock.note_jobs(own=True)
        # Asked before the look at the files: jobs that are gone by now can write nothing after it.
        others = self._lock.jobs_noted and not jobs.running and self._lock.others_have_jobs()
        self._update(jobs, tolerate_full_disk=tolerate_full_disk)
        self._lock.note_jobs(own=jobs.running, others=others)
        self._job_numbers &= jobs.numbers

    def _update(
        self,
        jobs: LiveJobs,
        action: PendingAction | None = None,
        *,
        suspects: Collection[bytes] = (),
        left_out: Collection[bytes] = (),
        interrupted: bool = False,
        tolerate_full_disk: bool = True,
    ) -> dict[Owner, list[Delta]]:
        """Bring the baseline up to date. If a sandbox could write, log each change under its owner."""
        began_ns, owned = time.time_ns(), {}
        if self._lock.jobs_noted and not interrupted:
            self._claims.find_others(0)
        self._claims.begin_update()

        def log(deltas: list[Delta]) -> None:
            nonlocal owned
            owned = self._attribute(
                [delta for delta in deltas if delta.path not in left_out], action, interrupted
            )
            self._baseline.garbage += self._logger(action).write(owned, interrupted)

        is_logged = action is not None or self._lock.jobs_noted
        recorder, only = log if is_logged else _drop if left_out else None, None
        if recorder is None and (edited := self._edits.named()):
            recorder, only = self._log_as_outside, edited.union(*map(ancestors, edited))
        if jobs.pids or self._mapped:
            was_mapped, self._mapped = self._mapped, mapped_files(self.tree, jobs.pids)
            suspects = {*suspects, *was_mapped, *self._mapped}
        try:
            self._baseline.update(recorder, suspects, only=only)
        except (sqlite3.Error, OSError) as error:
            if not (tolerate_full_disk and _is_out_of_space(error)):
                raise
            spend_reserve_if_full(self.folder)
            # What was destroyed is in the store already. Logging that much lets undo free the disk.
            self._baseline.update(recorder, suspects, only=only, store_content=False)
            self._baseline.retry_gaps()
        self._claims.end_update(began_ns)
        self._note_written(owned)
        return owned

    def _log_as_outside(self, deltas: list[Delta]) -> None:
        if deltas:
            self._logger(None).write({None: deltas}, interrupted=False)

    def _attribute(
        self, deltas: list[Delta], action: PendingAction | None, interrupted: bool
    ) -> dict[Owner, list[Delta]]:
        # Read after the look at the files, so that each change which that saw has its claim.
        self._claims.read()
        is_claiming = self._claims.any_abandoned or (self._claims.own and action == self._action)
        if action and not is_claiming:
            # All that is known is when it ran. A dead process of an earlier release leaves no more.
            state = ClaimState.ENDED if interrupted else ClaimState.CHANGING
            everything = Claim(action.id, state, 0, 0, self._lock.last_holder_gone_ns), False
            return attribute(deltas, lambda path, inode: everything, self.tree, action.id)
        running = action or (self._unlocked[0] if self._unlocked else None)
        return attribute(
            deltas, self._claims.find, self.tree, running.id if running else self._claims.last_owner
        )

    def _note_written(self, owned: dict[Owner, list[Delta]]) -> None:
        changed = self._unattributed.take()
        if self._claims.own and changed:
            self._written -= changed
            self._written.update(delta.path for owner in owned if owner for delta in owned[owner])
            self._written.difference_update(delta.path for delta in owned.get(None, ()))

    def _logger(self, action: PendingAction | None) -> ChangeLogger:
        return ChangeLogger(self._store, action, self._began_at, self._ongoing)

    def _record_unchanged(self, action: PendingAction, left_a_job: bool) -> None:
        """An action that left a job gets an entry all the same, as there may yet be something to take back."""
        if left_a_job and not disk_is_full(self.folder):
            with self._baseline.writing():
                self._store.save_entry(LogEntry(action.id, action.kind, action.time, action.text), ())
        else:
            self._lock.note_quiet(action.id, self._baseline.last_position)

    def _recover(self, pending: PendingAction, jobs: LiveJobs) -> None:
        logged = self._store.entry(pending.id) if self._store.exists else None
        if pending.kind == EntryKind.ACTION:
            self._recover_action(pending, logged, jobs)
        elif logged and logged[1].interrupted:
            self._undoer(jobs).resume(logged)
        self._lock.clear_pending()
        self._action = None

    def _recover_action(self, action: PendingAction, logged: LoggedEntry | None, jobs: LiveJobs) -> None:
        self._claims.find_others(self._lock.last_holder_gone_ns)
        self._began_at = logged[0] - 1 if logged else self._store.last_position() if self._store.exists else 0
        if logged:
            with self._baseline.writing():
                entry = replace(logged[1], interrupted=True)
                self._store.save_entry(entry, self._store.deltas(logged[0]), logged[0])
        if action.id not in self._update(jobs, action, interrupted=True) and not logged:
            self._record_unchanged(action, left_a_job=False)

    def checkpoint(self, name: str | None = None, note: str = "", jobs: LiveJobs = NO_JOBS) -> LogEntry:
        """Name the present place in the log. What jobs have changed so far comes before it."""
        check_name(name)
        with self.lock(), using(self._store):
            self._catch_up(jobs, tolerate_full_disk=True)
            with self._baseline.writing():
                return add_checkpoint(self._store, name, note)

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
        return Undoer(
            self.tree,
            self._store,
            self._lock,
            self._baseline,
            self._permissions,
            take_in,
            self._changed_by_jobs,
        )

    def _store_undone_paths(self, jobs: LiveJobs, paths: Collection[bytes]) -> None:
        self._update(jobs, left_out=paths)

    def prune(self, older_than_days: float | None = None) -> Pruned:
        """Drop the entries past that age. With none given: the oldest, until there is ample room."""
        with self.lock(), using(self._store):
            return self._retention.prune(older_than_days)


def _drop(deltas: list[Delta]) -> None:
    """An undo logs its own changes. With no recorder, the versions that it replaced would count as garbage."""


def _is_out_of_space(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # SQLite reports a quota or a file size limit as a failed write.
    return getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
