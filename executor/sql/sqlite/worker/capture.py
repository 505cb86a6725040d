"""Counting and capturing a transaction's writes, with temporary triggers that log to temporary tables.

A log holds a row's image before each change, and each key that is new after one. So a key's first entry says
what was there at the start: an image, or nothing. Each statement's entries are checked against SQLite's own count.
"""

from __future__ import annotations

import marshal
import os
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

from executor.sql.sqlite.worker.codec import batches
from executor.sql.sqlite.worker.tables import (
    Obstacle,
    layout,
    objects,
    orphans,
    quote,
    same,
    with_children,
)

_IMAGE, _INSERTED, _UPDATED, _DELETED = range(4)
_CHUNK_ROWS = 2000
# This version of the format is exact, and reads the same in every Python. Only a worker ever loads it.
_MARSHAL_VERSION = 2
_REPLACES = re.compile(r"\breplace\b(?!\s*\()", re.IGNORECASE)
_VIRTUAL = re.compile(r"CREATE\s+VIRTUAL\b", re.IGNORECASE)


def _may_replace(sql: str) -> bool:
    return "replace" in sql.lower() and _REPLACES.search(sql) is not None


class _ChangeLog:
    def __init__(self, connection: sqlite3.Connection, table: str, capturing: bool) -> None:
        self._run = connection.execute
        self.table = table
        self.source = f"main.{quote(table)}"
        self.layout: dict[str, Any] = layout(connection, table) if capturing else {"columns": [], "keys": 0}
        self._name = f"executor_{os.urandom(12).hex()}"
        self._columns: list[str] = self.layout["columns"]
        self._slots = [f"c{number}" for number in range(len(self._columns))]
        self._keys: int = self.layout["keys"]
        self._triggers: list[str] = []
        self._read_to = 0
        self._copied = not capturing
        self.counts = [0, 0, 0]
        self._run(f"CREATE TEMP TABLE {self._name} ({', '.join(['event', *self._slots])})")

    def _entry(self, event: int, values: list[str]) -> tuple[str, str]:
        slots = ", ".join(["event", *self._slots[: len(values)]])
        return f"INSERT INTO {self._name} ({slots})", ", ".join([str(event), *values])

    def _of(self, row: str, width: int | None = None) -> list[str]:
        return [f"{row}.{column}" for column in self._columns[:width]]

    def attach(self) -> None:
        if self._triggers:
            return
        old_key, new_key = self._of("OLD", self._keys), self._of("NEW", self._keys)
        kept = " AND ".join(f"{old} = {new} COLLATE BINARY" for old, new in zip(old_key, new_key))
        events = [
            ("AFTER INSERT", _INSERTED, new_key),
            ("AFTER UPDATE", _UPDATED, [f"CASE WHEN {kept} THEN NULL ELSE {part} END" for part in new_key]),
            ("AFTER DELETE", _DELETED, []),
        ]
        if self._columns:
            events += [(when, _IMAGE, self._of("OLD")) for when in ("BEFORE UPDATE", "BEFORE DELETE")]
        for number, (when, event, logged) in enumerate(events):
            insert, values = self._entry(event, logged)
            self._triggers.append(f"{self._name}_{number}")
            body = f"BEGIN {insert} VALUES ({values}); END"
            self._run(f"CREATE TEMP TRIGGER {self._triggers[-1]} {when} ON {self.source} {body}")

    def detach(self) -> None:
        while self._triggers:
            self._run(f"DROP TRIGGER IF EXISTS temp.{self._triggers.pop()}")

    def remove(self) -> None:
        self.detach()
        self._run(f"DROP TABLE temp.{self._name}")

    def _log_every_row(self, event: int, width: int) -> None:
        insert, values = self._entry(event, self._of("t", width))
        self._run(f"{insert} SELECT {values} FROM {self.source} t")
        self.take()

    def copy_whole(self) -> None:
        if not self._copied:
            self._copied = True
            self._log_every_row(_IMAGE, len(self._columns))

    def count_as_inserted(self) -> None:
        self._log_every_row(_INSERTED, self._keys)

    def size(self, at_most: int = -1) -> int:
        if not self._run(
            "SELECT 1 FROM main.sqlite_master WHERE type = 'table' AND name = ?", [self.table]
        ).fetchall():
            return 0
        return int(
            self._run(f"SELECT count(*) FROM (SELECT 1 FROM {self.source} LIMIT ?)", [at_most]).fetchone()[0]
        )

    def take(self) -> list[int]:
        """The entries since the last call: all, then inserts, updates and deletes."""
        sums = ", ".join(
            f"count(*) FILTER (WHERE event = {event})" for event in (_INSERTED, _UPDATED, _DELETED)
        )
        query = f"SELECT count(*), {sums} FROM {self._name} WHERE rowid > ?"
        entries, *counts = self._run(query, [self._read_to]).fetchone()
        self._read_to += entries
        self.counts = [old + new for old, new in zip(self.counts, counts)]
        return [entries, *counts]

    def pairs(self, exists: bool) -> sqlite3.Cursor:
        """Each touched key's row at the start, its row now, and how many rows that adds: 1, 0 or -1.

        A row that is not there starts with NULL, which no key does.
        """
        keys = self._slots[: self._keys]
        first = f"SELECT min(rowid), * FROM {self._name} WHERE c0 IS NOT NULL GROUP BY {', '.join(keys)}"
        match = " AND ".join(
            f"{key} = f.{slot} AND {key} = f.{slot} COLLATE BINARY" for key, slot in zip(self._of("t"), keys)
        )
        existed = f"(f.event = {_IMAGE})"
        old = [f"CASE WHEN {existed} THEN f.c0 END", *(f"f.{slot}" for slot in self._slots[1:])]
        new = self._of("t") if exists else ["NULL"] * len(old)
        join = f"LEFT JOIN {self.source} t ON {match}" if exists else ""
        growth = f"({new[0]} IS NOT NULL) - {existed}"
        return self._run(f"SELECT {', '.join([*old, *new, growth])} FROM ({first}) f {join}")


def changed_rows(chunk: bytes) -> tuple[list[Any], list[Any]]:
    """A chunk's old rows and its new, without those that were written and are as they were."""
    pairs = marshal.loads(chunk)
    width = len(pairs[0]) // 2
    changed = [(old, new) for pair in pairs if not same(old := pair[:width], new := pair[width:-1])]
    return [old for old, _ in changed if old[0] is not None], [
        new for _, new in changed if new[0] is not None
    ]


class SqliteCapture:
    """`without_orphans` holds the tables that are known to have none, and is added to."""

    def __init__(self, connection: sqlite3.Connection, capturing: bool, without_orphans: set[str]) -> None:
        self._connection, self._capturing, self._without_orphans = connection, capturing, without_orphans
        self._logs: dict[str, _ChangeLog] = {}
        self._read_catalogue()
        self._at_start = self._objects
        self._dropped: set[str] = set()
        self._orphans: Counter[str] = Counter()
        self._counters = self._read_counters()
        self._uncounted = 0
        self.gap = ""

    def _read_counters(self) -> dict[str, int]:
        run = self._connection.execute
        exists = run("SELECT 1 FROM main.sqlite_master WHERE name = 'sqlite_sequence'").fetchall()
        return dict(run("SELECT name, seq FROM main.sqlite_sequence")) if exists else {}

    def _read_catalogue(self) -> None:
        self._objects = objects(self._connection)
        self._tables = {name: sql for kind, name, _, sql in self._objects if kind == "table"}
        self._virtual = [name for name, sql in self._tables.items() if _VIRTUAL.match(sql)]
        self._has_triggers = any(kind == "trigger" for kind, *_ in self._objects)
        self._declares_replace = _may_replace(";".join(sql for *_, sql in self._objects))

    def _log_of(self, table: str) -> _ChangeLog:
        if table not in self._logs:
            try:
                self._logs[table] = _ChangeLog(self._connection, table, self._capturing)
            except Obstacle as obstacle:
                self.gap = " ".join(obstacle.args)
                self._logs[table] = _ChangeLog(self._connection, table, False)
            if self._capturing:
                unchecked = set(with_children(self._connection, table)) - self._without_orphans
                found = orphans(self._connection, unchecked)
                self._orphans = +found | self._orphans
                self._without_orphans.update(name for name in unchecked if not found[name])
        return self._logs[table]

    def _logs_for(self, written: set[str], is_row_write: bool) -> list[_ChangeLog]:
        tables, virtual = self._tables, self._virtual
        logs = []
        for table in sorted(written):
            if any(table == name or table.startswith(f"{name}_") for name in virtual) and (
                table in virtual or tables.get(table, "").startswith(("CREATE TABLE '", 'CREATE TABLE "'))
            ):
                self.gap = self.gap or f"{table} is a virtual table, or a part of one"
            elif table in tables:
                logs.append(self._log_of(table))
            elif table.startswith("sqlite_") and is_row_write:
                self.gap = f"{table} belongs to SQLite"
        return logs

    @contextmanager
    def around(self, text: str, written: set[str], is_row_write: bool) -> Iterator[None]:
        """Run one statement inside this. `written` is what preparing it showed."""
        connection = self._connection
        logs = self._logs_for(written, is_row_write)
        # The rows that REPLACE deletes fire triggers only if triggers may recurse, which would change the user's.
        replaces = is_row_write and (self._declares_replace or _may_replace(text))
        recursive = replaces and not self._has_triggers
        connection.execute(f"PRAGMA recursive_triggers = {int(recursive)}")
        unseen_deletes = not is_row_write or (replaces and not recursive)
        if not is_row_write:
            for log in self._logs.values():
                log.detach()
        for log in logs:
            log.attach()
            if unseen_deletes:
                log.copy_whole()
        sizes = {log.table: log.size() for log in logs} if unseen_deletes else {}
        changes_before = connection.total_changes
        yield
        unexplained, leeway = connection.total_changes - changes_before, 0
        for log in logs:
            entries, inserted, updated, deleted = log.take()
            unexplained -= entries + inserted + updated + deleted
            leeway += deleted * recursive
            if unseen_deletes:
                log.counts[2] += sizes[log.table] + inserted - deleted - log.size()
        if not is_row_write:
            self._note_definitions()
        elif not -leeway <= unexplained <= 0:
            self._uncounted += max(unexplained, 0)
            self.gap = self.gap or "the rows captured do not match the engine's own count"

    def _note_definitions(self) -> None:
        before = self._tables
        self._read_catalogue()
        now = self._tables
        self._without_orphans.clear()
        self._dropped |= before.keys() - now.keys()
        for table in before.keys() - now.keys():
            if table in self._logs:
                self._logs[table].detach()
            else:
                self.gap = self.gap or f"no copy of {table} was kept"
        if any(now[table] != sql for table, sql in before.items() if table in now):
            self.gap = self.gap or "a table was altered"
        fresh = now.keys() - before.keys()
        if fresh & self._dropped:
            self.gap = self.gap or "a table was dropped and made again under the same name"
        for log in self._logs_for(fresh - self._dropped, False):
            log.count_as_inserted()

    def counts(self) -> list[list[Any]]:
        changed = set(self._at_start) ^ set(self._objects)
        defined = {name for _, name, _, _ in changed}
        counts = {name: [0, 0, 0] for name in defined}
        counts.update({name: log.counts for name, log in self._logs.items() if any(log.counts)})
        if self._uncounted:
            counts["(virtual or internal tables)"] = [0, self._uncounted, 0]
        return [[name, *counts[name]] for name in sorted(counts)]

    def size(self, table: str, at_most: int) -> int:
        return self._logs[table].size(at_most) if table in self._logs else 0

    def manifest(self) -> dict[str, Any]:
        at_start, now = set(self._at_start), set(self._objects)
        known = {name for kind, name, _, _ in at_start | now if kind == "table"}
        return {
            "tables": [{"name": name, **log.layout} for name, log in self._logs.items() if name in known],
            "added": [entry for entry in self._objects if entry not in at_start],
            "removed": [entry for entry in self._at_start if entry not in now],
            "counters": [item for item in self._counters.items() if item[0] in self._dropped],
            "orphans": list(self._orphans.items()),
        }

    def chunks(self, table: str) -> Iterator[bytes]:
        """Each is for `changed_rows`. No row is looked at here, since most writes are never undone."""
        log = self._logs[table]
        growth = []

        def pack(pairs: list[Any]) -> bytes:
            growth.append(sum(map(itemgetter(-1), pairs)))
            return marshal.dumps(pairs, _MARSHAL_VERSION)

        yield from batches(log.pairs(table in self._tables), pack, _CHUNK_ROWS)
        if sum(growth) != log.counts[0] - log.counts[2]:
            raise Obstacle("the rows captured in", table, "do not match the engine's own count")

    def remove(self) -> None:
        for log in self._logs.values():
            log.remove()
