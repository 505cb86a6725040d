"""Collects effects, and gives the handler of a library call its arguments."""

import ast
import posixpath
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from executor.classify.python.source import Source
from executor.classify.python.values import HOLE, HOME, NONE, UNTRACKED, Value
from executor.model.effects import Classification, Effect, EffectKind

_VERBS = {
    EffectKind.READ: "read",
    EffectKind.CREATE: "create",
    EffectKind.CHANGE: "change",
    EffectKind.OVERWRITE: "overwrite",
    EffectKind.DELETE: "delete",
}
_UNNAMED = "a path that is only known at run time"
# Python that starts a shell that starts Python can multiply its work at each level.
_MAX_SHELL_NESTING = 3
_shell_nesting = ContextVar("shell_nesting", default=0)


class EffectRecorder:
    def __init__(self, source: Source, shell: Callable[[str], Classification] | None) -> None:
        self._source = source
        self._shell = shell
        self._shell_budget = 2 * len(source.code) + 4096
        self._effects: dict[Effect, None] = {}
        # The HTTP method of each write that names one.
        self.methods: dict[Effect, str] = {}
        self._folder = "."
        self._folder_is_known = True
        # Whether the walk has passed code that may run after what follows it in the text.
        self.has_postponed_code = False

    def add(
        self, kind: EffectKind, node: ast.AST, reason: str, target: str | None = None, pattern: bool = False
    ) -> Effect:
        effect = Effect(kind, target, self._source.span(node), reason, pattern)
        self._effects[effect] = None
        return effect

    def unknown(self, node: ast.AST, reason: str) -> None:
        self.add(EffectKind.UNKNOWN, node, reason)

    def path(self, kind: EffectKind, node: ast.AST, path: Value, verb: str | None = None) -> None:
        for text in path.texts:
            target = _resolve(self._folder, text)
            reason = f"{verb or _VERBS[kind]} {target or _UNNAMED}"
            self.add(kind, node, reason, target, path.pattern and target is not None)

    def change_folder(self, folder: Value, *, certainly: bool) -> None:
        if certainly and not self.has_postponed_code:
            self._folder = self._within(folder)
        else:
            self._folder_is_known = False

    def _within(self, folder: Value) -> str:
        if len(folder.texts) > 1 or folder.pattern:
            return HOLE
        return _join(self._folder, folder.texts[0])

    def command(self, node: ast.AST, text: str, folder: Value | None = None) -> None:
        self._shell_budget -= len(text)
        nesting = _shell_nesting.get()
        if self._shell is None or self._shell_budget < 0 or nesting >= _MAX_SHELL_NESTING:
            self.unknown(node, "run a shell command that was not classified")
            return
        token = _shell_nesting.set(nesting + 1)
        try:
            inner = self._shell(text)
        finally:
            _shell_nesting.reset(token)
        start = self._folder if folder is None else self._within(folder)
        methods = dict(inner.methods)
        for effect in inner.effects:
            target = effect.target
            if target and _is_relative(effect):
                target = _resolve(start, target)
            added = self.add(effect.kind, node, effect.reason, target, effect.pattern and target is not None)
            if effect in methods:
                self.methods[added] = methods[effect]

    def effects(self) -> tuple[Effect, ...]:
        effects = sorted(self._effects, key=lambda effect: effect.span[0])
        if self._folder_is_known:
            return tuple(effects)
        return tuple(e._replace(target=None, pattern=False) if _is_relative(e) else e for e in effects)


def _is_relative(effect: Effect) -> bool:
    return effect.kind in _VERBS and effect.target is not None and not effect.target.startswith(("/", "~"))


def _join(folder: str, text: str) -> str:
    joined = text if text.startswith(HOME) else posixpath.join(folder, text)
    return joined if len(joined) <= 4096 else HOLE


def _resolve(folder: str, text: str) -> str | None:
    path = _join(folder, text)
    if HOLE in path or HOME in path[1:] or (path.startswith(HOME) and path[1:2] not in ("", "/")):
        return None
    if path.startswith(HOME):
        below = posixpath.normpath("." + path[1:])
        return "~" if below == "." else f"~/{below}"
    path = posixpath.normpath(path)
    # Python does not expand a tilde, but a target that starts with one means the home folder.
    return f"./{path}" if path.startswith("~") else path


@dataclass
class CallSite:
    recorder: EffectRecorder
    node: ast.AST
    name: str
    positional: list[Value]
    keywords: dict[str, Value]
    # With `*args` or `**kwargs`, any further argument may be present.
    spread: bool = False
    receiver: Value = UNTRACKED

    def argument(self, position: int | None, *keywords: str) -> Value | None:
        """None when the argument is certainly absent, or None itself."""
        if position is not None and position < len(self.positional):
            value: Value | None = self.positional[position]
        else:
            given = (self.keywords[keyword] for keyword in keywords if keyword in self.keywords)
            value = next(given, UNTRACKED if self.spread else None)
        return None if value == NONE else value

    def required(self, position: int, *keywords: str) -> Value:
        return self.argument(position, *keywords) or UNTRACKED

    def add(self, kind: EffectKind, reason: str, target: str | None = None) -> None:
        self.recorder.add(kind, self.node, reason, target)

    def unknown(self, reason: str) -> None:
        self.recorder.unknown(self.node, reason)

    def path(self, kind: EffectKind, path: Value, verb: str | None = None) -> None:
        self.recorder.path(kind, self.node, path, verb)


# A handler records a call's effects. It returns the call's value, or None for an untracked one.
Handler = Callable[[CallSite], Value | None]


def qualified(module: str, members: str) -> list[str]:
    return [f"{module}.{member}" for member in members.split()]


def handled_by(handler: Handler, module: str, members: str) -> dict[str, Handler]:
    return dict.fromkeys(qualified(module, members), handler)
