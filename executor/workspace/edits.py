"""Edits that a coding agent's own tools make on the host, between the hook before the call and the one after.

Nothing hears those writes, and a person may save the same file while the agent waits for permission. So the call's
arguments say what the file should become, and a change is the agent's as far as it matches. Each call in progress
has a note in the state folder, for whichever process looks at the workspace meanwhile.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from executor.git.repository import read_regular
from executor.util.files import write_atomically

# Of a larger file, an edit is believed without a comparison.
LARGEST_COMPARED = 16 << 20
_PREFIX = "v1-"
# A call that was refused, or whose agent died, never reports back.
_NOTE_NS = 12 * 3600 * 10**9
_ABSENT = "absent"
_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"", "\ufeff")


class Replacement(NamedTuple):
    """An empty `old` appends."""

    old: str
    new: str
    everywhere: bool = False


@dataclass(frozen=True, slots=True)
class FileEdit:
    """What a tool says that it does to one file. With nothing but the path, it does not say."""

    path: str
    content: str | None = None
    replacements: tuple[Replacement, ...] = ()
    # As in a patch: each replacement is of whole lines, and comes after the one before.
    by_lines: bool = False
    deletes: bool = False
    changes_one_cell: bool = False

    def outcome(self, before: bytes | None) -> str | None:
        """The fingerprint of what it makes of `before`. None if that cannot be told."""
        if self.deletes:
            return _ABSENT
        if self.content is not None:
            return _digest(self.content)
        if not self.replacements:
            return None
        text = _plain((before or b"").decode(errors="replace"))
        # Tools forgive a model's wrong indentation.
        for clean in (_plain, _squashed):
            if (result := self._replaced(clean(f"\n{text}\n"), clean is _squashed)) is not None:
                return _digest(result)
        return None

    def _replaced(self, text: str, is_squashed: bool) -> str | None:
        start = 0
        for old, new, everywhere in self.replacements:
            if self.by_lines and old:
                old, new = f"\n{old}\n", f"\n{new}\n"
            old, new = map(_squashed if is_squashed else _plain, (old, new))
            if (at := text.find(old, start) if old else len(text)) < 0:
                return None
            text = text.replace(old, new) if everywhere and old else text[:at] + new + text[at + len(old) :]
            start = at if self.by_lines and old else 0
        return text

    def explains(self, before: bytes | None, after: bytes | None) -> bool:
        """Whether it alone could have made this change, given that it was carried out."""
        if self.changes_one_cell:
            return after is not None and _differ_in_one_cell(before, after)
        if self.deletes or self.content is not None or self.replacements:
            return self.outcome(before) == fingerprint(after)
        return True


def _plain(text: str) -> str:
    return text.replace("\r\n", "\n").translate(_PLAIN_QUOTES)


def _squashed(text: str) -> str:
    return "".join(_plain(text).split())


def _digest(text: str) -> str:
    return hashlib.sha256(_squashed(text).encode(errors="replace")).hexdigest()


def fingerprint(content: bytes | None) -> str:
    """It ignores what tools adjust by themselves: line ends, spacing and the style of quotes."""
    return _ABSENT if content is None else _digest(content.decode(errors="replace"))


def _differ_in_one_cell(before: bytes | None, after: bytes) -> bool:
    try:
        old, new = (
            ["".join(cell["source"]) for cell in json.loads(notebook or b"")["cells"]]
            for notebook in (before, after)
        )
    except (ValueError, LookupError, TypeError, RecursionError):
        return True
    for end in (-1, 0):
        while old and new and old[end] == new[end]:
            del old[end], new[end]
    return max(len(old), len(new)) <= 1


def _stamp(location: str) -> list[int] | None:
    with suppress(OSError):
        status = os.lstat(location)
        return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


def _content(location: str) -> bytes | None:
    return read_regular(location, LARGEST_COMPARED) if os.path.lexists(location) else None


class EditNote(NamedTuple):
    # The journal's last entry when the call began.
    position: int
    began_ns: int
    # Path in the tree -> its stamp then, and the fingerprint that it should get.
    files: dict[str, tuple[list[int] | None, str | None]]
    # The agent has reported that the call was carried out.
    is_done: bool = False


class EditNotes:
    """The calls in progress in one workspace. Paths are spelled as in its tree."""

    def __init__(self, root: str, state_folder: str) -> None:
        self._root = root
        self._folder = os.path.join(state_folder, "edits")

    def _path(self, call: str) -> str:
        return os.path.join(self._folder, _PREFIX + hashlib.sha256(os.fsencode(call)).hexdigest()[:32])

    def _save(self, call: str, note: EditNote) -> None:
        os.makedirs(self._folder, 0o700, exist_ok=True)
        write_atomically(self._path(call), json.dumps(note).encode())

    def begin(self, call: str, edits: Iterable[FileEdit], position: int) -> None:
        files = {}
        for edit in edits:
            location = os.path.join(self._root, edit.path)
            files[edit.path] = _stamp(location), edit.outcome(_content(location))
        self._save(call, EditNote(position, time.time_ns(), files))

    def mark_done(self, call: str) -> EditNote | None:
        """None if the call was never begun."""
        if note := _read(self._path(call)):
            self._save(call, note._replace(is_done=True))
        return note

    def forget(self, call: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path(call))

    def forget_unanswered(self, older_than_seconds: float) -> None:
        self._all(int(older_than_seconds * 10**9))

    def _all(self, longest_ns: int = _NOTE_NS) -> list[EditNote]:
        try:
            names = os.listdir(self._folder)
        except OSError:
            return []
        notes = []
        for path in (os.path.join(self._folder, name) for name in names if name.startswith(_PREFIX)):
            if (note := _read(path)) and time.time_ns() - note.began_ns < longest_ns:
                notes.append(note)
            else:
                with suppress(OSError):
                    os.unlink(path)
        return notes

    def unexpected(self, call: str, known: dict[str, object]) -> dict[str, object] | None:
        """The stamps of a waiting call's files that have changed, and not as it says. None once it is over.

        `known` is an earlier answer, which spares reading those files again.
        """
        note = _read(self._path(call))
        if note is None or note.is_done or time.time_ns() - note.began_ns > _NOTE_NS:
            return None
        found: dict[str, object] = {}
        for path, (stamp, outcome) in note.files.items():
            now = _stamp(location := os.path.join(self._root, path))
            if now != stamp and (known.get(path, ()) == now or outcome != fingerprint(_content(location))):
                found[path] = now
        return found

    def named(self) -> set[bytes]:
        """The paths that calls in progress may change."""
        return {os.fsencode(path) for note in self._all() for path in note.files}

    def written(self, *, surely: bool) -> dict[bytes, int]:
        """The paths that those calls have changed, or may have, and when each call began."""
        found = {}
        for note in self._all():
            for path, (stamp, outcome) in note.files.items():
                location = os.path.join(self._root, path)
                if _stamp(location) == stamp:
                    continue
                is_likely = not surely and (note.is_done or outcome is None)
                if is_likely or outcome == fingerprint(_content(location)):
                    found[os.fsencode(path)] = note.began_ns
        return found


def _read(path: str) -> EditNote | None:
    try:
        position, began_ns, files, is_done = json.loads(read_regular(path))
        files = {name: (stamp, outcome) for name, (stamp, outcome) in files.items()}
        return EditNote(int(position), int(began_ns), files, bool(is_done))
    except (ValueError, TypeError, AttributeError):
        return None
