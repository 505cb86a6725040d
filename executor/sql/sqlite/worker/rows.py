"""Putting one table's rows back, column by column, and keeping what was written since.

Every changed row is first taken out, and only then put back, so that no two meet in a unique index on the way.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from executor.sql.sqlite.worker.codec import as_text, bindable, pack, placeholders, same, unpack
from executor.sql.sqlite.worker.manifest import KEEP, REMAKE, TableChange
from executor.sql.sqlite.worker.tables import Obstacle, in_main, layout, own_name, pragma, size
from executor.sql.sqlite.worker.tokens import quote

_CHANGED = "has rows that were changed or deleted later"
_AFFINITIES = (
    ("INTEGER", ("INT",)),
    ("TEXT", ("CHAR", "CLOB", "TEXT")),
    ("BLOB", ("BLOB",)),
    ("REAL", ("REAL", "FLOA", "DOUB")),
)


class Spool:
    """Chunks in a temporary table, so that memory stays flat. No cursor stays open while they are read."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run, self._name = connection.execute, own_name()
        self._made = False

    def add(self, chunk: bytes) -> None:
        if not self._made:
            self._run(f"CREATE TEMP TABLE {self._name} (chunk)")
            self._made = True
        self._run(f"INSERT INTO {self._name} VALUES (?)", [chunk])

    def __iter__(self) -> Iterator[Any]:
        number = 1
        while self._made and (
            found := self._run(f"SELECT chunk FROM {self._name} WHERE rowid = ?", [number]).fetchall()
        ):
            yield unpack(found[0][0])
            number += 1


def _affinity(declared: str) -> str:
    declared = declared.upper()
    if declared in ("", "ANY"):
        return "BLOB"
    return next((name for name, marks in _AFFINITIES if any(mark in declared for mark in marks)), "NUMERIC")


def _declarations(connection: sqlite3.Connection, table: str) -> dict[str, tuple[str, str | None]]:
    """Each quoted column's affinity and default."""
    return {quote(row[1]): (_affinity(row[2]), row[4]) for row in pragma(connection, "table_xinfo", table)}


def _default_values(affinity: str, default: str | None) -> list[Any]:
    """What a row holds where nobody gave a value. One that is older than the column may hold another form of it."""
    if default is None:
        return [None]
    values = []
    with closing(sqlite3.connect(":memory:")) as scratch:
        scratch.text_factory = as_text
        for spelling in (default, f"({default})"):
            for column in (f"v {affinity} DEFAULT {spelling}", f"v DEFAULT {spelling}"):
                for script in (
                    f"CREATE TABLE t (k, {column}); INSERT INTO t (k) VALUES (0)",
                    f"CREATE TABLE t (k); INSERT INTO t VALUES (0); ALTER TABLE t ADD COLUMN {column}",
                ):
                    with suppress(sqlite3.Error):
                        scratch.executescript(f"DROP TABLE IF EXISTS t; {script}")
                        values.append(scratch.execute("SELECT v FROM t").fetchone()[0])
    return values


def _was_converted(old: Any, new: Any) -> bool:
    """Whether a rebuild did no more than fill in a NULL, or change a value's type."""
    with suppress(ValueError):
        return old is None or str(old) == str(new) or (new is not None and float(old) == float(new))
    return False


def _where(columns: list[str]) -> str:
    return " AND ".join(f"{c} = ?{n} AND {c} = ?{n} COLLATE BINARY" for n, c in enumerate(columns, 1))


class TableRows:
    """Call `take_out` while the table has its new shape, and `put_back` when it has its old one.

    `strict` says that the action may never have been committed. Then a row must be as it left it, and a hidden
    rowid that is taken is not given up: it is the only sign that the old row may never have left. `vacuumed` says
    that the file may have been, which numbers the rows of a table with no index anew.
    """

    def __init__(
        self, connection: sqlite3.Connection, change: TableChange, pairs: Spool, strict: bool, vacuumed: bool
    ) -> None:
        self._connection, self.change, self._pairs, self._strict = connection, change, pairs, strict
        self._name = change.after or change.before or ""
        self._restored, self._merged = Spool(connection), Spool(connection)
        self.changes_rows = False
        if change.after is None:
            return
        self._new = layout(connection, change.after)
        if self._new[:3] != change.new[:3]:
            raise Obstacle(self._name, "was altered or dropped later")
        self._declared = _declarations(connection, change.after)
        self._renumbered = (
            vacuumed and self._new.hidden and not pragma(connection, "index_list", change.after)
        )
        self._is_migrated = change.way == REMAKE or change.rebuilt
        added = [at for at, slot in enumerate(change.slots) if slot is None and at >= self._new.hidden]
        self._defaults = {
            place: _default_values(*self._declared[self._new.columns[place]])
            for place in (added if change.before is not None else ())
        }
        # The first values that a rebuild put in each added column. If all are one, it is as good as a default.
        self._fillings: dict[int, set[Any]] = {place: set() for place in self._defaults if change.rebuilt}
        key, self._table = self._new.columns[: self._new.keys], in_main(change.after)
        select = f"SELECT {', '.join(self._new.columns)} FROM {self._table} WHERE "
        self._by_key, self._delete = select + _where(key), f"DELETE FROM {self._table} WHERE {_where(key)}"
        self._by_declared_key = select + _where([self._new.columns[at] for at in self._new.declared_key])

    def _run(self, sql: str, values: Any) -> sqlite3.Cursor:
        return self._connection.execute(*bindable(sql, values))

    def _find(self, new: Any) -> Any:
        """A hidden rowid may have passed to another row, so a declared key comes first."""
        declared = [new[place] for place in self._new.declared_key]
        if declared and None not in declared:
            return self._run(self._by_declared_key, declared).fetchone()
        return self._run(self._by_key, new[: self._new.keys]).fetchone()

    def _lost_column(self, place: int) -> Obstacle:
        return Obstacle(
            self._name, f"has values that were written later in its column {self._new.columns[place]}"
        )

    def _merge(self, old: Any, new: Any, now: Any, changed: list[int]) -> list[Any]:
        """The old row, with the columns that were `changed` since the action."""
        row, change = list(old), self.change
        for place, slot in enumerate(change.slots):
            if slot is None:
                if place in changed and not any(same(now[place], value) for value in self._defaults[place]):
                    raise self._lost_column(place)
            elif old[slot] is ... or same(old[slot], new[place]):
                row[slot] = now[place]
            elif place in changed:
                if not (place in change.stamps or (change.rebuilt and _was_converted(old[slot], new[place]))):
                    raise Obstacle(self._name, _CHANGED)
                row[slot] = now[place]
        return row

    def _take_out(self, old: Any, new: Any) -> tuple[Any, bool]:
        """The row to put back, if any, and whether it may hold later values."""
        for place, values in self._fillings.items():
            if len(values) < 2:
                values.add(new[place])
        now = self._find(new)
        if now is None:
            if self._strict or self._renumbered or not self._is_migrated:
                raise Obstacle(self._name, _CHANGED)
            return None, False
        places = range(self._new.hidden, len(now))
        changed = [at for at in places if new[at] is not ... and not same(now[at], new[at])]
        if changed and (self._renumbered or (old[0] is None and not set(changed) <= set(self.change.stamps))):
            raise Obstacle(self._name, _CHANGED)
        self._run(self._delete, now[: self._new.keys])
        if old[0] is None:
            return None, False
        return self._merge(old, new, now, changed), bool(changed) or ... in new

    def take_out(self) -> None:
        change = self.change
        width = len(change.old.columns) or 1
        for pairs in self._pairs:
            restored: list[Any] = []
            merged: list[Any] = []
            for pair in pairs:
                old, new = pair[:width], pair[width:-1]
                if new[0] is None:
                    row, is_merged = None if old[0] is None else old, False
                elif change.way == KEEP and old == new and all(map(same, old, new)):
                    continue
                else:
                    row, is_merged = self._take_out(old, new)
                self.changes_rows = True
                if row is not None:
                    (merged if is_merged else restored).append(row)
            for spool, rows in ((self._restored, restored), (self._merged, merged)):
                if rows:
                    spool.add(pack(rows))
        if change.after is not None:
            self._check_the_rest()

    def _check_the_rest(self) -> None:
        """Of the rows that are left, nothing may be in a table or a column that goes."""
        keeps_some = self.change.before is not None and len(self._defaults) < len(self._new.places())
        if not keeps_some and size(self._connection, self._name, 1):
            raise Obstacle(self._name, "has rows that were added later")
        for place, values in self._defaults.items():
            if len(filling := self._fillings.get(place, ())) == 1:
                values = [*values, *filling]
            tests = (f"+{self._new.columns[place]} IS ?{n} COLLATE BINARY" for n in range(1, len(values) + 1))
            query = f"SELECT 1 FROM {self._table} WHERE NOT ({' OR '.join(tests) or 0}) LIMIT 1"
            if self._run(query, values).fetchall():
                raise self._lost_column(place)

    @contextmanager
    def _inserting(self, checked: bool) -> Iterator[None]:
        """A row that is just as it was may break a CHECK, if it did so before."""
        self._connection.execute(f"PRAGMA ignore_check_constraints = {int(not checked)}")
        try:
            yield
        except sqlite3.IntegrityError as error:
            raise Obstacle(self._name, f"has later rows that are in the way ({error})") from error

    def _insert(self, table: str, spool: Spool, checked: bool, displaced: Spool) -> None:
        old = self.change.old
        insert = f"INSERT OR ABORT INTO {table} ({', '.join(old.columns)}) VALUES ({placeholders(len(old.columns))})"
        taken = f"SELECT 1 FROM {table} WHERE {old.columns[0]} = ?"
        may_move = old.hidden and not self._strict
        for rows in spool:
            moved = []
            with self._inserting(checked):
                for row in rows:
                    if may_move and self._connection.execute(taken, row[:1]).fetchone():
                        moved.append([None, *row[1:]])
                    else:
                        self._run(insert, row)
            if moved:
                displaced.add(pack(moved))

    def put_back(self, aside: str | None) -> None:
        """`aside` is the new table's name by now, if the old one was made anew. Its rows move over."""
        change = self.change
        assert change.before is not None
        table, displaced = in_main(change.before), Spool(self._connection)
        # A rebuild numbers the rows anew. The old numbers are then worth more than the later ones.
        rest_last = change.rebuilt and change.old.hidden
        if aside:
            self._check_types(aside)
        if aside and not rest_last:
            self._move_the_rest(aside)
        self._insert(table, self._restored, False, displaced)
        self._insert(table, self._merged, True, displaced)
        if aside and rest_last:
            self._move_the_rest(aside)
        self._insert(table, displaced, False, displaced)

    def _move_the_rest(self, aside: str) -> None:
        change, run = self.change, self._connection.execute
        assert change.before is not None
        pairs = [
            (change.old.columns[s], new) for s, new in zip(change.slots, change.new.columns) if s is not None
        ]

        def move(columns: list[tuple[str, str]], where: str) -> None:
            if columns:
                into, values = (", ".join(side) for side in zip(*columns))
                target = f"{in_main(change.before or '')} ({into})"
                run(f"INSERT OR ABORT INTO {target} SELECT {values} FROM main.{aside} WHERE {where}")

        with self._inserting(checked=True):
            if not (change.old.hidden and change.slots[0] == 0):
                return move(pairs, "1")
            (old_rowid, new_rowid), taken = pairs[0], own_name()
            run(f"CREATE TEMP TABLE {taken} AS SELECT {old_rowid} FROM {in_main(change.before)}")
            move(pairs, f"{new_rowid} NOT IN {taken}")
            return move(pairs[1:], f"{new_rowid} IN {taken}")

    def _check_types(self, aside: str) -> None:
        """A later value must not be altered by the old type of its column, as '007' is by INTEGER."""
        change, run = self.change, self._connection.execute
        declared = _declarations(self._connection, change.before or "")
        for place, slot in enumerate(change.slots):
            if slot is None or place < change.new.hidden:
                continue
            column = change.new.columns[place]
            old, new = declared[change.old.columns[slot]][0], self._declared[column][0]
            if old == new:
                continue
            trial = own_name()
            run(f"CREATE TEMP TABLE {trial} (was {new}, back {old}, again {new})")
            run(f"INSERT INTO {trial} (was) SELECT {column} FROM main.{aside}")
            for rows in self._merged:
                for row in rows:
                    self._run(f"INSERT INTO {trial} (was) VALUES (?1)", [row[slot]])
            run(f"UPDATE {trial} SET back = was")
            run(f"UPDATE {trial} SET again = back")
            if run(f"SELECT 1 FROM {trial} WHERE +again IS NOT +was LIMIT 1").fetchall():
                raise Obstacle(self._name, f"has later values in {column} that its old type would alter")
