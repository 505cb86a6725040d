"""The one step that helps. Each comes from the machine as it is now, so one that was taken is not given again."""

import grp
import os
import pwd
import re
import shlex
import subprocess
from contextlib import suppress

from executor.guest import files
from executor.model.verification import Check
from executor.runtimes import cgroups, engine, systemd
from executor.util.paths import SYSTEM_PATH
from executor.util.programs import host_program

NO_STEP = "no step is known to help. Please report it, with the output of `executor doctor --full`"

_APPARMOR_SWITCH = "kernel/apparmor_restrict_unprivileged_userns"
# Kernel setting -> the value that allows user namespaces, where it is now 0.
_NAMESPACE_SWITCHES = {"kernel/unprivileged_userns_clone": 1, "user/max_user_namespaces": 15000}
# The first with `--perms`.
_OLDEST_BUBBLEWRAP = (0, 5)
_DELEGATION = "/etc/systemd/system/user@.service.d/executor.conf"
_CONTROLLERS = {"memory limit": "memory", "process limit": "pids", "CPU limit": "cpu"}


def output_of(*command: str) -> str | None:
    """What a program of the system prints, or None if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, env={"PATH": SYSTEM_PATH}, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
        if done.returncode == 0:
            return done.stdout.decode(errors="replace").strip()
    return None


def _kernel_setting(name: str) -> bytes:
    return files.read_or_empty(f"/proc/sys/{name}").strip()


def in_container() -> bool:
    return os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv")


def _apparmor_profile_of(bwrap: str) -> str:
    """Only root can list the profiles. But bwrap reads its arguments first, and can be looked at meanwhile."""
    with subprocess.Popen(
        [bwrap, "--args", "0"], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as waiting:
        return files.read_or_empty(f"/proc/{waiting.pid}/attr/current").decode().strip()


def _apparmor_step(bwrap: str) -> str:
    if (profile := _apparmor_profile_of(bwrap)) != "unconfined":
        return f"bwrap runs under the AppArmor profile {profile}, which denies it something: sudo journalctl -kg DENIED"
    text = f'abi <abi/4.0>, profile bwrap "{os.path.realpath(bwrap)}" flags=(unconfined) {{ userns, }}'
    path = "/etc/apparmor.d/executor-bwrap"
    return (
        "AppArmor gives user namespaces only to programs with a profile. Give bwrap one: "
        f"echo {shlex.quote(text)} | sudo tee {path} && sudo apparmor_parser -r {path}"
    )


def for_bubblewrap(bwrap: str) -> str:
    version = tuple(map(int, re.findall(r"\d+", output_of(bwrap, "--version") or "")))
    if version and version < _OLDEST_BUBBLEWRAP:
        return "install bubblewrap 0.5 or newer"
    if output_of(bwrap, "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true") is not None:
        return NO_STEP
    if in_container():
        return "this container forbids new namespaces, and no step inside it helps. Give it a Docker engine's socket"
    for name, value in _NAMESPACE_SWITCHES.items():
        if _kernel_setting(name) == b"0":
            return f"user namespaces are turned off: sudo sysctl {name.replace('/', '.')}={value}"
    if _kernel_setting(_APPARMOR_SWITCH) == b"1":
        return _apparmor_step(bwrap)
    return "something on this machine forbids bwrap its namespaces. Use Docker"


def _lacks_permission(socket_path: str) -> bool:
    try:
        os.stat(socket_path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return not os.access(socket_path, os.W_OK)


def _group_step(socket_path: str) -> str:
    try:
        group, user = grp.getgrgid(os.stat(socket_path).st_gid), pwd.getpwuid(os.geteuid()).pw_name
    except (OSError, KeyError):
        return "get permission to use that socket"
    if group.gr_gid == 0 or group.gr_gid in os.getgroups():
        return "only the socket's owner may use it. Start a rootless engine of your own"
    if user in group.gr_mem:
        return f"you have joined the group {group.gr_name}, and this login is older. Log out, and in again"
    return f"sudo usermod -aG {group.gr_name} $USER, then log in again"


def for_silent_engine() -> str:
    if _lacks_permission(path := engine.socket_path()):
        return _group_step(path)
    for name in ("docker.sock", "podman/podman.sock"):
        if (own := f"/run/user/{os.geteuid()}/{name}") != path and os.path.exists(own):
            return f"to use your rootless engine: export DOCKER_HOST=unix://{own}"
    if host_program("podman", None) and not host_program("dockerd", None) and systemd.has_manager():
        return "to use Podman: systemctl --user enable --now podman.socket"
    return "start Docker, if you want it"


def for_failed_check(check: Check, is_podman: bool, image: str | None) -> str:
    """For a container that an engine started."""
    if check.view == "image" or check.observed.startswith("the image sets"):
        return "take the secret out of the image" if image else "executor image build --rebuild"
    if check.view not in ("configuration", "kernel"):
        return NO_STEP
    settings = "Podman's containers.conf and mounts.conf" if is_podman else "the engine's daemon.json"
    return f"if a setting in {settings} does this to every container, remove it. Otherwise {NO_STEP}"


def for_failed_pod_check(check: Check) -> str:
    if check.view == "configuration":
        return "admission changes the pod. Turn off sidecar injection and the like for its namespace"
    return "take the secret out of the image" if check.view == "image" else NO_STEP


def for_cluster(error: str) -> str:
    if "NET_ADMIN" in error:
        # The error gives the step.
        return ""
    if "autogke-" in error:
        return "GKE Autopilot forbids what a sandbox needs, and no step helps there. Use a Standard cluster"
    return (
        "check KUBECONFIG, --image and the policy's [kubernetes] table. "
        "deploy/kubernetes/rbac.yaml makes a namespace and a role that fit."
    )


def _delegation_step(controller: str) -> str:
    """A user's systemd learns of its controllers only when it starts."""
    if os.path.exists(_DELEGATION):
        is_pending = os.stat(_DELEGATION).st_mtime > systemd.manager_started()
        return f"{_DELEGATION} takes effect when you reboot" if is_pending else NO_STEP
    if controller not in cgroups.undelegated():
        return NO_STEP
    return (
        f"systemd keeps the {controller} controller from users. Reboot after: "
        f"sudo mkdir -p {os.path.dirname(_DELEGATION)} && "
        f"printf '[Service]\\nDelegate=cpu memory pids\\n' | sudo tee {_DELEGATION}"
    )


def _for_users_limit(check: Check) -> str:
    """For a limit that must come from this user's own cgroups: on bubblewrap, or on a rootless engine."""
    controller = _CONTROLLERS[check.name]
    if in_container():
        return "no step inside this container helps. Set the limit on the container itself"
    if not cgroups.is_version_2():
        return "only root can set limits with cgroup v1. Boot with systemd.unified_cgroup_hierarchy=1"
    if controller not in cgroups.of_the_kernel():
        return f"the kernel has its {controller} controller turned off. Boot with cgroup_enable={controller}"
    if not systemd.is_running():
        return "limits come from systemd, which does not run here. On WSL, set systemd=true in /etc/wsl.conf"
    if not systemd.has_manager():
        return (
            "no systemd runs for this user, as after `su` or in a cron job: sudo loginctl enable-linger $USER"
        )
    return _delegation_step(controller)


def for_unenforced(check: Check, runtime: str) -> str:
    if check.name not in _CONTROLLERS:
        return "only a kernel with Landlock helps: Linux 5.19 or newer, with `landlock` among its security modules"
    if runtime == "kubernetes":
        return "have the kubelet enforce limits: see its cpuCFSQuota and podPidsLimit"
    if runtime == "bubblewrap":
        return _for_users_limit(check)
    from executor.runtimes import podman

    if podman.is_users_own():
        return _for_users_limit(check)
    return f"the engine's kernel lacks the {_CONTROLLERS[check.name]} cgroup controller: see `docker info`"
