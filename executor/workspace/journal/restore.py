"""Carrying out an undo's steps. Running the same steps again finishes what a kill interrupted.

Each path is looked at once more just before it is replaced, and left alone if someone else got there first.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from executor.model.errors import JournalError
from executor.workspace.journal.capture import empty_chunk
from executor.workspace.journal.databases import SIDE_ENDINGS
from executor.workspace.journal.store import JournalStore
from executor.workspace.journal.version import Delta, Version, is_folder, same, same_content
from executor.workspace.tree import ROOT, Entry, Tree, ancestors
from executor.workspace.tree.entry import identity, stamp_of, unpack
from executor.workspace.tree.permissions import Permissions
from executor.workspace.tree.writer import TreeWriter, give_metadata, give_owner


def remaining(store: JournalStore, planned: list[Delta]) -> list[Delta]:
    """The steps that an interrupted undo has yet to take, except on paths that were changed since."""
    steps = []
    for path, before, after in planned:
        now = store.version(path)
        half_done = (
            (now is None and (is_folder(before) != is_folder(after) or bool(before and before.gap)))
            or (is_folder(now) and is_folder(after) and not is_folder(before))
            or (now and after and after.gap and same_content(now, after))
        )
        if not same(now, after) and (same(now, before) or half_done):
            steps.append(Delta(path, now, after))
    return steps


class FileRestore:
    def __init__(self, tree: Tree, store: JournalStore, permissions: Permissions, since: int) -> None:
        """`since` is the position of the oldest entry that is taken back."""
        self._since = since
        self._tree = tree
        self._store = store
        self._permissions = permissions
        self._writer = TreeWriter(tree)
        self._folders = self._writer.folders
        # The old inode and content of a file that had several links -> a path that holds it now.
        self._link_sources: dict[tuple[int, int, bytes], bytes] = {}
        self._failures: dict[bytes, str] = {}

    def run(self, steps: list[Delta], planned: list[Delta]) -> dict[bytes, str]:
        """Gives the reason for each path that failed. `planned` also holds the steps that an earlier try took."""
        steps = sorted(steps, key=lambda step: (step.path != ROOT, step.path))
        wanted_unstored = {identity(after.entry) for _, _, after in steps if after and after.gap}
        self._find_link_sources(steps, planned)
        try:
            with self._writer:
                self._open_the_way(steps)
                for step in reversed(steps):
                    is_moving = step.before is not None and identity(step.before.entry) in wanted_unstored
                    self._attempt(self._set_aside if is_moving else self._clear, step)
                for step in steps:
                    self._attempt(self._place, step)
        finally:
            self._permissions.restore()
        return self._failures

    def _attempt(self, operation: Callable[[Delta], None], step: Delta) -> None:
        if step.path not in self._failures:
            try:
                operation(step)
            except (OSError, JournalError) as error:
                self._failures[step.path] = getattr(error, "strerror", None) or str(error)

    def _open_the_way(self, steps: list[Delta]) -> None:
        above: set[bytes] = set()
        for step in steps:
            for folder in ancestors(step.path):
                if folder in above:
                    break
                above.add(folder)
        for folder in sorted(above, key=lambda path: (path != ROOT, path)):
            # One that is missing is about to be made.
            with suppress(OSError):
                self._permissions.loosen(folder, stat.S_IRWXU)

    def _find_link_sources(self, steps: list[Delta], planned: list[Delta]) -> None:
        inodes = {after.entry.inode for _, _, after in steps if after and after.entry.links > 1}
        changing = {step.path for step in steps}
        for path, entry in self._tree.items() if inodes else ():
            if entry.inode in inodes and path not in changing and (version := self._store.version(path)):
                self._link_sources[_link_key(version)] = path
        for path, _, after in planned if inodes else ():
            if after and path not in changing and same(after, self._store.version(path)):
                self._link_sources.setdefault(_link_key(after), path)
        linked = {_link_key(after) for _, _, after in steps if after and after.entry.links > 1}
        if lost := linked - self._link_sources.keys():
            self._find_restored_links(lost, changing)

    def _find_restored_links(self, lost: set[tuple[int, int, bytes]], changing: set[bytes]) -> None:
        """An earlier undo may have brought back another name of the file, with a new inode."""
        for position, _ in self._store.entries(self._since):
            for path, before, _ in self._store.deltas(position):
                if not before or _link_key(before) not in lost or path in changing:
                    continue
                if same(before, self._store.version(path)):
                    self._link_sources.setdefault(_link_key(before), path)

    def _chunks(self, version: Version) -> Iterator[bytes]:
        hole, zeros = empty_chunk()
        return (zeros if digest == hole else self._store.chunk(digest) for digest in version.digests())

    def _check_unchanged(self, path: bytes, expected: Version | None) -> None:
        try:
            found: Entry | None = unpack(stamp_of(self._folders.lstat(path)))
        except FileNotFoundError:
            found = None
        if found and not (expected and identity(found) == identity(expected.entry)):
            raise JournalError("it was changed during the undo")

    def _set_aside(self, step: Delta) -> None:
        path, before, after = step
        if not (before and before.entry.is_file) or (after and same_content(before, after)):
            self._clear(step)
            return
        self._check_unchanged(path, before)
        self._permissions.loosen(ROOT, stat.S_IRWXU)
        self._writer.move(path, _in_transit(before))

    def _clear(self, step: Delta) -> None:
        """Remove what a rename cannot replace."""
        path, before, after = step
        if before is None or (after and is_folder(before) == is_folder(after)):
            return
        self._check_unchanged(path, before)
        folder, name = self._folders.locate(path)
        with suppress(FileNotFoundError):
            (os.rmdir if is_folder(before) else os.unlink)(name, dir_fd=folder)
        self._permissions.loosened.pop(path, None)

    def _place(self, step: Delta) -> None:
        path, before, after = step
        if after is None:
            return
        if self._failures and any(path.removesuffix(ending) in self._failures for ending in SIDE_ENDINGS):
            raise JournalError("it belongs with a database that could not be restored")
        if after.entry.is_folder:
            self._place_folder(path, before, after.entry)
            return
        self._check_unchanged(path, before)
        if before and same_content(before, after) and self._can_chmod(before, after):
            self._folders.chmod(path, after.entry.mode)
        elif after.gap:
            self._writer.move(_in_transit(after), path)
            self._folders.chmod(path, after.entry.mode)
        elif after.entry.is_symlink:
            self._writer.symlink(path, after.content, after.entry)
        elif not after.entry.is_file:
            self._writer.fifo(path, after.entry)
        elif after.entry.links > 1 and (source := self._link_sources.get(_link_key(after))):
            self._writer.link(source, path)
        else:
            with self._writer.new_file(path) as descriptor:
                self._writer.write(descriptor, self._chunks(after))
                give_metadata(descriptor, after.entry)
                self._check_unchanged(path, before)
            if after.entry.links > 1:
                self._link_sources[_link_key(after)] = path

    @staticmethod
    def _can_chmod(before: Version, after: Version) -> bool:
        """A chmod reaches every link to the file, which is right only if they are the links that it had."""
        unchanged_links = (before.entry.inode, before.entry.links) == (after.entry.inode, after.entry.links)
        return bool(after.gap or before.gap) or unchanged_links or not before.entry.is_file

    def _place_folder(self, path: bytes, before: Version | None, entry: Entry) -> None:
        """A folder that exists is kept: it may be a mount point, or someone's working folder."""
        folder, name = self._folders.locate(path)
        if not is_folder(before):
            os.mkdir(name, 0o700, dir_fd=folder)
        status = os.lstat(name, dir_fd=folder)
        if (status.st_uid, status.st_gid) != (entry.uid, entry.gid) and not os.geteuid():
            give_owner(name, folder, entry)
        # Its mode is set last, once everything inside is in place.
        self._permissions.loosened[path] = status.st_ino, entry.mode


def _link_key(version: Version) -> tuple[int, int, bytes]:
    return version.entry.inode, version.entry.mode, version.content


def _in_transit(version: Version) -> bytes:
    """Where a file that the journal does not hold waits between its two places."""
    return b".executor-moving-%d" % version.entry.inode
