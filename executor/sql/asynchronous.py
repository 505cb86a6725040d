"""`Database` for asyncio."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial

from executor.core.asynchronous import AsyncApprover, AsyncSession, Forwarded, awaitable
from executor.core.session import PathLike
from executor.governance.asynchronous import AsyncStages
from executor.model.errors import ExecutorError
from executor.model.spec import Progress
from executor.sql.database import Database
from executor.sql.transactions import Transaction, inside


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
    transaction_id = Forwarded[str | None]()
    """Of the caller's transaction, from its BEGIN until the caller ends it, even if it has failed."""
    settings = Forwarded[Mapping[str, str]]()
    """The session's settings, as SQL by name. Assign an earlier value, or `{}`, to go back to it."""

    run = awaitable(Database.run)
    dry_run = awaitable(Database.dry_run)
    plan = awaitable(Database.plan)
    undo = awaitable(Database.undo)
    log = awaitable(Database.log)
    schema = awaitable(Database.schema)
    verify = awaitable(Database.verify)

    url_of = staticmethod(Database.url_of)
    setup_sql = staticmethod(Database.setup_sql)

    @asynccontextmanager
    async def transaction(self, *, task_id: str | None = None) -> AsyncIterator[Transaction]:
        """Calls made inside the `async with` block are one action, as with `Database.transaction`."""
        database, begun = self.sync, list[Transaction]()
        try:
            # A task that is cancelled while it begins gets no result, and must still roll back.
            await self._on_thread(lambda: begun.append(database._begin()))
            with inside(begun[0]):
                yield begun[0]
            await self._on_thread(partial(database._commit, begun[0], task_id))
        finally:
            if begun and begun[0].result is None:
                with suppress(ExecutorError):
                    await self._on_thread(partial(database._roll_back, begun[0]))

    @property
    def stages(self) -> AsyncStages:
        """`run`, opened up: plan, dry run, gate, and run under that authorisation."""
        return AsyncStages(self.sync.stages, self)
