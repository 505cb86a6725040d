"""A thread that keeps watch between commands, for as long as background jobs run."""

import select
import threading
import time
from collections.abc import Callable

_LONGEST_SLEEP_MS = 200


class Sentry:
    def __init__(self, lock: threading.RLock, patrol: Callable[[], list[int] | None]) -> None:
        """`patrol` runs under `lock`. It gives the descriptors to wait on next, or None when the watch is over."""
        self._lock = lock
        self._patrol = patrol
        self._on_duty = False

    def post(self) -> None:
        """Call with the lock held."""
        if not self._on_duty:
            self._on_duty = True
            threading.Thread(target=self._watch, name="executor-sentry", daemon=True).start()

    def _watch(self) -> None:
        while True:
            with self._lock:
                started = time.monotonic()
                self._on_duty = False
                if (descriptors := self._patrol()) is None:
                    return
                self._on_duty = True
            # A job that writes without pause must not take the lock, or a core, for itself.
            time.sleep(2 * (time.monotonic() - started))
            poller = select.poll()
            for fd in descriptors:
                poller.register(fd, select.POLLIN)
            poller.poll(_LONGEST_SLEEP_MS)
