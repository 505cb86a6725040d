"""Where pods come from: started on demand, or ahead of it. A pod is handed out once."""

import logging
import secrets
import threading
import time
from collections import deque
from contextlib import suppress

from executor.model.errors import ExecutorError, RuntimeUnavailable
from executor.model.spec import Progress
from executor.runtimes.kubernetes.cluster import Cluster
from executor.runtimes.kubernetes.manifest import LABEL, PodTemplate
from executor.runtimes.kubernetes.pod import Pod

_STARTERS = 16
_CHECK_SECONDS = 5
# Listing costs as much as the namespace has pods, so a process does it seldom.
_TIDY_SECONDS = 300
_next_tidying: dict[str, float] = {}
_log = logging.getLogger("executor")


def _new_name() -> str:
    return f"executor-{secrets.token_hex(6)}"


class Supply:
    """Keeps `size` pods waiting. Whoever holds it calls `release`, and the last to do so closes the connection."""

    def __init__(self, template: PodTemplate, size: int) -> None:
        self.template = template
        self.size = size
        self._cluster = Cluster(template.settings)
        self._waiting: deque[Pod] = deque()
        self._starting: set[str] = set()
        self._holders = 1
        self._trouble: ExecutorError | None = None
        self._changed = threading.Condition()
        self._threads = [threading.Thread(target=self._remove_ended, name="executor-pool", daemon=True)]
        self._threads += [
            threading.Thread(target=self._refill, name="executor-pool", daemon=True)
            for _ in range(min(size, _STARTERS))
        ]
        for thread in self._threads:
            thread.start()

    def _remove_ended(self) -> None:
        """A killed owner's pod ends by itself, and only its entry stays."""
        if time.monotonic() < _next_tidying.get(self._cluster.pods_url, 0):
            return
        _next_tidying[self._cluster.pods_url] = time.monotonic() + _TIDY_SECONDS
        with suppress(RuntimeUnavailable):
            ended = "status.phase!=Pending,status.phase!=Running,status.phase!=Unknown"
            for name in self._cluster.names(labelSelector=f"{LABEL}=sandbox", fieldSelector=ended):
                self._cluster.delete(name)

    def _refill(self) -> None:
        while True:
            self._discard_ended()
            with self._changed:
                if not self.size:
                    return
                if len(self._waiting) + len(self._starting) >= self.size:
                    self._changed.wait(_CHECK_SECONDS)
                    continue
                self._starting.add(name := _new_name())
            pod, trouble = None, None
            try:
                pod = Pod(self._cluster, name, self.template, _log.info)
            except ExecutorError as error:
                trouble = error
            with self._changed:
                self._starting.remove(name)
                self._trouble = trouble
                self._waiting += [pod] if pod else []
                self._changed.notify_all()
                if trouble and self.size:
                    _log.warning("the pool could not start a pod: %s", trouble)
                    self._changed.wait_for(lambda: not self.size, _CHECK_SECONDS)

    def _discard_ended(self) -> None:
        with self._changed:
            ended = [pod for pod in self._waiting if not pod.is_waiting()]
            for pod in ended:
                self._waiting.remove(pod)
        for pod in ended:
            pod.stop()

    @property
    def ready(self) -> int:
        return len(self._waiting)

    def await_full(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._trouble or self.ready >= self.size)
            if self._trouble:
                raise self._trouble

    def take(self, progress: Progress) -> Pod:
        self._discard_ended()
        with self._changed:
            if self._waiting:
                self._changed.notify_all()
                return self._waiting.popleft()
        return Pod(self._cluster, _new_name(), self.template, progress)

    def hold(self) -> None:
        with self._changed:
            self._holders += 1

    def release(self) -> None:
        with self._changed:
            self._holders -= 1
            if self._holders:
                return
        self.drain()
        self._cluster.close()

    def drain(self) -> None:
        """Stop refilling, and delete the pods that wait."""
        with self._changed:
            self.size = 0
            self._changed.notify_all()
        for thread in self._threads:
            while thread.is_alive():
                # A pod that waits for a node would otherwise keep its thread for minutes.
                for name in list(self._starting):
                    with suppress(RuntimeUnavailable):
                        self._cluster.delete(name)
                thread.join(1)
        with self._changed:
            unused, self._waiting = self._waiting, deque()
        for pod in unused:
            pod.stop()
