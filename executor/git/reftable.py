"""Git's reftable format, in versions 1 and 2: refs and their logs, in a stack of immutable tables.

A sandbox can write them, so the work of reading is bounded. A damaged table gives what precedes the damage.
"""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

FOLDER, LIST = b"reftable", b"tables.list"

_HEADER = struct.Struct(">4sB3sQQ")
_FOOTER_BYTES = 44
_DELETED, _DIRECT, _PEELED, _SYMBOLIC = range(4)
_LONGEST_KEY = 4096
# Keys share their beginnings and logs are compressed, so a small file can spell out far more than its size.
_MOST_UNPACKED_BYTES = 256 << 20
_MOST_TABLES = 1000
_NOT_PADDING = re.compile(rb"[^\0]")
_MALFORMED = (ValueError, IndexError, struct.error, zlib.error)
_LAST_UPDATE = 2**64 - 1


class Ref(NamedTuple):
    """With neither `name` nor `target`, the ref is deleted."""

    update: int
    name: bytes = b""
    # What a tag leads to.
    peeled: bytes = b""
    # The ref that a symbolic one names.
    target: bytes = b""

    @property
    def exists(self) -> bool:
        return bool(self.name or self.target)


class LogRecord(NamedTuple):
    old: bytes
    new: bytes
    # Who, when and why, as stored.
    remark: bytes


# (ref, update) -> its record, or None where that is deleted.
Logs = dict[tuple[bytes, int], LogRecord | None]


def table_names(listing: bytes) -> list[bytes]:
    """Those in a `tables.list`, oldest first."""
    return [name for name in listing.split(b"\n") if name and b"/" not in name][-_MOST_TABLES:]


class _Cursor:
    def __init__(self, data: bytes, at: int) -> None:
        self.data, self.at = data, at

    def number(self) -> int:
        value = -1
        while value < _LAST_UPDATE:
            byte = self.data[self.at]
            self.at += 1
            value = (value + 1) << 7 | byte & 0x7F
            if byte < 0x80:
                return value
        raise ValueError("too large a number")

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self.data):
            raise ValueError("cut short")
        return self.data[self.at - size : self.at]

    def text(self) -> bytes:
        return self.take(self.number())


class _Table:
    def __init__(self, content: bytes) -> None:
        magic, version, _, self.first_update, self.last_update = _HEADER.unpack_from(content)
        if magic != b"REFT" or version not in (1, 2):
            raise ValueError("not a reftable")
        self._start = _HEADER.size + (4 if version == 2 else 0)
        self.name_bytes = 32 if content[_HEADER.size : self._start] == b"s256" else 20
        self._body = content[: -self._start - _FOOTER_BYTES]
        self._room = _MOST_UNPACKED_BYTES

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError("too large")

    def _blocks(self, wanted: bytes) -> Iterator[bytes]:
        """The records of each block of that type."""
        body, at = self._body, self._start
        while at < len(body):
            # The first block's length counts the file's header.
            origin = 0 if at == self._start else at
            kind, end = body[at : at + 1], origin + int.from_bytes(body[at + 1 : at + 4])
            if end < at + 6 or (wanted == b"r" and kind != wanted):
                return
            if kind == b"g":
                size, inflater = end - at - 4, zlib.decompressobj()
                packed = body[at + 4 : at + 2 * size + 64]
                self._spend(size)
                block = inflater.decompress(packed, size + 1)
                end = at + 4 + len(packed) - len(inflater.unused_data)
            else:
                block = body[at + 4 : end]
            if kind == wanted:
                yield block[: -2 - 3 * int.from_bytes(block[-2:])]
            following = _NOT_PADDING.search(body, end)
            at = following.start() if following else len(body)

    def records(self, kind: bytes) -> Iterator[tuple[bytes, int, _Cursor]]:
        """Each key and the type of its value, which the caller must read from the cursor."""
        for block in self._blocks(kind):
            cursor, key = _Cursor(block, 0), b""
            while cursor.at < len(block):
                shared, size_and_type = cursor.number(), cursor.number()
                key = key[:shared] + cursor.take(size_and_type >> 3)
                if len(key) > _LONGEST_KEY:
                    raise ValueError("too long a name")
                self._spend(len(key) + 64)
                yield key, size_and_type & 7, cursor


@lru_cache(16)
def refs_in(content: bytes) -> Mapping[bytes, Ref]:
    """One table's records. They include deletions, which hide the records of older tables."""
    refs = {}
    with suppress(*_MALFORMED):
        table = _Table(content)
        for key, kind, cursor in table.records(b"r"):
            refs[key] = Ref(
                table.first_update + cursor.number(),
                cursor.take(table.name_bytes) if kind in (_DIRECT, _PEELED) else b"",
                cursor.take(table.name_bytes) if kind == _PEELED else b"",
                cursor.text() if kind == _SYMBOLIC else b"",
            )
    return refs


def logs_in(content: bytes) -> Logs:
    logs: Logs = {}
    with suppress(*_MALFORMED):
        table = _Table(content)
        for key, kind, cursor in table.records(b"g"):
            record = None
            if kind != _DELETED:
                old, new, start = cursor.take(table.name_bytes), cursor.take(table.name_bytes), cursor.at
                # Name, email, time, time zone and message.
                cursor.text(), cursor.text(), cursor.number(), cursor.take(2), cursor.text()
                record = LogRecord(old, new, cursor.data[start : cursor.at])
            logs[key[:-9], _LAST_UPDATE - int.from_bytes(key[-8:])] = record
    return logs


def merged_refs(tables: Iterable[bytes]) -> dict[bytes, Ref]:
    """The refs that exist, given a stack's tables oldest first."""
    refs: dict[bytes, Ref] = {}
    for table in tables:
        refs.update(refs_in(table))
    return {name: ref for name, ref in refs.items() if ref.exists}


def merged_logs(tables: Iterable[bytes]) -> dict[tuple[bytes, int], LogRecord]:
    logs: Logs = {}
    for table in tables:
        logs.update(logs_in(table))
    return {key: record for key, record in logs.items() if record}


def last_update(content: bytes) -> int:
    """Each change to a stack has the next number."""
    with suppress(*_MALFORMED):
        return int(_Table(content).last_update)
    return 0


def name_bytes_of(content: bytes) -> int:
    return _Table(content).name_bytes


def _number(value: int) -> bytes:
    digits = [value & 0x7F]
    while value := value >> 7:
        value -= 1
        digits.append(0x80 | value & 0x7F)
    return bytes(reversed(digits))


def _record(key: bytes, kind: int, value: bytes) -> bytes:
    return b"\0" + _number(len(key) << 3 | kind) + key + value


def _ref_record(name: bytes, ref: Ref) -> bytes:
    if ref.target:
        return _record(name, _SYMBOLIC, b"\0" + _number(len(ref.target)) + ref.target)
    return _record(
        name, _PEELED if ref.peeled else _DIRECT if ref.name else _DELETED, b"\0" + ref.name + ref.peeled
    )


def new_table(update: int, name_bytes: int, refs: Mapping[bytes, Ref], logs: Logs) -> bytes:
    """A table that makes these changes as one update. Raises OverflowError if a block would pass 16 MiB."""
    header = _HEADER.pack(b"REFT", 1 if name_bytes == 20 else 2, bytes(3), update, update)
    header += b"" if name_bytes == 20 else b"s256"
    keyed = {ref + b"\0" + (_LAST_UPDATE - number).to_bytes(8): log for (ref, number), log in logs.items()}
    sections = {
        b"r": b"".join(_ref_record(name, ref) for name, ref in sorted(refs.items())),
        b"g": b"".join(_record(key, bool(keyed[key]), b"".join(keyed[key] or ())) for key in sorted(keyed)),
    }
    body, logs_at = header, 0
    for kind, records in sections.items():
        if records:
            origin = 0 if body == header else len(body)
            first = len(body) + 4 - origin
            block = records + first.to_bytes(3) + (1).to_bytes(2)
            body += (
                kind + (first + len(block)).to_bytes(3) + (zlib.compress(block) if kind == b"g" else block)
            )
            logs_at = origin if kind == b"g" else 0
    footer = header + struct.pack(">5Q", 0, 0, 0, logs_at, 0)
    return body + footer + zlib.crc32(footer).to_bytes(4)
