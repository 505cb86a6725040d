"""The Docker runtime. Podman's socket, another OCI runtime and an engine on another machine are settings of it."""

import os
import select
import signal
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound

from executor.guest import files
from executor.guest.limits import SHARED_MEMORY, tmpfs_sizes
from executor.guest.protocol import RUN_FOLDER
from executor.model.errors import RuntimeUnavailable, SandboxLost
from executor.model.spec import Mount, Resources, RuntimeConfig, SandboxSpec, volumes_for
from executor.runtimes import engine, gvisor, host_image, host_system, kept_copies, podman, selinux, sharing
from executor.runtimes.cgroups import CPU_PERIOD
from executor.runtimes.channel import Channel
from executor.runtimes.engine_traits import BUILTIN_SECCOMP, EngineTraits, advice_on
from executor.runtimes.image_choice import ChosenImage, choose_image
from executor.runtimes.needs import Needs
from executor.runtimes.tls import as_plain_socket, close_connections
from executor.util.forks import no_fork
from executor.util.system import open_process, signal_process

_LABEL = "contained-executor"
_STDERR = 2
# Copies have no owner to keep to, and nearly every image has this account.
_NOBODY = 65534
# Settings that must be empty.
_LOOSENING = ("Devices", "DeviceCgroupRules", "DeviceRequests", "GroupAdd", "VolumesFrom", "Links", "Sysctls")
_rootless_engines: dict[str, bool] = {}


@contextmanager
def _engine_call(doing: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        cause = error.explanation if isinstance(error, APIError) else error
        raise RuntimeUnavailable(f"the Docker engine could not {doing}: {cause}{advice_on(cause)}") from error


def _mount_options(mount: Mount) -> dict[str, Any]:
    if not mount.source:
        return {"Type": "volume", "Target": mount.target, "VolumeOptions": {"NoCopy": True}}
    if mount.layer is None:
        return {
            "Type": "bind",
            "Source": mount.source,
            "Target": mount.target,
            "ReadOnly": not mount.writable,
        }
    if any(character in "".join((*mount.sources, mount.layer)) for character in ",:\\"):
        raise RuntimeUnavailable(
            f"an overlay cannot be made of {mount.source}: its path has a comma or colon"
        )
    lower = ":".join(reversed(mount.sources))
    # With an index, one overlay could not lie on another's upper folder, as a dry run's does.
    layers = f"lowerdir={lower},upperdir={mount.layer}/upper,workdir={mount.layer}/work,userxattr,index=off"
    driver = {"Name": "local", "Options": {"type": "overlay", "device": "overlay", "o": layers}}
    return {
        "Type": "volume",
        "Target": mount.target,
        "VolumeOptions": {"NoCopy": True, "DriverConfig": driver},
    }


def container_options(spec: SandboxSpec, user: str) -> dict[str, Any]:
    """The engine's request body for this spec."""
    resources = spec.resources
    sizes = tmpfs_sizes(resources.memory_bytes)
    return {
        "User": user,
        "Hostname": "sandbox",
        "WorkingDir": "/",
        "Env": [f"{name}={value}" for name, value in spec.environment.items()],
        "Labels": {_LABEL: spec.name},
        "Healthcheck": {"Test": ["NONE"]},
        # The guest exits when its input closes, and the engine then removes the container.
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
        # Spares the engine from building a network sandbox; the namespace is private and empty all the same.
        "NetworkDisabled": True,
        "HostConfig": {
            "AutoRemove": True,
            "NetworkMode": "none",
            "IpcMode": "private",
            "Init": False,
            "ReadonlyRootfs": True,
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges"],
            # The default driver would write every command's output to the engine's disk.
            "LogConfig": {"Type": "none"},
            "Mounts": [_mount_options(mount) for mount in spec.mounts],
            "Tmpfs": {RUN_FOLDER: f"mode=1777,size={sizes[RUN_FOLDER]}"},
            "ShmSize": sizes[SHARED_MEMORY],
            "Memory": resources.memory_bytes,
            "MemorySwap": resources.memory_bytes,
            "PidsLimit": resources.processes,
            "CpuPeriod": CPU_PERIOD,
            "CpuQuota": int(resources.cpus * CPU_PERIOD),
        },
    }


def _read_configuration(inspected: dict[str, Any]) -> RuntimeConfig:
    host = inspected["HostConfig"]
    security = [option.replace(":", "=") for option in host.get("SecurityOpt") or ()]
    security = [option for option in security if option != BUILTIN_SECCOMP]
    restrictions = ("no-new-privileges", "no-new-privileges=true")
    lower_folders = {
        mount["Target"]: ":".join(options["o"].split(",")[0].removeprefix("lowerdir=").split(":")[::-1])
        for mount in host.get("Mounts") or ()
        if (options := ((mount.get("VolumeOptions") or {}).get("DriverConfig") or {}).get("Options") or {})
        and options.get("type") == "overlay"
    }
    empty_volumes = {
        mount["Target"]
        for mount in host.get("Mounts") or ()
        if mount["Type"] == "volume"
        and (mount.get("Source") or kept_copies.PREFIX).startswith(kept_copies.PREFIX)
        and not (mount.get("VolumeOptions") or {}).get("DriverConfig")
    }
    mounts = [
        (target, lower_folders[target], False)
        if (target := mount["Destination"]) in lower_folders
        else (target, "" if target in empty_volumes else mount.get("Source") or "a volume", mount["RW"])
        for mount in inspected["Mounts"]
    ]
    extras = [f"{key}: {host[key]}" for key in _LOOSENING if host.get(key)]
    extras += [option[:60] for option in security if option not in restrictions]
    extras += [f"{key} is empty" for key in ("MaskedPaths", "ReadonlyPaths") if host.get(key) == []]
    extras += [f"tmpfs at {target}" for target in host.get("Tmpfs") or () if target != RUN_FOLDER]
    if host["LogConfig"]["Type"] != "none":
        extras.append(f"log driver {host['LogConfig']['Type']}")
    if not host.get("AutoRemove"):
        extras.append("the container would outlive its owner")
    modes = {name: host.get(f"{name}Mode") or "private" for name in ("Pid", "Ipc", "UTS")}
    networks = set(inspected["NetworkSettings"].get("Networks") or ()) - {"none"}
    uid = inspected["Config"]["User"].partition(":")[0]
    dropped_all = "ALL" in map(str.upper, host.get("CapDrop") or ())
    return RuntimeConfig(
        network=", ".join(sorted(networks)) or host["NetworkMode"],
        privileged=host["Privileged"],
        capabilities=(*(host.get("CapAdd") or ()), *(() if dropped_all else ("the defaults",))),
        seccomp=not host["Privileged"] and not any(option.startswith("seccomp") for option in security),
        no_new_privileges=any(option in restrictions for option in security),
        shared_namespaces=tuple(name.lower() for name, mode in modes.items() if mode != "private"),
        read_only_root=host["ReadonlyRootfs"],
        uid=int(uid) if uid.isdigit() else None,
        mounts=tuple(mounts),
        extras=tuple(extras),
    )


def _remove(api: docker.APIClient, container: str) -> None:
    """Return when the container is gone. The engine may already be removing it."""
    deadline = time.monotonic() + 30
    with suppress(NotFound, OSError):
        while time.monotonic() < deadline:
            try:
                api.remove_container(container, v=True, force=True)
                return
            except NotFound:
                return
            except APIError:
                time.sleep(0.005)


def _attach(api: docker.APIClient, container: str) -> socket.socket:
    """A socket of our own, which no object of the client library holds on to."""
    attached: Any = api.attach_socket(container, dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1))
    if isinstance(attached, ssl.SSLSocket):
        # A TLS session cannot be copied, so its response lives as long as it does.
        return as_plain_socket(attached)
    connection = socket.socket(fileno=os.dup(attached.fileno()))
    attached._sock.close()
    attached._response.close()
    attached.close()
    return connection


class DockerInstance(Channel):
    runtime_filters = 1
    needs_process_rlimit = False
    _traits = EngineTraits()
    _kept: kept_copies.KeptCopy | None = None

    def __init__(
        self, api: docker.APIClient, name: str, options: dict[str, Any], inner_uid: int, volumes: list[str]
    ) -> None:
        """With `volumes`, the engine is a remote one."""
        self._api = api
        self._needs_no_label = bool(selinux.mode()) and not volumes
        self.inner_uid = inner_uid
        self._unread = bytearray()
        self._errors = b""
        connection = None
        self.container: str = api.create_container_from_config(options, name)["Id"]  # type: ignore[no-untyped-call]
        try:
            with no_fork:
                super().__init__(connection := _attach(api, self.container))
            api.start(self.container)
            if volumes:
                # A new volume is root's. Without capabilities, root can do no more than open it up.
                api.exec_start(api.exec_create(self.container, ["chmod", "1777", *volumes], user="0")["Id"])
            self._inspected = api.inspect_container(self.container)
        except BaseException:
            if connection:
                connection.close()
            _remove(api, self.container)
            raise
        pid = self._inspected["State"]["Pid"]
        is_ours = not volumes and self.container.encode() in files.read_or_empty(f"/proc/{pid}/cgroup")
        self.pid: int | None = pid if is_ours else None
        self._process: int | None = None
        with suppress(OSError):
            self._process = open_process(pid) if is_ours else None

    def note_traits(self, traits: EngineTraits) -> None:
        self._traits = traits
        if traits.is_gvisor:
            # It ignores the engine's filter, and puts its own on itself.
            self.runtime_filters, self.needs_process_rlimit = 0, True

    def use(self, kept: kept_copies.KeptCopy) -> None:
        self._kept, self.inventory = kept, kept.inventory
        if kept.users() - {self.container}:
            self.stop()
            raise RuntimeUnavailable(
                "another container took the workspace's copy at the same moment. Try again."
            )

    def _report(self) -> dict[str, Any]:
        return dict(self._inspected)

    def configuration(self) -> RuntimeConfig:
        config = replace(
            _read_configuration(self._report()), guest_forbids_new_privileges=self._traits.is_snap
        )
        if self._needs_no_label:
            config = selinux.accept_no_label(config)
        if not self._traits.is_gvisor:
            return config
        setup = gvisor.setup(self.inner_uid, self.container, self._inspected["State"]["Pid"])
        return replace(config, gvisor=setup)

    def error_output(self) -> str:
        return self._errors.decode(errors="replace")

    def receive(self) -> bytes:
        # The engine interleaves both streams: a type byte, three of padding, a length, the data.
        self._unread += super().receive()
        chunks, at = [], 0
        while at + 8 <= len(self._unread):
            end = at + 8 + int.from_bytes(self._unread[at + 4 : at + 8])
            if end - at > 1 << 26:
                raise SandboxLost("the engine's stream is corrupt")
            if end > len(self._unread):
                break
            if self._unread[at] == _STDERR:
                self._errors = (self._errors + self._unread[at + 8 : end])[-8192:]
            else:
                chunks.append(self._unread[at + 8 : end])
            at = end
        del self._unread[:at]
        return b"".join(chunks)

    def stop(self) -> None:
        self.hang_up()
        if self.inherited:
            return
        # A container outlives a killed engine, and its guest then never sees its input end.
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), open(process, "rb", buffering=0):
                signal_process(process, signal.SIGKILL)
                gone = select.poll()
                gone.register(process, select.POLLIN)
                gone.poll(30_000)
        _remove(self._api, self.container)
        if self._kept:
            self._kept.close()


class PodmanInstance(DockerInstance):
    def __init__(
        self, api: docker.APIClient, name: str, options: dict[str, Any], inner_uid: int, volumes: list[str]
    ) -> None:
        self._name = name
        try:
            podman.translate_request(api, name, options)
            super().__init__(api, name, options, inner_uid, volumes)
        except BaseException:
            podman.remove_volumes(api, name)
            raise

    def _report(self) -> dict[str, Any]:
        return podman.translate_report(self._api, self._inspected)

    def stop(self) -> None:
        super().stop()
        if not self.inherited:
            podman.remove_volumes(self._api, self._name)


class DockerRuntime:
    name = "docker"

    def __init__(self, needs: Needs) -> None:
        self._api = engine.connect(needs.roots[0])
        self._needs = needs
        try:
            with _engine_call("describe itself"):
                self._is_podman = podman.is_podman(self._api)
                oci_runtime = needs.policy.sandbox.oci_runtime
                # Podman takes long over this, as it asks the package manager.
                info = {} if self._is_podman and not oci_runtime else self._api.info()
            self._traits = EngineTraits.read(info, oci_runtime)
            self.copy_reason = self._traits.copy_reason or sharing.reason_to_copy(needs.roots)
            self.is_remote = self.copy_reason is not None
            wants_image = self.is_remote or needs.image
            self.uses_host_programs = not wants_image and host_image.is_possible(self._api)
            with _engine_call("provide the image"):
                if self.uses_host_programs:
                    self._image = ChosenImage.of(host_image.ensure(self._api))
                else:
                    self._image = choose_image(self._api, needs, self._traits)
        except BaseException:
            self.close()
            raise
        self.system_id = host_system.system_id() if self.uses_host_programs else self._image.id
        self.image_environment = self._image.variables

    def _is_rootless(self) -> bool:
        """A rootless engine maps its own user to the container's root."""
        if self._is_podman and podman.is_users_own():
            return True
        path = engine.socket_path()
        if path not in _rootless_engines:
            options = () if os.stat(path).st_uid == 0 else self._api.info().get("SecurityOptions") or ()
            _rootless_engines[path] = any("rootless" in option for option in options)
        return _rootless_engines[path]

    def system_mounts(self, name: str, uid: int, resources: Resources) -> list[Mount]:
        if self.uses_host_programs:
            return host_system.mounts()
        return volumes_for(self._needs.roots) if self.is_remote else []

    def _user(self, spec: SandboxSpec) -> tuple[int, int]:
        if self.is_remote:
            return _NOBODY, _NOBODY
        return (0, 0) if self._is_rootless() else (spec.uid, spec.gid)

    def start(self, spec: SandboxSpec, command: list[str]) -> DockerInstance:
        with _engine_call("start the sandbox"), ExitStack() as stack:
            uid, gid = self._user(spec)
            options = container_options(spec, f"{uid}:{gid}")
            options |= {"Image": self._image.id, "Entrypoint": [self._image.python, *command[1:]], "Cmd": []}
            self._traits.adapt_request(options, uid, gid)
            if selinux.mode() and not self.is_remote:
                options["HostConfig"]["SecurityOpt"].append(selinux.NO_LABEL)
            if self.is_remote:
                # No /etc/hosts can be mounted, so the engine writes one. The network mode stays `none`.
                names = {"sandbox": "127.0.0.1", **self._needs.host_names}
                options["NetworkDisabled"] = False
                options["HostConfig"]["ExtraHosts"] = [f"{name}:{address}" for name, address in names.items()]
                # The guest answers lookups.
                options["HostConfig"]["Dns"] = ["127.0.0.1"]
            volumes = [mount.target for mount in spec.mounts if not mount.source]
            kind = PodmanInstance if self._is_podman else DockerInstance
            mounts, workspace = options["HostConfig"]["Mounts"], self._needs.roots[0]
            if kept := kept_copies.KeptCopy.take(self._api, workspace, mounts) if self.is_remote else None:
                stack.callback(kept.close)
            instance = kind(self._api, spec.name, options, uid, volumes)
            instance.note_traits(self._traits)
            if kept:
                instance.use(kept)
            stack.pop_all()
            return instance

    def clean_up(self, name: str) -> None:
        _remove(self._api, name)
        if self._is_podman:
            podman.remove_volumes(self._api, name)

    def close(self) -> None:
        if over_tls := self._api.adapters.get("https://"):
            close_connections(over_tls.poolmanager)  # type: ignore[attr-defined]
        self._api.close()
