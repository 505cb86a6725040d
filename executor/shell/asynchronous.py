"""`Sandbox` for asyncio."""

from functools import partial
from typing import TYPE_CHECKING

from executor.core.asynchronous import AsyncApprover, AsyncSession, Forwarded, awaitable
from executor.core.session import PathLike
from executor.governance.asynchronous import AsyncStages
from executor.model.result import Veto
from executor.model.spec import Progress
from executor.runtimes import RuntimeSource
from executor.shell.sandbox import Sandbox

if TYPE_CHECKING:
    from executor.shell.file_tools import FileTools  # noqa: F401


class AsyncSandbox(AsyncSession[Sandbox]):
    """Takes the arguments of `Sandbox`, and has its methods as coroutines. It starts with `async with`.

    The approver may be a coroutine function. Cancelling a call kills its command.
    `on_output`, `veto` and `progress` are not called on the event loop's thread.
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

    workspace = Forwarded[str]()
    """The project's folder, as an absolute path with no link in it."""
    runtime = Forwarded[str]()
    """What it runs on: "docker", "bubblewrap" or "kubernetes"."""
    notices = Forwarded[list[str]]()
    """What is hidden, covered or read-only in this workspace, and why."""
    published = Forwarded[dict[int, int]]()
    """Each published port of the sandbox, and its port on the host's loopback."""
    file_tools = Forwarded["FileTools"]()
    """For a coding agent's hooks. Its methods block, so call them on a thread."""

    run = awaitable(Sandbox.run)
    run_python = awaitable(Sandbox.run_python)
    dry_run = awaitable(Sandbox.dry_run)
    read_file = awaitable(Sandbox.read_file)
    write_file = awaitable(Sandbox.write_file)
    classify = awaitable(Sandbox.classify)
    plan = awaitable(Sandbox.plan)
    checkpoint = awaitable(Sandbox.checkpoint)
    undo = awaitable(Sandbox.undo)
    approve = awaitable(Sandbox.approve)
    verify = awaitable(Sandbox.verify)
    restart = awaitable(Sandbox.restart)
    publish = awaitable(Sandbox.publish)
    unpublish = awaitable(Sandbox.unpublish)
    jobs = awaitable(Sandbox.jobs)
    read_job = awaitable(Sandbox.read_job)
    kill_job = awaitable(Sandbox.kill_job)

    @property
    def stages(self) -> AsyncStages:
        """`run`, opened up: plan, dry run, gate, and run under that authorisation."""
        return AsyncStages(self.sync.stages, self)
