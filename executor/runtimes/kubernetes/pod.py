"""One pod, from its creation to the stream on which its guest speaks."""

import marshal
import math
import os
import secrets
import select
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace

import websocket

from executor.model.errors import ImageError, RuntimeUnavailable, SandboxLost
from executor.model.spec import Progress, RuntimeConfig, SandboxSpec
from executor.runtimes import gvisor
from executor.runtimes.channel import Channel
from executor.runtimes.kubernetes import manifest
from executor.runtimes.kubernetes.cluster import Cluster
from executor.runtimes.kubernetes.manifest import DOOR, SANDBOX, Json, PodTemplate
from executor.runtimes.tls import as_plain_socket
from executor.util.forks import no_fork

_STDIN, _STDOUT, _STDERR = b"\0", b"\1", b"\2"
_MESSAGE_BYTES = 1 << 18
# Proxies in front of an API server end a connection that has been silent for a minute.
_HEARTBEAT_SECONDS = 20
_IMAGE_FAULTS = (
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "ImageInspectError",
)
_CONTAINER_FAULTS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
# The kernel counts processes and file watches by user, over the whole node. So each pod gets a user of its own.
_USERS = range(10_000, 60_000)


def _containers(pod: Json) -> list[Json]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def _reason_in(status: Json) -> str:
    return ": ".join(filter(None, (status.get("reason"), status.get("message", "").strip())))


def _why_ended(pod: Json) -> str:
    """Nothing, for a pod that lives on."""
    status = pod["status"]
    disruptions = [each for each in status.get("conditions", ()) if each["type"] == "DisruptionTarget"]
    endings = [
        f"its container {each['name']} ended: {_reason_in(ending)}"
        for each in _containers(pod)
        if (ending := each["state"].get("terminated")) and (ending["exitCode"] or each["name"] == SANDBOX)
    ]
    deleted = "it was deleted" if "deletionTimestamp" in pod["metadata"] else ""
    return next(filter(None, (_reason_in(status), *map(_reason_in, disruptions), deleted, *endings)), "")


def _why_waiting(pod: Json) -> Json:
    """The first of its conditions that is not met."""
    unmet = (each for each in pod["status"].get("conditions", ()) if each["status"] == "False")
    return next(unmet, {"message": "no scheduler has taken it up"})


def _check_can_start(pod: Json, template: PodTemplate) -> None:
    if cause := _why_ended(pod):
        raise RuntimeUnavailable(f"the pod {pod['metadata']['name']} could not start: {cause}")
    for waiting in (each["state"].get("waiting", {}) for each in _containers(pod)):
        if waiting.get("reason") in _IMAGE_FAULTS:
            raise ImageError(
                f"the cluster cannot get the image {template.image}: {_reason_in(waiting)}\n"
                "Push an image where the nodes can pull it, and name it with image= or --image. "
                "A private registry needs kubernetes.pull_secrets."
            )
        if waiting.get("reason") in _CONTAINER_FAULTS:
            raise RuntimeUnavailable(
                f"the pod {pod['metadata']['name']} could not start: {_reason_in(waiting)}"
            )


def _await_running(cluster: Cluster, name: str, template: PodTemplate, progress: Progress) -> Json:
    seconds = template.settings.start_seconds
    deadline, cause = time.monotonic() + seconds, ""
    while (left := deadline - time.monotonic()) > 0:
        with closing(cluster.follow(name, math.ceil(left))) as states:
            for pod in states:
                _check_can_start(pod, template)
                if pod["status"]["phase"] == "Running" and all(
                    "waiting" not in c["state"] for c in _containers(pod)
                ):
                    return pod
                condition = _why_waiting(pod)
                before, cause = cause, _reason_in(condition)
                if cause != before and condition.get("reason") == "Unschedulable":
                    progress(f"Waiting for a node: {cause}")
    raise RuntimeUnavailable(
        f"the pod {name} did not start in {seconds:g} s (kubernetes.start_seconds): {cause}"
    )


class Pod(Channel):
    pid: int | None = None
    needs_process_rlimit = True

    def __init__(self, cluster: Cluster, name: str, template: PodTemplate, progress: Progress) -> None:
        """Returns once the sandbox's first process waits for `become_guest`."""
        self._cluster = cluster
        self.name = name
        self.inner_uid = secrets.choice(_USERS)
        self._on_gvisor = template.on_gvisor
        self.runtime_filters = 0 if self._on_gvisor else 1
        self._asked = manifest.pod_manifest(template, self.name, self.inner_uid)
        self._errors = b""
        self._stopped = threading.Event()
        self._websocket: websocket.WebSocket | None = None
        cluster.create(self._asked)
        try:
            self._admitted = _await_running(cluster, self.name, template, progress)
            with no_fork:
                self._connect(cluster.execute(self.name, DOOR, manifest.program("knock")))
            self.image_environment = self._read_greeting()
        except BaseException as error:
            self.stop()
            if isinstance(error, SandboxLost):
                raise RuntimeUnavailable(f"the pod {self.name} could not start: {error}") from error
            raise
        self.image_id: str = next(
            each["imageID"] for each in _containers(self._admitted) if each["name"] == SANDBOX
        )

    def _connect(self, connection: websocket.WebSocket) -> None:
        assert connection.sock is not None
        plain = connection.sock = as_plain_socket(connection.sock)
        super().__init__(plain)
        self._websocket = connection
        threading.Thread(target=self._keep_alive, args=[connection], name="executor-pod", daemon=True).start()

    def _keep_alive(self, connection: websocket.WebSocket) -> None:
        with suppress(websocket.WebSocketException, OSError):
            while not self._stopped.wait(_HEARTBEAT_SECONDS):
                connection.pong()

    def _read_greeting(self) -> dict[str, str]:
        """The image's variables. The kubelet adds the API server's address to those of every container."""
        greeting = b""
        while not greeting.endswith(b"\0\0"):
            greeting += self.receive()
        pairs = (os.fsdecode(entry).partition("=") for entry in greeting.split(b"\0") if entry)
        return {
            name: value
            for name, _, value in pairs
            if not name.startswith("KUBERNETES_") and name not in ("HOME", "HOSTNAME")
        }

    def is_waiting(self) -> bool:
        """A waiting pod says nothing, so anything to read means that it has ended."""
        poller = select.poll()
        poller.register(self, select.POLLIN)
        return not poller.poll(0)

    def become_guest(self, spec: SandboxSpec, command: list[str]) -> None:
        if self._on_gvisor:
            command = gvisor.guest_command(command, self.inner_uid, manifest.NOGROUP)
        order = marshal.dumps((command, {**self.image_environment, **spec.environment}), 2)
        self.send(b"%010d" % len(order) + order)

    def configuration(self) -> RuntimeConfig:
        config = manifest.read_configuration(self._admitted, self._asked)
        return replace(config, gvisor=gvisor.setup(self.inner_uid)) if self._on_gvisor else config

    def error_output(self) -> str:
        if self._errors or self._stopped.is_set():
            return self._errors.decode(errors="replace")
        try:
            cause = _why_ended(self._cluster.get(self.name))
        except RuntimeUnavailable as error:
            cause = str(error)
        return f"pod {self.name}: {cause}" if cause else ""

    def send(self, data: bytes) -> None:
        assert self._websocket
        try:
            for start in range(0, len(data), _MESSAGE_BYTES):
                self._websocket.send_binary(_STDIN + data[start : start + _MESSAGE_BYTES])
        except (websocket.WebSocketException, OSError) as error:
            raise self._lost() from error

    def receive(self) -> bytes:
        assert self._websocket
        try:
            kind, message = self._websocket.recv_data(control_frame=True)
        except (websocket.WebSocketException, OSError) as error:
            raise self._lost() from error
        stream, data = message[:1], bytes(message[1:])
        if kind == websocket.ABNF.OPCODE_CLOSE:
            raise self._lost()
        if kind == websocket.ABNF.OPCODE_BINARY and stream == _STDERR:
            self._errors = (self._errors + data)[-8192:]
        return data if kind == websocket.ABNF.OPCODE_BINARY and stream == _STDOUT else b""

    def stop(self) -> None:
        """With its stream closed, the guest ends even if the cluster cannot be reached to delete the pod."""
        if self._stopped.is_set() or (self._websocket and self.inherited):
            return
        self._stopped.set()
        if self._websocket:
            self.hang_up()
        with suppress(RuntimeUnavailable):
            self._cluster.delete(self.name)
