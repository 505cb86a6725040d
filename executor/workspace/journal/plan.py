"""Deciding what an undo does. Reads the store and the tree, and changes nothing.

A step is a Delta from what a path holds now to what it must hold.
"""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from executor.git.index import staged_content
from executor.git.objects import object_store_of
from executor.workspace.journal.store import JournalStore
from executor.workspace.journal.version import (
    Delta,
    Version,
    is_file,
    is_folder,
    same,
    same_content,
)
from executor.workspace.tree import Tree, parent_of
from executor.workspace.tree.entry import identity

_SECOND = 10**9
_LATER_WORK = "was changed later"


class UndoPlan:
    def __init__(
        self,
        tree: Tree,
        store: JournalStore,
        deltas: Iterable[Delta],
        undo_id: str,
        changed_by_jobs: Callable[[], set[bytes]],
    ) -> None:
        """`deltas` are those to take back, newest first."""
        self._tree = tree
        self._store = store
        self.steps: dict[bytes, Delta] = {}
        # Path -> the rest of a sentence about it.
        self.conflicts: dict[bytes, str] = {}
        self.notes: dict[bytes, str] = {}
        self._grown: set[bytes] = set()
        histories = defaultdict(list)
        for delta in deltas:
            histories[delta.path].append(delta)
        for path, history in histories.items():
            self._add_step(path, history)
        if self._grown and self.steps:
            for path in self._grown & changed_by_jobs():
                del self.conflicts[path]
                self.notes[path] = "was left as it is: a background job is appending to it"
        self._protect_unstored_files(undo_id)
        self._keep_folders_in_use(self._find_later_content())
        self._keep_git_objects()
        self._require_parents()
        self._choose_times()

    def _add_step(self, path: bytes, history: list[Delta]) -> None:
        current = wanted = self._store.version(path)
        if self._tree.root_of(path) is None:
            self.conflicts[path] = "is no longer part of the workspace"
            return
        for _, before, after in _merged(history):
            if _equivalent(self._store, path, wanted, after):
                wanted = before
            elif wanted is None and after and after.gap:
                # A file that could not be stored was moved out of the way.
                wanted = before
            elif not (same(wanted, before) or self._is_harmless(Delta(path, before, after), wanted)):
                self.conflicts[path] = _LATER_WORK
                if self._store.only_grew(before, after) and self._store.only_grew(after, wanted):
                    self._grown.add(path)
                return
        if wanted and stat.S_IFMT(wanted.entry.mode) in (stat.S_IFSOCK, stat.S_IFCHR, stat.S_IFBLK):
            # Only the program that made it can bring it back.
            wanted = current if same(current, wanted) else None
        if not same(current, wanted):
            self.steps[path] = Delta(path, current, wanted)

    def _is_harmless(self, delta: Delta, current: Version | None) -> bool:
        """Whether a change that was overwritten since needs no taking back."""
        if _equivalent(self._store, *delta):
            return True
        if delta.path.endswith(b"/FETCH_HEAD"):
            # Editors fetch by themselves.
            return True
        written_again = delta.after is None and current is not None
        return written_again and _object_store(self._store, delta.path) is not None

    def _protect_unstored_files(self, undo_id: str) -> None:
        """A file that the journal does not hold can be moved, but neither removed nor brought back."""
        steps = [
            step
            for step in self.steps.values()
            if not (step.before and step.after and same_content(step.before, step.after))
        ]
        spare = {identity(now.entry): path for path, now, _ in steps if now and now.gap and now.entry.is_file}
        moved = set()
        for path, _, wanted in steps:
            if wanted and wanted.gap:
                source = spare.get(identity(wanted.entry)) if wanted.entry.is_file else None
                if source and source not in moved:
                    moved.add(source)
                else:
                    self._refuse(path, f"cannot be brought back: it {wanted.gap}")
        for path, now, wanted in steps:
            if not (now and now.gap) or path in moved or path not in self.steps:
                continue
            if now.entry.is_folder:
                self._refuse(path, str(now.gap))
            elif wanted is None:
                del self.steps[path]
                self.notes[path] = f"was left in place, since the journal has no copy: it {now.gap}"
            else:
                aside = b"%b.kept-%b" % (path, undo_id.encode())
                self.steps[aside] = Delta(aside, None, now)
                self.notes[path] = f"was moved to {os.fsdecode(aside)}, since it {now.gap}"

    def _folders_to_remove(self) -> set[bytes]:
        return {path for path, now, wanted in self.steps.values() if is_folder(now) and not is_folder(wanted)}

    def _find_later_content(self) -> list[bytes]:
        """The paths that stay, in folders that would go."""
        doomed = self._folders_to_remove()
        staying = [
            path
            for top in doomed
            if parent_of(top) not in doomed
            for path in self._store.paths_below(top)
            if path not in self.steps and parent_of(path) in doomed
        ]
        for path in staying:
            if path not in self.notes and not self._is_in_kept_store(path):
                self.conflicts.setdefault(path, "was added later, in a folder that the undo would remove")
        return staying

    def _keep_folders_in_use(self, staying: list[bytes]) -> None:
        for path in staying:
            while (step := self.steps.get(path := parent_of(path))) and not is_folder(step.after):
                del self.steps[path]
                if step.after:
                    self.conflicts[path] = "is now a folder with later work in it"

    def _is_in_kept_store(self, path: bytes) -> bool:
        store = _object_store(self._store, path)
        return store is not None and not (store in self.steps and self.steps[store].after is None)

    def _keep_git_objects(self) -> None:
        """A later commit may use an object without writing it, so objects go only with their repository."""
        kept = [
            path for path, _, wanted in self.steps.values() if not wanted and _object_store(self._store, path)
        ]
        if not self.conflicts:
            kept = list(filter(self._is_in_kept_store, kept))
        for path in kept:
            del self.steps[path]
        self._keep_folders_in_use(kept)

    def _require_parents(self) -> None:
        for path, now, wanted in sorted(self.steps.values(), key=lambda step: step.path):
            if wanted and not now and path not in self._tree.roots:
                parent = parent_of(path)
                if not is_folder(
                    self.steps[parent].after if parent in self.steps else self._store.version(parent)
                ):
                    self._refuse(path, "belongs in a folder that was removed later")

    def _refuse(self, path: bytes, reason: str) -> None:
        del self.steps[path]
        self.conflicts[path] = reason

    def _choose_times(self) -> None:
        """A file gets its old mtime back, unless something may have been built from what it replaces."""
        rewritten = [
            (wanted.entry.mtime_ns, path, now, wanted)
            for path, now, wanted in self.steps.values()
            if now and wanted and is_file(now) and is_file(wanted) and not wanted.gap
            if not same_content(now, wanted)
        ]
        if not rewritten:
            return
        untouched = (
            entry.mtime_ns
            for path, entry in self._tree.items()
            if entry.is_file and path not in self.steps and b"/.git/" not in b"/" + path
        )
        last_write = max(untouched, default=0)
        # Among themselves, the files keep their order.
        present = time.time_ns() - len(rewritten) * 1000
        for rank, (mtime, path, now, wanted) in enumerate(sorted(rewritten)):
            replaced = now.entry.mtime_ns
            if last_write >= replaced:
                mtime = present + rank * 1000
            # Python's bytecode cache knows a source only by its size and its mtime in whole seconds.
            looks_the_same = (
                now.entry.size == wanted.entry.size and replaced // _SECOND - mtime // _SECOND in (0, 1)
            )
            if looks_the_same and path.endswith(b".py"):
                mtime = (replaced // _SECOND + 1) * _SECOND
            self.steps[path] = Delta(path, now, wanted._replace(entry=wanted.entry._replace(mtime_ns=mtime)))


def is_git_bookkeeping(store: JournalStore, deltas: Iterable[Delta]) -> bool:
    """Whether the changes are only what `git status` and its like do by the way."""
    return all(
        (before is None and _object_store(store, path)) or _equivalent(store, path, before, after)
        for path, before, after in deltas
    )


def _merged(history: list[Delta]) -> list[Delta]:
    """Join the changes to one path that follow on from each other, and drop those that cancel out."""
    runs: list[Delta] = []
    for delta in history:
        if runs and same(runs[-1].before, delta.after):
            delta = delta._replace(after=runs.pop().after)
        if not same(delta.before, delta.after):
            runs.append(delta)
    return runs


def _object_store(store: JournalStore, path: bytes) -> bytes | None:
    found = object_store_of(path) if b"objects/" in path else None
    return found[0] if found and (store.version(found[1]) or found[1].endswith(b".git/HEAD")) else None


def _equivalent(store: JournalStore, path: bytes, one: Version | None, other: Version | None) -> bool:
    if same(one, other):
        return True
    if not (path.endswith(b"/index") and one and other) or one.gap or other.gap:
        return False
    staged = staged_content(store.read(one, one.entry.size))
    return staged is not None and staged == staged_content(store.read(other, other.entry.size))
