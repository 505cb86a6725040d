"""Commits and trees, loose or packed.

A sandbox can write all of them. So an object counts only if its content hashes to its name, and the work of
reading is bounded.
"""

import bisect
import hashlib
import heapq
import mmap
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from executor.git.repository import open_regular, read_regular

FOLDER_MODE, FILE_MODE, EXECUTABLE_MODE, LINK_MODE = b"40000", b"100644", b"100755", b"120000"
SUBMODULE_MODE = b"160000"


class ObjectKind(IntEnum):
    """The values are those in a pack."""

    COMMIT = 1
    TREE = 2
    BLOB = 3
    TAG = 4


_OFFSET_DELTA, _NAME_DELTA = 6, 7
_MAX_BYTES = {
    ObjectKind.COMMIT: 1 << 20,
    ObjectKind.TREE: 16 << 20,
    ObjectKind.BLOB: 16 << 20,
    ObjectKind.TAG: 1 << 20,
}
_MAX_DELTA_DEPTH = 250
_MAX_PACKS = 4096
_MAX_OPEN_FILES = 64
_MAX_ALTERNATES = 32
# Bytes read and inflated by one reader, some 100,000 commits. Past that it finds nothing more.
_MAX_WORK_BYTES = 128 << 20
_STEP_BYTES = 256
_UNREADABLE = (OSError, ValueError, IndexError, OverflowError, RecursionError, zlib.error)
_INDEX_MAGIC = b"\xfftOc\0\0\0\2"
_NAMES_AT = 8 + 256 * 4
_OBJECT_PATH = re.compile(
    rb"(?s)(?P<store>(?P<git>(?:.*/)?)(?:lfs/)??objects)/"
    rb"(?:[0-9a-f]{2}(?:/[0-9a-f]{2})?(?:/[0-9a-f]{38,64})?|pack(?:/pack-[0-9a-f]+\.\w+)?)"
)

# A file by its path, or a pack that is in memory.
_Source = str | bytes | mmap.mmap
# Gives the bytes at an offset, up to a size.
ReadAt = Callable[[int, int], bytes]


def object_store_of(path: bytes) -> tuple[bytes, bytes] | None:
    """For a path named like an object, a pack or their folder: its store, and its repository's HEAD."""
    match = _OBJECT_PATH.fullmatch(path)
    return (match["store"], match["git"].removesuffix(b"lfs/") + b"HEAD") if match else None


def object_name(kind: ObjectKind, content: bytes, name_bytes: int) -> bytes:
    """`name_bytes` is 20 for SHA-1, and 32 for SHA-256."""
    header = b"%s %d\0" % (kind.name.lower().encode(), len(content))
    return hashlib.new("sha1" if name_bytes == 20 else "sha256", header + content).digest()


def is_blob_of(name: bytes, content: bytes) -> bool:
    return object_name(ObjectKind.BLOB, content, len(name)) == name


def with_alternates(folder: str) -> list[str]:
    """An object folder, and those that it borrows from, as after `git clone --reference`. They may be anywhere."""
    folders = [os.path.realpath(folder)]
    for borrower in folders:
        for line in read_regular(f"{borrower}/info/alternates", 1 << 16).split(b"\n")[:_MAX_ALTERNATES]:
            if line and not line.startswith(b"#") and b"\0" not in line:
                lender = os.path.realpath(os.path.join(borrower, os.fsdecode(line)))
                if lender not in folders and len(folders) < _MAX_ALTERNATES:
                    folders.append(lender)
    return folders


class Commit(NamedTuple):
    tree: bytes
    parents: list[bytes]
    time: int
    is_signed: bool = False


class ObjectReader:
    """Reads from some object folders, by names of `name_bytes` bytes. What is missing or malformed is not found."""

    def __init__(
        self,
        folders: Iterable[str],
        name_bytes: int,
        absent: Mapping[str, ReadAt] | None = None,
        largest_blob: int = _MAX_BYTES[ObjectKind.BLOB],
    ) -> None:
        """`absent` are object files that are not on the disk, by the paths that they would have."""
        self._max_bytes = {**_MAX_BYTES, ObjectKind.BLOB: largest_blob}
        self._max_work = max(_MAX_WORK_BYTES, 4 * largest_blob)
        self._folders = list(folders)
        self._absent = absent or {}
        self._name_bytes = name_bytes
        self._tree_entry = re.compile(rb"(?s)(\d+) ([^\0]+)\0(.{%d})" % name_bytes)
        self._known: dict[tuple[ObjectKind, bytes], bytes] = {}
        self._unpacked: dict[tuple[ObjectKind, str | int, int], tuple[bytes, int]] = {}
        self._packs: list[str] | None = None
        self._descriptors: dict[str, int] = {}
        self._work = 0

    def close(self) -> None:
        """Closes the files. A later read opens them again."""
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def add_commits(self, pack: bytes | mmap.mmap, start: int) -> None:
        """Learn the commits of a pack that is being pushed, which git puts first in it."""
        at = start + 12
        with suppress(*_UNREADABLE):
            for _ in range(int.from_bytes(pack[start + 8 : at])):
                content, at = self._unpack(ObjectKind.COMMIT, pack, at, 0)
                self._remember(ObjectKind.COMMIT, content)

    def commit(self, name: bytes) -> Commit | None:
        header = (self._find(ObjectKind.COMMIT, name, 0) or b"").partition(b"\n\n")[0]
        # Git takes only the lines that follow the tree's for parents.
        links = re.match(rb"tree (?:[0-9a-f]{2})+\n(?:parent (?:[0-9a-f]{2})+\n)*", header)
        if links is None:
            return None
        tree, *parents = map(bytes.fromhex, links[0].decode().split()[1::2])
        when = re.search(rb"\ncommitter [^\n>]*> ([0-9]{1,12})", header)
        return Commit(tree, parents, int(when[1]) if when else 0, b"\ngpgsig" in header)

    def tree(self, name: bytes) -> dict[bytes, tuple[bytes, bytes]]:
        """The mode and object name of each child. Each call counts as work, since trees can nest without end."""
        content = self._find(ObjectKind.TREE, name, 0) or b""
        self._work += len(content) // 8 + _STEP_BYTES
        if self._work > self._max_work:
            return {}
        return {child: (mode, target) for mode, child, target in self._tree_entry.findall(content)}

    def blob(self, name: bytes) -> bytes | None:
        return self._find(ObjectKind.BLOB, name, 0)

    def is_empty_tree(self, name: bytes) -> bool:
        """Git knows that one without storing it."""
        return name == object_name(ObjectKind.TREE, b"", self._name_bytes)

    def tag_target(self, name: bytes) -> bytes | None:
        target = re.match(rb"object ((?:[0-9a-f]{2})+)\n", self._find(ObjectKind.TAG, name, 0) or b"")
        return bytes.fromhex(target[1].decode()) if target else None

    def unsigned_tag(self, name: bytes) -> bytes | None:
        """What the tag is called, if the object is one with no signature."""
        content = self._find(ObjectKind.TAG, name, 0) or b""
        called = re.match(rb"object \w+\ntype \w+\ntag (.+)\n", content)
        return called[1] if called and b"\n-----BEGIN " not in content else None

    def file_with(self, name: bytes) -> str | None:
        """The loose file, or the pack's index, that has an object of any kind. One on the disk comes first."""
        loose = [f"{folder}/{name.hex()[:2]}/{name.hex()[2:]}" for folder in self._folders]
        found = next(filter(os.path.isfile, loose), None)
        for pack in () if found else self._all_packs():
            with suppress(*_UNREADABLE):
                if self._offset_in(index := f"{pack}.idx", name) is not None:
                    if index not in self._absent:
                        return index
                    found = found or index
        return next((path for path in loose if path in self._absent), found)

    def _all_packs(self) -> list[str]:
        if self._packs is None:
            listed = [pack for folder in self._folders for pack in _packs_in(folder)]
            listed += [path.removesuffix(".idx") for path in self._absent if path.endswith(".idx")]
            self._packs = [
                pack
                for pack in listed[:_MAX_PACKS]
                if f"{pack}.pack" in self._absent or os.path.isfile(f"{pack}.pack")
            ]
        return self._packs

    def descends(self, new: bytes, old: bytes) -> bool:
        """Whether `old` is proved to be `new` or one of its ancestors. The latest commits are tried first."""
        pending, seen = [(0, new)], {new}
        while pending and old not in seen and self._work <= self._max_work:
            self._work += _STEP_BYTES
            if commit := self.commit(heapq.heappop(pending)[1]):
                for parent in set(commit.parents) - seen:
                    seen.add(parent)
                    heapq.heappush(pending, (-commit.time, parent))
        return old in seen

    def entries_at(self, commits: Iterable[bytes], path: bytes) -> set[tuple[bytes, bytes]]:
        """The mode and object name that each of these commits has at `path`, if it has any."""
        entries = {(FOLDER_MODE, commit.tree) for commit in map(self.commit, commits) if commit}
        for part in path.split(b"/"):
            trees = [self._find(ObjectKind.TREE, name, 0) for mode, name in entries if mode == FOLDER_MODE]
            entries = {
                (mode, name)
                for tree in trees
                for mode, child, name in self._tree_entry.findall(tree or b"")
                if child == part
            }
        return entries

    def _find(self, kind: ObjectKind, name: bytes, depth: int) -> bytes | None:
        key = kind, name
        for folder in self._folders:
            if key not in self._known:
                with suppress(*_UNREADABLE):
                    loose = self._inflate(kind, f"{folder}/{name.hex()[:2]}/{name.hex()[2:]}", 0)[0]
                    self._remember(kind, loose.partition(b"\0")[2])
        if key not in self._known:
            self._search_packs(kind, name, depth)
        return self._known.get(key)

    def _search_packs(self, kind: ObjectKind, name: bytes, depth: int) -> None:
        packs = self._all_packs()
        for pack in packs:
            # Each look-up counts, or deltas that name each other would be tried without end.
            self._work += _STEP_BYTES
            if self._work > self._max_work:
                return
            with suppress(*_UNREADABLE):
                if (offset := self._offset_in(f"{pack}.idx", name)) is not None:
                    self._remember(kind, self._unpack(kind, f"{pack}.pack", offset, depth)[0])
                    # The next object is likely to be in the same pack.
                    if pack != packs[0]:
                        self._packs = [pack, *(other for other in packs if other != pack)]
                    return

    def _remember(self, kind: ObjectKind, content: bytes) -> None:
        self._known[kind, object_name(kind, content, self._name_bytes)] = content

    def _spend(self, size: int) -> None:
        self._work += size + _STEP_BYTES
        if self._work > self._max_work:
            raise ValueError("too much history")

    def _read(self, source: _Source, at: int, size: int) -> bytes:
        """A file is not mapped, because the sandbox could then crash the host by truncating it."""
        if not isinstance(source, str):
            return source[at : at + size]
        if source in self._absent:
            return self._absent[source](at, size)
        if source not in self._descriptors:
            if len(self._descriptors) >= _MAX_OPEN_FILES:
                self.close()
            self._descriptors[source] = open_regular(source)
        return os.pread(self._descriptors[source], size, at)

    def _offset_in(self, index: str, name: bytes) -> int | None:
        """Where a pack's index says that an object starts."""
        width = self._name_bytes

        def number_at(at: int, size: int = 4) -> int:
            return int.from_bytes(self._read(index, at, size))

        def name_of(number: int) -> bytes:
            return self._read(index, _NAMES_AT + number * width, width)

        count = number_at(_NAMES_AT - 4) if self._read(index, 0, 8) == _INDEX_MAGIC else 0
        number = bisect.bisect_left(range(count), name, key=name_of)
        if number == count or name_of(number) != name:
            return None
        offset = number_at(_NAMES_AT + count * (width + 4) + number * 4)
        if offset >> 31:
            return number_at(_NAMES_AT + count * (width + 8) + (offset & 0x7FFFFFFF) * 8, 8)
        return offset

    def _inflate(self, kind: ObjectKind, source: _Source, at: int) -> tuple[bytes, int]:
        inflater, result = zlib.decompressobj(), bytearray()
        while not inflater.eof:
            piece = self._read(source, at, 4096)
            self._spend(0)
            inflated = inflater.decompress(piece, self._max_bytes[kind])
            self._work += len(inflated)
            result += inflated
            at += len(piece)
            if not piece or len(result) >= self._max_bytes[kind]:
                raise ValueError("cut short, or too large")
        return bytes(result), at - len(inflater.unused_data)

    def _unpack(self, kind: ObjectKind, pack: _Source, start: int, depth: int) -> tuple[bytes, int]:
        """The object at this offset, and where the next entry starts."""
        key = kind, pack if isinstance(pack, str) else id(pack), start
        if key in self._unpacked:
            return self._unpacked[key]
        self._spend(0)
        head = self._read(pack, start, 64)
        stored_as, at, base = head[0] >> 4 & 7, _past_number(head, 0), None
        if depth > _MAX_DELTA_DEPTH or stored_as not in (kind, _OFFSET_DELTA, _NAME_DELTA):
            raise ValueError("not an object of that kind")
        if stored_as == _OFFSET_DELTA:
            distance = -1
            end = _past_number(head, at)
            for byte in head[at:end]:
                distance = (distance + 1) << 7 | byte & 0x7F
            base, at = self._unpack(kind, pack, max(start - distance, 0), depth + 1)[0], end
        elif stored_as == _NAME_DELTA:
            end = at + self._name_bytes
            base, at = self._find(kind, head[at:end], depth + 1), end
            if base is None:
                raise ValueError("not based on a known object")
        content, end = self._inflate(kind, pack, start + at)
        if base is not None:
            content = _patched(base, content, self._max_bytes[kind])
            self._spend(len(content))
        self._unpacked[key] = content, end
        return content, end


def _packs_in(folder: str) -> list[str]:
    """Their paths, less the ending."""
    try:
        names = os.listdir(f"{folder}/pack")
    except OSError:
        return []
    return [f"{folder}/pack/{name.removesuffix('.idx')}" for name in names if name.endswith(".idx")]


def _past_number(data: bytes, at: int) -> int:
    """Where a number ends whose bytes each say whether another follows."""
    while data[at] & 0x80:
        at += 1
    return at + 1


def _patched(base: bytes, delta: bytes, limit: int) -> bytes:
    at, result = _past_number(delta, _past_number(delta, 0)), bytearray()
    while at < len(delta):
        code, at = delta[at], at + 1
        if code & 0x80:
            fields = bytearray(7)
            for bit in range(7):
                if code >> bit & 1:
                    fields[bit], at = delta[at], at + 1
            start, size = int.from_bytes(fields[:4], "little"), int.from_bytes(fields[4:], "little")
            result += base[start : start + (size or 0x10000)]
        else:
            result += delta[at : at + code]
            at += code
        if len(result) > limit:
            raise ValueError("too large")
    return bytes(result)
