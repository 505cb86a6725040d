"""One transaction of the engine's, with its ledger entry, and the settings and savepoints that its statements make."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from executor.model.rows import TableCount
from executor.model.sql import Statement, StatementKind
from executor.sql.engine import Engine, Query, StatementFailed, Transaction
from executor.sql.ledger import Ledger
from executor.sql.rows import Rows
from executor.sql.script import defines, in_steps, read_script
from executor.sql.settings import Settings

# Is given the statements that are about to run, where an earlier one may have changed their meaning. It may raise.
SecondSurvey = Callable[[Sequence[Statement]], None]


class _Savepoint(NamedTuple):
    name: str
    mark: int
    settings: Settings


def probe() -> list[Query]:
    """A query that shows whether the engine takes the settings."""
    return [
        Query(statement, statement.text, ()) for statement in read_script("SELECT 1", "sqlite").statements
    ]


class Attempt(ExitStack):
    """Rolled back when it is closed, unless it was committed. `queries` are as for `Engine.write`."""

    def __init__(
        self,
        engine: Engine,
        ledger: Ledger,
        id: str,
        settings: Settings,
        queries: Sequence[Query] | None,
        captures: bool,
    ) -> None:
        super().__init__()
        self.settings = settings
        # Whether a statement may have left something on the connection, such as a temporary table.
        self.needs_reset = False
        self.callback(lambda: engine.reset() if self.needs_reset else None)
        self.entry = self.enter_context(ledger.recording(id))
        self._engine, self._queries, self._captures = engine, queries, captures
        self._transaction: Transaction | None = None
        self._savepoints: list[_Savepoint] = []

    @property
    def transaction(self) -> Transaction:
        """It begins when first needed, since the settings that come before may say how."""
        if self._transaction is None:
            self._engine.use(self.settings.for_engine)
            recorder = self.entry if self._captures else None
            queries = self._queries and [q for q in self._queries if not is_control(q.statement)]
            self._transaction = self.enter_context(
                self._engine.write(queries, recorder, self.settings.isolation)
            )
        return self._transaction

    @property
    def has_savepoints(self) -> bool:
        return bool(self._savepoints)

    def counts(self) -> tuple[TableCount, ...]:
        return self._transaction.counts() if self._transaction else ()

    def idle(self, seconds: float) -> None:
        if self._transaction:
            self._transaction.idle(seconds)

    def run(
        self,
        queries: Sequence[Query],
        rows: Rows,
        reads_only: bool,
        survey_again: SecondSurvey,
        is_redefined: bool = False,
    ) -> None:
        for step in in_steps(queries):
            first = step[0].statement
            if first.settings:
                self._set(first)
            elif first.kind is StatementKind.TRANSACTION:
                self._savepoint(first)
                is_redefined |= first.command == "ROLLBACK TO"
            else:
                transaction = self.transaction
                self._engine.use(self.settings.for_engine)
                if is_redefined:
                    survey_again([query.statement for query in step])
                (transaction.read if reads_only else transaction.run)(step, rows)
                is_redefined |= defines(first)
        if queries and queries[-1].statement.settings and self.settings.for_engine:
            self._engine.use(self.settings.for_engine)
            (self._transaction or self._engine).read(probe(), Rows(1))

    def _set(self, statement: Statement) -> None:
        settings = self.settings.after(statement)
        is_for_this_one = not all(setting.lasts for setting in statement.settings)
        if self._transaction and is_for_this_one and settings.isolation != self.settings.isolation:
            raise StatementFailed("the isolation level must be set before the transaction's first query")
        self.settings = settings

    def savepoint(self, name: str) -> None:
        self._savepoints.append(_Savepoint(name, self.transaction.savepoint(), self.settings))

    def _find(self, name: str) -> int:
        for at in reversed(range(len(self._savepoints))):
            if self._savepoints[at].name == name:
                return at
        raise StatementFailed(f"no savepoint is named {name}")

    def roll_back_to(self, name: str) -> None:
        del self._savepoints[self._find(name) + 1 :]
        _, mark, self.settings = self._savepoints[-1]
        self.transaction.roll_back_to(mark)

    def release(self, name: str) -> None:
        at = self._find(name)
        self.transaction.release(self._savepoints[at].mark)
        del self._savepoints[at:]

    def _savepoint(self, statement: Statement) -> None:
        actions = {"SAVEPOINT": self.savepoint, "ROLLBACK TO": self.roll_back_to}
        actions.get(statement.command, self.release)(statement.savepoint)


def is_control(statement: Statement) -> bool:
    """Whether it is carried out here, and never reaches the engine as text."""
    return bool(statement.settings) or statement.kind is StatementKind.TRANSACTION
