"""deploy/kubernetes, applied as it is. The cluster ends with the run, so nothing is taken out again."""

import copy
import http.client
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import executor
from executor.policy.load import load_policy
from executor.runtimes import Needs
from executor.runtimes.images import default_tag
from executor.runtimes.kubernetes.manifest import pod_manifest
from executor.runtimes.kubernetes.runtime import template_for
from tests.support import eventually, ok

ROOT = Path(__file__).parents[2]
MANIFESTS = ROOT / "deploy/kubernetes"
SANDBOXES, SERVERS = "executor-sandboxes", "executor"
IN_NAMESPACE = f'kubernetes.namespace = "{SANDBOXES}"'


def attempt(*command, stdin=None):
    return subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)


def run(*command, stdin=None):
    done = attempt(*command, stdin=stdin)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def apply(manifest):
    # On the server's side, since each of pytest's workers may apply the same file at once.
    run("kubectl", "apply", "--server-side", "--force-conflicts", "-f", "-", stdin=manifest)


def sandbox_pod(**settings):
    policy = load_policy("default")
    policy = policy.model_copy(update={"kubernetes": policy.kubernetes.model_copy(update=settings)})
    needs = Needs(("/project",), policy, os.environ["EXECUTOR_TEST_IMAGE"], {}, print)
    return copy.deepcopy(pod_manifest(template_for(needs), "candidate", 10_000))


def refusal(account, pod):
    """The API server's objection. The pod goes through admission and no further."""
    create = ("create", "--namespace", SANDBOXES, "--dry-run=server", "--validate=false", "-f", "-")
    return attempt("kubectl", "--kubeconfig", account, *create, stdin=json.dumps(pod)).stderr


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    """A kubeconfig with the service account's token, and nothing of the administrator's."""
    apply((MANIFESTS / "rbac.yaml").read_text())
    kubeconfig = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    token = run("kubectl", "create", "token", "executor", "--namespace", SERVERS).strip()
    (user,) = kubeconfig["users"]
    user["user"] = {"token": token}
    path = tmp_path_factory.mktemp("account") / "kubeconfig"
    path.write_text(json.dumps(kubeconfig))

    # A new policy, role and namespace each take effect a moment later.
    unfit = sandbox_pod()
    unfit["spec"]["hostPID"] = True
    eventually(lambda: "ValidatingAdmissionPolicy" in refusal(path, unfit), 60)
    return path


def test_a_sandbox_works_under_the_service_account_alone(account, open_box, project, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(account))
    assert "system:serviceaccount:executor:executor" in run("kubectl", "auth", "whoami")
    (project / "a").write_text("kept")
    box = open_box(settings=IN_NAMESPACE)
    result = box.run("mv a b")
    assert (result.contained, (project / "b").read_text()) == (True, "kept")
    box.undo(result.id)
    assert ok(box, "cat a") == "kept"

    with pytest.raises(executor.RuntimeUnavailable, match="forbidden"):
        open_box(settings=f'kubernetes.namespace = "{SERVERS}"')


def test_doctor_tries_a_pod(account, policy_file, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(account))
    doctor = (sys.executable, "-m", "executor", "doctor", "--runtime", "kubernetes", "--strict")
    assert "kubernetes: a sandbox starts and is verified" in run(
        *doctor, "--policy", policy_file(IN_NAMESPACE)
    )
    elsewhere = attempt(*doctor)
    assert (elsewhere.returncode, "forbidden" in elsewhere.stdout) == (1, True)


def rights(account, namespace, *as_another):
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    }
    create = ("create", "--validate=false", "--output=json", "-f", "-")
    answer = run("kubectl", "--kubeconfig", account, *as_another, *create, stdin=json.dumps(review))
    rules = json.loads(answer)["status"]["resourceRules"]
    return {(kind, verb) for rule in rules for kind in rule["resources"] for verb in rule["verbs"]}


def test_the_service_account_has_no_other_right(account):
    everyones = rights(os.environ["KUBECONFIG"], "default", "--as=system:serviceaccount:default:nobody")
    on_pods = {("pods", verb) for verb in ("create", "get", "list", "watch", "delete")}
    assert rights(account, SANDBOXES) - everyones == on_pods | {("pods/exec", "create"), ("pods/exec", "get")}
    for namespace in (SERVERS, "default", "kube-system"):
        assert rights(account, namespace) == everyones


def volume(**source):
    return lambda spec: spec["volumes"].append({"name": "added", **source})


def container(kind="containers", **fields):
    return lambda spec: spec[kind][0].update(fields)


def security(kind="containers", **fields):
    return lambda spec: spec[kind][0]["securityContext"].update(fields)


def pod(**fields):
    return lambda spec: spec.update(fields)


def pod_security(**fields):
    return lambda spec: spec["securityContext"].update(fields)


def capabilities(*added):
    return {"drop": ["ALL"], "add": added}


SECRET_KEY = {"secretKeyRef": {"name": "any", "key": "any"}}
PRIVILEGED = {"privileged": True, "allowPrivilegeEscalation": True}

# Name -> (the change to a sandbox's pod, words of the rule that must refuse it).
UNFIT = {
    "host network": (pod(hostNetwork=True), "shares no namespace"),
    "host pid": (pod(hostPID=True), "shares no namespace"),
    "host ipc": (pod(hostIPC=True), "shares no namespace"),
    "host port": (container(ports=[{"containerPort": 80, "hostPort": 80}]), "or port"),
    "host path": (volume(hostPath={"path": "/nowhere"}), "only emptyDir"),
    "claim": (volume(persistentVolumeClaim={"claimName": "any"}), "only emptyDir"),
    "secret volume": (volume(secret={"secretName": "any"}), "only emptyDir"),
    "projected token": (
        volume(projected={"sources": [{"serviceAccountToken": {"path": "t"}}]}),
        "only emptyDir",
    ),
    "mounted token": (pod(automountServiceAccountToken=None), "only emptyDir"),
    "secret variable": (container(env=[{"name": "A", "valueFrom": SECRET_KEY}]), "no variable"),
    "secret variables": (container(envFrom=[{"secretRef": {"name": "any"}}]), "no variable"),
    "privileged": (security(**PRIVILEGED), "not privileged"),
    "privileged init": (security("initContainers", **PRIVILEGED), "not privileged"),
    "escalation": (security(allowPrivilegeEscalation=None), "allowPrivilegeEscalation"),
    "no security context": (container(securityContext=None), "allowPrivilegeEscalation"),
    "default capabilities": (security(capabilities=None), "drops all"),
    "NET_ADMIN": (security(capabilities=capabilities("NET_ADMIN")), "drops all"),
    "SETUID off gVisor": (security(capabilities=capabilities("SETUID")), "drops all"),
    "more for init": (
        security("initContainers", capabilities=capabilities("NET_ADMIN", "NET_RAW")),
        "drops all",
    ),
    "init that lasts": (container("initContainers", restartPolicy="Always"), "drops all"),
    "root": (security(runAsUser=0, runAsNonRoot=False), "runAsNonRoot"),
    "maybe root": (pod_security(runAsNonRoot=None), "runAsNonRoot"),
    "no seccomp": (pod_security(seccompProfile=None), "seccomp"),
    "init without seccomp": (security("initContainers", seccompProfile={"type": "Unconfined"}), "seccomp"),
    "no AppArmor": (security(appArmorProfile={"type": "Unconfined"}), "node's defaults"),
    "SELinux type": (pod_security(seLinuxOptions={"type": "spc_t"}), "node's defaults"),
    "sysctl": (pod_security(sysctls=[{"name": "kernel.msgmax", "value": "1"}]), "node's defaults"),
    "probe": (container(livenessProbe={"tcpSocket": {"port": 1}}), "no probe"),
    "hook": (container(lifecycle={"postStart": {"httpGet": {"port": 1}}}), "no probe"),
    "chosen node": (pod(nodeName="node"), "scheduler"),
    "system priority": (pod(priorityClassName="system-node-critical"), "system priority"),
}


def test_the_role_can_create_no_pod_that_is_more_than_a_sandbox(account):
    assert refusal(account, sandbox_pod()) == ""
    assert refusal(account, sandbox_pod(runtime_class="not-gvisor")) == ""
    for name, (change, words) in UNFIT.items():
        unfit = sandbox_pod()
        # With it, the API server refuses the node's network before the policy is asked.
        del unfit["spec"]["securityContext"]["sysctls"]
        change(unfit["spec"])
        objection = refusal(account, unfit)
        assert "ValidatingAdmissionPolicy" in objection and words in objection, (name, objection)


@pytest.fixture
def server_image(tmp_path):
    """From the shipped Dockerfile. Its base is the default image with the packages that cluster.sh has fetched."""
    shutil.copytree(os.environ["EXECUTOR_TEST_PACKAGES"], tmp_path / "base/packages")
    (tmp_path / "base/Dockerfile").write_text(
        f"FROM {default_tag()}\n"
        "COPY packages /usr/local\n"
        # pip reads "no build isolation" the wrong way round.
        "ENV PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0 PIP_BREAK_SYSTEM_PACKAGES=1\n"
    )
    for folder in ("executor", "images", "policies"):
        shutil.copytree(
            ROOT / folder, tmp_path / "source" / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("LICENSE", "README.md", "pyproject.toml", "deploy/kubernetes/Dockerfile"):
        shutil.copy(ROOT / file, tmp_path / "source")

    image = f"localhost/executor-server:{secrets.token_hex(4)}"
    build = ("docker", "build", "--network=none", "--force-rm")
    try:
        run(*build, "--tag", f"{image}-base", tmp_path / "base")
        run(*build, "--tag", image, "--build-arg", f"BASE={image}-base", tmp_path / "source")
        run("bash", "-o", "pipefail", "-c", 'docker save "$0" | ctr images import -', image)
    finally:
        attempt("docker", "rmi", image, f"{image}-base")
    return image


@pytest.fixture
def server(account, server_image, outside):
    """Calls the service, through the pod that its Service selects. The cluster has no kube-proxy."""
    tokens = {f"{role}.token": secrets.token_hex(32) for role in ("run", "approve")}
    secret = {"metadata": {"name": "executor-tokens", "namespace": SERVERS}, "stringData": tokens}
    # The cluster has no provisioner, so the claim gets a folder of the test's.
    disk = {
        "capacity": {"storage": "20Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": str(outside)},
    }
    anywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    disk["nodeAffinity"] = {"required": {"nodeSelectorTerms": [anywhere]}}
    apply(json.dumps({"apiVersion": "v1", "kind": "Secret", **secret}))
    disk_name = f"executor-{secrets.token_hex(4)}"
    apply(
        json.dumps(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": disk_name}, "spec": disk}
        )
    )
    manifest = (MANIFESTS / "serve.yaml").read_text().replace("SERVER_IMAGE", server_image)
    manifest = manifest.replace("SANDBOX_IMAGE", os.environ["EXECUTOR_TEST_IMAGE"])
    kubectl = ("kubectl", "--namespace", SERVERS)

    def call(method, path, body=None, token="run.token"):
        service = json.loads(run(*kubectl, "get", "service/executor", "--output=json"))["spec"]
        labels = ",".join(map("=".join, service["selector"].items()))
        (pod,) = json.loads(run(*kubectl, "get", "pods", "--selector", labels, "--output=json"))["items"]
        ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
        connection = http.client.HTTPConnection(
            pod["status"]["podIP"], ports[service["ports"][0]["targetPort"]]
        )
        headers = {"Host": "executor.executor.svc", "Authorization": f"Bearer {tokens.get(token)}"}
        connection.request(method, path, body and json.dumps(body), headers)
        with connection.getresponse() as answer:
            return answer.status, json.load(answer)

    try:
        apply(manifest)
        rollout = attempt(*kubectl, "rollout", "status", "deployment/executor", "--timeout=150s")
        logs = (*kubectl, "logs", "deployment/executor", "--all-containers")
        assert rollout.returncode == 0, (run(*kubectl, "events"), attempt(*logs))
        yield call
    finally:
        run("kubectl", "delete", "--ignore-not-found", "--cascade=foreground", "-f", "-", stdin=manifest)
        run("kubectl", "delete", "persistentvolume", disk_name)


@pytest.mark.timeout(600)
def test_the_server_runs_in_a_pod_and_its_commands_in_another(server, outside):
    command = {
        "command": "ls /sys/class/net /var/run/secrets /etc/executor-tokens; echo hi > made",
        "open": {},
    }
    assert server("POST", "/v1/sandboxes/one/run", command, token=None)[0] == 401
    status, answer = server("POST", "/v1/sandboxes/one/run", command)
    assert status == 200, answer
    assert (answer["contained"], answer["stdout"]) == (True, "/sys/class/net:\nlo\n"), answer
    assert (outside / "workspaces/default/made").read_text() == "hi\n"

    assert server("POST", "/v1/sandboxes/one/undo", {"id": answer["id"]})[0] == 200
    assert not (outside / "workspaces/default/made").exists()
    assert server("GET", "/v1/approvals")[0] == 401
    assert server("GET", "/v1/approvals", token="approve.token")[0] == 200
