"""Parameters as JSON, in requests and in plans. What JSON has no form for is tagged: `{"$bytes": "00ff"}`."""

from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Any
from uuid import UUID

from executor.model.errors import InputError
from executor.model.intervals import Interval, as_interval, parse_interval
from executor.model.json_values import JsonNull, JsonValue, dump_json, is_portable, load_json

# More digits than any engine's numbers have.
_MOST_DIGITS = 200_000


class PrintsAsLiteral:
    """A driver's value whose `str()` is what the engine itself reads and prints."""

    __slots__ = ()


_AS_TEXT = (PrintsAsLiteral, IPv4Address, IPv4Network, IPv6Address, IPv6Network)
_DECODERS: dict[str, Callable[[str], object]] = {
    "$bytes": lambda text: bytes.fromhex(text.removeprefix("\\x")),
    "$int": int,
    "$float": float,
    "$Decimal": Decimal,
    "$date": date.fromisoformat,
    "$datetime": datetime.fromisoformat,
    "$time": time.fromisoformat,
    "$UUID": UUID,
    "$interval": parse_interval,
    "$json": load_json,
}
_TAGS = {int: "$int", float: "$float", Decimal: "$Decimal", UUID: "$UUID"}
_TAGS |= {datetime: "$datetime", date: "$date", time: "$time"}


def is_tagged(value: object) -> bool:
    return isinstance(value, dict) and len(value) == 1 and next(iter(value)) in _DECODERS


def _unpack(value: Any, has_decimals: bool) -> object:
    if isinstance(value, list):
        return [_unpack(item, has_decimals) for item in value]
    if is_tagged(value) and isinstance(text := next(iter(value.values())), str):
        (tag,) = value
        try:
            value = _DECODERS[tag](text)
        except (ValueError, ArithmeticError):
            raise InputError(f"a parameter is tagged {tag}, and its text is not one.") from None
    elif isinstance(value, Decimal) and not has_decimals:
        return float(value)
    if isinstance(value, Decimal) and abs(value.adjusted()) > _MOST_DIGITS:
        raise InputError(f"a parameter is a number of more than {_MOST_DIGITS:,} digits.")
    return value


def unpack_parameters(packed: Any, dialect: str = "") -> Any:
    """SQLite has no exact numbers, so there an untagged one is a float however many digits it has."""
    has_decimals = dialect != "sqlite"
    try:
        if isinstance(packed, dict):
            return {name: _unpack(value, has_decimals) for name, value in packed.items()}
        if isinstance(packed, list):
            return _unpack(packed, has_decimals) or ()
    except RecursionError:
        raise InputError("a parameter is nested too deeply.") from None
    return packed


def _pack(value: object) -> object:
    if isinstance(value, JsonValue | JsonNull) or is_tagged(value):
        return {"$json": dump_json(value)}
    if isinstance(value, list):
        return [_pack(item) for item in value]
    if isinstance(value, str) or is_portable(value):
        return value
    if isinstance(value, dict):
        return {"$json": dump_json(value)}
    if isinstance(value, bytes | bytearray | memoryview):
        return {"$bytes": value.hex()}
    if isinstance(value, timedelta | Interval):
        return {"$interval": str(as_interval(value) if isinstance(value, timedelta) else value)}
    if isinstance(value, _AS_TEXT):
        return str(value)
    for kind, tag in _TAGS.items():
        if isinstance(value, kind):
            return {tag: str(value)}
    raise TypeError(f"it is of type {type(value).__name__}")


def pack_parameters(parameters: object) -> Any:
    """As JSON, from which `unpack_parameters` gives values that mean the same to the engine."""
    try:
        if isinstance(parameters, Mapping) and all(isinstance(name, str) for name in parameters):
            return {name: _pack(value) for name, value in parameters.items()}
        if isinstance(parameters, list | tuple):
            return [_pack(value) for value in parameters]
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            "a plan's parameters can be JSON values, bytes, decimals, dates, times, intervals and UUIDs. "
            f"One is not: {error}."
        ) from None
    raise InputError(f"a step's parameters must be a list or a mapping, not {type(parameters).__name__}.")
