"""What is known of the shell at one point in a command: its variables, functions and possible folders.

Changes are logged, so leaving a branch or a subshell costs only as much as was changed in it.
"""

from __future__ import annotations

from collections.abc import Mapping

from executor.classify.shell.syntax import LimitReached, Node, Span
from executor.classify.shell.values import ANYTHING, HOME, NAME, NUMBER, START, Argument

# Each is relative to the starting folder, absolute, or None where the text does not tell.
Folders = tuple[str | None, ...]
# Where a parsed text lies in the command: its offset, or the span that stands for all of it.
Place = int | Span

_MOST_FOLDERS = 4
_MOST_DEFINITIONS = 32
_LONGEST_VALUE = 64 * 1024
_USUAL = {
    "HOME": HOME,
    **dict.fromkeys(("USER", "LOGNAME", "HOSTNAME", "SHELL", "TMPDIR", "OLDPWD", "PATH", "OSTYPE"), NAME),
    **dict.fromkeys(("?", "$", "!", "#", "UID", "EUID", "PPID", "BASHPID", "COLUMNS", "LINES"), NUMBER),
}
# Bash sets these itself, whatever was assigned.
_VOLATILE = {
    **dict.fromkeys(
        ("RANDOM", "SRANDOM", "SECONDS", "LINENO", "EPOCHSECONDS", "OPTIND", "PIPESTATUS"), NUMBER
    ),
    **dict.fromkeys(
        ("_", "REPLY", "OPTARG", "MAPFILE", "BASH_REMATCH", "BASH_COMMAND", "FUNCNAME"), ANYTHING
    ),
}
# Functions, aliases and shell options share the table of variables, under names that no variable can have.
FUNCTION, ALIAS = "function ", "alias "
EXPORTED, ASSOCIATIVE = "export ", "declare -A "
POSITIONAL, ERREXIT, ALLEXPORT, LASTPIPE = "@", "set -e", "set -a", "shopt -s lastpipe"
ON = "on"


class Definition:
    """A function's body, or an alias's text. One from an earlier command has no place in this one."""

    __slots__ = ("body", "place", "span", "used")

    def __init__(self, body: Node | str, span: Span, place: Place | None) -> None:
        self.body = body
        self.span = span
        self.place = place
        self.used = False


# The definitions that a name may have. None among them says that it may have none.
Definitions = tuple[Definition | None, ...]
Value = str | list[Argument] | Definitions | None
_UNSET = "\ud8ff"


def either(first: Folders, second: Folders) -> Folders:
    if first is second:
        return first
    merged = tuple(dict.fromkeys(first + second))
    return merged if len(merged) <= _MOST_FOLDERS else tuple(dict.fromkeys((*merged[:_MOST_FOLDERS], None)))


def _is_number(value: Value) -> bool:
    return isinstance(value, str) and (value == NUMBER or value.isdigit())


class KnownState:
    def __init__(self, inherited: Mapping[str, str], parent: KnownState | None = None) -> None:
        self.folders: Folders = parent.folders if parent else (".",)
        self.inherited = inherited
        self.parent = parent
        # How many conditions enclose this point. Inside one, `set -e` does not stop the shell.
        self.tested = 0
        self.table: dict[str, Value] = {}
        # Variables whose attributes (readonly, -l, -u) may change what is assigned, and those with -i.
        self.altered: set[str] = set()
        self.integers: set[str] = set()
        self._log: list[tuple[str, Value]] = []

    def variable(self, name: str) -> str:
        if name in _VOLATILE:
            return _VOLATILE[name]
        if name not in self.table:
            return self._initial(name)
        value = self.table[name]
        return value if isinstance(value, str) else ANYTHING

    def is_set(self, name: str) -> bool:
        """Whether this command, or an earlier one, is known to have set the variable."""
        return name in self.table or name in self.inherited or bool(self.parent and self.parent.is_set(name))

    def _initial(self, name: str) -> str:
        if name == "PWD":
            return self.working_folder()
        if self.parent and self.parent.table.get(EXPORTED + name) == ON:
            return self.parent.variable(name)
        return self.inherited[name] if name in self.inherited else _USUAL.get(name, ANYTHING)

    def working_folder(self) -> str:
        folder = self.folders[0]
        if folder is None or len(self.folders) > 1:
            return "/" + ANYTHING
        if folder.startswith("~"):
            return HOME + folder[1:]
        return folder if folder.startswith("/") else f"{START}/{folder}".removesuffix("/.")

    def elements(self, name: str) -> list[Argument] | None:
        """An array's elements, or the positional parameters, if the text tells them."""
        value = self.table.get(name)
        return value if isinstance(value, list) else None

    def set(self, name: str, value: Value) -> None:
        if name in self.altered or (isinstance(value, str) and len(value) > _LONGEST_VALUE):
            value = ANYTHING
        self._log.append((name, self.table.get(name, _UNSET)))
        self.table[name] = value

    def definitions(self, key: str) -> Definitions:
        value = self.table.get(key)
        if isinstance(value, tuple):
            return value
        if self.parent and any(outer := self.parent.definitions(key)):
            return outer if self.parent.table.get(EXPORTED + key) == ON else (*outer, None)
        return (None,)

    def mark(self) -> int:
        """This point in the log, for `restore` or `merge_branch`."""
        return len(self._log)

    def restore(self, mark: int) -> None:
        """Leave a subshell."""
        log, table = self._log, self.table
        while len(log) > mark:
            name, old = log.pop()
            if old is _UNSET:
                del table[name]
            else:
                table[name] = old

    def merge_branch(self, mark: int) -> bool:
        """Leave code that may have run in part, or not at all. True if that loses something that was known."""
        if len(self._log) == mark:
            return False
        seen: dict[str, list[Value]] = {}
        for name, old in self._log[mark:]:
            seen.setdefault(name, []).append(old)
        self._log[mark:] = [(name, values[0]) for name, values in seen.items()]
        lost = False
        for name, values in seen.items():
            values.append(self.table[name])
            if name.startswith((FUNCTION, ALIAS)):
                options = (
                    one for value in values for one in (value if isinstance(value, tuple) else (None,))
                )
                merged = tuple(dict.fromkeys(options))
                if len(merged) > _MOST_DEFINITIONS:
                    raise LimitReached(
                        f"code that defines one name in more ways than the limit of {_MOST_DEFINITIONS}"
                    )
                lost |= merged != values[0]
                self.table[name] = merged
                continue
            if values[0] is _UNSET:
                lost |= name == "IFS"
                values[0] = self._initial(name)
            if any(value != values[0] or type(value) is not type(values[0]) for value in values):
                self.table[name] = NUMBER if all(map(_is_number, values)) else ANYTHING
                lost |= self.table[name] != values[0]
        return lost
