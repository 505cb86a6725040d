"""`Stages` for asyncio: each stage runs on the thread of the sandbox or database that owns it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from executor.governance.documents import Authorisation, DryRun, StagedPlan
from executor.governance.stages import StagedRun, Stages
from executor.model.governance import Step, Workflow
from executor.model.result import OutputListener

T = TypeVar("T")


class AsyncStages:
    def __init__(self, stages: Stages, on_thread: Callable[[Callable[[], Any]], Awaitable[Any]]) -> None:
        self._stages = stages
        self._on_thread = on_thread

    async def _call(self, work: Callable[[], T]) -> T:
        value: T = await self._on_thread(work)
        return value

    async def plan(self, work: str | Step | Workflow, **ids: str | None) -> StagedPlan:
        return await self._call(partial(self._stages.plan, work, **ids))

    async def dry_run(self, plan: StagedPlan, on_output: OutputListener | None = None) -> DryRun:
        return await self._call(partial(self._stages.dry_run, plan, on_output))

    async def gate(self, plan: StagedPlan, dry_run: DryRun | None = None, **options: Any) -> Authorisation:
        return await self._call(partial(self._stages.gate, plan, dry_run, **options))

    async def run(
        self, plan: StagedPlan, gate: Authorisation, on_output: OutputListener | None = None
    ) -> StagedRun:
        return await self._call(partial(self._stages.run, plan, gate, on_output))
