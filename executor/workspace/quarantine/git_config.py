"""Git's configuration format, read as git reads it, and the settings that cannot make git run anything."""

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

_LONGEST_KEY = 1024
_ANY = rb".*"
_WORD = rb"\w[\w-]*"
# No `helper::address`, no unknown scheme (both run git-remote-NAME), and nothing that ssh takes for an option.
_URL = rb"(?!.*::)(?!(?:.*[@/\[])?(?:-|%2d))(?:(?:https?|ssh|git|file)://.*|(?!.*://).*)"
_HARMLESS = {
    rb"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks"
    rb"|autocrlf|eol|safecrlf|quotepath|sparsecheckout(cone)?|abbrev|whitespace|longpaths|compression"
    rb"|commentchar|untrackedcache|preloadindex|commitgraph|multipackindex|splitindex|trustctime"
    rb"|sharedrepository|excludesfile)": _ANY,
    rb"(core|sequence)\.editor|core\.pager": rb"true|cat|:|",
    rb"core\.fsmonitor|pager\.[\w-]+": rb"false",
    rb"(user|author|committer)\.(name|email|useconfigonly)": _ANY,
    rb"extensions\.(worktreeconfig|objectformat|relativeworktrees)|extensions\.partialclone": _WORD,
    rb"extensions\.refstorage": rb"files|reftable",
    rb"branch\..*\.(merge|rebase|description|vscode-merge-base|gh-merge-base|github-pr-[\w-]+)": _ANY,
    rb"branch\.(autosetupmerge|autosetuprebase|sort)": _ANY,
    rb"branch\..*\.(push)?remote|remote\.pushdefault|(remote|submodule)\..*\.(push)?url": _URL,
    rb"remote\..*\.(fetch|push|mirror|prune|prunetags|promisor|partialclonefilter|gh-resolved)": _ANY,
    rb"remote\..*\.tagopt": rb"--(no-)?tags",
    rb"submodule\.(.*\.)?(active|branch|ignore|shallow|recurse|fetchrecursesubmodules)": _ANY,
    rb"submodule\..*\.update": rb"checkout|rebase|merge|none",
    rb"(advice|color|column|i18n|index|pack|rerere|status|feature)\..*|safe\.directory": _ANY,
    rb"(commit|tag)\.(gpgsign|verbose|cleanup|sort)|init\.defaultbranch|log\.(date|decorate|follow)": _ANY,
    rb"pull\.(rebase|ff)|push\.(default|autosetupremote|followtags)|fetch\.(prune|prunetags)": _ANY,
    rb"merge\.(ff|conflictstyle|renames|renamelimit|log)|rebase\.(autosquash|autostash|updaterefs)": _ANY,
    rb"diff\.(algorithm|renames|renamelimit|colormoved|noprefix|mnemonicprefix|context)": _ANY,
    rb"gc\.(auto|autodetach|autopacklimit|\w*expire\w*)|maintenance\.(auto|autodetach)": _ANY,
    rb"receive\.deny(currentbranch|deletes|nonfastforwards)|lfs\.repositoryformatversion": _ANY,
    rb"http\.postbuffer|worktree\.(guessremote|userelativepaths)": _ANY,
}


class Unreadable(ValueError):
    """Git would refuse the file, or might read it otherwise than we do."""


class Setting(NamedTuple):
    key: bytes
    # None for a bare key, which means true.
    value: bytes | None


class Config:
    def __init__(self, content: bytes) -> None:
        if b"\0" in content:
            raise Unreadable("it holds a NUL byte")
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
                raise Unreadable(f"line {line} is malformed")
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
                at = end + (before[-1:] in b"\n")
        return b"".join([*kept, self._text[at:]])


def parsed_or_empty(content: bytes) -> Config:
    try:
        return Config(content)
    except Unreadable:
        return Config(b"")


def with_settings(content: bytes, settings: Iterable[Setting]) -> bytes:
    # A last line that ends in a backslash would swallow the next.
    lines = [content, b"\n" * (content[-1:] not in b"\n"), b"\n" * content.rstrip(b"\r\n").endswith(b"\\")]
    for key, value in settings:
        section, _, name = key.rpartition(b".")
        section, dot, subsection = section.partition(b".")
        lines.append(b"[%s %s]\n" % (section, _quoted(subsection)) if dot else b"[%s]\n" % section)
        lines.append(b"\t%s\n" % name if value is None else b"\t%s = %s\n" % (name, _quoted(value)))
    return b"".join(lines)


def is_harmless(setting: Setting) -> bool:
    value = b"true" if setting.value is None else setting.value
    return len(setting.key) <= _LONGEST_KEY and any(
        re.fullmatch(key, setting.key, re.S) and re.fullmatch(values, value, re.S | re.I)
        for key, values in _HARMLESS.items()
    )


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
