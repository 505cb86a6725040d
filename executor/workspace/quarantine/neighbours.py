"""Sandboxes on other workspaces that can write one of the same folders, through `workspace.also`.

While one is at work, a change in that folder may be its plant, and must not pass for a person's.
"""

import os
from contextlib import suppress

from executor.workspace.quarantine.activity import ActivityMarker, is_at_work
from executor.workspace.quarantine.store import QuarantineStore
from executor.workspace.state import workspace_state
from executor.workspace.tree import ROOT, Tree

# In a folder's state: links to the markers of the sandboxes that have added it.
_VISITORS = "visitors"


class Neighbours:
    def __init__(self, tree: Tree, activity: ActivityMarker) -> None:
        self._tree = tree
        self._marker = activity.path
        self._links: list[str] | None = None
        self._busy: set[bytes] = set()

    def _states(self, *, create: bool) -> dict[bytes, str]:
        """Not a git folder's: any worktree's sandbox would then get the person's `git config` held."""
        return {
            root: workspace_state(os.fsdecode(location), create=create)
            for root, location in self._tree.roots.items()
            if root == ROOT or root + b"/HEAD" not in self._tree
        }

    def announce(self) -> None:
        """Call once the marker exists, and before the sandbox can write."""
        if self._links is None:
            self._links = []
            for root, state in self._states(create=True).items() if self._tree.extra_roots else ():
                if root != ROOT:
                    os.makedirs(folder := os.path.join(state, _VISITORS), 0o700, exist_ok=True)
                    self._links.append(os.path.join(folder, os.path.basename(self._marker)))
                    os.symlink(self._marker, self._links[-1])

    def close(self) -> None:
        for link in self._links or ():
            if not os.path.exists(link):
                with suppress(FileNotFoundError):
                    os.unlink(link)
        self._links = None

    def take_busy_roots(self) -> set[bytes]:
        """Those in which a neighbour is at work, or was at a look since the last call."""
        self.look()
        busy, self._busy = self._busy, set()
        return busy

    def look(self) -> None:
        for root, state in self._states(create=False).items():
            folders = [os.path.join(state, _VISITORS)]
            if root != ROOT:
                folders.append(QuarantineStore(state).folder)
            if any(is_at_work(folder, but=os.path.basename(self._marker)) for folder in folders):
                self._busy.add(root)
