"""`Sandbox` for asyncio. Each call runs the synchronous one on the sandbox's own thread."""

from functools import partial
from typing import Unpack

from executor.governance.threaded import AsyncApprover, Threaded
from executor.model.changes import LogEntry
from executor.model.plan import Plan
from executor.model.result import Job, Result
from executor.model.spec import Progress
from executor.model.verification import Verification
from executor.runtimes import RuntimeSource
from executor.shell.sandbox import PathLike, Sandbox, StreamOptions
from executor.shell.veto import Veto


class AsyncSandbox(Threaded[Sandbox]):
    """Takes the arguments of `Sandbox`, and starts with `async with` or `await box.open()`.

    The approver may be a coroutine function. Cancelling a call kills its command.
    `on_output` and `veto` are called on the sandbox's thread.
    """

    def __init__(
        self,
        workspace: PathLike = ".",
        policy: PathLike = "default",
        runtime: str | RuntimeSource = "auto",
        *,
        image: str | None = None,
        approver: AsyncApprover | None = None,
        progress: Progress | None = None,
        task_id: str | None = None,
        veto: Veto | None = None,
    ) -> None:
        make = partial(
            Sandbox, workspace, policy, runtime, image=image, progress=progress, task_id=task_id, veto=veto
        )
        super().__init__("sandbox", make, approver)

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

    async def read_file(self, path: PathLike | bytes, *, max_bytes: int | None = None) -> bytes:
        return await self._on_thread(partial(self.sync.read_file, path, max_bytes=max_bytes))

    async def write_file(self, path: PathLike | bytes, data: str | bytes) -> Result:
        return await self._on_thread(partial(self.sync.write_file, path, data))

    async def restart(self) -> None:
        await self._on_thread(self.sync.restart)

    async def plan(self, command: str) -> Plan:
        return await self._on_thread(partial(self.sync.plan, command))

    async def undo(
        self,
        id: str | None = None,
        *,
        back_to: bool = False,
        skip_conflicts: bool = False,
        request_id: str | None = None,
        task_id: str | None = None,
    ) -> LogEntry:
        return await self._on_thread(
            partial(
                self.sync.undo,
                id,
                back_to=back_to,
                skip_conflicts=skip_conflicts,
                request_id=request_id,
                task_id=task_id,
            )
        )

    async def verify(self) -> Verification:
        return await self._on_thread(self.sync.verify)

    async def jobs(self) -> list[Job]:
        return await self._on_thread(self.sync.jobs)

    async def read_job(self, id: int) -> str:
        return await self._on_thread(partial(self.sync.read_job, id))

    async def kill_job(self, id: int) -> None:
        await self._on_thread(partial(self.sync.kill_job, id))
