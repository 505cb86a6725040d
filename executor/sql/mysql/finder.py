"""Which of some candidate rows the last statement changed, and what its cascades changed in turn.

A row that we wrote stays locked, so its newest committed version is the very one that we wrote over. A change is
ours only if the row differs from that version while we hold a lock on it. So a wrong candidate costs only time.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import islice
from typing import TypeVar

from executor.sql.engine import NotCaptured
from executor.sql.mysql.catalogue import Catalogue
from executor.sql.mysql.observer import Observer
from executor.sql.mysql.reach import TableName
from executor.sql.mysql.session import MysqlSession
from executor.sql.mysql.spool import Change, Spool, pack, unpack
from executor.sql.mysql.tables import INTEGERS, Image, Reference, Table, pick, sql_name
from executor.sql.mysql.values import quote

T = TypeVar("T")

MOST_COMPARED = 250_000
_LOCKED_AT_ONCE = 25


class Crowded(NotCaptured):
    """Another session's work is mixed up with ours. A new transaction may well be free of it."""


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def size(session: MysqlSession, table: TableName, at_most: int) -> int:
    return int(
        session.rows(f"SELECT count(*) FROM (SELECT 1 FROM {sql_name(table)} LIMIT {at_most}) t")[0][0]
    )


def locking(
    session: MysqlSession,
    table: Table,
    read: Sequence[int],
    by: Sequence[int],
    values: Iterable[Image],
    lock: str,
) -> Iterator[Image]:
    """Each value gets a query of its own: for a list the server may choose a scan, and lock all that it passes."""
    start, nothing = (
        f"SELECT {table.read(read)} FROM {table.source(by)} WHERE",
        ", ".join("NULL" for _ in read),
    )
    for batch in batches(values, _LOCKED_AT_ONCE):
        queries = (f"({start} {table.matching(by, [value])} {lock})" for value in batch)
        yield from session.select_exactly(
            f"{nothing} FROM DUAL WHERE FALSE UNION ALL {' UNION ALL '.join(queries)}"
        )


def fetch(session: MysqlSession, table: Table, keys: Sequence[Image], lock: str = "") -> dict[Image, Image]:
    if lock or not keys:
        rows = locking(session, table, table.everything, table.key, keys, lock)
    else:
        rows = session.select_exactly(table.rows_with(keys))
    return {pick(row, table.key): row for row in rows}


def copies(session: MysqlSession, table: Table, rows: Sequence[Image]) -> Counter[Image]:
    """How many of each a table with no key has."""
    wanted = set(rows)
    return Counter(row for row in session.select_exactly(table.rows_with(rows)) if row in wanted)


def referring(rows: Iterable[Image | None], positions: Sequence[int]) -> set[Image]:
    """The values of a foreign key's columns. One with a NULL in it refers to nothing."""
    return {value for row in rows if row and None not in (value := pick(row, positions))}


def _link_value(child: Table, reference: Reference, value: Image) -> Image:
    """Only integers are equal just when their bytes are. Any other value may match any parent."""
    columns = (child.columns[position] for position in child.positions(reference.columns))
    return tuple(part for column, part in zip(columns, value, strict=True) if column.type in INTEGERS)


class ChangeFinder:
    """For one statement."""

    def __init__(self, session: MysqlSession, observer: Observer, catalogue: Catalogue, spool: Spool) -> None:
        self.session, self.observer, self.catalogue, self.spool = session, observer, catalogue, spool
        self.tables: dict[str, Table] = {}
        # Whether a row that looks untouched may have been deleted, with its cascades, and put back.
        self.replaces = False
        # Whether a key may have passed from one row to another, which hides that it changed.
        self.may_shift = False
        # Whether it can only have added rows, which sets off no cascade.
        self.only_adds = False
        # The columns in which a row's key may have been changed, for the tables where it may.
        self.moved: dict[str, set[int]] = {}
        spool.begin_step()

    def add(self, table: Table, keys: Iterable[Image], cascaded: bool = False) -> None:
        self.tables[table.sql] = table
        self.spool.add(table, keys, cascaded)

    def search(self, table: Table, reader: MysqlSession, condition: str, cascaded: bool = False) -> None:
        """Take the rows that meet a condition as candidates."""
        self.add(
            table,
            reader.select_exactly(f"{table.read(table.key)} FROM {table.sql} WHERE {condition}"),
            cascaded,
        )

    def compare(self, table: Table) -> bool:
        """The last resort: take each row that differs from its committed version. False if there are too many."""
        if any(size(reader, table.name, MOST_COMPARED + 1) > MOST_COMPARED for reader in self._both()):
            return False

        def digests(is_ours: bool) -> Iterator[tuple[bytes, bytes]]:
            # Copies of a row that our snapshot lacks could make up for those that we added.
            newest = self.session if table.key_index else self.observer.uncommitted()
            reader = newest if is_ours else self.observer.committed()
            for row in reader.each(f"SELECT {table.read(table.everything)} FROM {table.sql}"):
                yield pack(pick(row, table.key)), blake2b(pack(row), digest_size=16).digest()

        self.add(table, self.spool.differing(digests(True), digests(False)))
        self.add(table, self.spool.written_keys(table))
        return True

    def _both(self) -> tuple[MysqlSession, MysqlSession]:
        return self.session, self.observer.committed()

    def settle(self) -> None:
        """Examine every candidate, and those that it leads to."""
        while waiting := next(
            ((t, keys) for t in self.tables.values() if (keys := self.spool.take(t))), None
        ):
            table, keys = waiting
            found = self._by_key(table, keys) if table.key_index else self._by_copies(table, keys)
            changes = {key: change for key, change in found.items() if change.before != change.after}
            self.spool.note(table, changes)
            if not self.only_adds:
                self._follow(table, list((found if self._hides(table) else changes).values()))

    def _hides(self, table: Table) -> bool:
        return self.replaces or (self.may_shift and table.sql in self.moved)

    def _by_key(self, table: Table, keys: list[Image]) -> dict[Image, Change]:
        now, earlier = fetch(self.session, table, keys), self.spool.written(table, keys)
        found = {
            key: Change(unpack(row) if isinstance(row, bytes) else None, now.get(key))
            for key, row in earlier.items()
        }
        rest = [key for key in keys if key not in earlier]
        if not rest:
            self.add(table, now)
            return found
        newest = fetch(self.observer.uncommitted(), table, rest)
        committed = fetch(self.observer.committed(), table, rest)
        # A key may have changed only in a way that its collation ignores.
        self.add(table, now.keys() | committed.keys())
        # What we wrote is the newest version, so this leaves out others' work before anything is locked.
        likely = [key for key in rest if committed.get(key) != now.get(key) == newest.get(key)]
        locked = fetch(self.session, table, likely, "LOCK IN SHARE MODE")
        still = fetch(self.observer.committed(), table, likely)
        found |= {key: Change(committed.get(key), committed.get(key)) for key in rest}
        for key in likely:
            if (locked.get(key), still.get(key)) == (now.get(key), committed.get(key)):
                found[key] = Change(committed.get(key), now.get(key))
        return found

    def _by_copies(self, table: Table, rows: list[Image]) -> dict[Image, Change]:
        """A lock on such a row would take a scan, so a row that someone else is writing too cannot be judged."""
        now, earlier = copies(self.session, table, rows), self.spool.written(table, rows)
        committed = copies(self.observer.committed(), table, rows)
        newest = copies(self.observer.uncommitted(), table, rows)
        found = {}
        for row in rows:
            before = committed[row] + int(earlier.get(row) or 0)
            if newest[row] == before or before == now[row] == 0:
                found[row] = Change(row, row)
            elif newest[row] != now[row]:
                raise Crowded(f"another session wrote the same rows of {table.label}, which has no key")
            elif now[row] > before:
                found[row] = Change(None, row, now[row] - before, now[row])
            else:
                found[row] = Change(row, None, before - now[row], now[row])
        return found

    def _follow(self, table: Table, changes: list[Change]) -> None:
        def touching(positions: Sequence[int]) -> list[Change]:
            return [
                change
                for change in changes
                if self._hides(table)
                or not (change.before and change.after)
                or pick(change.before, positions) != pick(change.after, positions)
            ]

        if not table.key_index:
            self._follow_nulls(table, [change.before for change in changes if change.before])
        if not table.indexed or not touching(table.indexed):
            return
        for reference in self.catalogue.children(table.name):
            positions = table.positions(reference.parent_columns)
            if reference.cascades and (touched := touching(positions)):
                old = referring((change.before for change in touched), positions)
                self._cascade(reference, old, referring((change.after for change in touched), positions))

    def _cascade(self, reference: Reference, old: set[Image], new: set[Image]) -> None:
        child = self.catalogue.table(reference.child)
        if child is None:
            raise NotCaptured(
                f"a cascade reaches {self.catalogue.label(reference.child)}, which cannot be read"
            )
        positions = child.positions(reference.columns)
        if old:
            self.search(child, self.observer.committed(), child.matching(positions, old), cascaded=True)
            values = {_link_value(child, reference, value) for value in old}
            self.add(child, self.spool.linked(reference.id, values), cascaded=True)
        if set(positions) & set(child.key):
            self.moved.setdefault(child.sql, set()).update(positions)
            if new and reference.on_update == "CASCADE":
                self.search(child, self.session, child.matching(positions, new), cascaded=True)

    def _follow_nulls(self, table: Table, gone: list[Image]) -> None:
        """With no key, a row in which a cascade set a NULL looks like a new one."""
        if not gone or table.sql not in self.moved:
            return
        references = [one for one in self.catalogue.parents(table.name) if one.cascades]
        positions = {position for one in references for position in table.positions(one.columns)}
        if nulls := [
            f"{quote(c.name)} IS NULL" for c in map(table.columns.__getitem__, positions) if c.nullable
        ]:
            unstable = positions | table.self_changing
            condition = f"({' OR '.join(nulls)}) AND {table.resembling(gone, unstable)}"
            self.search(table, self.session, condition, cascaded=True)

    def remember(self) -> None:
        """The observer cannot see what this statement wrote, so later ones look it up in the spool."""
        for table in self.tables.values():
            self.spool.remember(table)
            for reference in self.catalogue.parents(table.name):
                if reference.cascades:
                    self.spool.link(reference.id, self._links(table, reference))

    def _links(self, table: Table, reference: Reference) -> Iterator[tuple[Image, Image]]:
        positions = table.positions(reference.columns)
        for change in self.spool.changes(table):
            if change.after and None not in (value := pick(change.after, positions)):
                yield _link_value(table, reference, value), pick(change.after, table.key)
