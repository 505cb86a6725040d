"""The authorizer. SQLite asks it about every part of a statement, and it allows only what is listed."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from executor.sql.sqlite.worker.tables import OWN_PREFIX

READ, WRITE, ALONE = "read", "write", "alone"

_QUERYING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, 33}  # 33 is a recursive CTE
_WRITING = {sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE}
_DEFINING = {
    getattr(sqlite3, f"SQLITE_{verb}_{noun}")
    for verb in ("CREATE", "DROP")
    for noun in ("TABLE", "INDEX", "VIEW", "TRIGGER", "TEMP_TABLE", "TEMP_INDEX", "TEMP_VIEW")
} | {
    sqlite3.SQLITE_DROP_TEMP_TRIGGER,
    sqlite3.SQLITE_ALTER_TABLE,
    sqlite3.SQLITE_REINDEX,
    sqlite3.SQLITE_ANALYZE,
}
_CREATE_VIRTUAL, _DROP_VIRTUAL, _FUNCTION, _SAVEPOINT = 29, 30, 31, 32
_MODULES = {"fts3", "fts4", "fts5", "fts5vocab", "rtree", "rtree_i32"}
_MODULE_FUNCTIONS = {"bm25", "highlight", "snippet", "offsets", "matchinfo", "match", "fts5", "->", "->>"}
# SQLite calls these itself, for ALTER TABLE and ANALYZE.
_INTERNAL_FUNCTIONS = (
    "sqlite_rename_",
    "sqlite_drop_",
    "sqlite_add_",
    "sqlite_find_",
    "sqlite_fail",
    "stat_",
)
_CATALOGUE = {"sqlite_master", "sqlite_temp_master"}
_OWN_TABLES = _CATALOGUE | {"sqlite_sequence", "sqlite_stat1", "sqlite_stat4"}
# Their argument names what to report on.
_REPORTS = {
    "foreign_key_check",
    "foreign_key_list",
    "index_info",
    "index_list",
    "index_xinfo",
    "integrity_check",
}
_REPORTS |= {"quick_check", "table_info", "table_list", "table_xinfo"}
_STORED_SETTINGS = {"application_id", "auto_vacuum", "journal_mode", "page_size", "user_version"}
# With no argument, these only report.
_READABLE = _STORED_SETTINGS | {
    "collation_list",
    "compile_options",
    "data_version",
    "database_list",
    "encoding",
}
_READABLE |= {"foreign_keys", "freelist_count", "function_list", "module_list", "page_count", "pragma_list"}
_READABLE |= {"schema_version", "synchronous", "cache_size", "busy_timeout", "recursive_triggers"}
_READABLE |= {"defer_foreign_keys", "legacy_alter_table", "automatic_index", "analysis_limit"}
_MAINTENANCE = _STORED_SETTINGS | {"incremental_vacuum", "optimize", "wal_checkpoint"}


def _allow_all(*_: object) -> int:
    return sqlite3.SQLITE_OK


class Reach:
    """What preparing a statement showed, through triggers and cascades too. Tables are the main database's."""

    def __init__(self) -> None:
        self.written: set[str] = set()
        # Each table and column that is set, and the trigger that sets it.
        self.updated: set[tuple[str, str, str | None]] = set()
        self.deletes = self.writes_temporary = False
        self.altered: str | None = None
        self.dropped: str | None = None

    def add(self, action: int, first: str, second: str, database: str | None, trigger: str | None) -> None:
        if action in _WRITING and first not in _CATALOGUE:
            if database != "main":
                self.writes_temporary = True
                return
            self.written.add(first)
            self.deletes |= action == sqlite3.SQLITE_DELETE
            if action == sqlite3.SQLITE_UPDATE:
                self.updated.add((first, second, trigger))
        elif action == sqlite3.SQLITE_ALTER_TABLE and first == "main":
            self.altered = second
        elif action in (sqlite3.SQLITE_DROP_TABLE, _DROP_VIRTUAL) and database == "main":
            self.dropped = self.dropped or first


class Authorizer:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        built_in = {row[0] for row in connection.execute("PRAGMA function_list") if row[1]}
        self._functions = (built_in | _MODULE_FUNCTIONS) - {"load_extension", "sqlite_log"}
        self._mode, self._blind = READ, False
        self._reach = Reach()
        self._refused = ""

    def _may_write(self, table: str) -> bool:
        if self._mode == READ:
            # Opening a virtual table prepares these, and never runs them. The connection cannot write.
            return table in _CATALOGUE or table.endswith(("_node", "_rowid", "_parent"))
        return table in _OWN_TABLES or not table.lower().startswith("sqlite_")

    def _allows(self, action: int, first: str, second: str | None) -> bool:
        if OWN_PREFIX in f"{first} {second}".lower():
            # DROP TABLE asks about each trigger that goes with the table.
            return action == sqlite3.SQLITE_DROP_TEMP_TRIGGER and self._reach.dropped is not None
        if action in _WRITING:
            return self._may_write(first)
        if action == _FUNCTION:
            name = (second or "").lower()
            internal = self._mode != READ and name.startswith(_INTERNAL_FUNCTIONS)
            return name in self._functions or name.startswith("json") or internal
        if action == sqlite3.SQLITE_PRAGMA:
            name = first.lower()
            reports = name in _REPORTS or (name in _READABLE and second is None)
            return reports or (self._mode != READ and name in _MAINTENANCE)
        if self._mode == READ:
            return False
        if action in (_CREATE_VIRTUAL, _DROP_VIRTUAL):
            return (second or "").lower() in _MODULES
        if action in (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_TRANSACTION, _SAVEPOINT):
            # VACUUM does these, with a nameless temporary file.
            return self._mode == ALONE and (action != sqlite3.SQLITE_ATTACH or first == "")
        return action in _DEFINING

    def _authorize(
        self, action: int, first: str | None, second: str | None, database: str | None, trigger: str | None
    ) -> int:
        if self._blind and action == sqlite3.SQLITE_READ and not (first or "").startswith("sqlite_"):
            return sqlite3.SQLITE_IGNORE
        if action in _QUERYING or (trigger and trigger.startswith(OWN_PREFIX)):
            return sqlite3.SQLITE_OK
        if self._allows(action, "?" if first is None else first, second):
            self._reach.add(action, first or "", second or "", database, trigger)
            return sqlite3.SQLITE_OK
        self._refused = " ".join(filter(None, (first, second)))
        return sqlite3.SQLITE_DENY

    @contextmanager
    def checking(self, mode: str, blind: bool = False) -> Iterator[Reach]:
        """Setting an authorizer makes SQLite prepare cached statements again, so none escapes it.

        If `blind`, every column reads as NULL, so that no foreign key finds a row.
        """
        self._mode, self._blind, self._refused, self._reach = mode, blind, "", Reach()
        self._connection.set_authorizer(self._authorize)
        try:
            yield self._reach
        except sqlite3.DatabaseError as error:
            if self._refused:
                raise sqlite3.DatabaseError(f"{error}: {self._refused} is not allowed here") from error
            raise
        finally:
            self._connection.set_authorizer(_allow_all)
