"""A second connection, which sees the rows as they were before the open transaction wrote them.

Our own snapshot cannot: InnoDB writes over the newest version of a row, which the snapshot may be too old to see.
"""

from collections.abc import Callable
from contextlib import suppress

from executor.model.errors import DatabaseUnavailable
from executor.sql.engine import NotCaptured, StatementFailed
from executor.sql.mysql.session import MysqlSession


class Observer:
    """It takes no row lock, and holds nothing between statements."""

    def __init__(self, session: MysqlSession, connect: Callable[[], MysqlSession]) -> None:
        self._session, self._connect = session, connect
        self._other: MysqlSession | None = None
        self._level = ""

    def committed(self) -> MysqlSession:
        return self._at("READ COMMITTED")

    def uncommitted(self) -> MysqlSession:
        """Sees the newest version of each row, whoever wrote it."""
        return self._at("READ UNCOMMITTED")

    def _at(self, level: str) -> MysqlSession:
        other = self._other = self._other or self._wake()
        if level != self._level:
            if self._level:
                other.rows("ROLLBACK")
            other.rows(f"SET TRANSACTION ISOLATION LEVEL {level}")
            # A proxy may send a query that is in no transaction to a replica, which lags.
            other.rows("START TRANSACTION")
            self._level = level
        return other

    def _wake(self) -> MysqlSession:
        session = self._session
        with suppress(DatabaseUnavailable):
            if session.companion:
                return self._follow(session.companion)
        try:
            other = self._connect()
        except DatabaseUnavailable:
            raise NotCaptured("undo needs a second connection, which the server refused") from None
        if other.server != session.server:
            other.close()
            raise NotCaptured("undo needs a second connection, which reached another server")
        other.rows("SET SESSION TRANSACTION READ ONLY")
        session.companion = other
        return self._follow(other)

    def _follow(self, other: MysqlSession) -> MysqlSession:
        other.begin_call(self._session.deadline)
        other.limit_idling(self._session.deadline.seconds)
        other.use(self._session.chosen)
        return other

    def rest(self) -> None:
        other, self._other, self._level = self._other, None, ""
        with suppress(DatabaseUnavailable, StatementFailed):
            if other:
                other.rows("ROLLBACK")
