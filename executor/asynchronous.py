"""`Sandbox` for asyncio. Each call runs the synchronous one on the sandbox's own thread."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Self, TypeVar, Unpack

from executor.model.changes import LogEntry
from executor.model.errors import ExecutorError
from executor.model.plan import Plan
from executor.model.result import ApprovalRequest, Job, Result
from executor.model.spec import Progress
from executor.model.verification import Verification
from executor.sandbox import PathLike, Sandbox, StreamOptions

T = TypeVar("T")


class AsyncSandbox:
    """Takes the arguments of `Sandbox`, and starts with `async with` or `await box.open()`.

    The approver may be a coroutine function. Cancelling a call kills its command.
    `on_output` is called on the sandbox's thread.
    """

    def __init__(
        self,
        workspace: PathLike = ".",
        policy: PathLike = "default",
        runtime: str = "auto",
        *,
        image: str | None = None,
        approver: Callable[[ApprovalRequest], bool | Awaitable[bool]] | None = None,
        progress: Progress | None = None,
    ) -> None:
        ask = partial(self._ask, approver) if approver else None
        self._make = partial(
            Sandbox, workspace, policy, runtime, image=image, approver=ask, progress=progress
        )
        self._sandbox: Sandbox | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._one_at_a_time = asyncio.Lock()
        self._question: Future[bool] | None = None

    def _ask(
        self, approver: Callable[[ApprovalRequest], bool | Awaitable[bool]], request: ApprovalRequest
    ) -> bool:
        answer = approver(request)
        if not inspect.isawaitable(answer):
            return answer

        async def wait() -> bool:
            return await answer

        self._question = asyncio.run_coroutine_threadsafe(wait(), self._loop)
        return self._question.result()

    async def _on_thread(self, work: Callable[[], T]) -> T:
        async with self._one_at_a_time:
            if self._thread is None:
                raise ExecutorError("this sandbox is not open. Use `async with`, or await its open().")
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
    def sync(self) -> Sandbox:
        """The `Sandbox` underneath, for its attributes."""
        if self._sandbox is None:
            raise ExecutorError("this sandbox is not open. Use `async with`, or await its open().")
        return self._sandbox

    def _open(self) -> None:
        self._sandbox = self._sandbox or self._make()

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
                await self._on_thread(lambda: self._sandbox.close() if self._sandbox else None)
            finally:
                thread, self._thread, self._sandbox = self._thread, None, None
                if thread:
                    thread.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def interrupt(self) -> None:
        if self._question:
            self._question.cancel()
        if self._sandbox:
            self._sandbox.interrupt()

    async def run(
        self, command: str, timeout: float | None = None, **options: Unpack[StreamOptions]
    ) -> Result:
        return await self._on_thread(partial(self.sync.run, command, timeout, **options))

    async def run_python(
        self, code: str, timeout: float | None = None, **options: Unpack[StreamOptions]
    ) -> Result:
        return await self._on_thread(partial(self.sync.run_python, code, timeout, **options))

    async def dry_run(
        self, command: str, timeout: float | None = None, **options: Unpack[StreamOptions]
    ) -> Result:
        return await self._on_thread(partial(self.sync.dry_run, command, timeout, **options))

    async def plan(self, command: str) -> Plan:
        return await self._on_thread(partial(self.sync.plan, command))

    async def undo(
        self, id: str | None = None, *, back_to: bool = False, skip_conflicts: bool = False
    ) -> LogEntry:
        return await self._on_thread(
            partial(self.sync.undo, id, back_to=back_to, skip_conflicts=skip_conflicts)
        )

    async def verify(self) -> Verification:
        return await self._on_thread(self.sync.verify)

    async def jobs(self) -> list[Job]:
        return await self._on_thread(self.sync.jobs)

    async def read_job(self, id: int) -> str:
        return await self._on_thread(partial(self.sync.read_job, id))

    async def kill_job(self, id: int) -> None:
        await self._on_thread(partial(self.sync.kill_job, id))
