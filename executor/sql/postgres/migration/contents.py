"""Rows on their way between a table and the ledger."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from executor.sql.ledger import Section
from executor.sql.postgres.migration.change import Change
from executor.sql.postgres.migration.definition import Definition
from executor.sql.postgres.session import PostgresSession, Prepared, array

Chunks = Callable[[Section], Iterator[bytes]]

_GUARDED = Prepared("""
SELECT name FROM unnest($1::text[]) name JOIN pg_class ON oid = to_regclass(name)
WHERE relforcerowsecurity AND row_security_active(oid) AND pg_has_role(relowner, 'USAGE')
""")
_FIRING = """
SELECT format('ALTER TABLE ONLY %s ', name), format(' %s %I', kind, part), enabled = 'A'
FROM unnest($1::text[]) name, LATERAL (
  SELECT 'TRIGGER', tgname, tgenabled FROM pg_trigger
    WHERE tgrelid = name::regclass AND NOT tgisinternal AND tgtype & 4 <> 0
  UNION ALL SELECT 'RULE', rulename, ev_enabled FROM pg_rewrite WHERE ev_class = name::regclass AND ev_type = '3'
) AS parts(kind, part, enabled) WHERE enabled IN ('O', 'A')
"""


def scratch_name() -> str:
    return f"executor_{os.urandom(8).hex()}"


def text_of(value: str) -> str:
    """As the type's own output function writes it, which a cast to text may not."""
    return f"""(CASE WHEN pg_catalog.num_nulls({value}) = 0 THEN pg_catalog.format('%s', {value}) END COLLATE "C")"""


def hash_of(text: str) -> str:
    return f"""hashtextextended(coalesce('=' || {text}, '') COLLATE "C", 0)"""


def row_text(columns: Iterable[str], of: str = "t") -> str:
    return f"""(ROW({", ".join(f"{of}.{name}" for name in columns)})::text COLLATE "C")"""


def digest(session: PostgresSession, text: str, source: str, *values: str) -> str:
    """How many rows there are, and the sum of their hashes."""
    query = f"SELECT count(*) || ' ' || coalesce(sum({hash_of(text)}), 0) FROM {source}"
    return str(session.value(query, *values))


def is_up_to_date(session: PostgresSession, materialized: Definition) -> bool:
    """Rows cannot be put into a materialized view. They can only be computed again."""
    sources = materialized.facts["view"], f"({materialized.facts['query']})"
    return len({digest(session, "ROW(t.*)::text", f"{source} t") for source in sources}) == 1


def rows_in(digested: str) -> int:
    return int(digested.partition(" ")[0])


@contextmanager
def all_rows_of(session: PostgresSession, tables: Collection[str]) -> Iterator[None]:
    """Lifts row security that binds even the owner. The tables are locked, so nobody else sees that."""
    guarded = [name for (name,) in session.rows(_GUARDED, array(tables))] if tables else []
    for name in guarded:
        session.send(f"ALTER TABLE {name} NO FORCE ROW LEVEL SECURITY")
    yield
    for name in guarded:
        session.send(f"ALTER TABLE {name} FORCE ROW LEVEL SECURITY")


@contextmanager
def afterwards(session: PostgresSession, statement: str) -> Iterator[None]:
    """After a failure there is nothing to tidy: the caller rolls back."""
    yield
    session.send(statement)


@contextmanager
def temporary(session: PostgresSession, query: str) -> Iterator[str]:
    name = f"pg_temp.{scratch_name()}"
    session.send(f"CREATE TEMPORARY TABLE {name} ON COMMIT DROP AS {query}")
    with afterwards(session, f"DROP TABLE {name}"):
        yield name


@contextmanager
def stage(session: PostgresSession, chunks: Iterable[bytes], fields: Sequence[str]) -> Iterator[str]:
    """A temporary table with the recorded rows, each field as text."""
    separator = os.urandom(16).hex()
    listed = ", ".join(f"""'' COLLATE "C" AS {field}""" for field in fields)
    with temporary(session, f"SELECT {listed} WHERE false") as name:
        parsed = f"SELECT image::{name} AS r FROM string_to_table($1, $2) image OFFSET 0"
        for chunk in chunks:
            images = chunk.decode().replace("\0", separator)
            session.send((f"INSERT INTO {name} SELECT (r).* FROM ({parsed}) t", images, separator))
        yield name


def insert_rows(session: PostgresSession, change: Change, chunks: Chunks) -> None:
    """One statement fills every table, so that foreign keys need no order. No trigger or rule of a user's fires."""
    tables = [entry["table"] for entry in change.rows]
    firing = session.rows(_FIRING, array(tables))
    with ExitStack() as stack:
        stack.enter_context(all_rows_of(session, tables))
        inserts = []
        for number, entry in enumerate(change.rows):
            fields = [f"f{at}" for at in range(len(entry["columns"]))]
            staged = stack.enter_context(stage(session, chunks(entry["section"]), fields))
            stored = [(name, f"f{at}::{type}") for at, (name, type) in enumerate(entry["columns"]) if type]
            names, values = (", ".join(each[at] for each in stored) for at in (0, 1))
            into = f"{entry['table']} {names and f'({names})'} OVERRIDING SYSTEM VALUE"
            inserts.append(f"i{number} AS (INSERT INTO {into} SELECT {values} FROM {staged})")
        change.author.send(
            session,
            *(f"{alter}DISABLE{part}" for alter, part, _ in firing),
            f"WITH {', '.join(inserts)} SELECT",
            "SET CONSTRAINTS ALL IMMEDIATE",
            *(f"{alter}ENABLE{' ALWAYS' if always else ''}{part}" for alter, part, always in firing),
        )
