"""Where the rows that a statement changes probably are, so that capture need not scan for them.

Rows are locked as they are found, no more strongly than the statement is about to, so nobody can change them
in between. A hint is never trusted: capture checks what it finds there against the server's counts.
"""

from collections.abc import Sequence
from typing import NamedTuple

from psycopg.pq.abc import PGresult

from executor.model.sql import StatementKind
from executor.sql.engine import Query
from executor.sql.mentions import scan, tokens
from executor.sql.postgres.relations import TableShape
from executor.sql.postgres.session import PostgresSession, Prepared, Streamed, array, quote
from executor.sql.rows import Rows

MOST_ROWS = 20_000
_FOR_UPDATE, _FOR_DELETE = "FOR NO KEY UPDATE", "FOR UPDATE"
_VERBS = ("update", "delete", "merge", "insert")
# Looking for the rows would run these a second time, with another result.
_UNREPEATABLE = frozenset({"nextval", "setval", "random", "tablesample", "pg_sleep"})
# Takes a table, whether its rows are deleted, and otherwise the names that the statement sets.
_CASCADES = Prepared("""
SELECT CASE WHEN relkind = 'r' THEN 'ONLY ' ELSE '' END || conrelid::regclass::text, $1::oid::regclass::text,
  string_agg(format('c.%I = p.%I', child.attname, parent.attname), ' AND '), $2::bool AND confdeltype = 'c',
  array_agg(child.attname::text)
FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid CROSS JOIN unnest(conkey, confkey) AS pair(child, parent)
  JOIN pg_attribute child ON child.attrelid = conrelid AND child.attnum = pair.child
  JOIN pg_attribute parent ON parent.attrelid = confrelid AND parent.attnum = pair.parent
WHERE confrelid = ANY(ARRAY(SELECT pg_partition_ancestors($1::oid)::oid) || $1::oid) AND conparentid = 0
  AND CASE WHEN $2::bool THEN confdeltype ELSE confupdtype END IN ('c', 'n', 'd')
  AND has_table_privilege(conrelid, 'SELECT') AND has_table_privilege(conrelid, 'UPDATE')
GROUP BY k.oid, relkind, conrelid, confdeltype HAVING $2::bool OR bool_or(parent.attname = ANY($3::name[]))
""")
_CAN_RETURN = Prepared("""
SELECT FROM pg_class WHERE oid = to_regclass($1) AND relkind IN ('r', 'p') AND NOT relhasrules
  AND has_table_privilege(oid, 'SELECT') AND NOT row_security_active(oid)
""")

# The places of rows, by table.
Hints = dict[int, list[bytes]]


class Selection(NamedTuple):
    """A query for the rows that a statement will change. `assigned` are the columns that an UPDATE sets."""

    text: str
    lock: str
    values: Sequence[object]
    assigned: frozenset[str]


class _Outline(NamedTuple):
    """What stands outside all brackets: the verb, and from there where each word first starts."""

    verb: str
    starts: dict[str, int]
    assigned: frozenset[str]


def _outline(text: str) -> _Outline:
    depth, verb, before, starts, assigned = 0, "", ("", ""), dict[str, int](), set[str]()
    for kind, word, end in tokens(text, "postgres"):
        if kind == "sign" and word in ("(", ")"):
            depth += 1 if word == "(" else -1
        elif not depth:
            if kind == "word" and before[1] not in ("distinct", ".") and (verb or word in _VERBS):
                verb = verb or word
                starts.setdefault(word, end - len(word))
            elif (kind, word) == ("sign", "=") and before[0] in ("set", ","):
                assigned.add(before[1])
            before = (before[1], word)
    return _Outline(verb, starts, frozenset(assigned))


def assigned_by(query: Query) -> frozenset[str]:
    """The columns that its own SET names."""
    return frozenset() if query.statement.kind is StatementKind.INSERT else _outline(query.text).assigned


def _alias(target: str) -> str:
    names = [name for kind, name, _ in tokens(target, "postgres") if kind in ("word", "quoted")]
    return quote(names[-1] if names else "")


def selection(query: Query) -> Selection | None:
    """`UPDATE x SET ... WHERE y` becomes `SELECT ... FROM x WHERE y`, and likewise DELETE and MERGE."""
    statement, text = query.statement, query.text
    if statement.command not in ("UPDATE", "DELETE", "MERGE", "WITH") or len(statement.writes) != 1:
        return None
    verb, starts, assigned = _outline(text)

    def after(word: str, *closers: str) -> str:
        if word not in starts:
            return ""
        ends = [starts[closer] for closer in closers if starts.get(closer, 0) > starts[word]]
        return text[starts[word] + len(word) : min(ends, default=None)] + "\n"

    condition = after("where", "returning")
    if verb == "update":
        target, others, lock = after("update", "set"), after("from", "where", "returning"), _FOR_UPDATE
    elif verb == "delete":
        target, others = after("from", "using", "where", "returning"), after("using", "where", "returning")
        lock = _FOR_DELETE
    elif verb == "merge":
        # Its WHEN clauses may leave a row alone.
        target, others, condition, lock = (
            after("into", "using"),
            after("using", "on"),
            after("on", "when"),
            "",
        )
    else:
        return None
    alias, opening = _alias(target), text[: starts[verb]]
    rest = f"FROM {target}{others and ', '}{others} WHERE {condition or 'true'}"
    if _UNREPEATABLE & scan(opening + rest, "postgres").names:
        return None
    # A parameter that only SET used would be left without a type.
    unused = [f"${n}" for n in range(1, len(query.values) + 1) if f"${n} " not in opening + rest]
    typed = "".join(f", {name}::text IS NULL" for name in unused)
    select = f"{opening} SELECT {alias}.tableoid, {alias}.ctid{typed} {rest}"
    return Selection(select, lock and f"{lock} OF {alias}", query.values, assigned)


def _note(result: PGresult, hints: Hints, first_column: int = 0) -> None:
    for row in range(result.ntuples):
        places = hints.setdefault(int(result.get_value(row, first_column) or 0), [])
        if len(places) <= MOST_ROWS:
            places.append(result.get_value(row, first_column + 1) or b"")


def _places(session: PostgresSession, text: str, values: Sequence[object]) -> Hints:
    hints: Hints = {}

    def receive(result: PGresult) -> bool:
        _note(result, hints)
        return True

    session.send(Streamed(text, values, receive))
    return hints


def locate(session: PostgresSession, selected: Selection, *, lock_all: bool) -> Hints:
    """Past MOST_ROWS a table is scanned anyway, so more are looked for only with `lock_all`."""
    limit = "" if lock_all else f"LIMIT {MOST_ROWS + 1}"
    found = _places(session, f"{selected.text} {limit} {selected.lock}", selected.values)
    hints = {oid: set(places) for oid, places in found.items()}
    deletes = selected.lock.startswith(_FOR_DELETE)
    due = [(oid, places, deletes, selected.assigned) for oid, places in found.items()]
    for oid, places, deletes, assigned in due:
        keys = session.look_up(_CASCADES, str(oid), str(deletes), array(assigned))
        for child, parent, pairs, deletes_child, columns in keys:
            join = f"""SELECT c.tableoid, c.ctid FROM {child} c JOIN ONLY {parent} p ON {pairs}
                WHERE p.ctid = ANY($1::text::tid[]) {limit} {_FOR_DELETE if deletes_child else _FOR_UPDATE} OF c"""
            for table, more in _places(session, join, [array(place.decode() for place in places)]).items():
                known = hints.setdefault(table, set())
                if len(known) <= MOST_ROWS and (fresh := [place for place in more if place not in known]):
                    known.update(fresh)
                    due.append((table, fresh, deletes_child, frozenset(columns)))
    return {oid: sorted(places) for oid, places in hints.items()}


def lock_by_key(session: PostgresSession, shape: TableShape, images: list[str]) -> Hints:
    """The rows that have the keys of these, which an earlier attempt wrote."""
    same = " AND ".join(f"t.{name} {equals} (k.r).{name}" for name, equals in shape.key.items())
    typed = f"SELECT image::{shape.name} AS r FROM pg_catalog.unnest($1::text::text[]) image OFFSET 0"
    text = f"""SELECT t.* FROM ({typed}) k,
        LATERAL (SELECT t.tableoid, t.ctid FROM ONLY {shape.name} t WHERE {same} {_FOR_UPDATE}) t"""
    return _places(session, text, [array(images)])


def lock_latest(session: PostgresSession, name: str, places: set[bytes]) -> None:
    """The versions that have taken the place of these rows."""
    latest = "SELECT currtid2($1, place) FROM pg_catalog.unnest($2::tid[]) place"
    text = f"SELECT FROM ONLY {name} t WHERE t.ctid = ANY(ARRAY({latest})) {_FOR_UPDATE}"
    session.send((text, name, array(place.decode() for place in places)))


def can_return_places(session: PostgresSession, query: Query, known: dict[str, bool]) -> bool:
    """Whether it is an INSERT to which RETURNING can be added with no other effect. `known` is a cache."""
    statement = query.statement
    if statement.command not in ("INSERT", "WITH") or len(statement.writes) != 1:
        return False
    if statement.command == "WITH" and _outline(query.text).verb != "insert":
        return False
    name = ".".join(map(quote, filter(None, statement.writes[0].table)))
    if name not in known:
        known[name] = bool(session.send((_CAN_RETURN, name))[0].ntuples)
    return known[name]


def returning_places(session: PostgresSession, query: Query, rows: Rows, hints: Hints) -> Streamed:
    """The INSERT, which also tells `hints` where its rows went."""
    returns = "returning" in query.text.lower() and "returning" in _outline(query.text).starts
    text = f"{query.text}\n{',' if returns else 'RETURNING'} tableoid, ctid"
    shown = session.streamed(query._replace(text=text), rows, to_the_end=True, hidden_columns=2)
    show = shown.receive

    def receive(result: PGresult) -> bool:
        _note(result, hints, result.nfields - 2)
        return show(result) if returns else True

    shown.receive = receive
    return shown
