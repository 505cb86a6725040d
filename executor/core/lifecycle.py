"""The life of every action: classify, plan, gate, verify, execute, record.

Invariant: nothing lasts without consent to the very plan in hand, made and verified under one hold of the
provider's lock, and with the intent to run it on disk. Only a provisional action starts before that consent.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from executor.core.approval import ApprovalFlow, Stopped
from executor.core.call import SessionCall
from executor.core.consent import NO_CONSENT, Consent, Refusal
from executor.core.planner import Planner
from executor.core.provider import Provider, RolledBack
from executor.core.recording import RUN, Recorder, Recording
from executor.model.plan import Fact, Plan
from executor.model.result import Action, Outcome, Result

_MAX_ATTEMPTS = 8


class Lifecycle(NamedTuple):
    provider: Provider[Any, Any]
    planner: Planner
    approval: ApprovalFlow
    recorder: Recorder

    def run(self, action: Action, call: SessionCall, consent: Consent = NO_CONSENT) -> Result:
        with self.recorder.start(action, RUN, consent) as recording:
            for _ in range(_MAX_ATTEMPTS):
                with self.provider.locked(call):
                    attempt = self._attempt(action, call, consent, recording)
                    if not isinstance(attempt, Stopped):
                        return recording.end(attempt)
                # Nothing is locked while a person thinks, so the next attempt plans afresh.
                consent, refusal = self.approval.ask(attempt, call)
                recording.update(attempt.planned, consent)
                if refusal:
                    return recording.end(refusal)
            return recording.end(Refusal(Outcome.DENIED, "what this would do keeps changing."))

    def _attempt(
        self, action: Action, call: SessionCall, consent: Consent, recording: Recording
    ) -> Result | Refusal | Stopped:
        classified = self.provider.classify(action, call)
        planned = self.planner.plan(classified, consent.limit)
        consent = self.approval.claim(planned, consent)
        recording.update(planned, consent)
        is_covered = consent.covers(planned.plan)
        if not is_covered and not (classified.is_provisional and consent.may_grow_to(planned.plan)):
            return self.approval.stop(planned, planned.plan, consent)
        verified = self.provider.verify(classified, planned.plan, consent.permits, call)
        if isinstance(verified, Refusal):
            return verified
        recording.begin(planned.plan, verified.verification)

        def second_gate(found: Sequence[Fact]) -> tuple[Plan, bool]:
            nonlocal consent
            if is_covered and not found:
                return planned.plan, True
            fuller = self.planner.extend(planned, found)
            consent = self.approval.claim_from_queue(planned, fuller, consent)
            if is_allowed := consent.covers(fuller):
                recording.update(planned, consent)
                recording.begin(fuller, verified.verification)
            return fuller, is_allowed

        result = self.provider.execute(verified, second_gate, call)
        if isinstance(result, RolledBack):
            recording.withdraw(result)
            return self.approval.stop(planned, result.result.plan, consent)
        if isinstance(result, Refusal):
            return result
        return self.approval.queue_refused_writes(action, result, consent, call)
