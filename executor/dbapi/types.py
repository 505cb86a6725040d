"""PEP 249's type objects and constructors, and a column's description."""

from collections.abc import Mapping
from datetime import date, datetime, time
from typing import NamedTuple

Date, Time, Timestamp, Binary = date, time, datetime, bytes


def DateFromTicks(ticks: float) -> date:
    """The local date at this many seconds after the epoch."""
    return date.fromtimestamp(ticks)


def TimeFromTicks(ticks: float) -> time:
    """The local time at this many seconds after the epoch."""
    return datetime.fromtimestamp(ticks).time()


def TimestampFromTicks(ticks: float) -> datetime:
    """The local date and time at this many seconds after the epoch."""
    return datetime.fromtimestamp(ticks)


class TypeObject:
    """Equal to the type code of each column of its kind."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __eq__(self, other: object) -> bool:
        return self is (other.kind if isinstance(other, TypeCode) else other)

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return self._name


STRING, BINARY, NUMBER = TypeObject("STRING"), TypeObject("BINARY"), TypeObject("NUMBER")
DATETIME, ROWID = TypeObject("DATETIME"), TypeObject("ROWID")


class TypeCode(int):
    """The engine's own number for a type. Engines use the same numbers for other types, so it knows its kind."""

    kind: TypeObject | None = None


def type_codes(kinds: Mapping[TypeObject, tuple[int, ...]]) -> dict[int, TypeCode]:
    codes = {}
    for kind, numbers in kinds.items():
        for number in numbers:
            codes[number] = TypeCode(number)
            codes[number].kind = kind
    return codes


class Column(NamedTuple):
    """An item of `Cursor.description`."""

    name: str
    type_code: int | None
    display_size: None = None
    internal_size: None = None
    precision: None = None
    scale: None = None
    null_ok: None = None
