"""Which value a name holds, in one pass over the tree.

A binding is believed at a read only when it has certainly run, and no other binding of that name can have
run since: its block is still open, and no loop or postponed body around the read holds a later one.
"""

import ast
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from executor.classify.python.values import FUNCTION, UNTRACKED, Value, library

Position = tuple[int, int]
_NOWHERE: Position = (0, 0)
_END_OF_TEXT: Position = (1 << 62, 0)


@dataclass
class _CodeBlock:
    depth: int
    # A binding before this point may run between the block's start and a read inside it.
    reach: Position
    open: bool = True


class _NameBinding(NamedTuple):
    value: Value
    block: _CodeBlock
    position: Position


def imported(statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> tuple[str, Value]:
    """The name that an import binds, and its value."""
    if isinstance(statement, ast.ImportFrom):
        module = "." * statement.level + (statement.module or "")
        return alias.asname or alias.name, library(f"{module}.{alias.name}")
    package = alias.name.partition(".")[0]
    return (alias.asname, library(alias.name)) if alias.asname else (package, library(package))


def _start(node: ast.AST) -> Position:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


class NameBindings:
    def __init__(self, tree: ast.Module, defined: Collection[str]) -> None:
        self.defined = frozenset(defined)
        self.packages: set[str] = set()
        self._positions: defaultdict[str, list[Position]] = defaultdict(list)
        self._declared: dict[str, Value] = {}
        self._reads: Counter[str] = Counter()
        self._volatile: set[str] = set()
        self._survey(tree)
        self._blocks = [_CodeBlock(0, _NOWHERE)]
        self._bindings: dict[str, _NameBinding] = {}
        self._shadowed: list[dict[str, _NameBinding | None]] = []

    def _survey(self, tree: ast.Module) -> None:
        for node in ast.walk(tree):
            match node:
                case ast.Name(id=name, ctx=ast.Load()):
                    self._reads[name] += 1
                case ast.Name(id=name) | ast.arg(arg=name):
                    self._declare(name, node, UNTRACKED)
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    self._declare(node.name, node, UNTRACKED if node.decorator_list else FUNCTION)
                case ast.Import() | ast.ImportFrom():
                    for alias in node.names:
                        name, value = imported(node, alias)
                        self._declare(name, alias, value)
                        self.packages.add(value.name.partition(".")[0])
                case (
                    ast.ExceptHandler(name=str(name))
                    | ast.MatchAs(name=str(name))
                    | ast.MatchStar(name=str(name))
                    | ast.MatchMapping(rest=str(name))
                ):
                    self._declare(name, node, UNTRACKED)
                case ast.Global() | ast.Nonlocal():
                    self._volatile.update(node.names)
                case ast.NamedExpr():
                    self._volatile.add(node.target.id)
                case ast.AugAssign(target=ast.Name(id=name)):
                    self._reads[name] += 1
        for positions in self._positions.values():
            positions.sort()

    def _declare(self, name: str, node: ast.AST, value: Value) -> None:
        self._positions[name].append(_start(node))
        self._declared[name] = value if self._declared.get(name, value) == value else UNTRACKED

    @property
    def at_top_level(self) -> bool:
        return len(self._blocks) == 1

    @contextmanager
    def branch(self, reach: Position = _NOWHERE) -> Iterator[None]:
        """Code that may not run, or may stop half way."""
        block = _CodeBlock(len(self._blocks), reach)
        self._blocks.append(block)
        yield
        self._blocks.pop().open = False

    @contextmanager
    def loop(self, node: ast.stmt) -> Iterator[None]:
        with self.branch((node.end_lineno or node.lineno, node.end_col_offset or 0)):
            yield

    @contextmanager
    def scope(self, *, postponed: bool) -> Iterator[None]:
        """Code with names of its own, which may run at any later time if `postponed`."""
        self._shadowed.append({})
        with self.branch(_END_OF_TEXT if postponed else _NOWHERE):
            yield
        for name, binding in self._shadowed.pop().items():
            if binding is None:
                self._bindings.pop(name, None)
            else:
                self._bindings[name] = binding

    def bind(self, name: str, node: ast.AST, value: Value) -> None:
        # With a second reader, a list may have been changed in place.
        if value.is_list and self._reads[name] > 1:
            value = UNTRACKED
        self._remember(name)
        self._bindings[name] = _NameBinding(value, self._blocks[-1], _start(node))

    def forget(self, name: str) -> None:
        self._remember(name)
        self._bindings.pop(name, None)

    def _remember(self, name: str) -> None:
        if self._shadowed:
            self._shadowed[-1].setdefault(name, self._bindings.get(name))

    def certain(self, name: str) -> Value | None:
        binding = self._bindings.get(name)
        if binding is None or not binding.block.open or name in self._volatile:
            return None
        reach = max((block.reach for block in self._blocks[binding.block.depth + 1 :]), default=_NOWHERE)
        positions = self._positions[name]
        following = bisect_right(positions, binding.position)
        if following < len(positions) and positions[following] < reach:
            return None
        # A body that outlives one turn of a loop can also meet the earlier bindings of the next turn.
        if reach == _END_OF_TEXT and len(positions) > 1:
            outer = self._blocks[: binding.block.depth + 1]
            if any(_NOWHERE < block.reach < _END_OF_TEXT for block in outer):
                return None
        # A single reader that runs again may meet a list that its first run gave away.
        return UNTRACKED if binding.value.is_list and reach != _NOWHERE else binding.value

    def declared(self, name: str) -> Value | None:
        """What all the bindings of a name agree on. None if the code never binds it."""
        return self._declared.get(name)
