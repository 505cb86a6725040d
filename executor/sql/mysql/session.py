"""One connection. The server refuses a second statement in one text, since multi-statements are never enabled."""

import math
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import pymysql
from pymysql.constants import SERVER_STATUS
from pymysql.cursors import SSCursor

from executor.model.errors import DatabaseUnavailable
from executor.model.rows import Row
from executor.model.sql import Statement, StatementKind
from executor.sql.address import Address
from executor.sql.engine import ROW_WRITES, Cancelled, Contended, Deadline, Query, StatementFailed, TimedOut
from executor.sql.mysql.options import connection_options
from executor.sql.mysql.values import literal
from executor.sql.rows import Rows
from executor.sql.server import CONNECT_SECONDS, EnoughRows
from executor.util.forks import drop_on_fork, no_fork

_BATCH_ROWS = 500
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
# A deadlock, and a row that changed after MariaDB took its snapshot.
_CONTENDED = (1213, 1020)
_INTERRUPTED = "1317"
_LONGEST_SECONDS = 2_000_000
# Under these, a literal means the very value that was read from a column, however odd.
EXACT = {"time_zone": "'+00:00'", "sql_mode": "'ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO'"}


class Surplus(Enum):
    """What becomes of the rows of a result that nobody wants."""

    READ = auto()
    CANCEL = auto()
    DISCONNECT = auto()


class Written(NamedTuple):
    """What the server says of a statement. `first_id` is an auto-increment value that it stored, or 0."""

    rows: int
    first_id: int


def _matched(cursor: Any, statement: Statement) -> int:
    """The server's count leaves out the rows that stayed as they were, and only its message has them."""
    numbers = re.findall(rb"\d+", cursor._result.message or b"")
    if statement.kind is StatementKind.UPDATE and numbers:
        return int(numbers[0])
    return max(int(cursor.rowcount), statement.kind is StatementKind.UPSERT and not numbers)


def _with_margin(seconds: float) -> int:
    return int(min(seconds, _LONGEST_SECONDS)) + 2


class MysqlSession:
    def __init__(self, address: Address, lock_seconds: float) -> None:
        self._settings = settings = connection_options(address)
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
        self.deadline = Deadline(CONNECT_SECONDS)
        self.lock_seconds = lock_seconds
        # Another connection that works for the same call, and is stopped with this one.
        self.companion: MysqlSession | None = None
        ((version, modes, collation, self._id, folding, self.packet_bytes, *server),) = self.rows(
            "SELECT version(), @@sql_mode, @@collation_connection, connection_id(), @@lower_case_table_names, "
            "@@max_allowed_packet, @@hostname, @@port, @@server_id"
        )
        self.server, self.is_mariadb, self._folds_names = server, "MariaDB" in version, bool(folding)
        kept = ",".join(mode for mode in modes.split(",") if mode not in _OTHER_SYNTAX)
        usual = {"sql_mode": kept, "collation_connection": collation}
        usual |= dict.fromkeys(["character_set_client", "character_set_results"], "utf8mb4")
        self._usual = {name: f"'{value}'" for name, value in usual.items()}
        self.chosen: Mapping[str, str] = {}
        self._variables: dict[str, str] = {}
        self._idle_seconds: int | None = None
        self._set_variables()

    @cached_property
    def counts_cascades(self) -> bool:
        """Whether cascades show in the Handler counters, as they do where MySQL runs them outside InnoDB."""
        return self.rows("SHOW VARIABLES LIKE 'innodb_native_foreign_keys'") == [
            ("innodb_native_foreign_keys", "OFF")
        ]

    def fold(self, name: str) -> str:
        """A database's or a table's name, as the server compares it."""
        return name.lower() if self._folds_names else name

    def _set_variables(self) -> None:
        # The client's deadline comes first. The server's is for when the client has died or is paused.
        seconds, wait = _with_margin(self.deadline.seconds), math.ceil(self.lock_seconds)
        limits = {"innodb_lock_wait_timeout": wait, "lock_wait_timeout": wait}
        limits |= (
            {"max_statement_time": seconds} if self.is_mariadb else {"max_execution_time": seconds * 1000}
        )
        wanted = dict(self._usual)
        wanted |= {name: value for name, value in self.chosen.items() if value.upper() != "DEFAULT"}
        for name, limit in limits.items():
            value = wanted.get(name)
            if value is None:
                wanted[name] = str(limit)
            elif name.startswith("max_"):
                wanted[name] = f"least(coalesce(nullif({value}, 0), {limit}), {limit})"
            else:
                wanted[name] = f"least({value}, {limit})"
        if self._idle_seconds is not None:
            wanted["wait_timeout"] = str(self._idle_seconds)
            if self.is_mariadb:
                wanted["idle_transaction_timeout"] = str(self._idle_seconds)
        # MySQL's DEFAULT for foreign_key_checks is off.
        changes = {
            name: "DEFAULT" if name == "timestamp" else f"@@global.{name}"
            for name in self._variables
            if name not in wanted
        }
        changes |= {name: value for name, value in wanted.items() if self._variables.get(name) != value}
        if changes:
            self.rows("SET " + ", ".join(f"SESSION {name} = {value}" for name, value in changes.items()))
            self._variables = wanted

    def begin_call(self, deadline: Deadline) -> None:
        """Raises DatabaseUnavailable if the connection has been lost meanwhile."""
        self.deadline = deadline
        self.rows("DO 0")
        if self._idle_seconds is not None:
            self._idle_seconds = _with_margin(deadline.seconds)
        self._set_variables()

    def use(self, settings: Mapping[str, str]) -> None:
        before, self.chosen = self.chosen, dict(settings)
        try:
            self._set_variables()
        except StatementFailed:
            self.chosen = before
            raise

    @contextmanager
    def using(self, settings: Mapping[str, str]) -> Iterator[None]:
        """For a while, under these settings and none of the caller's."""
        before = self.chosen
        self.use(settings)
        try:
            yield
        finally:
            with suppress(DatabaseUnavailable):
                self.use(before)

    def limit_idling(self, seconds: float | None) -> None:
        """Have the server end the connection, and so free its locks, once it has been silent for longer."""
        self._idle_seconds = None if seconds is None else _with_margin(seconds)
        self._set_variables()

    @contextmanager
    def transaction(self, access: str, isolation: str = "REPEATABLE READ") -> Iterator[None]:
        """Rolled back on leaving, unless it was committed."""
        try:
            self.limit_idling(self.deadline.seconds)
            # The session's setting also stops DDL, which the transaction's alone does not.
            self.rows(f"SET SESSION TRANSACTION {access}, ISOLATION LEVEL {isolation}")
            # InnoDB joins at once: a rollback to a savepoint from before that would drop its snapshot.
            self.rows(f"START TRANSACTION {access}, WITH CONSISTENT SNAPSHOT")
            yield
        finally:
            with suppress(DatabaseUnavailable):
                self.rows("ROLLBACK")
                self.limit_idling(None)

    def in_transaction(self) -> bool:
        """An error does not say whether it took the whole transaction with it, so the server is asked."""
        self.rows("DO 0")
        return bool(self._connection.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS)  # type: ignore[attr-defined]

    def commit(self) -> None:
        self.rows("COMMIT")

    def close(self) -> None:
        self.open = False
        with suppress(pymysql.Error):
            self._connection.close()
        if self.companion:
            self.companion.close()

    def kill(self, what: str = "CONNECTION") -> None:
        """End the connection from a second one, which also rolls back and frees its locks."""
        if os.getpid() != self._owner:
            return
        with (
            suppress(pymysql.Error, OSError),
            pymysql.connect(**self._settings, read_timeout=CONNECT_SECONDS) as other,
        ):
            other.cursor().execute(f"KILL {what} {self._id}")
        if self.companion and what == "CONNECTION":
            self.companion.kill()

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
            failure = Contended if code in _CONTENDED else StatementFailed
            raise failure(str(error.args[-1]), str(code)) from None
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

    def select_exactly(self, rest: str) -> Iterator[Row]:
        """The rows of `SELECT rest`, whose literals no setting may bend."""
        pairs = [f"{name} = {value}" for name, value in EXACT.items()]
        if self.is_mariadb:
            return self.each(f"SET STATEMENT {', '.join(pairs)} FOR SELECT {rest}")
        return self.each(f"SELECT /*+ {' '.join(f'SET_VAR({pair})' for pair in pairs)} */ {rest}")

    def write(self, text: str) -> int:
        """SQL of our own, and the number of rows that it changed."""
        with self._cursor() as cursor:
            cursor.execute(text)
            return int(cursor.rowcount)

    def run(self, query: Query, rows: Rows, when_enough: Surplus = Surplus.READ) -> Written:
        """An agent's statement."""
        text = query.text
        if query.values:
            text = self._prepare(text, query.values)
        written, wanted = Written(0, 0), True
        try:
            with suppress(EnoughRows), self._cursor() as cursor:
                cursor.execute(text)
                written, returned = Written(int(cursor.rowcount), cursor.lastrowid or 0), 0
                matched = _matched(cursor, query.statement)
                if cursor.description:
                    names, types, *_ = zip(*cursor.description, strict=True)
                    rows.start(names, types)
                    while (batch := cursor.fetchmany(_BATCH_ROWS)) or not returned:
                        returned += len(batch)
                        if wanted and not (wanted := rows.add(list(batch))):
                            self._stop_sending(when_enough)
                        if not batch:
                            break
                    written, matched = Written(returned, 0), returned
                if query.statement.kind in ROW_WRITES:
                    rows.count_write(matched, written.first_id)
        except StatementFailed as failure:
            if wanted or when_enough is not Surplus.CANCEL or failure.code != _INTERRUPTED:
                raise
        if query.values and self.open:
            self.rows("DEALLOCATE PREPARE executor")
            self.rows(
                "SET " + ", ".join(f"@executor{number} = NULL" for number in range(len(query.values) + 1))
            )
        return written

    def _stop_sending(self, how: Surplus) -> None:
        if how is Surplus.DISCONNECT:
            raise EnoughRows
        if how is Surplus.CANCEL:
            self.kill("QUERY")

    def _prepare(self, text: str, values: Sequence[object]) -> str:
        """The driver would splice values into the text, so the server's own prepared statements bind them."""
        variables = {f"@executor{number}": literal(value) for number, value in enumerate([text, *values])}
        self.rows("SET " + ", ".join(f"{name} = {value}" for name, value in variables.items()))
        self.rows("PREPARE executor FROM @executor0")
        return f"EXECUTE executor USING {', '.join(list(variables)[1:])}"
