"""All that a statement can set off, by the catalogue: views, routines, triggers and cascades.

A definition that the role may not read is opaque. Names are matched in every database, without regard to case.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from executor.sql.engine import Risk, StatementFailed
from executor.sql.mentions import Mentions, scan, tokens
from executor.sql.mysql.session import MysqlSession
from executor.sql.mysql.values import quote
from executor.sql.server import CatalogueWalk, StatementReach

# A database's name, and a table's.
TableName = tuple[str, str]

_LASTING = frozenset(
    {
        "get_lock",
        "release_lock",
        "release_all_locks",
        "load_file",
        "setval",
        "sys_exec",
        "sys_eval",
        "sys_set",
    }
    | {"spider_direct_sql", "spider_bg_direct_sql", "wsrep_sync_wait_upto_gtid"}
)
_UNACCOUNTABLE = frozenset(
    """alter analyze call commit create drop execute flush grant handler install kill load lock optimize prepare
    purge rename repair reset revoke rollback shutdown start stop truncate uninstall xa""".split()  # noqa: SIM905
)
_LEAVE_THE_SERVER = frozenset({"outfile", "dumpfile", "infile", "global", "persist"})
_HOLD_CREDENTIALS = {"user", "global_priv", "servers", "slave_master_info", "password_history", "general_log"}
_LOCAL_ENGINES = {
    "innodb",
    "myisam",
    "aria",
    "memory",
    "csv",
    "archive",
    "mrg_myisam",
    "rocksdb",
    "performance_schema",
}
_SYSTEM = ("information_schema", "performance_schema", "sys")


@dataclass(slots=True)
class MysqlReach(StatementReach):
    # The tables that the statement or its stored code names, if any of that writes.
    tables: set[TableName] = field(default_factory=set)
    # The verbs with which it writes.
    verbs: set[str] = field(default_factory=set)
    has_triggers: bool = False


def true_source(session: MysqlSession, kind: str, schema: str, name: str, shown: str | None) -> str | None:
    """The information schema shows a body with its strings unescaped, which can turn code into a string."""
    if not shown or not {"'", '"'} & set(shown):
        return shown
    text = session.rows(f"SHOW CREATE {kind} {quote(schema)}.{quote(name)}")[0][2] or ""
    header_ends = ("word", "row") if kind == "TRIGGER" else ("sign", "(")
    return next((text[end:] for *token, end in tokens(text, "mysql") if tuple(token) == header_ends), None)


class _MysqlWalk(CatalogueWalk):
    def __init__(self, session: MysqlSession, database: str, writing: bool, removing: bool) -> None:
        super().__init__()
        self._session, self._database = session, database
        self._writing, self._removing = writing, removing
        self._texts: list[tuple[str, bool]] = []
        self.reach = MysqlReach()

    def run(self, text: str) -> MysqlReach:
        self._texts.append((text, True))
        while self._texts:
            text, named = self._texts.pop()
            mentions = scan(text, "mysql")
            self._judge(mentions)
            self.reach.verbs |= mentions.verbs
            if mentions.names:
                self._relations(mentions.names, named)
            if mentions.calls:
                self._routines(mentions, named)
        return self.reach

    def _opaque(self, reason: str) -> None:
        self.reach.risks[reason] = Risk.OPAQUE

    def _judge(self, mentions: Mentions) -> None:
        calls = {name.lower() for name in mentions.calls}
        if mentions.murky:
            self._opaque("run an executable comment, which each server reads in its own way")
        for name in calls & _LASTING:
            self._opaque(f"run the function {name}, whose effects no rollback takes back")
        for word in mentions.words & {"outfile", "dumpfile", "infile"}:
            self._opaque(f"use a file on the server ({word.upper()})")
        if "nextval" in mentions.words or {"next", "value", "for"} <= mentions.words:
            self.reach.advances_sequences = True

    def _code(self, what: str, source: str | None, modes: str, named: bool) -> None:
        body = scan(source or "", "mysql")
        if not source:
            self._opaque(f"run {what}, whose source this role may not read")
        elif (
            body.commands & _UNACCOUNTABLE
            or body.words & (_LEAVE_THE_SERVER | {"call", "execute"})
            or "@@" in body.signs
            or "ORACLE" in modes
            or ("NO_BACKSLASH_ESCAPES" in modes and "\\" in source)
            or ("ANSI_QUOTES" in modes and '"' in source)
        ):
            self._opaque(f"run {what}, which does more than read and write rows")
        elif body.verbs:
            self._writing = self._removing = True
            if named:
                self.reach.risks[f"run {what}, which writes"] = Risk.WRITES
        self._texts.append((source or "", named))

    def _relations(self, names: Iterable[str], named: bool) -> None:
        names = tuple(names)
        found = self._session.rows(
            "SELECT table_schema, table_name, table_type, lower(engine) FROM information_schema.tables "
            "WHERE table_schema IN %s AND table_schema NOT IN %s AND lower(table_name) IN %s",
            (self._database, *names),
            _SYSTEM,
            tuple(name.lower() for name in names),
        )
        for schema, table, kind, engine in found:
            if schema == "mysql" and table in _HOLD_CREDENTIALS:
                self._opaque(f"use mysql.{table}, which holds credentials")
            elif kind == "VIEW":
                self._view(schema, table, named)
            elif engine not in _LOCAL_ENGINES:
                self._opaque(f"use the {engine} table {table}, which may be outside the database")
            elif self._writing and kind != "SEQUENCE":
                self.reach.tables.add((schema, table))
                self._written(schema, table, engine)

    def _view(self, schema: str, view: str, named: bool) -> None:
        if self._is_new("view", schema, view, self._writing):
            query = "SELECT view_definition FROM information_schema.views WHERE table_schema = %s AND table_name = %s"
            source = next((row[0] for row in self._session.rows(query, schema, view)), "")
            if not source:
                self._opaque(f"use the view {view}, whose definition this role may not read (SHOW VIEW)")
            # The server quotes the name of a stored function, and of no built-in one.
            for (kind, name, _), (_, after, _) in pairwise(tokens(source, "mysql")):
                if kind == "quoted" and after == "(" and not self._routines_named([name]):
                    self._opaque(f"run the function {name}, whose source this role may not read")
            self._texts.append((source, named))

    def _written(self, schema: str, table: str, engine: str) -> None:
        if not self._is_new("table", schema, table, self._removing):
            return
        rows = self._session.rows
        if engine not in ("innodb", "rocksdb"):
            self._opaque(f"use the {engine} table {table}, which no rollback restores")
        if rows(
            "SELECT 1 FROM information_schema.columns WHERE table_schema = %s AND table_name = %s "
            "AND (extra LIKE '%%auto_increment%%' OR column_default LIKE '%%nextval(%%')",
            schema,
            table,
        ):
            self.reach.advances_sequences = True
        for name, source, modes in rows(
            "SELECT trigger_name, action_statement, sql_mode FROM information_schema.triggers "
            "WHERE event_object_schema = %s AND event_object_table = %s",
            schema,
            table,
        ):
            self.reach.has_triggers = True
            body = true_source(self._session, "TRIGGER", schema, name, source)
            self._code(f"the trigger {name}", body, modes, named=False)
        if not self._removing:
            return
        children = rows(
            "SELECT constraint_schema, table_name FROM information_schema.referential_constraints "
            "WHERE unique_constraint_schema = %s AND referenced_table_name = %s "
            "AND NOT (delete_rule IN ('RESTRICT', 'NO ACTION') AND update_rule IN ('RESTRICT', 'NO ACTION'))",
            schema,
            table,
        )
        for child in children:
            self._written(child[0], child[1], engine)

    def _routines_named(self, names: Iterable[str]) -> list[tuple[str, ...]]:
        return self._session.rows(
            "SELECT routine_schema, lower(routine_name), routine_type, routine_definition, sql_mode "
            "FROM information_schema.routines "
            "WHERE routine_name IN %s AND routine_schema NOT IN %s",
            tuple(names),
            _SYSTEM,
        )

    def _routines(self, mentions: Mentions, named: bool) -> None:
        for schema, name, kind, source, modes in self._routines_named(mentions.calls):
            if self._is_new("routine", schema, name):
                if named:
                    self.reach.custom.append(name)
                body = true_source(self._session, kind, schema, name, source)
                self._code(f"the function {name}", body, modes, named)
        if "sys" in mentions.names and mentions.calls & mentions.attributes:
            self._opaque("run a function of the sys schema")
        try:
            loaded = self._session.rows(
                "SELECT name FROM mysql.func WHERE lower(name) IN %s", tuple(mentions.calls)
            )
        except StatementFailed:
            loaded = []
        for (name,) in loaded:
            self._opaque(f"run the loadable function {name}, which can do anything")


def trace(session: MysqlSession, database: str, text: str, writing: bool, removing: bool) -> MysqlReach:
    return _MysqlWalk(session, database, writing, removing).run(text)
