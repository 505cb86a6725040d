"""Names and Python's values as SQL, and the server's values as Python's."""

import math
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from uuid import UUID

from pymysql import connections, converters
from pymysql.constants import FIELD_TYPE

from executor.model.errors import InputError
from executor.model.intervals import Duration, Interval
from executor.model.json_values import JsonNull, JsonValue, dump_json

_MICROSECOND = timedelta(microseconds=1)
_VECTOR = 242
# The driver does not know this type, and would decode its bytes as ASCII.
connections.TEXT_TYPES.add(_VECTOR)


def quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _duration(text: str) -> Duration:
    """A TIME runs from -838 hours to 838."""
    hours, minutes, seconds = text.lstrip("-").split(":")
    microseconds = int(((int(hours) * 60 + int(minutes)) * 60 + Decimal(seconds)) * 1_000_000)
    return Duration.of(0, -microseconds if text.startswith("-") else microseconds)


CONVERSIONS = {**converters.conversions, FIELD_TYPE.TIME: _duration}


def _text(value: object) -> str | None:
    if isinstance(value, timedelta):
        return str(Interval(microseconds=value // _MICROSECOND))
    if isinstance(value, dict | list | JsonValue | JsonNull):
        return dump_json(value)
    return str(value) if isinstance(value, str | date | time | UUID) else None


def literal(value: object) -> str:
    """Text travels as hexadecimal, so that no escaping can be wrong. A dict or a list goes as JSON."""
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
    with suppress(ValueError, TypeError):
        if (text := _text(value)) is not None:
            return f"_utf8mb4 X'{text.encode().hex()}'"
    raise InputError(f"MySQL cannot store this parameter of type {type(value).__name__}.")
