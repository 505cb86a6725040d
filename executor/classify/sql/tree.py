"""Parses a query with sqlglot, and lists the tables in its tree.

Some inputs take sqlglot exponential time, and long chains overflow its compiled build's stack. So each parse
has a budget of nodes, and a long one gets a stack of its own.
"""

import logging
import re
import threading
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

from sqlglot import exp
from sqlglot.dialects.dialect import Dialect
from sqlglot.errors import ParseError
from sqlglot.tokenizer_core import Token

from executor.model.sql import TableName
from executor.util.forks import no_fork

_MAX_TOKENS = 200_000
_ROUGH_TOKEN = r"""'[^']*'?|"[^"]*"?|`[^`]*`?|[^\s'"`]+"""
_NODES_PER_TOKEN = 8
_SPARE_NODES = 2_000
_FITS_ANY_STACK = 400  # tokens
_STACK_PAGE = 1 << 20
_TOKENS_PER_PAGE = 500
_LONGEST_CACHED = 4_000
_WRITERS = (exp.Insert, exp.Update, exp.Delete, exp.Merge)
_NOT_A_STATEMENT = (exp.Command, exp.Alias, exp.Column, exp.Paren, exp.Tuple, exp.Condition)

_stack_size_lock = threading.Lock()
# With no handler at all, Python would print sqlglot's warnings on stderr.
logging.getLogger("sqlglot").addHandler(logging.NullHandler())


class ParsedQuery(NamedTuple):
    reads: tuple[TableName, ...] = ()
    aliases: tuple[tuple[str, TableName], ...] = ()  # every table, by the name that the query uses for it
    writes: bool = False
    error: str | None = None


class _WithScope(NamedTuple):
    """The names of one WITH list, of which the first `visible` hide a table."""

    positions: dict[str, int]
    visible: int
    outer: "_WithScope | None"


def read_tree(shape: str, dialect: str) -> ParsedQuery:
    return read_cached(shape, dialect) if len(shape) <= _LONGEST_CACHED else _read(shape, dialect)


@cache
def _grammar(dialect: str) -> Dialect:
    return Dialect.get_or_raise(dialect)


def _read(shape: str, dialect: str) -> ParsedQuery:
    too_long = ParsedQuery(error=f"it has more than {_MAX_TOKENS:,} tokens besides its lists of values")
    # sqlglot's tokens are large, so they are not made only to be counted.
    if len(shape) > _MAX_TOKENS and any(islice(re.finditer(_ROUGH_TOKEN, shape), _MAX_TOKENS, None)):
        return too_long
    try:
        tokens = _grammar(dialect).tokenize(shape)
    except Exception:
        return ParsedQuery(error="it holds a token that is not SQL")
    if len(tokens) <= _FITS_ANY_STACK:
        return _parse(tokens, shape, dialect)
    if len(tokens) > _MAX_TOKENS:
        return too_long
    trees: list[ParsedQuery] = []
    thread = threading.Thread(target=lambda: trees.append(_parse(tokens, shape, dialect)), daemon=True)
    with no_fork, _stack_size_lock:
        usual = threading.stack_size((16 + len(tokens) // _TOKENS_PER_PAGE) * _STACK_PAGE)
        try:
            thread.start()
        except RuntimeError:
            return ParsedQuery(error="there is not enough memory to parse it")
        finally:
            threading.stack_size(usual)
    thread.join()
    return trees[0]


read_cached = lru_cache(maxsize=1024)(_read)


def _parse(tokens: list[Token], shape: str, dialect: str) -> ParsedQuery:
    budget = _SPARE_NODES + _NODES_PER_TOKEN * len(tokens)
    try:
        roots = _grammar(dialect).parser(max_nodes=budget).parse(tokens, shape)
        if len(roots) != 1 or roots[0] is None or isinstance(roots[0], _NOT_A_STATEMENT):
            return ParsedQuery(error="it is not one whole statement")
        return _walk(roots[0])
    except ParseError as error:
        near = error.errors[0].get("highlight") if error.errors else None
        return ParsedQuery(
            error=f"its syntax is not understood near {near[:40]!r}" if near else "its syntax is wrong"
        )
    except RecursionError:
        return ParsedQuery(error="it is nested too deeply")
    except Exception:  # sqlglot also raises TypeError, IndexError and others on odd input
        return ParsedQuery(error="its syntax is not understood")


def _walk(root: exp.Expr) -> ParsedQuery:
    reads: dict[TableName, None] = {}
    aliases = []
    writes = False
    pending: list[tuple[exp.Expr, _WithScope | None]] = [(root, None)]
    while pending:
        node, scope = pending.pop()
        if isinstance(node, exp.Column):
            continue
        if isinstance(node, exp.Table) and isinstance(node.this, exp.Identifier | exp.Dot):
            table = TableName(node.db or None, node.name)
            if node.arg_key != "tables":  # MySQL's DELETE a FROM t a
                aliases.append((node.alias_or_name, table))
            if not _is_target(node) and (table.schema or not _is_hidden(table.name, scope)):
                reads[table] = None
        writes = writes or isinstance(node, _WRITERS)
        clause = node.args.get("with_")
        if clause:
            positions = {cte.alias: position for position, cte in enumerate(clause.expressions)}
            for position, cte in enumerate(clause.expressions):
                visible = len(positions) if clause.args.get("recursive") else position
                pending.append((cte, _WithScope(positions, visible, scope)))
            scope = _WithScope(positions, len(positions), scope)
        pending += [(child, scope) for child in node.iter_expressions(reverse=True) if child is not clause]
    return ParsedQuery(tuple(reads), tuple(aliases), writes)


def _is_target(table: exp.Table) -> bool:
    node = table.parent if isinstance(table.parent, exp.Schema) else table
    return node.arg_key in ("this", "tables") and isinstance(node.parent, (*_WRITERS, exp.Into))


def _is_hidden(name: str, scope: _WithScope | None) -> bool:
    while scope is not None:
        if scope.positions.get(name, scope.visible) < scope.visible:
            return True
        scope = scope.outer
    return False
