"""The queries by which a walk reads the catalogue. They see what the open transaction has defined."""

from executor.model.rows import Row
from executor.sql.postgres.session import PLAN_ONCE, Command, PostgresSession, Prepared

_SCHEMAS = Prepared("SELECT pg_catalog.current_schemas(true)::pg_catalog.text")
# Otherwise a temporary table, or a user's overload of a built-in function, could answer in the catalogue's place.
ONLY_THE_CATALOGUE = Prepared("SELECT pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true)")


class CatalogueReader:
    """`schemas` is the search path at its making, as an array. Its settings end with the transaction or savepoint."""

    def __init__(self, session: PostgresSession) -> None:
        self._session = session
        self.schemas: str = session.value(_SCHEMAS)
        # What AMBIENT gave, by its parameters.
        self.ambient: dict[tuple[str, str], list[Row]] = {}

    def rows(self, *lookups: Command) -> list[list[Row]]:
        session = self._session
        first = (ONLY_THE_CATALOGUE, session.limits(), PLAN_ONCE)
        return [session.load(result) for result in session.send(*first, *lookups)[len(first) :]]


# Takes names, those of them that are written, and the search path. Then whether to look in every schema,
# whether rows are removed, whether tables are truncated, and whether they are being defined.
# A foreign key is found through its triggers, since no index leads to it from the table that it refers to.
RELATIONS = Prepared("""
WITH RECURSIVE reached(oid, is_written) AS (
  SELECT oid, relname = ANY($2::name[]) FROM pg_class
  WHERE relname = ANY($1::name[]) AND relkind IN ('r', 'p', 'v', 'f')
    AND ($4::bool OR relnamespace IN (SELECT oid FROM pg_namespace WHERE nspname = ANY($1::name[] || $3::name[])))
  UNION
  SELECT next.oid, is_written FROM reached, LATERAL (
    SELECT inhrelid FROM pg_inherits WHERE inhparent = reached.oid
    UNION ALL
    SELECT conrelid FROM pg_constraint WHERE $5::bool AND is_written AND confrelid = reached.oid
      AND oid = ANY(ARRAY(SELECT tgconstraint FROM pg_trigger WHERE tgrelid = reached.oid))
      AND ($6::bool OR confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))) AS next(oid))
SELECT c.oid, is_written, c.relname, c.relkind::text,
  c.relname <> 'pg_subscription' OR has_table_privilege(c.oid, 'SELECT'),
  CASE WHEN c.relkind = 'v' AND c.oid >= 16384 THEN pg_get_viewdef(c.oid) END,
  ARRAY(
    SELECT pg_get_expr(conbin, conrelid) FROM pg_constraint WHERE conrelid = c.oid AND conbin IS NOT NULL
    UNION ALL SELECT concat_ws(' ', pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
      FROM pg_policy WHERE polrelid = c.oid AND (c.relrowsecurity OR $7::bool)
    UNION ALL SELECT pg_get_statisticsobjdef(oid) FROM pg_statistic_ext WHERE stxrelid = c.oid AND stxexprs IS NOT NULL
    UNION ALL SELECT pg_get_indexdef(indexrelid) FROM pg_index
      WHERE indrelid = c.oid AND (indexprs IS NOT NULL OR indpred IS NOT NULL)
    UNION ALL SELECT pg_get_partkeydef(c.oid) WHERE c.relkind = 'p'
    UNION ALL SELECT pg_get_expr(adbin, adrelid)
      FROM pg_attrdef JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum
      WHERE adrelid = c.oid AND (is_written OR $7 OR attgenerated = 'v')
    UNION ALL SELECT 'nextval(*)' FROM pg_attribute WHERE is_written AND attrelid = c.oid AND attidentity <> ''
    UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger
      WHERE is_written AND tgrelid = c.oid AND NOT tgisinternal AND (tgenabled <> 'D' OR $7)),
  ARRAY(SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE is_written AND ev_class = c.oid AND ev_type <> '1'),
  ARRAY(SELECT ltrim(typname::text, '_') FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = c.oid AND atttypid >= 16384)
FROM reached, LATERAL (SELECT * FROM pg_class WHERE oid = reached.oid OFFSET 0) c
""")
# Takes each call's name, schema ('' for none) and number of arguments (-1 if unknown), then whether to look in
# every schema, and the search path. An overload that takes as many arguments counts, whatever their types.
FUNCTIONS = Prepared("""
SELECT call.number - 1, p.oid, p.proname, p.provolatile::text, l.lanname,
  CASE WHEN p.oid < 16384 THEN NULL
    WHEN p.prokind = 'a' THEN (
      SELECT string_agg(part::text || '(*)', ', ') FROM pg_aggregate,
        unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn]) part
      WHERE aggfnoid = p.oid AND part::oid <> 0)
    WHEN l.lanname IN ('sql', 'plpgsql') THEN coalesce(pg_get_function_sqlbody(p.oid), p.prosrc) END,
  CASE WHEN p.oid >= 16384 THEN pg_get_expr(p.proargdefaults, 0) END,
  CASE WHEN p.oid >= 16384 AND (l.lanname IN ('c', 'internal') AND p.prokind <> 'a'
      OR (SELECT rolsuper FROM pg_roles WHERE oid = p.proowner)) THEN (
    SELECT extname FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
    WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e') END,
  CASE WHEN l.lanname IN ('c', 'internal') THEN p.prosrc ELSE '' END,
  'internal'::regtype = ANY(p.proargtypes),
  coalesce(p.proconfig::text ~* 'standard_conforming_strings|transaction_read_only|track_counts', false),
  p.prosecdef OR coalesce(p.proconfig::text ~* 'search_path|role|session_authorization', false)
FROM unnest($1::name[], $2::name[], $3::int[]) WITH ORDINALITY AS call(name, schema, arguments, number),
  LATERAL (SELECT * FROM pg_proc WHERE proname = call.name OFFSET 0) p,
  LATERAL (SELECT lanname FROM pg_language WHERE oid = p.prolang OFFSET 0) l
WHERE CASE call.schema WHEN 'pg_temp' THEN p.pronamespace = pg_my_temp_schema()
    WHEN '' THEN $4::bool OR (SELECT nspname FROM pg_namespace WHERE oid = p.pronamespace) = ANY($5::name[])
    ELSE call.schema = (SELECT nspname FROM pg_namespace WHERE oid = p.pronamespace) END
  AND (call.arguments < 0 OR p.prokind <> 'f' OR p.prorettype IN ('trigger'::regtype, 'event_trigger'::regtype)
    OR call.arguments >= p.pronargs - p.pronargdefaults AND (call.arguments <= p.pronargs OR p.provariadic <> 0))
""")
# Takes names of functions, and names of relations.
BUILT_IN_NAMES = Prepared("""
SELECT proname FROM pg_proc WHERE proname = ANY($1::name[]) AND oid < 16384
UNION SELECT relname FROM pg_class WHERE relname = ANY($2::name[]) AND relnamespace = 'pg_catalog'::regnamespace
""")
# What runs with no name in the text. Takes whether the statement writes, and whether it defines.
# Each row has the operator's spelling and the types, one of which sets it off, and has neither if anything may.
# An extension's operators, casts and index support are believed where they are compiled, whatever their volatility.
AMBIENT = Prepared("""
WITH implied(catalogue, object, spelling, types, function, expression) AS (
  SELECT 'pg_operator'::regclass, oid, CASE WHEN oprname::text !~ '^(=|<>|[<>]=?|!?~~?\\*?)$' THEN oprname::text END,
    ARRAY[oprleft, oprright], oprcode::oid, NULL FROM pg_operator WHERE oid >= 16384
  UNION ALL SELECT 'pg_cast'::regclass, oid, NULL,
    ARRAY[CASE WHEN castsource >= 16384 THEN castsource ELSE casttarget END], castfunc, NULL
    FROM pg_cast WHERE oid >= 16384
  UNION ALL SELECT 'pg_opfamily'::regclass, amprocfamily, NULL, ARRAY[amproclefttype], amproc::oid, NULL
    FROM pg_amproc WHERE oid >= 16384
  UNION ALL SELECT 'pg_type'::regclass, rngtypid, NULL, ARRAY[rngtypid], rngsubdiff::oid, NULL
    FROM pg_range WHERE rngtypid >= 16384
  UNION ALL SELECT 'pg_type'::regclass, contypid, NULL, ARRAY[contypid], NULL, pg_get_expr(conbin, 0)
    FROM pg_constraint WHERE contypid >= 16384 AND conbin IS NOT NULL
  UNION ALL SELECT 'pg_type'::regclass, oid, NULL, ARRAY[oid], NULL, pg_get_expr(typdefaultbin, 0)
    FROM pg_type WHERE $1::bool AND oid >= 16384 AND typdefaultbin IS NOT NULL
  UNION ALL SELECT 'pg_event_trigger'::regclass, oid, NULL, NULL, evtfoid, NULL
    FROM pg_event_trigger WHERE $2::bool AND evtenabled <> 'D'),
coded AS MATERIALIZED (
  SELECT implied.*, p.prolang IN (12, 13) AS is_compiled, coalesce(p.proowner, (
    SELECT typowner FROM pg_type WHERE oid = object)) AS owner
  FROM implied LEFT JOIN LATERAL (
    SELECT provolatile, prolang, proowner FROM pg_proc WHERE oid = function OFFSET 0) p ON true
  WHERE expression IS NOT NULL OR p.provolatile = 'v' OR function >= 16384 AND p.prolang NOT IN (12, 13))
SELECT spelling,
  ARRAY(SELECT typname::text FROM pg_type WHERE is_packaged AND spelling IS NULL AND oid = ANY(types) AND oid >= 16384),
  coalesce(expression, function::regproc || '(*)')
FROM coded, LATERAL (
  SELECT types IS NOT NULL AND (SELECT rolsuper FROM pg_roles WHERE oid = owner)
    AND EXISTS (SELECT FROM pg_depend WHERE classid = catalogue AND objid = object AND deptype = 'e')
    AND (function IS NULL OR EXISTS (
      SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = function AND deptype = 'e'))
  OFFSET 0) AS extension(is_packaged)
WHERE NOT (is_packaged AND is_compiled IS TRUE)
""")
