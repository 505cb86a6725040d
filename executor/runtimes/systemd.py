"""A cgroup from systemd. A login session's own belongs to root, so its user can make none beside it."""

import os
import secrets
import subprocess

from executor.guest import files
from executor.model.errors import SandboxLost
from executor.model.spec import Resources
from executor.runtimes.child import ChildProcess
from executor.util.forks import no_fork
from executor.util.paths import SYSTEM_PATH

_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")


def _runtime_folder() -> str:
    # Not from XDG_RUNTIME_DIR, which an editor that starts an MCP server may leave out.
    return f"/run/user/{os.geteuid()}" if os.geteuid() else "/run"


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def has_manager() -> bool:
    """Whether a systemd runs for this user."""
    return os.path.exists(f"{_runtime_folder()}/systemd/private")


def manager_started() -> float:
    return os.stat(f"{_runtime_folder()}/systemd/private").st_mtime


def users_service() -> str:
    return f"user@{os.geteuid()}.service"


class Scope:
    """A unit with limits. systemd removes one that is empty, so a placeholder process stays until `release`.

    Raises OSError if there is none to be had.
    """

    def __init__(self, name: str, resources: Resources) -> None:
        # A sandbox that restarts keeps its name, and its last unit may not be gone yet.
        unit = f"{name}-{secrets.token_hex(4)}.scope"
        properties = (
            # Also keeps systemd from stopping the unit when one process in it runs out of memory.
            "Delegate=yes",
            f"MemoryMax={resources.memory_bytes}",
            "MemorySwapMax=0",
            f"TasksMax={resources.processes}",
            f"CPUQuota={max(1, int(resources.cpus * 100))}%",
        )
        command = ["systemd-run", "--user" if os.geteuid() else "--system", "--scope", "--quiet", "--collect"]
        command += [f"--unit={unit}", *(f"--property={each}" for each in properties), "cat"]
        self._placeholder = ChildProcess(command, {"PATH": SYSTEM_PATH, "XDG_RUNTIME_DIR": _runtime_folder()})
        try:
            # The echo comes from inside the unit.
            self._placeholder.send(b".")
            self._placeholder.receive()
            groups = files.read(f"/proc/{self._placeholder.process.pid}/cgroup").decode()
            # Below the root of the cgroup file system.
            self.path = groups.rpartition("0::")[2].strip()
            if os.path.basename(self.path) != unit:
                raise OSError(f"systemd's unit is out of sight, at {self.path}")
        except BaseException as error:
            self.release()
            if isinstance(error, SandboxLost):
                raise OSError(f"systemd made no unit: {error}") from error
            raise

    def attach(self, pid: int) -> None:
        """Only root can take a process out of a login session. systemd does it for the process's owner."""
        below = self.path.partition(f"/{users_service()}")[2]
        call = ["AttachProcessesToUnit", "ssau", users_service(), below, "1", str(pid)]
        with no_fork:
            busctl = subprocess.Popen(
                ["busctl", "--system", "call", *_MANAGER, *call],
                env={"PATH": SYSTEM_PATH},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
        words = busctl.communicate()[1].decode(errors="replace").strip()
        if busctl.returncode:
            raise OSError(f"systemd did not move it into its cgroup: {words}")

    def release(self) -> None:
        self._placeholder.stop()
