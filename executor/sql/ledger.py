"""The record of committed writes, with the rows that undo needs. One file for each action.

A file is chunks of rows, then a JSON trailer, then the trailer's length. It is on disk as `ID.pending` before
COMMIT is sent, and is renamed `ID.done` after it. `ID.undoing` and `ID.undone` do the same for an undo. So after
a crash the name says what is in doubt, and the engine says how it ended.
"""

import glob
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any, BinaryIO

from executor.model.changes import EntryKind, JournalLimits, LogEntry
from executor.model.errors import JournalError
from executor.model.rows import TableCount
from executor.util.clock import DAY, Ages, Moment, moment
from executor.util.files import Sync, private_opener, sync_file, sync_folder, write_atomically
from executor.util.forks import drop_on_fork, no_fork
from executor.util.locks import LockFile
from executor.util.paths import is_within, make_state_folder, state_home

FORMAT_VERSION = 2
PENDING, DONE, UNDOING, UNDONE = "pending", "done", "undoing", "undone"
_STATES = (PENDING, DONE, UNDOING, UNDONE)
_RECOUNT_SECONDS = 60
_TIME_STEP = 1e-5
_DAMAGE = (OSError, ValueError, OverflowError, KeyError, TypeError)

# Where some chunks lie in the file: the first byte, and the one past the last.
Section = tuple[int, int]


class OverQuota(Exception):
    pass


@contextmanager
def _reporting(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JournalError(
            f"cannot {doing}: {error.strerror} ({error.filename or state_home()}). "
            "Free some space if the disk is full. Otherwise restore that path's permissions, or move it away."
        ) from error


def _damaged(path: str) -> JournalError:
    return JournalError(
        f"the record {path} is damaged, so that action cannot be undone. Delete the file to go on; "
        "the database is not affected."
    )


def _trailer(file: BinaryIO) -> Any:
    file.seek(-8, os.SEEK_END)
    size = int.from_bytes(file.read(8))
    file.seek(-8 - size, os.SEEK_END)
    return json.loads(file.read(size))


def _moment_of(path: str) -> Moment | None:
    """When a record was sealed. None for the files beside records, and for a record that does not say."""
    with suppress(*_DAMAGE), open(path, "rb") as file:
        boot, uptime = _trailer(file)["moment"]
        return Moment(boot, float(uptime))
    return None


def _chunks(file: BinaryIO, section: Section) -> Iterator[bytes]:
    at, end = section
    while at < end:
        size = int.from_bytes(os.pread(file.fileno(), 8, at))
        if at + 8 + size > end:
            raise _damaged(file.name)
        yield os.pread(file.fileno(), size, at + 8)
        at += 8 + size


class LedgerEntry:
    """One action. `manifest` is the engine's own account of the chunks, in the form that `version` had.

    `token` names its transaction.
    """

    def __init__(self, path: str) -> None:
        self._stem, _, self.state = path.rpartition(".")
        self.id = os.path.basename(self._stem)
        with _reporting(f"read the record of {self.id}"), open(path, "rb") as file:
            try:
                trailer = _trailer(file)
                self.version: int = trailer["version"]
                if self.version not in range(1, FORMAT_VERSION + 1):
                    raise JournalError(
                        f"{path} has format {self.version}, and this version reads up to {FORMAT_VERSION}. "
                        "Use the version that wrote it, or delete it."
                    )
                self.url: str = trailer["url"]
                self.text: str = trailer["text"]
                self.time: float = trailer["time"]
                self.gap: str = trailer["gap"]
                self.token: str = trailer["token"]
                self.manifest: dict[str, Any] = trailer["manifest"]
                self.counts = tuple(TableCount(*count) for count in trailer["counts"])
            except _DAMAGE as error:
                raise _damaged(path) from error

    def chunks(self, section: Section) -> Iterator[bytes]:
        with _reporting(f"read the record of {self.id}"), open(f"{self._stem}.{self.state}", "rb") as file:
            yield from _chunks(file, section)

    def move_to(self, state: str) -> None:
        with _reporting(f"update the record of {self.id}"):
            os.rename(f"{self._stem}.{self.state}", f"{self._stem}.{state}")
        self.state = state

    def begin_undo(self, token: str) -> None:
        """Call just before the undo commits."""
        with _reporting(f"update the record of {self.id}"):
            write_atomically(f"{self._stem}.token", token.encode(), sync=Sync.CONTENT)
            self.move_to(UNDOING)
            sync_folder(os.path.dirname(self._stem))

    def undo_token(self) -> str:
        with (
            _reporting(f"read the record of {self.id}"),
            open(f"{self._stem}.token", errors="replace") as file,
        ):
            return file.read()

    def outcome(self) -> str | None:
        """What the engine added once it had committed, unless a crash came first."""
        with _reporting(f"read the record of {self.id}"), suppress(FileNotFoundError):
            return Path(f"{self._stem}.outcome").read_text("utf-8")
        return None

    def entry(self) -> LogEntry:
        changes = tuple(count.as_change(not self.gap) for count in self.counts)
        return LogEntry(
            self.id,
            EntryKind.ACTION,
            self.time,
            self.text,
            changes,
            undone=self.state == UNDONE,
            interrupted=self.state in (PENDING, UNDOING),
            notes=tuple(map(str, self.counts)),
        )


class EntryWriter:
    """A record in the making. It vanishes on leaving, unless it was sealed."""

    def __init__(self, stem: str, room: int, setting: str, newest: float) -> None:
        self._stem, self._room, self._setting = stem, room, setting
        # The latest mtime among the records: at first of the others, and once it is sealed of this one.
        self.newest = newest
        self.manifest: dict[str, Any] = {}
        self.token = ""
        self.size = 0
        self._owner = os.getpid()
        with _reporting("start a record for undo"), no_fork:
            self._file = open(f"{stem}.partial", "w+b", opener=private_opener)  # noqa: SIM115
            # A child would flush its copy of the buffer into the middle of the record.
            drop_on_fork(self._file)

    def __enter__(self) -> "EntryWriter":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._file.close()
        if os.getpid() == self._owner:
            with suppress(FileNotFoundError):
                os.unlink(f"{self._stem}.partial")

    def add(self, chunk: bytes) -> None:
        if self.size + 8 + len(chunk) > self._room:
            raise OverQuota(f"a copy of the rows does not fit in the journal (limits.{self._setting})")
        with _reporting("keep the rows for undo"):
            self._file.write(len(chunk).to_bytes(8))
            self._file.write(chunk)
        self.size += 8 + len(chunk)

    def rewind(self, size: int) -> None:
        with _reporting("keep the rows for undo"):
            self._file.seek(size)
            self._file.truncate()
        self.size = size

    def chunks(self, section: Section) -> Iterator[bytes]:
        with _reporting("keep the rows for undo"):
            self._file.flush()
            yield from _chunks(self._file, section)

    def seal(self, url: str, text: str, counts: Iterable[TableCount], gap: str) -> None:
        """Put the record safely on disk. With a `gap`, it only says why the action cannot be undone."""
        if gap:
            self.rewind(0)
        fields = {"version": FORMAT_VERSION, "url": url, "text": text, "time": time.time(), "gap": gap}
        fields["moment"] = moment()
        fields |= {"token": self.token, "manifest": {} if gap else self.manifest}
        trailer = json.dumps({**fields, "counts": [astuple(count) for count in counts]}).encode()
        with _reporting("keep the rows for undo"):
            self._file.write(trailer + len(trailer).to_bytes(8))
            self._file.flush()
            # Records are ordered by their mtimes, which must not go back with the date.
            written = os.fstat(self._file.fileno()).st_mtime
            self.newest = max(written, self.newest + _TIME_STEP)
            if self.newest != written:
                os.utime(self._file.fileno(), (self.newest, self.newest))
            sync_file(self._file)
            os.rename(f"{self._stem}.partial", f"{self._stem}.{PENDING}")
            sync_folder(os.path.dirname(self._stem))

    def add_outcome(self, text: str) -> None:
        """After `seal`: what is known only once a statement has committed by itself."""
        with _reporting("keep the rows for undo"):
            write_atomically(f"{self._stem}.outcome", text.encode(), sync=Sync.CONTENT)

    def settle(self, committed: bool) -> None:
        # A record that stays pending is settled when it is next needed.
        with suppress(OSError):
            if committed:
                os.rename(f"{self._stem}.{PENDING}", f"{self._stem}.{DONE}")
            else:
                os.unlink(f"{self._stem}.{PENDING}")


def _find(folder_pattern: str, id: str) -> LedgerEntry | None:
    if not re.fullmatch(r"[\w-]+", id):
        return None
    paths = (path for state in _STATES for path in glob.glob(f"{folder_pattern}/{id}.{state}"))
    return next(map(LedgerEntry, paths), None)


def find_record(id: str) -> LedgerEntry | None:
    """The record of this action, whichever database it ran on."""
    return _find(f"{glob.escape(state_home())}/databases/*", id)


def remove_records_within(folder: str) -> None:
    """Those of the SQLite databases that were in a folder which is gone. They hold copies of rows."""
    for ledger in glob.glob(f"{glob.escape(state_home())}/databases/*/"):
        paths = glob.glob(f"{glob.escape(ledger)}*")
        for path in paths:
            with suppress(JournalError):
                if is_within(LedgerEntry(path).url.removeprefix("sqlite:///"), folder):
                    with _reporting("remove a database's records"):
                        shutil.rmtree(ledger)
                break


class Ledger:
    """The records of one database. `place` names it, and is the same for every role."""

    def __init__(self, place: str, limits: JournalLimits) -> None:
        key = hashlib.sha256(os.fsencode(place)).hexdigest()[:24]
        self._folder = os.path.join(state_home(), "databases", key)
        self._limits = limits
        self._used = 0
        self._recount_at = self._newest = 0.0

    def _recount(self) -> None:
        """Drop what has expired. Other processes write here too, so the sum is taken again now and then."""
        with _reporting("use the journal"):
            make_state_folder(self._folder)
            files = []
            for entry in os.scandir(self._folder):
                with suppress(FileNotFoundError):
                    if entry.is_file():
                        info = entry.stat()
                        files.append((info.st_mtime, info.st_size, entry.path))
            self._used, ages = sum(size for _, size, _ in files), Ages()
            self._newest = max((date for date, _, _ in files), default=0)
            for date, size, path in sorted(files):
                made = _moment_of(path)
                if ages.at_least(made, date) > self._limits.days * DAY:
                    with suppress(FileNotFoundError):
                        os.unlink(path)
                    self._used -= size
                elif made:
                    # The rest are younger, and need not be read.
                    break
        self._recount_at = time.monotonic() + _RECOUNT_SECONDS

    @contextmanager
    def recording(self, id: str) -> Iterator[EntryWriter]:
        free = self._limits.total_bytes - self._used
        if time.monotonic() >= self._recount_at or free < self._limits.file_bytes:
            self._recount()
            free = self._limits.total_bytes - self._used
        room, setting = min((self._limits.file_bytes, "journal_file_bytes"), (free, "journal_bytes"))
        with EntryWriter(os.path.join(self._folder, id), room, setting, self._newest) as recorder:
            yield recorder
            self._used += recorder.size
            self._newest = recorder.newest

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Two processes must not both put the same rows back."""
        if time.monotonic() >= self._recount_at:
            self._recount()
        with LockFile(self._folder, os.O_RDONLY) as lock:
            if not lock.try_acquire():
                raise JournalError("another process is undoing an action on this database.")
            yield

    def records(self) -> Iterator[LedgerEntry]:
        """Newest first."""
        with _reporting("read the journal"):
            entries = os.scandir(self._folder) if os.path.isdir(self._folder) else ()
            dated = [
                (entry.stat().st_mtime_ns, entry.path) for entry in entries if entry.name.endswith(_STATES)
            ]
        return (LedgerEntry(path) for _, path in sorted(dated, reverse=True))

    def record(self, id: str) -> LedgerEntry:
        record = _find(glob.escape(self._folder), id)
        if record is None:
            raise JournalError(
                f"no committed write to this database has the id {id}. Records are kept for "
                f"{self._limits.days:g} days (limits.journal_days)."
            )
        return record
