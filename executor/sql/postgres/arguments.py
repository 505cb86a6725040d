"""From Python's values to a statement's parameters.

A list may be meant as an array or as JSON, and so may a number or a boolean. Only the statement says which,
so the server is asked what type it expects in such a place.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from itertools import zip_longest
from typing import Any, NamedTuple

import psycopg
from psycopg import postgres
from psycopg.abc import Buffer
from psycopg.adapt import PyFormat, Transformer

from executor.model.errors import InputError
from executor.model.intervals import Interval, as_interval
from executor.model.json_values import JsonArray, JsonNull, JsonString, JsonValue, dump_json, exact_number
from executor.model.tagged import PrintsAsLiteral

_TYPES = postgres.types
UNKNOWN = 0
_JSONB, _INTERVAL = _TYPES["jsonb"].oid, _TYPES["interval"].oid
_JSON = (_TYPES["json"].oid, _JSONB)
_JSON_ARRAYS = (_TYPES["json"].array_oid, _TYPES["jsonb"].array_oid)
_INTEGER_ARRAYS = [_TYPES[name].array_oid for name in ("int2", "int4", "int8")]
_INTEGERS = [_TYPES[name].oid for name in ("int2", "int4", "int8", "numeric")]
_ARRAYS = frozenset(info.array_oid for info in _TYPES) - {UNKNOWN}
_REMEMBERED = 1000
_OPEN_TO_DOUBT = (int, float, Decimal, list, dict, JsonValue, JsonNull)


class Argument(NamedTuple):
    data: "Buffer | None"
    oid: int
    format: int = 0


def _may_be_array(value: object) -> bool:
    """An array is printed as JSON's in a table and in CSV."""
    return isinstance(value, str) and value.startswith("[")


def _depends_on_type(value: object) -> bool:
    return isinstance(value, _OPEN_TO_DOUBT) or _may_be_array(value)


def _json_text(value: object) -> bytes:
    """A plain string is JSON's text already."""
    is_text = isinstance(value, str) and not isinstance(value, JsonValue)
    return (str(value) if is_text else dump_json(value)).encode()


def _element(data: "Buffer | None") -> bytes:
    if data is None:
        return b"NULL"
    return b'"' + bytes(data).replace(b"\\", b"\\\\").replace(b'"', b'\\"') + b'"'


def _shape(text: str, values: Sequence[object]) -> tuple[object, ...]:
    return text, *map(type, values), *map(_may_be_array, values)


class Arguments:
    """`ask` takes a statement and the types that are settled, and gives the types of all its parameters."""

    def __init__(
        self, connection: psycopg.Connection[Any], ask: Callable[[str, Sequence[int]], Sequence[int]]
    ) -> None:
        self._adapter, self._ask = Transformer(connection), ask
        self._answers: dict[tuple[object, ...], Sequence[int]] = {}

    def forget(self) -> None:
        """A statement has failed, perhaps because a column has another type now."""
        self._answers.clear()

    def must_ask(self, text: str, values: Sequence[object]) -> bool:
        return _shape(text, values) not in self._answers and any(map(_depends_on_type, values))

    def dump(self, text: str, values: Sequence[object]) -> list[Argument]:
        try:
            expected = self._answers.get(_shape(text, values))
            if expected is None:
                expected = self._expected(text, values) if any(map(_depends_on_type, values)) else ()
            return [self._dump(*pair) for pair in zip_longest(values, expected, fillvalue=UNKNOWN)]
        except (psycopg.Error, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"a parameter cannot be sent to PostgreSQL: {error}") from error

    def _expected(self, text: str, values: Sequence[object]) -> Sequence[int]:
        settled = [UNKNOWN if _depends_on_type(value) else self._dump(value, UNKNOWN).oid for value in values]
        expected = self._ask(text, settled)[: len(values)]
        # An old answer could make a list or a string mean something else, where a number would only fail.
        if not any(isinstance(value, list | JsonString) or _may_be_array(value) for value in values):
            if len(self._answers) >= _REMEMBERED:
                self.forget()
            self._answers[_shape(text, values)] = expected
        return expected

    def _dump(self, value: object, expected: int, form: PyFormat = PyFormat.AUTO) -> Argument:
        if value is None:
            return Argument(None, UNKNOWN)
        if expected in _JSON and _depends_on_type(value):
            return Argument(_json_text(value), expected)
        if expected in _ARRAYS and _may_be_array(value):
            with suppress(ValueError):
                value = json.loads(str(value), parse_float=exact_number)
        if isinstance(value, dict | JsonNull) or (isinstance(value, JsonArray) and expected not in _ARRAYS):
            return Argument(_json_text(value), _JSONB)
        if isinstance(value, list):
            return self._array(value, expected)
        if isinstance(value, timedelta | Interval):
            interval = as_interval(value) if isinstance(value, timedelta) else value
            return Argument(str(interval).encode(), _INTERVAL)
        if isinstance(value, PrintsAsLiteral):
            with suppress(psycopg.Error, TypeError):
                return self._standard(value, PyFormat.TEXT)._replace(data=str(value).encode())
            return Argument(str(value).encode(), UNKNOWN)
        return self._standard(value, form)

    def _standard(self, value: object, form: PyFormat) -> Argument:
        dumper = self._adapter.get_dumper(value, form)
        return Argument(dumper.dump(value), dumper.oid, dumper.format)

    def _array(self, items: list[object], expected: int) -> Argument:
        if expected in _JSON_ARRAYS:
            elements = (_element(None if item is None else _json_text(item)) for item in items)
            return Argument(b"{" + b",".join(elements) + b"}", expected)
        oids: set[int] = set()
        literal = self._literal(items, oids, _TYPES["box"].array_oid == expected)
        if oids and oids <= set(_INTEGERS):
            oid = _TYPES[max(oids, key=_INTEGERS.index)].array_oid
            # No operator compares arrays of two sizes of integer.
            if oid in _INTEGER_ARRAYS and expected in _INTEGER_ARRAYS:
                oid = max(oid, expected, key=_INTEGER_ARRAYS.index)
            return Argument(literal, oid)
        # Of a mixed list, such as dates and the text `infinity`, the statement decides the type.
        info = _TYPES.get(oids.pop()) if len(oids) == 1 else None
        return Argument(literal, info.array_oid if info else UNKNOWN)

    def _literal(self, items: list[object], oids: set[int], of_boxes: bool) -> bytes:
        """Adds its elements' types to `oids`."""
        elements = []
        for item in items:
            if item is None:
                elements.append(b"NULL")
            elif isinstance(item, list) and not isinstance(item, JsonArray):
                elements.append(self._literal(item, oids, of_boxes))
            else:
                argument = self._dump(item, UNKNOWN, PyFormat.TEXT)
                oids.add(argument.oid)
                elements.append(_element(argument.data))
        return b"{" + (b";" if of_boxes else b",").join(elements) + b"}"
