"""What an action has been allowed so far, and the ways of asking for more: the queue, then the approver."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from executor.core.binding import Binding
from executor.core.queue import REJECTED, Approvals, HeldAction
from executor.core.recording import Recorder
from executor.model.governance import Answer, Demand, Identity, canonical, digest
from executor.model.network import Permit
from executor.model.plan import Decision, Plan
from executor.model.result import Action, ApprovalRequest, Approver, Outcome, Result
from executor.policy.gate import approval_is_futile

_PREVIEW = 2000
# Far past the preview, so that no secret in it is cut before it is recognised.
_REDACTED_AT_ONCE = 1 << 20


def questions_of(plan: Plan) -> frozenset[str]:
    """In a form that another process would arrive at too."""
    return frozenset(map(digest, plan.questions()))


def _preview(action: Action, redact: Callable[[str], str] = str) -> str:
    """Nobody can judge `DELETE ... WHERE id > ?` without its parameter."""
    whole = (
        canonical(action.parameters)
        if action.parameters
        else action.stdin[:_REDACTED_AT_ONCE].decode(errors="replace")
    )
    text = redact(whole)
    return text if len(text) <= _PREVIEW else f"{text[:_PREVIEW]} ... (cut short)"


def not_run(action: Action, plan: Plan, outcome: Outcome, reason: str, advice: str = "") -> Result:
    return Result(
        action.id, plan, outcome, reason=f"{outcome}: {reason}\nNothing ran.{advice and ' '}{advice}"
    )


@dataclass(slots=True)
class Clearance:
    """All of it is for `binding`. With `gate` it comes from an authorisation, and cannot grow."""

    binding: Binding | None = None
    approved: frozenset[str] = frozenset()
    rehearsed: bool = False
    answers: list[Answer] = field(default_factory=list)
    # Approvals from the queue, to be spent just before the action starts.
    tickets: list[HeldAction] = field(default_factory=list)
    limit: frozenset[str] | None = None
    gate: dict[str, Any] | None = None
    # The paths that earlier steps of the same plan changed, if any ran.
    written: Collection[str] | None = None

    def lacks_rehearsal(self, plan: Plan) -> bool:
        return Demand.DRY_RUN in plan.demands and not self.rehearsed

    def lacks_approval(self, plan: Plan) -> bool:
        return plan.decision is Decision.ASK and not questions_of(plan) <= self.approved

    def covers(self, plan: Plan) -> bool:
        return (
            plan.decision is not Decision.DENY
            and not self.lacks_rehearsal(plan)
            and not self.lacks_approval(plan)
        )

    def start_over(self, binding: Binding | None) -> None:
        self.binding, self.approved, self.rehearsed = binding, frozenset(), False
        self.answers.clear()
        self.tickets.clear()

    def accept(self, answer: Answer, questions: frozenset[str]) -> None:
        self.answers.append(answer)
        self.approved |= questions


class Asker:
    def __init__(self, approver: Approver | None, recorder: Recorder, lifetime: float) -> None:
        self.queue = Approvals()
        self._approver = approver
        self._recorder = recorder
        self._lifetime = lifetime

    def _hold(
        self,
        action: Action,
        identity: Identity,
        clearance: Clearance,
        plan: Plan,
        reason: str,
        permits: list[Permit],
    ) -> str:
        assert clearance.binding is not None
        describer = self._recorder.describer()
        shown = {
            "provider": identity.name,
            "target": identity.target,
            "folder": clearance.binding.get("folder"),
            "task_id": action.task_id,
            "text": action.text,
            "given": _preview(action, self._recorder.writer.redactor.text),
            "reason": describer.reason(reason),
        }
        return self.queue.hold(
            action.id,
            digest(clearance.binding),
            questions_of(plan),
            [permit.to_dict() for permit in permits],
            self._recorder.writer.redactor.value(shown),
            self._lifetime,
        )

    def look_in_queue(self, plan: Plan, clearance: Clearance) -> Answer | None:
        """Adds an approval that waits there to `clearance`. Gives a rejection back."""
        questions = questions_of(plan)
        for ticket in self.queue.answered(digest(clearance.binding)):
            if ticket.answer is None or ticket in clearance.tickets or not questions <= ticket.questions:
                continue
            if ticket.state != REJECTED:
                clearance.accept(replace(ticket.answer, via=f"queue {ticket.id}"), ticket.questions)
                clearance.tickets.append(ticket)
            elif questions and not ticket.permits:
                return replace(ticket.answer, via=f"queue {ticket.id}")
        return None

    def ask(
        self,
        action: Action,
        identity: Identity,
        plan: Plan,
        clearance: Clearance,
        rehearse: Callable[[], Result],
    ) -> Result | None:
        """None once `clearance` has the approval; else the action's result."""
        if approval_is_futile(plan):
            return not_run(action, plan, Outcome.HELD, plan.reason, "Run it again once the host is listed.")
        answer = self.look_in_queue(plan, clearance)
        if answer is None and not clearance.lacks_approval(plan):
            return None
        if answer is None and self._approver:
            given = self._approver(ApprovalRequest(action.id, action.text, plan, rehearse, _preview(action)))
            answer = given if isinstance(given, Answer) else Answer(given is True)
        if answer is None or (Demand.PERSON in plan.demands and not answer.person):
            id = self._hold(action, identity, clearance, plan, plan.reason, [])
            held = not_run(
                action, plan, Outcome.HELD, plan.reason, f"To allow it once: executor approve {id}"
            )
            return replace(held, approval_id=id)
        if answer.approved is not True:
            clearance.answers.append(answer)
            note = f": {answer.note}" if answer.note else "."
            return not_run(action, plan, Outcome.DENIED, plan.reason, f"Approval was refused{note}")
        clearance.accept(answer, questions_of(plan))
        return None

    def offer(
        self, action: Action, identity: Identity, plan: Plan, binding: Binding, permits: list[Permit]
    ) -> str | None:
        """Put the writes that the broker refused in the queue, for a next try with this plan."""
        redactor = self._recorder.writer.redactor
        permits = [replace(permit, preview=redactor.text(permit.preview)) for permit in permits]
        # A permit must be stored exactly, so one that holds a secret cannot be.
        permits = [p for p in permits if redactor.value([p.url, *p.values]) == [p.url, *p.values]]
        if not permits:
            return None
        writes = "".join(f"\n  {permit}" for permit in permits)
        reason = f"{plan.reason}\nit tried writes that nobody had approved, which cannot be undone:{writes}"
        return self._hold(action, identity, Clearance(binding), plan, reason.lstrip(), permits)
