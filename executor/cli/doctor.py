"""`executor doctor`: what is wrong with this machine, and how to mend it. It starts a real sandbox on each runtime."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from typing import NamedTuple

import click

import executor
from executor import ExecutorError, VerificationError
from executor.cli import doctor_advice as advice
from executor.cli.console import showing_progress
from executor.cli.options import RUNTIME_CHOICES, json_option, open_sandbox, print_json
from executor.guest import files
from executor.model.text import printable
from executor.model.verification import Check, Status
from executor.util.paths import state_home
from executor.util.programs import host_program
from executor.util.system import IS_LINUX
from executor.workspace.scratch import remove_tree

_LOW_DISK_BYTES = 1 << 30
_FEW_WATCHES = 100_000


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
    oci_runtime: str | None
    # The policy's [kubernetes] table.
    cluster: str
    is_full: bool


class _Subject(NamedTuple):
    """A runtime to try, and the steps that help when it fails a check or does not start."""

    name: str
    runtime: str
    for_check: Callable[[Check], str]
    for_error: Callable[[ExecutorError], str]


def _toml(key: str, value: object) -> str:
    """Lines with dotted keys. A plain value or a list of them is written as in JSON."""
    if isinstance(value, dict):
        return "".join(_toml(f"{key}.{json.dumps(name)}", each) for name, each in value.items())
    return "" if value is None else f"{key} = {json.dumps(value, ensure_ascii=False)}\n"


@contextmanager
def _scratch_sandbox(runtime: str, setup: _TrialSetup) -> Iterator["executor.Sandbox"]:
    with (
        tempfile.TemporaryDirectory() as project,
        tempfile.NamedTemporaryFile("w", encoding="utf-8") as policy,
    ):
        # Read-only, so that the trial leaves no journal behind.
        policy.write(_toml("extends", setup.policy) + "workspace.read_only = true")
        policy.flush()
        settings = {"workspace": project, "policy": policy.name, "runtime": runtime, "image": setup.image}
        with open_sandbox(settings) as box:
            yield box


def _warning(subject: _Subject, check: Check) -> _Diagnosis:
    observed = f"{check.name}: {check.observed}"
    return _Diagnosis(_Level.WARNING, subject.name, observed, advice.for_unenforced(check, subject.runtime))


def _quick_trial(subject: _Subject, setup: _TrialSetup) -> Iterator[_Diagnosis]:
    with _scratch_sandbox(subject.runtime, setup) as box:
        verification, answer = box.verify(), box.run("echo hi")
    if answer.stdout != "hi\n":
        observed = f"`echo hi` gave {answer.reason or answer.stderr!r}"
        yield _Diagnosis(_Level.PROBLEM, subject.name, observed, advice.NO_STEP)
        return
    observed = f"a sandbox starts and is verified; the {verification.observer} reads the kernel"
    yield _Diagnosis(_Level.OK, subject.name, observed)
    yield from (_warning(subject, each) for each in verification.checks if each.status is Status.NOT_ENFORCED)


@contextmanager
def _scratch_state() -> Iterator[str]:
    """A folder for the trial, whose journal and evidence go with it."""
    folder, before = tempfile.mkdtemp(prefix="executor-doctor-"), os.environ.get("EXECUTOR_HOME", "")
    os.environ["EXECUTOR_HOME"] = os.path.join(folder, "state")
    try:
        yield folder
    finally:
        os.environ["EXECUTOR_HOME"] = before
        remove_tree(folder)


def _full_trial(subject: _Subject, setup: _TrialSetup) -> Iterator[_Diagnosis]:
    from executor.cli.doctor_checks import run_checks

    # Of the user's policy only what starts the sandbox counts, since its gate may hold what is tried here.
    policy = _toml("extends", "default") + _toml("sandbox.oci_runtime", setup.oci_runtime) + setup.cluster
    with _scratch_state() as folder, showing_progress() as progress:
        progress(f"Trying {subject.name}")
        for check in run_checks(folder, policy, {"runtime": subject.runtime, "image": setup.image}):
            if check.status is Status.NOT_ENFORCED:
                yield _warning(subject, check)
            else:
                level = _Level.OK if check.status is Status.PASSED else _Level.PROBLEM
                yield _Diagnosis(level, subject.name, f"{check.name}: {check.observed}")


def _trial(subject: _Subject, setup: _TrialSetup) -> Iterator[_Diagnosis]:
    try:
        yield from (_full_trial if setup.is_full else _quick_trial)(subject, setup)
    except VerificationError as error:
        for check in error.verification.failures:
            observed = f"{check.name}: {check.observed}"
            yield _Diagnosis(_Level.PROBLEM, subject.name, observed, subject.for_check(check))
    except ExecutorError as error:
        yield _Diagnosis(_Level.PROBLEM, subject.name, str(error), subject.for_error(error))


def _docker(setup: _TrialSetup) -> Iterator[_Diagnosis]:
    from executor.runtimes import engine

    try:
        if silence := engine.silence():
            yield _Diagnosis(_Level.NOTE, "docker", silence, advice.for_silent_engine())
            return
        from executor.runtimes import gvisor, host_image, podman, sharing
        from executor.runtimes.engine_traits import EngineTraits
        from executor.runtimes.images import default_tag

        with closing(engine.connect()) as api:
            is_podman = podman.is_podman(api)
            # Podman lists runtimes that are not installed.
            info = {} if is_podman else api.info()
            is_built = bool(setup.image or api.images(default_tag(), quiet=True))
            can_do_without = host_image.is_possible(api)
        copy_reason = EngineTraits.read(info, None).copy_reason or sharing.reason_to_copy()
    except (ExecutorError, OSError) as error:
        yield _Diagnosis(
            _Level.PROBLEM, "docker", str(error), "correct or unset DOCKER_HOST, or pass --runtime bubblewrap"
        )
        return
    subject = _Subject(
        "podman" if is_podman else "docker",
        "docker",
        lambda check: advice.for_failed_check(check, is_podman, setup.image),
        # The engine's own words name the cause.
        lambda error: "",
    )

    def trial(subject: _Subject, setup: _TrialSetup) -> Iterator[_Diagnosis]:
        """It builds no image, which would take minutes and a network."""
        if is_built or (can_do_without and not copy_reason and not gvisor.is_named(setup.oci_runtime)):
            yield from _trial(subject, setup)
        else:
            observed = "the engine answers, and the image is not built yet"
            yield _Diagnosis(_Level.WARNING, subject.name, observed, "executor image build")

    yield from trial(subject, setup)
    if copy_reason:
        observed = f"the sandbox gets a copy of the workspace, since {copy_reason}"
        yield _Diagnosis(_Level.OK, subject.name, observed)
    runsc = min(filter(gvisor.is_named, info.get("Runtimes") or ()), default=None)
    if setup.is_full and runsc and not setup.oci_runtime:
        yield from _as_notes(trial(subject._replace(name="gvisor"), setup._replace(oci_runtime=runsc)), setup)


def _as_notes(findings: Iterable[_Diagnosis], setup: _TrialSetup) -> list[_Diagnosis]:
    """For a runtime that is not the one in use. Where it does not even start, nothing is wrong."""
    found = list(findings)
    if setup.is_full and found[0].level is _Level.OK:
        return found
    return [each if each.level is _Level.OK else each._replace(level=_Level.NOTE) for each in found]


def _bubblewrap(setup: _TrialSetup) -> Iterator[_Diagnosis]:
    if not IS_LINUX:
        yield _Diagnosis(_Level.NOTE, "bubblewrap", "runs only on Linux")
    elif (bwrap := host_program("bwrap", os.getcwd())) is None:
        yield _Diagnosis(_Level.NOTE, "bubblewrap", "not installed", "install the package `bubblewrap`")
    else:
        subject = _Subject(
            "bubblewrap", "bubblewrap", lambda _: advice.NO_STEP, lambda _: advice.for_bubblewrap(bwrap)
        )
        yield from _trial(subject, setup)


def _kubernetes(setup: _TrialSetup) -> Iterator[_Diagnosis]:
    def for_error(error: ExecutorError) -> str:
        return advice.for_cluster(str(error))

    yield from _trial(_Subject("kubernetes", "kubernetes", advice.for_failed_pod_check, for_error), setup)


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
        yield _Diagnosis(_Level.NOTE, "journal", observed, "sudo sysctl fs.inotify.max_user_watches=1048576")


def _set_up(policy: str, image: str | None, is_full: bool) -> _TrialSetup:
    from executor.policy.load import load_policy

    # The trial's project is elsewhere, but a sandbox may have had this folder, and written the policy.
    loaded = load_policy(policy, os.getcwd())
    cluster = _toml("kubernetes", loaded.kubernetes.model_dump(exclude_defaults=True))
    return _TrialSetup(
        loaded.name, image or loaded.sandbox.image, loaded.sandbox.oci_runtime, cluster, is_full
    )


def _diagnose(runtime: str, setup: _TrialSetup) -> list[_Diagnosis]:
    """`auto` tries the runtimes that it chooses between. No cluster is contacted unless it is asked for."""
    if runtime == "auto" and (setup.image or setup.oci_runtime):
        runtime = "docker"
    if runtime != "auto":
        examine = {"bubblewrap": _bubblewrap, "docker": _docker, "kubernetes": _kubernetes}[runtime]
        found = (
            each._replace(level=_Level.PROBLEM)
            if (each.level, each.subject) == (_Level.NOTE, runtime)
            else each
            for each in examine(setup)
        )
        return [*_storage(), *found]

    docker, bubblewrap = list(_docker(setup)), list(_bubblewrap(setup))
    has_engine = docker[0].level is not _Level.NOTE
    if has_engine:
        bubblewrap = _as_notes(bubblewrap, setup)
    findings = [*_storage(), *docker, *bubblewrap]
    if not has_engine and all(finding.level is _Level.NOTE for finding in bubblewrap):
        findings.append(
            _Diagnosis(_Level.PROBLEM, "runtime", "there is none", "install bubblewrap, or start Docker")
        )
    return findings


def _for_a_stranger(finding: _Diagnosis, anonymous: Callable[[str], str]) -> _Diagnosis:
    if finding.level is _Level.OK and finding.subject != "state":
        # These are the doctor's own words.
        return finding
    return finding._replace(observed=anonymous(finding.observed), fix=anonymous(finding.fix))


@click.command("doctor")
@click.option(
    "--full", is_flag=True, help="Try each main promise for real, and print a report that you can send."
)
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
def doctor_command(
    full: bool, strict: bool, runtime: str, policy: str, image: str | None, as_json: bool
) -> int:
    """Try each runtime on a scratch project. Exits with 1 if a sandbox cannot be had, or a promise does not hold."""
    setup = _set_up(policy, image, full)
    findings, machine = _diagnose(runtime, setup), {}
    if full:
        from executor.cli.doctor_report import Anonymizer, describe_machine

        anonymous = Anonymizer(state_home(), setup.image)
        facts = describe_machine(with_engine=runtime in ("auto", "docker"))
        machine = {name: anonymous(value) for name, value in facts.items()}
        findings = [_for_a_stranger(each, anonymous) for each in findings]
    failing = {_Level.PROBLEM, _Level.WARNING} if strict else {_Level.PROBLEM}
    healthy = not any(finding.level in failing for finding in findings)
    if as_json:
        report = {"healthy": healthy, "findings": [finding._asdict() for finding in findings]}
        print_json({**report, "machine": machine} if full else report)
        return int(not healthy)
    for name, value in machine.items():
        click.echo(f"{name + ':':<18}{printable(value)}")
    if machine:
        click.echo()
    for level, subject, observed, fix in findings:
        click.echo(f"{click.style(f'{level:<8}', fg=_COLOURS[level])} {subject}: {printable(observed)}")
        if fix:
            click.echo(f"{'':<8} To mend it: {fix}")
    return int(not healthy)
