"""Collects effects, with paths seen from the starting folder and spans in the outermost text."""

from __future__ import annotations

from executor.classify.shell.state import Folders, Place
from executor.classify.shell.syntax import LimitReached, Span
from executor.classify.shell.values import Argument, is_stream, join_path, shown
from executor.model.effects import Call, Effect, EffectKind

READ, CREATE, CHANGE = EffectKind.READ, EffectKind.CREATE, EffectKind.CHANGE
OVERWRITE, DELETE, CONTROL = EffectKind.OVERWRITE, EffectKind.DELETE, EffectKind.CONTROL
FETCH, SEND = EffectKind.FETCH, EffectKind.SEND
UNKNOWN, PRIVILEGE = EffectKind.UNKNOWN, EffectKind.PRIVILEGE

PATH_KINDS = {kind.value: kind for kind in (READ, CREATE, CHANGE, OVERWRITE, DELETE)}
_SETTLED = frozenset({OVERWRITE, DELETE, SEND, CONTROL, UNKNOWN, PRIVILEGE})


def _has_wildcard(target: str | None) -> bool:
    return target is not None and ("*" in target or "?" in target or "[" in target)


class Report:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.effects: list[Effect] = []
        self.calls: list[Call] = []
        # HTTP methods, by their effect's index: an effect is replaced when it turns out to be in a script.
        self.methods: dict[int, str] = {}
        # The indexes of the writes that destroy data in a database.
        self.erasures: list[int] = []
        self.place: Place = 0
        # Whether anything so far may have written a file.
        self.has_written = False
        # Whether a file that was opened for reading may stand behind an output's descriptor.
        self.outputs_may_be_files = False

    def locate(self, span: Span) -> Span:
        place = self.place
        if not place:
            return span
        return (span[0] + place, span[1] + place) if isinstance(place, int) else place

    def add(
        self, kind: EffectKind, target: str | None, span: Span, reason: str, pattern: bool = False
    ) -> None:
        self._budget -= 20 + len(target or "")
        if self._budget < 0:
            raise LimitReached("code with more effects than the limit on analysis allows")
        if kind is not READ and kind is not FETCH:
            self.has_written = True
        self.effects.append(Effect(kind, target, self.locate(span) if self.place else span, reason, pattern))

    def unknown(self, span: Span, reason: str) -> None:
        self.has_written = True
        self.effects.append(Effect(UNKNOWN, None, self.locate(span), reason))

    def elevation(self, span: Span, wraps: bool) -> None:
        self.effects.append(
            Effect(PRIVILEGE, None, self.locate(span), "run a command as another user", wraps=wraps)
        )

    def path(self, kind: EffectKind, argument: Argument, folders: Folders, reason: str = "") -> None:
        """One effect for each folder that the shell may be in. `{}` in the reason is the path."""
        text = argument.text
        if not text:
            return
        for folder in folders:
            target = join_path(folder, text)
            is_device = target and target.startswith("/dev/") and kind is not DELETE
            if is_device and is_stream(target or "", kind is not READ, self.outputs_may_be_files):
                return
            name = shown(target or text)
            if name == "...":
                name = "a path that the text does not tell"
            because = reason.replace("{}", name) if reason else f"{kind} {name}"
            self.add(kind, target, argument.span, because, argument.pattern and _has_wildcard(target))

    def host(self, kind: EffectKind, host: str | None, span: Span, reason: str = "") -> None:
        reason = reason or ("read from {host}" if kind is FETCH else "write to {host}")
        self.add(kind, host, span, reason.replace("{host}", host or "a remote host"))

    def name_method(self, method: str) -> None:
        """Of the request that the latest effect stands for."""
        self.methods[len(self.effects) - 1] = method

    def is_settled(self, since: int) -> bool:
        """Whether the effects from this index on are already gated as strictly as `unknown` is."""
        return any(effect.kind in _SETTLED and not effect.wraps for effect in self.effects[since:])

    def has_changed(self, since: int) -> bool:
        return any(effect.kind in (CREATE, CHANGE) for effect in self.effects[since:])

    def _forget_erasures(self, since: int) -> None:
        """A database somewhere else is not the project's own."""
        self.erasures = [index for index in self.erasures if index < since]

    def move_to_host(self, since: int, host: str | None) -> None:
        self._forget_erasures(since)
        for index in range(since, len(self.effects)):
            effect = self.effects[index]
            reason = f"{effect.reason}, on {host or 'a remote host'}"
            if effect.kind is UNKNOWN:
                moved = effect._replace(reason=reason)
            elif effect.external:
                moved = effect
            else:
                kind = FETCH if effect.kind in (READ, FETCH) else SEND
                moved = Effect(kind, host, effect.span, reason)
            self.effects[index] = moved

    def move_to_container(self, since: int) -> None:
        self._forget_erasures(since)
        for index in range(since, len(self.effects)):
            effect = self.effects[index]
            if effect.kind not in (FETCH, SEND):
                kind = CONTROL if effect.kind is PRIVILEGE else effect.kind
                self.effects[index] = Effect(kind, None, effect.span, f"{effect.reason}, in a container")
