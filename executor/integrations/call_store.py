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
from executor.secrets.redaction import Redactor, secrets_in_environment
from executor.util.clock import DAY, Ages, Moment, moment
from executor.util.forks import before_fork, no_fork
from executor.util.locks import locked
from executor.util.paths import state_home

_FORMAT_VERSION = 1
# After this long an entry's value is dropped. Its key stays, so that the call is never taken for a new one.
_KEPT_SECONDS = 7 * DAY
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS calls (key TEXT PRIMARY KEY, time REAL, value TEXT);
CREATE INDEX IF NOT EXISTS kept ON calls (time) WHERE value IS NOT NULL;
-- When each value that is still kept was put, oldest first.
CREATE TABLE IF NOT EXISTS moments (key TEXT PRIMARY KEY, boot TEXT, uptime REAL);
"""

_connected: "weakref.WeakSet[CallStore]" = weakref.WeakSet()


def _disconnect_all() -> None:
    """SQLite forbids a child to use a connection of its parent's, or even to close it."""
    for store in list(_connected):
        store._disconnect()


before_fork(_disconnect_all)


def _drop_old_values(database: sqlite3.Connection) -> None:
    ages = Ages()
    oldest = "SELECT key, boot, uptime, time FROM moments LEFT JOIN calls USING (key) ORDER BY moments.rowid LIMIT 1"
    while row := database.execute(oldest).fetchone():
        key, boot, uptime, date = row
        # With no date, the call was released and has no value.
        if date is not None and ages.at_least(Moment(boot, uptime), date) <= _KEPT_SECONDS:
            return
        database.execute("UPDATE calls SET value = NULL WHERE key = ?", [key])
        database.execute("DELETE FROM moments WHERE key = ?", [key])


class CallStore:
    """Keys and values are whatever JSON can hold. Secrets in a value are masked."""

    def __init__(self) -> None:
        self._path = os.path.join(state_home(), f"tool-calls-v{_FORMAT_VERSION}.db")
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._close: Callable[[], object] = lambda: None
        self._all_have_moments = False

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
        name, text = digest(key), json.dumps(Redactor(secrets_in_environment()).value(value))
        with self._connection() as database, database:
            database.execute("BEGIN IMMEDIATE")
            if not self._all_have_moments:
                # A stored value with only a date is aged from now on.
                database.execute(
                    "INSERT OR IGNORE INTO moments SELECT key, ?, ? FROM calls WHERE value IS NOT NULL",
                    moment(),
                )
            database.execute("INSERT OR REPLACE INTO calls VALUES (?, ?, ?)", [name, time.time(), text])
            database.execute("INSERT OR REPLACE INTO moments VALUES (?, ?, ?)", [name, *moment()])
            _drop_old_values(database)
        self._all_have_moments = True

    def has(self, key: object) -> bool:
        """Also once its value has been dropped."""
        with self._connection() as database:
            return bool(database.execute("SELECT 1 FROM calls WHERE key = ?", [digest(key)]).fetchall())

    def get(self, key: object) -> Any:
        with self._connection() as database:
            rows = database.execute("SELECT value FROM calls WHERE key = ?", [digest(key)]).fetchall()
        return json.loads(rows[0][0]) if rows and rows[0][0] else None
