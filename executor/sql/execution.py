"""Running a verified script: a read, or a write that is counted, captured and gated again before COMMIT.

Invariant: COMMIT is sent only with the gate's consent to the true counts, and with the entry for undo on disk.
The exception is what no rollback could take back: that is approved on its text, and runs once.
"""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress

from executor.core.call import SessionCall
from executor.core.provider import SecondGate
from executor.model.errors import DatabaseUnavailable
from executor.model.plan import CANNOT_BE_UNDONE, Fact, Plan
from executor.model.rows import Row, RowListener, TableCount, TransactionState
from executor.model.sql import Statement, StatementKind
from executor.policy.schema import Limits
from executor.sql.address import Address
from executor.sql.attempt import Attempt, probe
from executor.sql.engine import ENGINE_STOPS, Contended, Engine, NotCaptured, Query, StatementFailed
from executor.sql.facts import Placement, found_in_transaction, place
from executor.sql.ledger import Ledger, OverQuota
from executor.sql.open_transaction import Call, OpenTransaction
from executor.sql.outcomes import Ending, VerifiedScript
from executor.sql.parameters import bind
from executor.sql.rows import Rows
from executor.sql.script import ROLLBACK, RunnableScript
from executor.sql.settings import Settings

_STOPS = (*ENGINE_STOPS, DatabaseUnavailable)
_LONGEST_PAUSE = 0.02
# No statement can spell this name.
_THIS_CALL = "\0"
_DIVERGED = (
    "no lock waits for a person, so the transaction was rolled back for the question and then run again. It gave "
    "other rows or keys than at first, so it was not committed. Begin it again, or send its statements as one script"
)


class CannotBeTried(Exception):
    """A statement turned out to do what no rollback takes back, where that is not allowed. It has not run."""


class _Objection(Exception):
    pass


class Execution:
    """One attempt at one action. Afterwards, `settings` are those that last."""

    def __init__(
        self,
        address: Address,
        engine: Engine,
        ledger: Ledger,
        limits: Limits,
        verified: VerifiedScript,
        second_gate: SecondGate,
        call: SessionCall,
        is_dry_run: bool,
    ) -> None:
        self._address, self._engine, self._ledger, self._limits = address, engine, ledger, limits
        self._classified, self._plan = verified.classified, verified.plan
        self._second_gate, self._call, self._is_dry_run = second_gate, call, is_dry_run
        self._action, self._placement = self._classified.action, self._classified.placement
        # What a survey inside the transaction has added to the plan.
        self._found: list[Fact] = []
        self._is_lasting = bool(self._placement.lasting)
        self.settings: Settings | None = None
        self.rows = Rows(
            limits.sql_rows,
            self._action.listener and self._stream,
            holds_back=not self._placement.reads_only,
            digests=self._classified.transaction is not None,
        )

    def _pass_on(self, columns: tuple[str, ...], rows: Sequence[Row], has_deadline: bool) -> None:
        assert self._action.listener
        self._call.notify(self._action.listener, columns, rows)
        while True:
            if has_deadline:
                self._classified.deadline.check()
            if self._call.cancelled or not self._call.listener_is_behind():
                return

    def _stream(self, columns: tuple[str, ...], rows: Sequence[Row]) -> None:
        self._pass_on(columns, rows, has_deadline=True)

    def _deliver(self, columns: tuple[str, ...], rows: Sequence[Row]) -> None:
        if not self._call.cancelled:
            self._pass_on(columns, rows, has_deadline=False)

    def run(self) -> Ending:
        """Raises CannotBeTried."""
        if self._classified.trouble:
            return Ending(self._plan, TransactionState.NOT_RUN, stop=self._classified.trouble)
        with closing(self.rows):
            ending = self._send()
            if not (ending.stop or ending.is_objected_to):
                self.rows.deliver(self._deliver)
        return ending

    def _send(self) -> Ending:
        classified, transaction = self._classified, self._classified.transaction
        parameters = () if classified.is_commit else self._action.parameters
        queries = bind(classified.script.statements, parameters, self._engine.placeholder)
        try:
            if transaction and not classified.is_commit:
                return self._within(transaction, queries)
            if self._placement.reads_only and not transaction:
                return self._read(queries)
            # Ctrl-C must not land between COMMIT and its entry in the ledger.
            with self._call.deferring_keyboard():
                if transaction:
                    return self._commit(transaction)
                if classified.script.alone and not self._placement.runs_at_commit:
                    return self._write_alone(queries)
                return self._write_with_retries(queries)
        except _Objection:
            return Ending(self._plan, TransactionState.ROLLED_BACK, is_objected_to=True)
        except _STOPS as stop:
            return Ending(self._plan, TransactionState.ROLLED_BACK, stop=stop)
        finally:
            if (self._is_lasting or not self._placement.plain) and not transaction:
                self._engine.reset()

    def _under_settings(self, queries: Sequence[Query]) -> list[tuple[Settings, list[Query]]]:
        by_span = {query.statement.span: query for query in queries}
        parts = self._classified.settings.split([query.statement for query in queries])
        return [
            (settings, [by_span[each.span] for each in run if each.kind is not StatementKind.TRANSACTION])
            for settings, run in parts
        ]

    def _read(self, queries: Sequence[Query]) -> Ending:
        parts = self._under_settings(queries)
        for settings, run in parts:
            self._engine.use(settings.for_engine)
            self._engine.read(run or probe(), self.rows if run else Rows(1))
        self.settings = parts[-1][0].committed()
        return Ending(self._plan, TransactionState.ROLLED_BACK)

    def _write_alone(self, queries: Sequence[Query]) -> Ending:
        parts = self._under_settings(queries)
        with self._ledger.recording(self._action.id) as entry:
            self._engine.use(parts[0][0].for_engine)
            try:
                self._engine.run_alone(parts[0][1][0], self.rows)
            except _STOPS as stop:
                return Ending(self._plan, TransactionState.UNKNOWN, stop=stop)
            entry.seal(self._address.url, self._action.text, (), _why_not_undoable(self._plan))
            entry.settle(committed=True)
        self.settings = parts[-1][0].committed()
        return Ending(self._plan, TransactionState.COMMITTED)

    def _write_with_retries(self, queries: Sequence[Query]) -> Ending:
        """The application's transaction has won, and ours was rolled back whole."""
        give_up, start, plan = time.monotonic() + self._limits.sql_lock_seconds, self.rows.mark(), self._plan
        while True:
            ending = self._write(queries)
            if not isinstance(ending.stop, Contended) or self._is_lasting or time.monotonic() >= give_up:
                return ending
            self.rows.rewind(start)
            self._plan, self._found = plan, []
            time.sleep(random.uniform(0, _LONGEST_PAUSE))
            self._classified.deadline.check()

    def _write(self, queries: Sequence[Query]) -> Ending:
        ending = Ending(self._plan, TransactionState.ROLLED_BACK)
        settings, captures = self._classified.settings, self._plan.undoable
        try:
            with Attempt(self._engine, self._ledger, self._action.id, settings, queries, captures) as attempt:
                attempt.run(queries, self.rows, False, self._survey_again)
                ending = self._gate_and_commit(attempt)
        except _STOPS as stop:
            # One that comes while tidying up leaves a commit standing.
            return ending._replace(counts=(), stop=stop)
        return ending

    def _place(self, statements: Sequence[Statement]) -> Placement:
        script = RunnableScript(self._classified.classification, tuple(statements))
        return place(script, self._engine.survey(statements))

    def _survey_again(self, statements: Sequence[Statement]) -> None:
        if self._is_lasting:
            return
        placement = self._place(statements)
        self._placement.advances_sequences |= placement.advances_sequences
        self._placement.plain &= placement.plain
        self._found += [fact for fact in placement.facts if fact.rule in CANNOT_BE_UNDONE]
        if not placement.lasting:
            return
        if self._is_dry_run or self._classified.transaction:
            raise CannotBeTried(placement.lasting)
        self._plan, is_allowed = self._second_gate(self._news())
        if not is_allowed:
            raise _Objection
        self._is_lasting = True

    def _news(self) -> list[Fact]:
        known = set(self._classified.facts) if self._found else ()
        return [fact for fact in dict.fromkeys(self._found) if fact not in known]

    def _within(self, transaction: OpenTransaction, queries: Sequence[Query]) -> Ending:
        attempt, reads_only = transaction.attempt, self._placement.reads_only
        if self._classified.script.ends_with == ROLLBACK and not queries:
            self._placement.advances_sequences = transaction.advances_sequences
            return Ending(self._plan, TransactionState.ROLLED_BACK)
        assert attempt
        attempt.needs_reset |= not self._placement.plain
        # A transaction that has failed has no counts, and what its next call does starts from a savepoint.
        before = () if reads_only or transaction.failure else attempt.counts()
        with self._under_savepoint(transaction, attempt) if self._classified.has_savepoint else nullcontext():
            attempt.run(queries, self.rows, reads_only, self._survey_again)
            counts = () if reads_only else _since(before, attempt.counts())
        if self._is_dry_run or self._classified.script.ends_with == ROLLBACK:
            return Ending(self._plan, TransactionState.ROLLED_BACK, counts)
        transaction.failure = ""
        transaction.advances_sequences |= self._placement.advances_sequences
        facts = [*self._classified.facts, *self._news()]
        transaction.calls.append(Call(self._action, queries, facts, reads_only, self.rows.digest))
        return Ending(self._plan, TransactionState.OPEN, counts)

    @contextmanager
    def _under_savepoint(self, transaction: OpenTransaction, attempt: Attempt) -> Iterator[None]:
        is_kept = False
        attempt.savepoint(_THIS_CALL)
        try:
            yield
            is_kept = not self._is_dry_run
        finally:
            try:
                if not is_kept:
                    attempt.roll_back_to(_THIS_CALL)
                attempt.release(_THIS_CALL)
            except _STOPS:
                transaction.fail("the engine ended it")
                if is_kept:
                    raise

    def _commit(self, transaction: OpenTransaction) -> Ending:
        ending = Ending(self._plan, TransactionState.ROLLED_BACK)
        try:
            attempt = transaction.attempt or self._run_again(transaction)
            if all(call.reads_only for call in transaction.calls):
                self.settings = attempt.settings.committed()
            else:
                ending = self._gate_and_commit(attempt)
        finally:
            with suppress(*_STOPS):
                transaction.close()
        return ending

    def _run_again(self, transaction: OpenTransaction) -> Attempt:
        """The caller chose each statement by the rows of those before, so these must be the same again."""
        attempt = transaction.begin()
        attempt.needs_reset = True
        for call in transaction.calls:
            listener: RowListener | None = call.action.listener and (lambda columns, rows: None)
            rows = Rows(self._limits.sql_rows, listener, digests=True)
            # The catalogue may have changed while the person thought.
            attempt.run(call.queries, rows, call.reads_only, self._require_tryable, is_redefined=True)
            if rows.digest != call.digest:
                raise StatementFailed(_DIVERGED)
        return attempt

    def _require_tryable(self, statements: Sequence[Statement]) -> None:
        if lasting := self._place(statements).lasting:
            raise CannotBeTried(lasting)

    def _gate_and_commit(self, attempt: Attempt) -> Ending:
        transaction, entry, gap = attempt.transaction, attempt.entry, ""
        transaction.finish()
        counts, news = transaction.counts(), self._news()
        is_undoable = self._plan.undoable and not news
        try:
            if is_undoable:
                transaction.capture()
        except (NotCaptured, OverQuota) as reason:
            gap = str(reason)
        if not self._is_lasting:
            news += found_in_transaction(self._plan, is_undoable, counts, transaction.size, gap, self._limits)
        plan, is_allowed = self._second_gate(news)
        if not is_allowed:
            return Ending(plan, TransactionState.ROLLED_BACK, counts, is_objected_to=not self._is_dry_run)
        entry.token = transaction.token
        entry.seal(self._address.url, self._action.text, counts, _why_not_undoable(plan))
        try:
            transaction.commit()
        except StatementFailed as stop:
            entry.settle(committed=False)
            return Ending(plan, TransactionState.ROLLED_BACK, stop=stop)
        except _STOPS as stop:
            return Ending(plan, TransactionState.UNKNOWN, stop=stop)
        entry.settle(committed=True)
        self.settings = attempt.settings.committed()
        return Ending(plan, TransactionState.COMMITTED, counts)


def _since(before: Sequence[TableCount], now: Sequence[TableCount]) -> tuple[TableCount, ...]:
    earlier = {count.table: count for count in before}
    return tuple(
        TableCount(
            count.table,
            max(0, count.inserted - old.inserted),
            max(0, count.updated - old.updated),
            max(0, count.deleted - old.deleted),
        )
        for count in now
        for old in [earlier.get(count.table, TableCount(""))]
        if count != old
    )


def _why_not_undoable(plan: Plan) -> str:
    facts = (finding.fact for finding in plan.findings if finding.fact.rule in CANNOT_BE_UNDONE)
    reasons = (fact.detail or f"it was approved to {fact.effect.reason}" for fact in facts)
    return "" if plan.undoable else next(reasons, "it was not captured")
