"""Whether any sandbox may have written to the workspace since it was last swept.

Each sandbox has a file, locked while its owner lives, whose one byte says so. Changing the byte is not
synced, for speed, so a file from before the machine last started counts as armed whatever it says.
"""

import os
from contextlib import suppress

from executor.util.files import sync_folder
from executor.util.locks import LockFile
from executor.workspace.journal.lock import boot_id

_PREFIX = "armed-"
_ARMED, _DISARMED = b"1", b"0"


class ActivityMarker:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._this_boot = f"{_PREFIX}{boot_id()}-"
        self._name = self._this_boot + os.urandom(4).hex()
        self._file: LockFile | None = None
        self.armed = False

    def arm(self) -> None:
        if self._file is None:
            self._file = LockFile(os.path.join(self._folder, self._name))
            self._file.acquire()
            sync_folder(self._folder)
        os.pwrite(self._file.fileno(), _ARMED, 0)
        self.armed = True

    def disarm(self) -> None:
        if self._file is not None:
            os.pwrite(self._file.fileno(), _DISARMED, 0)
        self.armed = False

    def close(self) -> None:
        if self._file is not None:
            if not self.armed and not self._file.inherited:
                self.forget([self._name])
            self._file.close()
            self._file = None

    def others(self) -> tuple[bool, list[str]]:
        """Whether another sandbox is or died armed, and the dead ones, to `forget` after a sweep."""
        armed, dead = False, []
        for name in os.listdir(self._folder):
            if not name.startswith(_PREFIX) or name == self._name:
                continue
            with (
                suppress(FileNotFoundError),
                LockFile(os.path.join(self._folder, name), os.O_RDONLY) as marker,
            ):
                armed |= marker.read() != _DISARMED or not name.startswith(self._this_boot)
                if marker.try_acquire(shared=True):
                    dead.append(name)
        return armed, dead

    def forget(self, names: list[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self._folder, name))
