"""Whether something was stored later in a table or a column that the undo would drop. Nothing of them is copied."""

from executor.sql.postgres.migration.change import Change, Entry, conflict
from executor.sql.postgres.migration.contents import all_rows_of, digest, hash_of, row_text, rows_in, text_of
from executor.sql.postgres.migration.definition import Definition, Definitions, Kind, columns_by_table
from executor.sql.postgres.migration.settings import Author
from executor.sql.postgres.session import PostgresSession, array

_EMPTY = "0 0"
# Up to this many values are told apart, so that deleting some of their rows is no conflict.
_FEW_VALUES = 1000


def _table_digest(session: PostgresSession, table: str, columns: list[str]) -> str:
    return digest(session, row_text(columns), f"ONLY {table} t")


def _check_table(session: PostgresSession, entry: Entry) -> None:
    table = entry["table"]
    if not session.rows(f"SELECT FROM ONLY {table} LIMIT 1"):
        return
    if entry["digest"] == _EMPTY or _table_digest(session, table, entry["columns"]) != entry["digest"]:
        raise conflict(table, "has rows that were added or changed later")


def _latest_default(session: PostgresSession, author: Author, entry: Entry) -> str | None:
    """The value that the default gives now, or that its sequence gave last."""
    if entry["sequence"]:
        return session.value("SELECT pg_sequence_last_value($1::regclass)::text", entry["sequence"]) or "0"
    if not entry["default"]:
        return None
    (result,) = author.send(session, "SELECT " + text_of(f"({entry['default']})::{entry['type']}"))
    value: str | None = session.load(result)[0][0]
    return value


def _unexplained(entry: Entry, latest: str | None) -> tuple[str, ...]:
    """The rows whose value the default does not explain, and the values of that text's parameters."""
    column, type, first = f"t.{entry['column']}", entry["type"], entry["first"]
    known = [value for value in (*entry["known"], latest) if value is not None and not entry["sequence"]]
    explained, values = [f"{text_of(column)} = ANY($1::text[])"], [array(known)]
    if not entry["sequence"] and None in entry["known"]:
        explained.append(f"num_nulls({column}) = 1")
    if entry["sequence"]:
        explained.append(f"{column} > $2::bigint AND {column} <= $3::bigint")
    elif type.startswith(("timestamp", "date")) and not type.endswith(("]", "range")) and first and latest:
        # What now() gave for a row that was added since.
        explained.append(f"{column} BETWEEN $2::{type} AND $3::{type}")
    if "$2" in explained[-1]:
        values += [first, latest or first]
    return f"{entry['table']} t WHERE ({' OR '.join(explained)}) IS NOT TRUE", *values


def _new_column(
    session: PostgresSession, author: Author, column: Definition, sequence: str, is_uniform: bool
) -> Entry:
    """If `is_uniform`, the server gave every row one value without touching it, and no scan is needed."""
    facts = column.facts
    is_counted = bool(sequence) and facts["type"] in ("smallint", "integer", "bigint")
    entry = {
        "table": column.table,
        "column": facts["column"],
        "type": facts["type"],
        "digest": _EMPTY,
        "hashes": [],
    }
    entry["sequence"] = sequence if is_counted else ""
    entry["default"] = None if facts["volatile"] else facts["default"]
    entry["first"] = _latest_default(session, author, entry)
    entry["known"] = [] if facts["volatile"] else [entry["first"]]
    value = text_of(f"t.{facts['column']}")
    if is_uniform:
        entry["known"] += [each for (each,) in session.rows(f"SELECT {value} FROM {column.table} t LIMIT 1")]
        return entry
    source, *values = _unexplained(entry, entry["first"])
    entry["digest"] = digest(session, value, source, *values)
    if 0 < rows_in(entry["digest"]) <= _FEW_VALUES:
        entry["hashes"] = session.value(f"SELECT array_agg({hash_of(value)}) FROM {source}", *values)
    return entry


def note_additions(
    session: PostgresSession, change: Change, before: Definitions, after: Definitions
) -> dict[str, int]:
    """Add to the change what its new tables and columns hold. Returns the number of rows in each new table."""
    new, counts = change.new(), {}
    tables = {each.table: each for each in new if each.kind is Kind.TABLE}
    columns = [each for each in new if each.kind is Kind.COLUMN and each.create and each.table not in tables]
    if not (tables or columns):
        return {}
    sequences = {each.facts.get("column"): each.facts["sequence"] for each in new if "sequence" in each.facts}
    with all_rows_of(session, {*tables, *(each.table for each in columns)}):
        for table, own in tables.items():
            if own.facts["stores_rows"]:
                names = [each.facts["column"] for each in columns_by_table(new)[table]]
                found = _table_digest(session, table, names)
                change.new_tables.append({"table": table, "columns": names, "digest": found})
                counts[table] = rows_in(found)
        for each in columns:
            files = {side[f"TABLE {each.table}"].facts["file"] for side in (before, after)}
            is_uniform = len(files) == 1 and not each.facts["volatile"]
            change.new_columns.append(
                _new_column(session, change.author, each, sequences.get(each.name, ""), is_uniform)
            )
    return counts


def _check_column(session: PostgresSession, author: Author, entry: Entry) -> None:
    value = text_of(f"t.{entry['column']}")
    source, *values = _unexplained(entry, _latest_default(session, author, entry))
    if entry["digest"] != _EMPTY and not entry["hashes"]:
        is_as_left = digest(session, value, source, *values) in (entry["digest"], _EMPTY)
    else:
        left = f"SELECT unnest(${len(values) + 1}::bigint[])"
        stored = f"SELECT {hash_of(value)} FROM {source} LIMIT {len(entry['hashes']) + 1}"
        is_as_left = not session.rows(f"({stored}) EXCEPT ALL {left}", *values, array(entry["hashes"]))
    if not is_as_left:
        raise conflict(entry["table"], f"has values that were stored later in its column {entry['column']}")


def check_additions(session: PostgresSession, change: Change) -> None:
    with all_rows_of(session, {entry["table"] for entry in (*change.new_tables, *change.new_columns)}):
        for entry in change.new_tables:
            _check_table(session, entry)
        for entry in change.new_columns:
            _check_column(session, change.author, entry)
