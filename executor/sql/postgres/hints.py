"""Where the rows that a simple UPDATE or DELETE will change probably are, so that capture need not scan for them.

A hint is never trusted: capture checks what it finds there against the server's counts.
"""

from typing import Any

from psycopg.pq.abc import PGresult

from executor.sql.engine import Query, StatementFailed
from executor.sql.mentions import tokens
from executor.sql.postgres.session import PostgresSession, Prepared, Streamed, array

_MOST_ROWS = 20_000
_CASCADES = Prepared("""
SELECT conrelid, conrelid::regclass::text, confrelid::regclass::text, (
  SELECT string_agg(format('c.%I = p.%I', child.attname, parent.attname), ' AND ')
  FROM unnest(conkey, confkey) AS pair(child, parent)
    JOIN pg_attribute child ON child.attrelid = conrelid AND child.attnum = pair.child
    JOIN pg_attribute parent ON parent.attrelid = confrelid AND parent.attnum = pair.parent)
FROM pg_constraint WHERE confrelid = $1::oid AND confdeltype IN ('c', 'n', 'd') AND conrelid = ANY($2::oid[])
""")


def _selection(query: Query) -> str | None:
    """`UPDATE x SET ... WHERE y` and `DELETE FROM x WHERE y` become `SELECT ... FROM x WHERE y`."""
    depth, starts = 0, dict[str, int]()
    for kind, text, end in tokens(query.text, "postgres"):
        if kind == "sign" and text in ("(", ")"):
            depth += 1 if text == "(" else -1
        elif kind == "word" and not depth:
            starts.setdefault(text, end - len(text))
    verb = next(iter(starts), "")
    opening, closing = {"update": ("update", "set"), "delete": ("from", "where")}.get(verb, ("", ""))
    if (
        not {opening, closing, "where"} <= starts.keys()
        or ("from" if verb == "update" else "using") in starts
    ):
        return None
    target = query.text[starts[opening] + len(opening) : starts[closing]]
    condition = query.text[starts["where"] : starts.get("returning")]
    # A parameter that only SET used would be left without a type.
    unused = [f"${n}" for n in range(1, len(query.values) + 1) if f"${n} " not in condition]
    typed = "".join(f", {name}::text IS NULL" for name in unused)
    return f"SELECT tableoid, ctid{typed} FROM {target} {condition}\nLIMIT {_MOST_ROWS + 1}"


def _places(session: PostgresSession, text: str, values: list[object]) -> dict[int, list[bytes]]:
    rows: list[tuple[Any, Any]] = []

    def receive(result: PGresult) -> bool:
        rows.extend((result.get_value(row, 0), result.get_value(row, 1)) for row in range(result.ntuples))
        return True

    session.send(Streamed(text, values, receive))
    places: dict[int, list[bytes]] = {}
    for oid, place in rows if len(rows) <= _MOST_ROWS else ():
        places.setdefault(int(oid), []).append(place)
    return places


def locate(session: PostgresSession, query: Query, watched: list[int]) -> dict[int, list[bytes]]:
    """Call inside a read-only transaction."""
    if (selection := _selection(query)) is None:
        return {}
    try:
        hints = _places(session, selection, list(query.values))
        parents = list(hints) if query.statement.command == "DELETE" else []
        for parent in parents:
            for oid, child, name, pairs in session.rows(_CASCADES, str(parent), array(watched)):
                if oid not in hints:
                    join = f"SELECT c.tableoid, c.ctid FROM ONLY {child} c JOIN ONLY {name} p ON {pairs}"
                    places = array(place.decode() for place in hints[parent])
                    found = _places(
                        session, f"{join} WHERE p.ctid = ANY($1::tid[]) LIMIT {_MOST_ROWS + 1}", [places]
                    )
                    hints |= found
                    parents += found
    except StatementFailed:
        return {}
    return hints
