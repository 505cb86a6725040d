"""Putting a file in place in one step, by rename, and never through a symlink."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from executor.workspace.tree import Entry, Tree, child_of, parent_of
from executor.workspace.tree.entry import draft_prefix, is_draft

_SMALLEST_HOLE = bytes(512)
# A file system that names a larger block, as ZFS does, may still keep smaller ones.
_PAGE_BYTES = 4096
# Another workspace's draft that is untouched for this long has no writer.
_ABANDONED_NS = 600 * 10**9


def is_leftover(tree: Tree, path: bytes) -> bool:
    """Whether it is a draft whose writer was killed. The caller holds the workspace's lock, as its writers do."""
    entry = tree.get(path) if is_draft(path) else None
    if entry is None:
        return False
    return draft_prefix(tree.root) in path or entry.ctime_ns < time.time_ns() - _ABANDONED_NS


class TreeWriter:
    def __init__(self, tree: Tree) -> None:
        self.folders = tree.folders()
        self._sources = tree.folders()
        self._draft = draft_prefix(tree.root) + os.urandom(4).hex().encode()

    def __enter__(self) -> TreeWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.folders.close()
        self._sources.close()

    @contextmanager
    def _draft_of(self, path: bytes) -> Iterator[int]:
        """The folder in which to create the draft, which then replaces `path`."""
        folder = self.folders.open(parent_of(path))
        try:
            yield folder
            os.rename(self._draft, path.rpartition(b"/")[2], src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(self._draft, dir_fd=folder)
            raise

    def draft_beside(self, path: bytes) -> bytes:
        """Where the content of `new_file(path)` is until it is complete."""
        return child_of(parent_of(path), self._draft)

    @contextmanager
    def new_file(self, path: bytes) -> Iterator[int]:
        with self._draft_of(path) as folder:
            descriptor = os.open(self._draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    @staticmethod
    def write(descriptor: int, blocks: Iterable[bytes]) -> None:
        """Blocks of zeros become holes, so a sparse file stays sparse."""
        with open(descriptor, "wb", closefd=False) as file:
            hole = b""
            for block in blocks:
                if _SMALLEST_HOLE not in block:
                    file.write(block)
                    continue
                hole = hole or bytes(
                    min(max(os.fstatvfs(descriptor).f_frsize, len(_SMALLEST_HOLE)), _PAGE_BYTES)
                )
                if block == bytes(len(block)):
                    file.seek(len(block), os.SEEK_CUR)
                    continue
                for start in range(0, len(block), len(hole)):
                    if block.startswith(hole, start):
                        file.seek(len(hole), os.SEEK_CUR)
                    else:
                        file.write(block[start : start + len(hole)])
            if hole:
                file.truncate()

    def link(self, source: bytes, path: bytes) -> None:
        source_folder, name = self._sources.locate(source)
        with self._draft_of(path) as folder:
            os.link(name, self._draft, src_dir_fd=source_folder, dst_dir_fd=folder, follow_symlinks=False)
        # A rename between two names of one file succeeds and leaves both.
        with suppress(FileNotFoundError):
            os.unlink(self._draft, dir_fd=folder)

    def move(self, source: bytes, path: bytes) -> None:
        source_folder, source_name = self._sources.locate(source)
        folder, name = self.folders.locate(path)
        os.rename(source_name, name, src_dir_fd=source_folder, dst_dir_fd=folder)
        self._sources.close()

    def symlink(self, path: bytes, target: bytes, entry: Entry) -> None:
        with self._draft_of(path) as folder:
            os.symlink(target, self._draft, dir_fd=folder)
            give_owner(self._draft, folder, entry)
            os.utime(self._draft, ns=(time.time_ns(), entry.mtime_ns), dir_fd=folder, follow_symlinks=False)

    def fifo(self, path: bytes, entry: Entry) -> None:
        with self._draft_of(path) as folder:
            os.mkfifo(self._draft, 0o600, dir_fd=folder)
            descriptor = os.open(self._draft, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
            try:
                give_metadata(descriptor, entry)
            finally:
                os.close(descriptor)


def give_owner(name: bytes, folder: int | None, entry: Entry) -> None:
    # Only root can give a file away.
    with suppress(OSError):
        os.chown(name, entry.uid, entry.gid, dir_fd=folder, follow_symlinks=False)


def give_metadata(descriptor: int, entry: Entry) -> None:
    mode = stat.S_IMODE(entry.mode)
    try:
        os.fchown(descriptor, entry.uid, entry.gid)
    except OSError:
        # The bits would lend our identity instead of the owner's.
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
    os.fchmod(descriptor, mode)
    os.utime(descriptor, ns=(time.time_ns(), entry.mtime_ns))
