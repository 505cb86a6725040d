"""The undo of DROP TABLE and of TRUNCATE.

No transaction can hold the first, so each table is built under another name, and one RENAME brings them all back.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from executor.model.errors import DatabaseUnavailable, UndoConflict
from executor.sql.engine import ENGINE_STOPS, Deadline, StatementFailed
from executor.sql.ledger import PENDING
from executor.sql.mysql.catalogue import Catalogue
from executor.sql.mysql.definitions.text import as_conflict, counter_in, definition_of, resendable
from executor.sql.mysql.definitions.transaction import holding
from executor.sql.mysql.reach import TableName
from executor.sql.mysql.record import Part, changes_in, parts_of
from executor.sql.mysql.restore import SETTINGS, Restorer
from executor.sql.mysql.session import MysqlSession
from executor.sql.mysql.tables import sql_name
from executor.sql.mysql.undo import RowUndo, giving_way
from executor.sql.mysql.values import quote
from executor.sql.server import CONNECT_SECONDS

# While DDL waits for a table, every later query of that table waits behind it.
BRIEFLY = {"lock_wait_timeout": "1"}


class _Dropped(NamedTuple):
    part: Part
    scratch: TableName
    definition: dict[str, Any]


def undo_truncate(undo: RowUndo) -> None:
    undo.run()
    session, (part,), counter = undo.session, parts_of(undo.record.manifest), undo.record.manifest["counter"]
    # The rows are back whatever becomes of this, and they have taken the counter past their own keys.
    with suppress(*ENGINE_STOPS, DatabaseUnavailable), session.using(BRIEFLY):
        if counter_in(definition_of(session, part.name)) < counter:
            giving_way(
                session, lambda: session.rows(f"ALTER TABLE {sql_name(part.name)} AUTO_INCREMENT = {counter}")
            )


class Rebuild:
    def __init__(self, undo: RowUndo) -> None:
        self._undo, self._session = undo, undo.session
        self._catalogue = Catalogue(undo.session, undo.database, pins=False)
        record = undo.record
        self._tables = [
            _Dropped(part, (part.schema, f"executor_undo_{record.id}_{number}"), definition)
            for number, (part, definition) in enumerate(
                zip(parts_of(record.manifest), record.manifest["dropped"], strict=True)
            )
        ]

    def run(self) -> None:
        session = self._session
        with self._scratch(), session.within_deadline(), holding(session), session.using(SETTINGS | BRIEFLY):
            # A crash may have left some.
            self._discard(session)
            if not (tables := self._missing()):
                return
            for table in tables:
                self._create(table)
            giving_way(session, lambda: self._fill(tables))
            for table in tables:
                self._add_triggers(table)
            self._undo.record.begin_undo("")
            moves = ", ".join(f"{sql_name(table.scratch)} TO {sql_name(table.part.name)}" for table in tables)
            self._send(tables[0], f"RENAME TABLE {moves}")

    @contextmanager
    def _scratch(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # A timeout or an interrupt has ended the first connection.
            with suppress(DatabaseUnavailable, StatementFailed):
                self._session.close()
                other = self._undo.connect()
                try:
                    other.begin_call(Deadline(CONNECT_SECONDS))
                    other.use(SETTINGS)
                    self._discard(other)
                finally:
                    other.close()
            raise

    def _discard(self, session: MysqlSession) -> None:
        if self._tables:
            session.rows(
                f"DROP TABLE IF EXISTS {', '.join(sql_name(table.scratch) for table in self._tables)}"
            )

    def _missing(self) -> list[_Dropped]:
        """A DROP that is in doubt may have taken only some of its tables."""
        catalogue = self._catalogue
        there = [table for table in self._tables if catalogue.kind(table.part.name)]
        missing = [table for table in self._tables if table not in there]
        if there and not (self._undo.record.state == PENDING and missing):
            label = catalogue.label(there[0].part.name)
            raise UndoConflict(f"there is a table named {label} again", (label,))
        own = {table.part.name for table in missing}
        for parent in {
            (schema, name) for table in missing for schema, name in table.definition["parents"]
        } - own:
            if not catalogue.kind(parent):
                label = catalogue.label(parent)
                raise UndoConflict(f"the table {label}, which it refers to, is gone", (label,))
        return missing

    def _send(self, table: _Dropped, text: str) -> None:
        label = self._catalogue.label(table.part.name)
        with as_conflict(label, f"the table {label}"):
            giving_way(self._session, lambda: self._session.rows(text))

    def _create(self, table: _Dropped) -> None:
        text = resendable(self._session, table.definition["text"], table.definition["text"])
        body = text.removeprefix(f"CREATE TABLE {quote(table.part.table)}")
        self._send(table, f"CREATE TABLE {sql_name(table.scratch)}{body}")

    def _fill(self, tables: Sequence[_Dropped]) -> None:
        with self._undo.transaction() as capture:
            restorer = Restorer(capture, ())
            restorer.references.unchecked = {table.part.name for table in tables}
            for dropped in tables:
                table = capture.catalogue.table(dropped.scratch)
                assert table
                restorer.take_back(table, changes_in(self._undo.record, dropped.part))
            self._undo.check_references(restorer, capture.catalogue, {t.scratch: t.part.name for t in tables})
            self._session.commit()

    def _add_triggers(self, table: _Dropped) -> None:
        for head, tail, settings in table.definition["triggers"]:
            with self._session.using({**settings, **BRIEFLY}):
                self._session.rows(f"USE {quote(table.part.schema)}")
                try:
                    self._send(table, f"{head} {quote(table.scratch[1])}{tail}")
                finally:
                    with suppress(DatabaseUnavailable):
                        self._session.rows(f"USE {quote(self._undo.database)}")
