"""What capture and undo need to know about tables."""

from collections.abc import Iterable
from typing import NamedTuple

from executor.sql.postgres.session import Command, PostgresSession, Prepared, array

# Under these, the text of a value of any built-in type reads back as the same value, in any later session.
EXACT_TEXT = Prepared("""
SELECT set_config('extra_float_digits', '3', true), set_config('DateStyle', 'ISO, MDY', true),
  set_config('IntervalStyle', 'postgres', true), set_config('TimeZone', 'UTC', true),
  set_config('bytea_output', 'hex', true), set_config('lc_monetary', 'C', true),
  set_config('xmloption', 'content', true), set_config('array_nulls', 'on', true)
""")
# Planning a query on the catalogue takes several times as long as running it.
PLAN_ONCE = Prepared(
    "SELECT set_config('plan_cache_mode', 'force_generic_plan', true), set_config('jit', 'off', true)"
)
_WRITTEN = Prepared("""
SELECT * FROM (
  SELECT oid, pg_stat_get_xact_tuples_inserted(oid), pg_stat_get_xact_tuples_updated(oid),
    pg_stat_get_xact_tuples_deleted(oid)
  FROM pg_class WHERE relkind IN ('r', 'm') AND relpersistence <> 't') AS counts(oid, inserted, updated, deleted)
WHERE inserted + updated + deleted > 0
""")
_SHAPES = Prepared("""
SELECT c.oid, format('%s.%I', relnamespace::regnamespace, relname), c.oid::regclass::text,
  ARRAY(SELECT ARRAY[quote_ident(attname), format_type(atttypid, atttypmod), attgenerated::text, attidentity::text]
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
  ARRAY(SELECT quote_ident(attname) FROM pg_index JOIN pg_attribute ON attrelid = indrelid
        WHERE indrelid = c.oid AND indisprimary AND attnum = ANY((indkey::int2[])[0:indnkeyatts - 1])),
  ARRAY(SELECT ARRAY[quote_ident(tgname), tgenabled::text] FROM pg_trigger
        WHERE tgrelid = c.oid AND NOT tgisinternal AND tgenabled IN ('O', 'A')),
  pg_has_role(relowner, 'USAGE'),
  has_table_privilege(c.oid, 'SELECT') AND NOT row_security_active(c.oid),
  has_table_privilege(c.oid, 'INSERT') AND has_table_privilege(c.oid, 'UPDATE')
    AND has_table_privilege(c.oid, 'DELETE') AND has_database_privilege(current_database(), 'TEMPORARY')
    AND NOT row_security_active(c.oid),
  EXISTS (SELECT FROM pg_constraint WHERE confrelid = c.oid),
  EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND NOT indisprimary AND (indisunique OR indisexclusion)),
  relhasrules
    OR EXISTS (SELECT FROM pg_constraint WHERE NOT convalidated AND (c.oid IN (conrelid, confrelid) OR contypid <> 0))
    OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgisinternal AND tgenabled <> 'O')
    OR EXISTS (SELECT FROM pg_publication)
      AND NOT (relreplident = 'd' AND EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)),
  pg_relation_size(c.oid) / current_setting('block_size')::int
FROM pg_class c WHERE c.oid = ANY($1::oid[])
""")
# Changes when a relation is altered, or when anything comes to depend on it.
_FINGERPRINT = """
SELECT concat(pg_get_viewdef(c.oid), pg_get_indexdef(c.oid),
  ARRAY(SELECT attname || ' ' || format_type(atttypid, atttypmod) FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
  ARRAY(SELECT DISTINCT pg_describe_object(classid, objid, 0) FROM pg_depend
        WHERE refclassid = 'pg_class'::regclass AND refobjid = c.oid AND deptype <> 'i' ORDER BY 1))
FROM pg_class c WHERE c.oid = to_regclass($1)
"""

# Rows inserted, updated and deleted, by table. Attempts that a savepoint took back count too.
Written = dict[int, tuple[int, int, int]]


class Shape(NamedTuple):
    oid: int
    name: str
    label: str
    # Each is a quoted name, a type, and PostgreSQL's letters for a generated and an identity column.
    columns: list[list[str]]
    key: list[str]
    triggers: list[list[str]]
    owned: bool
    readable: bool
    restorable: bool
    referenced: bool
    other_unique: bool
    # It has rules, rows that its own constraints might refuse, or a publication that might refuse a write.
    irregular: bool
    pages: int


def shapes(session: PostgresSession, oids: Iterable[int]) -> dict[int, Shape]:
    return {row[0]: Shape(*row) for row in session.rows(_SHAPES, array(oids))}


def written(session: PostgresSession, *first: Command, since: Written | None = None) -> Written:
    """The server's counters also hold earlier transactions that it has not yet reported."""
    counts = {}
    for oid, inserted, updated, deleted in session.load(session.send(*first, _WRITTEN)[-1]):
        before = (since or {}).get(oid, (0, 0, 0))
        if (inserted, updated, deleted) != before:
            counts[oid] = (inserted - before[0], updated - before[1], deleted - before[2])
    return counts


def fingerprint(session: PostgresSession, name: str) -> str | None:
    rows = session.rows(_FINGERPRINT, name)
    return str(rows[0][0]) if rows else None
