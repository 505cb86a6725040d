"""What an action changed in the workspace, and what the journal knows about it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

GIB = 1024**3


class ChangeKind(StrEnum):
    """What happened to a path. `MODE` means that only its permissions changed."""

    CREATED = "created"
    MODIFIED = "modified"
    DELETED = "deleted"
    RENAMED = "renamed"
    MODE = "mode"


@dataclass(frozen=True, slots=True)
class Change:
    """What happened to one path, relative to the workspace. A folder and each path in it have a change of their own.

    `old_path` is where a renamed path was. `undoable` is False when the journal lacks what the change destroyed.
    """

    path: str
    kind: ChangeKind
    old_path: str | None = None
    is_folder: bool = False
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
    OVERWRITTEN = "was also changed by another program, before the journal could copy it"
    DROPPED = "was dropped to keep the journal within limits.journal_bytes"


@dataclass(frozen=True, slots=True)
class Uncovered:
    """A path of which the journal holds no copy, and why."""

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
    """What made an entry of the journal."""

    ACTION = "action"
    UNDO = "undo"
    # What an action's jobs went on to change. An undo of the action takes it back too.
    BACKGROUND = "background"
    # What a person or another program changed while the sandbox was running. No undo of an action touches it.
    OUTSIDE = "outside"
    # A named place in the history. It changes nothing.
    CHECKPOINT = "checkpoint"


@dataclass(frozen=True, slots=True)
class LogEntry:
    """One entry of the history: an action, an undo, a checkpoint, or changes by a job or from outside the sandbox.

    Pass its `id` to `undo` or `diff`.
    """

    id: str
    kind: EntryKind
    time: float
    """When it began, in seconds since the epoch."""
    text: str
    """The command or statement, perhaps cut short. For a checkpoint, its name."""
    changes: tuple[Change, ...] = ()
    undoes: tuple[str, ...] = ()
    """For an undo: the ids of the entries that it took back."""
    undone: bool = False
    """A later undo has taken it back."""
    interrupted: bool = False
    """Its process died, or an undo failed part of the way."""
    expired: bool = False
    """The journal no longer holds its changes."""
    notes: tuple[str, ...] = ()
    """For an undo: a sentence for each path that it did not put back as it was. For a checkpoint: its note."""
    started_by: str | None = None
    """For a background entry: the action that it belongs to."""


@dataclass(frozen=True, slots=True)
class Pruned:
    """How many entries a prune expired, the room that this freed, and the journal's size and limit now."""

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
