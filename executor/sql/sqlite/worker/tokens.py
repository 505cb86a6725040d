"""The little that the worker reads from SQL text. What SQLite itself can say is asked of it instead."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)"""
    r"""|((?:'[^']*')+|(?:"[^"]*")+|(?:`[^`]*`)+|\[[^\]]*\]|\?\d*|(?:[\w$]|[^\x00-\x7f])+|\S)""",
    re.DOTALL,
)
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_REPLACES = re.compile(r"\breplace\b(?!\s*\()", re.IGNORECASE)
# Each gives its first argument, or else a stand-in for NULL or the same value in another type.
_WRAPPERS = ("cast", "coalesce", "ifnull")


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def fold(name: str) -> str:
    """SQLite ignores the case of ASCII letters only."""
    return name.lower() if name.isascii() else name.translate(_LOWER)


def unquote(token: str) -> str:
    mark = token[:1]
    if mark == "[":
        return token[1:-1]
    return token[1:-1].replace(mark * 2, mark) if mark in ('"', "'", "`") else token


def name_of(token: str) -> str:
    return fold(unquote(token))


def tokens(sql: str) -> Iterator[str]:
    return (fold(match[1]) for match in TOKEN.finditer(sql) if match[1])


def first_tokens(sql: str, count: int) -> list[str]:
    found = list(islice(tokens(sql), count))
    return found + [""] * (count - len(found))


def names_in(sql: str) -> set[str]:
    return set(map(unquote, tokens(sql)))


def may_replace(sql: str) -> bool:
    return "replace" in sql.lower() and _REPLACES.search(sql) is not None


def alteration(sql: str) -> str:
    """What an ALTER TABLE does: "rename", "add", "drop" for a column, or something else."""
    words = first_tokens(sql, 7)
    verb, noun = words[5:7] if words[3] == "." else words[3:5]
    return "constrain" if noun == "constraint" else verb


def _items(words: list[str], start: int, ends: tuple[str, ...]) -> tuple[list[list[str]], int]:
    """A list with commas, and where it ends."""
    items: list[list[str]] = [[]]
    depth = 0
    for at in range(start, len(words)):
        word = words[at]
        if depth == 0 and word in ends:
            return items, at
        depth += (word == "(") - (word == ")")
        if depth == 0 and word == ",":
            items.append([])
        else:
            items[-1].append(word)
    return items, len(words)


class Copy(NamedTuple):
    """A statement that fills a table from another. `values` names the source's column, or is "*" or None."""

    source: str
    columns: list[str] | None
    values: list[str | None]


def _copied_column(item: list[str]) -> str | None:
    while len(item) > 2 and item[0] in _WRAPPERS and item[1] == "(":
        item = item[2:]
    while item[1:2] == ["."]:
        item = item[2:]
    return unquote(item[0]) if item and item[1:2] in ([], ["as"], [","]) else None


def read_copy(sql: str) -> Copy | None:
    """Reads `INSERT INTO a SELECT ... FROM b` and `CREATE TABLE a AS SELECT ... FROM b`."""
    if "select" not in sql.lower():
        return None
    words = list(tokens(sql))
    head, select = _items(words, 0, ("select", "values"))
    if words[0] not in ("insert", "create") or words[select : select + 1] != ["select"]:
        return None
    values, end = _items(words, select + 1, ("from",))
    source = words[end + 1 : end + 4]
    if not source:
        return None
    columns = None
    if "(" in head[0]:
        columns = [unquote(item[0]) for item in _items(words, words.index("(") + 1, (")",))[0]]
    return Copy(unquote(source[-1 if source[1:2] == ["."] else 0]), columns, [*map(_copied_column, values)])


def assigned(trigger: str, column: str) -> set[str]:
    """The words of each expression that a trigger's UPDATEs give to this column."""
    words = list(tokens(trigger))
    found: set[str] = set()
    for at, word in enumerate(words):
        if word == "set":
            for item in _items(words, at + 1, ("where", "from", ";"))[0]:
                if "=" in item and column in map(unquote, item[: item.index("=")]):
                    found.update(unquote(part) for part in item[item.index("=") + 1 :] if part[0] != "'")
    return found
