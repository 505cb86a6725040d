"""The kernel's mount table against the spec. Every line must be accounted for."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from executor.guest import files
from executor.guest.protocol import RUN_FOLDER
from executor.model.spec import Mount, SandboxSpec
from executor.util.paths import is_within

DEVICES = frozenset({"null", "zero", "full", "random", "urandom", "tty", "console"})
NAME_FILES = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf")
# Podman puts a tmpfs at each of these in a read-only container. At the last, some systems put their subscription.
PODMAN_FOLDERS = ("/run", "/var/tmp", "/run/secrets")
# Where Podman mounts a volume that is meant for /tmp. See podman.py.
PODMAN_TMP = "/run/.tmp"


class MountLine(NamedTuple):
    target: str
    # The folder or file of its file system that it shows.
    root: str
    kind: str
    writable: bool
    device: str
    number: int
    parent: int


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))


def _parse_line(line: bytes) -> MountLine:
    number, parent, device, root, target, options, *rest = line.split(b" ")
    kind = rest[rest.index(b"-") + 1].decode()
    writable = options.startswith(b"rw")
    return MountLine(
        _unescape(target), _unescape(root), kind, writable, device.decode(), int(number), int(parent)
    )


def parse_mountinfo(text: bytes) -> list[MountLine]:
    return [_parse_line(line) for line in text.split(b"\n") if line]


class MountTree:
    """The order of the table's lines says nothing about which mount hides which. Each mount's parent does."""

    def __init__(self, lines: Iterable[MountLine]) -> None:
        known = {line.number: line for line in lines}
        # By parent and target. The root's parent is out of sight, or the root itself.
        self._mounts = {
            (line.parent if line.parent in known and line.parent != line.number else None, line.target): line
            for line in known.values()
        }

    def showing(self, path: str) -> MountLine | None:
        """The mount that an absolute path ends in, found as the kernel does: one name at a time."""
        names = path.rstrip("/").split("/")
        found = None
        for count in range(1, len(names) + 1):
            place = "/".join(names[:count]) or "/"
            while above := self._mounts.get((found.number if found else None, place)):
                found = above
        return found

    def at(self, target: str) -> MountLine | None:
        """The mount at exactly this path that nothing hides."""
        found = self.showing(target)
        return found if found and found.target == target else None


def _is_plumbing(line: MountLine) -> bool:
    """The file systems that every sandbox has, none of which shows the host's files."""
    target, root, kind, writable = line[:4]
    if target == "/proc":
        return kind == "proc"
    if is_within(target, "/proc") or is_within(target, "/sys"):
        # From version 1.24, crun covers each masked folder with the same empty one.
        is_empty = root in ("/", "/null") or (root.endswith("/.empty-directory") and not writable)
        is_cover = kind in ("tmpfs", "devtmpfs") and is_empty
        return is_cover or (kind in ("proc", "sysfs", "cgroup", "cgroup2") and not writable)
    if target in ("/dev", "/dev/shm", RUN_FOLDER):
        return kind == "tmpfs" and root == "/"
    if target in PODMAN_FOLDERS:
        return kind == "tmpfs" and root == "/" and not writable
    if target == "/run/.containerenv":
        return not writable and root.endswith("/userdata/.containerenv")
    if target in ("/dev/pts", "/dev/mqueue"):
        return kind in ("devpts", "mqueue")
    if os.path.dirname(target) == "/dev":
        return root[1:] in DEVICES and root == target.removeprefix("/dev")
    return target in NAME_FILES and not writable and root.endswith(target[4:])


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


def _shows_the_same(line: MountLine, other: MountLine | None) -> bool:
    return other is not None and (line.device, line.root, line.writable) == (
        other.device,
        other.root,
        other.writable,
    )


def _is_fresh_tmpfs(line: MountLine) -> bool:
    return line.kind == "tmpfs" and line.root == "/"


def _fault(line: MountLine, tree: MountTree, wanted: dict[str, Mount]) -> str | None:
    target, mount, shown = line.target, wanted.get(line.target), tree.at(line.target)
    if line is not shown and not is_within(target, "/proc"):
        if shown is None and mount:
            return f"a mount on a folder above it hides {target}"
        # An engine's own /tmp, under the one that was asked for, is out of every command's reach.
        if shown and mount and target == "/tmp" and _is_fresh_tmpfs(line) and not _is_fresh_tmpfs(shown):
            return None
        # With remapped users the engine mounts cgroups writable, and then again read-only on top.
        if (
            shown
            and line.kind in ("cgroup", "cgroup2")
            and _shows_the_same(line._replace(writable=False), shown)
        ):
            return None
        if shown and not _came_with_its_parent(shown, wanted):
            return f"a second mount covers {target}"
    if mount is None:
        is_known = target == "/" or _is_plumbing(line) or _came_with_its_parent(line, wanted)
        if is_known or (target == PODMAN_TMP and _shows_the_same(line, tree.at("/tmp"))):
            return None
        return f"unexpected {line.kind} mount at {target}"
    if line is shown and line.writable and not mount.writable:
        return f"{target} is writable"
    if mount.layer and line.kind != "overlay":
        return f"{target} is not an overlay"
    return None


def mount_faults(lines: list[MountLine], spec: SandboxSpec) -> list[str]:
    wanted, tree = {mount.target: mount for mount in spec.mounts}, MountTree(lines)
    faults = [f"nothing is mounted at {target}" for target in missing_mounts(lines, spec)]
    faults += filter(None, (_fault(line, tree, wanted) for line in lines))
    if spec.uid == 0 and ((settings := tree.at("/proc/sys")) is None or settings.writable):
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
