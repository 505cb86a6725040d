"""MySQL and MariaDB, behind the interface that all engines share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby

from executor.model.effects import EffectKind
from executor.model.errors import DatabaseUnavailable, JournalError
from executor.model.rows import Column, ForeignKey, Schema, TableCount, TableSchema
from executor.model.sql import Statement, StatementKind
from executor.model.verification import Verification
from executor.sql.address import Address
from executor.sql.engine import (
    ROW_WRITES,
    CatalogueFindings,
    Deadline,
    NotCaptured,
    Query,
    Risk,
    Rows,
    StatementFailed,
    all_passed,
)
from executor.sql.ledger import EntryWriter, LedgerEntry
from executor.sql.mentions import Mentions, scan
from executor.sql.mysql.counting import RowDigests, size
from executor.sql.mysql.reach import MysqlReach, TableName, trace
from executor.sql.mysql.role import sees_triggers, verify_role
from executor.sql.mysql.session import MysqlSession
from executor.sql.script import in_batches
from executor.sql.server import lasting_reason

_SYNTAX_ERROR = "1064"
_NO_UNDO = "undo does not cover MySQL and MariaDB"
# A read-only transaction stops none of the statements that commit by themselves, so a read must start like one.
_READ_STARTS = frozenset(
    {"select", "with", "values", "table", "show", "describe", "desc", "explain", "analyze"}
)
_PLAIN = {StatementKind.INSERT: 0, StatementKind.UPDATE: 1, StatementKind.DELETE: 2}


def _risks_in_text(statement: Statement, reach: MysqlReach) -> dict[str, Risk]:
    mentions, reasons = scan(statement.text, "mysql"), []
    # Most roles may not list the loadable functions, so any function that is not known may be one.
    unknown = {e.target for e in statement.effects if e.kind is EffectKind.UNKNOWN and e.target}
    if foreign := {name for name in unknown if name.rpartition(".")[2].lower() not in reach.custom}:
        reasons.append(f"run the function {min(foreign)}, which is neither built in nor readable")
    if "show" in mentions.commands and ("grants" in mentions.words or {"create", "user"} <= mentions.words):
        reasons.append("show an account, with the hash of its password")
    if statement.kind is not StatementKind.READ:
        return dict.fromkeys(reasons, Risk.OPAQUE)
    if statement.text[0] != "(" and not mentions.commands & _READ_STARTS:
        reasons.append("run a statement that is not known to be a query")
    if ("into" in mentions.words and "select" in mentions.commands) or ":=" in mentions.signs:
        reasons.append("set a variable that outlasts the statement")
    if reach.advances_sequences:
        reasons.append("advance a sequence")
    return dict.fromkeys(reasons, Risk.OPAQUE)


class MysqlTransaction:
    token = ""

    def __init__(
        self, session: MysqlSession, database: str, queries: Sequence[Query], reaches: list[MysqlReach]
    ) -> None:
        self._session, self._database = session, database
        # The server's own count is the whole truth where a statement can write to one table only, in one way.
        self._targets = {
            query.text: next(iter(reach.tables))
            for query, reach in zip(queries, reaches, strict=True)
            if len(reach.tables) == 1 and not reach.has_triggers and query.statement.kind in _PLAIN
        }
        compared = {
            table
            for query, reach in zip(queries, reaches, strict=True)
            if query.text not in self._targets
            for table in reach.tables
        }
        self._digests = {table: RowDigests(session, table) for table in sorted(compared)}
        self._counts: dict[TableName, list[int]] = {}

    def run(self, queries: Sequence[Query], rows: Rows) -> None:
        for batch in in_batches(queries):
            if len(batch) == 1:
                self._run_one(batch[0], rows)
            else:
                self._run_together(batch)

    def finish(self) -> None:
        pass

    def _run_one(self, query: Query, rows: Rows) -> None:
        with self._session.within_deadline():
            affected = self._session.run(query, rows, to_the_end=True)
        statement, table = query.statement, self._targets.get(query.text)
        if table is None and statement.kind in _PLAIN and len(statement.writes) == 1:
            written = statement.writes[0].table
            table = (written.schema or self._database, written.name)
        if table:
            self._counts.setdefault(table, [0, 0, 0])[_PLAIN[statement.kind]] += affected

    def _run_together(self, queries: Sequence[Query]) -> None:
        for query in queries:
            self._run_one(query, Rows(0))

    def _label(self, table: TableName) -> str:
        return table[1] if table[0] == self._database else ".".join(table)

    def counts(self) -> tuple[TableCount, ...]:
        with self._session.within_deadline():
            for table, digests in self._digests.items():
                seen, told = digests.changes(), self._counts.get(table, [0, 0, 0])
                self._counts[table] = list(seen if digests.exact else map(max, seen, told))
        return tuple(
            TableCount(self._label(name), *counts)
            for name, counts in sorted(self._counts.items())
            if any(counts)
        )

    def size(self, table: str, at_most: int) -> int:
        return size(self._session, next(name for name in self._counts if self._label(name) == table), at_most)

    def capture(self) -> None:
        raise NotCaptured(_NO_UNDO)

    def commit(self) -> None:
        self._session.rows("COMMIT")


class MysqlEngine:
    placeholder = "?"

    def __init__(self, address: Address, lock_seconds: float) -> None:
        self._address, self._lock_seconds = address, lock_seconds
        self._session = MysqlSession(address, lock_seconds)
        self.place = self._session.place
        self._reaches: dict[tuple[Mentions, StatementKind], MysqlReach] = {}
        self._verification: Verification | None = None
        self._settings: dict[str, str] = {}

    def refresh(self, deadline: Deadline) -> None:
        self._reaches, self._verification = {}, None
        try:
            self._limit(deadline)
        except DatabaseUnavailable:
            self._session = MysqlSession(self._address, self._lock_seconds)
            self._limit(deadline)
            self._session.use(self._settings)

    def _limit(self, deadline: Deadline) -> None:
        # The client's deadline comes first. The server's is for when the client has died or is paused.
        # A transaction keeps its locks after its statement has timed out, so idling is limited too.
        seconds = min(int(deadline.seconds) + 2, 4_000_000)
        limit = (
            f"max_statement_time = {seconds}, idle_transaction_timeout = {seconds}"
            if self._session.is_mariadb
            else f"max_execution_time = {seconds}000, wait_timeout = {seconds}"
        )
        self._session.deadline = deadline
        self._session.rows(f"SET {limit}")

    def use(self, settings: Mapping[str, str]) -> None:
        self._settings = dict(settings)
        self._session.use(settings)

    def verify(self) -> Verification:
        self._verification = self._verification or verify_role(self._session, self._address.database)
        return self._verification

    @property
    def confined(self) -> bool:
        return all_passed(self.verify())

    def _reach(self, statement: Statement) -> MysqlReach:
        # The statements of a long script mostly differ in their values alone.
        key = (scan(statement.text, "mysql"), statement.kind)
        if key not in self._reaches:
            writing = statement.kind in ROW_WRITES
            removing = writing and statement.kind is not StatementKind.INSERT
            self._reaches[key] = trace(
                self._session, self._address.database, statement.text, writing, removing
            )
        return self._reaches[key]

    def survey(self, statements: Sequence[Statement]) -> CatalogueFindings:
        survey = CatalogueFindings(gap=_NO_UNDO)
        for statement in statements:
            reach = self._reach(statement)
            survey.advances_sequences |= reach.advances_sequences
            if statement.kind not in ROW_WRITES and statement.kind is not StatementKind.READ:
                survey.lasting = lasting_reason(statement)
            survey.hazards += reach.hazards(statement, _risks_in_text(statement, reach), self)
        writes = any(self._reach(statement).tables for statement in statements)
        if writes and not sees_triggers(self._session, self._address.database):
            survey.lasting = "set off triggers that a role without the TRIGGER privilege cannot see"
        return survey

    def check_syntax(self, text: str) -> None:
        try:
            self._session.rows("PREPARE executor FROM %s", text)
            self._session.rows("DEALLOCATE PREPARE executor")
        except StatementFailed as failure:
            if failure.code == _SYNTAX_ERROR:
                raise

    @contextmanager
    def _transaction(self, access: str, statements: Sequence[Statement]) -> Iterator[MysqlSession]:
        session = self._session
        try:
            # The session's setting also stops DDL, which the transaction's alone does not.
            session.rows(f"SET SESSION TRANSACTION {access}")
            session.rows(f"START TRANSACTION {access}, WITH CONSISTENT SNAPSHOT")
            yield session
        finally:
            with suppress(DatabaseUnavailable):
                session.rows("ROLLBACK")
            # Stored code may have set variables.
            if any(self._reach(s).custom or self._reach(s).has_triggers for s in statements):
                self.reset()

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        with (
            self._transaction("READ ONLY", [query.statement for query in queries]) as session,
            session.within_deadline(),
        ):
            for query in queries:
                session.run(query, rows, to_the_end=query is not queries[-1])

    @contextmanager
    def write(
        self, queries: Sequence[Query] | None, recorder: EntryWriter | None, isolation: str | None = None
    ) -> Iterator[MysqlTransaction]:
        if queries is None:
            raise StatementFailed("on MySQL and MariaDB, a transaction cannot span calls")
        statements = [query.statement for query in queries]
        reaches = [self._reach(statement) for statement in statements]
        with self._transaction("READ WRITE", statements) as session:
            with session.within_deadline():
                transaction = MysqlTransaction(session, self._address.database, queries, reaches)
            yield transaction

    def run_alone(self, query: Query, rows: Rows) -> None:
        self._session.rows("SET SESSION TRANSACTION READ WRITE")
        with self._session.within_deadline():
            self._session.run(query, rows, to_the_end=True)

    def reset(self) -> None:
        # Closing alone would free a session's locks only a moment after the action had returned.
        with suppress(DatabaseUnavailable, StatementFailed):
            self._session.rows("DO release_all_locks()")
        self._session.close()

    def committed(self, token: str) -> bool | None:
        return None

    def undo(self, record: LedgerEntry) -> None:
        raise JournalError(f"{_NO_UNDO}.")

    def schema(self) -> Schema:
        rows = self._session.rows
        here = "table_schema = database()"
        views = {name for (name,) in rows(f"SELECT table_name FROM information_schema.views WHERE {here}")}
        actions = rows(
            "SELECT table_name, constraint_name, delete_rule FROM information_schema.referential_constraints "
            "WHERE constraint_schema = database()"
        )
        on_delete = {(table, name): action for table, name, action in actions}
        primary_keys: dict[str, tuple[str, ...]] = {}
        foreign_keys: dict[str, list[ForeignKey]] = {}
        parts = rows(
            "SELECT table_name, constraint_name, column_name, referenced_table_name, referenced_column_name "
            f"FROM information_schema.key_column_usage WHERE {here} ORDER BY binary table_name, 2, ordinal_position"
        )
        for (table, name), group in groupby(parts, key=lambda part: part[:2]):
            _, _, own, parents, theirs = zip(*group, strict=True)
            if name == "PRIMARY":
                primary_keys[table] = own
            elif parents[0]:
                key = ForeignKey(own, parents[0], theirs, on_delete.get((table, name), "NO ACTION"))
                foreign_keys.setdefault(table, []).append(key)
        columns = rows(
            "SELECT table_name, column_name, column_type, is_nullable, nullif(column_default, 'NULL') "
            f"FROM information_schema.columns WHERE {here} ORDER BY binary table_name, ordinal_position"
        )
        return Schema(
            TableSchema(
                table,
                "view" if table in views else "table",
                tuple(
                    Column(name, type, nullable == "YES", default)
                    for _, name, type, nullable, default in group
                ),
                primary_keys.get(table, ()),
                tuple(foreign_keys.get(table, ())),
            )
            for table, group in groupby(columns, key=lambda column: column[0])
        )

    def close(self) -> None:
        self._session.close()
