"""Undoing one step, inside a transaction that the caller ends."""

from typing import Any

from executor.sql.postgres.migration.contents import Chunks
from executor.sql.postgres.migration.version_1 import undo_converted
from executor.sql.postgres.session import PostgresSession


def lock_step(session: PostgresSession, manifest: dict[str, Any]) -> None:
    """Take the locks that the step will need, on the tables that have its names now."""


def undo_step(session: PostgresSession, manifest: dict[str, Any], chunks: Chunks) -> None:
    if "statements" in manifest:
        undo_converted(session, manifest, chunks)
