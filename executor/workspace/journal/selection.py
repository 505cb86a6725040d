"""The part of an entry that an undo of some paths takes back."""

import os
import shlex
from collections.abc import Iterable

from executor.model.errors import InputError
from executor.workspace.journal.databases import Databases
from executor.workspace.journal.version import Delta, describe, is_folder
from executor.workspace.tree import ROOT, Tree, ancestors, child_of, parent_of

Paths = Iterable[str | os.PathLike[str]]


def tree_paths(tree: Tree, paths: Paths) -> list[bytes]:
    """What a caller named, as the tree spells it."""
    is_list = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    given = list(paths) if is_list else []
    if not given or not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in given):
        raise InputError("paths must be a list of one or more paths. Leave it out to undo the whole entry.")
    found = []
    for path in map(os.fsdecode, given):
        if os.path.isabs(path) and "\0" not in path and not path.startswith(tree.root + "/"):
            # The workspace may be known by a name with a link in it.
            path = os.path.realpath(path)
        found.append(os.fsencode(os.path.relpath(os.path.join(tree.root, path), tree.root)))
    return found


def select(tree: Tree, deltas: list[Delta], tops: list[bytes], label: str, is_checkpoint: bool) -> set[bytes]:
    """The changed paths at or below `tops`, and those that they cannot go back without."""
    wanted, matched, chosen = set(tops), set(), set()
    for delta in deltas:
        if above := wanted.intersection((delta.path, *ancestors(delta.path))):
            matched |= above
            chosen.add(delta.path)
    if unmatched := wanted - matched:
        who = f"the actions since {label}" if is_checkpoint else label
        raise InputError(
            f"{who} did not change {os.fsdecode(min(unmatched))}, so nothing was undone. Paths are "
            f"relative to the workspace: `executor diff {shlex.quote(label)} --stat` lists them."
        )
    # Removing the new name alone would leave the file nowhere.
    chosen |= {
        os.fsencode(change.old_path)
        for change, delta in describe(deltas)
        if change.old_path and delta.path in chosen
    }
    chosen |= _other_names(deltas, chosen)
    chosen |= _inseparable(tree, {delta.path for delta in deltas}, chosen)
    folders = {folder for path in chosen for folder in ancestors(path)} - {ROOT}
    return chosen | {
        path
        for path, before, _ in deltas
        if path in folders and is_folder(before) and not ((now := tree.get(path)) and now.is_folder)
    }


def _inseparable(tree: Tree, changed: set[bytes], chosen: set[bytes]) -> set[bytes]:
    """The other files of a database, those of a reftable, and the loose refs that moved to or from a `packed-refs`."""
    databases = Databases(tree, changed)
    named = set(map(databases.of, chosen)) - {None}
    refs = tuple(
        child_of(parent_of(path), b"refs/") for path in chosen if os.path.basename(path) == b"packed-refs"
    )
    refs += tuple({parent_of(path) + b"/" for path in chosen if parent_of(path).endswith(b"/reftable")})
    return {path for path in changed if path.startswith(refs) or (named and databases.of(path) in named)}


def _other_names(deltas: list[Delta], chosen: set[bytes]) -> set[bytes]:
    """The hard links of a file that was changed in place."""
    linked = [
        (path, before.entry.inode)
        for path, before, after in deltas
        if before and after and before.entry.links > 1 and before.entry.inode == after.entry.inode
    ]
    inodes = {inode for path, inode in linked if path in chosen}
    return {path for path, inode in linked if inode in inodes}
