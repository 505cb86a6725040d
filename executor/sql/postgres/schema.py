"""The tables and views that the role may use."""

from executor.model.rows import Column, ForeignKey, Schema, TableSchema
from executor.sql.postgres.session import PostgresSession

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


def describe(session: PostgresSession) -> Schema:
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
