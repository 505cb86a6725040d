"""Named sandboxes: opened once, shared by their callers, closed when idle. All of it runs on the event loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from shlex import quote
from typing import Any

from executor import AsyncSandbox, ExecutorError, History, InputError
from executor.policy.load import load_policy
from executor.service.offer import Offer, policy_name, real_folder
from executor.service.places import checked_name
from executor.service.shapes import Opening

Listener = Callable[[str], object]


class NotFound(ExecutorError):
    """Nothing has that name."""


class Conflict(ExecutorError):
    """The name is taken by a sandbox with other settings, or the sandbox was closed during the call."""


class Overloaded(ExecutorError):
    """Nothing ran, and the call may be made again."""


class Retired(Overloaded):
    """The service is ending."""


@dataclass(frozen=True, slots=True)
class Capacity:
    sandboxes: int = 64
    calls: int = 32
    idle_seconds: float = 1800


class Calls:
    """The tasks that use one sandbox or database."""

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = name, limit
        self.tasks: set[asyncio.Task[Any]] = set()
        self._last = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0 if self.tasks else time.monotonic() - self._last

    @contextmanager
    def admit(self) -> Iterator[None]:
        if len(self.tasks) >= self._limit:
            raise Overloaded(f"{self._name} already has {self._limit} calls (--max-calls). Nothing ran.")
        task = asyncio.current_task()
        assert task is not None
        self.tasks.add(task)
        try:
            yield
        finally:
            self.tasks.discard(task)
            self._last = time.monotonic()

    async def cancel(self) -> None:
        tasks = list(self.tasks)
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Slot:
    def __init__(self, name: str, workspace: str, policy: str, offer: Offer, limit: int) -> None:
        self.name, self.workspace, self.policy = name, workspace, policy
        self.calls = Calls(f"sandbox {name}", limit)
        self._listeners: set[Listener] = set()
        # Held across a sequence of calls that nothing may come between.
        self.turn = asyncio.Lock()
        self.runtime: str | None = None
        self._offer = offer
        self._loop = asyncio.get_running_loop()
        self.box = AsyncSandbox(
            workspace, policy, offer.runtime_for(policy), image=offer.image, progress=self._progress
        )
        self.opened: asyncio.Task[None]

    def _progress(self, line: str) -> None:
        for listener in list(self._listeners):
            self._loop.call_soon_threadsafe(listener, line)

    async def open(self, folder: str | None) -> None:
        self._offer.check_trust(self.policy)
        self.longest_timeout = load_policy(self.policy, self.workspace).limits.seconds
        try:
            await self.box.open()
            # A link may have been swapped since the path was judged.
            self._offer.workspace(self.box.sync.workspace)
            if folder and (entered := await self.box.run(f"cd -- {quote(folder)}")).status:
                raise InputError(f"the shell cannot start in {folder}: {entered.reason or entered.stderr}")
        except BaseException:
            await self.box.close()
            raise
        self.runtime = self.box.sync.runtime

    async def ready(self, progress: Listener) -> "Slot":
        """Wait until it is open. The opening goes on even if this caller leaves."""
        self._listeners.add(progress)
        try:
            await asyncio.shield(self.opened)
        finally:
            self._listeners.discard(progress)
        return self

    async def diff(self, id: str | None) -> str:
        return await asyncio.to_thread(History(self.workspace).diff, id)

    async def close(self) -> None:
        await self.calls.cancel()
        self.opened.cancel()
        await asyncio.gather(self.opened, return_exceptions=True)
        await self.box.close()

    def describe(self) -> dict[str, object]:
        about = {name: getattr(self, name) for name in ("name", "workspace", "policy", "runtime")}
        return {**about, "calls": len(self.calls.tasks), "idle_seconds": round(self.calls.idle_seconds, 1)}


class Pool:
    def __init__(self, offer: Offer, capacity: Capacity) -> None:
        self.offer, self.capacity = offer, capacity
        self.slots: dict[str, Slot] = {}
        self.retired = False
        self.opened = 0
        self.on_empty: Callable[[], object] = lambda: None
        self._closing: set[asyncio.Task[None]] = set()

    def find(self, name: str) -> Slot:
        if name not in self.slots:
            raise NotFound(
                f"no sandbox is called {name}. It was never opened, was closed, or was idle too long."
            )
        return self.slots[name]

    def ensure(self, name: str, opening: Opening) -> Slot:
        """The sandbox of that name. A new one is still opening: await its `ready`."""
        if self.retired:
            raise Retired("the service is ending. Nothing ran.")
        if slot := self.slots.get(checked_name(name)):
            workspace = real_folder(opening.workspace or slot.workspace)
            if (workspace, policy_name(opening.policy or slot.policy)) != (slot.workspace, slot.policy):
                raise Conflict(
                    f"sandbox {name} is open on {slot.workspace} under policy {slot.policy}. "
                    f"Use another name, or close it: executor serve close {name}"
                )
            self.offer.check_rest(opening, workspace)
            return slot
        workspace = self.offer.workspace(opening.workspace or opening.workspace_if_new)
        policy = self.offer.policy(opening.policy)
        self.offer.check_rest(opening, workspace)
        if len(self.slots) >= self.capacity.sandboxes:
            raise Overloaded(f"{len(self.slots)} sandboxes are open (--max-sandboxes). Nothing ran.")
        slot = self.slots[name] = Slot(name, workspace, policy, self.offer, self.capacity.calls)
        slot.opened = asyncio.create_task(slot.open(opening.folder))
        slot.opened.add_done_callback(lambda task: self._after_opening(slot, task))
        return slot

    def _after_opening(self, slot: Slot, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception() is None:
            self.opened += 1
        elif self.slots.get(slot.name) is slot:
            self._forget(slot.name)

    def _forget(self, name: str) -> None:
        del self.slots[name]
        if not self.slots:
            self.on_empty()

    def close(self, name: str) -> Awaitable[None]:
        """The name is free at once, and the closing goes on even if its caller leaves."""
        task = asyncio.create_task(self.find(name).close())
        self._forget(name)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        return asyncio.shield(task)

    def close_idle(self) -> None:
        for name, slot in list(self.slots.items()):
            if slot.opened.done() and slot.calls.idle_seconds > self.capacity.idle_seconds:
                self.close(name)

    async def close_all(self) -> None:
        self.retired = True
        await asyncio.gather(*map(self.close, list(self.slots)), *self._closing, return_exceptions=True)
