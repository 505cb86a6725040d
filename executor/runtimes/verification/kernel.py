"""The second view: the kernel's account of the guest, whose restrictions every command inherits."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from executor.guest.view import NAMESPACES
from executor.model.spec import GVisorSetup, Resources, SandboxSpec
from executor.model.verification import Check, Status
from executor.runtimes.verification.mounts import (
    DEVICES,
    NAME_FILES,
    MountLine,
    mount_faults,
    parse_mountinfo,
)
from executor.secrets.detection import variable_holds_secret
from executor.util.paths import is_within

View = Mapping[bytes, bytes]

_STATUS_LINE = re.compile(rb"\n(Uid|NSpid|Cap\w+|NoNewPrivs|Seccomp\w*):\t([^\n]*)")
_INTERFACE = re.compile(rb"\n *([^\s:|]+):")
_CAPABILITY_SETS = (b"CapInh", b"CapPrm", b"CapEff", b"CapBnd", b"CapAmb")
# Some kernels put these in every namespace. They tunnel over other interfaces, and there are none.
_IDLE_TUNNELS = frozenset(b"tunl0 sit0 gre0 gretap0 erspan0 ip_vti0 ip6_vti0 ip6tnl0 ip6gre0".split())
# The first namespaces of any Linux kernel, for a host that runs another one.
_INITIAL_NAMESPACES = frozenset({b"pid:[4026531836]", b"uts:[4026531838]", b"ipc:[4026531839]"})
_TOO_LITTLE = (
    "this kernel tells too little of a process to verify it. If it is gVisor, name it in sandbox.oci_runtime or "
    "kubernetes.runtime_class, by a name that has runsc or gvisor in it"
)
_OUTSIDE_GVISOR = "asked of the runtime, and not visible from inside gVisor"
# Linux's own 9p calls this option rfd.
_GOFER_MOUNT = re.compile(rb" - 9p \S+ \S*,rfdno=")
_SET_BY_RUNTIMES = frozenset({"HOSTNAME", "PWD", "container"})


@dataclass(frozen=True, slots=True)
class Expected:
    spec: SandboxSpec
    uid: int
    seccomp_filters: int
    image_environment: Mapping[str, str]
    # On another kernel, the numbers of this one's namespaces mean nothing.
    is_remote: bool
    gvisor: GVisorSetup | None = None


def steady_part(view: View) -> dict[bytes, object]:
    """The lasting view without its counters. While this is unchanged, so is every check on it."""
    status = _STATUS_LINE.findall(view.get(b"status", b""))
    interfaces = _INTERFACE.findall(view.get(b"net/dev", b""))
    return {**view, b"status": status, b"net/dev": interfaces}


def _kernel(holds: bool, name: str, observed: str) -> Check:
    return Check.that(holds, "kernel", name, observed)


def read_again(fd: int) -> bytes:
    data = os.pread(fd, 1 << 16, 0)
    # The kernel hands these files out a page at a time, ending each with a whole line.
    while len(data) > 2048 and (more := os.pread(fd, 1 << 16, len(data))):
        data += more
    return data


def read_status(view: View) -> dict[bytes, list[str]]:
    return {name: value.decode().split() for name, value in _STATUS_LINE.findall(view[b"status"])}


def check_limit(
    view_name: str, name: str, text: bytes, ceiling: float, scale: float, unit: str, fallback: str = ""
) -> Check:
    value = text.split()[0] if text.split() else b""
    if value.isdigit() and int(value) <= ceiling:
        return Check(view_name, f"{name} limit", Status.PASSED, f"{int(value) / scale:g} {unit}")
    return Check(view_name, f"{name} limit", Status.NOT_ENFORCED, f"the kernel sets none{fallback}")


def check_memory_limit(view: View, resources: Resources, view_name: str = "kernel") -> Check:
    watched = "; the guest watches memory, and kills the largest process"
    limit = view.get(b"memory limit", b"")
    return check_limit(view_name, "memory", limit, resources.memory_bytes, 1 << 20, "MiB", watched)


def check_cpu_limit(view: View, resources: Resources, view_name: str = "kernel") -> Check:
    return check_limit(
        view_name, "CPU", view.get(b"cpu limit", b""), resources.cpus * 100_000, 100_000, "cores"
    )


def check_interfaces(view: View, view_name: str = "kernel") -> Check:
    interfaces = _INTERFACE.findall(view[b"net/dev"])
    only_loopback = set(interfaces) - _IDLE_TUNNELS == {b"lo"}
    return Check.that(only_loopback, view_name, "interfaces", b", ".join(interfaces).decode())


def check_landlock(is_there: bool) -> Check:
    """Without it, a job that has no network could use that of a later command."""
    if is_there:
        return Check(
            "kernel", "Landlock", Status.PASSED, "no command can trace another, by the guest's account"
        )
    return Check(
        "kernel", "Landlock", Status.NOT_ENFORCED, "absent, so a job may be able to trace a later command"
    )


def _limits(view: View, expected: Expected) -> list[Check]:
    resources = expected.spec.resources
    rlimit = re.search(rb"Max processes +\S+ +(\S+)", view[b"limits"])
    # The kernel exempts root from the rlimit.
    by_rlimit = rlimit[1] if rlimit and (expected.spec.uid or expected.is_remote) else b""
    by_cgroup = view.get(b"processes limit", b"").strip()
    processes = by_cgroup if by_cgroup.isdigit() and int(by_cgroup) <= resources.processes else by_rlimit
    process_limit = check_limit("kernel", "process", processes, resources.processes, 1, "processes")
    if expected.gvisor is None:
        return [check_memory_limit(view, resources), process_limit, check_cpu_limit(view, resources)]
    # gVisor's cgroup files bind nothing. The limits are on the Sentry, where only the host can read them.
    unseen = () if expected.gvisor.sentry_pid else ("memory limit", "CPU limit")
    return [process_limit, *(Check("kernel", name, Status.NOT_ENFORCED, _OUTSIDE_GVISOR) for name in unseen)]


def _is_gvisor_plumbing(line: MountLine, spec: SandboxSpec) -> bool:
    """Where its table differs from that of Linux. Its cgroups are its own, and a bind does not name its source."""
    if is_within(line.target, "/sys/fs/cgroup"):
        return line.kind == "cgroup"
    is_wanted = any(mount.target == line.target for mount in spec.mounts)
    return line.target in NAME_FILES and not line.writable and not is_wanted


def _check_mounts(view: View, expected: Expected) -> list[Check]:
    lines = judged = parse_mountinfo(view[b"mountinfo"])
    spec = expected.spec
    if expected.gvisor:
        judged = [line for line in lines if not _is_gvisor_plumbing(line, spec)]
        # No command is root there, whoever owns the workspace.
        spec = replace(spec, uid=expected.uid)
    faults = mount_faults(judged, spec)
    root_is_read_only = [line.writable for line in lines if line.target == "/"] == [False]
    return [
        _kernel(root_is_read_only, "read-only root", "read-only" if root_is_read_only else "writable"),
        _kernel(not faults, "mounts", "; ".join(faults[:10]) or f"all {len(lines)} accounted for"),
    ]


def check_lasting(view: View, expected: Expected) -> list[Check]:
    """The checks that are made again before every command."""
    status = read_status(view)
    uids, checks = [str(expected.uid)] * 4, []
    if expected.gvisor:
        if not _GOFER_MOUNT.search(view[b"mountinfo"]):
            return [_kernel(False, "gVisor", "the sandbox was to run on gVisor, and this kernel is another")]
        checks.append(_kernel(True, "gVisor", "its files are served by a gofer"))
        # It has no ambient capabilities, and they could be none that are not permitted.
        status = {b"CapAmb": ["0"], b"NoNewPrivs": [view.get(b"own NoNewPrivs", b"0").decode()], **status}
        uids[0] = uids[2] = str(expected.gvisor.guest_uid)
    if b"NoNewPrivs" not in status:
        return [_kernel(False, "own account", _TOO_LITTLE)]
    held = [f"{name.decode()}={status[name][0]}" for name in _CAPABILITY_SETS if int(status[name][0], 16)]
    # Kernels before 5.9 do not count filters.
    filters = int(status.get(b"Seccomp_filters", [expected.seccomp_filters])[0])
    filtered = status[b"Seccomp"] == ["2"] and filters >= expected.seccomp_filters
    user = f"uid {status[b'Uid'][1]}"
    if expected.gvisor:
        user += f", and {status[b'Uid'][0]} for the guest"
    return [
        *checks,
        check_interfaces(view),
        _kernel(not held, "capabilities", ", ".join(held) or "none in any set"),
        _kernel(
            filtered,
            "seccomp",
            f"mode {status[b'Seccomp'][0]}, {filters} of {expected.seccomp_filters} filters",
        ),
        _kernel(
            status[b"NoNewPrivs"] == ["1"], "no-new-privileges", f"NoNewPrivs={status[b'NoNewPrivs'][0]}"
        ),
        _kernel(status[b"Uid"] == uids, "user", user),
        *_check_mounts(view, expected),
        *_limits(view, expected),
    ]


@cache
def _host_namespaces() -> frozenset[bytes]:
    paths = (f"/proc/self/ns/{name}" for name in NAMESPACES)
    return _INITIAL_NAMESPACES | {os.fsencode(os.readlink(path)) for path in paths if os.path.islink(path)}


def _environment_faults(environ: bytes, expected: Expected) -> list[str]:
    """Names only: a fault's value may be the secret."""
    allowed = {**expected.image_environment, **expected.spec.environment}
    faults = []
    for entry in filter(None, environ.split(b"\0")):
        name, _, value = os.fsdecode(entry).partition("=")
        if name not in _SET_BY_RUNTIMES and allowed.get(name) != value:
            faults.append(f"{name} is not on the allow-list")
        elif variable_holds_secret(name, value):
            faults.append(f"the image sets {name}, which looks like a secret")
    return faults


def check_fixed(view: View, expected: Expected) -> list[Check]:
    """What cannot change once the guest runs, and cannot be read by an ordinary user once it is sealed."""
    needed = [name for name in NAMESPACES if name != "user"]
    foreign = _INITIAL_NAMESPACES if expected.is_remote else _host_namespaces()
    shared = [name for name in needed if view[b"ns/" + name.encode()] in foreign]
    visible = view[b"processes"].split()
    devices = set(view[b"devices"].decode().split()) - DEVICES
    if expected.gvisor:
        # It is part of gVisor, and of no use without the mount call.
        devices.discard("fuse")
    variables = _environment_faults(view[b"environ"], expected)
    private = f"own {', '.join(needed)}"
    return [
        _kernel(
            not shared, "namespaces", f"shared with the host: {', '.join(shared)}" if shared else private
        ),
        _kernel(visible == [b"1"], "processes", f"{len(visible)} visible"),
        _kernel(
            not devices, "devices", ", ".join(sorted(devices)[:10]) or "only null, zero, random and the like"
        ),
        _kernel(not variables, "environment", "; ".join(variables[:10]) or "only allow-listed variables"),
    ]
