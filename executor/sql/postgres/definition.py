"""The statements that would make a table again, for tables of which every property is accounted for."""

from typing import Any

from executor.sql.engine import NotCaptured
from executor.sql.postgres.session import PostgresSession

# An allow-list: whatever else depends on the table, or is set on it, would not come back.
_OBSTACLE = """
WITH family AS (
  SELECT $1::oid AS oid
  UNION SELECT indexrelid FROM pg_index WHERE indrelid = $1
  UNION SELECT objid FROM pg_depend d JOIN pg_class s ON s.oid = d.objid AND s.relkind = 'S'
    WHERE classid = 'pg_class'::regclass AND refclassid = classid AND refobjid = $1),
parts(classid, objid) AS (
  SELECT 'pg_class'::regclass, oid FROM family
  UNION ALL SELECT 'pg_class'::regclass, reltoastrelid FROM pg_class WHERE oid = $1 AND reltoastrelid <> 0
  UNION ALL SELECT 'pg_type'::regclass, unnest(ARRAY[oid, typarray]) FROM pg_type WHERE typrelid = $1
  UNION ALL SELECT 'pg_attrdef'::regclass, oid FROM pg_attrdef WHERE adrelid = $1
  UNION ALL SELECT 'pg_trigger'::regclass, oid FROM pg_trigger
    WHERE tgrelid = $1 AND tgenabled = 'O' OR tgisinternal AND tgconstrrelid = $1
  UNION ALL SELECT 'pg_constraint'::regclass, oid FROM pg_constraint WHERE conrelid = $1 AND contype <> 't')
SELECT pg_describe_object(classid, objid, 0) || ' depends on it' FROM pg_depend
  WHERE (refclassid, refobjid) IN (SELECT * FROM parts) AND (classid, objid) NOT IN (SELECT * FROM parts)
    AND refobjid <> (SELECT reltoastrelid FROM pg_class WHERE oid = $1)
    AND NOT (classid = 'pg_constraint'::regclass AND objid IN (
      SELECT oid FROM pg_constraint WHERE conrelid = ANY($2::oid[])))
UNION ALL SELECT 'it is partitioned, inherited, typed, under row security or specially stored'
  FROM pg_class c WHERE oid IN (SELECT oid FROM family) AND (
    relkind NOT IN ('r', 'i', 'S') OR relispartition OR relrowsecurity OR relforcerowsecurity OR reloftype <> 0
    OR reltablespace <> 0 OR relpersistence <> 'p' OR relkind = 'r' AND (relreplident <> 'd' OR relam <> 2)
    OR EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid)
    OR EXISTS (SELECT FROM pg_class toast WHERE toast.oid = c.reltoastrelid AND toast.reloptions IS NOT NULL)
    OR EXISTS (SELECT FROM pg_index WHERE indexrelid = c.oid
               AND (indisclustered OR NOT indisvalid OR c.reloptions IS NOT NULL))
    OR EXISTS (SELECT FROM pg_seclabel WHERE objoid = c.oid)
    OR EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'))
UNION ALL SELECT format('its column %I has privileges or settings of its own', attname)
  FROM pg_attribute a JOIN pg_type t ON t.oid = atttypid WHERE attrelid = $1 AND attnum > 0 AND (
    attacl IS NOT NULL OR attoptions IS NOT NULL OR attstattarget >= 0 OR attstorage <> typstorage
    OR attcompression <> '' OR attgenerated NOT IN ('', 's'))
UNION ALL SELECT 'a constraint, trigger or type of it has a comment' FROM pg_description
  WHERE (classoid, objoid) IN (SELECT * FROM parts) AND classoid <> 'pg_class'::regclass
LIMIT 1
"""
# Stage 1 runs before the rows go in, stage 2 once every table has its rows, and stage 3 sets the counters.
_STATEMENTS = """
WITH t AS (SELECT *, format('%s.%I', relnamespace::regnamespace, relname) AS name FROM pg_class WHERE oid = $1),
owned AS (
  SELECT c.oid, format('%s.%I', c.relnamespace::regnamespace, c.relname) AS name, deptype, attname, attnum,
    format_type(seqtypid, NULL) AS type,
    format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %sCYCLE', seqincrement, seqmin, seqmax,
           seqstart, seqcache, CASE WHEN NOT seqcycle THEN 'NO ' END) AS options
  FROM pg_depend JOIN pg_sequence ON seqrelid = objid JOIN pg_class c ON c.oid = objid
    JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
  WHERE classid = 'pg_class'::regclass AND refclassid = classid AND refobjid = $1),
family AS (
  SELECT c.*, format('%s.%I', relnamespace::regnamespace, relname) AS name,
    CASE relkind WHEN 'S' THEN 'SEQUENCE' WHEN 'i' THEN 'INDEX' ELSE 'TABLE' END AS kind
  FROM pg_class c WHERE oid IN (
    SELECT $1 UNION SELECT oid FROM owned UNION SELECT indexrelid FROM pg_index WHERE indrelid = $1))
SELECT 1, 1, format('CREATE SEQUENCE %s AS %s %s', name, type, options) FROM owned WHERE deptype = 'a'
UNION ALL SELECT 1, 2, format('CREATE TABLE %s (%s)%s', t.name, (
  SELECT string_agg(concat_ws(' ', quote_ident(a.attname), format_type(atttypid, atttypmod),
    CASE WHEN attcollation <> typcollation THEN 'COLLATE ' || attcollation::regcollation END,
    CASE WHEN attgenerated <> '' THEN 'GENERATED ALWAYS AS (' || pg_get_expr(adbin, adrelid) || ') STORED'
      WHEN attidentity <> '' THEN (
        SELECT format('GENERATED %s AS IDENTITY (SEQUENCE NAME %s %s)',
          CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END, name, options)
        FROM owned WHERE owned.attnum = a.attnum AND deptype = 'i')
      ELSE 'DEFAULT ' || pg_get_expr(adbin, adrelid) END,
    CASE WHEN attnotnull THEN 'NOT NULL' END), ', ' ORDER BY a.attnum)
  FROM pg_attribute a JOIN pg_type ON pg_type.oid = atttypid
    LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = a.attnum
  WHERE attrelid = $1 AND a.attnum > 0), ' WITH (' || array_to_string(reloptions, ', ') || ')') FROM t
UNION ALL SELECT 1, 3, format('ALTER SEQUENCE %s OWNED BY %s.%I', owned.name, t.name, attname)
  FROM owned, t WHERE deptype = 'a'
UNION ALL SELECT 2, CASE contype WHEN 'f' THEN 5 ELSE 4 END,
  format('ALTER TABLE %s ADD CONSTRAINT %I %s', t.name, conname, pg_get_constraintdef(c.oid))
  FROM pg_constraint c, t WHERE conrelid = $1 AND contype <> 'n'
UNION ALL SELECT 2, 4, pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = $1
  AND NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid AND conrelid = $1 AND contype <> 'f')
UNION ALL SELECT 2, 6, pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = $1 AND NOT tgisinternal
UNION ALL SELECT 2, 7, format('COMMENT ON %s IS %L', coalesce((
    SELECT format('COLUMN %s.%I', name, attname) FROM pg_attribute WHERE attrelid = objoid AND attnum = objsubid),
    kind || ' ' || name), description)
  FROM family JOIN pg_description ON objoid = family.oid AND classoid = 'pg_class'::regclass
UNION ALL SELECT 2, 8, format('ALTER TABLE %s OWNER TO %s', name, relowner::regrole) FROM t
UNION ALL SELECT 2, 9, format('GRANT %s ON %s %s TO %s%s', privilege_type, kind, name,
    CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
    CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
  FROM family, aclexplode(coalesce(relacl, acldefault(CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner)))
  WHERE relkind <> 'i'
UNION ALL SELECT 3, 10, name FROM owned
ORDER BY 2, 3
"""


def statements_of(session: PostgresSession, oid: int) -> list[list[Any]]:
    """Each is [stage, rank, text], in the order to run them."""
    statements = [list(row) for row in session.rows(_STATEMENTS, str(oid))]
    for statement in statements:
        if statement[0] == 3:
            call = "format('SELECT setval(%L, %s, %L)', $1::text, last_value, is_called)"
            statement[2] = session.value(f"SELECT {call} FROM {statement[2]}", statement[2])
    return statements


def require_plain(session: PostgresSession, oid: int, name: str, dropped_with_it: str) -> None:
    if obstacle := session.rows(_OBSTACLE, str(oid), dropped_with_it):
        raise NotCaptured(f"{name} could not be made again as it is: {obstacle[0][0]}")
