"""Reading and replacing watched files. No call follows a symlink, or depends on a mode that a command left."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from executor.util.system import sync_to_disk
from executor.workspace.tree import ROOT, Tree, ancestors, parent_of
from executor.workspace.tree.folders import GONE
from executor.workspace.tree.permissions import Permissions

LARGEST_COPY = 8 * 1024 * 1024
# Nothing runs a file with this ending, so it is not watched.
SET_ASIDE = b".quarantined"


class FileVersion(NamedTuple):
    mode: int
    # Of the content, or of the `lstat` of what is too large or odd to copy.
    digest: str
    copied: bool = True

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def is_text(self) -> bool:
        return self.copied and stat.S_ISREG(self.mode)


class FileSnapshot(NamedTuple):
    """A file or link as it was read. `content` is empty unless the version is `copied`."""

    version: FileVersion
    content: bytes


def snapshot_of(mode: int, content: bytes) -> FileSnapshot:
    return FileSnapshot(FileVersion(mode, hashlib.sha256(content).hexdigest()), content)


class WatchedFiles:
    def __init__(self, tree: Tree, notes_folder: str) -> None:
        self._tree = tree
        self._permissions = Permissions(tree, notes_folder)

    def has_locked_folders(self) -> bool:
        """Git runs a hook in a folder that it cannot list, and changes in there raise no event."""
        return any(
            entry and entry.uid == os.geteuid() for entry in map(self._tree.get, self._tree.unreadable)
        )

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        self._permissions.recover()
        try:
            while opened := [path for path in sorted(self._tree.unreadable) if self._unlock(path)]:
                self._tree.refresh(opened)
            yield
        finally:
            if self._permissions.loosened:
                self._permissions.restore()
                self._tree.refresh()

    def _unlock(self, folder: bytes) -> bool:
        with suppress(OSError):
            return self._permissions.loosen(folder, stat.S_IRWXU)
        return False

    def read(self, path: bytes) -> FileSnapshot | None:
        """None if nothing is there. A folder counts as something."""
        try:
            with self._tree.folders() as folders:
                status = folders.lstat(path)
                if stat.S_ISLNK(status.st_mode):
                    return snapshot_of(status.st_mode, folders.readlink(path))
            can_copy = stat.S_ISREG(status.st_mode) and status.st_size <= LARGEST_COPY
            descriptor = self._open(path) if can_copy else None
        except OSError as error:
            if error.errno in GONE:
                return None
            raise
        if descriptor is None:
            return _uncopied(status)
        try:
            return _read(descriptor)
        finally:
            os.close(descriptor)

    def _open(self, path: bytes) -> int | None:
        try:
            with self._tree.folders() as folders:
                return folders.open_file(path)
        except PermissionError:
            return self._permissions.open_file(path)

    def replace(self, path: bytes, new: FileSnapshot | None) -> FileSnapshot | None:
        """Put `new`, or nothing, in place of a file or link. Returns the file as it was at the last moment."""
        self._make_parents(path)
        with self._tree.folders() as folders, ExitStack() as stack:
            folder = folders.open(parent_of(path))
            name = os.path.basename(path)
            temporary = b".%s%s" % (os.urandom(4).hex().encode(), SET_ASIDE)
            if new:
                _create(temporary, folder, new)
            old = None
            with suppress(OSError):
                old = stack.enter_context(folders.reading(path))
            try:
                if new:
                    os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
                else:
                    with suppress(FileNotFoundError):
                        os.unlink(name, dir_fd=folder)
                return None if old is None else _read(old)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(temporary, dir_fd=folder)

    def rename(self, path: bytes, sibling: bytes) -> None:
        self._unlock(parent_of(path))
        with self._tree.folders() as folders:
            folder = folders.open(parent_of(path))
            os.rename(os.path.basename(path), os.path.basename(sibling), src_dir_fd=folder, dst_dir_fd=folder)

    def obstacle(self, path: bytes) -> bytes | None:
        """What stands where a folder above `path` should be."""
        for above in ancestors(path):
            if (entry := self._tree.get(above)) and not entry.is_folder:
                return above
        return None

    def _make_parents(self, path: bytes) -> None:
        root = self._tree.root_of(path) or ROOT
        folder = root
        self._unlock(folder)
        with self._tree.folders() as folders:
            for name in path.removeprefix(root + b"/").split(b"/")[:-1]:
                above = folders.open(folder)
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=above)
                    _give_to_owner(name, above)
                folder = name if folder == ROOT else folder + b"/" + name
                self._unlock(folder)


def _uncopied(status: os.stat_result) -> FileSnapshot:
    identity = f"{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"
    return FileSnapshot(FileVersion(status.st_mode, identity, copied=False), b"")


def _read(descriptor: int) -> FileSnapshot:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_COPY:
        return _uncopied(status)
    with open(descriptor, "rb", closefd=False) as file:
        return snapshot_of(status.st_mode, file.read(status.st_size))


def _create(name: bytes, folder: int, new: FileSnapshot) -> None:
    if new.version.is_link:
        os.symlink(new.content, name, dir_fd=folder)
        _give_to_owner(name, folder)
        return
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
        file.write(new.content)
        file.flush()
        if not os.geteuid():
            owner = os.fstat(folder)
            os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
        os.fchmod(file.fileno(), new.version.mode & 0o777)
        sync_to_disk(file.fileno())


def _give_to_owner(name: bytes, folder: int) -> None:
    if not os.geteuid():
        owner = os.fstat(folder)
        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)
