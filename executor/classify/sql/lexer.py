"""Tells code from strings and comments exactly as each engine does.

sqlglot's tokenizer cannot serve for that: it drops MySQL's executable comments, takes `{# #}` for a comment,
and loses the escapes of a continued E'' string.
"""

import re
from functools import cache
from typing import NamedTuple

from executor.classify.sql.dialects import MYSQL, NATIVE, POSTGRES, SQLITE
from executor.classify.sql.tokens import (
    BRACKETS,
    CODE_COMMENT,
    CONDITIONAL_COMMENT,
    NAME,
    NUMBER,
    PLACEHOLDER,
    STRING,
    VARIABLE,
    PackedSpans,
    Spans,
    expects_operand,
)


class Lexed(NamedTuple):
    """With an `error`, the tokens are those before it."""

    keys: list[str]
    spans: Spans
    error: str | None = None


_LONG_TEXT = 100_000
_LETTER = r"A-Za-z_\x80-\U0010ffff"
_NAME_PART = rf"[{_LETTER}0-9$]"
_WORD = rf"[A-Za-z_][A-Za-z_0-9]*+(?!{_NAME_PART})"
_DECIMAL = r"(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?"
_FORMAT = r"%s\b|%\(\w++\)s"
_COMPARISON = r"<=>|->>|->|<<|>>|<=|>=|<>|!=|==|\|\||&&|:="
_CONTINUATION = r"'[ \t\f]*+(?:--[^\n\r]*+)?[\n\r](?>(?:[ \t\n\r\f\v]++|--[^\n\r]*+)*)'"
_POSTGRES_OPERATOR = rf"(?>(?:(?!--|/\*|{_FORMAT})[-+*/<>=~!@#%^&|`])+)"
_INFIX = re.compile(r"\?(?:\|\||-\||[-|&#])?|.")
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
    "hint": CONDITIONAL_COMMENT,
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


def lex(text: str, dialect: str, backslash: bool, max_depth: int) -> Lexed:
    lexer = _Lexer(text, max_depth)
    try:
        if dialect in NATIVE:
            lexer.scan(_pattern(dialect, backslash), int(text[:1] == "\ufeff"), len(text))
        else:
            lexer.scan_foreign(dialect)
    except _LexError as error:
        return Lexed(lexer.keys, lexer.spans, str(error))
    return Lexed(lexer.keys, lexer.spans)


class _LexError(Exception):
    pass


class _Lexer:
    def __init__(self, text: str, max_depth: int) -> None:
        self.text = text
        self.keys: list[str] = []
        self.spans: Spans = PackedSpans() if len(text) > _LONG_TEXT else []
        self.depth = 0
        self.max_depth = max_depth

    def scan(self, pattern: re.Pattern[str], position: int, stop: int) -> None:
        text, keys, spans, next_token = self.text, self.keys, self.spans, pattern.match
        while match := next_token(text, position, stop):
            group = match.lastgroup or ""
            start, position = match.span(group)
            if group == "word":
                key = text[start:position].lower()
            elif group == "operator":
                key = text[start:position]
                if key in BRACKETS:
                    self._nest(key)
            elif group in _CONSTANTS:
                key = _CONSTANTS[group]
            elif group == "ambiguous":
                key = PLACEHOLDER
                if not _placeholder_fits(keys):
                    infix = _INFIX.match(text, start)
                    assert infix
                    key, position = infix[0], infix.end()
            elif group == "nested":
                position = self._nested_comment(start, position)
                continue
            elif group == "executable":
                position = self._executable_comment(pattern, start, position)
                continue
            else:
                raise self._problem(start, match[group][:40], "is never closed")
            keys.append(key)
            spans.append((start, position))

    def scan_foreign(self, dialect: str) -> None:
        from executor.classify.sql.foreign import lex_foreign

        keys, spans, error = lex_foreign(self.text, dialect)
        for key, span in zip(keys, spans, strict=True):
            if key in BRACKETS:
                self._nest(key)
            self.keys.append(key)
            self.spans.append(span)
        if error:
            raise _LexError(error)

    def _nest(self, bracket: str) -> None:
        self.depth = max(self.depth + BRACKETS[bracket], 0)
        if self.depth > self.max_depth:
            raise _LexError(f"the text is nested deeper than the limit of {self.max_depth}")

    def _nested_comment(self, start: int, body: int) -> int:
        depth = 1
        for mark in _COMMENT_MARK.finditer(self.text, body):
            depth += 1 if mark[0] == "/*" else -1
            if depth == 0:
                return mark.end()
        raise self._problem(start, "/*", "is never closed")

    def _executable_comment(self, pattern: re.Pattern[str], start: int, body: int) -> int:
        """It must end at the same place whether the server runs it or skips it."""
        text, keys, spans = self.text, self.keys, self.spans
        end = text.find("*/", body)
        if end < 0 or "/*" in text[body : end + 1]:
            raise self._problem(start, "executable comment", "has no clear end")
        first = len(keys)
        keys.append(CODE_COMMENT if _ALWAYS_RUN.fullmatch(text, start, body) else CONDITIONAL_COMMENT)
        spans.append((start, body))
        self.scan(pattern, body, end + 1)
        if spans[-1] != (end, end + 1) or ";" in keys[first:]:
            raise self._problem(start, "executable comment", "has no clear end")
        keys[-1], spans[-1] = CODE_COMMENT, (end, end + 2)
        return end + 2

    def _problem(self, position: int, subject: str, fault: str) -> _LexError:
        line = self.text.count("\n", 0, position) + 1
        return _LexError(f"the {subject} on line {line} {fault}")


def _placeholder_fits(keys: list[str]) -> bool:
    if not keys:
        return True
    if keys[-1] == "[":  # a[:n] is a slice
        return keys[-2:-1] == ["array"]
    return expects_operand(keys[-1])
