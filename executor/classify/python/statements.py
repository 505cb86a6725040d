"""The walk over statements. Each is visited once, and counts whether or not it would be reached."""

import ast

from executor.classify.python import harmless
from executor.classify.python.expressions import MAX_DEPTH, ExpressionWalker
from executor.classify.python.files import OPEN_FILE
from executor.classify.python.names import imported
from executor.classify.python.recorder import CallSite
from executor.classify.python.values import FUNCTION, UNTRACKED, Value

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class StatementWalker(ExpressionWalker):
    def run(self, tree: ast.Module) -> None:
        self._block(tree.body)
        self.finish()

    def _block(self, statements: list[ast.stmt]) -> None:
        self.depth += 1
        for statement in statements:
            if self.depth >= MAX_DEPTH:
                self.recorder.unknown(statement, f"run code that is nested more than {MAX_DEPTH} deep")
            else:
                self._statement(statement)
        self.depth -= 1

    def _branch(self, statements: list[ast.stmt]) -> None:
        with self.names.branch():
            self._block(statements)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr():
                self.evaluate(node.value)
            case ast.Assign():
                value = self.evaluate(node.value) if len(node.targets) == 1 else self.kept(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AugAssign():
                before = self.evaluate(node.target)
                self.assign(node.target, self.operate(before, node.op, self.evaluate(node.value), node))
            case ast.AnnAssign():
                self.annotations([node.annotation])
                if node.value is not None:
                    self.assign(node.target, self.evaluate(node.value))
                else:
                    self._unbind(node.target)
            case ast.Delete():
                for target in node.targets:
                    self._unbind(target)
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.If():
                self._if(node)
            case ast.For() | ast.AsyncFor():
                element = self.element(node.iter)
                with self.names.loop(node):
                    self.assign(node.target, element)
                    self._block(node.body)
                self._branch(node.orelse)
            case ast.While():
                with self.names.loop(node):
                    self.evaluate(node.test)
                    self._block(node.body)
                self._branch(node.orelse)
            case ast.With() | ast.AsyncWith():
                self._with(node)
            case ast.Try() | ast.TryStar():
                self._try(node)
            case ast.Match():
                self._match(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._define(node)
            case ast.Return():
                self.consume(node.value)
            case ast.Raise():
                self.consume(node.exc, node.cause)
            case ast.Assert():
                with self.names.branch():
                    self.consume(node.test, node.msg)
            case ast.Pass() | ast.Break() | ast.Continue() | ast.Global() | ast.Nonlocal():
                pass
            case _:
                self.recorder.unknown(node, "run a kind of statement that is not known")

    def _unbind(self, target: ast.expr) -> None:
        # Once the branch has closed, the name is uncertain: it may mean the builtin again.
        with self.names.branch():
            self.assign(target, UNTRACKED)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            name, value = imported(node, alias)
            if isinstance(node, ast.Import):
                self.check_import(alias.name, node)
            elif alias.name == "*":
                self.recorder.unknown(node, "import names that the text does not list")
            else:
                # What is imported from a package may be a module that runs.
                module = value.name if alias.name in ("__main__", "test") else value.name.rpartition(".")[0]
                self.check_import(module or ".", node)
            self.bind(name, alias, self.member(value.name))

    def _if(self, node: ast.If) -> None:
        self.evaluate(node.test)
        self._branch(node.body)
        with self.names.branch():
            # A chain of `elif` is nested in the tree, and not in the text.
            while len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If):
                node = node.orelse[0]
                self.evaluate(node.test)
                self._branch(node.body)
            self._block(node.orelse)

    def _with(self, node: ast.With | ast.AsyncWith) -> None:
        """Any manager but a file may swallow an exception, and so skip the rest of the statement."""
        for index, item in enumerate(node.items):
            if not self._enter(item):
                with self.names.branch():
                    for later in node.items[index + 1 :]:
                        self._enter(later)
                    self._block(node.body)
                return
        self._block(node.body)

    def _enter(self, item: ast.withitem) -> bool:
        manager = self.evaluate(item.context_expr)
        gives_itself = manager == OPEN_FILE or manager.name.endswith("()")
        if not gives_itself:
            self.escape(manager, item.context_expr)
        if item.optional_vars is not None:
            if gives_itself and isinstance(item.optional_vars, ast.Name):
                self.assign(item.optional_vars, manager)
            else:
                self.escape(manager, item.context_expr)
                with self.names.branch():
                    self.assign(item.optional_vars, UNTRACKED)
        return manager == OPEN_FILE

    def _try(self, node: ast.Try | ast.TryStar) -> None:
        self._branch(node.body)
        for handler in node.handlers:
            with self.names.branch():
                if handler.type is not None:
                    self.evaluate(handler.type)
                if handler.name is not None:
                    self.bind(handler.name, handler, UNTRACKED)
                self._block(handler.body)
        self._branch(node.orelse)
        self._branch(node.finalbody)

    def _match(self, node: ast.Match) -> None:
        self.consume(node.subject)
        for case in node.cases:
            with self.names.branch():
                captures: list[tuple[str | None, ast.pattern]] = []
                for pattern in ast.walk(case.pattern):
                    match pattern:
                        case ast.MatchValue():
                            self.consume(pattern.value)
                        case ast.MatchClass():
                            self.evaluate(pattern.cls)
                            for name in pattern.kwd_attrs:
                                self.escape(self.attribute(UNTRACKED, name, pattern), pattern)
                        case ast.MatchMapping():
                            self.consume(*pattern.keys)
                            captures.append((pattern.rest, pattern))
                        case ast.MatchAs() | ast.MatchStar():
                            captures.append((pattern.name, pattern))
                for capture, where in captures:
                    if capture is not None:
                        self.bind(capture, where, UNTRACKED)
                self.consume(case.guard)
                self._block(case.body)

    def _define(self, node: _Definition) -> None:
        decorators = [(self.evaluate(decorator), decorator) for decorator in node.decorator_list]
        if getattr(node, "type_params", None):
            self.recorder.unknown(node, "define type parameters, which are not followed")
        if isinstance(node, ast.ClassDef):
            self._class_body(node)
        else:
            self.annotations([node.returns])
            self.function(node.args, lambda: self._block(node.body))
        value: Value = FUNCTION
        for decorator, where in reversed(decorators):
            result = self.call(decorator, CallSite(self.recorder, where, "", [value], {}))
            self.escape(result, where)
            value = FUNCTION if decorator.name in harmless.DECORATORS else UNTRACKED
        self.bind(node.name, node, value)

    def _class_body(self, node: ast.ClassDef) -> None:
        self.consume(*node.bases, *(keyword.value for keyword in node.keywords))
        if node.keywords:
            self.recorder.unknown(node.keywords[0].value, "make a class with a metaclass or its arguments")
        in_class_body, self.in_class_body = self.in_class_body, True
        with self.names.scope(postponed=True):
            self._block(node.body)
        self.in_class_body = in_class_body
