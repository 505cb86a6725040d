"""Reaching a path without following any symlink on the way, whatever a running job swaps in."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Mapping

from executor.workspace.tree.entry import ROOT

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# O_NONBLOCK: the file may have become a FIFO.
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK

# The path is gone, or one of its parts is no longer what it was.
GONE = frozenset({errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE, errno.EISDIR, errno.ENXIO})


class Folders:
    """Opens folders one component at a time. A descriptor is valid until the next call: only one is kept."""

    def __init__(self, roots: Mapping[bytes, bytes]) -> None:
        self._roots = roots
        self._path = b""
        self._descriptor = -1

    def __enter__(self) -> Folders:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._path:
            os.close(self._descriptor)
            self._path = b""

    def open(self, folder: bytes) -> int:
        if folder == self._path:
            return self._descriptor
        if not (self._path and folder.startswith(self._path + b"/")):
            self.close()
            root = root_of(folder, self._roots)
            if root is None:
                raise FileNotFoundError(errno.ENOENT, "outside the workspace", folder)
            self._descriptor = os.open(self._roots[root], _FOLDER)
            self._path = root
        if folder != self._path:
            rest = folder if self._path == ROOT else folder[len(self._path) + 1 :]
            try:
                for name in rest.split(b"/"):
                    above, self._descriptor = (
                        self._descriptor,
                        os.open(name, _FOLDER, dir_fd=self._descriptor),
                    )
                    os.close(above)
            except OSError:
                self.close()
                raise
            self._path = folder
        return self._descriptor

    def locate(self, path: bytes) -> tuple[int | None, bytes]:
        """A `dir_fd` and a name, for the functions of `os`."""
        if path in self._roots:
            return None, self._roots[path]
        folder, _, name = path.rpartition(b"/")
        return self.open(folder or ROOT), name

    def lstat(self, path: bytes) -> os.stat_result:
        folder, name = self.locate(path)
        return os.lstat(name, dir_fd=folder)

    def open_file(self, path: bytes) -> int:
        """A descriptor for reading, which the caller closes."""
        folder, name = self.locate(path)
        return os.open(name, _FILE, dir_fd=folder)

    def readlink(self, path: bytes) -> bytes:
        folder, name = self.locate(path)
        return os.readlink(name, dir_fd=folder)

    def chmod(self, path: bytes, mode: int) -> None:
        folder, name = self.locate(path)
        if sys.platform != "linux":
            os.chmod(name, stat.S_IMODE(mode), dir_fd=folder, follow_symlinks=False)
            return
        handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        try:
            if stat.S_ISLNK(os.fstat(handle).st_mode):
                raise OSError(errno.ELOOP, "became a symlink", path)
            os.chmod(f"/proc/self/fd/{handle}", stat.S_IMODE(mode))
        finally:
            os.close(handle)


def root_of(path: bytes, roots: Mapping[bytes, bytes]) -> bytes | None:
    if not path.startswith(b"../"):
        return None if path == b".." else ROOT
    return next((root for root in roots if path == root or path.startswith(root + b"/")), None)
