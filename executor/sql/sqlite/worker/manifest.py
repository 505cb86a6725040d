"""What a transaction leaves for its undo: how each table differs from the one at the start, and which rows do.

A chunk is a list of pairs: a row at the start, the row at the end, and the growth, all in one flat tuple. A row that
is not there starts with NULL. Where a whole table was compared, a value that is in both rows is left out as `...`.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Generator
from contextlib import closing
from operator import itemgetter
from typing import Any, NamedTuple
from zlib import crc32

from executor.sql.sqlite.worker import internals, virtual
from executor.sql.sqlite.worker.capture import Capture
from executor.sql.sqlite.worker.codec import batches, is_raw_text, pack, same
from executor.sql.sqlite.worker.lineage import Table
from executor.sql.sqlite.worker.tables import Layout, Obstacle, SchemaObject, in_main, layout, table_texts
from executor.sql.sqlite.worker.tokens import assigned, fold

_CHUNK_ROWS = 2000
# How a table gets its old definition back: it has it, only its references or its own names differ, or it is made anew.
KEEP, RESPELL, RENAME, REMAKE = "keep", "respell", "rename", "remake"


class TableChange(NamedTuple):
    """A table's name, columns and SQL before the action and after it. A name is None where there is no table."""

    before: str | None
    after: str | None
    old: Layout
    new: Layout
    # For each new column, its place among the old.
    slots: list[int | None]
    way: str = KEEP
    old_sql: str = ""
    new_sql: str = ""
    rebuilt: bool = False
    # The places of the new columns that only a trigger keeps up, such as updated_at.
    stamps: tuple[int, ...] = ()
    part_of: str | None = None

    @classmethod
    def read(cls, fields: list[Any]) -> TableChange:
        change = cls(*fields)
        return change._replace(old=Layout(*change.old), new=Layout(*change.new))


def fingerprint(entry: SchemaObject) -> int:
    return crc32(entry.sql.encode(errors="replace"))


def from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Then no table was altered, and the tables that were made or dropped were listed with other objects."""
    made, dropped = (table_texts([*map(SchemaObject._make, manifest[key])]) for key in ("added", "removed"))
    tables = []
    for table in manifest["tables"]:
        name, shape = table["name"], [table["columns"], table["keys"], table["hidden"]]
        names = (None if name in made else name, None if name in dropped else name)
        slots = list(range(len(table["columns"])))
        tables.append([*names, shape, shape, slots, KEEP, dropped.get(name, ""), made.get(name, "")])
    return {
        "tables": tables,
        **{key: [entry for entry in manifest[key] if entry[0] != "table"] for key in ("added", "removed")},
        "counters": [[name, None, [1, name, counter], None] for name, counter in manifest["counters"]],
        "orphans": manifest["orphans"],
    }


class Manifest:
    """Raises Obstacle if an undo could not be exact."""

    def __init__(self, capture: Capture) -> None:
        capture.search_for_orphans()
        if capture.gap:
            raise Obstacle(capture.gap)
        self._capture, self._connection = capture, capture.connection
        self._start = table_texts(capture.at_start)
        replaced = {table.replaces for table in capture.live.values()}
        self._tables = [(table, self._change_of(table)) for table in capture.live.values()]
        self._tables += [(t, self._drop_of(t)) for name, t in capture.dropped.items() if name not in replaced]
        self._changes = [change for _, change in self._tables] + self._respelled()
        if any(change.part_of for change in self._changes) and not self._can_edit():
            raise Obstacle("this build of SQLite cannot put back the parts of a virtual table")

    def _can_edit(self) -> bool:
        return internals.can_edit_catalogue(self._connection)

    def _change_of(self, table: Table) -> TableChange:
        before, slots = table.stands_for, table.slots()
        old, new_sql = self._capture.log_of(table).start, self._capture.texts[table.name]
        change = TableChange(before, table.name, old, table.layout, slots, part_of=table.part_of)
        if before is None:
            return change._replace(new_sql=new_sql)
        change = change._replace(stamps=self._stamps(table), rebuilt=table.replaces is not None)
        if self._start[before] == new_sql and slots == list(range(len(slots))):
            return change
        way = REMAKE if table.altered or change.rebuilt or not self._can_edit() else RENAME
        return change._replace(way=way, old_sql=self._start[before], new_sql=new_sql)

    def _drop_of(self, table: Table) -> TableChange:
        assert table.origin is not None
        old, old_sql = table.log.start, self._start[table.origin]
        return TableChange(table.origin, None, old, old, [], old_sql=old_sql, part_of=table.part_of)

    def _respelled(self) -> list[TableChange]:
        """Tables that were not touched, but whose references a rename rewrote."""
        changes = []
        for name, new_sql in self._capture.texts.items():
            old_sql = self._start.get(name, new_sql)
            if old_sql != new_sql and name not in self._capture.live and not virtual.is_virtual(new_sql):
                shape, way = layout(self._connection, name), RESPELL if self._can_edit() else REMAKE
                slots: list[int | None] = [*range(len(shape.columns))]
                changes.append(TableChange(name, name, shape, shape, slots, way, old_sql, new_sql))
        return changes

    def _stamps(self, table: Table) -> tuple[int, ...]:
        """A total or a count that a trigger works out from what the action wrote is not one: it would go stale."""
        sets = [(column, trigger) for log, column, trigger in self._capture.updated if log == table.log.name]
        direct = {column for column, trigger in sets if trigger is None}
        stamps = {column for column, _ in sets} - direct
        triggers = {e.name: e for e in self._capture.objects if e.kind == "trigger"} if stamps else {}
        for column, name in sets:
            if column in stamps:
                trigger = triggers.get(name or "")
                is_own = trigger and fold(trigger.table) == fold(table.name)
                inputs = direct if is_own else {column, "new", "old", "select"}
                if trigger is None or assigned(trigger.sql, column) & inputs:
                    stamps.remove(column)
        return tuple(place for column, place in table.layout.places().items() if column in stamps)

    def _counters(self) -> list[Any]:
        start = {row[1]: row for row in self._capture.counters_at_start}
        end = {row[1]: row[2] for row in internals.rows_of(self._connection, internals.COUNTERS)}
        moved = [c for c in self._changes if c.before != c.after or c.way != KEEP or c.rebuilt]
        changes = [
            [c.before if internals.has_counter(self._start.get(c.before or "", "")) else None, c.after]
            for c in moved
        ]
        named = {name for change in changes for name in change}
        for name in {**start, **end}:
            if name not in named and (start[name][2] if name in start else None) != end.get(name):
                changes.append([name, name])
        return [[before, after, start.get(before), end.get(after)] for before, after in changes]

    def _rehearse(self, removed: list[SchemaObject]) -> None:
        """A definition may need a function or a collation that only the application has."""
        remade = {fold(c.before) for c in self._changes if c.before and (c.after is None or c.way == REMAKE)}
        remade.update(fold(entry.table) for entry in removed if entry.kind == "index")
        with closing(sqlite3.connect(":memory:")) as scratch:
            for entry in self._capture.at_start:
                if entry.kind in ("table", "index") and fold(entry.table) in remade:
                    try:
                        scratch.execute(entry.sql)
                    except (sqlite3.Error, UnicodeError) as error:
                        raise Obstacle(entry.name, f"could not be made again: {error}") from error

    def _virtual_tables(self) -> dict[str, Any]:
        capture = self._capture
        written = {c.part_of for c in self._changes if c.part_of and c.after} | capture.virtual_made
        return {
            "written": [
                (
                    name,
                    capture.texts[name],
                    virtual.digest(self._connection, virtual.parts(name, capture.texts)),
                )
                for name in sorted(written)
            ],
            "made": sorted(capture.virtual_made),
            "dropped": [(name, self._start[name], sound) for name, sound in capture.virtual_dropped.items()],
        }

    def fields(self) -> dict[str, Any]:
        capture = self._capture
        fields = {
            "tables": self._changes,
            "counters": self._counters(),
            "orphans": list(capture.orphans.items()),
            "virtual": self._virtual_tables(),
            "schema_version": self._connection.execute("PRAGMA main.schema_version").fetchone()[0],
        }
        if capture.before_definitions is None:
            return fields
        _, statistics, order = capture.before_definitions
        at_start, now, kept = (
            set(capture.at_start),
            set(capture.objects),
            internals.read_statistics(self._connection),
        )
        removed = [entry for entry in capture.at_start if entry not in now and entry.kind != "table"]
        self._rehearse(removed)
        return {
            **fields,
            "added": [entry for entry in capture.objects if entry not in at_start and entry.kind != "table"],
            "removed": removed,
            "known": [fingerprint(entry) for entry in capture.objects],
            "header": capture.header_changes(),
            "statistics": pack([*(set(statistics) - set(kept))]).hex(),
            "order": order,
        }

    def chunks(self, number: int) -> Generator[bytes, None, None]:
        """The rows of the table with this number. Most writes are never undone, so few rows are looked at here."""
        if number >= len(self._tables):
            return
        table, change = self._tables[number]
        log, growth = self._capture.log_of(table), []
        if change.before is None:
            if table.part_of and virtual.is_index(table.name):
                return
            query = f"SELECT NULL, {', '.join(table.layout.columns)}, 1 FROM {in_main(table.name)}"
        elif table.is_compared and change.after is not None:
            query = log.all_pairs(table.name, table.layout, change.slots)
        else:
            query = log.touched_pairs(change.after, table.layout)
        is_whole = change.before is not None and change.after is not None and (table.copied or change.rebuilt)
        is_utf8 = self._connection.execute("PRAGMA encoding").fetchone()[0] == "UTF-8"

        def packed(pairs: list[Any]) -> bytes:
            growth.append(sum(map(itemgetter(-1), pairs)))
            if not is_utf8 and any(is_raw_text(value) for pair in pairs for value in pair):
                raise Obstacle(table.name, "holds text that is not valid UTF-16")
            return pack(_differing(change, pairs) if is_whole else pairs)

        with closing(self._connection.execute(query)) as cursor:
            yield from batches(cursor, packed, _CHUNK_ROWS)
        if not (table.is_compared or table.part_of) and sum(growth) != table.counts[0] - table.counts[2]:
            raise Obstacle("the rows captured in", table.name, "do not match the engine's own count")


def _differing(change: TableChange, pairs: list[Any]) -> list[Any]:
    width, new = len(change.old.columns), change.new
    shared = [(slot, width + place) for place, slot in enumerate(change.slots) if slot is not None]
    alike = len(shared) == width == len(new.columns)
    # With no declared key, only a row's values show that it is still the same row.
    needed = width + (new.declared_key.stop if new.primary else len(new.columns))
    differing = []
    for pair in pairs:
        if pair[0] is not None and pair[width] is not None:
            equal = [(old, now) for old, now in shared if same(pair[old], pair[now])]
            if alike and len(equal) == width:
                continue
            pair = list(pair)
            for old, now in equal:
                pair[old] = ...
                if now >= needed:
                    pair[now] = ...
        differing.append(pair)
    return differing
