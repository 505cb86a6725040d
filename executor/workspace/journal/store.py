"""The journal's database: the baseline (what the workspace held at the last look), the log, and file content.

Every write is one transaction, so a kill leaves the state before it or after it. No commit waits for the
disk: a thread flushes a moment later.

A SQLite connection must not cross a fork: the child's copy would roll back the parent's transaction when it is
collected, and would make the child's own connections believe that they hold the parent's locks. So a store is
used only inside `using`, a fork waits for that block, and the connection is closed before the fork.
"""

import ctypes
import errno
import hashlib
import json
import math
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

from executor.model.changes import EntryKind, Gap, LogEntry
from executor.model.errors import JournalError
from executor.util.clock import Moment, moment
from executor.util.forks import before_fork, no_fork
from executor.util.locks import LockFile
from executor.workspace.journal.disk_space import disk_is_full
from executor.workspace.journal.inserts import BatchedInserts, in_background
from executor.workspace.journal.version import CHUNK_BYTES, Delta, Version, decode
from executor.workspace.state import hold_state
from executor.workspace.tree import ROOT

FORMAT = 3
# Earlier formats read as they are. They have no checkpoints. In format 1, background entries may hold a person's
# edits, and so name no action as theirs.
_FORMATS_READ = (1, 2, FORMAT)
_PAGE_BYTES = 16 * 1024
_FLUSH_DELAY = 0.25
_BUSY_SECONDS = 30
_FEW_PAGES = 8
# Where an entry's details hold the moment that it was saved. Those of format 1 end earlier.
_MOMENT_AT = 7
# SQLite's default: what a transaction may have yet to write to the log.
_CACHE_BYTES = 2 * 1024 * 1024
_MOST_CHUNKS_DROPPED = 4096

_CONNECTION_SETTINGS = """
PRAGMA synchronous = NORMAL;
PRAGMA checkpoint_fullfsync = ON;
PRAGMA wal_autocheckpoint = 4096;
PRAGMA journal_size_limit = 1048576;
PRAGMA secure_delete = FAST;
"""
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -8192;
BEGIN;
PRAGMA user_version = {FORMAT};
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE chunks (digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE baseline (path BLOB PRIMARY KEY, version BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE entries (
    position INTEGER PRIMARY KEY, id TEXT NOT NULL, time REAL NOT NULL, expired INTEGER NOT NULL DEFAULT 0,
    details TEXT NOT NULL
);
CREATE TABLE deltas (
    position INTEGER, path BLOB, before BLOB, after BLOB, PRIMARY KEY (position, path)
) WITHOUT ROWID;
"""

# An entry and its position. That of an action that changed nothing is the position of the entry before it.
LoggedEntry = tuple[int, LogEntry]


_stores: "weakref.WeakSet[JournalStore]" = weakref.WeakSet()
# The store of each `using` block in progress.
_in_use: "list[JournalStore]" = []
# In a forked child: the databases that were in use all the same, as when a `progress` callback forks.
_inherited_paths: set[str] = set()


class using:
    """The block in which a store is used. It turns the database's and the system's errors into ones of ours.

    A class, since it stands on every command's path and a generator costs more.
    """

    def __init__(self, store: "JournalStore") -> None:
        self._store = store

    def __enter__(self) -> None:
        no_fork.__enter__()
        _in_use.append(self._store)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _in_use.remove(self._store)
        no_fork.__exit__()
        if not isinstance(error, sqlite3.Error | OSError):
            return
        folder = self._store.folder
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise JournalError(
                f"the journal in {folder} is damaged ({error}). Move that folder away to start a new "
                "history; the workspace is not affected."
            ) from error
        raise JournalError(
            f"the journal in {folder} failed: {error}. If its disk is full, free some space, or run "
            "`executor log prune`. Otherwise restore that folder's permissions, or move it away to start a new "
            "history."
        ) from error


def _disconnect_idle_stores() -> None:
    for store in list(_stores):
        if store not in _in_use:
            store._disconnect()


def _disown_stores_in_use() -> None:
    for store in _in_use:
        _inherited_paths.add(store.path)
        # A reference that is never given back, so that not even the interpreter's exit closes the connection.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(store._inserts))
        store._inserts = None


before_fork(_disconnect_idle_stores)
os.register_at_fork(after_in_child=_disown_stores_in_use)


class JournalStore:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.path = os.path.join(folder, "journal.db")
        self._inserts: BatchedInserts | None = None
        self._flusher: threading.Thread | None = None
        self._closing = threading.Event()
        self._flush_pending = False
        self._hold: LockFile | None = None
        with suppress(OSError):
            self._hold = hold_state(folder)

    @property
    def exists(self) -> bool:
        """True also where that cannot be told, so that no history passes for an empty one."""
        if self._inserts is None:
            try:
                os.stat(self.path)
            except OSError as error:
                return error.errno not in (errno.ENOENT, errno.ENOTDIR)
        return True

    @property
    def _db(self) -> sqlite3.Connection:
        """The connection, with every row added so far written."""
        inserts = self._inserts or self._open()
        inserts.drain()
        return inserts.connection

    def _open(self) -> BatchedInserts:
        self._require_not_inherited()
        connection = _connect(self.path)
        try:
            found = connection.execute("PRAGMA user_version").fetchone()[0]
            if found not in _FORMATS_READ:
                raise JournalError(
                    f"the journal {self.path} has format {found}, and this executor reads format {FORMAT}. "
                    "Use the version that wrote it, or move its folder away to start a new history."
                )
            connection.executescript(_CONNECTION_SETTINGS)
        except BaseException:
            connection.close()
            raise
        self._inserts = BatchedInserts(connection)
        _stores.add(self)
        return self._inserts

    def _require_not_inherited(self) -> None:
        if self.path in _inherited_paths:
            raise JournalError(
                f"this process was forked while its parent was writing the journal in {self.folder}, so it "
                "cannot use that journal. Fork outside the executor's callbacks, or start a new process."
            )

    def close(self) -> None:
        self._closing.set()
        if self._flusher:
            self._flusher.join()
        with using(self):
            self._disconnect()
        if self._hold:
            self._hold.close()

    def _disconnect(self) -> None:
        """Whatever is not committed is rolled back."""
        if inserts := self._inserts:
            self._inserts = None
            inserts.discard()
            inserts.connection.close()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction. The caller holds the workspace's lock."""
        with self._transaction() if self.exists else self._first_transaction():
            yield
        if not self._flush_pending:
            self._flush_pending = True
            self._flusher = in_background(partial(self._flush, self._flusher))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            self._db.execute("BEGIN IMMEDIATE")
            pages = self._pages()
            yield
            if self._pages() > pages + _FEW_PAGES:
                self._require_room_to_grow()
            self._db.commit()
        except BaseException:
            self._disconnect()
            with suppress(sqlite3.Error, JournalError):
                self._give_back_log_space()
            raise

    def _require_room_to_grow(self) -> None:
        """New pages are on the disk twice for a while, and a log that is stuck would block pruning."""
        growth = self._pages() * _PAGE_BYTES - os.path.getsize(self.path)
        if disk_is_full(self.folder, after_writing=growth + min(growth, _CACHE_BYTES)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _pages(self) -> int:
        pages: int = self._db.execute("PRAGMA page_count").fetchone()[0]
        return pages

    @contextmanager
    def _first_transaction(self) -> Iterator[None]:
        """Built under another name with no log, so that each byte of the first snapshot is written once."""
        self._require_not_inherited()
        draft = self.path + ".new"
        for stale in (draft, draft + "-journal", draft + "-wal", self.path + "-wal"):
            with suppress(FileNotFoundError):
                os.unlink(stale)
        os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
        try:
            self._inserts = BatchedInserts(_connect(draft))
            self._db.executescript(_SCHEMA)
            yield
            self._db.commit()
            self._db.executescript("PRAGMA journal_mode = WAL")
            self._disconnect()
            os.rename(draft, self.path)
        except BaseException:
            self._disconnect()
            if self.path not in _inherited_paths:
                with suppress(FileNotFoundError):
                    os.unlink(draft)
            raise

    def _flush(self, previous: threading.Thread | None) -> None:
        self._closing.wait(_FLUSH_DELAY)
        if previous:
            previous.join()
        self._flush_pending = False
        # A failure here loses nothing, and the next write reports its cause.
        with suppress(JournalError), using(self), closing(_connect(self.path)) as connection:
            if not connection.execute("PRAGMA wal_checkpoint").fetchone()[1]:
                # A checkpoint with nothing to copy skips the fsync that the first snapshot still needs.
                connection.executescript(f"PRAGMA user_version = {FORMAT}; PRAGMA wal_checkpoint;")

    def _give_back_log_space(self) -> None:
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """One consistent view, with no lock."""
        self._db.execute("BEGIN")
        try:
            yield
        finally:
            self._db.rollback()

    def used_bytes(self) -> int:
        free: int = self._db.execute("PRAGMA freelist_count").fetchone()[0]
        return (self._pages() - free) * _PAGE_BYTES

    def workspace_bytes(self) -> tuple[int, int]:
        """The content of the workspace as it is now: what waits for room, and what is held."""
        chunks: dict[bytes, int] = {}
        waiting = 0
        for _, row in self.rows():
            version = decode(row)
            waiting += version.entry.size if version.gap == Gap.NO_ROOM else 0
            chunks |= chunk_sizes(version)
        return waiting, sum(chunks.values())

    def setting(self, name: str, default: Any) -> Any:
        row = self._db.execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else default

    def set_setting(self, name: str, value: object) -> None:
        self._db.execute("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    # Content

    def add_chunk(self, digest: bytes, data: bytes) -> None:
        (self._inserts or self._open()).add("INSERT OR IGNORE INTO chunks", digest, data)

    def has_chunk(self, digest: bytes) -> bool:
        return bool(self._db.execute("SELECT 1 FROM chunks WHERE digest = ?", (digest,)).fetchone())

    def chunk(self, digest: bytes) -> bytes:
        row = self._db.execute("SELECT data FROM chunks WHERE digest = ?", (digest,)).fetchone()
        if not row or hashlib.sha256(row[0]).digest() != digest:
            raise JournalError(
                f"the journal {self.path} is damaged: stored content fails its checksum. "
                "Move its folder away to start a new history."
            )
        data: bytes = row[0]
        return data

    def read(self, version: Version, limit: int) -> bytes:
        """The first `limit` bytes of a file."""
        digests = islice(version.digests(), math.ceil(limit / CHUNK_BYTES))
        return b"".join(map(self.chunk, digests))[:limit]

    def only_grew(self, before: Version | None, after: Version | None) -> bool:
        """Whether `after` is the same file with bytes added at its end."""
        if not (before and after and before.entry.is_file) or before.gap or after.gap:
            return False
        old, new = before.entry, after.entry
        if (old.inode, old.mode) != (new.inode, new.mode) or new.size <= old.size:
            return False
        return all(
            kept == grown or self.chunk(grown).startswith(self.chunk(kept))
            for kept, grown in zip(before.digests(), after.digests(), strict=False)
        )

    def collect_garbage(self) -> None:
        """Drop the content that nothing refers to. The caller holds the lock, and is in no transaction."""
        rows = self._db.execute(
            "SELECT version FROM baseline "
            "UNION ALL SELECT before FROM deltas UNION ALL SELECT after FROM deltas"
        )
        live = {digest for (row,) in rows if row for digest in decode(row).digests()}
        chunks = self._db.execute("SELECT rowid, digest FROM chunks")
        dead = [(rowid,) for rowid, digest in chunks if digest not in live]
        # Each round needs room in the log, which on a full disk only the round before can have made.
        count = 1
        while True:
            with self._transaction():
                self._db.executemany("DELETE FROM chunks WHERE rowid = ?", dead[-count:])
            del dead[-count:]
            self._db.executescript("PRAGMA incremental_vacuum")
            self._give_back_log_space()
            if not dead:
                break
            count = min(2 * count, _MOST_CHUNKS_DROPPED)
        self.set_setting("garbage", 0)

    # The baseline

    def rows(self) -> Iterable[tuple[bytes, bytes]]:
        return self._db.execute("SELECT path, version FROM baseline")

    def version(self, path: bytes) -> Version | None:
        row = self._db.execute("SELECT version FROM baseline WHERE path = ?", (path,)).fetchone()
        return decode(row[0]) if row else None

    def paths_below(self, folder: bytes) -> list[bytes]:
        if folder == ROOT:
            rows = self._db.execute("SELECT path FROM baseline WHERE path != ?", (ROOT,))
        else:
            bounds = (folder + b"/", folder + b"0")  # "0" follows "/"
            rows = self._db.execute("SELECT path FROM baseline WHERE path > ? AND path < ?", bounds)
        return [path for (path,) in rows]

    def set_version(self, path: bytes, version: Version | None) -> None:
        if version:
            (self._inserts or self._open()).add("REPLACE INTO baseline", path, version.encode())
        else:
            self._db.execute("DELETE FROM baseline WHERE path = ?", (path,))

    # The log

    def last_position(self) -> int:
        position: int = self._db.execute("SELECT coalesce(max(position), 0) FROM entries").fetchone()[0]
        return position

    def save_entry(self, entry: LogEntry, deltas: Iterable[Delta], position: int | None = None) -> int:
        """Add an entry, or replace the one at `position`."""
        position = position or self.last_position() + 1
        fields = [entry.kind, entry.text, entry.undoes, entry.interrupted, entry.notes, [], entry.started_by]
        details = json.dumps([*fields, moment()])
        self._db.execute(
            "REPLACE INTO entries VALUES (?, ?, ?, 0, ?)", (position, entry.id, entry.time, details)
        )
        self._db.execute("DELETE FROM deltas WHERE position = ?", (position,))
        self.put_deltas(position, deltas)
        return position

    def entries(self, after: int = 0) -> Iterator[LoggedEntry]:
        """Positions and entries, newest first, without their changes."""
        return self._entries("position > ?", after)

    def entry(self, entry_id: str) -> LoggedEntry | None:
        # Only the later undos are needed to tell whether it is in effect. Details begin with the entry's kind.
        found = self._entries(
            "position >= (SELECT max(position) FROM entries WHERE id = ?) "
            "AND (id = ? OR json_extract(details, '$[0]') = ?)",
            entry_id,
            entry_id,
            EntryKind.UNDO.value,
        )
        return next((each for each in found if each[1].id == entry_id), None)

    def checkpoints(self) -> Iterator[LoggedEntry]:
        """Newest first."""
        return self._entries("json_extract(details, '$[0]') = ?", EntryKind.CHECKPOINT.value)

    def _entries(self, condition: str, *values: object) -> Iterator[LoggedEntry]:
        undone: set[str] = set()
        query = f"SELECT * FROM entries WHERE {condition} ORDER BY position DESC"
        rows = self._db.execute(query, values).fetchall()
        for position, entry_id, time, expired, details in rows:
            kind, text, undoes, interrupted, notes, _, *started_by = json.loads(details)
            if entry_id not in undone and not interrupted:
                undone.update(undoes)
            yield (
                position,
                LogEntry(
                    entry_id,
                    EntryKind(kind),
                    time,
                    text,
                    undoes=tuple(undoes),
                    undone=entry_id in undone,
                    interrupted=interrupted,
                    expired=bool(expired),
                    notes=tuple(notes),
                    started_by=started_by[0] if started_by else None,
                ),
            )

    def deltas(self, position: int) -> list[Delta]:
        rows = self._db.execute("SELECT path, before, after FROM deltas WHERE position = ?", (position,))
        return [Delta(path, old and decode(old), new and decode(new)) for path, old, new in rows]

    def delta(self, position: int, path: bytes) -> Delta | None:
        query = "SELECT before, after FROM deltas WHERE position = ? AND path = ?"
        row = self._db.execute(query, (position, path)).fetchone()
        return row and Delta(path, row[0] and decode(row[0]), row[1] and decode(row[1]))

    def all_deltas(self) -> Iterator[tuple[int, Delta]]:
        """With their entries' positions, oldest first."""
        for position, path, old, new in self._db.execute("SELECT * FROM deltas ORDER BY position"):
            yield position, Delta(path, old and decode(old), new and decode(new))

    def paths_changed_after(self, position: int) -> set[bytes]:
        return {
            path for (path,) in self._db.execute("SELECT path FROM deltas WHERE position > ?", (position,))
        }

    def put_deltas(self, position: int, deltas: Iterable[Delta]) -> None:
        """Each replaces the entry's own for that path. One with neither version only removes it."""
        rows, unchanged = [], []
        for path, old, new in deltas:
            if old is None and new is None:
                unchanged.append((position, path))
            else:
                rows.append((position, path, old and old.encode(), new and new.encode()))
        self._db.executemany("REPLACE INTO deltas VALUES (?, ?, ?, ?)", rows)
        if unchanged:
            self._db.executemany("DELETE FROM deltas WHERE position = ? AND path = ?", unchanged)

    def unexpired(self) -> Iterator[tuple[int, Moment | None, float]]:
        """Each entry's position, the moment that it was saved if known, and its date. Oldest first, and lazily."""
        query = "SELECT position, time, details FROM entries WHERE position > ? AND NOT expired ORDER BY 1 LIMIT 1"
        position = self.setting("expired_through", 0)
        while rows := self._db.execute(query, (position,)).fetchall():
            position, time, details = rows[0]
            saved = json.loads(details)[_MOMENT_AT:]
            yield position, Moment(*saved[0]) if saved else None, time

    def expire(self, through: int) -> int:
        """Forget what the entries up to that position changed. Each keeps its id, to say that it expired.

        A checkpoint lasts, whatever its age, until something that going back to it would take back expires.
        """
        self.set_setting("expired_through", max(self.setting("expired_through", 0), through))
        self._db.execute("DELETE FROM deltas WHERE position <= ?", (through,))
        query = "SELECT position, details FROM entries WHERE position <= ? AND NOT expired ORDER BY 1 DESC"
        count, is_cut_off = 0, False
        for position, details in self._db.execute(query, (through,)).fetchall():
            kind, text, undoes, interrupted, *_ = json.loads(details)
            is_checkpoint = kind == EntryKind.CHECKPOINT
            is_cut_off |= not is_checkpoint and kind != EntryKind.OUTSIDE
            expired = is_cut_off or not is_checkpoint
            kept: list[object] = [kind, text if is_checkpoint else "", undoes, interrupted, [], []]
            self._db.execute(
                "UPDATE entries SET expired = ?, details = ? WHERE position = ?",
                (expired, json.dumps(kept), position),
            )
            count += expired
        return count


def chunk_sizes(version: Version) -> dict[bytes, int]:
    size = version.entry.size
    return {digest: min(CHUNK_BYTES, size - at * CHUNK_BYTES) for at, digest in enumerate(version.digests())}


def _connect(path: str) -> sqlite3.Connection:
    escaped = os.fsencode(path).replace(b"%", b"%25").replace(b"?", b"%3f").replace(b"#", b"%23")
    return sqlite3.connect(
        b"file:%b?mode=rw" % escaped,
        timeout=_BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        uri=True,
    )
