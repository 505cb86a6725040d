"""A transaction that may span calls. It takes the write lock with its first write, and no sooner."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from executor.sql.sqlite.worker.authorizer import READ, WRITE, Reach
from executor.sql.sqlite.worker.connection import Connection, switched_on
from executor.sql.sqlite.worker.tables import column_names, last_write, size
from executor.sql.sqlite.worker.tokens import first_tokens, may_replace, read_copy

if TYPE_CHECKING:
    from executor.sql.sqlite.worker.capture import Capture

ENDED = "the transaction has ended, and was rolled back"
_DEFINING = ("create", "drop", "pragma", "analyze", "reindex")
_MOST_READS = 1000
_BROKEN_KEY = "FOREIGN KEY constraint failed"
_NO_SWITCH = (
    "this Python cannot switch foreign keys inside a transaction. Send PRAGMA foreign_keys before the first write, "
    "and start another transaction to change it"
)


class StaleRead(Exception):
    """Another connection has changed what the transaction read."""


class _Read(NamedTuple):
    text: str
    values: Sequence[Any]
    settings: dict[str, str]
    # The hash of each batch that was fetched, and then of nothing if they were all.
    seen: list[int]


class Snapshot:
    """Reads on the read-only connection.

    Outside WAL mode a reader's lock keeps every writer from committing, so it is given up after each call. That
    nothing was missed meanwhile is checked when it matters: before the first write.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._version: int | None = None
        self._reads: list[_Read] = []

    def results(
        self, text: str, values: Sequence[Any], settings: dict[str, str]
    ) -> Generator[bytes, None, None]:
        connection = self._connection
        connection.apply(settings)
        if not connection.in_transaction:
            connection.execute("BEGIN")
        connection.enforce_keys(switched_on(settings, "foreign_keys") is not False)
        if self._version is None:
            self._version = connection.value("PRAGMA data_version")
        read = _Read(*connection.bind(text, values), settings, [])
        if len(self._reads) <= _MOST_READS:
            self._reads.append(read)
        with closing(connection.results(read.text, read.values, READ)) as batches:
            for batch in batches:
                read.seen.append(hash(batch))
                yield batch
        read.seen.append(hash(b""))

    def pause(self) -> None:
        if self._connection.in_transaction and self._connection.value("PRAGMA journal_mode") != "wal":
            self.close()

    def close(self) -> None:
        if self._connection.in_transaction:
            self._connection.execute("ROLLBACK")

    def is_current(self) -> bool:
        """Whether each read would give what it gave. Call it closed, while another connection has the write lock."""
        if self._version in (None, self._connection.value("PRAGMA data_version")):
            return True
        return len(self._reads) <= _MOST_READS and all(map(self._repeats, self._reads))

    def _repeats(self, read: _Read) -> bool:
        self._connection.apply(read.settings)
        try:
            with closing(self._connection.results(read.text, read.values, READ)) as batches:
                return [*map(hash, islice(chain(batches, [b""]), len(read.seen)))] == read.seen
        except sqlite3.DatabaseError:
            return False


class _State(NamedTuple):
    """What a savepoint keeps."""

    capture: Capture
    # The name, columns and size of each table that was dropped while foreign keys were on.
    dropped: tuple[tuple[str, list[str], int], ...]


class Transaction:
    """`connect` gives the connection for a mode. `without_orphans` gives the tables that are known to have none."""

    def __init__(self, connect: Callable[[str], Connection], without_orphans: Callable[[], set[str]]) -> None:
        self._connect, self._find_without_orphans = connect, without_orphans
        self._without_orphans: set[str] = set()
        self._snapshot: Snapshot | None = None
        self._state: _State | None = None
        # None stands for a savepoint that is older than the first write.
        self._savepoints: list[_State | None] = []
        self._failed = self._finished = False

    @property
    def capture(self) -> Capture | None:
        """None until the first write."""
        if self._state and not self._connect("rw").in_transaction:
            raise sqlite3.OperationalError(ENDED)
        if self._failed:
            raise sqlite3.OperationalError("a statement failed, so the transaction must be rolled back")
        return self._state and self._state.capture

    def _begin(self, settings: dict[str, str]) -> Capture:
        from executor.sql.sqlite.worker.capture import Capture

        connection = self._connect("rw")
        connection.apply(settings)
        if self._snapshot:
            self._snapshot.close()
        connection.execute("BEGIN IMMEDIATE")
        try:
            if self._snapshot and not self._snapshot.is_current():
                raise StaleRead("another connection has changed what this transaction read: run it again")
            self._without_orphans = self._find_without_orphans()
            capture = Capture(connection, self._without_orphans)
            for number in range(len(self._savepoints)):
                connection.execute(f"SAVEPOINT s{number}")
        except BaseException:
            connection.rollback()
            raise
        self._state = _State(capture, ())
        self._savepoints = [_State(capture.copy(), ())] * len(self._savepoints)
        return capture

    def read(
        self, text: str, values: Sequence[Any], settings: dict[str, str]
    ) -> Generator[bytes, None, None]:
        if self.capture is None:
            self._snapshot = self._snapshot or Snapshot(self._connect("ro"))
            yield from self._snapshot.results(text, values, settings)
            return
        connection = self._connect("rw")
        connection.apply(settings)
        if first_tokens(text, 1) == ["pragma"]:
            connection.enforce_keys(switched_on(settings, "foreign_keys") is not False)
        connection.execute("PRAGMA query_only = ON")
        try:
            yield from connection.results(*connection.bind(text, values), READ)
        finally:
            connection.execute("PRAGMA query_only = OFF")

    def pause(self) -> None:
        if self._snapshot:
            self._snapshot.pause()

    def write(
        self, text: str, values: Sequence[Any], settings: dict[str, str]
    ) -> Generator[bytes, None, Any]:
        """Returns the statement's `last_write`, if it wrote rows."""
        capture = self.capture or self._begin(settings)
        connection = self._connect("rw")
        connection.apply(settings)
        text, values = connection.bind(text, values)
        keys = switched_on(settings, "foreign_keys")
        self._failed, wrote = True, None
        verb, noun = first_tokens(text, 2)
        if verb == "alter" or (verb, noun) == ("drop", "table"):
            yield from self._change_table(capture, text, values, keys)
        else:
            switched = connection.enforce_keys(keys is not False)
            reach = connection.prepare(text, values, WRITE)
            if verb in _DEFINING:
                with capture.defining(text, reach):
                    yield from connection.results(text, values, WRITE)
            else:
                # With keys on, a plain INSERT does the same or fails.
                only_inserts = not (reach.deletes or reach.updated or may_replace(text))
                if not switched and not (keys is False and only_inserts):
                    raise sqlite3.NotSupportedError(_NO_SWITCH)
                wrote = yield from self._write_rows(capture, text, values, reach, keys)
        self._failed = False
        return wrote

    def _change_table(
        self, capture: Capture, text: str, values: Sequence[Any], keys: bool | None
    ) -> Generator[bytes, None, None]:
        """With keys on, DROP TABLE would first delete each row, and so the children of a table that is being rebuilt.

        ALTER TABLE has them off too unless they were asked for, as migration tools expect from SQLite's default.
        """
        assert self._state
        connection, drops = self._connect("rw"), first_tokens(text, 1) == ["drop"]
        switched = connection.enforce_keys(bool(keys) and not drops)
        if not (switched or drops) and connection.value("PRAGMA legacy_alter_table"):
            raise sqlite3.NotSupportedError(_NO_SWITCH)
        reach = connection.prepare(text, values, WRITE)
        table = (
            reach.dropped if reach.dropped in capture.texts and reach.dropped not in capture.owners else None
        )
        if table is not None and keys is not False and any(capture.keys.referring_to(table)):
            dropped = (table, column_names(connection, table), size(connection, table))
            self._state = _State(capture, (*self._state.dropped, dropped))
        with capture.defining(text, reach):
            yield from connection.results(text, values, WRITE, blind=table is not None and not switched)

    def _write_rows(
        self, capture: Capture, text: str, values: Sequence[Any], reach: Reach, keys: bool | None
    ) -> Generator[bytes, None, Any]:
        connection = self._connect("rw")
        orphans = self._orphans_to_copy(capture, text, reach) if keys is None else 0
        if orphans:
            connection.enforce_keys(False)
        if not connection.enforces_keys:
            self._without_orphans.clear()
        wrote = None
        with capture.writing(text, reach):
            yield from connection.results(text, values, WRITE)
            if reach.written or reach.writes_temporary:
                wrote = last_write(connection)
        if (
            orphans
            and sum(capture.keys.orphans(table) or 0 for table in reach.written & capture.texts.keys())
            > orphans
        ):
            raise sqlite3.IntegrityError(_BROKEN_KEY)
        return wrote

    def _orphans_to_copy(self, capture: Capture, text: str, reach: Reach) -> int:
        """A rebuild copies a table into an empty one, and must not fail for the orphans that it had before."""
        targets = [table for table in reach.written if table in capture.texts]
        if len(targets) != 1 or reach.deletes or reach.updated or not (copy := read_copy(text)):
            return 0
        source = capture.keys.spelling(copy.source)
        if source is None or not any(capture.keys.declared_by(targets[0])):
            return 0
        return 0 if size(capture.connection, targets[0], 1) else capture.keys.orphans(source) or 0

    def savepoint(self) -> int:
        capture = self.capture
        if capture:
            capture.connection.execute(f"SAVEPOINT s{len(self._savepoints)}")
        self._savepoints.append(self._state and self._state._replace(capture=self._state.capture.copy()))
        return len(self._savepoints) - 1

    def roll_back_to(self, savepoint: int) -> None:
        state = self._savepoints[savepoint]
        del self._savepoints[savepoint + 1 :]
        if state:
            if not state.capture.connection.in_transaction:
                raise sqlite3.OperationalError(ENDED)
            state.capture.connection.execute(f"ROLLBACK TO s{savepoint}")
            self._state, self._failed = state._replace(capture=state.capture.copy()), False
            self._without_orphans.clear()

    def release(self, savepoint: int) -> None:
        if capture := self.capture:
            capture.connection.execute(f"RELEASE s{savepoint}")
        del self._savepoints[savepoint:]

    def finish(self) -> None:
        """SQLite itself checks deferred keys only at COMMIT."""
        self._finished = True
        if self.capture and self._state:
            for table, columns, rows in self._state.dropped:
                if child := self.capture.keys.stranded_by_drop(table, columns, rows):
                    raise sqlite3.IntegrityError(
                        f"{_BROKEN_KEY}: rows of {child} refer to {table}, which was dropped. Drop or empty {child} "
                        "first, or send PRAGMA foreign_keys = OFF"
                    )

    def counts(self) -> list[list[Any]]:
        return self._state.capture.counts(exactly=self._finished) if self._state else []

    def commit(self) -> None:
        if capture := self.capture:
            capture.remove()
            capture.connection.execute("COMMIT")
