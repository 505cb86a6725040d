"""Resource limits for runtimes that set none: a cgroup of the sandbox's own, from systemd or made here."""

import os
from contextlib import suppress

from executor.guest import files
from executor.model.spec import Mount, Resources
from executor.runtimes import systemd

CPU_PERIOD = 100_000
_CONTROLLERS = ("cpu", "memory", "pids")
_ROOT = "/sys/fs/cgroup"


def is_version_2() -> bool:
    return os.path.exists(f"{_ROOT}/cgroup.controllers")


def of_the_kernel() -> list[str]:
    """The controllers of version 2."""
    return files.read_or_empty(f"{_ROOT}/cgroup.controllers").decode().split()


def undelegated() -> list[str]:
    """The controllers that this user's systemd was not given. Before version 252, that is `cpu`."""
    path = f"{_ROOT}/user.slice/user-{os.geteuid()}.slice/{systemd.users_service()}/cgroup.controllers"
    if not os.geteuid() or not os.path.exists(path):
        return []
    return [name for name in _CONTROLLERS if name not in files.read_or_empty(path).decode().split()]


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
        if not controllers and is_version_2():
            # Version 2 lets no group have both processes and limited children, so this one is a sibling.
            folders[""] = os.path.normpath(f"{_ROOT}/{os.path.dirname(own)}/{name}")
        for controller in set(_CONTROLLERS).intersection(controllers.split(",")):
            folders[controller] = os.path.normpath(f"{_ROOT}/{controller}/{own}/{name}")
    return folders


def _set(folder: str, setting: str, value: object) -> bool:
    try:
        with open(f"{folder}/{setting}", "r+b", buffering=0) as file:
            file.write(str(value).encode())
    except OSError:
        return False
    return True


def _create(name: str, resources: Resources) -> list[Mount]:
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


class Cgroup:
    """What can be had for one start of a sandbox. `mounts` show each group where a container would find it."""

    def __init__(self, name: str, resources: Resources) -> None:
        self._scope = None
        if is_version_2() and systemd.has_manager():
            with suppress(OSError):
                self._scope = systemd.Scope(name, resources)
        self.mounts = [Mount(_ROOT, _ROOT + self._scope.path)] if self._scope else _create(name, resources)

    @property
    def limits_processes(self) -> bool:
        return any(files.read_or_empty(f"{m.source}/pids.max").strip().isdigit() for m in self.mounts)

    def enter(self, pid: int) -> None:
        for mount in self.mounts:
            try:
                with open(f"{mount.source}/cgroup.procs", "wb", buffering=0) as file:
                    file.write(b"%d" % pid)
            except PermissionError:
                if not self._scope:
                    raise
                self._scope.attach(pid)

    def release(self) -> None:
        """Call once the sandbox has entered, or never will."""
        if self._scope:
            self._scope.release()


def remove(name: str) -> None:
    for folder in _folders(name).values():
        with suppress(OSError):
            os.rmdir(folder)
