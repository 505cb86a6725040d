"""Checkpoints: entries that change nothing, and give a place in the log a name."""

import re
import time
from itertools import count

from executor.model.changes import EntryKind, LogEntry
from executor.model.errors import InputError
from executor.secrets.redaction import Redactor, secrets_in_environment
from executor.workspace.journal.log import RANGE_MARK, new_entry_id
from executor.workspace.journal.store import JournalStore

_LONGEST_NAME = 100
_LONGEST_NOTE = 200
# A shorter name, such as "a", is allowed, and is preferred to the ids that start with it.
_LIKE_AN_ID = re.compile("[0-9a-fA-F]{4,}")


def check_name(name: object) -> None:
    """None asks for the next free name."""
    if name is None:
        return
    if not isinstance(name, str):
        raise InputError(f"a checkpoint's name must be a str, not {type(name).__name__}.")
    if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        objection = f"it must be one line of 1 to {_LONGEST_NAME} characters"
    elif name != name.strip(" .") or name.startswith("-") or RANGE_MARK in name:
        objection = "it may not hold '..', start with '-', or start or end with a dot or a space"
    elif _LIKE_AN_ID.fullmatch(name):
        objection = f"it reads as the start of an id. Try 'at-{name}'"
    else:
        return
    raise InputError(f"{name[:_LONGEST_NAME]!r} cannot name a checkpoint: {objection}.")


def add_checkpoint(store: JournalStore, name: str | None, note: str) -> LogEntry:
    """Inside a transaction, once the log has every change that a sandbox has made."""
    if name is None:
        taken = {entry.text for _, entry in store.checkpoints()}
        name = next(free for number in count(1) if (free := f"checkpoint-{number}") not in taken)
    # Cut last, so that no secret is cut to where it is no longer recognised.
    note = " ".join(Redactor(secrets_in_environment()).text(note[:100_000]).split())[:_LONGEST_NOTE]
    note = note.encode(errors="backslashreplace").decode()
    entry = LogEntry(new_entry_id(), EntryKind.CHECKPOINT, time.time(), name, notes=(note,) if note else ())
    store.save_entry(entry, ())
    return entry
