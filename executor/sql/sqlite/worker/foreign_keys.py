"""Finding orphans: rows that refer to a row that is not there. Many files were written with foreign keys off.

An undo may bring back the orphans that were there before its action, and may make no others. A small write
must not cost a scan, so orphans are looked for among the rows that a log names.
"""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from executor.sql.sqlite.worker.log import IMAGE, Log, match_key
from executor.sql.sqlite.worker.tables import column_names, in_main, pragma, size
from executor.sql.sqlite.worker.tokens import fold, quote

_WORKING_COPY = re.compile(r"new|te?mp|copy|backup|bak|old|\d")


class ForeignKey(NamedTuple):
    """Columns are folded. `parent` is the table's own spelling of its name, if it exists."""

    child: str
    columns: list[str]
    parent: str
    references: list[str]
    on_delete: str


class Written(NamedTuple):
    """A table's writes since entry `after` of its log. `slots` says where each column is logged."""

    log: Log
    after: int
    key: list[str]
    slots: dict[str, int]

    def images(self, columns: list[str]) -> str:
        """A query for these columns, as v0, v1 and so on, in the written rows as they were."""
        values = ", ".join(f"+c{self.slots[column]} AS v{n}" for n, column in enumerate(columns))
        return f"SELECT {values} FROM ({self.log.first_entries(self.after)}) WHERE event = {IMAGE}"

    def rows(self, table: str, columns: list[str]) -> str:
        """The same, in the written rows as they are."""
        values = ", ".join(f"+t.{quote(column)} AS v{n}" for n, column in enumerate(columns))
        match = match_key("t", self.log.start._replace(columns=self.key), "f.c")
        return f"SELECT {values} FROM ({self.log.first_entries(self.after)}) f CROSS JOIN {in_main(table)} t ON {match}"

    def spares(self, row: str) -> str:
        """The condition that this row was not written."""
        slots = ", ".join(f"+c{n}" for n in range(len(self.key)))
        written = f"SELECT {slots} FROM {self.log.name} WHERE rowid > {self.after} AND c0 IS NOT NULL"
        return _not_in([f"{row}.{column}" for column in self.key], written)

    def logs(self, columns: list[str]) -> bool:
        return all(column in self.slots for column in columns)


class ForeignKeys:
    """Those among `tables`, which maps names to their SQL."""

    def __init__(self, connection: sqlite3.Connection, tables: dict[str, str]) -> None:
        self._connection, self._tables = connection, tables
        self._names = {fold(name): name for name in tables}

    def spelling(self, name: str) -> str | None:
        """The table's own spelling of this name, if there is one."""
        return self._names.get(fold(name))

    def declared_by(self, child: str) -> Iterator[ForeignKey]:
        rows = sorted(pragma(self._connection, "foreign_key_list", child), key=lambda row: row[:2])
        for _, group in groupby(rows, lambda row: row[0]):
            _, _, parents, own, theirs, _, actions, _ = zip(*group)
            parent = self.spelling(parents[0]) or parents[0]
            if theirs[0] is None:
                key = sorted((row[5], row[1]) for row in pragma(self._connection, "table_info", parent))
                theirs = tuple(name for place, name in key if place)
            yield ForeignKey(child, [*map(fold, own)], parent, [*map(fold, theirs)], actions[0])

    def referring_to(self, parent: str) -> Iterator[ForeignKey]:
        # A quote in a name is doubled in some spellings.
        stem = re.split("[\"'`]", parent.lower())[0]
        for child, sql in self._tables.items():
            if stem in sql.lower().partition("references")[2]:
                yield from (key for key in self.declared_by(child) if fold(key.parent) == fold(parent))

    def around(self, table: str) -> list[ForeignKey]:
        """The keys that a write to this table can break."""
        keys = [*self.declared_by(table), *(key for key in self.referring_to(table) if key.child != table)]
        return [key for key in keys if self._is_sound(key)]

    def _is_sound(self, key: ForeignKey) -> bool:
        if key.parent not in self._tables or len(key.references) != len(key.columns):
            return False
        return set(key.references) <= set(column_names(self._connection, key.parent))

    def with_children(self, table: str) -> set[str]:
        return {table, *(key.child for key in self.referring_to(table))}

    def orphans(self, table: str, of_missing_tables: bool = True) -> int | None:
        """Reads the whole table. None if SQLite cannot check its keys."""
        try:
            found = self._connection.execute(f"PRAGMA main.foreign_key_check({quote(table)})")
            return sum(1 for row in found if of_missing_tables or fold(row[2]) in self._names)
        except sqlite3.OperationalError as error:
            if "mismatch" not in str(error) and "no such" not in str(error):
                raise
            return None

    def is_indexed(self, key: ForeignKey) -> bool:
        """Whether a parent's children can be found without a scan."""
        indexes = [row[1] for row in pragma(self._connection, "index_list", key.child) if not row[4]]
        firsts = [pragma(self._connection, "index_info", index)[0][2] for index in indexes]
        firsts += [row[1] for row in pragma(self._connection, "table_info", key.child) if row[5] == 1]
        return any(first and fold(first) in key.columns for first in firsts)

    def _count(self, rows: str) -> int:
        return int(self._connection.execute(f"SELECT count(*) FROM {rows}").fetchone()[0])

    def _unmatched(self, key: ForeignKey, values: str, among: str = "1") -> str:
        """Those of the values that no row of the parent has."""
        given = " AND ".join(f"v.v{n} IS NOT NULL" for n in range(len(key.columns)))
        match = " AND ".join(f"p.{quote(column)} = v.v{n}" for n, column in enumerate(key.references))
        parent = f"SELECT 1 FROM {in_main(key.parent)} p WHERE {match} AND {among}"
        return f"SELECT * FROM ({values}) v WHERE {given} AND NOT EXISTS ({parent})"

    def _children(self, key: ForeignKey, values: str, among: str = "1") -> int:
        """How many rows refer to one of the values."""
        if not self._count(f"({values} LIMIT 1)"):
            return 0
        collations = {
            fold(column[2] or ""): f" COLLATE {quote(column[4])}"
            for index in pragma(self._connection, "index_list", key.parent)
            for column in pragma(self._connection, "index_xinfo", index[1])
            if index[2] and fold(column[4]) in ("nocase", "rtrim")
        }
        pairs = zip(key.columns, key.references)
        own = ", ".join(f"c.{quote(column)}{collations.get(theirs, '')}" for column, theirs in pairs)
        return self._count(f"{in_main(key.child)} c WHERE ({own}) IN ({values}) AND {among}")

    def orphans_written(self, key: ForeignKey, child: Written, parent: Written | None) -> int:
        """At most this many of the child's written rows were orphans before."""
        if not child.logs(key.columns) or (parent and not parent.logs(key.references)):
            return self._count(f"{child.log.name} WHERE rowid > {child.after} AND event = {IMAGE}")
        lost = self._unmatched(key, child.images(key.columns), parent.spares("p") if parent else "1")
        return self._count(f"({_without(lost, parent.images(key.references), key) if parent else lost})")

    def orphans_adopted(self, key: ForeignKey, child: Written | None, parent: Written) -> int:
        """At most this many of the child's other rows were orphans before, and now have a parent."""
        values = parent.rows(key.parent, key.references)
        if parent.logs(key.references):
            values = _without(values, parent.images(key.references), key)
        return self._children(key, values, child.spares("c") if child else "1")

    def may_be_broken(self, key: ForeignKey, child: Written | None, parent: Written | None) -> bool:
        """False if these writes certainly made no orphan."""
        if child and self._count(f"({self._unmatched(key, child.rows(key.child, key.columns))} LIMIT 1)"):
            return True
        if parent and not parent.logs(key.references):
            return True
        return bool(parent and self._children(key, self._unmatched(key, parent.images(key.references))))

    def stranded_by_drop(self, table: str, columns: list[str], rows: int) -> str | None:
        """A table whose rows refer to one that was dropped for good, by a key that forbids deleting a parent.

        A rebuild that commits each statement drops a table while its copy has another name.
        """
        if fold(table) in self._names or not rows:
            return None
        for key in self.referring_to(table):
            given = " AND ".join(f"{quote(column)} IS NOT NULL" for column in key.columns)
            if key.on_delete in ("NO ACTION", "RESTRICT") and self._count(
                f"(SELECT 1 FROM {in_main(key.child)} WHERE {given} LIMIT 1)"
            ):
                copies = (name for name in self._tables if self._is_copy(name, table, columns, rows))
                return None if any(copies) else key.child
        return None

    def _is_copy(self, name: str, table: str, columns: list[str], rows: int) -> bool:
        if fold(table) in fold(name) and _WORKING_COPY.search(fold(name).replace(fold(table), "", 1)):
            return True
        if self._tables[name].startswith("CREATE VIRTUAL"):
            return False
        shared = set(columns) & set(column_names(self._connection, name))
        return 2 * len(shared) > len(columns) and size(self._connection, name, rows + 1) == rows


def _not_in(values: list[str], query: str) -> str:
    """NOT IN itself would scan the whole list for NULLs, for each row of several values."""
    return f"CASE WHEN ({', '.join(values)}) IN ({query}) THEN 0 ELSE 1 END"


def _without(values: str, others: str, key: ForeignKey) -> str:
    """Unlike EXCEPT, it keeps duplicates."""
    return f"SELECT * FROM ({values}) WHERE {_not_in([f'v{n}' for n in range(len(key.columns))], others)}"
