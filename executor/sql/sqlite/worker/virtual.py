"""Virtual tables. Each keeps its data in ordinary tables, its parts, which capture copies and compares.

No trigger is put on a part: a module writes there from inside SQLite's own handling of savepoints.
"""

from __future__ import annotations

import sqlite3

from executor.sql.sqlite.worker.codec import pack
from executor.sql.sqlite.worker.tables import column_names, in_main, own_name
from executor.sql.sqlite.worker.tokens import quote, tokens, unquote

# The part that has a row for each of the table's comes first.
_FTS3 = ("content", "docsize", "segments", "segdir", "stat")
_RTREE = ("rowid", "node", "parent")
_PARTS = {
    "fts3": _FTS3,
    "fts4": _FTS3,
    "fts5": ("content", "docsize", "data", "idx", "config"),
    "rtree": _RTREE,
    "rtree_i32": _RTREE,
}
# Each transaction that writes a virtual table copies it, so a larger one is not captured.
_MOST_ROWS, _MOST_BYTES = 200_000, 64 << 20


def is_virtual(sql: str) -> bool:
    return sql.startswith("CREATE VIRTUAL")


def _module(sql: str) -> tuple[str, str | None]:
    """Its name, and its `content` option."""
    words = list(tokens(sql))
    words = words[words.index("using") + 1 :]
    options = (words[at + 2] for at in range(len(words) - 2) if words[at : at + 2] == ["content", "="])
    content = next(options, None)
    return unquote(words[0]), "" if content in (",", ")") else content and unquote(content)


def parts(table: str, tables: dict[str, str]) -> list[str]:
    module, content = _module(tables[table])
    suffixes = (suffix for suffix in _PARTS.get(module, ()) if suffix != "content" or content is None)
    return [f"{table}_{suffix}" for suffix in suffixes if f"{table}_{suffix}" in tables]


def owners(tables: dict[str, str]) -> dict[str, str]:
    """Maps each virtual table, and each part of one, to that table."""
    virtual = [name for name, sql in tables.items() if is_virtual(sql)]
    return {part: name for name in virtual for part in (name, *parts(name, tables))}


def holds_rows(part: str) -> bool:
    return part.endswith(("_content", "_docsize", "_rowid"))


def is_small(connection: sqlite3.Connection, its_parts: list[str]) -> bool:
    rows = size = 0
    for part in its_parts:
        lengths = " + ".join(f"total(length({quote(name)}))" for name in column_names(connection, part))
        query = f"SELECT count(*), {lengths} FROM (SELECT * FROM {in_main(part)} LIMIT {_MOST_ROWS + 1})"
        more_rows, more_size = connection.execute(query).fetchone()
        rows, size = rows + more_rows, size + more_size
        if rows > _MOST_ROWS or size > _MOST_BYTES:
            return False
    return True


def digest(connection: sqlite3.Connection, its_parts: list[str]) -> str:
    import hashlib

    total = hashlib.sha256()
    for part in its_parts:
        rows = connection.execute(f"SELECT * FROM {in_main(part)}")
        while batch := rows.fetchmany(100):
            total.update(pack(batch))
    return total.hexdigest()


def is_index(part: str) -> bool:
    """Whether `reindex` makes this part."""
    return not part.endswith(("_content", "_config"))


def flush(connection: sqlite3.Connection) -> None:
    """Makes full-text tables write to their parts what they hold in memory."""
    name = own_name()
    connection.execute(f"SAVEPOINT {name}")
    connection.execute(f"RELEASE {name}")


def can_reindex(sql: str) -> bool:
    """Whether it is a full-text index that can be made again from its text."""
    module, content = _module(sql)
    return module.startswith("fts") and content != ""


def reindex(connection: sqlite3.Connection, table: str) -> None:
    connection.execute(f"INSERT INTO {in_main(table)} ({quote(table)}) VALUES ('rebuild')")
    flush(connection)


def is_sound(connection: sqlite3.Connection, table: str, sql: str) -> bool:
    """Whether its index agrees with its rows. Reads all of it."""
    module, _ = _module(sql)
    try:
        if module.startswith("rtree"):
            return bool(connection.execute("SELECT rtreecheck('main', ?) = 'ok'", [table]).fetchone()[0])
        # Without the rank, FTS5 does not look at text that another table holds.
        columns, values = (", rank", ", 1") if module == "fts5" else ("", "")
        connection.execute(
            f"INSERT INTO {in_main(table)} ({quote(table)}{columns}) VALUES ('integrity-check'{values})"
        )
    except sqlite3.DatabaseError:
        if not connection.in_transaction:
            raise
        return False
    return True
