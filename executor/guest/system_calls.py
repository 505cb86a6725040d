"""The system calls that can change a file, and the paths that one of them names.

`mkdir` and `rmdir` are left out. A signal can make a trapped call fail with EINTR, and they lose no content.
"""

from __future__ import annotations

import os
import stat

# Columns of the numbers.
MACHINES = ("x86_64", "aarch64")

# What a call does to a path: write to what it leads to, or to the name itself; or make a name that must be new.
WRITES, REPLACES, CREATES = range(3)
_OPENS, _OPENS_HOW, _BINDS, _SETS_TIMES = range(3, 7)

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
AT_REMOVEDIR = 0x200
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_NAMELESS = 0o20000000  # O_TMPFILE
_HOLD_ONLY = 0o10000000  # O_PATH
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_PATH_MAX = 4096
_MOST_LINKS = 40
_OWN_FOLDERS = ((b"/proc/self/", b"/"), (b"/proc/thread-self/", b"/"), (b"/dev/fd/", b"/fd/"))

# Name -> its numbers, and for each path: what is done, and the arguments with the folder's descriptor and the path.
CALLS: dict[str, tuple[tuple[int | None, int | None], tuple[tuple[int, int | None, int | None], ...]]] = {
    "openat": ((257, 56), ((_OPENS, 0, 1),)),
    "open": ((2, None), ((_OPENS, None, 0),)),
    "openat2": ((437, 437), ((_OPENS_HOW, 0, 1),)),
    "creat": ((85, None), ((WRITES, None, 0),)),
    "truncate": ((76, 45), ((WRITES, None, 0),)),
    "unlink": ((87, None), ((REPLACES, None, 0),)),
    "unlinkat": ((263, 35), ((REPLACES, 0, 1),)),
    "rename": ((82, None), ((REPLACES, None, 0), (REPLACES, None, 1))),
    "renameat": ((264, 38), ((REPLACES, 0, 1), (REPLACES, 2, 3))),
    "renameat2": ((316, 276), ((REPLACES, 0, 1), (REPLACES, 2, 3))),
    "link": ((86, None), ((CREATES, None, 1),)),
    "linkat": ((265, 37), ((CREATES, 2, 3),)),
    "symlink": ((88, None), ((CREATES, None, 1),)),
    "symlinkat": ((266, 36), ((CREATES, 1, 2),)),
    "mknod": ((133, None), ((CREATES, None, 0),)),
    "mknodat": ((259, 33), ((CREATES, 0, 1),)),
    "bind": ((49, 200), ((_BINDS, None, 1),)),
    "chmod": ((90, None), ((WRITES, None, 0),)),
    "fchmod": ((91, 52), ((WRITES, 0, None),)),
    "fchmodat": ((268, 53), ((WRITES, 0, 1),)),
    "fchmodat2": ((452, 452), ((WRITES, 0, 1),)),
    # An access control list sets the mode too.
    "setxattr": ((188, 5), ((WRITES, None, 0),)),
    # A new time is no change, but it must not be taken for another program's write.
    "utime": ((132, None), ((WRITES, None, 0),)),
    "utimes": ((235, None), ((WRITES, None, 0),)),
    "futimesat": ((261, None), ((WRITES, 0, 1),)),
    "utimensat": ((280, 88), ((_SETS_TIMES, 0, 1),)),
    # These name no path, but can make another process name one.
    "ptrace": ((101, 117), ()),
    "process_vm_writev": ((311, 271), ()),
}


def targets_by_number(column: int) -> dict[int | None, tuple[tuple[int, int | None, int | None], ...]]:
    return {numbers[column]: targets for numbers, targets in CALLS.values()}


def named_paths(
    thread: int, targets: tuple[tuple[int, int | None, int | None], ...], arguments: tuple[int, ...]
) -> list[tuple[int, bytes]]:
    """What the call does, and to which path, still as it was given. Raises OSError if the process cannot be read."""
    found = []
    memory = os.open(b"/proc/%d/mem" % thread, os.O_RDONLY)
    try:
        for effect, folder_at, path_at in targets:
            address = 0 if path_at is None else arguments[path_at]
            flags = 0 if path_at is None else arguments[path_at + 1]
            if effect == _BINDS:
                family_and_path = _read(memory, address, min(flags & 0xFFFF, 110))
                effect, path = CREATES, family_and_path[2:] if family_and_path[:2] == b"\1\0" else b""
            else:
                path = _read(memory, address, _PATH_MAX)
            path = path.partition(b"\0")[0]
            if effect == _OPENS_HOW:
                effect, flags = _OPENS, int.from_bytes(_read(memory, flags, 8), "little")
            if effect == _OPENS:
                if flags & _NAMELESS or not flags & WRITING_FLAGS:
                    continue
                effect = CREATES if flags & _EXCLUSIVE == _EXCLUSIVE else WRITES
            elif effect == _SETS_TIMES:
                effect = REPLACES if arguments[3] & _AT_SYMLINK_NOFOLLOW else WRITES
            folder = _AT_FDCWD if folder_at is None else (arguments[folder_at] + 2**31) % 2**32 - 2**31
            if path[:1] == b"/":
                found.append((effect, path))
            elif folder != _AT_FDCWD:
                found.append((effect, b"/proc/%d/fd/%d%s" % (thread, folder, path and b"/" + path)))
            elif path:
                found.append((effect, b"/proc/%d/cwd/%s" % (thread, path)))
    finally:
        os.close(memory)
    return found


def _read(memory: int, address: int, size: int) -> bytes:
    """Nothing for a bad address, at which the call will fail."""
    try:
        return os.pread(memory, size, address) if address else b""
    except (OSError, OverflowError):
        return b""


def resolve(thread: int, path: bytes, effect: int) -> tuple[bytes, os.stat_result | None]:
    """The path with no link in it, as that thread would find it, and what is there now."""
    for _ in range(_MOST_LINKS):
        for own, inside in _OWN_FOLDERS:
            if path.startswith(own):
                path = b"/proc/%d%s%s" % (thread, inside, path[len(own) :])
        parent, _slash, name = path.rstrip(b"/").rpartition(b"/")
        if name in (b".", b".."):
            parent, name = path, b""
        try:
            folder = os.open(parent or b"/", _HOLD_ONLY | os.O_DIRECTORY)
        except OSError:
            # The call will fail, unless another process makes the folder first.
            return os.path.realpath(path), None
        try:
            real_parent = os.readlink(b"/proc/self/fd/%d" % folder).rstrip(b"/")
            real = real_parent + b"/" + name if name else real_parent
            try:
                status = os.lstat(name or b".", dir_fd=folder)
            except OSError:
                return real, None
            if effect != WRITES or not stat.S_ISLNK(status.st_mode):
                return real, status
            path = os.path.join(real_parent + b"/", os.readlink(name, dir_fd=folder))
        finally:
            os.close(folder)
    return b"", None
