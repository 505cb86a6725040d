"""The values of JSON columns. Each acts as the plain Python value, and keeps the text that it was read from."""

import json
import math
from decimal import Decimal
from enum import Enum
from typing import Any

# Past this, a reader that keeps numbers as doubles changes an integer.
MAX_SAFE_INTEGER = 2**53 - 1
# Parsers and serializers refuse what is nested much deeper.
_DEEPEST = 64


class JsonValue:
    __slots__ = ()
    text: str


class JsonObject(dict[str, Any], JsonValue):
    pass


class JsonArray(list[Any], JsonValue):
    pass


class JsonString(str, JsonValue):
    pass


class JsonFloat(float, JsonValue):
    pass


class JsonNull(Enum):
    """A whole JSON value that is `null`, where None would be SQL's NULL. It is false, as None is."""

    NULL = "null"

    def __bool__(self) -> bool:
        return False

    def __str__(self) -> str:
        return "null"

    def __repr__(self) -> str:
        return "JSON_NULL"


JSON_NULL = JsonNull.NULL
_KEEPING_TEXT: dict[type, type] = {dict: JsonObject, list: JsonArray, str: JsonString, float: JsonFloat}


def exact_number(text: str) -> float | Decimal:
    """A `parse_float` for JSON: a float if that prints as the same number."""
    number = float(text)
    if (len(text) < 16 and 1e-300 < abs(number) < 1e300) or repr(number) == text:
        return number
    try:
        exact = Decimal(text)
    except ArithmeticError:
        raise ValueError("a number's exponent is too large") from None
    return number if Decimal(repr(number)) == exact else exact


def _integer(text: str) -> int | Decimal:
    try:
        return int(text)
    except ValueError:
        return Decimal(text)


_decode = json.JSONDecoder(parse_float=exact_number).decode
# Python refuses to read an int of thousands of digits.
_decode_slowly = json.JSONDecoder(parse_float=exact_number, parse_int=_integer).decode


def load_json(text: str) -> object:
    """Raises ValueError or RecursionError."""
    try:
        value = _decode(text)
    except ValueError:
        value = _decode_slowly(text)
    if value is None:
        return JSON_NULL
    if kind := _KEEPING_TEXT.get(type(value)):
        value = kind(value)
        value.text = text
    # Written out, a number with an exponent could fill the memory.
    return text if isinstance(value, Decimal) and "e" in text.lower() else value


def _encode(value: object) -> str:
    if isinstance(value, dict):
        names = (name if isinstance(name, str) else _encode(name) for name in value)
        pairs = zip(map(_encode, names), map(_encode, value.values()), strict=True)
        return "{" + ", ".join(map(": ".join, pairs)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_encode, value)) + "]"
    if isinstance(value, Decimal | JsonNull):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def _dumps(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        return _encode(value)


def dump_json(value: object) -> str:
    """The text that it was read from, unless it has been changed since. Raises TypeError."""
    text = _dumps(value)
    return value.text if isinstance(value, JsonValue) and _dumps(load_json(value.text)) == text else text


def is_portable(value: object, depth: int = 0) -> bool:
    """Whether every reader of JSON would get this very value, JavaScript too."""
    if isinstance(value, str):
        return value.isascii() or value.encode(errors="replace").decode() == value
    if isinstance(value, int):
        return abs(value) <= MAX_SAFE_INTEGER
    if isinstance(value, float):
        return math.isfinite(value)
    if depth > _DEEPEST:
        return False
    if isinstance(value, dict):
        return all(
            isinstance(name, str) and is_portable(name) and is_portable(item, depth + 1)
            for name, item in value.items()
        )
    if isinstance(value, list):
        return all(is_portable(item, depth + 1) for item in value)
    return value is None


def _refuse_repeats(pairs: list[tuple[str, object]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise KeyError


_check_keys = json.JSONDecoder(object_pairs_hook=_refuse_repeats, parse_int=str).decode


def repeats_a_key(text: str) -> bool:
    try:
        _check_keys(text)
    except KeyError:
        return True
    return False
