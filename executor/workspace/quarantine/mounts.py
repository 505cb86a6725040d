"""The mounts that keep a repository's git folder in its place, and its hooks out of reach."""

import os
import stat
from collections.abc import Iterable
from typing import NamedTuple


class GitMounts(NamedTuple):
    """Absolute paths with no symlink in them."""

    pinned: set[str]
    read_only: set[str]


def git_mounts(workspace: str, extra_roots: Iterable[str]) -> GitMounts:
    """Each extra root is a working tree, a git folder, or neither."""
    mounts = GitMounts(set(), set())
    git_folders = [root for root in extra_roots if _kind_of(f"{root}/HEAD") and _kind_of(f"{root}/objects")]
    for root in (workspace, *extra_roots):
        kind = _kind_of(dot_git := os.path.join(root, ".git"))
        if kind == stat.S_IFDIR:
            mounts.pinned.add(dot_git)
            git_folders.append(dot_git)
        elif kind == stat.S_IFREG:
            mounts.read_only.add(dot_git)
    hooks = (os.path.join(folder, "hooks") for folder in git_folders)
    mounts.read_only.update(folder for folder in hooks if _kind_of(folder) == stat.S_IFDIR)
    return mounts


def _kind_of(path: str) -> int:
    try:
        return stat.S_IFMT(os.lstat(path).st_mode)
    except OSError:
        return 0
