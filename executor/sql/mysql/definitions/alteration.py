"""The schema changes whose inverse loses nothing. The inverse is made from the definitions before and after."""

import json
import re
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from executor.model.errors import DatabaseUnavailable, UndoConflict
from executor.sql.engine import NotCaptured, StatementFailed
from executor.sql.ledger import EntryWriter
from executor.sql.mysql.capture import Capture
from executor.sql.mysql.catalogue import Catalogue
from executor.sql.mysql.definitions.rebuild import BRIEFLY
from executor.sql.mysql.definitions.statements import Alteration, Kind
from executor.sql.mysql.definitions.text import (
    NAME,
    SHOWING,
    as_conflict,
    definition_of,
    require_faithful,
    resendable,
    stored_code,
    without_counter,
)
from executor.sql.mysql.definitions.transaction import DefinitionTransaction, holding, lock
from executor.sql.mysql.reach import TableName
from executor.sql.mysql.references import orphans_among
from executor.sql.mysql.role import Privileges
from executor.sql.mysql.session import MysqlSession
from executor.sql.mysql.tables import Column, sql_name
from executor.sql.mysql.undo import RowUndo, giving_way
from executor.sql.mysql.values import quote
from executor.sql.rows import Rows

_PRIVILEGES = ("SELECT", "INSERT", "TRIGGER", "CREATE", "ALTER", "DROP", "INDEX", "REFERENCES", "LOCK TABLES")
_EXISTS_ALREADY = 1050


class _Sort(StrEnum):
    """The parts of a table, in the order in which they can be dropped, by the word for each in ALTER TABLE."""

    FOREIGN_KEY = "FOREIGN KEY"
    CHECK = "CONSTRAINT"
    INDEX = "INDEX"
    COLUMN = "COLUMN"


_LINES = {
    _Sort.FOREIGN_KEY: rf"CONSTRAINT ({NAME}) FOREIGN KEY",
    _Sort.CHECK: rf"CONSTRAINT ({NAME}) CHECK",
    _Sort.INDEX: rf"(?:\w+ )?KEY ({NAME})",
    _Sort.COLUMN: rf"({NAME})",
}


class _Item(NamedTuple):
    sort: _Sort
    # With its quotes.
    name: str


def _items(definition: str) -> dict[_Item, str]:
    lines = definition.partition("(\n  ")[2].rpartition("\n)")[0].split(",\n  ")
    return {
        _Item(sort, found[1]): line
        for line in lines
        for sort, pattern in _LINES.items()
        if (found := re.match(pattern, line))
    }


def _inverse(session: MysqlSession, before: str, after: str) -> Iterator[str]:
    old, new = _items(before), _items(after)
    returning = [item for item in old if item.sort is not _Sort.COLUMN and old[item] != new.get(item)]
    # An index that is added goes to the end of its kind, so those that followed it are added again too.
    for item in [item for item in returning if item.sort is _Sort.INDEX]:
        later = list(old)[list(old).index(item) :]
        returning += [one for one in later if one.sort is _Sort.INDEX]
    for sort in _Sort:
        yield from (
            f"DROP {sort} {item.name}"
            for item in new
            if item.sort is sort and (item not in old or item in returning)
        )
    for item, line in old.items():
        if item in returning:
            yield f"ADD {line}"
        elif item.sort is _Sort.COLUMN and line != new.get(item):
            yield f"MODIFY {resendable(session, line, before)}"


def _added_columns(catalogue: Catalogue, name: TableName, before: str) -> list[Column]:
    table, old = catalogue.table(name), _items(before)
    columns = table.columns if table else ()
    return [c for c in columns if _Item(_Sort.COLUMN, quote(c.name)) not in old and not c.expression]


def _state(session: MysqlSession, catalogue: Catalogue, name: TableName) -> str | None:
    return without_counter(definition_of(session, name)) if catalogue.kind(name) else None


class AlterationTransaction(DefinitionTransaction):
    """It locks nothing, so that what the server can do online stays online."""

    def __init__(self, capture: Capture, recorder: EntryWriter | None, alteration: Alteration) -> None:
        super().__init__(capture, recorder)
        self._alteration = alteration
        self._names = [self._catalogue.name(*name) for name in alteration.names]

    def _count(self) -> None:
        self._counts = dict.fromkeys(self._names, 0)

    def _keep(self, recorder: EntryWriter) -> None:
        session, catalogue, name, kind = self._session, self._catalogue, self._names[0], self._alteration.kind
        if any(schema != catalogue.database for schema, _ in self._names):
            raise NotCaptured("it names another database")
        Privileges(session).require(catalogue.database, *_PRIVILEGES, "SHOW VIEW", "CREATE VIEW")
        before = [_state(session, catalogue, name) for name in self._names]
        manifest: dict[str, Any] = {"altered": kind, "names": self._names, "before": before}
        manifest["inverse"] = self._alteration.inverse
        if kind is Kind.ALTER and before[0]:
            self._require_invertible(name, before[0])
        if kind is Kind.DROP_VIEW and before[0]:
            manifest["view"] = self._view(name)
        recorder.manifest = manifest

    def _require_invertible(self, name: TableName, before: str) -> None:
        table = self._catalogue.table(name)
        if table is None or (table.kind, table.engine) != ("BASE TABLE", "innodb"):
            raise NotCaptured(f"{name[1]} is no plain InnoDB table")
        for item, line in _items(before).items():
            if item.name.lower() in self._alteration.mentions:
                require_faithful(f"  {line}", table.label)
        for reference in self._catalogue.parents(name):
            if quote(reference.name).lower() in self._alteration.mentions:
                columns = [table.columns[position] for position in table.positions(reference.columns)]
                if sum(1 for _ in orphans_among(self._session, reference, columns, "TRUE")):
                    raise NotCaptured(
                        f"rows of {table.label} break {reference.name}, so it could not be added again"
                    )

    def _view(self, name: TableName) -> object:
        definers = self._catalogue.about(name, "definer", "views")
        try:
            self._session.rows(f"SELECT 1 FROM {sql_name(name)} LIMIT 0")
        except StatementFailed:
            definers = []
        if not definers:
            raise NotCaptured(f"{name[1]} is no view that could be made again")
        return stored_code(self._session, "VIEW", name, definers[0][0])

    def _send(self) -> None:
        session, catalogue, recorder = self._session, self._catalogue, self._recorder
        if self._gap or recorder is None:
            session.run(self._query, Rows(0))
            return
        before = recorder.manifest["before"]
        if [_state(session, catalogue, name) for name in self._names] != before:
            raise StatementFailed("another session has just changed the same table")
        session.run(self._query, Rows(0))
        try:
            did_nothing = any(code == _EXISTS_ALREADY for _, code, _ in session.rows("SHOW WARNINGS"))
            after = before if did_nothing else [_state(session, catalogue, name) for name in self._names]
            recorder.add_outcome(json.dumps({"after": after, "fills": dict(self._fills(before[0]))}))
        except StatementFailed as failure:
            raise DatabaseUnavailable(f"its outcome could not be read: {failure}") from None

    def _fills(self, before: str | None) -> Iterator[tuple[str, str]]:
        """What each new column was filled with. A row with anything else holds later work."""
        name = self._names[0]
        self._catalogue.forget()
        if self._alteration.kind is Kind.ALTER and before:
            for column in _added_columns(self._catalogue, name, before):
                for (digest,) in self._session.rows(
                    f"SELECT {_digest(column)} FROM {sql_name(name)} LIMIT 1"
                ):
                    yield column.name, digest


def _digest(column: Column) -> str:
    return f"ifnull(sha2({column.read()}, 256), '')"


class AlterationUndo:
    """One statement takes it back, so it is all or nothing."""

    def __init__(self, undo: RowUndo) -> None:
        self._record, self._session, self._manifest = undo.record, undo.session, undo.record.manifest
        self._catalogue = Catalogue(undo.session, undo.database, pins=False)
        self._names = [(schema, name) for schema, name in self._manifest["names"]]
        self._name, self._label = self._names[0], self._names[0][1]

    def _conflict(self, what: str) -> UndoConflict:
        return UndoConflict(what.format(self._label), (self._label,))

    def run(self) -> None:
        outcome = self._record.outcome()
        if outcome is None:
            raise self._conflict("what it made of {} was not recorded")
        self._outcome = json.loads(outcome)
        if self._outcome["after"] != self._manifest["before"]:
            with self._session.within_deadline():
                giving_way(self._session, self._attempt)

    def _attempt(self) -> None:
        session, catalogue, kind = self._session, self._catalogue, Kind(self._manifest["altered"])
        settings = {**SHOWING, **BRIEFLY, "foreign_key_checks": "1"}
        with holding(session), session.using(settings):
            self._require_unchanged(kind)
            # Rows must not come between the check and the statement that would lose them.
            if self._loses_rows(kind):
                lock(session, [self._name])
                self._require_unchanged(kind)
            text = self._manifest["inverse"]
            if kind is Kind.CREATE:
                text = f"DROP {'TABLE' if catalogue.table(self._name) else 'VIEW'} {sql_name(self._name)}"
            elif kind is Kind.DROP_VIEW:
                text, settings = self._manifest["view"]
            elif kind is Kind.ALTER:
                clauses = _inverse(session, self._manifest["before"][0], self._outcome["after"][0])
                text = f"ALTER TABLE {sql_name(self._name)} {', '.join(clauses)}"
            self._record.begin_undo("")
            with session.using(settings | BRIEFLY), as_conflict(self._label, f"{self._label} as it was"):
                session.rows(text)

    def _new_columns(self, kind: Kind) -> list[Column]:
        return (
            _added_columns(self._catalogue, self._name, self._manifest["before"][0])
            if kind is Kind.ALTER
            else []
        )

    def _loses_rows(self, kind: Kind) -> bool:
        return bool(self._catalogue.table(self._name) if kind is Kind.CREATE else self._new_columns(kind))

    def _require_unchanged(self, kind: Kind) -> None:
        session, catalogue, table = self._session, self._catalogue, sql_name(self._name)
        catalogue.forget()
        if [_state(session, catalogue, name) for name in self._names] != self._outcome["after"]:
            raise self._conflict("{} has been changed since")
        for column in self._new_columns(kind):
            fill = self._outcome["fills"].get(column.name)
            name = quote(column.name)
            differs = f"NOT {name} <=> default({name})" if fill is None else f"{_digest(column)} <> '{fill}'"
            with as_conflict(self._label, f"{self._label} as it was"):
                if session.rows(f"SELECT 1 FROM {table} WHERE {differs} LIMIT 1"):
                    raise UndoConflict(f"{self._label}.{column.name} has been written since", (self._label,))
            self._require_unused(name)
        if kind is Kind.CREATE:
            self._require_unused(None)

    def _require_unused(self, column: str | None) -> None:
        """Nothing else that the server keeps may need the new table or view, or its new column."""
        session, table = self._session, self._catalogue.table(self._name)
        views = session.rows(
            "SELECT view_definition FROM information_schema.views WHERE table_schema = %s", self._name[0]
        )
        texts = [text for (text,) in views if sql_name(self._name) in text]
        if column:
            bodies = [trigger.body for trigger in (table.triggers if table else ())]
            is_used = any(f".{column}" in text for text in texts) or any(
                re.search(rf"\.`?{re.escape(column[1:-1])}\b", body, re.IGNORECASE) for body in bodies
            )
        else:
            children = [one for one in self._catalogue.children(self._name) if one.child != self._name]
            is_used = bool(texts or children or (table and table.triggers))
        if is_used:
            raise self._conflict("a later view, trigger or foreign key needs {}")
        if not column and table and session.rows(f"SELECT 1 FROM {table.sql} LIMIT 1"):
            raise self._conflict("rows have been added to {} since")
