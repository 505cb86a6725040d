"""Keeping a copy in step while a long command runs: the person sees its work so far, and it sees their edits."""

import time
from collections.abc import Callable, Collection

from executor.model.errors import SandboxLost
from executor.shell.persistent import PersistentShell
from executor.workspace.hiding import Hider

# Most commands end sooner, and their temporary files never reach the workspace.
FIRST_AFTER_SECONDS = 3.0
_SHORTEST_PAUSE_SECONDS = 0.5


class LiveExchange:
    """`take_written` gives the paths that the sandbox has written since it was last asked."""

    def __init__(
        self, hider: Hider, shell: PersistentShell, take_written: Callable[[], Collection[bytes]]
    ) -> None:
        self._hider = hider
        self._shell = shell
        self._take_written = take_written
        self._due_at: float | None = None

    def when_due(self, take_changes: Callable[[], SandboxLost | None]) -> None:
        """Call now and then while a command runs."""
        started = time.monotonic()
        self._due_at = self._due_at or started + FIRST_AFTER_SECONDS
        if started < self._due_at or not self._shell.has_copy:
            return
        if loss := take_changes():
            raise loss
        self._hider.tree.refresh()
        # No socket is copied, so none in the workspace is the sandbox's own.
        self._hider.update(lambda sockets: (), self._take_written())
        self._shell.send_changes()
        # A command that writes without pause must not keep a core busy here.
        self._due_at = time.monotonic() + max(_SHORTEST_PAUSE_SECONDS, 4 * (time.monotonic() - started))

    def command_ended(self) -> None:
        self._due_at = None
