"""The authorizer. SQLite asks it about every part of a statement, and it allows only what is listed."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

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
_MAINTENANCE = _STORED_SETTINGS | {"incremental_vacuum", "optimize", "wal_checkpoint"}


def _allow_all(*_: object) -> int:
    return sqlite3.SQLITE_OK


class Authorizer:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        built_in = {
            name for (name,) in connection.execute("SELECT name FROM pragma_function_list WHERE builtin")
        }
        self._functions = (built_in | _MODULE_FUNCTIONS) - {"load_extension", "sqlite_log"}
        self._mode = READ
        self.refused = ""
        # The tables of the main database that the statement writes, through triggers and cascades too.
        self.written: set[str] = set()

    def _may_write(self, table: str, database: str | None) -> bool:
        if self._mode == READ:
            # Opening a virtual table prepares these, and never runs them. The file is open read-only.
            return table in _CATALOGUE or table.endswith(("_node", "_rowid", "_parent"))
        if database == "main" and table not in _CATALOGUE:
            self.written.add(table)
        return table in _OWN_TABLES or not table.lower().startswith("sqlite_")

    def _allows(self, action: int, first: str, second: str | None, database: str | None) -> bool:
        if action in _QUERYING:
            return True
        if action in _WRITING:
            return self._may_write(first, database)
        if action == _FUNCTION:
            name = (second or "").lower()
            altering = self._mode != READ and name.startswith(("sqlite_rename_", "sqlite_drop_", "stat_"))
            return name in self._functions or name.startswith("json") or altering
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
        self, action: int, first: str | None, second: str | None, database: str | None, _: object
    ) -> int:
        if self._allows(action, "?" if first is None else first, second, database):
            return sqlite3.SQLITE_OK
        self.refused = " ".join(filter(None, (first, second)))
        return sqlite3.SQLITE_DENY

    @contextmanager
    def checking(self, mode: str) -> Iterator[None]:
        """Setting an authorizer makes SQLite prepare cached statements again, so none escapes it."""
        self._mode, self.refused, self.written = mode, "", set()
        self._connection.set_authorizer(self._authorize)
        try:
            yield
        finally:
            self._connection.set_authorizer(_allow_all)
