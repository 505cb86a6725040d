"""Git's configuration format, read as git reads it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_NOTHING = re.compile(rb"(?:[ \t\r\n]|[#;][^\n]*)*")
_SECTION = re.compile(rb'\[([A-Za-z0-9.-]+)(?:[ \t\r]+"((?:[^"\\\n]|\\[^\n])*)")?\]')
_ESCAPE = rb'\\(?:[tbn\\"\n]|\Z)'
_ENTRY = re.compile(
    rb'([A-Za-z][A-Za-z0-9-]*)[ \t]*(?:=((?:[^"\\\n#;]|%s|"(?:[^"\\\n]|%s)*")*)(?:[#;][^\n]*)?)?(?=\n|\Z)'
    % (_ESCAPE, _ESCAPE)
)
_VALUE_PIECE = re.compile(rb'\\.?|"|[ \t\r]|[^\\" \t\r]+', re.S)
_ESCAPED = {b"\\t": b"\t", b"\\b": b"\b", b"\\n": b"\n", b"\\\n": b""}


class MalformedConfig(ValueError):
    """Git would refuse the file, or might read it otherwise than we do."""


class Setting(NamedTuple):
    key: bytes
    # None for a bare key, which means true.
    value: bytes | None


class GitConfig:
    def __init__(self, content: bytes) -> None:
        if b"\0" in content:
            raise MalformedConfig("it holds a NUL byte")
        self._text = text = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        self.settings: list[Setting] = []
        self._spans: list[tuple[int, int]] = []
        section, at = b"", 0
        while (at := _skip_nothing(text, at)) < len(text):
            if found := _SECTION.match(text, at):
                subsection = b"" if found[2] is None else re.sub(rb"\\(.)", rb"\1", found[2]) + b"."
                section = found[1].lower() + b"." + subsection
            elif section and (found := _ENTRY.match(text, at)):
                value = None if found[2] is None else _unquoted(found[2])
                self.settings.append(Setting(section + found[1].lower(), value))
                self._spans.append(found.span())
            else:
                line = text.count(b"\n", 0, at) + 1
                raise MalformedConfig(f"line {line} is malformed")
            at = found.end()

    def values(self, key: bytes) -> list[bytes]:
        """The values of all the keys that match the pattern `key`."""
        return [value for name, value in self.settings if value and re.fullmatch(key, name, re.S)]

    def without(self, unwanted: set[Setting]) -> bytes:
        """The same text, comments and all, less those settings."""
        kept, at = [], 0
        for setting, (start, end) in zip(self.settings, self._spans, strict=True):
            if setting in unwanted:
                before = self._text[at:start].rstrip(b" \t")
                kept.append(before)
                had_own_line = before[-1:] in (b"", b"\n")
                at = end + 1 if had_own_line else end
        return b"".join([*kept, self._text[at:]])


def parsed_or_empty(content: bytes) -> GitConfig:
    try:
        return GitConfig(content)
    except MalformedConfig:
        return GitConfig(b"")


def with_settings(content: bytes, settings: Iterable[Setting]) -> bytes:
    """`content`, with these settings added at its end."""
    lines = [content]
    if content and not content.endswith(b"\n"):
        lines.append(b"\n")
    # A last line that ends in a backslash would swallow the next.
    if content.rstrip(b"\r\n").endswith(b"\\"):
        lines.append(b"\n")
    for key, value in settings:
        section, _, name = key.rpartition(b".")
        section, dot, subsection = section.partition(b".")
        lines.append(b"[%s %s]\n" % (section, _quoted(subsection)) if dot else b"[%s]\n" % section)
        lines.append(b"\t%s\n" % name if value is None else b"\t%s = %s\n" % (name, _quoted(value)))
    return b"".join(lines)


def _skip_nothing(text: bytes, at: int) -> int:
    found = _NOTHING.match(text, at)
    return found.end() if found else at


def _unquoted(raw: bytes) -> bytes:
    value, spaces, quoted = bytearray(), 0, False
    for piece in _VALUE_PIECE.findall(raw):
        if piece in (b" ", b"\t", b"\r") and not quoted:
            spaces += bool(value)
            continue
        value += b" " * spaces
        spaces = 0
        if piece == b'"':
            quoted = not quoted
        else:
            value += _ESCAPED.get(piece, piece.removeprefix(b"\\"))
    return bytes(value)


def _quoted(text: bytes) -> bytes:
    return b'"' + re.sub(rb'(["\\])', rb"\\\1", text).replace(b"\n", b"\\n") + b'"'
