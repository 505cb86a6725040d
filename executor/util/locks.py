"""Locks between processes. Each ends with the process that took it, whatever children that process has forked."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from executor.util.forks import drop_on_fork, no_fork

_CREATE = os.O_RDWR | os.O_CREAT


class LockFile:
    """An open file that can be locked. Leaving its `with` block, or `close`, releases the lock.

    By default the file is made if it is missing. Pass `os.O_RDONLY` for a folder, or a file that must exist.
    """

    _fd = -1

    def __init__(self, path: str, flags: int = _CREATE) -> None:
        self._owner = os.getpid()
        with no_fork:
            self._fd = os.open(path, flags, 0o600)
            drop_on_fork(self)

    def fileno(self) -> int:
        return self._fd

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy. It holds nothing, and what the lock guards is the parent's."""
        return os.getpid() != self._owner

    def acquire(self, *, shared: bool = False) -> None:
        """Waits for as long as it takes."""
        fcntl.flock(self._fd, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)

    def try_acquire(self, *, shared: bool = False) -> bool:
        try:
            fcntl.flock(self._fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_UN)

    def read(self) -> bytes:
        """The whole file."""
        return os.pread(self._fd, os.fstat(self._fd).st_size, 0)

    def close(self) -> None:
        if self._fd < 0:
            return
        try:
            # Closing is not enough while a subprocess, between its fork and its exec, has a copy.
            if not self.inherited:
                self.release()
        finally:
            fd, self._fd = self._fd, -1
            os.close(fd)

    __del__ = close

    def __enter__(self) -> "LockFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def locked(path: str, flags: int = _CREATE) -> Iterator[LockFile]:
    """Wait for the lock on `path`, and hold it for the block."""
    with LockFile(path, flags) as lock:
        lock.acquire()
        yield lock
