"""`sqlite+executor`."""

from typing import Any

from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite
from sqlalchemy.engine import URL
from sqlalchemy.exc import ArgumentError

from executor.integrations.sqlalchemy.common import ExecutorDialect

# Any thread may use a connection, and the policy limits the wait for a lock.
_WITHOUT_EFFECT = ("check_same_thread", "cached_statements", "timeout")


class SqliteDialect(ExecutorDialect, SQLiteDialect_pysqlite):
    supports_statement_cache = True

    def __init__(self, **options: Any) -> None:
        # The version that counts is that of SQLite in the sandbox, which is known only once connected.
        dbapi = options.pop("dbapi", None)
        super().__init__(**options)
        self.dbapi = dbapi

    def initialize(self, connection: Any) -> None:
        super().initialize(connection)
        if (self.server_version_info or ()) < (3, 35):
            self.insert_returning = self.update_returning = self.delete_returning = False
        if (self.server_version_info or ()) < (3, 32):
            self.insertmanyvalues_max_parameters = 999

    def _get_server_version_info(self, connection: Any) -> tuple[int, ...]:
        return tuple(map(int, connection.exec_driver_sql("SELECT sqlite_version()").scalar().split(".")))

    def _database_url(self, url: URL) -> str:
        if url.host or url.username or url.query.keys() - _WITHOUT_EFFECT:
            raise ArgumentError(
                "write sqlite+executor:///FILE, with no host, and none of sqlite3's URI options."
            )
        return f"sqlite:///{url.database or ''}"

    def connect(self, *arguments: Any, **options: Any) -> Any:
        kept = {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT}
        return super().connect(*arguments, **kept)

    def on_connect(self) -> Any:
        return None

    def get_isolation_level(self, dbapi_connection: Any) -> Any:
        return "READ UNCOMMITTED" if dbapi_connection.read_uncommitted else "SERIALIZABLE"

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        dbapi_connection.read_uncommitted = level == "READ UNCOMMITTED"
        dbapi_connection.autocommit = level == "AUTOCOMMIT"
