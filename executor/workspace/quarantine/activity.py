"""Whether any sandbox may have written to the workspace since it was last swept.

Each sandbox has a file, locked while its owner lives, whose one byte says so. Changing the byte is not
synced, for speed, so a file from before the machine last started counts as armed whatever it says.
"""

import fcntl
import os
from contextlib import suppress

from executor.util.files import sync_folder
from executor.workspace.journal.lock import boot_id

_PREFIX = "armed-"
_ARMED, _DISARMED = b"1", b"0"


class Activity:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._this_boot = f"{_PREFIX}{boot_id()}-"
        self._name = self._this_boot + os.urandom(4).hex()
        self._descriptor: int | None = None
        self.armed = False

    def arm(self) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(os.path.join(self._folder, self._name), os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            sync_folder(self._folder)
        os.pwrite(self._descriptor, _ARMED, 0)
        self.armed = True

    def disarm(self) -> None:
        if self._descriptor is not None:
            os.pwrite(self._descriptor, _DISARMED, 0)
        self.armed = False

    def close(self) -> None:
        if self._descriptor is not None:
            if not self.armed:
                self.forget([self._name])
            os.close(self._descriptor)
            self._descriptor = None

    def others(self) -> tuple[bool, list[str]]:
        """Whether another sandbox is or died armed, and the dead ones, to `forget` after a sweep."""
        armed, dead = False, []
        for name in os.listdir(self._folder):
            if not name.startswith(_PREFIX) or name == self._name:
                continue
            try:
                with open(os.path.join(self._folder, name), "rb") as marker:
                    armed |= marker.read(1) != _DISARMED or not name.startswith(self._this_boot)
                    fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    dead.append(name)
            except (BlockingIOError, FileNotFoundError):
                continue
        return armed, dead

    def forget(self, names: list[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self._folder, name))
