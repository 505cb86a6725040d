"""From how a transaction ended to the result that the caller gets."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from executor.core.provider import Classified, RolledBack, Verified
from executor.model.errors import DatabaseUnavailable
from executor.model.plan import Plan
from executor.model.result import INTERRUPTED_STATUS, NO_OUTPUT, Outcome, Output
from executor.model.rows import SqlResult, TableCount, TransactionState, describe_counts
from executor.model.text import Explanation, printable
from executor.sql.address import Address
from executor.sql.engine import Cancelled, Deadline, StatementFailed, TimedOut
from executor.sql.facts import Placement
from executor.sql.open_transaction import OpenTransaction, TransactionAction
from executor.sql.rows import Rows
from executor.sql.script import ROLLBACK, RunnableScript
from executor.sql.settings import Settings

_SEQUENCES = (
    "Sequences and auto-increment counters that this advanced stay advanced: no rollback sets them back."
)


@dataclass(frozen=True, slots=True)
class ClassifiedScript(Classified):
    script: RunnableScript
    placement: Placement
    deadline: Deadline
    # Those that it starts under.
    settings: Settings
    transaction: OpenTransaction | None = None
    is_commit: bool = False
    # What stopped it before any statement was sent.
    trouble: Exception | None = None

    @property
    def has_savepoint(self) -> bool:
        """Whether it runs inside a transaction that its failure leaves as it was."""
        return isinstance(self.action, TransactionAction) and self.action.has_savepoint

    @property
    def is_provisional(self) -> bool:
        # Inside a transaction nobody may be asked, and what would need that is refused.
        return self.transaction is not None or not (self.placement.reads_only or self.placement.lasting)


@dataclass(frozen=True, slots=True)
class VerifiedScript(Verified):
    classified: ClassifiedScript
    confined: bool


class Ending(NamedTuple):
    """`plan` includes what the counts showed. `stop` is the error, timeout or interrupt that ended it."""

    plan: Plan
    state: TransactionState
    counts: tuple[TableCount, ...] = ()
    stop: Exception | None = None
    # The second gate did not let it go on. With no `counts`, that came before its last statement.
    is_objected_to: bool = False


def _notices(verified: VerifiedScript, ending: Ending) -> list[str]:
    is_gone = ending.state is TransactionState.ROLLED_BACK
    return [_SEQUENCES] if verified.classified.placement.advances_sequences and is_gone else []


def objected_to(verified: VerifiedScript, ending: Ending) -> RolledBack:
    """The question shows the counts."""
    plan = ending.plan
    if ending.counts:
        tried = printable(f"It was tried, and rolled back: {describe_counts(ending.counts)}.")
        plan = replace(plan, explanation=Explanation.lines(plan.explanation, tried))
    result = SqlResult(
        verified.classified.action.id,
        plan,
        Outcome.HELD,
        notices=tuple(_notices(verified, ending)),
        state=ending.state,
        counts=ending.counts,
    )
    return RolledBack(result, "Nothing was changed.")


def result_of(
    verified: VerifiedScript, ending: Ending, rows: Rows, address: Address, started: float, is_dry_run: bool
) -> SqlResult:
    classified = verified.classified
    if ending.stop:
        rows.start(())
    notices = _notices(verified, ending)
    if rows.more and classified.action.listener is None:
        notices.append(f"Only the first {len(rows.kept):,} rows were kept (limits.sql_rows).")
    if classified.script.ends_with == ROLLBACK and not classified.transaction:
        notices.append("No transaction was open, so there was nothing to roll back.")
    outcome, exit_code, error, reason = _ended_as(classified, ending, address)
    changed: Sequence[TableCount] = () if ending.state is TransactionState.OPEN else ending.counts
    return SqlResult(
        classified.action.id,
        ending.plan,
        outcome,
        exit_code,
        err=Output(error, size=len(error)) if error else NO_OUTPUT,
        explanation=Explanation(reason, reason),
        notices=tuple(notices),
        verification=verified.verification,
        changes=tuple([count.as_change(ending.plan.undoable) for count in changed]),
        interrupted=isinstance(ending.stop, Cancelled),
        diff="".join(f"{count}\n" for count in ending.counts) if is_dry_run else None,
        seconds=time.monotonic() - started,
        state=ending.state,
        columns=rows.columns,
        rows=rows.kept,
        more_rows=rows.more,
        counts=ending.counts,
        confined=verified.confined,
        transaction_id=classified.transaction.id if classified.transaction else None,
        row_count=None if ending.stop else rows.row_count,
        last_row_id=None if ending.stop else rows.last_row_id,
        column_types=rows.types,
        error_code=ending.stop.code if isinstance(ending.stop, StatementFailed) else "",
    )


def _ended_as(
    classified: ClassifiedScript, ending: Ending, address: Address
) -> tuple[Outcome, int | None, bytes, str]:
    """The outcome, the exit code, the engine's message and the reason."""
    stop = ending.stop
    if stop is None:
        return Outcome.COMPLETED, 0, b"", ""
    aftermath = _aftermath(ending.state, classified)
    if isinstance(stop, TimedOut):
        reason = f"timed_out: stopped after {classified.action.timeout:g} s. {aftermath}"
        return Outcome.TIMED_OUT, None, b"", reason
    if isinstance(stop, Cancelled):
        return Outcome.COMPLETED, INTERRUPTED_STATUS, b"", f"interrupted. {aftermath}"
    if isinstance(stop, DatabaseUnavailable):
        return Outcome.LOST, None, b"", f"lost: {address.scrub(str(stop))}. {aftermath}"
    # The engine's message may quote a row, so it stays out of the reason, which the evidence keeps.
    return Outcome.COMPLETED, 1, f"{stop}\n".encode(errors="replace"), f"the SQL failed. {aftermath}"


def _aftermath(state: TransactionState, classified: ClassifiedScript) -> str:
    placement = classified.placement
    if state is TransactionState.UNKNOWN:
        return "Some or all of it may have been committed: look before running it again."
    transaction = classified.transaction
    if transaction and transaction.attempt and not transaction.failure and classified.has_savepoint:
        return "Nothing of this call was kept, and the transaction goes on."
    if transaction and not (classified.is_commit or classified.script.ends_with):
        return "The transaction can no longer commit: send ROLLBACK."
    if state is TransactionState.NOT_RUN and not classified.transaction:
        return "Nothing ran."
    if placement.lasting and not placement.reads_only:
        return "The transaction was rolled back. What it did outside the transaction stands."
    return "Nothing was changed."
