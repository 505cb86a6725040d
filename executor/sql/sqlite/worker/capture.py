"""Following each table through a transaction: its writes, its changes of shape, and the table that replaces it.

Each statement's log entries are checked against SQLite's own count.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from executor.sql.sqlite.worker import internals, virtual
from executor.sql.sqlite.worker.authorizer import Reach
from executor.sql.sqlite.worker.foreign_keys import ForeignKeys
from executor.sql.sqlite.worker.lineage import NO_ROWS, Table, add_counts
from executor.sql.sqlite.worker.log import Log
from executor.sql.sqlite.worker.tables import (
    Layout,
    layout,
    objects,
    size,
    table_texts,
    unnoticed,
)
from executor.sql.sqlite.worker.tokens import alteration, fold, may_replace, read_copy

_NO_COLUMNS = Layout([], 0, False)


class Capture:
    """`without_orphans` holds the tables that are known to have none, and is added to.

    A savepoint keeps a `copy`. The logs are in the database, and so are rolled back with it.
    """

    def __init__(self, connection: sqlite3.Connection, without_orphans: set[str]) -> None:
        self.connection, self._without_orphans = connection, without_orphans
        self.at_start = self.objects = objects(connection)
        self._read_catalogue()
        self.counters_at_start = internals.rows_of(connection, internals.COUNTERS)
        # The header, the statistics and the catalogue's order, from just before the first definition.
        self.before_definitions: tuple[dict[str, int], list[Any], list[Any]] | None = None
        self.live: dict[str, Table] = {}
        # By their names at the start.
        self.dropped: dict[str, Table] = {}
        # The name that each dropped table, or the latest one in its place, had last: with the columns it had then.
        self._vacated: dict[str, Table] = {}
        self.virtual_made: set[str] = set()
        # Each virtual table that was dropped, and whether its index agreed with its rows.
        self.virtual_dropped: dict[str, bool] = {}
        # At most this many more of a table's rows were orphans at the start than are now.
        self.orphans: dict[str, int] = {}
        # The log, the column's name and the trigger of each column that was set.
        self.updated: set[tuple[str, str, str | None]] = set()
        self._other_counts: dict[str, tuple[int, ...]] = {}
        self._logs: list[Log] = []
        self.gap = ""

    def copy(self) -> Capture:
        """What is only ever replaced is shared, so the cost does not grow with the schema."""
        twin = object.__new__(Capture)
        vars(twin).update(vars(self))
        for name in ("live", "dropped", "_vacated", "virtual_made", "virtual_dropped", "orphans", "updated"):
            setattr(twin, name, getattr(self, name).copy())
        twin._other_counts, twin._logs = self._other_counts.copy(), self._logs.copy()
        return twin

    def _read_catalogue(self) -> None:
        self.texts = table_texts(self.objects)
        self.keys = ForeignKeys(self.connection, self.texts)
        self.owners = virtual.owners(self.texts)
        self._triggered = {fold(entry.table) for entry in self.objects if entry.kind == "trigger"}
        self._replacing = {fold(entry.table) for entry in self.objects if may_replace(entry.sql)}
        changed = () if self.objects is self.at_start else set(self.at_start) ^ set(self.objects)
        self._defined = {entry.name for entry in changed}

    def _change(self, name: str, /, **fields: Any) -> Table:
        table = self.live[name] = self.live[name]._replace(**fields)
        return table

    def _track(self, name: str, is_new: bool = False) -> Table:
        if name not in self.live:
            now = layout(self.connection, name)
            self._logs.append(Log.create(self.connection, _NO_COLUMNS if is_new else now))
            sources = tuple(None if is_new else (name, place) for place in range(len(now.columns)))
            origin = None if is_new else name
            self.live[name] = Table(self._logs[-1], origin, name, now, sources, self.owners.get(name))
        if not self.live[name].layout.columns:
            self.gap = self.gap or f"{name} has columns that hide its rowid"
        return self.live[name]

    def _attach(self, name: str) -> None:
        table = self._track(name)
        if not table.attached:
            slots = [] if table.origin is None else table.slots()
            table.log.attach(self.connection, name, table.layout if slots else _NO_COLUMNS, slots)
            self._change(name, attached=True)

    def _copy_whole(self, name: str) -> None:
        table = self._track(name)
        if table.origin is not None and table.layout.columns and not table.copied:
            with unnoticed(self.connection):
                table.log.copy_whole(self.connection, name, table.layout, table.slots())
            entries = table.log.tally(self.connection, table.counted_to)[0]
            self._change(name, copied=True, counted_to=table.counted_to + entries)

    def _copy_virtual(self, name: str) -> None:
        parts = virtual.parts(name, self.texts)
        if not all(part in self.live for part in parts):
            if not (parts and virtual.is_small(self.connection, parts)):
                self.gap = self.gap or f"{name} is a virtual table that is too large to compare"
                return
            for part in parts:
                self._copy_whole(part)
        for part in parts:
            self._change(part, estimated=True)

    def _count_other(self, name: str, counts: tuple[int, ...]) -> None:
        self._other_counts[name] = add_counts(self._other_counts.get(name, NO_ROWS), counts)

    @contextmanager
    def writing(self, text: str, reach: Reach) -> Iterator[None]:
        """Run one statement that writes rows inside this."""
        connection = self.connection
        names = sorted(name for name in reach.written if name in self.texts and name not in self.owners)
        virtuals = {self.owners[name] for name in reach.written if name in self.owners}
        folded = set(map(fold, reach.written))
        # The rows that REPLACE deletes fire triggers only if triggers may recurse, which would change the user's.
        replaces = bool(folded & self._replacing) or may_replace(text)
        recursive = replaces and not folded & self._triggered
        for name in names:
            self._attach(name)
        sizes = {name: size(connection, name) for name in names} if replaces and not recursive else {}
        for name in sizes:
            self._copy_whole(name)
        for name in virtuals:
            self._copy_virtual(name)
        for name, column, trigger in reach.updated:
            if name in names:
                self.updated.add((self.live[name].log.name, fold(column), trigger))
        counters = self._counters() if internals.COUNTERS in reach.written else None
        changes_before = connection.total_changes
        if recursive:
            connection.execute("PRAGMA recursive_triggers = ON")
        try:
            yield
        finally:
            if recursive:
                connection.execute("PRAGMA recursive_triggers = OFF")
        unexplained, leeway = connection.total_changes - changes_before, 0
        for name in names:
            table = self.live[name]
            entries, inserted, updated, deleted = table.log.tally(connection, table.counted_to)
            unexplained -= entries + inserted + updated + deleted
            leeway += deleted * recursive
            if name in sizes:
                deleted = sizes[name] + inserted - size(connection, name)
            counts = add_counts(table.counts, (inserted, updated, deleted))
            self._change(name, counts=counts, counted_to=table.counted_to + entries, estimated=True)
        if len(names) == 1 and self.live[names[0]].origin is None:
            self._follow_copy(names[0], text)
        if virtuals:
            self._count_virtual(virtuals, unexplained)
        elif counters is not None:
            now = self._counters()
            changed = sum(now.get(rowid, row) != row for rowid, row in counters.items())
            added, removed = now.keys() - counters.keys(), counters.keys() - now.keys()
            self._count_other(internals.COUNTERS, (len(added), changed, len(removed)))
        elif not reach.writes_temporary and not -leeway <= unexplained <= 0:
            self._count_other("(internal tables)", (0, max(unexplained, 0), 0))
            self.gap = self.gap or "the rows captured do not match the engine's own count"
        for name in reach.written - {internals.COUNTERS}:
            if name.startswith("sqlite_"):
                self.gap = self.gap or f"{name} belongs to SQLite"

    def _counters(self) -> dict[int, Any]:
        return {row[0]: row for row in internals.rows_of(self.connection, internals.COUNTERS)}

    def _count_virtual(self, names: set[str], changes: int) -> None:
        with unnoticed(self.connection):
            virtual.flush(self.connection)
        for name in names:
            if not any(part in self.live for part in virtual.parts(name, self.texts)):
                self._count_other("(virtual tables and their indexes)", (0, max(changes, 0), 0))
                return

    def _follow_copy(self, name: str, text: str) -> None:
        copy = read_copy(text)
        source = copy and self.keys.spelling(copy.source)
        if copy and source and source != name and source not in self.owners:
            self.live[name] = self.live[name].filled_by(self.connection, copy, source, self.live.get(source))

    @contextmanager
    def defining(self, text: str, reach: Reach) -> Iterator[None]:
        """Run one statement that changes the schema or the header inside this."""
        connection = self.connection
        if self.before_definitions is None:
            header, statistics = internals.read_header(connection), internals.read_statistics(connection)
            self.before_definitions = (header, statistics, internals.read_order(connection))
        self.search_for_orphans()
        name = reach.altered if reach.dropped is None else reach.dropped
        verb = "drop table" if reach.altered is None else alteration(text)
        if name in self.texts:
            self._before_changing(name, verb)
        yield
        before, self.objects = self.texts, objects(connection)
        self._read_catalogue()
        self._without_orphans.clear()
        made = [table for table in self.texts if table not in before]
        if reach.altered in self.live and reach.altered not in self.owners:
            self._after_altering(reach.altered, made[0] if made else reach.altered, verb)
        elif reach.altered is None:
            for gone in before.keys() - self.texts.keys():
                self._after_dropping(gone)
            for table in made:
                self._after_making(table, text)
        self._find_replacements()

    def _before_changing(self, name: str, verb: str) -> None:
        connection = self.connection
        if name in self.owners:
            if verb != "drop table" or name != self.owners[name]:
                self.gap = self.gap or f"{name} is a virtual table, or a part of one"
            elif name in self.virtual_made:
                self.virtual_made.remove(name)
            else:
                self._copy_virtual(name)
                self.virtual_dropped[name] = not self.gap and virtual.is_sound(
                    connection, name, self.texts[name]
                )
            for part in virtual.parts(self.owners[name], self.texts) if verb == "drop table" else ():
                self._count_as_deleted(part)
            return
        self._track(name).log.detach(connection)
        self._change(name, attached=False)
        is_legacy = connection.execute("PRAGMA legacy_alter_table").fetchone()[0]
        if verb.startswith("drop") or (verb == "rename" and is_legacy):
            for child in self.keys.with_children(name):
                self._allow_orphans(child, self.keys.orphans(child) or 0)
        if verb.startswith("drop"):
            self._copy_whole(name)
        if verb == "drop table":
            self._count_as_deleted(name)

    def _count_as_deleted(self, name: str) -> None:
        table, rows = self._track(name), size(self.connection, name)
        self._change(name, counts=add_counts(NO_ROWS if table.part_of else table.counts, (0, 0, rows)))

    def _after_altering(self, name: str, new_name: str, verb: str) -> None:
        now = layout(self.connection, new_name)
        self.live[new_name] = self.live.pop(name).altered_to(new_name, now, only_names=verb == "rename")
        self._track(new_name)

    def _after_dropping(self, name: str) -> None:
        table = self.live.pop(name, None)
        if table and table.origin is not None:
            self.dropped[table.origin] = table
        if table and table.stands_for is not None and not table.part_of:
            self._vacated[table.stands_for] = table

    def _after_making(self, name: str, text: str) -> None:
        if virtual.is_virtual(self.texts[name]):
            self.virtual_made.add(name)
            virtual.flush(self.connection)
        else:
            self._track(name, is_new=True)
            self._change(name, counts=(size(self.connection, name), 0, 0))
            self._follow_copy(name, text)

    def _find_replacements(self) -> None:
        """A new table under a dropped one's name is its rebuild."""
        fresh = {fold(t.name): t for t in self.live.values() if t.stands_for is None and not t.part_of}
        for origin, old in list(self._vacated.items()):
            table = fresh.pop(fold(old.name), None) or fresh.pop(fold(origin), None)
            if table is None or not (table.layout.columns and self.dropped[origin].copied):
                continue
            del self._vacated[origin]
            self.live[table.name] = table.in_place_of(origin, self.dropped[origin].log.start, old)

    def _allow_orphans(self, name: str, count: int) -> None:
        origin = self.live[name].stands_for if name in self.live else name
        if count and origin is not None:
            self.orphans[origin] = self.orphans.get(origin, 0) + count

    def search_for_orphans(self) -> None:
        """Counts those that the writes since the last search may have deleted or given a parent."""
        written = {}
        for table in list(self.live.values()):
            if table.counted_to > table.searched_to and table.origin is not None and not table.part_of:
                written[table.name] = table.written()
                self._change(table.name, searched_to=table.counted_to)
        scanned = set()
        for name, writes in written.items() if not self.gap else ():
            inserted, _, deleted = self.live[name].counts
            for key in self.keys.around(name):
                if key.child in self._without_orphans:
                    continue
                child, parent = written.get(key.child), written.get(key.parent)
                if key.child == name and (deleted or self._sets(name, key.columns)):
                    self._allow_orphans(name, self.keys.orphans_written(key, writes, parent))
                if key.parent == name and (inserted or self._sets(name, key.references)):
                    self._allow_orphans(key.child, self.keys.orphans_adopted(key, child, writes))
                    if not self.keys.is_indexed(key):
                        scanned.add(key.child)
        # One more scan now spares each later action its own.
        self._without_orphans.update(name for name in scanned if self.keys.orphans(name) == 0)

    def _sets(self, name: str, columns: list[str]) -> bool:
        """Whether an UPDATE may have changed one of these: a rowid and a generated column go by other names."""
        table = self.live[name]
        updated = {column for log, column, _ in self.updated if log == table.log.name}
        plain = table.layout.places().keys()
        return bool(updated) and not (updated.isdisjoint(columns) and plain >= {*updated, *columns})

    def log_of(self, table: Table) -> Log:
        """The log that has the rows which this table's are compared with."""
        return table.log if table.replaces is None else self.dropped[table.replaces].log

    def _recount(self, table: Table, exactly: bool) -> Table:
        if table.part_of and table.origin is None:
            counts: tuple[int, ...] = (size(self.connection, table.name), 0, 0)
        elif table.part_of and table.estimated and not exactly:
            growth = size(self.connection, table.name) - table.counted_to
            return table._replace(counts=(max(growth, 0), 0, max(-growth, 0)))
        elif table.is_compared and (table.unknown or (table.estimated and exactly)):
            counts = self.log_of(table).differences(self.connection, table.name, table.layout, table.slots())
        else:
            return table
        return self._change(table.name, counts=counts, unknown=False, estimated=False)

    def counts(self, exactly: bool) -> list[list[Any]]:
        """A rebuilt table's are the differences from the old one. Unless `exactly`, later writes are just added."""
        replaced = {table.replaces for table in self.live.values()}
        tables = [*self.live.values(), *(t for origin, t in self.dropped.items() if origin not in replaced)]
        counts = {**dict.fromkeys(self._defined, NO_ROWS), **self._other_counts}
        counted = set()
        for table in tables:
            is_live = self.live.get(table.name) is table
            if table.part_of:
                counts.pop(table.name, None)
                counts.setdefault(table.part_of, NO_ROWS)
                if (table.part_of, is_live) in counted or not virtual.holds_rows(table.name):
                    continue
                counted.add((table.part_of, is_live))
            table = self._recount(table, exactly) if is_live else table
            if any(table.counts) or table.replaces is not None or table.altered or not is_live:
                name = table.part_of or table.name
                counts[name] = add_counts(counts.get(name, NO_ROWS), table.counts)
        counts.update((name, NO_ROWS) for name, _, _ in self.header_changes() if name not in counts)
        return [[name, *counts[name]] for name in sorted(counts)]

    def header_changes(self) -> list[tuple[str, int, int]]:
        if self.before_definitions is None:
            return []
        old, new = self.before_definitions[0], internals.read_header(self.connection)
        return [(name, old[name], new[name]) for name in old if old[name] != new[name]]

    def remove(self) -> None:
        for table in self.live.values():
            if table.attached:
                table.log.detach(self.connection)
        for log in self._logs:
            self.connection.execute(f"DROP TABLE temp.{log.name}")
