"""The linked worktrees that the host has and the sandbox cannot see. Its git would take them for deleted."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from executor.git.repository import gitdir_in, path_in, read_regular, resolve
from executor.util.paths import is_within
from executor.workspace.tree import Tree, child_of
from executor.workspace.tree.entry import stamp_of

_MOST_REMEMBERED = 1024


def unseen_worktrees(tree: Tree) -> dict[bytes, str]:
    """For each, the tree's path of its part of the git folder, and the location of its `.git` file."""
    found = {}
    for entry in _entries(tree):
        folder = tree.location(entry)
        dot_git = _named_by(folder, tree.stamp(entry + b"/gitdir"))
        is_seen = any(is_within(dot_git, root) for root in (tree.root, *tree.extra_roots))
        with suppress(OSError):
            if not is_seen and _leads_back(dot_git, folder, stamp_of(os.lstat(dot_git))):
                found[entry] = dot_git
    return found


# This runs for every command. The stamps are only there to tell when an answer is stale.
@lru_cache(_MOST_REMEMBERED)
def _named_by(folder: str, stamp: bytes | None) -> str:
    return os.path.normpath(
        os.path.join(folder, os.fsdecode(path_in(read_regular(f"{folder}/gitdir", 8192))))
    )


@lru_cache(_MOST_REMEMBERED)
def _leads_back(dot_git: str, folder: str, stamp: bytes) -> bool:
    """The sandbox can write the pointer to a worktree, and not the one that leads back."""
    back = gitdir_in(read_regular(dot_git, 8192)) if dot_git.endswith("/.git") else None
    return back is not None and resolve(os.path.dirname(dot_git), back) == folder


def _entries(tree: Tree) -> Iterator[bytes]:
    git_folders = [folder for root in tree.roots for folder in (root, child_of(root, b".git"))]
    while git_folders:
        folder = git_folders.pop()
        if child_of(folder, b"HEAD") in tree:
            yield from tree.children(child_of(folder, b"worktrees"))
            git_folders += tree.children(child_of(folder, b"modules"))
        elif b"/modules/" in folder:
            # A submodule's name may have slashes in it.
            git_folders += tree.children(folder)
