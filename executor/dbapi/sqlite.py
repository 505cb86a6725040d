"""A connection that behaves as sqlite3's does."""

import math
import re
import sqlite3
from contextlib import closing
from decimal import Decimal
from functools import lru_cache
from typing import NoReturn
from uuid import UUID

from executor.dbapi.batches import Batch
from executor.dbapi.connection import CommitListener, Connection, looks_like_a_read
from executor.dbapi.cursor import Cursor, Executed, RowFactory
from executor.dbapi.errors import DataError, Error, NotSupportedError, ProgrammingError, also_native
from executor.dbapi.placeholders import adapted
from executor.model.rows import SqlResult
from executor.model.sql import StatementKind
from executor.sql.database import Database
from executor.sql.engine import ROW_WRITES
from executor.sql.parameters import Parameters
from executor.sql.script import RunnableScript

_MODES = ("", "DEFERRED", "IMMEDIATE", "EXCLUSIVE")
# These only trade safety or memory for speed, which the executor decides for its own connection.
_TUNES = re.compile(
    r"\s*pragma\s+(cache_spill|journal_size_limit|mmap_size|synchronous|temp_store|threads|wal_autocheckpoint)"
    r"\s*=\s*(-?\w+|'\w+')[\s;]*",
    re.IGNORECASE,
)
_SETS_JOURNAL = re.compile(r"\s*pragma\s+journal_mode\s*=\s*['\"]?(\w+)['\"]?[\s;]*", re.IGNORECASE)


def _parameter(value: object) -> object:
    """What the engine would refuse is refused here, where it does not end the transaction."""
    value = sqlite3.adapt(value, sqlite3.PrepareProtocol, value)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise DataError("SQLite cannot store an integer of more than 64 bits. Pass it as text.")
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Decimal | UUID):
        return str(value)
    raise ProgrammingError(f"SQLite cannot store a parameter of type {type(value).__name__}.")


@lru_cache(64)
def _cursor_with_columns(names: tuple[str, ...]) -> sqlite3.Cursor:
    """`sqlite3.Row` takes its names only from a real cursor."""
    quoted = (name.replace('"', '""') for name in names)
    with closing(sqlite3.connect(":memory:")) as blank:
        return blank.execute("SELECT " + ", ".join(f'NULL AS "{name}"' for name in quoted) + " WHERE 0")


class SqliteConnection(Connection):
    _DRIVER = sqlite3
    _COUNTS_READS = False

    def __init__(self, database: Database, on_commit: CommitListener | None, transactional_ddl: bool) -> None:
        super().__init__(database, on_commit)
        self._transactional_ddl = transactional_ddl
        self.read_uncommitted = False
        """Has no effect, as in SQLite itself where no cache is shared."""
        self._mode = ""
        # The open savepoints, where the first of them began the transaction. Releasing that one commits.
        self._nested: list[str] = []
        # As in sqlite3. With them on, rebuilding a table would delete its children's rows.
        self._run(Batch("PRAGMA foreign_keys = OFF", ()))

    @property
    def isolation_level(self) -> str | None:
        """As in sqlite3: None is autocommit. Every transaction is serializable."""
        return None if self._autocommit else self._mode

    @isolation_level.setter
    def isolation_level(self, level: str | None) -> None:
        if level is not None and str(level).upper() not in _MODES:
            raise ProgrammingError(f"the isolation level must be None or one of {_MODES}, not {level!r}.")
        self._set_autocommit(level is None)
        self._mode = (level or "").upper()

    def create_function(self, name: str, *_: object, **__: object) -> NoReturn:
        """Raises NotSupportedError."""
        raise NotSupportedError(f"SQLite runs in a sandbox, from which it cannot call Python's {name}.")

    create_aggregate = create_collation = create_window_function = create_function

    def _in_its_place(self, call: Batch) -> Executed:
        """Programs send these on each connect, and should not be asked about each time."""
        if _TUNES.fullmatch(call.sql):
            return Executed()
        if wanted := _SETS_JOURNAL.fullmatch(call.sql):
            now = super()._in_its_place(Batch("PRAGMA journal_mode", ()))
            if now.sets[0].rows == [(wanted[1].lower(),)]:
                return now
        return super()._in_its_place(call)

    def _begin_again(self, script: RunnableScript) -> bool:
        raise also_native(sqlite3.OperationalError)("cannot start a transaction within a transaction")

    def _before(self, script: RunnableScript) -> None:
        if self.in_transaction:
            return
        self._nested = []
        starts = [statement.command for statement in script.statements] == [
            "SAVEPOINT"
        ] and not script.has_begin
        if starts and (self._autocommit or not self._transactional_ddl):
            self._run(Batch("BEGIN", ()))
            self._nested = [""]

    def _after(self, script: RunnableScript, result: SqlResult) -> None:
        for statement in script.statements if self._nested else ():
            if statement.command == "SAVEPOINT":
                self._nested.append(statement.savepoint)
            elif statement.savepoint:
                after = len(self._nested) - self._nested[::-1].index(statement.savepoint)
                del self._nested[after - (statement.command != "ROLLBACK TO") :]
        if script.statements and self._nested == [""]:
            self._nested = []
            self.commit()

    def _needs_transaction(self, script: RunnableScript, call: Batch) -> bool:
        if self._transactional_ddl:
            return not (script.alone or looks_like_a_read(script))
        return any(
            each.kind in ROW_WRITES or each.kind is StatementKind.TRANSACTION or each.settings
            for each in script.statements
        )

    def _translate(self, sql: str, parameters: Parameters) -> Batch:
        return Batch(sql, adapted(sql, parameters, _parameter))

    def _cursor_for(self, factory: RowFactory, cursor: Cursor) -> object:
        if isinstance(factory, type) and issubclass(factory, sqlite3.Row):
            return _cursor_with_columns(tuple(column.name for column in cursor.description or ()))
        return cursor

    def _engine_error(self, code: str, message: str) -> Error:
        return also_native(getattr(sqlite3, code, sqlite3.DatabaseError))(message)
