"""`mysql+executor`, for MySQL and MariaDB."""

from typing import Any

from sqlalchemy.dialects.mysql.pymysql import MySQLDialect_pymysql

from executor.integrations.sqlalchemy.common import ExecutorDialect


class MysqlDialect(ExecutorDialect, MySQLDialect_pymysql):
    supports_statement_cache = True

    def on_connect(self) -> Any:
        return None

    def _detect_charset(self, connection: Any) -> str:
        return "utf8mb4"

    def do_executemany(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        cursor.executemany(statement, parameters)
