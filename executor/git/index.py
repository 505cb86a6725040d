"""Git's index, in versions 2 to 4, whole or split: what is staged."""

import hashlib
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

_HEADER = struct.Struct(">4sII")
_EXTENSION = struct.Struct(">4sI")
# The file does not say whether its object names are SHA-1 or SHA-256.
_NAME_SIZES = (20, 32)
_MALFORMED = (ValueError, IndexError, struct.error)
# An entry starts with ctime and mtime, each in seconds and nanoseconds. Inode and size follow.
_STAT = struct.Struct(">4I4xI12xI")
_STAT_BYTES = _STAT.size
_MODE_AT = 24
_EXTENDED = 0x4000
_INTENT_TO_ADD, _SKIP_WORKTREE = 0x2000, 0x4000
_LONGEST_PATH = 4096
_FOLDER, SUBMODULE = 0o40000, 0o160000
_CACHED_TREE = re.compile(rb"[^\0]*\0(-?)\d+ \d+\n")
_RESOLVED = re.compile(rb"[^\0]*\0([0-7]+)\0([0-7]+)\0([0-7]+)\0")


def _entries(index: bytes, name_bytes: int) -> Iterator[tuple[bytes, int, int, int]]:
    """Each entry's path, and three offsets: its start, the end of its flags, and its end."""
    signature, version, count = _HEADER.unpack_from(index)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not an index")
    start, path = _HEADER.size, b""
    for _ in range(count):
        at = start + _STAT_BYTES + name_bytes
        flags = index[at] << 8 | index[at + 1]
        flags_end = at + (4 if flags & _EXTENDED else 2)
        if version == 4:
            # How much to drop from the end of the previous path, seven bits to a byte.
            at = flags_end
            dropped = index[at] & 0x7F
            while index[at] & 0x80 and dropped <= len(path):
                at += 1
                dropped = (dropped + 1) << 7 | index[at] & 0x7F
            if dropped > len(path):
                raise ValueError("not an index entry")
            end = index.index(b"\0", at + 1) + 1
            path = path[: len(path) - dropped] + index[at + 1 : end - 1]
        else:
            at = index.index(b"\0", flags_end)
            path, end = index[flags_end:at], start + (at - start + 8) // 8 * 8
        length = len(path)
        if flags & 0xFFF != (length if length < 0xFFF else 0xFFF) or length > _LONGEST_PATH:
            raise ValueError("not an index entry")
        yield path, start, flags_end, end
        start = end


class IndexEntry(NamedTuple):
    """`fields` are as stored, from the stat data to the end of the flags."""

    path: bytes
    fields: bytes

    @property
    def _name_bytes(self) -> int:
        return 32 if len(self.fields) > _STAT_BYTES + 32 else 20

    @property
    def stat_data(self) -> tuple[int, ...]:
        """The ctime and mtime, inode and size that the file had when git last read it."""
        return _STAT.unpack_from(self.fields)

    @property
    def mtime_ns(self) -> int:
        return self.stat_data[2] * 10**9 + self.stat_data[3]

    @property
    def inode(self) -> int:
        return self.stat_data[4]

    @property
    def size(self) -> int:
        return self.stat_data[5]

    @property
    def mode(self) -> int:
        return int.from_bytes(self.fields[_MODE_AT : _MODE_AT + 4])

    @property
    def name(self) -> bytes | None:
        """Of the object that is staged. `git add -N` lists a path, and stores none of its content."""
        return None if self.flags & _INTENT_TO_ADD else self.fields[_STAT_BYTES:][: self._name_bytes]

    @property
    def flags(self) -> int:
        """The extended ones are the low 16 bits. The path's length is left out: a split index may lack it."""
        return int.from_bytes(self.fields[_STAT_BYTES + self._name_bytes :].ljust(4, b"\0")) & 0xB000FFFF

    @property
    def stage(self) -> int:
        """0, or in a conflict 1 for the base, 2 for ours and 3 for theirs."""
        return self.flags >> 28 & 3

    @property
    def skips_worktree(self) -> bool:
        return bool(self.flags & _SKIP_WORKTREE)


# Gives a file beside the index, by its name. A split index is in two files.
ReadShared = Callable[[bytes], bytes]


class _Index(NamedTuple):
    name_bytes: int
    entries: list[IndexEntry]
    # By their signatures.
    extensions: dict[bytes, bytes]

    @property
    def shared_name(self) -> bytes | None:
        checksum = self.extensions.get(b"link", b"")[: self.name_bytes]
        return b"sharedindex." + checksum.hex().encode() if any(checksum) else None


def _parsed(index: bytes) -> _Index | None:
    for name_bytes in _NAME_SIZES:
        with suppress(*_MALFORMED):
            entries, at = [], _HEADER.size
            for path, start, flags_end, end in _entries(index, name_bytes):
                entries.append(IndexEntry(path, index[start:flags_end]))
                at = end
            return _Index(name_bytes, entries, dict(_extensions(index, at, name_bytes)))
    return None


def _whole(index: bytes, read: ReadShared) -> _Index | None:
    own = _parsed(index)
    if not (own and own.shared_name):
        return own
    if shared := _parsed(read(own.shared_name)):
        with suppress(*_MALFORMED):
            bitmaps = own.extensions[b"link"][own.name_bytes :]
            return own._replace(entries=_joined(own.entries, shared.entries, bitmaps))
    return None


def index_entries(index: bytes, read: ReadShared) -> list[IndexEntry]:
    """Nothing, if it is not an index."""
    whole = _whole(index, read)
    return whole.entries if whole else []


def shared_index_of(index: bytes) -> bytes | None:
    """The name of the other file of a split index."""
    own = _parsed(index) if b"link" in index else None
    return own.shared_name if own else None


def _joined(own: list[IndexEntry], shared: list[IndexEntry], bitmaps: bytes) -> list[IndexEntry]:
    """The first of its own entries have no path, and replace the shared ones that the second bitmap marks."""
    deleted, at = _bitmap(bitmaps, 0, len(shared)) if bitmaps else ([], 0)
    replaced, _ = _bitmap(bitmaps, at, len(shared)) if bitmaps else ([], 0)
    entries = dict(enumerate(shared))
    for number, position in enumerate(replaced):
        entries[position] = IndexEntry(shared[position].path, own[number].fields)
    for position in deleted:
        entries.pop(position, None)
    by_place = {(entry.path, entry.stage): entry for entry in (*entries.values(), *own[len(replaced) :])}
    return [by_place[place] for place in sorted(by_place)]


def _bitmap(data: bytes, at: int, limit: int) -> tuple[list[int], int]:
    """The bits that are set in an EWAH bitmap, and where that ends."""
    count = int.from_bytes(data[at + 4 : at + 8])
    words = struct.unpack_from(f">{count}Q", data, at + 8)
    bits: list[int] = []
    position = number = 0
    while number < count:
        # A run of equal words, and how many words follow that are spelled out.
        is_set, run, literals = words[number] & 1, 64 * (words[number] >> 1 & 0xFFFFFFFF), words[number] >> 33
        if is_set:
            bits += range(position, min(position + run, limit))
        position += run
        for word in words[number + 1 : number + 1 + literals]:
            bits += (position + bit for bit in range(64) if word >> bit & 1 and position < limit)
            position += 64
        number += 1 + literals
    return bits, at + 12 + 8 * count


def may_list(index: bytes, paths: Iterable[bytes]) -> bool:
    """False only if the index surely has none of these. It is far quicker than reading the entries."""
    return index[7:8] == b"\4" or b"link" in index or any(path + b"\0" in index for path in paths)


class IndexedObjects(NamedTuple):
    trees: set[bytes]
    blobs: set[bytes]


def indexed_objects(index: bytes, read: ReadShared) -> IndexedObjects:
    """All that git expects the repository to have. Nothing, if it is not an index."""
    found = IndexedObjects(set(), set())
    name_bytes, entries, extensions = _whole(index, read) or _Index(0, [], {})
    for entry in entries:
        if (name := entry.name) and any(name) and entry.mode != SUBMODULE:
            (found.trees if entry.mode == _FOLDER else found.blobs).add(name)
    trees, at = extensions.get(b"TREE", b""), 0
    while match := _CACHED_TREE.match(trees, at):
        at = match.end()
        if not match[1]:
            found.trees.add(trees[at : at + name_bytes])
            at += name_bytes
    resolved, at = extensions.get(b"REUC", b""), 0
    while match := _RESOLVED.match(resolved, at):
        at = match.end()
        for mode in filter(None, (int(text, 8) for text in match.groups())):
            if mode != SUBMODULE:
                found.blobs.add(resolved[at : at + name_bytes])
            at += name_bytes
    return found


def staged_content(index: bytes, read: ReadShared = lambda name: b"") -> bytes | None:
    """An index without its caches, which `git status` rewrites. None if it is not an index."""
    if (whole := _whole(index, read)) is None:
        return None
    kept = [b"%o %x %b %b\0" % (e.mode, e.flags, e.name or b"", e.path) for e in whole.entries]
    # Git may ignore an extension whose name starts with a capital, but not any other.
    needed = (name for name in whole.extensions if not name[:1].isupper() and name != b"link")
    return b"".join([*kept, *(name + whole.extensions[name] for name in needed)])


class MergedIndex(NamedTuple):
    content: bytes
    # Both sides staged something else at one path. Ours is in the index.
    has_conflicts: bool


def merged_index(base: bytes | None, ours: bytes, theirs: bytes) -> MergedIndex | None:
    """Ours, with what theirs has staged since `base`. None for an index that is split, sparse or unreadable."""
    for name_bytes in _NAME_SIZES:
        try:
            sides = [_stages(index, name_bytes) if index else {} for index in (base, ours, theirs)]
        except _MALFORMED:
            continue
        return _merged(sides, name_bytes)
    return None


def _stages(index: bytes, name_bytes: int) -> dict[bytes, list[bytes]]:
    """For each path, its entries up to their flags."""
    stages: dict[bytes, list[bytes]] = {}
    at = _HEADER.size
    for path, start, flags_end, at in _entries(index, name_bytes):  # noqa: B007
        stages.setdefault(path, []).append(index[start:flags_end])
    if not all(name[:1].isupper() for name, _ in _extensions(index, at, name_bytes)):
        raise ValueError("an extension changes what the entries mean")
    return stages


def _merged(sides: list[dict[bytes, list[bytes]]], name_bytes: int) -> MergedIndex | None:
    base, ours, theirs = sides
    has_conflicts = False
    for path in base.keys() | theirs.keys():
        was, here, there = (
            [entry[_MODE_AT : _MODE_AT + 4] + entry[_STAT_BYTES:] for entry in side.get(path, ())]
            for side in sides
        )
        if there not in (was, here):
            if here == was:
                ours[path] = theirs.get(path, [])
            else:
                has_conflicts = True
    entries = [(path, entry) for path in sorted(ours) for entry in ours[path]]
    folders = {path[: slash.start()] for path, _ in entries for slash in re.finditer(b"/", path)}
    if any(ours.get(folder) for folder in folders):
        return None
    is_extended = any(len(entry) > _STAT_BYTES + name_bytes + 2 for _, entry in entries)
    index = _HEADER.pack(b"DIRC", 3 if is_extended else 2, len(entries))
    index += b"".join(entry + path + bytes(8 - (len(entry) + len(path)) % 8) for path, entry in entries)
    checksum = hashlib.new("sha1" if name_bytes == 20 else "sha256", index, usedforsecurity=False)
    return MergedIndex(index + checksum.digest(), has_conflicts)


def _extensions(index: bytes, at: int, name_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    """Each one's signature and data."""
    checksum_at = len(index) - name_bytes
    while at < checksum_at:
        name, length = _EXTENSION.unpack_from(index, at)
        end = at + _EXTENSION.size + length
        yield name, index[at + _EXTENSION.size : end]
        at = end
    if at != checksum_at:
        raise ValueError("wrong size of object name")
