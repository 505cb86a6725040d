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
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from executor.core.call import POLL_SECONDS, SessionCall, this_thread
from executor.model.errors import ExecutorError

T = TypeVar("T")

# The calls whose approvers this code runs inside. A context variable, because an async approver changes threads.
_asked_by: ContextVar[tuple[SessionCall, ...]] = ContextVar("asked_by", default=())


class Turn:
    """`noun` names the session in messages."""

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._owner = os.getpid()
        self._lock = threading.Lock()
        # The calls whose questions are open. Each but the first was made by the approver of the one before.
        self._questions: set[SessionCall] = set()
        self._answered = threading.Condition()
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
        while not self._lock.acquire(timeout=POLL_SECONDS):
            call.raise_if_cancelled()
        try:
            if call not in self._calls:
                self._calls.add(call)
                call.at_end.append(lambda: self._calls.discard(call))
            self.require_open()
            yield
        finally:
            if os.getpid() == self._owner:
                self._lock.release()

    @contextmanager
    def _question(self, call: SessionCall) -> Iterator[None]:
        """An approver's own actions may need its answer too, so a question waits for all but those around it."""
        try:
            with self._answered:
                while not self._questions.issubset(_asked_by.get()):
                    call.raise_if_cancelled()
                    self._answered.wait(POLL_SECONDS)
                self._questions.add(call)
            call.raise_if_cancelled()
            yield
        finally:
            if os.getpid() == self._owner:
                with self._answered:
                    self._questions.discard(call)
                    self._answered.notify_all()

    def ask(self, call: SessionCall, approver: Callable[[Any], T], request: object) -> T:
        """Give up the turn until the approver has answered. The session may be closed by then."""

        def answer(request: object) -> T:
            outside = _asked_by.set((*_asked_by.get(), call))
            try:
                return approver(request)
            finally:
                _asked_by.reset(outside)

        call.is_asking = True
        self._lock.release()
        try:
            call.give_way()
            with self._question(call):
                return call.invoke(answer, request)
        finally:
            # In a child that the approver forked, the thread that has the turn is gone.
            if os.getpid() == self._owner:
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
