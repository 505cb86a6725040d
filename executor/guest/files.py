"""Small file operations without the cost of Python's buffered I/O."""

from __future__ import annotations

import fcntl
import os
import sys
import termios


def read(path: str, limit: int = 1 << 26) -> bytes:
    # Non-blocking, since a command may have put a FIFO where a file is expected.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        chunks = []
        while limit > 0 and (chunk := os.read(fd, min(limit, 65536))):
            chunks.append(chunk)
            limit -= len(chunk)
        return b"".join(chunks)
    finally:
        os.close(fd)


def read_or_empty(path: str, limit: int = 1 << 26) -> bytes:
    try:
        return read(path, limit)
    except OSError:
        return b""


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]


def write(path: str, data: bytes, mode: int = 0o644) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK | os.O_NOFOLLOW, mode)
    try:
        write_all(fd, data)
    finally:
        os.close(fd)


def remove(path: str) -> None:
    try:  # noqa: SIM105 - importing contextlib would slow every start
        os.unlink(path)
    except OSError:
        pass


def waiting_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def wakeup_pipe() -> tuple[int, int]:
    """Neither end ever blocks."""
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends
