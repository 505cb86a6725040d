"""What the walk knows about a value, and the arithmetic on text and paths that keeps it known."""

import posixpath
from collections.abc import Callable, Iterable
from enum import Enum, auto
from itertools import product
from math import prod
from typing import NamedTuple

# Stand-ins inside a text: for a stretch that the code does not spell out, and for the home folder.
HOLE = "\0"
HOME = "\ud800"

MAX_TEXT = 4096
MAX_CHOICES = 16


class ValueKind(Enum):
    UNTRACKED = auto()  # harmless, by the invariant; nothing else is known
    CONSTANT = auto()  # a number, a truth value or None, spelled in `texts`
    TEXT = auto()
    PATH = auto()
    LIST = auto()  # exactly `items`, in order
    MATCHES = auto()  # any number of values like `items[0]`
    FUNCTION = auto()  # calling it does nothing that has not been accounted for
    LIBRARY = auto()  # reached by the dotted `name`; "()" in it stands for the result of a call


class Value(NamedTuple):
    kind: ValueKind
    texts: tuple[str, ...] = (HOLE,)  # it is one of these
    items: tuple["Value", ...] = ()
    name: str = ""
    pattern: bool = False

    @property
    def is_list(self) -> bool:
        return self.kind in (ValueKind.LIST, ValueKind.MATCHES)

    @property
    def literal(self) -> str | None:
        """The text, when there is exactly one and all of it is known."""
        if (
            self.kind is not ValueKind.TEXT
            or len(self.texts) > 1
            or self.pattern
            or not is_spelled(self.texts[0])
        ):
            return None
        return self.texts[0]


UNTRACKED = Value(ValueKind.UNTRACKED)
FUNCTION = Value(ValueKind.FUNCTION)
SOME_PATH = Value(ValueKind.PATH)


def is_spelled(text: str) -> bool:
    return HOLE not in text and HOME not in text


def constant(value: object) -> Value:
    if isinstance(value, str):
        return Value(ValueKind.TEXT, (value.replace(HOME, HOLE) if len(value) <= MAX_TEXT else HOLE,))
    if value is None or (isinstance(value, int) and abs(value) < 10**18):
        return Value(ValueKind.CONSTANT, (str(value),))
    return UNTRACKED


NONE, FALSE, TRUE = constant(None), constant(False), constant(True)


def library(name: str, *items: Value) -> Value:
    return Value(ValueKind.LIBRARY, name=name, items=items)


def either(values: Iterable[Value]) -> Value:
    """One of several harmless values."""
    choices = list(values)
    if len(choices) == 1:
        return choices[0]
    kinds = {(value.kind, value.pattern) for value in choices}
    if len(kinds) != 1 or choices[0].kind not in (ValueKind.TEXT, ValueKind.PATH, ValueKind.FUNCTION):
        return UNTRACKED
    texts = tuple(dict.fromkeys(text for value in choices for text in value.texts))
    return choices[0]._replace(texts=texts if len(texts) <= MAX_CHOICES else (HOLE,))


def derive(kind: ValueKind, compute: Callable[..., str], *parts: Value) -> Value:
    """Apply `compute` to each combination of the parts' texts."""
    choices = [(HOLE,) if part.pattern else part.texts for part in parts]
    if len(choices) > 4 * MAX_CHOICES or prod(map(len, choices)) > MAX_CHOICES:
        return Value(kind)
    texts = (compute(*combination) for combination in product(*choices))
    return Value(kind, tuple(dict.fromkeys(text if len(text) <= MAX_TEXT else HOLE for text in texts)))


def concatenate(*parts: Value) -> Value:
    return derive(ValueKind.TEXT, lambda *texts: "".join(texts), *parts)


def join_paths(kind: ValueKind, *parts: Value) -> Value:
    def join(*texts: str) -> str:
        joined = ""
        for text in texts:
            # An unknown part may be absolute, and then replaces all before it.
            joined = text if text.startswith((HOLE, HOME)) else posixpath.join(joined, text)
        return _as_pathlib_spells(joined) if kind is ValueKind.PATH else joined

    return derive(kind, join, *parts)


def _as_pathlib_spells(path: str) -> str:
    root = "/" if path.startswith("/") else ""
    return root + "/".join(part for part in path.split("/") if part not in ("", ".")) or "."


def parent(text: str) -> str:
    return posixpath.dirname(text) if HOLE not in text and text != HOME else HOLE


def expand_home(text: str) -> str:
    if text == "~" or text.startswith("~/"):
        return HOME + text[1:]
    return HOLE if text.startswith("~") else text


def matches(kind: ValueKind, globs: Value) -> Value:
    return Value(ValueKind.MATCHES, items=(Value(kind, globs.texts, pattern=True),))
