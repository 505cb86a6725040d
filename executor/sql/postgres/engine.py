"""PostgreSQL, behind the interface that all engines share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from executor.model.errors import DatabaseUnavailable, JournalError
from executor.model.rows import Schema
from executor.model.sql import Statement, StatementKind
from executor.model.verification import Verification
from executor.sql.address import Address
from executor.sql.engine import (
    ROW_WRITES,
    CatalogueFindings,
    Deadline,
    Query,
    Risk,
    Rows,
    StatementFailed,
    all_passed,
)
from executor.sql.ledger import EntryWriter, LedgerEntry
from executor.sql.mentions import Mentions, scan
from executor.sql.postgres.hints import locate
from executor.sql.postgres.reach import PostgresReach, trace
from executor.sql.postgres.relations import PLAN_ONCE, describe
from executor.sql.postgres.restore import restore
from executor.sql.postgres.role import verify_role
from executor.sql.postgres.session import Command, Parsed, PostgresSession, Prepared, array, quote
from executor.sql.postgres.transaction import LARGE_TABLE_PAGES, PostgresTransaction, WriteScope
from executor.sql.server import lasting_reason

_SYNTAX_ERROR = "42601"
_REMEMBERED = 1000
_MOST_MILLISECONDS = 2**31 - 1
_UNDOABLE_DDL = ("CREATE TABLE", "CREATE INDEX", "CREATE VIEW", "DROP TABLE", "TRUNCATE", "SELECT")
# Any other statement may make or uncover code that the catalogue does not show yet.
_SAFE_FOR_DRY_RUN = ("ALTER TABLE", "DROP", "COMMENT", "LOCK", "CREATE SEQUENCE")
# The same text means that no transaction has ended anywhere, so the catalogue and the role are as they were.
_SNAPSHOT = Prepared("SELECT pg_current_snapshot()")
_BEGIN_READ = Prepared("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")
# Being a query, it also takes the snapshot, after which the transaction cannot be made writable by SET.
_LIMIT_READ = Prepared(
    "SELECT set_config('statement_timeout', $1, true), set_config('lock_timeout', $2, true), "
    "set_config('standard_conforming_strings', 'on', true)"
)
_HAS_WRITTEN = Prepared("SELECT pg_current_xact_id_if_assigned()")
_ROLLBACK = Prepared("ROLLBACK")
_EMPTIED = """
WITH RECURSIVE emptied(oid) AS (
  SELECT to_regclass(name)::oid FROM unnest($1::text[]) name
  UNION SELECT next.oid FROM emptied, LATERAL (
    SELECT inhrelid FROM pg_inherits WHERE inhparent = emptied.oid
    UNION ALL SELECT conrelid FROM pg_constraint WHERE $2::bool AND confrelid = emptied.oid) AS next(oid))
SELECT oid, format('%s.%I', relnamespace::regnamespace, relname) FROM emptied JOIN pg_class USING (oid)
WHERE relkind = 'r' AND oid >= 16384 AND has_table_privilege(oid, 'UPDATE, DELETE, TRUNCATE') ORDER BY oid
"""


def _milliseconds(seconds: float) -> str:
    return str(min(math.ceil(seconds * 1000), _MOST_MILLISECONDS))


def _verbs(statement: Statement) -> frozenset[str]:
    if statement.kind is StatementKind.READ:
        return frozenset()
    verbs = scan(statement.text, "postgres").verbs
    if statement.kind in ROW_WRITES:
        return verbs or frozenset({"update"})
    return verbs | {"truncate" if statement.kind is StatementKind.TRUNCATE else "define"}


def _gap(statement: Statement) -> str:
    if statement.kind in ROW_WRITES and any(write.table.name.startswith("pg_") for write in statement.writes):
        return "undo does not cover the system catalogue"
    if statement.kind is StatementKind.READ or statement.kind in ROW_WRITES:
        return ""
    words = scan(statement.text, "postgres").words
    if statement.kind is StatementKind.TRUNCATE and "restart" in words:
        return "undo does not set sequences back"
    if statement.command == "CREATE VIEW" and "replace" in words:
        return "undo does not cover CREATE VIEW with OR REPLACE"
    if statement.command not in _UNDOABLE_DDL:
        return f"undo does not cover {statement.command}"
    return ""


def _is_safe_for_dry_run(statement: Statement) -> bool:
    command = statement.command
    return statement.kind in ROW_WRITES or command in _UNDOABLE_DDL or command.startswith(_SAFE_FOR_DRY_RUN)


class PostgresEngine:
    placeholder = "${}"

    def __init__(self, address: Address, lock_seconds: float) -> None:
        self._address = address
        self._lock_time = _milliseconds(lock_seconds)
        self._session = PostgresSession(address)
        self.place = self._session.place
        self._snapshot: bytes | None = None
        self._reaches: dict[tuple[Mentions, frozenset[str]], PostgresReach] = {}
        self._verification: Verification | None = None
        self._confined = False

    def refresh(self, deadline: Deadline) -> None:
        try:
            self._session.deadline = deadline
            snapshot = self._session.send(_SNAPSHOT)[0].get_value(0, 0)
        except DatabaseUnavailable:
            self._session = PostgresSession(self._address)
            self._session.deadline = deadline
            snapshot = None
        if snapshot is None or snapshot != self._snapshot or len(self._reaches) > _REMEMBERED:
            self._snapshot, self._reaches, self._verification = snapshot, {}, None

    def _server_timeout(self) -> str:
        """The client's deadline comes first. The server's is for when the client has died."""
        return _milliseconds(self._session.deadline.seconds + 1)

    def _read_limits(self) -> Command:
        return _LIMIT_READ, self._server_timeout(), self._lock_time

    def _write_settings(self) -> list[str]:
        timeout = self._server_timeout()
        return [
            f"statement_timeout = {timeout}",
            f"idle_in_transaction_session_timeout = {timeout}",
            f"lock_timeout = {self._lock_time}",
            "standard_conforming_strings = on",
        ]

    def _begin_write(self, isolation: str = "REPEATABLE READ") -> list[Command]:
        """None of these takes the snapshot."""
        return [
            f"BEGIN ISOLATION LEVEL {isolation}",
            *(f"SET LOCAL {each}" for each in self._write_settings()),
        ]

    @contextmanager
    def _read_only(self, *first: Command) -> Iterator[PostgresSession]:
        try:
            self._session.send(_BEGIN_READ, self._read_limits(), *first)
            yield self._session
        finally:
            self._session.roll_back()

    def verify(self) -> Verification:
        if self._verification is None:
            self._verification = verify_role(self._session)
            self._confined = all_passed(self._verification)
        return self._verification

    @property
    def confined(self) -> bool:
        self.verify()
        return self._confined

    def _reach(self, statements: Sequence[Statement]) -> list[PostgresReach]:
        reaches = []
        own_verbs = [_verbs(statement) for statement in statements]
        all_verbs = frozenset[str]().union(*own_verbs)
        for statement, verbs in zip(statements, own_verbs, strict=True):
            # What a script defines may carry its other statements' writes to the tables that it names.
            if "define" in verbs and statement.command != "CREATE INDEX":
                verbs = all_verbs
            key = (scan(statement.text, "postgres"), verbs)
            if key not in self._reaches:
                self._reaches[key] = trace(self._session, [self._read_limits(), PLAN_ONCE], *key)
            reaches.append(self._reaches[key])
        return reaches

    def survey(self, statements: Sequence[Statement]) -> CatalogueFindings:
        survey = CatalogueFindings()
        reaches = self._reach(statements)
        watched = {oid for reach in reaches if reach.removes_rows for oid in reach.tables}
        for statement, reach in zip(statements, reaches, strict=True):
            risks: dict[str, Risk] = {}
            if reach.advances_sequences:
                survey.advances_sequences = True
                if statement.kind is StatementKind.READ:
                    risks["advance a sequence"] = Risk.WRITES
            survey.hazards += reach.hazards(statement, risks, self)
            if gap := _gap(statement):
                survey.gap = survey.gap or gap
                if not _is_safe_for_dry_run(statement):
                    survey.lasting = lasting_reason(statement)
            if statement.command == "CREATE INDEX" and watched & reach.tables.keys():
                survey.gap = "a table cannot be indexed while its rows are being captured"
        return survey

    def check_syntax(self, text: str) -> None:
        try:
            with self._read_only(Parsed(text)):
                pass
        except StatementFailed as failure:
            if failure.code == _SYNTAX_ERROR:
                raise

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        session = self._session
        statements = [session.streamed(query, rows, to_the_end=query is not queries[-1]) for query in queries]
        try:
            results = session.send(_BEGIN_READ, self._read_limits(), *statements, _HAS_WRITTEN, _ROLLBACK)
        finally:
            session.roll_back()
        if results and results[-2].get_value(0, 0) is not None:
            raise StatementFailed("this read began to write, so it was rolled back")

    def _scope(self, queries: Sequence[Query], capturing: bool) -> WriteScope:
        scope = WriteScope()
        statements = [query.statement for query in queries]
        reaches = self._reach(statements)
        for statement, reach in zip(statements, reaches, strict=True):
            scope.defines |= statement.kind is not StatementKind.READ and statement.kind not in ROW_WRITES
            if reach.removes_rows:
                scope.watched |= reach.tables
            if statement.command == "DROP TABLE" or statement.kind is StatementKind.TRUNCATE:
                dropping = statement.kind is StatementKind.DROP
                names = array(".".join(map(quote, filter(None, write.table))) for write in statement.writes)
                found = self._session.rows(_EMPTIED, names, str(statement.cascades and not dropping))
                tables: dict[int, str] = dict(found)
                scope.emptied |= tables
                if dropping:
                    scope.dropped |= tables.keys()
        large = any(table.pages > LARGE_TABLE_PAGES for table in scope.watched.values())
        if capturing and large and len(queries) == 1:
            with self._read_only() as session:
                scope.hints = locate(session, queries[0], list(scope.watched))
        return scope

    @contextmanager
    def write(self, queries: Sequence[Query], recorder: EntryWriter | None) -> Iterator[PostgresTransaction]:
        scope = self._scope(queries, capturing=recorder is not None)
        try:
            yield PostgresTransaction(self._session, scope, recorder, self._begin_write())
        finally:
            self._session.roll_back()

    def run_alone(self, query: Query, rows: Rows) -> None:
        session = self._session
        session.send(*(f"SET {each}" for each in self._write_settings()))
        session.send(session.streamed(query, rows, to_the_end=True))

    def reset(self) -> None:
        # Closing alone would free a session's locks only a moment after the action had returned.
        if self._session.open:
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
        session = self._session
        # A table that is to be dropped must be seen as it is once the lock is ours.
        isolation = "READ COMMITTED" if record.manifest["created"] else "REPEATABLE READ"
        try:
            session.send(*self._begin_write(isolation))
            restore(session, record.manifest, record.chunks)
            record.begin_undo(session.value("SELECT pg_current_xact_id()::text"))
            session.commit()
        finally:
            session.roll_back()

    def schema(self) -> Schema:
        with self._read_only() as session:
            return describe(session)

    def close(self) -> None:
        self._session.close()
