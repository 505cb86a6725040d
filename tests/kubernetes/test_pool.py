"""Warm pods."""

import os
import subprocess
import sys

import pytest

import executor
from tests.support import eventually, instance_of, ok, write


@pytest.fixture
def policy(namespace, policy_file):
    return policy_file(namespace.settings)


def test_a_pool_hands_out_started_pods_and_never_the_same_one(namespace, policy, outside, project):
    write(project, {"a": "1"})
    with executor.PodPool(2, outside, policy) as pool:
        started, used = set(namespace.pods()), []
        assert (pool.ready, len(started)) == (2, 2)
        for _ in range(3):
            with executor.Sandbox(project, policy, pool) as box:
                result = box.run("cat a; ls /tmp ..; touch /tmp/left ../left")
                assert (result.stdout, result.contained) == ("1..:\nproject\n\n/tmp:\n", True)
                used.append(instance_of(box).name)
            assert used[-1] not in namespace.pods()
        assert (set(used[:2]), len(set(used))) == (started, 3)
        eventually(lambda: pool.ready == 2, 120)
        open_one = executor.Sandbox(project, policy, pool)
    with open_one:
        assert list(namespace.pods()) == [instance_of(open_one).name]
        open_one.restart()
        assert ok(open_one, "cat a") == "1"
    assert (namespace.pods(), (outside / "left").exists()) == ({}, False)
    with pytest.raises(executor.ExecutorError, match="pool is closed"):
        executor.Sandbox(project, policy, pool)


def test_a_pod_that_died_while_it_waited_is_replaced(namespace, policy, tmp_path):
    with executor.PodPool(1, policy=policy) as pool:
        [first] = namespace.pods()
        namespace.kubectl("delete", "pod", first)
        eventually(lambda: set(namespace.pods()) - {first} and pool.ready, 120)
        with executor.Sandbox(tmp_path, policy, pool) as box:
            assert ok(box, "touch a; ls /tmp") == f"{tmp_path.parts[2]}\n"
    assert os.listdir(tmp_path) == ["a"]


def test_a_workspace_that_is_no_mount_point_survives_its_own_removal(policy, outside, project):
    write(project, {"sub/a": "precious"})
    with (
        executor.PodPool(1, outside, policy) as pool,
        executor.Sandbox(project, policy, pool, approver=lambda request: True) as box,
    ):
        result = box.run_python(
            f"import os; os.rename({str(project)!r}, '../away'); os.symlink('/etc', {str(project)!r})"
        )
        assert ({change.path for change in result.changes}, os.listdir(project)) == ({"sub", "sub/a"}, [])
        box.undo(result.id)
        assert ok(box, f"cat {project}/sub/a") == "precious"


def test_a_sandbox_that_needs_other_pods_is_told_why(policy, policy_file, namespace, outside, project):
    (outside / "runs/one").mkdir(parents=True)
    smaller = policy_file(namespace.settings + '[limits]\nmemory_bytes = "1 GiB"', "smaller.toml")
    with executor.PodPool(1, outside / "runs", policy) as pool:
        with pytest.raises(executor.InputError, match="have room for folders under"):
            executor.Sandbox(project, policy, pool)
        with pytest.raises(executor.InputError, match="differ in resources"):
            executor.Sandbox(outside / "runs/one", smaller, pool)
        assert pool.ready == 1


def test_a_pool_that_cannot_fill_says_why_and_leaves_nothing(namespace, policy):
    with pytest.raises(executor.ImageError):
        executor.PodPool(2, policy=policy, image="registry.invalid/absent:1")
    assert namespace.pods() == {}
    with pytest.raises(executor.InputError, match="whole number"):
        executor.PodPool(0)
    with pytest.raises(executor.WorkspaceError, match="system folder"):
        executor.PodPool(1, "/usr")


def test_the_service_keeps_pods_warm(namespace, policy, project):
    write(project, {"a": "1"})
    cli = [sys.executable, "-m", "executor"]
    options = ["--workspace", project, "--policy", policy, "--runtime", "kubernetes", "--warm", "1", "--json"]
    with subprocess.Popen([*cli, "serve", *options], stdout=subprocess.PIPE) as service:
        try:
            assert service.stdout.readline()
            [warm] = namespace.pods()
            run = [*cli, "run", "--name", "one", "id -u; cat a"]
            user, content = subprocess.run(run, cwd=project, check=True, capture_output=True).stdout.split()
            assert (int(user), content) == (
                namespace.pods()[warm]["spec"]["securityContext"]["runAsUser"],
                b"1",
            )
        finally:
            service.terminate()
    assert namespace.pods() == {}
