"""One call at a time in a session. This is the locking rule, for sandboxes and databases alike.

There are four locks. Whoever waits for one holds none that comes after it.

1. The question: an approver is asked one thing at a time.
2. The turn: one call at a time uses a session, and no call holds the turns of two.
3. The workspace's lock, which all processes share. An action holds it from its plan to its record.
4. The watcher's lock (shell/watcher.py), which keeps a call and the watcher of jobs apart.

No code of the caller's can keep a guard from its work:

- An approver is asked with only the question held. It may use the session, and so may other threads.
- A listener holds no lock, since its action runs on another thread (call.py).
- A veto and `progress` run in mid-action. While a veto runs, the watcher has its lock.
- A call from inside a listener, a veto or `progress` could wait for itself, and is refused.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from executor.core.call import POLL_SECONDS, SessionCall, this_thread
from executor.model.errors import ExecutorError

T = TypeVar("T")

# The sessions whose approver is running. A context variable, because an async approver changes threads.
_asking: ContextVar[tuple["Turn", ...]] = ContextVar("asking", default=())


def _acquire(lock: threading.Lock, call: SessionCall) -> None:
    while not lock.acquire(timeout=POLL_SECONDS):
        call.raise_if_cancelled()


class Turn:
    """`noun` names the session in messages."""

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._question = threading.Lock()
        # Those that have had the turn, and have not ended.
        self._calls: set[SessionCall] = set()
        self._is_closed = False

    def require_open(self) -> None:
        if os.getpid() != self._owner:
            raise ExecutorError(
                f"this {self._noun} belongs to the process that opened it. Open one in this process."
            )
        if self._is_closed:
            raise ExecutorError(f"this {self._noun} is closed.")

    def _unfinished_among(self, call: SessionCall | None) -> SessionCall | None:
        """Of `call` and those that it was made inside, one that is in mid-action here."""
        while call and (call.is_asking or call not in self._calls):
            call = call.outer
        return call

    @contextmanager
    def taken(self, call: SessionCall) -> Iterator[None]:
        self.require_open()
        if self._unfinished_among(call.outer):
            raise ExecutorError(
                f"this {self._noun} is in the middle of an action, so it cannot be used from that action's "
                "on_output, on_rows, veto or progress. Make the call afterwards, or on a second one."
            )
        _acquire(self._lock, call)
        try:
            if call not in self._calls:
                self._calls.add(call)
                call.at_end.append(lambda: self._calls.discard(call))
            self.require_open()
            yield
        finally:
            self._lock.release()

    def ask(self, call: SessionCall, approver: Callable[[Any], T], request: object) -> T:
        """Give up the turn until the approver has answered. The session may be closed by then."""

        def answer(request: object) -> T:
            outside = _asking.set((*_asking.get(), self))
            try:
                return approver(request)
            finally:
                _asking.reset(outside)

        call.is_asking = True
        self._lock.release()
        try:
            if call.on_question:
                call.on_question()
            with ExitStack() as stack:
                # An approver's own actions may need its answer too.
                if self not in _asking.get():
                    _acquire(self._question, call)
                    stack.callback(self._question.release)
                call.raise_if_cancelled()
                return call.invoke(answer, request)
        finally:
            with call.deferring_keyboard():
                self._lock.acquire()
            call.is_asking = False

    def interrupt(self) -> None:
        if os.getpid() == self._owner:
            for call in self._calls.copy():
                call.cancel()

    def close(self, release: Callable[[], None]) -> None:
        """Cancel all calls, and call `release` with the turn. From inside an action, that waits for its end."""
        if os.getpid() != self._owner:
            return
        self._is_closed = True
        self.interrupt()
        if unfinished := self._unfinished_among(this_thread.current):
            unfinished.at_end.append(lambda: self.close(release))
            return
        with self._lock:
            release()
