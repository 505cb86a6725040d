"""Getting into our own files and folders after a command took the permission away, and putting it back.

Each mode is noted on disk before it is loosened, so the next open puts back what a kill left loose.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from executor.workspace.tree import ROOT, Tree
from executor.workspace.tree.folders import FileReader, Folders

T = TypeVar("T")


class Permissions:
    def __init__(self, tree: Tree, folder: str) -> None:
        self._tree = tree
        self._notes = os.path.join(folder, "journal.modes")
        # Path -> the inode, and the mode that it must end with.
        self.loosened: dict[bytes, tuple[int, int]] = {}
        # Path -> the mode and content of a set-id file that the undo in progress gives back.
        self.given_back: dict[bytes, tuple[int, bytes]] = {}

    def loosen(self, path: bytes, bits: int) -> bool:
        """Add the owner's `bits`. False if they are there already, or the path is not ours."""
        with self._tree.folders() as folders:
            status = folders.lstat(path)
            if status.st_uid != os.geteuid() or not status.st_uid or status.st_mode & bits == bits:
                return False
            if path not in self.loosened:
                with open(self._notes, "a") as notes:
                    notes.write(json.dumps([os.fsdecode(path), status.st_ino, status.st_mode]) + "\n")
                self.loosened[path] = status.st_ino, status.st_mode
            folders.chmod(path, status.st_mode | bits)
        return True

    def open_file(self, path: bytes) -> int | None:
        """A descriptor for a file that we own and may not read."""
        return self._opened(path, Folders.open_file)

    def reading(self, path: bytes) -> FileReader | None:
        """Like `Folders.reading`, for a file that we own and may not read."""
        return self._opened(path, Folders.reading)

    def _opened(self, path: bytes, open_with: Callable[[Folders, bytes], T]) -> T | None:
        if not self.loosen(path, stat.S_IRUSR):
            return None
        with self._tree.folders() as folders:
            try:
                return open_with(folders, path)
            finally:
                folders.chmod(path, self.loosened.pop(path)[1])

    def restore(self) -> None:
        with self._tree.folders() as folders:
            for path in sorted(self.loosened, key=lambda path: (path != ROOT, path), reverse=True):
                inode, mode = self.loosened.pop(path)
                # The path may be gone by now.
                with suppress(OSError):
                    status = folders.lstat(path)
                    if (status.st_ino, stat.S_IFMT(status.st_mode)) == (inode, stat.S_IFMT(mode)):
                        folders.chmod(path, mode)
        with suppress(FileNotFoundError):
            os.unlink(self._notes)

    def recover(self) -> None:
        if not os.path.exists(self._notes):
            return
        with open(self._notes) as notes:
            for line in notes:
                if line.endswith("\n"):
                    path, inode, mode = json.loads(line)
                    self.loosened.setdefault(os.fsencode(path), (inode, mode))
        self.restore()
