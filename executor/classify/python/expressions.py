"""The walk over expressions, and the binding of names to their values."""

import ast
import builtins
from collections.abc import Callable, Iterable

from executor.classify.python import harmless
from executor.classify.python.calls import CallWalker
from executor.classify.python.names import NameBindings
from executor.classify.python.recorder import CallSite, EffectRecorder
from executor.classify.python.values import (
    FUNCTION,
    HOLE,
    UNTRACKED,
    Value,
    ValueKind,
    concatenate,
    constant,
    derive,
    either,
    join_paths,
    library,
)

MAX_DEPTH = 100
_PRESET = frozenset(dir(builtins)) - {"_"} | {
    "__file__",
    "__builtins__",
    "__annotations__",
    "exit",
    "quit",
    "help",
}


class ExpressionWalker(CallWalker):
    def __init__(
        self, recorder: EffectRecorder, names: NameBindings, is_local_module: Callable[[str], bool] | None
    ) -> None:
        super().__init__(recorder, names, is_local_module)
        self.depth = 0
        self.in_class_body = False
        # A name that holds something dangerous anywhere must be certain wherever it is read.
        self._dangerous: dict[str, Value] = {}
        self._uncertain_reads: list[ast.Name] = []

    def finish(self) -> None:
        for node in self._uncertain_reads:
            if node.id in self._dangerous:
                self.escape(self._dangerous[node.id], node)

    def consume(self, *nodes: ast.expr | None) -> None:
        """Evaluate expressions whose values are not followed any further."""
        for node in nodes:
            if node is not None:
                self.escape(self.evaluate(node), node)

    def kept(self, node: ast.expr) -> Value:
        """Evaluate an expression whose value may also be reached in ways that are not followed."""
        value = self.evaluate(node)
        self.escape(value, node)
        return UNTRACKED if value.is_list else value

    def evaluate(self, node: ast.expr) -> Value:
        if self.depth >= MAX_DEPTH:
            self.recorder.unknown(node, f"run code that is nested more than {MAX_DEPTH} deep")
            return UNTRACKED
        self.depth += 1
        value = self._evaluate(node)
        self.depth -= 1
        return value

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return constant(node.value)
            case ast.Name():
                return self._read(node)
            case ast.Call():
                return self._call(node)
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value), node.attr, node)
            case ast.JoinedStr():
                return concatenate(*map(self.evaluate, node.values))
            case ast.FormattedValue():
                value = self.evaluate(node.value)
                self.consume(node.format_spec)
                return value if node.conversion == -1 and node.format_spec is None else UNTRACKED
            case ast.BinOp():
                return self.operate(self.evaluate(node.left), node.op, self.evaluate(node.right), node)
            case ast.List() | ast.Tuple():
                if not any(isinstance(item, ast.Starred) for item in node.elts):
                    return Value(ValueKind.LIST, items=tuple(map(self.evaluate, node.elts)))
                self.consume(*node.elts)
            case ast.Subscript():
                self.element(node.value)
                self.consume(node.slice)
            case ast.Compare():
                self._compare(node)
            case ast.IfExp():
                self.evaluate(node.test)
                with self.names.branch():
                    return either([self.kept(node.body), self.kept(node.orelse)])
            case ast.BoolOp():
                with self.names.branch():
                    return either(map(self.kept, node.values))
            case ast.NamedExpr():
                value = self.kept(node.value)
                self.bind(node.target.id, node.target, value)
                return value
            case ast.Lambda():
                self.function(node.args, lambda: self.consume(node.body))
                return FUNCTION
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                self._comprehension(node, node.generators, node.elt)
            case ast.DictComp():
                self._comprehension(node, node.generators, node.key, node.value)
            case ast.Dict():
                self.consume(*node.keys, *node.values)
            case ast.Set():
                self.consume(*node.elts)
            case ast.Slice():
                self.consume(node.lower, node.upper, node.step)
            case ast.UnaryOp():
                self.consume(node.operand)
            case ast.Starred() | ast.Await() | ast.Yield() | ast.YieldFrom():
                self.consume(node.value)
            case _:
                self.recorder.unknown(node, "run a kind of expression that is not known")
        return UNTRACKED

    def _read(self, node: ast.Name) -> Value:
        name = node.id
        value = self.names.certain(name)
        if value is not None:
            return value
        declared = self.names.declared(name)
        if name in self.names.defined or (declared is None and name not in _PRESET):
            self.recorder.unknown(node, f"use {name}, which may hold anything that earlier code left in it")
            # Most likely it is what its name says, and those effects are worth telling.
            if declared is None and name not in _PRESET:
                return library(name) if name in ("os", "shutil", "subprocess", "requests") else UNTRACKED
        if declared is None:
            return library(f"builtins.{name}")
        if name in _PRESET:
            builtin = library(f"builtins.{name}")
            self.escape(builtin, node)
            # `from io import open` and the like: either of two functions may be meant.
            declared = declared if declared.kind is ValueKind.FUNCTION else UNTRACKED
        if declared.kind is ValueKind.LIBRARY:
            return self.member(declared.name)
        self._uncertain_reads.append(node)
        return declared

    def _call(self, node: ast.Call) -> Value:
        function = node.func
        if isinstance(function, ast.Attribute):
            if function.attr == "__init__" and self._is_bare_super(function.value):
                return self.call(FUNCTION, self._arguments(node))
            owner = UNTRACKED if self._is_bare_super(function.value) else self.evaluate(function.value)
            return self.call_method(owner, function.attr, self._arguments(node))
        return self.call(self.evaluate(function), self._arguments(node))

    def _is_bare_super(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(func=ast.Name(id="super"), args=[], keywords=[]):
                return self.names.declared("super") is None and "super" not in self.names.defined
        return False

    def _arguments(self, node: ast.Call) -> CallSite:
        call = CallSite(self.recorder, node, "", [], {})
        for argument in node.args:
            call.spread |= isinstance(argument, ast.Starred)
            if call.spread:
                self.consume(argument)
            else:
                call.positional.append(self.evaluate(argument))
        for keyword in node.keywords:
            if keyword.arg is None:
                call.spread = True
                self.consume(keyword.value)
            else:
                call.keywords[keyword.arg] = self.evaluate(keyword.value)
        return call

    def operate(self, left: Value, operator: ast.operator, right: Value, node: ast.AST) -> Value:
        self.escape(left, node)
        self.escape(right, node)
        if isinstance(operator, ast.Div) and ValueKind.PATH in (left.kind, right.kind):
            return (
                join_paths(ValueKind.PATH, left, right)
                if left.kind in (ValueKind.PATH, ValueKind.TEXT)
                else UNTRACKED
            )
        if isinstance(operator, ast.Add) and left.kind is ValueKind.TEXT:
            return concatenate(left, right)
        if isinstance(operator, ast.Mod) and left.kind is ValueKind.TEXT:
            return derive(ValueKind.TEXT, lambda text: text.partition("%")[0] + HOLE, left)
        return UNTRACKED

    def _compare(self, node: ast.Compare) -> None:
        operands = [self.evaluate(operand) for operand in (node.left, *node.comparators)]
        if all(isinstance(operator, ast.Is | ast.IsNot) for operator in node.ops):
            return
        if operands[-1].name in harmless.TEXT_COLLECTIONS and isinstance(node.ops[-1], ast.In | ast.NotIn):
            operands.pop()
        # `==` hands each side to the other's `__eq__`, which may be the code's own.
        if not all(map(self._has_library_equality, operands)):
            for operand in operands:
                self.escape(operand, node)

    def _has_library_equality(self, value: Value) -> bool:
        if value.kind is ValueKind.LIST:
            return all(map(self._has_library_equality, value.items))
        spelled = value.kind is ValueKind.CONSTANT or value.literal is not None
        return spelled or value.name.startswith("builtins.") or self.is_dangerous(value)

    def element(self, node: ast.expr) -> Value:
        """Any one item of a collection."""
        collection = self.evaluate(node)
        if collection.name not in harmless.TEXT_COLLECTIONS:
            self.escape(collection, node)
        return either(collection.items) if collection.is_list else UNTRACKED

    def _comprehension(self, node: ast.expr, clauses: list[ast.comprehension], *results: ast.expr) -> None:
        element = self.element(clauses[0].iter)
        postponed = isinstance(node, ast.GeneratorExp)
        self.recorder.has_postponed_code |= postponed
        in_class_body, self.in_class_body = self.in_class_body, False
        with self.names.scope(postponed=postponed):
            # A later clause runs again before an earlier one is read again, and may bind the same name.
            if len(clauses) > 1:
                for clause in clauses:
                    self.assign(clause.target, UNTRACKED)
            else:
                self.assign(clauses[0].target, element)
            for clause in clauses[1:]:
                self.element(clause.iter)
            self.consume(*(condition for clause in clauses for condition in clause.ifs), *results)
        self.in_class_body = in_class_body

    def function(self, parameters: ast.arguments, walk_body: Callable[[], None]) -> None:
        """A body counts whether or not it is called."""
        self.consume(*parameters.defaults, *parameters.kw_defaults)
        starred = filter(None, (parameters.vararg, parameters.kwarg))
        every = [*parameters.posonlyargs, *parameters.args, *parameters.kwonlyargs, *starred]
        self.annotations(parameter.annotation for parameter in every)
        self.recorder.has_postponed_code = True
        in_class_body, self.in_class_body = self.in_class_body, False
        with self.names.scope(postponed=True):
            for parameter in every:
                self.bind(parameter.arg, parameter, UNTRACKED)
            walk_body()
        self.in_class_body = in_class_body

    def annotations(self, nodes: Iterable[ast.expr | None]) -> None:
        """Only `__annotations__` leads back to these, so they may name any class."""
        # Newer Pythons evaluate them late, or never.
        with self.names.scope(postponed=True):
            for node in nodes:
                match node:
                    case ast.BinOp(op=ast.BitOr(), right=ast.Constant(value=None)):
                        self.evaluate(node.left)
                    case ast.expr():
                        self.evaluate(node)

    def bind(self, name: str, node: ast.AST, value: Value) -> None:
        # In a class, `__x` is renamed, so that it no longer means the name that the walk has seen.
        if name.startswith("__") and name not in harmless.DEFINABLE and name != "__":
            self.recorder.unknown(node, f"define {name}, which may change how Python treats other code")
        if self.in_class_body or value.kind is ValueKind.LIST:
            self.escape(value, node)
        if self.is_dangerous(value):
            self._dangerous[name] = value
        if self.in_class_body:
            # It becomes an attribute, and the methods do not see it.
            self.names.forget(name)
        else:
            self.names.bind(name, node, value)

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name():
                self.bind(target.id, target, value)
            case ast.Tuple() | ast.List():
                spread = any(isinstance(part, ast.Starred) for part in target.elts)
                if value.kind is ValueKind.LIST and len(value.items) == len(target.elts) and not spread:
                    items = value.items
                else:
                    self.escape(value, target)
                    items = (UNTRACKED,) * len(target.elts)
                for part, item in zip(target.elts, items, strict=True):
                    self.assign(part, item)
            case ast.Starred():
                self.assign(target.value, UNTRACKED)
            case ast.Attribute():
                self.escape(value, target)
                self._change(target.value, target)
                self.attribute(UNTRACKED, target.attr, target)
                if target.attr == "__class__":
                    self.recorder.unknown(target, "change the class of a value")
            case ast.Subscript():
                self.escape(value, target)
                self._change(target.value, target)
                self.consume(target.slice)

    def _change(self, owner: ast.expr, target: ast.expr) -> None:
        value = self.evaluate(owner)
        if value.kind is ValueKind.LIBRARY:
            self.recorder.unknown(target, f"alter {value.name}, which may change what other code does")
        else:
            self.escape(value, target)
