"""CREATE and DROP INDEX CONCURRENTLY, which no transaction can hold. The change is worked out before it is made."""

import json
import re
from contextlib import suppress

from executor.sql.engine import NotCaptured, Query, StatementFailed
from executor.sql.postgres.migration.catalogue import addresses_of, describe
from executor.sql.postgres.migration.change import Change
from executor.sql.postgres.migration.definition import Definition, Definitions, Kind, Target
from executor.sql.postgres.migration.deparsed import tokens_of
from executor.sql.postgres.migration.settings import Author
from executor.sql.postgres.migration.statements import Intent
from executor.sql.postgres.migration.trial import plan_undo
from executor.sql.postgres.session import PostgresSession, quote
from executor.sql.rows import Rows

_INVALID = "SELECT FROM pg_index WHERE indexrelid = to_regclass($1) AND NOT indisvalid"


def _on_empty_copy(session: PostgresSession, author: Author, text: str, table: Definition) -> Definition:
    """The index that the statement would make."""
    tokens, copy = tokens_of(text), f"pg_temp.{quote(table.root.name)}"
    word, start = tokens.keys.index("concurrently"), tokens.skip((tokens.find("on") or 0) + 1, "only")
    (word_start, word_end), (first, last) = tokens.spans[word], tokens.span(start, tokens.table(start)[1])
    with session.aside(f"CREATE TEMPORARY TABLE {copy} (LIKE {table.table})"):
        author.send(session, f"{text[:word_start]}{text[word_end:first]} {copy} {text[last:]}")
        seeds = addresses_of(session, [Target("pg_class", "pg_temp", table.root.name)])
        (index,) = (
            each for each in describe(session, seeds, False).definitions.values() if each.kind is Kind.INDEX
        )
    schema = json.dumps(table.facts["move"][1])[1:-1]
    index = Definition.from_json(
        json.loads(re.sub(r"\bpg_temp(_\d+)?\.", lambda _: f"{schema}.", json.dumps(index.to_json())))
    )
    index.root = table.root
    return index


def _created(session: PostgresSession, author: Author, query: Query, table: Definition) -> Change:
    index = _on_empty_copy(session, author, query.text, table)
    if not session.value("SELECT to_regclass($1)", index.name.removeprefix("INDEX ")):
        return Change(after={index.name: index})
    tokens = tokens_of(query.text)
    if tokens.keys[tokens.keys.index("concurrently") + 1] == "on":
        raise NotCaptured("undo could not tell which name the index will get: give it one")
    return Change()


def _dropped(before: Definitions, table: Definition, name: str) -> Change:
    for index in before.values():
        if index.kind is Kind.INDEX and index.facts["bare"] == name and index.root == table.root:
            if index.facts["marked"]:
                raise NotCaptured(f"{table} would no longer be clustered on {index}, or replicated by it")
            return Change(before={index.name: index})
    return Change()


def foresee_change(
    session: PostgresSession, query: Query, intent: Intent, author: Author, schemas: list[str]
) -> Change:
    seeds = addresses_of(session, intent.targets, schemas)
    before = describe(session, seeds, False).definitions
    table = next((each for each in before.values() if each.address in seeds and "move" in each.facts), None)
    if table is None:
        return Change()
    if table.kind is not Kind.TABLE or table.is_temporary:
        raise NotCaptured(f"undo does not cover an index that is made or dropped concurrently on {table}")
    if intent.creates:
        change = _created(session, author, query, table)
    else:
        change = _dropped(before, table, next(iter(intent.targets)).name)
    plan_undo(
        change,
        before,
        {name: each for name, each in before.items() if name not in change.before} | change.after,
    )
    change.author = author
    return change


def run_concurrently(session: PostgresSession, query: Query, rows: Rows, change: Change) -> None:
    """A build that fails leaves an invalid index, which slows every write and may refuse some."""
    try:
        session.run_alone(query, rows)
    except StatementFailed as failure:
        for name in (*change.after, *change.before):
            index = name.removeprefix("INDEX ")
            if name in change.after and session.rows(_INVALID, index):
                with suppress(StatementFailed):
                    session.run_alone(query._replace(text=f"DROP INDEX CONCURRENTLY {index}"), rows)
            if session.rows(_INVALID, index):
                message = f"{failure}\nThe index {index} was left invalid. Drop it, or run REINDEX on it."
                raise StatementFailed(message, failure.code) from None
        raise
