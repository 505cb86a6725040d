"""Reading and replacing a SQLite database while other programs use it, by its own file format and locks.

An *image* is a database as one file: what was committed, with its log applied and its journal rolled back.

A process loses its locks on a file when it closes any descriptor of it. So the host runs this file as a program,
which keeps its caller's databases locked, and it imports nothing of ours.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from enum import IntEnum

MAGIC = b"SQLite format 3\0"
JOURNAL, LOG, SHARED_MEMORY = SIDE_ENDINGS = (b"-journal", b"-wal", b"-shm")

_PENDING_BYTE = 1 << 30
_SHARED_RANGE = (_PENDING_BYTE + 2, 510)
_ALL_LOCKS = (_PENDING_BYTE, 512)
# While a reader has this byte of the shared memory, the log only grows. No writer has to wait for it.
_LAST_READ_MARK = (127, 1)
_JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")
_JOURNAL_HEAD = struct.Struct(">8s5I")
_SECTOR = 512
_UNTIL_THE_END = _WORD = 0xFFFFFFFF
_LOG_HEAD = struct.Struct(">4I8s2I")
_FRAME_HEAD = struct.Struct(">2I8s2I")
_PAGE_SIZES = frozenset(1 << power for power in range(9, 17))
# Counters and the library's version, which differ between two databases with the same content.
_COUNTERS = ((24, 32), (40, 44), (92, 100))
_BLOCK_BYTES = 1 << 20
# A file that is older than this cannot be written again and keep its timestamp.
_SETTLED_SECONDS = 0.05
_SQLITE_OK, _SQLITE_DONE = 0, 101


class Outcome(IntEnum):
    """Also the program's exit status."""

    DONE = 0
    # The database is no longer what the caller took it for.
    CHANGED = 3
    # It stayed locked, or SQLite refused it.
    UNAVAILABLE = 4


def _blocks(descriptor: int) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while block := os.pread(descriptor, _BLOCK_BYTES, offset):
        yield offset, block
        offset += len(block)


def _write(descriptor: int, data: bytes, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def copy_file(source: int, target: int) -> None:
    os.ftruncate(target, 0)
    for offset, block in _blocks(source):
        _write(target, block, offset)


def content_digest(image: int | None) -> bytes:
    """None stands for an empty file, which is a database too."""
    summary = hashlib.sha256()
    for offset, block in () if image is None else _blocks(image):
        content = bytearray(block)
        for start, end in () if offset else _COUNTERS:
            content[start:end] = bytes(end - start)
        summary.update(content)
    return summary.digest()


def _lock(descriptor: int, kind: int, span: tuple[int, int]) -> bool:
    try:
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB, span[1], span[0])
    except (BlockingIOError, PermissionError):
        return False
    return True


def _page_checksum(nonce: int, page: bytes) -> int:
    return (nonce + sum(page[len(page) - 200 : 0 : -200])) & _WORD


def _roll_back(journal: int, image: int) -> None:
    at = 0
    while len(head := os.pread(journal, _JOURNAL_HEAD.size, at)) == _JOURNAL_HEAD.size:
        magic, count, nonce, pages, sector, size = _JOURNAL_HEAD.unpack(head)
        if magic != _JOURNAL_MAGIC or size not in _PAGE_SIZES or sector < _JOURNAL_HEAD.size:
            return
        if not at:
            os.ftruncate(image, min(pages * size, os.fstat(image).st_size))
        at += sector
        for _ in range(count):
            entry = os.pread(journal, size + 8, at)
            number, page = int.from_bytes(entry[:4], "big"), entry[4:-4]
            if len(page) < size or int.from_bytes(entry[-4:], "big") != _page_checksum(nonce, page):
                return
            if 0 < number <= pages:
                _write(image, page, (number - 1) * size)
            at += len(entry)
        at += -at % sector


def _log_checksum(order: str, data: bytes, sums: tuple[int, int]) -> tuple[int, int]:
    first, second = sums
    for even, odd in struct.iter_unpack(f"{order}2I", data):
        first = (first + even + second) & _WORD
        second = (second + odd + first) & _WORD
    return first, second


def _apply_log(log: int, image: int) -> None:
    head = os.pread(log, _LOG_HEAD.size, 0)
    if len(head) < _LOG_HEAD.size:
        return
    magic, _, size, _, salt, *stated = _LOG_HEAD.unpack(head)
    order = ">" if magic & 1 else "<"
    sums = _log_checksum(order, head[:24], (0, 0))
    if size not in _PAGE_SIZES or list(sums) != stated:
        return
    # Page number -> where its newest content is in the log.
    committed: dict[int, int] = {}
    unfinished: dict[int, int] = {}
    at, pages = _LOG_HEAD.size, 0
    while len(frame := os.pread(log, _FRAME_HEAD.size + size, at)) == _FRAME_HEAD.size + size:
        number, pages_after, frame_salt, *stated = _FRAME_HEAD.unpack_from(frame)
        sums = _log_checksum(order, frame[:8] + frame[_FRAME_HEAD.size :], sums)
        if frame_salt != salt or list(sums) != stated:
            break
        unfinished[number] = at + _FRAME_HEAD.size
        if pages_after:
            committed.update(unfinished)
            unfinished, pages = {}, pages_after
        at += len(frame)
    for number, at in committed.items():
        if 0 < number <= pages:
            _write(image, os.pread(log, size, at), (number - 1) * size)
    if pages:
        os.ftruncate(image, pages * size)


class _Files:
    """A database and the files beside it. No descriptor is closed before `close`, since that drops locks."""

    def __init__(self, path: bytes, access: int = os.O_RDONLY) -> None:
        self.path = path
        self._descriptors: list[int] = []
        self.main = self.open(b"", access)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def open(self, ending: bytes, flags: int) -> int:
        self._descriptors.append(os.open(self.path + ending, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600))
        return self._descriptors[-1]

    def side(self, ending: bytes) -> int | None:
        try:
            return self.open(ending, os.O_RDONLY)
        except FileNotFoundError:
            return None

    def head(self, ending: bytes, size: int) -> bytes:
        side = self.side(ending)
        return b"" if side is None else os.pread(side, size, 0)

    def has_unapplied(self) -> bool:
        return bool(self.head(LOG, 1)) or self.head(JOURNAL, len(_JOURNAL_MAGIC)) == _JOURNAL_MAGIC

    def times(self) -> list[float]:
        found = []
        for ending in (b"", JOURNAL, LOG):
            with suppress(FileNotFoundError):
                found.append(os.lstat(self.path + ending).st_ctime)
        return found

    def write_image(self, image: int) -> None:
        """The log is read last: a checkpoint writes only pages that are in it."""
        copy_file(self.main, image)
        if (journal := self.side(JOURNAL)) is not None:
            _roll_back(journal, image)
        if (log := self.side(LOG)) is not None:
            _apply_log(log, image)

    def try_image(self, image: int) -> bool:
        pending = (_PENDING_BYTE, 1)
        if not (_lock(self.main, fcntl.LOCK_SH, pending) and _lock(self.main, fcntl.LOCK_SH, _SHARED_RANGE)):
            return self._try_image_beside_a_writer(image)
        fcntl.lockf(self.main, fcntl.LOCK_UN, 1, _PENDING_BYTE)
        memory = self.side(SHARED_MEMORY)
        if memory is not None and not _lock(memory, fcntl.LOCK_SH, _LAST_READ_MARK):
            return False
        log_head = self.head(LOG, _LOG_HEAD.size)
        self.write_image(image)
        is_new = memory is None and os.path.lexists(self.path + SHARED_MEMORY)
        return not is_new and log_head == self.head(LOG, _LOG_HEAD.size)

    def _try_image_beside_a_writer(self, image: int) -> bool:
        """Files that stand still are what a crash would leave, and a journal or log repairs that."""
        before = self.times()
        if len(before) < 2 or max(before) > time.time() - _SETTLED_SECONDS:
            return False
        self.write_image(image)
        return self.times() == before

    def overwrite(self, image: int) -> None:
        """Byte for byte, behind a journal from which any SQLite repairs a write that was cut short."""
        status = os.fstat(self.main)
        size = int.from_bytes(os.pread(self.main, 2, 16), "big")
        size = 1 << 16 if size == 1 else size if size in _PAGE_SIZES else _SECTOR
        pages = -(-status.st_size // size)
        journal = self.open(JOURNAL, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        with suppress(OSError):
            os.fchmod(journal, status.st_mode & 0o666)
            os.fchown(journal, status.st_uid, status.st_gid)
        nonce = int.from_bytes(os.urandom(4), "big")
        with open(journal, "wb", closefd=False) as file:
            head = _JOURNAL_HEAD.pack(_JOURNAL_MAGIC, _UNTIL_THE_END, nonce, pages, _SECTOR, size)
            file.write(head.ljust(_SECTOR, b"\0"))
            for number in range(pages):
                page = os.pread(self.main, size, number * size).ljust(size, b"\0")
                if page != os.pread(image, size, number * size) and number * size != _PENDING_BYTE:
                    file.write(struct.pack(f">I{size}sI", number + 1, page, _page_checksum(nonce, page)))
        os.fsync(journal)
        for offset, block in _blocks(image):
            if block != os.pread(self.main, len(block), offset):
                _write(self.main, block, offset)
        os.ftruncate(self.main, os.fstat(image).st_size)
        os.fsync(self.main)
        os.unlink(self.path + JOURNAL)


def read_image(path: bytes, image: int, patience: float) -> Outcome:
    """Fill the file `image`. It takes the locks that any reader would."""
    deadline = time.monotonic() + patience
    while True:
        with closing(_Files(path)) as files:
            if files.try_image(image):
                return Outcome.DONE
        if time.monotonic() > deadline:
            return Outcome.UNAVAILABLE
        time.sleep(0.001)


def write_image(path: bytes, image_path: bytes, expected: bytes, is_open: bool, patience: float) -> Outcome:
    """Make the database hold the image, in one transaction, if its content's digest is `expected`."""
    with closing(_Files(path, os.O_RDWR)) as files, closing(_Files(image_path)) as image:
        # A connection trusts its cache for as long as these bytes stay the same.
        looks_new = os.pread(files.main, 16, 24) != os.pread(image.main, 16, 24)
        # With a log, every connection holds a lock.
        has_log = os.pread(files.main, 1, 18) == b"\2"
        may_overwrite = has_log or (looks_new and not is_open)
        if may_overwrite and _lock(files.main, fcntl.LOCK_EX, _ALL_LOCKS) and not files.has_unapplied():
            if content_digest(files.main) != expected:
                return Outcome.CHANGED
            files.overwrite(image.main)
            return Outcome.DONE
    with closing(_Files(path)) as files:
        return _restore(files, image_path, expected, patience)


def _restore(files: _Files, image_path: bytes, expected: bytes, patience: float) -> Outcome:
    """Through SQLite's backup, which open connections see as any other commit."""
    try:
        import sqlite3
    except ImportError:
        return Outcome.UNAVAILABLE
    import tempfile

    is_checked = False

    def is_expected() -> bool:
        with tempfile.TemporaryFile() as present:
            files.write_image(present.fileno())
            return content_digest(present.fileno()) == expected

    def after_step(status: int, remaining: int, total: int) -> None:
        """From the first step on, the backup holds the write lock. An exception rolls it back."""
        nonlocal is_checked
        if status not in (_SQLITE_OK, _SQLITE_DONE):
            raise TimeoutError
        if status == _SQLITE_OK and not is_checked and not is_expected():
            raise InterruptedError
        is_checked = True

    try:
        with closing(sqlite3.connect(_uri(image_path, "immutable=1"), uri=True)) as source:
            # Such an image is written in one step, which leaves no moment under the lock.
            if source.execute("PRAGMA page_count").fetchone()[0] < 2 and not is_expected():
                return Outcome.CHANGED
            with closing(sqlite3.connect(_uri(files.path, "mode=rw"), timeout=patience, uri=True)) as target:
                source.backup(target, pages=1, progress=after_step, sleep=0)
    except InterruptedError:
        return Outcome.CHANGED
    except (sqlite3.Error, TimeoutError):
        return Outcome.UNAVAILABLE
    return Outcome.DONE


def _uri(path: bytes, query: str) -> str:
    return "file:" + "".join("/" if byte == ord("/") else f"%{byte:02x}" for byte in path) + f"?{query}"


def _main(verb: str, path: str, patience: str, *rest: str) -> Outcome:
    if verb == "read":
        return read_image(os.fsencode(path), sys.stdout.fileno(), float(patience))
    image_path, expected, is_open = rest
    return write_image(
        os.fsencode(path), os.fsencode(image_path), bytes.fromhex(expected), bool(is_open), float(patience)
    )


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
