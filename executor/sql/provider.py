"""The lifecycle's steps for SQL: the text and the catalogue give the facts, and the engine enforces the rest."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from executor.core.binding import ActionContext
from executor.core.call import SessionCall
from executor.core.consent import Refusal
from executor.core.provider import RolledBack, SecondGate
from executor.model.changes import JournalLimits
from executor.model.effects import Effect, EffectKind
from executor.model.governance import Identity
from executor.model.network import Permit
from executor.model.plan import Fact, Plan, Rule
from executor.model.result import Action, Outcome, Result
from executor.model.sql import StatementKind
from executor.policy.domains import Tag
from executor.policy.schema import Policy
from executor.sql.address import Address
from executor.sql.engine import ENGINE_STOPS, Deadline, Engine, StatementFailed
from executor.sql.execution import ClassifiedScript, SqlRunner, VerifiedScript
from executor.sql.facts import Placement, place
from executor.sql.ledger import Ledger
from executor.sql.script import RunnableScript, read_script

_FAILS_AT_ONCE = Fact(
    Effect(EffectKind.READ, None, (0, 1), "fail before any statement is sent"), Rule.LOCAL_READ
)
# The engine's own locks keep transactions apart.
_NOTHING = nullcontext()


class SqlProvider:
    observes_effects = False

    def __init__(self, address: Address, engine: Engine, policy: Policy) -> None:
        limits = policy.limits
        self.engine = engine
        self.ledger = Ledger(
            engine.place, JournalLimits(limits.journal_file_bytes, limits.journal_bytes, limits.journal_days)
        )
        self._address, self._policy = address, policy
        self._runner = SqlRunner(address, engine, self.ledger, limits)
        name = f"{address.dialect}:{os.path.basename(address.database)}"
        target = address.database if address.dialect == "sqlite" else address.url
        self.identities = {"sql": Identity(name, target, address.dialect)}
        # The latest that could be made. It stands for an action that fails before it reaches the engine.
        self._verified = (engine.verify(), engine.confined)

    def secrets(self) -> Iterable[str]:
        return self._address.secrets.values()

    def locked(self, call: SessionCall) -> AbstractContextManager[object]:
        return _NOTHING

    def dry_run_series(self) -> AbstractContextManager[object]:
        return _NOTHING

    def touches(self, effect: Effect, tag: Tag) -> bool:
        return tag.names_table(effect.target and effect.target.replace('"', ""))

    def context(self, action: Action) -> ActionContext:
        return ActionContext({"server": self.engine.place})

    def classify(self, action: Action, call: SessionCall) -> ClassifiedScript:
        script = read_script(action.text, self._address.dialect)
        deadline = Deadline(action.timeout, call.fileno())
        trouble: Exception | None = None
        if script.error:
            trouble = StatementFailed(script.error)
        if script.forbidden:
            placement = Placement([script.forbidden])
        elif trouble:
            placement = Placement([_FAILS_AT_ONCE])
        else:
            try:
                placement = self._place(script, deadline)
            except ENGINE_STOPS as stop:
                placement, trouble = Placement([_FAILS_AT_ONCE]), stop
        return ClassifiedScript(
            action, script.classification, placement.facts, script, placement, deadline, trouble
        )

    def _place(self, script: RunnableScript, deadline: Deadline) -> Placement:
        self.engine.refresh(deadline)
        # Nobody should be asked to approve a misspelling.
        for statement in script.statements:
            if statement.error and statement.kind is not StatementKind.READ and not statement.placeholders:
                self.engine.check_syntax(statement.text)
        return place(script, self.engine.survey(script.statements))

    def verify(
        self, classified: ClassifiedScript, plan: Plan, permits: Sequence[Permit], call: SessionCall
    ) -> VerifiedScript | Refusal:
        # These two stand whatever the gate says.
        if fact := classified.script.forbidden:
            return Refusal(Outcome.DENIED, f"this would {fact.effect.reason}. {fact.advice}")
        if self._policy.workspace.read_only and not classified.placement.reads_only:
            reason = f"policy {self._policy.name} opens the database read-only (workspace.read_only)."
            return Refusal(Outcome.DENIED, reason)
        if not classified.trouble:
            try:
                self._verified = (self.engine.verify(), self.engine.confined)
            except ENGINE_STOPS as stop:
                classified = replace(classified, trouble=stop)
        verification, confined = self._verified
        if not verification.passed:
            return Refusal.unverified(verification)
        return VerifiedScript(plan, verification, classified, confined)

    def execute(
        self, verified: VerifiedScript, second_gate: SecondGate, call: SessionCall
    ) -> Result | RolledBack:
        return self._runner.run(verified, second_gate, call)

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
        return self._runner.dry_run(verified, second_gate, call)
