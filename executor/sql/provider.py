"""Running SQL for the lifecycle.

Invariant: COMMIT is sent only with the gate's consent to the true counts, and with the record for undo on disk.
The exception is what no rollback could take back: that is approved on its text, and runs once.
"""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields

from executor.core.cancellation import Cancellation
from executor.core.consent import not_run
from executor.core.provider import Consent
from executor.model.changes import JournalLimits
from executor.model.effects import Classification, Effect, EffectKind
from executor.model.errors import DatabaseUnavailable
from executor.model.governance import Identity
from executor.model.plan import Fact, Plan, Rule
from executor.model.result import NO_OUTPUT, Action, Outcome, Output, Result
from executor.model.rows import RowListener, SqlResult, TableCount, TransactionState, describe_counts
from executor.model.sql import StatementKind
from executor.model.verification import Verification
from executor.policy.domains import Tag
from executor.policy.gate import decide
from executor.policy.schema import Policy
from executor.sql.address import Address
from executor.sql.engine import (
    Cancelled,
    Deadline,
    Engine,
    NotCaptured,
    Query,
    Rows,
    StatementFailed,
    TimedOut,
)
from executor.sql.facts import Placement, found_in_transaction, place
from executor.sql.ledger import Ledger, OverQuota
from executor.sql.parameters import bind
from executor.sql.script import Work, read_script, run_in

_INTERRUPTED = 130
_SEQUENCES = (
    "Sequences and auto-increment counters that this advanced stay advanced: no rollback sets them back."
)
_STOPS = (StatementFailed, TimedOut, Cancelled)
_NOTHING = nullcontext()


@dataclass(slots=True)
class _Attempt:
    """One pass of an action through the lifecycle."""

    action: Action
    work: Work
    queries: list[Query] = field(default_factory=list)
    placement: Placement = field(default_factory=Placement)
    # What stopped it before any statement was sent.
    trouble: Exception | None = None
    state: TransactionState = TransactionState.NOT_RUN
    counts: tuple[TableCount, ...] = ()


class SqlProvider:
    """The front holds a lock around every call."""

    def __init__(self, address: Address, engine: Engine, policy: Policy) -> None:
        limits = policy.limits
        self.engine = engine
        self.ledger = Ledger(
            engine.place, JournalLimits(limits.journal_file_bytes, limits.journal_bytes, limits.journal_days)
        )
        self.cancellation = Cancellation()
        # An action's id, and who takes its rows as they arrive.
        self.listening: tuple[str, RowListener | None] = ("", None)
        self.running = False
        self._address, self._policy = address, policy
        in_file = address.dialect == "sqlite"
        name = f"{address.dialect}:{os.path.basename(address.database)}"
        self._identity = Identity(name, address.database if in_file else address.url, address.dialect)
        self._verification = engine.verify()
        self._confined = engine.confined
        self._attempt: _Attempt
        self._rolled_back: _Attempt | None = None

    def identity(self, language: str) -> Identity:
        return self._identity

    def secrets(self) -> Iterable[str]:
        return self._address.secrets.values()

    def exclusive(self) -> AbstractContextManager[object]:
        return _NOTHING

    def rehearsing(self) -> AbstractContextManager[object]:
        return _NOTHING

    def touches(self, effect: Effect, tag: Tag) -> bool:
        return tag.names_table(effect.target and effect.target.replace('"', ""))

    def circumstances(self, action: Action) -> Mapping[str, str]:
        return {"server": self.engine.place}

    def classify(self, action: Action) -> Classification:
        work = read_script(action.text, self._address.dialect)
        self._attempt = _Attempt(action, work)
        if work.error:
            self._attempt.trouble = StatementFailed(work.error)
        return work.classification

    def place(self, classification: Classification) -> Iterable[Fact]:
        attempt = self._attempt
        if refusal := attempt.work.refusal:
            return [Fact(refusal.effect, Rule.PRIVILEGE, advice=refusal.advice)]
        if not attempt.trouble:
            try:
                self.engine.refresh(Deadline(attempt.action.timeout, self.cancellation.fd))
                # Nobody should be asked to approve a misspelling.
                for statement in attempt.work.statements:
                    if (
                        statement.error
                        and statement.kind is not StatementKind.READ
                        and not statement.placeholders
                    ):
                        self.engine.check_syntax(statement.text)
                attempt.placement = place(attempt.work, self.engine.survey(attempt.work.statements))
                return attempt.placement.facts
            except _STOPS as trouble:
                attempt.trouble = trouble
        return [
            Fact(Effect(EffectKind.READ, None, (0, 1), "fail before any statement is sent"), Rule.LOCAL_READ)
        ]

    @property
    def trouble(self) -> str:
        """Why the last plan says nothing about its statements, if so."""
        trouble = self._attempt.trouble
        return "" if trouble is None else str(trouble) or "it was stopped"

    def verify(self, plan: Plan | None = None) -> Verification:
        if plan is None or not (self._attempt.trouble or self._attempt.work.refusal):
            try:
                self._verification, self._confined = self.engine.verify(), self.engine.confined
            except _STOPS as trouble:
                if plan is None:
                    raise
                self._attempt.trouble = trouble
        return self._verification

    def _objection(self) -> str:
        """What stands whatever the gate says."""
        attempt = self._attempt
        if refusal := attempt.work.refusal:
            return f"this would {refusal.effect.reason}. {refusal.advice}"
        if self._policy.workspace.read_only and not attempt.placement.reads_only:
            return f"policy {self._policy.name} opens the database read-only (workspace.read_only)."
        return ""

    def execute(self, action: Action, plan: Plan, verification: Verification, consent: Consent) -> Result:
        if objection := self._objection():
            return self.as_sql_result(not_run(action, plan, Outcome.DENIED, objection))
        return self._run(plan, verification, consent)

    def rehearse(self, action: Action, plan: Plan) -> Result:
        verification = self.verify(plan)
        lasting = self._attempt.placement.lasting
        objection = self._objection() or (lasting and f"this would {lasting}, so it cannot have a dry run.")
        if objection or not verification.passed:
            return self.as_sql_result(
                not_run(action, plan, Outcome.DENIED, objection or verification.explain())
            )
        return self._run(plan, verification, None)

    def _write(self, plan: Plan, rows: Rows, consent: Consent | None) -> Plan:
        """With no `consent`, it is a dry run."""
        attempt = self._attempt
        action, placement = attempt.action, attempt.placement
        if attempt.work.alone:
            attempt.state = TransactionState.UNKNOWN
            with self.ledger.recording(action.id) as recorder:
                self.engine.run_alone(attempt.queries[0], rows)
                attempt.state = TransactionState.COMMITTED
                recorder.seal(self._address.url, action.text, (), _why_not_undoable(plan))
                recorder.settle(committed=True)
            return plan
        with (
            self.ledger.recording(action.id) as recorder,
            self.engine.write(attempt.queries, recorder if plan.undoable else None) as transaction,
        ):
            run_in(transaction, attempt.queries, rows)
            attempt.counts, gap = transaction.count(), ""
            try:
                if plan.undoable:
                    transaction.capture()
            except (NotCaptured, OverQuota) as reason:
                gap = str(reason)
            found = []
            if not placement.lasting:
                limits = self._policy.limits
                found = found_in_transaction(
                    attempt.work, plan, attempt.counts, transaction.size, gap, limits
                )
            if consent is None:
                # The gate stage asks in advance about what the counts show.
                return (
                    decide(plan.classification, [*placement.facts, *found], self._policy) if found else plan
                )
            self._rolled_back = attempt
            plan = consent(found) if found else plan
            recorder.token = transaction.token
            recorder.seal(self._address.url, action.text, attempt.counts, _why_not_undoable(plan))
            attempt.state = TransactionState.UNKNOWN
            try:
                transaction.commit()
            except StatementFailed:
                attempt.state = TransactionState.ROLLED_BACK
                recorder.settle(committed=False)
                raise
            attempt.state = TransactionState.COMMITTED
            recorder.settle(committed=True)
        return plan

    def _run(self, plan: Plan, verification: Verification, consent: Consent | None) -> SqlResult:
        attempt = self._attempt
        action, placement = attempt.action, attempt.placement
        listener = self.listening[1] if self.listening[0] == action.id else None
        # A write may yet be rolled back and run again, so its rows wait for the end.
        rows = Rows(self._policy.limits.sql_rows, listener if placement.reads_only else None)
        started, stop = time.monotonic(), attempt.trouble
        if stop is None:
            attempt.queries = bind(attempt.work.statements, action.parameters, self.engine.placeholder)
            attempt.state, self.running = TransactionState.ROLLED_BACK, True
            try:
                if placement.reads_only:
                    self.engine.read(attempt.queries, rows)
                else:
                    # Ctrl-C must not land between COMMIT and its record.
                    with self.cancellation.catching_keyboard():
                        plan = self._write(plan, rows, consent)
            except (*_STOPS, DatabaseUnavailable) as error:
                stop = error
            finally:
                self.running = False
                if not placement.plain:
                    self.engine.reset()
        if stop:
            rows.start(())
            attempt.counts = ()
        outcome, exit_code, error_text, reason = self._ending(stop)
        streamed = listener is not None and placement.reads_only
        if listener and rows.columns and not streamed:
            listener(rows.columns, rows.kept)
        is_dry_write = consent is None and not placement.reads_only
        kept_or_shown = is_dry_write or attempt.state is TransactionState.COMMITTED
        return SqlResult(
            action.id,
            plan,
            outcome,
            exit_code,
            err=Output(error_text, size=len(error_text)) if error_text else NO_OUTPUT,
            reason=reason,
            notices=self._notices(attempt, rows.more and not streamed),
            verification=verification,
            changes=tuple([count.as_change(plan.undoable) for count in attempt.counts if kept_or_shown]),
            interrupted=isinstance(stop, Cancelled),
            diff="".join(f"{count}\n" for count in attempt.counts) if consent is None else None,
            seconds=time.monotonic() - started,
            state=attempt.state,
            columns=rows.columns,
            rows=rows.kept,
            more_rows=rows.more,
            counts=attempt.counts,
            confined=self._confined,
        )

    def _ending(self, stop: Exception | None) -> tuple[Outcome, int | None, bytes, str]:
        """The outcome, the exit code, the engine's message and the reason."""
        if stop is None:
            return Outcome.COMPLETED, 0, b"", ""
        attempt = self._attempt
        aftermath = _aftermath(attempt.state, attempt.placement)
        if isinstance(stop, TimedOut):
            return (
                Outcome.TIMED_OUT,
                None,
                b"",
                f"timed_out: stopped after {attempt.action.timeout:g} s. {aftermath}",
            )
        if isinstance(stop, Cancelled):
            return Outcome.COMPLETED, _INTERRUPTED, b"", f"interrupted. {aftermath}"
        if isinstance(stop, DatabaseUnavailable):
            return Outcome.LOST, None, b"", f"lost: {self._address.scrub(str(stop))}. {aftermath}"
        # The engine's message may quote a row, so it stays out of the reason, which the evidence keeps.
        return Outcome.COMPLETED, 1, f"{stop}\n".encode(errors="replace"), f"the SQL failed. {aftermath}"

    def _notices(self, attempt: _Attempt, cut_short: bool) -> tuple[str, ...]:
        notices = []
        if cut_short:
            notices.append(
                f"Only the first {self._policy.limits.sql_rows:,} rows were kept (limits.sql_rows)."
            )
        if attempt.placement.advances_sequences and attempt.state is TransactionState.ROLLED_BACK:
            notices.append(_SEQUENCES)
        return tuple(notices)

    def as_sql_result(self, result: Result) -> SqlResult:
        """For a refusal. One at the second gate has counts, and ran before it was rolled back."""
        if isinstance(result, SqlResult):
            return result
        values = {each.name: getattr(result, each.name) for each in fields(result)}
        attempt = self._rolled_back
        if attempt and attempt.action.id == result.id:
            said = f"It was run and rolled back ({describe_counts(attempt.counts)})."
            values |= {"state": TransactionState.ROLLED_BACK, "counts": attempt.counts}
            values |= {"reason": result.reason.replace("\nNothing ran.", f"\n{said}")}
            values |= {"notices": self._notices(attempt, cut_short=False)}
        return SqlResult(**values)

    def close(self) -> None:
        try:
            self.engine.close()
        finally:
            self.cancellation.close()


def _aftermath(state: TransactionState, placement: Placement) -> str:
    if state is TransactionState.NOT_RUN:
        return "Nothing ran."
    if state is TransactionState.UNKNOWN:
        return "Some or all of it may have been committed: look before running it again."
    if placement.lasting and not placement.reads_only:
        return "The transaction was rolled back. What it did outside the transaction stands."
    return "Nothing was changed."


def _why_not_undoable(plan: Plan) -> str:
    facts: Sequence[Fact] = [finding.fact for finding in plan.findings]
    causes = (Rule.UNCOVERED_CHANGE, Rule.EXTERNAL_WRITE, Rule.PRIVILEGE)
    reasons = (
        fact.detail or f"it was approved to {fact.effect.reason}" for fact in facts if fact.rule in causes
    )
    return "" if plan.undoable else next(reasons, "it was not captured")
