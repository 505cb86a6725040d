"""The store: records appended to files that are named by the first record in each. Any process may append.

Invariant: a writer extends only a last record that it wrote itself or whose signature it has checked.
Otherwise its own signature would vouch for somebody else's edit.
"""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from executor.evidence.keys import SigningKey
from executor.evidence.lines import BEFORE_FIRST, Link, link_of, seal
from executor.model.errors import EvidenceError
from executor.model.governance import timestamp
from executor.util.files import sync_folder
from executor.util.locks import LockFile
from executor.util.paths import make_state_folder, state_home
from executor.util.system import sync_to_disk

# A file holds one day's records at most, so that retention can drop whole files.
SEGMENT_BYTES = 32 << 20
_SEGMENT = re.compile(r"\d{12}\.jsonl")
_DAY = slice(len("2000-01-01"))

# A name, and members that are added only to the first record with that name in each file.
Attachment = tuple[str, str]


def default_folder() -> str:
    return os.path.join(state_home(), "evidence")


def lines_backwards(path: str, size: int) -> Iterator[bytes]:
    """The lines in the first `size` bytes, the last one first. That one is empty unless it was torn."""
    if size:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) as view:
            end = size
            while end >= 0:
                start = view.rfind(b"\n", 0, end)
                yield view[start + 1 : end]
                end = start


class _FolderLock:
    """Between processes, and re-entrant. It is opened each time, so that a forked child takes one of its own."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # The lock, once for each block in progress.
        self._held: list[LockFile] = []

    def __enter__(self) -> None:
        if self._held and not self._held[-1].inherited:
            lock = self._held[-1]
        else:
            lock = LockFile(self._folder, os.O_RDONLY)
            lock.acquire()
        self._held.append(lock)

    def __exit__(self, *_: object) -> None:
        lock = self._held.pop()
        if lock not in self._held:
            lock.close()


class Chain:
    """For one thread at a time. Its methods raise OSError, which `evidence_errors` turns into an EvidenceError."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.records = os.path.join(folder, "records")
        self.head = BEFORE_FIRST
        self._path = ""
        self._fd = -1
        # The open file's inode and size, as this writer left it.
        self._stamp = (0, 0)
        self._attached: set[str] = set()
        self.lock = _FolderLock(folder)
        make_state_folder(folder)
        make_state_folder(self.records)
        with self.lock:
            self.key = SigningKey.open(os.path.join(folder, "key"))

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._path = -1, ""

    def segments(self) -> list[str]:
        return [
            f"{self.records}/{name}" for name in sorted(os.listdir(self.records)) if _SEGMENT.fullmatch(name)
        ]

    def _segment_from(self, seq: int) -> str:
        return f"{self.records}/{seq:012}.jsonl"

    def _is_current(self) -> bool:
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            return False
        successor = self._segment_from(self.head.seq + 1)
        return (status.st_ino, status.st_size) == self._stamp and (
            successor == self._path or not os.access(successor, os.F_OK)
        )

    def _use(self, path: str) -> None:
        if path != self._path:
            self._attached.clear()
        self.close()
        self._fd, self._path = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), path
        status = os.fstat(self._fd)
        self._stamp = (status.st_ino, status.st_size)

    def _last_link(self, path: str) -> Link | None:
        """Mends the end of a file whose writer died in the middle of a line. Its intent is still there."""
        size = os.path.getsize(path)
        lines = lines_backwards(path, size)
        last = next(lines, b"")
        if last and link_of(last):
            with open(path, "ab") as file:
                file.write(b"\n")
        else:
            torn, last = len(last), next(lines, b"")
            if torn:
                os.truncate(path, size - torn)
            if size == torn:
                return None
        link = link_of(last)
        if link is None or not link.is_signed_by(self.key.public):
            raise self._damaged(f"the last record in {path} is not as it was signed")
        return link

    def _damaged(self, how: str) -> EvidenceError:
        return EvidenceError(
            f"{how}, so no more evidence can be added and nothing runs. `executor evidence verify` names "
            f"the first damaged record. To start a new chain, move {self.records} aside."
        )

    def catch_up(self) -> None:
        """Learn what other writers have added."""
        if self._is_current():
            return
        with self.lock:
            paths = self.segments()
            head = next(filter(None, map(self._last_link, reversed(paths))), BEFORE_FIRST)
            if head.seq < self.head.seq:
                raise self._damaged(f"the records after {head.seq} have been cut from {self.records}")
            self.head = head
            self._use(paths[-1] if paths else self._segment_from(1))

    def has_attached(self, name: str) -> bool:
        return name in self._attached

    def append(self, body: str, attachment: Attachment | None = None, new_file: bool = False) -> None:
        with self.lock:
            self.catch_up()
            now, size = timestamp(), self._stamp[1]
            if size and (new_file or size > SEGMENT_BYTES or now[_DAY] != self.head.time[_DAY]):
                self._use(self._segment_from(self.head.seq + 1))
            if attachment and attachment[0] not in self._attached:
                body = f"{body},{attachment[1]}"
            line, link = seal(self.head, now, body, self.key)
            self._write(line)
            self.head = link
            if attachment:
                self._attached.add(attachment[0])

    def flush(self) -> None:
        """Make what was appended outlast a power cut."""
        sync_to_disk(self._fd)
        sync_folder(self.records)

    def _write(self, line: bytes) -> None:
        inode, size = self._stamp
        try:
            written = os.write(self._fd, line)
            while written < len(line):
                written += os.write(self._fd, line[written:])
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._fd, size)
            raise
        self._stamp = (inode, size + len(line))

    def snapshot(self) -> list[tuple[str, int]]:
        """Each file and its size now. No record is half written in those bytes, unless its writer died."""
        with self.lock:
            return [(path, os.path.getsize(path)) for path in self.segments()]

    def newest_first(self) -> Iterator[bytes]:
        for path, size in reversed(self.snapshot()):
            yield from filter(None, lines_backwards(path, size))

    def oldest_first(self) -> Iterator[bytes]:
        """Each line has its ending."""
        for path, size in self.snapshot():
            with open(path, "rb", buffering=1 << 20) as file:
                for line in file:
                    if size <= 0:
                        break
                    size -= len(line)
                    yield line


def as_evidence_error(folder: str, error: OSError) -> EvidenceError:
    return EvidenceError(
        f"the evidence in {folder} cannot be used: {error}. Free some space if the disk is full. "
        "Otherwise restore that path's permissions, or move it away."
    )


@contextmanager
def evidence_errors(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise as_evidence_error(folder, error) from error
