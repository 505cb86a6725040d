"""The mounts that keep a repository's git folder in its place, and its hooks out of reach."""

import os
import stat
from typing import NamedTuple

from executor.git.config import parsed_or_empty
from executor.git.repository import gitdir_in, path_in, read_regular, resolve
from executor.util.paths import is_within


class GitMounts(NamedTuple):
    """Absolute paths with no symlink in them."""

    # The git folder of a linked worktree or submodule. It must be mounted, and indexed so that it is guarded.
    extra_roots: tuple[str, ...] = ()
    pinned: frozenset[str] = frozenset()
    read_only: frozenset[str] = frozenset()


def git_mounts(workspace: str) -> GitMounts:
    """`workspace` is a real path."""
    dot_git = os.path.join(workspace, ".git")
    kind = _kind_of(dot_git)
    if kind == stat.S_IFDIR:
        return GitMounts(pinned=frozenset({dot_git}), read_only=_hooks_of(dot_git))
    if kind != stat.S_IFREG:
        return GitMounts()
    if common := _proven_common_folder(workspace):
        return GitMounts(extra_roots=(common,), read_only=_hooks_of(common) | {dot_git})
    return GitMounts(read_only=frozenset({dot_git}))


def _hooks_of(git_folder: str) -> frozenset[str]:
    hooks = os.path.join(git_folder, "hooks")
    return frozenset({hooks} if _kind_of(hooks) == stat.S_IFDIR else ())


def _proven_common_folder(workspace: str) -> str | None:
    """A sandbox may have written the `.git` file, so only a pointer back from outside proves the link."""
    dot_git = os.path.join(workspace, ".git")
    pointer = gitdir_in(read_regular(dot_git))
    if pointer is None:
        return None
    git_folder = resolve(workspace, pointer)
    worktrees = os.path.dirname(git_folder)
    if os.path.basename(worktrees) == "worktrees" and (back := read_regular(f"{git_folder}/gitdir")):
        common = os.path.dirname(worktrees)
        proven = resolve(git_folder, path_in(back)) == dot_git
    else:
        common = git_folder
        tops = parsed_or_empty(read_regular(f"{git_folder}/config")).values(rb"core\.worktree")
        proven = bool(tops) and resolve(git_folder, tops[-1]) == workspace
    apart = not is_within(common, workspace) and not is_within(workspace, common)
    if not (proven and apart and all(_kind_of(f"{common}/{name}") for name in ("HEAD", "objects", "refs"))):
        return None
    return common if os.stat(common).st_uid == os.stat(workspace).st_uid else None


def _kind_of(path: str) -> int:
    try:
        return stat.S_IFMT(os.lstat(path).st_mode)
    except OSError:
        return 0
