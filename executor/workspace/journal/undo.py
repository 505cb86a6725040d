"""An undo, from the id that was asked for to its own entry in the log."""

import os
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from executor.model.changes import EntryKind, LogEntry
from executor.model.errors import JournalError, UndoConflict
from executor.workspace.journal.baseline import Baseline
from executor.workspace.journal.databases import DatabaseRules
from executor.workspace.journal.lock import WorkspaceLock
from executor.workspace.journal.log import EntryLog, new_entry_id
from executor.workspace.journal.plan import UndoPlan
from executor.workspace.journal.restore import FileRestore, remaining
from executor.workspace.journal.selection import Paths, select, tree_paths
from executor.workspace.journal.steps import Target, UndoSteps
from executor.workspace.journal.store import JournalStore, LoggedEntry
from executor.workspace.journal.version import Delta, changes_of, same
from executor.workspace.tree import Tree, ancestors
from executor.workspace.tree.entry import set_id_bits
from executor.workspace.tree.permissions import Permissions

_PATHS_NAMED = 20


class Undoer:
    """The caller holds the workspace's lock, is using the store, and has brought the baseline up to date.

    `take_in` updates the baseline again, and logs all but the changes to the paths that it is given.
    `changed_by_jobs` picks those paths that a job has written since the baseline was updated.
    """

    def __init__(
        self,
        tree: Tree,
        store: JournalStore,
        lock: WorkspaceLock,
        baseline: Baseline,
        permissions: Permissions,
        take_in: Callable[[Collection[bytes]], None],
        changed_by_jobs: Callable[[Collection[bytes]], set[bytes]],
    ) -> None:
        self._tree = tree
        self._store = store
        self._lock = lock
        self._baseline = baseline
        self._permissions = permissions
        self._take_in = take_in
        self._changed_by_jobs = changed_by_jobs
        self._log = EntryLog(store, lock)

    def undo(
        self, action_id: str | None, back_to: bool, skip_conflicts: bool, paths: Paths | None = None
    ) -> LogEntry:
        tops = None if paths is None else tree_paths(self._tree, paths)
        first = self._log.last_action() if action_id is None else self._log.find(action_id)
        if first is None:
            nothing = "nothing to undo: no action in this workspace has changes that are in effect"
            raise JournalError(". ".join((nothing, *self._log.left_alone(after=0))))
        named = first[1]
        is_checkpoint = named.kind == EntryKind.CHECKPOINT
        label = self._label(first)
        text = f"undo back to {label}" if back_to or is_checkpoint else f"undo {label}"
        if tops:
            text += f" (only {', '.join(map(os.fsdecode, tops[:3]))}{', ...' if tops[3:] else ''})"
        if named.text and not is_checkpoint:
            text += f": {named.text}"
        entry = LogEntry(new_entry_id(), EntryKind.UNDO, time.time(), text)
        targets = self._log.to_take_back(first, back_to)
        if not targets:
            self._lock.note_quiet(entry.id, self._baseline.last_position)
            reason = f"{label} is undone already" if named.undone else f"{label} changed nothing"
            if is_checkpoint:
                reason = f"no action has changed anything since {label}"
            return replace(entry, notes=(reason, *self._log.left_alone(after=first[0])))
        whole_targets = [Target(*target, self._store.deltas(target[0])) for target in targets]

        def plan_for(part: list[Target]) -> UndoPlan:
            return UndoPlan(
                self._tree, self._store, part, entry.id, lambda: self._log.paths_changed_by_jobs(first[0])
            )

        plan = whole = plan_for(whole_targets)
        if tops:
            deltas = [delta for target in whole_targets for delta in target.deltas]
            chosen = select(self._tree, deltas, tops, label, is_checkpoint)
            plan = plan_for([target.only(chosen) for target in whole_targets])
        if plan.conflicts and not skip_conflicts:
            what = f"back to {label}" if is_checkpoint else label
            raise _conflict(what, plan, self._log.later_changing(targets, plan.conflicts))
        skipped = {path: f"was skipped: it {reason}" for path, reason in plan.conflicts.items()}
        is_partial = tops and (whole.conflicts or whole.steps.keys() - plan.steps.keys())
        undoes = () if is_partial else tuple(target.id for _, target in targets)
        entry = replace(entry, undoes=undoes, interrupted=True, notes=_sentences(plan.notes | skipped))
        steps = list(plan.steps.values())
        self._lock.note_pending(EntryKind.UNDO, entry.id, "")
        with self._baseline.writing():
            for digest, data in plan.new_chunks.items():
                self._store.add_chunk(digest, data)
            position = self._store.save_entry(entry, steps)
        entry = self._perform((position, entry), steps, steps, since=first[0])
        if entry.interrupted:
            raise JournalError(
                f"the undo of {named.id} is incomplete, and is logged as {entry.id}. Nothing is lost: remove "
                f"the cause and undo {named.id} again.\n{_listed(entry.notes)}"
            )
        return replace(entry, notes=(*entry.notes, *self._log.left_alone(after=first[0])))

    def _label(self, found: LoggedEntry) -> str:
        """What a person would type for it. A name that was used again belongs to the later checkpoint."""
        entry = found[1]
        is_named = entry.kind == EntryKind.CHECKPOINT and self._log.checkpoint(entry.text) == found
        return entry.text if is_named else entry.id

    def resume(self, logged: LoggedEntry) -> None:
        """Finish an undo whose process was killed."""
        planned = self._store.deltas(logged[0])
        self._take_in_steps(planned)
        # Meanwhile a program may have opened a database, or written to it.
        left = UndoSteps(self._tree, self._store, [Target(*logged, planned)])
        left.steps = {step.path: step for step in remaining(self._store, planned)}
        left.conflicts = {
            path: "was changed later"
            for path, _, wanted in planned
            if path not in left.steps and not same(self._store.version(path), wanted)
        }
        databases = DatabaseRules(left)
        databases.refuse_those_in_use()
        databases.refuse_mixed_ages()
        databases.keep_together()
        held_back = {path: f"it {left.conflicts[path]}" for path in left.in_use}
        self._perform(logged, planned, list(left.steps.values()), since=0, held_back=held_back)

    def _take_in_steps(self, planned: list[Delta]) -> None:
        self._permissions.given_back = {
            path: (after.entry.mode, after.content)
            for path, _, after in planned
            if after and set_id_bits(after.entry)
        }
        try:
            self._take_in({step.path for step in planned})
        finally:
            self._permissions.given_back = {}

    def _perform(
        self,
        logged: LoggedEntry,
        planned: list[Delta],
        steps: list[Delta],
        since: int,
        held_back: dict[bytes, str] | None = None,
    ) -> LogEntry:
        """Take the steps, and then replace the plan in the log by what was done."""
        position, entry = logged
        reasons = FileRestore(self._tree, self._store, self._permissions, since).run(steps, planned)
        # A job that writes without pause, as to its log, must not make every undo fail.
        busy = self._changed_by_jobs(reasons)
        kept = {folder for path in busy for folder in ancestors(path)} | busy
        reasons = {path: reason for path, reason in reasons.items() if path not in kept} | (held_back or {})
        self._take_in_steps(planned)
        done = []
        for path, before, wanted in planned:
            now = self._store.version(path)
            if not same(before, now) and (same(now, wanted) or now is None):
                done.append(Delta(path, before, now))
        failures = {path: f"could not be restored: {reason}" for path, reason in reasons.items()}
        left = dict.fromkeys(busy, "was left as it is: a background job is writing to it")
        entry = replace(entry, interrupted=bool(failures), notes=_sentences(failures | left) + entry.notes)
        with self._baseline.writing():
            self._store.save_entry(entry, done, position)
        self._lock.clear_pending()
        return replace(entry, changes=changes_of(done))


def _sentences(predicates: dict[bytes, str]) -> tuple[str, ...]:
    return tuple(f"{os.fsdecode(path)} {predicate}" for path, predicate in sorted(predicates.items()))


def _listed(sentences: Iterable[str]) -> str:
    lines = list(sentences)
    if len(lines) > _PATHS_NAMED:
        lines[_PATHS_NAMED:] = [f"and {len(lines) - _PATHS_NAMED:,} more"]
    return "\n".join("  " + line for line in lines)


def _conflict(what: str, plan: UndoPlan, later: list[str]) -> UndoConflict:
    conflicts = plan.conflicts
    first = f"Undo {', '.join(later[:5])} first, or add" if later else "Add"
    if plan.in_use:
        first = "Stop that program and undo again, or add"
    return UndoConflict(
        f"cannot undo {what}, so nothing was changed:\n{_listed(_sentences(conflicts))}\n"
        f"{first} --skip-conflicts to take back the rest.",
        tuple(os.fsdecode(path) for path in sorted(conflicts)),
    )
