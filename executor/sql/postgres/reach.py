"""All that a statement can set off, by the catalogue: views, policies, triggers, defaults and functions.

A function's declared volatility is only a hint, so its source is read wherever there is one. What has no source,
or builds its SQL at run time, is opaque. Overloads are not resolved: every function of a name counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from executor.model.rows import Row
from executor.sql.engine import Risk
from executor.sql.mentions import Mentions, scan
from executor.sql.postgres.session import Command, PostgresSession, Prepared, array
from executor.sql.server import CatalogueWalk, StatementReach

# Volatile, and yet they change nothing.
_HARMLESS = frozenset(
    """bernoulli clock_timestamp current_query currval gen_random_bytes gen_random_uuid gen_salt lastval
    moddatetime pg_blocking_pids pg_current_wal_flush_lsn pg_current_wal_insert_lsn pg_current_wal_lsn
    pg_database_size pg_indexes_size pg_is_in_recovery pg_is_wal_replay_paused pg_jit_available
    pg_last_wal_receive_lsn pg_last_wal_replay_lsn pg_last_xact_replay_timestamp pg_lock_status
    pg_partition_ancestors pg_partition_tree pg_relation_size pg_sequence_last_value
    pg_stat_statements pg_stat_statements_info pg_table_size pg_tablespace_size
    pg_total_relation_size pg_xact_status random random_normal array_sample array_shuffle
    suppress_redundant_updates_trigger system timeofday tsvector_update_trigger tsvector_update_trigger_column
    uuid_generate_v1 uuid_generate_v1mc uuid_generate_v4 uuidv4 uuidv7""".split()  # noqa: SIM905
)
# Not volatile, and yet they run SQL that is named in a string, take a transaction id, or read files.
_DECEPTIVE = (
    *("table_to_xml", "schema_to_xml", "database_to_xml", "crosstab", "connectby", "xpath_table"),
    *("txid_current", "pg_current_xact_id", "pg_config"),
)
_HOLD_CREDENTIALS = frozenset(
    {"pg_authid", "pg_shadow", "pg_user_mapping", "pg_user_mappings", "pg_subscription"}
    | {"pg_hba_file_rules", "pg_ident_file_mappings", "pg_file_settings", "user_mapping_options"}
)
_DEFINING = frozenset({"define", "truncate"})
# Statements in a function's body that do more than read and write rows.
_UNACCOUNTABLE = frozenset(
    """abort alter analyse analyze call checkpoint cluster comment commit copy create deallocate discard do drop
    explain grant import listen load lock notify prepare reassign refresh reindex reset revoke rollback security
    set truncate unlisten vacuum""".split()  # noqa: SIM905
)

# Takes names, then whether to look in every schema, and whether rows are removed, truncated, written or defined.
_RELATIONS = Prepared("""
WITH RECURSIVE reached(oid) AS (
  SELECT oid FROM pg_class WHERE relname = ANY($1::name[]) AND relkind IN ('r', 'p', 'v', 'f')
    AND ($2::bool OR relnamespace IN (
      SELECT oid FROM pg_namespace WHERE nspname = ANY($1::name[] || current_schemas(true))))
  UNION
  SELECT next.oid FROM reached, LATERAL (
    SELECT inhrelid FROM pg_inherits WHERE inhparent = reached.oid
    UNION ALL
    SELECT conrelid FROM pg_constraint WHERE $3::bool AND confrelid = reached.oid
      AND ($4::bool OR confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))) AS next(oid))
SELECT c.oid, c.relname, c.relkind::text, format('%s.%I', c.relnamespace::regnamespace, c.relname),
  has_table_privilege(c.oid, 'SELECT') AND NOT row_security_active(c.oid), c.relpages,
  ARRAY(SELECT pg_get_viewdef(c.oid) WHERE c.relkind = 'v' AND c.oid >= 16384),
  ARRAY(
    SELECT pg_get_expr(conbin, conrelid) FROM pg_constraint WHERE conrelid = c.oid AND conbin IS NOT NULL
    UNION ALL SELECT concat_ws(' ', pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
      FROM pg_policy WHERE polrelid = c.oid AND (c.relrowsecurity OR $6::bool)
    UNION ALL SELECT pg_get_statisticsobjdef(oid) FROM pg_statistic_ext WHERE stxrelid = c.oid AND stxexprs IS NOT NULL
    UNION ALL SELECT pg_get_indexdef(indexrelid) FROM pg_index
      WHERE indrelid = c.oid AND (indexprs IS NOT NULL OR indpred IS NOT NULL)
    UNION ALL SELECT pg_get_partkeydef(c.oid) WHERE c.relkind = 'p'
    UNION ALL SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE $5::bool AND adrelid = c.oid
    UNION ALL SELECT 'nextval()' FROM pg_attribute WHERE $5 AND attrelid = c.oid AND attidentity <> ''
    UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger
      WHERE $5 AND tgrelid = c.oid AND NOT tgisinternal AND (tgenabled <> 'D' OR $6)),
  ARRAY(SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE $5 AND ev_class = c.oid AND ev_type <> '1')
FROM pg_class c WHERE c.oid = ANY(ARRAY(SELECT oid FROM reached))
""")
_FUNCTIONS = Prepared("""
SELECT p.oid, p.proname, p.provolatile::text, l.lanname,
  CASE WHEN p.oid < 16384 THEN NULL
    WHEN p.prokind = 'a' THEN (
      SELECT concat_ws('() ', aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn, '')
      FROM pg_aggregate WHERE aggfnoid = p.oid)
    WHEN l.lanname IN ('sql', 'plpgsql') THEN coalesce(pg_get_function_sqlbody(p.oid), p.prosrc) END,
  CASE WHEN p.oid >= 16384 THEN pg_get_expr(p.proargdefaults, 0) END,
  p.oid < 16384 OR p.provolatile = 'i' AND (l.lanname = 'internal' OR EXISTS (
    SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e')),
  coalesce(p.proconfig::text ~* 'standard_conforming_strings|transaction_read_only', false)
FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
WHERE p.proname = ANY($1::name[] || $2::name[])
  AND (p.proname = ANY($1::name[]) OR p.pronargs >= 1 AND p.pronargs - p.pronargdefaults <= 1)
""")
# What runs with no name in the text. An operator comes with its spelling, unless a keyword can stand for it.
_AMBIENT = Prepared("""
WITH coded AS NOT MATERIALIZED (
  SELECT oid FROM pg_proc WHERE provolatile = 'v' OR oid >= 16384 AND prolang NOT IN (12, 13))
SELECT CASE WHEN oprname::text !~ '^(=|<>|[<>]=?|!?~~?\\*?)$' THEN oprname::text END, oprcode || '()'
  FROM pg_operator WHERE oid >= 16384 AND EXISTS (SELECT FROM coded WHERE oid = oprcode)
UNION ALL SELECT NULL, castfunc::regproc || '()'
  FROM pg_cast WHERE oid >= 16384 AND EXISTS (SELECT FROM coded WHERE oid = castfunc)
UNION ALL SELECT NULL, amproc || '()'
  FROM pg_amproc WHERE oid >= 16384 AND EXISTS (SELECT FROM coded WHERE oid = amproc)
UNION ALL SELECT NULL, pg_get_expr(conbin, 0)
  FROM pg_constraint WHERE contypid >= 16384 AND conbin IS NOT NULL
UNION ALL SELECT NULL, typdefault FROM pg_type WHERE $1::bool AND oid >= 16384 AND typdefaultbin IS NOT NULL
UNION ALL SELECT NULL, evtfoid::regproc || '()' FROM pg_event_trigger WHERE $2::bool AND evtenabled <> 'D'
""")


class ReachedTable(NamedTuple):
    name: str
    readable: bool
    pages: int


@dataclass(slots=True)
class PostgresReach(StatementReach):
    tables: dict[int, ReachedTable] = field(default_factory=dict)
    verbs: set[str] = field(default_factory=set)

    @property
    def removes_rows(self) -> bool:
        return bool(self.verbs - {"insert", "replace", "define"})


class _PostgresWalk(CatalogueWalk):
    def __init__(self, session: PostgresSession, limits: Sequence[Command], verbs: frozenset[str]) -> None:
        super().__init__()
        self._session = session
        self._limits = limits
        self._ambient: list[Row] = []
        self._verbs = verbs
        self.reach = PostgresReach(verbs=set(verbs))
        self._signs = ""
        # What the owner attached to tables and types runs with no say of the statement's author.
        self._attached: list[Mentions] = []

    def run(self, start: Mentions) -> PostgresReach:
        self._follow([start], named=True, anywhere=False)
        ambient = self._ambient
        while True:
            due = [entry for entry in ambient if entry[0] is None or entry[0] in self._signs]
            ambient = [entry for entry in ambient if entry not in due]
            texts, self._attached = [*self._attached, *(scan(text, "postgres") for _, text in due)], []
            if not texts:
                return self.reach
            self._follow(texts, named=False, anywhere=True)

    def _follow(self, texts: list[Mentions], named: bool, anywhere: bool) -> None:
        while texts:
            if any(text.murky for text in texts):
                self.reach.risks["use a name that cannot be read from the text"] = Risk.OPAQUE
            self._signs += " ".join(text.signs for text in texts)
            writing, defining = bool(self._verbs), bool(self._verbs & _DEFINING)
            modes = (anywhere, self.reach.removes_rows, "truncate" in self._verbs, writing, defining)
            names = array(set().union(*(text.names for text in texts)))
            calls = array(set().union(*(text.calls for text in texts)))
            attributes = array(set().union(*(text.attributes for text in texts)))
            lookups: list[Command] = [(_RELATIONS, names, *map(str, modes)), (_FUNCTIONS, calls, attributes)]
            if not anywhere:
                lookups.append((_AMBIENT, str(writing), str(defining)))
            results = self._session.send(*self._limits, *lookups)[len(self._limits) :]
            relations, functions, *ambient = map(self._session.load, results)
            self._ambient += ambient[0] if ambient else []
            texts = [
                text for row in relations if self._is_new("relation", row[0]) for text in self._relation(*row)
            ]
            texts += [
                text
                for row in functions
                if self._is_new("function", row[0])
                for text in self._function(named, *row[1:])
            ]
            # A function may have a search path of its own.
            anywhere = True

    def _relation(
        self,
        oid: int,
        name: str,
        kind: str,
        full_name: str,
        readable: bool,
        pages: int,
        queries: list[str],
        attached: list[str],
        rules: list[str],
    ) -> list[Mentions]:
        if kind == "f":
            self.reach.risks[f"use the foreign table {name}, which is outside the database"] = Risk.OPAQUE
        elif oid < 16384 and name in _HOLD_CREDENTIALS:
            self.reach.risks[f"use {name}, which holds credentials"] = Risk.OPAQUE
        elif kind == "r" and oid >= 16384:
            self.reach.tables[oid] = ReachedTable(full_name, readable, pages)
        self._attached += [scan(text or "", "postgres") for text in (*attached, *rules)]
        for rule in (scan(text, "postgres") for text in rules):
            self.reach.verbs |= rule.verbs
            if "notify" in rule.words or oid < 16384:
                self.reach.risks[f"set off a rule on {name}, which does more than write rows"] = Risk.OPAQUE
        return [scan(text or "", "postgres") for text in queries]

    def _function(
        self,
        named: bool,
        name: str,
        volatility: str,
        language: str,
        source: str | None,
        defaults: str | None,
        stock: bool,
        alters_reading: bool,
    ) -> list[Mentions]:
        risks = self.reach.risks
        if named and not stock:
            self.reach.custom.append(name)
        found = [scan(defaults, "postgres")] if defaults else []
        if source is not None:
            body = scan(source, "postgres")
            if alters_reading or "execute" in body.words or body.commands & _UNACCOUNTABLE:
                risks[f"run the function {name}, which does more than read and write rows"] = Risk.OPAQUE
            elif verbs := body.verbs - {"replace"}:
                self.reach.verbs |= verbs
                if named or not self._verbs:
                    risks[f"run the function {name}, which writes"] = Risk.WRITES
            return [body, *found]
        if name == "nextval":
            self.reach.advances_sequences = True
        elif stock and name.startswith("pg_sleep"):
            risks[f"run the function {name}, which waits"] = Risk.STALLS
        elif (
            (volatility == "v" and name not in _HARMLESS)
            or (name.startswith(_DECEPTIVE) and not name.endswith(("_if_assigned", "_snapshot")))
            or not (stock or language in ("c", "internal"))
        ):
            risks[f"run the function {name}, whose effects no rollback is known to take back"] = Risk.OPAQUE
        return found


def trace(
    session: PostgresSession, limits: Sequence[Command], mentions: Mentions, verbs: frozenset[str]
) -> PostgresReach:
    """`verbs` are the statement's own ways of writing: SQL's verbs, and "define" for other DDL.

    `limits` go before each look-up, and last as long as it does.
    """
    reach = _PostgresWalk(session, limits, verbs).run(mentions)
    # A write that was found on the way sets off more: triggers, defaults and cascades.
    while reach.verbs != verbs:
        verbs, risks = frozenset(reach.verbs), reach.risks
        reach = _PostgresWalk(session, limits, verbs).run(mentions)
        reach.risks |= risks
    return reach
