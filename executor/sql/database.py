"""`Database`: the session for SQL."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, TypedDict, TypeVar, Unpack

from executor.core.call import SessionCall
from executor.core.session import PathLike, Session
from executor.governance.providers import Registry
from executor.model.changes import LogEntry
from executor.model.errors import DatabaseUnavailable, ExecutorError, InputError
from executor.model.governance import Step
from executor.model.plan import Plan
from executor.model.result import Action, Approver, Result
from executor.model.rows import RowListener, Schema, SqlResult
from executor.model.spec import Progress
from executor.model.verification import Verification
from executor.policy.load import load_policy
from executor.sql.address import parse_address
from executor.sql.engine import ENGINE_STOPS, Deadline, Engine
from executor.sql.ledger import find_record
from executor.sql.opening import open_engine
from executor.sql.parameters import Parameters, bind
from executor.sql.provider import TAKEN, SqlProvider
from executor.sql.roles import setup_script
from executor.sql.script import read_script
from executor.sql.settings import Settings
from executor.sql.transactions import Transaction, Transactions, inside
from executor.sql.undo import undo

if TYPE_CHECKING:
    from executor.governance.stages import Stages

T = TypeVar("T")


class RunOptions(TypedDict, total=False):
    timeout: float | None
    on_rows: RowListener | None
    request_id: str | None
    task_id: str | None


@contextmanager
def _as_errors() -> Iterator[None]:
    """Outside an action, what stops the engine has no result to go into."""
    try:
        yield
    except ENGINE_STOPS as error:
        raise DatabaseUnavailable(f"the database did not answer: {str(error) or 'it was stopped'}") from None


class Database(Session[SqlResult]):
    """One database, with every statement gated, and committed writes kept for undo. Use it in a `with` statement.

    `url` is `sqlite:///FILE`, `postgresql://...` or `mysql://...`. `policy` and `approver` are as for `Sandbox`.
    `runtime` is what SQLite's sandbox runs on. Threads may share a database; its actions run one at a time.
    """

    _NOUN = "database"
    _BACKLOG = 10_000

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
        self._address = parse_address(url)
        super().__init__(load_policy(policy), approver, progress, task_id)
        with _as_errors():
            engine = open_engine(self._address, self._policy, runtime, self._progress)
            try:
                self._provider = SqlProvider(self._address, engine, self._policy)
            except BaseException:
                engine.close()
                raise
        provider = self._provider
        self._start(provider, SqlResult, Registry().look_up, lambda recorder: provider.close())
        self._transactions = Transactions(provider, self.dialect, self._lifecycle.run)

    def __repr__(self) -> str:
        return f"Database({self.url!r})"

    @property
    def url(self) -> str:
        """The database's URL, with no password."""
        return self._address.url

    @property
    def dialect(self) -> str:
        """The engine: "sqlite", "postgres" or "mysql"."""
        return self._address.dialect

    @property
    def transaction_id(self) -> str | None:
        """Of the caller's transaction, from its BEGIN until the caller ends it, even if it has failed."""
        transaction = self._transactions.own(self.task_id)
        return transaction.id if transaction else None

    @property
    def settings(self) -> Mapping[str, str]:
        """The session's settings, as SQL by name. Assign an earlier value, or `{}`, to go back to it."""
        return self._provider.settings

    @settings.setter
    def settings(self, settings: Mapping[str, str]) -> None:
        if settings and not isinstance(settings, Settings):
            raise InputError(
                "change a setting with SET or PRAGMA. Only an earlier value or {} can be assigned."
            )
        self._provider.settings = settings if isinstance(settings, Settings) else Settings()

    @property
    def stages(self) -> "Stages":
        """`run`, opened up: plan, dry run, gate, and run under that authorisation."""
        from executor.governance.stages import Stages

        return Stages(self._parts(streams_output=False))

    def run(
        self,
        sql: str,
        parameters: Parameters | None = None,
        *,
        savepoint: bool = False,
        **options: Unpack[RunOptions],
    ) -> SqlResult:
        """Gate and run one statement, or a script as one transaction.

        Placeholders are `?`, `%s` or `$1` with a list, and `:name` or `%(name)s` with a dict.
        `on_rows(columns, rows)` gets a read's rows as they arrive, and a write's once it has ended, with no limit.
        After `BEGIN`, calls share one transaction until `COMMIT` or `ROLLBACK`. One that fails or is refused
        fails it all, unless it has `savepoint`.
        """
        run = partial(self._transactions.run, savepoint=savepoint)
        return self._perform(run, self._runnable_action(sql, parameters, options))

    def dry_run(
        self, sql: str, parameters: Parameters | None = None, **options: Unpack[RunOptions]
    ) -> SqlResult:
        """Really run it, count what it writes, and roll it back. What no rollback could take back is denied."""

        def dry_run(action: Action, call: SessionCall) -> Result:
            return self._dry_runner.run(self._transactions.placed(action), call)

        return self._perform(dry_run, self._runnable_action(sql, parameters, options))

    @contextmanager
    def transaction(self, *, task_id: str | None = None) -> Iterator[Transaction]:
        """Calls made inside the `with` block are one action: gated once on the true counts, and undone as one.

        An exception rolls it back. So does any call that fails or is refused. Look at `.result` afterwards.
        """
        block = self._begin()
        with inside(block):
            try:
                yield block
            except BaseException:
                self._roll_back(block)
                raise
        self._commit(block, task_id)

    def _begin(self) -> Transaction:
        return self._in_turn(lambda call: self._transactions.begin())

    def _roll_back(self, block: Transaction) -> None:
        # Closing the database has rolled it back.
        with suppress(ExecutorError):
            self._in_turn(lambda call: self._transactions.roll_back(block))

    def _commit(self, block: Transaction, task_id: str | None) -> None:
        try:
            action = self._action("COMMIT", None, task_id=task_id)
            block.result = self._perform(partial(self._transactions.commit, block), action)
        finally:
            if block.result is None or block.result.interrupted:
                self._roll_back(block)

    def plan(self, sql: str, parameters: Parameters | None = None) -> Plan:
        """What the gate makes of the text and the catalogue. Runs nothing, so it knows no counts."""
        action = self._action(sql, parameters)

        def plan(call: SessionCall) -> Plan:
            classified = self._provider.classify(self._transactions.placed(action), call)
            if classified.trouble:
                raise InputError(f"this cannot be planned: {str(classified.trouble) or 'it was stopped'}")
            return self._lifecycle.planner.plan(classified).plan

        return self._in_turn(plan)

    def undo(
        self, id: str | None = None, *, request_id: str | None = None, task_id: str | None = None
    ) -> LogEntry:
        """Take back one committed write: this one, or the last. Raises UndoConflict rather than lose later work."""
        if self._policy.workspace.read_only:
            raise InputError(f"undo writes, and policy {self._policy.name} opens the database read-only.")

        def take_back(engine: Engine) -> LogEntry:
            if self._provider.is_taken:
                raise InputError(f"undo cannot run now: {TAKEN}")
            return self._record_undo(lambda: undo(engine, self._provider.ledger, id), id, request_id, task_id)

        return self._with_engine(take_back)

    def log(self, limit: int | None = None) -> list[LogEntry]:
        """The writes that were committed through the executor, newest first."""
        ledger = self._provider.ledger
        return self._in_turn(lambda call: [record.entry() for record in islice(ledger.records(), limit)])

    def schema(self) -> Schema:
        """The tables and views, with their columns and keys. `str()` of it is meant for a prompt."""
        return self._with_engine(lambda engine: engine.schema())

    def verify(self) -> Verification:
        """What the role can do beyond the database, or the checks of SQLite's sandbox."""
        return self._with_engine(lambda engine: engine.verify())

    @staticmethod
    def url_of(id: str) -> str | None:
        """The URL, with no password, of the database that an action wrote to."""
        record = find_record(id)
        return record.url if record else None

    @staticmethod
    def setup_sql(url: str, schema: str = "public", prefix: str = "agent") -> str:
        """The SQL that makes a reader's and a writer's role, neither of which can reach past the database."""
        return setup_script(parse_address(url), schema, prefix)

    def _with_engine(self, work: Callable[[Engine], T]) -> T:
        def refreshed(call: SessionCall) -> T:
            engine, transaction = self._provider.engine, self._transactions.of_caller(self.task_id)
            with _as_errors():
                engine.refresh(Deadline(self._policy.limits.seconds, call.fileno()))
                engine.use((transaction or self._provider).settings.for_engine)
                return work(engine)

        return self._in_turn(refreshed)

    def _action(
        self,
        text: str,
        parameters: Parameters | None,
        timeout: float | None = None,
        on_rows: RowListener | None = None,
        request_id: str | None = None,
        task_id: str | None = None,
    ) -> Action:
        self._check_text(text, errors="strict")
        parameters = () if parameters is None else parameters
        if not isinstance(parameters, Sequence | Mapping) or isinstance(parameters, str | bytes):
            raise InputError(f"the parameters must be a list or a dict, not {type(parameters).__name__}.")
        return self._new_action(
            "sql",
            text.removeprefix("\ufeff"),
            timeout,
            task_id,
            # A copy, so that what runs after an approval is what was asked about.
            parameters=dict(parameters) if isinstance(parameters, Mapping) else tuple(parameters),
            listener=on_rows,
            request_id=request_id,
        )

    def _runnable_action(self, sql: str, parameters: Parameters | None, options: RunOptions) -> Action:
        action = self._action(sql, parameters, **options)
        # Wrong parameters are reported before anyone is asked to approve them.
        script = read_script(action.text, self.dialect)
        if not (script.error or script.forbidden):
            bind(script.statements, action.parameters, "?")
        return action

    def _action_for(self, step: Step) -> Action:
        return self._action(step.text, step.parameters, step.timeout)
