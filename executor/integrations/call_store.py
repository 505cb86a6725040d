"""What is known of each tool call, for frameworks that pause a run and resume it, perhaps in another process."""

import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from executor import ExecutorError
from executor.model.governance import digest
from executor.util.forks import before_fork, no_fork
from executor.util.locks import locked
from executor.util.paths import state_home

_FORMAT_VERSION = 1
# After this long an entry's value is dropped. Its key stays, so that the call is never taken for a new one.
_KEPT_SECONDS = 7 * 86400
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS calls (key TEXT PRIMARY KEY, time REAL, value TEXT);
CREATE INDEX IF NOT EXISTS kept ON calls (time) WHERE value IS NOT NULL;
"""

_connected: "weakref.WeakSet[CallStore]" = weakref.WeakSet()


def _disconnect_all() -> None:
    """SQLite forbids a child to use a connection of its parent's, or even to close it."""
    for store in list(_connected):
        store._disconnect()


before_fork(_disconnect_all)


class CallStore:
    """Keys and values are whatever JSON can hold."""

    def __init__(self) -> None:
        self._path = os.path.join(state_home(), f"tool-calls-v{_FORMAT_VERSION}.db")
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._close: Callable[[], object] = lambda: None

    def _open(self) -> sqlite3.Connection:
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        # SQLite does not wait for another connection that is switching to WAL.
        with locked(f"{self._path}.lock"):
            if not os.path.exists(self._path):
                os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))
            database = sqlite3.connect(self._path, timeout=30, isolation_level=None, check_same_thread=False)
            self._close = weakref.finalize(self, database.close)
            _connected.add(self)
            database.executescript(_SCHEMA)
        return database

    def _disconnect(self) -> None:
        self._database = None
        self._close()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with no_fork, self._lock:
                self._database = self._database or self._open()
                yield self._database
        except (sqlite3.Error, OSError) as error:
            raise ExecutorError(
                f"the record of tool calls, {self._path}, cannot be used: {error}. "
                "Free some space if the disk is full. Otherwise restore its permissions, or delete it."
            ) from error

    def claim(self, key: object) -> bool:
        """True for exactly one caller, until it is released."""
        with self._connection() as database:
            return bool(
                database.execute("INSERT OR IGNORE INTO calls (key) VALUES (?)", [digest(key)]).rowcount
            )

    def release(self, key: object) -> None:
        with self._connection() as database:
            database.execute("DELETE FROM calls WHERE key = ?", [digest(key)])

    def put(self, key: object, value: object) -> None:
        now = time.time()
        with self._connection() as database:
            database.execute(
                "INSERT OR REPLACE INTO calls VALUES (?, ?, ?)", [digest(key), now, json.dumps(value)]
            )
            database.execute(
                "UPDATE calls SET value = NULL WHERE value IS NOT NULL AND time < ?", [now - _KEPT_SECONDS]
            )

    def get(self, key: object) -> Any:
        with self._connection() as database:
            rows = database.execute("SELECT value FROM calls WHERE key = ?", [digest(key)]).fetchall()
        return json.loads(rows[0][0]) if rows and rows[0][0] else None
