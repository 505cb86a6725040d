"""Rows on their way between a table and the ledger."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from executor.sql.ledger import Section
from executor.sql.postgres.session import PostgresSession

Chunks = Callable[[Section], Iterator[bytes]]


@contextmanager
def stage(session: PostgresSession, chunks: Iterable[bytes]) -> Iterator[str]:
    """A temporary table with each recorded row's `image`."""
    name, separator = f"pg_temp.executor_{os.urandom(8).hex()}", os.urandom(16).hex()
    session.send(f'CREATE TEMPORARY TABLE {name} (image text COLLATE "C") ON COMMIT DROP')
    for chunk in chunks:
        images = chunk.decode().replace("\0", separator)
        session.send((f"INSERT INTO {name} SELECT string_to_table($1, $2)", images, separator))
    yield name
    session.send(f"DROP TABLE {name}")
