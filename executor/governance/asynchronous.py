"""`Stages` for asyncio."""

from collections.abc import Callable
from typing import TypeVar

from executor.core.asynchronous import AsyncWrapper, Forwarded, awaitable, require_all_of
from executor.governance.stages import Stages
from executor.model.governance import Identity

T = TypeVar("T")


class AsyncStages:
    """The methods of `Stages` as coroutines. They take their turn with the other calls of `session`."""

    def __init__(self, stages: Stages, session: AsyncWrapper[object]) -> None:
        self.sync = stages
        self._session = session

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await self._session._on_thread(work)

    providers = Forwarded[list[Identity]]()
    """What is open to run a step."""

    plan = awaitable(Stages.plan)
    dry_run = awaitable(Stages.dry_run)
    gate = awaitable(Stages.gate)
    run = awaitable(Stages.run)


require_all_of(Stages, AsyncStages)
