"""Whether a file is open for writing, and by which of the sandbox's processes."""

from __future__ import annotations

import fcntl
import os

from executor.guest import files, processes


def is_open_for_writing(path: bytes) -> bool | None:
    """By any process on the machine, or through a mapping. None if that cannot be told.

    The kernel grants a read lease only if it is not. Ours lasts microseconds, and PID 1 ignores its signal.
    """
    try:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    finally:
        os.close(file)
    return False


def holds(place: str, inode: int) -> bool:
    """Whether a place that `writers` gave still has the file."""
    if place.endswith("/maps"):
        return inode in _mapped_inodes(place)
    try:
        return os.stat(place).st_ino == inode
    except OSError:
        return False


def _mapped_inodes(maps: str) -> list[int]:
    rows = (line.split(None, 5) for line in files.read_or_empty(maps).splitlines())
    return [int(row[4]) for row in rows if len(row) == 6 and row[1].endswith(b"s")]


def writers() -> dict[int, tuple[int, str]]:
    """Inode -> a process of the sandbox that can write to it, and the place in /proc that shows so."""
    found = {}
    for pid in processes.pids():
        for inode in _mapped_inodes(maps := f"/proc/{pid}/maps"):
            found[inode] = (pid, maps)
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except OSError:
            continue
        for descriptor in descriptors:
            place = f"/proc/{pid}/fd/{descriptor}"
            try:
                # The link's own mode shows how the file was opened.
                if os.lstat(place).st_mode & 0o200:
                    found[os.stat(place).st_ino] = (pid, place)
            except OSError:
                continue
    return found
