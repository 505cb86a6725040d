"""The versions that watched files went through since the last sweep, and which of them are a person's."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from executor.workspace.quarantine.authorship import SandboxWrites, TimeSpan
from executor.workspace.quarantine.files import FileSnapshot
from executor.workspace.quarantine.store import Watch

_MOST_BYTES = 64 << 20
_BYTES_EACH = 1024


class Sighting(NamedTuple):
    path: bytes
    watch: Watch
    # None if the file was gone.
    found: FileSnapshot | None
    # None if nothing can show that a person made the change.
    span: TimeSpan | None


class Sightings:
    def __init__(self) -> None:
        self.latest: dict[bytes, Sighting] = {}
        self._unjudged: list[Sighting] = []
        self._bytes = 0
        # Paths whose content may have a plant in it. A person's edit on top of that proves nothing.
        self._tainted: set[bytes] = set()

    def add(self, sighting: Sighting) -> None:
        self.latest[sighting.path] = sighting
        self._bytes += _BYTES_EACH + (len(sighting.found.content) if sighting.found else 0)
        # Past the limit nothing more is judged, and so nothing more is believed.
        if self._bytes <= _MOST_BYTES:
            self._unjudged.append(sighting)

    def take_persons(
        self, writes: SandboxWrites, may_stand: Callable[[Sighting], bool]
    ) -> Iterator[Sighting]:
        """Oldest first. `may_stand` says whether a version would pass as the sandbox's."""
        taken, self._unjudged = self._unjudged, []
        for sighting in taken:
            path = sighting.path
            if sighting.found is None:
                self._tainted.discard(path)
            if path not in self._tainted and writes.rule_out(sighting.span):
                yield sighting
            elif sighting.found is None or may_stand(sighting):
                self._tainted.discard(path)
            else:
                self._tainted.add(path)
