"""Deciding what an undo does. Reads the store and the tree, and changes nothing."""

import os
import stat
import time
from collections.abc import Callable, Iterable
from functools import cached_property

from executor.git.index import staged_content
from executor.git.objects import object_store_of
from executor.model.changes import EntryKind, Gap
from executor.workspace.journal.databases import DatabaseRules
from executor.workspace.journal.replacement import is_from_another_folder
from executor.workspace.journal.steps import Target, UndoSteps
from executor.workspace.journal.store import JournalStore
from executor.workspace.journal.version import (
    Delta,
    Version,
    is_file,
    is_folder,
    merged,
    same,
    same_content,
)
from executor.workspace.tree import Tree, ancestors, parent_of
from executor.workspace.tree.entry import identity
from executor.workspace.tree.folders import DATABASE_ENDINGS

_SECOND = 10**9
_LATER_WORK = "was changed later"


class UndoPlan(UndoSteps):
    def __init__(
        self,
        tree: Tree,
        store: JournalStore,
        targets: list[Target],
        undo_id: str,
        changed_by_jobs: Callable[[], set[bytes]],
    ) -> None:
        # Not at the top: most sessions undo nothing.
        from executor.workspace.journal.repositories import repositories_in

        super().__init__(tree, store, targets)
        self._targets = targets
        self._grown: set[bytes] = set()
        for path, history in self.histories.items():
            self._add_step(path, history)
        self._protect_new_folder()
        databases, repositories = DatabaseRules(self), repositories_in(self)
        self._grown -= databases.files
        if self._grown and self.steps:
            for path in self._grown & changed_by_jobs():
                del self.conflicts[path]
                self.notes[path] = "was left as it is: a background job is appending to it"
        databases.refuse_those_in_use()
        databases.refuse_mixed_ages()
        # A path that one rule holds back may hold others back under the next.
        settled = None
        while settled != (held_back := {*self.conflicts, *self.notes}):
            settled = held_back
            self._protect_unstored_files(undo_id)
            databases.keep_together()
            for repository in repositories:
                repository.apply()
            self._keep_folders_in_use(self._find_later_content())
            self._require_parents()
        self._keep_git_objects()
        databases.note_deleted_in_use()
        self._choose_times(databases)

    def _add_step(self, path: bytes, history: list[Delta]) -> None:
        current = wanted = self.store.version(path)
        if self.tree.root_of(path) is None:
            self.conflicts[path] = "is no longer part of the workspace"
            return
        if any(after and after.gap == Gap.OVERWRITTEN for _, _, after in history):
            self.conflicts[path] = (
                "was changed by another program too, and the two changes cannot be told apart"
            )
            return
        for _, before, after in merged(history):
            if _equivalent(self.store, path, wanted, after):
                wanted = before
            elif wanted is None and after and after.gap:
                # A file that could not be stored was moved out of the way.
                wanted = before
            elif not (same(wanted, before) or self._is_harmless(Delta(path, before, after), wanted)):
                self.conflicts[path] = _LATER_WORK
                if self.store.only_grew(before, after) and self.store.only_grew(after, wanted):
                    self._grown.add(path)
                return
        if wanted and stat.S_IFMT(wanted.entry.mode) in (stat.S_IFSOCK, stat.S_IFCHR, stat.S_IFBLK):
            # Only the program that made it can bring it back.
            wanted = current if same(current, wanted) else None
        if not same(current, wanted):
            self.steps[path] = Delta(path, current, wanted)

    def _is_harmless(self, delta: Delta, current: Version | None) -> bool:
        """Whether a change that was overwritten since needs no taking back."""
        if _equivalent(self.store, *delta):
            return True
        if delta.path.endswith(b"/FETCH_HEAD"):
            # Editors fetch by themselves.
            return True
        written_again = delta.after is None and current is not None
        return written_again and _object_store(self.store, delta.path) is not None

    def _protect_new_folder(self) -> None:
        """A folder that took the workspace's place may have the same content by right, as a new clone does."""
        old = {
            target.position for target in self._targets if is_from_another_folder(self.store, target.position)
        }
        for path, now, _ in list(self.steps.values()) if old else ():
            if now and not is_folder(now) and self.first_target[path].position in old:
                left = self.histories[path][0].after
                # A faithful copy, as from a backup, has the time too.
                if not (left and left.entry.mtime_ns == now.entry.mtime_ns):
                    self.refuse(path, "belongs to a folder that took the workspace's place later")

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
                    self.refuse(path, f"cannot be brought back: it {wanted.gap}")
        for path, now, wanted in steps:
            if not (now and now.gap) or path in moved or path not in self.steps:
                continue
            if now.entry.is_folder:
                self.refuse(path, str(now.gap))
            elif wanted is None:
                del self.steps[path]
                self.notes[path] = f"was left in place, since the journal has no copy: it {now.gap}"
            else:
                aside = b"%b.kept-%b" % (path, undo_id.encode())
                self.steps[aside] = Delta(aside, None, now)
                self.asides[path] = aside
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
            for path in self.store.paths_below(top)
            if path not in self.steps and parent_of(path) in doomed
        ]
        for path in staying:
            if path in self.notes or path in self.conflicts or self._is_in_kept_store(path):
                continue
            top = [folder for folder in ancestors(path) if folder in doomed][-1]
            if path in self._made_by_later_actions or self.steps[top].after:
                self.conflicts[path] = "was added later, in a folder that the undo would remove"
            elif path not in self.histories:
                self.notes[parent_of(path)] = "was left in place, since it holds what was saved there later"
        return staying

    @cached_property
    def _made_by_later_actions(self) -> set[bytes]:
        """What is still there of the sandbox's other work, and the folders that it is in."""
        own = {target.position for target in self._targets}
        paths = {
            delta.path
            for position, entry in self.store.entries(min(own))
            if entry.kind in (EntryKind.ACTION, EntryKind.BACKGROUND)
            and not entry.undone
            and position not in own
            for delta in self.store.deltas(position)
            if delta.after and delta.path in self.tree
        }
        return paths.union(*map(ancestors, paths))

    def _keep_folders_in_use(self, staying: list[bytes]) -> None:
        for path in staying:
            while (step := self.steps.get(path := parent_of(path))) and not is_folder(step.after):
                del self.steps[path]
                if step.after:
                    self.conflicts[path] = "is now a folder with later work in it"

    def _is_in_kept_store(self, path: bytes) -> bool:
        store = _object_store(self.store, path)
        return store is not None and not (store in self.steps and self.steps[store].after is None)

    def _keep_git_objects(self) -> None:
        """A later commit may use an object without writing it, so objects go only with their repository."""
        kept = [
            path for path, _, wanted in self.steps.values() if not wanted and _object_store(self.store, path)
        ]
        if not self.conflicts:
            kept = list(filter(self._is_in_kept_store, kept))
        for path in kept:
            del self.steps[path]
        self._keep_folders_in_use(kept)

    def _require_parents(self) -> None:
        for path, now, wanted in sorted(self.steps.values(), key=lambda step: step.path):
            if (
                wanted
                and not now
                and path not in self.tree.roots
                and not is_folder(self.final(parent_of(path)))
            ):
                self.refuse(path, "belongs in a folder that was removed later")

    def _choose_times(self, databases: DatabaseRules) -> None:
        """A file gets its old mtime back, unless something may have been built from what it replaces."""
        rewritten = [
            (wanted.entry.mtime_ns, path, now, wanted)
            for path, now, wanted in self.steps.values()
            if now and wanted and is_file(now) and is_file(wanted) and not wanted.gap
            if not same_content(now, wanted)
            # A later undo tells by the time of these whether they are newer than its entry.
            if not (path in databases.files or path.endswith((b"/packed-refs", *DATABASE_ENDINGS)))
        ]
        if not rewritten:
            return
        untouched = (
            entry.mtime_ns
            for path, entry in self.tree.items()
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


def _object_store(store: JournalStore, path: bytes) -> bytes | None:
    found = object_store_of(path) if b"objects/" in path else None
    return found[0] if found and (store.version(found[1]) or found[1].endswith(b".git/HEAD")) else None


def _equivalent(store: JournalStore, path: bytes, one: Version | None, other: Version | None) -> bool:
    if same(one, other):
        return True
    if not (path.endswith(b"/index") and one and other) or one.gap or other.gap:
        return False

    def read(version: Version | None) -> bytes:
        return store.read(version, version.entry.size) if version and not version.gap else b""

    staged, theirs = (
        staged_content(read(version), lambda name: read(store.version(parent_of(path) + b"/" + name)))
        for version in (one, other)
    )
    return staged is not None and staged == theirs
