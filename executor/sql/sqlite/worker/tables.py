"""What capture and undo need to know about tables."""

from __future__ import annotations

import sqlite3
from collections import Counter
from collections.abc import Iterable
from typing import Any


class Obstacle(Exception):
    """Why rows cannot be captured, or cannot be put back: a table's name, and what is the matter with it."""


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def objects(connection: sqlite3.Connection) -> list[tuple[str, str, str, str]]:
    """The kind, name, table and SQL of all that was declared, oldest first."""
    return connection.execute(
        "SELECT type, name, tbl_name, sql FROM main.sqlite_master "
        "WHERE sql IS NOT NULL AND substr(name, 1, 7) <> 'sqlite_' ORDER BY rowid"
    ).fetchall()


def layout(connection: sqlite3.Connection, table: str) -> dict[str, Any]:
    """The stored columns, quoted, with the key's first. `hidden` says that the key is a rowid with no column."""
    found = connection.execute(
        "SELECT name, pk FROM pragma_table_xinfo(?, 'main') WHERE NOT hidden", [table]
    ).fetchall()
    key = [quote(name) for name, place in sorted(found, key=lambda column: column[1]) if place]
    others = [quote(name) for name, place in found if not place]
    indexes = connection.execute(
        "SELECT name FROM pragma_index_list(?, 'main') WHERE origin = 'pk'", [table]
    ).fetchall()
    # An INTEGER PRIMARY KEY has no index. That of a table WITHOUT ROWID lacks the rowid, whose number is -1.
    holds_rowid = "SELECT 1 FROM pragma_index_xinfo(?, 'main') WHERE cid = -1"
    if key and not (indexes and connection.execute(holds_rowid, indexes[0]).fetchall()):
        return {"columns": key + others, "keys": len(key), "hidden": False}
    taken = {
        name.lower()
        for (name,) in connection.execute("SELECT name FROM pragma_table_xinfo(?, 'main')", [table])
    }
    rowid = next((name for name in ("rowid", "_rowid_", "oid") if name not in taken), None)
    if rowid is None:
        raise Obstacle(table, "has columns that hide its rowid")
    return {"columns": [rowid, *key, *others], "keys": 1, "hidden": True}


def with_children(connection: sqlite3.Connection, table: str) -> list[str]:
    """The table, and those whose foreign keys refer to it."""
    children = connection.execute(
        "SELECT DISTINCT m.name FROM main.sqlite_master m, pragma_foreign_key_list(m.name, 'main') f "
        "WHERE m.type = 'table' AND instr(lower(m.sql), 'references') AND f.\"table\" = ? COLLATE NOCASE",
        [table],
    )
    return [table, *(name for (name,) in children)]


def orphans(connection: sqlite3.Connection, tables: Iterable[str]) -> Counter[str]:
    """How many rows of each table refer to a row that is not there. Many files were written with keys off."""
    counts: Counter[str] = Counter()
    for table in set(tables):
        try:
            counts[table] = sum(
                1 for _ in connection.execute(f"PRAGMA main.foreign_key_check({quote(table)})")
            )
        except sqlite3.OperationalError as error:
            if "mismatch" not in str(error) and "no such table" not in str(error):
                raise
    return counts


def same(one: Any, other: Any) -> bool:
    """Python takes 1 and 1.0 for equal."""
    return bool(one == other) and repr(one) == repr(other)
