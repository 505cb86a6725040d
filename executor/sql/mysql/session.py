"""One connection. The server refuses a second statement in one text, since multi-statements are never enabled."""

import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

import pymysql
from pymysql.cursors import SSCursor

from executor.model.errors import DatabaseUnavailable, InputError
from executor.model.rows import Row
from executor.sql.address import Address
from executor.sql.engine import Cancelled, Deadline, Query, Rows, StatementFailed, TimedOut
from executor.sql.server import CONNECT_SECONDS, EnoughRows
from executor.util.forks import drop_on_fork, no_fork

_BATCH_ROWS = 500
_TEXT_OPTIONS = ("unix_socket", "ssl_ca", "ssl_cert", "ssl_key")
_FLAG_OPTIONS = ("ssl_verify_cert", "ssl_verify_identity", "ssl_disabled")
# Under these, the server would read quotes and keywords otherwise than the classifier did.
_OTHER_SYNTAX = {
    "NO_BACKSLASH_ESCAPES",
    "ANSI_QUOTES",
    "ANSI",
    "ORACLE",
    "MSSQL",
    "DB2",
    "MAXDB",
    "POSTGRESQL",
}
_CLIENT_ERRORS = range(2000, 3000)
_KILLED = (1927, 1053, 4031)


def quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _literal(value: object) -> str:
    """Text travels as hexadecimal, so that no escaping can be wrong."""
    if value is None:
        return "NULL"
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.17e}"
    if isinstance(value, Decimal) and value.is_finite():
        return format(value, "f")
    if isinstance(value, bytes | bytearray | memoryview):
        return f"_binary X'{value.hex()}'"
    if isinstance(value, str | date | time | timedelta | UUID):
        with suppress(UnicodeEncodeError):
            return f"_utf8mb4 X'{str(value).encode().hex()}'"
    raise InputError(f"MySQL cannot store this parameter of type {type(value).__name__}.")


def _settings(address: Address) -> dict[str, Any]:
    if unknown := address.options.keys() - {*_TEXT_OPTIONS, *_FLAG_OPTIONS, "charset"}:
        known = ", ".join(_TEXT_OPTIONS + _FLAG_OPTIONS)
        raise InputError(f"the URL has the option {min(unknown)}. MySQL's are {known}.")
    if not address.database:
        raise InputError("a MySQL URL must end in the database's name.")
    server = urlsplit(f"//{address.hosts}")
    try:
        port = server.port or 3306
    except ValueError:
        raise InputError("the URL's port is not a number.") from None
    options = address.options
    return {
        **{name: options[name] for name in _TEXT_OPTIONS if name in options},
        **{name: options[name].lower() in ("1", "true", "yes") for name in _FLAG_OPTIONS if name in options},
        "host": server.hostname or "localhost",
        "port": port,
        "user": address.user or None,
        "password": (address.secrets.get("password") or os.environ.get("MYSQL_PWD", "")).encode(),
        "database": address.database,
        "charset": "utf8mb4",
        "connect_timeout": CONNECT_SECONDS,
        "autocommit": True,
    }


class MysqlSession:
    def __init__(self, address: Address, lock_seconds: float) -> None:
        self._settings = settings = _settings(address)
        self.place = (
            f"mysql {settings.get('unix_socket') or settings['host']} {settings['port']} {address.database}"
        )
        try:
            with no_fork:
                self._connection = pymysql.connect(**settings)
                drop_on_fork(self._connection._sock)  # type: ignore[attr-defined]
        except (pymysql.Error, OSError, RuntimeError) as error:
            message = address.scrub(str(error.args[-1]))
            raise DatabaseUnavailable(f"cannot connect to {address.url}: {message}") from None
        self._owner = os.getpid()
        self.open = True
        self._in_use: dict[str, str] = {}
        self.deadline = Deadline(CONNECT_SECONDS)
        ((version, modes, self._id),) = self.rows("SELECT version(), @@sql_mode, connection_id()")
        self.is_mariadb = "MariaDB" in version
        kept = ",".join(mode for mode in modes.split(",") if mode not in _OTHER_SYNTAX)
        wait = math.ceil(lock_seconds)
        self.rows(
            "SET sql_mode = %s, innodb_lock_wait_timeout = %s, lock_wait_timeout = %s", kept, wait, wait
        )
        self.rows("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")

    def use(self, settings: Mapping[str, str]) -> None:
        if settings != self._in_use:
            changes = {**dict.fromkeys(self._in_use, "DEFAULT"), **settings}
            self.rows("SET " + ", ".join(f"SESSION {name} = {value}" for name, value in changes.items()))
            self._in_use = dict(settings)

    def close(self) -> None:
        self.open = False
        with suppress(pymysql.Error):
            self._connection.close()

    def kill(self) -> None:
        """End the connection from a second one, which also rolls back and frees its locks."""
        if os.getpid() != self._owner:
            return
        with (
            suppress(pymysql.Error, OSError),
            pymysql.connect(**self._settings, read_timeout=CONNECT_SECONDS) as other,
        ):
            other.cursor().execute(f"KILL {self._id}")

    @contextmanager
    def within_deadline(self) -> Iterator[None]:
        """The driver blocks, so another thread keeps the time."""
        finished, finish = os.pipe()
        reasons: list[Exception] = []

        def keep_time() -> None:
            try:
                self.deadline.wait(finished)
            except (TimedOut, Cancelled) as reason:
                reasons.append(reason)
                self.kill()

        thread = threading.Thread(target=keep_time, daemon=True)
        thread.start()
        try:
            yield
        except (StatementFailed, DatabaseUnavailable):
            if not reasons:
                # If this process was paused, the server's own limit came first.
                self.deadline.check()
                raise
        finally:
            # Closing it would say nothing while a forked child has a copy.
            if os.getpid() == self._owner:
                os.write(finish, b"x")
            thread.join()
            os.close(finish)
            os.close(finished)
            if reasons:
                self.close()
        if reasons:
            raise reasons[0]

    @contextmanager
    def _cursor(self) -> Iterator[SSCursor]:
        if not self.open:
            raise DatabaseUnavailable("the connection to MySQL is closed")
        cursor = self._connection.cursor(SSCursor)
        try:
            yield cursor
            cursor.close()
        except pymysql.Error as error:
            code = error.args[0] if error.args else 0
            if not code or code in _CLIENT_ERRORS or code in _KILLED:
                self._abandon(cursor)
                raise DatabaseUnavailable(f"contact with MySQL was lost: {error.args[-1]}") from None
            raise StatementFailed(str(error.args[-1]), str(code)) from None
        except BaseException:
            self.kill()
            self._abandon(cursor)
            raise

    def _abandon(self, cursor: Any) -> None:
        # The driver would otherwise read the rest of the result when it is collected.
        if result := getattr(self._connection, "_result", None):
            result.unbuffered_active = False
        cursor.connection = None
        self.close()

    def each(self, text: str, *values: object) -> Iterator[Row]:
        """SQL of our own. `values` are names from the catalogue, and settings."""
        with self._cursor() as cursor:
            cursor.execute(text, values or None)
            while rows := cursor.fetchmany(_BATCH_ROWS):
                yield from rows

    def rows(self, text: str, *values: object) -> list[Row]:
        return list(self.each(text, *values))

    def run(self, query: Query, rows: Rows, *, to_the_end: bool) -> int:
        """An agent's statement, and the number of rows that the server says it wrote."""
        text = query.text
        if query.values:
            text = self._prepare(text, query.values)
        with suppress(EnoughRows), self._cursor() as cursor:
            cursor.execute(text)
            affected, returned, wanted = cursor.rowcount, 0, True
            if cursor.description:
                rows.start(tuple(column[0] for column in cursor.description))
                while (batch := cursor.fetchmany(_BATCH_ROWS)) or not returned:
                    wanted = wanted and rows.add(list(batch))
                    returned += len(batch)
                    if not (wanted or to_the_end):
                        raise EnoughRows
                    if not batch:
                        break
                affected = returned
        if query.values and self.open:
            self.rows("DEALLOCATE PREPARE executor")
            self.rows(
                "SET " + ", ".join(f"@executor{number} = NULL" for number in range(len(query.values) + 1))
            )
        return int(affected)

    def _prepare(self, text: str, values: Sequence[object]) -> str:
        """The driver would splice values into the text, so the server's own prepared statements bind them."""
        variables = {f"@executor{number}": _literal(value) for number, value in enumerate([text, *values])}
        self.rows("SET " + ", ".join(f"{name} = {literal}" for name, literal in variables.items()))
        self.rows("PREPARE executor FROM @executor0")
        return f"EXECUTE executor USING {', '.join(list(variables)[1:])}"
