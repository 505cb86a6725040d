"""Running statements that write rows: counted by the server, and captured for undo.

Each capture is a savepoint. If another transaction changes a row after our cursors open and before the statement
reaches it, no cursor shows what we overwrote. The savepoint is then rolled back, and the statements run again
with their rows locked first.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from executor.sql.engine import COUNTS_DIFFER, Contended, NotCaptured, Query, Rows, StatementFailed
from executor.sql.ledger import EntryWriter, OverQuota, Section
from executor.sql.postgres import hints
from executor.sql.postgres.capture import Found, RowVersions, TransactionIds, open_cursors
from executor.sql.postgres.hints import MOST_ROWS, Hints, Selection
from executor.sql.postgres.relations import FIRST_USER_OID, TableShape, Written, shapes, written
from executor.sql.postgres.restore import table_entry
from executor.sql.postgres.session import LOCK_NOT_AVAILABLE, Command, PostgresSession, Prepared, array
from executor.sql.script import in_batches

# Below this, scanning a table costs less than avoiding the scan.
_LARGE_TABLE_PAGES = 32
# Above this, as with partitions, cursors are at first opened only where the hints point.
_MANY_TABLES = 24
_ATTEMPTS = 10
# Far below deadlock_timeout, since these locks may come in another order than the statement's.
_SHORT_WAIT = "SET LOCAL lock_timeout = 100"
_KEY_BYTES = 8 << 20
_BEGIN, _UNDO, _END = (f"{verb} executor_write" for verb in ("SAVEPOINT", "ROLLBACK TO", "RELEASE"))
_WATCHABLE = Prepared("""
SELECT oid, format('%s.%I', relnamespace::regnamespace, relname),
  pg_relation_size(oid) / current_setting('block_size')::int
FROM pg_class WHERE oid = ANY($1::oid[])
  AND has_table_privilege(oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
""")
_START = Prepared("""
SELECT pg_current_xact_id()::text::bigint, pg_snapshot_xmin(pg_current_snapshot())::text::bigint,
  current_setting('track_counts')::bool
""")
# No SQL function gives a savepoint's id, but the savepoint holds a lock on it.
_SAVEPOINT_ID = Prepared("""
SELECT max((transactionid::text::bigint - $1::bigint) & 4294967295) + $1::bigint
FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'transactionid'
""")


class Scope(NamedTuple):
    """The tables that some statements may write. Those that are `repeatable` may be run more than once."""

    tables: frozenset[int]
    removes_rows: bool
    repeatable: bool


@dataclass(slots=True)
class RowWrite:
    written: Written = field(default_factory=dict)
    shapes: dict[int, TableShape] = field(default_factory=dict)
    # For each table, what `restore_rows` takes.
    entries: dict[int, dict[str, Any]] = field(default_factory=dict)
    gap: str = ""
    # Tables of which old rows are missing that another attempt may find.
    missed: set[int] = field(default_factory=set)


@dataclass(slots=True)
class _Attempt:
    number: int
    names: dict[int, str]
    is_large: bool
    # What earlier attempts showed: the tables that are written, and the rows that are updated.
    touched: set[int] = field(default_factory=set)
    updated: dict[int, tuple[TableShape, list[str]]] = field(default_factory=dict)
    hints: Hints = field(default_factory=dict)
    cursors: dict[int, list[str]] = field(default_factory=dict)


class RowWriter:
    """One transaction's."""

    def __init__(self, session: PostgresSession) -> None:
        self._session = session
        self._shapes: dict[int, TableShape] = {}
        self._has_written = False

    def forget(self) -> None:
        """Something else has run, or locks were given up: any table may have changed."""
        self._shapes, self._has_written = {}, True

    def count(self, work: Sequence[Query] | str, rows: Rows) -> RowWrite:
        """Run with no capture. `work` is an agent's statements, or one of ours."""
        before = written(self._session, *self._session.as_caller())
        self._send(work, rows, None)
        return self._counted(before)

    def capture(
        self, work: Sequence[Query] | str, rows: Rows, scope: Scope, recorder: EntryWriter
    ) -> Iterator[RowWrite]:
        """The last of them may have a gap, and then covers all the statements that were left."""
        session = self._session
        tables = session.load(session.send(*session.as_caller(), (_WATCHABLE, array(scope.tables)))[-1])
        names = {oid: name for oid, name, _ in tables}
        is_large = len(tables) > _MANY_TABLES or any(pages > _LARGE_TABLE_PAGES for *_, pages in tables)
        groups = list(_apart(work)) if is_large and not isinstance(work, str) else [work]
        for number, group in enumerate(groups):
            write = self._capture(group, rows, scope, recorder, _Attempt(0, names, is_large))
            yield write
            if write.gap:
                yield from (self.count(rest, rows) for rest in groups[number + 1 :])
                return

    def _capture(
        self, work: Sequence[Query] | str, rows: Rows, scope: Scope, recorder: EntryWriter, attempt: _Attempt
    ) -> RowWrite:
        session, start = self._session, recorder.size
        session.send(_BEGIN)
        while True:
            write = self._attempt(work, rows, scope, recorder, attempt)
            if not (write.missed and scope.repeatable and attempt.number + 1 < _ATTEMPTS):
                break
            self._learn(write, recorder, attempt)
            session.send(_UNDO)
            recorder.rewind(start)
            self.forget()
        session.send(*(f"CLOSE {name}" for names in attempt.cursors.values() for name in names), _END)
        self._has_written = True
        return write

    def _learn(self, write: RowWrite, recorder: EntryWriter, attempt: _Attempt) -> None:
        unknown = write.shapes.keys() - attempt.names.keys()
        attempt.names = attempt.names | {oid: write.shapes[oid].name for oid in unknown}
        attempt.number += 1
        attempt.touched |= write.shapes.keys()
        for oid, entry in write.entries.items():
            shape, (section,) = write.shapes[oid], entry["new"]
            if shape.key and write.written[oid][1] and section[1] - section[0] < _KEY_BYTES:
                attempt.updated[oid] = shape, _images(recorder, section)

    def _locate(self, work: Sequence[Query] | str, scope: Scope, attempt: _Attempt) -> Hints:
        session = self._session
        selected: Selection | None = None
        if (attempt.is_large or attempt.number) and scope.repeatable and len(work) == 1:
            selected = None if isinstance(work, str) else hints.selection(work[0])
        found: Hints = {}
        try:
            if selected:
                found = hints.locate(session, selected, cascades=True, lock_all=attempt.number > 0)
        except StatementFailed as failure:
            # The statement itself would have waited as long.
            if isinstance(failure, Contended) or failure.code in (LOCK_NOT_AVAILABLE, "57014"):
                raise
            session.send(_UNDO)
        if not attempt.updated:
            return found
        try:
            session.send(_SHORT_WAIT)
            for oid, (shape, images) in attempt.updated.items():
                more = hints.lock_by_key(session, shape, images).get(oid, [])
                found[oid] = sorted({*found.get(oid, []), *more})
            session.send(*session.as_caller())
        except StatementFailed:
            session.send(_UNDO)
            return {}
        return found

    def _attempt(
        self, work: Sequence[Query] | str, rows: Rows, scope: Scope, recorder: EntryWriter, attempt: _Attempt
    ) -> RowWrite:
        session = self._session
        found = self._locate(work, scope, attempt)
        attempt.hints = {oid: places for oid, places in found.items() if len(places) <= MOST_ROWS}
        ((xid, horizon, is_counting),) = session.rows(_START)
        watched = set(attempt.names) if scope.removes_rows or attempt.number else set()
        if found and len(watched) > _MANY_TABLES:
            watched &= found.keys() | attempt.touched
        cursors = {
            oid: dict(open_cursors(oid, attempt.names[oid], attempt.hints.get(oid, []), xid))
            for oid in sorted(watched)
        }
        attempt.cursors = {oid: list(declared) for oid, declared in cursors.items()}
        before = written(session, *(text for declared in cursors.values() for text in declared.values()))
        inserted: Hints = {}
        self._send(work, rows, inserted if attempt.is_large else None)
        write = self._counted(before)
        if not is_counting:
            write.gap = "the server keeps no counts of rows (track_counts is off)"
        if write.gap or not write.shapes:
            return write
        try:
            with session.exactly():
                needs_own_id = self._has_written or xid > 0xFFFFFFFF
                first = session.value(_SAVEPOINT_ID, str(xid)) if needs_own_id else xid
                for oid, shape in write.shapes.items():
                    versions = RowVersions(session, recorder, shape, TransactionIds(first, horizon))
                    self._read(versions, shape, write, attempt, inserted.get(oid, []), scope.repeatable)
        except (NotCaptured, OverQuota) as reason:
            write.gap, write.missed = str(reason), set()
        except StatementFailed as failure:
            # As with a type that has no text form. The write itself stands. Further lines may quote a row.
            write.gap, write.missed = f"the rows cannot be read: {str(failure).splitlines()[0]}", set()
        return write

    def _read(
        self,
        versions: RowVersions,
        shape: TableShape,
        write: RowWrite,
        attempt: _Attempt,
        inserted_at: list[bytes],
        repeatable: bool,
    ) -> None:
        """A row that was written twice counts twice for the server, and once here."""
        if not shape.restorable:
            raise NotCaptured(
                f"undo needs SELECT, INSERT, UPDATE and DELETE on all of {shape.label}, "
                "and TEMPORARY on the database"
            )
        inserted, updated, deleted = write.written[shape.oid]
        hint, cursors = attempt.hints.get(shape.oid, []), attempt.cursors.get(shape.oid, [])
        old = new = Found()
        if inserted or updated:
            # New rows mostly go to the end of a table.
            tail = shape.pages - (inserted + updated) // 8 - _LARGE_TABLE_PAGES
            places = hint + inserted_at if len(inserted_at) <= MOST_ROWS else []
            new = versions.added(inserted + updated, places, tail)
        # An upsert tells its keys only by running. To run it again costs less than a scan.
        is_upsert = versions.found_by_hint and inserted_at and not hint and not deleted and shape.key
        if is_upsert and repeatable and not attempt.number and shape.pages > _LARGE_TABLE_PAGES:
            cursors = []
        if updated or deleted:
            old = versions.gone(updated + deleted, cursors)
        write.entries[shape.oid] = table_entry(
            shape, [old.section], [new.section], places=versions.places, rekeyed=versions.rekeyed
        )
        # Under row security, a row may be hidden both before and after.
        expected = new.rows - inserted + deleted if shape.readable else updated + deleted
        is_whole = new.rows <= inserted + updated if shape.readable else new.rows == inserted + updated
        if old.rows != expected or not is_whole:
            write.gap = COUNTS_DIFFER.format(shape.label)
            if is_whole and old.rows < expected:
                write.missed.add(shape.oid)

    def _send(self, work: Sequence[Query] | str, rows: Rows, inserted: Hints | None) -> None:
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


def _images(recorder: EntryWriter, section: Section) -> list[str]:
    return [image for chunk in recorder.chunks(section) for image in chunk.decode().split("\0")]


def _apart(queries: Iterable[Query]) -> Iterator[list[Query]]:
    """Each statement whose rows can be looked up goes by itself. The others share one scan."""
    for have_hints, run in groupby(queries, lambda query: hints.selection(query) is not None):
        if have_hints:
            yield from ([query] for query in run)
        else:
            yield list(run)
