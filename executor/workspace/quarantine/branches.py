"""Whether a version of a file is one that a person committed or fetched.

A version belongs to whoever first had a ref from which it can be reached. So a person who builds on the
sandbox's commit does not make its files theirs. The sandbox can write the objects, but each must match its
name, from a logged tip down.
"""

import stat
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from itertools import groupby
from typing import NamedTuple

from executor.git.objects import (
    EXECUTABLE_MODE,
    FILE_MODE,
    LINK_MODE,
    ObjectKind,
    ObjectReader,
    object_name,
    with_alternates,
)
from executor.workspace.quarantine.files import FileSnapshot
from executor.workspace.quarantine.watchlist import repository_at
from executor.workspace.tree import ROOT, Tree

# How far history is read: behind one run of tips, and in all.
_COMMITS_PER_RUN = 2000
_MOST_PERSONS_COMMITS = 10_000

# A tree's mode and object name for a file. None if it has no such file.
_Blob = tuple[bytes, bytes] | None


class _Run(NamedTuple):
    """The commits that came within reach while only one side moved refs."""

    by_person: bool
    tips: list[bytes]
    parents: dict[bytes, list[bytes]]


class TrustedBranches:
    """The history of the working tree at `top`. Paths are relative to that."""

    def __init__(self, tree: Tree, top: bytes, tips: Mapping[bytes, bool]) -> None:
        """`tips` is oldest first, and True for a person's."""
        repository = repository_at(tree, top)
        self._head = bytes.fromhex(repository.tip("HEAD"))
        self._name_bytes = len(self._head) or len(next(iter(tips), b"")) // 2
        self._tips = {
            bytes.fromhex(tip.decode()): by_person
            for tip, by_person in tips.items()
            if len(tip) == 2 * self._name_bytes
        }
        # A clone of the workspace's own repository has the same history.
        folders = {repository.common_folder, repository_at(tree, ROOT).common_folder} - {""}
        stores = [store for folder in sorted(folders) for store in with_alternates(f"{folder}/objects")]
        self._objects = ObjectReader(stores, self._name_bytes)

    def close(self) -> None:
        self._objects.close()

    def _blob_of(self, found: FileSnapshot | None) -> _Blob:
        if found is None:
            return None
        if found.version.is_link:
            mode = LINK_MODE
        else:
            mode = EXECUTABLE_MODE if found.version.mode & stat.S_IXUSR else FILE_MODE
        return mode, object_name(ObjectKind.BLOB, found.content, self._name_bytes)

    def _blob_at(self, commit: bytes, path: bytes) -> _Blob:
        return min(self._objects.entries_at([commit] if commit else [], path), default=None)

    def _commit_of(self, tip: bytes) -> bytes:
        return tip if self._objects.commit(tip) else self._objects.tag_target(tip) or tip

    @cached_property
    def _runs(self) -> list[_Run]:
        runs, seen, room = [], set(), _MOST_PERSONS_COMMITS
        unread: set[bytes] = set()
        persons_parents: set[bytes] = set()
        for by_person, group in groupby(self._tips, self._tips.__getitem__):
            run = _Run(by_person, [tip for tip in map(self._commit_of, group) if tip not in seen], {})
            most = len(run.tips) + (min(room, _COMMITS_PER_RUN) if by_person else _COMMITS_PER_RUN)
            pending = deque(run.tips)
            while pending and len(run.parents) < most:
                name = pending.popleft()
                if name not in seen and (commit := self._objects.commit(name)):
                    seen.add(name)
                    run.parents[name] = commit.parents
                    pending += commit.parents
            parents = {parent for names in run.parents.values() for parent in names}
            if by_person:
                room = max(0, room - len(run.parents))
                # The sandbox can delete its own commit, to have it pass for the person's on top of it.
                run = run._replace(by_person=unread.isdisjoint(parents))
                persons_parents |= parents
            else:
                unread |= {*run.tips, *parents} - seen - persons_parents - set(pending)
            runs.append(run)
        return runs

    def _persons_runs_before(self, is_in: Callable[[_Run], bool]) -> list[_Run]:
        """Up to the first of the sandbox's that has what is looked for."""
        runs = []
        for run in self._runs:
            if run.by_person:
                runs.append(run)
            elif is_in(run):
                break
        return runs

    def is_checked_in(self, path: bytes) -> bool:
        return self._blob_at(self._head, path) is not None

    def contain(self, path: bytes, found: FileSnapshot) -> bool:
        """A tip's version counts, and an older one only while the commit that is checked out has it."""
        if not (self._tips and found.version.copied):
            return False
        blob = self._blob_of(found)

        def is_in(commits: Iterable[bytes]) -> bool:
            return blob in self._objects.entries_at(commits, path)

        if self._blob_at(self._head, path) != blob and not is_in(filter(self._tips.get, self._tips)):
            return False
        runs = self._persons_runs_before(lambda run: is_in(run.parents))
        return any(is_in(run.tips) for run in runs) or any(is_in(run.parents) for run in runs)

    def have_replaced(
        self, path: bytes, trusted: FileSnapshot | None, found: FileSnapshot | None, head_before: str
    ) -> bool:
        """Whether a person's commit put `found` in place of `trusted`, and none has changed that back."""
        old, new = self._blob_of(trusted), self._blob_of(found)
        blob_at = cache(lambda commit: self._blob_at(commit, path))
        # Otherwise the person has a change of their own that is not committed.
        if not self._tips or blob_at(bytes.fromhex(head_before)) != old:
            return False
        if not (self.contain(path, found) if found else blob_at(self._head) is None):
            return False
        graph = {name: parents for run in self._runs for name, parents in run.parents.items()}

        def bringing(blob: _Blob, runs: list[_Run]) -> set[bytes]:
            return {
                name
                for run in runs
                for name, parents in run.parents.items()
                if parents and blob_at(name) == blob and blob not in map(blob_at, parents)
            }

        def behind(commits: Iterable[bytes]) -> set[bytes]:
            reached: set[bytes] = set()
            pending = list(commits)
            while pending:
                unseen = set(graph.get(pending.pop(), ())) - reached
                reached |= unseen
                pending += unseen
            return reached

        changes = bringing(new, self._persons_runs_before(lambda run: bool(bringing(new, [run]))))
        changes -= behind(bringing(old, [run for run in self._runs if run.by_person]))
        return any(blob_at(commit) == old for commit in behind(changes))
