"""The parts of an INSERT, REPLACE, UPDATE or DELETE. Capture makes guesses from them, and checks each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from executor.sql.mysql.values import quote
from executor.sql.mysql.words import Span, Unreadable, Words

_VERBS = ("insert", "replace", "update", "delete")
_MODIFIERS = ("low_priority", "high_priority", "delayed", "quick", "ignore", "into")
_QUERY_STARTS = ("select", "with", "values", "table")
_JOINS = (",", "join", "straight_join")
_CLAUSES = ("where", "order", "limit", "returning")
_NO_ALIASES = frozenset(
    {
        *_JOINS,
        *_CLAUSES,
        "inner",
        "cross",
        "left",
        "right",
        "natural",
        "on",
        "using",
        "use",
        "force",
        "ignore",
        "for",
    }
)


class Source(NamedTuple):
    """A table that a statement names."""

    schema: str | None
    table: str
    alias: str | None

    def is_called(self, name: str) -> bool:
        return name.lower() == (self.alias or self.table).lower()

    @property
    def owner(self) -> str:
        """What goes before the name of one of its columns."""
        parts = [self.alias] if self.alias else [self.schema, self.table]
        return "".join(f"{quote(part)}." for part in parts if part)


class Assignment(NamedTuple):
    # The table or alias before the dot.
    owner: str | None
    column: str
    value: Span


@dataclass(slots=True)
class Insert:
    words: Words
    target: Source
    replaces: bool
    # The columns that ON DUPLICATE KEY UPDATE sets.
    updates: list[str] = field(default_factory=list)
    columns: list[str] | None = None
    # The values of each row, or else the query that gives them.
    rows: list[list[Span]] = field(default_factory=list)
    query: Span | None = None
    returns: bool = False


@dataclass(slots=True)
class Modify:
    """An UPDATE, or with no assignments a DELETE."""

    words: Words
    # WITH and its queries.
    prefix: Span
    tables: Span
    # WHERE, ORDER BY and LIMIT.
    clauses: Span
    sources: list[Source]
    assignments: list[Assignment] = field(default_factory=list)
    # The tables or aliases that it deletes from, where it names them apart.
    targets: list[str] = field(default_factory=list)

    def select(self, what: str, most: int) -> str:
        """A query over the rows that the statement picks."""
        prefix, tables, clauses = (self.words.sql(*span) for span in (self.prefix, self.tables, self.clauses))
        is_limited = self.words.find(("limit",), *self.clauses) < self.clauses[1]
        return f"{prefix} SELECT {what} FROM {tables} {clauses}" + ("" if is_limited else f" LIMIT {most}")


def _table(words: Words, at: int) -> tuple[Source, int]:
    name, at = words.table(at)
    if words[at] == "partition":
        at = words.after(at + 1)
    return Source(*name, None), at


def _sources(words: Words, at: int, end: int) -> Iterator[Source]:
    while at < end:
        if words[at] == "(":
            if words[words.skip(("(",), at)] not in _QUERY_STARTS:
                yield from _sources(words, at + 1, words.after(at) - 1)
        else:
            source, at = _table(words, at)
            at = words.skip(("as",), at)
            has_alias = at < end and words.is_name(at) and words[at] not in _NO_ALIASES
            yield source._replace(alias=words.name(at) if has_alias else None)
        at = words.find(_JOINS, at, end)
        # USE INDEX FOR JOIN joins nothing.
        while at < end and words[at - 1] == "for":
            at = words.find(_JOINS, at + 1, end)
        at += 1


def _assignments(words: Words, start: int, end: int) -> Iterator[Assignment]:
    for first, last in words.items(start, end):
        path, at = words.path(first)
        if words[at] not in ("=", ":="):
            raise Unreadable
        yield Assignment(path[-2] if len(path) > 1 else None, path[-1], (at + 1, last))


def _insert(words: Words, at: int, replaces: bool) -> Insert:
    target, at = _table(words, at)
    insert, end = Insert(words, target, replaces), words.find(("returning",), at)
    insert.returns = end < words.end
    for number, pair in enumerate(pairwise(words.within((0, words.end)))):
        if pair == ("duplicate", "key"):
            insert.updates = [one.column for one in _assignments(words, number + 3, end)]
            end = number - 1
    if words[at] == "(" and words[words.skip(("(",), at)] not in _QUERY_STARTS:
        insert.columns = [words.name(last - 1) for _, last in words.items(at + 1, words.after(at) - 1)]
        at = words.after(at)
    if words[at] in ("values", "value"):
        for first, _ in words.items(at + 1, words.find(("as",), at, end)):
            bracket = words.skip(("row",), first)
            insert.rows.append(list(words.items(bracket + 1, words.after(bracket) - 1)))
    elif words[at] == "set":
        assignments = list(_assignments(words, at + 1, words.find(("as",), at, end)))
        insert.columns, insert.rows = (
            [one.column for one in assignments],
            [[one.value for one in assignments]],
        )
    else:
        insert.query = (at, end)
    return insert


def _update(words: Words, prefix: Span, at: int) -> Modify:
    middle = words.find(("set",), at)
    clauses = words.find(_CLAUSES, middle)
    assignments = list(_assignments(words, middle + 1, clauses))
    if not assignments:
        raise Unreadable
    ending = (clauses, words.find(("returning",), clauses))
    return Modify(words, prefix, (at, middle), ending, list(_sources(words, at, middle)), assignments)


def _delete(words: Words, prefix: Span, at: int) -> Modify:
    clauses = words.find(_CLAUSES, at)
    if words[at] != "from":
        named = (at, words.find(("from",), at))
    elif (using := words.find(("using",), at, clauses)) < clauses:
        named = (at + 1, using)
    else:
        named = (at, at)
    tables, ending = (named[1] + 1, clauses), (clauses, words.find(("returning",), clauses))
    targets = [words.path(first)[0][-1] for first, _ in words.items(*named)]
    return Modify(words, prefix, tables, ending, list(_sources(words, *tables)), targets=targets)


def parse_write(text: str, values: Sequence[object]) -> Insert | Modify | None:
    """None for any other statement, and for a form that is not known here."""
    try:
        words = Words(text, values)
        verb = words.find(_VERBS, 0) if words[0] == "with" else 0
        at = words.skip(_MODIFIERS, verb + 1)
        if words[0] in ("insert", "replace"):
            return _insert(words, at, replaces=words[0] == "replace")
        if words[verb] == "update":
            return _update(words, (0, verb), at)
        return _delete(words, (0, verb), at) if words[verb] == "delete" else None
    except Unreadable:
        return None
