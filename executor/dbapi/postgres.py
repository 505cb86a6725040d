"""A connection that behaves as psycopg's does."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import date, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Any
from uuid import UUID

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.sql import Composable
from psycopg.types.json import Json, Jsonb
from psycopg.types.multirange import Multirange
from psycopg.types.range import Range

from executor.dbapi import types
from executor.dbapi.batches import Batch
from executor.dbapi.connection import CommitListener
from executor.dbapi.errors import Error, ProgrammingError, also_native
from executor.dbapi.placeholders import adapted, has_format_style, replace_formats
from executor.dbapi.server import ServerConnection
from executor.model.intervals import Interval
from executor.model.json_values import JsonNull, JsonValue, dump_json
from executor.model.rows import Row
from executor.sql.database import Database
from executor.sql.parameters import Parameters
from executor.sql.script import RunnableScript

Converter = Callable[[Any], object]
_PLAIN = (
    *(type(None), int, float, str, bytes, Decimal, date, time, timedelta, Interval, UUID, JsonNull, Range),
    *(IPv4Address, IPv4Network, IPv6Address, IPv6Network),
)


def _oids(names: str) -> tuple[int, ...]:
    return tuple(psycopg.postgres.types[name].oid for name in names.split())


class _JsonText(Json):
    """psycopg's own wrapper prints only the start of its value, and an approval is bound to what is printed."""

    def __str__(self) -> str:
        return str(self.obj)


class _JsonbText(Jsonb):
    __str__ = _JsonText.__str__


def _dump(value: object) -> str | None:
    """With the dumper that the program has registered, if any."""
    try:
        data = Transformer().get_dumper(value, PyFormat.TEXT).dump(value)
    except (psycopg.Error, TypeError, ValueError) as error:
        raise ProgrammingError(f"a parameter cannot be sent to PostgreSQL: {error}") from error
    return None if data is None else bytes(data).decode()


def _parameter(value: object) -> object:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Json | Jsonb):
        return (_JsonbText if isinstance(value, Jsonb) else _JsonText)(_dump(value), str)
    if isinstance(value, psycopg.Binary):
        return bytes(value.obj)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, dict | JsonValue | Multirange):
        return deepcopy(value)
    return list(map(_parameter, value)) if isinstance(value, list) else _dump(value)


def _timedelta(value: Interval | timedelta) -> timedelta | Interval:
    """psycopg takes a year for 365 days, and a month for 30."""
    if isinstance(value, Interval):
        years = int(value.months / 12)
        with suppress(OverflowError):
            return timedelta(
                value.days + 365 * years + 30 * (value.months - 12 * years), 0, value.microseconds
            )
        return value
    return timedelta(value.days, value.seconds, value.microseconds)


def _of_array(convert: Converter) -> Converter:
    def element(item: object) -> object:
        is_nested = isinstance(item, list) and not isinstance(item, JsonValue)
        return None if item is None else array(item) if is_nested else convert(item)

    def array(items: Any) -> object:
        return list(map(element, items)) if isinstance(items, list) else items

    return array


class PostgresConnection(ServerConnection):
    _DRIVER = psycopg
    _TYPES = types.type_codes(
        {
            types.STRING: _oids("text varchar bpchar name"),
            types.BINARY: _oids("bytea"),
            types.NUMBER: _oids("int2 int4 int8 float4 float8 numeric"),
            types.DATETIME: _oids("date time timetz timestamp timestamptz interval"),
            types.ROWID: _oids("oid"),
        }
    )
    _IS_LENIENT = False
    _FETCH_NEEDS_ROWS = True
    _default_level = "READ COMMITTED"

    def __init__(self, database: Database, on_commit: CommitListener | None) -> None:
        super().__init__(database, on_commit)
        # psycopg would be inside a transaction, though only reads have come.
        self._has_begun = False
        self._converters: dict[int, Converter] = {}
        self.set_json_loads(json.loads)
        self.set_converter("interval", _timedelta)
        level = self._run(Batch("SHOW default_transaction_isolation", ())).sets[0].rows[0][0]
        self.isolation_level = level
        self._default_level = self.isolation_level

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if not self.closed:
                super().__exit__(kind)
        finally:
            self.close()

    def set_converter(self, type_name: str, convert: Converter) -> None:
        """Pass each value of this built-in type through `convert`, in arrays too."""
        info = psycopg.postgres.types[type_name]
        self._converters |= {info.oid: convert, info.array_oid: _of_array(convert)}

    def set_json_loads(self, loads: Callable[[str], object]) -> None:
        """Read `json` and `jsonb` with this in place of `json.loads`."""

        def convert(value: object) -> object:
            if isinstance(value, JsonValue):
                return loads(value.text)
            # A plain str is JSON's own text, which the engine could not load exactly.
            return loads(value if isinstance(value, str) else dump_json(value))

        for name in ("json", "jsonb"):
            self.set_converter(name, convert)

    def commit(self) -> None:
        self._has_begun = False
        super().commit()

    def rollback(self) -> None:
        self._has_begun = False
        super().rollback()

    def _needs_transaction(self, script: RunnableScript, call: Batch) -> bool:
        self._has_begun = True
        return super()._needs_transaction(script, call)

    def _block_is_nested(self) -> bool:
        return self.in_transaction or (self._has_begun and not self._autocommit)

    def _begin_again(self, script: RunnableScript) -> bool:
        """A plain one does nothing. One with modes is sent, to be refused."""
        return bool(script.statements)

    def _set_autocommit(self, value: bool) -> None:
        if value != self._autocommit:
            self._require_no_transaction("change autocommit")
        super()._set_autocommit(value)

    def _text(self, sql: object) -> str:
        if isinstance(sql, Composable):
            return sql.as_string()
        return sql.decode() if isinstance(sql, bytes) else super()._text(sql)

    def _translate(self, sql: str, parameters: Parameters) -> Batch:
        if not has_format_style(sql, "postgres"):
            return Batch(sql, adapted(sql, parameters, _parameter))
        numbers: dict[str | int, int] = {}
        values: list[object] = []

        def place(key: str | int, value: object) -> str:
            if key not in numbers:
                values.append(_parameter(value))
                numbers[key] = len(values)
            return f"${numbers[key]}"

        return Batch(replace_formats(sql, parameters, place), values)

    def _convert(self, rows: list[Row], types: Sequence[int]) -> list[Row]:
        converters = [(at, self._converters[oid]) for at, oid in enumerate(types) if oid in self._converters]
        for index, row in enumerate(rows if converters else ()):
            values = list(row)
            for at, convert in converters:
                if values[at] is not None:
                    values[at] = convert(values[at])
            rows[index] = tuple(values)
        return rows

    def _engine_error(self, code: str, message: str) -> Error:
        for known in (code, f"{code[:2]}000"):
            with suppress(KeyError):
                error = also_native(psycopg.errors.lookup(known))(message)
                break
        else:
            error = also_native(psycopg.DatabaseError)(message)
        vars(error).update(sqlstate=code, pgcode=code)
        return error
