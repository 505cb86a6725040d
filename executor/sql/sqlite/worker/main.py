"""The worker's requests. Each runs on a second thread, so that the host can stop it."""

from __future__ import annotations

import copy
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any
from urllib.parse import quote as quote_path

from executor.sql.sqlite.worker.authorizer import READ, WRITE, Authorizer
from executor.sql.sqlite.worker.capture import SqliteCapture, changed_rows
from executor.sql.sqlite.worker.codec import batches, decode, encode
from executor.sql.sqlite.worker.restore import SqliteRestore
from executor.sql.sqlite.worker.tables import Obstacle, objects

_BATCH_ROWS = 500
_HEARTBEAT_SECONDS = 0.05
_OLDEST = (3, 31)


def _lenient(text: bytes) -> str:
    return text.decode(errors="replace")


class RequestHandler:
    """Its public methods are the requests. Reads have a connection of their own, opened read-only."""

    def __init__(self) -> None:
        self.stopping = False
        # When to free the file's locks, whatever the host does. It holds until `end`.
        self.deadline: float | None = None
        self._authorizers: dict[sqlite3.Connection, Authorizer] = {}
        self._connections: dict[str, sqlite3.Connection] = {}
        self._pending: Iterator[Any] | None = None
        self._capture: SqliteCapture | None = None
        self._without_orphans: set[str] = set()
        self._data_version = None
        self._settings: dict[str, str] = {}
        self._savepoints: list[Any] = []

    def _must_stop(self) -> bool:
        return self.stopping or (self.deadline is not None and time.monotonic() >= self.deadline)

    def expire_in(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def open(self, path: str, lock_seconds: float, writable: bool) -> None:
        if sqlite3.sqlite_version_info < _OLDEST:
            raise sqlite3.NotSupportedError(f"SQLite {sqlite3.sqlite_version} is older than 3.31")
        self._path, self._lock_seconds = path, lock_seconds
        # Only a writer can roll back what a crash has left in the journal.
        objects(self._use("rw" if writable and os.path.exists(f"{path}-journal") else "ro"))

    def _use(self, mode: str) -> sqlite3.Connection:
        if mode not in self._connections:
            address = f"file:{quote_path(os.fsencode(self._path))}?mode={mode}"
            connection = sqlite3.connect(address, timeout=self._lock_seconds, isolation_level=None, uri=True)
            connection.set_progress_handler(self._must_stop, 20_000)
            connection.execute("PRAGMA foreign_keys = ON")
            # Some builds would write zeros over capture's log, which is in a file that has no name.
            connection.execute("PRAGMA temp.secure_delete = OFF")
            self._authorizers[connection] = Authorizer(connection)
            self._connections[mode] = connection
        self._connection = self._connections[mode]
        return self._connection

    def use(self, settings: dict[str, str]) -> None:
        self._settings = settings

    def savepoint(self, seconds: float) -> int:
        self.expire_in(seconds)
        writer = self._use("rw")
        writer.execute(f"SAVEPOINT s{len(self._savepoints)}")
        self._savepoints.append(self._copy(self._capture))
        return len(self._savepoints) - 1

    def _copy(self, capture: Any) -> Any:
        return copy.deepcopy(capture, {id(self._connection): self._connection})

    def roll_back_to(self, savepoint: int) -> None:
        self._stop_pending()
        self._use("rw").execute(f"ROLLBACK TO s{savepoint}")
        del self._savepoints[savepoint + 1 :]
        self._capture = self._copy(self._savepoints[savepoint])

    def release(self, savepoint: int) -> None:
        self._use("rw").execute(f"RELEASE s{savepoint}")
        del self._savepoints[savepoint:]

    def reset(self) -> None:
        self._authorizers.clear()
        while self._connections:
            self._connections.popitem()[1].close()
        self._data_version = None

    def begin_read(self, seconds: float) -> None:
        self.expire_in(seconds)
        self._use("ro").execute("BEGIN")

    def begin_write(self, capturing: bool, seconds: float) -> None:
        self.expire_in(seconds)
        connection = self._use("rw")
        connection.execute(f"PRAGMA foreign_keys = {self._settings.get('foreign_keys', 'ON')}")
        connection.execute("BEGIN IMMEDIATE")
        self._savepoints = []
        (version,) = connection.execute("PRAGMA data_version").fetchone()
        if version != self._data_version:
            self._data_version, self._without_orphans = version, set()
        self._capture = SqliteCapture(connection, capturing, self._without_orphans)

    def _batches(self, text: str, values: list[Any], mode: str, is_row_write: bool) -> Iterator[Any]:
        connection = self._use("ro" if mode == READ and not self._capture else "rw")
        authorizer = self._authorizers[connection]
        try:
            around: Any = nullcontext()
            if self._capture and mode == WRITE:
                with authorizer.checking(mode):
                    connection.execute(
                        text if text[:7].lower() == "explain" else f"EXPLAIN {text}", values
                    ).close()
                around = self._capture.around(text, authorizer.written, is_row_write)
            with around, authorizer.checking(mode):
                connection.text_factory = _lenient
                cursor = connection.execute(text, values)
                try:
                    columns = [column[0] for column in cursor.description or ()]
                    yield from batches(cursor, lambda rows: encode([columns, rows]), _BATCH_ROWS)
                finally:
                    cursor.close()
                    connection.text_factory = str
            yield encode([columns, []])
        except sqlite3.DatabaseError as error:
            if authorizer.refused:
                raise sqlite3.DatabaseError(f"{error}: {authorizer.refused} is not allowed here") from error
            raise

    def execute(self, text: str, values: list[Any], mode: str, is_row_write: bool) -> bytes:
        """Batches of rows follow from `more`. The last one is empty."""
        self._pending = self._batches(text, values, mode, is_row_write)
        return self.more()

    def write_rows(self, statements: list[list[Any]]) -> None:
        for text, values in statements:
            if self._must_stop():
                raise sqlite3.OperationalError("interrupted")
            for _ in self._batches(text, values, WRITE, is_row_write=True):
                pass

    def chunks(self, table: str) -> bytes:
        assert self._capture
        self._pending = self._capture.chunks(table)
        return self.more()

    def more(self) -> bytes:
        assert self._pending
        return next(self._pending, b"")

    def counts(self) -> object:
        assert self._capture
        return self._capture.counts()

    def size(self, table: str, at_most: int) -> int:
        assert self._capture
        return self._capture.size(table, at_most)

    def manifest(self) -> object:
        assert self._capture
        if self._capture.gap:
            raise Obstacle(self._capture.gap)
        return self._capture.manifest()

    def _stop_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.close()  # type: ignore[attr-defined]

    def commit(self) -> None:
        self._stop_pending()
        if self._capture:
            self._capture.remove()
        self._connection.execute("COMMIT")

    def end(self) -> None:
        self.deadline = None
        self._stop_pending()
        self._capture = None
        for connection in self._connections.values():
            connection.text_factory = str
            if connection.in_transaction:
                self._data_version = None if connection is self._connections.get("rw") else self._data_version
                connection.execute("ROLLBACK")

    def begin_undo(self, manifest: dict[str, Any], strict: bool) -> None:
        """Must be followed by `reset`, which forgets these settings."""
        connection = self._use("rw")
        for statement in (
            "PRAGMA foreign_keys = OFF",
            "PRAGMA ignore_check_constraints = ON",
            "BEGIN IMMEDIATE",
        ):
            connection.execute(statement)
        self._restore = SqliteRestore(connection, manifest, strict)

    def take_out(self, table: str, chunk: bytes) -> None:
        self._restore.take_out(table, changed_rows(chunk)[1])

    def put_back(self, table: str, chunk: bytes) -> None:
        self._restore.put_back(table, changed_rows(chunk)[0])

    def finish_undo(self) -> None:
        self._restore.finish()

    def virtual_tables(self) -> list[str]:
        return [
            name for _, name, _, sql in objects(self._use("ro")) if sql.upper().startswith("CREATE VIRTUAL")
        ]

    def schema(self) -> list[Any]:
        run = self._use("ro").execute
        tables = []
        for kind, name, _, _ in sorted(objects(self._connection), key=lambda entry: entry[1]):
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
        value = getattr(_handler, name.decode())(*decode(arguments), *raw)
    except Obstacle as obstacle:
        return [b"obstacle", encode(obstacle.args)]
    except Exception as error:
        return [b"failed", (str(error) or type(error).__name__).encode(errors="replace")]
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
            request = _requests.get(timeout=left)
        except queue.Empty:
            _answer(b"end", encode(()))
            # What was meant for the transaction must not run outside it.
            while (request := _requests.get())[0] != b"end":
                _replies.put([b"failed", b"the transaction timed out"])
        _replies.put(_answer(*request))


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
