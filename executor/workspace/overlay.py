"""What a dry run changed, read from an overlay's upper folder or from a copy of the workspace.

Both are throwaway and quiet by now, so what the command made unreadable there is simply opened up.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from hashlib import file_digest
from typing import NamedTuple

from executor.model.changes import Change, Gap, JournalLimits
from executor.model.errors import WorkspaceError
from executor.util.system import attribute
from executor.workspace.hiding import hidden_paths
from executor.workspace.journal.diff import unified_diff
from executor.workspace.journal.version import Delta, Version, changes_of, is_folder, same
from executor.workspace.tree import ROOT, Entry, Folders, child_of
from executor.workspace.tree.entry import stamp_of, unpack
from executor.workspace.tree.folders import GONE

_OPAQUE = ("user.overlay.opaque", "trusted.overlay.opaque")


class Preview(NamedTuple):
    changes: tuple[Change, ...]
    diff: str


def preview_overlay(workspace: str, upper: str, root: str | None = None) -> Preview:
    """`upper` lies over `root`, by default the workspace. Its own mode is not compared."""
    return _preview(workspace, root or workspace, upper, is_overlay=True)


def preview_copy(workspace: str, copy: str, root: str | None = None) -> Preview:
    """Renames show as such if the copy kept mtimes."""
    return _preview(workspace, root or workspace, copy, is_overlay=False)


class _Side:
    def __init__(self, top: str, *, throwaway: bool) -> None:
        self.folders = Folders({ROOT: os.fsencode(os.path.realpath(top))})
        self._throwaway = throwaway
        # Content digest -> a path that holds it.
        self.paths: dict[bytes, bytes] = {}

    def entry(self, path: bytes) -> Entry | None:
        try:
            entry = unpack(stamp_of(self.folders.lstat(path)))
        except OSError as error:
            if error.errno not in GONE:
                raise
            return None
        if not (entry.is_folder or entry.is_file):
            return entry
        needed = stat.S_IRUSR | stat.S_IXUSR if entry.is_folder else stat.S_IRUSR
        if self._throwaway and entry.mode & needed != needed and entry.links < 2:
            with suppress(PermissionError):
                self.folders.chmod(path, entry.mode | needed)
        return entry

    def children(self, folder: bytes) -> set[bytes]:
        prefix = b"" if folder == ROOT else folder + b"/"
        try:
            descriptor = self.folders.open(folder)
            os.lstat(b".", dir_fd=descriptor)
            return {prefix + os.fsencode(name) for name in os.listdir(descriptor)}
        except PermissionError:
            return set()

    def version(self, path: bytes, entry: Entry) -> Version:
        # Inodes mean nothing across the two sides: a rename shows in size, mtime and content.
        entry = entry._replace(inode=0)
        if not entry.is_file:
            return Version(entry, self.folders.readlink(path) if entry.is_symlink else b"")
        if entry.size > JournalLimits().file_bytes:
            return Version(entry, gap=Gap.TOO_LARGE)
        try:
            with open(self.folders.open_file(path), "rb") as file:
                digest = file_digest(file, "sha256").digest()
        except PermissionError:
            return Version(entry, gap=Gap.UNREADABLE)
        self.paths[digest] = path
        return Version(entry, digest)

    def is_opaque(self, folder: bytes) -> bool:
        """Whether an upper folder hides the lower one's content."""
        with suppress(OSError):
            return any(attribute(self.folders.open(folder), name) == b"y" for name in _OPAQUE)
        return False


def _preview(workspace: str, root: str, changed: str, *, is_overlay: bool) -> Preview:
    old, new = _Side(root, throwaway=False), _Side(changed, throwaway=True)
    top = os.fsencode(os.path.relpath(root, workspace))

    def read(version: Version, limit: int) -> bytes:
        side = new if version.content in new.paths else old
        with open(side.folders.open_file(side.paths[version.content]), "rb") as file:
            return file.read(limit)

    try:
        with old.folders, new.folders:
            deltas = [
                delta._replace(path=child_of(top, delta.path))
                for delta in _differences(old, new, is_overlay=is_overlay)
            ]
            return Preview(changes_of(deltas), unified_diff(deltas, read, hidden_paths(workspace)))
    except OSError as error:
        raise WorkspaceError(f"cannot read the dry run's changes in {changed}: {error}") from error


def _differences(old: _Side, new: _Side, *, is_overlay: bool) -> Iterator[Delta]:
    top = new.entry(ROOT)
    if not (top and top.is_folder):
        raise FileNotFoundError("it is not a folder")
    # Each folder, which sides have it, and whether the new side lists all that it holds.
    folders = [(ROOT, True, True, not is_overlay)]
    while folders:
        folder, in_old, in_new, complete = folders.pop()
        paths = new.children(folder) if in_new else set()
        complete = complete or not in_new or new.is_opaque(folder)
        if in_old and complete:
            paths |= old.children(folder)
        for path in sorted(paths):
            was = old.entry(path) if in_old else None
            now = new.entry(path) if in_new else None
            if now and is_overlay and stat.S_ISCHR(now.mode):
                # A whiteout: the sandbox can make no other device.
                now = None
            if was and not now and not is_overlay and stat.S_ISSOCK(was.mode):
                # Few ways of copying bring a socket along.
                continue
            before, after = was and old.version(path, was), now and new.version(path, now)
            if not same(before, after):
                yield Delta(path, before, after)
            if is_folder(before) or is_folder(after):
                folders.append((path, is_folder(before), is_folder(after), complete))
