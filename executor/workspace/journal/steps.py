"""What an undo is going to do, while that is being decided.

A step is a Delta from what a path holds now to what it must hold.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from executor.model.changes import LogEntry
from executor.workspace.journal.store import JournalStore
from executor.workspace.journal.version import CHUNK_BYTES, Delta, Version, is_file
from executor.workspace.tree import Tree


class Target(NamedTuple):
    """An entry, and those of its changes that are to be taken back."""

    position: int
    entry: LogEntry
    deltas: list[Delta]

    def only(self, paths: set[bytes]) -> "Target":
        return self._replace(deltas=[delta for delta in self.deltas if delta.path in paths])


class UndoSteps:
    def __init__(self, tree: Tree, store: JournalStore, targets: list[Target]) -> None:
        """`targets` are newest first, and so is each path's history."""
        self.tree = tree
        self.store = store
        self.steps: dict[bytes, Delta] = {}
        # Path -> the rest of a sentence about it.
        self.conflicts: dict[bytes, str] = {}
        self.notes: dict[bytes, str] = {}
        # The paths among `conflicts` that are there only because a program has them open.
        self.in_use: set[bytes] = set()
        # A file that the journal does not hold -> where it goes to make way.
        self.asides: dict[bytes, bytes] = {}
        # By digest, the chunks of the files that the undo makes up. The journal does not hold them yet.
        self.new_chunks: dict[bytes, bytes] = {}
        histories = defaultdict(list)
        self.first_target: dict[bytes, Target] = {}
        for target in targets:
            for delta in target.deltas:
                histories[delta.path].append(delta)
                self.first_target[delta.path] = target
        self.histories: dict[bytes, list[Delta]] = dict(histories)

    def final(self, path: bytes) -> Version | None:
        """What the path holds once the steps are taken."""
        return self.steps[path].after if path in self.steps else self.store.version(path)

    def content(self, version: Version | None, limit: int | None = None) -> bytes:
        """Empty for all but a file that the journal holds."""
        if not (version and is_file(version)):
            return b""
        if self.new_chunks and self.new_chunks.keys() >= set(digests := list(version.digests())):
            return b"".join(self.new_chunks[digest] for digest in digests)[:limit]
        return self.store.read(version, version.entry.size if limit is None else limit)

    def write(self, path: bytes, content: bytes, like: Version) -> None:
        """Add a step that puts new content at `path`, with the owner and mode of `like`."""
        chunks = [content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES)]
        digests = [sha256(chunk).digest() for chunk in chunks]
        self.new_chunks.update(zip(digests, chunks, strict=True))
        entry = like.entry._replace(size=len(content), mtime_ns=time.time_ns(), links=1, inode=0)
        self.steps[path] = Delta(path, self.store.version(path), Version(entry, b"".join(digests)))

    def began_ns(self, paths: Iterable[bytes]) -> int:
        """When the oldest entry began that changed any of these."""
        times = (self.first_target[path].entry.time for path in paths if path in self.first_target)
        return int(min(times) * 10**9)

    def drop(self, path: bytes) -> None:
        self.steps.pop(path, None)
        if aside := self.asides.pop(path, None):
            self.steps.pop(aside, None)
            del self.notes[path]

    def refuse(self, path: bytes, reason: str) -> None:
        self.drop(path)
        self.conflicts[path] = reason

    def leave(self, path: bytes, reason: str) -> None:
        """For a path that is no conflict itself."""
        if path in self.steps:
            self.drop(path)
            self.notes[path] = f"was left as it is: {reason}"
