"""Opening a connection. An engine's driver is imported only when its URL is given."""

from contextlib import suppress
from pathlib import Path

from executor.core.session import PathLike
from executor.dbapi.connection import CommitListener, Connection
from executor.dbapi.cursor import RowFactory
from executor.dbapi.errors import OperationalError, as_driver_errors
from executor.model.result import Approver
from executor.policy.load import load_policy
from executor.sql.address import parse_address
from executor.sql.database import Database


def _create(path: str) -> None:
    """A file that exists is never opened: closing it would drop this process's locks on it."""
    try:
        with suppress(FileExistsError):
            open(path, "x").close()
    except OSError as error:
        raise OperationalError(f"cannot create {path}: {error.strerror}.") from error


def connect(
    url: PathLike,
    policy: PathLike = "default",
    approver: Approver | None = None,
    *,
    autocommit: bool = False,
    isolation_level: str | None = "",
    row_factory: RowFactory | None = None,
    on_commit: CommitListener | None = None,
    transactional_ddl: bool = False,
    runtime: str = "auto",
    task_id: str | None = None,
) -> Connection:
    """Connect to a URL that `Database` takes, or to a SQLite file, which is made if it is missing.

    `on_commit(result)` is called after each committed write, and `result.id` is what undo takes.
    As in sqlite3, SQLite's CREATE, ALTER and DROP begin no transaction, unless `transactional_ddl` is set.
    """
    if isinstance(url, str) and url and "://" not in url and "=" not in url and url != ":memory:":
        url = Path(url)
    with as_driver_errors():
        address, loaded = parse_address(url), load_policy(policy)
        if address.dialect == "sqlite" and not loaded.workspace.read_only:
            _create(address.database)
        database = Database(url, policy, runtime, approver=approver, task_id=task_id)
        try:
            connection = _wrap(database, on_commit, transactional_ddl, loaded.limits.sql_idle_seconds)
            if isolation_level != "":
                connection.isolation_level = isolation_level
            if autocommit:
                connection.autocommit = True
        except BaseException:
            database.close()
            raise
    connection.row_factory = row_factory
    return connection


def _wrap(
    database: Database, on_commit: CommitListener | None, transactional_ddl: bool, idle_seconds: float
) -> Connection:
    if database.dialect == "postgres":
        from executor.dbapi.postgres import PostgresConnection

        return PostgresConnection(database, on_commit)
    if database.dialect == "mysql":
        from executor.dbapi.mysql import MysqlConnection

        return MysqlConnection(database, on_commit, idle_seconds)
    from executor.dbapi.sqlite import SqliteConnection

    return SqliteConnection(database, on_commit, transactional_ddl)
