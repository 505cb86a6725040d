"""The kernel's own account of a process, as raw text.

The host reads it from its /proc where it can see the sandbox. Where it cannot, the guest reads the same
files. Nothing is judged here.
"""

from __future__ import annotations

import os
import stat

from executor.guest import files, lockdown

NAMESPACES = ("mnt", "pid", "net", "ipc", "uts", "user")
# Readable for the sandbox's whole life, and so read again before every command.
LASTING = ("status", "net/dev", "mountinfo")
# Version 1 has a folder for each controller; version 2 has one for all.
LIMIT_FILES = {
    "memory": ("memory/memory.limit_in_bytes", "memory.max"),
    "processes": ("pids/pids.max", "pids.max"),
    "cpu": ("cpu/cpu.cfs_quota_us", "cpu.max"),
}


def cgroup_file(root: str, names: tuple[str, ...]) -> str | None:
    paths = (f"{root}/sys/fs/cgroup/{name}" for name in names)
    return next((path for path in paths if os.path.exists(path)), None)


def lasting_files(proc: str) -> dict[bytes, str]:
    paths = {name.encode(): f"{proc}/{name}" for name in LASTING}
    if os.path.exists(f"{proc}/limits"):
        paths[b"limits"] = f"{proc}/limits"
    for limit, names in LIMIT_FILES.items():
        if path := cgroup_file(f"{proc}/root", names):
            paths[f"{limit} limit".encode()] = path
    return paths


def _devices(folder: str) -> bytes:
    found = []
    for entry in os.scandir(folder):
        info = entry.stat(follow_symlinks=False)
        if stat.S_ISCHR(info.st_mode) or stat.S_ISBLK(info.st_mode):
            found.append(os.fsencode(entry.name))
    return b" ".join(sorted(found))


def read_lasting(proc: str) -> dict[bytes, bytes]:
    view = {name: files.read(path) for name, path in lasting_files(proc).items()}
    if proc == "/proc/self" and b"NoNewPrivs:" not in view[b"status"]:
        # gVisor tells only the process itself.
        view[b"own NoNewPrivs"] = b"%d" % lockdown.forbids_new_privileges()
    return view


def read_all(proc: str) -> dict[bytes, bytes]:
    """Parts of this are closed to an ordinary user once the guest has hidden itself."""
    view = read_lasting(proc)
    view[b"environ"] = files.read(f"{proc}/environ")
    view[b"devices"] = _devices(f"{proc}/root/dev")
    view[b"processes"] = " ".join(filter(str.isdigit, os.listdir(f"{proc}/root/proc"))).encode()
    # What a kernel leaves out is for the verification to name.
    for name in NAMESPACES:
        if os.path.lexists(link := f"{proc}/ns/{name}"):
            view[b"ns/" + name.encode()] = os.fsencode(os.readlink(link))
    return view
