"""DROP TABLE and TRUNCATE. The rows are copied under the lock that the statement then uses, so none is missed."""

from collections.abc import Iterator
from typing import Any

from executor.model.errors import DatabaseUnavailable
from executor.sql.engine import NotCaptured, StatementFailed
from executor.sql.ledger import EntryWriter
from executor.sql.mysql.capture import Capture
from executor.sql.mysql.definitions.statements import Removal
from executor.sql.mysql.definitions.text import counter_in, definition_of, require_faithful, stored_code
from executor.sql.mysql.definitions.transaction import DefinitionTransaction, lock
from executor.sql.mysql.finder import size
from executor.sql.mysql.guesses import MOST_ROWS
from executor.sql.mysql.record import Part, changes_in, keep, manifest_of
from executor.sql.mysql.references import orphans_among
from executor.sql.mysql.restore import Restorer, require_harmless_triggers, try_undo, zone_dependent
from executor.sql.mysql.role import Privileges
from executor.sql.mysql.spool import Change
from executor.sql.mysql.tables import Table, sql_name
from executor.sql.mysql.words import Unreadable, Words

_ALL_ROWS = 2**62
_PRIVILEGES = ("SELECT", "INSERT", "UPDATE", "DELETE", "TRIGGER", "CREATE", "ALTER", "LOCK TABLES")


class RemovalTransaction(DefinitionTransaction):
    def __init__(self, capture: Capture, recorder: EntryWriter | None, removal: Removal) -> None:
        super().__init__(capture, recorder)
        self._removal = removal

    def _count(self) -> None:
        """MariaDB would drop some tables of a list and fail on others, so what can be foreseen fails here."""
        catalogue = self._catalogue
        for name in (catalogue.name(*table) for table in self._removal.names):
            if catalogue.kind(name):
                self._counts[name] = size(self._session, name, _ALL_ROWS)
            elif not self._removal.if_exists:
                raise StatementFailed(f"Unknown table '{'.'.join(name)}'", "1051")
        names = list(self._counts)
        if self._session.rows("SELECT @@foreign_key_checks")[0][0]:
            for number, name in enumerate(names):
                going = names[: number + 1] if self._session.is_mariadb else names
                if staying := [one.child for one in catalogue.children(name) if one.child not in going]:
                    child = catalogue.label(staying[0])
                    raise StatementFailed(f"a foreign key constraint of {child} refers to {name[1]}", "1451")

    def _tables(self) -> list[Table]:
        tables = [self._catalogue.table(name) for name in self._counts]
        if None in tables:
            raise NotCaptured("one of them is no longer a table")
        return [table for table in tables if table]

    def _keep(self, recorder: EntryWriter) -> None:
        session, privileges, drops = self._session, Privileges(self._session), self._removal.drops
        if sum(self._counts.values()) > MOST_ROWS:
            raise NotCaptured(f"undo keeps at most {MOST_ROWS:,} rows of one statement")
        orphans = []
        for table in self._tables():
            privileges.require(table.name[0], *_PRIVILEGES)
            orphans += manifest_of((), (), self._orphans(table, privileges))["orphans"]
            if zone_dependent(table) or (not drops and any(one.event == "INSERT" for one in table.triggers)):
                self._try_undo(recorder, table)
        if self._counts:
            lock(session, list(self._counts))
        self._catalogue.forget()
        tables = self._tables()
        self._counts = {table.name: size(session, table.name, _ALL_ROWS) for table in tables}
        definitions = [self._definition(table) for table in tables] if drops else []
        recorder.manifest = manifest_of(tables, [self._copy(recorder, table) for table in tables], orphans)
        if drops:
            recorder.manifest["dropped"] = definitions
        else:
            recorder.manifest["counter"] = counter_in(definition_of(session, tables[0].name))

    def _orphans(self, table: Table, privileges: Privileges) -> Iterator[str]:
        for reference in self._catalogue.parents(table.name):
            privileges.require(reference.parent[0], "SELECT", "REFERENCES")
            if not self._catalogue.kind(reference.parent):
                raise NotCaptured(f"{table.label} refers to a table that does not exist")
            columns = [table.columns[position] for position in table.positions(reference.columns)]
            yield from orphans_among(self._session, reference, columns, "TRUE")

    def _copy(self, recorder: EntryWriter, table: Table) -> Part:
        rows = self._session.each(f"SELECT {table.read(table.everything)} FROM {table.sql}")
        try:
            return keep(recorder, table, (Change(row, None) for row in rows), self._session.packet_bytes)
        finally:
            # To give up a result would end the connection, and with it the lock.
            for _ in rows:
                pass

    def _try_undo(self, recorder: EntryWriter, table: Table) -> None:
        """The rows are deleted and put back in a transaction, which is rolled back."""
        require_harmless_triggers(self._session, table)

        def undo(trial: Restorer) -> None:
            trial.take_back(table, (Change(None, change.before) for change in changes_in(recorder, part)))
            trial.undo(recorder, [part])

        with self._session.transaction("READ WRITE"):
            part = self._copy(recorder, table)
            try_undo(self._capture, [table], undo)
        recorder.rewind(part.start)
        self._session.limit_idling(self._session.deadline.seconds)

    def _definition(self, table: Table) -> dict[str, Any]:
        text = definition_of(self._session, table.name)
        require_faithful(text, table.label)
        if any(option in text.rpartition("\n)")[2] for option in (" DIRECTORY", "TABLESPACE ")):
            raise NotCaptured(f"{table.label} has a place of its own on the server's disk")
        triggers = []
        for trigger in table.triggers:
            code = stored_code(self._session, "TRIGGER", (table.name[0], trigger.name), trigger.definer)
            try:
                words = Words(code.text)
                on = words.find(("on",), 0) + 1
                triggers.append([words.sql(0, on), words.rest(words.table(on)[1]), code.settings])
            except Unreadable:
                raise NotCaptured(f"the trigger {trigger.name} could not be read") from None
        parents = sorted({reference.parent for reference in self._catalogue.parents(table.name)})
        return {"text": text, "triggers": triggers, "parents": parents}

    def _send(self) -> None:
        """Only the tables that were counted are named: another of the list may have been made since."""
        if not self._counts:
            return
        verb = "DROP" if self._removal.drops else "TRUNCATE"
        try:
            self._session.rows(f"{verb} TABLE {', '.join(map(sql_name, self._counts))}")
        except StatementFailed as failure:
            if not all(map(self._catalogue.kind, self._counts)):
                raise DatabaseUnavailable(f"the server dropped only some of the tables: {failure}") from None
            raise
