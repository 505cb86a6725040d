"""Whether a file is as one of the repository's branches had it before any sandbox ran."""

import os
import stat
from contextlib import closing
from functools import cached_property

from executor.git.objects import (
    EXECUTABLE_MODE,
    FILE_MODE,
    LINK_MODE,
    ObjectReader,
    is_blob_of,
    with_alternates,
)
from executor.git.repository import Repository
from executor.workspace.quarantine.files import FileSnapshot
from executor.workspace.tree import Tree

_MOST_BRANCHES = 500


def _git_folder(tree: Tree) -> str:
    outside = (location for root, location in tree.roots.items() if root.startswith(b"../"))
    return os.fsdecode(next(outside, os.path.join(tree.root, ".git")))


def branch_tips(tree: Tree) -> list[str]:
    folder = _git_folder(tree)
    repository = Repository(folder, folder, tuple(map(os.fsdecode, tree.roots.values())))
    tips: dict[str, None] = {}
    for ref in repository.refs_under("refs/heads/"):
        if tip := repository.tip(ref):
            tips[tip] = None
        if len(tips) == _MOST_BRANCHES:
            break
    return list(tips)


class TrustedBranches:
    """The sandbox can write the objects, but each must match its name, from a remembered tip down."""

    def __init__(self, tree: Tree, tips: list[str]) -> None:
        self._tree = tree
        self._tips = tips

    @cached_property
    def _objects(self) -> ObjectReader:
        return ObjectReader(with_alternates(f"{_git_folder(self._tree)}/objects"), len(self._tips[0]) // 2)

    def contain(self, path: bytes, found: FileSnapshot) -> bool:
        """`path` is relative to the top of the repository."""
        if not (self._tips and found.version.copied):
            return False
        if found.version.is_link:
            wanted = LINK_MODE
        else:
            wanted = EXECUTABLE_MODE if found.version.mode & stat.S_IXUSR else FILE_MODE
        with closing(self._objects) as objects:
            entries = objects.entries_at(map(bytes.fromhex, self._tips), path)
        return any(mode == wanted and is_blob_of(name, found.content) for mode, name in entries)
