"""A script as one action: what of it runs, and whether one transaction can hold it."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice
from typing import NamedTuple

from executor.classify.sql import analyze_sql
from executor.model.effects import Classification, Effect, EffectKind
from executor.model.plan import Fact, Rule
from executor.model.sql import Statement, StatementKind
from executor.sql.engine import ROW_WRITES, Query

_CACHED_LENGTH = 10_000
_MOST_TOGETHER = 100
_ONE_TRANSACTION = (
    "Each action is one transaction, which is begun and ended for you. Send the statements as one script "
    "with no BEGIN, COMMIT or SAVEPOINT, and use a dry run in place of ROLLBACK."
)


class RunnableScript(NamedTuple):
    classification: Classification
    statements: tuple[Statement, ...]
    # Why the text could not be split into statements.
    error: str | None
    # What no policy and no approval can allow.
    forbidden: Fact | None
    # It is one statement, which no transaction can hold.
    alone: bool


def _unwrapped(statements: tuple[Statement, ...]) -> tuple[Statement, ...]:
    """BEGIN and COMMIT around a whole script say what is so anyway, unless BEGIN makes it read-only."""
    if len(statements) < 2 or (statements[0].command, statements[-1].command) != ("BEGIN", "COMMIT"):
        return statements
    inner = statements[1:-1]
    writes = any(statement.kind is not StatementKind.READ for statement in inner)
    return statements if writes and "only" in statements[0].text.lower() else inner


def _forbidden(statements: tuple[Statement, ...]) -> Fact | None:
    for statement in statements:
        if statement.kind is StatementKind.TRANSACTION:
            reason, advice = f"control the transaction with {statement.command}", _ONE_TRANSACTION
        elif len(statements) > 1 and (statement.commits or statement.outside_transaction):
            reason = f"run {statement.command}, which cannot be part of a transaction"
            advice = "A script is all or nothing, so send this statement by itself."
        else:
            continue
        return Fact(Effect(EffectKind.CONTROL, None, statement.span, reason), Rule.PRIVILEGE, advice=advice)
    return None


def _read(text: str, dialect: str) -> RunnableScript:
    # Each engine pins its connection to this way of reading a backslash.
    script = analyze_sql(text, dialect, backslash_escapes=dialect == "mysql")
    statements = _unwrapped(script.statements)
    alone = any(statement.commits or statement.outside_transaction for statement in statements)
    return RunnableScript(script.classification, statements, script.error, _forbidden(statements), alone)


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
