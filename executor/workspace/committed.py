"""What the workspace's repositories hold of a file. The sandbox can read that from git, so hiding it hides nothing."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing

from executor.git.index import IndexEntry, index_entries, may_list
from executor.git.objects import ObjectReader
from executor.git.repository import Repository
from executor.workspace.tree import Tree, child_of, parent_of

_WORD = 0xFFFFFFFF


class Committed:
    """`visible` are folders besides the tree's that the sandbox can read, and so may hold its git folder."""

    def __init__(self, tree: Tree, visible: Iterable[str] = ()) -> None:
        self._tree = tree
        self._roots = (tree.root, *tree.extra_roots, *visible)

    def place_of(self, path: bytes, around: dict[bytes, str] | None = None) -> tuple[str, bytes]:
        """The top of the nearest working tree that holds `path`, or nothing, and the path as git spells it.

        `around` remembers, over several calls, the working tree that each root lies in.
        """
        tree, folder, top = self._tree, path, ""
        while not top and folder not in tree.roots:
            folder = parent_of(folder)
            if child_of(folder, b".git") in tree:
                top = tree.location(folder)
        if not top:
            around = {} if around is None else around
            if folder not in around:
                around[folder] = Repository.around(tree.location(folder), self._roots).top
            top = around[folder]
        return top, os.fsencode(tree.location(path)[len(top) + 1 :]) if top else path

    def _tracked(self, paths: Iterable[bytes]) -> Iterator[tuple[bytes, IndexEntry, int]]:
        """Each of `paths` that an index lists, with its entry, and when that index was written."""
        places: dict[bytes, tuple[str, bytes]] = {}
        around: dict[bytes, str] = {}
        members: dict[str, dict[bytes, bytes]] = {}
        for path in paths:
            folder, _, name = path.rpartition(b"/")
            if folder not in places:
                top, inside_top = self.place_of(path, around)
                places[folder] = top, inside_top.removesuffix(name)
            top, prefix = places[folder]
            if top:
                members.setdefault(top, {})[prefix + name] = path
        for top, inside in members.items():
            repository = Repository.around(top, self._roots)
            index, written_ns = repository.read_index() if repository.top == top else (b"", 0)
            for entry in (
                index_entries(index, repository.read_beside_index) if may_list(index, inside) else ()
            ):
                if entry.path in inside:
                    yield inside[entry.path], entry, written_ns

    def unmodified(self, paths: Iterable[bytes]) -> set[bytes]:
        """Those that the index's stat data vouches for. Flags such as skip-worktree vouch for nothing."""
        found = set()
        for path, listed, written_ns in self._tracked(paths):
            if entry := self._tree.get(path):
                times = *divmod(entry.ctime_ns, 10**9), *divmod(entry.mtime_ns, 10**9)
                is_same = listed.stat_data == (*times, entry.inode & _WORD, entry.size & _WORD)
                # A write in the tick in which the index was written would not show.
                if is_same and entry.ctime_ns < written_ns:
                    found.add(path)
        return found

    def staged(self, paths: Collection[bytes]) -> dict[bytes, bytes]:
        """The object name of each of `paths` that git tracks."""
        return {path: entry.name for path, entry, _ in self._tracked(paths) if entry.name}

    def versions(self, path: bytes, staged: bytes) -> tuple[bytes | None, bytes | None]:
        """A tracked file's content at HEAD, and as it is staged."""
        top, inside = self.place_of(path)
        repository = Repository.around(top or self._tree.root, self._roots)
        if not repository.common_folder:
            return None, None
        with closing(ObjectReader([f"{repository.common_folder}/objects"], len(staged))) as reader:
            head = bytes.fromhex(repository.tip("HEAD"))
            names = [name for _, name in reader.entries_at([head] if head else [], inside)]
            committed = reader.blob(names[0]) if names else None
            return committed, reader.blob(staged)
