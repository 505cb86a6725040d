"""Running definitions, and keeping what their undo needs."""

from typing import Any, NamedTuple

from executor.model.rows import TableCount
from executor.sql.engine import Query, Rows
from executor.sql.ledger import EntryWriter
from executor.sql.postgres.session import PostgresSession


class SchemaStep(NamedTuple):
    manifest: dict[str, Any]
    counts: tuple[TableCount, ...]
    gap: str


class MigrationCapture:
    def __init__(self, session: PostgresSession, recorder: EntryWriter | None) -> None:
        self._session, self._recorder = session, recorder
        self._gap = ""

    def run(self, query: Query, rows: Rows) -> None:
        self._gap = f"undo does not cover {query.statement.command}"
        self._session.send(self._session.streamed(query, rows, to_the_end=True))

    def close(self) -> SchemaStep:
        return SchemaStep({"changes": []}, (), self._gap)

    def commit_alone(self) -> None:
        """Run what was put off, once the transaction has committed."""
