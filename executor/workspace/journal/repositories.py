"""An undo leaves each git repository sound, and its refs as they were, or it leaves the repository alone.

A ref is a loose file, or else a line of `packed-refs`. So a path that is back as it was does not prove that the ref is.
"""

import os
import re
from collections import defaultdict
from functools import cached_property

from executor.git.connectivity import names_in
from executor.git.index import shared_index_of
from executor.git.repository import packed_refs, symbolic_target
from executor.workspace.journal.git_objects import INDEX, ObjectCheck
from executor.workspace.journal.reftables import Stack, stacks_in
from executor.workspace.journal.steps import UndoSteps
from executor.workspace.journal.version import Delta, Version, is_file, is_folder, same
from executor.workspace.tree import ROOT, ancestors, child_of, parent_of

# What a commit, checkout or fetch changes as one.
_STATE = re.compile(
    rb"(?s)(?:refs|logs|reftable|worktrees|rebase-\w+|sequencer)(?:/.*)?"
    rb"|packed-refs|index|sharedindex\.\w+|shallow|[A-Z_]+|objects/info/alternates"
)
# Nothing depends on these.
_REMARK = re.compile(rb"(?:worktrees/[^/]+/)?(?:ORIG_HEAD|FETCH_HEAD|COMMIT_EDITMSG)")
# The marks of an operation that is under way.
_UNDER_WAY = re.compile(rb"(?s)(?:worktrees/[^/]+/)?(?:(?:rebase-\w+|sequencer)(?:/.*)?|[A-Z]+_[A-Z_]+)")
# Lists of objects, packs and refs that git makes again. As they are now, they name only what is there.
_CACHE = re.compile(rb"(?s)objects/info/(?:commit-graph.*|packs)|objects/pack/multi-pack-index.*|info/refs")
_SYMBOLIC = re.compile(rb"(?:worktrees/[^/]+/)?HEAD|refs/remotes/.*/HEAD")


def repositories_in(plan: UndoSteps) -> list["RepositoryRules"]:
    """One for each git folder that the entries changed."""

    def exists(path: bytes) -> bool:
        return path in plan.tree or path in plan.histories

    around: dict[bytes, bytes | None] = {b"..": None}
    changed: dict[bytes, dict[bytes, bytes]] = defaultdict(dict)
    for path in plan.histories:
        unknown = []
        git = None
        for folder in ancestors(path):
            if folder in around:
                git = around[folder]
                break
            unknown.append(folder)
            if all(exists(child_of(folder, name)) for name in (b"HEAD", b"objects", b"refs")):
                git = folder
                break
        around.update(dict.fromkeys(unknown, git))
        if git:
            changed[git][path] = path if git == ROOT else path[len(git) + 1 :]
    return [RepositoryRules(plan, git, paths) for git, paths in changed.items()]


class RepositoryRules:
    def __init__(self, plan: UndoSteps, git: bytes, changed: dict[bytes, bytes]) -> None:
        """`changed` gives each changed path's name within the git folder `git`."""
        self._plan = plan
        self._git = git
        self._changed = changed
        self._packed_path = self._path(b"packed-refs")
        self._began = plan.began_ns(changed)
        # The files that the entries did not change, and that stand in the way.
        self._obstacles: set[bytes] = set()
        self._stacks = stacks_in(plan, git)
        for stack in self._stacks:
            if stack.path in plan.conflicts and (table := stack.undo_ref_by_ref()):
                changed[table] = table[len(self._path(b"")) :]

    @cached_property
    def _packed_now(self) -> dict[str, str]:
        return packed_refs(self._text(self._plan.store.version(self._packed_path)))

    def _path(self, name: bytes) -> bytes:
        return child_of(self._git, name)

    def _text(self, version: Version | None) -> str:
        return os.fsdecode(self._plan.content(version))

    def _is_later(self, version: Version | None, path: bytes | None = None) -> bool:
        began = self._plan.began_ns([path]) if path else self._began
        return version is not None and version.entry.mtime_ns >= began

    def _obstruct(self, path: bytes, reason: str) -> None:
        self._obstacles.add(path)
        self._plan.refuse(path, reason)

    def apply(self) -> None:
        if self._goes_whole():
            return
        self._leave_stale_caches()
        self._check_loose_refs()
        self._check_packed_refs()
        self._check_symbolic_refs()
        self._check_reftables()
        self._check_boundaries()
        self._keep_stash()
        ObjectCheck(self._plan, self._git, self._changed, self._stacks).run()
        self._make_folders()
        self._keep_together()
        self._keep_shared_indexes()

    def _goes_whole(self) -> bool:
        """Whether the undo removes the repository. That is all or nothing."""
        plan = self._plan
        parts = (plan.steps.get(self._path(name)) for name in (b"HEAD", b"objects", b"refs"))
        if not any(step and step.after is None for step in parts) or self._git == ROOT:
            return False
        staying = {path for path in plan.store.paths_below(self._git) if path not in plan.steps}
        staying -= plan.notes.keys()
        for path in staying:
            if parent_of(path) not in staying:
                plan.conflicts.setdefault(path, "is in a repository that the undo would remove")
        for path in (self._git, *self._changed) if staying else ():
            plan.drop(path)
        if staying:
            plan.notes[self._git] = "was left as it is: it holds later work"
        return True

    def _was_repacked(self) -> bool:
        plan = self._plan
        packs = plan.tree.children(self._path(b"objects/pack"))
        return any(path not in plan.histories and self._is_later(plan.store.version(path)) for path in packs)

    def _leave_stale_caches(self) -> None:
        plan = self._plan
        caches = [path for path, name in self._changed.items() if _CACHE.fullmatch(name)]
        if caches and (any(path in plan.conflicts for path in caches) or self._was_repacked()):
            for path in caches:
                plan.drop(path)
                plan.conflicts.pop(path, None)

    def _check_loose_refs(self) -> None:
        plan = self._plan
        refs = {path: name for path, name in self._changed.items() if name.startswith(b"refs/")}
        packed_version = plan.final(self._packed_path)
        if not any(self._is_later(packed_version, path) for path in refs):
            return
        packed = packed_refs(self._text(packed_version))
        for path, name in refs.items():
            history, ref = plan.histories[path], os.fsdecode(name)
            before, after, now = history[-1].before, history[0].after, plan.store.version(path)
            if not self._is_later(packed_version, path) or same(before, after):
                continue
            value = packed.get(ref)
            is_entrys_value = value == self._text(after).strip()
            if before is None:
                if is_file(after) and value and (now is None or is_entrys_value):
                    plan.refuse(path, "was packed into packed-refs later, as `git gc` does")
            elif now is not None or not is_file(before):
                continue
            elif is_entrys_value and not before.gap and len(history) == 1:
                # It was only packed, and a loose ref hides a packed one.
                plan.conflicts.pop(path, None)
                plan.steps[path] = Delta(path, None, before)
            elif value not in (None, self._text(before).strip()):
                plan.refuse(path, "was changed later, and is now in packed-refs")
            elif any(other.startswith(ref + "/") or ref.startswith(other + "/") for other in packed):
                plan.refuse(path, "clashes with the name of a later ref")

    def _check_packed_refs(self) -> None:
        plan = self._plan
        if not (step := plan.steps.get(self._packed_path)):
            return
        now, wanted = (packed_refs(self._text(version)) for version in step[1:])
        for ref, value in wanted.items() - now.items():
            path = self._path(os.fsencode(ref))
            if path in plan.histories or path not in plan.tree:
                continue
            loose = plan.store.version(path)
            if self._is_later(loose, self._packed_path) and self._text(loose).strip() != value:
                self._obstruct(path, "was written later, and would hide the ref that the undo brings back")

    def _check_symbolic_refs(self) -> None:
        """A branch that someone has checked out since must not vanish under them."""
        plan = self._plan
        if not any(step.after is None or step.path == self._packed_path for step in self._ref_steps()):
            return
        now, wanted = self._packed_now, packed_refs(self._text(plan.final(self._packed_path)))
        skipped = len(self._path(b""))
        places = (self._path(b"worktrees"), self._path(b"refs/remotes"))
        for path in (self._path(b"HEAD"), *(path for top in places for path in plan.store.paths_below(top))):
            if not _SYMBOLIC.fullmatch(path[skipped:]) or path in plan.histories:
                continue
            version = plan.store.version(path)
            # The first commit on a branch makes its ref, and is in the log of the HEAD that names it.
            if not self._is_later(version) or child_of(parent_of(path), b"logs/HEAD") in plan.histories:
                continue
            ref = symbolic_target(self._text(version))
            loose = self._path(os.fsencode(ref))
            if ref and (loose in plan.tree or ref in now) and not (plan.final(loose) or ref in wanted):
                self._obstruct(path, f"was pointed at {ref} later, which the undo would remove")

    def _check_reftables(self) -> None:
        plan = self._plan
        for stack in (stack for stack in self._stacks if stack.path in plan.steps):
            if stack.lacks_a_table():
                plan.refuse(stack.path, "would name a table that git has removed since")
                continue
            removed = stack.refs(undone=False).keys() - stack.refs(undone=True).keys()
            for other in self._stacks if removed else ():
                head = other.refs(undone=True).get(b"HEAD")
                is_later = other.path not in plan.histories and self._is_later(plan.store.version(other.path))
                if head and head.target in removed and is_later:
                    branch = os.fsdecode(head.target)
                    self._obstruct(other.path, f"was pointed at {branch} later, which the undo would remove")

    def _keep_shared_indexes(self) -> None:
        """A split index is of no use without the file that it names."""
        plan = self._plan
        folders = {parent_of(path) for path, name in self._changed.items() if INDEX.fullmatch(name)}
        for folder in folders:
            index = child_of(folder, b"index")
            name = shared_index_of(plan.content(plan.final(index)))
            if name and not plan.final(shared := child_of(folder, name)):
                if shared in plan.steps:
                    plan.drop(shared)
                elif index in plan.steps:
                    plan.refuse(index, f"needs {os.fsdecode(name)}, which git has removed since")

    def _ref_steps(self) -> list[Delta]:
        steps = self._plan.steps
        return [
            steps[path]
            for path, name in self._changed.items()
            if path in steps and name.startswith((b"refs/", b"packed-refs"))
        ]

    def _check_boundaries(self) -> None:
        """Later work may rest on where history is cut off, or on the objects that are borrowed."""
        plan = self._plan
        for path in map(self._path, (b"shallow", b"objects/info/alternates")):
            if not (step := plan.steps.get(path)):
                continue
            now, wanted = (set(plan.content(version).splitlines()) for version in step[1:])
            refs = (*plan.store.paths_below(self._path(b"refs")), *(stack.path for stack in self._stacks))
            others = refs if now - wanted else ()
            for other in (*others, self._packed_path, self._path(b"HEAD")) if others else ():
                version = plan.store.version(other)
                if other not in plan.histories and is_file(version) and self._is_later(version, path):
                    plan.refuse(path, f"may be needed by {os.fsdecode(other)}, which was written later")
                    break

    def _keep_stash(self) -> None:
        """A stash is the only copy of what it holds, unless all of that goes back into the files."""
        plan = self._plan
        log = plan.steps.get(self._path(b"logs/refs/stash"))
        if log and plan.conflicts and names_in(plan.content(log.before)) - names_in(plan.content(log.after)):
            for path in (log.path, self._path(b"refs/stash")):
                plan.leave(path, "not all that was stashed could be put back")
        for stack in self._stacks if plan.conflicts else ():
            if stack.path in plan.steps and _stashed(stack, undone=False) - _stashed(stack, undone=True):
                self._obstacles.add(stack.path)

    def _make_folders(self) -> None:
        """Git removes its folders as they become empty."""
        plan = self._plan
        model = plan.final(self._git)
        tops = tuple(self._path(name) for name in (b"refs/", b"logs/", b"objects/"))
        for path, now, wanted in list(plan.steps.values()) if is_folder(model) else ():
            if now or not wanted or not path.startswith(tops):
                continue
            for folder in ancestors(path):
                if is_folder(above := plan.final(folder)):
                    break
                if above or folder in plan.steps:
                    self._obstruct(path, "belongs in a folder that is now a file")
                    break
                plan.steps[folder] = Delta(folder, None, model)

    def _keep_together(self) -> None:
        """Half a commit is worse than none. Only what merely brings something back goes on by itself."""
        plan = self._plan
        state = {path: name for path, name in self._changed.items() if _STATE.fullmatch(name)}
        history = plan.histories.get(self._path(b"reftable/tables.list"), ())
        if any(not (delta.before and delta.after) for delta in history):
            # The entries changed how refs are stored, which the configuration must go on saying.
            state |= {path: name for path, name in self._changed.items() if name == b"config"}
        stuck = self._obstacles.union(
            path for path, name in state.items() if path in plan.conflicts and not _REMARK.fullmatch(name)
        )
        for path, name in state.items() if stuck else ():
            step = plan.steps.get(path)
            if not step or (self._only_adds(step) and not _UNDER_WAY.fullmatch(name)):
                continue
            if is_folder(step.before or step.after):
                plan.drop(path)
            else:
                plan.leave(path, f"it only goes back together with {os.fsdecode(min(stuck))}")

    def _only_adds(self, step: Delta) -> bool:
        if step.path == self._packed_path:
            now, wanted = (packed_refs(self._text(version)) for version in step[1:])
            return now.items() <= wanted.items()
        if step.before is not None:
            return False
        listing = child_of(parent_of(step.path), b"tables.list")
        if listing in self._plan.tree and listing in self._plan.histories:
            return False
        value = self._packed_now.get(os.fsdecode(self._changed[step.path]))
        return value in (None, self._text(step.after).strip())


def _stashed(stack: Stack, *, undone: bool) -> set[bytes]:
    return {record.new for (ref, _), record in stack.logs(undone=undone).items() if ref == b"refs/stash"}
