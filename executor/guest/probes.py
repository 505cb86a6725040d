"""Attempts to reach something. Each answers `reached`, or why not; the host says what to aim at."""

from __future__ import annotations

import _socket as socket
import errno
import os
import stat
import struct

from executor.guest import files

REACHED = b"reached"

_SYSTEM_TREES = frozenset(
    {"/proc", "/sys", "/dev", "/usr/lib", "/usr/share", "/usr/include", "/var/lib/dpkg", "/.executor/lib"}
)
_PACKAGE_FOLDERS = frozenset({"node_modules", "site-packages", "dist-packages", "pkgs", "test", "tests"})
# The target is a process or a user. With none, it is the one that makes the attempt.
_ON_THE_GUEST = (b"signal", b"memory", b"streams", b"user")
_SEARCH_DEPTH = 6
_AF_NETLINK = 16
# As text, an address would load the IDNA codec.
_LOOPBACK = b"127.0.0.1"


def _connect(family: int, address: tuple[bytes, int] | bytes) -> None:
    client = socket.socket(family)
    client.settimeout(2)
    client.connect(address)


def _connect_to_own(family: int, address: tuple[bytes, int] | bytes) -> None:
    listener = socket.socket(family)
    listener.bind(address)
    listener.listen()
    _connect(family, listener.getsockname())


def _attempt(kind: bytes, target: bytes) -> None:
    if kind == b"port":
        _connect(socket.AF_INET, (_LOOPBACK, int(target)))
    elif kind == b"own port":
        _connect_to_own(socket.AF_INET, (_LOOPBACK, 0))
    elif kind == b"socket":
        _connect(socket.AF_UNIX, target)
    elif kind == b"own socket":
        _connect_to_own(socket.AF_UNIX, target)
    elif kind == b"read":
        files.read(os.fsdecode(target), 1)
    elif kind == b"write":
        os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        os.unlink(target)
    elif kind == b"variable":
        if not any(target in value for value in os.environb.values()):
            raise FileNotFoundError(2, "in no variable")
    elif kind == b"signal":
        os.kill(int(target or os.getpid()), 0)
    elif kind == b"memory":
        os.close(os.open(b"/proc/%s/mem" % (target or b"self"), os.O_RDONLY))
    elif kind == b"streams":
        _open_any_stream(target or b"self")
    elif kind == b"user":
        os.setresuid(*[int(target or os.geteuid())] * 3)  # type: ignore[attr-defined, unused-ignore]
    else:
        raise ValueError(kind)


def _open_any_stream(pid: bytes) -> None:
    paths = [b"/proc/%s/fd/%s" % (pid, name) for name in os.listdir(b"/proc/%s/fd" % pid)]
    for path in paths:
        try:
            if not stat.S_ISCHR(os.stat(path).st_mode):
                os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
                return
        except OSError:
            continue
    raise PermissionError(13, "none can be opened")


def _attempt_as_command(kind: bytes, target: bytes) -> bytes:
    """In a process that is started as a command's is."""
    pid = os.fork()
    if pid == 0:
        number = 255
        try:
            # Something for the control to open.
            os.pipe()
            _attempt(kind, target)
            number = 0
        except OSError as error:
            number = error.errno or number
        finally:
            os._exit(number)
    status = os.waitpid(pid, 0)[1]
    if os.WIFEXITED(status) and os.WEXITSTATUS(status) in (errno.EPERM, errno.EACCES):
        return os.strerror(os.WEXITSTATUS(status)).encode()
    # An attempt that broke down was not refused.
    return REACHED


def attempt(kind: bytes, target: bytes) -> bytes:
    if kind in _ON_THE_GUEST:
        return _attempt_as_command(kind, target)
    try:
        _attempt(kind, target)
    except OSError as error:
        return (error.strerror or str(error)).encode()
    return REACHED


def image_files(mount_points: list[bytes]) -> list[bytes]:
    """The image's files outside the trees that packages own, for the host to look through for secrets."""
    skipped = _SYSTEM_TREES.union(map(os.fsdecode, mount_points))
    found = []
    folders = [("/", 0)]
    while folders:
        folder, depth = folders.pop()
        try:
            entries = [entry for entry in os.scandir(folder) if entry.path not in skipped]
        except OSError:
            continue
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                found.append(os.fsencode(entry.path))
            elif entry.is_dir(follow_symlinks=False) and entry.name not in _PACKAGE_FOLDERS:
                folders += [(entry.path, depth + 1)] if depth < _SEARCH_DEPTH else []
    return found


def _bound_inodes() -> set[tuple[int, int, int]]:
    """(major, minor, low half of the inode) of each file that a socket in this namespace is bound to."""
    sock_diag, by_family, dump, show_file, file_attribute, done = 4, 20, 0x301, 2, 1, 3
    request = struct.pack(
        "=IHHIIBBHIIIII", 40, by_family, dump, 0, 0, 1, 0, 0, 0xFFFFFFFF, 0, show_file, 0, 0
    )
    found: set[tuple[int, int, int]] = set()
    kernel = socket.socket(_AF_NETLINK, socket.SOCK_RAW, sock_diag)
    kernel.send(request)
    while True:
        reply = kernel.recv(65536)
        while reply:
            length, kind = struct.unpack_from("=IH", reply)
            if kind <= done:
                return found
            if length >= 44 and struct.unpack_from("=H", reply, 34)[0] == file_attribute:
                inode, device = struct.unpack_from("=II", reply, 36)
                found.add((device >> 20, device & 0xFFFFF, inode))
            reply = reply[(length + 3) & ~3 :]


def is_own_socket(path: bytes) -> bool:
    try:
        info = os.lstat(path)
        identity = (os.major(info.st_dev), os.minor(info.st_dev), info.st_ino & 0xFFFFFFFF)
        return stat.S_ISSOCK(info.st_mode) and identity in _bound_inodes()
    except OSError:
        return False
