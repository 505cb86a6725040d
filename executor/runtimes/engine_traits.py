"""How a Docker engine is set up, and what a sandbox must ask for in return. The checks stay as strict."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from executor.model.errors import RuntimeUnavailable
from executor.model.spec import GVisorSetup
from executor.runtimes import gvisor
from executor.runtimes.link import with_first_step
from executor.runtimes.sharing import CopyReason

BUILTIN_SECCOMP = "seccomp=builtin"

_ON_THIS_KERNEL = frozenset({"runc", "crun", "youki"})
_SNAP_DATA = "/var/snap/"
# Docker's own list, which a request replaces.
_READ_ONLY_PATHS = tuple(f"/proc/{name}" for name in ("bus", "fs", "irq", "sys", "sysrq-trigger"))
_CGROUPS = "/sys/fs/cgroup"
_VERSION_1_FOLDERS = (
    *("blkio", "cpu", "cpuacct", "cpuset", "devices", "freezer", "hugetlb", "memory", "misc", "net_cls"),
    *("net_prio", "perf_event", "pids", "rdma", "systemd", "unified"),
)
# Words in an engine's error -> the step that helps.
_ADVICE = {
    "cannot run with network enabled in root network namespace": (
        'This runsc misreads a recent kernel. Add "runtimeArgs": ["--network=none"] to its entry in the '
        "engine's daemon.json, or upgrade it."
    ),
    "cgroups in hybrid mode not supported": "crun needs cgroup v2 here. Use runc, or start the machine with v2 alone.",
}


@dataclass(frozen=True, slots=True)
class EngineTraits:
    # The OCI runtime that was asked for. None is the engine's default.
    oci_runtime: str | None = None
    is_gvisor: bool = False
    has_own_kernel: bool = False
    remaps_users: bool = False
    has_cgroup_v2: bool = False
    is_snap: bool = False
    # As in Docker Desktop before 4.42.
    seccomp_is_off: bool = False

    @classmethod
    def read(cls, info: Mapping[str, Any], oci_runtime: str | None) -> "EngineTraits":
        """`info` is the engine's answer to `docker info`."""
        runtimes = info.get("Runtimes") or {}
        # A name with dots is that of a containerd shim, which needs no entry.
        if oci_runtime and oci_runtime not in runtimes and "." not in oci_runtime:
            raise RuntimeUnavailable(
                f"sandbox.oci_runtime is {oci_runtime!r}, and the Docker engine has only "
                f'{", ".join(sorted(runtimes))}. Install it, and add it under "runtimes" in the '
                "engine's daemon.json. For gVisor, `sudo runsc install` does that."
            )
        name = oci_runtime or info.get("DefaultRuntime") or "runc"
        entry = runtimes.get(name) or {}
        program = os.path.basename(entry.get("path") or entry.get("runtimeType") or "")
        is_gvisor = gvisor.is_named(name, program)
        # An unknown default, such as NVIDIA's, is a wrapper of runc. If not, its mounts fail verification.
        is_unknown = bool(oci_runtime) and not _ON_THIS_KERNEL & {program, *name.split(".")}
        security = [option.split(",") for option in info.get("SecurityOptions") or ()]
        return cls(
            oci_runtime,
            is_gvisor,
            has_own_kernel=is_gvisor or is_unknown or "kata" in name + program,
            remaps_users=["name=userns"] in security,
            has_cgroup_v2=info.get("CgroupVersion") == "2",
            is_snap=str(info.get("DockerRootDir")).startswith(_SNAP_DATA),
            seccomp_is_off=["name=seccomp", "profile=unconfined"] in security,
        )

    @property
    def copy_reason(self) -> CopyReason | None:
        if self.has_own_kernel:
            return CopyReason.OWN_KERNEL
        if self.is_snap:
            return CopyReason.SNAP
        return CopyReason.REMAPPED_USERS if self.remaps_users else None

    def security_options(self, wanted: list[str]) -> list[str]:
        # With that flag set, AppArmor refuses to move a process from the snap's profile to the container's.
        kept = [option for option in wanted if not (self.is_snap and option == "no-new-privileges")]
        return [*kept, BUILTIN_SECCOMP] if self.seccomp_is_off else kept

    def adapt_request(self, options: dict[str, Any], uid: int, gid: int) -> None:
        host = options["HostConfig"]
        if self.oci_runtime:
            host["Runtime"] = self.oci_runtime
        host["SecurityOpt"] = self.security_options(host["SecurityOpt"])
        if self.remaps_users and not self.is_gvisor:
            # Docker then leaves the container's cgroups writable.
            folders = (
                [_CGROUPS] if self.has_cgroup_v2 else [f"{_CGROUPS}/{name}" for name in _VERSION_1_FOLDERS]
            )
            host["ReadonlyPaths"] = [*_READ_ONLY_PATHS, *folders]
        if self.is_snap:
            options["Entrypoint"] = with_first_step(options["Entrypoint"], "forbid_new_privileges()")
        if self.is_gvisor:
            options["User"] = "0:0"
            options["Entrypoint"] = gvisor.guest_command(options["Entrypoint"], uid, gid)
            host["CapAdd"] = [*host.get("CapAdd", ()), *GVisorSetup.CAPABILITIES]
            # The host counts gVisor's own threads, and gVisor crashes at the limit. It enforces the guest's rlimit.
            host["PidsLimit"] = GVisorSetup.host_threads(host["PidsLimit"])
            host["Memory"] = host["MemorySwap"] = GVisorSetup.host_memory(host["Memory"])


def advice_on(error: object) -> str:
    """A sentence to add to an engine's error, or nothing."""
    return "".join(f"\n{advice}" for words, advice in _ADVICE.items() if words in str(error))
