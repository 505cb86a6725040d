"""Where each statement ends. Inside the body of a trigger, routine or rule, a semicolon ends nothing."""

from collections.abc import Iterator

from executor.classify.sql.dialects import MYSQL, POSTGRES, SQLITE
from executor.classify.sql.tokens import BRACKETS, words

_HEAD = words("explain query plan create or replace temp temporary")
_STORED_PROGRAMS = words("procedure function trigger event")
_OTHER_BLOCKS = words("if loop while repeat for")
# Enough for CREATE OR REPLACE DEFINER = 'user'@'host' AGGREGATE FUNCTION, in executable comments.
_HEAD_LENGTH = 16


def split(keys: list[str], dialect: str) -> Iterator[tuple[int, int]]:
    """The token range of each statement that is not empty."""
    start = 0
    while start < len(keys):
        stop = _semicolon(keys, start)
        if start < stop < len(keys):
            stop = _end_of_body(keys, start, stop, dialect)
        if start < stop:
            yield start, stop
        start = stop + 1


def is_stored_program(keys: list[str]) -> bool:
    """Whether MySQL reads a compound statement in what starts with these keys."""
    if keys[:3] == ["begin", "not", "atomic"]:
        return True
    head = [key for key in keys[:_HEAD_LENGTH] if key.isidentifier()]
    kind = next((key for key in head if key in _STORED_PROGRAMS or key in ("table", "view", "index")), None)
    return head[:1] in (["create"], ["alter"]) and kind in _STORED_PROGRAMS


def _semicolon(keys: list[str], start: int) -> int:
    try:
        return keys.index(";", start)
    except ValueError:
        return len(keys)


def _end_of_body(keys: list[str], start: int, first: int, dialect: str) -> int:
    head = keys[start : min(first, start + _HEAD_LENGTH)]
    if dialect == MYSQL:
        return _end_of_blocks(keys, start) if is_stored_program(head) else first
    if "create" not in head[:4]:
        return first
    kind = next((key for key in head if key not in _HEAD), "")
    if dialect == SQLITE and kind == "trigger":
        return _after_end(keys, first)
    if dialect == POSTGRES and kind in ("function", "procedure") and _has_atomic_body(keys, start, first):
        return _after_end(keys, first)
    if dialect == POSTGRES and kind == "rule":
        return next((index for index in _outside_brackets(keys, start) if keys[index] == ";"), len(keys))
    return first


def _outside_brackets(keys: list[str], start: int, stop: int | None = None) -> Iterator[int]:
    depth = 0
    for index in range(start, len(keys) if stop is None else stop):
        depth += BRACKETS.get(keys[index], 0)
        if depth <= 0:
            yield index


def _has_atomic_body(keys: list[str], start: int, stop: int) -> bool:
    for index in _outside_brackets(keys, start, stop):
        if keys[index : index + 2] == ["begin", "atomic"]:
            return keys[index + 2] != "end"
    return False


def _after_end(keys: list[str], semicolon: int) -> int:
    """Every statement of a body ends in a semicolon, so only `; END` closes it, and CASE needs no counting."""
    while semicolon < len(keys) and keys[semicolon + 1 : semicolon + 2] != ["end"]:
        semicolon = _semicolon(keys, semicolon + 1)
    return _semicolon(keys, semicolon + 1)


def _end_of_blocks(keys: list[str], start: int) -> int:
    """MySQL reserves neither BEGIN nor END, so this can be misled. A stored program is always `unknown`."""
    depth = 0
    for index in range(start, len(keys)):
        key = keys[index]
        if key == ";" and depth <= 0:
            return index
        if keys[index - 1] == ".":
            continue
        if key == "begin" or (key == "case" and keys[index - 1] != "end"):
            depth += 1
        elif key == "end" and _OTHER_BLOCKS.isdisjoint(keys[index + 1 : index + 2]):
            depth -= 1
    return len(keys)
