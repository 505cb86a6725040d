"""One call of a session's public method: stopping it, and running the caller's callbacks for it."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from executor.core.callbacks import CallbackQueue, require_process
from executor.model.errors import ExecutorError
from executor.model.result import Interrupted, Listener, Result
from executor.model.spec import Progress

T = TypeVar("T")

# How often a call that waits for something else looks whether it was cancelled.
POLL_SECONDS = 0.02


class CallCancelled(ExecutorError):
    """A call was stopped while it waited."""

    def __init__(self) -> None:
        super().__init__("interrupted while it waited. Nothing was done.")


class _ThisThread(threading.local):
    current: "SessionCall | None" = None
    # Made by an async front, so that it can cancel the call that this thread makes next.
    prepared: "SessionCall | None" = None


this_thread = _ThisThread()


class SessionCall:
    """`give_way` is called, on any thread, when it has only an approver or its listener left to wait for."""

    def __init__(self, give_way: Callable[[], object] = lambda: None) -> None:
        self.give_way = give_way
        self._owner = os.getpid()
        self.cancelled = False
        self.by_keyboard = False
        self.is_asking = False
        # The call from inside whose callback this one was made.
        self.outer: SessionCall | None = None
        self.at_end: list[Callable[[], object]] = []
        self._defers_keyboard = False
        self._callbacks: CallbackQueue | None = None
        self._listener_error: BaseException | None = None
        # Re-entrant, since a signal's handler may cancel.
        self._lock = threading.RLock()
        self._pipe: tuple[int, int] | None = None

    def cancel(self, by_keyboard: bool = False) -> None:
        """From any thread, at any time."""
        if os.getpid() != self._owner:
            return
        with self._lock:
            if self._pipe and not self.cancelled:
                os.write(self._pipe[1], b"x")
            self.cancelled = True
            self.by_keyboard |= by_keyboard

    def fileno(self) -> int:
        """Can be read once the call is cancelled."""
        with self._lock:
            if self._pipe is None:
                self._pipe = os.pipe()
                if self.cancelled:
                    os.write(self._pipe[1], b"x")
            return self._pipe[0]

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise CallCancelled

    @contextmanager
    def deferring_keyboard(self) -> Iterator[None]:
        """Ctrl-C cancels the call, and is raised when that has ended. A program's own handler stays."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        takes_over = on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if takes_over:
            signal.signal(signal.SIGINT, lambda *_: self.cancel(by_keyboard=True))
        self._defers_keyboard = True
        try:
            yield
        finally:
            self._defers_keyboard = False
            if takes_over:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def invoke(self, callback: Callable[[Any], T], argument: object) -> T:
        """Call an approver or a veto, on the caller's thread."""
        if self._callbacks is None:
            value = callback(argument)
            require_process(self._owner)
            return value
        answer = self._callbacks.request(partial(callback, argument))
        while not self._callbacks.wait_for(answer, POLL_SECONDS):
            if self.cancelled and answer.cancel():
                raise CallCancelled
        return answer.result()

    def notify(self, listener: Listener, kind: object, data: Sized) -> None:
        """Pass output or rows on. It never waits, and what the listener raises cancels the call."""
        if self._callbacks is None:
            self._tell(listener, kind, data)
        else:
            self._callbacks.post(partial(self._tell, listener, kind, data), len(data))

    def _tell(self, listener: Listener, kind: object, data: Sized) -> None:
        if self._listener_error is None:
            try:
                listener(kind, data)
            except BaseException as error:
                if os.getpid() != self._owner:
                    raise
                self._listener_error = error
                self.cancel(by_keyboard=isinstance(error, KeyboardInterrupt))

    def listener_is_behind(self) -> bool:
        """Whether to hold further output back. It waits a moment for the listener first."""
        return self._callbacks is not None and self._callbacks.stays_full(POLL_SECONDS)

    def report(self, progress: Progress, line: str) -> None:
        # Only the main thread gets Ctrl-C, and a slow step on another must end all the same.
        if self.by_keyboard and not self._defers_keyboard:
            raise CallCancelled
        progress(line)

    def perform(self, work: Callable[["SessionCall"], T], backlog: int) -> T:
        self.outer, this_thread.current = this_thread.current, self
        try:
            value = self._beside_callbacks(work, backlog) if backlog else work(self)
        except CallCancelled:
            if self.by_keyboard:
                raise KeyboardInterrupt from None
            raise
        finally:
            this_thread.current = self.outer
            self._end()
        if self.by_keyboard:
            raise Interrupted(value) if isinstance(value, Result) else KeyboardInterrupt
        if self._listener_error:
            raise self._listener_error
        return value

    def _beside_callbacks(self, work: Callable[["SessionCall"], T], backlog: int) -> T:
        def work_for_this_call() -> T:
            this_thread.current = self
            try:
                return work(self)
            finally:
                self.give_way()

        self._callbacks = CallbackQueue(backlog)
        return self._callbacks.serve(work_for_this_call, self.cancel)

    def _end(self) -> None:
        with self._lock:
            pipe, self._pipe = self._pipe, None
        for fd in pipe or ():
            os.close(fd)
        while self.at_end:
            self.at_end.pop(0)()


def perform(work: Callable[[SessionCall], T], backlog: int = 0) -> T:
    """Do `work` as one call. Give `backlog` if it has a listener: how many bytes or rows may wait for that.

    The work is then done on a second thread, so that a listener which blocks can hold no guard and no lock.
    """
    call, this_thread.prepared = this_thread.prepared or SessionCall(), None
    return call.perform(work, backlog)


def report_progress(progress: Progress, line: str) -> None:
    """For a step that is not told which call it works for, if any."""
    if this_thread.current:
        this_thread.current.report(progress, line)
    else:
        progress(line)
