"""The values that dropping or retyping a column destroys: which they are, and how they get back into their rows.

Only what a cast could not bring back is recorded, each value beside its row's key. Values go back in by a rewrite of
the table, which fires no trigger and checks no old constraint.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from executor.sql.engine import NotCaptured, StatementFailed
from executor.sql.postgres.migration.change import Entry, conflict
from executor.sql.postgres.migration.contents import (
    Chunks,
    afterwards,
    hash_of,
    row_text,
    scratch_name,
    stage,
    temporary,
    text_of,
)
from executor.sql.postgres.migration.definition import Definition, Definitions
from executor.sql.postgres.session import PostgresSession

_INTEGERS = ["smallint", "integer", "bigint"]
_TEXTS = ("character varying", "text")
_IN_ORDER = "row_number() OVER (ORDER BY t.tableoid, t.ctid)"
# A bad value, a violated constraint of a domain, or no such cast.
_DOES_NOT_CONVERT = ("22", "23", "42846")


def widens(old: str, new: str) -> bool:
    """Whether every value of one type is the same value in the other. Both are as `format_type` writes them."""
    (old_base, old_size), (new_base, new_size) = (
        (re.sub(r"\(.*\)", "", name), [int(number) for number in re.findall(r"(?<=[(,])-?\d+", name)])
        for name in (old, new)
    )
    if old in _INTEGERS and new in _INTEGERS:
        return _INTEGERS.index(old) <= _INTEGERS.index(new)
    if (old_base in _TEXTS and new_base in _TEXTS) or old_base == new_base == "numeric":
        return not new_size or (
            bool(old_size) and old_size[0] <= new_size[0] and old_size[1:] == new_size[1:]
        )
    return old == new


def _attempt(session: PostgresSession, statement: str) -> bool:
    """False, and nothing is done, if some value does not convert."""
    try:
        session.send("SAVEPOINT executor_cast", statement, "RELEASE executor_cast")
    except StatementFailed as failure:
        if not failure.code.startswith(_DOES_NOT_CONVERT):
            raise
        session.send("ROLLBACK TO executor_cast", "RELEASE executor_cast")
        return False
    return True


def has_casts(session: PostgresSession, old: str, new: str) -> bool:
    return _attempt(session, f"SELECT NULL::{new}::{old}::{new} WHERE false")


def _converted(value: str, type: str, by_cast: bool) -> str:
    return f"{value}::{type}" if by_cast else f"{text_of(value)}::{type}"


class OldValues(NamedTuple):
    """A temporary copy of some columns, in the order of the rows, which no ALTER TABLE changes."""

    name: str
    columns: list[Definition]
    # Columns that the statement should leave alone. They prove that the rows are still in order.
    witnesses: list[str]


def keep_old_values(session: PostgresSession, columns: list[Definition], witnesses: list[str]) -> OldValues:
    name = f"pg_temp.{scratch_name()}"
    values = ", ".join(
        f"{text_of('t.' + each.facts['column'])} AS old{at}" for at, each in enumerate(columns)
    )
    session.send(
        f"""CREATE TEMPORARY TABLE {name} ON COMMIT DROP AS
        SELECT {_IN_ORDER} AS n, {hash_of(row_text(witnesses))} AS witness, {values} FROM {columns[0].table} t"""
    )
    return OldValues(name, columns, witnesses)


def _key_text(entry: Entry) -> str:
    key = row_text(entry["key"])
    return key if entry["unique"] else f"""(encode(sha256(convert_to({key}, 'UTF8')), 'hex') COLLATE "C")"""


@contextmanager
def lost_values(session: PostgresSession, old: OldValues, entry: Entry) -> Iterator[tuple[str, int]]:
    """A temporary table of the values to record, if any, and the number of rows that lost something."""
    table, columns = entry["table"], entry["columns"][: entry["copied"]]
    selected, fields = [], []
    for at, column in enumerate(columns):
        value = f"t.{column['name']}" if column["new"] else "NULL"
        selected.append(f"{value} AS value{at}")
        fields += [f"old{at}", f"{text_of(f'value{at}')} AS new{at}"]
    paired = f"""{old.name} o FULL JOIN (SELECT {_IN_ORDER} AS n, {hash_of(row_text(old.witnesses))} AS witness,
        {_key_text(entry)} AS key, {", ".join(selected)} FROM {table} t) t USING (n)"""
    name = f"pg_temp.{scratch_name()}"
    for try_casts in (True, False):
        lost, needed = [], []
        for at, column in enumerate(columns):
            back = text_of(f"value{at}")
            if column["converts"] and try_casts:
                back = text_of(_converted(f"value{at}", column["old"], column["by_cast"]))
                there_and_back = text_of(
                    _converted(f"({back})::{column['old']}", column["new"], column["by_cast"])
                )
                needed.append(f"{there_and_back} IS DISTINCT FROM {text_of(f'value{at}')}")
            elif column["new"] or column["default"]:
                needed.append("true")
            lost.append(f"old{at} IS DISTINCT FROM {back}")
        judged = f"""SELECT key, {", ".join(fields)}, {" OR ".join(lost)} AS lost,
            {" OR ".join([*lost, *needed])} AS needed, o.witness IS DISTINCT FROM t.witness AS astray FROM {paired}"""
        # With no key, a changed row shows only against all of the rows.
        rows = f"SELECT * FROM ({judged}) t WHERE needed OR astray OR {not entry['unique']}"
        if _attempt(session, f"CREATE TEMPORARY TABLE {name} ON COMMIT DROP AS {rows}"):
            break
    totals = "count(*) FILTER (WHERE lost), bool_or(needed), bool_or(astray)"
    ((count, is_needed, astray),) = session.rows(f"SELECT {totals} FROM {name}")
    if astray:
        raise NotCaptured(f"the rows of {table} could not be matched with their earlier values")
    session.send(f"ALTER TABLE {name} DROP lost, DROP needed, DROP astray")
    yield name if is_needed else "", count
    session.send(f"DROP TABLE {name}")


def _matched(session: PostgresSession, entry: Entry, chunks: Chunks, stack: ExitStack) -> str:
    """A function from a row's place and a column's number to '' for NULL, or '=' and the value, if it is recorded."""
    table, columns = entry["table"], entry["columns"][: entry["copied"]]
    fields = ["key", *(f"{age}{at}" for at in range(len(columns)) for age in ("old", "new"))]
    saved = stack.enter_context(stage(session, chunks(entry["section"]), fields))
    current = [text_of(f"t.{each['name']}") if each["new"] else "NULL" for each in columns]
    values = ", ".join(
        f"CASE WHEN new{at} IS NOT DISTINCT FROM now{at} THEN coalesce('=' || old{at}, '') END"
        for at in range(len(columns))
    )
    rows = f"""SELECT t.tableoid AS part, t.ctid AS place, {_key_text(entry)} AS key,
        {", ".join(f"{value} AS now{at}" for at, value in enumerate(current))} FROM {table} t"""
    twin = "1" if entry["unique"] else "row_number() OVER (PARTITION BY key)"
    session.send(f"ANALYZE {saved}")
    work = stack.enter_context(
        temporary(
            session,
            f"""SELECT part, place, ARRAY[{values}] AS old FROM (SELECT *, {twin} AS twin FROM {saved}) s
            JOIN (SELECT *, {twin} AS twin FROM ({rows}) t) t USING (key, twin)""",
        )
    )
    if not entry["unique"]:
        found = f"(SELECT count(*) FROM {work})"
        if session.value(
            f"SELECT {found} < least((SELECT count(*) FROM {saved}), (SELECT count(*) FROM {table}))"
        ):
            raise conflict(
                table, "has no key, so rows that were changed later cannot be given their old values"
            )
    function = f"pg_temp.{scratch_name()}"
    session.send(
        f"CREATE INDEX ON {work} (place)",
        f"ANALYZE {work}",
        f"""CREATE FUNCTION {function}(oid, tid, int) RETURNS text STABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN (SELECT old[$3] FROM {work} WHERE place = $2 AND part = $1); END'""",
    )
    stack.enter_context(afterwards(session, f"DROP FUNCTION {function}"))
    return function


def check_key(entry: Entry, now: Definitions) -> None:
    """Rows are found by the text of their key, which another type may write differently."""
    for name, type in entry["key"].items():
        column = now.get(f"COLUMN {entry['table']}.{name}")
        if entry["section"][0] < entry["section"][1] and not (column and widens(type, column.facts["type"])):
            raise conflict(
                entry["table"], f"lost or changed its column {name} later, by which its rows were to be found"
            )


def old_values(
    session: PostgresSession, entry: Entry, chunks: Chunks, defaults: dict[str, str], stack: ExitStack
) -> dict[str, str]:
    """For each column, the expression of its old value. It holds until the table's rows next move."""
    table, (start, end) = entry["table"], entry["section"]
    function = _matched(session, entry, chunks, stack) if start < end else ""
    expressions = {}
    for at, column in enumerate(entry["columns"], 1):
        name, type = column["name"], column["old"]
        recorded = f"{function}(tableoid, ctid, {at})" if function else "NULL::text"
        default = defaults.get(f"COLUMN {table}.{name}", column["default"])
        otherwise = f"({default or 'NULL'})::{type}"
        if column["new"]:
            differs = f"num_nulls({name}) = 0"
            if column["converts"]:
                otherwise = _converted(name, type, column["by_cast"])
                again = _converted(otherwise, column["new"], column["by_cast"])
                differs = f"{text_of(again)} IS DISTINCT FROM {text_of(name)}"
            later = f"SELECT FROM {table} WHERE CASE WHEN {recorded} IS NULL THEN {differs} END LIMIT 1"
            try:
                is_inexact = bool(session.rows(later))
            except StatementFailed as failure:
                if not failure.code.startswith(_DOES_NOT_CONVERT):
                    raise
                is_inexact = True
            if is_inexact:
                raise conflict(
                    table, f"has later values in {name} that do not convert back to {type} exactly"
                )
        if function:
            # The server fails on IS NULL here if the table has partitions.
            otherwise = f"""CASE WHEN pg_catalog.num_nulls({recorded}) = 1 THEN {otherwise}
                ELSE pg_catalog.substr(nullif({recorded}, ''), 2)::{type} END"""
        if function or column["new"] or default:
            expressions[f"COLUMN {table}.{name}"] = otherwise
    return expressions
