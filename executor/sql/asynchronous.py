"""`Database` for asyncio."""

from functools import partial

from executor.core.asynchronous import AsyncApprover, AsyncSession, Forwarded, awaitable
from executor.core.session import PathLike
from executor.governance.asynchronous import AsyncStages
from executor.model.spec import Progress
from executor.sql.database import Database


class AsyncDatabase(AsyncSession[Database]):
    """Takes the arguments of `Database`, and has its methods as coroutines. It starts with `async with`.

    The approver may be a coroutine function. Cancelling a call rolls its action back, unless COMMIT has been sent.
    `on_rows` and `progress` are not called on the event loop's thread.
    """

    def __init__(
        self,
        url: PathLike,
        policy: PathLike = "default",
        runtime: str = "auto",
        *,
        approver: AsyncApprover | None = None,
        progress: Progress | None = None,
        task_id: str | None = None,
    ) -> None:
        make = partial(Database, url, policy, runtime, progress=progress, task_id=task_id)
        super().__init__("database", make, approver)

    url = Forwarded[str]()
    """The database's URL, with no password."""
    dialect = Forwarded[str]()
    """The engine: "sqlite", "postgres" or "mysql"."""

    run = awaitable(Database.run)
    dry_run = awaitable(Database.dry_run)
    plan = awaitable(Database.plan)
    undo = awaitable(Database.undo)
    log = awaitable(Database.log)
    schema = awaitable(Database.schema)
    verify = awaitable(Database.verify)

    url_of = staticmethod(Database.url_of)
    setup_sql = staticmethod(Database.setup_sql)

    @property
    def stages(self) -> AsyncStages:
        """`run`, opened up: plan, dry run, gate, and run under that authorisation."""
        return AsyncStages(self.sync.stages, self)
