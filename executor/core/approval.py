"""Getting the consent that a plan lacks: a dry run, then an approval from the queue or from the approver."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from executor.core.binding import FOLDER, Binding, changed_parts, explain_change
from executor.core.call import CallCancelled, SessionCall, perform
from executor.core.consent import INTERRUPTED, Consent, Refusal, questions_of
from executor.core.dry_run import DryRunner, dry_run_passed
from executor.core.planner import Planned
from executor.core.queue import ApprovalQueue, ApprovalState
from executor.core.turn import Turn
from executor.evidence.writer import new_id
from executor.model.errors import PolicyError
from executor.model.governance import Answer, Demand, canonical, digest
from executor.model.network import Permit
from executor.model.plan import ISOLATED, Decision, Plan
from executor.model.result import Action, ApprovalRequest, Approver, Outcome, Result
from executor.model.text import Explanation
from executor.policy.gate import approval_is_futile

_PREVIEW = 2000
# Far past the preview, so that no secret in it is cut before it is recognised.
_REDACTED_AT_ONCE = 1 << 20


class Stopped(NamedTuple):
    """An action whose plan needs more than `consent`."""

    planned: Planned
    consent: Consent


def _preview(action: Action, redact: Callable[[str], str] = str) -> str:
    """Nobody can judge an action without its parameters or its input."""
    if action.parameters:
        text = redact(canonical(action.parameters))
    else:
        text = redact(action.stdin[:_REDACTED_AT_ONCE].decode(errors="replace"))
    return text if len(text) <= _PREVIEW else f"{text[:_PREVIEW]} ... (cut short)"


class ApprovalFlow:
    """`ask` is called with only the turn. The other methods need the provider locked too."""

    def __init__(self, approver: Approver | None, lifetime: float, turn: Turn, dry_runner: DryRunner) -> None:
        self.queue = ApprovalQueue()
        self._approver = approver
        self._lifetime = lifetime
        self._turn = turn
        self._dry_runner = dry_runner
        self._provider, self._planner, self._recorder = dry_runner

    def claim(self, planned: Planned, consent: Consent) -> Consent:
        """What of `consent` still holds. If that covers the plan, its approvals from the queue are now spent."""
        if consent.step:
            assert consent.binding is not None
            now = self._planner.bind(planned, staged=True)
            return replace(consent, outdated=changed_parts(consent.binding, now, consent.step.written))
        may_have_permits = planned.plan.profile != ISOLATED and self.queue.any_with_permits()
        if not consent.binding and not may_have_permits:
            return consent
        afresh = Consent(self._planner.bind(planned), limit=consent.limit)
        if consent.binding != afresh.binding:
            consent = afresh
        if may_have_permits:
            consent = self._look_in_queue(planned.plan, consent)[0]
        if consent.unspent and consent.covers(planned.plan):
            return replace(consent, unspent=()) if self.queue.spend(consent.unspent) else afresh
        return consent

    def claim_from_queue(self, planned: Planned, plan: Plan, consent: Consent) -> Consent:
        """For an action under way, whose `plan` has grown. An approval that waits for it spares a second run."""
        if not consent.lacks_approval(plan) or not consent.may_grow_to(plan):
            return consent
        bound = replace(consent, binding=consent.binding or self._planner.bind(planned))
        grown = self._look_in_queue(plan, bound)[0]
        return (
            replace(grown, unspent=()) if grown.covers(plan) and self.queue.spend(grown.unspent) else consent
        )

    def stop(self, planned: Planned, plan: Plan, consent: Consent) -> Stopped:
        """`plan` is what to ask about. The answer is bound to `planned`, which is what the next attempt will find."""
        if consent.binding is None and plan.decision is not Decision.DENY:
            consent = replace(consent, binding=self._planner.bind(planned))
        return Stopped(planned._replace(plan=plan), consent)

    def ask(self, stopped: Stopped, call: SessionCall) -> tuple[Consent, Refusal | None]:
        """The consent as it is afterwards, and the refusal if it still does not cover the plan."""
        (action, _, plan), consent = stopped
        if consent.outdated:
            return consent, Refusal(Outcome.DENIED, explain_change(consent.outdated))
        if plan.decision is Decision.DENY:
            return consent, Refusal(Outcome.DENIED, plan.explanation)
        if consent.step:
            reason = Explanation.lines(
                "the authorisation does not cover all that this now does.", plan.explanation
            )
            return consent, Refusal(Outcome.DENIED, reason, "Plan it again, and give the gate a dry run.")
        if consent.lacks_dry_run(plan):
            result = self._dry_run(action, call)
            if result.interrupted and call.cancelled:
                return consent, INTERRUPTED
            if not dry_run_passed(plan, result):
                failed = f"policy {plan.policy} demands a dry run of this, and that failed: "
                reason = Explanation.of(failed, result.explanation or f"exit code {result.exit_code}")
                return consent, Refusal(Outcome.DENIED, reason, err=result.err)
            consent = replace(consent, dry_run_passed=True)
        if not consent.lacks_approval(plan):
            return consent, None
        try:
            return self._get_approval(stopped.planned, consent, call)
        except CallCancelled:
            return consent, INTERRUPTED

    def _dry_run(self, action: Action, call: SessionCall) -> Result:
        return self._dry_runner.run(replace(action, id=new_id(), listener=None), call)

    def _request(self, action: Action, plan: Plan) -> ApprovalRequest:
        def dry_run(call: SessionCall) -> Result:
            with self._turn.taken(call):
                return self._dry_run(action, call)

        return ApprovalRequest(action.id, action.text, plan, lambda: perform(dry_run), _preview(action))

    def _get_approval(
        self, planned: Planned, consent: Consent, call: SessionCall
    ) -> tuple[Consent, Refusal | None]:
        action, _, plan = planned
        if approval_is_futile(plan):
            return consent, Refusal(Outcome.HELD, plan.explanation, "Run it again once the host is listed.")
        consent, answer = self._look_in_queue(plan, consent)
        if answer is None and not consent.lacks_approval(plan):
            return consent, None
        if answer is None and self._approver:
            given = self._turn.ask(call, self._approver, self._request(action, plan))
            answer = given if isinstance(given, Answer) else Answer(given is True)
        if answer is None or (Demand.PERSON in plan.demands and not answer.person):
            assert consent.binding is not None
            id = self._hold(planned, consent.binding, plan.explanation)
            return consent, Refusal(
                Outcome.HELD, plan.explanation, f"To allow it once: executor approve {id}", id
            )
        if answer.approved is not True:
            advice = f"Approval was refused: {answer.note}" if answer.note else "Approval was refused."
            return consent.with_answer(answer), Refusal(Outcome.DENIED, plan.explanation, advice)
        return consent.with_answer(answer, questions_of(plan)), INTERRUPTED if call.cancelled else None

    def _look_in_queue(self, plan: Plan, consent: Consent) -> tuple[Consent, Answer | None]:
        """`consent` with the approvals that wait there, and the rejection, if one does."""
        questions = questions_of(plan)
        for held in self.queue.answered(digest(consent.binding)):
            if held.answer is None or held.id in consent.unspent or not questions <= held.questions:
                continue
            answer = replace(held.answer, via=f"queue {held.id}")
            if held.state is not ApprovalState.REJECTED:
                consent = replace(
                    consent.with_answer(answer, held.questions),
                    unspent=(*consent.unspent, held.id),
                    permits=(*consent.permits, *map(Permit.from_dict, held.permits)),
                )
            elif questions and not held.permits:
                return consent, answer
        return consent, None

    def _hold(
        self, planned: Planned, binding: Binding, reason: Explanation, permits: Sequence[Permit] = ()
    ) -> str:
        action, actor, plan = planned
        redactor = self._recorder.redactor()
        shown = {
            "provider": actor.identity.name,
            "target": actor.identity.target,
            "folder": binding.get(FOLDER),
            "task_id": action.task_id,
            "text": action.text,
            "given": _preview(action, redactor.text),
            "reason": reason.unquoted,
        }
        saved = [permit.to_dict() for permit in permits]
        return self.queue.hold(
            action.id, digest(binding), questions_of(plan), saved, redactor.value(shown), self._lifetime
        )

    def queue_refused_writes(
        self, action: Action, result: Result, consent: Consent, call: SessionCall
    ) -> Result:
        """The proxy refuses writes that nobody predicted. A person may then let the next try through."""
        if not result.requests or consent.step:
            return result
        actor, redactor = self._planner.actor(action.language, consent.limit), self._recorder.redactor()
        permits = [
            replace(permit, preview=redactor.text(permit.preview))
            for permit in dict.fromkeys(request.permit for request in result.requests)
            if permit
            and self._planner.gate.may_ask_to_send(permit.url, actor)
            # A permit must be stored exactly, so one that holds a secret cannot be.
            and redactor.value([permit.url, *permit.values]) == [permit.url, *permit.values]
        ]
        if not permits:
            return result
        # The next try starts from what this one left.
        planned = self._planner.plan(self._provider.classify(action, call), consent.limit)
        reason = Explanation.lines(
            planned.plan.explanation,
            "it tried writes that nobody had approved, which cannot be undone:",
            *(f"  {permit}" for permit in permits),
        )
        id = self._hold(planned, self._planner.bind(planned), reason, permits)
        notice = f"To allow the refused writes once, when this is run again: executor approve {id}"
        return replace(result, approval_id=id, notices=(*result.notices, notice))

    def approve_write(self, permit: Permit, language: str, task_id: str | None) -> None:
        """Record the caller's own approval of a refused write, or raise if the policy allows none."""
        actor = self._planner.actor(language)
        if not self._planner.gate.may_ask_to_send(permit.url, actor):
            raise PolicyError(f"the policy's capabilities do not let an approval allow this: {permit}")
        about = {
            "task_id": task_id,
            "target": actor.identity.target,
            "text": f"{permit.operation} {permit.url}",
        }
        self._recorder.note("approval", {**about, "status": "APPROVED", "approvals": [asdict(Answer(True))]})
