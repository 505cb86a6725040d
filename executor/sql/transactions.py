"""Whose call belongs to which transaction, and turning a COMMIT into the one action that the gate judges."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, replace
from typing import Any

from executor.core.call import SessionCall
from executor.evidence.writer import new_id
from executor.model.result import Action, Outcome, Result
from executor.model.rows import SqlResult
from executor.sql.open_transaction import OpenTransaction, TransactionAction
from executor.sql.provider import SqlProvider
from executor.sql.script import COMMIT, ROLLBACK, read_script

# The lifecycle of a run, or of a dry run.
Perform = Callable[[Action, SessionCall], Result]

_blocks: ContextVar[tuple["Transaction", ...]] = ContextVar("blocks", default=())


class Transaction:
    """What `Database.transaction()` gives. Calls made inside its `with` block commit together when that ends.

    `result` is then the COMMIT's result, which may be held, denied or failed. After an exception it stays None.
    """

    def __init__(self, id: str) -> None:
        self.id = id
        """What `Database.undo` takes."""
        self.result: SqlResult | None = None

    def __repr__(self) -> str:
        return f"Transaction({self.id!r})"


@contextmanager
def inside(block: Transaction) -> Iterator[None]:
    """Other threads and tasks are not inside, and so never join it unawares."""
    outside = _blocks.set((*_blocks.get(), block))
    try:
        yield
    finally:
        _blocks.reset(outside)


def _within(action: Action, transaction: OpenTransaction, **changes: Any) -> TransactionAction:
    own = {field.name: getattr(action, field.name) for field in fields(Action)}
    return TransactionAction(**own | changes, transaction=transaction)


def _went_well(result: Result) -> bool:
    return result.outcome is Outcome.COMPLETED and result.exit_code == 0


class Transactions:
    """A transaction belongs to its `with` block, or else to the task id that began it. The caller has the turn."""

    def __init__(self, provider: SqlProvider, dialect: str, run: Perform) -> None:
        self._provider, self._dialect, self._run = provider, dialect, run
        self._open: dict[Hashable, OpenTransaction] = {}

    def _owner(self, task_id: str | None) -> Hashable:
        own = (block for block in reversed(_blocks.get()) if block in self._open)
        return next(own, task_id)

    def own(self, task_id: str | None) -> OpenTransaction | None:
        """This alone needs no turn."""
        return self._open.get(self._owner(task_id)) if self._open else None

    def of_caller(self, task_id: str | None) -> OpenTransaction | None:
        self._provider.expire_idle_transaction()
        return self.own(task_id)

    def placed(self, action: Action) -> Action:
        """For a plan or a dry run, which sees what the caller's transaction wrote, and leaves it as it is."""
        transaction = self.of_caller(action.task_id)
        # No dry run can begin or end a transaction, and the provider refuses only one that tries.
        return (
            _within(action, transaction, is_misplaced=True, has_savepoint=True)
            if transaction and not transaction.held_at
            else action
        )

    def begin(self) -> Transaction:
        self._provider.expire_idle_transaction()
        block = Transaction(new_id())
        self._open[block] = self._provider.begin(block.id)
        return block

    def roll_back(self, block: Transaction) -> None:
        if transaction := self._open.pop(block, None):
            transaction.close()

    def commit(self, block: Transaction, action: Action, call: SessionCall) -> Result:
        self._provider.expire_idle_transaction()
        return self._commit(self._open.pop(block), action, call)

    def run(self, action: Action, call: SessionCall, savepoint: bool = False) -> Result:
        transaction, script = self.of_caller(action.task_id), read_script(action.text, self._dialect)
        owner = self._owner(action.task_id)
        if (
            transaction
            and script.has_begin
            and not transaction.attempt
            and not isinstance(owner, Transaction)
        ):
            # It has been rolled back, and the caller has moved on.
            del self._open[owner]
            transaction = None
        if transaction and transaction.held_at:
            held = transaction.held_at
            is_again = (action.text, action.parameters) == (held.text, held.parameters)
            if is_again or (script.ends_with == COMMIT and not script.statements):
                return self._commit_or_keep(owner, action, call)
            if script.ends_with != ROLLBACK or script.statements:
                return self._run(action, call)
        if transaction is None and (not script.opens or script.forbidden or self._provider.is_taken):
            return self._run(action, call)
        misplaced = (script.has_begin and transaction is not None) or (
            bool(script.ends_with) and isinstance(owner, Transaction)
        )
        if transaction is None:
            transaction = self._open[owner] = self._provider.begin(new_id())
        ending = "" if misplaced or script.forbidden else script.ends_with
        if ending == COMMIT and not script.statements:
            return self._commit_or_keep(owner, action, call)
        savepoint &= not ending and not any(statement.savepoint for statement in script.statements)
        within = _within(action, transaction, is_misplaced=misplaced, has_savepoint=savepoint)
        try:
            result = self._call(transaction, within, call)
        finally:
            if ending == ROLLBACK or (ending and transaction.failure):
                self._open.pop(owner).close()
        if ending == COMMIT and _went_well(result):
            return _with_rows_of(result, self._commit_or_keep(owner, action, call))
        return result

    def _commit_or_keep(self, owner: Hashable, action: Action, call: SessionCall) -> Result:
        """One that is held has no locks, and its COMMIT can be sent again once it is approved."""
        transaction = self._open.pop(owner)
        result = self._commit(transaction, action, call)
        if result.outcome is Outcome.HELD:
            transaction.held_at = action
            self._open.setdefault(owner, transaction)
        return result

    def _call(self, transaction: OpenTransaction, action: TransactionAction, call: SessionCall) -> Result:
        try:
            result = self._run(action, call)
        except BaseException:
            transaction.fail("one of its calls raised an error")
            raise
        is_refusal = result.outcome in (Outcome.DENIED, Outcome.HELD)
        can_recover = is_refusal or result.exit_code == 1
        if not _went_well(result) and not (can_recover and action.has_savepoint):
            why = "one of its statements " + ("was refused" if is_refusal else "failed or was stopped")
            transaction.fail(why, can_recover)
        transaction.wait_for_next_call()
        return result

    def _commit(self, transaction: OpenTransaction, action: Action, call: SessionCall) -> Result:
        if transaction.held_at:
            # The record of the COMMIT that was held has the earlier id.
            transaction.id = action.id
        classification, facts, parameters = transaction.as_one_action()
        whole = _within(
            action,
            transaction,
            id=transaction.id,
            text=classification.text,
            parameters=parameters,
            listener=None,
            commit=(classification, facts),
        )
        try:
            return self._run(whole, call)
        finally:
            transaction.close()


def _with_rows_of(last_call: Result, commit: Result) -> Result:
    assert isinstance(last_call, SqlResult) and isinstance(commit, SqlResult)
    if not _went_well(commit):
        return commit
    return replace(commit, columns=last_call.columns, rows=last_call.rows, more_rows=last_call.more_rows)
