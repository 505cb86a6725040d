"""What is read from the catalogue about each kind of object. Each query takes an array of oids."""

from executor.sql.postgres.session import Prepared


def _grants(acl: str, owner: str) -> str:
    return f"""ARRAY(SELECT ARRAY[CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, privilege_type,
      is_grantable::text, (grantor = {owner})::text] FROM aclexplode({acl})) AS grants"""


def _named(name: str, namespace: str, owner: str) -> str:
    return f"""{name}::text AS bare, (SELECT nspname::text FROM pg_namespace WHERE oid = {namespace}) AS bare_schema,
      quote_ident({name}) AS short, {namespace}::regnamespace::text AS schema,
      {owner}::regrole::text AS owner, pg_has_role({owner}, 'USAGE') AS owned"""


def _options(options: str, prefix: str = "") -> str:
    return f"""ARRAY(SELECT ARRAY['{prefix}' || quote_ident(option_name), quote_literal(option_value)]
      FROM pg_options_to_table({options}))"""


def _column_names(table: str) -> str:
    return f"""ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = {table} AND attnum > 0 AND NOT attisdropped
      ORDER BY attnum)"""


# The relation `c`, that the object is or belongs to.
_RELATION = f"{_named('c.relname', 'c.relnamespace', 'c.relowner')}, c.relkind::text AS relkind"
_TABLESPACE = "coalesce((SELECT quote_ident(spcname) FROM pg_tablespace WHERE oid = {}.reltablespace), '')"
_FLAGGED_INDEX = """(SELECT quote_ident(relname) FROM pg_index JOIN pg_class i ON i.oid = indexrelid
  WHERE indrelid = c.oid AND {})"""

RELATIONS = Prepared(f"""
SELECT c.oid, {_RELATION}, {_grants("coalesce(c.relacl, acldefault('r', c.relowner))", "c.relowner")},
  ARRAY[c.xmin::text, (SELECT xmin::text FROM pg_rewrite WHERE ev_class = c.oid AND rulename = '_RETURN')] AS writers,
  {_options("c.reloptions")} AS options,
  {_options("(SELECT reloptions FROM pg_class WHERE oid = c.reltoastrelid)", "toast.")} AS toast_options,
  relpersistence::text AS persistence, relrowsecurity, relforcerowsecurity, relreplident::text AS replica,
  {_FLAGGED_INDEX.format("indisreplident")} AS replica_index, {_FLAGGED_INDEX.format("indisclustered")} AS clustered,
  {_TABLESPACE.format("c")} AS tablespace, (SELECT quote_ident(amname) FROM pg_am WHERE oid = relam) AS method,
  relispopulated, relfilenode, relnatts, reloftype <> 0 AS typed,
  CASE WHEN relkind IN ('v', 'm') THEN pg_get_viewdef(c.oid) END AS query,
  CASE relkind WHEN 'p' THEN pg_get_partkeydef(c.oid) END AS partition_key, pg_get_expr(relpartbound, c.oid) AS bound,
  ARRAY(SELECT inhparent::regclass::text FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno) AS parents,
  EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid) AS has_children,
  EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid
          AND {_column_names("inhparent")} <> {_column_names("inhrelid")}) AS unlike_parent,
  ARRAY(SELECT quote_ident(attname) FROM pg_attribute WHERE attrelid = c.oid AND ARRAY[attnum] <@ (
    SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index
    WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
      AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY(indkey) AND NOT attnotnull)
    ORDER BY indisprimary DESC, indexrelid LIMIT 1) ORDER BY attnum) AS key
FROM pg_class c WHERE c.oid = ANY($1::oid[]) AND relkind IN ('r', 'p', 'v', 'm')
""")
COLUMNS = Prepared(f"""
SELECT c.oid, {_RELATION}, attnum, attname, quote_ident(attname) AS column, ARRAY[a.xmin::text] AS writers,
  format_type(atttypid, atttypmod) AS type, attgenerated::text AS generated, attnotnull, attinhcount,
  CASE WHEN attcollation <> typcollation THEN ' COLLATE ' || attcollation::regcollation ELSE '' END AS collation,
  EXISTS (SELECT FROM pg_inherits JOIN pg_attribute p ON p.attrelid = inhparent AND p.attname = a.attname
          WHERE inhrelid = c.oid AND p.attnotnull) AS parent_not_null,
  EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND contype = 'n' AND conkey[1] = attnum) AS named_not_null,
  d.oid AS default_oid, d.xmin::text AS default_writer, pg_get_expr(adbin, adrelid) AS expression,
  pg_get_expr(typdefaultbin, 0) AS domain_default, attidentity <> '' OR EXISTS (
    SELECT FROM regexp_matches(coalesce(adbin, typdefaultbin)::text, ':(?:op)?funcid (\\d+)', 'g') AS calls(id)
    JOIN pg_proc ON pg_proc.oid = id[1]::oid WHERE provolatile = 'v') AS volatile,
  coalesce(attstattarget, -1) AS statistics, attstorage::text AS storage, attcompression::text AS compression,
  {_options("attoptions")} AS options, {_grants("attacl", "c.relowner")}
FROM pg_class c JOIN pg_attribute a ON attrelid = c.oid JOIN pg_type t ON t.oid = atttypid
  LEFT JOIN pg_attrdef d ON adrelid = c.oid AND adnum = attnum
WHERE c.oid = ANY($1::oid[]) AND relkind IN ('r', 'p', 'v', 'm', 'c') AND attnum > 0 AND NOT attisdropped
ORDER BY c.oid, attnum
""")
INDEXES = Prepared(f"""
SELECT i.oid, {_RELATION}, quote_ident(i.relname) AS index, ARRAY[i.xmin::text, x.xmin::text] AS writers,
  i.relname, indisclustered OR indisreplident AS marked,
  pg_get_indexdef(i.oid) AS text, i.relkind = 'I' AS partitioned, indisvalid, i.relispartition AS inherited,
  EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = i.oid AND deptype = 'i') AS of_key,
  {_options("i.reloptions")} AS options, {_TABLESPACE.format("i")} AS tablespace,
  EXISTS (SELECT FROM pg_attribute WHERE attrelid = i.oid AND attstattarget >= 0) AS has_statistics
FROM pg_class i JOIN pg_index x ON indexrelid = i.oid JOIN pg_class c ON c.oid = indrelid
WHERE i.oid = ANY($1::oid[]) AND c.relkind <> 't'
""")
SEQUENCES = Prepared(f"""
SELECT c.oid, {_RELATION}, {_grants("coalesce(c.relacl, acldefault('s', c.relowner))", "c.relowner")},
  ARRAY[c.xmin::text, s.xmin::text, CASE deptype WHEN 'i' THEN a.xmin::text END] AS writers,
  format_type(seqtypid, NULL) AS type, seqincrement,
  format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %sCYCLE', seqincrement, seqmin, seqmax, seqstart,
         seqcache, CASE WHEN NOT seqcycle THEN 'NO ' END) AS parameters,
  c.relpersistence::text AS persistence, has_sequence_privilege(c.oid, 'SELECT') AS readable,
  attrelid::regclass::text AS table, (SELECT relname::text FROM pg_class WHERE oid = attrelid) AS bare_table,
  (SELECT quote_ident(relname) FROM pg_class WHERE oid = attrelid) AS short_table,
  quote_ident(attname) AS column, CASE deptype WHEN 'i' THEN attidentity::text END AS identity
FROM pg_class c JOIN pg_sequence s ON seqrelid = c.oid
  LEFT JOIN pg_depend ON classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = classid AND refobjsubid > 0
  LEFT JOIN pg_attribute a ON attrelid = refobjid AND attnum = refobjsubid
WHERE c.oid = ANY($1::oid[])
""")
CONSTRAINTS = Prepared(f"""
SELECT k.oid, {_RELATION}, quote_ident(conname) AS part, ARRAY[k.xmin::text] AS writers, contype::text AS type,
  pg_get_constraintdef(k.oid) AS text, conparentid <> 0 OR NOT conislocal AS inherited, coninhcount,
  nullif(confrelid, 0)::regclass::text AS partner,
  (SELECT quote_ident(attname) FROM pg_attribute WHERE attrelid = c.oid AND attnum = conkey[1]) AS column,
  ARRAY(SELECT DISTINCT tgenabled::text FROM pg_trigger WHERE tgconstraint = k.oid AND tgenabled <> 'O') AS disabled
FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid WHERE k.oid = ANY($1::oid[]) AND contype <> 't'
""")
DOMAIN_CONSTRAINTS = Prepared(f"""
SELECT k.oid, {_named("typname", "typnamespace", "typowner")}, quote_ident(conname) AS part,
  ARRAY[k.xmin::text] AS writers, pg_get_constraintdef(k.oid) AS text
FROM pg_constraint k JOIN pg_type t ON t.oid = contypid WHERE k.oid = ANY($1::oid[])
""")
TRIGGERS = Prepared(f"""
SELECT t.oid, {_RELATION}, quote_ident(tgname) AS part, ARRAY[t.xmin::text] AS writers,
  pg_get_triggerdef(t.oid) AS text, tgenabled::text AS enabled, tgparentid <> 0 AS inherited
FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid WHERE t.oid = ANY($1::oid[]) AND NOT tgisinternal
""")
RULES = Prepared(f"""
SELECT r.oid, {_RELATION}, quote_ident(rulename) AS part, ARRAY[r.xmin::text] AS writers,
  pg_get_ruledef(r.oid) AS text, ev_enabled::text AS enabled, false AS inherited
FROM pg_rewrite r JOIN pg_class c ON c.oid = ev_class WHERE r.oid = ANY($1::oid[]) AND rulename <> '_RETURN'
""")
POLICIES = Prepared(f"""
SELECT p.oid, {_RELATION}, quote_ident(polname) AS part, ARRAY[p.xmin::text] AS writers,
  concat('AS ', CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END, ' FOR ',
    CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE'
      ELSE 'ALL' END, ' TO ',
    (SELECT string_agg(CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END, ', ') FROM unnest(polroles) role),
    ' USING (' || pg_get_expr(polqual, polrelid) || ')',
    ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')') AS text
FROM pg_policy p JOIN pg_class c ON c.oid = polrelid WHERE p.oid = ANY($1::oid[])
""")
STATISTICS = Prepared(f"""
SELECT s.oid, {_RELATION}, format('%s.%I', stxnamespace::regnamespace, stxname) AS part,
  ARRAY[s.xmin::text] AS writers, pg_get_statisticsobjdef(s.oid) AS text, stxowner::regrole::text AS own_owner,
  coalesce(stxstattarget, -1) AS statistics
FROM pg_statistic_ext s JOIN pg_class c ON c.oid = stxrelid WHERE s.oid = ANY($1::oid[])
""")
TYPES = Prepared(f"""
SELECT t.oid, {_named("typname", "typnamespace", "typowner")}, typtype::text AS type,
  {_grants("coalesce(typacl, acldefault('T', typowner))", "typowner")},
  ARRAY[t.xmin::text] || ARRAY(SELECT xmin::text FROM pg_enum WHERE enumtypid = t.oid)
    || ARRAY(SELECT xmin::text FROM pg_attribute WHERE attrelid = typrelid) AS writers,
  ARRAY(SELECT ARRAY[oid::text, quote_literal(enumlabel), xmin::text] FROM pg_enum WHERE enumtypid = t.oid
        ORDER BY enumsortorder) AS labels,
  CASE typtype WHEN 'd' THEN format_type(typbasetype, typtypmod) || coalesce((
    SELECT ' COLLATE ' || t.typcollation::regcollation FROM pg_type base
    WHERE base.oid = t.typbasetype AND base.typcollation <> t.typcollation), '') END AS base,
  pg_get_expr(typdefaultbin, 0) AS expression,
  typnotnull AND NOT EXISTS (SELECT FROM pg_constraint WHERE contypid = t.oid AND contype = 'n') AS not_null
FROM pg_type t WHERE t.oid = ANY($1::oid[])
  AND (typtype IN ('e', 'd') OR (SELECT relkind FROM pg_class WHERE oid = typrelid) = 'c')
""")
FUNCTIONS = Prepared(f"""
SELECT p.oid, {_named("proname", "pronamespace", "proowner")}, ARRAY[p.xmin::text] AS writers,
  {_grants("coalesce(proacl, acldefault('f', proowner))", "proowner")}, prokind::text AS type,
  oidvectortypes(proargtypes) AS arguments, pg_get_functiondef(p.oid) AS text,
  concat(pg_get_function_arguments(p.oid), ' ', pg_get_function_result(p.oid)) AS interface,
  lanpltrusted OR current_setting('is_superuser')::bool AS trusted
FROM pg_proc p JOIN pg_language l ON l.oid = prolang WHERE p.oid = ANY($1::oid[]) AND prokind <> 'a'
""")
SCHEMAS = Prepared(f"""
SELECT n.oid, {_named("n.nspname", "n.oid", "n.nspowner")}, ARRAY[n.xmin::text] AS writers,
  {_grants("coalesce(nspacl, acldefault('n', nspowner))", "nspowner")}
FROM pg_namespace n WHERE n.oid = ANY($1::oid[])
""")
EXTENSIONS = Prepared(f"""
SELECT e.oid, {_named("extname", "extnamespace", "extowner")}, ARRAY[e.xmin::text] AS writers,
  quote_literal(extversion) AS version,
  EXISTS (SELECT FROM pg_depend JOIN pg_class c ON c.oid = objid WHERE refclassid = 'pg_extension'::regclass
          AND refobjid = e.oid AND classid = 'pg_class'::regclass AND relkind IN ('r', 'p')) AS has_tables
FROM pg_extension e WHERE e.oid = ANY($1::oid[])
""")
