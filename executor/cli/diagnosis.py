"""Examining the machine, by starting a real sandbox on each runtime that is there."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from executor.guest import files
from executor.model.errors import ExecutorError
from executor.model.verification import Status, VerificationError
from executor.policy.load import load_policy
from executor.policy.schema import Policy
from executor.runtimes import engine
from executor.shell.sandbox import Sandbox
from executor.util.paths import state_home
from executor.util.programs import host_program

_LOW_DISK_BYTES = 1 << 30
_FEW_WATCHES = 100_000
# Kernel setting -> the value that forbids user namespaces, and the way out.
_NAMESPACE_SWITCHES = {
    "kernel/apparmor_restrict_unprivileged_userns": (
        b"1",
        "give bwrap an AppArmor profile that allows `userns`",
    ),
    "kernel/unprivileged_userns_clone": (b"0", "sysctl kernel.unprivileged_userns_clone=1"),
    "user/max_user_namespaces": (b"0", "sysctl user.max_user_namespaces=15000"),
}
_LIMIT_FIXES = {
    "bubblewrap": "use the docker runtime, or start inside a delegated cgroup: systemd-run --user --scope executor ...",
    "docker": "give the engine the cpu, memory and pids cgroup controllers",
    "kubernetes": "have the kubelet enforce limits: see its cpuCFSQuota and podPidsLimit",
}


class Finding(NamedTuple):
    level: str  # "ok", "note", "warning" or "problem"
    subject: str
    observed: str
    fix: str = ""


class _Setup(NamedTuple):
    policy: Policy
    image: str | None


@contextmanager
def _scratch_sandbox(runtime: str, setup: _Setup) -> Iterator[Sandbox]:
    with (
        tempfile.TemporaryDirectory() as project,
        tempfile.NamedTemporaryFile("w", encoding="utf-8") as policy,
    ):
        # Read-only, so that the trial leaves no journal behind.
        policy.write(
            f"extends = {json.dumps(setup.policy.name, ensure_ascii=False)}\nworkspace.read_only = true"
        )
        policy.flush()
        with Sandbox(project, policy.name, runtime, image=setup.image) as box:
            yield box


def _trial(runtime: str, setup: _Setup, fix: str) -> Iterator[Finding]:
    try:
        with _scratch_sandbox(runtime, setup) as box:
            verification, answer = box.verify(), box.run("echo hi")
    except VerificationError as error:
        for check in error.verification.failures:
            mend = "rebuild it: executor image build --rebuild" if check.view == "image" else fix
            yield Finding("problem", runtime, f"{check.name}: {check.observed}", mend)
        return
    except ExecutorError as error:
        yield Finding("problem", runtime, str(error), fix)
        return
    if answer.stdout != "hi\n":
        yield Finding("problem", runtime, f"`echo hi` gave {answer.reason or answer.stderr!r}", fix)
        return
    yield Finding(
        "ok", runtime, f"a sandbox starts and is verified; the {verification.observer} reads the kernel"
    )
    for check in verification.checks:
        if check.status is Status.NOT_ENFORCED:
            yield Finding("warning", runtime, f"{check.name}: {check.observed}", _LIMIT_FIXES[runtime])


def _docker(setup: _Setup) -> Iterator[Finding]:
    try:
        if silence := engine.silence():
            refused = silence.endswith("Permission denied")
            yield Finding(
                "note",
                "docker",
                silence,
                "join the docker group" if refused else "start Docker, if you want it",
            )
            return
        from executor.runtimes.images import default_tag

        with closing(engine.connect()) as api:
            built = bool(setup.image or api.images(default_tag(), quiet=True))
    except ExecutorError as error:
        yield Finding(
            "problem", "docker", str(error), "correct or unset DOCKER_HOST, or pass --runtime bubblewrap"
        )
        return
    if built:
        yield from _trial(
            "docker", setup, "check the engine's daemon.json for settings that loosen every container"
        )
    else:
        yield Finding(
            "warning", "docker", "the engine answers, and the image is not built yet", "executor image build"
        )


def _bubblewrap(setup: _Setup) -> Iterator[Finding]:
    if sys.platform != "linux":
        yield Finding("note", "bubblewrap", "runs only on Linux")
        return
    if host_program("bwrap", None) is None:
        yield Finding("note", "bubblewrap", "not installed", "install the package `bubblewrap`")
        return
    ways_out = [
        fix
        for setting, (forbidding, fix) in _NAMESPACE_SWITCHES.items()
        if files.read_or_empty(f"/proc/sys/{setting}").strip() == forbidding
    ]
    yield from _trial(
        "bubblewrap", setup, "; ".join(ways_out) or "allow user namespaces for this user, or use Docker"
    )


def _kubernetes(setup: _Setup) -> Iterator[Finding]:
    yield from _trial(
        "kubernetes",
        setup,
        "check KUBECONFIG, --image and the policy's [kubernetes] table. "
        "deploy/kubernetes/rbac.yaml makes a namespace and a role that fit.",
    )


def _storage() -> Iterator[Finding]:
    home = state_home()
    try:
        os.makedirs(home, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        yield Finding(
            "problem", "state", f"{home}: {error.strerror}", "set EXECUTOR_HOME to a folder you can write"
        )
        return
    free = shutil.disk_usage(home).free
    if free < _LOW_DISK_BYTES:
        yield Finding(
            "warning", "state", f"{home} has {free >> 20} MiB free", "free space, or executor log prune"
        )
    elif hasattr(os, "ST_NOEXEC") and os.statvfs(home).f_flag & os.ST_NOEXEC:
        observed = f"{home} is mounted noexec, so nothing can run from the sandbox's /tmp or venv"
        yield Finding("warning", "state", observed, "set EXECUTOR_HOME to a folder on another file system")
    else:
        yield Finding("ok", "state", f"{home}, {free >> 30} GiB free")
    watches = files.read_or_empty("/proc/sys/fs/inotify/max_user_watches").strip()
    if watches.isdigit() and int(watches) < _FEW_WATCHES:
        observed = f"{int(watches):,} inotify watches: a larger workspace is scanned for each command, which is slower"
        yield Finding("note", "journal", observed, "sysctl fs.inotify.max_user_watches=1048576")


def diagnose(runtime: str = "auto", policy: str = "default", image: str | None = None) -> list[Finding]:
    """`auto` tries the runtimes that it chooses between. No cluster is contacted unless it is asked for."""
    # The trial's project is elsewhere, but a sandbox may have had this folder, and written the policy.
    loaded = load_policy(policy, os.getcwd())
    setup = _Setup(loaded, image or loaded.sandbox.image)
    if runtime == "auto" and (setup.image or loaded.sandbox.oci_runtime):
        runtime = "docker"
    if runtime != "auto":
        examine = {"bubblewrap": _bubblewrap, "docker": _docker, "kubernetes": _kubernetes}[runtime]
        found = (each._replace(level="problem") if each.level == "note" else each for each in examine(setup))
        return [*_storage(), *found]

    docker, bubblewrap = list(_docker(setup)), list(_bubblewrap(setup))
    has_engine = docker[0].level != "note"
    if has_engine:
        # It is only the fall-back here.
        bubblewrap = [
            finding._replace(level="note") if finding.level != "ok" else finding for finding in bubblewrap
        ]
    findings = [*_storage(), *docker, *bubblewrap]
    if not has_engine and all(finding.level == "note" for finding in bubblewrap):
        findings.append(Finding("problem", "runtime", "there is none", "install bubblewrap, or start Docker"))
    return findings
