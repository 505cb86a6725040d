"""Doing work on a second thread, while its callbacks still run on the caller's, in order."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

from executor.model.errors import ExecutorError

T = TypeVar("T")

# However small they are, no more callbacks than this wait.
_MOST_WAITING = 1000


def require_process(owner: int) -> None:
    """A callback may fork. Its child must not go on with the parent's action."""
    if os.getpid() != owner:
        raise ExecutorError("this action belongs to the process that started it.")


def _settle(future: "Future[T]", work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


class CallbackQueue:
    """It is full when the sizes of the callbacks that wait add up to `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._callbacks: SimpleQueue[tuple[Callable[[], object], int]] = SimpleQueue()
        # Each thread writes only one of these.
        self._size_posted = self._size_served = 0
        self._has_room = threading.Event()

    def post(self, callback: Callable[[], object], size: int = 0) -> None:
        size = max(size, self._capacity // _MOST_WAITING)
        self._size_posted += size
        self._callbacks.put((callback, size))

    def request(self, callback: Callable[[], T]) -> "Future[T]":
        answer: Future[T] = Future()
        self.post(lambda: _settle(answer, callback))
        return answer

    @staticmethod
    def wait_for(answer: "Future[Any]", seconds: float) -> bool:
        return bool(wait([answer], seconds).done)

    def _is_full(self) -> bool:
        return self._size_posted - self._size_served >= self._capacity

    def stays_full(self, seconds: float) -> bool:
        if self._is_full():
            self._has_room.clear()
            if self._is_full():
                self._has_room.wait(seconds)
        return self._is_full()

    def serve(self, work: Callable[[], T], cancel: Callable[[bool], None]) -> T:
        """Run the callbacks until `work` has ended. `cancel` must end it, and is told if Ctrl-C is the cause."""
        owner = os.getpid()
        outcome: Future[T] = Future()
        outcome.add_done_callback(lambda _: self.post(lambda: None))
        worker = threading.Thread(
            target=copy_context().run, args=[_settle, outcome, work], name="executor-action", daemon=True
        )
        try:
            worker.start()
            while not (outcome.done() and self._callbacks.empty()):
                try:
                    callback, size = self._callbacks.get()
                    self._size_served += size
                    self._has_room.set()
                    callback()
                except KeyboardInterrupt:
                    cancel(True)
                require_process(owner)
        except BaseException:
            cancel(False)
            if os.getpid() == owner and not outcome.cancel():
                wait([outcome])
            raise
        return outcome.result()
