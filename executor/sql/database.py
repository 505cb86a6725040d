"""The front for SQL."""

import inspect
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Self, TypedDict, Unpack

from executor.core.inputs import check_text, checked_timeout
from executor.core.lifecycle import Pipeline
from executor.governance.threaded import AsyncApprover, Threaded
from executor.model.changes import LogEntry
from executor.model.errors import DatabaseUnavailable, ExecutorError, InputError
from executor.model.governance import Step
from executor.model.plan import Plan
from executor.model.result import Action, Approver, Interrupted, Result
from executor.model.rows import RowListener, Schema, SqlResult
from executor.model.spec import Progress
from executor.model.verification import Verification
from executor.policy.load import load_policy
from executor.sql.address import parse_address
from executor.sql.engine import Cancelled, Deadline, StatementFailed, TimedOut
from executor.sql.ledger import find_record
from executor.sql.opening import open_engine
from executor.sql.parameters import Parameters, bind
from executor.sql.provider import SqlProvider
from executor.sql.roles import setup_script
from executor.sql.script import read_script
from executor.sql.undo import undo

if TYPE_CHECKING:
    from executor.governance.stages import Stages

PathLike = str | os.PathLike[str]

_log = logging.getLogger("executor")


class RunOptions(TypedDict, total=False):
    timeout: float | None
    on_rows: RowListener | None
    request_id: str | None
    task_id: str | None


def _close_in(owner: int, lock: "threading.RLock", provider: SqlProvider, pipeline: Pipeline) -> None:
    if os.getpid() == owner:
        with lock, closing(pipeline):
            provider.close()


@contextmanager
def _as_errors() -> Iterator[None]:
    """Outside an action, what stops the engine has no result to go into."""
    try:
        yield
    except (StatementFailed, TimedOut, Cancelled) as error:
        raise DatabaseUnavailable(f"the database did not answer: {str(error) or 'it was stopped'}") from None


class Database:
    """One database, with every statement gated, and committed writes kept for undo.

    `url` is `sqlite:///FILE`, `postgresql://...` or `mysql://...`. `policy` and `approver` are as for `Sandbox`.
    `runtime` is what SQLite's sandbox runs on. Threads may share a database; its actions run one at a time.
    """

    def __init__(
        self,
        url: PathLike,
        policy: PathLike = "default",
        runtime: str = "auto",
        *,
        approver: Approver | None = None,
        progress: Progress | None = None,
        task_id: str | None = None,
    ) -> None:
        if inspect.iscoroutinefunction(approver):
            raise InputError("an async approver needs AsyncDatabase.")
        address = parse_address(url)
        self.url, self.dialect, self.task_id = address.url, address.dialect, task_id
        self._policy = load_policy(policy)
        with _as_errors():
            engine = open_engine(address, self._policy, runtime, progress or _log.info)
            try:
                self._provider = SqlProvider(address, engine, self._policy)
                self._pipeline = Pipeline(self._provider, self._policy, approver)
            except BaseException:
                engine.close()
                raise
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._close = weakref.finalize(
            self, _close_in, self._owner, self._lock, self._provider, self._pipeline
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Database({self.url!r})"

    def close(self) -> None:
        """A running action is rolled back. The records for undo stay."""
        self.interrupt()
        self._close()

    def interrupt(self) -> None:
        """From another thread: stop the running action and roll it back. Its `run` then returns."""
        if os.getpid() == self._owner:
            self._provider.cancellation.request()

    @contextmanager
    def _turn(self) -> Iterator[SqlProvider]:
        if os.getpid() != self._owner:
            raise ExecutorError(
                "this connection belongs to the process that opened it. Open one in this process."
            )
        with self._lock:
            if not self._close.alive:
                raise ExecutorError("this database is closed.")
            if self._provider.running:
                raise ExecutorError(
                    "this database is in the middle of a statement. Open a second one for this."
                )
            self._provider.cancellation.reset()
            yield self._provider

    @contextmanager
    def _engine_turn(self) -> Iterator[SqlProvider]:
        with self._turn() as provider, _as_errors():
            provider.engine.refresh(Deadline(self._policy.limits.seconds, provider.cancellation.fd))
            yield provider

    def _action(
        self,
        text: str,
        parameters: Parameters | None,
        timeout: float | None = None,
        request_id: str | None = None,
        task_id: str | None = None,
    ) -> Action:
        limits = self._policy.limits
        check_text(text, limits, errors="strict")
        parameters = () if parameters is None else parameters
        if not isinstance(parameters, Sequence | Mapping) or isinstance(parameters, str | bytes):
            raise InputError(f"the parameters must be a list or a dict, not {type(parameters).__name__}.")
        return Action(
            os.urandom(6).hex(),
            "sql",
            text.removeprefix("\ufeff"),
            checked_timeout(timeout, limits),
            # A copy, so that what runs after an approval is what was asked about.
            parameters=dict(parameters) if isinstance(parameters, Mapping) else tuple(parameters),
            request_id=request_id,
            task_id=task_id or self.task_id,
        )

    def _perform(
        self, stage: Callable[[Action], Result], sql: str, parameters: Parameters | None, options: RunOptions
    ) -> SqlResult:
        on_rows = options.pop("on_rows", None)
        action = self._action(sql, parameters, **options)  # type: ignore[misc]
        # Wrong parameters are reported before anyone is asked to approve them.
        work = read_script(action.text, self.dialect)
        if not (work.error or work.refusal):
            bind(work.statements, action.parameters, "?")
        with self._turn() as provider:
            provider.listening = (action.id, on_rows)
            result = provider.as_sql_result(stage(action))
            if provider.cancellation.by_keyboard:
                raise Interrupted(result)
            return result

    def run(self, sql: str, parameters: Parameters | None = None, **options: Unpack[RunOptions]) -> SqlResult:
        """Gate and run one statement, or a script as one transaction.

        Placeholders are `?`, `%s` or `$1` with a list, and `:name` or `%(name)s` with a dict.
        `on_rows(columns, rows)` gets a read's rows as they arrive, with no limit.
        """
        return self._perform(self._pipeline.run, sql, parameters, options)

    def dry_run(
        self, sql: str, parameters: Parameters | None = None, **options: Unpack[RunOptions]
    ) -> SqlResult:
        """Really run it, count what it writes, and roll it back. What no rollback could take back is denied."""
        return self._perform(self._pipeline.dry_run, sql, parameters, options)

    def plan(self, sql: str, parameters: Parameters | None = None) -> Plan:
        """What the gate makes of the text and the catalogue. Runs nothing, so it knows no counts."""
        with self._turn() as provider:
            plan = self._pipeline.plan(self._action(sql, parameters))
            if provider.trouble:
                raise InputError(f"this cannot be planned: {provider.trouble}")
            return plan

    def undo(
        self, id: str | None = None, *, request_id: str | None = None, task_id: str | None = None
    ) -> LogEntry:
        """Take back one committed write: this one, or the last. Raises UndoConflict rather than lose later work."""
        if self._policy.workspace.read_only:
            raise InputError(f"undo writes, and policy {self._policy.name} opens the database read-only.")
        with self._engine_turn() as provider:
            perform = partial(undo, provider.engine, provider.ledger, id)
            return self._pipeline.undo("sql", perform, id, request_id, task_id or self.task_id)

    def log(self, limit: int | None = None) -> list[LogEntry]:
        """The writes that were committed through the executor, newest first."""
        with self._turn() as provider:
            return [record.entry() for record in islice(provider.ledger.records(), limit)]

    def schema(self) -> Schema:
        """The tables and views, with their columns and keys. `str()` of it is meant for a prompt."""
        with self._engine_turn() as provider:
            return provider.engine.schema()

    def verify(self) -> Verification:
        """What the role can do beyond the database, or the checks of SQLite's sandbox."""
        with self._engine_turn() as provider:
            return provider.verify()

    def _step(self, step: Step) -> Action:
        return self._action(step.text, step.parameters, step.timeout)

    @property
    def stages(self) -> "Stages":
        """`run`, opened up: plan, dry run, gate, and run under that authorisation."""
        from executor.governance.stages import Entrance, Stages

        return Stages(Entrance(self._pipeline, self._step, self._turn))

    @staticmethod
    def url_of(id: str) -> str | None:
        """The URL, with no password, of the database that an action wrote to."""
        record = find_record(id)
        return record.url if record else None

    @staticmethod
    def setup_sql(url: str, schema: str = "public", prefix: str = "agent") -> str:
        """The SQL that makes a reader's and a writer's role, neither of which can reach past the database."""
        return setup_script(parse_address(url), schema, prefix)


class AsyncDatabase(Threaded[Database]):
    """Takes the arguments of `Database`, and starts with `async with` or `await db.open()`.

    The approver may be a coroutine function. Cancelling a call rolls its action back, unless COMMIT has been sent.
    `on_rows` is called on the database's thread.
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

    async def run(
        self, sql: str, parameters: Parameters | None = None, **options: Unpack[RunOptions]
    ) -> SqlResult:
        return await self._on_thread(partial(self.sync.run, sql, parameters, **options))

    async def dry_run(
        self, sql: str, parameters: Parameters | None = None, **options: Unpack[RunOptions]
    ) -> SqlResult:
        return await self._on_thread(partial(self.sync.dry_run, sql, parameters, **options))

    async def plan(self, sql: str, parameters: Parameters | None = None) -> Plan:
        return await self._on_thread(partial(self.sync.plan, sql, parameters))

    async def undo(
        self, id: str | None = None, *, request_id: str | None = None, task_id: str | None = None
    ) -> LogEntry:
        return await self._on_thread(partial(self.sync.undo, id, request_id=request_id, task_id=task_id))

    async def log(self, limit: int | None = None) -> list[LogEntry]:
        return await self._on_thread(partial(self.sync.log, limit))

    async def schema(self) -> Schema:
        return await self._on_thread(self.sync.schema)

    async def verify(self) -> Verification:
        return await self._on_thread(self.sync.verify)
