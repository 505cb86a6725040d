"""Finding the git folder that a working tree has outside itself.

A sandbox may have written the `.git` that points to it. So only what lies outside can prove the link.
"""

import hashlib
import os
import re
from typing import NamedTuple

from executor.git.repository import Repository, gitdir_in, path_in, read_regular, resolve
from executor.util.files import write_atomically
from executor.util.paths import is_within
from executor.workspace.root import objection_to
from executor.workspace.state import workspace_state

_MOST_FILES_COMPARED = 1000


class OutsideGit(NamedTuple):
    """Absolute paths with no symlink in them. `folder` is the one that all of a repository's worktrees share."""

    folder: str
    top: str


def git_folder_of(top: str) -> OutsideGit | None:
    """For a linked worktree, a submodule, or a `.git` that is a link or was made with `--separate-git-dir`."""
    if os.path.isdir(f"{top}/.git") and not os.path.islink(f"{top}/.git"):
        return None
    repository = _repository_at(top)
    if repository and not is_within(repository.common_folder, top) and _leads_back(repository):
        return _if_usable(repository, top)
    return None


def enclosing_git(workspace: str) -> OutsideGit | None:
    """For a subfolder of a repository. A folder that the repository ignores is no part of it."""
    if os.path.lexists(f"{workspace}/.git"):
        return None
    ceilings = set(
        map(os.path.realpath, filter(None, os.environ.get("GIT_CEILING_DIRECTORIES", "").split(":")))
    )
    top = workspace
    while (top := os.path.dirname(top)) != "/" and top not in ceilings:
        if os.path.lexists(f"{top}/.git"):
            break
    else:
        return None
    repository = _repository_at(top)
    if not repository or objection_to(top, writable=False) or is_within(workspace, repository.common_folder):
        return None
    if repository.common_folder != f"{top}/.git" and not _leads_back(repository):
        return None
    inside = os.path.relpath(workspace, top)
    if _is_ignored(repository, inside):
        prefix = os.fsencode(inside) + b"/"
        if not any(entry.path.startswith(prefix) for entry in repository.index()):
            return None
    return _if_usable(repository, workspace)


def _repository_at(top: str) -> Repository | None:
    git_folder = resolve(top, gitdir_in(read_regular(f"{top}/.git", 8192)) or b".git")
    worktrees = os.path.dirname(git_folder)
    is_linked = os.path.basename(worktrees) == "worktrees" and os.path.lexists(f"{git_folder}/gitdir")
    common = os.path.dirname(worktrees) if is_linked else git_folder
    if all(os.path.lexists(f"{common}/{name}") for name in ("HEAD", "objects", "refs")):
        return Repository(git_folder, common, (common,), top)
    return None


def _if_usable(repository: Repository, workspace: str) -> OutsideGit | None:
    folder = repository.common_folder
    if is_within(workspace, folder) or os.stat(folder).st_uid != os.stat(workspace).st_uid:
        return None
    return None if objection_to(folder) else OutsideGit(folder, repository.top)


def _leads_back(repository: Repository) -> bool:
    git_folder, top = repository.git_folder, repository.top
    if git_folder != repository.common_folder:
        return resolve(git_folder, path_in(read_regular(f"{git_folder}/gitdir"))) == f"{top}/.git"
    if named := repository.setting("core.worktree"):
        return resolve(git_folder, os.fsencode(named.replace("\0", ""))) == top
    # Once every file has been replaced, the index no longer tells. So the answer is kept.
    link = repr((git_folder, os.stat(git_folder).st_ino)).encode()
    proof = os.path.join(workspace_state(top), f"git-folder-v1-{hashlib.sha256(link).hexdigest()[:16]}")
    if os.path.exists(proof):
        return True
    if is_proven := _has_indexed(repository):
        write_atomically(proof, os.fsencode(git_folder))
    return is_proven


def _has_indexed(repository: Repository) -> bool:
    """Whether its index was made from these very files, or it is new and belongs to no other folder."""
    entries = repository.index()
    if not entries:
        is_loose = (
            os.path.basename(repository.git_folder) != ".git" and repository.setting("core.bare") == "false"
        )
        return is_loose and not repository.refs_under("refs/")
    for entry in entries[:_MOST_FILES_COMPARED]:
        path = os.path.normpath(os.path.join(repository.top, os.fsdecode(entry.path)))
        # A link, or a path that leads out, would lend the inode of a file elsewhere.
        is_own = is_within(path, repository.top) and os.path.isfile(path) and os.path.realpath(path) == path
        if is_own and os.stat(path).st_ino & 0xFFFFFFFF == entry.inode:
            return True
    return False


def _is_ignored(repository: Repository, inside: str) -> bool:
    from pathspec import GitIgnoreSpec

    names = inside.split("/")
    files = [(0, f"{repository.common_folder}/info/exclude")]
    files += [
        (depth, os.path.join(repository.top, *names[:depth], ".gitignore")) for depth in range(len(names))
    ]
    verdicts: dict[int, bool] = {}
    for depth, file in files:
        lines = os.fsdecode(read_regular(file, 1 << 20)).removeprefix("\ufeff").splitlines()
        try:
            patterns = GitIgnoreSpec.from_lines(lines)
        except (ValueError, re.error):
            return True
        for end in range(depth + 1, len(names) + 1):
            if (ignored := patterns.check_file("/".join(names[depth:end]) + "/").include) is not None:
                verdicts[end] = ignored
    return any(verdicts.values())
