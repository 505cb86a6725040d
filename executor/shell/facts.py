"""Placing each effect in the real workspace, which tells the row of the gate that it falls under."""

import fnmatch
import glob
import os
from collections.abc import Iterator

from executor.model.changes import STORE_FULL, Coverage
from executor.model.effects import Classification, Effect, EffectKind, Reversibility
from executor.model.plan import Fact, Rule
from executor.model.spec import HOME
from executor.util.paths import is_within
from executor.workspace.layout import Layout

_PATH_WRITES = frozenset({EffectKind.CREATE, EffectKind.CHANGE, EffectKind.OVERWRITE, EffectKind.DELETE})


def absolute(target: str, cwd: str) -> str:
    if target == "~" or target.startswith("~/"):
        target = HOME + target[1:]
    return "/" + os.path.normpath(os.path.join(cwd, target.replace("\0", ""))).lstrip("/")


def _takes_in(effect: Effect, named: str, path: str) -> bool:
    """Whether the effect's target is `path`, or a folder that holds it."""
    if not effect.pattern:
        return is_within(path, named)
    patterns, names = named.split("/"), path.split("/")
    return len(patterns) <= len(names) and all(
        # Only a dot matches a leading dot.
        pattern == name or (fnmatch.fnmatchcase(name, pattern) and (name[:1] != "." or pattern[:1] == "."))
        for pattern, name in zip(patterns, names, strict=False)
    )


class EffectPlacer:
    """`cwd` is the shell's folder, and `coverage` says what the journal lacks."""

    def __init__(self, layout: Layout, cwd: str, coverage: Coverage) -> None:
        self._layout = layout
        self._cwd = cwd
        self._coverage = coverage

    def place(self, classification: Classification) -> Iterator[Fact]:
        for effect in classification.effects:
            if effect.kind in _PATH_WRITES:
                yield from self._place_write(effect)
            elif effect.external:
                yield Fact(
                    effect, Rule.EXTERNAL_READ if effect.kind is EffectKind.FETCH else Rule.EXTERNAL_WRITE
                )
                if effect.target is None and effect in classification.erasures:
                    yield from self._uncovered(effect, None)
            elif effect.kind is EffectKind.PRIVILEGE:
                yield Fact(effect, Rule.PRIVILEGE)
            elif effect.kind is EffectKind.UNKNOWN:
                yield Fact(effect, Rule.UNKNOWN_CODE)
                yield from self._uncovered(effect, None)
            elif effect.reversibility is Reversibility.READ_ONLY:
                yield Fact(effect, Rule.LOCAL_READ)
            else:
                # Only the sandbox's own processes and services are in reach, and their writes are journalled.
                yield Fact(effect, Rule.UNDOABLE_CHANGE)

    def _resolve(self, effect: Effect, target: str) -> str:
        """Follow the workspace's links, as the command will. Deleting a link leaves its target alone."""
        path = self._layout.folders.without_home_link(absolute(target, self._cwd))
        if not any(path.startswith(f"{root}/") for root in self._layout.roots):
            return path
        if effect.kind is EffectKind.DELETE and not target.endswith("/"):
            return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        return os.path.realpath(path)

    def named_writes(self, classification: Classification) -> list[bytes]:
        """The paths that the text says it will write, relative to the workspace."""
        effects = (effect for effect in classification.effects if effect.kind in _PATH_WRITES)
        named = [(effect, self._resolve(effect, effect.target)) for effect in effects if effect.target]
        paths = [
            path for effect, place in named for path in (glob.glob(place) if effect.pattern else [place])
        ]
        return [os.fsencode(os.path.relpath(path, self._layout.workspace)) for path in paths]

    def changes_any(self, effect: Effect, paths: tuple[str, ...]) -> bool:
        """Whether a write names one of these paths of the workspace, something in it, or a folder around it."""
        if effect.kind not in _PATH_WRITES or effect.target is None:
            return False
        named = self._resolve(effect, effect.target)
        for path in paths:
            given = os.path.normpath(os.path.join(self._layout.workspace, path))
            for place in (given, os.path.realpath(given)):
                same_depth = "/".join(named.split("/")[: place.count("/") + 1])
                takes_in = _takes_in(effect, same_depth, place)
                if is_within(named, place) or (takes_in and effect.kind is not EffectKind.CREATE):
                    return True
        return False

    def _place_write(self, effect: Effect) -> Iterator[Fact]:
        reversible = effect.reversibility is Reversibility.REVERSIBLE
        if effect.target is None:
            yield Fact(effect, Rule.REVERSIBLE_CHANGE if reversible else Rule.UNDOABLE_CHANGE)
            yield from self._uncovered(effect, None)
            return
        path, roots = self._resolve(effect, effect.target), self._layout.roots
        reaches_in = any(is_within(path, root) for root in roots) and self._layout.on_host(path) == path
        if not reaches_in and not any(_takes_in(effect, path, root) for root in roots):
            in_scratch = self._layout.on_host(path) or is_within(path, "/dev/shm")
            yield Fact(effect, Rule.SCRATCH_CHANGE if in_scratch else Rule.OUTSIDE_WRITE)
            return
        if effect.kind is EffectKind.DELETE and self._wipes_project(effect, path):
            yield Fact(effect, Rule.DELETE_WORKSPACE)
        elif reversible or (
            effect.kind is EffectKind.OVERWRITE and not effect.pattern and not os.path.lexists(path)
        ):
            yield Fact(effect, Rule.REVERSIBLE_CHANGE)
        else:
            yield Fact(effect, Rule.UNDOABLE_CHANGE)
        yield from self._uncovered(effect, path)

    def _wipes_project(self, effect: Effect, path: str) -> bool:
        precious = [p for root in self._layout.roots for p in (root, f"{root}/.git") if os.path.lexists(p)]
        folder, name = os.path.split(path)
        everything_in = folder if effect.pattern and not name.strip("*") else None
        return any(_takes_in(effect, path, top) or top == everything_in for top in precious)

    def _uncovered(self, effect: Effect, path: str | None) -> Iterator[Fact]:
        """What the journal lacks is mounted read-only, so only an effect that names it needs to ask."""
        if self._coverage.full:
            yield Fact(effect, Rule.UNCOVERED_CHANGE, STORE_FULL, self._layout.roots)
        elif path is not None:
            hit = {
                place: gap
                for gap in self._coverage.uncovered
                for place in [absolute(f"./{gap.path}", self._layout.workspace)]
                if is_within(path, place)
                or (effect.kind is not EffectKind.CREATE and _takes_in(effect, path, place))
            }
            if hit:
                yield Fact(
                    effect, Rule.UNCOVERED_CHANGE, "; ".join(map(str, list(hit.values())[:3])), tuple(hit)
                )
