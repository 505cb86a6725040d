"""What an action changed in the workspace, and what the journal knows about it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

GIB = 1024**3


class ChangeKind(StrEnum):
    CREATED = "created"
    MODIFIED = "modified"
    DELETED = "deleted"
    RENAMED = "renamed"
    MODE = "mode"


@dataclass(frozen=True, slots=True)
class Change:
    """One path, relative to the workspace. A folder and each path inside it have a change of their own."""

    path: str
    kind: ChangeKind
    old_path: str | None = None
    is_folder: bool = False
    # False when the journal lacks what the change destroyed.
    undoable: bool = True


@dataclass(frozen=True, slots=True)
class JournalLimits:
    """The policy's `limits.journal_file_bytes`, `limits.journal_bytes` and `limits.journal_days`."""

    file_bytes: int = GIB
    total_bytes: int = 20 * GIB
    days: float = 7


class Gap(StrEnum):
    """Why the journal holds no copy of a path. Each value completes the sentence "PATH ..."."""

    TOO_LARGE = "is larger than limits.journal_file_bytes"
    UNREADABLE = "cannot be read"
    NO_ROOM = "does not fit in limits.journal_bytes or on the journal's disk; `executor log prune` makes room"
    LINKED_OUTSIDE = "has a hard link outside the workspace, and could not be replaced by a copy"


@dataclass(frozen=True, slots=True)
class Uncovered:
    path: str
    gap: Gap

    def __str__(self) -> str:
        return f"{self.path} {self.gap}"


@dataclass(frozen=True, slots=True)
class Coverage:
    """What undo could not bring back if the next action destroyed it."""

    uncovered: tuple[Uncovered, ...] = ()
    full: bool = False


STORE_FULL = "the journal is full (limits.journal_bytes); `executor log prune` makes room"


class EntryKind(StrEnum):
    ACTION = "action"
    UNDO = "undo"
    # Changes that no command accounts for, made while a job could write. A person's edits may be among them.
    BACKGROUND = "background"


@dataclass(frozen=True, slots=True)
class LogEntry:
    id: str
    kind: EntryKind
    time: float
    text: str
    changes: tuple[Change, ...] = ()
    undoes: tuple[str, ...] = ()
    undone: bool = False
    # Its process died, or an undo failed part of the way.
    interrupted: bool = False
    expired: bool = False
    # For an undo: a sentence for each path that it did not put back as it was.
    notes: tuple[str, ...] = ()
    # For a background entry: the actions whose jobs were running.
    jobs_of: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Pruned:
    entries: int
    freed_bytes: int
    used_bytes: int
    limit_bytes: int


def summarize(changes: Iterable[Change]) -> str:
    """For example "2 created, 1 deleted"."""
    counts = Counter(change.kind for change in changes)
    words = {ChangeKind.MODE: "changed mode"}
    parts = [f"{counts[kind]:,} {words.get(kind, kind)}" for kind in ChangeKind if counts[kind]]
    return ", ".join(parts) or "no changes"
