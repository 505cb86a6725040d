"""MySQL and MariaDB, behind the interface that all engines share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import groupby

from executor.model.effects import EffectKind
from executor.model.errors import DatabaseUnavailable, UndoConflict
from executor.model.rows import Column, ForeignKey, Schema, TableSchema
from executor.model.sql import Statement, StatementKind
from executor.model.verification import Verification
from executor.sql.address import Address
from executor.sql.engine import (
    ROW_WRITES,
    CatalogueFindings,
    Deadline,
    Query,
    Risk,
    StatementFailed,
    Transaction,
    all_passed,
)
from executor.sql.ledger import EntryWriter, LedgerEntry
from executor.sql.mentions import Mentions, scan
from executor.sql.mysql.capture import Capture
from executor.sql.mysql.catalogue import Catalogue
from executor.sql.mysql.definitions.alteration import AlterationTransaction, AlterationUndo
from executor.sql.mysql.definitions.rebuild import Rebuild, undo_truncate
from executor.sql.mysql.definitions.removal import RemovalTransaction
from executor.sql.mysql.definitions.statements import Alteration, Removal, parse_definition
from executor.sql.mysql.definitions.transaction import holding
from executor.sql.mysql.observer import Observer
from executor.sql.mysql.reach import MysqlReach, trace
from executor.sql.mysql.role import Privileges, verify_role
from executor.sql.mysql.session import MysqlSession, Surplus
from executor.sql.mysql.spool import Spool
from executor.sql.mysql.transaction import MysqlTransaction, starts_like_a_query
from executor.sql.mysql.undo import RowUndo
from executor.sql.rows import Rows
from executor.sql.script import defines
from executor.sql.server import lasting_reason

_SYNTAX_ERROR = "1064"
_DEFAULT_ISOLATION = "REPEATABLE READ"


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
    if not starts_like_a_query(statement):
        reasons.append("run a statement that is not known to be a query")
    if ("into" in mentions.words and "select" in mentions.commands) or ":=" in mentions.signs:
        reasons.append("set a variable that outlasts the statement")
    if reach.advances_sequences:
        reasons.append("advance a sequence")
    return dict.fromkeys(reasons, Risk.OPAQUE)


class MysqlEngine:
    placeholder = "?"

    def __init__(self, address: Address, lock_seconds: float) -> None:
        self._address, self._lock_seconds = address, lock_seconds
        self._session = self._connect()
        self.place = self._session.place
        self._reaches: dict[tuple[Mentions, StatementKind], MysqlReach] = {}
        self._verification: Verification | None = None

    def refresh(self, deadline: Deadline) -> None:
        self._reaches, self._verification = {}, None
        try:
            self._session.begin_call(deadline)
        except DatabaseUnavailable:
            chosen = self._session.chosen
            self._session.close()
            self._session = self._connect()
            self._session.begin_call(deadline)
            self._session.use(chosen)

    def _connect(self) -> MysqlSession:
        return MysqlSession(self._address, self._lock_seconds)

    def use(self, settings: Mapping[str, str]) -> None:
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
        survey = CatalogueFindings(runs_at_commit=self._definition(statements) is not None)
        for statement in statements:
            reach = self._reach(statement)
            survey.advances_sequences |= reach.advances_sequences
            if defines(statement) and not survey.runs_at_commit:
                survey.lasting = lasting_reason(statement)
                survey.gap = f"undo does not cover {statement.command} on MySQL and MariaDB"
            survey.hazards += reach.hazards(statement, _risks_in_text(statement, reach), self)
        writes = any(self._reach(statement).tables for statement in statements)
        if writes and Privileges(self._session).lacks(self._address.database, "TRIGGER"):
            survey.gap = "a role without the TRIGGER privilege cannot see what triggers write"
            survey.lasting = "set off triggers that a role without the TRIGGER privilege cannot see"
        return survey

    def _definition(self, statements: Sequence[Statement]) -> Removal | Alteration | None:
        """The script's one statement, if it commits by itself and can yet be counted and captured."""
        if len(statements) != 1 or not statements[0].commits or self._reach(statements[0]).risks:
            return None
        found = parse_definition(statements[0])
        if isinstance(found, Removal):
            catalogue, privileges = (
                Catalogue(self._session, self._address.database),
                Privileges(self._session),
            )
            for name in (catalogue.name(*name) for name in found.names):
                if catalogue.kind(name) not in (None, "BASE TABLE") or privileges.lacks(name[0], "SELECT"):
                    return None
        return found

    def check_syntax(self, text: str) -> None:
        try:
            self._session.rows("PREPARE executor FROM %s", text)
            self._session.rows("DEALLOCATE PREPARE executor")
        except StatementFailed as failure:
            if failure.code == _SYNTAX_ERROR:
                raise

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        session = self._session
        runs_stored_code = any(self._reach(query.statement).custom for query in queries)
        try:
            with session.transaction("READ ONLY"), session.within_deadline():
                for query in queries:
                    session.run(query, rows, Surplus.DISCONNECT if query is queries[-1] else Surplus.READ)
        finally:
            # Stored code may have set variables.
            if runs_stored_code:
                self.reset()

    @contextmanager
    def write(
        self, queries: Sequence[Query] | None, recorder: EntryWriter | None, isolation: str | None = None
    ) -> Iterator[Transaction]:
        session = self._session
        with closing(Spool()) as spool:
            definition = self._definition([query.statement for query in queries or ()])
            catalogue = Catalogue(session, self._address.database, pins=definition is None)
            capture = Capture(session, Observer(session, self._connect), catalogue, spool)
            if definition:
                with holding(session):
                    if isinstance(definition, Removal):
                        yield RemovalTransaction(capture, recorder, definition)
                    else:
                        yield AlterationTransaction(capture, recorder, definition)
                return
            transaction = MysqlTransaction(capture, self._reach, queries, recorder)
            try:
                with session.transaction("READ WRITE", isolation or _DEFAULT_ISOLATION):
                    yield transaction
            finally:
                if transaction.ran_stored_code:
                    self.reset()

    def run_alone(self, query: Query, rows: Rows) -> None:
        self._session.rows("SET SESSION TRANSACTION READ WRITE")
        with self._session.within_deadline():
            self._session.run(query, rows)

    def reset(self) -> None:
        # Closing alone would free a session's locks only a moment after the action had returned.
        with suppress(DatabaseUnavailable, StatementFailed):
            self._session.rows("DO release_all_locks()")
        self._session.close()

    def committed(self, token: str) -> bool | None:
        return None

    def undo(self, record: LedgerEntry) -> None:
        undo = RowUndo(self._session, self._connect, self._address.database, record)
        state = record.state
        try:
            if "dropped" in record.manifest:
                Rebuild(undo).run()
            elif "counter" in record.manifest:
                undo_truncate(undo)
            elif "altered" in record.manifest:
                AlterationUndo(undo).run()
            else:
                undo.run()
        except (UndoConflict, StatementFailed):
            # The server refused the last step, so there is no doubt that it was not taken.
            if record.state != state:
                record.move_to(state)
            raise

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
