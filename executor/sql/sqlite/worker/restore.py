"""Putting captured rows back, inside a transaction that the caller ends.

What cascades and triggers did is among the captured rows, so neither runs again: foreign keys are off and are
checked at the end, and the triggers are dropped and made anew.
"""

from __future__ import annotations

import sqlite3
from typing import Any

from executor.sql.sqlite.worker.tables import (
    Obstacle,
    layout,
    objects,
    orphans,
    quote,
    same,
    with_children,
)


class SqliteRestore:
    """Call `take_out` with every new row, then `put_back` with every old one, then `finish`.

    A hidden rowid that a later row has taken is given up, unless `strict`: it is then the only sign that the
    old row may never have left.
    """

    def __init__(self, connection: sqlite3.Connection, manifest: dict[str, Any], strict: bool) -> None:
        self._connection, self._manifest, self._strict = connection, manifest, strict
        self._tables = {table["name"]: table for table in manifest["tables"]}
        self._displaced: list[tuple[str, Any]] = []
        added, now = [tuple(entry) for entry in manifest["added"]], objects(connection)
        self._created = [name for kind, name, _, _ in added if kind == "table"]
        for entry in added:
            if entry not in now:
                raise Obstacle(entry[1], "was altered or dropped later")
        created = {name.lower() for kind, name, _, _ in added if kind in ("table", "view")}
        for entry in now:
            if entry[2].lower() in created and entry not in added:
                raise Obstacle(entry[2], f"has since been given the {entry[0]} {entry[1]}")
        self._related = {name for table in self._tables for name in with_children(connection, table)}
        self._orphans = orphans(connection, self._related)
        written = {name.lower() for name in self._tables}
        self._triggers = [e for e in now if e[0] == "trigger" and e[2].lower() in written and e not in added]
        for kind, name, _, _ in (*self._triggers, *added):
            if kind != "table":
                connection.execute(f"DROP {kind} IF EXISTS main.{quote(name)}")
        self._define(tables=True)
        for name, table in self._tables.items():
            if {"name": name, **layout(connection, name)} != table:
                raise Obstacle(name, "was altered or dropped later")

    def _define(self, tables: bool) -> None:
        for kind, name, _, sql in self._manifest["removed"]:
            if (kind == "table") == tables:
                try:
                    self._connection.execute(sql)
                except (sqlite3.OperationalError, sqlite3.IntegrityError) as error:
                    raise Obstacle(name, f"cannot be made again: {error}") from error

    def _where(self, name: str) -> str:
        table = self._tables[name]
        return f"main.{quote(name)} WHERE " + " AND ".join(
            f"{key} = ?" for key in table["columns"][: table["keys"]]
        )

    def take_out(self, name: str, rows: list[Any]) -> None:
        table = self._tables[name]
        select = f"SELECT {', '.join(table['columns'])} FROM {self._where(name)}"
        keys = [row[: table["keys"]] for row in rows]
        for key, row in zip(keys, rows):
            if not same(self._connection.execute(select, key).fetchone(), row):
                raise Obstacle(name, "has rows that were changed or deleted later")
        self._connection.executemany(f"DELETE FROM {self._where(name)}", keys)

    def _insert(self, name: str, rows: list[Any]) -> None:
        columns = self._tables[name]["columns"]
        insert = f"INSERT OR ABORT INTO main.{quote(name)} ({', '.join(columns)})"
        try:
            self._connection.executemany(f"{insert} VALUES ({', '.join('?' * len(columns))})", rows)
        except sqlite3.IntegrityError as error:
            raise Obstacle(name, f"has later rows that are in the way ({error})") from error

    def put_back(self, name: str, rows: list[Any]) -> None:
        if self._tables[name]["hidden"] and not self._strict:
            taken = f"SELECT 1 FROM {self._where(name)}"
            free = []
            for row in rows:
                if self._connection.execute(taken, row[:1]).fetchone():
                    self._displaced.append((name, [None, *row[1:]]))
                else:
                    free.append(row)
            rows = free
        self._insert(name, rows)

    def finish(self) -> None:
        run = self._connection.execute
        for name, row in self._displaced:
            self._insert(name, [row])
        for name in self._created:
            if run(f"SELECT 1 FROM main.{quote(name)}").fetchone():
                raise Obstacle(name, "has rows that were added later")
            run(f"DROP TABLE main.{quote(name)}")
        self._define(tables=False)
        for *_, sql in self._triggers:
            run(sql)
        for name, counter in self._manifest["counters"]:
            run("DELETE FROM main.sqlite_sequence WHERE name = ?", [name])
            run("INSERT INTO main.sqlite_sequence VALUES (?, ?)", [name, counter])
        at_first = dict(self._manifest["orphans"])
        for name, count in orphans(self._connection, self._related).items():
            if count > max(self._orphans[name], at_first.get(name, 0)):
                raise Obstacle(name, "would be left with rows that refer to nothing")
