"""Which statements that commit by themselves can be undone, by their text."""

from enum import StrEnum
from typing import NamedTuple

from executor.model.sql import Statement
from executor.sql.mysql.values import quote
from executor.sql.mysql.words import Named, Span, Unreadable, Words

_INDEX_KINDS = ("unique", "fulltext", "spatial")
# What would make a new table hold rows or reach outside the database.
_NOT_IN_A_NEW_TABLE = frozenset(
    {"select", "values", "directory", "tablespace", "connection", "sequence", "versioning"}
)
# What would change the existing rows or columns, or fill a new column with a different value in each row.
_NOT_IN_AN_ADDITION = frozenset({"primary", "auto_increment", "serial", "partition", "period", "versioning"})


class Removal(NamedTuple):
    """DROP TABLE, or else TRUNCATE."""

    names: list[Named]
    drops: bool
    if_exists: bool = False


class Kind(StrEnum):
    CREATE = "create"
    ALTER = "alter"
    RENAME = "rename"
    DROP_VIEW = "drop view"


class Alteration(NamedTuple):
    kind: Kind
    names: list[Named]
    # The statement that takes a renaming back.
    inverse: str = ""
    # Every word of an ALTER that may be a name, quoted and in lower case.
    mentions: frozenset[str] = frozenset()


def _past(words: Words, at: int, *phrase: str) -> int:
    """Past an optional phrase."""
    return at + len(phrase) if tuple(words.within((at, at + len(phrase)))) == phrase else at


def _removal(words: Words) -> Removal | None:
    start = _past(words, 1, "table") if words[0] == "truncate" else _past(words, 2, "if", "exists")
    names = []
    for first, last in words.items(start, words.end):
        name, end = words.table(first)
        if words.skip(("restrict", "cascade"), end) != last:
            return None
        names.append(name)
    if words[0] == "truncate":
        return Removal(names, drops=False) if len(names) == 1 else None
    return Removal(names, True, start > 2) if names else None


def _altering(words: Words, name: Named) -> Alteration:
    mentions = frozenset(quote(words.name(at)).lower() for at in range(words.end) if words.is_name(at))
    return Alteration(Kind.ALTER, [name], mentions=mentions)


def _renaming(moves: list[tuple[Named, Named]]) -> Alteration:
    back = ", ".join(f"{quote(new[1])} TO {quote(old[1])}" for old, new in reversed(moves))
    return Alteration(Kind.RENAME, [name for move in moves for name in move], f"RENAME TABLE {back}")


def _create(words: Words) -> Alteration | None:
    if words[1] == "table":
        name, at = words.table(_past(words, 2, "if", "not", "exists"))
        rest = words.within((at, words.end))
        engines = [words.skip(("=",), n + 1) for n in range(at, words.end) if words[n] == "engine"]
        is_local = all(words[n] == "innodb" for n in engines if n > words.after(at))
        is_empty = not {"table", *_NOT_IN_A_NEW_TABLE} & set(rest)
        return Alteration(Kind.CREATE, [name]) if is_local and is_empty else None
    if words[words.skip(_INDEX_KINDS, 1)] == "index":
        return _altering(words, words.table(words.find(("on",), 0) + 1)[0])
    view = words.find(("view", "replace", "definer", "function", "procedure", "trigger", "event"), 1)
    if words[view] == "view" and words[1] in ("view", "algorithm", "sql"):
        return Alteration(Kind.CREATE, [words.table(_past(words, view + 1, "if", "not", "exists"))[0]])
    return None


def _is_invertible(words: Words, span: Span) -> bool:
    clause = words.within(span)
    if clause[0] == "add":
        computes = any((words[at], words[at + 1]) == ("default", "(") for at in range(*span))
        calls = any(
            words[at] == "default" and words[at + 2] == "(" and "now" not in clause for at in range(*span)
        )
        return not (computes or calls) and _NOT_IN_AN_ADDITION.isdisjoint(clause)
    if clause[0] == "drop":
        return (
            words[span[0] + 1] in ("index", "key", "foreign") and words.name(span[1] - 1).lower() != "primary"
        )
    if clause[0] == "alter":
        at = words.skip(("column",), span[0] + 1) + 1
        return words[at] in ("set", "drop") and words[at + 1] == "default"
    return clause[0] in ("algorithm", "lock")


def _alter(words: Words) -> Alteration | None:
    name, at = words.table(2)
    clauses = list(words.items(at, words.end))
    if len(clauses) == 1 and words[at] == "rename":
        if words[at + 1] in ("column", "index", "key"):
            old, new = quote(words.name(at + 2)), quote(words.name(at + 4))
            inverse = f"ALTER TABLE {quote(name[1])} RENAME {words[at + 1]} {new} TO {old}"
            return Alteration(Kind.RENAME, [name], inverse) if at + 5 == words.end else None
        target, end = words.table(words.skip(("to", "as"), at + 1))
        return _renaming([(name, target)]) if end == words.end else None
    is_invertible = all(first < last and _is_invertible(words, (first, last)) for first, last in clauses)
    return _altering(words, name) if clauses and is_invertible else None


def _rename(words: Words) -> Alteration | None:
    moves = []
    for first, last in words.items(2, words.end):
        old, at = words.table(first)
        new, end = words.table(at + 1)
        if words[at] != "to" or end != last:
            return None
        moves.append((old, new))
    return _renaming(moves) if moves else None


def _drop(words: Words) -> Alteration | None:
    at = _past(words, 2, "if", "exists")
    if words[1] == "index" and words.name(at).lower() != "primary":
        return _altering(words, words.table(at + 2)[0])
    name, end = words.table(at)
    return Alteration(Kind.DROP_VIEW, [name]) if words[1] == "view" and end == words.end else None


def parse_definition(statement: Statement) -> Removal | Alteration | None:
    """None where undo does not cover it."""
    try:
        words = Words(statement.text)
        if words[0] == "truncate" or (words[0] == "drop" and words[1] in ("table", "tables")):
            return _removal(words)
        if words[0] in ("alter", "rename") and words[1] == "table":
            return _alter(words) if words[0] == "alter" else _rename(words)
        if words[0] in ("create", "drop"):
            return _create(words) if words[0] == "create" else _drop(words)
    except Unreadable:
        pass
    return None
