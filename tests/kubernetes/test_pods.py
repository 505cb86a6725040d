"""A sandbox's pod, in a real cluster that enforces no NetworkPolicy."""

import copy
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import executor
from executor.runtimes.kubernetes.cluster import Cluster
from executor.shell.running import RunningSandbox
from tests.kubernetes.support import kubectl
from tests.support import eventually, instance_of, marker, ok, sleepers, told

DENY_ALL = {
    "apiVersion": "networking.k8s.io/v1",
    "kind": "NetworkPolicy",
    "metadata": {"name": "deny-all"},
    "spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
}


def test_the_network_is_gone_where_a_network_policy_does_nothing(namespace, open_box):
    namespace.kubectl("create", "-f", "-", document=DENY_ALL)
    box = open_box(settings=namespace.settings)
    node = namespace.pods()[instance_of(box).name]["status"]["hostIP"]
    with socket.create_server((node, 0)) as listener:
        connect = f"echo > /dev/tcp/{node}/{listener.getsockname()[1]}"
        listener.settimeout(0.2)
        # As data, so that the gate does not see it coming.
        result = box.run('"$(echo bash)" -c "$(cat)"', stdin=connect)
        assert (result.contained, "Network is unreachable" in result.stderr) == (True, True), result
        with pytest.raises(TimeoutError):
            listener.accept()
        # The control: an ordinary pod under the same policy gets through.
        image = os.environ["EXECUTOR_TEST_IMAGE"]
        namespace.kubectl(
            "run", "control", f"--image={image}", "--restart=Never", "--", "bash", "-c", connect
        )
        listener.settimeout(120)
        listener.accept()[0].close()


def test_there_is_no_token_and_no_service_variable(namespace, open_box):
    namespace.kubectl("create", "service", "clusterip", "ledger", "--tcp=80")
    box = open_box(settings=namespace.settings)
    variables = ok(box, "env; cat /proc/[0-9]*/environ 2>/dev/null; true")
    assert ("KUBERNETES" in variables, "LEDGER" in variables) == (False, False)
    assert box.run("test -e /var/run/secrets").exit_code == 1
    assert {check.status for check in box.verify().checks} == {"passed"}


def test_commands_and_output_stay_out_of_the_logs_and_the_pods_record(namespace, open_box):
    box = open_box(settings=namespace.settings)
    name = instance_of(box).name
    ok(box, "echo hush''hush | tee file /dev/stderr")
    box.run(
        "for path in /proc/1/fd/[12] /dev/termination-log /run/executor/closed/*; do echo hush''hush > $path; done"
    )
    assert box.run("cat /run/executor/closed/message").exit_code == 1
    logs = list(Path(os.environ["EXECUTOR_TEST_POD_LOGS"]).glob(f"{namespace.name}_{name}_*/*/0.log"))
    assert [log.read_bytes() for log in logs] == [b""] * 3
    instance_of(box).hang_up()
    eventually(lambda: namespace.pods()[name]["status"]["phase"] == "Succeeded", 60)
    assert "hush" not in json.dumps(namespace.pods()[name])


def sandbox(pod):
    return pod["containers"][0]


def skip_preparing(pod):
    command = pod["initContainers"][0]["command"]
    command[5] = command[5].replace("    delete_interfaces()\n", "")


def add_volume(pod):
    pod["volumes"].append({"name": "node", "hostPath": {"path": "/usr/share"}})
    sandbox(pod)["volumeMounts"].append({"name": "node", "mountPath": "/mnt", "readOnly": True})


def add_sidecar(pod):
    pod["containers"].append(pod["containers"][1] | {"name": "proxy", "command": ["sleep", "600"]})


def security(**settings):
    return lambda pod: sandbox(pod)["securityContext"].update(settings)


# Name -> (what an admission webhook might do to the pod, each "view/check" that must catch it).
ADMISSIONS = {
    "an interface stays": (skip_preparing, {"configuration/other settings", "kernel/interfaces"}),
    "a token": (
        lambda pod: pod.update(automountServiceAccountToken=True),
        {"configuration/other settings", "configuration/mounts", "kernel/mounts"},
    ),
    "a node's folder": (add_volume, {"configuration/mounts", "kernel/mounts"}),
    "a sidecar": (add_sidecar, {"configuration/other settings"}),
    "a variable": (
        lambda pod: sandbox(pod).update(env=[{"name": "CLOUD_TOKEN", "value": "s3cret"}]),
        {"configuration/other settings", "kernel/environment"},
    ),
    "shared processes": (
        lambda pod: pod.update(shareProcessNamespace=True),
        {"configuration/namespaces", "kernel/processes"},
    ),
    "a capability": (
        security(capabilities={"drop": ["ALL"], "add": ["NET_RAW"]}),
        {"configuration/capabilities", "kernel/capabilities"},
    ),
    "no seccomp": (
        security(seccompProfile={"type": "Unconfined"}),
        {"configuration/seccomp", "kernel/seccomp"},
    ),
    "a writable root": (
        security(readOnlyRootFilesystem=False),
        {"configuration/read-only root", "kernel/read-only root"},
    ),
    "an open termination message": (
        lambda pod: sandbox(pod).pop("terminationMessagePath"),
        {"configuration/mounts", "kernel/mounts"},
    ),
}


def admit_with(monkeypatch, change):
    sound = Cluster.create

    def create(cluster, manifest):
        change((admitted := copy.deepcopy(manifest))["spec"])
        return sound(cluster, admitted)

    monkeypatch.setattr(Cluster, "create", create)


@pytest.mark.parametrize("name", ADMISSIONS)
def test_a_weakened_pod_is_caught_and_gets_no_file(namespace, open_box, monkeypatch, name):
    change, expected = ADMISSIONS[name]
    admit_with(monkeypatch, change)
    monkeypatch.setattr("executor.shell.running.Mirror", lambda *_: pytest.fail("it got the workspace"))
    monkeypatch.setattr(RunningSandbox, "seal", lambda *_: pytest.fail("it passed verification"))
    with pytest.raises(executor.VerificationError) as failure:
        open_box(settings=namespace.settings)
    assert {f"{check.view}/{check.name}" for check in failure.value.verification.failures} >= expected
    assert namespace.pods() == {}


def test_a_pod_on_the_nodes_network_leaves_the_nodes_interfaces_alone(namespace, open_box, monkeypatch):
    def on_the_node(pod):
        pod["hostNetwork"] = True
        # With a network sysctl, the API server would refuse the pod before our own check could.
        del pod["securityContext"]["sysctls"]
        # Without the capability, a fault here cannot take the test cluster down.
        del pod["initContainers"][0]["securityContext"]["capabilities"]["add"]

    admit_with(monkeypatch, on_the_node)
    with pytest.raises(executor.RuntimeUnavailable, match="the node's own network"):
        open_box(settings=namespace.settings)


def test_a_runtime_class_is_a_setting(namespace, open_box):
    box = open_box(settings=namespace.settings + 'runtime_class = "alternate"')
    assert box.run("true").contained
    assert [pod["spec"]["runtimeClassName"] for pod in namespace.pods().values()] == ["alternate"]
    with pytest.raises(executor.RuntimeUnavailable, match='RuntimeClass "absent" not found'):
        open_box(settings=namespace.settings + 'runtime_class = "absent"')


def test_a_runtime_class_with_only_gvisors_name_is_refused(namespace, open_box):
    """The guest does take its own user there, so nothing else is wrong."""
    with pytest.raises(executor.VerificationError) as refusal:
        open_box(settings=namespace.settings + 'runtime_class = "not-gvisor"')
    verification = refusal.value.verification
    assert [check.name for check in verification.failures] == ["gVisor"]
    assert {"guest streams", "guest user"} <= {check.name for check in verification.checks}


def test_an_eviction_gives_lost_and_the_next_command_a_new_pod(namespace, open_box):
    box = open_box(settings=namespace.settings)
    ok(box, "kept=1; echo earlier > a")
    name = instance_of(box).name
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}

    def evict(*_):
        path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
        kubectl("create", "--raw", path, "-f", "-", document=eviction)

    result = box.run("rm a; echo go; sleep 120", on_output=evict)
    assert (result.outcome, result.exit_code, result.changes) == ("lost", None, ())
    assert name in result.reason
    assert "what it had not sent back" in told(result)
    assert ok(box, "echo $kept; cat a") == "1\nearlier\n"
    assert list(namespace.pods()) == [instance_of(box).name]


def test_a_killed_owners_pod_ends_and_the_next_owner_removes_its_entry(
    namespace, project, policy_file, open_box
):
    duration = marker()
    program = f"""
import executor
box = executor.Sandbox({str(project)!r}, {str(policy_file(namespace.settings))!r}, "kubernetes")
box.run("sleep {duration}")
"""
    with subprocess.Popen([sys.executable, "-c", program]) as owner:
        try:
            eventually(lambda: sleepers(duration), 120)
        finally:
            owner.kill()
    eventually(lambda: [pod["status"]["phase"] for pod in namespace.pods().values()] == ["Succeeded"], 60)
    assert not sleepers(duration)
    open_box(settings=namespace.settings).close()
    assert namespace.pods() == {}


def test_a_pod_whose_owner_never_comes_ends_by_itself(namespace, open_box, monkeypatch):
    def vanish(*_):
        raise KeyboardInterrupt

    def impatient(pod):
        for container in pod["containers"]:
            container["command"][-1] = "1"

    admit_with(monkeypatch, impatient)
    monkeypatch.setattr(Cluster, "follow", vanish)
    monkeypatch.setattr(Cluster, "delete", lambda *_: None)
    with pytest.raises(KeyboardInterrupt):
        open_box(settings=namespace.settings)
    eventually(lambda: [pod["status"]["phase"] for pod in namespace.pods().values()] == ["Failed"], 120)


def test_a_quota_is_named(namespace, open_box):
    namespace.kubectl("create", "quota", "small", "--hard=pods=1")
    eventually(lambda: namespace.kubectl("get", "quota", "small", "-o", "jsonpath={.status.used}"), 60)
    first = open_box(settings=namespace.settings)
    with pytest.raises(executor.RuntimeUnavailable, match="exceeded quota: small"):
        open_box(settings=namespace.settings)
    assert ok(first, "echo hi") == "hi\n"


def test_what_keeps_a_pod_from_starting_is_named_and_leaves_no_pod(namespace, open_box):
    with pytest.raises(
        executor.ImageError, match=r"cannot get the image registry\.invalid/absent:1: .*ImagePull"
    ):
        open_box(settings=namespace.settings, image="registry.invalid/absent:1")
    with pytest.raises(
        executor.RuntimeUnavailable, match=r"start_seconds\): Unschedulable.*node affinity/selector"
    ):
        open_box(settings=namespace.settings + 'start_seconds = 5\nnode_selector = { pool = "absent" }')
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=baseline")
    with pytest.raises(executor.RuntimeUnavailable, match="NET_ADMIN"):
        eventually(lambda: open_box(settings=namespace.settings).close())
    assert namespace.pods() == {}


def test_a_bad_kubeconfig_is_named(open_box, project, outside, monkeypatch):
    good = Path(os.environ["KUBECONFIG"]).read_text()
    with pytest.raises(executor.RuntimeUnavailable, match=r"cannot use the kubeconfig.*absent"):
        open_box(settings='[kubernetes]\ncontext = "absent"')
    for path, text, cause in [
        (outside / "missing", None, "there is no kubeconfig"),
        (outside / "broken", "clusters: [", "cannot use the kubeconfig"),
        (outside / "list", "- a", "cannot use the kubeconfig"),
        (project / "config", good, "the sandbox could rewrite the kubeconfig"),
    ]:
        monkeypatch.setenv("KUBECONFIG", str(path))
        if text:
            path.write_text(text)
        with pytest.raises(executor.RuntimeUnavailable, match=cause):
            open_box()


def test_the_command_line_runs_and_undoes(project):
    (project / "a").write_text("precious")

    def cli(*arguments):
        command = [sys.executable, "-m", "executor", *arguments]
        return subprocess.run(command, cwd=project, check=True, capture_output=True, text=True).stdout

    result = json.loads(cli("run", "rm a", "--runtime", "kubernetes", "--json"))
    assert (result["contained"], (project / "a").exists()) == (True, False)
    cli("undo")
    assert (project / "a").read_text() == "precious"


@pytest.mark.timeout(900)
def test_thirty_sandboxes_at_once(namespace, outside, policy_file):
    policy = policy_file(namespace.settings + "start_seconds = 800\nrequest_cpus = 0.01")

    def open_one(number):
        (workspace := outside / f"w{number}").mkdir()
        (workspace / "mine").write_text(str(number))
        return executor.Sandbox(workspace, policy, "kubernetes")

    def work(box):
        result = box.run("cat mine; ls ..; rm mine")
        box.undo(result.id)
        return result.stdout, result.contained, ok(box, "cat mine")

    with ThreadPoolExecutor(30) as threads:
        boxes = list(threads.map(open_one, range(30)))
        assert [pod["status"]["phase"] for pod in namespace.pods().values()] == ["Running"] * 30
        assert list(threads.map(work, boxes)) == [(f"{n}w{n}\n", True, str(n)) for n in range(30)]
        list(threads.map(executor.Sandbox.close, boxes))
    assert namespace.pods() == {}
