"""A write, over one call or many: a list of steps, each of rows or of definitions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from executor.model.rows import TableCount
from executor.model.sql import Statement, StatementKind
from executor.sql.engine import Contended, NotCaptured, Query, Risk, StatementFailed
from executor.sql.ledger import EntryWriter
from executor.sql.mentions import scan
from executor.sql.postgres.migration import MigrationCapture, SchemaStep, foresee
from executor.sql.postgres.reach import PostgresReach
from executor.sql.postgres.session import PostgresSession, Prepared
from executor.sql.postgres.undo import row_step, try_undo
from executor.sql.postgres.writes import RowWrite, RowWriter, Scope, Work
from executor.sql.rows import Rows
from executor.sql.script import defines

_START = Prepared("""
SELECT current_setting('search_path'), (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database()),
  current_setting('transaction_isolation') IN ('repeatable read', 'serializable')
""")
_CHECK_DEFERRED = "SET CONSTRAINTS ALL IMMEDIATE"
_COUNTABLE = """
SELECT oid::regclass::text FROM pg_catalog.pg_class
WHERE oid = to_regclass($1) AND relkind IN ('r', 'm') AND has_any_column_privilege(oid, 'SELECT')
"""
_DESTROYING = (StatementKind.DROP, StatementKind.TRUNCATE, StatementKind.ALTER)
_TEMPORARY = frozenset({"temp", "temporary", "pg_temp"})
_OLD_SNAPSHOT = "above READ COMMITTED, a copy of a table may miss rows that others have committed"


class _Progress(NamedTuple):
    """What a savepoint takes back."""

    parts: int = 0
    recorded: int = 0
    counts: tuple[TableCount, ...] = ()
    gap: str = ""


def _sum(counts: Iterable[TableCount]) -> tuple[TableCount, ...]:
    totals: dict[str, TableCount] = {}
    for count in counts:
        total = totals.get(count.table, TableCount(count.table))
        totals[count.table] = replace(
            total,
            inserted=total.inserted + count.inserted,
            updated=total.updated + count.updated,
            deleted=total.deleted + count.deleted,
        )
    return tuple(totals[table] for table in sorted(totals))


class PostgresTransaction:
    """`reach` surveys statements, and `forget` is told when the catalogue may have changed."""

    def __init__(
        self,
        session: PostgresSession,
        recorder: EntryWriter | None,
        isolation: str | None,
        reach: Callable[[Sequence[Statement]], list[PostgresReach]],
        forget: Callable[[], None],
    ) -> None:
        self._session, self._recorder, self._reach, self._forget = session, recorder, reach, forget
        begin = f"BEGIN ISOLATION LEVEL {isolation}" if isolation else "BEGIN"
        (start,) = session.load(session.send(begin, session.limits(), _START)[-1])
        self._search_path, self._database, self._has_one_snapshot = start
        self._writer = RowWriter(session)
        self._parts: list[RowWrite | SchemaStep] = []
        self._progress = _Progress()
        self._savepoints: list[_Progress] = []
        self._migration: MigrationCapture | None = None
        self._runs_at_commit: MigrationCapture | None = None
        self._reached: set[int] = set()
        self._has_defined = self._has_failed = False
        # Something has run that may leave state on the connection.
        self._is_tainted = False

    @property
    def token(self) -> str:
        return str(self._writer.xid or self._session.value("SELECT pg_current_xact_id()::text"))

    @property
    def _recording(self) -> EntryWriter | None:
        return None if self._progress.gap else self._recorder

    def _add(self, part: RowWrite | SchemaStep, counts: Iterable[TableCount]) -> None:
        self._parts.append(part)
        recorded, so_far = self._recorder.size if self._recorder else 0, self._progress
        counts = _sum([*so_far.counts, *counts])
        self._progress = _Progress(len(self._parts), recorded, counts, so_far.gap or part.gap)

    def _cannot_undo(self, gap: str) -> None:
        self._progress = self._progress._replace(gap=self._progress.gap or gap)

    def run(self, queries: Sequence[Query], rows: Rows) -> None:
        statements = [query.statement for query in queries]
        if defines(statements[0]):
            self._define(queries[0], rows)
            return
        self._close_migration()
        reaches = self._reach(statements)
        # Capture may run a statement twice, and what no rollback takes back must run once.
        for reason in (
            reason for reach in reaches for reason, risk in reach.risks.items() if risk is Risk.OPAQUE
        ):
            self._is_tainted = True
            self._cannot_undo(f"it would {reason}")
        tables = frozenset(oid for reach in reaches for oid in reach.tables)
        self._reached |= tables
        self._write(queries, rows, Scope(tables, any(reach.removes_rows for reach in reaches)))

    def _write(self, work: Work, rows: Rows, scope: Scope) -> None:
        writer, recorder = self._writer, self._recording
        for write in writer.capture(work, rows, scope, recorder) if recorder else [writer.count(work, rows)]:
            self._add(write, [TableCount(s.label, *write.written[oid]) for oid, s in write.shapes.items()])

    def _define(self, query: Query, rows: Rows) -> None:
        statement = query.statement
        if self._migration is None:
            self._try_last_rows()
            self._migration = MigrationCapture(self._session, self._recording)
        findings = foresee(statement)
        self._has_defined = True
        is_temporary = _TEMPORARY & scan(statement.text, "postgres").names
        self._is_tainted |= bool(findings.gap or findings.lasting or is_temporary)
        self._changed_catalogue()
        self._session.send(*self._session.as_caller())
        self._migration.run(query, rows)
        if findings.runs_at_commit:
            self._runs_at_commit = self._migration
        elif self._has_one_snapshot and statement.kind in _DESTROYING:
            self._cannot_undo(_OLD_SNAPSHOT)

    def _changed_catalogue(self) -> None:
        self._writer.forget()
        self._forget()

    def _close_migration(self) -> None:
        if migration := self._migration:
            self._migration = None
            step = migration.close()
            self._add(step, step.counts)

    def _try_last_rows(self) -> None:
        """A step of rows can be tried only while the database is as its undo will find it."""
        start = len(self._parts)
        while start and isinstance(self._parts[start - 1], RowWrite):
            start -= 1
        writes = [part for part in self._parts[start:] if isinstance(part, RowWrite)]
        if (recorder := self._recording) and writes:
            try:
                try_undo(self._session, writes, recorder, follows_definitions=start > 0)
            except NotCaptured as reason:
                self._cannot_undo(str(reason))

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        session = self._session
        # To stop a result early, the connection would have to be given up.
        statements = [session.streamed(query, rows, to_the_end=True) for query in queries]
        with session.aside("SET LOCAL transaction_read_only = on", *session.as_caller()):
            session.send(*statements)

    def savepoint(self) -> int:
        self._close_migration()
        self._session.send(f"SAVEPOINT executor_{len(self._savepoints)}")
        self._savepoints.append(self._progress)
        return len(self._savepoints) - 1

    def roll_back_to(self, savepoint: int) -> None:
        self._session.send(f"ROLLBACK TO executor_{savepoint}")
        del self._savepoints[savepoint + 1 :]
        self._has_failed = False
        self._progress, self._migration = self._savepoints[savepoint], None
        del self._parts[self._progress.parts :]
        if self._recorder:
            self._recorder.rewind(self._progress.recorded)
        self._changed_catalogue()

    def release(self, savepoint: int) -> None:
        self._close_migration()
        self._session.send(f"RELEASE executor_{savepoint}")
        del self._savepoints[savepoint:]

    def idle(self, seconds: float) -> None:
        session = self._session
        if session.has_failed:
            # A failed transaction takes no setting, yet keeps its locks. What goes here could never commit.
            if self._savepoints:
                self.roll_back_to(len(self._savepoints) - 1)
            else:
                session.send("ROLLBACK", "BEGIN READ ONLY")
            self._has_failed = True
        session.send(*session.as_caller(idle_seconds=seconds))

    def finish(self) -> None:
        self._close_migration()
        writes = [part for part in self._parts if isinstance(part, RowWrite)]
        if self._has_defined or any(shape.deferring for write in writes for shape in write.shapes.values()):
            self._write(_CHECK_DEFERRED, Rows(0), Scope(frozenset(self._reached), removes_rows=True))
        else:
            self._session.send(self._session.limits(), _CHECK_DEFERRED)

    def counts(self) -> tuple[TableCount, ...]:
        self._close_migration()
        return self._progress.counts

    def size(self, table: str, at_most: int) -> int:
        session = self._session
        try:
            with session.exactly():
                for (name,) in session.rows(_COUNTABLE, table):
                    return int(
                        session.value(f"SELECT count(*) FROM (SELECT FROM ONLY {name} LIMIT {at_most}) t")
                    )
        except StatementFailed as failure:
            # What was defined need not be a table, nor its label a name.
            if isinstance(failure, Contended) or not failure.code.startswith(("42", "0A")):
                raise
        return 0

    def capture(self) -> None:
        assert self._recorder
        self._try_last_rows()
        if self._progress.gap:
            raise NotCaptured(self._progress.gap)
        steps: list[dict[str, Any]] = []
        writes: list[RowWrite] = []
        for part in [*self._parts, None]:
            if isinstance(part, RowWrite):
                writes.append(part)
                continue
            if tables := row_step(writes):
                steps.append({"rows": tables})
            if part:
                steps.append({"schema": part.manifest})
            writes = []
        self._recorder.manifest = {
            "database": self._database,
            "search_path": self._search_path,
            "steps": steps,
        }

    def commit(self) -> None:
        session = self._session
        if self._has_failed:
            raise StatementFailed("the transaction had failed, and was rolled back")
        if self._runs_at_commit:
            session.commit()
            self._runs_at_commit.commit_alone()
        elif session.pooled and self._is_tainted:
            # The pool must not hand the connection on before `close` has dealt with it.
            session.commit("BEGIN")
        else:
            session.commit()

    def close(self) -> None:
        session = self._session
        if session.pooled and self._is_tainted and session.in_transaction:
            # A pool drops a connection that its client leaves in the middle of a transaction.
            session.tidy("ROLLBACK", "BEGIN", "SELECT pg_advisory_unlock_all()")
            session.close()
        session.roll_back()
        if self._has_defined:
            self._forget()
