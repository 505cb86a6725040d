"""From a text to its statements. Whatever the text holds, nothing here raises."""

import re

from executor.classify.sql.calls import find_attributes
from executor.classify.sql.commands import read_statement
from executor.classify.sql.dialects import MYSQL, POSTGRES, resolve_dialect
from executor.classify.sql.findings import Findings
from executor.classify.sql.lexer import lex
from executor.classify.sql.settings import harmless_settings
from executor.classify.sql.shape import is_operator
from executor.classify.sql.splitter import split
from executor.classify.sql.tokens import CODE_COMMENT, CONDITIONAL_COMMENT, PLACEHOLDER, Spans, SqlTokens
from executor.model.effects import Classification, Effect, EffectKind
from executor.model.errors import InputError
from executor.model.sql import Placeholder, Script, Statement, StatementKind

MAX_BYTES = 4 << 20
MAX_DEPTH = 100

_PLACEHOLDER_KEY = re.compile(r"[?$]([0-9]{1,9})|%\((\w+)\)s|[:@$#](.+)", re.DOTALL)
_MAY_SET = (StatementKind.SETTING, StatementKind.TRANSACTION)
_COMMENT_MARKS = (CODE_COMMENT, CONDITIONAL_COMMENT)


def analyze_sql(
    text: str,
    dialect: str = POSTGRES,
    *,
    backslash_escapes: bool | None = None,
    max_bytes: int = MAX_BYTES,
    max_depth: int = MAX_DEPTH,
) -> Script:
    """Splits `text` into statements, and says what each may do.

    `backslash_escapes` says whether the connection takes `\\'` for a quote inside a plain string. None means
    PostgreSQL's default, and for MySQL both: the classification then holds the effects of either reading.
    """
    if not isinstance(text, str):
        raise InputError(f"SQL must be text, not {type(text).__name__}")
    dialect = resolve_dialect(dialect)
    if error := _refusal(text, max_bytes):
        statements: list[Statement] = []
    else:
        backslash = dialect == MYSQL if backslash_escapes is None else backslash_escapes
        statements, error = _read_all(text, dialect, backslash, max_depth)
        if backslash_escapes is None and dialect == MYSQL and ("\\'" in text or '\\"' in text):
            return _script(text, statements, error, _read_all(text, dialect, False, max_depth)[0])
    return _script(text, statements, error, [])


def classify_sql(text: str, dialect: str = POSTGRES) -> Classification:
    """List what a SQL statement or script may do, without a database.

    `classify_sql("DELETE FROM t").effects` has one `delete`, whose target is the table. SQL that cannot be read
    gives an `unknown` effect. Triggers and views do not show in the text: `Database.plan` knows those too.

    `dialect` is "postgres", "mysql", "sqlite" or another that sqlglot knows. Any other raises an InputError.
    """
    return analyze_sql(text, dialect).classification


def _refusal(text: str, max_bytes: int) -> str | None:
    try:
        if len(text) > max_bytes or len(text.encode()) > max_bytes:
            return f"the text is longer than the limit of {max_bytes:,} bytes"
    except UnicodeEncodeError:
        return "the text is not valid Unicode"
    return "the text holds a NUL character" if "\0" in text else None


def _script(
    text: str, statements: list[Statement], error: str | None, other_reading: list[Statement]
) -> Script:
    effects = [effect for statement in statements for effect in statement.effects]
    if other_reading:
        known = {(effect.kind, effect.target) for effect in effects}
        others = (effect for statement in other_reading for effect in statement.effects)
        effects += [effect for effect in others if (effect.kind, effect.target) not in known]
    effects += _unpaired_transactions(statements)
    if error:
        effects.append(
            Effect(EffectKind.UNKNOWN, None, (0, len(text)), f"run SQL that could not be read: {error}")
        )
        return Script((), Classification(text, tuple(effects), error), error)
    first_error = next((statement.error for statement in statements if statement.error), None)
    return Script(tuple(statements), Classification(text, tuple(effects), first_error))


def _unpaired_transactions(statements: list[Statement]) -> list[Effect]:
    """BEGIN ... COMMIT leaves nothing behind. Either of them alone changes the connection."""
    effects = []
    begun = None
    for statement in statements:
        if statement.kind is not StatementKind.TRANSACTION:
            continue
        if statement.command == "BEGIN":
            begun = statement
        elif begun is None:
            effects.append(Effect(EffectKind.CHANGE, None, statement.span, "act on the open transaction"))
        elif statement.commits:
            begun = None
    if begun:
        effects.append(Effect(EffectKind.CHANGE, None, begun.span, "leave a transaction open"))
    return effects


def _read_all(text: str, dialect: str, backslash: bool, max_depth: int) -> tuple[list[Statement], str | None]:
    keys, spans, error = lex(text, dialect, backslash, max_depth)
    ranges = list(split(keys, dialect))
    # A client runs the statements before a broken one, so their effects still count.
    if error and ranges and ranges[-1][1] == len(keys):
        ranges.pop()
    return [_read_one(text, dialect, keys[start:stop], spans[start:stop]) for start, stop in ranges], error


def _read_one(text: str, dialect: str, keys: list[str], spans: Spans) -> Statement:
    start, end = span = spans[0][0], spans[-1][1]
    present = set(keys)
    if not present.isdisjoint(_COMMENT_MARKS):
        spans = [each for each, key in zip(spans, keys, strict=True) if key not in _COMMENT_MARKS]
        keys = [key for key in keys if key not in _COMMENT_MARKS]
    tokens = SqlTokens(text, dialect, keys, spans)
    found = Findings(span)
    read_statement(tokens, found)
    if CONDITIONAL_COMMENT in present:
        found.commits = True
        found.opaque("run a comment whose meaning depends on the server")
    if "\\" in present:
        found.malformed("a backslash outside quotes starts a command of the client")
    if "uescape" in present:
        found.unreadable("UESCAPE changes what a name means")
    if ("(" in present or ")" in present) and len(tokens.partner) != keys.count("(") + keys.count(")"):
        found.unreadable("its parentheses do not pair up")
    postgres = dialect == POSTGRES
    attributes = find_attributes(tokens, found) if postgres and "." in present else ()
    return Statement(
        text[start:end],
        span,
        found.kind,
        found.command,
        tuple(found.effects),
        tuple(found.reads),
        tuple(found.writes),
        tuple(found.calls),
        attributes,
        _operators(present) if postgres else (),
        _placeholders(tokens, start) if PLACEHOLDER in present else (),
        found.locks,
        found.cascades,
        found.commits,
        found.outside_transaction,
        found.error,
        harmless_settings(tokens) if found.kind in _MAY_SET and not found.error else (),
        found.savepoint,
    )


def _operators(present: set[str]) -> tuple[str, ...]:
    names: set[str] = set()
    for key in filter(is_operator, present):
        # An operator made only of SQL's own characters cannot end in a sign: a=-1 holds = and -.
        stem = key if key.strip("*/<>=+-") else key.rstrip("+-") or key[0]
        names.update(["<>" if stem == "!=" else stem, *key[len(stem) :]])
    return tuple(sorted(names))


def _placeholders(tokens: SqlTokens, offset: int) -> tuple[Placeholder, ...]:
    found = []
    for index, key in enumerate(tokens.keys):
        if key == PLACEHOLDER:
            start, end = tokens.spans[index]
            match = _PLACEHOLDER_KEY.fullmatch(tokens.text, start, end)
            name = match and (int(match[1]) if match[1] else match[2] or match[3])
            found.append(Placeholder((start - offset, end - offset), name))
    return tuple(found)
