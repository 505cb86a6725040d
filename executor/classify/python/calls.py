"""What it means to call a value, to read its attribute, or to let it out of sight."""

import ast
import re
import shlex
from collections.abc import Callable

from executor.classify.python import files, harmless, network, processes
from executor.classify.python.names import NameBindings
from executor.classify.python.recorder import CallSite, EffectRecorder, Handler
from executor.classify.python.values import (
    FUNCTION,
    HOLE,
    SOME_PATH,
    UNTRACKED,
    Value,
    ValueKind,
    constant,
    derive,
    library,
    parent,
)

_FUNCTIONS: dict[str, Handler] = files.FUNCTIONS | network.FUNCTIONS | processes.FUNCTIONS
# A class can make objects and lends its methods to any of them, so it is followed like a module.
_SOME_CLASS = library("a value's class")
_EXPLANATIONS = {
    **dict.fromkeys(("builtins.eval", "builtins.exec"), "run code that is held in a string"),
    **dict.fromkeys(("pickle.load", "pickle.loads"), "load a pickle, which can run any code"),
}
# pandas looks up a string that is passed to one of these as a method.
_DISPATCHERS = frozenset({"agg", "aggregate", "apply", "transform"})
_PLAIN_FORMAT = re.compile(r"(?>(?:[^{}\0]|\{\{|\}\}|\{\w*(?:![rsa])?(?::[^{}\0]*)?\})*)")
_MAX_NAME = 200


def _shown(name: str) -> str:
    return name.removeprefix("builtins.")


class CallWalker:
    def __init__(
        self, recorder: EffectRecorder, names: NameBindings, is_local_module: Callable[[str], bool] | None
    ) -> None:
        self.recorder = recorder
        self.names = names
        self._is_local_module = is_local_module
        self._plain = names.packages <= harmless.PLAIN_PACKAGES

    def is_dangerous(self, value: Value) -> bool:
        return value.kind is ValueKind.LIBRARY and not harmless.is_harmless(value.name)

    def escape(self, value: Value, node: ast.AST) -> None:
        """The value goes where the walk cannot follow, so anything may be done with it."""
        if value.kind is ValueKind.LIST:
            for item in value.items:
                self.escape(item, node)
        elif self.is_dangerous(value):
            self.recorder.unknown(
                node, f"pass {_shown(value.name)} on, to be used in ways that cannot be told"
            )
            if handler := _FUNCTIONS.get(value.name):
                handler(CallSite(self.recorder, node, value.name, [], {}, spread=True))

    def check_import(self, module: str, node: ast.AST) -> None:
        package = module.partition(".")[0]
        if not harmless.is_harmless_import(module):
            self.recorder.unknown(node, f"import {module}, whose code is not known")
        elif self._is_local_module and self._is_local_module(package):
            self.recorder.unknown(node, f"import {package} from the working folder, whose code is not known")

    def attribute(self, owner: Value, name: str, node: ast.AST) -> Value:
        """An attribute that is read, and not called on the spot."""
        if name in harmless.DESCRIPTIONS:
            return UNTRACKED
        if name == "__class__":
            return _SOME_CLASS
        if self.is_dangerous(owner):
            return self.member(f"{owner.name}.{name}"[:_MAX_NAME], owner)
        if owner.kind is ValueKind.PATH and name == "parent":
            return derive(ValueKind.PATH, lambda text: parent(text) or ".", owner)
        if name in files.METHODS or self._may_be_path_method(owner, name):
            self.recorder.unknown(node, f"pass the method {name} on, to be used in ways that cannot be told")
        elif not harmless.is_harmless_attribute(name, plain=self._plain):
            self.recorder.unknown(node, f"use the attribute {name}, which is not known to be harmless")
        return UNTRACKED

    def member(self, name: str, owner: Value = UNTRACKED) -> Value:
        return constant("python3") if name == "sys.executable" else library(name, *owner.items)

    def _may_be_path_method(self, owner: Value, name: str) -> bool:
        is_path = owner.kind is ValueKind.PATH or (
            owner.kind is ValueKind.UNTRACKED and "pathlib" in self.names.packages
        )
        return is_path and name in ("open", "rename", "replace", "move", "move_into", "copy", "copy_into")

    def call(self, function: Value, call: CallSite) -> Value:
        name = call.name = function.name if function.kind is ValueKind.LIBRARY else ""
        call.receiver = function
        if function.kind is not ValueKind.LIBRARY:
            self._escape_arguments(call)
            if function.kind is not ValueKind.FUNCTION:
                call.unknown("call something that is only known at run time")
            return UNTRACKED
        if (value := self._reflect(call)) is not None:
            return value
        self._escape_arguments(call)
        if handler := _FUNCTIONS.get(name):
            return handler(call) or UNTRACKED
        if name in harmless.DECORATORS:
            return FUNCTION._replace(name=name)
        if name == "shlex.split" and len(call.positional) == 1 and not call.keywords and not call.spread:
            return _split(call.positional[0], shlex.split)
        if not harmless.is_harmless(name) and name not in harmless.INSPECTORS:
            call.unknown(_EXPLANATIONS.get(name) or f"call {_shown(name)}, whose effects are not known")
        return UNTRACKED

    def _reflect(self, call: CallSite) -> Value | None:
        """The calls that act on the interpreter's own state, in the forms that can be followed."""
        if call.name == "os.chdir":
            self._escape_arguments(call)
            folder = call.required(0, "path")
            known = folder if folder.kind in (ValueKind.TEXT, ValueKind.PATH) else UNTRACKED
            self.recorder.change_folder(known, certainly=self.names.at_top_level)
            return UNTRACKED
        if call.spread or call.keywords:
            return None
        match call.name, call.positional:
            case "builtins.type", [_]:
                return _SOME_CLASS
            case "builtins.getattr", [owner, Value(literal=str(name)), *default]:
                value = self.attribute(owner, name, call.node)
                for possible in [value, *default] if default else []:
                    self.escape(possible, call.node)
                return UNTRACKED if default else value
            case "builtins.__import__" | "importlib.import_module", [Value(literal=str(module))]:
                self.check_import(module, call.node)
                # The survey of imports did not see this one.
                if module.partition(".")[0] in harmless.PLAIN_PACKAGES | self.names.packages | {"os"}:
                    return library(module.partition(".")[0] if call.name.endswith("__") else module)
            case name, [Value(name=collection)] if name in harmless.COPIERS:
                if collection in harmless.TEXT_COLLECTIONS:
                    return UNTRACKED
        return None

    def _escape_arguments(self, call: CallSite) -> None:
        if call.name not in harmless.INSPECTORS:
            for position, value in enumerate(call.positional):
                is_opened = call.name == "urllib.request.urlopen" and position == 0
                if not (is_opened and value.name == network.URLLIB_REQUEST):
                    self.escape(value, call.node)
        elif call.name == "builtins.type":
            call.unknown("make a class at run time")
        for value in call.keywords.values():
            self.escape(value, call.node)

    def call_method(self, owner: Value, name: str, call: CallSite) -> Value:
        if self.is_dangerous(owner) or name == "__class__":
            return self.call(self.attribute(owner, name, call.node), call)
        self.escape(owner, call.node)
        self._escape_arguments(call)
        call.name, call.receiver = name, owner
        handler = files.METHODS.get(name)
        if owner.kind is ValueKind.PATH or (self._may_be_path_method(owner, name) and _fits_a_path(call)):
            handler = handler or files.PATH_METHODS.get(name)
        if handler:
            return handler(call) or UNTRACKED
        if name == "format":
            if owner.kind is not ValueKind.TEXT or not all(map(_PLAIN_FORMAT.fullmatch, owner.texts)):
                call.unknown("fill in a template that may look up attributes")
            return derive(ValueKind.TEXT, lambda text: text.partition("{")[0] + HOLE, owner)
        if name == "split" and not (call.positional or call.keywords or call.spread):
            return _split(owner, str.split)
        if name in _DISPATCHERS and not self._plain:
            if not _applies_harmless_function(call):
                call.unknown(f"call {name} with what may be the name of any method")
        elif not harmless.is_harmless_attribute(name, plain=self._plain):
            call.unknown(f"call the method {name}, which is not known to be harmless")
        return SOME_PATH if name in ("with_name", "with_suffix", "joinpath") else UNTRACKED


def _fits_a_path(call: CallSite) -> bool:
    """`text.replace(a, b)`, `items.copy()` and `table.rename(columns=...)` would be errors on a path."""
    if call.name == "open":
        return True
    return len(call.positional) < 2 and call.argument(0, "target", "target_dir") is not None


def _applies_harmless_function(call: CallSite) -> bool:
    if call.spread or len(call.positional) != 1 or not set(call.keywords) <= {"axis"}:
        return False
    function = call.positional[0]
    return all(
        one.kind in (ValueKind.FUNCTION, ValueKind.LIBRARY)
        or harmless.is_harmless_attribute(one.literal or "", plain=False)
        for one in (function.items if function.kind is ValueKind.LIST else (function,))
    )


def _split(text: Value, split: Callable[[str], list[str]]) -> Value:
    try:
        words = split(text.literal) if text.literal is not None and len(text.literal) < 512 else None
    except ValueError:
        words = None
    return UNTRACKED if words is None else Value(ValueKind.LIST, items=tuple(map(constant, words)))
