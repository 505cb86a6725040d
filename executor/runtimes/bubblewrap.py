"""The bubblewrap runtime: no daemon and no image. The sandbox sees the host's programs, read-only."""

import json
import os
import re
import signal
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from executor.guest import files
from executor.guest.limits import tmpfs_sizes
from executor.model.errors import RuntimeUnavailable
from executor.model.spec import Mount, Resources, RuntimeConfig, SandboxSpec
from executor.runtimes import cgroups, host_system
from executor.runtimes.child import ChildProcess
from executor.util.forks import no_fork
from executor.util.programs import host_program
from executor.util.system import IS_LINUX

_NAMESPACES = ("net", "pid", "ipc", "uts")
_DROP_TO_OWNER = ("--clear-groups", "--inh-caps=-all", "--bounding-set=-all", "--")
_TO_DROP_WITH = ("CAP_SETUID", "CAP_SETGID", "CAP_SETPCAP")
# Options that restrict or arrange, by number of operands. Verification reports any other.
_OPERANDS = {
    **dict.fromkeys(("--unshare-user", "--disable-userns", "--unshare-cgroup-try", "--as-pid-1"), 0),
    **dict.fromkeys(("--new-session", "--clearenv", *(f"--unshare-{name}" for name in _NAMESPACES)), 0),
    **dict.fromkeys(("--hostname", "--info-fd", "--cap-drop", "--cap-add", "--proc", "--dev", "--tmpfs"), 1),
    **dict.fromkeys(("--remount-ro", "--overlay-src", "--perms", "--size", "--dir", "--chdir"), 1),
    **dict.fromkeys(("--setenv", "--symlink", "--bind", "--ro-bind"), 2),
    "--overlay": 3,
}


def _becomes_another_user(spec: SandboxSpec) -> bool:
    return (spec.uid, spec.gid) != (os.geteuid(), os.getegid()) and os.geteuid() == 0


def arguments(spec: SandboxSpec, sizes_tmpfs: bool) -> list[str]:
    """The options that turn bwrap into this spec."""
    options = [f"--unshare-{name}" for name in _NAMESPACES]
    options += ["--unshare-cgroup-try", "--as-pid-1", "--new-session", "--hostname", "sandbox", "--clearenv"]
    options += ["--cap-drop", "ALL"]
    if _becomes_another_user(spec):
        # A user namespace can map only the caller's own id, so root changes user inside instead.
        options += [word for capability in _TO_DROP_WITH for word in ("--cap-add", capability)]
    else:
        options.append("--unshare-user")
    for name, value in spec.environment.items():
        options += ["--setenv", name, value]
    for folder, target in host_system.links().items():
        options += ["--symlink", target, folder]
    options += ["--proc", "/proc", "--dev", "/dev"]
    made = {"/", "/proc", "/dev"}
    for target, size in tmpfs_sizes(spec.resources.memory_bytes).items():
        options += [*_parents(target, made), "--perms", "1777"]
        options += ["--size", str(size), "--tmpfs", target] if sizes_tmpfs else ["--tmpfs", target]
    for mount in spec.mounts:
        options += _parents(mount.target, made)
        if mount.layer:
            options += [word for source in mount.sources for word in ("--overlay-src", source)]
            options += ["--overlay", f"{mount.layer}/upper", f"{mount.layer}/work"]
        else:
            options += ["--bind" if mount.writable else "--ro-bind", mount.source]
        options.append(mount.target)
    return [*options, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]


def _parents(target: str, made: set[str]) -> list[str]:
    """bwrap would make these folders private to root, who may not be the sandbox's user."""
    parent = os.path.dirname(target)
    if parent in made:
        return []
    made.add(parent)
    return [*_parents(parent, made), "--dir", parent]


def _read_configuration(argv: list[str]) -> RuntimeConfig:
    given: dict[str, list[list[str]]] = {}
    mounts, extras, lower, at = [], [], "", 1
    while argv[at] != "--":
        option, count = argv[at], _OPERANDS.get(argv[at], 0)
        operands = argv[at + 1 : at + 1 + count]
        at += 1 + count
        given.setdefault(option, []).append(operands)
        if option in ("--bind", "--ro-bind"):
            mounts.append((operands[1], operands[0], option == "--bind"))
        elif option == "--overlay-src":
            lower += f":{operands[0]}"
        elif option == "--overlay":
            mounts.append((operands[2], lower[1:], False))
            lower = ""
        elif option not in _OPERANDS:
            extras.append(option)
    command = argv[at + 1 :]
    drops = command[0] == "setpriv" and tuple(command[3 : 3 + len(_DROP_TO_OWNER)]) == _DROP_TO_OWNER
    added = [name for (name,) in given.get("--cap-add", []) if not (drops and name in _TO_DROP_WITH)]
    extras += [
        f"no {option}" for option in ("--clearenv", "--new-session", "--as-pid-1") if option not in given
    ]
    return RuntimeConfig(
        network="none" if "--unshare-net" in given else "host",
        privileged=False,
        capabilities=(*added, *(() if ["ALL"] in given.get("--cap-drop", []) else ("the defaults",))),
        seccomp=True,
        no_new_privileges=True,
        shared_namespaces=tuple(name for name in _NAMESPACES if f"--unshare-{name}" not in given),
        read_only_root=["/"] in given.get("--remount-ro", []),
        uid=int(command[1].removeprefix("--reuid=")) if drops else os.geteuid(),
        mounts=tuple(mounts),
        extras=tuple(extras),
    )


def _counts_processes_per_namespace() -> bool:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14)


@cache
def _sizes_tmpfs(bwrap: str) -> bool:
    """`--size` came with version 0.7. Looking for it is quicker than asking."""
    return b"--size" in files.read_or_empty(bwrap)


class BubblewrapInstance(ChildProcess):
    runtime_filters = 0

    def __init__(self, bwrap: str, spec: SandboxSpec, command: list[str], cgroup: cgroups.Cgroup) -> None:
        self.pid: int | None = None
        self.inner_uid = spec.uid
        if _becomes_another_user(spec):
            command = ["setpriv", f"--reuid={spec.uid}", f"--regid={spec.gid}", *_DROP_TO_OWNER, *command]
        # The report is read to its end, which a forked child's copy of `info_end` would put off.
        with no_fork:
            info, info_end = os.pipe()
            report = open(info, "rb")  # noqa: SIM115
            # No --die-with-parent: it follows the thread that started bwrap. The guest exits when the socket closes.
            argv = [bwrap, *arguments(spec, _sizes_tmpfs(bwrap)), "--info-fd", str(info_end), "--", *command]
            try:
                # With this process's variables, so that the canary among them tests --clearenv.
                super().__init__(argv, os.environ, [info_end])
            except BaseException:
                report.close()
                raise
            finally:
                os.close(info_end)
        with report:
            try:
                self.pid = int(json.load(report)["child-pid"])
                cgroup.enter(self.pid)
            except (ValueError, OSError) as error:
                words = self.error_output().strip() or str(error)
                self.stop()
                raise RuntimeUnavailable(
                    f"bubblewrap cannot start a sandbox: {words}. See `executor doctor`."
                ) from error
        self.needs_process_rlimit = (
            not cgroup.limits_processes and os.geteuid() != 0 and _counts_processes_per_namespace()
        )

    def configuration(self) -> RuntimeConfig:
        argv = files.read(f"/proc/{self.process.pid}/cmdline").split(b"\0")
        return _read_configuration([os.fsdecode(word) for word in argv])

    def kill(self) -> None:
        # While bwrap lives it has not reaped the guest, so the number is still the guest's.
        with suppress(ProcessLookupError):
            os.kill(self.pid or self.process.pid, signal.SIGKILL)


class BubblewrapRuntime:
    name = "bubblewrap"
    uses_host_programs = True
    is_remote = False

    def __init__(self, workspace: str | None) -> None:
        if not IS_LINUX:
            raise RuntimeUnavailable(
                "bubblewrap runs only on Linux. Start Docker, and use the docker runtime."
            )
        bwrap = host_program("bwrap", workspace)
        if bwrap is None:
            raise RuntimeUnavailable(
                "bubblewrap is not installed. Install the package `bubblewrap`, or start a Docker engine."
            )
        if not host_system.python():
            raise RuntimeUnavailable(
                "the bubblewrap sandbox needs a python3 under /usr. Install the system's."
            )
        self._bwrap = bwrap
        # By sandbox, from `system_mounts` until `start`.
        self._cgroups: dict[str, cgroups.Cgroup] = {}
        self.system_id = host_system.system_id()
        self.image_environment: Mapping[str, str] = {}

    def system_mounts(self, name: str, uid: int, resources: Resources) -> list[Mount]:
        # Root needs no capability to write these, and bwrap leaves /proc/sys writable.
        kernel_settings = [Mount("/proc/sys", "/proc/sys")] if uid == 0 else []
        cgroup = self._cgroups[name] = cgroups.Cgroup(name, resources)
        return [*host_system.mounts(), *kernel_settings, *cgroup.mounts]

    def start(self, spec: SandboxSpec, command: list[str]) -> BubblewrapInstance:
        cgroup = self._cgroups.pop(spec.name)
        try:
            return BubblewrapInstance(self._bwrap, spec, command, cgroup)
        finally:
            cgroup.release()

    def clean_up(self, name: str) -> None:
        cgroups.remove(name)

    def close(self) -> None:
        while self._cgroups:
            self._cgroups.popitem()[1].release()
