"""The worker's requests. Each runs on a second thread, so that the host can stop it."""

from __future__ import annotations

import os
import queue
import sqlite3
import threading
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from executor.sql.sqlite.worker.authorizer import ALONE, READ, WRITE
from executor.sql.sqlite.worker.codec import decode, encode
from executor.sql.sqlite.worker.connection import Connection
from executor.sql.sqlite.worker.tables import Obstacle, exists, objects, size
from executor.sql.sqlite.worker.transaction import ENDED, Transaction

if TYPE_CHECKING:
    from executor.sql.sqlite.worker.restore import Undo

_HEARTBEAT_SECONDS = 0.05
_OLDEST = (3, 31)


class RequestHandler:
    """Its public methods are the requests. A read is a transaction that never comes to write."""

    def __init__(self) -> None:
        self.stopping = False
        # When to free the file's locks, whatever the host does. It holds until `end`.
        self.deadline: float | None = None
        self._connections: dict[str, Connection] = {}
        self._settings: dict[str, str] = {}
        self._pending: Generator[bytes, None, Any] | None = None
        self._open: Transaction | None = None
        self._ended = ENDED
        self._undo: Undo | None = None
        self._without_orphans: set[str] = set()
        self._data_version = None
        self._last_write = (0, 0)

    def _must_stop(self) -> bool:
        return self.stopping or (self.deadline is not None and time.monotonic() >= self.deadline)

    def expire_in(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def open(self, path: str, lock_seconds: float, writable: bool) -> None:
        if sqlite3.sqlite_version_info < _OLDEST:
            raise sqlite3.NotSupportedError(f"SQLite {sqlite3.sqlite_version} is older than 3.31")
        self._path, self._lock_seconds = path, lock_seconds
        # Only a writer can roll back what a crash has left in the journal.
        objects(self._connect("rw" if writable and os.path.exists(f"{path}-journal") else "ro"))

    def _connect(self, mode: str) -> Connection:
        if mode not in self._connections:
            self._connections[mode] = Connection(self._path, mode, self._lock_seconds, self._must_stop)
            if mode == "ro":
                # Reads have a connection of their own, but answer as if they had the writes'.
                self._connections[mode].create_function("changes", 0, lambda: self._last_write[0])
                self._connections[mode].create_function("last_insert_rowid", 0, lambda: self._last_write[1])
        return self._connections[mode]

    def _current(self) -> Connection:
        """The connection that sees what an open transaction has defined."""
        writer = self._connections.get("rw")
        return writer if writer and writer.in_transaction else self._connect("ro")

    def use(self, settings: dict[str, str]) -> None:
        self._settings = settings

    def reset(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()
        self._data_version = None

    def _known_without_orphans(self) -> set[str]:
        version = self._connect("rw").value("PRAGMA data_version")
        if version != self._data_version:
            self._data_version, self._without_orphans = version, set()
        return self._without_orphans

    def begin(self, seconds: float) -> None:
        self.expire_in(seconds)
        self._open, self._ended = Transaction(self._connect, self._known_without_orphans), ENDED

    @property
    def _transaction(self) -> Transaction:
        if self._open is None:
            raise sqlite3.OperationalError(self._ended)
        return self._open

    def transaction(self, method: str, *arguments: object) -> object:
        return getattr(self._transaction, method)(*arguments)

    def idle(self, seconds: float) -> None:
        self._transaction.pause()
        self.expire_in(seconds)

    def execute(self, text: str, values: list[Any], mode: str) -> object:
        """Batches of rows follow from `more`. After the last comes the statement's `last_write`, if it has one."""
        if mode == ALONE:
            connection = self._connect("rw")
            connection.apply(self._settings)
            self._pending = connection.results(*connection.bind(text, values), mode)
        else:
            run = self._transaction.read if mode == READ else self._transaction.write
            self._pending = run(text, values, self._settings)
        return self.more()

    def more(self) -> object:
        if self._pending is None:
            raise sqlite3.OperationalError(self._ended)
        try:
            return next(self._pending)
        except StopIteration as end:
            self._last_write = end.value or self._last_write
            return end.value

    def stop_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.close()

    def write_rows(self, statements: list[list[Any]]) -> object:
        """They return no rows. Gives the sum of their changes, and the last rowid."""
        changes = 0
        for text, values in statements:
            if self._must_stop():
                raise sqlite3.OperationalError("interrupted")
            if self.execute(text, values, WRITE):
                changes += self._last_write[0]
        return changes, self._last_write[1]

    def check_syntax(self, text: str) -> None:
        self._current().prepare(text, [], READ)

    def size(self, table: str, at_most: int) -> int:
        return size(self._current(), table, at_most) if exists(self._current(), table) else 0

    def manifest(self) -> object:
        from executor.sql.sqlite.worker.manifest import Manifest

        capture = self._transaction.capture
        if capture is None:
            return {"tables": [], "counters": [], "orphans": []}
        self._manifest = Manifest(capture)
        return self._manifest.fields()

    def chunks(self, table: int) -> object:
        assert self._transaction.capture
        self._pending = self._manifest.chunks(table)
        return self.more()

    def commit(self) -> None:
        if self._undo is None:
            self._transaction.commit()
        else:
            self._connect("rw").execute("COMMIT")

    def end(self) -> None:
        self.deadline = self._open = self._undo = None
        for mode, connection in self._connections.items():
            if connection.in_transaction:
                connection.execute("ROLLBACK")
                self._data_version = None if mode == "rw" else self._data_version

    def expire(self) -> None:
        self._ended = "the transaction timed out"
        self.end()

    def begin_undo(self, manifest: dict[str, Any], version: int) -> None:
        """Must come between two of `reset`, since no setting of the session's may hold here, nor these later."""
        from executor.sql.sqlite.worker.restore import Undo

        self._undo = Undo(self._connect("rw"), manifest, version)

    def add_chunk(self, table: int, chunk: bytes) -> None:
        assert self._undo
        self._undo.pairs[table].add(chunk)

    def undo(self, strict: bool, seconds: float) -> None:
        assert self._undo
        self.expire_in(seconds)
        self._undo.run(strict)

    def schema(self) -> list[Any]:
        run = self._current().execute
        tables = []
        for kind, name, _, _ in sorted(objects(self._current()), key=lambda entry: entry.name):
            if kind in ("table", "view"):
                columns = 'SELECT name, type, "notnull", dflt_value, pk FROM pragma_table_xinfo(?) WHERE hidden <> 1'
                keys = 'SELECT id, "from", "table", "to", on_delete FROM pragma_foreign_key_list(?) ORDER BY id, seq'
                try:
                    tables.append([name, kind, run(columns, [name]).fetchall(), run(keys, [name]).fetchall()])
                except sqlite3.OperationalError:  # a broken view, or a module that this SQLite lacks
                    tables.append([name, kind, [], []])
        return tables


_handler = RequestHandler()
_requests: queue.SimpleQueue[list[bytes]] = queue.SimpleQueue()
_replies: queue.SimpleQueue[list[bytes]] = queue.SimpleQueue()


def _answer(name: bytes, arguments: bytes, *raw: bytes) -> list[bytes]:
    try:
        if name in (b"end", b"expire"):
            # The progress handler must not stop the tidying up.
            _handler.deadline = None
        if name != b"more":
            _handler.stop_pending()
        value = getattr(_handler, name.decode())(*decode(arguments), *raw)
    except Obstacle as obstacle:
        return [b"obstacle", encode(obstacle.args)]
    except Exception as error:
        name = type(error).__name__.encode()
        return [name, str(error).encode(errors="replace") or name]
    return [b"raw", value] if isinstance(value, bytes) else [b"done", encode(value)]


def _serve() -> None:
    while True:
        deadline = _handler.deadline
        try:
            left = (
                None
                if deadline is None
                else min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX / 2)
            )
            _replies.put(_answer(*_requests.get(timeout=left)))
        except queue.Empty:
            _answer(b"expire", encode(()))


def handle(fields: list[bytes]) -> list[bytes]:
    """Says "busy" while a request runs. The host answers that with "wait", or "stop"."""
    if fields[0] == b"open":
        threading.Thread(target=_serve, daemon=True).start()
    _handler.stopping = fields[0] == b"stop"
    if fields[0] not in (b"wait", b"stop"):
        _requests.put(fields)
    try:
        return _replies.get(timeout=_HEARTBEAT_SECONDS)
    except queue.Empty:
        return [b"busy", b""]
