"""Whether any sandbox may have written to the workspace since it was last swept.

Each sandbox has a file, locked while its owner lives, whose first byte says so. Changing the byte is not
synced, for speed, so a file from before the machine last started counts as armed whatever it says. While
it is armed, a heartbeat moves the file's time, and lists after that byte the watched files that have changed.
"""

import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from executor.util.clock import boot_id
from executor.util.files import sync_folder
from executor.util.locks import LockFile
from executor.util.system import seconds_since_boot

_PREFIX = "armed-"
# Any other byte means armed with no heartbeat: an older executor's, or a damaged file.
_BEATING, _DISARMED = b"2", b"0"
_HEARTBEAT_SECONDS = 0.5
_SURELY_GONE_NS = 2 * 10**9
NEVER_NS = 2**63


class OtherSandboxes(NamedTuple):
    # After this time none of them wrote. 0 if none is armed, and NEVER_NS if one may still write.
    gone_ns: int
    # The markers of the dead ones, to `forget` after a sweep.
    dead: list[str]
    # Watched files that changed while those lived.
    changed: set[bytes]

    @property
    def armed(self) -> bool:
        return self.gone_ns > 0


class ActivityMarker:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._this_boot = f"{_PREFIX}{boot_id()}-"
        self._name = self._this_boot + os.urandom(4).hex()
        self.path = os.path.join(folder, self._name)
        self._file: LockFile | None = None
        self._heartbeat: threading.Thread | None = None
        self._closing = threading.Event()
        self._writing = threading.Lock()
        self._listed = b""
        # Each watched file's location, and its ctime when it was last as trusted. Replaced whole.
        self.expected: Mapping[bytes, tuple[bytes, int]] = {}
        self.armed = False

    def arm(self) -> None:
        if self._file is None:
            self._file = LockFile(self.path)
            self._file.acquire()
            sync_folder(self._folder)
            self._closing.clear()
            self._heartbeat = threading.Thread(target=self._beat, args=[self._file.fileno()], daemon=True)
            with suppress(RuntimeError):
                self._heartbeat.start()
        is_beating = self._heartbeat and self._heartbeat.is_alive()
        os.pwrite(self._file.fileno(), _BEATING if is_beating else b"1", 0)
        self.armed = True

    def _beat(self, marker: int) -> None:
        while not self._closing.wait(_HEARTBEAT_SECONDS):
            if self.armed:
                expected = self.expected.items()
                changed = b"\0".join(path for path, (place, ctime) in expected if _ctime_ns(place) != ctime)
                with self._writing, suppress(OSError):
                    if self.armed:
                        os.utime(marker)
                        self._list(marker, changed)

    def _list(self, marker: int, changed: bytes) -> None:
        if changed != self._listed:
            os.pwrite(marker, changed, 1)
            os.ftruncate(marker, 1 + len(changed))
            self._listed = changed

    def disarm(self) -> None:
        with self._writing:
            if self._file is not None:
                os.pwrite(self._file.fileno(), _DISARMED, 0)
                self._list(self._file.fileno(), b"")
            self.armed = False

    def close(self) -> None:
        if self._file is not None:
            if not self._file.inherited:
                self._closing.set()
                if self._heartbeat and self._heartbeat.is_alive():
                    self._heartbeat.join()
                if not self.armed:
                    self.forget([self._name])
            self._file.close()
            self._file = None

    def others(self) -> OtherSandboxes:
        gone_ns, dead, changed = 0, [], set()
        for name in os.listdir(self._folder):
            if not name.startswith(_PREFIX) or name == self._name:
                continue
            with (
                suppress(FileNotFoundError),
                LockFile(os.path.join(self._folder, name), os.O_RDONLY) as marker,
            ):
                if is_dead := marker.try_acquire(shared=True):
                    dead.append(name)
                content = marker.read()
                beat_ns = os.fstat(marker.fileno()).st_mtime_ns
                changed.update(content[1:].split(b"\0"))
                if not name.startswith(self._this_boot):
                    gone_ns = max(gone_ns, beat_ns + _SURELY_GONE_NS, _boot_ns())
                elif is_dead and content.startswith(_BEATING):
                    gone_ns = max(gone_ns, beat_ns + _SURELY_GONE_NS)
                elif content != _DISARMED:
                    gone_ns = NEVER_NS
        return OtherSandboxes(gone_ns, dead, changed)

    def forget(self, names: list[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self._folder, name))


def is_at_work(folder: str, but: str) -> bool:
    """Whether a marker there, other than the one named, is armed and has a live owner."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(_PREFIX) and name != but:
                with suppress(OSError), LockFile(os.path.realpath(f"{folder}/{name}"), os.O_RDONLY) as marker:
                    if not marker.try_acquire(shared=True) and marker.read() != _DISARMED:
                        return True
    return False


def _ctime_ns(location: bytes) -> int | None:
    with suppress(OSError):
        return os.lstat(location).st_ctime_ns
    return None


def _boot_ns() -> int:
    return time.time_ns() - int(seconds_since_boot() * 10**9)
