"""Resource limits for runtimes that set none: a cgroup of the sandbox's own, where this user may make one."""

import os
from contextlib import suppress

from executor.guest import files
from executor.model.spec import Mount, Resources

CPU_PERIOD = 100_000
_ROOT = "/sys/fs/cgroup"


def _settings(resources: Resources) -> dict[str, dict[str, object]]:
    """By version 1 controller; "" is version 2. The first file of each must take, the rest may be missing."""
    memory, quota = resources.memory_bytes, int(resources.cpus * CPU_PERIOD)
    return {
        "memory": {"memory.limit_in_bytes": memory, "memory.memsw.limit_in_bytes": memory},
        "pids": {"pids.max": resources.processes},
        "cpu": {"cpu.cfs_quota_us": quota},
        "": {"memory.max": memory, "memory.swap.max": 0, "pids.max": resources.processes, "cpu.max": quota},
    }


def _folders(name: str) -> dict[str, str]:
    folders = {}
    for line in files.read_or_empty("/proc/self/cgroup").decode().splitlines():
        _, controllers, own = line.split(":", 2)
        if not controllers and os.path.exists(f"{_ROOT}/cgroup.controllers"):
            # Version 2 lets no group have both processes and limited children, so this one is a sibling.
            folders[""] = os.path.normpath(f"{_ROOT}/{os.path.dirname(own)}/{name}")
        for controller in {"memory", "pids", "cpu"}.intersection(controllers.split(",")):
            folders[controller] = os.path.normpath(f"{_ROOT}/{controller}/{own}/{name}")
    return folders


def _set(folder: str, setting: str, value: object) -> bool:
    try:
        with open(f"{folder}/{setting}", "r+b", buffering=0) as file:
            file.write(str(value).encode())
    except OSError:
        return False
    return True


def create(name: str, resources: Resources) -> list[Mount]:
    """Make what can be made. The mounts show each group where a container would find it."""
    mounts = []
    for controller, folder in _folders(name).items():
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)
            taken = [
                _set(folder, setting, value) for setting, value in _settings(resources)[controller].items()
            ]
            if taken[0] and os.access(f"{os.path.dirname(folder)}/cgroup.procs", os.W_OK):
                mounts.append(Mount(f"{_ROOT}/{controller}".rstrip("/"), folder))
    return mounts


def groups_among(mounts: tuple[Mount, ...]) -> list[str]:
    return [mount.source for mount in mounts if mount.source.startswith(_ROOT + "/")]


def enter(groups: list[str], pid: int) -> None:
    for folder in groups:
        with open(f"{folder}/cgroup.procs", "wb", buffering=0) as file:
            file.write(b"%d" % pid)


def remove(name: str) -> None:
    for folder in _folders(name).values():
        with suppress(OSError):
            os.rmdir(folder)
