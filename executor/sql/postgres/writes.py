"""Running statements that write rows: counted by the server, and captured for undo.

Each capture is a savepoint. If another transaction changes a row after our cursors open and before the statement
reaches it, no cursor shows what we overwrote. The savepoint is then rolled back, and the statements run again
with their rows locked first.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from executor.sql.engine import COUNTS_DIFFER, Contended, NotCaptured, Query, StatementFailed
from executor.sql.ledger import EntryWriter, OverQuota
from executor.sql.postgres import hints
from executor.sql.postgres.capture import Found, RowVersions, TransactionIds, open_cursors
from executor.sql.postgres.entries import table_entry
from executor.sql.postgres.hints import MOST_ROWS, Hints, Selection
from executor.sql.postgres.relations import FIRST_USER_OID, TableShape, Written, shapes, written
from executor.sql.postgres.session import (
    LOCK_NOT_AVAILABLE,
    QUERY_CANCELED,
    Command,
    PostgresSession,
    Prepared,
    array,
)
from executor.sql.rows import Rows
from executor.sql.script import in_batches

# Below this, scanning a table costs less than avoiding the scan.
_LARGE_TABLE_PAGES = 32
_HUGE_TABLE_PAGES = 256
# Above this, as with partitions, cursors are at first opened only where the hints point.
_MANY_TABLES = 24
_ATTEMPTS = 10
# Far below deadlock_timeout. For as long as we hold locks that came in another order than the statement's.
_SHORT_WAIT = "SET LOCAL lock_timeout = 200"
_KEY_BYTES = 8 << 20
_BEGIN, _UNDO, _END = (f"{verb} executor_write" for verb in ("SAVEPOINT", "ROLLBACK TO", "RELEASE"))
# The last column has the names in unique indexes: to change one of those takes a stronger lock.
_WATCHABLE = Prepared("""
SELECT c.oid, format('%s.%I', relnamespace::regnamespace, relname),
  pg_relation_size(c.oid) / current_setting('block_size')::int,
  ARRAY(SELECT attname::text FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY(indkey)
        WHERE indrelid = c.oid AND indisunique AND relhastriggers)
FROM pg_class c WHERE c.oid = ANY($1::oid[]) AND relpersistence <> 't'
  AND has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
""")
_START = Prepared("""
SELECT pg_current_xact_id()::text::bigint, pg_snapshot_xmin(pg_current_snapshot())::text::bigint,
  current_setting('track_counts')::bool
""")
# No SQL function gives a savepoint's id, but the savepoint holds a lock on it.
_SAVEPOINT_ID = Prepared("""
SELECT max((transactionid::text::bigint - $1::bigint) & 4294967295) + $1::bigint
FROM pg_catalog.pg_locks WHERE pid = pg_backend_pid() AND locktype = 'transactionid'
""")


# An agent's statements, or one of ours.
Work = Sequence[Query] | str


class Scope(NamedTuple):
    """The tables that some statements may write."""

    tables: frozenset[int]
    removes_rows: bool


@dataclass(slots=True)
class RowWrite:
    written: Written = field(default_factory=dict)
    shapes: dict[int, TableShape] = field(default_factory=dict)
    # For each table, what `restore_rows` takes.
    entries: dict[int, dict[str, Any]] = field(default_factory=dict)
    gap: str = ""
    # Tables that lack old rows which another attempt may find, each with the rows that others got to first.
    missed: dict[int, set[bytes]] = field(default_factory=dict)


class _Tables(NamedTuple):
    """Those in scope that can be read."""

    names: dict[int, str]
    are_large: bool
    key_columns: frozenset[str]
    removes_rows: bool


@dataclass(slots=True)
class _Lessons:
    """What earlier attempts showed: the tables that are written, and the rows to lock first."""

    names: dict[int, str] = field(default_factory=dict)
    updated: dict[int, tuple[TableShape, list[str]]] = field(default_factory=dict)
    overtaken: dict[int, set[bytes]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        counts = {oid: len(places) for oid, places in self.overtaken.items()}
        return sum((counts | {oid: len(images) for oid, (_, images) in self.updated.items()}).values())

    def learn(self, write: RowWrite, recorder: EntryWriter) -> None:
        self.names |= {oid: shape.name for oid, shape in write.shapes.items()}
        self.overtaken |= {oid: places for oid, places in write.missed.items() if places}
        for oid, entry in write.entries.items():
            shape, (section,) = write.shapes[oid], entry["new"]
            if shape.key and write.written[oid][1] and section[1] - section[0] < _KEY_BYTES:
                chunks = recorder.chunks(section)
                self.updated[oid] = shape, [image for chunk in chunks for image in chunk.decode().split("\0")]


class _Clues(NamedTuple):
    """Where to look for one table's rows."""

    located: list[bytes]
    inserted: list[bytes]
    cursors: list[str]
    is_first_attempt: bool


class RowWriter:
    """One transaction's."""

    def __init__(self, session: PostgresSession) -> None:
        self._session = session
        self._shapes: dict[int, TableShape] = {}
        self._has_written = False
        self.xid: int | None = None

    def forget(self) -> None:
        """Something else has run, or locks were given up: any table may have changed."""
        self._shapes, self._has_written = {}, True

    def count(self, work: Work, rows: Rows) -> RowWrite:
        """Run with no capture."""
        before = written(self._session, *self._session.as_caller())
        self._send(work, rows, None)
        return self._counted(before)

    def capture(self, work: Work, rows: Rows, scope: Scope, recorder: EntryWriter) -> Iterator[RowWrite]:
        session = self._session
        found = session.look_up(_WATCHABLE, array(scope.tables), first=session.as_caller())
        tables = _Tables(
            {oid: name for oid, name, *_ in found},
            len(found) > _MANY_TABLES or any(pages > _LARGE_TABLE_PAGES for _, _, pages, _ in found),
            frozenset(name for *_, names in found for name in names),
            scope.removes_rows,
        )
        has_gap = False
        for group in _apart(work) if tables.are_large and not isinstance(work, str) else [work]:
            write = self.count(group, rows) if has_gap else self._capture(group, rows, tables, recorder)
            has_gap |= bool(write.gap)
            yield write

    def _capture(self, work: Work, rows: Rows, tables: _Tables, recorder: EntryWriter) -> RowWrite:
        session, start, shown, lessons = self._session, recorder.size, rows.mark(), _Lessons()
        for attempt in range(1, _ATTEMPTS + 1):
            located = self._locate(work, tables, lessons, _BEGIN if attempt == 1 else _UNDO)
            is_locked = False
            try:
                located, is_locked = self._lock_first(located, lessons), True
                write, cursors = self._attempt(work, rows, tables, recorder, located, lessons)
            except StatementFailed as failure:
                if not lessons.rows or (is_locked and failure.code != LOCK_NOT_AVAILABLE):
                    raise
                if attempt == _ATTEMPTS:
                    raise Contended(str(failure), failure.code) from None
                # The next attempt waits as the bare statement would.
                lessons = _Lessons(lessons.names)
                session.send(_UNDO)
            else:
                if not write.missed or attempt == _ATTEMPTS:
                    break
                lessons.learn(write, recorder)
            recorder.rewind(start)
            rows.rewind(shown)
            self.forget()
        session.send_later(*(f"CLOSE {name}" for name in cursors), _END)
        if lessons.rows:
            session.send_later(*session.as_caller())
        self._has_written = True
        for oid, entry in write.entries.items():
            if write.shapes[oid].triggered and write.written[oid][1] and not isinstance(work, str):
                entry["assigned"] = sorted({name for query in work for name in hints.assigned_by(query)})
        return write

    def _locate(self, work: Work, tables: _Tables, lessons: _Lessons, begin: str) -> Hints:
        """Begin an attempt, and find the rows that it is likely to change."""
        session, is_retry = self._session, bool(lessons.names)
        selected = None
        if not isinstance(work, str) and len(work) == 1 and (tables.are_large or is_retry):
            selected = hints.selection(work[0])
        found: Hints = {}
        if selected:
            # To take a weaker lock than the statement's, and that one next, could deadlock.
            if selected.assigned & tables.key_columns and not lessons.rows:
                selected = selected._replace(lock="")
            found = self._select(selected, begin, lock_all=is_retry)
        else:
            session.send_later(begin)
        return found

    def _lock_first(self, located: Hints, lessons: _Lessons) -> Hints:
        """Lock the rows that earlier attempts wrote, and add them to the hints."""
        session, found = self._session, dict(located)
        if not lessons.rows:
            return found
        # To wait for one row, with no other lock in hand, is what the statement would do.
        if located or lessons.rows > 1:
            session.send_later(_SHORT_WAIT)
        for oid, (shape, images) in lessons.updated.items():
            more = hints.lock_by_key(session, shape, images).get(oid, [])
            found[oid] = sorted({*found.get(oid, []), *more})
        for oid, places in lessons.overtaken.items():
            hints.lock_latest(session, lessons.names[oid], places)
        session.send_later(_SHORT_WAIT)
        return found

    def _select(self, selected: Selection, begin: str, *, lock_all: bool) -> Hints:
        session = self._session
        before = written(session, begin)
        try:
            found = hints.locate(session, selected, lock_all=lock_all)
            # A function in the condition may write, which it must do only once.
            if not written(session, since=before):
                return found
        except StatementFailed as failure:
            # The statement itself would have waited as long.
            if isinstance(failure, Contended) or failure.code in (LOCK_NOT_AVAILABLE, QUERY_CANCELED):
                raise
        session.send(_UNDO)
        return {}

    def _attempt(
        self,
        work: Work,
        rows: Rows,
        tables: _Tables,
        recorder: EntryWriter,
        located: Hints,
        lessons: _Lessons,
    ) -> tuple[RowWrite, list[str]]:
        """Also returns the cursors that it leaves open."""
        session = self._session
        ((xid, horizon, is_counting),) = session.rows(_START)
        self.xid = xid
        watched = tables.names if tables.removes_rows else {}
        if located and len(watched) > _MANY_TABLES:
            watched = {oid: name for oid, name in watched.items() if oid in located}
        cursors = {
            oid: dict(open_cursors(oid, name, _few(located, oid)))
            for oid, name in (watched | lessons.names).items()
        }
        before = written(session, *(text for declared in cursors.values() for text in declared.values()))
        inserted: Hints = {}
        self._send(work, rows, inserted if tables.are_large else None)
        write = self._counted(before)
        if not is_counting:
            write.gap = "the server keeps no counts of rows (track_counts is off)"
        try:
            if write.shapes and not write.gap:
                with session.exactly():
                    needs_own_id = self._has_written or xid > 0xFFFFFFFF
                    ids = TransactionIds(
                        session.value(_SAVEPOINT_ID, str(xid)) if needs_own_id else xid, horizon
                    )
                    for oid, shape in write.shapes.items():
                        own = list(cursors.get(oid, ()))
                        clues = _Clues(_few(located, oid), _few(inserted, oid), own, not lessons.names)
                        _read(RowVersions(session, recorder, shape, ids), shape, clues, write)
        except (NotCaptured, OverQuota) as reason:
            write.gap, write.missed = str(reason), {}
        except StatementFailed as failure:
            # As with a type that has no text form. The write itself stands. Further lines may quote a row.
            write.gap, write.missed = f"the rows cannot be read: {str(failure).splitlines()[0]}", {}
        return write, [name for declared in cursors.values() for name in declared]

    def _send(self, work: Work, rows: Rows, inserted: Hints | None) -> None:
        session, known = self._session, dict[str, bool]()
        if isinstance(work, str):
            session.send(work)
            return
        for batch in in_batches(work):
            commands: list[Command] = []
            for query in batch:
                if inserted is not None and hints.can_return_places(session, query, known):
                    commands.append(hints.returning_places(session, query, rows, inserted))
                else:
                    commands.append(session.streamed(query, rows, to_the_end=True))
            session.send(*commands)

    def _counted(self, before: Written) -> RowWrite:
        session = self._session
        write = RowWrite(written(session, since=before))
        if any(oid < FIRST_USER_OID for oid in write.written):
            write.gap = "the system catalogue was changed"
        oids = [oid for oid in write.written if oid >= FIRST_USER_OID]
        # A written table is locked, so nobody else can alter it from now on.
        if unknown := [oid for oid in oids if oid not in self._shapes]:
            with session.exactly():
                self._shapes |= shapes(session, unknown)
        write.shapes = {oid: self._shapes[oid] for oid in oids}
        return write


def _few(places: Hints, oid: int) -> list[bytes]:
    own = places.get(oid, [])
    return own if len(own) <= MOST_ROWS else []


def _read(versions: RowVersions, shape: TableShape, clues: _Clues, write: RowWrite) -> None:
    """Add a table's entry. A row that was written twice counts twice for the server, and once here."""
    if not shape.restorable:
        raise NotCaptured(
            f"undo needs SELECT, INSERT, UPDATE and DELETE on all of {shape.label}, and TEMPORARY on the database"
        )
    inserted, updated, deleted = write.written[shape.oid]
    old = new = Found()
    if inserted or updated:
        # New rows mostly go to the end of a table.
        tail = shape.pages - (inserted + updated) // 8 - _LARGE_TABLE_PAGES
        new = versions.added(inserted + updated, clues.located + clues.inserted, tail)
    # An upsert tells its keys only by running. To run it again costs less than a scan.
    is_upsert = versions.found_by_hint and shape.key and not (clues.located or deleted)
    runs_again = is_upsert and clues.is_first_attempt and shape.pages > _HUGE_TABLE_PAGES
    if (updated or deleted) and not runs_again:
        old = versions.gone(updated + deleted, clues.cursors)
    write.entries[shape.oid] = table_entry(
        shape, old.section, new.section, write.written[shape.oid], versions.places, rekeyed=versions.rekeyed
    )
    # Under row security, a row may be hidden both before and after.
    is_whole = new.rows <= inserted + updated if shape.readable else new.rows == inserted + updated
    expected = new.rows - inserted + deleted
    if old.rows != expected or not is_whole:
        write.gap = COUNTS_DIFFER.format(shape.label)
        if is_whole and old.rows < expected:
            write.missed[shape.oid] = versions.overtaken


def _apart(queries: Iterable[Query]) -> Iterator[list[Query]]:
    """Each statement whose rows can be looked up goes by itself. The others share one scan."""
    for have_hints, run in groupby(queries, lambda query: hints.selection(query) is not None):
        if have_hints:
            yield from ([query] for query in run)
        else:
            yield list(run)
