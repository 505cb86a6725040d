"""From the text of a result to Python's values, with nothing lost. What Python has no room for stays text."""

from collections.abc import Callable
from contextlib import suppress
from datetime import time
from functools import cache, lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import psycopg
from psycopg import abc, postgres, pq
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import AdaptersMap, Loader, RecursiveLoader, Transformer
from psycopg.pq.abc import PGresult
from psycopg.types import multirange
from psycopg.types import range as ranges

from executor.model.intervals import parse_interval
from executor.model.json_values import load_json
from executor.model.rows import Row
from executor.model.tagged import PrintsAsLiteral
from executor.sql.postgres.dates import DateStyle, zone_named

_TYPES = postgres.types
_TEXT = pq.Format.TEXT
_UNLOADABLE = (psycopg.DataError, ValueError, OverflowError, RecursionError)
_JSON_ARRAYS = (_TYPES["json"].array_oid, _TYPES["jsonb"].array_oid)


class Range(ranges.Range[Any], PrintsAsLiteral):
    def __str__(self) -> str:
        if self.isempty:
            return "empty"
        lower, upper = ("" if bound is None else str(bound) for bound in (self.lower, self.upper))
        lower, upper = (f'"{bound}"' if " " in bound else bound for bound in (lower, upper))
        return f"{self.bounds[0]}{lower},{upper}{self.bounds[1]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Range, (self.lower, self.upper, self.bounds, self.isempty)


class Multirange(multirange.Multirange[Any], PrintsAsLiteral):
    def __str__(self) -> str:
        return "{" + ",".join(map(str, self)) + "}"


def _range(plain: ranges.Range[Any]) -> Range:
    return Range(plain.lower, plain.upper, plain.bounds, plain.isempty)


def _parsing(parse: Callable[[str], object], otherwise: Callable[[str], str] = str) -> type[Loader]:
    class Parsing(Loader):
        def load(self, data: Buffer) -> object:
            text = str(data, "utf-8", "replace")
            try:
                return parse(text)
            except _UNLOADABLE:
                with suppress(ValueError):
                    return otherwise(text)
                return text

    return Parsing


class _Wrapping(RecursiveLoader):
    """Adds to psycopg's own loader of the type."""

    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        standard = postgres.adapters.get_loader(oid, _TEXT)
        assert standard is not None
        self._load = standard(oid, self._tx).load


class _ArrayLoader(_Wrapping):
    def load(self, data: Buffer) -> object:
        # A list has no room for bounds, and a list of lists would pass for a list of JSON's arrays.
        if data[:1] == b"[" or (self.oid in _JSON_ARRAYS and data[:2] == b"{{"):
            return str(data, "utf-8", "replace")
        return self._load(data)


class _RangeLoader(_Wrapping):
    def load(self, data: Buffer) -> Range:
        return _range(self._load(data))


class _MultirangeLoader(_Wrapping):
    def load(self, data: Buffer) -> Multirange:
        return Multirange(map(_range, self._load(data)))


def _time(text: str) -> time:
    # Newer Pythons read this as the midnight at the day's start.
    if text.startswith("24"):
        raise ValueError(text)
    return time.fromisoformat(text)


@cache
def _common_loaders() -> AdaptersMap:
    adapters = AdaptersMap(postgres.adapters)
    for info in _TYPES:
        if info.array_oid and postgres.adapters.get_loader(info.array_oid, _TEXT):
            adapters.register_loader(info.array_oid, _ArrayLoader)
        if isinstance(info, ranges.RangeInfo):
            adapters.register_loader(info.oid, _RangeLoader)
        elif isinstance(info, multirange.MultirangeInfo):
            adapters.register_loader(info.oid, _MultirangeLoader)
    for name, parse in (("json", load_json), ("jsonb", load_json), ("interval", parse_interval)):
        adapters.register_loader(name, _parsing(parse))
    return adapters


@lru_cache(64)
def _loaders(day_first: bool, zone: str) -> AdaptersMap:
    """psycopg's own take the style from the connection, which does not hear of a setting made in a transaction."""
    adapters, style = AdaptersMap(_common_loaders()), DateStyle(day_first, zone_named(zone))
    for name in ("time", "timetz"):
        adapters.register_loader(name, _parsing(_time))
    adapters.register_loader("date", _parsing(style.parse_date, style.as_iso))
    for name in ("timestamp", "timestamptz"):
        adapters.register_loader(name, _parsing(style.parse_timestamp, style.as_iso))
    return adapters


class _Context:
    def __init__(self, adapters: AdaptersMap, connection: psycopg.Connection[Any] | None) -> None:
        self.adapters, self.connection = adapters, connection


class RowLoader:
    """Loads the rows that were printed under one DateStyle and TimeZone."""

    def __init__(self, connection: psycopg.Connection[Any], date_style: str, zone: str) -> None:
        self._careful = Transformer(_Context(_loaders(date_style.endswith("DMY"), zone), connection))
        self._quick: abc.Transformer | None = None
        reported = tuple(map(connection.info.parameter_status, ("DateStyle", "TimeZone")))
        is_named = isinstance(zone_named(zone), ZoneInfo)
        if date_style.startswith("ISO") and (date_style, zone) == reported and is_named:
            self._quick = Transformer(_Context(_common_loaders(), connection))
            # Made now, while the connection reports this style.
            for name in ("date", "timestamp", "timestamptz"):
                self._quick.get_loader(_TYPES[name].oid, _TEXT)

    def load(self, result: PGresult) -> list[Row]:
        if self._quick:
            self._quick.set_pgresult(result)
            with suppress(*_UNLOADABLE):
                return self._quick.load_rows(0, result.ntuples, tuple)
        self._careful.set_pgresult(result)
        try:
            return self._careful.load_rows(0, result.ntuples, tuple)
        except _UNLOADABLE:
            columns = range(result.nfields)
            return [tuple(self._cell(result, row, at) for at in columns) for row in range(result.ntuples)]

    def _cell(self, result: PGresult, row: int, column: int) -> object:
        data = result.get_value(row, column)
        if data is None:
            return None
        try:
            return self._careful.get_loader(result.ftype(column), _TEXT).load(data)
        except _UNLOADABLE:
            return data.decode(errors="replace")


class RowLoaders:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._style: tuple[bytes | None, bytes | None] | None = None

    def current(self) -> RowLoader:
        wire = self._connection.pgconn
        style = (wire.parameter_status(b"DateStyle"), wire.parameter_status(b"TimeZone"))
        if style != self._style:
            self._style = style
            self._loader = RowLoader(self._connection, *((part or b"").decode() for part in style))
        return self._loader
