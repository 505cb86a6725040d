"""Choosing an engine. A server's driver is imported only when its URL is given."""

import os
from functools import partial

from executor.model.errors import DatabaseUnavailable
from executor.model.spec import Progress
from executor.policy.schema import Policy
from executor.sql.address import Address
from executor.sql.engine import Engine


def _open_sqlite(address: Address, policy: Policy, runtime: str, progress: Progress) -> Engine:
    from executor.sql.sqlite.engine import SqliteEngine
    from executor.sql.sqlite.process import WorkerProcess

    path = address.database
    if not os.path.isfile(path):
        raise DatabaseUnavailable(f"{path} is not a file. For a new database, make an empty one: touch FILE.")
    # The folder is writable under every policy, because even a reader of a WAL database makes files in it.
    start = partial(
        WorkerProcess,
        os.path.dirname(path),
        policy=policy,
        runtime=runtime,
        owned_like=path,
        progress=progress,
    )
    return SqliteEngine(address, policy.limits.sql_lock_seconds, not policy.workspace.read_only, start)


def open_engine(address: Address, policy: Policy, runtime: str, progress: Progress) -> Engine:
    if address.dialect == "sqlite":
        return _open_sqlite(address, policy, runtime, progress)
    try:
        if address.dialect == "postgres":
            from executor.sql.postgres.engine import PostgresEngine

            return PostgresEngine(address, policy.limits.sql_lock_seconds)
        from executor.sql.mysql.engine import MysqlEngine

        return MysqlEngine(address, policy.limits.sql_lock_seconds)
    except ImportError as error:
        advice = f"pip install 'contained-executor[{address.dialect}]'"
        raise DatabaseUnavailable(f"the driver is missing ({error}). To get it: {advice}") from error
