"""Which programs have a file open: the host's, and the jobs of a sandbox that shares its kernel."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from executor.workspace.tree.entry import Entry
from executor.workspace.tree.folders import is_own_reader
from executor.workspace.tree.index import Tree

_SHARED_MAPPING = rb"(?m)^\S+ .(.).s \S+ (\w+):(\w+) (\d+) "
_LOCK = rb" (READ|WRITE) +(-?\d+) (\w+):(\w+):(\d+) "
_PATHS_PER_LSOF = 200
_LSOF_SECONDS = 20

# A file's device and inode -> its paths in the tree.
_Files = Mapping["tuple[int, int]", "list[bytes]"]


class Holder(NamedTuple):
    pid: int
    program: str
    # It may write anywhere in the file, and read that back. One that only reads, or only appends, does not.
    updates: bool

    def __str__(self) -> str:
        if self.pid <= 0:
            return "another program"
        return f"{self.program} (pid {self.pid}{', this program' if self.pid == os.getpid() else ''})"


def holders_of(tree: Tree, paths: Iterable[bytes]) -> dict[bytes, list[Holder]]:
    """For those of `paths` that are open. Another user's program shows only by the locks that it holds."""
    files: dict[tuple[int, int], list[bytes]] = {}
    for path in paths:
        if (entry := tree.get(path)) and entry.is_file:
            files.setdefault((entry.device, entry.inode), []).append(path)
    found: dict[bytes, list[Holder]] = {}
    if files:
        for key, holder in _ask_proc(files) if _has_proc() else _ask_lsof(tree, files):
            for path in files[key]:
                found.setdefault(path, []).append(holder)
    return found


def holders_of_deleted(entry: Entry) -> list[Holder]:
    """The programs that go on using a file that has lost its last name. Known only where there is a /proc."""
    return [
        Holder(pid, _program(pid), updates=True)
        for pid in (_pids() if _has_proc() else ())
        if any(
            (status.st_dev, status.st_ino, status.st_nlink) == (entry.device, entry.inode, 0)
            and _flags(pid, number) is not None
            for number, status in _descriptors(pid)
        )
    ]


def _has_proc() -> bool:
    return os.path.isdir("/proc/self/fd")


def _ask_proc(files: _Files) -> Iterator[tuple[tuple[int, int], Holder]]:
    seen = set()
    for pid in _pids():
        for key, updates in _held_by(pid, files):
            seen.add(key)
            yield key, Holder(pid, _program(pid), updates)
    for kind, pid_text, major, minor, inode in re.findall(_LOCK, _read("/proc/locks")):
        key = _key(major, minor, inode)
        if key in files and key not in seen:
            yield key, Holder(int(pid_text), _program(int(pid_text)), kind == b"WRITE")


def _pids() -> Iterator[int]:
    return map(int, filter(str.isdecimal, os.listdir("/proc")))


def _descriptors(pid: int) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                yield number, os.stat(f"/proc/{pid}/fd/{number}")


def _flags(pid: int, number: str) -> int | None:
    """None for a descriptor that is closed by now, or that is an executor's own."""
    found = re.search(rb"flags:\s*(\d+)", _read(f"/proc/{pid}/fdinfo/{number}"))
    return int(found[1], 8) if found and not is_own_reader(int(found[1], 8)) else None


def _held_by(pid: int, files: _Files) -> Iterator[tuple[tuple[int, int], bool]]:
    for number, status in _descriptors(pid):
        key = status.st_dev, status.st_ino
        if key in files and (flags := _flags(pid, number)) is not None:
            yield key, flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR
    for writable, major, minor, inode in re.findall(_SHARED_MAPPING, _read(f"/proc/{pid}/maps")):
        if (key := _key(major, minor, inode)) in files:
            yield key, writable == b"w"


def _key(major: bytes, minor: bytes, inode: bytes) -> tuple[int, int]:
    return os.makedev(int(major, 16), int(minor, 16)), int(inode)


def _program(pid: int) -> str:
    return _printable(_read(f"/proc/{pid}/comm").strip())


def _printable(name: bytes) -> str:
    """A job chooses its own name."""
    return re.sub(rb"[^ -~]", b"?", name).decode() or "a program"


def _read(location: str) -> bytes:
    with suppress(OSError), open(location, "rb") as file:
        return file.read()
    return b""


def _ask_lsof(tree: Tree, files: _Files) -> Iterator[tuple[tuple[int, int], Holder]]:
    import shutil
    import subprocess

    # Not from PATH, which may lead into the workspace.
    lsof = shutil.which("lsof", path="/usr/sbin:/usr/bin")
    if lsof is None:
        return
    keys = {inode: (device, inode) for device, inode in files}
    locations = [os.path.join(tree.root, os.fsdecode(paths[0])) for paths in files.values()]
    for start in range(0, len(locations), _PATHS_PER_LSOF):
        command = [lsof, "-nPw", "+fG", "-FpcfaGi", "--", *locations[start : start + _PATHS_PER_LSOF]]
        try:
            output = subprocess.run(command, capture_output=True, timeout=_LSOF_SECONDS, check=False).stdout
        except (OSError, subprocess.TimeoutExpired):
            continue
        fields: dict[bytes, bytes] = {}
        # Each line is a letter and a value. A file's lines start with `f`, and end with its inode.
        for line in output.splitlines():
            if line.startswith(b"f"):
                fields[b"a"], fields[b"G"] = b"", b"0"
            fields[line[:1]] = line[1:]
            if line.startswith(b"i") and (key := keys.get(int(line[1:]))) and fields[b"f"].isdigit():
                pid, flags = int(fields[b"p"]), int(fields[b"G"].partition(b";")[0], 16)
                if not (pid == os.getpid() and fields[b"a"] == b"r" and flags & os.O_NONBLOCK):
                    updates = fields[b"a"] == b"u" and not flags & os.O_APPEND
                    yield key, Holder(pid, _printable(fields[b"c"]), updates)
