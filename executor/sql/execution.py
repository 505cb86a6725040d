"""Running a verified script: a read, or a write that is counted, captured and gated again before COMMIT.

Invariant: COMMIT is sent only with the gate's consent to the true counts, and with the entry for undo on disk.
The exception is what no rollback could take back: that is approved on its text, and runs once.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from executor.core.call import SessionCall
from executor.core.provider import Classified, RolledBack, SecondGate, Verified
from executor.model.errors import DatabaseUnavailable
from executor.model.plan import CANNOT_BE_UNDONE, Plan
from executor.model.result import INTERRUPTED_STATUS, NO_OUTPUT, Outcome, Output
from executor.model.rows import Row, RowListener, SqlResult, TableCount, TransactionState, describe_counts
from executor.model.text import Explanation
from executor.policy.schema import Limits
from executor.sql.address import Address
from executor.sql.engine import (
    ENGINE_STOPS,
    Cancelled,
    Deadline,
    Engine,
    NotCaptured,
    Query,
    Rows,
    StatementFailed,
    TimedOut,
    Transaction,
)
from executor.sql.facts import Placement, found_in_transaction
from executor.sql.ledger import EntryWriter, Ledger, OverQuota
from executor.sql.parameters import bind
from executor.sql.script import RunnableScript, in_steps

_STOPS = (*ENGINE_STOPS, DatabaseUnavailable)
_SEQUENCES = (
    "Sequences and auto-increment counters that this advanced stay advanced: no rollback sets them back."
)


@dataclass(frozen=True, slots=True)
class ClassifiedScript(Classified):
    script: RunnableScript
    placement: Placement
    deadline: Deadline
    # What stopped it before any statement was sent.
    trouble: Exception | None = None


@dataclass(frozen=True, slots=True)
class VerifiedScript(Verified):
    classified: ClassifiedScript
    confined: bool


class _TransactionEnd(NamedTuple):
    """`plan` includes what the counts showed. `stop` is the error, timeout or interrupt that ended it."""

    plan: Plan
    state: TransactionState
    counts: tuple[TableCount, ...] = ()
    stop: Exception | None = None


class SqlRunner:
    def __init__(self, address: Address, engine: Engine, ledger: Ledger, limits: Limits) -> None:
        self._address = address
        self._engine = engine
        self._ledger = ledger
        self._limits = limits

    def run(
        self, verified: VerifiedScript, second_gate: SecondGate, call: SessionCall
    ) -> SqlResult | RolledBack:
        classified, started = verified.classified, time.monotonic()
        end, rows = self._send(verified, second_gate, call, is_dry_run=False)
        if end.state is not TransactionState.ROLLED_BACK or end.stop or classified.placement.reads_only:
            return self._result(verified, end, rows, call, started, is_dry_run=False)
        stopped = SqlResult(
            classified.action.id,
            end.plan,
            Outcome.HELD,
            notices=(_SEQUENCES,) if classified.placement.advances_sequences else (),
            state=end.state,
            counts=end.counts,
        )
        return RolledBack(stopped, f"It was run and rolled back ({describe_counts(end.counts)}).")

    def dry_run(self, verified: VerifiedScript, second_gate: SecondGate, call: SessionCall) -> SqlResult:
        started = time.monotonic()
        end, rows = self._send(verified, second_gate, call, is_dry_run=True)
        return self._result(verified, end, rows, call, started, is_dry_run=True)

    def _send(
        self, verified: VerifiedScript, second_gate: SecondGate, call: SessionCall, is_dry_run: bool
    ) -> tuple[_TransactionEnd, Rows]:
        classified, plan = verified.classified, verified.plan
        placement = classified.placement
        # A write may yet be rolled back and run again, so its rows wait for the end.
        rows = Rows(self._limits.sql_rows, _streamer(classified, call) if placement.reads_only else None)
        if classified.trouble:
            return _TransactionEnd(plan, TransactionState.NOT_RUN, stop=classified.trouble), rows
        queries = bind(classified.script.statements, classified.action.parameters, self._engine.placeholder)
        end = _TransactionEnd(plan, TransactionState.ROLLED_BACK)
        try:
            if placement.reads_only:
                self._engine.read(queries, rows)
                return end, rows
            # Ctrl-C must not land between COMMIT and its entry in the ledger.
            with call.deferring_keyboard(), self._ledger.recording(classified.action.id) as entry:
                if classified.script.alone:
                    return self._write_alone(verified, queries[0], rows, entry), rows
                with self._engine.write(queries, entry if plan.undoable else None) as transaction:
                    for step in in_steps(queries):
                        transaction.run(step, rows)
                    end = self._gate_and_commit(verified, transaction, entry, second_gate, is_dry_run)
            return end, rows
        except _STOPS as stop:
            # One that comes while tidying up leaves a commit standing.
            return end._replace(counts=(), stop=stop), rows
        finally:
            if not placement.plain:
                self._engine.reset()

    def _write_alone(
        self, verified: VerifiedScript, query: Query, rows: Rows, entry: EntryWriter
    ) -> _TransactionEnd:
        try:
            self._engine.run_alone(query, rows)
        except _STOPS as stop:
            return _TransactionEnd(verified.plan, TransactionState.UNKNOWN, stop=stop)
        entry.seal(self._address.url, verified.classified.action.text, (), _why_not_undoable(verified.plan))
        entry.settle(committed=True)
        return _TransactionEnd(verified.plan, TransactionState.COMMITTED)

    def _gate_and_commit(
        self,
        verified: VerifiedScript,
        transaction: Transaction,
        entry: EntryWriter,
        second_gate: SecondGate,
        is_dry_run: bool,
    ) -> _TransactionEnd:
        classified, plan = verified.classified, verified.plan
        transaction.finish()
        counts, gap = transaction.counts(), ""
        try:
            if plan.undoable:
                transaction.capture()
        except (NotCaptured, OverQuota) as reason:
            gap = str(reason)
        may_commit = not is_dry_run
        if not classified.placement.lasting and (
            found := found_in_transaction(
                classified.script, plan, counts, transaction.size, gap, self._limits
            )
        ):
            plan, is_allowed = second_gate(found)
            may_commit = may_commit and is_allowed
        if not may_commit:
            return _TransactionEnd(plan, TransactionState.ROLLED_BACK, counts)
        entry.token = transaction.token
        entry.seal(self._address.url, classified.action.text, counts, _why_not_undoable(plan))
        try:
            transaction.commit()
        except StatementFailed as stop:
            entry.settle(committed=False)
            return _TransactionEnd(plan, TransactionState.ROLLED_BACK, stop=stop)
        except _STOPS as stop:
            return _TransactionEnd(plan, TransactionState.UNKNOWN, stop=stop)
        entry.settle(committed=True)
        return _TransactionEnd(plan, TransactionState.COMMITTED, counts)

    def _result(
        self,
        verified: VerifiedScript,
        end: _TransactionEnd,
        rows: Rows,
        call: SessionCall,
        started: float,
        is_dry_run: bool,
    ) -> SqlResult:
        action, placement = verified.classified.action, verified.classified.placement
        if end.stop:
            rows.start(())
        streamed = action.listener is not None and placement.reads_only
        if action.listener and rows.columns and not streamed:
            call.notify(action.listener, rows.columns, rows.kept)
        notices = []
        if rows.more and not streamed:
            notices.append(f"Only the first {self._limits.sql_rows:,} rows were kept (limits.sql_rows).")
        if placement.advances_sequences and end.state is TransactionState.ROLLED_BACK:
            notices.append(_SEQUENCES)
        outcome, exit_code, error, reason = self._ended_as(verified.classified, end)
        return SqlResult(
            action.id,
            end.plan,
            outcome,
            exit_code,
            err=Output(error, size=len(error)) if error else NO_OUTPUT,
            explanation=Explanation(reason, reason),
            notices=tuple(notices),
            verification=verified.verification,
            changes=tuple([count.as_change(end.plan.undoable) for count in end.counts]),
            interrupted=isinstance(end.stop, Cancelled),
            diff="".join(f"{count}\n" for count in end.counts) if is_dry_run else None,
            seconds=time.monotonic() - started,
            state=end.state,
            columns=rows.columns,
            rows=rows.kept,
            more_rows=rows.more,
            counts=end.counts,
            confined=verified.confined,
        )

    def _ended_as(
        self, classified: ClassifiedScript, end: _TransactionEnd
    ) -> tuple[Outcome, int | None, bytes, str]:
        """The outcome, the exit code, the engine's message and the reason."""
        stop = end.stop
        if stop is None:
            return Outcome.COMPLETED, 0, b"", ""
        aftermath = _aftermath(end.state, classified.placement)
        if isinstance(stop, TimedOut):
            return (
                Outcome.TIMED_OUT,
                None,
                b"",
                f"timed_out: stopped after {classified.action.timeout:g} s. {aftermath}",
            )
        if isinstance(stop, Cancelled):
            return Outcome.COMPLETED, INTERRUPTED_STATUS, b"", f"interrupted. {aftermath}"
        if isinstance(stop, DatabaseUnavailable):
            return Outcome.LOST, None, b"", f"lost: {self._address.scrub(str(stop))}. {aftermath}"
        # The engine's message may quote a row, so it stays out of the reason, which the evidence keeps.
        return Outcome.COMPLETED, 1, f"{stop}\n".encode(errors="replace"), f"the SQL failed. {aftermath}"


def _streamer(classified: ClassifiedScript, call: SessionCall) -> RowListener | None:
    listener = classified.action.listener
    if listener is None:
        return None

    def stream(columns: tuple[str, ...], rows: Sequence[Row]) -> None:
        call.notify(listener, columns, rows)
        classified.deadline.check()
        while call.listener_is_behind():
            classified.deadline.check()

    return stream


def _aftermath(state: TransactionState, placement: Placement) -> str:
    if state is TransactionState.NOT_RUN:
        return "Nothing ran."
    if state is TransactionState.UNKNOWN:
        return "Some or all of it may have been committed: look before running it again."
    if placement.lasting and not placement.reads_only:
        return "The transaction was rolled back. What it did outside the transaction stands."
    return "Nothing was changed."


def _why_not_undoable(plan: Plan) -> str:
    facts = (finding.fact for finding in plan.findings if finding.fact.rule in CANNOT_BE_UNDONE)
    reasons = (fact.detail or f"it was approved to {fact.effect.reason}" for fact in facts)
    return "" if plan.undoable else next(reasons, "it was not captured")
