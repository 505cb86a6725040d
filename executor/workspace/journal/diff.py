"""Changes as a unified diff. It shows nothing of a secret file, and masks the secret values in any other."""

import os
import stat
from collections.abc import Callable, Container, Iterable, Iterator
from difflib import Match, SequenceMatcher

from executor.git.objects import object_store_of
from executor.model.changes import Change, ChangeKind
from executor.secrets.detection import HEAD_BYTES
from executor.secrets.files import has_secret_name, is_secret_by_name, masked
from executor.workspace.journal.version import Delta, Version, describe, same_content

# Gives the first so many bytes of a file.
Reader = Callable[[Version, int], bytes]

_LARGEST_SHOWN = 1024 * 1024
_LONGEST_DIFF = 16 * _LARGEST_SHOWN
_CONTEXT = 3
# Matching lines is quadratic. A longer stretch is shown as replaced whole.
_MOST_LINES_MATCHED = 4000


def unified_diff(deltas: list[Delta], read: Reader, hidden: Container[str], paths: Iterable[str] = ()) -> str:
    """`hidden` are paths that sandboxes were kept from. Given `paths`, only those and what lies below them."""
    tops = tuple(os.path.normpath(path) + "/" for path in paths)
    secrets = _secret_contents(deltas, read, hidden)
    lines: list[str] = []
    objects = omitted = length = 0
    for change, delta in describe(deltas):
        if tops and "./" not in tops and not (change.path + "/").startswith(tops):
            continue
        if b".git/" in delta.path and object_store_of(delta.path):
            if not change.is_folder:
                objects += 1
        elif length > _LONGEST_DIFF:
            omitted += 1
        else:
            lines.append("\n".join(_one_path(change, delta, read, secrets)))
            length += len(lines[-1])
    if omitted:
        lines.append(f"paths left out, since the diff is too long: {omitted:,}")
    if objects:
        lines.append(f"git objects added or removed: {objects:,}")
    return "".join(line + "\n" for line in lines)


def _secret_contents(deltas: list[Delta], read: Reader, hidden: Container[str]) -> set[bytes]:
    """By content, so that a secret stays hidden under the name that it was moved to."""
    return {
        version.content
        for path, *versions in deltas
        for name, is_hidden in [(os.fsdecode(path), os.fsdecode(path) in hidden)]
        if is_hidden or has_secret_name(name)
        for version in versions
        if version and version.entry.is_file and version.content
        if is_hidden or is_secret_by_name(name, read(version, HEAD_BYTES))
    }


def _one_path(change: Change, delta: Delta, read: Reader, secrets: set[bytes]) -> Iterator[str]:
    _, before, after = delta
    old_path = change.old_path or change.path
    slash = "/" if change.is_folder else ""
    yield f"diff --git {_quoted('a/' + old_path + slash)} {_quoted('b/' + change.path + slash)}"
    if before and after:
        if before.entry.mode != after.entry.mode:
            yield f"old mode {before.entry.mode:06o}"
            yield f"new mode {after.entry.mode:06o}"
        if change.kind == ChangeKind.RENAMED:
            yield f"rename from {_quoted(old_path)}"
            yield f"rename to {_quoted(change.path)}"
        if same_content(before, after):
            return
    elif version := before or after:
        noun = "folder" if change.is_folder else "file"
        yield f"{'new' if after else 'deleted'} {noun} mode {version.entry.mode:06o}"
    sizes = " -> ".join(f"{version.entry.size:,}" for version in (before, after) if version) + " bytes"
    files = [version for version in (before, after) if version and version.entry.is_file]
    if gap := next((version.gap for version in files if version.gap), None):
        yield f"Content not shown ({sizes}): the file {gap}"
    elif any(version.content in secrets for version in files):
        yield "Content not shown: the file holds a secret"
    elif any(version.entry.size > _LARGEST_SHOWN for version in files):
        yield f"Large file, content not shown ({sizes})"
    else:
        old, new = _content(before, read), _content(after, read)
        if b"\0" in old or b"\0" in new:
            yield f"Binary file, content not shown ({sizes})"
        elif old != new:
            texts = masked(change.path, *(side.decode(errors="backslashreplace") for side in (old, new)))
            if texts[0] == texts[1]:
                yield "Content not shown: only a secret value changed"
                return
            yield "--- " + (_quoted("a/" + old_path) if before else "/dev/null")
            yield "+++ " + (_quoted("b/" + change.path) if after else "/dev/null")
            yield from _hunks(*map(_lines, texts))


def _content(version: Version | None, read: Reader) -> bytes:
    if version is None:
        return b""
    return read(version, _LARGEST_SHOWN) if stat.S_ISREG(version.entry.mode) else version.content


def _quoted(path: str) -> str:
    """As git quotes, so that a name cannot pass for a line of the diff."""
    if path.isprintable() and '"' not in path and "\\" not in path:
        return path
    plain = {*range(32, 127)} - {*b'"\\'}
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'


def _lines(text: str) -> list[str]:
    *complete, last = text.split("\n")
    return [*complete, last + "\n\\ No newline at end of file"] if last else complete


class _Matcher(SequenceMatcher[str]):
    """Matches only the lines between the common start and the common end."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        self._start = _shared(old, new)
        self._tail = _shared(old[self._start :][::-1], new[self._start :][::-1])
        old, new = old[self._start : len(old) - self._tail], new[self._start : len(new) - self._tail]
        self._ends = self._start + len(old), self._start + len(new)
        if min(len(old), len(new)) > _MOST_LINES_MATCHED:
            old, new = [], []
        super().__init__(None, old, new)

    def get_matching_blocks(self) -> list[Match]:
        start, tail, (old_end, new_end) = self._start, self._tail, self._ends
        middle = [
            Match(start + old, start + new, size) for old, new, size in super().get_matching_blocks()[:-1]
        ]
        return [Match(0, 0, start), *middle, Match(old_end, new_end, tail)]


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        yield f"@@ -{_span(old_start, old_end)} +{_span(new_start, new_end)} @@"
        for tag, old_from, old_to, new_from, new_to in group:
            yield from ((" " if tag == "equal" else "-") + line for line in old[old_from:old_to])
            if tag != "equal":
                yield from ("+" + line for line in new[new_from:new_to])


def _shared(one: list[str], other: list[str]) -> int:
    """The length of the common prefix."""
    differing = (index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(one), len(other)))


def _span(start: int, end: int) -> str:
    length = end - start
    return f"{start + 1}" if length == 1 else f"{start + bool(length)},{length}"
