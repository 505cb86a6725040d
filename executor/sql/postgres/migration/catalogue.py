"""Describing some objects and what depends on them. Every query follows an index, so the rest costs nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

from psycopg.pq.abc import PGresult

from executor.sql.postgres.lookups import ONLY_THE_CATALOGUE
from executor.sql.postgres.migration.definition import Address, Definition, Definitions, Kind, Target
from executor.sql.postgres.migration.kinds import READERS, Row
from executor.sql.postgres.session import EXACT_TEXT, Command, PostgresSession, Prepared, array

# For each target, the objects that it stands for. A relation comes with its quoted name.
Found = dict[Target, dict[Address, str]]

_ROOTS = ("pg_class", "pg_type", "pg_proc", "pg_namespace", "pg_extension")
# The planner's statistics know nothing of what a migration has added to the catalogue.
_BY_INDEX = Prepared("""
SELECT set_config('plan_cache_mode', 'force_generic_plan', true), set_config('jit', 'off', true),
  set_config('enable_seqscan', 'off', true), set_config('enable_hashjoin', 'off', true),
  set_config('enable_mergejoin', 'off', true), set_config('enable_nestloop', 'on', true),
  set_config('enable_indexscan', 'on', true), set_config('quote_all_identifiers', 'off', true)
""")
# An index or a statistics object stands for its table.
_FIND = Prepared("""
SELECT place::int, CASE catalog WHEN 'pg_statistic_ext' THEN 'pg_class' ELSE catalog END, found.oid,
  CASE WHEN catalog IN ('pg_class', 'pg_statistic_ext') THEN found.oid::regclass::text ELSE '' END
FROM unnest($1::text[], $2::text[], $3::name[]) WITH ORDINALITY AS t(catalog, schema, name, place),
LATERAL (SELECT CASE schema WHEN 'pg_temp' THEN ARRAY[pg_my_temp_schema()] ELSE ARRAY(
  SELECT (SELECT oid FROM pg_namespace WHERE nspname = each)
  FROM unnest(CASE schema WHEN '' THEN $4::name[] ELSE ARRAY[schema::name] END) each) END OFFSET 0) AS path(schemas),
LATERAL (
  (SELECT coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = c.oid), c.oid) FROM pg_class c
   WHERE catalog = 'pg_class' AND relname = name AND relnamespace = ANY(schemas)
   ORDER BY array_position(schemas, relnamespace) LIMIT 1)
  UNION ALL SELECT oid FROM pg_type WHERE catalog = 'pg_type' AND typname = name AND typnamespace = ANY(schemas)
  UNION ALL SELECT oid FROM pg_proc WHERE catalog = 'pg_proc' AND proname = name AND pronamespace = ANY(schemas)
  UNION ALL SELECT stxrelid FROM pg_statistic_ext
    WHERE catalog = 'pg_statistic_ext' AND stxname = name AND stxnamespace = ANY(schemas)
  UNION ALL SELECT oid FROM pg_namespace WHERE catalog = 'pg_namespace' AND nspname = name
  UNION ALL SELECT oid FROM pg_extension WHERE catalog = 'pg_extension' AND extname = name) AS found(oid)
WHERE found.oid >= 16384 OR catalog = 'pg_namespace'
""")
_EXISTS = " ".join(
    f"WHEN '{name}' THEN EXISTS (SELECT FROM {name} WHERE oid = id OFFSET 0)" for name in _ROOTS
)
# An extension's members are not followed: they are described by its name and version.
_SCOPE = Prepared(f"""
WITH RECURSIVE scope(catalog, id) AS (
  SELECT catalog::regclass::oid, id FROM unnest($1::text[], $2::oid[]) AS seeds(catalog, id)
  WHERE CASE catalog {_EXISTS} END
  UNION SELECT next.* FROM scope, LATERAL (
    SELECT classid, objid FROM pg_depend WHERE refclassid = catalog AND refobjid = id
      AND (deptype IN ('a', 'i', 'P', 'S') OR $3::bool AND deptype = 'n')
      AND NOT EXISTS (SELECT FROM pg_depend e WHERE e.classid = pg_depend.classid AND e.objid = pg_depend.objid
                      AND e.deptype = 'e')
    UNION ALL SELECT refclassid, refobjid FROM pg_depend WHERE classid = catalog AND objid = id
      AND (deptype = 'i' OR deptype = 'a' AND classid = 'pg_attrdef'::regclass)
    UNION ALL SELECT catalog, inhrelid FROM pg_inherits WHERE catalog = 'pg_class'::regclass AND inhparent = id) next)
SELECT catalog::regclass::text, id, ARRAY(
    SELECT ARRAY[objsubid::text, refclassid::regclass::text, refobjid::text, refobjsubid::text, deptype::text]
    FROM pg_depend WHERE classid = catalog AND objid = id),
  ARRAY(SELECT ARRAY[objsubid::text, quote_literal(description), xmin::text] FROM pg_description
        WHERE objoid = id AND classoid = catalog),
  EXISTS (SELECT FROM pg_seclabel WHERE objoid = id AND classoid = catalog OFFSET 0),
  catalog = 'pg_class'::regclass AND EXISTS (
    SELECT FROM pg_index JOIN pg_class t ON t.oid = indrelid WHERE indexrelid = id AND relkind = 't' OFFSET 0)
FROM scope
""")
_OTHER = "SELECT pg_describe_object($1::regclass, $2::oid, 0)"


class Description(NamedTuple):
    definitions: Definitions
    # The relations, types, functions and schemas that it covers.
    roots: frozenset[Address]
    # How many rows of each catalogue it covers.
    rows: Counter[str]

    @property
    def lasting(self) -> Definitions:
        return {name: each for name, each in self.definitions.items() if not each.is_temporary}


class _Edge(NamedTuple):
    dependent: Address
    needed: Address
    type: str


NOTHING = Description({}, frozenset(), Counter())


def _inspect(session: PostgresSession, *commands: Command) -> list[PGresult]:
    """These leave no setting and no lock behind."""
    first = ("SAVEPOINT executor_look", ONLY_THE_CATALOGUE, _BY_INDEX)
    results = session.send(*first, *commands, "ROLLBACK TO executor_look", "RELEASE executor_look")
    return results[len(first) : -2]


def find(session: PostgresSession, targets: Iterable[Target], schemas: Sequence[str] = ()) -> Found:
    """A function's name stands for all of its overloads. `schemas` is the search path."""
    found: Found = {target: {} for target in targets}
    if listed := list(found):
        arrays = [array(part or "" for part in parts) for parts in zip(*listed, strict=True)]
        for place, catalog, oid, name in session.load(_inspect(session, (_FIND, *arrays, array(schemas)))[0]):
            found[listed[place - 1]][Address(catalog, oid)] = name
    return found


def addresses_of(
    session: PostgresSession, targets: Iterable[Target], schemas: Sequence[str] = ()
) -> set[Address]:
    return set[Address]().union(*find(session, targets, schemas).values())


def _named_rows(session: PostgresSession, result: PGresult) -> list[Row]:
    names = [(result.fname(at) or b"").decode() for at in range(result.nfields)]
    return [SimpleNamespace(**dict(zip(names, row, strict=True))) for row in session.load(result)]


def _read(session: PostgresSession, oids: dict[str, list[int]]) -> list[Definition]:
    readers = [(query, read, array(oids[name])) for name in oids for query, read in READERS.get(name, ())]
    results = _inspect(session, EXACT_TEXT, *((query, listed) for query, _, listed in readers))[1:]
    return [
        definition
        for (_, read, _), result in zip(readers, results, strict=True)
        for row in _named_rows(session, result)
        for definition in read(row)
    ]


class _Owners:
    """Which definition an address belongs to. An array type, say, belongs to that of its element."""

    def __init__(self, definitions: Iterable[Definition], edges: list[_Edge]) -> None:
        self.described = {each.address: each for each in definitions}
        self._within = {edge.dependent: edge.needed for edge in edges if edge.type == "i"}

    def of(self, address: Address) -> Definition | None:
        while address not in self.described:
            if address.column:
                address = address._replace(column=0)
            elif address in self._within:
                address = self._within[address]
            else:
                return None
        return self.described[address]


def _link(definitions: Definitions, owners: _Owners, edges: list[_Edge]) -> None:
    for edge in edges:
        dependent, needed = owners.of(edge.dependent), owners.of(edge.needed)
        if dependent is None or needed is None or dependent is needed:
            continue
        if dependent.kind is Kind.SEQUENCE and edge.needed.column:
            continue  # OWNED BY is a setting
        if dependent.kind is Kind.ATTRIBUTE:
            dependent = definitions[dependent.needs[0]]
        if edge.type == "i" and dependent.kind is Kind.COLUMN:
            dependent.obstacle = "it is part of a partition key"
        if dependent is not needed and needed.name not in dependent.needs:
            dependent.needs.append(needed.name)
    attributes = defaultdict(list)
    for each in definitions.values():
        if each.kind is Kind.ATTRIBUTE and each.address.column:
            attributes[each.needs[0]].append(f"{each.facts['column']} {each.facts['declared']}")
        elif each.kind in (Kind.COLUMN, Kind.GENERATED) and not each.create:
            parents = definitions[f"TABLE {each.table}"].facts["parents"]
            inherited = (f"COLUMN {parent}.{each.facts['column']}" for parent in parents)
            each.needs += [name for name in inherited if name in definitions]
    for each in definitions.values():
        if each.kind is Kind.VIEW:
            each.facts["interface"] = attributes[each.name]
        elif each.kind is Kind.TYPE and not each.create:
            each.create = each.form = f"CREATE {each.name} AS ({', '.join(attributes[each.name])})"


def describe(session: PostgresSession, seeds: Iterable[Address], deep: bool) -> Description:
    """These objects with their parts. If `deep`, also all that a cascade could reach from them."""
    if not (seeds := list(seeds)):
        return NOTHING
    arrays = array(seed.catalog for seed in seeds), array(seed.oid for seed in seeds)
    scope = session.load(_inspect(session, (_SCOPE, *arrays, str(deep)))[0])
    oids, edges = defaultdict(list), []
    for catalog, oid, needs, *_ in scope:
        oids[catalog].append(oid)
        for column, to_catalog, to_oid, to_column, type in needs:
            edges.append(
                _Edge(
                    Address(catalog, oid, int(column)), Address(to_catalog, int(to_oid), int(to_column)), type
                )
            )
    definitions = {each.name: each for each in _read(session, oids)}
    owners = _Owners(definitions.values(), edges)
    for each in definitions.values():
        each.set("comment", f"COMMENT ON {each.name} IS NULL")
    rows = Counter({catalog: len(each) for catalog, each in oids.items()})
    rows["pg_enum"] = sum(each.address.catalog == "pg_enum" for each in definitions.values())
    for catalog, oid, _, comments, has_label, is_toast in scope:
        address = Address(catalog, oid)
        if (owner := owners.of(address)) is None and not is_toast:
            name = f"THE {session.value(_OTHER, catalog, str(oid))}"
            owner = Definition(Kind.OTHER, name, Target("", None, name), address=address)
            owner.obstacle = "undo does not know objects of its kind"
            definitions[name] = owners.described[address] = owner
        for column, comment, writer in comments:
            if commented := owners.described.get(address._replace(column=int(column))):
                commented.set("comment", f"COMMENT ON {commented.name} IS {comment}")
                commented.writers += (writer,)
                rows["pg_description"] += 1
            elif owner:
                owner.obstacle = "an internal part of it has a comment"
        if owner and has_label:
            owner.obstacle = "it has a security label"
    _link(definitions, owners, edges)
    roots = frozenset(Address(name, oid) for name in _ROOTS for oid in oids.get(name, ()))
    return Description(definitions, roots, rows)
