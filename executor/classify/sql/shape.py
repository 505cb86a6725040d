"""A query rewritten so that sqlglot cannot misread it: no comments, literals, casts or function names.

The tables stay as they were. Queries that differ only in their values have the same shape.
"""

import re

from executor.classify.sql.dialects import MYSQL, POSTGRES
from executor.classify.sql.tokens import (
    NAME,
    NUMBER,
    PLACEHOLDER,
    POSTGRES_NAME_BYTES,
    STRING,
    VARIABLE,
    SqlTokens,
    expects_operand,
    words,
)

# Their arguments have a grammar of their own.
_SPECIAL_FUNCTIONS = words("""
    group_concat json_array json_arrayagg json_object json_objectagg json_query json_table json_value overlay
    position substr substring weight_string
""")
_OPERATOR_CHARACTERS = "-+*/<>=~!@#%^&|`?"
_PUNCTUATION = words("( ) , . * = => [ ] : :: := + -")
_TYPE_WORDS = words("precision varying array year month day hour minute second to")
_BEFORE_TABLE = words("from join update into table using ,")
_NOT_A_TYPE = words("at interval uescape")
_SIMPLIFIED = words(":: array operator only table current overriding using similar variadic") | {STRING}
# The matcher keeps a note for each repeat, so a long list is folded a thousand at a time.
_REPEATED_VALUE = re.compile(r"(?<= )(?:1|'1'|null)(?: , (?:- )?(?:1|'1'|null)(?= [,)\]])){4,1000}")
_REPEATED_ROW = re.compile(r"(\( (?>(?:[^()\"`]++|\([^()\"`]*+\))*)\))(?: , \1){1,1000}")
_WORTH_FOLDING = 100


def is_operator(key: str) -> bool:
    return key != "" and not key.strip(_OPERATOR_CHARACTERS)


def shape_of(tokens: SqlTokens, functions: list[tuple[int, int]], rewrites: dict[int, str]) -> str:
    """`rewrites` replaces single tokens: those of clauses that other rules have accounted for."""
    if not tokens.native:
        start, end = tokens.span()
        return tokens.text[start:end]
    keys, dialect = tokens.keys, tokens.dialect
    parts = keys[: tokens.count]
    for index, key in enumerate(parts):
        if key in _PUNCTUATION or key == NUMBER:
            continue
        if key.isidentifier():
            if dialect == MYSQL or len(key) > POSTGRES_NAME_BYTES:
                parts[index] = tokens.name(index)
        elif key == NAME:
            parts[index] = _quote(tokens.name(index), "`" if dialect == MYSQL else '"')
        elif key == STRING:
            names_table = (
                keys[index - 1] in _BEFORE_TABLE and keys[index - 1] != "," and tokens.is_name(index)
            )
            parts[index] = _quote(tokens.name(index), "`") if names_table else "'1'"
        elif key == PLACEHOLDER:
            parts[index] = "( 1 )" if keys[index - 1] == "in" else "1"
        elif key == VARIABLE:
            parts[index] = "v"
        elif is_operator(key):
            parts[index] = "-"
    for first, stop in functions:
        if stop - first > 1 or keys[first] not in _SPECIAL_FUNCTIONS:
            parts[first:stop] = ["f"] + [""] * (stop - first - 1)
    if dialect == POSTGRES:
        _simplify_postgres(tokens, parts)
    for index, replacement in rewrites.items():
        if index < tokens.count:
            parts[index] = replacement
    shape = " ".join(filter(None, parts))
    if tokens.count > _WORTH_FOLDING:
        shape = _REPEATED_ROW.sub(r"\1", _REPEATED_VALUE.sub("1", shape))
    return shape


def _quote(name: str, quote: str) -> str:
    return quote + name.replace(quote, quote * 2) + quote


def _simplify_postgres(tokens: SqlTokens, parts: list[str]) -> None:
    """Takes out what names no table and is missing from sqlglot's grammar, or slow in it."""
    keys = tokens.keys

    def replace(start: int, stop: int, text: str = "") -> None:
        stop = min(stop, tokens.count)
        parts[start:stop] = [text] + [""] * (stop - start - 1)

    for index, key in enumerate(keys):
        if key not in _SIMPLIFIED:
            continue
        if key == "::" and tokens.is_name(index + 1):
            replace(index, _end_of_type(tokens, index + 1))
        elif key == "array" and keys[index + 1] == "[":
            replace(index, index + 1)
        elif key == "operator" and keys[index + 1] == "(" and keys[index + 5] == ")":
            replace(index, index + 6, "-")
        elif key == "only" and keys[index - 1] in _BEFORE_TABLE and tokens.is_name(index + 1):
            replace(index, index + 1)
        elif key == "table" and keys[index - 1] not in (".", "as", "into") and tokens.is_name(index + 1):
            replace(index, index + 1, "select * from")
        elif key == "current" and keys[index - 1] == "where" and keys[index + 1] == "of":
            replace(index, index + 3, "true")
        elif key == "overriding" and keys[index + 2] == "value":
            replace(index, index + 3)
        elif key == "using" and is_operator(keys[index + 1]):
            replace(index, index + 2)
        elif key == "using" and keys[index + 1] == "(" and keys[alias := tokens.after(index + 1)] == "as":
            replace(alias, alias + 2)
        elif key == "similar" and keys[index + 2] == "escape":  # substring(a SIMILAR b ESCAPE c)
            parts[index] = parts[index + 2] = ","
        elif key == "variadic":
            replace(index, index + 1)
        elif key == STRING and _is_typed_literal(tokens, index):
            replace(index - 1, index)


def _is_typed_literal(tokens: SqlTokens, index: int) -> bool:
    keys = tokens.keys
    if not tokens.is_name(index - 1) or keys[index - 1] in _NOT_A_TYPE:
        return False
    return not expects_operand(keys[index - 1]) and expects_operand(keys[index - 2])


def _end_of_type(tokens: SqlTokens, index: int) -> int:
    keys = tokens.keys
    index = tokens.table(index)[1]
    while True:
        if keys[index] in _TYPE_WORDS:
            index += 1
        elif keys[index] in ("with", "without") and tokens.at(index + 1, "time", "zone"):
            index += 3
        elif keys[index] in ("(", "["):
            end = tokens.skip_any(index + 1, words(f"{NUMBER} , -"))
            if keys[end] not in (")", "]"):
                return index
            index = end + 1
        else:
            return index
