"""PostgreSQL's DO blocks and function bodies: code that a statement holds as a string."""

from collections.abc import Iterator
from typing import NamedTuple

from executor.classify.sql.dialects import POSTGRES
from executor.classify.sql.lexer import lex
from executor.classify.sql.tokens import STRING, SqlTokens, words

_MAX_DEPTH = 100
_STATEMENTS = words("alter call comment create delete drop insert merge update")
_EXPRESSIONS = words("assert continue exit get perform raise return select")
_STRUCTURE = words("begin else exception loop")
# Each opens a condition, which runs to the first of its closing word outside parentheses.
_CONDITIONS = {
    **dict.fromkeys(("if", "elsif", "elseif", "when"), "then"),
    **dict.fromkeys(("for", "foreach", "while"), "loop"),
}
_NOT_IN_EXPRESSIONS = words("execute insert update delete merge explain cursor ;")


class BlockPart(NamedTuple):
    """An SQL statement, or else an expression or a query, which changes things only by what it calls."""

    tokens: SqlTokens
    is_statement: bool


def _tokens(text: str) -> SqlTokens | None:
    keys, spans, error = lex(text, POSTGRES, False, _MAX_DEPTH)
    return None if error else SqlTokens(text, POSTGRES, keys, spans)


def _block_source(tokens: SqlTokens) -> str | None:
    body = tokens.skip(1, "language", "plpgsql")
    if tokens.keys[body] != STRING or tokens.skip(body + 1, "language", "plpgsql") != tokens.count:
        return None
    return tokens.string(body)


def _pieces(tokens: SqlTokens) -> Iterator[SqlTokens]:
    start = 0
    while start < tokens.count:
        stop = tokens.find(";", start=start)
        stop = tokens.count if stop is None else stop
        yield tokens.slice(start, stop)
        start = stop + 1


def _without_into(statement: SqlTokens) -> SqlTokens:
    """RETURNING ... INTO names variables, and no table."""
    returning = statement.find("returning")
    into = None if returning is None else statement.find("into", start=returning)
    is_last = into is not None and "(" not in statement.keys[into:]
    return statement.slice(0, into) if is_last else statement


def _parts(tokens: SqlTokens) -> Iterator[BlockPart | None]:
    """None stands for what no rule covers."""
    declaring = False
    for piece in _pieces(tokens):
        keys, at = piece.keys, 0
        while True:
            if keys[at] == "declare" or keys[at] == "begin":
                declaring, at = keys[at] == "declare", at + 1
            elif declaring:
                break
            elif keys[at] in _STRUCTURE:
                at += 1
            elif keys[at] in _CONDITIONS and (end := piece.find(_CONDITIONS[keys[at]], start=at)):
                # In `a.then` or inside square brackets, the word closes nothing.
                is_whole = keys[end - 1] != "." and keys[at:end].count("[") == keys[at:end].count("]")
                yield BlockPart(piece.slice(at + 1, end), False) if is_whole else None
                at = end + 1
            else:
                break
        if at >= piece.count or (not declaring and keys[at] in ("end", "null") and piece.count - at <= 2):
            continue
        if declaring or keys[at] in _EXPRESSIONS or keys[at + 1] in (":=", "="):
            yield BlockPart(piece.slice(at + 1), False)
        elif keys[at] in _STATEMENTS:
            yield BlockPart(_without_into(piece.slice(at)), True)
        else:
            yield None


def read_block(tokens: SqlTokens) -> list[BlockPart] | None:
    """The parts of a DO block, whichever of them run. None if any cannot be read."""
    source = _block_source(tokens)
    # Where `\'` ends a string depends on a setting.
    body = None if source is None or "\\'" in source else _tokens(source)
    if body is None:
        return None
    parts = []
    for part in _parts(body):
        if part is None or not (part.is_statement or _NOT_IN_EXPRESSIONS.isdisjoint(part.tokens.keys)):
            return None
        parts.append(part)
    return parts


def block_parts(text: str) -> list[tuple[str, bool]]:
    """The text of each part of a DO block that can be read, and whether it is a statement."""
    tokens = _tokens(text)
    parts = (tokens and read_block(tokens)) or []
    return [(each.text[slice(*each.span())], is_statement) for each, is_statement in parts if each.count]


def quoted_code(text: str) -> str | None:
    """The string that CREATE FUNCTION stores. "" if there is none, and None if it cannot be read."""
    tokens = _tokens(text)
    if tokens is None:
        return None
    at = tokens.find("as", STRING)
    return "" if at is None else tokens.string(at + 1)
