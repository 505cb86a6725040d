"""A session for asyncio, derived from the synchronous one: each call runs on a thread, and can be cancelled."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, get_args

from executor.core.call import POLL_SECONDS, CallCancelled, SessionCall, this_thread
from executor.core.session import Session
from executor.model.errors import ExecutorError
from executor.model.governance import Answer
from executor.model.result import ApprovalRequest

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound=Session[Any])
Wrapped = TypeVar("Wrapped", covariant=True)

AsyncApprover = Callable[[ApprovalRequest], bool | Answer | Awaitable[bool | Answer]]

# How long a cancelled question may hold up its task. It will never run, so its record can be written later.
_QUESTION_SECONDS = 1
# On a call's thread: the event loop that made the call.
_loop: ContextVar[asyncio.AbstractEventLoop] = ContextVar("loop")


class AsyncWrapper(Protocol[Wrapped]):
    @property
    def sync(self) -> Wrapped: ...
    async def _on_thread(self, work: Callable[[], T]) -> T: ...


def awaitable(
    method: Callable[Concatenate[Wrapped, P], T],
) -> Callable[Concatenate[AsyncWrapper[Wrapped], P], Coroutine[Any, Any, T]]:
    """The coroutine for a method of the synchronous class, with the same signature and docstring."""

    @wraps(method)
    async def coroutine(self: AsyncWrapper[Wrapped], /, *arguments: P.args, **options: P.kwargs) -> T:
        bound: Callable[P, T] = getattr(self.sync, method.__name__)
        return await self._on_thread(partial(bound, *arguments, **options))

    return coroutine


class Forwarded(Generic[T]):
    """An attribute of the synchronous object. Reading it never waits."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: AsyncWrapper[object] | None, owner: type | None = None) -> T:
        value: Any = self if wrapper is None else getattr(wrapper.sync, self._name)
        return value  # type: ignore[no-any-return]

    def __set__(self, wrapper: AsyncWrapper[object], value: T) -> None:
        setattr(wrapper.sync, self._name, value)


def require_all_of(wrapped: type, wrapper: type) -> None:
    if missing := [name for name in dir(wrapped) if name[0] != "_" and not hasattr(wrapper, name)]:
        raise TypeError(f"{wrapper.__name__} lacks what {wrapped.__name__} has: {', '.join(missing)}")


class _Line:
    """Calls start in the order in which they were made, and those that wait need no thread.

    Unlike `asyncio.Lock`, it belongs to no event loop, and can be left from any thread.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._places: dict[Future[None], None] = {}

    def join(self) -> Future[None]:
        """The place is done once it is the first."""
        place: Future[None] = Future()
        # So that a cancelled task cannot cancel it.
        place.set_running_or_notify_cancel()
        with self._lock:
            self._places[place] = None
            self._admit_first()
        return place

    def leave(self, place: Future[None]) -> None:
        with self._lock:
            self._places.pop(place, None)
            self._admit_first()

    def _admit_first(self) -> None:
        first = next(iter(self._places), None)
        if first and not first.done():
            first.set_result(None)


class AsyncSession(Generic[S]):
    """`make` opens the synchronous session, and takes the keyword `approver`.

    A subclass names each method of that session, so that type checkers see it. One that is missing is an error.
    """

    task_id = Forwarded[str | None]()
    """Goes into the evidence of each action that names no other task."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            for session_type in get_args(base):
                require_all_of(session_type, cls)

    def __init__(self, noun: str, make: Callable[..., S], approver: AsyncApprover | None) -> None:
        self._noun = noun
        self._make = partial(make, approver=partial(self._ask, approver) if approver else None)
        self._session: S | None = None
        self._threads: ThreadPoolExecutor | None = None
        self._opening = threading.Lock()
        self._line = _Line()

    async def open(self) -> Self:
        """Start it, where `async with` does not suit. Then `close` must be awaited too."""
        # There is a thread for the running call, and one for each that waits for an approver.
        threads = self._threads = self._threads or ThreadPoolExecutor(sys.maxsize, "executor")
        try:
            await self._on_thread(partial(self._open, threads))
        except BaseException:
            await self.close()
            raise
        return self

    def _open(self, threads: ThreadPoolExecutor) -> None:
        with self._opening:
            if self._threads is not threads:
                raise self._not_open()
            self._session = self._session or self._make()

    async def close(self) -> None:
        """Interrupt the running action, and free all that was opened. What undo needs is kept."""
        if threads := self._threads:
            try:
                await self._finish(threads, self._close, SessionCall())
            finally:
                threads.shutdown(wait=False)

    def _close(self) -> None:
        with self._opening:
            try:
                if self._session:
                    self._session.close()
            finally:
                self._session = self._threads = None

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def interrupt(self) -> None:
        """Stop the running action, and any that waits for an approver. Its result has `interrupted` set."""
        if session := self._session:
            session.interrupt()

    @property
    def sync(self) -> S:
        """The synchronous object underneath."""
        if self._session is None:
            raise self._not_open()
        return self._session

    def _not_open(self) -> ExecutorError:
        return ExecutorError(f"this {self._noun} is not open. Use `async with`, or await its open().")

    def _ask(self, approver: AsyncApprover, request: ApprovalRequest) -> bool | Answer:
        answer = approver(request)
        if not inspect.isawaitable(answer):
            return answer

        async def awaited() -> bool | Answer:
            return await answer

        question, call = asyncio.run_coroutine_threadsafe(awaited(), _loop.get()), this_thread.current
        while not question.done():
            if call and call.cancelled and question.cancel():
                raise CallCancelled
            wait([question], POLL_SECONDS)
        return question.result()

    async def _on_thread(self, work: Callable[[], T]) -> T:
        place = self._line.join()
        leave_line = partial(self._line.leave, place)
        try:
            if not place.done():
                await asyncio.wrap_future(place)
            if self._threads is None:
                raise self._not_open()
            return await self._finish(self._threads, work, SessionCall(leave_line))
        finally:
            leave_line()

    @staticmethod
    async def _finish(threads: ThreadPoolExecutor, work: Callable[[], T], call: SessionCall) -> T:
        """If the task is cancelled, so is the call, and the task ends only once that has."""

        def as_that_call() -> T:
            _loop.set(loop)
            this_thread.prepared = call
            try:
                return work()
            finally:
                this_thread.prepared = None

        loop = asyncio.get_running_loop()
        outcome = loop.run_in_executor(threads, copy_context().run, as_that_call)
        try:
            return await asyncio.shield(outcome)
        except asyncio.CancelledError:
            call.cancel()
            outcome.add_done_callback(lambda done: done.cancelled() or done.exception())
            while not (await asyncio.wait([outcome], timeout=_QUESTION_SECONDS))[0] and not call.is_asking:
                pass
            raise
