"""What the dialects share: each keeps its usual driver's SQL and types, and connects with `executor.dbapi`."""

from collections.abc import Callable
from typing import Any

from sqlalchemy.engine import URL
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.util import asbool

import executor.dbapi
from executor.dbapi import ConnectionLost, InterfaceError, NotSupportedError

# No approver, since a URL is often kept in a file that an agent can write.
_OPTIONS: dict[str, Callable[[str], object]] = {
    "policy": str,
    "runtime": str,
    "task_id": str,
    "transactional_ddl": asbool,
}


class ExecutorDialect(DefaultDialect):
    driver = "executor"
    supports_server_side_cursors = False

    def __init__(self, **options: Any) -> None:
        # The driver takes several styles, and a program's own SQL is in that of its usual driver.
        options["paramstyle"] = options.get("paramstyle") or self.default_paramstyle
        super().__init__(**options)

    @classmethod
    def import_dbapi(cls) -> Any:
        return executor.dbapi

    def create_connect_args(self, url: URL, *_: Any, **__: Any) -> Any:
        own = {
            name: read(url.normalized_query[name][-1]) for name, read in _OPTIONS.items() if name in url.query
        }
        return [self._database_url(url.difference_update_query(_OPTIONS))], {"transactional_ddl": True, **own}

    def _database_url(self, url: URL) -> Any:
        # SQLAlchemy writes a space in an option as +, which `Database` takes for a plus.
        start, mark, query = url.render_as_string(hide_password=False).partition("?")
        return start + mark + query.replace("+", "%20")

    def is_disconnect(self, e: Exception, connection: Any, cursor: Any) -> bool:
        return isinstance(e, ConnectionLost) or (isinstance(e, InterfaceError) and "connection" in str(e))

    def do_ping(self, dbapi_connection: Any) -> Any:
        dbapi_connection.ping()
        return True

    def do_commit(self, dbapi_connection: Any) -> None:
        try:
            dbapi_connection.commit()
        except executor.dbapi.Error:
            # SQLAlchemy takes the transaction to be over, and may pool the connection as it is.
            if not dbapi_connection.closed:
                dbapi_connection.rollback()
            raise

    def do_begin_twophase(self, connection: Any, xid: Any) -> None:
        raise NotSupportedError("a two-phase commit cannot be gated or undone.")

    def get_isolation_level(self, dbapi_connection: Any) -> Any:
        return dbapi_connection.isolation_level

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        dbapi_connection.autocommit = level == "AUTOCOMMIT"
        if level != "AUTOCOMMIT":
            dbapi_connection.isolation_level = level

    def detect_autocommit_setting(self, dbapi_conn: Any) -> bool:
        return bool(dbapi_conn.autocommit)
