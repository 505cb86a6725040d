"""Every name that a piece of SQL could refer to, taken from its tokens.

This needs no grammar, so it also reads procedural code, and does not share the classifier's mistakes.
It errs one way: a column counts as a mention of any table of that name.
"""

import re
from functools import lru_cache
from typing import NamedTuple

_LETTER = r"A-Za-z_\x80-\U0010ffff"
_ESCAPED = r"'(?>(?:[^'\\]|\\.|'')*)'"
_LEXERS = {
    "postgres": re.compile(
        rf"""[ \t\n\r\f\v]*+ (?: (?P<skip>--[^\n\r]*) | (?P<nested>/\*) | (?P<murky>[uU]&")
        | (?P<value>[eE]{_ESCAPED}(?>(?:(?>(?:[ \t\f\v]|--[^\n\r]*+)*)[\n\r]
                                       (?>(?:[ \t\n\r\f\v]|--[^\n\r]*+)*){_ESCAPED})*)
            | '(?>(?:[^']|'')*)' | \$?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?)
        | (?P<dollar>\$(?:[{_LETTER}][{_LETTER}0-9]*)?\$) | (?P<quoted>"(?>(?:[^"]|"")*)")
        | (?P<word>[{_LETTER}][{_LETTER}0-9$]*) | (?P<sign>.) )""",
        re.VERBOSE | re.DOTALL,
    ),
    "mysql": re.compile(
        rf"""[ \t\n\r\f\v]*+ (?: (?P<murky>/\*M?!) | (?P<skip>(?:\#|--(?=[\x00-\x20\x7f]|\Z))[^\n]*|/\*.*?(?:\*/|\Z))
        | (?P<value>{_ESCAPED} | "(?>(?:[^"\\]|\\.|"")*)" | \\N
            | (?:[0-9]+\.[0-9]*(?:[eE][-+]?[0-9]+)? | \.?[0-9]+[eE][-+]?[0-9]+) | \.[0-9]+)
        | (?P<quoted>`(?>(?:[^`]|``)*)`) | (?P<word>[{_LETTER}0-9$]+) | (?P<sign>:=|.) )""",
        re.VERBOSE | re.DOTALL,
    ),
}
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_ASCII_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")
# In procedural code, a statement may start after each of these.
OPENERS = frozenset({";", "begin", "atomic", "then", "else", "loop"})
_WRITING = frozenset({"insert", "update", "delete", "merge", "replace"})
CACHED_LENGTH = 10_000


# A kind, the text, and where it ends.
Token = tuple[str | None, str, int]
# The kind and the text of each token.
Shape = tuple[tuple[str | None, str], ...]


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


def tokens(text: str, dialect: str, with_values: bool = False) -> list[Token]:
    """Words come folded and quoted names bare. PostgreSQL's strings are read as standard conforming."""
    found: list[Token] = []
    next_match, at = _LEXERS[dialect].match, 0
    while match := next_match(text, at):
        kind, at = match.lastgroup, match.end()
        piece = match[kind or 0]
        if kind == "word":
            piece = piece.lower() if piece.isascii() else piece.translate(_ASCII_LOWER)
        elif kind == "sign":
            kind = "murky" if piece in ("'", '"', "`") else kind
        elif kind == "quoted":
            piece = piece[1:-1].replace(piece[0] * 2, piece[0])
        elif kind == "dollar":
            end = text.find(piece, at)
            kind, at = "value", len(text) if end < 0 else end + len(piece)
            piece = text[match.start("dollar") : at]
        elif kind in ("skip", "nested"):
            at = at if kind == "skip" else _comment_end(text, at)
            continue
        found.append((kind, "" if kind == "value" and not with_values else piece, at))
        if kind == "murky":
            break
    return found


def shape_of(text: str, dialect: str, with_values: bool = False) -> Shape:
    """Without their values, statements that differ only in those have one shape."""
    return tuple([token[:2] for token in tokens(text, dialect, with_values)])


def mentions_of(shape: Shape) -> Mentions:
    names, words, calls, attributes, commands, verbs = (set[str]() for _ in range(6))
    edge = ("sign", ";")
    for before, (kind, name), after in zip((edge, *shape), shape, (*shape[1:], edge), strict=False):
        if kind not in ("word", "quoted"):
            continue
        names.add(name)
        called = after == ("sign", "(")
        if called:
            calls.add(name)
        if before == ("sign", "."):
            attributes.add(name)
        elif kind == "word":
            words.add(name)
            if before[1] in OPENERS:
                commands.add(name)
            is_function = called and name in ("replace", "insert")
            if name in _WRITING and not is_function and before not in (("word", "for"), ("word", "key")):
                verbs.add(name)
    signs = "".join(text if kind == "sign" else " " for kind, text in shape)
    return Mentions(
        frozenset(names),
        frozenset(words),
        frozenset(calls),
        frozenset(attributes),
        frozenset(commands),
        frozenset(verbs),
        " ".join(sorted(set(signs.split()))),
        bool(shape) and shape[-1][0] == "murky",
    )


_mentions_cached = lru_cache(1024)(mentions_of)


def _scan(text: str, dialect: str) -> Mentions:
    return (_mentions_cached if len(text) < CACHED_LENGTH else mentions_of)(shape_of(text, dialect))


_scan_cached = lru_cache(1024)(_scan)


def scan(text: str, dialect: str) -> Mentions:
    return (_scan_cached if len(text) < CACHED_LENGTH else _scan)(text, dialect)
