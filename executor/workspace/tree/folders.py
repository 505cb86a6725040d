"""Reaching a path without following any symlink on the way, whatever a running job swaps in.

A process loses all its POSIX locks on a file when it closes any descriptor of it. So a descriptor of a file that the
calling program may have locked is not closed: it is parked, and serves the next read of that file.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from executor.util.system import chmod_unless_link, may_be_locked, own_descriptors
from executor.workspace.tree.entry import ROOT

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# O_NONBLOCK: the file may have become a FIFO.
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK

# The path is gone, or one of its parts is no longer what it was.
GONE = frozenset({errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE, errno.EISDIR, errno.ENXIO})

# Programs open, lock and close these all the time, so that no moment is safe.
DATABASE_ENDINGS = (b".db", b".db3", b".sqlite", b".sqlite3", b"-shm", b".duckdb", b".mdb")
_MOST_PARKED = 32
# A list of the process's descriptors is reused for this many times as long as it took to make.
_LISTING_LIFE = 50
_BLOCK_BYTES = 1024 * 1024


class Folders:
    """Opens folders one component at a time. A descriptor is valid until the next call: only one is kept."""

    def __init__(self, roots: Mapping[bytes, bytes]) -> None:
        self._roots = roots
        self._path = b""
        self._descriptor = -1

    def __enter__(self) -> Folders:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._path:
            os.close(self._descriptor)
            self._path = b""

    def open(self, folder: bytes) -> int:
        if folder == self._path:
            return self._descriptor
        if not (self._path and folder.startswith(self._path + b"/")):
            self.close()
            root = root_of(folder, self._roots)
            if root is None:
                raise FileNotFoundError(errno.ENOENT, "outside the workspace", folder)
            self._descriptor = os.open(self._roots[root], _FOLDER)
            self._path = root
        if folder != self._path:
            rest = folder if self._path == ROOT else folder[len(self._path) + 1 :]
            try:
                for name in rest.split(b"/"):
                    above, self._descriptor = (
                        self._descriptor,
                        os.open(name, _FOLDER, dir_fd=self._descriptor),
                    )
                    os.close(above)
            except OSError:
                self.close()
                raise
            self._path = folder
        return self._descriptor

    def locate(self, path: bytes) -> tuple[int | None, bytes]:
        """A `dir_fd` and a name, for the functions of `os`."""
        if path in self._roots:
            return None, self._roots[path]
        folder, _, name = path.rpartition(b"/")
        return self.open(folder or ROOT), name

    def lstat(self, path: bytes) -> os.stat_result:
        folder, name = self.locate(path)
        return os.lstat(name, dir_fd=folder)

    def open_file(self, path: bytes) -> int:
        """A descriptor for reading, which the caller closes.

        If the calling program has the file open, it is that of a copy, with an inode and ctime of its own.
        `reading` never copies, and is safe against a lock that is taken while the file is read.
        """
        reader = self.reading(path)
        if not (reader.is_callers or _own_files.is_in_use(reader)):
            return reader.descriptor
        with reader as descriptor:
            return _copy_of(descriptor, reader.status)

    def reading(self, path: bytes) -> FileReader:
        """For a `with` statement, which gives a descriptor for reading."""
        folder, name = self.locate(path)
        return _own_files.unpark(name, folder) or FileReader(os.open(name, _FILE, dir_fd=folder), name)

    def readlink(self, path: bytes) -> bytes:
        folder, name = self.locate(path)
        return os.readlink(name, dir_fd=folder)

    def chmod(self, path: bytes, mode: int) -> None:
        folder, name = self.locate(path)
        chmod_unless_link(name, stat.S_IMODE(mode), folder)


class FileReader:
    """A descriptor that is closed, at the end of a `with` statement, only if that costs the process no lock."""

    def __init__(self, descriptor: int, name: bytes) -> None:
        self.descriptor = descriptor
        self.status = os.fstat(descriptor)
        self.key = self.status.st_dev, self.status.st_ino
        self.is_database = name.endswith(DATABASE_ENDINGS) and stat.S_ISREG(self.status.st_mode)
        # The calling program was seen to have the file open, and so may open it again at any moment.
        self.is_callers = False

    def __enter__(self) -> int:
        return self.descriptor

    def __exit__(self, *_: object) -> None:
        if self.is_callers or _own_files.is_in_use(self) or self.is_database:
            _own_files.park(self)
        else:
            os.close(self.descriptor)


class _OwnFiles:
    """The files that this process has open. Threads share it: a reader belongs to whoever pops it."""

    def __init__(self) -> None:
        self._parked: dict[int, FileReader] = {}
        self._parked_keys: set[tuple[int, int]] = set()
        self._most_parked = _MOST_PARKED
        self._descriptors: dict[tuple[int, int], list[int]] = {}
        self._listed_until = 0.0

    def is_in_use(self, reader: FileReader) -> bool:
        """Whether the calling program has the file open. Certain if it holds a lock, which is asked last."""
        if not stat.S_ISREG(reader.status.st_mode):
            return False
        if time.monotonic() > self._listed_until:
            self._list()
        in_use = self._is_listed(reader)
        if not in_use and may_be_locked(reader.descriptor):
            self._list()
            # If it is not open here, the lock is another process's, or is gone and may come back.
            in_use = self._is_listed(reader) or not may_be_locked(reader.descriptor)
        reader.is_callers |= in_use
        return in_use

    def _list(self) -> None:
        started = time.monotonic()
        descriptors: dict[tuple[int, int], list[int]] = {}
        for number in own_descriptors():
            with suppress(OSError):
                status = os.fstat(number)
                descriptors.setdefault((status.st_dev, status.st_ino), []).append(number)
        self._descriptors = descriptors
        self._listed_until = started + min(_LISTING_LIFE * (time.monotonic() - started), 1)

    def _is_listed(self, reader: FileReader) -> bool:
        for number in self._descriptors.get(reader.key, ()):
            if number != reader.descriptor and number not in self._parked:
                with suppress(OSError):
                    if os.path.samestat(os.fstat(number), reader.status):
                        flags = fcntl.fcntl(number, fcntl.F_GETFL)
                        if not is_own_reader(flags) or may_be_locked(reader.descriptor):
                            return True
        return False

    def park(self, reader: FileReader) -> None:
        self._parked[reader.descriptor] = reader
        self._parked_keys = {each.key for each in self._parked.copy().values()}
        if len(self._parked) > self._most_parked:
            newest = list(self._parked)[-_MOST_PARKED // 2 :]
            self.release(lambda each: each.descriptor not in newest)
            self._most_parked = max(_MOST_PARKED, 2 * len(self._parked))

    def unpark(self, name: bytes, folder: int | None) -> FileReader | None:
        if not self._parked:
            return None
        status = os.lstat(name, dir_fd=folder)
        key = status.st_dev, status.st_ino
        for number, parked in self._parked.copy().items() if key in self._parked_keys else ():
            if parked.key == key and (reader := self._take(number, parked)):
                os.lseek(reader.descriptor, 0, os.SEEK_SET)
                reader.status = status
                return reader
        return None

    def _take(self, number: int, expected: FileReader) -> FileReader | None:
        """None if another thread was first. By then the number may be another file's."""
        reader = self._parked.pop(number, None)
        if reader and reader is not expected:
            self._parked[number] = reader
            return None
        return reader

    def release(self, is_unwanted: Callable[[FileReader], bool]) -> None:
        """Close those that are unwanted or whose files were deleted, where that is safe."""
        for number, parked in self._parked.copy().items():
            if reader := self._take(number, parked):
                if (is_unwanted(reader) or not os.fstat(number).st_nlink) and not self.is_in_use(reader):
                    os.close(number)
                else:
                    self._parked[number] = reader


_own_files = _OwnFiles()


def release_deleted_files() -> None:
    """A parked descriptor keeps its file's space on the disk."""
    _own_files.release(lambda reader: False)


def release_parked_files() -> None:
    """All but those of the calling program's own files, which another thread may be about to lock."""
    _own_files.release(lambda reader: not reader.is_callers)


def is_own_reader(flags: int) -> bool:
    """Whether a descriptor with these flags looks like one that `Folders` opened, in any process."""
    return flags & (os.O_ACCMODE | _FILE) == _FILE


def next_data(descriptor: int, offset: int) -> int:
    """Where the hole ends that `offset` is in. That is `offset` itself if it is in none, or the system cannot say."""
    try:
        return os.lseek(descriptor, offset, os.SEEK_DATA)
    except OSError as error:
        return max(offset, os.fstat(descriptor).st_size) if error.errno == errno.ENXIO else offset


def _copy_of(source: int, status: os.stat_result) -> int:
    """A file with no name, and with the content, mode and mtime of `source`."""
    import tempfile

    with tempfile.TemporaryFile() as copy:
        offset = 0
        while (offset := next_data(source, offset)) < status.st_size:
            if not (block := os.pread(source, _BLOCK_BYTES, offset)):
                break
            offset += os.pwrite(copy.fileno(), block, offset)
        copy.truncate(status.st_size)
        os.fchmod(copy.fileno(), status.st_mode & 0o777)
        os.utime(copy.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
        return os.dup(copy.fileno())


def root_of(path: bytes, roots: Mapping[bytes, bytes]) -> bytes | None:
    if not path.startswith(b"../"):
        return None if path == b".." else ROOT
    return next((root for root in roots if path == root or path.startswith(root + b"/")), None)
