"""A thread that guards the workspace from background jobs, whenever no call is doing that itself."""

import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LONGEST_SLEEP_MS = 200
# Most waits are over sooner, and need no stand-in.
_SHORT_WAIT_SECONDS = 0.02


class JobWatcher:
    """A call holds `lock` while it uses the sandbox or the workspace's index. core/turn.py has the rule.

    `check` runs under that lock. It gives the descriptors to wait on next.
    """

    def __init__(self, has_jobs: Callable[[], bool], check: Callable[[], list[int]]) -> None:
        # Re-entrant, since the garbage collector may close a sandbox on any thread.
        self.lock = threading.RLock()
        self._has_jobs = has_jobs
        self._check = check
        self._is_running = False
        self._stands_in = False

    def start(self, delay: float = 0) -> None:
        """Call with the lock held. It goes on for as long as there are jobs."""
        if not self._is_running:
            threading.Thread(target=self._watch, args=[delay], name="executor-watcher", daemon=True).start()
            self._is_running = True

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """For a call that holds the lock, while it waits for something else.

        The watcher runs even with no job: while the call has the workspace, no other process can watch its own.
        """
        self.start(_SHORT_WAIT_SECONDS)
        self._stands_in, pid = True, os.getpid()
        self.lock.release()
        try:
            yield
        finally:
            # In a forked child, the thread that may hold it is gone.
            self.lock.acquire(blocking=os.getpid() == pid)
            self._stands_in = False

    def _watch(self, delay: float) -> None:
        time.sleep(delay)
        while True:
            with self.lock:
                started = time.monotonic()
                self._is_running = False
                if not (self._has_jobs() or self._stands_in):
                    return
                descriptors = self._check()
                self._is_running = True
            # A job that writes without pause must not take the lock, or a core, for itself.
            time.sleep(2 * (time.monotonic() - started))
            poller = select.poll()
            for fd in descriptors:
                poller.register(fd, select.POLLIN)
            poller.poll(_LONGEST_SLEEP_MS)
