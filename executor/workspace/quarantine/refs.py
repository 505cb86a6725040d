"""Follows the refs of the workspace's repositories, to log who gave each its tip."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from executor.git import reftable
from executor.git.repository import read_regular
from executor.workspace.quarantine.authorship import TimeSpan
from executor.workspace.quarantine.tips import TipLog
from executor.workspace.tree import Tree, ancestors, parent_of
from executor.workspace.tree.entry import child_of

# A loose ref, a packed one, or the commit under a packed tag.
_TIP = re.compile(rb"(?m)^\^?([0-9a-f]{64}|[0-9a-f]{40})(?: (.*))?")
_PACKED = b"packed-refs"


class RefFile(NamedTuple):
    """A file of refs, as it was read."""

    path: bytes
    tips: list[bytes]
    # Packed, and hidden by a loose ref.
    outdated: list[bytes]
    span: TimeSpan | None = None


class RefTracker:
    """Only a plain file with an object's name counts: what a link or a symbolic ref leads to changes unseen."""

    def __init__(self, tree: Tree, folder: str) -> None:
        self._tree = tree
        self.log = TipLog(folder)
        self.folders: set[bytes] = set()
        self._changed: set[bytes] = set()
        self._is_trimmed = False
        # Read, and not yet in the log.
        self.unlogged: list[RefFile] = []

    @property
    def has_news(self) -> bool:
        return bool(self._changed or self.unlogged)

    def note(self, changed: Iterable[bytes]) -> None:
        self._changed.update(
            path for path in changed if b"refs" in path or b"reftable/" in path or path.endswith(b"HEAD")
        )

    def read(self, git_folders: Collection[bytes]) -> list[RefFile]:
        """The files that are new or changed since the last call, oldest first."""
        paths = {path for path in self._changed if self._is_ref(path)}
        for folder in set(git_folders) - self.folders:
            paths.update(self._files_in(folder))
        self.folders, self._changed = set(git_folders), set()
        dated = [
            (entry.ctime_ns, path) for path in paths if (entry := self._tree.get(path)) and entry.is_file
        ]
        return [self._read(path) for _, path in sorted(dated)]

    def _is_ref(self, path: bytes) -> bool:
        if os.path.basename(path) in (b"HEAD", _PACKED) and parent_of(path) in self.folders:
            return True
        return not path.endswith(b".lock") and any(
            os.path.basename(above) in (b"refs", reftable.FOLDER) and parent_of(above) in self.folders
            for above in ancestors(path)
        )

    def _files_in(self, folder: bytes) -> Iterator[bytes]:
        pending = [child_of(folder, name) for name in (b"HEAD", _PACKED, b"refs", reftable.FOLDER)]
        while pending:
            if not (path := pending.pop()).endswith(b".lock"):
                yield path
                pending += self._tree.children(path)

    def _read(self, path: bytes) -> RefFile:
        content = read_regular(self._tree.location(path))
        if (
            os.path.basename(parent_of(path)) == reftable.FOLDER
            and parent_of(parent_of(path)) in self.folders
        ):
            refs = reftable.refs_in(content).values()
            return RefFile(
                path, [name.hex().encode() for ref in refs for name in (ref.name, ref.peeled) if name], []
            )
        file = RefFile(path, [], [])
        for tip, ref in _TIP.findall(content):
            is_hidden = ref and child_of(parent_of(path), ref) in self._tree
            (file.outdated if is_hidden else file.tips).append(tip)
        return file

    def record(self, is_persons: Callable[[RefFile], bool], first_tips: Iterable[bytes] | None) -> None:
        """Log what was read. `first_tips` are from before any sandbox ran, and None if none has run yet."""
        if not self.log.load():
            tips = dict.fromkeys(first_tips or (), True)
            if first_tips is not None:
                # Who made the tips of today is lost, so none of them may become a person's.
                folders, self.folders = self.folders, set()
                for file in self.read(folders):
                    tips |= {tip: False for tip in file.tips + file.outdated if tip not in tips}
            self.log.rewrite(tips)
        files, self.unlogged = self.unlogged, []
        self.log.add(
            (tip, by_person)
            for file, by_person in zip(files, map(is_persons, files), strict=True)
            for tip in (file.tips if by_person else file.tips + file.outdated)
        )
        if not self._is_trimmed:
            # The first reading has every ref.
            self.log.trim({tip for file in files for tip in file.tips + file.outdated})
            self._is_trimmed = True
