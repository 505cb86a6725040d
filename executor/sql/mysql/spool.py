"""The rows that capture is working on, in a temporary SQLite database, so that memory stays flat."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from executor.sql.mysql.tables import Image, Table

_NULL = b"\xff" * 4
_TABLES = """
-- The statement in hand: each key that it may have written, and what became of its row.
CREATE TABLE candidates (tbl, key, cascaded, examined DEFAULT 0, before, after, times DEFAULT 0, remaining,
    PRIMARY KEY (tbl, key));
CREATE INDEX waiting ON candidates (tbl) WHERE NOT examined;
-- Earlier statements. `state` is the row, or with no key the number of copies that were added.
CREATE TABLE written (step, tbl, key, state, PRIMARY KEY (tbl, key, step));
CREATE INDEX written_by_step ON written (step);
CREATE TABLE links (step, reference, value, key, PRIMARY KEY (reference, value, key)) WITHOUT ROWID;
CREATE INDEX links_by_step ON links (step);
CREATE TABLE compared (key, digest, sign);
CREATE TABLE piles (pile, image);
CREATE INDEX by_pile ON piles (pile);
"""


def pack(values: Iterable[bytes | None]) -> bytes:
    return b"".join([_NULL if value is None else len(value).to_bytes(4) + value for value in values])


def unpack(packed: bytes) -> Image:
    values: list[bytes | None] = []
    at = 0
    while at < len(packed):
        header, at = packed[at : at + 4], at + 4
        if header == _NULL:
            values.append(None)
        else:
            start, at = at, at + int.from_bytes(header)
            values.append(packed[start:at])
    return tuple(values)


class Change(NamedTuple):
    """With no key, `times` copies of a row came or went, which left `remaining` copies."""

    before: Image | None
    after: Image | None
    times: int = 1
    remaining: int = 0

    def packed(self) -> tuple[bytes | None, bytes | None, int, int]:
        before, after = (None if row is None else pack(row) for row in (self.before, self.after))
        return before, after, self.times, self.remaining

    @classmethod
    def unpacked(cls, before: bytes | None, after: bytes | None, times: int, remaining: int) -> "Change":
        return cls(
            None if before is None else unpack(before),
            None if after is None else unpack(after),
            times,
            remaining,
        )


class Tally(NamedTuple):
    added: int = 0
    altered: int = 0
    removed: int = 0


ADDED, REMOVED = "before IS NULL", "after IS NULL"
ALTERED = "before IS NOT NULL AND after IS NOT NULL"


class Spool:
    def __init__(self) -> None:
        # The calls of a transaction may come from several threads, one at a time.
        self._store = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._store.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN; {_TABLES}")
        self._run = self._store.execute
        # The number of the statement in hand.
        self.step = 0

    def close(self) -> None:
        self._store.close()

    def begin_step(self) -> None:
        self._run("DELETE FROM candidates")
        self.step += 1

    def roll_back_to(self, step: int) -> None:
        for table in ("written", "links"):
            self._run(f"DELETE FROM {table} WHERE step > ?", [step])

    def add(self, table: Table, keys: Iterable[Image], cascaded: bool = False) -> None:
        self._store.executemany(
            "INSERT INTO candidates (tbl, key, cascaded) VALUES (?, ?, ?) "
            "ON CONFLICT (tbl, key) DO UPDATE SET cascaded = cascaded OR excluded.cascaded",
            ((table.sql, pack(key), cascaded) for key in keys),
        )

    def take(self, table: Table) -> list[Image]:
        """The next candidates that have not been examined."""
        found = self._run(
            "SELECT rowid, key FROM candidates INDEXED BY waiting WHERE tbl = ? AND NOT examined LIMIT ?",
            [table.sql, table.batch_rows],
        ).fetchall()
        self._store.executemany(
            "UPDATE candidates SET examined = 1 WHERE rowid = ?", (row[:1] for row in found)
        )
        return [unpack(key) for _, key in found]

    def note(self, table: Table, changes: dict[Image, Change]) -> None:
        self._store.executemany(
            "UPDATE candidates SET before = ?, after = ?, times = ?, remaining = ? WHERE tbl = ? AND key = ?",
            ((*change.packed(), table.sql, pack(key)) for key, change in changes.items()),
        )

    def changes(self, table: Table, which: str = "1") -> Iterator[Change]:
        query = f"SELECT before, after, times, remaining FROM candidates WHERE tbl = ? AND times AND {which}"
        return (Change.unpacked(*row) for row in self._run(query, [table.sql]))

    def tally(self, table: Table, with_cascades: bool = True) -> Tally:
        sums = ", ".join(f"coalesce(sum(times * ({which})), 0)" for which in (ADDED, ALTERED, REMOVED))
        query = f"SELECT {sums} FROM candidates WHERE tbl = ? AND (? OR NOT cascaded)"
        return Tally(*self._run(query, [table.sql, with_cascades]).fetchone())

    def written(self, table: Table, keys: Iterable[Image]) -> dict[Image, bytes | int | None]:
        """The latest state of those that earlier statements wrote."""
        if not self.has_written(table):
            return {}
        query = "SELECT state FROM written WHERE tbl = ? AND key = ? ORDER BY step DESC LIMIT 1"
        return {key: row[0] for key in keys for row in self._run(query, [table.sql, pack(key)])}

    def has_written(self, table: Table | None = None) -> bool:
        where, values = ("WHERE tbl = ?", [table.sql]) if table else ("", [])
        return bool(self._run(f"SELECT 1 FROM written {where} LIMIT 1", values).fetchone())

    def written_keys(self, table: Table) -> Iterator[Image]:
        return (
            unpack(key) for (key,) in self._run("SELECT DISTINCT key FROM written WHERE tbl = ?", [table.sql])
        )

    def remember(self, table: Table) -> None:
        """The statement in hand is done with this table."""
        state = "after"
        if not table.key_index:
            state = (
                "CASE WHEN after IS NULL THEN -times ELSE times END + coalesce((SELECT state FROM written w "
                "WHERE w.tbl = c.tbl AND w.key = c.key ORDER BY step DESC LIMIT 1), 0)"
            )
        query = f"INSERT INTO written SELECT ?, tbl, key, {state} FROM candidates c WHERE tbl = ? AND times"
        self._run(query, [self.step, table.sql])

    def link(self, reference: str, links: Iterable[tuple[Image, Image]]) -> None:
        """Note, for each key that was written, the value by which its row refers to a parent."""
        rows = ((self.step, reference, pack(value), pack(key)) for value, key in links)
        self._store.executemany("INSERT OR IGNORE INTO links VALUES (?, ?, ?, ?)", rows)

    def linked(self, reference: str, values: Iterable[Image]) -> Iterator[Image]:
        query = "SELECT key FROM links WHERE reference = ? AND value = ?"
        return (unpack(key) for value in values for (key,) in self._run(query, [reference, pack(value)]))

    def differing(self, *sides: Iterable[tuple[bytes, bytes]]) -> Iterator[Image]:
        """The keys for which two lists of keys and digests disagree."""
        self._run("DELETE FROM compared")
        for sign, side in zip((1, -1), sides, strict=True):
            self._store.executemany(f"INSERT INTO compared VALUES (?, ?, {sign})", side)
        found = self._run("SELECT key FROM compared GROUP BY key, digest HAVING sum(sign) <> 0")
        return (unpack(key) for (key,) in found)

    def set_aside(self, pile: str, images: Iterable[Image]) -> None:
        self._store.executemany("INSERT INTO piles VALUES (?, ?)", ((pile, pack(image)) for image in images))

    def take_back(self, pile: str, size: int) -> Iterator[list[Image]]:
        """What was set aside, in batches."""
        while found := self._run(
            "SELECT rowid, image FROM piles WHERE pile = ? LIMIT ?", [pile, size]
        ).fetchall():
            self._store.executemany("DELETE FROM piles WHERE rowid = ?", (row[:1] for row in found))
            yield [unpack(image) for _, image in found]
