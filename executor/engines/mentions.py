"""Every name that a piece of SQL could refer to, taken from its tokens.

This needs no grammar, so it also reads procedural code, and does not share the classifier's mistakes.
It errs one way: a column counts as a mention of any table of that name.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_LETTER = r"A-Za-z_\x80-\U0010ffff"
_ESCAPED = r"'(?:[^'\\]|\\.|'')*+'"
_LEXERS = {
    "postgres": re.compile(
        rf"""(?P<skip>[ \t\n\r\f\v]+|--[^\n\r]*) | (?P<nested>/\*) | (?P<murky>[uU]&")
        | (?P<value>[eE]{_ESCAPED}(?:(?:[ \t\f\v]|--[^\n\r]*+)*+[\n\r](?:[ \t\n\r\f\v]|--[^\n\r]*+)*+{_ESCAPED})*+
            | '(?:[^']|'')*+' | \$?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?)
        | (?P<dollar>\$(?:[{_LETTER}][{_LETTER}0-9]*)?\$) | (?P<quoted>"(?:[^"]|"")*+")
        | (?P<word>[{_LETTER}][{_LETTER}0-9$]*) | (?P<sign>.)""",
        re.VERBOSE | re.DOTALL,
    ),
    "mysql": re.compile(
        rf"""(?P<murky>/\*M?!) | (?P<skip>[ \t\n\r\f\v]+|(?:\#|--(?=[\x00-\x20\x7f]|\Z))[^\n]*|/\*.*?(?:\*/|\Z))
        | (?P<value>{_ESCAPED} | "(?:[^"\\]|\\.|"")*+" | \\N
            | (?:[0-9]+\.[0-9]*(?:[eE][-+]?[0-9]+)? | \.?[0-9]+[eE][-+]?[0-9]+) | \.[0-9]+)
        | (?P<quoted>`(?:[^`]|``)*+`) | (?P<word>[{_LETTER}0-9$]+) | (?P<sign>:=|.)""",
        re.VERBOSE | re.DOTALL,
    ),
}
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_ASCII_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")
# In procedural code, a statement may start after each of these.
_OPENERS = frozenset({";", "begin", "atomic", "then", "else", "loop"})
_WRITING = frozenset({"insert", "update", "delete", "merge", "replace"})
_CACHED_LENGTH = 10_000


class Token(NamedTuple):
    kind: str
    text: str
    start: int


class Mentions(NamedTuple):
    names: frozenset[str]
    # Unquoted names, which may be keywords.
    words: frozenset[str]
    calls: frozenset[str]
    # Each `f` of `x.f`.
    attributes: frozenset[str]
    # The words that may start a statement.
    commands: frozenset[str]
    # The verbs that write rows, where they are no function's name and no part of FOR UPDATE.
    verbs: frozenset[str]
    signs: str
    # It holds something that hides a name: an escaped identifier, an executable comment, an open quote.
    murky: bool


def _comment_end(text: str, at: int) -> int:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(text, at):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return len(text)


def tokens(text: str, dialect: str) -> Iterator[Token]:
    """Words come folded and quoted names bare. PostgreSQL's strings are read as standard conforming."""
    lexer, at = _LEXERS[dialect], 0
    while match := lexer.match(text, at):
        kind, found, at = str(match.lastgroup), match[0], match.end()
        if kind == "nested":
            at = _comment_end(text, at)
        elif kind == "dollar":
            end = text.find(found, at)
            at = len(text) if end < 0 else end + len(found)
            yield Token("value", "", match.start())
        elif kind == "word":
            yield Token(kind, found.translate(_ASCII_LOWER), match.start())
        elif kind == "quoted":
            yield Token(kind, found[1:-1].replace(found[0] * 2, found[0]), match.start())
        elif kind == "murky" or found in ("'", '"', "`"):
            yield Token("murky", "", match.start())
            return
        elif kind != "skip":
            yield Token(kind, found if kind == "sign" else "", match.start())


def _scan(text: str, dialect: str) -> Mentions:
    found = [Token("sign", ";", 0), *tokens(text, dialect), Token("sign", ";", len(text))]
    names, words, calls, attributes, commands, verbs = (set[str]() for _ in range(6))
    for before, (kind, name, _), after in zip(found, found[1:], found[2:], strict=False):
        if kind not in ("word", "quoted"):
            continue
        names.add(name)
        called = after[:2] == ("sign", "(")
        if called:
            calls.add(name)
        if before[:2] == ("sign", "."):
            attributes.add(name)
        elif kind == "word":
            words.add(name)
            if before.text in _OPENERS:
                commands.add(name)
            is_function = called and name in ("replace", "insert")
            if name in _WRITING and not is_function and before.text not in ("for", "key"):
                verbs.add(name)
    signs = "".join(token.text if token.kind == "sign" else " " for token in found)
    return Mentions(
        frozenset(names),
        frozenset(words),
        frozenset(calls),
        frozenset(attributes),
        frozenset(commands),
        frozenset(verbs),
        " ".join(set(signs.split())),
        any(token.kind == "murky" for token in found),
    )


_scan_cached = lru_cache(1024)(_scan)


def scan(text: str, dialect: str) -> Mentions:
    return (_scan_cached if len(text) < _CACHED_LENGTH else _scan)(text, dialect)
