"""`executor doctor`: what is wrong with this machine, and how to mend it. It starts a real sandbox on each runtime."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from typing import NamedTuple

import click

import executor
from executor import ExecutorError, VerificationError
from executor.cli.options import RUNTIME_CHOICES, json_option, open_sandbox, print_json
from executor.guest import files
from executor.model.text import printable
from executor.model.verification import Status
from executor.util.paths import state_home
from executor.util.programs import host_program
from executor.util.system import IS_LINUX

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


class _Level(StrEnum):
    OK = "ok"
    NOTE = "note"
    WARNING = "warning"
    PROBLEM = "problem"


_COLOURS = {_Level.OK: "green", _Level.NOTE: None, _Level.WARNING: "yellow", _Level.PROBLEM: "red"}


class _Diagnosis(NamedTuple):
    level: _Level
    subject: str
    observed: str
    fix: str = ""


class _TrialSetup(NamedTuple):
    policy: str
    image: str | None


@contextmanager
def _scratch_sandbox(runtime: str, setup: _TrialSetup) -> Iterator["executor.Sandbox"]:
    with (
        tempfile.TemporaryDirectory() as project,
        tempfile.NamedTemporaryFile("w", encoding="utf-8") as policy,
    ):
        # Read-only, so that the trial leaves no journal behind.
        policy.write(f"extends = {json.dumps(setup.policy, ensure_ascii=False)}\nworkspace.read_only = true")
        policy.flush()
        settings = {"workspace": project, "policy": policy.name, "runtime": runtime, "image": setup.image}
        with open_sandbox(settings) as box:
            yield box


def _trial(runtime: str, setup: _TrialSetup, fix: str) -> Iterator[_Diagnosis]:
    try:
        with _scratch_sandbox(runtime, setup) as box:
            verification, answer = box.verify(), box.run("echo hi")
    except VerificationError as error:
        for check in error.verification.failures:
            mend = "rebuild it: executor image build --rebuild" if check.view == "image" else fix
            yield _Diagnosis(_Level.PROBLEM, runtime, f"{check.name}: {check.observed}", mend)
        return
    except ExecutorError as error:
        yield _Diagnosis(_Level.PROBLEM, runtime, str(error), fix)
        return
    if answer.stdout != "hi\n":
        yield _Diagnosis(_Level.PROBLEM, runtime, f"`echo hi` gave {answer.reason or answer.stderr!r}", fix)
        return
    yield _Diagnosis(
        _Level.OK, runtime, f"a sandbox starts and is verified; the {verification.observer} reads the kernel"
    )
    for check in verification.checks:
        if check.status is Status.NOT_ENFORCED:
            yield _Diagnosis(
                _Level.WARNING, runtime, f"{check.name}: {check.observed}", _LIMIT_FIXES[runtime]
            )


def _lacks_permission(socket_path: str) -> bool:
    try:
        os.stat(socket_path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return not os.access(socket_path, os.W_OK)


def _docker(setup: _TrialSetup) -> Iterator[_Diagnosis]:
    from executor.runtimes import engine

    try:
        if silence := engine.silence():
            refused = _lacks_permission(engine.socket_path())
            fix = "join the docker group" if refused else "start Docker, if you want it"
            yield _Diagnosis(_Level.NOTE, "docker", silence, fix)
            return
        from executor.runtimes.images import default_tag

        with closing(engine.connect()) as api:
            built = bool(setup.image or api.images(default_tag(), quiet=True))
    except ExecutorError as error:
        yield _Diagnosis(
            _Level.PROBLEM, "docker", str(error), "correct or unset DOCKER_HOST, or pass --runtime bubblewrap"
        )
        return
    if built:
        yield from _trial(
            "docker", setup, "check the engine's daemon.json for settings that loosen every container"
        )
    else:
        yield _Diagnosis(
            _Level.WARNING,
            "docker",
            "the engine answers, and the image is not built yet",
            "executor image build",
        )


def _bubblewrap(setup: _TrialSetup) -> Iterator[_Diagnosis]:
    if not IS_LINUX:
        yield _Diagnosis(_Level.NOTE, "bubblewrap", "runs only on Linux")
        return
    if host_program("bwrap", None) is None:
        yield _Diagnosis(_Level.NOTE, "bubblewrap", "not installed", "install the package `bubblewrap`")
        return
    ways_out = [
        fix
        for setting, (forbidding, fix) in _NAMESPACE_SWITCHES.items()
        if files.read_or_empty(f"/proc/sys/{setting}").strip() == forbidding
    ]
    yield from _trial(
        "bubblewrap", setup, "; ".join(ways_out) or "allow user namespaces for this user, or use Docker"
    )


def _kubernetes(setup: _TrialSetup) -> Iterator[_Diagnosis]:
    yield from _trial(
        "kubernetes",
        setup,
        "check KUBECONFIG, --image and the policy's [kubernetes] table. "
        "deploy/kubernetes/rbac.yaml makes a namespace and a role that fit.",
    )


def _storage() -> Iterator[_Diagnosis]:
    home = state_home()
    try:
        os.makedirs(home, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        yield _Diagnosis(
            _Level.PROBLEM,
            "state",
            f"{home}: {error.strerror}",
            "set EXECUTOR_HOME to a folder you can write",
        )
        return
    free = shutil.disk_usage(home).free
    if free < _LOW_DISK_BYTES:
        yield _Diagnosis(
            _Level.WARNING, "state", f"{home} has {free >> 20} MiB free", "free space, or executor log prune"
        )
    elif hasattr(os, "ST_NOEXEC") and os.statvfs(home).f_flag & os.ST_NOEXEC:
        observed = f"{home} is mounted noexec, so nothing can run from the sandbox's /tmp or venv"
        yield _Diagnosis(
            _Level.WARNING, "state", observed, "set EXECUTOR_HOME to a folder on another file system"
        )
    else:
        yield _Diagnosis(_Level.OK, "state", f"{home}, {free >> 30} GiB free")
    watches = files.read_or_empty("/proc/sys/fs/inotify/max_user_watches").strip()
    if watches.isdigit() and int(watches) < _FEW_WATCHES:
        observed = f"{int(watches):,} inotify watches: a larger workspace is scanned for each command, which is slower"
        yield _Diagnosis(_Level.NOTE, "journal", observed, "sysctl fs.inotify.max_user_watches=1048576")


def _diagnose(runtime: str = "auto", policy: str = "default", image: str | None = None) -> list[_Diagnosis]:
    """`auto` tries the runtimes that it chooses between. No cluster is contacted unless it is asked for."""
    from executor.policy.load import load_policy

    # The trial's project is elsewhere, but a sandbox may have had this folder, and written the policy.
    loaded = load_policy(policy, os.getcwd())
    setup = _TrialSetup(loaded.name, image or loaded.sandbox.image)
    if runtime == "auto" and (setup.image or loaded.sandbox.oci_runtime):
        runtime = "docker"
    if runtime != "auto":
        examine = {"bubblewrap": _bubblewrap, "docker": _docker, "kubernetes": _kubernetes}[runtime]
        found = (
            each._replace(level=_Level.PROBLEM) if each.level is _Level.NOTE else each
            for each in examine(setup)
        )
        return [*_storage(), *found]

    docker, bubblewrap = list(_docker(setup)), list(_bubblewrap(setup))
    has_engine = docker[0].level is not _Level.NOTE
    if has_engine:
        # It is only the fall-back here.
        bubblewrap = [
            finding._replace(level=_Level.NOTE) if finding.level is not _Level.OK else finding
            for finding in bubblewrap
        ]
    findings = [*_storage(), *docker, *bubblewrap]
    if not has_engine and all(finding.level is _Level.NOTE for finding in bubblewrap):
        findings.append(
            _Diagnosis(_Level.PROBLEM, "runtime", "there is none", "install bubblewrap, or start Docker")
        )
    return findings


@click.command("doctor")
@click.option("--strict", is_flag=True, help="Fail on warnings too, such as a limit that is not enforced.")
@click.option(
    "--runtime",
    type=click.Choice(RUNTIME_CHOICES, case_sensitive=False),
    default="auto",
    help="Try only this one. The default is docker and bubblewrap.",
)
@click.option("--policy", default="default", metavar="P", help="Try a sandbox with this policy's settings.")
@click.option("--image", metavar="IMAGE", help="Try this image.")
@json_option
def doctor_command(strict: bool, runtime: str, policy: str, image: str | None, as_json: bool) -> int:
    """Try each runtime on a scratch project. Exits with 1 if a sandbox cannot be had."""
    findings = _diagnose(runtime, policy, image)
    failing = {_Level.PROBLEM, _Level.WARNING} if strict else {_Level.PROBLEM}
    healthy = not any(finding.level in failing for finding in findings)
    if as_json:
        print_json({"healthy": healthy, "findings": [finding._asdict() for finding in findings]})
        return int(not healthy)
    for level, subject, observed, fix in findings:
        click.echo(f"{click.style(f'{level:<8}', fg=_COLOURS[level])} {subject}: {printable(observed)}")
        if fix:
            click.echo(f"{'':<8} To mend it: {fix}")
    return int(not healthy)
