"""The log of one table's writes, which temporary triggers keep in a temporary table.

It holds a row's image before each change, and each key that is new after one. So a key's first entry says what
was there at the start: an image, or nothing. Its slots are the columns that the table had at the start.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple

from executor.sql.sqlite.worker.tables import Layout, in_main, own_name

IMAGE, _INSERTED, _UPDATED, _DELETED = range(4)
_EVENTS = ("AFTER INSERT", "AFTER UPDATE", "AFTER DELETE", "BEFORE UPDATE", "BEFORE DELETE")


class Log(NamedTuple):
    """With no columns in `start`, it only counts. `sources` gives the slot of each column that a table has now."""

    name: str
    start: Layout

    @classmethod
    def create(cls, connection: sqlite3.Connection, start: Layout) -> Log:
        log = cls(own_name(), start)
        slots = "".join(f", c{slot}" for slot in range(len(start.columns)))
        connection.execute(f"CREATE TEMP TABLE {log.name} (event{slots})")
        return log

    def _entry(self, event: int, values: dict[int, str]) -> str:
        slots = "".join(f", c{slot}" for slot in values)
        return f"INSERT INTO {self.name} (event{slots}) SELECT {', '.join([str(event), *values.values()])}"

    def _image(self, row: str, now: Layout, sources: Sequence[int | None]) -> dict[int, str]:
        return {slot: f"{row}.{column}" for column, slot in zip(now.columns, sources) if slot is not None}

    def attach(
        self, connection: sqlite3.Connection, table: str, now: Layout, sources: Sequence[int | None]
    ) -> None:
        key = now.columns[: self.start.keys]
        kept = " AND ".join(f"OLD.{column} = NEW.{column} COLLATE BINARY" for column in key)
        moved = (f"CASE WHEN {kept} THEN NULL ELSE NEW.{column} END" for column in key)
        entries = [
            self._entry(_INSERTED, dict(enumerate(f"NEW.{column}" for column in key))),
            self._entry(_UPDATED, dict(enumerate(moved))),
            self._entry(_DELETED, {}),
        ]
        if key:
            entries += 2 * [self._entry(IMAGE, self._image("OLD", now, sources))]
        for number, (event, entry) in enumerate(zip(_EVENTS, entries)):
            trigger = f"{self.name}_{number} {event} ON {in_main(table)}"
            connection.execute(f"CREATE TEMP TRIGGER {trigger} BEGIN {entry}; END")

    def detach(self, connection: sqlite3.Connection) -> None:
        for number in range(len(_EVENTS)):
            connection.execute(f"DROP TRIGGER IF EXISTS temp.{self.name}_{number}")

    def copy_whole(
        self, connection: sqlite3.Connection, table: str, now: Layout, sources: Sequence[int | None]
    ) -> None:
        connection.execute(f"{self._entry(IMAGE, self._image('t', now, sources))} FROM {in_main(table)} t")

    def tally(self, connection: sqlite3.Connection, after: int) -> Any:
        """The entries after this one: all, then inserts, updates and deletes."""
        sums = (f"count(*) FILTER (WHERE event = {event})" for event in (_INSERTED, _UPDATED, _DELETED))
        query = f"SELECT count(*), {', '.join(sums)} FROM {self.name} WHERE rowid > ?"
        return connection.execute(query, [after]).fetchone()

    def first_entries(self, after: int = 0) -> str:
        """A query for each key's first entry after this one. `entry` is its number."""
        keys = ", ".join(f"c{slot}" for slot in range(self.start.keys))
        logged = f"{self.name} WHERE rowid > {after} AND c0 IS NOT NULL"
        return f"SELECT min(rowid) AS entry, * FROM {logged} GROUP BY {keys}"

    def _pair(self, existed: str, now: Layout | None) -> str:
        old = [f"f.c{slot}" for slot in range(len(self.start.columns))]
        new = [f"t.{column}" for column in now.columns] if now else ["NULL"]
        growth = f"({new[0]} IS NOT NULL) - ({existed})"
        return ", ".join([f"CASE WHEN {existed} THEN f.c0 END", *old[1:], *new, growth])

    def touched_pairs(self, table: str | None, now: Layout) -> str:
        """A query for each touched key's row at the start, its row now, and how many rows that adds: 1, 0 or -1.

        A row that is not there starts with NULL, which no key does. A dropped table's rows are just that NULL.
        """
        pair = self._pair(f"f.event = {IMAGE}", None if table is None else now)
        query = f"SELECT {pair} FROM ({self.first_entries()}) f"
        if table is None:
            return query
        return f"{query} LEFT JOIN {in_main(table)} t ON {match_key('t', now, 'f.c')}"

    def _matched(self, table: str, now: Layout, sources: Sequence[int | None]) -> str:
        """Joins each row at the start, `f`, with the row of another table, `t`, that stands for it.

        Rows are matched by a declared key that both have, or else by all that they share, equal ones in their
        order. A key may have changed its type. Undo is exact however they are matched.
        """
        shared = {
            slot: place for place, slot in enumerate(sources) if slot is not None and place >= now.hidden
        }
        new_key = [slot for slot, place in shared.items() if place in now.declared_key]
        by = list(shared)
        if self.start.primary and all(slot in shared for slot in self.start.declared_key):
            by = list(self.start.declared_key)
        elif now.primary and len(new_key) == now.primary:
            by = new_key

        def side(values: list[str], entry: str, key: list[str], order: str) -> str:
            texts = [f"CAST({value} AS TEXT) COLLATE BINARY" for value in values]
            fields = [f"{entry} AS entry", *(f"+{part} AS k{n}" for n, part in enumerate(key))]
            fields += [f"{text} AS m{n}" for n, text in enumerate(texts)]
            turn = f"row_number() OVER (PARTITION BY {', '.join(texts)} ORDER BY {order}) AS turn"
            return f"SELECT {', '.join(fields)}, {turn}"

        key = [f"t.{column}" for column in now.columns[: now.keys]]
        # With nothing shared, no row stands for another.
        old = side([f"c{slot}" for slot in by] or ["0"], "entry", ["NULL"] * now.keys, "c0")
        new = side([f"t.{now.columns[shared[slot]]}" for slot in by] or ["1"], "NULL", key, key[0])
        both = f"{old} FROM ({self.first_entries()}) WHERE event = {IMAGE} UNION ALL {new} FROM {in_main(table)} t"
        links = "max(entry) AS entry" + "".join(f", max(k{n}) AS k{n}" for n in range(now.keys))
        groups = "".join(f"m{n}, " for n in range(len(by) or 1))
        return (
            f"(SELECT {links} FROM ({both}) GROUP BY {groups}turn) l LEFT JOIN {self.name} f ON f.rowid = l.entry "
            f"LEFT JOIN {in_main(table)} t ON {match_key('t', now, 'l.k')}"
        )

    def all_pairs(self, table: str, now: Layout, sources: Sequence[int | None]) -> str:
        """Like `touched_pairs`, for a table that took the place of one that was copied whole."""
        return f"SELECT {self._pair('f.event IS NOT NULL', now)} FROM {self._matched(table, now, sources)}"

    def differences(
        self, connection: sqlite3.Connection, table: str, now: Layout, sources: Sequence[int | None]
    ) -> tuple[int, int, int]:
        """How many of `all_pairs` were inserted, updated and deleted. A change of type alone is no update."""
        equal = [
            f"t.{now.columns[place]} IS +f.c{slot} COLLATE BINARY"
            for place, slot in enumerate(sources)
            if slot is not None and place >= now.hidden
        ]
        # AND would nest deeper than SQLite allows for a wide table.
        changed = f"l.entry IS NOT NULL AND l.k0 IS NOT NULL AND 0 IN ({', '.join(equal)})"
        sums = (f"count(*) FILTER (WHERE {test})" for test in ("l.entry IS NULL", changed, "l.k0 IS NULL"))
        query = f"SELECT {', '.join(sums)} FROM {self._matched(table, now, sources)}"
        inserted, updated, deleted = connection.execute(query).fetchone()
        return inserted, updated, deleted


def match_key(row: str, now: Layout, slots: str) -> str:
    """The first comparison can use the table's index, and the second is exact."""
    key = enumerate(now.columns[: now.keys])
    return " AND ".join(f"{row}.{c} = {slots}{n} AND {row}.{c} = {slots}{n} COLLATE BINARY" for n, c in key)
