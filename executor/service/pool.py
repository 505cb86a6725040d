"""Named sandboxes: opened once, and shared by their callers. All of it runs on the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from shlex import quote
from typing import Any

from executor import AsyncSandbox, ExecutorError, History, InputError
from executor.policy.load import load_policy
from executor.service.client import checked_name
from executor.service.config import ServiceConfig, policy_name, real_folder
from executor.service.schemas import OpeningBody

ProgressListener = Callable[[str], object]

_SILENT_WAIT_SECONDS = 1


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


class ActiveCalls:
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


class NamedSandbox:
    """A sandbox, and what its callers share. It starts to open at once, and is used inside `ready`."""

    def __init__(
        self,
        name: str,
        workspace: str,
        policy: str,
        folder: str | None,
        config: ServiceConfig,
        max_calls: int,
    ) -> None:
        self.name, self.workspace, self.policy = name, workspace, policy
        self.calls = ActiveCalls(f"sandbox {name}", max_calls)
        self.runtime: str | None = None
        self.policy_in_force = policy
        # Where its shell starts, until a caller has been told that the shell is new.
        self.new_shell_in: str | None = folder or workspace
        self._config = config
        self._listeners: list[ProgressListener] = []
        self._turn = asyncio.Lock()
        self._on_interrupt: Callable[[], object] | None = None
        self._loop = asyncio.get_running_loop()
        self.box = AsyncSandbox(
            workspace, policy, config.runtime_for(policy), image=config.image, progress=self._progress
        )
        self.opened = asyncio.create_task(self._open(folder))

    def _progress(self, line: str) -> None:
        for listener in list(self._listeners):
            self._loop.call_soon_threadsafe(listener, line)

    async def _open(self, folder: str | None) -> float:
        """Gives the longest timeout that the policy allows."""
        self._config.check_trust(self.policy)
        policy = load_policy(self.policy, self.workspace)
        self.policy_in_force = policy.name
        try:
            await self.box.open()
            # A link may have been swapped since the path was judged.
            self._config.workspace(self.box.sync.workspace)
            if folder and (entered := await self.box.run(f"cd -- {quote(folder)}")).status:
                raise InputError(f"the shell cannot start in {folder}: {entered.reason or entered.stderr}")
        except BaseException:
            await self.box.close()
            raise
        self.runtime = self.box.sync.runtime
        return policy.limits.seconds

    @property
    def longest_timeout(self) -> float:
        return self.opened.result()

    @asynccontextmanager
    async def ready(self, progress: ProgressListener) -> AsyncIterator[None]:
        """Wait until it is open, and hear its progress for the block. The opening goes on if this caller leaves."""
        self._listeners.append(progress)
        try:
            await asyncio.shield(self.opened)
            yield
        finally:
            self._listeners.remove(progress)

    @asynccontextmanager
    async def turn(
        self, progress: ProgressListener | None = None, on_interrupt: Callable[[], object] | None = None
    ) -> AsyncIterator[None]:
        """Keep other callers' commands out for the block. `progress` is told if the wait for that is long."""
        line = f"Waiting for an earlier call on sandbox {self.name}"
        notice = self._loop.call_later(_SILENT_WAIT_SECONDS, progress, line) if progress else None
        try:
            await self._turn.acquire()
        finally:
            if notice:
                notice.cancel()
        self._on_interrupt = on_interrupt
        try:
            yield
        finally:
            self._on_interrupt = None
            self._turn.release()

    def interrupt(self) -> None:
        self.box.interrupt()
        if self._on_interrupt:
            self._on_interrupt()

    async def diff(self, id: str | None, paths: Iterable[str] = ()) -> str:
        return await asyncio.to_thread(History(self.workspace).diff, id, paths)

    async def close(self) -> None:
        await self.calls.cancel()
        self.opened.cancel()
        await asyncio.gather(self.opened, return_exceptions=True)
        await self.box.close()

    def describe(self) -> dict[str, object]:
        about = {name: getattr(self, name) for name in ("name", "workspace", "runtime")} | {
            "policy": self.policy_in_force
        }
        return {**about, "calls": len(self.calls.tasks), "idle_seconds": round(self.calls.idle_seconds, 1)}


class SandboxPool:
    def __init__(self, config: ServiceConfig, capacity: Capacity) -> None:
        self.config, self.capacity = config, capacity
        self.sandboxes: dict[str, NamedSandbox] = {}
        self.retired = False
        self.opened = 0
        self.on_empty: Callable[[], object] = lambda: None
        self._closing: set[asyncio.Task[None]] = set()

    def find(self, name: str) -> NamedSandbox:
        if name not in self.sandboxes:
            raise NotFound(
                f"no sandbox is called {name}. It was never opened, was closed, or was idle too long."
            )
        return self.sandboxes[name]

    def ensure(self, name: str, opening: OpeningBody) -> NamedSandbox:
        """The sandbox of that name. A new one is still opening."""
        if self.retired:
            raise Retired("the service is ending. Nothing ran.")
        if sandbox := self.sandboxes.get(checked_name(name)):
            workspace = real_folder(opening.workspace or sandbox.workspace)
            policy = policy_name(opening.policy or sandbox.policy)
            if workspace != sandbox.workspace or policy not in (sandbox.policy, sandbox.policy_in_force):
                raise Conflict(
                    f"sandbox {name} is open on {sandbox.workspace} under policy {sandbox.policy_in_force}. "
                    f"Use another name, or close it: executor serve close {name}"
                )
            self.config.check_opening(opening, workspace)
            return sandbox
        workspace = self.config.workspace(opening.workspace or opening.workspace_if_new)
        policy = self.config.policy(opening.policy)
        self.config.check_opening(opening, workspace)
        if len(self.sandboxes) >= self.capacity.sandboxes:
            raise Overloaded(f"{len(self.sandboxes)} sandboxes are open (--max-sandboxes). Nothing ran.")
        sandbox = self.sandboxes[name] = NamedSandbox(
            name, workspace, policy, opening.folder, self.config, self.capacity.calls
        )
        sandbox.opened.add_done_callback(lambda task: self._after_opening(sandbox, task))
        return sandbox

    def _after_opening(self, sandbox: NamedSandbox, task: asyncio.Task[float]) -> None:
        if not task.cancelled() and task.exception() is None:
            self.opened += 1
        elif self.sandboxes.get(sandbox.name) is sandbox:
            self._forget(sandbox.name)

    def _forget(self, name: str) -> None:
        del self.sandboxes[name]
        if not self.sandboxes:
            self.on_empty()

    def close(self, name: str) -> Awaitable[None]:
        """The name is free at once, and the closing goes on even if its caller leaves."""
        task = asyncio.create_task(self.find(name).close())
        self._forget(name)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        return asyncio.shield(task)

    def close_idle(self) -> None:
        for name, sandbox in list(self.sandboxes.items()):
            if sandbox.opened.done() and sandbox.calls.idle_seconds > self.capacity.idle_seconds:
                self.close(name)

    async def close_all(self) -> None:
        self.retired = True
        await asyncio.gather(*map(self.close, list(self.sandboxes)), *self._closing, return_exceptions=True)
