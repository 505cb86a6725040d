"""What each file in a git folder is to a mirror, and git's way of locking one."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum

from executor.workspace.tree import Tree, child_of, parent_of
from executor.workspace.tree.entry import ROOT

_CHECKOUT = rb"(?:worktrees/[^/]+/)?"
_STATE_NAMES = (
    rb"[A-Z_]+|index|packed-refs|shallow|(?:refs|logs|reftable|rebase-merge|rebase-apply|sequencer)(?:/.*)?"
)
_STATE = re.compile(_CHECKOUT + rb"(?:%b)" % _STATE_NAMES, re.S)
_OBJECT = re.compile(rb"objects(?:/.*)?|" + _CHECKOUT + rb"sharedindex\.\w+", re.S)
_LOCAL = re.compile(
    _CHECKOUT
    + rb"(?:(?:[^/]+|(?:refs|logs|reftable|objects)/.*)\.lock|gc\.pid|packed-refs\.new|index\.stash\.\d+)"
    rb"|(?:objects|reftable)/(?:.*/)?(?:tmp_|\.tmp-|incoming-).*",
    re.S,
)
_LOCKED = re.compile(_CHECKOUT + rb"(?:HEAD|index|packed-refs|shallow|refs/.*|reftable/tables\.list)", re.S)
# Git holds a lock for moments, unless it waits for an editor or a hook, or was killed.
_BRIEF_SECONDS = 1.0


class Role(Enum):
    # Refs, the index, logs, and an operation in progress. They travel together, after the objects that they name.
    STATE = 1
    OBJECT = 2
    # A lock or an unfinished file. It means something only to the git that made it, and never travels.
    LOCAL = 3


class GitFolders:
    """By the tree as it is when each folder is first asked about."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._around: dict[bytes, bytes | None] = {b"..": None}

    def around(self, path: bytes) -> bytes | None:
        """The nearest git folder that holds `path`."""
        folder, unknown = parent_of(path), []
        while folder not in self._around:
            unknown.append(folder)
            folder = b".." if folder == ROOT else parent_of(folder)
        found = self._around[folder]
        for folder in reversed(unknown):
            if all(child_of(folder, name) in self._tree for name in (b"HEAD", b"objects", b"refs")):
                found = folder
            self._around[folder] = found
        return found

    def role(self, path: bytes) -> Role | None:
        if (folder := self.around(path)) is None:
            return None
        name = name_in(folder, path)
        if _LOCAL.fullmatch(name):
            return Role.LOCAL
        return Role.OBJECT if _OBJECT.fullmatch(name) else Role.STATE if _STATE.fullmatch(name) else None


def name_in(folder: bytes, path: bytes) -> bytes:
    return path if folder == ROOT else path[len(folder) + 1 :]


def writing_order(path: bytes) -> tuple[int, bytes]:
    """Each file comes after those that it names. Git finds a pack by its `.idx`."""
    if b"objects/info/" in path or b"multi-pack-index" in path or path.endswith((b"HEAD", b"tables.list")):
        return 2, path
    return int(path.endswith((b".idx", b".bitmap", b"packed-refs"))), path


class GitLocks:
    """While a file is locked, no git changes it."""

    def __init__(self, tree: Tree, git_folder: bytes) -> None:
        self._tree = tree
        self._git_folder = git_folder
        self._held: set[bytes] = set()
        self._deadline = time.monotonic() + _BRIEF_SECONDS
        # The names that another program keeps locked.
        self.refused: set[bytes] = set()

    def take(self, names: Iterable[bytes]) -> None:
        """Of these names in the git folder, those that git would lock."""
        with self._tree.folders() as folders:
            for name in sorted(set(filter(_LOCKED.fullmatch, names)) - self._held - self.refused):
                # Where there is no folder for it, there is no file to protect.
                with suppress(OSError):
                    taken = self._take(*folders.locate(child_of(self._git_folder, name + b".lock")))
                    (self._held if taken else self.refused).add(name)

    def _take(self, folder: int | None, lock: bytes) -> bool:
        while True:
            with suppress(FileExistsError):
                os.close(os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder))
                return True
            with suppress(FileNotFoundError):
                if os.lstat(lock, dir_fd=folder).st_mtime < time.time() - _BRIEF_SECONDS:
                    return False
            if time.monotonic() > self._deadline:
                return False
            time.sleep(0.002)

    def release(self, path: bytes) -> None:
        if (name := name_in(self._git_folder, path)) in self._held:
            self._held.remove(name)
            with suppress(OSError), self._tree.folders() as folders:
                folder, lock = folders.locate(path + b".lock")
                os.unlink(lock, dir_fd=folder)

    def close(self) -> None:
        for name in list(self._held):
            self.release(child_of(self._git_folder, name))
