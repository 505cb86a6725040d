"""Whether the difference between two descriptions is all that a statement did, and all its own doing."""

from collections.abc import Iterable

from executor.sql.engine import NotCaptured
from executor.sql.postgres.migration.catalogue import Description
from executor.sql.postgres.migration.definition import Definition
from executor.sql.postgres.migration.kinds import READERS
from executor.sql.postgres.session import PostgresSession, Prepared, array

# For each catalogue, the rows inserted, updated and deleted.
CatalogueWrites = dict[str, tuple[int, ...]]

_WRITES = Prepared("""
SELECT relname::text, pg_stat_get_xact_tuples_inserted(oid), pg_stat_get_xact_tuples_updated(oid),
  pg_stat_get_xact_tuples_deleted(oid)
FROM pg_class WHERE oid < 10000 AND relkind = 'r'
""")
_ALL_OURS = Prepared("""
SELECT bool_and(CASE WHEN ahead >= 2147483648 THEN false
  ELSE pg_xact_status((ours + ahead)::text::xid8) = 'in progress' END)
FROM unnest($1::bigint[]) writer, LATERAL (SELECT pg_current_xact_id()::text::bigint) t(ours),
  LATERAL (SELECT (writer - ours) & 4294967295) d(ahead)
""")
_COUNTED = {*READERS, "pg_attrdef", "pg_description", "pg_enum"}
# Their rows are details of objects that are counted.
_DETAILS = {
    *("pg_attribute", "pg_depend", "pg_shdepend", "pg_index", "pg_inherits", "pg_partitioned_table"),
    *("pg_sequence", "pg_statistic", "pg_statistic_ext_data", "pg_init_privs"),
}


def catalogue_writes(session: PostgresSession) -> CatalogueWrites:
    return {row[0]: tuple(row[1:]) for row in session.rows(_WRITES)}


def check_counts(
    earlier: CatalogueWrites, later: CatalogueWrites, before: Description, after: Description
) -> None:
    """The server counts only this session's writes, so another session's new or dropped object shows too."""
    names = later.keys() - _DETAILS
    if before.rows["pg_extension"] != after.rows["pg_extension"]:
        names = {"pg_extension"}
    elif any(each.is_temporary for each in after.definitions.values()):
        names.remove("pg_namespace")
    for name in sorted(names):
        inserted, updated, deleted = (
            now - then for now, then in zip(later[name], earlier[name], strict=True)
        )
        if name not in _COUNTED and (inserted or updated or deleted):
            raise NotCaptured(f"undo does not cover what it changes in {name}")
        if name in _COUNTED and inserted - deleted != after.rows[name] - before.rows[name]:
            raise NotCaptured(
                f"it, or another session meanwhile, changed more of {name} than undo could follow"
            )


def check_writers(session: PostgresSession, before: Description, changed: Iterable[Definition]) -> None:
    """A row that can be seen though its transaction has not ended is our own."""
    writers = {writer for each in changed for writer in each.writers}
    writers -= {writer for each in before.definitions.values() for writer in each.writers}
    if writers and not session.value(_ALL_OURS, array(writers)):
        raise NotCaptured("another session changed the same objects meanwhile")
