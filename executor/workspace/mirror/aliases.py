"""Names that the sandbox tells apart and the host's disk does not, such as `a` and `A`.

Nothing is written or removed through such a name: `.ENV` would be the hidden `.env`, and `.Vscode/tasks.json`
would change a file under a name that nobody claimed. It lands under a substitute name instead.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from executor.workspace.tree import Folders, Tree, child_of, parent_of


class Aliases:
    """For one exchange. `beside` makes up the substitute for a path."""

    def __init__(self, tree: Tree, folders: Folders, beside: Callable[[bytes], bytes]) -> None:
        self._roots = tree.roots
        self._folders = folders
        self._beside = beside
        self._listings: dict[bytes, set[bytes]] = {}
        # The sandbox's path -> the host's, for each that was asked about.
        self._places: dict[bytes, bytes] = {}
        # The host's path that is taken under another spelling -> its substitute.
        self.substitutes: dict[bytes, bytes] = {}

    def displaced(self) -> dict[bytes, bytes]:
        """The sandbox's path -> the host's, where they differ."""
        return (
            {path: place for path, place in self._places.items() if path != place} if self.substitutes else {}
        )

    def place(self, path: bytes) -> bytes:
        """Where to write it. The caller does so before it asks about another."""
        unknown = []
        while path not in self._places and path not in self._roots:
            unknown.append(path)
            path = parent_of(path)
        place = self._places.get(path, path)
        for path in reversed(unknown):
            place = child_of(place, os.path.basename(path))
            if self._is_alias(place):
                place = self.substitutes.setdefault(place, self._beside(place))
            self._places[path] = place
        return place

    def is_exact(self, path: bytes) -> bool:
        """Whether no part of it finds something under another spelling."""
        while path not in self._roots and self._places.get(path) != path:
            if path in self._places or self._is_alias(path):
                return False
            path = parent_of(path)
        return True

    def _is_alias(self, path: bytes) -> bool:
        with suppress(OSError):
            folder, name = self._folders.locate(path)
            os.lstat(name, dir_fd=folder)
            # Listing a large folder is slow. Windows also ignores a last dot, and knows `GIT~1`.
            if name.isascii() and b"~" not in name and not name.endswith((b".", b" ")):
                os.lstat(name.swapcase(), dir_fd=folder)
            if (above := parent_of(path)) not in self._listings:
                self._listings[above] = set(map(os.fsencode, os.listdir(folder)))
            return name not in self._listings[above] and self._places.get(path) != path
        return False
