"""What a workspace's sandboxes were kept from, and what they wrote themselves. It holds no secret."""

import json
import os
from typing import Any, NamedTuple

from executor.guest import files
from executor.model.errors import WorkspaceError
from executor.util.files import write_atomically
from executor.workspace.tree import Entry

_FORMAT_VERSION = 2
_MOST_REMEMBERED = 20_000


class HiddenFile(NamedTuple):
    """Where a file was when it was first hidden, why it was, and what it was like when last seen."""

    path: str
    reason: str
    size: int
    mtime_ns: int

    def is_unchanged(self, entry: Entry) -> bool:
        return (self.size, self.mtime_ns) == (entry.size, entry.mtime_ns)


class HiddenRecord:
    """So that neither `git add -f`, nor renaming its folder, nor a false claim brings a secret to light."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "hidden.json")
        self._saved = files.read_or_empty(self._path)
        try:
            stored: dict[str, Any] = json.loads(self._saved) if self._saved else {"version": 1}
            if stored["version"] == 1:
                stored = _upgraded(stored)
            elif stored["version"] != _FORMAT_VERSION:
                raise ValueError(f"it has format {stored['version']}, from a newer release")
            # Every path that was ever hidden for more than some values in it. Diffs show nothing of these.
            self.paths: set[str] = set(stored["paths"])
            # Path -> inode, for what was hidden at the last look.
            self.current: dict[str, int] = dict(stored["current"])
            self.origins = {int(inode): HiddenFile(*origin) for inode, origin in stored["origins"].items()}
            # Digests of content that a sandbox wrote itself, oldest first.
            self.own: dict[str, None] = dict.fromkeys(stored["own"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise WorkspaceError(
                f"cannot read {self._path}: {error}. If it is damaged, delete it: secrets are then found afresh."
            ) from error

    def origin_of(self, path: str, entry: Entry) -> HiddenFile | None:
        """An inode is reused, so the file must also have kept its name or its content."""
        origin = self.origins.get(entry.inode)
        if origin and (origin.is_unchanged(entry) or os.path.basename(origin.path) == os.path.basename(path)):
            return origin
        # An editor saves by putting a new file in the old one's place.
        return self.origins.get(self.current.get(path, -1))

    def was_hidden(self, path: str, entry: Entry) -> bool:
        origin = self.origins.get(entry.inode)
        if path in self.current or (origin and origin.is_unchanged(entry)):
            return True
        return origin is not None and entry.inode in self.current.values()

    def save(self) -> None:
        state = {
            "version": _FORMAT_VERSION,
            "paths": sorted(self.paths),
            "current": self.current,
            "origins": dict(list(self.origins.items())[-_MOST_REMEMBERED:]),
            "own": list(self.own)[-_MOST_REMEMBERED:],
        }
        if (self.origins or self.own) and (text := json.dumps(state).encode()) != self._saved:
            write_atomically(self._path, text)
            self._saved = text


def _upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has `files` as "NAME INODE" -> why, and `own` as path -> digest."""
    named = [(*key.rsplit(" ", 1), reason) for key, reason in stored.get("files", {}).items()]
    paths, own = stored.get("paths", {}), stored.get("own", {})
    return {
        "paths": paths,
        "current": {path: 0 for path in paths if path not in own},
        "origins": {inode: (name, reason, -1, -1) for name, inode, reason in named},
        "own": own.values(),
    }
