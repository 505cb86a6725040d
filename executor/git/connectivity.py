"""Whether a repository has all the objects that some refs, reflog or index would need."""

import heapq
import re
from collections.abc import Iterable

from executor.git.objects import FOLDER_MODE, SUBMODULE_MODE, Commit, ObjectReader
from executor.git.repository import OBJECT_NAME

_NAMES = re.compile(rf"(?m)^\^?({OBJECT_NAME})(?: ({OBJECT_NAME}))?(?!\S)".encode())


def names_in(content: bytes) -> set[bytes]:
    """The objects that a ref, `packed-refs`, a reflog or `shallow` names."""
    names = {bytes.fromhex(name.decode()) for line in _NAMES.findall(content) for name in line}
    return set(filter(any, names))


class Connectivity:
    """Follows history only until it meets what is reached from the `sound` names, as git does after a fetch.

    An object that is there and cannot be read, as when the reader has done its limit of work, is taken on trust.
    """

    def __init__(
        self, reader: ObjectReader, sound: set[bytes], shallow: set[bytes], *, partial: bool
    ) -> None:
        """`shallow` commits have no parents here. A `partial` clone fetches trees and blobs as it needs them."""
        self._reader = reader
        self._sound = sound
        self._shallow = shallow
        self._partial = partial
        # The loose objects and pack indexes in which needed objects were found.
        self.files_used: set[str] = set()

    def first_missing(self, names: Iterable[bytes], blobs: Iterable[bytes] = ()) -> bytes | None:
        """`names` may be of any kind."""
        commits, pending = [], sorted(set(names) - self._sound)
        while pending:
            name = pending.pop()
            if not self._has(name):
                return name
            if self._reader.commit(name):
                commits.append(name)
            elif target := self._reader.tag_target(name):
                pending.append(target)
            elif missing := self._missing_in_tree(name, []):
                return missing
        missing = self._missing_in_history(commits) if commits else None
        if not (missing or self._partial):
            missing = next((name for name in blobs if not self._has(name)), None)
        return missing

    def _has(self, name: bytes) -> bool:
        if file := self._reader.file_with(name):
            self.files_used.add(file)
        return file is not None

    def _parents(self, name: bytes, commit: Commit) -> list[bytes]:
        return [] if name in self._shallow else commit.parents

    def _missing_in_history(self, tips: list[bytes]) -> bytes | None:
        sound, doubtful, done = set(self._sound), set(tips), set(tips)
        queue: list[tuple[int, bool, bytes, Commit]] = []

        def add(name: bytes) -> None:
            if commit := self._reader.commit(name):
                heapq.heappush(queue, (-commit.time, name not in sound, name, commit))
            else:
                doubtful.discard(name)

        for name in sound | doubtful:
            add(name)
        while doubtful and queue:
            *_, name, commit = heapq.heappop(queue)
            doubtful.discard(name)
            parents = self._parents(name, commit)
            if name in sound:
                for parent in set(parents) - sound:
                    sound.add(parent)
                    add(parent)
                continue
            for parent in set(parents) - sound - done:
                if not self._has(parent):
                    return parent
                done.add(parent)
                doubtful.add(parent)
                add(parent)
            older = [found.tree for found in map(self._reader.commit, parents) if found]
            if missing := self._missing_in_tree(commit.tree, older):
                return missing
        return None

    def _missing_in_tree(self, top: bytes, older: list[bytes]) -> bytes | None:
        """What one of the `older` trees has at the same path is checked with that tree."""
        pending = [] if self._partial else [(top, older)]
        while pending:
            tree, older = pending.pop()
            if tree in older:
                continue
            if not (self._has(tree) or self._reader.is_empty_tree(tree)):
                return tree
            known = [self._reader.tree(name) for name in older]
            for child, (mode, name) in self._reader.tree(tree).items():
                olds = [entries[child] for entries in known if child in entries]
                if mode == SUBMODULE_MODE or (mode, name) in olds:
                    continue
                if mode == FOLDER_MODE:
                    pending.append((name, [old for old_mode, old in olds if old_mode == FOLDER_MODE]))
                elif not self._has(name):
                    return name
        return None
