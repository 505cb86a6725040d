"""The pods of one namespace, through the official client's identity and connections.

Pods are plain JSON here: the client's typed models take a second to import.
"""

import json
import os
from collections.abc import Generator
from typing import Any
from urllib.parse import urlencode

import urllib3
import websocket
import yaml
from kubernetes import config
from kubernetes.client import Configuration
from kubernetes.client.rest import RESTClientObject
from kubernetes.stream import ws_client

from executor.guest import files
from executor.model.errors import RuntimeUnavailable
from executor.policy.schema import KubernetesSettings
from executor.runtimes.kubernetes.manifest import Json
from executor.runtimes.tls import close_connections

_OWN_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_PATIENCE = 30
# A busy API server answers 429, and says when to come back.
_RETRIES = urllib3.Retry(
    total=8, connect=0, read=0, other=0, status_forcelist=[429], allowed_methods=None, raise_on_status=False
)


_NEEDS_NET_ADMIN = "A sandbox's init container needs NET_ADMIN, to delete the pod's interfaces."
# Words in a refusal -> the step that helps.
_ADVICE = {
    "autogke-default-linux-capabilities": f"{_NEEDS_NET_ADMIN} On GKE Autopilot, allow it with: "
    "gcloud container clusters update CLUSTER --workload-policies=allow-net-admin",
    "violates PodSecurity": f"{_NEEDS_NET_ADMIN} Apply deploy/kubernetes/rbac.yaml, and use its namespace.",
}


class ClusterRefused(RuntimeUnavailable):
    def __init__(self, doing: str, status: int, body: bytes) -> None:
        try:
            cause = json.loads(body)["message"]
        except (ValueError, LookupError, TypeError):
            cause = f"status {status} {body[:500].decode(errors='replace')}"
        advice = "".join(f"\n{step}" for words, step in _ADVICE.items() if words in str(cause))
        super().__init__(f"the cluster refused to {doing}: {cause}{advice}")
        self.status = status


def kubeconfig_paths() -> list[str]:
    paths = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return [os.path.expanduser(path) for path in paths if path]


def _identity(context: str | None) -> tuple[Configuration, str]:
    """The kubeconfig's where there is one, else the pod's own. Also the namespace that goes with it."""
    configuration = Configuration()
    paths = os.pathsep.join(kubeconfig_paths())
    has_kubeconfig = any(map(os.path.exists, kubeconfig_paths()))
    try:
        if not has_kubeconfig and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            return configuration, files.read_or_empty(_OWN_NAMESPACE).decode().strip()
        if not has_kubeconfig:
            raise RuntimeUnavailable(
                f"there is no kubeconfig at {paths}, and this is no pod. Set KUBECONFIG."
            )
        config.load_kube_config(paths, context, configuration, persist_config=False)
        contexts, current = config.list_kube_config_contexts(paths)
    except (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError) as error:
        raise RuntimeUnavailable(f"cannot use the kubeconfig {paths}: {error}") from error
    chosen = next((each for each in contexts if each["name"] == context), current)
    return configuration, chosen["context"].get("namespace", "")


class Cluster:
    """Threads may share one."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._configuration, namespace = _identity(settings.context)
        self._configuration.connection_pool_maxsize = 64
        self.namespace = settings.namespace or namespace or "default"
        self.pods_url = f"{self._configuration.host.rstrip('/')}/api/v1/namespaces/{self.namespace}/pods"
        self._connections: urllib3.PoolManager = RESTClientObject(self._configuration).pool_manager

    def close(self) -> None:
        close_connections(self._connections)

    def _authorisation(self) -> dict[str, str]:
        """Asked for each time, since that is when the client renews a token."""
        headers: Any = self._configuration.auth_settings()
        return {each["key"]: each["value"] for each in headers.values()}

    def _unreachable(self, error: Exception) -> RuntimeUnavailable:
        cause = getattr(error, "reason", error)
        return RuntimeUnavailable(f"the cluster at {self._configuration.host} does not respond: {cause}")

    def _call(self, doing: str, method: str, ending: str, body: Json | None = None, **options: Any) -> Any:
        options = {"timeout": _PATIENCE, "retries": _RETRIES, "headers": self._authorisation(), **options}
        try:
            response = self._connections.request(method, self.pods_url + ending, json=body, **options)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise self._unreachable(error) from error
        if response.status >= 300:
            raise ClusterRefused(f"{doing} in the namespace {self.namespace}", response.status, response.data)
        return response

    def create(self, manifest: Json) -> Json:
        return dict(self._call("create a pod", "POST", "", manifest).json())

    def get(self, name: str) -> Json:
        return dict(self._call("show a pod", "GET", f"/{name}", timeout=5).json())

    def names(self, **selectors: str) -> list[str]:
        listing = self._call("list pods", "GET", f"?{urlencode(selectors)}").json()
        return [pod["metadata"]["name"] for pod in listing["items"]]

    def delete(self, name: str) -> None:
        try:
            self._call("delete a pod", "DELETE", f"/{name}?gracePeriodSeconds=0")
        except ClusterRefused as refusal:
            if refusal.status != 404:
                raise

    def follow(self, name: str, seconds: int) -> Generator[Json, None, None]:
        """The pod as it is, and after each change, for that long."""
        query = urlencode({"watch": 1, "fieldSelector": f"metadata.name={name}", "timeoutSeconds": seconds})
        response = self._call(
            "watch a pod", "GET", f"?{query}", preload_content=False, timeout=seconds + _PATIENCE
        )
        try:
            for event in map(json.loads, response):
                if event["type"] == "DELETED":
                    raise RuntimeUnavailable(f"the pod {name} was deleted while it started.")
                if event["type"] != "ERROR":
                    yield event["object"]
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise self._unreachable(error) from error
        finally:
            response.close()

    def execute(self, name: str, container: str, command: list[str]) -> websocket.WebSocket:
        streams = [(stream, "true") for stream in ("stdin", "stdout", "stderr")]
        query = [("container", container), ("command", command), *streams]
        url = ws_client.get_websocket_url(f"{self.pods_url}/{name}/exec", query)
        try:
            connection: websocket.WebSocket = ws_client.create_websocket(
                self._configuration, url, self._authorisation()
            )
        except websocket.WebSocketBadStatusException as error:
            raise ClusterRefused(
                f"exec in the pod {name}", error.status_code, error.resp_body or b""
            ) from error
        except (websocket.WebSocketException, OSError) as error:
            raise self._unreachable(error) from error
        return connection
