"""Making sure that the refs, reflogs and indexes that an undo brings back name no object that is gone."""

import os
import re
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import lru_cache, partial

from executor.git.connectivity import Connectivity, names_in
from executor.git.index import IndexedObjects, indexed_objects
from executor.git.objects import ObjectReader, object_store_of, with_alternates
from executor.workspace.journal.reftables import Stack
from executor.workspace.journal.replacement import is_from_another_folder
from executor.workspace.journal.steps import UndoSteps
from executor.workspace.journal.version import CHUNK_BYTES, DIGEST_BYTES, Delta, Version, is_file
from executor.workspace.tree import child_of, parent_of

_WORKTREE = rb"(?:worktrees/[^/]+/)?"
_TIP = re.compile(_WORKTREE + rb"(?s:refs/.*|packed-refs|HEAD)")
_NAMING = re.compile(
    _WORKTREE
    + rb"(?s:(?:refs|logs)/.*|packed-refs|(?:MERGE_|CHERRY_PICK_|REVERT_)?HEAD|rebase-\w+/(?:onto|orig-head|autostash))"
)
INDEX = re.compile(_WORKTREE + rb"(?:index|sharedindex\.\w+)")
# A file's time comes from a coarser clock than an entry's.
_SLACK_NS = 2 * 10**9

# A file's path -> the names in it that may be of any kind, and those of blobs.
_Needs = dict[bytes, tuple[set[bytes], set[bytes]]]


class ObjectCheck:
    def __init__(self, plan: UndoSteps, git: bytes, changed: dict[bytes, bytes], stacks: list[Stack]) -> None:
        """`changed` gives each changed path's name within the git folder `git`."""
        self._plan = plan
        self._git = git
        self._changed = changed
        self._stacks = {stack.path: stack for stack in stacks}
        self._objects = child_of(git, b"objects")
        self._chunk = lru_cache(64)(plan.store.chunk)

    def run(self) -> None:
        """Add the steps that bring needed objects back, and refuse the files whose objects the journal lacks."""
        plan = self._plan
        if self._objects not in plan.tree or not self._may_have_lost_objects():
            return
        needs = self._needs()
        if not needs:
            return
        stored = self._object_files(plan.steps.values(), after=True)
        missing, used = self._check(needs, stored)
        if missing:
            for position, _ in plan.store.entries():
                for path, version in self._object_files(plan.store.deltas(position), after=False).items():
                    stored.setdefault(path, version)
            missing, used = self._check(needs, stored)
        for path, name in missing.items():
            plan.refuse(path, f"would name the object {name.hex()[:12]}, which git has removed since")
        for path, version in stored.items():
            stem, ending = os.path.splitext(self._location(path))
            is_needed = (
                stem + ".idx" in used if ending in (".idx", ".pack", ".promisor") else stem + ending in used
            )
            if is_needed and path not in plan.steps:
                plan.steps[path] = Delta(path, None, version)

    def _may_have_lost_objects(self) -> bool:
        plan = self._plan
        if any(is_from_another_folder(plan.store, position) for position in self._positions()):
            return True
        since = plan.began_ns(self._changed) - _SLACK_NS
        with suppress(OSError), plan.tree.folders() as folders:
            places = (self._objects, *plan.tree.children(self._objects))
            return any(folders.lstat(path).st_ctime_ns >= since for path in places)
        return True

    def _positions(self) -> set[int]:
        return {self._plan.first_target[path].position for path in self._changed}

    def _needs(self) -> _Needs:
        plan, needs = self._plan, {}
        for path, name in self._changed.items():
            if not ((step := plan.steps.get(path)) and is_file(step.after)):
                continue
            names: set[bytes] = set()
            blobs: set[bytes] = set()
            if _NAMING.fullmatch(name):
                names = names_in(plan.content(step.after)) - names_in(plan.content(step.before))
            elif INDEX.fullmatch(name) and b"sharedindex" not in name:
                now, wanted = (self._indexed(path, version) for version in step[1:])
                names, blobs = wanted.trees - now.trees, wanted.blobs - now.blobs
            elif stack := self._stacks.get(path):
                names = stack.objects(undone=True) - stack.objects(undone=False)
            if names or blobs:
                needs[path] = names, blobs
        return needs

    def _indexed(self, path: bytes, version: Version | None) -> IndexedObjects:
        plan = self._plan

        def read(name: bytes) -> bytes:
            shared = child_of(parent_of(path), name)
            return plan.content(plan.final(shared) or plan.store.version(shared))

        return indexed_objects(plan.content(version), read)

    def _object_files(self, deltas: Iterable[Delta], *, after: bool) -> dict[bytes, Version]:
        """Those that the journal holds, and the repository lacks or is about to get."""
        found = {}
        for delta in deltas:
            path, version = delta.path, delta.after if after else delta.before
            if not (version and is_file(version) and not version.gap):
                continue
            if (
                path.startswith(self._objects + b"/")
                and object_store_of(path)
                and (after or path not in self._plan.tree)
            ):
                found[path] = version
        return found

    def _location(self, path: bytes) -> str:
        return os.path.normpath(os.path.join(self._plan.tree.root, os.fsdecode(path)))

    def _read(self, version: Version, at: int, size: int) -> bytes:
        first, last = at // CHUNK_BYTES, (min(at + size, version.entry.size) - 1) // CHUNK_BYTES
        digests = (version.content[n * DIGEST_BYTES : (n + 1) * DIGEST_BYTES] for n in range(first, last + 1))
        start = at - first * CHUNK_BYTES
        return b"".join(map(self._chunk, filter(None, digests)))[start : start + size]

    def _sound_names(self) -> set[bytes]:
        """What the refs name now. The undo removes no object, so it cannot make those worse."""
        plan, skipped = self._plan, len(child_of(self._git, b""))
        paths = [child_of(self._git, name) for name in (b"HEAD", b"packed-refs")]
        for folder in (b"refs", b"worktrees"):
            paths += plan.store.paths_below(child_of(self._git, folder))
        tips = (path for path in paths if _TIP.fullmatch(path[skipped:]))
        names = {name for path in tips for name in names_in(plan.content(plan.store.version(path)))}
        in_tables = (ref for stack in self._stacks.values() for ref in stack.refs(undone=False).values())
        return names | {ref.name for ref in in_tables if ref.name}

    def _check(self, needs: _Needs, stored: dict[bytes, Version]) -> tuple[dict[bytes, bytes], set[str]]:
        """An object that each file lacks, and the object files that the others need."""
        plan = self._plan
        folders = with_alternates(self._location(self._objects))
        readers = {self._location(path): partial(self._read, version) for path, version in stored.items()}
        packs = (*plan.tree.children(self._objects + b"/pack"), *stored)
        is_partial = any(path.endswith(b".promisor") for path in packs)
        shallow = names_in(plan.content(plan.final(child_of(self._git, b"shallow"))))
        sound = self._sound_names()
        name_bytes = max(len(name) for names, blobs in needs.values() for name in names | blobs)
        missing, used = {}, set()
        with closing(ObjectReader(folders, name_bytes, readers)) as reader:
            for path, (names, blobs) in needs.items():
                walk = Connectivity(reader, sound, shallow, partial=is_partial)
                if is_partial and INDEX.fullmatch(self._changed[path]):
                    continue
                if name := walk.first_missing(names, blobs):
                    missing[path] = name
                else:
                    used |= walk.files_used
                    sound = sound | names
        return missing, used
