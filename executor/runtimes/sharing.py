"""Whether a Docker sandbox mounts the workspace, or gets a copy. This is the one place that decides.

An engine's settings can rule a mount out beforehand: see engine_traits.py.

A mount is safe only where the engine's kernel finds the very files that this process does, each under one name.
File sharing between kernels gives neither: a cover over `.env` leaves `.ENV` open, and falls off when the file is
replaced. So a mount needs proof, and any doubt means a copy.
"""

import os
import socket
import struct
from collections.abc import Collection
from enum import StrEnum

from executor.guest import files
from executor.runtimes import engine
from executor.runtimes.verification.mounts import parse_mountinfo
from executor.util.paths import is_within, state_home
from executor.util.spelling import folds_names
from executor.util.system import IS_LINUX, SCM_CREDENTIALS, SO_PASSCRED

_ENGINES = (b"dockerd", b"podman")
_CREDENTIALS = struct.Struct("iII")
# systemd may have to start the engine first.
_SECONDS_TO_ANSWER = 60


class CopyReason(StrEnum):
    """Why the workspace cannot be mounted. Each value ends the sentence "The sandbox gets a copy, since ..."."""

    OTHER_MACHINE = "the engine is on another machine"
    VIRTUAL_MACHINE = "the engine runs in a virtual machine"
    OUT_OF_SIGHT = "the engine runs outside this container or distribution"
    RELAYED = "the engine's socket is served by another program, such as Docker Desktop"
    OTHER_FILES = "the engine does not see the files that this process sees"
    OWN_KERNEL = "the OCI runtime gives it a kernel of its own"
    REMAPPED_USERS = "the engine maps a container's users to others than yours"
    SNAP = "the engine is confined as a snap"
    FOLDED_NAMES = "the workspace's disk takes several spellings for one name"


def reason_to_copy(roots: Collection[str] = ()) -> CopyReason | None:
    """None if the engine can mount `roots`. It costs one request that the engine answers from memory."""
    if engine.is_remote():
        return CopyReason.OTHER_MACHINE
    if not IS_LINUX:
        return CopyReason.VIRTUAL_MACHINE
    pid = _who_answers(engine.socket_path())
    if not pid or _pid_depth(pid) != _pid_depth("self"):
        return CopyReason.OUT_OF_SIGHT
    program = files.read_or_empty(f"/proc/{pid}/cmdline").partition(b"\0")[0]
    if not os.path.basename(program).startswith(_ENGINES):
        return CopyReason.RELAYED
    ours, theirs = (files.read_or_empty(f"/proc/{each}/mountinfo") for each in ("self", pid))
    for path in ("/", os.path.realpath(state_home()), *roots):
        if not (place := _place_on_disk(ours, path)) or place != _place_on_disk(theirs, path):
            return CopyReason.OTHER_FILES
    return CopyReason.FOLDED_NAMES if any(map(folds_names, roots)) else None


def _who_answers(path: str) -> int:
    """The process that writes to the socket, or 0 if it has no number here.

    SO_PEERCRED would name the one that listened, which is often systemd.
    """
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_SECONDS_TO_ANSWER)
            connection.setsockopt(socket.SOL_SOCKET, SO_PASSCRED, 1)
            connection.connect(path)
            connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
            _, attached, _, _ = connection.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
    except OSError:
        return 0
    pids = (_CREDENTIALS.unpack(data)[0] for _, kind, data in attached if kind == SCM_CREDENTIALS)
    return next(pids, 0)


def _pid_depth(pid: int | str) -> int:
    """In how many process namespaces it has a number. An engine in a deeper one numbers containers its own way."""
    status = files.read_or_empty(f"/proc/{pid}/status")
    return len(status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split())


def _place_on_disk(mountinfo: bytes, path: str) -> tuple[bytes, str] | None:
    """The device that `path` is on, and its path from that device's root, by one process's mount table."""
    numbers = (line.split(b" ", 3)[:3] for line in mountinfo.split(b"\n") if line)
    mounts = [
        (number, parent, device, line)
        for (number, parent, device), line in zip(numbers, parse_mountinfo(mountinfo), strict=True)
        if is_within(path, line.target)
    ]
    known = {mount[0] for mount in mounts}
    place, following = None, [mount for mount in mounts if mount[1] not in known - {mount[0]}]
    while following:
        # Of the mounts on one parent, the outermost hides the rest.
        number, _, device, line = min(following, key=lambda mount: len(mount[3].target))
        place = device, os.path.normpath(os.path.join(line.root, os.path.relpath(path, line.target)))
        following = [mount for mount in mounts if mount[1] == number != mount[0]]
    return place
