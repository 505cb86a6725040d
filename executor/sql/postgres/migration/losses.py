"""The rows and values that a statement destroys: copied before it runs, and counted."""

from collections.abc import Callable

from executor.sql.engine import NotCaptured
from executor.sql.ledger import Section
from executor.sql.postgres.migration.change import Change, Entry
from executor.sql.postgres.migration.columns import OldValues, has_casts, keep_old_values, lost_values, widens
from executor.sql.postgres.migration.contents import all_rows_of
from executor.sql.postgres.migration.definition import Definition, Definitions, Kind, columns_by_table
from executor.sql.postgres.migration.deparsed import tokens_of
from executor.sql.postgres.migration.scope import Scope
from executor.sql.postgres.migration.settings import Author
from executor.sql.postgres.migration.statements import Conversion
from executor.sql.postgres.session import PostgresSession, Prepared

# Records a table's rows if there is room, and counts them.
Recorder = Callable[[str], tuple[Section, int]]

_MAY_COPY = Prepared("""
SELECT has_table_privilege(oid, 'SELECT') AND NOT row_security_active(oid), has_table_privilege(oid, 'INSERT')
  AND has_database_privilege(current_database(), 'TEMPORARY')
  AND (pg_has_role(relowner, 'USAGE') OR NOT relhasrules AND NOT EXISTS (
    SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal AND tgtype & 4 <> 0))
FROM pg_class c WHERE oid = $1::regclass
""")


class Losses:
    """`deleted` and `updated` count rows by their table's quoted name. The methods need exact text for values."""

    def __init__(self, session: PostgresSession, scope: Scope, author: Author, record: Recorder) -> None:
        self._session, self._scope, self._author, self._record = session, scope, author, record
        self._before = scope.before.lasting
        self.deleted: dict[str, int] = {}
        self.updated: dict[str, int] = {}
        self.obstacle = ""
        self._rows: dict[str, Entry] = {}
        self._old: dict[str, OldValues] = {}
        # The columns whose values are known: they were copied, or there were none.
        self._known: set[str] = set()

    def _may_copy(self, table: str) -> bool:
        ((is_readable, is_restorable),) = self._session.rows(_MAY_COPY, table)
        if not (is_readable and is_restorable):
            self.obstacle = (
                f"undo needs SELECT and INSERT on all of {table}, with no row security or trigger that the role "
                "cannot lift, and TEMPORARY on the database"
            )
        return bool(is_readable)

    def _is_widened(self, column: Definition) -> bool:
        retyping = self._scope.columns[column.name]
        if retyping is None or retyping.conversion is not Conversion.DIRECT:
            return False
        tokens = tokens_of(retyping.type)
        size = ",".join(tokens.source(at) for at in range(tokens.count) if tokens.keys[at] == "1")
        (result,) = self._author.send(self._session, ("SELECT to_regtype($1)::text", retyping.type))
        base = self._session.load(result)[0][0] or ""
        head, zone, tail = base.partition(" with")
        return widens(column.facts["type"], f"{head}({size}){zone}{tail}" if size else base)

    def copy(self) -> None:
        session, scope, columns = self._session, self._scope, columns_by_table(self._before.values())
        whole = [each.table for each in (*scope.dropped, *scope.emptied) if each.facts["stores_rows"]]
        partly = columns_by_table(
            c for name in scope.columns if not self._is_widened(c := self._before[name])
        )
        with all_rows_of(session, {*whole, *partly}):
            for table in filter(self._may_copy, whole):
                section, self.deleted[table] = self._record(table)
                listed = [
                    [c.facts["column"], c.facts["type"] if c.kind is Kind.COLUMN else ""]
                    for c in columns[table]
                ]
                self._rows[table] = {"table": table, "columns": listed, "section": section}
            for table in filter(self._may_copy, partly):
                if session.rows(f"SELECT FROM {table} LIMIT 1"):
                    spared = (
                        c for c in columns[table] if c.kind is Kind.COLUMN and c.name not in scope.columns
                    )
                    self._old[table] = keep_old_values(
                        session, partly[table], [c.facts["column"] for c in spared]
                    )
                self._known |= {each.name for each in partly[table]}

    def _column_entry(self, old: Definition, new: Definition | None) -> Entry:
        retyping = self._scope.columns.get(old.name)
        entry = {"name": old.facts["column"], "old": old.facts["type"], "new": new and new.facts["type"]}
        entry["default"] = None if new else old.facts["default"]
        entry["converts"] = bool(new and retyping and retyping.conversion is not Conversion.COMPUTED)
        entry["by_cast"] = entry["converts"] and has_casts(self._session, entry["old"], entry["new"])
        if old.name not in self._known and not (entry["converts"] and widens(entry["old"], entry["new"])):
            raise NotCaptured(self.obstacle or f"no copy was kept of {old}, whose values would be lost")
        return entry

    def _record_values(self, change: Change, after: Definitions) -> None:
        gone = {each.name for each in change.gone()}
        changed = []
        for name, old in self._before.items():
            if old.kind is Kind.COLUMN and old.create and f"TABLE {old.table}" not in gone:
                if name in gone:
                    changed.append(old)
                elif after[name].form != old.form or (name in self._known and self._scope.columns[name]):
                    # USING may have changed the values and left the type.
                    changed.append(old)
                    change.before[name], change.after[name] = old, after[name]
                    change.retyped.append(name)
        for table, columns in columns_by_table(changed).items():
            facts, copy = after[f"TABLE {table}"].facts, self._old.get(table)
            stored = [
                c.facts["column"] for c in columns_by_table(after.values())[table] if c.kind is Kind.COLUMN
            ]
            is_unique = bool(facts["key"]) and not facts["inherited_from"]
            key = facts["key"] if is_unique else stored
            entry = {
                "table": table,
                "key": {name: after[f"COLUMN {table}.{name}"].facts["type"] for name in key},
                "unique": is_unique,
                "section": (0, 0),
            }
            copied = copy.columns if copy else []
            if any(each not in columns for each in copied):
                raise NotCaptured(f"it changed only some of the columns of {table} that it names")
            entry["copied"] = len(copied)
            entry["columns"] = [
                self._column_entry(each, None if each.name in gone else after[each.name])
                for each in (*copied, *(each for each in columns if each not in copied))
            ]
            if copy:
                with (
                    all_rows_of(self._session, [table]),
                    lost_values(self._session, copy, entry) as (name, count),
                ):
                    self.updated[table] = count
                    if name:
                        entry["section"], _ = self._record(name)
            change.values.append(entry)

    def record(self, change: Change, after: Definitions) -> None:
        """Once the statement has run, add to the change what it did destroy."""
        gone = {each.table for each in change.gone() if each.facts.get("stores_rows")}
        emptied = {each.table for each in self._scope.emptied if each.facts["stores_rows"]}
        self.deleted = {table: count for table, count in self.deleted.items() if table in gone | emptied}
        self._record_values(change, after)
        for table in sorted(gone | emptied):
            if table not in self._rows:
                raise NotCaptured(self.obstacle or f"no copy was kept of {table}, whose rows would be lost")
            if table in emptied and self._session.value("SELECT pg_relation_size($1)", table):
                raise NotCaptured(f"a trigger wrote rows to {table} as it was emptied")
            if self.deleted[table]:
                change.rows.append(self._rows[table])

    def discard(self) -> None:
        for old in self._old.values():
            self._session.send(f"DROP TABLE IF EXISTS {old.name}")
