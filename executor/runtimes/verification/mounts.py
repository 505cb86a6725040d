"""The kernel's mount table against the spec. Every line must be accounted for."""

import os
import re
from typing import NamedTuple

from executor.guest import files
from executor.guest.protocol import RUN_FOLDER
from executor.model.spec import Mount, SandboxSpec
from executor.util.paths import is_within

DEVICES = frozenset({"null", "zero", "full", "random", "urandom", "tty", "console"})
_NAME_FILES = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf")


class MountLine(NamedTuple):
    target: str
    root: str
    kind: str
    writable: bool


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))


def parse_mountinfo(text: bytes) -> list[MountLine]:
    rows = [line.split(b" ") for line in text.split(b"\n") if line]
    return [
        MountLine(
            _unescape(row[4]), _unescape(row[3]), row[row.index(b"-", 6) + 1].decode(), row[5][:2] == b"rw"
        )
        for row in rows
    ]


def _is_plumbing(line: MountLine) -> bool:
    """The file systems that every sandbox has, none of which shows the host's files."""
    target, root, kind, writable = line
    if target == "/proc":
        return kind == "proc"
    if is_within(target, "/proc") or is_within(target, "/sys"):
        is_cover = kind in ("tmpfs", "devtmpfs") and root in ("/", "/null")
        return is_cover or (kind in ("proc", "sysfs", "cgroup", "cgroup2") and not writable)
    if target in ("/dev", "/dev/shm", RUN_FOLDER):
        return kind == "tmpfs" and root == "/"
    if target in ("/run", "/var/tmp"):  # Podman's
        return kind == "tmpfs" and root == "/" and not writable
    if target in ("/dev/pts", "/dev/mqueue"):
        return kind in ("devpts", "mqueue")
    if os.path.dirname(target) == "/dev":
        return root[1:] in DEVICES and root == target.removeprefix("/dev")
    return target in _NAME_FILES and not writable and root.endswith(target[4:])


def _came_with_its_parent(line: MountLine, wanted: dict[str, Mount]) -> bool:
    """A bind brings along whatever the host has mounted beneath its source."""
    parent = max((target for target in wanted if is_within(line.target, target)), key=len, default=None)
    if parent is None or not wanted[parent].source or (line.writable and not wanted[parent].writable):
        return False
    on_host = (wanted[parent].source + line.target.removeprefix(parent), line.root, line.kind)
    return any(host[:3] == on_host for host in parse_mountinfo(files.read_or_empty("/proc/self/mountinfo")))


def missing_mounts(lines: list[MountLine], spec: SandboxSpec) -> list[str]:
    present = {line.target for line in lines}
    return [mount.target for mount in spec.mounts if mount.target not in present]


def mount_faults(lines: list[MountLine], spec: SandboxSpec) -> list[str]:
    wanted = {mount.target: mount for mount in spec.mounts}
    faults = [f"nothing is mounted at {target}" for target in missing_mounts(lines, spec)]
    # Later mounts hide earlier ones, so the last at each target is the one that counts.
    uppermost = {line.target: line for line in lines}
    seen = set()
    for line in lines:
        mount = wanted.get(line.target)
        if (
            line.target in seen
            and not is_within(line.target, "/proc")
            and not _came_with_its_parent(line, wanted)
        ):
            faults.append(f"a second mount covers {line.target}")
        elif mount is None:
            if line.target != "/" and not _is_plumbing(line) and not _came_with_its_parent(line, wanted):
                faults.append(f"unexpected {line.kind} mount at {line.target}")
        elif line is uppermost[line.target] and line.writable and not mount.writable:
            faults.append(f"{line.target} is writable")
        elif mount.layer and line.kind != "overlay":
            faults.append(f"{line.target} is not an overlay")
        seen.add(line.target)
    if spec.uid == 0 and ("/proc/sys" not in uppermost or uppermost["/proc/sys"].writable):
        faults.append("/proc/sys is writable by root")
    return faults


def _identity(path: str) -> tuple[int, int]:
    info = os.stat(path)
    return info.st_dev, info.st_ino


def source_faults(root: str, spec: SandboxSpec) -> list[str]:
    """Each mount shows the very file that was vetted. `root` is the sandbox's root as the host sees it."""
    faults = []
    for mount in spec.mounts:
        try:
            if not mount.layer and _identity(root + mount.target) != (
                mount.identity or _identity(mount.source)
            ):
                faults.append(f"{mount.target} is not {mount.source}")
        except OSError as error:
            faults.append(f"{mount.target}: {error.strerror}")
    return faults
