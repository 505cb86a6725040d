"""A statement's tokens, as parallel lists.

A token's key is a bare word in lower case, an operator's own text, or one of the constants below. So a quoted
name or a string can never be taken for a keyword.
"""

import re
import string
from array import array
from collections.abc import Iterator
from typing import overload

from executor.classify.sql.dialects import MYSQL, NATIVE, POSTGRES, SQLITE
from executor.model.sql import TableName


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


NAME = '"'  # quoted, or with a character that no keyword has
STRING = "'"
NUMBER = "1"
PLACEHOLDER = "$1"
VARIABLE = "@v"
CODE_COMMENT = "/*!"  # an end of MySQL's executable comment
CONDITIONAL_COMMENT = "/*!?"  # the start of one that only some servers run

BRACKETS = {"(": 1, "[": 1, ")": -1, "]": -1}
POSTGRES_NAME_BYTES = 63  # a longer name is cut

Span = tuple[int, int]

# What follows one of these is an operand. So is what follows an operator, a comma or an opening bracket.
_BEFORE_OPERAND = words("""
    all and any asymmetric between binary both by case content default distinct distinctrow div document else
    escape first for from glob groups having high_priority ilike in interval is join lateral leading like limit
    match mod next not offset on only or passing placing range regexp return returning rlike rows select separator
    similar some sql_big_result sql_buffer_result sql_cache sql_calc_found_rows sql_no_cache sql_small_result
    straight_join symmetric then to trailing using value variadic when where xor zone
""")

# Never the unquoted name of a function or of a table, in any of the three engines.
RESERVED = words("""
    all and as case check default distinct else except from group having in intersect into limit not null on or
    order returning select table then to union unique using when where
""")

_ENDS_OPERAND = frozenset({NAME, STRING, NUMBER, PLACEHOLDER, VARIABLE, ")", "]", "."})
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_UNICODE_ESCAPE = re.compile(r"\\(?:([0-9a-fA-F]{4})|\+(0[0-9a-fA-F]{5})|\\)")
_DOLLAR_TAG = re.compile(r"\$[^$]*\$")
_PLAIN_STRING = re.compile(r"'(?>(?:[^']++|'')*)'")
# Looking a little past either end finds "", so that rules need no bounds checks.
_PADDING = [""] * 8


def expects_operand(previous: str) -> bool:
    return previous in _BEFORE_OPERAND or not (previous in _ENDS_OPERAND or previous.isidentifier())


def string_value(source: str) -> str | None:
    """What a dollar-quoted or a plain standard-conforming string holds. None for any other token."""
    if tag := _DOLLAR_TAG.match(source):
        return source[tag.end() : -tag.end()]
    return source[1:-1].replace("''", "'") if _PLAIN_STRING.fullmatch(source) else None


class PackedSpans:
    """For a long text: a list of spans at 8 bytes each, where tuples take 130."""

    def __init__(self, ends: "array[int] | None" = None) -> None:
        self._ends = array("I") if ends is None else ends
        self.append = self._ends.extend

    def __iter__(self) -> Iterator[Span]:
        ends = iter(self._ends)
        return zip(ends, ends, strict=True)

    @overload
    def __getitem__(self, index: int) -> Span: ...
    @overload
    def __getitem__(self, index: slice) -> "PackedSpans": ...
    def __getitem__(self, index: int | slice) -> "Span | PackedSpans":
        if isinstance(index, slice):
            start, stop, _ = index.indices(len(self._ends) // 2)
            return PackedSpans(self._ends[2 * start : 2 * stop])
        return self._ends[2 * index], self._ends[2 * index + 1]

    def __setitem__(self, index: int, span: Span) -> None:
        self._ends[2 * index], self._ends[2 * index + 1] = span


Spans = list[Span] | PackedSpans


class SqlTokens:
    __slots__ = ("count", "dialect", "keys", "partner", "spans", "text")

    def __init__(self, text: str, dialect: str, keys: list[str], spans: Spans) -> None:
        self.text = text
        self.dialect = dialect
        self.count = len(keys)
        self.keys = keys + _PADDING
        self.spans = spans
        self.partner = _pair_parentheses(keys) if "(" in keys else {}

    def slice(self, start: int, stop: int | None = None) -> "SqlTokens":
        stop = self.count if stop is None else min(stop, self.count)
        return SqlTokens(self.text, self.dialect, self.keys[start:stop], self.spans[start:stop])

    def span(self, start: int = 0, stop: int | None = None) -> Span:
        last = self.count - 1
        return self.spans[min(start, last)][0], self.spans[last if stop is None else min(stop - 1, last)][1]

    def source(self, index: int) -> str:
        start, end = self.spans[index]
        return self.text[start:end]

    def at(self, index: int, *phrase: str) -> bool:
        return tuple(self.keys[index : index + len(phrase)]) == phrase

    def skip(self, index: int, *phrase: str) -> int:
        return index + len(phrase) if self.at(index, *phrase) else index

    def skip_any(self, index: int, optional: frozenset[str]) -> int:
        while self.keys[index] in optional:
            index += 1
        return index

    def after(self, index: int) -> int:
        """The index after this token, or after the whole group if it opens one."""
        return self.partner.get(index, self.count - 1) + 1 if self.keys[index] == "(" else index + 1

    def find(self, *phrase: str, start: int = 0) -> int | None:
        """Where the phrase first stands outside parentheses."""
        while start < self.count:
            if self.keys[start] == phrase[0] and self.at(start, *phrase):
                return start
            start = self.after(start)
        return None

    def has(self, *phrase: str) -> bool:
        return self.find(*phrase) is not None

    def items(self, start: int) -> list["SqlTokens"]:
        """The comma-separated parts from `start` on."""
        parts = []
        while (comma := self.find(",", start=start)) is not None:
            parts.append(self.slice(start, comma))
            start = comma + 1
        return [*parts, self.slice(start)]

    def is_name(self, index: int) -> bool:
        key = self.keys[index]
        if key == STRING:
            return self.dialect in (SQLITE, MYSQL)  # MySQL's "t" is a name under ANSI_QUOTES
        return key == NAME or (key.isidentifier() and (key not in RESERVED or self.keys[index - 1] == "."))

    def name(self, index: int) -> str:
        """The name that the engine looks up."""
        key = self.keys[index]
        if key != NAME and key != STRING:
            if self.dialect == SQLITE:
                return key
            return key[:POSTGRES_NAME_BYTES] if self.dialect == POSTGRES else self.source(index)
        source = self.source(index)
        name = _unquote(source)
        if self.dialect == SQLITE or (self.dialect == POSTGRES and name == source):
            name = name.translate(_ASCII_LOWER)
        if self.dialect == POSTGRES:
            return name.encode(errors="replace")[:POSTGRES_NAME_BYTES].decode(errors="ignore")
        return name

    def string(self, index: int) -> str | None:
        """The text of PostgreSQL's string at `index`, or None if escapes or a continuation could alter it."""
        return string_value(self.source(index))

    def table(self, index: int) -> tuple[TableName | None, int]:
        """The qualified name at `index`, and the index after it."""
        if not self.is_name(index):
            return None, index
        schema = None
        while self.keys[index + 1] == "." and self.is_name(index + 2):
            schema = self.name(index)
            index += 2
        return TableName(schema, self.name(index)), index + 1

    @property
    def native(self) -> bool:
        return self.dialect in NATIVE


def _pair_parentheses(keys: list[str]) -> dict[int, int]:
    partner = {}
    opened = []
    for index, key in enumerate(keys):
        if key == "(":
            opened.append(index)
        elif key == ")" and opened:
            partner[index] = opener = opened.pop()
            partner[opener] = index
    return partner


def _unquote(source: str) -> str:
    if source[:3] in ('U&"', 'u&"'):
        return _UNICODE_ESCAPE.sub(_unescape, _unquote(source[2:]))
    quote = source[-1]
    return source[1:-1].replace(quote * 2, quote) if quote in "\"'`]" else source


def _unescape(match: re.Match[str]) -> str:
    digits = match[1] or match[2]
    return chr(int(digits, 16)) if digits else "\\"
