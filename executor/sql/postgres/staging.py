"""Captured rows on their way back to the server, in the shape that their table has now."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from executor.model.errors import UndoConflict
from executor.sql.ledger import Section
from executor.sql.postgres.images import as_field, fields
from executor.sql.postgres.relations import TableShape
from executor.sql.postgres.session import PostgresSession, array

Chunks = Callable[[Section], Iterator[bytes]]

# Up to this, rows travel as parameters. A temporary table costs more, and is DDL, which event triggers see.
FEW_BYTES = 1 << 20
# For each column, the value that rows older than it have, and whether new rows get one by default.
_ADDED = """
SELECT quote_ident(attname), array_to_string(attmissingval, ''),
  NOT atthasmissing AND (atthasdef OR attidentity <> '')
FROM pg_attribute WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped
"""


class Parameters(list[str]):
    def add(self, value: str) -> str:
        self.append(value)
        return f"${len(self)}"


class Staged(NamedTuple):
    """Rows of text, in a temporary table or else as an array for each column."""

    table: str
    columns: dict[str, str]

    def read(self, parameters: Parameters) -> str:
        if self.table:
            return f"(TABLE {self.table})"
        columns = (
            f"pg_catalog.unnest({parameters.add(values)}::text[]) AS {name}"
            for name, values in self.columns.items()
        )
        return f"(SELECT {', '.join(columns)})"


def temporary(session: PostgresSession, query: str, *values: str) -> Staged:
    name = f"pg_temp.executor_{os.urandom(8).hex()}"
    session.send((f"CREATE TEMPORARY TABLE {name} ON COMMIT DROP AS {query}", *values), f"ANALYZE {name}")
    return Staged(name, {})


def stage(session: PostgresSession, batches: Iterable[list[str]], *, is_small: bool) -> Staged:
    if is_small:
        return Staged("", {"image": array(chain.from_iterable(batches))})
    staged, separator = temporary(session, "SELECT ''::text AS image WHERE false"), os.urandom(16).hex()
    insert = f"INSERT INTO {staged.table} SELECT string_to_table($1, $2)"
    for batch in batches:
        session.send((insert, separator.join(batch), separator))
    session.send(f"ANALYZE {staged.table}")
    return staged


def altered(entry: dict[str, Any]) -> UndoConflict:
    return UndoConflict(f"{entry['label']} was altered or dropped later", (entry["label"],))


def _bare(type_name: str) -> str:
    """Format 1 left out the schemas that were on the search path."""
    return type_name.rpartition(".")[2]


class Reshaping:
    """A column that was dropped since is left out. One that was added gets what it would have got in these rows."""

    def __init__(self, session: PostgresSession, entry: dict[str, Any], shape: TableShape) -> None:
        then = {column[0]: at for at, column in enumerate(entry["columns"])}
        now = {column.name: column for column in shape.columns}
        if entry.get("oid") == shape.oid:
            numbered = {column.number: column.name for column in shape.columns}
            if all(numbered.keys() & {number} or name not in now for name, _, number in entry["columns"]):
                # Each column is the one that it was, whatever its name is now.
                then = {
                    numbered.get(number, name): at for at, (name, _, number) in enumerate(entry["columns"])
                }
        added = now.keys() - then.keys()
        # With both, the values may have moved from the one to the other.
        if (added and then.keys() - now.keys()) or any(
            _bare(entry["columns"][at][1]) != _bare(now[name].type)
            for name, at in then.items()
            if name in now
        ):
            raise altered(entry)
        older = {name: rest for name, *rest in session.look_up(_ADDED, str(shape.oid))} if added else {}
        # Those that a row which is inserted again must leave to their defaults.
        self.defaulted = {name for name in added if older[name][1]}
        self._sources: list[int | str] = [then[n] if n in then else as_field(older[n][0]) for n in now]
        self._is_same = self._sources == list(range(len(entry["columns"])))

    def batches(self, chunks: Chunks, sections: Iterable[Section]) -> Iterator[list[str]]:
        for chunk in chain.from_iterable(map(chunks, sections)):
            images = chunk.decode().split("\0")
            yield images if self._is_same else [self._reshape(image) for image in images]

    def _reshape(self, image: str) -> str:
        old = list(fields(image))
        return f"({','.join(old[source] if isinstance(source, int) else source for source in self._sources)})"
