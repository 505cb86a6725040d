"""Noticing that a running sandbox no longer shows the user's tools as it should."""

import os
import re
import time
from collections.abc import Iterable

from executor.workspace.tools import credentials
from executor.workspace.tools.credentials import Suspects

_SEARCH_EVERY_SECONDS = 30
# What installers say when they find a package neither in their cache nor on the network.
_MISSED_DOWNLOAD = re.compile(
    rb"(?i)offline|ENOTFOUND|EAI_AGAIN|ENOTCACHED|not (?:be )?(?:found in the cache|resolve)|dial tcp|GOPROXY"
    rb"|name resolution|service not known|network is unreachable|not transfer|unable to access"
)


def _stamp(path: str, with_entries: bool) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns if with_entries else 0


class Snapshot:
    """What was found on the host when one sandbox's mounts were planned."""

    def __init__(self) -> None:
        self._stamps: dict[tuple[str, bool], tuple[int, int] | None] = {}
        self._masked: dict[tuple[str, Suspects], set[str]] = {}
        self._searched_at = time.monotonic()
        self._has_caches = False
        self._missed_a_download = False

    def note(self, path: str) -> None:
        """It is mounted, and a mount does not follow when its source is replaced."""
        self._stamps[path, False] = _stamp(path, False)

    def note_entries(self, folder: str) -> None:
        """Call before listing a folder that is judged by what it holds."""
        self._stamps.setdefault((folder, True), _stamp(folder, True))

    def note_cache(self, folder: str) -> None:
        self._has_caches = True
        self.note_entries(folder)

    def find_credentials(self, top: str, suspects: Suspects) -> dict[str, bytes]:
        masks = credentials.find(top, suspects)
        self._masked[top, suspects] = set(masks)
        return masks

    def note_failure(self, output: Iterable[bytes]) -> None:
        """An overlay remembers that a file is missing, even after the user has downloaded it."""
        if self._has_caches and any(_MISSED_DOWNLOAD.search(part[-8192:]) for part in output):
            self._missed_a_download = True

    def are_outdated(self) -> bool:
        return self._missed_a_download or any(_stamp(*key) != stamp for key, stamp in self._stamps.items())

    def miss_a_credential(self) -> bool:
        if time.monotonic() - self._searched_at < _SEARCH_EVERY_SECONDS:
            return False
        self._searched_at = time.monotonic()
        return any(credentials.find(*search).keys() - known for search, known in self._masked.items())
