"""Engines that are not set up as most are."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from docker import APIClient

import executor
from executor.runtimes import docker
from executor.runtimes.engine_traits import EngineTraits
from executor.runtimes.kubernetes.cluster import ClusterRefused
from executor.runtimes.sharing import CopyReason
from executor.runtimes.verification import kernel
from tests.contracts.test_verification import assert_named, caught  # noqa: F401
from tests.support import instance_of, ok

# ruff: noqa: F811

WITH_ENGINE = Path(__file__).parents[2] / "scripts/lib/with_engine.py"
REMAPPED = """
import io, sys, tarfile, executor
from executor.runtimes import engine
tarfile.open(fileobj=(empty := io.BytesIO()), mode="w").close()
engine.connect().import_image_from_data(empty.getvalue(), "empty", "1")
with executor.Sandbox(sys.argv[1], runtime="docker", image="empty:1") as box:
    result = box.run("echo new >> old; echo new > new; echo $(</proc/self/uid_map)")
    print(result.contained, result.stdout, end="")
"""


def described_as(monkeypatch, **changes):
    info = APIClient.info
    monkeypatch.setattr(APIClient, "info", lambda api: info(api) | changes)


def test_crun_mounts_the_workspace_and_is_watched_by_the_host(project, policy_file):
    (project / "a").write_text("kept")
    with executor.Sandbox(project, policy_file('sandbox.oci_runtime = "crun"'), "docker") as box:
        assert instance_of(box)._inspected["HostConfig"]["Runtime"] == "crun"
        result = box.run("rm a")
        assert (result.contained, result.verification.observer) == (True, "host")
        box.undo(result.id)
        assert ok(box, "cat a") == "kept"


def test_a_runtime_that_the_engine_lacks_is_named_with_those_that_it_has(project, policy_file):
    with pytest.raises(executor.RuntimeUnavailable, match=r"'absent'.*runc.*daemon\.json"):
        executor.Sandbox(project, policy_file('sandbox.oci_runtime = "absent"'), "docker")


def test_with_remapped_users_the_files_stay_the_owners(project, outside):
    """The engine has a mount namespace of its own, in which `nobody` has subordinate ids."""
    (project / "old").write_text("old\n")
    outside.chmod(0o755)
    (outside / "ids").write_text("nobody:300000:65536\nnogroup:300000:65536\n")
    settings = {"EXECUTOR_ENGINE_SETTINGS": json.dumps({"userns-remap": "nobody:nogroup"})}
    settings |= {"EXECUTOR_ENGINE_CACHE": f"{outside}/engine", "EXECUTOR_HOME": f"{outside}/state"}
    script = (
        'mount -B "$0/ids" /etc/subuid && mount -B "$0/ids" /etc/subgid && "$@"; rm -rf "$0"/{engine,state}'
    )
    command = ["env", *(f"{name}={value}" for name, value in settings.items())]
    command += ["unshare", "--mount", "bash", "-c", script, outside, sys.executable, WITH_ENGINE]
    command += [sys.executable, "-B", "-c", REMAPPED, project]
    done = subprocess.run(
        ["sudo", "-n", *command] if os.geteuid() else command, capture_output=True, text=True
    )
    assert done.stdout == "True 0 300000 65536\n", done.stderr
    assert (project / "old").read_text() == "old\nnew\n"
    assert {(project / name).stat().st_uid for name in ("old", "new")} == {os.geteuid()}


def test_under_a_snap_the_guest_forbids_new_privileges_and_gets_a_copy(project, monkeypatch):
    described_as(monkeypatch, DockerRootDir="/var/snap/docker/common/var-lib-docker")
    with executor.Sandbox(project, runtime="docker") as box:
        assert box._provider.runtime.copy_reason is CopyReason.SNAP
        assert not instance_of(box)._inspected["HostConfig"]["SecurityOpt"]
        assert ok(box, "grep NoNewPrivs /proc/self/status") == "NoNewPrivs:\t1\n"


def test_under_a_snap_a_guest_that_does_not_is_refused(caught, monkeypatch):
    described_as(monkeypatch, DockerRootDir="/var/snap/docker/common/var-lib-docker")
    monkeypatch.setattr("executor.runtimes.engine_traits.with_first_step", lambda command, call: command)
    assert_named(caught("docker"), "kernel/no-new-privileges")


def test_an_engine_with_seccomp_off_is_asked_for_its_builtin_filter():
    options = {"HostConfig": {"SecurityOpt": []}}
    EngineTraits.read({"SecurityOptions": ["name=seccomp,profile=builtin"]}, None).adapt_request(
        options, 1, 1
    )
    assert options["HostConfig"]["SecurityOpt"] == []
    EngineTraits.read({"SecurityOptions": ["name=seccomp,profile=unconfined"]}, None).adapt_request(
        options, 1, 1
    )
    assert options["HostConfig"]["SecurityOpt"] == [docker.BUILTIN_SECCOMP]


@pytest.mark.parametrize(
    ("runtimes", "default", "asked", "is_gvisor", "is_copy"),
    [
        ({"runsc": {}}, "runsc", None, True, True),
        ({"safe": {"path": "/usr/bin/runsc"}}, "runc", "safe", True, True),
        ({}, "runc", "io.containerd.runsc.v1", True, True),
        ({}, "runc", "io.containerd.kata.v2", False, True),
        ({}, "runc", "io.containerd.runc.v2", False, False),
        ({"fast": {"path": "/usr/bin/crun"}}, "runc", "fast", False, False),
        ({"nvidia": {"path": "nvidia-container-runtime"}}, "nvidia", None, False, False),
    ],
)
def test_a_runtime_is_known_by_its_name_or_its_program(runtimes, default, asked, is_gvisor, is_copy):
    traits = EngineTraits.read({"Runtimes": runtimes, "DefaultRuntime": default}, asked)
    assert (traits.is_gvisor, traits.copy_reason is not None) == (is_gvisor, is_copy)


@pytest.mark.parametrize(("other", "status"), [("ip6gre0", "passed"), ("eth0", "failed")])
def test_the_tunnels_of_docker_desktops_kernel_are_no_way_out(other, status):
    names = ("lo", "tunl0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "sit0", "ip6tnl0", other)
    table = "Inter-|\n face |" + "".join(f"\n{name:>6}: 0 0" for name in names)
    assert kernel.check_interfaces({b"net/dev": table.encode()}).status == status


def test_autopilots_refusal_comes_with_the_step_that_helps():
    message = "[denied by autogke-default-linux-capabilities] linux capability 'NET_ADMIN' not allowed"
    assert "allow-net-admin" in str(
        ClusterRefused("create a pod", 400, json.dumps({"message": message}).encode())
    )
