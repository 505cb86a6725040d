"""The life of an action: classify, plan, gate, verify, execute. Shell and Python both go through here.

Invariant: `execute` is reached only with the gate's consent to the very plan in hand, made and verified
without letting go of the workspace.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Protocol

from executor.model.effects import Classification
from executor.model.errors import SandboxLost
from executor.model.plan import Decision, Fact, Plan, Rule
from executor.model.result import Action, ApprovalRequest, Approver, Outcome, Result
from executor.model.verification import Verification
from executor.policy.gate import ISOLATED, decide
from executor.policy.schema import Policy

_HAPPEN_IN_REHEARSAL = (Rule.LOCAL_READ, Rule.UNKNOWN_CODE)


# The gate again, for facts that show only once an action is under way. It gives the fuller plan, or raises:
# the provider lets that pass, and takes back all that it began.
Consent = Callable[[Iterable[Fact]], Plan]


class Provider(Protocol):
    """Something that actions run on."""

    def exclusive(self) -> AbstractContextManager[object]:
        """Hold the workspace, with all that is known about it brought up to date."""

    def classify(self, action: Action) -> Classification: ...
    def place(self, classification: Classification) -> Iterable[Fact]: ...
    def verify(self, plan: Plan) -> Verification: ...

    def execute(self, action: Action, plan: Plan, verification: Verification, consent: Consent) -> Result: ...

    def rehearse(self, action: Action, plan: Plan) -> Result:
        """Run the action, verified and isolated, where nothing that it does can last."""


class _Stopped(Exception):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan


def _gated(plan: Plan, approved: frozenset[Fact]) -> Plan:
    if plan.decision is Decision.RUN or (plan.decision is Decision.ASK and plan.questions() <= approved):
        return plan
    raise _Stopped(plan)


def _not_run(action: Action, plan: Plan, outcome: Outcome, reason: str, advice: str = "") -> Result:
    return Result(
        action.id, plan, outcome, reason=f"{outcome}: {reason}\nNothing ran.{advice and ' '}{advice}"
    )


class Pipeline:
    def __init__(self, provider: Provider, policy: Policy, approver: Approver | None) -> None:
        self._provider = provider
        self._policy = policy
        self._approver = approver

    def _plan(self, action: Action) -> Plan:
        classification = self._provider.classify(action)
        return decide(classification, self._provider.place(classification), self._policy)

    def plan(self, action: Action) -> Plan:
        with self._provider.exclusive():
            return self._plan(action)

    def dry_run(self, action: Action) -> Result:
        with self._provider.exclusive():
            plan = replace(self._plan(action), profile=ISOLATED)
            # A rehearsal changes nothing and reaches nothing, but it does read, and it does run code.
            if any(
                f.decision is Decision.DENY and f.fact.rule in _HAPPEN_IN_REHEARSAL for f in plan.findings
            ):
                return _not_run(action, plan, Outcome.DENIED, plan.reason)
            return self._provider.rehearse(action, plan)

    def run(self, action: Action) -> Result:
        approved: frozenset[Fact] = frozenset()
        while True:
            try:
                with self._provider.exclusive():
                    return self._verify_and_execute(action, self._plan(action), approved)
            except _Stopped as stop:
                plan = stop.plan
            if plan.decision is Decision.DENY:
                return _not_run(action, plan, Outcome.DENIED, plan.reason)
            # Nothing is held while a person thinks, so the plan is made again afterwards.
            if self._approver is None:
                return _not_run(
                    action, plan, Outcome.HELD, plan.reason, "Ask the user to approve it, or do less."
                )
            rehearse = partial(self.dry_run, replace(action, on_output=None))
            if self._approver(ApprovalRequest(action.id, action.text, plan, rehearse)) is not True:
                return _not_run(action, plan, Outcome.DENIED, plan.reason, "Approval was refused.")
            approved |= plan.questions()

    def _verify_and_execute(self, action: Action, plan: Plan, approved: frozenset[Fact]) -> Result:
        def consent(found: Iterable[Fact]) -> Plan:
            facts = [*(finding.fact for finding in plan.findings), *found]
            return _gated(decide(plan.classification, facts, self._policy), approved)

        _gated(plan, approved)
        try:
            verification = self._provider.verify(plan)
        except SandboxLost as error:
            return _not_run(action, plan, Outcome.LOST, f"{error}.", "The next action starts a new sandbox.")
        if not verification.passed:
            refusal = _not_run(
                action, plan, Outcome.DENIED, verification.explain(), "That sandbox was stopped."
            )
            return replace(refusal, verification=verification)
        return self._provider.execute(action, plan, verification, consent)
