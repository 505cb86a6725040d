"""All that differs between Linux and macOS, and between builds of Python. No other module asks which it runs on.

A sandbox's copy of the workspace runs this module too, so it keeps to Python 3.8 and the standard library. Every
start of the command line imports it, so it imports little.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import struct
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Whether there are namespaces, /proc and inotify. Without them, a sandbox needs an engine and works on a copy.
IS_LINUX: bool = sys.platform == "linux"

if sys.platform == "linux":
    _SINCE_BOOT = time.CLOCK_BOOTTIME
    # Opens a file or folder only to hold on to it, which takes no permission to read it.
    HOLD_ONLY = os.O_PATH
    # F_OFD_GETLK, a `struct flock` for the whole file, and the place of its type.
    _GET_LOCK, _ANY_LOCK, _LOCK_TYPE_AT = 36, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0), 0
else:
    # Unlike Linux's, this one goes on while the machine sleeps.
    _SINCE_BOOT = time.CLOCK_MONOTONIC
    HOLD_ONLY = os.O_RDONLY
    _GET_LOCK, _ANY_LOCK, _LOCK_TYPE_AT = 92, struct.pack("qqihh", 0, 0, 0, fcntl.F_WRLCK, 0), 20

_NO_LOCK = struct.pack("h", fcntl.F_UNLCK)
_FS_IOC_GETFLAGS, _CASEFOLD = 0x80006601 | struct.calcsize("l") << 16, 0x40000000
_FS_IOC_GETVERSION = 0x80007601 | struct.calcsize("l") << 16
# Linux's, on both x86-64 and Arm.
SO_PASSCRED, SCM_CREDENTIALS = 16, 2
SYS_PIDFD_SEND_SIGNAL, SYS_PIDFD_OPEN = 424, 434

_libc: Any = None


def libc() -> Any:
    global _libc
    if _libc is None:
        import ctypes

        _libc = ctypes.CDLL(None, use_errno=True)
    return _libc


def _checked(result: int) -> int:
    if result < 0:
        import ctypes

        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def user_state_folder() -> str:
    if IS_LINUX:
        return os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.expanduser("~/Library/Application Support")


def real_path(path: str) -> str:
    """One spelling for each folder. On macOS, `realpath` keeps the letter case and Unicode form that it was given."""
    path = os.path.realpath(path)
    if sys.platform == "darwin" and os.path.isdir(path) and os.access(path, os.R_OK):
        folder = os.open(path, os.O_RDONLY)
        try:
            path = os.fsdecode(fcntl.fcntl(folder, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
        finally:
            os.close(folder)
    return path


def seconds_since_boot() -> float:
    """The time asleep counts."""
    return time.clock_gettime(_SINCE_BOOT)


def boot_uuid() -> str:
    """New with each start of the machine. Raises OSError where it is hidden."""
    if IS_LINUX:
        with open("/proc/sys/kernel/random/boot_id", "rb") as boot:
            return boot.read().decode().strip()
    import ctypes

    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    _checked(libc().sysctlbyname(b"kern.bootsessionuuid", value, ctypes.byref(size), None, ctypes.c_size_t()))
    return value.value.decode()


def sync_to_disk(descriptor: int) -> None:
    """What was written outlasts a power cut."""
    if sys.platform == "darwin":
        try:
            # There, fsync leaves it in the drive's cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            # A network or FUSE file system may offer no more than fsync.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def allocate(descriptor: int, size: int) -> None:
    """Take `size` bytes of the disk for an empty file."""
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.write(descriptor, bytes(size))


def may_be_locked(descriptor: int) -> bool:
    """Whether any process may hold a POSIX lock on the file. This process counts too."""
    try:
        return not fcntl.fcntl(descriptor, _GET_LOCK, _ANY_LOCK).startswith(_NO_LOCK, _LOCK_TYPE_AT)
    except OSError:
        return True


def may_have_writer(descriptor: int) -> bool:
    """Linux grants a read lease only on a file that nobody has open for writing, under any name."""
    if sys.platform == "linux":
        import signal

        try:
            # An open that meets the lease signals its holder. SIGIO would end this process; SIGURG is ignored.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            return False
        except OSError:
            pass
    return True


def own_descriptors() -> list[int]:
    """The numbers that this process may have open."""
    try:
        return [int(number) for number in os.listdir("/proc/self/fd" if IS_LINUX else "/dev/fd")]
    except OSError:
        return list(range(1024))


def chmod_unless_link(name: bytes, mode: int, folder: int | None) -> None:
    """Never changes what a symlink leads to."""
    if not IS_LINUX:
        os.chmod(name, mode, dir_fd=folder, follow_symlinks=False)
        return
    handle = os.open(name, HOLD_ONLY | os.O_NOFOLLOW, dir_fd=folder)
    try:
        if stat.S_ISLNK(os.fstat(handle).st_mode):
            raise OSError(errno.ELOOP, "became a symlink", name)
        os.chmod(f"/proc/self/fd/{handle}", mode)
    finally:
        os.close(handle)


def generation(descriptor: int) -> float:
    """Tells apart two files that had one inode number, one after the other. 0 if nothing does."""
    if not IS_LINUX:
        return getattr(os.fstat(descriptor), "st_birthtime", 0)
    try:
        return int(struct.unpack_from("I", fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8)))[0])
    except OSError:
        return 0


def has_casefold(folder: int) -> bool:
    """Whether Linux has been told to ignore case in this folder, with `chattr +F`."""
    try:
        return IS_LINUX and bool(
            struct.unpack_from("I", fcntl.ioctl(folder, _FS_IOC_GETFLAGS, bytes(8)))[0] & _CASEFOLD
        )
    except OSError:
        return False


def file_system_type(descriptor: int) -> int | None:
    """Linux's number for it."""
    if not IS_LINUX:
        return None
    import ctypes

    statfs = (ctypes.c_ulong * 32)()
    return None if libc().fstatfs(descriptor, statfs) else int(statfs[0]) & 0xFFFFFFFF


def attribute(descriptor: int, name: str) -> bytes | None:
    """An extended attribute. Python has them only on Linux."""
    if sys.platform == "linux":
        try:
            return os.getxattr(descriptor, name)
        except OSError:
            pass
    return None


def copy_attributes(source: int, copy: int) -> None:
    if sys.platform == "linux":
        for name in os.listxattr(source):
            os.setxattr(copy, name, os.getxattr(source, name))


def remove_attributes(path: bytes) -> bool:
    """The extended attributes that a user can set, access lists among them. Gives whether there were any."""
    names: list[str] = []
    if sys.platform == "linux":
        try:
            names = [
                name for name in os.listxattr(path, follow_symlinks=False) if not name.startswith("security.")
            ]
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
        for name in names:
            os.removexattr(path, name, follow_symlinks=False)
    return bool(names)


def open_process(pid: int) -> int:
    """On Linux, a descriptor that stays this process's when its id is reused. conda's Pythons lack `os.pidfd_open`."""
    return _checked(libc().syscall(SYS_PIDFD_OPEN, pid, 0))


def signal_process(descriptor: int, number: int) -> None:
    _checked(libc().syscall(SYS_PIDFD_SEND_SIGNAL, descriptor, int(number), None, 0))
