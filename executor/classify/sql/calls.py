"""Finds function calls on the tokens: a name before a parenthesis is a call, unless it is shown to be syntax."""

from collections.abc import Collection

from executor.classify.sql.dialects import MYSQL, POSTGRES, SQLITE
from executor.classify.sql.findings import Findings
from executor.classify.sql.functions import KNOWN_EFFECTS, pure_functions
from executor.classify.sql.tokens import (
    NAME,
    NUMBER,
    PLACEHOLDER,
    RESERVED,
    STRING,
    SqlTokens,
    expects_operand,
    words,
)
from executor.model.effects import EffectKind
from executor.model.sql import FunctionCall

_COMMON_SYNTAX = RESERVED | words("cast exists values")
_STANDARD_SYNTAX = _COMMON_SYNTAX | words("""
    any between both coalesce cube current_time current_timestamp extract for grouping interval lateral leading
    localtime localtimestamp nullif rollup row some trailing trim with
""")
_SYNTAX = {
    SQLITE: _COMMON_SYNTAX | words("between is join raise set"),
    MYSQL: _STANDARD_SYNTAX
    | words("""
        binary by char convert distinctrow div index join key like match partition regexp rlike set straight_join
        value xor
    """),
    POSTGRES: _STANDARD_SYNTAX
    | words("""
        array asymmetric bit char character dec decimal float greatest least nchar normalize numeric offset only
        operator placing position symmetric time timestamp treat varchar variadic xmlattributes xmlconcat xmlelement
        xmlexists xmlforest xmlnamespaces xmlparse xmlpi xmlroot xmlserialize xmltable
    """),
}
_FOREIGN_SYNTAX = _STANDARD_SYNTAX | words("array convert join safe_cast struct top try_cast try_convert")
# A user's function can have one of these names, so they are syntax only where no operand can start.
_INFIX = words("""
    against apply by columns escape filter first glob groups ilike join like match materialized next over overlaps
    passing range regexp repeatable rows set sets varying zone
""")
_NEGATABLE = words("like ilike glob regexp match materialized")
_BEFORE_TABLE = words("from join")
# With quotes, or a space before the parenthesis, MySQL takes these for stored functions.
_SPACE_SENSITIVE = words("""
    adddate bit_and bit_or bit_xor count curdate curtime date_add date_sub group_concat max mid min now position
    session_user std stddev stddev_pop stddev_samp subdate substr substring sum sysdate system_user variance
    var_pop var_samp
""")


def find_calls(tokens: SqlTokens, found: Findings, declared: Collection[int] = ()) -> list[tuple[int, int]]:
    """Records each call, and returns the token ranges of their names. `declared` are names with column lists."""
    if "(" not in tokens.keys:
        return []
    keys = tokens.keys
    syntax = _SYNTAX.get(tokens.dialect, _FOREIGN_SYNTAX)
    names = []
    for last in [index - 1 for index, key in enumerate(keys) if key == "("]:
        key = keys[last]
        if key == PLACEHOLDER:
            found.unreadable("a placeholder stands where a function's name would")
        if last in declared or not (key in (NAME, STRING) or key.isidentifier()):
            continue
        first = last
        while keys[first - 1] == "." and tokens.is_name(first - 2):
            first -= 2
        if first == last and keys[last - 1] != "." and (key in syntax or _is_infix(tokens, last)):
            continue
        if _is_alias_or_type(tokens, first):
            continue
        _record(tokens, found, first, last)
        names.append((first, last + 1))
    return names


def find_attributes(tokens: SqlTokens, found: Findings) -> tuple[str, ...]:
    """PostgreSQL runs `x.f` as `f(x)` if there is no such column. Only the catalogue knows, but for built-ins."""
    keys = tokens.keys
    names: dict[str, None] = {}
    for index in [index + 1 for index, key in enumerate(keys) if key == "."]:
        if tokens.is_name(index) and keys[index + 1] not in ("(", "."):
            name = tokens.name(index)
            names[name] = None
            if name in KNOWN_EFFECTS[POSTGRES]:
                _record(tokens, found, index, index)
    return tuple(names)


def _is_infix(tokens: SqlTokens, index: int) -> bool:
    keys = tokens.keys
    key, previous = keys[index], keys[index - 1]
    if key == "conflict":
        return previous == "on" and keys[tokens.after(index + 1)] in ("do", "where")
    if key in ("bernoulli", "system"):
        return previous == "tablesample"
    if key not in _INFIX or _precedes_operand(tokens, index - 1):
        return False
    if previous == "not" and key in _NEGATABLE:
        previous = keys[index - 2]
    return not expects_operand(previous)


def _precedes_operand(tokens: SqlTokens, closer: int) -> bool:
    """Whether this ends DISTINCT ON (...), OPERATOR(...) or TOP (...)."""
    if tokens.keys[closer] != ")":
        return False
    opener = tokens.partner.get(closer, 0)
    before = tokens.keys[opener - 1]
    return before in ("operator", "top") or (before == "on" and tokens.keys[opener - 2] == "distinct")


def _is_alias_or_type(tokens: SqlTokens, index: int) -> bool:
    keys = tokens.keys
    previous = keys[index - 1]
    if previous in ("as", "::", "into"):
        return keys[index - 2] != "."
    if not tokens.native:
        return False
    if previous == ")":
        return not _precedes_operand(tokens, index - 1)
    if previous == "ordinality":
        return keys[index - 2] == "with"
    return keys[index - 2] in _BEFORE_TABLE and previous != NUMBER and not expects_operand(previous)


def _record(tokens: SqlTokens, found: Findings, first: int, last: int) -> None:
    dialect = tokens.dialect
    name = tokens.name(last) if dialect == POSTGRES else tokens.name(last).lower()
    schema = tokens.name(last - 2) if first < last else None
    built_in = schema is None or (dialect == POSTGRES and schema == "pg_catalog")
    if dialect == MYSQL and name in _SPACE_SENSITIVE:
        built_in &= tokens.keys[last] == name and tokens.spans[last][1] == tokens.spans[last + 1][0]
    call = FunctionCall(schema, name, built_in and name in pure_functions(dialect))
    if call in found.calls:
        return
    found.calls[call] = None
    if call.pure:
        return
    span = tokens.span(first, last + 1)
    # An extension's functions can be in any schema.
    kind, reason = KNOWN_EFFECTS.get(dialect, {}).get(name, (None, ""))
    if kind is EffectKind.FETCH:
        found.fetch(reason, span)
    elif kind is not None:
        found.add(kind, reason, span=span)
    if kind is None or not built_in:
        found.add(EffectKind.UNKNOWN, f"call {name}(), which may write", name, span)
