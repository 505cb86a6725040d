"""One state of one path, and the step from one state to the next."""

import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from executor.model.changes import Change, ChangeKind, Gap
from executor.workspace.tree import Entry
from executor.workspace.tree.entry import STAMP_BYTES, identity, pack, unpack

CHUNK_BYTES = 128 * 1024
DIGEST_BYTES = 32

# A gap is stored as its position here.
_GAPS = (None, Gap.TOO_LARGE, Gap.UNREADABLE, Gap.NO_ROOM, Gap.OVERWRITTEN, Gap.DROPPED)


class Version(NamedTuple):
    entry: Entry
    # A file's chunk digests, or a symlink's target.
    content: bytes = b""
    # Why a file's content, or a folder's listing, is unknown.
    gap: Gap | None = None

    def encode(self) -> bytes:
        return b"%b%c%b" % (pack(self.entry), _GAPS.index(self.gap), self.content)

    def digests(self) -> Iterator[bytes]:
        if self.entry.is_file:
            for start in range(0, len(self.content), DIGEST_BYTES):
                yield self.content[start : start + DIGEST_BYTES]


class Delta(NamedTuple):
    """None stands for a path that does not exist."""

    path: bytes
    before: Version | None
    after: Version | None


def decode(row: bytes) -> Version:
    return Version(unpack(row), row[STAMP_BYTES + 1 :], _GAPS[row[STAMP_BYTES]])


def is_current(row: bytes, stamp: bytes | None) -> bool:
    """Whether an encoded version is complete, and of the file that has this stamp."""
    return stamp is not None and row.startswith(stamp) and not row[STAMP_BYTES]


def is_folder(version: Version | None) -> bool:
    return version is not None and version.entry.is_folder


def is_file(version: Version | None) -> bool:
    return version is not None and version.entry.is_file


def same_content(one: Version, other: Version) -> bool:
    if stat.S_IFMT(one.entry.mode) != stat.S_IFMT(other.entry.mode):
        return False
    if one.entry.is_file and (one.gap or other.gap):
        return identity(one.entry) == identity(other.entry)
    return one.content == other.content


def same(one: Version | None, other: Version | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.entry.mode == other.entry.mode and same_content(one, other)


def merged(history: list[Delta]) -> list[Delta]:
    """Join the changes to one path that follow on from each other, and drop those that cancel out. Newest first."""
    runs: list[Delta] = []
    for delta in history:
        if runs and same(runs[-1].before, delta.after):
            delta = delta._replace(after=runs.pop().after)
        if not same(delta.before, delta.after):
            runs.append(delta)
    return runs


def net(entries: Iterable[list[Delta]]) -> list[Delta]:
    """From each path's first version to its last, given the changes oldest first."""
    found: dict[bytes, Delta] = {}
    for deltas in entries:
        for delta in deltas:
            found[delta.path] = delta._replace(before=found.get(delta.path, delta).before)
    return [delta for delta in found.values() if not same(delta.before, delta.after)]


def describe(deltas: Iterable[Delta]) -> Iterator[tuple[Change, Delta]]:
    """In path order. A deletion and a creation of the same file become one rename."""
    ordered = sorted(deltas, key=lambda delta: delta.path)
    sources = _rename_sources(ordered)
    moved = {source.path for source in sources.values()}
    for path, before, after in ordered:
        if path in moved:
            continue
        old_path = None
        if source := sources.get(path):
            kind, before, old_path = ChangeKind.RENAMED, source.before, os.fsdecode(source.path)
        elif before is None:
            kind = ChangeKind.CREATED
        elif after is None:
            kind = ChangeKind.DELETED
        else:
            kind = ChangeKind.MODE if same_content(before, after) else ChangeKind.MODIFIED
        lost = before is not None and before.gap is not None and kind in _DESTRUCTIVE
        change = Change(os.fsdecode(path), kind, old_path, is_folder(after or before), undoable=not lost)
        yield change, Delta(path, before, after)


def changes_of(deltas: Iterable[Delta]) -> tuple[Change, ...]:
    return tuple(change for change, _ in describe(deltas))


_DESTRUCTIVE = (ChangeKind.DELETED, ChangeKind.MODIFIED)


def _rename_sources(deltas: list[Delta]) -> dict[bytes, Delta]:
    # A folder's inode says nothing: the next new folder reuses it.
    deleted = {
        identity(delta.before.entry): delta
        for delta in deltas
        if delta.before and not delta.after and not delta.before.entry.is_folder
    }
    sources = {}
    for path, before, after in deltas if deleted else ():
        if after and not before:
            source = deleted.get(identity(after.entry))
            if source and source.before and same_content(source.before, after):
                sources[path] = deleted.pop(identity(after.entry))
    return sources
