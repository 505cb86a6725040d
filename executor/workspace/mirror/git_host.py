"""The workspace's repository during a merge. Each file is locked, as git would lock it, before it is read."""

import stat
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from executor.workspace.mirror.git_files import GitLocks, name_in
from executor.workspace.mirror.records import FILE, GONE, Record
from executor.workspace.tree import Tree, ancestors, child_of

_LARGEST_FILE = 1 << 30


def content_of(records: list[Record]) -> bytes | None:
    if records[-1].kind != FILE:
        return None
    content = bytearray()
    for record in records:
        if record.offset > _LARGEST_FILE:
            raise ValueError("one of git's files is too large")
        content += bytes(max(0, record.offset - len(content)))
        content[record.offset :] = record.data
    return bytes(content)


class LockedRepository:
    """`gone` are the paths at which the sandbox has no file any more. The functions work on paths of the tree."""

    def __init__(
        self,
        tree: Tree,
        git_folder: bytes,
        gone: Collection[bytes],
        is_unchanged: Callable[[bytes], bool],
        beside: Callable[[bytes], bytes],
    ) -> None:
        self._tree = tree
        self._git_folder = git_folder
        self._gone = gone
        self._is_unchanged = is_unchanged
        self._beside = beside
        self.locks = GitLocks(tree, git_folder)

    def close(self) -> None:
        self.locks.close()

    def _path(self, name: bytes) -> bytes:
        return child_of(self._git_folder, name)

    def _kind(self, path: bytes) -> int | None:
        with suppress(OSError), self._tree.folders() as folders:
            return stat.S_IFMT(folders.lstat(path).st_mode)
        return None

    def is_folder(self, path: bytes) -> bool:
        return self._kind(path) == stat.S_IFDIR

    def holds_file(self, path: bytes, files: Mapping[bytes, bytes | None]) -> bool:
        return files.get(name_in(self._git_folder, path)) is not None

    def read(self, name: bytes) -> bytes | None:
        # The index first: a git that finds it locked stops before it has changed anything.
        self.locks.take([b"index"])
        self.locks.take([name])
        with suppress(OSError), self._tree.folders() as folders:  # noqa: SIM117
            with open(folders.open_file(self._path(name)), "rb") as file:
                return file.read()
        return None

    def is_locked(self, name: bytes) -> bool:
        self.locks.take([name])
        return name in self.locks.refused

    def is_unchanged(self, name: bytes) -> bool:
        return self._is_unchanged(self._path(name))

    def has_room_for(self, ref: bytes) -> bool:
        path = self._path(ref)
        in_the_way = [folder for folder in ancestors(path) if self._kind(folder) == stat.S_IFREG]
        below = list(self._tree.children(path))
        for each in below:
            below += self._tree.children(each)
        return all(each in self._gone and self._is_unchanged(each) for each in (*in_the_way, *below))

    def beside(self, name: bytes) -> bytes:
        return name_in(self._git_folder, self._beside(self._path(name)))

    @staticmethod
    def record(number: int, path: bytes, content: bytes | None, arrived: list[Record] | None) -> Record:
        """An index must keep its time: git trusts the entries that are older than it."""
        if content is None:
            return Record(GONE, number, path)
        is_file = arrived and arrived[-1].kind == FILE
        mode, mtime_ns = arrived[-1][3:5] if arrived and is_file else (0o644, time.time_ns())
        return Record(FILE, number, path, mode, mtime_ns, data=content)
