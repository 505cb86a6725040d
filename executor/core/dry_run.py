"""The lifecycle of a dry run, which asks nobody, since nothing that it does can last."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from executor.core.call import SessionCall
from executor.core.consent import NO_CONSENT, Consent, Refusal
from executor.core.planner import Planned, Planner
from executor.core.provider import Provider
from executor.core.recording import DRY_RUN, Recorder
from executor.model.governance import Capability
from executor.model.plan import ISOLATED, Decision, Fact, Plan, Rule
from executor.model.result import Action, Outcome, Result

# A dry run changes nothing and reaches nothing, but it does read, and it does run code.
_HAPPEN_IN_A_DRY_RUN = (Rule.LOCAL_READ, Rule.UNKNOWN_CODE)
# The statuses of a program that is missing or cannot be started.
_DID_NOT_START = (126, 127)


def needs_network(plan: Plan) -> bool:
    return plan.profile != ISOLATED and any(effect.external for effect in plan.classification.effects)


def dry_run_passed(plan: Plan, result: Result) -> bool:
    """A dry run has no network, so of an action that needs one it can show only that it starts and ends."""
    if result.outcome is not Outcome.COMPLETED or result.interrupted or plan.classification.syntax_error:
        return False
    return result.status == 0 or (needs_network(plan) and result.status not in _DID_NOT_START)


class DryRunner(NamedTuple):
    provider: Provider[Any, Any]
    planner: Planner
    recorder: Recorder

    def _is_denied(self, planned: Planned) -> bool:
        gate, (_, actor, plan) = self.planner.gate, planned
        if gate.provider_refusal(actor) or gate.objection(Capability.LOCAL_READ, actor):
            return True
        denied = (finding.fact.rule for finding in plan.findings if finding.decision is Decision.DENY)
        return any(rule in _HAPPEN_IN_A_DRY_RUN for rule in denied)

    def run(
        self, action: Action, call: SessionCall, consent: Consent = NO_CONSENT, series: object = None
    ) -> Result:
        with self.recorder.start(action, DRY_RUN, consent) as recording, self.provider.locked(call):
            classified = self.provider.classify(action, call)
            planned = self.planner.plan(classified, consent.limit)
            plan = replace(planned.plan, profile=ISOLATED)
            recording.update(planned._replace(plan=plan), consent)
            if self._is_denied(planned):
                return recording.end(Refusal(Outcome.DENIED, plan.explanation))
            recording.begin(plan, None)

            def second_gate(found: Iterable[Fact]) -> tuple[Plan, bool]:
                return replace(self.planner.extend(planned, found), profile=ISOLATED), False

            return recording.end(self.provider.dry_run(classified, plan, second_gate, call, series))
