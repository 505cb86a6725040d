"""The second view: the kernel's account of the guest, whose restrictions every command inherits."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from executor.guest.view import NAMESPACES
from executor.model.spec import SandboxSpec
from executor.model.verification import Check, Status
from executor.runtimes.verification.mounts import DEVICES, mount_faults, parse_mountinfo
from executor.secrets.detection import variable_holds_secret

View = Mapping[bytes, bytes]

_STATUS_LINE = re.compile(rb"\n(Uid|NSpid|Cap\w+|NoNewPrivs|Seccomp\w*):\t([^\n]*)")
_INTERFACE = re.compile(rb"\n *([^\s:|]+):")
_CAPABILITY_SETS = (b"CapInh", b"CapPrm", b"CapEff", b"CapBnd", b"CapAmb")
# Some kernels put these in every namespace. They tunnel over other interfaces, and there are none.
_IDLE_TUNNELS = frozenset(b"tunl0 sit0 gre0 gretap0 erspan0 ip_vti0 ip6_vti0 ip6tnl0 ip6gre0".split())
# The first namespaces of any Linux kernel, for a host that runs another one.
_INITIAL_NAMESPACES = frozenset({b"pid:[4026531836]", b"uts:[4026531838]", b"ipc:[4026531839]"})
_TOO_LITTLE = (
    "this kernel tells too little of a process to verify it, as gVisor's does. Use another OCI runtime"
)
_SET_BY_RUNTIMES = frozenset({"HOSTNAME", "PWD", "container"})


@dataclass(frozen=True, slots=True)
class Expected:
    spec: SandboxSpec
    uid: int
    seccomp_filters: int
    image_environment: Mapping[str, str]
    # On another kernel, the numbers of this one's namespaces mean nothing.
    is_remote: bool


def steady_part(view: View) -> dict[bytes, object]:
    """The lasting view without its counters. While this is unchanged, so is every check on it."""
    status = _STATUS_LINE.findall(view.get(b"status", b""))
    interfaces = _INTERFACE.findall(view.get(b"net/dev", b""))
    return {**view, b"status": status, b"net/dev": interfaces}


def _kernel(holds: bool, name: str, observed: str) -> Check:
    return Check.that(holds, "kernel", name, observed)


def _limit(name: str, text: bytes, ceiling: float, scale: float, unit: str, fallback: str = "") -> Check:
    value = text.split()[0] if text.split() else b""
    if value.isdigit() and int(value) <= ceiling:
        return Check("kernel", f"{name} limit", Status.PASSED, f"{int(value) / scale:g} {unit}")
    return Check("kernel", f"{name} limit", Status.NOT_ENFORCED, f"the kernel sets none{fallback}")


def _limits(view: View, expected: Expected) -> list[Check]:
    resources = expected.spec.resources
    rlimit = re.search(rb"Max processes +\S+ +(\S+)", view[b"limits"])
    # The kernel exempts root from the rlimit.
    by_rlimit = rlimit[1] if rlimit and (expected.spec.uid or expected.is_remote) else b""
    by_cgroup = view.get(b"processes limit", b"").strip()
    processes = by_cgroup if by_cgroup.isdigit() and int(by_cgroup) <= resources.processes else by_rlimit
    watched = "; the guest watches memory, and kills the largest process"
    return [
        _limit("memory", view.get(b"memory limit", b""), resources.memory_bytes, 1 << 20, "MiB", watched),
        _limit("process", processes, resources.processes, 1, "processes"),
        _limit("CPU", view.get(b"cpu limit", b""), resources.cpus * 100_000, 100_000, "cores"),
    ]


def check_lasting(view: View, expected: Expected) -> list[Check]:
    """The checks that are made again before every command."""
    status = {name: value.decode().split() for name, value in _STATUS_LINE.findall(view[b"status"])}
    if b"NoNewPrivs" not in status:
        return [_kernel(False, "own account", _TOO_LITTLE)]
    interfaces = _INTERFACE.findall(view[b"net/dev"])
    held = [f"{name.decode()}={status[name][0]}" for name in _CAPABILITY_SETS if int(status[name][0], 16)]
    # Kernels before 5.9 do not count filters.
    filters = int(status.get(b"Seccomp_filters", [expected.seccomp_filters])[0])
    filtered = status[b"Seccomp"] == ["2"] and filters >= expected.seccomp_filters
    lines = parse_mountinfo(view[b"mountinfo"])
    faults = mount_faults(lines, expected.spec)
    root_is_read_only = [line.writable for line in lines if line.target == "/"] == [False]
    return [
        _kernel(set(interfaces) - _IDLE_TUNNELS == {b"lo"}, "interfaces", b", ".join(interfaces).decode()),
        _kernel(not held, "capabilities", ", ".join(held) or "none in any set"),
        _kernel(
            filtered,
            "seccomp",
            f"mode {status[b'Seccomp'][0]}, {filters} of {expected.seccomp_filters} filters",
        ),
        _kernel(
            status[b"NoNewPrivs"] == ["1"], "no-new-privileges", f"NoNewPrivs={status[b'NoNewPrivs'][0]}"
        ),
        _kernel(set(status[b"Uid"]) == {str(expected.uid)}, "user", f"uid {status[b'Uid'][1]}"),
        _kernel(root_is_read_only, "read-only root", "read-only" if root_is_read_only else "writable"),
        _kernel(not faults, "mounts", "; ".join(faults[:10]) or f"all {len(lines)} accounted for"),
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
