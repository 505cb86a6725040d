"""A file with a hard link outside the workspace is replaced by a copy, so that no write reaches outside."""

import os
import stat
from contextlib import suppress

from executor.util.system import copy_attributes
from executor.workspace.tree import Entry, Tree, parent_of
from executor.workspace.tree.entry import stamp_of, unpack
from executor.workspace.tree.holders import holders_of
from executor.workspace.tree.permissions import Permissions
from executor.workspace.tree.writer import TreeWriter, give_metadata

_BLOCK_BYTES = 1024 * 1024


def break_links(tree: Tree, paths: set[bytes], permissions: Permissions, largest: int) -> None:
    """Names inside the workspace stay links to each other.

    A file stays as it is if it cannot be copied, or if a program has it open: that would go on using the old one.
    """
    small = {path: entry for path in paths if (entry := tree.get(path)) and entry.size <= largest}
    in_use = holders_of(tree, small)
    files = {entry.inode: entry for path, entry in small.items() if path not in in_use}
    groups = sorted((sorted(tree.names_of(entry)), entry) for entry in files.values())
    with TreeWriter(tree) as writer:
        for (first, *others), entry in groups:
            with suppress(OSError):
                for path in (first, *others):
                    permissions.loosen(parent_of(path), stat.S_IRWXU)
                _replace_by_copy(writer, first, entry)
                for path in others:
                    if writer.folders.lstat(path).st_ino == entry.inode:
                        writer.link(first, path)
    permissions.restore()


def _replace_by_copy(writer: TreeWriter, path: bytes, entry: Entry) -> None:
    with writer.folders.reading(path) as source, writer.new_file(path) as copy:
        writer.write(copy, iter(lambda: os.read(source, _BLOCK_BYTES), b""))
        with suppress(OSError):
            copy_attributes(source, copy)
        give_metadata(copy, entry)
        if unpack(stamp_of(writer.folders.lstat(path))) != entry:
            raise OSError("changed while it was copied")
