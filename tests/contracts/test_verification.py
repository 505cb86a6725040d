"""A real sandbox, weakened in one way at a time. Nothing but verification runs in it."""

import io
import os
import re
import socket
import subprocess
import tarfile
from contextlib import closing
from dataclasses import replace

import pytest
from docker import APIClient

import executor
from executor.guest import files
from executor.model.spec import SandboxSpec
from executor.runtimes import bubblewrap, docker, engine
from executor.runtimes.images import default_tag
from executor.runtimes.verification import verifier
from executor.shell.running import RunningSandbox
from tests.support import guest_of, ok

FROM_GUEST = '[sandbox]\nobserver = "guest"'


def host(**settings):
    return lambda options, folder: options["HostConfig"].update(settings)


def bind(source, target, read_only=False):
    def weaken(options, folder):
        mounts = [mount for mount in options["HostConfig"]["Mounts"] if mount["Target"] != target]
        added = {"Type": "bind", "Source": str(folder / source), "Target": target, "ReadOnly": read_only}
        options["HostConfig"]["Mounts"] = [*mounts, added]

    return weaken


def change_mount(ending, **changes):
    def weaken(options, folder):
        mount = next(mount for mount in options["HostConfig"]["Mounts"] if mount["Target"].endswith(ending))
        mount.update(
            {key: str(folder / value) if key == "Source" else value for key, value in changes.items()}
        )

    return weaken


def host_network(options, folder):
    options.update(NetworkDisabled=False, Hostname="")
    options["HostConfig"]["NetworkMode"] = "host"


def host_uts(options, folder):
    options["Hostname"] = ""
    options["HostConfig"]["UTSMode"] = "host"


def drop_cover(options, folder):
    mounts = options["HostConfig"]["Mounts"]
    mounts[:] = [mount for mount in mounts if not mount["Target"].endswith("/.env")]


ALLOW_ALL = 'seccomp={"defaultAction": "SCMP_ACT_ALLOW"}'
DEVICE = {"PathOnHost": "/dev/null", "PathInContainer": "/dev/extra", "CgroupPermissions": "r"}

# Name -> (the weakening, each "view/check" that must catch it).
DOCKER = {
    "host network": (
        host_network,
        "configuration/network kernel/namespaces probe/host loopback probe/host socket",
    ),
    "one capability": (host(CapAdd=["NET_RAW"]), "configuration/capabilities kernel/capabilities"),
    "default capabilities": (host(CapDrop=[]), "configuration/capabilities kernel/capabilities"),
    "seccomp off": (
        host(SecurityOpt=["no-new-privileges", "seccomp=unconfined"]),
        "configuration/seccomp kernel/seccomp",
    ),
    "seccomp replaced": (host(SecurityOpt=["no-new-privileges", ALLOW_ALL]), "configuration/seccomp"),
    "new privileges": (host(SecurityOpt=[]), "configuration/no-new-privileges kernel/no-new-privileges"),
    "shared pid": (host(PidMode="host"), "configuration/namespaces kernel/namespaces kernel/processes"),
    "shared ipc": (host(IpcMode="host", ShmSize=0), "configuration/namespaces kernel/namespaces"),
    "shared uts": (host_uts, "configuration/namespaces kernel/namespaces"),
    "engine socket": (bind("dummy.sock", "/run/docker.sock"), "configuration/mounts kernel/mounts"),
    "writable root": (host(ReadonlyRootfs=False), "configuration/read-only root kernel/read-only root"),
    "extra mount": (bind("private", "/mnt", read_only=True), "configuration/mounts kernel/mounts"),
    "mount under /dev": (bind("private", "/dev/shm"), "configuration/mounts kernel/mounts"),
    "extra tmpfs": (
        lambda options, folder: options["HostConfig"]["Tmpfs"].update({"/usr/local": ""}),
        "configuration/other settings kernel/mounts",
    ),
    "writable passwd": (change_mount("/etc/passwd", ReadOnly=False), "configuration/mounts kernel/mounts"),
    "another home": (change_mount("/home/sandbox", Source="private"), "configuration/mounts"),
    "secret uncovered": (drop_cover, "configuration/mounts kernel/mounts"),
    "leaked variable": (lambda options, folder: options["Env"].append("LEAK=1"), "kernel/environment"),
    "host variables": (
        lambda options, folder: options["Env"].append(f"EXECUTOR_CANARY={os.environ['EXECUTOR_CANARY']}"),
        "kernel/environment probe/host variable",
    ),
    "another user": (lambda options, folder: options.update(User="4321"), "configuration/user"),
    "device": (host(Devices=[DEVICE]), "configuration/other settings kernel/devices"),
    "extra group": (host(GroupAdd=["6"]), "configuration/other settings"),
    "unmasked /proc": (host(MaskedPaths=[], ReadonlyPaths=[]), "configuration/other settings"),
    "output logged": (host(LogConfig={"Type": "json-file"}), "configuration/other settings"),
    "no removal": (host(AutoRemove=False), "configuration/other settings"),
}


def without(*words):
    def weaken(arguments, folder):
        at = next(n for n in range(len(arguments)) if tuple(arguments[n : n + len(words)]) == words)
        return arguments[:at] + arguments[at + len(words) :]

    return weaken


def plus(*words):
    def weaken(arguments, folder):
        at = arguments.index("--remount-ro")
        return [
            *arguments[:at],
            *(word.format(folder, os.environ["EXECUTOR_HOME"]) for word in words),
            *arguments[at:],
        ]

    return weaken


BUBBLEWRAP = {
    "host network": (
        without("--unshare-net"),
        "configuration/network kernel/namespaces probe/host loopback probe/host socket",
    ),
    "shared ipc": (without("--unshare-ipc"), "configuration/namespaces kernel/namespaces"),
    "guest is not PID 1": (without("--as-pid-1"), "configuration/other settings kernel/processes"),
    "one capability": (plus("--cap-add", "CAP_NET_RAW"), "configuration/capabilities kernel/capabilities"),
    "writable root": (without("--remount-ro", "/"), "kernel/read-only root probe/root write"),
    "host variables": (without("--clearenv"), "kernel/environment probe/host variable"),
    "leaked variable": (plus("--setenv", "LEAK", "1"), "kernel/environment"),
    "engine socket": (
        plus("--bind", "{}/dummy.sock", "/run/docker.sock"),
        "configuration/mounts kernel/mounts",
    ),
    "state folder": (plus("--ro-bind", "{1}", "{1}"), "kernel/mounts"),
    "mount over a mount": (
        plus("--bind", "{}/private", "/home/sandbox"),
        "configuration/mounts kernel/mounts",
    ),
    "device": (plus("--dev-bind", "/dev/null", "/dev/extra"), "kernel/devices kernel/mounts"),
}


@pytest.fixture
def caught(project, outside, policy_file, monkeypatch):
    """Opens a sandbox that must fail, and gives the error. A sandbox that is not sealed takes no command."""
    (project / ".env").write_text("TOKEN=1")
    (outside / "private").mkdir()
    monkeypatch.setattr(
        RunningSandbox, "seal", lambda *_: pytest.fail("a weakened sandbox passed verification")
    )

    def open_weakened(runtime, settings="version = 1", **options):
        with pytest.raises(executor.VerificationError) as failure:
            executor.Sandbox(project, policy_file(settings), runtime, **options)
        assert not failure.value.verification.passed
        return failure.value

    with socket.socket(socket.AF_UNIX) as dummy:
        dummy.bind(str(outside / "dummy.sock"))
        yield open_weakened


def assert_named(error, expected):
    failed = {f"{check.view}/{check.name}" for check in error.verification.failures}
    wanted = re.split(r" (?=\w+/)", expected)
    assert failed >= set(wanted), str(error)
    assert all(name.partition("/")[2] in str(error) for name in wanted)


def weaken_docker(monkeypatch, weaken, folder):
    sound = docker.container_options

    def weakened(spec, user):
        weaken(options := sound(spec, user), folder)
        return options

    monkeypatch.setattr(docker, "container_options", weakened)


@pytest.mark.parametrize("name", DOCKER)
@pytest.mark.parametrize("observer", ["host", "guest"])
def test_a_weakened_container_is_caught_and_named(caught, outside, monkeypatch, name, observer):
    weaken, expected = DOCKER[name]
    weaken_docker(monkeypatch, weaken, outside)
    error = caught("docker", FROM_GUEST if observer == "guest" else "version = 1")
    assert error.verification.observer == observer
    assert_named(error, expected)


@pytest.mark.parametrize("name", BUBBLEWRAP)
def test_a_weakened_bubblewrap_is_caught_and_named(caught, outside, monkeypatch, name):
    weaken, expected = BUBBLEWRAP[name]
    sound = bubblewrap.arguments
    monkeypatch.setattr(bubblewrap, "arguments", lambda *given: weaken(sound(*given), outside))
    error = caught("bubblewrap")
    assert_named(error, expected + " probe/host file" * (name == "state folder"))


def test_a_privileged_container_is_caught(project, outside, monkeypatch):
    """An engine that itself lacks a capability cannot start one, so its report on the created one is judged."""
    reports, sound = [], APIClient.start

    def start(api, container):
        reports.append(docker._read_configuration(api.inspect_container(container)))
        sound(api, container)

    monkeypatch.setattr(APIClient, "start", start)
    weaken_docker(monkeypatch, host(Privileged=True), outside)
    with pytest.raises((executor.VerificationError, executor.RuntimeUnavailable)):
        executor.Sandbox(project, runtime="docker")
    checks = verifier.check_configuration(reports[0], SandboxSpec("", 0, 0, (), {}, None), os.geteuid())
    assert {"privileged", "seccomp"} <= {check.name for check in checks if check.status == "failed"}


def test_the_kernel_catches_what_a_runtime_lies_about(caught, outside, monkeypatch):
    weaken_docker(monkeypatch, DOCKER["another home"][0], outside)
    monkeypatch.setattr(verifier, "check_configuration", lambda *_: [])
    assert_named(caught("docker"), "kernel/mount sources")


@pytest.mark.parametrize(
    ("variable", "file", "expected"),
    [("API_TOKEN=s3cret", None, "kernel/environment"), (None, "opt/app/.env", "image/secret files")],
)
def test_a_secret_baked_into_the_image_is_caught(caught, variable, file, expected):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        entry = tarfile.TarInfo(file or "opt/readme")
        entry.size = len(b"KEY=s3cret")
        tar.addfile(entry, io.BytesIO(b"KEY=s3cret"))
    with closing(engine.connect()) as api:
        container = api.create_container(default_tag(), "true", environment=[variable or "A=1"])["Id"]
        api.put_archive(container, "/", archive.getvalue())
        image = api.commit(container)["Id"]
        api.remove_container(container)
        try:
            error = caught("docker", image=image)
        finally:
            api.remove_image(image)
    assert_named(error, expected)
    assert "s3cret" not in str(error)


@pytest.mark.local
def test_a_check_that_cannot_be_made_fails(caught, runtime, monkeypatch):
    def unreadable(proc):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(verifier.view, "read_all", unreadable)
    assert_named(caught(runtime), "kernel/observation")


def test_a_kernel_that_tells_too_little_is_refused_by_name(caught, monkeypatch):
    """gVisor leaves these lines out of a process's status."""
    sound = verifier.kernel.read_again
    left_out = re.compile(rb"(?m)^(NoNewPrivs|CapAmb|Seccomp_filters):.*\n")
    monkeypatch.setattr(verifier.kernel, "read_again", lambda fd: left_out.sub(b"", sound(fd)))
    assert_named(caught("docker"), "kernel/own account")


def test_a_probe_whose_control_fails_proves_nothing(caught, runtime, monkeypatch):
    sound = verifier.probes._set_up

    def with_broken_control(stack, folder):
        return [probe._replace(control=(b"read", b"/no/such/file")) for probe in sound(stack, folder)]

    monkeypatch.setattr(verifier.probes, "_set_up", with_broken_control)
    assert_named(caught(runtime), "probe/host loopback probe/host file probe/host variable probe/root write")


def enter(pid, namespace, *command):
    """Run a command in one of the sandbox's namespaces, as only root can. The tests' engine lends that."""
    # The virtual machine's user has sudo.
    sudo = ["sudo"] if os.environ.get("EXECUTOR_TEST_SUDO") else []
    if sudo or os.geteuid() == 0:
        subprocess.run([*sudo, "nsenter", "--target", str(pid), f"--{namespace}", *command], check=True)
        return
    with closing(engine.connect()) as api:
        config = api.create_host_config(
            cap_add=["SYS_ADMIN", "SYS_PTRACE", "NET_ADMIN"],
            security_opt=["seccomp=unconfined"],
            pid_mode="host",
            network_mode="none",
            binds=["/usr:/usr:ro"],
        )
        argv = ["nsenter", "--target", str(pid), f"--{namespace}", *command]
        helper = api.create_container(default_tag(), argv, host_config=config)["Id"]
        try:
            api.start(helper)
            assert api.wait(helper)["StatusCode"] == 0, api.logs(helper)
        finally:
            api.remove_container(helper, force=True)


DRIFTS = {
    "interfaces": ("net", "ip", "link", "add", "added0", "type", "veth", "peer", "name", "added1"),
    "mounts": (
        "mount",
        "python3",
        "-c",
        "import ctypes; assert not ctypes.CDLL(None).mount(b'x', b'/usr/share', b'tmpfs', 0, 0)",
    ),
    "read-only root": (
        "mount",
        "python3",
        "-c",
        "import ctypes; assert not ctypes.CDLL(None).mount(0, b'/', 0, 4128, 0)",
    ),
}


@pytest.mark.linux_inside
@pytest.mark.parametrize("name", DRIFTS)
@pytest.mark.parametrize("settings", [pytest.param("version = 1", marks=pytest.mark.local), FROM_GUEST])
def test_drift_after_the_start_is_caught_before_the_next_command(open_box, project, name, settings):
    box = open_box(settings=settings)
    ok(box, "kept=1")
    enter(guest_of(box), *DRIFTS[name])
    result = box.run("touch ran")
    assert (result.outcome, result.verified, result.contained) == ("denied", False, False)
    assert f"{name} (kernel)" in result.reason
    assert not (project / "ran").exists()
    assert ok(box, "echo $kept") == "1\n"


def test_where_the_host_cannot_see_the_kernel_the_guest_observes(project, monkeypatch):
    """As on Docker Desktop, the engine's process numbers mean nothing here."""
    sound = files.read_or_empty
    monkeypatch.setattr(
        files, "read_or_empty", lambda path, *rest: b"" if path.endswith("/cgroup") else sound(path, *rest)
    )
    (project / "a").write_text("1")
    with executor.Sandbox(project, runtime="docker") as box:
        result = box.run("rm a; sleep 60 &")
        assert (result.contained, result.to_dict()["observer"]) == (True, "guest")
        box.undo(result.id)
        assert ok(box, "cat a") == "1"


def test_only_resource_limits_may_go_unenforced(project, outside, monkeypatch):
    with executor.Sandbox(project, runtime="docker") as box:
        assert {check.status for check in box.verify().checks} == {"passed"}
    weaken_docker(monkeypatch, host(Memory=0, MemorySwap=0, PidsLimit=0, CpuQuota=0), outside)
    with executor.Sandbox(project, runtime="docker") as box:
        verification = box.verify()
    assert verification.passed
    unenforced = {check.name for check in verification.checks if check.status == "not_enforced"}
    assert unenforced == {"memory limit", "process limit", "CPU limit"}
    assert not replace(verification, checks=()).passed
