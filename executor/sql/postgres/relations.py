"""What the catalogue says about tables: for capture and undo, and for the schema that a caller asks for."""

from collections.abc import Iterable
from typing import NamedTuple

from executor.model.rows import Column, ForeignKey, Schema, TableSchema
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
_ACTIONS = {"a": "NO ACTION", "r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}
_NAMES = """ARRAY(SELECT quote_ident(attname) FROM unnest({0}) WITH ORDINALITY AS k(number, place)
  JOIN pg_attribute ON attrelid = {1} AND attnum = number ORDER BY place)"""
_TABLES = f"""
SELECT c.oid::regclass::text, relkind IN ('v', 'm'),
  ARRAY(SELECT json_build_array(quote_ident(attname), format_type(atttypid, atttypmod), NOT attnotnull,
          CASE WHEN attidentity <> '' THEN 'identity' ELSE pg_get_expr(adbin, adrelid) END)
        FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
  (SELECT {_NAMES.format("conkey", "conrelid")} FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'),
  ARRAY(SELECT json_build_array({_NAMES.format("conkey", "conrelid")}, confrelid::regclass::text,
          {_NAMES.format("confkey", "confrelid")}, confdeltype)
        FROM pg_constraint WHERE conrelid = c.oid AND contype = 'f' AND conparentid = 0 ORDER BY conname)
FROM pg_class c
WHERE c.oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition AND relpersistence <> 't'
  AND has_schema_privilege(relnamespace, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT, INSERT, UPDATE')
ORDER BY 1
"""

# Rows inserted, updated and deleted, by table. Attempts that a savepoint took back count too.
Written = dict[int, tuple[int, int, int]]


class TableShape(NamedTuple):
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


def shapes(session: PostgresSession, oids: Iterable[int]) -> dict[int, TableShape]:
    return {row[0]: TableShape(*row) for row in session.rows(_SHAPES, array(oids))}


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


def describe(session: PostgresSession) -> Schema:
    """The tables and views that the role may use."""
    return Schema(
        TableSchema(
            name,
            "view" if is_view else "table",
            tuple(Column(*column) for column in columns),
            tuple(key or ()),
            tuple(
                ForeignKey(tuple(own), to, tuple(theirs), _ACTIONS[action])
                for own, to, theirs, action in keys
            ),
        )
        for name, is_view, columns, key, keys in session.rows(_TABLES)
    )
