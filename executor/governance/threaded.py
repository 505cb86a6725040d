"""A front for asyncio: each call runs the synchronous one on a thread of its own, and cancelling interrupts it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Generic, Protocol, Self, TypeVar

from executor.governance.async_stages import AsyncStages
from executor.governance.stages import Stages
from executor.model.errors import ExecutorError
from executor.model.governance import Answer
from executor.model.result import ApprovalRequest


class Front(Protocol):
    def interrupt(self) -> None: ...
    def close(self) -> None: ...
    @property
    def stages(self) -> Stages: ...


F = TypeVar("F", bound=Front)
T = TypeVar("T")
AsyncApprover = Callable[[ApprovalRequest], bool | Answer | Awaitable[bool | Answer]]


class Threaded(Generic[F]):
    """`make` takes the keyword `approver`. `noun` names the front in messages."""

    def __init__(self, noun: str, make: Callable[..., F], approver: AsyncApprover | None) -> None:
        self._noun = noun
        self._make = partial(make, approver=partial(self._ask, approver) if approver else None)
        self._front: F | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._one_at_a_time = asyncio.Lock()
        self._question: Future[bool | Answer] | None = None

    def _not_open(self) -> ExecutorError:
        return ExecutorError(f"this {self._noun} is not open. Use `async with`, or await its open().")

    def _ask(self, approver: AsyncApprover, request: ApprovalRequest) -> bool | Answer:
        answer = approver(request)
        if not inspect.isawaitable(answer):
            return answer

        async def wait() -> bool | Answer:
            return await answer

        self._question = asyncio.run_coroutine_threadsafe(wait(), self._loop)
        return self._question.result()

    async def _on_thread(self, work: Callable[[], T]) -> T:
        async with self._one_at_a_time:
            if self._thread is None:
                raise self._not_open()
            self._loop = asyncio.get_running_loop()
            call = self._loop.run_in_executor(self._thread, work)
            try:
                return await asyncio.shield(call)
            except asyncio.CancelledError:
                # The call may not have reached its command yet, so once is not enough.
                while not call.done():
                    self.interrupt()
                    await asyncio.wait([call], timeout=0.02)
                if not call.cancelled():
                    call.exception()
                raise

    @property
    def sync(self) -> F:
        """The synchronous object underneath, for its attributes."""
        if self._front is None:
            raise self._not_open()
        return self._front

    @property
    def stages(self) -> AsyncStages:
        return AsyncStages(self.sync.stages, self._on_thread)

    def _open(self) -> None:
        self._front = self._front or self._make()

    async def open(self) -> Self:
        self._thread = self._thread or ThreadPoolExecutor(1, "executor")
        try:
            await self._on_thread(self._open)
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self) -> None:
        if self._thread is not None:
            self.interrupt()
            try:
                await self._on_thread(lambda: self._front.close() if self._front else None)
            finally:
                thread, self._thread, self._front = self._thread, None, None
                if thread:
                    thread.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def interrupt(self) -> None:
        if self._question:
            self._question.cancel()
        if self._front:
            self._front.interrupt()
