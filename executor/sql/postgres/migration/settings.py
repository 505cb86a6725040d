"""The settings that our own SQL runs under.

Its search path has only the catalogue, since a user's overload could win over a built-in function.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from psycopg.pq.abc import PGresult

from executor.sql.postgres.lookups import ONLY_THE_CATALOGUE
from executor.sql.postgres.session import EXACT_TEXT, Command, PostgresSession, Prepared, array

SET_PATH = Prepared("SELECT pg_catalog.set_config('search_path', $1, true)")
_CURRENT = Prepared("""
SELECT name, current_setting(name) FROM unnest(ARRAY['extra_float_digits', 'DateStyle', 'IntervalStyle', 'TimeZone',
  'bytea_output', 'lc_monetary', 'xmloption', 'array_nulls', 'check_function_bodies']) name
""")
_SET = Prepared("SELECT set_config(name, value, true) FROM unnest($1::text[], $2::text[]) AS t(name, value)")


class Author(NamedTuple):
    """The settings that a statement ran under, and that give its undo a meaning."""

    # The functions that checks, defaults and indexes call may look names up on it.
    search_path: str = ""
    # Casts of dates and times depend on it.
    time_zone: str = "UTC"

    def send(self, session: PostgresSession, *commands: Command) -> list[PGresult]:
        """For what may run the user's functions."""
        path = f"pg_catalog, {self.search_path}" if self.search_path.strip() else "pg_catalog"
        return session.send((SET_PATH, path), *commands, ONLY_THE_CATALOGUE)[1:-1] if commands else []

    @contextmanager
    def exact_text(self, session: PostgresSession) -> Iterator[None]:
        """Unlike a savepoint, this keeps what is done inside."""
        ours = {"TimeZone": self.time_zone, "check_function_bodies": "off"}
        results = session.send(_CURRENT, EXACT_TEXT, (_SET, array(ours), array(ours.values())))
        earlier: dict[str, str] = dict(session.load(results[0]))
        yield
        session.send((_SET, array(earlier), array(earlier.values())))
