"""Makes this Python look like macOS's to the executor. scripts/lib/like_macos.sh puts it on the path.

What Linux alone has is taken away, and the few calls that macOS alone has are emulated from Apple's manual pages.
"""

import _socket
import errno
import fcntl
import os
import resource
import select
import signal
import struct
import sys
import time
from types import SimpleNamespace

LINUX_ONLY = {
    os: """O_DIRECT O_NOATIME O_PATH O_TMPFILE ST_NOEXEC copy_file_range eventfd fdatasync getrandom getresuid getxattr
        listxattr memfd_create pidfd_open pipe2 posix_fadvise posix_fallocate removexattr sched_getaffinity setns
        setresuid setxattr splice unshare waitid""",
    fcntl: "F_GETPIPE_SZ F_OFD_GETLK F_OFD_SETLK F_SETLEASE F_SETPIPE_SZ F_SETSIG FICLONE",
    resource: "prlimit",
    select: "epoll POLLRDHUP",
    signal: "pidfd_send_signal sigtimedwait",
    _socket: "AF_NETLINK MSG_CMSG_CLOEXEC SOCK_CLOEXEC SOCK_NONBLOCK SO_PASSCRED SO_PEERCRED TCP_KEEPIDLE",
    time: "CLOCK_BOOTTIME",
}
for module, names in LINUX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)

fcntl.F_GETPATH, fcntl.F_FULLFSYNC, OFD_GETLK, LINUX_OFD_GETLK = 50, 51, 92, 36
linux_fcntl, linux_chmod, linux_unlink = fcntl.fcntl, os.chmod, os.unlink


def path_of(folder):
    """Found from the folders above it, since there is no /proc to ask."""
    above, status = os.open("..", os.O_RDONLY, dir_fd=folder), os.fstat(folder)
    try:
        if os.path.samestat(os.fstat(above), status):
            return ""
        for entry in os.scandir(above):
            try:
                if os.path.samestat(entry.stat(follow_symlinks=False), status):
                    return f"{path_of(above)}/{entry.name}"
            except FileNotFoundError:
                continue
    finally:
        os.close(above)


def darwin_fcntl(descriptor, command, argument=0):
    if command == fcntl.F_FULLFSYNC:
        return os.fsync(descriptor)
    if command == fcntl.F_GETPATH:
        return os.fsencode(path_of(descriptor) or "/").ljust(len(argument), b"\0")
    if command == OFD_GETLK:
        start, length, pid, kind, whence = struct.unpack("qqihh", argument)
        asked = struct.pack("hhqqi4x", kind, whence, start, length, pid)
        kind, whence, start, length, pid = struct.unpack(
            "hhqqi4x", linux_fcntl(descriptor, LINUX_OFD_GETLK, asked)
        )
        return struct.pack("qqihh", start, length, pid, kind, whence)
    return linux_fcntl(descriptor, command, argument)


def darwin_chmod(path, mode, *, dir_fd=None, follow_symlinks=True):
    if follow_symlinks or not os.path.stat.S_ISLNK(os.lstat(path, dir_fd=dir_fd).st_mode):
        linux_chmod(path, mode, dir_fd=dir_fd)


def darwin_unlink(path, *, dir_fd=None):
    try:
        linux_unlink(path, dir_fd=dir_fd)
    except IsADirectoryError:
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), path) from None


fcntl.fcntl, os.chmod, os.unlink = darwin_fcntl, darwin_chmod, darwin_unlink
os.supports_dir_fd |= {os.chmod, os.unlink}


def check_address(event, arguments):
    if event == "socket.__new__" and arguments[1:3] == (_socket.AF_UNIX, _socket.SOCK_SEQPACKET):
        raise OSError(errno.EPROTONOSUPPORT, os.strerror(errno.EPROTONOSUPPORT))
    if event in ("socket.bind", "socket.connect") and arguments[0].family == _socket.AF_UNIX:
        path = os.fsencode(arguments[1])
        if len(path) >= 104 or path.startswith(b"\0"):
            raise OSError("AF_UNIX path too long, or abstract")


sys.addaudithook(check_address)


def sysctlbyname(name, value, *_):
    assert name == b"kern.bootsessionuuid"
    value.value = b"5E6FFEBE-0000-4000-8000-000000000001"
    return 0


# The standard library would look for macOS's own extension modules, so only the one module that asks is told.
platform, sys.platform = sys.platform, "darwin"
from executor.util import system  # noqa: E402

sys.platform, system.sys = platform, SimpleNamespace(platform="darwin")
system._libc = SimpleNamespace(sysctlbyname=sysctlbyname)
