"""The lifecycle's steps for SQL: the text and the catalogue give the facts, and the engine enforces the rest."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from executor.core.binding import ActionContext
from executor.core.call import SessionCall
from executor.core.consent import Refusal
from executor.core.provider import RolledBack, SecondGate
from executor.model.changes import JournalLimits
from executor.model.effects import Effect, EffectKind
from executor.model.errors import InputError
from executor.model.governance import Identity, canonical
from executor.model.network import Permit
from executor.model.plan import Decision, Fact, Plan, Rule
from executor.model.result import Action, Outcome, Result
from executor.model.sql import StatementKind
from executor.policy.domains import Tag
from executor.policy.schema import Policy
from executor.sql.address import Address
from executor.sql.attempt import Attempt, is_control
from executor.sql.engine import ENGINE_STOPS, Deadline, Engine, StatementFailed
from executor.sql.execution import CannotBeTried, Execution
from executor.sql.facts import Placement, place
from executor.sql.ledger import Ledger
from executor.sql.open_transaction import OpenTransaction, TransactionAction
from executor.sql.outcomes import ClassifiedScript, VerifiedScript, objected_to, result_of
from executor.sql.script import COMMIT, RunnableScript, forbid, read_script
from executor.sql.settings import Settings

_FAILS_AT_ONCE = Fact(
    Effect(EffectKind.READ, None, (0, 1), "fail before any statement is sent"), Rule.LOCAL_READ
)
_CHANGES_NOTHING = Fact(
    Effect(EffectKind.READ, None, (0, 1), "change nothing that is stored"), Rule.LOCAL_READ
)
_BY_ITSELF = (
    "A transaction is judged at its COMMIT, and no lock waits for a person. End it, and send this by itself."
)
_TAKEN_ADVICE = "Wait for its end, or open a second Database."
TAKEN = f"a transaction is open on this Database. {_TAKEN_ADVICE}"
# The engine's own locks keep transactions apart.
_NOTHING = nullcontext()


def _out_of_place(action: Action, script: RunnableScript, is_taken: bool) -> Fact | None:
    span = (0, len(action.text))
    if is_taken:
        return forbid("run in the middle of somebody else's transaction", _TAKEN_ADVICE, span)
    if isinstance(action, TransactionAction):
        if action.is_misplaced and (script.has_begin or script.ends_with):
            advice = "End the one that is open first. That of a `with` block ends with the block."
            return forbid("begin or end a transaction inside another", advice, span)
    elif script.opens:
        return forbid("leave a transaction open", "Only `run` can do that.", span)
    elif script.ends_with == COMMIT or (script.ends_with and script.statements):
        advice = "Without BEGIN, each call is one transaction, which is begun and ended for you."
        return forbid(f"send {script.ends_with} where no transaction is open", advice, span)
    return None


class SqlProvider:
    observes_effects = False

    def __init__(self, address: Address, engine: Engine, policy: Policy) -> None:
        limits = policy.limits
        self.engine = engine
        self.ledger = Ledger(
            engine.place, JournalLimits(limits.journal_file_bytes, limits.journal_bytes, limits.journal_days)
        )
        self.settings = Settings()
        self._address, self._policy = address, policy
        name = f"{address.dialect}:{os.path.basename(address.database)}"
        target = address.database if address.dialect == "sqlite" else address.url
        self.identities = {"sql": Identity(name, target, address.dialect)}
        # The latest that could be made. It stands for an action that fails before it reaches the engine.
        self._verified = (engine.verify(), engine.confined)
        # The latest to have used the engine, which can hold only one.
        self._transaction: OpenTransaction | None = None

    @property
    def is_taken(self) -> bool:
        """Whether a transaction is open on the engine."""
        return self._transaction is not None and self._transaction.attempt is not None

    def expire_idle_transaction(self) -> None:
        if self._transaction:
            self._transaction.expire_if_idle()

    def begin(self, id: str) -> OpenTransaction:
        if self.is_taken:
            raise InputError(TAKEN)

        def attempt(settings: Settings) -> Attempt:
            self._transaction = transaction
            return Attempt(
                self.engine, self.ledger, transaction.id, settings, None, not self._policy.workspace.read_only
            )

        transaction = OpenTransaction(id, self.settings, self._policy.limits.sql_idle_seconds, attempt)
        transaction.begin()
        return transaction

    def close(self) -> None:
        try:
            if self._transaction:
                self._transaction.close()
        finally:
            self.engine.close()

    def secrets(self) -> Iterable[str]:
        return self._address.secrets.values()

    def locked(self, call: SessionCall) -> AbstractContextManager[object]:
        return _NOTHING

    def dry_run_series(self) -> AbstractContextManager[object]:
        return _NOTHING

    def touches(self, effect: Effect, tag: Tag) -> bool:
        return tag.names_table(effect.target and effect.target.replace('"', ""))

    def context(self, action: Action) -> ActionContext:
        settings = {"list of settings": canonical(self.settings.now)} if self.settings.now else {}
        return ActionContext({"server": self.engine.place, **settings})

    def classify(self, action: Action, call: SessionCall) -> ClassifiedScript:
        transaction, commit = None, None
        if isinstance(action, TransactionAction):
            transaction, commit = action.transaction, action.commit
        else:
            self.expire_idle_transaction()
        script = RunnableScript(commit[0], ()) if commit else read_script(action.text, self._address.dialect)
        is_taken = self.is_taken and self._transaction is not transaction
        if transaction and transaction.failure:
            is_taken = False
        script = script._replace(forbidden=script.forbidden or _out_of_place(action, script, is_taken))
        settings = transaction.settings if transaction else self.settings
        deadline = Deadline(action.timeout, call.fileno())
        error = script.error or (transaction and transaction.obstacle(script, bool(commit)))
        trouble: Exception | None = StatementFailed(error) if error else None
        if script.forbidden:
            placement = Placement([script.forbidden])
        elif trouble:
            placement = Placement([_FAILS_AT_ONCE])
        elif transaction and transaction.failure and not script.statements:
            placement = Placement([_CHANGES_NOTHING])
        else:
            try:
                self.engine.refresh(deadline)
                if transaction and commit:
                    writes = not all(each.reads_only for each in transaction.calls)
                    placement = Placement([*commit[1]], not writes, "", True, transaction.advances_sequences)
                else:
                    placement = self._place(script, settings, transaction)
            except ENGINE_STOPS as stop:
                placement, trouble = Placement([_FAILS_AT_ONCE]), stop
        facts = placement.facts or [_CHANGES_NOTHING]
        return ClassifiedScript(
            action,
            script.classification,
            facts,
            script,
            placement,
            deadline,
            settings,
            transaction,
            bool(commit),
            trouble,
        )

    def _place(
        self, script: RunnableScript, first: Settings, transaction: OpenTransaction | None
    ) -> Placement:
        placement = Placement()
        for settings, run in first.split(script.statements):
            statements = tuple([statement for statement in run if not is_control(statement)])
            if not statements:
                continue
            if transaction and transaction.failure:
                raise StatementFailed("the transaction has failed: send ROLLBACK TO by itself first")
            self.engine.use(settings.for_engine)
            # Nobody should be asked to approve a misspelling.
            for statement in statements:
                if (
                    statement.error
                    and statement.kind is not StatementKind.READ
                    and not statement.placeholders
                ):
                    self.engine.check_syntax(statement.text)
            part = place(script._replace(statements=statements), self.engine.survey(statements))
            placement.add(part)
            placement.breaks_read_only |= settings.read_only and not part.reads_only
        return placement

    def _refusal(self, classified: ClassifiedScript, plan: Plan) -> str:
        """These stand whatever the gate says."""
        placement = classified.placement
        if fact := classified.script.forbidden:
            return f"this would {fact.effect.reason}. {fact.advice}"
        if self._policy.workspace.read_only and not placement.reads_only:
            return f"policy {self._policy.name} opens the database read-only (workspace.read_only)."
        if placement.breaks_read_only:
            return "this would write in a transaction that is READ ONLY."
        if classified.transaction and not classified.is_commit:
            if lasting := placement.lasting or (classified.script.alone and "commit by itself"):
                return f"this would {lasting}. {_BY_ITSELF}"
            for finding in plan.findings:
                if finding.decision is Decision.ASK and finding.fact.rule in (
                    Rule.LOCAL_READ,
                    Rule.UNKNOWN_CODE,
                ):
                    return f"this would {finding.fact.effect.reason}, which needs an approval. {_BY_ITSELF}"
        return ""

    def verify(
        self, classified: ClassifiedScript, plan: Plan, permits: Sequence[Permit], call: SessionCall
    ) -> VerifiedScript | Refusal:
        if reason := self._refusal(classified, plan):
            return Refusal(Outcome.DENIED, reason)
        if not (classified.trouble or (classified.transaction and classified.transaction.failure)):
            try:
                self._verified = (self.engine.verify(), self.engine.confined)
            except ENGINE_STOPS as stop:
                classified = replace(classified, trouble=stop)
        verification, confined = self._verified
        if not verification.passed:
            return Refusal.unverified(verification)
        return VerifiedScript(plan, verification, classified, confined)

    def _run(
        self, verified: VerifiedScript, second_gate: SecondGate, call: SessionCall, is_dry_run: bool
    ) -> Result | RolledBack | Refusal:
        started, limits = time.monotonic(), self._policy.limits
        execution = Execution(
            self._address, self.engine, self.ledger, limits, verified, second_gate, call, is_dry_run
        )
        try:
            ending = execution.run()
        except CannotBeTried as lasting:
            ending_words = ", so it cannot have a dry run." if is_dry_run else f". {_BY_ITSELF}"
            return Refusal(Outcome.DENIED, f"this would {lasting}{ending_words}")
        if ending.is_objected_to:
            return objected_to(verified, ending)
        if execution.settings is not None and not is_dry_run:
            self.settings = execution.settings
        return result_of(verified, ending, execution.rows, self._address, started, is_dry_run)

    def execute(
        self, verified: VerifiedScript, second_gate: SecondGate, call: SessionCall
    ) -> Result | RolledBack | Refusal:
        return self._run(verified, second_gate, call, is_dry_run=False)

    def dry_run(
        self,
        classified: ClassifiedScript,
        plan: Plan,
        second_gate: SecondGate,
        call: SessionCall,
        series: None,
    ) -> Result | Refusal:
        verified = self.verify(classified, plan, (), call)
        if isinstance(verified, Refusal):
            return verified
        if lasting := classified.placement.lasting:
            return Refusal(Outcome.DENIED, f"this would {lasting}, so it cannot have a dry run.")
        result = self._run(verified, second_gate, call, is_dry_run=True)
        assert not isinstance(result, RolledBack)
        return result
