"""Brace expansion: `a{b,c}` and `{1..3}`."""

from __future__ import annotations

import re

from executor.classify.shell.values import NUMBER

# A piece of a word, and whether it was typed with no quoting.
Token = tuple[str, bool]

_MOST_WORDS = 256
_MOST_TOKENS = 256
_SEQUENCE = r"(?:(-?\d{1,9})\.\.(-?\d{1,9})|([a-z])\.\.([a-z])|([A-Z])\.\.([A-Z]))(?:\.\.-?(\d{1,9}))?"


class TooComplex(Exception):
    """The word gives too many results, or leans on a corner of bash's matching."""


def _sequence(text: str) -> list[str] | None:
    match = re.fullmatch(_SEQUENCE, text, re.A)
    if not match:
        if re.fullmatch(r"(?:[-+]?\d+|.)\.\.(?:[-+]?\d+|.)(?:\.\..*)?", text):
            raise TooComplex
        return None
    first, last = (end for end in match.groups()[:6] if end)
    start, stop = (int(first), int(last)) if match[1] else (ord(first), ord(last))
    step = max(1, int(match[7] or 1))
    values = range(start, stop + 1, step) if start <= stop else range(start, stop - 1, -step)
    if not match[1]:
        return [chr(value) for value in values]
    if len(values) > _MOST_WORDS // 4:
        if min(start, stop) < 0:
            raise TooComplex
        return [NUMBER, NUMBER]
    width = max(len(first), len(last)) if re.search(r"(?:^|\.)-?0\d", text) else 0
    return [str(value).zfill(width) for value in values]


def expand_braces(tokens: list[Token]) -> list[list[int | str]]:
    """Each word as a list of indexes into `tokens`, and of text that a sequence gave.

    Every unquoted `{`, `,` and `}` must be a token of its own.
    """
    if len(tokens) > _MOST_TOKENS:
        raise TooComplex
    return _expand(tokens, 0, len(tokens))


def _expand(tokens: list[Token], start: int, end: int) -> list[list[int | str]]:
    words: list[list[int | str]] = [[]]
    index = start
    while index < end:
        options: list[list[int | str]] = [[index]]
        if tokens[index] == ("{", True) and (found := _alternatives(tokens, index, end)):
            options, index = found
        if len(words) * len(options) > _MOST_WORDS:
            raise TooComplex
        words = [word + option for word in words for option in options]
        index += 1
    return words


def _alternatives(tokens: list[Token], opening: int, end: int) -> tuple[list[list[int | str]], int] | None:
    """The words that the brace at `opening` gives, and where it closes. None if it is plain text."""
    level, cuts = 0, [opening]
    for index in range(opening + 1, end):
        text, bare = tokens[index]
        if not bare:
            continue
        if text == "," and not level:
            cuts.append(index)
        elif text == "{" or (text == "}" and level):
            level += 1 if text == "{" else -1
        elif text == "}" and len(cuts) > 1:
            bounds = zip(cuts, [*cuts[1:], index], strict=True)
            return [word for left, right in bounds for word in _expand(tokens, left + 1, right)], index
        elif text == "}":
            inside, inside_bare = tokens[opening + 1]
            if index == opening + 2 and inside_bare and (values := _sequence(inside)):
                return [[value] for value in values], index
            rest = tokens[index + 1 : end]
            if rest.count(("}", True)) > rest.count(("{", True)) and (",", True) in rest:
                raise TooComplex  # bash may read on, to a later `}`
            return None
    return None
