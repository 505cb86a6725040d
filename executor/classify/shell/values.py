"""Arguments after expansion, and the paths and hosts that they name.

What the text does not tell is marked in the string itself by a lone surrogate, which no real command holds.
So a partly known value passes through variables, `sh -c` and `sed` scripts like any other.
"""

from __future__ import annotations

import re
from posixpath import normpath

from executor.classify.shell.syntax import Span

ANYTHING = "\ud800"
NUMBER = "\ud801"  # digits
NAME = "\ud802"  # one word that does not start with a dash, such as a user's name
HOME = "\ud803"  # exactly the home folder
START = "\ud804"  # exactly the folder that the command starts in
MARKS = "[\ud800-\ud804]"

_SINKS = ("/dev/null", "/dev/tty", "/dev/zero", "/dev/full")
_OUTPUTS = ("/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2", "/dev/fd/63")
_SHOWN = {ord(ANYTHING): "...", ord(NUMBER): "...", ord(NAME): "...", ord(HOME): "~", ord(START): "."}
_LONGEST_PATH = 4096


class Glob(str):
    """A variable's value that is one of the names that this pattern matches."""

    __slots__ = ()


def certain_start(text: str) -> str:
    """What precedes the first wildcard or untold part."""
    return re.split(rf"[*?\[{ANYTHING}{NUMBER}{NAME}]", text, maxsplit=1)[0]


def _any_match(glob: str) -> str:
    return certain_start(glob) + ANYTHING


def as_text(value: str) -> str:
    """A value where it is not one whole path: of a glob's match, only the start is known."""
    return _any_match(value) if isinstance(value, Glob) else value


def is_exact(text: str) -> bool:
    return text.isascii() or not (ANYTHING in text or NUMBER in text or NAME in text)


def shown(text: str) -> str:
    """A value as a reason quotes it."""
    text = text if len(text) <= 80 else text[:77] + "..."
    return text if text.isascii() else text.translate(_SHOWN)


def escape_glob(text: str) -> str:
    return re.sub(r"[*?\[]", r"[\g<0>]", text)


class Argument:
    """One word of a command. `pattern` makes `text` a glob; `splits` says that any words may hide in it."""

    __slots__ = ("literal", "pattern", "span", "splits", "text")

    def __init__(self, text: str, span: Span, pattern: bool = False, splits: bool = False) -> None:
        self.text = text
        self.span = span
        self.pattern = pattern
        self.splits = splits
        self.literal = not (pattern or splits) and (text.isascii() or is_exact(text))

    @property
    def may_be_flag(self) -> bool:
        """Whether a word that is not literal could give a flag that the text does not show."""
        if self.literal:
            return False
        return self.splits or self.text[:1] in (ANYTHING, "-") or (self.pattern and self.text[:1] in "*?[")

    @property
    def code(self) -> str:
        """The text for a program that evaluates it. Any file name may stand for a glob."""
        return _any_match(self.text) if self.pattern else self.text

    def with_text(self, text: str) -> Argument:
        return Argument(text, self.span, self.pattern, self.splits)


def join_path(folder: str | None, path: str) -> str | None:
    """`path` as seen from `folder`, normalised. None if either leaves it untold."""
    if not path.isascii():
        if not is_exact(path) or HOME in path[1:] or START in path[1:]:
            return None
        if path[0] in (HOME, START) and path[1:2] not in ("", "/"):
            return None
        if path[0] == START:
            return _normalise("." + path[1:])
        if path[0] == HOME:
            return _normalise("~" + path[1:])
    if not path.startswith("/"):
        if folder is None:
            return None
        if folder != "." or path.startswith("~"):
            path = f"{folder}/{path}"
    return _normalise(path)


def _normalise(path: str) -> str | None:
    if len(path) > _LONGEST_PATH:
        return None
    if path.startswith("~"):
        home, _, rest = path.partition("/")
        rest = normpath(rest.lstrip("/"))
        return home if rest == "." else f"{home}/{rest}"
    path = normpath(path)
    if path.startswith("~"):  # a file that really has this name
        return "./" + path
    return path[1:] if path.startswith("//") else path


def is_stream(path: str, writing: bool, outputs_may_be_files: bool) -> bool:
    """Opening /dev/stdin to write reopens the file behind it: `cat <f >/dev/stdin` empties f."""
    if not writing:
        return path in _SINKS or path.startswith(("/dev/std", "/dev/fd/"))
    return path in _SINKS or (path in _OUTPUTS and not outputs_may_be_files)


_DATABASE_FILE = re.compile(r"(?:jdbc:)?sqlite3?(?:\+\w+)?:|[\w./-]+\.(?:db|sqlite3?)\Z")


def host_of(argument: Argument) -> str | None:
    """The host in a URL, `user@host`, `host:port` or `host:path`. None if the text does not tell."""
    text = argument.text
    if argument.splits:
        return None
    if text.startswith(("/", "./", "../", HOME, START, "unix:", "file:")) or _DATABASE_FILE.match(text):
        return "localhost"
    scheme, found, rest = text.partition("://")
    is_url = bool(found) and bool(re.fullmatch(r"[\w+.:-]+", scheme))
    authority = re.split(r"[/?#]", rest if is_url else text, maxsplit=1)[0]
    if not is_url and re.match(r"[^:@]*@[^:@]*:", authority):
        authority = authority.partition(":")[0] if "[" not in authority else authority
    # Programs disagree on where such a host starts.
    if "\\" in authority or authority.count("@") > 1 or ANYTHING in authority or NAME in authority:
        return None
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::[^,]*)?", authority.rpartition("@")[2])
    return (match[1] or match[2]).lower() if match else None


def is_remote(text: str) -> bool:
    """Whether scp, rsync or git would read this as a place on a host, not as a path."""
    head, colon, _ = text.partition(":")
    return bool(colon and head) and "/" not in head and head != "file"
