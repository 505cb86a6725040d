"""Tells code from strings and comments exactly as each engine does.

sqlglot's tokenizer cannot serve for that: it drops MySQL's executable comments, takes `{# #}` for a comment,
and loses the escapes of a continued E'' string.
"""

import re
from functools import cache
from typing import NamedTuple

from executor.classify.sql.dialects import MYSQL, NATIVE, POSTGRES, SQLITE
from executor.classify.sql.tokens import (
    CODE_COMMENT,
    CONDITIONAL_COMMENT,
    NAME,
    NUMBER,
    PLACEHOLDER,
    STRING,
    VARIABLE,
    Span,
    expects_operand,
)


class Lexed(NamedTuple):
    """With an `error`, the tokens are those before it."""

    keys: list[str]
    spans: list[Span]
    error: str | None = None


_LETTER = r"A-Za-z_\x80-\U0010ffff"
_NAME_PART = rf"[{_LETTER}0-9$]"
_WORD = rf"[A-Za-z_][A-Za-z_0-9]*+(?!{_NAME_PART})"
_DECIMAL = r"(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?"
_FORMAT = r"%s\b|%\(\w++\)s"
_COMPARISON = r"<=>|->>|->|<<|>>|<=|>=|<>|!=|==|\|\||&&|:="
_CONTINUATION = r"'[ \t\f]*+(?:--[^\n\r]*+)?[\n\r](?>(?:[ \t\n\r\f\v]++|--[^\n\r]*+)*)'"
_POSTGRES_OPERATOR = rf"(?>(?:(?!--|/\*|{_FORMAT})[-+*/<>=~!@#%^&|`])+)"
_POSTGRES_INFIX = re.compile(r"\?(?:\|\||-\||[-|&#])?|.")
_COMMENT_MARK = re.compile(r"/\*|\*/")
# MariaDB skips the versions from 5.7 on, and MySQL skips MariaDB's `M!`.
_ALWAYS_RUN = re.compile(r"/\*!(?:[0-4][0-9]{4}|50[0-6][0-9]{2})?")
_CONSTANTS = {
    "name": NAME,
    "bare": NAME,
    "string": STRING,
    "number": NUMBER,
    "placeholder": PLACEHOLDER,
    "variable": VARIABLE,
}


def _quoted(quote: str, backslash: bool = False, continued: bool = False) -> str:
    parts = [rf"[^{quote}\\]++", r"\\."] if backslash else [f"[^{quote}]++"]
    parts += [quote * 2, _CONTINUATION] if continued else [quote * 2]
    return f"{quote}(?>(?:{'|'.join(parts)})*){quote}"


def _postgres(backslash: bool) -> tuple[str, dict[str, str]]:
    plain, escaped = _quoted("'", continued=True), _quoted("'", True, True)
    tag = rf"\$(?:[{_LETTER}][{_LETTER}0-9]*+)?\$"
    ordinary = escaped if backslash else plain
    return r"[ \t\n\r\f\v]++|--[^\n\r]*+", {
        "string": rf"[nN]?{ordinary}|[eE]{escaped}|(?:[bBxX]|[uU]&){plain}|(?P<tag>{tag}).*?(?P=tag)",
        "name": "(?:[uU]&)?" + _quoted('"'),
        "unclosed": rf"[eE]?'|\"|{tag}",
        "word": _WORD,
        "bare": rf"[{_LETTER}]{_NAME_PART}*+",
        "number": rf"0[xX][0-9a-fA-F_]++|0[oObB][0-7_]++|{_DECIMAL}(?:_[0-9]++)*",
        "nested": r"/\*",
        "placeholder": r"\$[0-9]++|%\(\w++\)s",
        "ambiguous": r"\?|%s\b|:[A-Za-z_]\w*+",
        "operator": rf"::|:=|@\?|%%|{_POSTGRES_OPERATOR}|.",
    }


def _mysql(backslash: bool) -> tuple[str, dict[str, str]]:
    single, double = _quoted("'", backslash), _quoted('"', backslash)
    # These two hints change settings, and so the limits that a statement runs under.
    hint = r"/\*\+(?:(?!\*/).)*?(?i:set_var|max_(?:execution|statement)_time)"
    # A name may start with digits: 1a is one, but 1e1a is a number and a name.
    whole = rf"(?:0x[0-9a-fA-F]++|0b[01]++|[0-9]++(?!\.))(?!{_NAME_PART})"
    comment = rf"(?!{hint})/\*(?!M?!).*?\*/"
    return rf"[ \t\n\r\f\v]++|(?:#|--(?=[\x00-\x20\x7f]|\Z))[^\n]*+|{comment}", {
        "name": _quoted("`") + rf"|{double}(?=\s*+[(.])",
        "string": rf"(?:[nNxXbB]|_(?i:utf8\w{{0,3}}|latin1|binary|ascii))?{single}|{double}",
        "executable": r"/\*M?![0-9]*+",
        "hint": r"/\*\+.*?\*/",
        "unclosed": r"['\"`]|/\*",
        "word": _WORD,
        "number": rf"{whole}|(?=[0-9]*+(?:\.|[eE][-+]?[0-9])){_DECIMAL}",
        "bare": f"{_NAME_PART}++",
        "variable": rf"@@?[{_LETTER}0-9$.]*+",
        "placeholder": r"\?|%\(\w++\)s",
        "ambiguous": r"%s\b|:[A-Za-z_]\w*+",
        "operator": f"{_COMPARISON}|%%|.",
    }


def _sqlite(backslash: bool) -> tuple[str, dict[str, str]]:
    return r"[ \t\n\r\f\ufeff]++|--[^\n]*+|/\*(?:.*?\*/|.+)", {
        "string": "[xX]?" + _quoted("'"),
        "name": "|".join([_quoted('"'), _quoted("`"), r"\[[^\]]*+\]"]),
        "unclosed": r"['\"`\[]",
        "word": _WORD,
        "bare": rf"[{_LETTER}]{_NAME_PART}*+",
        "number": rf"0[xX][0-9a-fA-F]++|{_DECIMAL}(?:_[0-9]++)*",
        # A Tcl variable such as $a(') swallows quotes and semicolons.
        "placeholder": rf"\?[0-9]*+|%\(\w++\)s|[$@:#](?:{_NAME_PART}|::)+(?:\([^ \t\n\r\f\v)]*+\)?)?",
        "ambiguous": r"%s\b",
        "operator": f"{_COMPARISON}|%%|.",
    }


@cache
def _pattern(dialect: str, backslash: bool) -> re.Pattern[str]:
    blank, groups = {POSTGRES: _postgres, MYSQL: _mysql, SQLITE: _sqlite}[dialect](backslash)
    token = "|".join(f"(?P<{name}>{pattern})" for name, pattern in groups.items())
    return re.compile(rf"(?>(?:{blank})*)(?:{token})", re.DOTALL)


def lex(text: str, dialect: str, backslash: bool) -> Lexed:
    if dialect not in NATIVE:
        from executor.classify.sql.foreign import lex_foreign

        return Lexed(*lex_foreign(text, dialect))
    keys: list[str] = []
    spans: list[Span] = []
    error = _scan(
        text, dialect, _pattern(dialect, backslash), int(text[:1] == "\ufeff"), len(text), keys, spans
    )
    return Lexed(keys, spans, error)


def _scan(
    text: str,
    dialect: str,
    pattern: re.Pattern[str],
    position: int,
    stop: int,
    keys: list[str],
    spans: list[Span],
) -> str | None:
    """Appends the tokens between two positions. Returns what is wrong with the text, if anything."""
    next_token = pattern.match
    while match := next_token(text, position, stop):
        group = match.lastgroup or ""
        start, position = match.span(group)
        if group == "word":
            key = text[start:position].lower()
        elif group == "operator":
            key = text[start:position]
        elif group in _CONSTANTS:
            key = _CONSTANTS[group]
        elif group == "ambiguous":
            key = PLACEHOLDER
            if not _placeholder_fits(keys):
                infix = _POSTGRES_INFIX.match(text, start)
                assert infix
                key, position = infix[0], infix.end()
        elif group == "nested":
            position = _end_of_nested_comment(text, position)
            if position < 0:
                return _unclosed(text, start, "/*")
            continue
        elif group == "hint":
            key = CONDITIONAL_COMMENT
        elif group == "executable":
            end = text.find("*/", position, stop)
            if end < 0:
                return _unclosed(text, start, "/*")
            first = len(keys)
            keys.append(CODE_COMMENT if _ALWAYS_RUN.fullmatch(match[group]) else CONDITIONAL_COMMENT)
            spans.append((start, position))
            # It must end at the same place whether the server runs it or skips it.
            body = text[position:end]
            if "/*" in body or _scan(text, dialect, pattern, position, end + 1, keys, spans):
                return f"the executable comment on line {_line(text, start)} has no clear end"
            if spans[-1] != (end, end + 1) or ";" in keys[first:]:
                return f"the executable comment on line {_line(text, start)} has no clear end"
            keys[-1], spans[-1] = CODE_COMMENT, (end, end + 2)
            position = end + 2
            continue
        else:
            return _unclosed(text, start, match[group])
        keys.append(key)
        spans.append((start, position))
    return None


def _placeholder_fits(keys: list[str]) -> bool:
    if not keys:
        return True
    if keys[-1] == "[":  # a[:n] is a slice
        return keys[-2:-1] == ["array"]
    return expects_operand(keys[-1])


def _end_of_nested_comment(text: str, position: int) -> int:
    depth = 1
    for mark in _COMMENT_MARK.finditer(text, position):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    return -1


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _unclosed(text: str, position: int, opener: str) -> str:
    return f"the {opener[:40]} on line {_line(text, position)} is never closed"
