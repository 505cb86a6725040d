"""The host's view of a sandbox on gVisor: its kernel, the Sentry, and its file server, the gofer.

Both are processes of the host. What is inside the Sentry only the guest can read. An ordinary user can read all that
is used here.
"""

import os
from collections.abc import Iterator
from dataclasses import replace

from executor.guest import files, view
from executor.model.errors import SandboxLost
from executor.model.spec import GVisorSetup, SandboxSpec
from executor.model.verification import Check
from executor.runtimes.verification import kernel
from executor.runtimes.verification.mounts import NAME_FILES, parse_mountinfo
from executor.util.paths import is_within

SENTRY, GOFER = "sentry", "gofer"

_PROGRAMS = {SENTRY: b"runsc-sandbox", GOFER: b"runsc-gofer"}
# Flags that hand the Sentry more of the host's kernel, or write what commands do to a log.
_LOOSENING = ("network=host", "profile", "strace", "TESTONLY-unsafe-nonroot")


def _arguments(pid: int | str) -> list[bytes]:
    return files.read_or_empty(f"/proc/{pid}/cmdline").split(b"\0")


def _find_gofer(container: bytes) -> str | None:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if _arguments(pid)[0] == _PROGRAMS[GOFER] and container in files.read_or_empty(f"/proc/{pid}/cgroup"):
            return pid
    return None


def _limit_files(pid: int) -> Iterator[tuple[bytes, str]]:
    """The Sentry's root has no /sys, so its cgroups are looked up in ours."""
    rows = (line.split(":", 2) for line in files.read(f"/proc/{pid}/cgroup").decode().splitlines())
    groups = {controller: path for _, controllers, path in rows for controller in controllers.split(",")}
    for limit, names in view.LIMIT_FILES.items():
        for controller, _, name in (each.rpartition("/") for each in names):
            path = f"/sys/fs/cgroup/{controller}{groups.get(controller)}/{name}"
            if controller in groups and os.path.exists(path):
                yield f"{limit} limit".encode(), path
                break


class HostProcesses:
    def __init__(self, setup: GVisorSetup, spec: SandboxSpec) -> None:
        self._setup = setup
        self._spec = spec
        # Kept open, so that they go on naming these processes even if a number is reused.
        self._files: dict[str, dict[bytes, int]] = {}

    def check_start(self) -> list[Check]:
        pid = self._setup.sentry_pid
        assert pid
        program, *flags = _arguments(pid)
        if program != _PROGRAMS[SENTRY]:
            found = f"the container's first process is {os.fsdecode(program)[:60]}, on the host's own kernel"
            return [Check.that(False, SENTRY, "gVisor", found)]
        given = {os.fsdecode(flag).lstrip("-").removesuffix("=true") for flag in flags}
        loosening = [f"--{flag}" for flag in _LOOSENING if flag in given]
        gofer = _find_gofer(self._setup.container.encode())
        for role, number in ((SENTRY, pid), (GOFER, gofer)):
            if number:
                paths = [(name.encode(), f"/proc/{number}/{name}") for name in view.LASTING]
                opened = self._files[role] = {}
                for name, path in [*paths, *(_limit_files(pid) if role == SENTRY else ())]:
                    opened[name] = os.open(path, os.O_RDONLY)
        return [
            Check.that(True, SENTRY, "gVisor", "the container's first process is runsc-sandbox"),
            Check.that(not loosening, SENTRY, "flags", ", ".join(loosening) or "none that loosens it"),
            Check.that(
                bool(gofer), GOFER, "process", "runsc-gofer" if gofer else "none in the container's cgroup"
            ),
        ]

    def read(self) -> dict[str, kernel.View]:
        try:
            return {
                role: {name: kernel.read_again(fd) for name, fd in opened.items()}
                for role, opened in self._files.items()
            }
        except OSError as error:
            raise SandboxLost(f"the sandbox can no longer be observed: {error.strerror}") from error

    def check_lasting(self, views: dict[str, kernel.View]) -> list[Check]:
        checks = []
        for role, seen in views.items():
            status = kernel.read_status(seen)
            is_confined = status[b"Seccomp"] == ["2"] and status[b"NoNewPrivs"] == ["1"]
            confinement = f"mode {status[b'Seccomp'][0]}, NoNewPrivs={status[b'NoNewPrivs'][0]}"
            checks.append(Check.that(is_confined, role, "seccomp", confinement))
            checks.append(kernel.check_interfaces(seen, role))
            checks.append(self._sentry_mounts(seen) if role == SENTRY else self._gofer_mounts(seen))
            if role == SENTRY:
                resources = self._spec.resources
                resources = replace(resources, memory_bytes=GVisorSetup.host_memory(resources.memory_bytes))
                threads = GVisorSetup.host_threads(resources.processes)
                checks.append(kernel.check_memory_limit(seen, resources, role))
                checks.append(
                    kernel.check_limit(
                        role, "thread", seen.get(b"processes limit", b""), threads, 1, "threads"
                    )
                )
                checks.append(kernel.check_cpu_limit(seen, resources, role))
        return checks

    @staticmethod
    def _sentry_mounts(seen: kernel.View) -> Check:
        """No runtime but gVisor leaves a container's first process without the image."""
        lines = parse_mountinfo(seen[b"mountinfo"])
        faults = [
            f"{line.kind} at {line.target}"
            for line in lines
            if line.writable
            or not (line.kind == "tmpfs" if line.target == "/" else is_within(line.target, "/proc"))
        ]
        observed = "; ".join(faults[:10]) or "a read-only tmpfs, and no file of the host's"
        return Check.that(bool(lines) and not faults, SENTRY, "mounts", observed)

    def _gofer_mounts(self, seen: kernel.View) -> Check:
        lines = parse_mountinfo(seen[b"mountinfo"])
        wanted = {mount.target for mount in self._spec.mounts}
        known = {"/", *NAME_FILES, *wanted}
        faults = [
            f"unexpected {line.kind} mount at {line.target}" for line in lines if line.target not in known
        ]
        faults += [f"nothing is mounted at {target}" for target in wanted - {line.target for line in lines}]
        if [line.writable for line in lines if line.target == "/"] != [False]:
            faults.append("the image is writable")
        observed = "; ".join(faults[:10]) or f"the read-only image, and {len(wanted)} volumes"
        return Check.that(not faults, GOFER, "mounts", observed)

    def close(self) -> None:
        while self._files:
            for fd in self._files.popitem()[1].values():
                os.close(fd)
