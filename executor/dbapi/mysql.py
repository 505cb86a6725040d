"""A connection that behaves as PyMySQL's does."""

import re
import time
from collections.abc import Callable
from datetime import date, timedelta
from datetime import time as time_of_day
from decimal import Decimal
from typing import Any

import pymysql
from pymysql.constants import FIELD_TYPE

from executor.dbapi import types
from executor.dbapi.batches import Batch
from executor.dbapi.connection import CommitListener, looks_like_a_read, only_sets
from executor.dbapi.cursor import Executed
from executor.dbapi.errors import Error, ProgrammingError, also_native
from executor.dbapi.placeholders import adapted, has_format_style, replace_formats
from executor.dbapi.server import ServerConnection, only_reads
from executor.model.rows import SqlResult
from executor.sql.database import Database
from executor.sql.parameters import Parameters
from executor.sql.script import RunnableScript

_PLAIN = (type(None), int, float, bytes, Decimal, date, time_of_day, timedelta)
# A snapshot is given up a little before the executor would end its transaction.
_SHARE_OF_IDLE_LIMIT = 0.9
_SETS_AUTOCOMMIT = re.compile(
    r"\s*set\s+(?:session\s+|@@session\.|@@)?autocommit\s*=\s*(?:(1|on|true)|0|off|false)[\s;]*",
    re.IGNORECASE,
)


def _codes(names: str) -> tuple[int, ...]:
    return tuple(getattr(FIELD_TYPE, name) for name in names.split())


def _parameter(value: object) -> object:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, dict):
        raise ProgrammingError("a dict cannot be a parameter. For JSON, pass json.dumps() of it.")
    return value if isinstance(value, _PLAIN) else str(value)


class _Switch(int):
    """PyMySQL's `autocommit` is a method, and other drivers' is an attribute. This serves as both."""

    set: Callable[[bool], None]

    def __call__(self, value: bool) -> None:
        self.set(bool(value))


class MysqlConnection(ServerConnection):
    _DRIVER = pymysql
    _TYPES = types.type_codes(
        {
            types.STRING: _codes("ENUM STRING VAR_STRING VARCHAR"),
            types.BINARY: _codes("BLOB LONG_BLOB MEDIUM_BLOB TINY_BLOB"),
            types.NUMBER: _codes("DECIMAL NEWDECIMAL DOUBLE FLOAT INT24 LONG LONGLONG SHORT TINY YEAR"),
            types.DATETIME: _codes("DATE NEWDATE TIME DATETIME TIMESTAMP"),
        }
    )
    _default_level = "REPEATABLE READ"

    def __init__(self, database: Database, on_commit: CommitListener | None, idle_seconds: float) -> None:
        super().__init__(database, on_commit)
        self._idle_seconds = idle_seconds * _SHARE_OF_IDLE_LIMIT
        # Set while the open transaction is only the snapshot of its reads.
        self._last_read_at: float | None = None

    def __exit__(self, kind: object, *_: object) -> None:
        self.close()

    @property
    def autocommit(self) -> Any:
        """Assign it, or call it as in PyMySQL."""
        switch = _Switch(self._autocommit)
        switch.set = self._set_autocommit
        return switch

    @autocommit.setter
    def autocommit(self, value: bool) -> None:
        self._set_autocommit(bool(value))

    def get_autocommit(self) -> bool:
        """As in PyMySQL."""
        return self._autocommit

    def begin(self) -> None:
        """As in PyMySQL."""
        self._send(["BEGIN"])

    def commit(self) -> None:
        with self._using():
            self._end_snapshot()
            super().commit()

    def _end_snapshot(self) -> None:
        if self._last_read_at is not None and self.in_transaction:
            self.rollback()

    def _require_no_transaction(self, doing: str) -> None:
        self._end_snapshot()
        super()._require_no_transaction(doing)

    def _block_is_nested(self) -> bool:
        self._end_snapshot()
        return self.in_transaction

    def _run(self, call: Batch) -> Executed:
        try:
            return super()._run(call)
        except BaseException as error:
            if not isinstance(error, Error):
                # It may have written before Ctrl-C came.
                self._last_read_at = None
            raise

    def _in_its_place(self, call: Batch) -> Executed:
        if switch := _SETS_AUTOCOMMIT.fullmatch(call.sql):
            self._set_autocommit(bool(switch[1]))
            return Executed()
        return super()._in_its_place(call)

    def _begin_again(self, script: RunnableScript) -> bool:
        self.commit()
        return True

    def _before(self, script: RunnableScript) -> None:
        if script.alone and not script.forbidden:
            self.commit()
        else:
            self._end_stale_snapshot()

    def _end_stale_snapshot(self) -> None:
        """Below SERIALIZABLE no write depends on a snapshot, so a new one does for a session that was idle."""
        is_stale = (
            self._last_read_at is not None and time.monotonic() - self._last_read_at > self._idle_seconds
        )
        if is_stale and self.isolation_level != "SERIALIZABLE":
            self._end_snapshot()

    def _needs_transaction(self, script: RunnableScript, call: Batch) -> bool:
        return not script.alone and super()._needs_transaction(script, call)

    def _after(self, script: RunnableScript, result: SqlResult) -> None:
        is_read = looks_like_a_read(script) and only_reads(result.plan)
        is_snapshot = self._last_read_at is not None or script.opens
        is_still_one = self.in_transaction and is_snapshot and (is_read or only_sets(script))
        self._last_read_at = time.monotonic() if is_still_one and not self._autocommit else None

    def _checked(self, parameters: Any) -> Parameters:
        """PyMySQL takes a lone value for a list of one."""
        return super()._checked([parameters] if isinstance(parameters, (str, *_PLAIN)) else parameters)

    def _translate(self, sql: str, parameters: Parameters) -> Batch:
        if not has_format_style(sql, "mysql"):
            return Batch(sql, adapted(sql, parameters, _parameter))
        values: list[object] = []

        def place(key: str | int, value: object) -> str:
            if isinstance(value, set | frozenset):
                # In the same order each time, for the sake of an approval.
                value = sorted(value, key=repr)
            if isinstance(value, list | tuple):
                return "(" + ", ".join(place(key, item) for item in value) + ")"
            values.append(_parameter(value))
            return "?"

        return Batch(replace_formats(sql, parameters, place), values)

    def _engine_error(self, code: str, message: str) -> Error:
        native = pymysql.err.error_map.get(int(code), pymysql.OperationalError)
        return also_native(native)(int(code), message)
