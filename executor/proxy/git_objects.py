"""Proving that a push is a fast-forward, from its pack and the workspace's objects.

The sandbox can write both, so a commit counts only if its content hashes to its name.
"""

import bisect
import glob
import hashlib
import heapq
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress

from executor.proxy.git_repository import open_regular
from executor.proxy.messages import Content

_COMMIT, _OFFSET_DELTA, _NAME_DELTA = 1, 6, 7
_MAX_COMMIT_BYTES = 1 << 20
_MAX_DELTA_DEPTH = 100
_MAX_PACKS = 64
# Bytes read and inflated for one push, some 100,000 commits. Past that it counts as an overwrite.
_MAX_WORK_BYTES = 128 << 20
_STEP_BYTES = 256
_MALFORMED = (ValueError, IndexError, OverflowError, zlib.error)
_INDEX_MAGIC = b"\xfftOc\0\0\0\2"
_NAMES_AT = 8 + 256 * 4


class _File:
    """Read by slices. Not mapped, because the sandbox could then crash the host by truncating it."""

    def __init__(self, path: str) -> None:
        self._fd = open_regular(path)

    def __getitem__(self, span: slice) -> bytes:
        return os.pread(self._fd, span.stop - span.start, span.start)

    def close(self) -> None:
        os.close(self._fd)


def _past_number(data: bytes, at: int) -> int:
    """Where a number ends whose bytes each say whether another follows."""
    while data[at] & 0x80:
        at += 1
    return at + 1


def _patched(base: bytes, delta: bytes) -> bytes:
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
        if len(result) > _MAX_COMMIT_BYTES:
            raise ValueError("too large for a commit")
    return bytes(result)


class Commits:
    """`folders` are object folders. `name_bytes` is 20 for SHA-1, and 32 for SHA-256."""

    def __init__(self, folders: Iterable[str], name_bytes: int) -> None:
        self._folders = list(folders)
        self._name_bytes = name_bytes
        self._known: dict[bytes, bytes] = {}
        self._unpacked: dict[tuple[int, int], tuple[bytes, int]] = {}
        self._packs: list[tuple[_File, _File]] | None = None
        self._files = ExitStack()
        self._work = 0

    def close(self) -> None:
        self._files.close()

    def _spend(self, size: int) -> None:
        self._work += size + _STEP_BYTES
        if self._work > _MAX_WORK_BYTES:
            raise ValueError("too much history")

    def _remember(self, content: bytes) -> None:
        algorithm = "sha1" if self._name_bytes == 20 else "sha256"
        self._known[hashlib.new(algorithm, b"commit %d\0" % len(content) + content).digest()] = content

    def _inflate(self, data: Content | _File, at: int) -> tuple[bytes, int]:
        inflater, result = zlib.decompressobj(), b""
        while not inflater.eof:
            piece = data[at : at + 4096]
            result += inflater.decompress(piece, _MAX_COMMIT_BYTES)
            at += len(piece)
            self._spend(0)
            if not piece or len(result) >= _MAX_COMMIT_BYTES:
                raise ValueError("cut short, or too large for a commit")
        self._spend(len(result))
        return result, at - len(inflater.unused_data)

    def _unpack(self, pack: Content | _File, start: int, depth: int = 0) -> tuple[bytes, int]:
        """The commit at this offset, and where the next entry starts."""
        if (id(pack), start) in self._unpacked:
            return self._unpacked[id(pack), start]
        head = pack[start : start + 64]
        kind, at, base = head[0] >> 4 & 7, _past_number(head, 0), None
        if depth > _MAX_DELTA_DEPTH or kind not in (_COMMIT, _OFFSET_DELTA, _NAME_DELTA):
            raise ValueError("not a commit")
        if kind == _OFFSET_DELTA:
            distance = -1
            end = _past_number(head, at)
            for byte in head[at:end]:
                distance = (distance + 1) << 7 | byte & 0x7F
            base, at = self._unpack(pack, max(start - distance, 0), depth + 1)[0], end
        elif kind == _NAME_DELTA:
            base, at = self.find(head[at : at + self._name_bytes], depth + 1), at + self._name_bytes
            if base is None:
                raise ValueError("not based on a known commit")
        content, end = self._inflate(pack, start + at)
        if base is not None:
            content = _patched(base, content)
            self._spend(len(content))
        self._unpacked[id(pack), start] = content, end
        return content, end

    def read_pack(self, data: Content, start: int) -> None:
        """git puts the commits first. Any that this misses are looked for in the workspace."""
        at = start + 12
        with suppress(*_MALFORMED):
            for _ in range(int.from_bytes(data[start + 8 : at])):
                content, at = self._unpack(data, at)
                self._remember(content)

    def _open(self, path: str) -> _File:
        file = _File(path)
        self._files.callback(file.close)
        return file

    def _offset_in(self, index: _File, name: bytes) -> int | None:
        width = self._name_bytes
        count = int.from_bytes(index[_NAMES_AT - 4 : _NAMES_AT]) if index[0:8] == _INDEX_MAGIC else 0

        def name_at(number: int) -> bytes:
            return index[_NAMES_AT + number * width : _NAMES_AT + (number + 1) * width]

        number = bisect.bisect_left(range(count), name, key=name_at)
        if number == count or name_at(number) != name:
            return None
        at = _NAMES_AT + count * (width + 4) + number * 4
        offset = int.from_bytes(index[at : at + 4])
        if offset >> 31:
            at = _NAMES_AT + count * (width + 8) + (offset & 0x7FFFFFFF) * 8
            offset = int.from_bytes(index[at : at + 8])
        return offset

    def find(self, name: bytes, depth: int = 0) -> bytes | None:
        for folder in self._folders:
            if name not in self._known:
                loose = f"{folder}/{name.hex()[:2]}/{name.hex()[2:]}"
                with suppress(OSError, *_MALFORMED), closing(_File(loose)) as file:
                    self._remember(self._inflate(file, 0)[0].partition(b"\0")[2])
        if name not in self._known:
            for index, pack in self._open_packs():
                with suppress(OSError, *_MALFORMED):
                    if (offset := self._offset_in(index, name)) is not None:
                        self._remember(self._unpack(pack, offset, depth)[0])
                        break
        return self._known.get(name)

    def _open_packs(self) -> list[tuple[_File, _File]]:
        if self._packs is None:
            self._packs = []
            paths = [
                path for folder in self._folders for path in glob.glob(f"{glob.escape(folder)}/pack/*.idx")
            ]
            for path in paths[:_MAX_PACKS]:
                with suppress(OSError):
                    self._packs.append((self._open(path), self._open(path[:-3] + "pack")))
        return self._packs

    def descends(self, new: bytes, old: bytes) -> bool:
        """Whether `old` is proved to be `new` or one of its ancestors. The latest commits are tried first."""
        pending, seen = [(0, new)], {new}
        while pending and old not in seen and self._work <= _MAX_WORK_BYTES:
            self._work += _STEP_BYTES
            header = (self.find(heapq.heappop(pending)[1]) or b"").partition(b"\n\n")[0]
            # git takes only the lines that follow the tree's for parents.
            parents = re.match(rb"tree [0-9a-f]+\n((?:parent (?:[0-9a-f]{2})+\n)*)", header)
            when = re.search(rb"\ncommitter [^\n>]*> ([0-9]{1,12})", header)
            names = parents[1].decode().split()[1::2] if parents else []
            for parent in set(map(bytes.fromhex, names)) - seen:
                seen.add(parent)
                heapq.heappush(pending, (-int(when[1]) if when else 0, parent))
        return old in seen
