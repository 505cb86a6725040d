"""A table's shape, and how its rows are read and written back with no change to any value."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from executor.sql.mysql.reach import TableName
from executor.sql.mysql.values import literal, quote

# Some or all of a row's values, each as the bytes that `Column.read` gives.
Image = tuple[bytes | None, ...]

INTEGERS = frozenset({"tinyint", "smallint", "mediumint", "int", "bigint"})
_BY_NUMBER = frozenset({"bit", "enum", "set", "year"})
_FLOATS = frozenset({"float", "double"})
_SHAPES = frozenset(
    {"geometry", "point", "linestring", "polygon", "geomcollection", "geometrycollection"}
    | {"multipoint", "multilinestring", "multipolygon"}
)
_BYTES = _SHAPES | {"binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob", "vector"}
# One of these starts the image of a MySQL document that its text does not give back: a date in it would become a
# string, or a decimal would lose its last zeros.
_LOSSY, _PADDED = b"!", b"?"
_MOST_FILTERS = 8
_STAMP = re.compile(
    r"\bnew\.`?(\w+)`?\s*:?=\s*(?:now|current_timestamp|utc_timestamp|localtime|localtimestamp)\b",
    re.IGNORECASE,
)


def _decimals(value: object, path: str) -> Iterator[str]:
    """The path and the digits of each number that would print otherwise as a double."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _decimals(item, f"{path}.{json.dumps(name, ensure_ascii=False)}")
    elif isinstance(value, list):
        for number, item in enumerate(value):
            yield from _decimals(item, f"{path}[{number}]")
    elif isinstance(value, bytes) and b"e" not in value and (value.endswith(b"0") or len(value) > 15):
        yield f"{literal(path)}, {value.decode()}"


def _document(image: bytes) -> str:
    text = image.lstrip(_LOSSY + _PADDED)
    document = f"_utf8mb4 X'{text.hex()}'"
    decimals = (
        list(_decimals(json.loads(text, parse_float=str.encode), "$")) if image.startswith(_PADDED) else []
    )
    return f"json_set({document}, {', '.join(decimals)})" if decimals else document


class Column(NamedTuple):
    name: str
    type: str
    definition: str
    charset: str | None
    collation: str | None
    length: int | None
    nullable: bool
    # The expression of a generated column.
    expression: str
    extra: str
    is_mariadb: bool

    @property
    def is_large(self) -> bool:
        return self.type.endswith(("text", "blob")) or self.type in _SHAPES or self.type in ("json", "vector")

    def read(self, owner: str = "") -> str:
        """SQL for the value as bytes, the same in every session."""
        value = owner + quote(self.name)
        if self.type in _BYTES:
            return value
        if self.type == "json":
            again = f"cast(cast({value} AS char) AS json)"
            text, lossy, padded = f"cast({value} AS binary)", _LOSSY.decode(), _PADDED.decode()
            mark = f"if({again} <> {value}, '{lossy}', if(cast({again} AS binary) <> {text}, '{padded}', ''))"
            return f"concat({mark}, {text})"
        if self.type in _BY_NUMBER:
            value = f"cast({value} AS unsigned)"
        elif self.type in _FLOATS:
            # A FLOAT by itself prints with too few digits.
            value = f"{value} * 1e0"
            # So does a long DOUBLE that MySQL casts to text.
            value = value if self.is_mariadb else f"cast({value} AS json)"
        elif self.type in INTEGERS:
            value = f"{value} + 0"
        elif self.type == "timestamp":
            value = f"unix_timestamp({value})"
        elif self.type == "char":
            value = f"rtrim({value})"
        elif not self.charset:
            value = f"cast({value} AS char CHARACTER SET ascii)"
        return f"cast({value} AS binary)"

    def literal(self, value: bytes | None) -> str:
        """It is exact under the session's EXACT settings."""
        if value is None:
            return "NULL"
        if self.type in INTEGERS or self.type in _BY_NUMBER:
            return str(int(value))
        if self.type in _FLOATS:
            return f"{float(value):.17e}"
        if self.type == "decimal":
            return value.decode("ascii")
        if self.type == "timestamp":
            return f"from_unixtime({value.decode('ascii')})" if float(value) else "'0000-00-00 00:00:00'"
        if self.type in _BYTES:
            return f"_binary X'{value.hex()}'"
        if self.type == "json":
            return _document(value)
        return f"_{self.charset or 'utf8mb4'} X'{value.hex()}'"

    def loses(self, value: bytes | None) -> bool:
        return self.type == "json" and value is not None and value.startswith(_LOSSY)


class Index(NamedTuple):
    name: str
    # None stands for an expression.
    columns: tuple[str | None, ...]
    unique: bool
    # It is a tree over whole values, with no prefix, hash or expression.
    plain: bool


class Trigger(NamedTuple):
    name: str
    timing: str
    event: str
    body: str
    definer: str


class Reference(NamedTuple):
    """A foreign key."""

    name: str
    child: TableName
    columns: tuple[str, ...]
    parent: TableName
    parent_columns: tuple[str, ...]
    on_delete: str
    on_update: str

    @property
    def id(self) -> str:
        return f"{sql_name(self.child)}.{quote(self.name)}"

    @property
    def cascades(self) -> bool:
        return not {self.on_delete, self.on_update} <= {"RESTRICT", "NO ACTION"}


def sql_name(name: TableName) -> str:
    return ".".join(map(quote, name))


def pick(row: Image, positions: Iterable[int]) -> Image:
    return tuple([row[position] for position in positions])


@dataclass(frozen=True, eq=False)
class Table:
    name: TableName
    # The name that counts and messages use.
    label: str
    kind: str
    engine: str
    declared: tuple[Column, ...]
    indexes: tuple[Index, ...]
    triggers: tuple[Trigger, ...]

    @cached_property
    def sql(self) -> str:
        return sql_name(self.name)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """Those of a row's image. A virtual column holds nothing, unless an index does."""
        indexed = {name for index in self.indexes for name in index.columns}
        return tuple(c for c in self.declared if "virtual" not in c.extra or c.name in indexed)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {column.name.lower(): position for position, column in enumerate(self.columns)}

    def positions(self, names: Iterable[str | None]) -> tuple[int, ...]:
        """Of those that an image holds."""
        return tuple(self._positions[n.lower()] for n in names if n and n.lower() in self._positions)

    def having(self, extra: str) -> tuple[int, ...]:
        return tuple(position for position, column in enumerate(self.columns) if extra in column.extra)

    @cached_property
    def writable(self) -> tuple[int, ...]:
        return tuple(position for position, column in enumerate(self.columns) if not column.expression)

    @cached_property
    def stamped(self) -> dict[str, int]:
        """For INSERT and for UPDATE, a column that a trigger sets to the time."""
        return {
            trigger.event: position
            for trigger in self.triggers
            for position in self.positions(_STAMP.findall(trigger.body))
            if self.columns[position].type in ("timestamp", "datetime")
        }

    @cached_property
    def automatic(self) -> frozenset[int]:
        """The columns that get the time whenever the row is updated."""
        by_trigger = (position for event, position in self.stamped.items() if event == "UPDATE")
        return frozenset({*self.having("on update"), *by_trigger})

    @cached_property
    def self_changing(self) -> frozenset[int]:
        """The columns that may change where no statement sets them."""
        return self.automatic | (frozenset(self.everything) - frozenset(self.writable))

    @cached_property
    def indexed(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(p for index in self.indexes for p in self.positions(index.columns)))

    @cached_property
    def key_index(self) -> Index | None:
        for index in self.indexes:
            required = not any(self.columns[p].nullable for p in self.positions(index.columns))
            if index.name == "PRIMARY" or (index.unique and index.plain and required):
                return index
        return None

    @cached_property
    def key(self) -> tuple[int, ...]:
        """What tells one row from another. With no key that is the whole row, and there may be copies."""
        return self.positions(self.key_index.columns) if self.key_index else self.everything

    @cached_property
    def everything(self) -> tuple[int, ...]:
        return tuple(range(len(self.columns)))

    @cached_property
    def batch_rows(self) -> int:
        """How many rows to handle at once. With no key, each batch may cost a scan."""
        rows = 100 if any(column.is_large for column in self.columns) else 500
        return rows if self.key_index else rows * 10

    @property
    def shape(self) -> list[object]:
        """Images mean the same for as long as this is the same."""
        columns = [[c.name, c.definition, c.collation, c.expression] for c in self.columns]
        return [self.kind, self.engine, list(self.key), columns]

    def read(self, positions: Iterable[int], owner: str = "") -> str:
        return ", ".join(self.columns[position].read(owner) for position in positions)

    def source(self, positions: Sequence[int]) -> str:
        """The table, held to an index on these columns: a scan would lock rows that are not wanted."""
        for index in self.indexes:
            if self.positions(index.columns)[: len(positions)] == tuple(positions) and (
                index.plain or index.name == "PRIMARY"
            ):
                return f"{self.sql} FORCE INDEX ({quote(index.name)})"
        return self.sql

    def matching(self, positions: Sequence[int], values: Iterable[Image]) -> str:
        """A condition for the rows that have one of these values, none of which holds a NULL."""
        columns = [self.columns[position] for position in positions]
        return any_of(columns, ([c.literal(v) for c, v in zip(columns, one, strict=True)] for one in values))

    def filters(self, excluded: Collection[int] = ()) -> list[int]:
        """The columns by which rows are best looked for where there is no key."""
        ranked = dict.fromkeys((*self.indexed, *self.everything))
        usable = (p for p in ranked if p not in excluded and not self.columns[p].is_large)
        return [p for p in usable if self.columns[p].type not in _FLOATS][:_MOST_FILTERS]

    def resembling(self, rows: Sequence[Image], excluded: Collection[int] = ()) -> str:
        """A condition that these rows meet, whatever is in the `excluded` columns. Others may meet it too."""
        conditions = []
        for position in self.filters(excluded):
            column, values = self.columns[position], {row[position] for row in rows}
            ways = [f"{quote(column.name)} IS NULL"] if None in values else []
            if known := [[column.literal(value)] for value in values if value is not None]:
                ways.append(any_of([column], known))
            conditions.append(f"({' OR '.join(ways)})")
        return " AND ".join(conditions) or "TRUE"

    def rows_with(self, keys: Sequence[Image]) -> str:
        """What follows SELECT to read the rows with these keys. Collation may bring in others."""
        if not self.key_index:
            return f"{self.read(self.everything)} FROM {self.sql} WHERE {self.resembling(keys)}"
        return (
            f"{self.read(self.everything)} FROM {self.source(self.key)} WHERE {self.matching(self.key, keys)}"
        )


def any_of(columns: Sequence[Column], values: Iterable[Sequence[str]]) -> str:
    """A condition for the rows whose columns equal one of these lists of SQL expressions."""
    names = [quote(column.name) for column in columns]
    if len(names) == 1:
        return f"{names[0]} IN ({', '.join(one[0] for one in values)})"
    each = (" AND ".join(f"{n} = {v}" for n, v in zip(names, one, strict=True)) for one in values)
    return f"({' OR '.join(each)})"
