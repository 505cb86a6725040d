"""What SQLite keeps for itself: the catalogue's own rows, AUTOINCREMENT counters, statistics and the header."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from executor.sql.sqlite.worker.codec import placeholders
from executor.sql.sqlite.worker.tables import Obstacle, SchemaObject, exists, objects, own_name
from executor.sql.sqlite.worker.tokens import tokens

COUNTERS = "sqlite_sequence"
HEADER = ("application_id", "user_version")
_STATISTICS = ("sqlite_stat1", "sqlite_stat4")
# A view counts as the table of its name, since a trigger may have passed from one to the other.
_IDENTITY = "type = 'trigger', name, tbl_name"


def rows_of(connection: sqlite3.Connection, table: str) -> list[Any]:
    """Each begins with its rowid."""
    if not exists(connection, table):
        return []
    return connection.execute(f"SELECT rowid, * FROM main.{table} ORDER BY rowid").fetchall()


def _put(connection: sqlite3.Connection, table: str, row: list[Any]) -> None:
    """At its old rowid, if that is free."""
    run = connection.execute
    rowid = run(f"INSERT INTO main.{table} VALUES ({placeholders(len(row) - 1)})", row[1:]).lastrowid
    run(f"UPDATE OR IGNORE main.{table} SET rowid = ? WHERE rowid = ?", [row[0], rowid])


def read_header(connection: sqlite3.Connection) -> dict[str, int]:
    return {name: connection.execute(f"PRAGMA main.{name}").fetchone()[0] for name in HEADER}


def restore_header(connection: sqlite3.Connection, changes: list[Any]) -> None:
    now = read_header(connection)
    for name, old, new in changes:
        if now[name] != new:
            raise Obstacle(name, "was changed later")
        connection.execute(f"PRAGMA main.{name} = {old}")


def read_statistics(connection: sqlite3.Connection) -> list[Any]:
    return [(table, *row) for table in _STATISTICS for row in rows_of(connection, table)]


def restore_statistics(connection: sqlite3.Connection, rows: list[Any]) -> None:
    """Dropping a table or an index deletes its statistics. They come back, unless it has newer ones."""
    known = {(table, *row[1:3]) for table, *row in read_statistics(connection)}
    for table, *row in dict.fromkeys(map(tuple, rows)):
        if (table, *row[1:3]) not in known and exists(connection, table):
            _put(connection, table, row)


def has_counter(sql: str) -> bool:
    return "autoincrement" in sql.lower() and "autoincrement" in tokens(sql)


def restore_counters(connection: sqlite3.Connection, found: list[Any], changes: list[Any]) -> None:
    """`found` is what the undo found there. A counter that has moved since the action stays as far as it got.

    Each change has a table's name before and after the action, its row before, and its counter after.
    """
    now = {row[1]: row for row in found}
    changed = {name for change in changes for name in change[:2]}
    wanted = [row for row in found if row[1] not in changed]
    for before, after, old, new in changes:
        row = now.get(after)
        if before is not None and row and row[2] != new:
            numbers = (each[2] for each in (row, old) if each and isinstance(each[2], int))
            wanted.append(((old or row)[0], before, max(numbers, default=row[2])))
        elif old:
            wanted.append(tuple(old))
    wanted.sort(key=lambda row: row[0])
    if wanted != rows_of(connection, COUNTERS):
        connection.execute(f"DELETE FROM main.{COUNTERS}")
        for row in wanted:
            _put(connection, COUNTERS, list(row))


def can_edit_catalogue(connection: sqlite3.Connection) -> bool:
    """A build in defensive mode forbids that, and writes to the parts of a virtual table too."""
    connection.execute("PRAGMA writable_schema = ON")
    try:
        connection.execute("UPDATE main.sqlite_master SET sql = sql WHERE 0")
    except sqlite3.OperationalError:
        return False
    finally:
        connection.execute("PRAGMA writable_schema = OFF")
    return True


def reread_catalogue(connection: sqlite3.Connection) -> None:
    """Makes this connection, and after COMMIT every other, forget what it knows of the schema."""
    name = own_name()
    for statement in ("CREATE VIEW main.{} AS SELECT 1", "DROP VIEW main.{}", "SAVEPOINT {}"):
        connection.execute(statement.format(name))
    connection.execute(f"ROLLBACK TO {name}")
    connection.execute(f"RELEASE {name}")
    # A text that does not parse fails here, while it can still be rolled back.
    connection.execute("SELECT count(*) FROM main.sqlite_master").fetchall()


@contextmanager
def _editing_catalogue(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("PRAGMA writable_schema = ON")
    try:
        yield
    finally:
        connection.execute("PRAGMA writable_schema = OFF")
    reread_catalogue(connection)


def respell(connection: sqlite3.Connection, wanted: list[SchemaObject]) -> None:
    """Gives objects these texts, which must differ from theirs only in names, quotes and spaces."""
    now = set(objects(connection))
    if wanted := [entry for entry in wanted if entry not in now]:
        with _editing_catalogue(connection):
            update = "UPDATE main.sqlite_master SET tbl_name = ?3, sql = ?4 WHERE type = ?1 AND name = ?2"
            connection.executemany(update, wanted)


def drop_unused_counters(connection: sqlite3.Connection) -> None:
    """The first AUTOINCREMENT brought this table, which SQLite drops only under another name."""
    if not exists(connection, COUNTERS) or rows_of(connection, COUNTERS):
        return
    if any(entry.kind == "table" and has_counter(entry.sql) for entry in objects(connection)):
        return
    name = own_name()
    with _editing_catalogue(connection):
        connection.execute(
            "UPDATE main.sqlite_master SET name = ?1, tbl_name = ?1, sql = ?2 WHERE name = ?3",
            [name, f"CREATE TABLE {name} (name, seq)", COUNTERS],
        )
    connection.execute(f"DROP TABLE main.{name}")


def read_order(connection: sqlite3.Connection) -> list[Any]:
    return connection.execute(f"SELECT {_IDENTITY} FROM main.sqlite_master ORDER BY rowid").fetchall()


def restore_order(connection: sqlite3.Connection, orders: list[list[Any]]) -> None:
    """Dumps list objects in the catalogue's order, and triggers fire by it. The first of `orders` counts most.

    In each of them a table comes before what belongs to it, as SQLite needs, so it does in the result.
    """
    ranks: dict[Any, int] = {}
    for entry in (tuple(entry) for order in orders for entry in order):
        ranks.setdefault(entry, len(ranks))
    rows = connection.execute(f"SELECT rowid, {_IDENTITY} FROM main.sqlite_master ORDER BY rowid").fetchall()
    wanted = sorted(rows, key=lambda row: ranks.get(row[1:], len(ranks)))
    moves = [(place[0], row[0]) for place, row in zip(rows, wanted) if place != row]
    if moves:
        with _editing_catalogue(connection):
            connection.executemany("UPDATE main.sqlite_master SET rowid = -? WHERE rowid = ?", moves)
            connection.execute("UPDATE main.sqlite_master SET rowid = -rowid WHERE rowid < 0")
