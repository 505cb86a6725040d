"""Tables and foreign keys as the server describes them, each asked for once."""

from functools import cache
from itertools import groupby

from executor.model.rows import Row
from executor.sql.mysql.reach import MysqlReach, TableName, trace, true_source
from executor.sql.mysql.session import MysqlSession
from executor.sql.mysql.tables import Column, Index, Reference, Table, Trigger, sql_name


class Catalogue:
    """For one transaction. With `pins`, a table that it has described cannot be altered before that ends."""

    def __init__(self, session: MysqlSession, database: str, pins: bool = True) -> None:
        self._session, self.database, self._pins = session, session.fold(database), pins
        self.forget()

    def forget(self) -> None:
        self.table = cache(self._table)
        self.parents = cache(self._parents)
        self.children = cache(self._children)
        self.code = cache(self._code)

    def name(self, schema: str | None, table: str) -> TableName:
        return self._session.fold(schema or self.database), self._session.fold(table)

    def label(self, name: TableName) -> str:
        return name[1] if name[0] == self.database else ".".join(name)

    def about(
        self,
        name: TableName,
        what: str,
        view: str,
        where: tuple[str, str] = ("table_schema", "table_name"),
        order: str = "1",
    ) -> list[Row]:
        """The information schema may ignore case in a name where the server does not."""
        rows = self._session.rows(
            f"SELECT {', '.join(where)}, {what} FROM information_schema.{view} "
            f"WHERE {where[0]} = %s AND {where[1]} = %s ORDER BY {order}",
            *name,
        )
        return [row[2:] for row in rows if self.name(row[0], row[1]) == name]

    def kind(self, name: TableName) -> str | None:
        """Such as "BASE TABLE" or "VIEW"."""
        return next((kind for (kind,) in self.about(name, "table_type", "tables")), None)

    def _table(self, name: TableName) -> Table | None:
        """None for a view, and where there is no such table."""
        found = self.about(name, "table_type, lower(engine)", "tables")
        if not found or found[0][0] not in ("BASE TABLE", "SYSTEM VERSIONED"):
            return None
        if self._pins:
            self._session.rows(f"SELECT 1 FROM {sql_name(name)} LIMIT 0")
        columns = self.about(
            name,
            "column_name, lower(data_type), column_type, character_set_name, collation_name, "
            "character_maximum_length, is_nullable = 'YES', coalesce(generation_expression, ''), lower(extra)",
            "columns",
            order="ordinal_position",
        )
        triggers = self.about(
            name,
            "trigger_name, action_timing, event_manipulation, action_statement, definer",
            "triggers",
            ("event_object_schema", "event_object_table"),
            "action_order",
        )
        return Table(
            name,
            self.label(name),
            found[0][0],
            found[0][1],
            tuple(Column._make((*column, self._session.is_mariadb)) for column in columns),
            self._indexes(name),
            tuple(self._trigger(name[0], Trigger(*trigger)) for trigger in triggers),
        )

    def _trigger(self, schema: str, shown: Trigger) -> Trigger:
        return shown._replace(
            body=true_source(self._session, "TRIGGER", schema, shown.name, shown.body) or ""
        )

    def _indexes(self, name: TableName) -> tuple[Index, ...]:
        """In the server's order, which starts with the one that InnoDB keeps the rows in."""
        indexes = []
        for index, group in groupby(
            self._session.rows(f"SHOW INDEX FROM {sql_name(name)}"), lambda row: row[2]
        ):
            parts = list(group)
            plain = all(part[4] and part[7] is None and part[10] == "BTREE" for part in parts)
            indexes.append(Index(index, tuple(part[4] for part in parts), not int(parts[0][1]), plain))
        return tuple(indexes)

    def _parents(self, name: TableName) -> list[Reference]:
        """The table's own foreign keys."""
        where = ("constraint_schema", "table_name")
        found = self.about(
            name, "constraint_name, delete_rule, update_rule", "referential_constraints", where
        )
        if not found:
            return []
        parts = self.about(
            name,
            "constraint_name, column_name, referenced_table_schema, referenced_table_name, referenced_column_name",
            "key_column_usage",
            order="ordinal_position",
        )
        references = []
        for constraint, *rules in found:
            own = [part for part in parts if part[0] == constraint and part[3]]
            _, columns, schemas, tables, theirs = zip(*own, strict=True)
            references.append(
                Reference(constraint, name, columns, self.name(schemas[0], tables[0]), theirs, *rules)
            )
        return references

    def _children(self, name: TableName) -> list[Reference]:
        """The foreign keys that refer to the table."""
        where = ("unique_constraint_schema", "referenced_table_name")
        found = self.about(name, "constraint_schema, table_name", "referential_constraints", where)
        tables = sorted({self.name(*child) for child in found})
        return [
            reference for table in tables for reference in self.parents(table) if reference.parent == name
        ]

    def _code(self, name: TableName, event: str) -> MysqlReach:
        """All that the table's triggers for this event can set off."""
        table = self.table(name)
        bodies = [trigger.body for trigger in (table.triggers if table else ()) if trigger.event == event]
        return trace(self._session, name[0], "\n;".join(bodies), writing=True, removing=False)
