"""What a sandbox must be, and the protocols of the runtimes that build one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, Protocol

from executor.util.paths import is_within

RUNTIMES = ("docker", "bubblewrap", "kubernetes")
HOME = "/home/sandbox"
# The sandbox's own additions to the image or the host's system folders.
ADDITIONS = "/opt/executor"
SETTINGS = f"{ADDITIONS}/settings"
SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Asks for the image that the executor builds, where Docker would run the host's programs.
DEFAULT_IMAGE = "default"
# Variable -> its value without the network, and with it. These tools would fail rather than use their caches.
OFFLINE_SWITCHES = {
    "UV_OFFLINE": ("1", "0"),
    "CARGO_NET_OFFLINE": ("true", "false"),
    "npm_config_prefer_offline": ("true", "false"),
    "pnpm_config_prefer_offline": ("true", "false"),
}

Progress = Callable[[str], None]


def hosts_file(host_names: Mapping[str, str]) -> str:
    listed = "".join(f"{address} {name}\n" for name, address in host_names.items())
    return f"127.0.0.1 localhost sandbox\n::1 localhost\n{listed}"


class Purpose(StrEnum):
    """Why a folder outside the workspace is mounted. Each value names a check of the verification."""

    SYSTEM = "host's programs"
    TOOLCHAIN = "user's toolchains"
    CACHE = "user's caches"
    DOWNLOADS = "kept downloads"


@dataclass(frozen=True, slots=True)
class Mount:
    """A host path shown at `target`. With no `source`, it is the runtime's own, such as an empty volume.

    `identity` is the source's (device, inode) when it was vetted, for sources that a sandbox could swap.
    With `layer`, writes go to `layer`/upper, and the source stays as it is. The folders in `between` lie over it,
    lowest first, and stay as they are too.
    """

    target: str
    source: str
    writable: bool = False
    identity: tuple[int, int] | None = None
    layer: str | None = None
    between: tuple[str, ...] = ()
    purpose: Purpose | None = None

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source, *self.between)


def volumes_for(folders: Iterable[str]) -> list[Mount]:
    """Where a remote sandbox has room for its copies of `folders`, and for its scratch space."""
    targets = {"/tmp", HOME, ADDITIONS, *folders}
    outermost = (path for path in targets if not any(is_within(path, other) for other in targets - {path}))
    return [Mount(path, "", writable=True) for path in sorted(outermost)]


@dataclass(frozen=True, slots=True)
class ProjectImage:
    """All that is taken from a project's devcontainer.json, whose path is `file`."""

    file: str
    name: str
    # A value may refer to the image's own, as ${containerEnv:NAME}.
    variables: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Resources:
    memory_bytes: int
    processes: int
    cpus: float


@dataclass(frozen=True, slots=True)
class SandboxSpec:
    """`mounts` has parents before children. `environment` is the guest's; the shell's is sent later."""

    name: str
    uid: int
    gid: int
    mounts: tuple[Mount, ...]
    environment: Mapping[str, str]
    resources: Resources


@dataclass(frozen=True, slots=True)
class GVisorSetup:
    """A sandbox that is meant to run on gVisor. Its guest starts as root, to take a user that no command has."""

    # What the guest needs for that, and gives up before it is verified.
    CAPABILITIES: ClassVar = ("SETGID", "SETPCAP", "SETUID")

    guest_uid: int
    # The container's id and its first process, where the host can see them.
    container: str
    sentry_pid: int | None

    @staticmethod
    def host_threads(processes: int) -> int:
        """How many threads gVisor may need on the host, to run that many processes."""
        return 4 * processes + 256

    @staticmethod
    def host_memory(memory_bytes: int) -> int:
        """With room for gVisor itself, and for the guest to kill a process before the host kills them all."""
        return memory_bytes + max(256 << 20, memory_bytes // 8)


@dataclass(frozen=True, slots=True)
class RuntimeConfig:
    """What a runtime says it started, in terms that all runtimes share."""

    network: str
    privileged: bool
    capabilities: tuple[str, ...]
    seccomp: bool
    no_new_privileges: bool
    shared_namespaces: tuple[str, ...]
    read_only_root: bool
    uid: int | None
    # (target, source, writable); a layered mount is not writable, and has its sources joined by colons.
    mounts: tuple[tuple[str, str, bool], ...]
    # Devices, groups, logs and any other setting that loosens the sandbox or records what passes through it.
    extras: tuple[str, ...]
    gvisor: GVisorSetup | None = None
    # Where the runtime cannot set the flag, the guest does so first of all.
    guest_forbids_new_privileges: bool = False
    # On a host with SELinux, so that the workspace can be mounted as it is.
    has_no_selinux_label: bool = False


class Stream(Protocol):
    def fileno(self) -> int: ...
    def send(self, data: bytes) -> None: ...

    def receive(self) -> bytes:
        """One read of the guest's stream; it may carry nothing. Raises SandboxLost at the end."""


class Instance(Stream, Protocol):
    """A started sandbox whose PID 1 waits for the guest's source."""

    # The guest's process id on this host, or None where the host cannot see it.
    pid: int | None
    # The uid that the guest has in its own eyes.
    inner_uid: int
    # How many seccomp filters the runtime puts under the guest's own.
    runtime_filters: int
    # Whether the guest must limit processes by rlimit, for want of a cgroup.
    needs_process_rlimit: bool
    # Where its volumes outlast it: the file on the host for the mirror's inventory of them.
    inventory: str | None

    def configuration(self) -> RuntimeConfig: ...
    def stop(self) -> None:
        """Return when every process is gone."""


class Runtime(Protocol):
    name: str
    # Tells one root file system from another, for what is cached or installed against it.
    system_id: str
    # Variables that the image sets. Empty where there is no image.
    image_environment: Mapping[str, str]
    # Whether the sandbox runs the host's own programs rather than an image's.
    uses_host_programs: bool
    # Whether it shares no file with the host. Its system mounts are then all there are, and hold copies.
    is_remote: bool

    def system_mounts(self, name: str, uid: int, resources: Resources) -> list[Mount]:
        """Prepare for sandbox `name`, and say which mounts it needs besides the workspace's."""

    def start(self, spec: SandboxSpec, command: list[str]) -> Instance: ...

    def clean_up(self, name: str) -> None:
        """Remove what sandbox `name` left on the host. Its owner may have been killed."""

    def close(self) -> None: ...


class Guest(Protocol):
    def request(self, *fields: bytes, patience: float = ...) -> list[bytes]: ...
