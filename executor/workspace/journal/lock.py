"""What the processes that share a workspace tell each other, in plain files that cost microseconds.

The lock file also holds the note of the action in progress, so a process that takes the lock and finds a
note knows that its writer died.
"""

import os
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from executor.model.changes import EntryKind
from executor.model.errors import JournalError
from executor.util.clock import boot_id
from executor.util.locks import LockFile

# The count of writes to the store, whether jobs may be running, and the length of the note that follows.
_HEADER = struct.Struct("<Q?H")
# The header and note fit in one page, which a kill cannot tear.
_PAGE = 4096
_TEXT_BYTES = 2000
_QUIET_BYTES = 4 * 1024 * 1024
_RETRY_SECONDS = 0.002
_HEARTBEAT_SECONDS = 0.5
_SURELY_GONE_NS = 2 * 10**9

Sleep = Callable[[float], None]


class WorkspaceBusy(JournalError):
    """Another process holds the workspace."""


class PendingAction(NamedTuple):
    kind: EntryKind
    id: str
    time: float
    text: str


class WorkspaceLock:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lock = self._open("lock")
        self._turn = self._open("turn")
        self._quiet = self._open("quiet", os.O_APPEND)
        self._jobs = self._open("jobs")
        self._marker = ""
        self._depth = 0
        self._note = b""
        self._heartbeat: threading.Thread | None = None
        self._closing = threading.Event()
        # If the last holder died, a time by which its sandbox was gone too.
        self.last_holder_gone_ns = 0
        self.generation = 0
        self.jobs_noted = False
        self.has_own_jobs = False

    def _open(self, name: str, flags: int = 0) -> LockFile:
        return LockFile(os.path.join(self._folder, f"journal.{name}"), os.O_RDWR | os.O_CREAT | flags)

    @property
    def inherited(self) -> bool:
        return self._lock.inherited

    def close(self) -> None:
        if self.inherited:
            return
        self._closing.set()
        if self._heartbeat and self._heartbeat.is_alive():
            self._heartbeat.join()
        if self._marker:
            with suppress(FileNotFoundError):
                os.unlink(self._marker)
        for file in (self._jobs, self._quiet, self._turn, self._lock):
            file.close()

    @property
    def held(self) -> bool:
        return self._depth > 0

    def acquire(self, timeout: float, sleep: Sleep = time.sleep) -> None:
        if not self._depth:
            deadline = time.monotonic() + timeout
            # A waiter holds the turn, so a busy holder cannot take the lock straight back.
            _wait_for(self._turn, deadline, timeout, sleep)
            try:
                _wait_for(self._lock, deadline, timeout, sleep)
            finally:
                self._turn.release()
            status = os.fstat(self._lock.fileno())
            if not status.st_nlink:
                self._lock.release()
                raise JournalError(f"the journal in {self._folder} was deleted while in use")
            self.last_holder_gone_ns = status.st_mtime_ns + _SURELY_GONE_NS
            page = os.pread(self._lock.fileno(), _PAGE, 0).ljust(_HEADER.size, b"\0")
            self.generation, self.jobs_noted, length = _HEADER.unpack_from(page)
            self._note = page[_HEADER.size :][:length]
        self._depth += 1

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._lock.release()

    def _save(self) -> None:
        os.pwrite(
            self._lock.fileno(),
            _HEADER.pack(self.generation, self.jobs_noted, len(self._note)) + self._note,
            0,
        )

    def announce_write(self) -> None:
        """Tell other processes that what they remember of the store no longer holds."""
        self.generation = (self.generation + 1) % 2**64
        self._save()

    @property
    def pending(self) -> PendingAction | None:
        if not self._note:
            return None
        try:
            kind, action_id, started, text = self._note.decode(errors="ignore").split("\0", 3)
            return PendingAction(EntryKind(kind), action_id, float(started), text)
        except ValueError:
            # The note is damaged. Nothing says whose the changes since are, so they are kept as nobody's.
            self._note, self.jobs_noted = b"", True
            return None

    def note_pending(self, kind: EntryKind, action_id: str, text: str) -> None:
        short = text[: _TEXT_BYTES + 1].encode(errors="backslashreplace")
        if len(short) > _TEXT_BYTES:
            short = short[:_TEXT_BYTES] + b"..."
        self._note = f"{kind}\0{action_id}\0{time.time()}\0".encode() + short
        self._save()
        if not self._heartbeat:
            self._heartbeat = threading.Thread(target=self._beat, daemon=True)
            with suppress(RuntimeError):
                self._heartbeat.start()

    def _beat(self) -> None:
        """Leave the time of death behind, which tells a command's changes from a person's later edits."""
        while not self._closing.wait(_HEARTBEAT_SECONDS):
            if self._depth and self._note:
                with suppress(OSError):
                    os.utime(self._lock.fileno())

    def clear_pending(self) -> None:
        self._note = b""
        self._save()

    def others_have_jobs(self) -> bool:
        """Whether a live process other than this one noted jobs. Drops this one's claim."""
        self.has_own_jobs = False
        alone = self._jobs.try_acquire()
        self._jobs.release()
        return not alone

    def note_jobs(self, *, own: bool, others: bool = False) -> None:
        if own and not self.has_own_jobs:
            self._jobs.acquire(shared=True)
            self.has_own_jobs = True
        if self.jobs_noted != (own or others):
            self.jobs_noted = own or others
            self._save()

    def mark_open(self) -> bool:
        """A power cut may lose the note of an action, but not this file's name, which outlives only a crash.

        Whatever changed after a marker from an earlier boot is kept recoverable. True the first time.
        """
        if self._marker:
            return False
        prefix = f"journal.open-{boot_id()}-"
        for name in os.listdir(self._folder):
            if name.startswith("journal.open-") and not name.startswith(prefix):
                self.note_jobs(own=False, others=True)
                os.unlink(os.path.join(self._folder, name))
        self._marker = os.path.join(self._folder, prefix + os.urandom(4).hex())
        os.close(os.open(self._marker, os.O_CREAT | os.O_WRONLY, 0o600))
        return True

    def note_quiet(self, action_id: str, position: int) -> None:
        """Remember an action that changed nothing, and the position of the entry before it."""
        os.write(self._quiet.fileno(), f"{action_id} {position}\n".encode())

    def quiet_actions(self) -> dict[str, int]:
        lines = self._quiet.read().decode(errors="replace").splitlines()
        fields = (line.partition(" ") for line in lines)
        return {action_id: int(position) for action_id, _, position in fields if position.isdecimal()}

    def trim_quiet(self) -> None:
        quiet = self._quiet.fileno()
        size = os.fstat(quiet).st_size
        if size > _QUIET_BYTES:
            newest = os.pread(quiet, size, size - _QUIET_BYTES // 2)
            os.ftruncate(quiet, 0)
            os.write(quiet, newest.partition(b"\n")[2])


def _wait_for(lock: LockFile, deadline: float, timeout: float, sleep: Sleep) -> None:
    while not lock.try_acquire():
        if time.monotonic() >= deadline:
            raise WorkspaceBusy(
                "another executor is running a command in this workspace, and did not finish within "
                f"{timeout:g} seconds. Nothing was done: try again when it has finished."
            )
        sleep(_RETRY_SECONDS)
