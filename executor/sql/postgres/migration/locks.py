"""Locks on tables."""

from collections.abc import Iterable, Mapping

from executor.sql.postgres.session import PostgresSession, Prepared, array

ACCESS_EXCLUSIVE = "ACCESS EXCLUSIVE"
# The least that ALTER TABLE takes. It keeps other definitions out, and lets reads and writes in.
SHARE_UPDATE_EXCLUSIVE = "SHARE UPDATE EXCLUSIVE"
_LOCKABLE = Prepared("""
SELECT name FROM unnest($1::text[]) WITH ORDINALITY AS t(name, place) JOIN pg_class ON oid = to_regclass(name)
WHERE relkind IN ('r', 'p') AND has_table_privilege(oid, 'UPDATE, DELETE, TRUNCATE') ORDER BY place
""")
_OURS = Prepared("""
SELECT coalesce(bool_and(to_regclass(name) IS NULL OR to_regclass(name) = ANY(ARRAY(
  SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock' AND relation IS NOT NULL
))), true) FROM unnest($1::text[]) name
""")


class Locks:
    def __init__(self, session: PostgresSession) -> None:
        self._session = session
        self._taken: set[tuple[str, str]] = set()

    def take(self, modes: Mapping[str, str]) -> bool:
        """Lock those of these names that are tables. False if there was none that we had not locked already."""
        new = [name for name in modes if not {(name, modes[name]), (name, ACCESS_EXCLUSIVE)} & self._taken]
        tables = [name for (name,) in self._session.rows(_LOCKABLE, array(new))] if new else []
        if tables:
            self._session.send(*(f"LOCK TABLE ONLY {name} IN {modes[name]} MODE" for name in tables))
        self._taken |= {(name, modes[name]) for name in tables}
        return bool(tables)


def holds_exclusively(session: PostgresSession, relations: Iterable[str]) -> bool:
    """Whether this transaction already keeps everyone from each of these that exists."""
    return bool(session.value(_OURS, array(relations)))
