"""A guest that starts, and indexes a kept copy, while the host is still indexing the workspace."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress

from executor.model.errors import ExecutorError
from executor.model.spec import Instance, Runtime, SandboxSpec
from executor.runtimes.link import GUEST_COMMAND, REMOTE_GUEST, GuestLink
from executor.runtimes.verification.probes import plant_variable

_PATIENCE = 120


class HeadStart:
    """Until `take` or `close`, nobody else may use the runtime. The guest is not verified, and is given nothing."""

    def __init__(self, runtime: Runtime, spec: SandboxSpec, roots: Iterable[str]) -> None:
        self._spec = spec
        self._started: tuple[Instance, GuestLink] | None = None
        plant_variable()
        self._thread = threading.Thread(target=self._start, args=[runtime, roots], name="executor-head-start")
        self._thread.start()

    def _start(self, runtime: Runtime, roots: Iterable[str]) -> None:
        # Whatever fails here fails again in the usual start, which reports it.
        with suppress(ExecutorError, OSError):
            instance = runtime.start(self._spec, GUEST_COMMAND)
            try:
                link = GuestLink(instance)
                link.send_guest(REMOTE_GUEST)
                link.request(b"mirror", b"index", *map(os.fsencode, roots), patience=_PATIENCE)
            except BaseException:
                instance.stop()
                raise
            self._started = instance, link

    def take(self, spec: SandboxSpec | None) -> tuple[Instance, GuestLink] | None:
        """The guest, once, if it is the one that `spec` asks for."""
        self._thread.join()
        started, self._started = self._started, None
        if started and spec != self._spec:
            started[0].stop()
            return None
        return started

    def close(self) -> None:
        self.take(None)
