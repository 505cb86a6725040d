"""A script as one action: what of it runs, and whether one transaction can hold it."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby, islice
from typing import NamedTuple

from executor.classify.sql import analyze_sql
from executor.model.effects import Classification, Effect, EffectKind
from executor.model.plan import Fact, Rule
from executor.model.sql import Statement, StatementKind
from executor.sql.engine import ROW_WRITES, Query

_CACHED_LENGTH = 10_000
_MOST_TOGETHER = 100
_SET_CONFIG = re.compile(
    r"select\s+(?:pg_catalog\.)?set_config\(\s*'([\w.]+)'\s*,\s*'([\w ,/+:$\"]*)'\s*,\s*(?:(true)|false)\s*\)",
    re.IGNORECASE | re.ASCII,
)
BEGIN, COMMIT, ROLLBACK = "BEGIN", "COMMIT", "ROLLBACK"
_ONE_TRANSACTION = (
    "A script is one transaction, all or nothing. It may start with BEGIN, and end with COMMIT or ROLLBACK. "
    "Send what follows in another call."
)


class RunnableScript(NamedTuple):
    """`statements` has no COMMIT or ROLLBACK, and a BEGIN only for the sake of its modes."""

    classification: Classification
    statements: tuple[Statement, ...]
    # Why the text could not be split into statements.
    error: str | None = None
    # What no policy and no approval can allow.
    forbidden: Fact | None = None
    # It is one statement, which no transaction can hold.
    alone: bool = False
    has_begin: bool = False
    # It has a BEGIN that it does not commit.
    opens: bool = False
    # A ROLLBACK at its end, or a COMMIT that it has no BEGIN for.
    ends_with: str = ""


def forbid(reason: str, advice: str, span: tuple[int, int]) -> Fact:
    return Fact(Effect(EffectKind.CONTROL, None, span, reason), Rule.PRIVILEGE, advice=advice)


def _is_bracket(statement: Statement) -> bool:
    return statement.kind is StatementKind.TRANSACTION and not statement.savepoint


def _commits_by_itself(statement: Statement) -> bool:
    return (statement.commits or statement.outside_transaction) and not statement.settings


def _with_set_config_as_set(statement: Statement) -> tuple[Statement, ...]:
    """Django and pg_dump change their settings with a query, which also returns the new value."""
    if not statement.calls or not (match := _SET_CONFIG.fullmatch(statement.text)):
        return (statement,)
    name, value, is_local = match.groups()
    literal = value if name.lower() == "search_path" and value.strip() else f"'{value}'"
    text = f"SET {'LOCAL' if is_local else ''} {name} TO {literal}; SELECT current_setting('{name}') AS set_config"
    parts = analyze_sql(text, "postgres").statements
    if len(parts) != 2 or not parts[0].settings:
        return (statement,)
    return tuple(part._replace(span=statement.span, effects=()) for part in parts)


def _read(text: str, dialect: str) -> RunnableScript:
    """BEGIN ... COMMIT says what is so anyway. Migration files may have several such pairs, which become one."""
    # Each engine pins its connection to this way of reading a backslash.
    script = analyze_sql(text, dialect, backslash_escapes=dialect == "mysql")
    if dialect == "postgres":
        script = script._replace(statements=tuple(chain(*map(_with_set_config_as_set, script.statements))))
    work = [statement for statement in script.statements if _is_bracket(statement) or not statement.settings]
    has_begin, opens, ends_with, forbidden = False, False, "", None
    for statement in work:
        command, is_last = statement.command, statement is work[-1]
        if not _is_bracket(statement):
            if len(work) > 1 and _commits_by_itself(statement):
                reason = f"run {command}, which cannot be part of a transaction"
                advice = "A script is all or nothing, so send this statement by itself."
                forbidden = forbidden or forbid(reason, advice, statement.span)
        elif command == BEGIN and not opens:
            has_begin = opens = True
        elif command == COMMIT and opens:
            opens = False
        elif is_last and command in (COMMIT, ROLLBACK) and (opens or not has_begin):
            ends_with = command
        else:
            reason = f"control the transaction with {command}"
            forbidden = forbidden or forbid(reason, _ONE_TRANSACTION, statement.span)
    if opens and (work[0].command != BEGIN or any(statement.command == COMMIT for statement in work)):
        reason = "commit some statements and not others"
        forbidden = forbidden or forbid(reason, _ONE_TRANSACTION, work[-1].span)
    statements = tuple(each for each in script.statements if each.settings or not _is_bracket(each))
    alone = any(map(_commits_by_itself, statements))
    return RunnableScript(
        script.classification, statements, script.error, forbidden, alone, has_begin, opens, ends_with
    )


_read_short = lru_cache(1024)(_read)
_read_long = lru_cache(1)(_read)


def read_script(text: str, dialect: str) -> RunnableScript:
    return (_read_short if len(text) < _CACHED_LENGTH else _read_long)(text, dialect)


def _only_adds_values(query: Query) -> bool:
    statement = query.statement
    if statement.kind is not StatementKind.INSERT or statement.reads:
        return False
    text = statement.text.lower()
    return all(call.pure for call in statement.calls) and "select" not in text and "returning" not in text


def in_batches(queries: Sequence[Query]) -> Iterator[list[Query]]:
    """What may be sent in one round trip. A batch of several returns no rows.

    Long scripts are mostly inserts, which go in batches. No other statement does, since a server that is
    interrupted between two may still run all that it was sent."""
    for are_quick, run in groupby(queries, _only_adds_values):
        while batch := list(islice(run, _MOST_TOGETHER if are_quick else 1)):
            yield batch


def defines(statement: Statement) -> bool:
    """Whether it may change what later statements mean."""
    return statement.kind is not StatementKind.READ and statement.kind not in ROW_WRITES


def in_steps(queries: Sequence[Query]) -> Iterator[list[Query]]:
    """Each definition by itself, and the runs of other statements between them."""
    for are_definitions, run in groupby(queries, lambda query: defines(query.statement)):
        if are_definitions:
            yield from ([query] for query in run)
        else:
            yield list(run)
