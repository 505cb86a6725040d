"""A transaction that writes rows. Each statement's are captured as soon as it has run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from executor.model.errors import DatabaseUnavailable
from executor.model.rows import TableCount
from executor.model.sql import Statement, StatementKind
from executor.sql.engine import ROW_WRITES, Contended, NotCaptured, Query, StatementFailed
from executor.sql.ledger import EntryWriter, OverQuota
from executor.sql.mentions import scan
from executor.sql.mysql.capture import Capture, Step
from executor.sql.mysql.finder import Crowded, batches, size
from executor.sql.mysql.reach import MysqlReach, TableName
from executor.sql.mysql.record import Part, changes_in, keep, manifest_of
from executor.sql.mysql.references import ReferenceCheck
from executor.sql.mysql.restore import try_undo, zone_dependent
from executor.sql.mysql.role import Privileges
from executor.sql.mysql.session import Surplus
from executor.sql.mysql.spool import Tally
from executor.sql.mysql.tables import Table
from executor.sql.rows import Rows

# A read-only transaction stops none of the statements that commit by themselves, so a read must start like one.
_READ_STARTS = frozenset(
    {"select", "with", "values", "table", "show", "describe", "desc", "explain", "analyze"}
)
_ENDED = "the server has ended the transaction"


def starts_like_a_query(statement: Statement) -> bool:
    return statement.text[0] == "(" or bool(scan(statement.text, "mysql").commands & _READ_STARTS)


@dataclass(slots=True)
class _Progress:
    """All that a savepoint takes back on our side."""

    tallies: dict[TableName, Tally] = field(default_factory=dict)
    gap: str = ""
    parts: int = 0
    size: int = 0
    step: int = 0


class MysqlTransaction:
    token = ""

    def __init__(
        self,
        capture: Capture,
        reach_of: Callable[[Statement], MysqlReach],
        queries: Sequence[Query] | None,
        recorder: EntryWriter | None,
    ) -> None:
        self._capture, self._session, self._catalogue = capture, capture.session, capture.catalogue
        self._reach_of, self._recorder = reach_of, recorder
        self._last = queries[-1] if queries else None
        self._now = _Progress()
        self._parts: list[Part] = []
        self._savepoints: list[_Progress] = []
        self._has_ended = False
        self.ran_stored_code = False

    @contextmanager
    def _working(self) -> Iterator[None]:
        """After a deadlock the server is back in autocommit, where nothing more may be sent."""
        if self._has_ended:
            raise StatementFailed(_ENDED)
        try:
            with self._session.within_deadline():
                yield
        except StatementFailed:
            self._has_ended = True
            with suppress(DatabaseUnavailable):
                self._has_ended = not self._session.in_transaction()
            raise
        except NotCaptured:
            raise
        except BaseException:
            self._has_ended = True
            raise

    def _reach(self, statement: Statement) -> MysqlReach:
        if statement.commits or statement.outside_transaction:
            raise StatementFailed(
                f"{statement.command} commits by itself, so it cannot be part of a transaction"
            )
        reach = self._reach_of(statement)
        self.ran_stored_code |= bool(reach.custom) or reach.has_triggers
        return reach

    def run(self, queries: Sequence[Query], rows: Rows) -> None:
        with self._working():
            for query in queries:
                self._run_one(query, rows)

    def _run_one(self, query: Query, rows: Rows) -> None:
        statement, reach = query.statement, self._reach(query.statement)
        if statement.kind in ROW_WRITES or reach.tables:
            # What comes later is counted against what this one wrote.
            wants_rows = self._is_recording or query is not self._last
            self._note(self._capture.run(query, reach, lambda: self._session.run(query, rows), wants_rows))
        else:
            self._session.run(query, rows)
        if statement.kind not in ROW_WRITES and statement.kind is not StatementKind.READ:
            self._now.gap = self._now.gap or f"undo does not cover {statement.command}"
        if (statement.kind not in ROW_WRITES or reach.risks) and not self._session.in_transaction():
            raise StatementFailed(f"{statement.command} has ended the transaction")

    @property
    def _is_recording(self) -> bool:
        return self._recorder is not None and not self._now.gap

    def _note(self, step: Step) -> None:
        if isinstance(step.gap, Crowded) and self._is_recording and self._last:
            raise Contended(str(step.gap))
        now = self._now
        for name, tally in step.tallies().items():
            now.tallies[name] = Tally(*map(sum, zip(tally, now.tallies.get(name, Tally()), strict=True)))
        now.gap = now.gap or str(step.gap or "")
        try:
            for table in step.changed() if self._recorder and not now.gap else ():
                assert self._recorder
                part = keep(self._recorder, table, step.changes(table), self._session.packet_bytes)
                self._parts.append(part._replace(whole_rows=step.shifts_keys(table)))
        except (NotCaptured, OverQuota) as gap:
            now.gap = str(gap)

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        """An open transaction cannot be made read-only, so whatever a query might write is rolled back."""
        with self._working():
            for statement, _, _ in queries:
                if not starts_like_a_query(statement) or self._reach(statement).verbs - _named_verbs(
                    statement
                ):
                    raise StatementFailed("this is no query, and it was sent as one")
            self._session.rows("SAVEPOINT executor_read")
            try:
                for query in queries:
                    self._session.run(query, rows, Surplus.CANCEL)
            finally:
                with suppress(DatabaseUnavailable, StatementFailed):
                    self._session.rows("ROLLBACK TO executor_read")

    def savepoint(self) -> int:
        with self._working():
            return self._savepoint()

    def _savepoint(self) -> int:
        self._session.rows(f"SAVEPOINT executor_{len(self._savepoints)}")
        now, size = self._now, self._recorder.size if self._recorder else 0
        self._savepoints.append(
            _Progress(dict(now.tallies), now.gap, len(self._parts), size, self._capture.spool.step)
        )
        return len(self._savepoints) - 1

    def roll_back_to(self, savepoint: int) -> None:
        with self._working():
            self._roll_back_to(savepoint)

    def _roll_back_to(self, savepoint: int) -> None:
        self._session.rows(f"ROLLBACK TO executor_{savepoint}")
        then = self._savepoints[savepoint]
        self._now = replace(then, tallies=dict(then.tallies))
        del self._savepoints[savepoint + 1 :], self._parts[then.parts :]
        self._capture.spool.roll_back_to(then.step)
        # The server may have let go of the tables that were first used since.
        self._catalogue.forget()
        if self._recorder:
            self._recorder.rewind(then.size)

    def release(self, savepoint: int) -> None:
        with self._working():
            self._session.rows(f"RELEASE SAVEPOINT executor_{savepoint}")
            del self._savepoints[savepoint:]

    def idle(self, seconds: float) -> None:
        self._session.limit_idling(seconds)

    def finish(self) -> None:
        if self._has_ended:
            raise StatementFailed(_ENDED)

    def counts(self) -> tuple[TableCount, ...]:
        tallies = sorted(self._now.tallies.items())
        return tuple(TableCount(self._catalogue.label(name), *tally) for name, tally in tallies)

    def size(self, table: str, at_most: int) -> int:
        with self._working():
            name = next(name for name in self._now.tallies if self._catalogue.label(name) == table)
            return size(self._session, name, at_most)

    def capture(self) -> None:
        recorder = self._recorder
        if self._now.gap or recorder is None:
            raise NotCaptured(self._now.gap or "its rows were not kept")
        with self._working():
            tables = {part.name: table for part in self._parts if (table := self._catalogue.table(part.name))}
            privileges = Privileges(self._session)
            for schema in {schema for schema, _ in tables}:
                privileges.require(schema, "SELECT", "INSERT", "UPDATE", "DELETE", "TRIGGER")
            recorder.manifest = manifest_of(tables.values(), self._parts, self._orphans(recorder, tables))
            if any(table.triggers or zone_dependent(table) for table in tables.values()):
                mark = self._savepoint()
                try:
                    try_undo(
                        self._capture, list(tables.values()), lambda trial: trial.undo(recorder, self._parts)
                    )
                except NotCaptured:
                    self._roll_back_to(mark)
                    raise
                self._roll_back_to(mark)

    def _orphans(self, recorder: EntryWriter, tables: dict[TableName, Table]) -> Iterator[str]:
        check = ReferenceCheck(self._catalogue, self._capture.spool)
        for part in self._parts:
            for batch in batches(changes_in(recorder, part), tables[part.name].batch_rows):
                check.note(tables[part.name], batch)
        try:
            for _, digest in check.orphans(self._capture.observer.committed()) if check else ():
                yield digest
        except StatementFailed as failure:
            raise NotCaptured(f"its foreign keys cannot be checked (error {failure.code})") from None
        finally:
            self._capture.observer.rest()

    def commit(self) -> None:
        self.finish()
        self._has_ended = True
        self._session.commit()


def _named_verbs(statement: Statement) -> frozenset[str]:
    """EXPLAIN and SHOW may name a write, and do not run it."""
    mentions = scan(statement.text, "mysql")
    only_names = (
        mentions.commands & {"explain", "describe", "desc", "show"} and "analyze" not in mentions.words
    )
    return mentions.verbs if only_names else frozenset()
