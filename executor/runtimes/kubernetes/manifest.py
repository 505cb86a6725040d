"""The pod that a sandbox needs, and the reading of the pod that the cluster admitted."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from executor.guest import files
from executor.guest.protocol import RUN_FOLDER
from executor.model.spec import HOME, GVisorSetup, Mount, Resources, RuntimeConfig, hosts_file
from executor.policy.schema import KubernetesSettings
from executor.runtimes import gvisor

Json = dict[str, Any]

LABEL = "contained-executor"
SANDBOX, DOOR, PREPARE = "sandbox", "door", "prepare"

NOGROUP = 65534
# Only root can enter it. A command could otherwise write to the pod's status through the termination message.
_CLOSED = f"{RUN_FOLDER}/closed"
_TERMINATION_MESSAGE = f"{_CLOSED}/message"
_IN_MEMORY = (RUN_FOLDER, "/dev/shm")
_ETC_FILES = ("passwd", "hosts")
_HELPER_RESOURCES = {"requests": {"cpu": "1m", "memory": "16Mi"}, "limits": {"cpu": "1", "memory": "64Mi"}}


@dataclass(frozen=True, slots=True)
class PodTemplate:
    """Pods of one template can stand in for each other."""

    image: str
    may_pull: bool
    volumes: tuple[Mount, ...]
    resources: Resources
    storage_bytes: int
    host_names: tuple[tuple[str, str], ...]
    settings: KubernetesSettings

    @property
    def on_gvisor(self) -> bool:
        return gvisor.is_named(self.settings.runtime_class)

    def mounts(self) -> list[Mount]:
        """As the kernel must show them."""
        etc = (Mount(f"/etc/{name}", "") for name in _ETC_FILES)
        return [*self.volumes, *etc, Mount(_TERMINATION_MESSAGE, "", writable=True)]


@cache
def _source() -> str:
    return files.read(os.path.join(os.path.dirname(__file__), "in_pod.py")).decode()


def program(*arguments: str) -> list[str]:
    return ["python3", "-I", "-S", "-B", "-c", _source(), *arguments]


def _container(template: PodTemplate, name: str, *arguments: str) -> Json:
    return {
        "name": name,
        "image": template.image,
        "imagePullPolicy": "IfNotPresent" if template.may_pull else "Never",
        "command": program(*arguments),
        "workingDir": "/",
        "resources": _HELPER_RESOURCES,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def pod_manifest(template: PodTemplate, name: str, uid: int) -> Json:
    settings, resources = template.settings, template.resources
    targets = [*_IN_MEMORY, *(volume.target for volume in template.volumes)]
    mounts = {target: {"name": f"v{number}", "mountPath": target} for number, target in enumerate(targets)}
    in_memory = {"medium": "Memory", "sizeLimit": str(resources.memory_bytes // 2)}
    accounts = f"root:x:0:0::/root:/bin/bash\nsandbox:x:{uid}:{NOGROUP}::{HOME}:/bin/bash\n"
    hosts = hosts_file(dict(template.host_names))

    prepare = _container(template, PREPARE, "prepare", _CLOSED, "passwd", accounts, "hosts", hosts)
    prepare["securityContext"] |= {"runAsUser": 0, "runAsNonRoot": False}
    prepare["securityContext"]["capabilities"]["add"] = ["NET_ADMIN"]
    prepare["terminationMessagePolicy"] = "FallbackToLogsOnError"
    prepare["volumeMounts"] = [mounts[RUN_FOLDER], mounts["/tmp"]]
    prepare["env"] = [
        {"name": variable, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": field}}}
        for variable, field in (("POD_IP", "status.podIP"), ("NODE_IP", "status.hostIP"))
    ]

    patience = str(settings.start_seconds)
    sandbox = _container(template, SANDBOX, "wait", patience)
    etc = [
        {"mountPath": f"/etc/{name}", "subPath": f"closed/{name}", "readOnly": True} for name in _ETC_FILES
    ]
    sandbox["volumeMounts"] = [*mounts.values(), *(mounts[RUN_FOLDER] | file for file in etc)]
    sandbox["terminationMessagePath"] = _TERMINATION_MESSAGE
    sandbox["resources"] = {
        "requests": {
            "cpu": f"{min(settings.request_cpus, resources.cpus) * 1000:.0f}m",
            "memory": str(min(settings.request_memory_bytes, resources.memory_bytes)),
            "ephemeral-storage": "0",
        },
        "limits": {
            "cpu": f"{resources.cpus * 1000:.0f}m",
            "memory": str(resources.memory_bytes),
            "ephemeral-storage": str(template.storage_bytes),
        },
    }
    if template.on_gvisor:
        sandbox["securityContext"] |= {"runAsUser": 0, "runAsNonRoot": False}
        sandbox["securityContext"]["capabilities"]["add"] = list(GVisorSetup.CAPABILITIES)
        sandbox["resources"]["limits"]["memory"] = str(GVisorSetup.host_memory(resources.memory_bytes))
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "hostname": "sandbox",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
        "runtimeClassName": settings.runtime_class,
        "nodeSelector": settings.node_selector,
        "tolerations": [{"key": key, "operator": "Exists"} for key in settings.tolerate],
        "imagePullSecrets": [{"name": secret} for secret in settings.pull_secrets],
        "securityContext": {
            # The guest's streams belong to the door's user.
            "runAsUser": gvisor.guest_uid(uid) if template.on_gvisor else uid,
            "runAsGroup": NOGROUP,
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
            # For the proxy's resolver and https, on the pod's own loopback. Every kubelet counts it as safe.
            "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}],
        },
        "volumes": [
            {"name": mount["name"], "emptyDir": in_memory if target in _IN_MEMORY else {}}
            for target, mount in mounts.items()
        ],
        "initContainers": [prepare],
        "containers": [sandbox, _container(template, DOOR, "door", patience)],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {LABEL: "sandbox"}},
        "spec": spec,
    }


def _additions(spec: Json, asked: Json) -> Iterator[str]:
    """What admission put into the pod, or changed, that could loosen it."""
    for kind in ("initContainers", "containers", "ephemeralContainers"):
        own = {container["name"]: container for container in asked.get(kind, ())}
        for container in spec.get(kind, ()):
            name = container["name"]
            if name not in own:
                yield f"an added container, {name}"
                continue
            for key in ("command", "args", "env", "envFrom", "lifecycle", "volumeDevices", "restartPolicy"):
                if container.get(key) != own[name].get(key):
                    yield f"{key} of the container {name}"
            if name != SANDBOX and any(
                container.get(key) != own[name].get(key) for key in ("securityContext", "volumeMounts")
            ):
                yield f"the privileges or mounts of the container {name}"
    pod = spec.get("securityContext", {})
    for key in ("supplementalGroups", "sysctls"):
        if pod.get(key) and pod[key] != asked["securityContext"].get(key):
            yield key
    if spec.get("automountServiceAccountToken") is not False:
        yield "a service account's token"
    if spec.get("enableServiceLinks") is not False:
        yield "service variables"
    if spec["restartPolicy"] != "Never":
        yield "the pod would be started again"
    if spec.get("runtimeClassName") != asked["runtimeClassName"] and asked["runtimeClassName"]:
        yield f"the runtime class {spec.get('runtimeClassName')}"


def read_configuration(pod: Json, asked: Json) -> RuntimeConfig:
    """`pod` is the API server's account of the running pod. `asked` is its manifest as it was sent."""
    spec = pod["spec"]
    container = next(each for each in spec["containers"] if each["name"] == SANDBOX)
    security = spec.get("securityContext", {}) | container.get("securityContext", {})
    capabilities = security.get("capabilities", {})
    sources = {
        volume["name"]: "" if "emptyDir" in volume else " ".join(volume.keys() - {"name"})
        for volume in spec["volumes"]
    }
    mounts = [
        (mount["mountPath"], sources[mount["name"]], not mount.get("readOnly"))
        for mount in container["volumeMounts"]
        if mount["mountPath"] not in _IN_MEMORY or sources[mount["name"]]
    ]
    mounts.append((container["terminationMessagePath"], "", True))
    endings = {
        each["name"]: each["state"].get("terminated", {})
        for each in pod["status"].get("initContainerStatuses", ())
    }
    network = "none" if endings.get(PREPARE, {}).get("exitCode") == 0 else "the pod's"
    shared = {"pid": spec.get("hostPID") or spec.get("shareProcessNamespace"), "ipc": spec.get("hostIPC")}
    extras = list(_additions(spec, asked["spec"]))
    if security.get("procMount") == "Unmasked":
        extras.append("/proc is unmasked")
    granted = list(capabilities.get("add", ()))
    if "ALL" not in capabilities.get("drop", ()):
        granted.append("the defaults")
    return RuntimeConfig(
        network="host" if spec.get("hostNetwork") else network,
        privileged=bool(security.get("privileged")),
        capabilities=tuple(granted),
        seccomp=security.get("seccompProfile", {}).get("type") == "RuntimeDefault",
        no_new_privileges=security.get("allowPrivilegeEscalation") is False,
        shared_namespaces=tuple(name for name, is_shared in shared.items() if is_shared),
        read_only_root=bool(security.get("readOnlyRootFilesystem")),
        uid=security.get("runAsUser"),
        mounts=tuple(mounts),
        extras=tuple(extras),
    )
