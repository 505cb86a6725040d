"""Changes as a unified diff. It never holds the content of a file that is secret on either side."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher

from executor.model.changes import Change, ChangeKind
from executor.model.secrets import HEAD_BYTES, holds_secret
from executor.workspace.journal.git import object_store_of
from executor.workspace.journal.version import Delta, Version, describe, same_content

# Gives the first so many bytes of a file.
Reader = Callable[[Version, int], bytes]

LARGEST_SHOWN = 1024 * 1024
_CONTEXT = 3
# Matching lines is quadratic. A longer stretch is shown as replaced whole.
_MOST_LINES_MATCHED = 4000


def unified_diff(deltas: Iterable[Delta], read: Reader) -> str:
    lines: list[str] = []
    objects = 0
    for change, delta in describe(deltas):
        if b".git/" in delta.path and object_store_of(delta.path):
            objects += not change.is_folder
        else:
            lines += _one_path(change, delta, read)
    if objects:
        lines.append(f"git objects added or removed: {objects:,}")
    return "".join(line + "\n" for line in lines)


def _one_path(change: Change, delta: Delta, read: Reader) -> Iterator[str]:
    _, before, after = delta
    old_path = change.old_path or change.path
    slash = "/" * change.is_folder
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
    elif any(holds_secret(os.path.basename(change.path), read(version, HEAD_BYTES)) for version in files):
        yield "Content not shown: the file holds a secret"
    elif any(version.entry.size > LARGEST_SHOWN for version in files):
        yield f"Large file, content not shown ({sizes})"
    else:
        old, new = _content(before, read), _content(after, read)
        if b"\0" in old or b"\0" in new:
            yield f"Binary file, content not shown ({sizes})"
        elif old != new:
            yield "--- " + (_quoted("a/" + old_path) if before else "/dev/null")
            yield "+++ " + (_quoted("b/" + change.path) if after else "/dev/null")
            yield from _hunks(_lines(old), _lines(new))


def _content(version: Version | None, read: Reader) -> bytes:
    if version is None:
        return b""
    return read(version, LARGEST_SHOWN) if stat.S_ISREG(version.entry.mode) else version.content


def _quoted(path: str) -> str:
    """As git quotes, so that a name cannot pass for a line of the diff."""
    if path.isprintable() and '"' not in path and "\\" not in path:
        return path
    plain = {*range(32, 127)} - {*b'"\\'}
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'


def _lines(content: bytes) -> list[str]:
    *complete, last = content.decode(errors="backslashreplace").split("\n")
    return [*complete, last + "\n\\ No newline at end of file"] if last else complete


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    start = max(0, _shared(old, new) - _CONTEXT)
    old, new = old[start:], new[start:]
    if (tail := _shared(old[::-1], new[::-1]) - _CONTEXT) > 0:
        # The lines kept as leading context must not count as a shared tail too.
        tail = min(tail, max(0, min(len(old), len(new)) - 2 * _CONTEXT))
        old, new = old[: len(old) - tail], new[: len(new) - tail]
    groups = (
        SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT)
        if min(len(old), len(new)) <= _MOST_LINES_MATCHED
        else [[("replace", 0, len(old), 0, len(new))]]
    )
    for group in groups:
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        old_span = _span(start + old_start, start + old_end)
        yield f"@@ -{old_span} +{_span(start + new_start, start + new_end)} @@"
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
