"""PostgreSQL, behind the interface that all engines share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from executor.model.errors import DatabaseUnavailable, JournalError
from executor.model.rows import Schema
from executor.model.sql import Statement
from executor.model.verification import Verification
from executor.sql.address import Address
from executor.sql.engine import CatalogueFindings, Deadline, Query, StatementFailed, all_passed
from executor.sql.ledger import EntryWriter, LedgerEntry
from executor.sql.postgres.lookups import CatalogueReader
from executor.sql.postgres.migration import foresee
from executor.sql.postgres.reach import PostgresReach, trace
from executor.sql.postgres.relations import describe
from executor.sql.postgres.role import verify_role
from executor.sql.postgres.session import BEGIN_READ, Parsed, PostgresSession, Prepared
from executor.sql.postgres.subject import Subject, subjects
from executor.sql.postgres.transaction import PostgresTransaction
from executor.sql.postgres.undo import undo
from executor.sql.rows import Rows
from executor.sql.script import defines

_SYNTAX_ERROR = "42601"
_REMEMBERED = 1000
# The same text means that no transaction has ended anywhere, so the catalogue and the role are as they were.
_SNAPSHOT = Prepared("SELECT pg_current_snapshot()")
_HAS_WRITTEN = Prepared("SELECT pg_current_xact_id_if_assigned()")
_ROLLBACK = Prepared("ROLLBACK")


class PostgresEngine:
    placeholder = "${}"

    def __init__(self, address: Address, lock_seconds: float) -> None:
        self._address = address
        self._session = PostgresSession(address, lock_seconds)
        self.place = self._session.place
        self._snapshot: bytes | None = None
        self._reaches: dict[Subject, PostgresReach] = {}
        self._verification: Verification | None = None
        self._confined = False

    def refresh(self, deadline: Deadline) -> None:
        session = self._session
        try:
            session.deadline = deadline
            snapshot = None if session.has_failed else session.send(_SNAPSHOT)[0].get_value(0, 0)
        except DatabaseUnavailable:
            self._session = PostgresSession(self._address, session.lock_seconds)
            self._session.deadline, self._session.settings = deadline, session.settings
            snapshot = None
        if snapshot is None or snapshot != self._snapshot or len(self._reaches) > _REMEMBERED:
            self._snapshot = snapshot
            self._forget()

    def _forget(self) -> None:
        self._reaches, self._verification = {}, None

    def use(self, settings: Mapping[str, str]) -> None:
        session = self._session
        if settings == session.settings:
            return
        earlier, session.settings = session.settings, dict(settings)
        if earlier.get("search_path") != settings.get("search_path"):
            self._reaches = {}
        try:
            if settings.items() - earlier.items() and not session.has_failed:
                with session.aside(*session.as_caller()):
                    pass
        except BaseException:
            session.settings = earlier
            raise

    def _looking(self) -> AbstractContextManager[None]:
        """For queries on the catalogue, which see the caller's search path and none of their other settings."""
        session = self._session
        path = session.settings.get("search_path")
        if path is None and not session.in_transaction:
            return nullcontext()
        return session.aside(*session.defaults(), f"SET LOCAL search_path TO {path or 'DEFAULT'}")

    def verify(self) -> Verification:
        if self._verification is None:
            with self._looking():
                self._verification = verify_role(self._session)
            self._confined = all_passed(self._verification)
        return self._verification

    @property
    def confined(self) -> bool:
        self.verify()
        return self._confined

    def _reach(self, statements: Sequence[Statement]) -> list[PostgresReach]:
        wanted = subjects(statements)
        if unknown := {subject for subject in wanted if subject not in self._reaches}:
            with self._looking():
                catalogue = CatalogueReader(self._session)
                self._reaches |= {subject: trace(catalogue, subject) for subject in unknown}
        return [self._reaches[subject] for subject in wanted]

    def survey(self, statements: Sequence[Statement]) -> CatalogueFindings:
        survey = CatalogueFindings()
        reaches = self._reach(statements)
        for statement, reach in zip(statements, reaches, strict=True):
            survey.advances_sequences |= reach.advances_sequences
            survey.hazards += reach.hazards(statement, {}, self)
            if defines(statement):
                found = foresee(statement)
                survey.hazards += found.hazards
                survey.gap, survey.lasting = survey.gap or found.gap, survey.lasting or found.lasting
                survey.runs_at_commit |= found.runs_at_commit
                if reach.defines_and_writes:
                    survey.gap = survey.gap or "undo does not cover rows that are written within a definition"
            elif reach.writes_catalogue:
                survey.gap = survey.gap or "undo does not cover the system catalogue"
        return survey

    def check_syntax(self, text: str) -> None:
        try:
            with self._session.aside(self._session.limits(), Parsed(text)):
                pass
        except StatementFailed as failure:
            if failure.code == _SYNTAX_ERROR:
                raise

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        session = self._session
        statements = [session.streamed(query, rows, to_the_end=query is not queries[-1]) for query in queries]
        begin = [BEGIN_READ, *session.as_caller()]
        try:
            # How dates are written is reported only when a round trip ends.
            if session.settings.keys() & {"datestyle", "timezone", "intervalstyle"}:
                session.send(*begin)
                begin = []
            results = session.send(*begin, *statements, _HAS_WRITTEN, _ROLLBACK)
        finally:
            session.roll_back()
        if results and results[-2].get_value(0, 0) is not None:
            raise StatementFailed("this read began to write, so it was rolled back")

    @contextmanager
    def write(
        self, queries: Sequence[Query] | None, recorder: EntryWriter | None, isolation: str | None = None
    ) -> Iterator[PostgresTransaction]:
        session = self._session
        # Whatever the server's default, a copy of a table must see all that was committed before its lock.
        if isolation is None and any(defines(query.statement) for query in queries or ()):
            isolation = "READ COMMITTED"
        try:
            transaction = PostgresTransaction(session, recorder, isolation, self._reach, self._forget)
            try:
                yield transaction
            finally:
                transaction.close()
        finally:
            session.roll_back()

    def run_alone(self, query: Query, rows: Rows) -> None:
        self._session.run_alone(query, rows)

    def reset(self) -> None:
        # Closing alone would free a session's locks only a moment after the action had returned.
        # A pool would send this to any of its connections, and the transaction has dealt with its own.
        if self._session.open and not self._session.pooled:
            self._session.deadline = Deadline(10)
            try:
                self._session.send("DISCARD ALL")
            except (StatementFailed, DatabaseUnavailable):
                pass
            finally:
                self._session.close()

    def committed(self, token: str) -> bool | None:
        status = self._session.value("SELECT pg_xact_status($1::xid8)", token)
        if status not in ("committed", "aborted"):
            raise JournalError(f"the server cannot yet, or no longer, say how transaction {token} ended.")
        return bool(status == "committed")

    def undo(self, record: LedgerEntry) -> None:
        undo(self._session, record)

    def schema(self) -> Schema:
        with self._looking(), self._session.aside(self._session.limits()):
            return describe(self._session)

    def close(self) -> None:
        self._session.close()
