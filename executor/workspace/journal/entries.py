"""Putting each owner's changes into the log. An owner's newest entry grows for as long as that keeps the order."""

import time

from executor.model.changes import EntryKind, LogEntry
from executor.workspace.journal.attribution import Owner
from executor.workspace.journal.lock import PendingAction
from executor.workspace.journal.log import new_entry_id
from executor.workspace.journal.ongoing import OngoingActions
from executor.workspace.journal.store import JournalStore, LoggedEntry
from executor.workspace.journal.version import Delta, same

# An entry with more than this many after it no longer grows.
_LOOK_BACK = 32
_OUTSIDE = "changes that no command is known to have made"


class ChangeLogger:
    """It is used inside the transaction that stores the changes. `action` is the one in progress, if any."""

    def __init__(
        self, store: JournalStore, action: PendingAction | None, began_at: int, ongoing: OngoingActions
    ) -> None:
        self._ongoing = ongoing
        self._store = store
        self._action = action
        self._began_at = began_at

    def write(self, owned: dict[Owner, list[Delta]], interrupted: bool) -> int:
        """Gives how many stored bytes that may have left unused."""
        unused = 0
        # Where both changed a path, the sandbox came first.
        for owner in sorted(owned, key=lambda owner: owner is None):
            if owner and (merged := self._grow(owner, owned[owner])) is not None:
                unused += merged
            else:
                self._store.save_entry(self._new_entry(owner, interrupted), owned[owner])
        return unused

    def entries_of_action(self) -> list[LoggedEntry]:
        """Oldest first."""
        assert self._action
        entries = self._store.entries(self._began_at)
        return [found for found in entries if self._action.id in (found[1].id, found[1].started_by)][::-1]

    def _new_entry(self, owner: Owner, interrupted: bool) -> LogEntry:
        action = self._action
        if owner is None:
            return LogEntry(new_entry_id(), EntryKind.OUTSIDE, time.time(), _OUTSIDE)
        if action and owner == action.id and not self.entries_of_action():
            return LogEntry(action.id, action.kind, action.time, action.text, interrupted=interrupted)
        if (ongoing := self._ongoing.find(owner)) and not self._store.entry(owner):
            return LogEntry(owner, ongoing.kind, ongoing.time, ongoing.text)
        text = f"later changes by {owner} or its background jobs"
        return LogEntry(new_entry_id(), EntryKind.BACKGROUND, time.time(), text, started_by=owner)

    def _newest_of(self, owner: str) -> int | None:
        is_running = self._action is not None and owner == self._action.id
        after = self._began_at if is_running else self._store.last_position() - _LOOK_BACK
        for position, entry in self._store.entries(after):
            if entry.started_by == owner or (entry.id == owner and (is_running or self._ongoing.find(owner))):
                return None if entry.undone or entry.expired else position
            if entry.kind in (EntryKind.ACTION, EntryKind.UNDO, EntryKind.CHECKPOINT):
                break
        return None

    def _grow(self, owner: str, deltas: list[Delta]) -> int | None:
        """None if the owner has no entry that can take them."""
        position = self._newest_of(owner)
        if position is None or not self._store.paths_changed_after(position).isdisjoint(
            d.path for d in deltas
        ):
            return None
        merged, unused = [], 0
        for path, before, after in deltas:
            if earlier := self._store.delta(position, path):
                if not same(earlier.after, before):
                    return None
                unused += before.entry.size if before else 0
                before = earlier.before
            merged.append(Delta(path, None, None) if same(before, after) else Delta(path, before, after))
        self._store.put_deltas(position, merged)
        return unused
