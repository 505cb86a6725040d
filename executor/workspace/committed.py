"""What the workspace's repositories hold of a file. The sandbox can read that from git, so hiding it hides nothing."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing

from executor.git.index import staged_blobs, stat_data
from executor.git.objects import ObjectReader
from executor.git.repository import Repository, gitdir_in
from executor.workspace.tree import ROOT, Tree, parent_of

_MAX_INDEX_BYTES = 1 << 30
_WORD = 0xFFFFFFFF


def repository_of(tree: Tree, path: bytes) -> bytes | None:
    """The prefix of the nearest repository that holds `path`."""
    while path not in tree.roots:
        path = parent_of(path)
        prefix = b"" if path == ROOT else path + b"/"
        if prefix + b".git" in tree:
            return prefix
    return None


class Committed:
    """`read` gives the first so many bytes of a file in the tree."""

    def __init__(self, tree: Tree, read: Callable[[bytes, int], bytes | None]) -> None:
        self._tree = tree
        self._read = read

    def _indexes(self, paths: Iterable[bytes]) -> Iterator[tuple[bytes, list[bytes], bytes, int]]:
        """For each repository: its prefix, its share of `paths`, its index, and when that was written."""
        prefixes: dict[bytes, bytes | None] = {}
        members: dict[bytes, list[bytes]] = {}
        for path in paths:
            folder = path.rpartition(b"/")[0]
            if folder not in prefixes:
                prefixes[folder] = repository_of(self._tree, path)
            if (prefix := prefixes[folder]) is not None:
                members.setdefault(prefix, []).append(path)
        root = os.fsencode(self._tree.root)
        for prefix, inside in members.items():
            git_folder = prefix + b".git"
            if pointer := gitdir_in(self._read(git_folder, 4096) or b""):
                git_folder = os.path.relpath(os.path.realpath(os.path.join(root, prefix, pointer)), root)
            if entry := self._tree.get(git_folder + b"/index"):
                yield (
                    prefix,
                    inside,
                    self._read(git_folder + b"/index", _MAX_INDEX_BYTES) or b"",
                    entry.mtime_ns,
                )

    def unmodified(self, paths: Iterable[bytes]) -> set[bytes]:
        """Those that the index's stat data vouches for. Flags such as skip-worktree vouch for nothing."""
        found = set()
        for prefix, inside, index, written_ns in self._indexes(paths):
            known = stat_data(index)
            for path in inside:
                if (data := known.get(path[len(prefix) :])) and (entry := self._tree.get(path)):
                    times = *divmod(entry.ctime_ns, 10**9), *divmod(entry.mtime_ns, 10**9)
                    # A write in the tick in which the index was written would not show.
                    if (
                        data == (*times, entry.inode & _WORD, entry.size & _WORD)
                        and entry.ctime_ns < written_ns
                    ):
                        found.add(path)
        return found

    def staged(self, paths: Collection[bytes]) -> dict[bytes, bytes]:
        """The object name of each of `paths` that git tracks."""
        blobs: dict[bytes, bytes] = {}
        for prefix, inside, index, _ in self._indexes(paths):
            staged = staged_blobs(index, {path.removeprefix(prefix) for path in inside})
            blobs |= {prefix + path: blob for path, blob in staged.items()}
        return blobs

    def versions(self, path: bytes, staged: bytes) -> tuple[bytes | None, bytes | None]:
        """A tracked file's content at HEAD, and as it is staged."""
        tree = self._tree
        prefix = repository_of(tree, path) or b""
        top = os.path.join(tree.root, os.fsdecode(prefix))
        repository = Repository.around(top, (tree.root, *tree.extra_roots))
        if not repository.common_folder:
            return None, None
        with closing(ObjectReader([f"{repository.common_folder}/objects"], len(staged))) as reader:
            head = bytes.fromhex(repository.tip("HEAD"))
            names = [name for _, name in reader.entries_at([head] if head else [], path.removeprefix(prefix))]
            committed = reader.blob(names[0]) if names else None
            return committed, reader.blob(staged)
