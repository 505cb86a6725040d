"""What the catalogue says about tables: for capture and undo, and for the schema that a caller asks for."""

from collections.abc import Iterable
from typing import NamedTuple

from executor.model.rows import Column, ForeignKey, Schema, TableSchema
from executor.sql.postgres.session import EXACT_TEXT as EXACT_TEXT
from executor.sql.postgres.session import Command, PostgresSession, Prepared, array

FIRST_USER_OID = 16384
_WRITTEN = Prepared("""
SELECT * FROM (
  SELECT oid, pg_stat_get_xact_tuples_inserted(oid), pg_stat_get_xact_tuples_updated(oid),
    pg_stat_get_xact_tuples_deleted(oid)
  FROM pg_class WHERE relkind IN ('r', 'm') AND relpersistence <> 't') AS counts(oid, inserted, updated, deleted)
WHERE inserted + updated + deleted > 0
""")
_LABELS = Prepared("SELECT oid, oid::regclass FROM pg_catalog.unnest($1::oid[]) oid")
# A key is the primary key, or else a unique index that tells every row from every other.
_SHAPES = Prepared("""
SELECT c.oid, format('%s.%I', relnamespace::regnamespace, relname),
  ARRAY(SELECT ARRAY[quote_ident(attname), format_type(atttypid, atttypmod), attgenerated::text, attidentity::text,
          attnum::text]
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
  ARRAY(SELECT ARRAY[quote_ident(attname), (
          SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
          FROM pg_opclass class JOIN pg_amop ON amopfamily = opcfamily AND amopstrategy = 3
              AND amoplefttype = opcintype AND amoprighttype = opcintype
            JOIN pg_operator operator ON operator.oid = amopopr WHERE class.oid = key.indclass[place])]
        FROM generate_series(0, key.indnkeyatts - 1) place
          JOIN pg_attribute ON attrelid = c.oid AND attnum = key.indkey[place]),
  EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal)
    OR EXISTS (SELECT FROM pg_constraint JOIN pg_trigger ON tgrelid = conrelid
               WHERE key.referenced AND confrelid = c.oid AND NOT tgisinternal AND tgtype & 1 = 0),
  EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal AND tgdeferrable),
  has_table_privilege(c.oid, 'SELECT') AND NOT row_security_active(c.oid),
  has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'INSERT')
    AND has_table_privilege(c.oid, 'UPDATE') AND has_table_privilege(c.oid, 'DELETE')
    AND has_database_privilege(current_database(), 'TEMPORARY'),
  key.referenced,
  EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indexrelid IS DISTINCT FROM key.indexrelid
          AND (indisunique OR indisexclusion)),
  relhasrules OR row_security_active(c.oid)
    OR EXISTS (SELECT FROM pg_constraint WHERE NOT convalidated AND (c.oid IN (conrelid, confrelid) OR contypid <> 0))
    OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgisinternal AND tgenabled <> 'O')
    OR EXISTS (SELECT FROM pg_event_trigger WHERE evtenabled <> 'D')
    OR EXISTS (SELECT FROM pg_publication)
      AND NOT (relreplident = 'd' AND EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)),
  pg_relation_size(c.oid) / current_setting('block_size')::int
FROM pg_class c, LATERAL (
  SELECT * FROM (
    SELECT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgisinternal AND tgtype & 8 <> 0)) r(referenced)
  LEFT JOIN (
    SELECT i.* FROM pg_index i JOIN pg_class index ON index.oid = indexrelid AND index.relam = 403
    WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
      AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND NOT attnotnull
                      AND attnum = ANY((indkey::int2[])[0:indnkeyatts - 1]))
    ORDER BY indisprimary DESC, indexrelid LIMIT 1) i ON true OFFSET 0) key
WHERE c.oid = ANY($1::oid[])
""")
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


class TableColumn(NamedTuple):
    """`name` is quoted. `generated` and `identity` are PostgreSQL's letters."""

    name: str
    type: str
    generated: str
    identity: str
    number: str


class TableShape(NamedTuple):
    oid: int
    name: str
    label: str
    columns: list[TableColumn]
    # Each column of the key, with its operator for equality.
    key: dict[str, str]
    # A write to it may fire a user's trigger, and may put one off until COMMIT.
    triggered: bool
    deferring: bool
    # Every row of it can be read.
    readable: bool
    restorable: bool
    referenced: bool
    other_unique: bool
    # A rule, a policy, a constraint that its rows never passed, an event trigger or a publication may stop an undo.
    irregular: bool
    pages: int


def shapes(session: PostgresSession, oids: Iterable[int]) -> dict[int, TableShape]:
    """A label leaves out a schema that is on the search path."""
    listed = array(oids)
    labels: dict[int, str] = dict(session.rows(_LABELS, listed))
    return {
        oid: TableShape(
            oid, name, labels[oid], [TableColumn(*column) for column in columns], dict(key), *rest
        )
        for oid, name, columns, key, *rest in session.look_up(_SHAPES, listed)
    }


def written(session: PostgresSession, *first: Command, since: Written | None = None) -> Written:
    """The server's counters also hold earlier transactions that it has not yet reported."""
    counts = {}
    for oid, inserted, updated, deleted in session.look_up(_WRITTEN, first=first):
        before = (since or {}).get(oid, (0, 0, 0))
        if (inserted, updated, deleted) != before:
            counts[oid] = (inserted - before[0], updated - before[1], deleted - before[2])
    return counts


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
