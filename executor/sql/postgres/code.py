"""What a piece of SQL or PL/pgSQL calls and does, taken from its tokens. It errs toward too much."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from executor.classify.sql.tokens import string_value, words
from executor.sql.mentions import CACHED_LENGTH, OPENERS, Shape, mentions_of, shape_of

# Functions that are judged by their literal arguments.
_READS_LITERALS = re.compile(r"set_config|crosstab|connectby|query_to_xml|ts_stat", re.IGNORECASE)
# Statements that do more than read and write rows.
_UNACCOUNTABLE = words("""
    abort alter analyse analyze checkpoint cluster comment commit copy create deallocate discard do drop explain
    grant import listen load prepare reassign refresh reindex reset revoke rollback security set truncate unlisten
    vacuum
""")
# A word before one of these is a variable or a column, and starts no statement.
_AFTER_OPERAND = frozenset(
    [*(("sign", sign) for sign in ":=.|"), *(("word", word) for word in ("else", "end", "when"))]
)
# With one of these among its arguments, a call's commas do not count them.
_SPECIAL_ARGUMENTS = frozenset(
    ("word", word) for word in ("order", "from", "for", "in", "placing", "similar")
)
_LOCK_STRENGTHS = frozenset(("word", word) for word in ("update", "share", "no", "key"))
_DOT, _COMMA, _OPEN, _END = (("sign", sign) for sign in ".,(;")
_OPENING, _CLOSING = {_OPEN, ("sign", "[")}, {("sign", ")"), ("sign", "]")}
_AFTER_VERB = {"insert": "into", "delete": "from", "merge": "into"}
# Tokens in UPDATE ONLY (database.schema.table) AS alias SET, with room to spare.
_LONGEST_UPDATE_HEAD = 16
_BEFORE_TARGET = {_OPEN, *(("word", word) for word in ("into", "from", "only"))}
_AS_TEXT = (("sign", ":"), ("sign", ":"), ("word", "text"))
_PADDING = (_END,) * 5


class Call(NamedTuple):
    """Each of `arguments` is a literal's text, or None. There are none if even their number cannot be told."""

    schema: str | None
    name: str
    arguments: tuple[str | None, ...] | None
    # Written as `x.f`, which is nearly always a column.
    is_attribute: bool = False


class Code(NamedTuple):
    names: frozenset[str] = frozenset()
    calls: frozenset[Call] = frozenset()
    signs: str = ""
    # The verbs that write rows.
    verbs: frozenset[str] = frozenset()
    # The names of the tables that it writes.
    targets: frozenset[str] = frozenset()
    # What SET LOCAL sets.
    settings: frozenset[str] = frozenset()
    # It holds something that hides a name.
    murky: bool = False
    # It builds SQL at run time, or has a statement that does more than read and write rows.
    unaccountable: bool = False
    notifies: bool = False
    # It locks rows or tables, or defers constraints, until the transaction ends.
    holds: bool = False
    # It has a DELETE with no WHERE.
    empties: bool = False


def _groups(shape: Shape) -> dict[int, tuple[int, list[int]]]:
    """For each opening bracket: where it closes, and its own commas and special words."""
    groups: dict[int, tuple[int, list[int]]] = {}
    opened: list[tuple[int, list[int]]] = []
    for at, token in enumerate(shape):
        if token in _OPENING:
            opened.append((at, []))
        elif opened and token in _CLOSING:
            start, marks = opened.pop()
            groups[start] = at, marks
        elif opened and (token == _COMMA or token in _SPECIAL_ARGUMENTS):
            opened[-1][1].append(at)
    return groups


def _literal(shape: Shape, start: int, stop: int) -> str | None:
    if stop - start > 4 or shape[start + 1 : stop] not in ((), _AS_TEXT):
        return None
    kind, text = shape[start]
    if kind == "value":
        return text if text.isdigit() else string_value(text)
    return text if kind == "word" and text in ("true", "false") else None


def _arguments(shape: Shape, start: int, stop: int, marks: list[int]) -> tuple[str | None, ...] | None:
    if stop == start + 1:
        return ()
    if shape[start + 1] == ("sign", "*") or any(shape[mark] != _COMMA for mark in marks):
        return None
    edges = zip((start, *marks), (*marks, stop), strict=True)
    return tuple(_literal(shape, before + 1, after) for before, after in edges)


def _calls(shape: Shape, groups: dict[int, tuple[int, list[int]]]) -> Iterator[Call]:
    for at, (kind, name) in enumerate(shape):
        if kind not in ("word", "quoted"):
            continue
        is_qualified = shape[at - 1] == _DOT
        if shape[at + 1] == _OPEN:
            schema = shape[at - 2][1] if is_qualified and shape[at - 2][0] in ("word", "quoted") else None
            yield Call(schema, name, _arguments(shape, at + 1, *groups[at + 1]) if at + 1 in groups else None)
        elif is_qualified:
            yield Call(None, name, (None,), is_attribute=True)


def _has_condition(shape: Shape, at: int, groups: dict[int, tuple[int, list[int]]]) -> bool:
    """Whether the DELETE at `at` has a WHERE. The search ends at the next DELETE, so none is repeated."""
    at += 1
    while shape[at] not in (_END, ("word", "where"), ("word", "delete")) and shape[at] not in _CLOSING:
        at = groups[at][0] + 1 if at in groups else at + 1
    return shape[at] == ("word", "where")


def _is_verb(shape: Shape, at: int) -> bool:
    """Whether a write starts at `at`. `OPEN c FOR UPDATE t SET` is one, and `SELECT ... FOR UPDATE` is not."""
    word = shape[at][1]
    if word != "update":
        return word in _AFTER_VERB and shape[at + 1] == ("word", _AFTER_VERB[word])
    rest = takewhile(lambda token: token != _END, shape[at : at + _LONGEST_UPDATE_HEAD])
    return ("word", "set") in rest


def _target(shape: Shape, at: int) -> Iterator[str]:
    """Each part of the name after the verb at `at`."""
    at += 1
    while shape[at] in _BEFORE_TARGET:
        at += 1
    yield shape[at][1]
    while shape[at + 1] == _DOT:
        at += 2
        yield shape[at][1]


def _local_setting(shape: Shape, at: int) -> str | None:
    """The name after SET LOCAL at `at`."""
    if shape[at + 1] != ("word", "local"):
        return None
    name = shape[at + 2 : at + (5 if shape[at + 3] == _DOT else 3)]
    return "".join(text for _, text in name).lower()


@lru_cache(1024)
def _code(tokens: Shape) -> Code:
    mentions, shape = mentions_of(tokens), tokens + _PADDING
    groups = _groups(shape)
    commands, verbs, targets, settings = (set[str]() for _ in range(4))
    holds = empties = False
    for at, (kind, word) in enumerate(tokens):
        following = shape[at + 1]
        if kind != "word":
            continue
        if _is_verb(shape, at):
            verbs.add(word)
            targets.update(_target(shape, at))
        if (word == "for" and following in _LOCK_STRENGTHS) or (word, following[1]) == ("set", "constraints"):
            holds = True
        elif word == "delete" and following == ("word", "from"):
            empties = empties or not _has_condition(shape, at, groups)
        elif shape[at - 1][1] in OPENERS and following not in _AFTER_OPERAND:
            if word == "set" and (setting := _local_setting(shape, at)):
                settings.add(setting)
            else:
                commands.add(word)
    return Code(
        mentions.names,
        frozenset(_calls(shape, groups)),
        mentions.signs,
        frozenset(verbs),
        frozenset(targets & mentions.names),
        frozenset(settings),
        mentions.murky,
        "execute" in mentions.words or not commands.isdisjoint(_UNACCOUNTABLE),
        "notify" in commands,
        holds or "lock" in commands,
        empties,
    )


def _read(text: str) -> Code:
    shape = shape_of(text, "postgres", with_values=bool(_READS_LITERALS.search(text)))
    return (_code if len(text) < CACHED_LENGTH else _code.__wrapped__)(shape)


_read_cached = lru_cache(1024)(_read)


def read_code(text: str) -> Code:
    """Texts that differ only in their values mostly give equal results."""
    return (_read_cached if len(text) < CACHED_LENGTH else _read)(text)
