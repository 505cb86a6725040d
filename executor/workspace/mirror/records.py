"""What the two ends of a mirror tell each other, one path at a time."""

from __future__ import annotations

import errno
import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from executor.guest.protocol import join, split

# A file is its PARTs, if it is long or has holes, and then a FILE. SAME names a file that the other end has.
# WRITER comes before a path's records, and names the action that changed it.
GONE, FOLDER, LINK, PIPE, PART, FILE, SAME, WRITER = KINDS = tuple(range(8))

DIGEST_BYTES = 32
_PART_BYTES = 1 << 20
_ZEROS = bytes(_PART_BYTES)
_BATCH_BYTES = 2 << 20
_HEAD = struct.Struct("<BBHqq")


class Record(NamedTuple):
    kind: int
    # Which of the mirrored folders `path` is in.
    folder: int
    path: bytes
    mode: int = 0
    mtime_ns: int = 0
    # Where `data` goes in its file. A file ends where the data of its FILE record does.
    offset: int = 0
    # Content, a link's target, or for SAME a digest followed by the path that has that content.
    data: bytes = b""

    def encode(self) -> bytes:
        head = _HEAD.pack(self.kind, self.folder, self.mode, self.mtime_ns, self.offset)
        return join(head, self.path, self.data)


def flag(word: bytes, is_set: bool) -> bytes:
    """A yes or no as a field of a message: the word, or nothing."""
    return word if is_set else b""


def decode(encoded: bytes) -> Record:
    head, path, data = split(encoded)
    if len(head) != _HEAD.size:
        raise ValueError("a record has no head")
    kind, folder, mode, mtime_ns, offset = _HEAD.unpack(head)
    if kind not in KINDS or offset < 0:
        raise ValueError("a record is of no known kind")
    return Record(kind, folder, path, mode, mtime_ns, offset, data)


def batches(records: Iterable[Record]) -> Iterator[tuple[list[bytes], bool]]:
    """Encoded records, and whether more follow."""
    batch: list[bytes] = []
    size = 0
    for record in records:
        if size > _BATCH_BYTES:
            yield batch, True
            batch, size = [], 0
        batch.append(record.encode())
        size += len(batch[-1])
    yield batch, False


def parts(descriptor: int, size: int) -> Iterator[tuple[int, bytes]]:
    """A file's first `size` bytes with their offsets, holes left out."""
    offset = 0
    while offset < size:
        if size > _PART_BYTES:
            try:
                offset = os.lseek(descriptor, offset, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
        data = os.pread(descriptor, max(0, min(_PART_BYTES, size - offset)), offset)
        if not data:
            return
        # gVisor does not say where holes are.
        if size <= _PART_BYTES or not _ZEROS.startswith(data):
            yield offset, data
        offset += len(data)


def digest_of(descriptor: int) -> bytes:
    size = os.fstat(descriptor).st_size
    summary = hashlib.sha256(b"%d" % size)
    for offset, data in parts(descriptor, size):
        summary.update(b" %d " % offset)
        summary.update(data)
    return summary.digest()
