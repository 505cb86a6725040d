"""What capture and undo need to know about tables."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from executor.sql.sqlite.worker.tokens import fold, quote

# No statement of the user's may write, define or drop what is named so.
OWN_PREFIX = f"executor_{os.urandom(8).hex()}_"
_numbers = count()


class Obstacle(Exception):
    """Why rows cannot be captured, or cannot be put back: a table's name, and what is the matter with it."""


class SchemaObject(NamedTuple):
    kind: str
    name: str
    table: str
    sql: str


class Layout(NamedTuple):
    """The stored columns, quoted. The first `keys` of them identify a row.

    `hidden` says that the first is a rowid with no column. The `primary` columns that were declared as the key
    then follow it. A table whose rowid has no name left has no columns here.
    """

    columns: list[str]
    keys: int
    hidden: bool
    primary: int = 0

    @property
    def declared_key(self) -> range:
        return range(self.hidden, self.hidden + self.primary)

    def places(self) -> dict[str, int]:
        """Where each declared column is, by its folded name."""
        named = enumerate(self.columns[self.hidden :], self.hidden)
        return {fold(column[1:-1].replace('""', '"')): place for place, column in named}


def own_name() -> str:
    return f"{OWN_PREFIX}{next(_numbers)}"


def last_write(connection: sqlite3.Connection) -> Any:
    """How many rows the last write changed by itself, and the last rowid that was inserted."""
    return connection.execute("SELECT changes(), last_insert_rowid()").fetchone()


@contextmanager
def unnoticed(connection: sqlite3.Connection) -> Iterator[None]:
    """The user's next statement may ask for `last_write`, so it is put back after writes of ours."""
    changes, rowid = found = last_write(connection)
    yield
    if last_write(connection) != found:
        name = f"{OWN_PREFIX}last_write"
        times = "WITH n (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM n LIMIT ?1)"
        connection.execute(f"CREATE TEMP TABLE IF NOT EXISTS {name} (unused)")
        for number in (1, changes):
            connection.execute(f"REPLACE INTO {name} (rowid) {times} SELECT ?2 FROM n", [number, rowid])


def in_main(table: str) -> str:
    return f"main.{quote(table)}"


def pragma(connection: sqlite3.Connection, name: str, subject: str) -> list[Any]:
    return connection.execute(f"PRAGMA main.{name}({quote(subject)})").fetchall()


def objects(connection: sqlite3.Connection) -> list[SchemaObject]:
    """All that was declared, oldest first."""
    query = (
        "SELECT type, name, tbl_name, sql FROM main.sqlite_master "
        "WHERE sql IS NOT NULL AND substr(name, 1, 7) <> 'sqlite_' ORDER BY rowid"
    )
    return list(map(SchemaObject._make, connection.execute(query)))


def table_texts(entries: list[SchemaObject]) -> dict[str, str]:
    return {entry.name: entry.sql for entry in entries if entry.kind == "table"}


def exists(connection: sqlite3.Connection, table: str) -> bool:
    return bool(pragma(connection, "table_xinfo", table))


def size(connection: sqlite3.Connection, table: str, at_most: int = -1) -> int:
    rows = in_main(table) if at_most < 0 else f"(SELECT 1 FROM {in_main(table)} LIMIT {at_most})"
    return int(connection.execute(f"SELECT count(*) FROM {rows}").fetchone()[0])


def column_names(connection: sqlite3.Connection, table: str) -> list[str]:
    """Folded, in their declared order, generated ones too."""
    return [fold(column[1]) for column in pragma(connection, "table_xinfo", table)]


def layout(connection: sqlite3.Connection, table: str) -> Layout:
    found = pragma(connection, "table_xinfo", table)
    stored = sorted((place, number, name) for number, name, *_, place, hidden in found if not hidden)
    key = [quote(name) for place, _, name in stored if place]
    others = [quote(name) for place, _, name in stored if not place]
    index = next((row[1] for row in pragma(connection, "index_list", table) if row[3] == "pk"), None)
    # An INTEGER PRIMARY KEY has no index. That of a table WITHOUT ROWID lacks the rowid, whose number is -1.
    if key and not (index and any(row[1] == -1 for row in pragma(connection, "index_xinfo", index))):
        return Layout(key + others, len(key), False, len(key))
    taken = {fold(column[1]) for column in found}
    rowid = next((name for name in ("rowid", "_rowid_", "oid") if name not in taken), None)
    return Layout([rowid, *key, *others], 1, True, len(key)) if rowid else Layout([], 0, False)
