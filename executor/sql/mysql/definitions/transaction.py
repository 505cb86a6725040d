"""A statement that commits by itself is counted and captured first, and runs in place of COMMIT."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from executor.model.errors import DatabaseUnavailable
from executor.model.rows import TableCount
from executor.sql.engine import NotCaptured, Query, StatementFailed
from executor.sql.ledger import EntryWriter, OverQuota
from executor.sql.mysql.capture import Capture
from executor.sql.mysql.reach import TableName
from executor.sql.mysql.session import MysqlSession
from executor.sql.mysql.tables import sql_name
from executor.sql.rows import Rows


@contextmanager
def holding(session: MysqlSession) -> Iterator[None]:
    """For work that may lock tables. They are free again on leaving, or if this process stalls."""
    try:
        session.limit_idling(session.deadline.seconds)
        session.rows("SET SESSION TRANSACTION READ WRITE")
        yield
    finally:
        with suppress(DatabaseUnavailable):
            session.rows("UNLOCK TABLES")
            session.limit_idling(None)


def lock(session: MysqlSession, tables: Sequence[TableName]) -> None:
    session.rows(f"LOCK TABLES {', '.join(f'{sql_name(table)} WRITE' for table in tables)}")


class DefinitionTransaction:
    """Its catalogue must pin no table. A subclass says how to prepare the one statement, and how to send it."""

    token = ""

    def __init__(self, capture: Capture, recorder: EntryWriter | None) -> None:
        self._capture, self._session, self._catalogue = capture, capture.session, capture.catalogue
        self._recorder = recorder
        self._counts: dict[TableName, int] = {}
        self._gap = "" if recorder else "nothing was kept"
        self._settings: Mapping[str, str] = {}

    def _keep(self, recorder: EntryWriter) -> None:
        """Fill in the recorder, or raise NotCaptured."""
        raise NotImplementedError

    def _count(self) -> None:
        """Before `_keep`. Raises StatementFailed if the statement is bound to fail."""
        raise NotImplementedError

    def _send(self) -> None:
        raise NotImplementedError

    def run(self, queries: Sequence[Query], rows: Rows) -> None:
        (self._query,), self._settings = queries, self._session.chosen
        with self._session.within_deadline():
            self._count()
            try:
                if self._recorder:
                    self._keep(self._recorder)
            except (NotCaptured, OverQuota) as gap:
                self._gap = str(gap)

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        """Nothing but the check of a setting can share its script, and `use` has made that."""

    def savepoint(self) -> int:
        raise StatementFailed("a statement that commits by itself can have no savepoint")

    def roll_back_to(self, savepoint: int) -> None:
        self.savepoint()

    def release(self, savepoint: int) -> None:
        self.savepoint()

    def idle(self, seconds: float) -> None:
        self._session.limit_idling(seconds)

    def finish(self) -> None:
        pass

    def counts(self) -> tuple[TableCount, ...]:
        return tuple(
            TableCount(self._catalogue.label(name), deleted=rows) for name, rows in self._counts.items()
        )

    def size(self, table: str, at_most: int) -> int:
        return 0

    def capture(self) -> None:
        if self._gap:
            raise NotCaptured(self._gap)

    def commit(self) -> None:
        with self._session.using(self._settings), self._session.within_deadline():
            self._send()
