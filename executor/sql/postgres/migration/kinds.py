"""From a row of the catalogue to the definitions of the objects in it."""

from collections.abc import Callable, Iterator
from typing import Any

from executor.sql.postgres.migration import queries
from executor.sql.postgres.migration.definition import Address, Definition, Kind, Setting, Target
from executor.sql.postgres.migration.deparsed import faithful

# A row of one of the queries, with its columns as attributes.
Row = Any
_STORAGE = {"p": "PLAIN", "e": "EXTERNAL", "m": "MAIN", "x": "EXTENDED"}
_COMPRESSION = {"": "DEFAULT", "p": "pglz", "l": "lz4"}
_ENABLED = {"O": "ENABLE", "D": "DISABLE", "R": "ENABLE REPLICA", "A": "ENABLE ALWAYS"}
_RELATIONS = {"r": "TABLE", "p": "TABLE", "v": "VIEW", "m": "MATERIALIZED VIEW", "c": "TYPE"}


def _qualified(row: Row) -> str:
    return f"{row.schema}.{row.short}"


def _begin(row: Row, kind: Kind, name: str, catalog: str, root: str = "pg_class") -> Definition:
    target = Target(root, row.bare_schema, row.bare)
    made = Definition(kind, name, target, address=Address(catalog, row.oid))
    made.writers = tuple(filter(None, row.writers))
    made.facts["root"] = ["" if root in ("pg_namespace", "pg_extension") else row.schema, row.short]
    if not row.owned:
        made.obstacle, made.facts["owned"] = f"it belongs to the role {row.owner}", False
    if getattr(row, "relkind", "") in ("r", "p"):
        made.facts["table"] = _qualified(row)
    elif getattr(row, "relkind", "") in ("v", "m"):
        made.facts["view"] = _qualified(row)
    return made


def _made_by(made: Definition, create: str, drop: str) -> None:
    made.form, made.create, made.drop = create, faithful(create), drop


def _renamed_by(made: Definition, statement: str, short: str) -> None:
    made.facts["rename"] = [f"{statement} TO", short]


def _grants(made: Definition, row: Row, on: str, column: str = "") -> None:
    held: dict[tuple[str, str], list[str]] = {}
    for grantee, privilege, grantable, by_owner in row.grants:
        option = " WITH GRANT OPTION" if grantable == "true" else ""
        held.setdefault((grantee, option), []).append(privilege + column)
        if by_owner != "true":
            made.obstacle = "a role other than its owner has granted privileges on it"
    grants = [f"GRANT {', '.join(each)} ON {on} TO {to}{option}" for (to, option), each in held.items()]
    revokes = [f"REVOKE ALL{column} ON {on} FROM {to}" for to in dict.fromkeys(to for to, _ in held)]
    made.settings["privileges"] = Setting(grants, revokes)


def _options(made: Definition, alter: str, options: list[list[str]]) -> None:
    made.settings["options"] = Setting(
        [f"{alter} SET ({name} = {value})" for name, value in options],
        [f"{alter} RESET ({name})" for name, _ in options],
    )


def _standalone(made: Definition, row: Row, granted_on: str) -> None:
    """What a table, view, sequence, type and function all have."""
    made.set("owner", f"ALTER {made.name} OWNER TO {row.owner}")
    _grants(made, row, granted_on)
    _renamed_by(made, f"ALTER {made.name} RENAME", row.short)
    made.facts["move"] = [f"ALTER {made.name} SET SCHEMA", row.schema]


def _table(made: Definition, row: Row) -> None:
    alter = f"ALTER TABLE ONLY {made.table}"
    made.create = f"CREATE {'UNLOGGED ' if row.persistence == 'u' else ''}{made.name}"
    tail = f" PARTITION BY {row.partition_key}" if row.partition_key else f" USING {row.method}"
    if row.bound:
        made.facts["partition"] = f"PARTITION OF {row.parents[0]} {row.bound}"
    made.form = f"{row.parents} {row.bound} {row.typed}{tail}"
    made.facts |= {"tail": tail, "key": row.key, "file": row.relfilenode, "columns_used": row.relnatts}
    made.facts |= {"parents": row.parents, "stores_rows": row.relkind == "r"}
    made.facts["inherited_from"] = row.has_children and not row.partition_key
    made.facts["in_hierarchy"] = bool(row.parents or row.has_children or row.partition_key)
    made.facts["borrows_columns"] = bool(row.typed or (row.parents and not row.bound))
    if row.typed or (row.parents and not row.bound) or row.unlike_parent:
        made.obstacle = "it takes its columns from a type or another table"
    if row.relkind == "r":
        made.set("persistence", f"{alter} SET {'UNLOGGED' if row.persistence == 'u' else 'LOGGED'}")
    made.set("row security", f"{alter} {'ENABLE' if row.relrowsecurity else 'DISABLE'} ROW LEVEL SECURITY")
    made.set("forced security", f"{alter} {'' if row.relforcerowsecurity else 'NO '}FORCE ROW LEVEL SECURITY")
    replica = {"d": "DEFAULT", "f": "FULL"}.get(row.replica, "NOTHING")
    replica = f"USING INDEX {row.replica_index}" if row.replica_index else replica
    made.set("replica identity", f"{alter} REPLICA IDENTITY {replica}")


def relation(row: Row) -> Iterator[Definition]:
    kind = {"v": Kind.VIEW, "m": Kind.MATERIALIZED_VIEW}.get(row.relkind, Kind.TABLE)
    made = _begin(row, kind, f"{_RELATIONS[row.relkind]} {_qualified(row)}", "pg_class")
    made.drop = f"DROP {made.name}"
    _standalone(made, row, _qualified(row))
    _options(made, f"ALTER {made.name}", row.options + row.toast_options)
    if kind is Kind.TABLE:
        _table(made, row)
    else:
        made.form = row.query
        made.facts["query"] = query = faithful(row.query.rstrip(";"))
        made.create = f"CREATE {made.name} AS {query}"
        if kind is Kind.VIEW:
            made.facts["replace"] = f"CREATE OR REPLACE {made.name} AS {query}"
        else:
            made.facts["filled"] = row.relispopulated
            made.create += "" if row.relispopulated else " WITH NO DATA"
    if kind is not Kind.VIEW:
        made.set("tablespace", f"ALTER {made.name} SET TABLESPACE {row.tablespace or 'pg_default'}")
        cluster = f"CLUSTER ON {row.clustered}" if row.clustered else "SET WITHOUT CLUSTER"
        made.set("cluster", f"ALTER {made.name} {cluster}")
    yield made


def _column_parts(row: Row, column: Definition, alter: str) -> Iterator[Definition]:
    of_column = f"{_qualified(row)}.{row.column}"
    if row.expression and not row.generated:
        made = _begin(row, Kind.DEFAULT, f"DEFAULT of {of_column}", "pg_attrdef")
        made.address, made.writers = Address("pg_attrdef", row.default_oid), (row.default_writer,)
        only = f"ALTER TABLE ONLY {_qualified(row)} ALTER COLUMN {row.column}"
        _made_by(made, f"{only} SET DEFAULT {row.expression}", f"{only} DROP DEFAULT")
        yield made
    if row.attnotnull and not row.named_not_null:
        made = _begin(row, Kind.NOT_NULL, f"NOT-NULL constraint of {of_column}", "")
        made.needs, made.facts["column"] = [column.name], column.name
        if not row.parent_not_null:
            _made_by(made, f"{alter} SET NOT NULL", f"{alter} DROP NOT NULL")
        yield made


def column(row: Row) -> Iterator[Definition]:
    noun, owner = _RELATIONS[row.relkind], _qualified(row)
    kind = Kind.ATTRIBUTE if noun != "TABLE" else Kind.GENERATED if row.generated else Kind.COLUMN
    made = _begin(
        row, kind, f"COLUMN {owner}.{row.column}", "pg_class", "pg_type" if noun == "TYPE" else "pg_class"
    )
    made.address, made.needs = Address("pg_class", row.oid, row.attnum), [f"{noun} {owner}"]
    declared = row.type + row.collation
    if row.generated:
        declared += (
            f" GENERATED ALWAYS AS ({row.expression}) {'STORED' if row.generated == 's' else 'VIRTUAL'}"
        )
        made.writers += (row.default_writer,)
    made.form = f"{declared} {row.attinhcount}"
    made.facts |= {
        "column": row.column,
        "number": row.attnum,
        "type": row.type,
        "declared": faithful(declared),
    }
    made.facts |= {
        "default": row.expression or row.domain_default,
        "volatile": row.volatile,
        "bare": row.attname,
    }
    if not row.attinhcount:
        word = "ATTRIBUTE" if noun == "TYPE" else "COLUMN"
        _renamed_by(made, f"ALTER {noun} {owner} RENAME {word} {row.column}", row.column)
    if noun == "TABLE" and not row.attinhcount:
        made.create = f"ALTER TABLE {owner} ADD COLUMN {row.column} {made.facts['declared']}"
        made.drop = f"ALTER TABLE {owner} DROP COLUMN {row.column}"
    if noun != "TYPE":
        _grants(made, row, owner, f" ({row.column})")
    alter = f"ALTER TABLE {owner} ALTER COLUMN {row.column}"
    if noun in ("TABLE", "MATERIALIZED VIEW"):
        made.set("statistics", f"{alter} SET STATISTICS {row.statistics}")
        made.set("storage", f"{alter} SET STORAGE {_STORAGE[row.storage]}")
        made.set("compression", f"{alter} SET COMPRESSION {_COMPRESSION[row.compression]}")
        _options(made, alter, row.options)
    yield made
    yield from _column_parts(row, made, alter)


def index(row: Row) -> Iterator[Definition]:
    made = _begin(row, Kind.INDEX, f"INDEX {row.schema}.{row.index}", "pg_class")
    made.facts |= {"bare": row.relname, "marked": row.marked}
    if not row.of_key:
        _renamed_by(made, f"ALTER {made.name} RENAME", row.index)
    if not (row.of_key or row.inherited):
        text = row.text.replace(" ON ONLY ", " ON ", 1) if row.partitioned else row.text
        made.create, made.drop = faithful(text), f"DROP {made.name}"
    made.form = f"{row.text} {row.inherited} {row.of_key} {row.has_statistics}"
    if not row.indisvalid or row.has_statistics:
        made.obstacle = "it is not valid, or has a statistics target"
    _options(made, f"ALTER {made.name}", row.options)
    made.set("tablespace", f"ALTER {made.name} SET TABLESPACE {row.tablespace or 'pg_default'}")
    yield made


def sequence(row: Row) -> Iterator[Definition]:
    name = _qualified(row)
    made = _begin(row, Kind.IDENTITY if row.identity else Kind.SEQUENCE, f"SEQUENCE {name}", "pg_class")
    _standalone(made, row, made.name)
    made.facts |= {"sequence": name, "readable": row.readable, "ascending": row.seqincrement > 0}
    made.set("parameters", f"ALTER {made.name} AS {row.type} {row.parameters}")
    made.set("persistence", f"ALTER {made.name} SET {'UNLOGGED' if row.persistence == 'u' else 'LOGGED'}")
    if row.table:
        del made.facts["move"]
        made.facts["column"] = f"COLUMN {row.table}.{row.column}"
    if row.identity:
        del made.settings["owner"]
        made.root, made.facts["table"] = Target("pg_class", row.bare_schema, row.bare_table), row.table
        made.facts["root"] = [row.schema, row.short_table]
        alter = f"ALTER TABLE {row.table} ALTER COLUMN {row.column}"
        generated = f"GENERATED {'ALWAYS' if row.identity == 'a' else 'BY DEFAULT'}"
        made.create = f"{alter} ADD {generated} AS IDENTITY (SEQUENCE NAME {name} {row.parameters})"
        made.facts["parameters"] = f"AS {row.type} {row.parameters}"
        made.form, made.drop = alter, f"{alter} DROP IDENTITY"
        made.set("generated", f"{alter} SET {generated}")
    else:
        # Its table may have taken it along.
        made.create, made.drop = (
            f"CREATE {made.name} AS {row.type} {row.parameters}",
            f"DROP SEQUENCE IF EXISTS {name}",
        )
        made.set(
            "column", f"ALTER {made.name} OWNED BY {f'{row.table}.{row.column}' if row.table else 'NONE'}"
        )
    yield made


def constraint(row: Row) -> Iterator[Definition]:
    kind = {"f": Kind.FOREIGN_KEY, "n": Kind.NOT_NULL}.get(row.type, Kind.CONSTRAINT)
    made = _begin(row, kind, f"CONSTRAINT {row.part} ON {_qualified(row)}", "pg_constraint")
    alter = f"ALTER TABLE {_qualified(row)}"
    if not row.inherited:
        _made_by(made, f"{alter} ADD CONSTRAINT {row.part} {row.text}", f"{alter} DROP CONSTRAINT {row.part}")
    if not (row.inherited and row.type in "cn"):
        _renamed_by(made, f"{alter} RENAME CONSTRAINT {row.part}", row.part)
    made.form = f"{row.text} {row.inherited} {row.coninhcount} {row.disabled}"
    if row.disabled:
        made.obstacle = "its triggers are disabled"
    if row.partner:
        made.facts["partner"] = row.partner
    if kind is Kind.NOT_NULL:
        made.facts["column"] = f"COLUMN {_qualified(row)}.{row.column}"
    yield made


def domain_constraint(row: Row) -> Iterator[Definition]:
    domain = f"DOMAIN {_qualified(row)}"
    made = _begin(row, Kind.CONSTRAINT, f"CONSTRAINT {row.part} ON {domain}", "pg_constraint", "pg_type")
    made.needs, made.facts["of_domain"] = [f"TYPE {_qualified(row)}"], True
    alter = f"ALTER {domain}"
    _made_by(made, f"{alter} ADD CONSTRAINT {row.part} {row.text}", f"{alter} DROP CONSTRAINT {row.part}")
    _renamed_by(made, f"{alter} RENAME CONSTRAINT {row.part}", row.part)
    yield made


def _on_relation(row: Row, kind: Kind, catalog: str) -> Definition:
    made = _begin(row, kind, f"{kind.upper()} {row.part} ON {_qualified(row)}", catalog)
    if kind is Kind.POLICY:
        _made_by(made, f"CREATE {made.name} {row.text}", f"DROP {made.name}")
    else:
        made.set(
            "enabled", f"ALTER TABLE {_qualified(row)} {_ENABLED[row.enabled]} {kind.upper()} {row.part}"
        )
        made.form = row.text
        if row.inherited:
            return made
        _made_by(made, row.text, f"DROP {made.name}")
    _renamed_by(made, f"ALTER {made.name} RENAME", row.part)
    return made


def trigger(row: Row) -> Iterator[Definition]:
    yield _on_relation(row, Kind.TRIGGER, "pg_trigger")


def rule(row: Row) -> Iterator[Definition]:
    yield _on_relation(row, Kind.RULE, "pg_rewrite")


def policy(row: Row) -> Iterator[Definition]:
    yield _on_relation(row, Kind.POLICY, "pg_policy")


def statistics(row: Row) -> Iterator[Definition]:
    made = _begin(row, Kind.STATISTICS, f"STATISTICS {row.part}", "pg_statistic_ext")
    _made_by(made, row.text, f"DROP {made.name}")
    made.set("owner", f"ALTER {made.name} OWNER TO {row.own_owner}")
    made.set("statistics", f"ALTER {made.name} SET STATISTICS {row.statistics}")
    yield made


def data_type(row: Row) -> Iterator[Definition]:
    """A composite type gets its `create` once its attributes are known."""
    name = _qualified(row)
    made = _begin(row, Kind.ENUM if row.type == "e" else Kind.TYPE, f"TYPE {name}", "pg_type", "pg_type")
    made.drop = f"DROP {made.name}"
    _standalone(made, row, made.name)
    if row.type == "e":
        made.create = made.form = f"CREATE {made.name} AS ENUM ({', '.join(each[1] for each in row.labels)})"
        made.facts["schema"] = row.schema
    elif row.type == "d":
        made.create = made.form = f"CREATE DOMAIN {name} AS {row.base}"
        default = f"SET DEFAULT {row.expression}" if row.expression else "DROP DEFAULT"
        made.set("default", f"ALTER DOMAIN {name} {default}")
        made.settings["not null"] = Setting([], [])
        if row.not_null:
            alter = f"ALTER DOMAIN {name}"
            made.settings["not null"] = Setting([f"{alter} SET NOT NULL"], [f"{alter} DROP NOT NULL"])
    yield made
    for oid, label, writer in row.labels:
        value = Definition(Kind.ATTRIBUTE, f"VALUE {label} of {name}", made.root, needs=[made.name])
        value.facts["root"] = made.facts["root"]
        value.address, value.writers = Address("pg_enum", int(oid)), (writer,)
        _renamed_by(value, f"ALTER {made.name} RENAME VALUE {label}", label)
        yield value


def function(row: Row) -> Iterator[Definition]:
    name = f"{'PROCEDURE' if row.type == 'p' else 'FUNCTION'} {_qualified(row)}({row.arguments})"
    made = _begin(row, Kind.FUNCTION, name, "pg_proc", "pg_proc")
    # With no mode, a procedure's arguments would also match another's that are OUT.
    exactly = (
        f"PROCEDURE {_qualified(row)}(IN {row.arguments})" if row.type == "p" and row.arguments else name
    )
    _made_by(made, row.text, f"DROP {exactly}")
    _standalone(made, row, name)
    made.facts |= {"replace": made.create, "interface": row.interface}
    if not row.trusted:
        made.obstacle = "only a superuser may use its language"
    yield made


def schema(row: Row) -> Iterator[Definition]:
    made = _begin(row, Kind.SCHEMA, f"SCHEMA {row.short}", "pg_namespace", "pg_namespace")
    _made_by(made, f"CREATE {made.name}", f"DROP {made.name}")
    _standalone(made, row, made.name)
    del made.facts["move"]
    yield made


def extension(row: Row) -> Iterator[Definition]:
    made = _begin(row, Kind.EXTENSION, f"EXTENSION {row.short}", "pg_extension", "pg_extension")
    _made_by(made, f"CREATE {made.name} SCHEMA {row.schema} VERSION {row.version}", f"DROP {made.name}")
    made.facts["has_tables"] = row.has_tables
    yield made


# For each catalogue, the queries that describe its objects.
READERS: dict[str, list[tuple[str, Callable[[Row], Iterator[Definition]]]]] = {
    "pg_class": [
        (queries.RELATIONS, relation),
        (queries.COLUMNS, column),
        (queries.INDEXES, index),
        (queries.SEQUENCES, sequence),
    ],
    "pg_constraint": [(queries.CONSTRAINTS, constraint), (queries.DOMAIN_CONSTRAINTS, domain_constraint)],
    "pg_trigger": [(queries.TRIGGERS, trigger)],
    "pg_rewrite": [(queries.RULES, rule)],
    "pg_policy": [(queries.POLICIES, policy)],
    "pg_statistic_ext": [(queries.STATISTICS, statistics)],
    "pg_type": [(queries.TYPES, data_type)],
    "pg_proc": [(queries.FUNCTIONS, function)],
    "pg_namespace": [(queries.SCHEMAS, schema)],
    "pg_extension": [(queries.EXTENSIONS, extension)],
}
