"""Actions that run with the workspace unlocked, as a terminal's lines do.

Any process may be the one to log such an action's changes, so its text is in a note that all can read.
"""

import json
import os
from contextlib import suppress

from executor.model.changes import EntryKind
from executor.workspace.journal.lock import PendingAction

_PREFIX = "journal.ongoing-"
_TEXT_CHARACTERS = 2000


class OngoingActions:
    """The caller holds the workspace's lock."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._own: set[str] = set()

    def _path(self, action_id: str) -> str | None:
        # An owner's name comes from a file of claims.
        return os.path.join(self._folder, _PREFIX + action_id) if action_id.isalnum() else None

    def note(self, action: PendingAction, claims: str) -> None:
        """`claims` is the file of its sandbox. Once that is gone, a dead process's note has served its purpose."""
        for name in os.listdir(self._folder):
            if name.startswith(_PREFIX) and not os.path.exists(self._read(name.removeprefix(_PREFIX))[2]):
                self._forget(name.removeprefix(_PREFIX))
        self._own.add(action.id)
        with open(self._path(action.id) or "", "w") as file:
            json.dump([action.time, action.text[:_TEXT_CHARACTERS], claims], file)

    def _read(self, action_id: str) -> tuple[float, str, str]:
        try:
            with open(self._path(action_id) or "", "rb") as file:
                time, text, claims = json.load(file)
            return float(time), str(text).encode(errors="backslashreplace").decode(), str(claims)
        except (OSError, ValueError, TypeError):
            return 0, "", ""

    def find(self, action_id: str) -> PendingAction | None:
        time, text, _ = self._read(action_id)
        return PendingAction(EntryKind.ACTION, action_id, time, text) if time else None

    def keep_only(self, action_ids: set[str]) -> None:
        """Of this process's notes."""
        for action_id in self._own - action_ids:
            self._forget(action_id)
        self._own &= action_ids

    def _forget(self, action_id: str) -> None:
        with suppress(OSError):
            os.unlink(self._path(action_id) or "")
