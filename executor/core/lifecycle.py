"""The life of an action: classify, plan, gate, verify, execute, record. Shell, Python and SQL all go through here.

Invariant: `execute` is reached only with the gate's consent to the very plan in hand, made and verified
without letting go of the workspace, and with the intent to run it on disk.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from executor.core.binding import changed_parts, explain
from executor.core.consent import Asker, Clearance, not_run
from executor.core.planner import Planner
from executor.core.provider import Consent as Consent
from executor.core.provider import Provider as Provider
from executor.core.recording import Recorder, Recording
from executor.core.refused_writes import Admit, RefusedWrites
from executor.evidence.record import DRY_RUN, RUN
from executor.evidence.undo import record_undo
from executor.evidence.writer import new_id
from executor.model.changes import LogEntry
from executor.model.errors import SandboxLost
from executor.model.plan import Decision, Fact, Plan, Rule
from executor.model.result import Action, Approver, Outcome, Result
from executor.policy.capabilities import Actor
from executor.policy.gate import ISOLATED
from executor.policy.schema import Policy

_HAPPEN_IN_REHEARSAL = (Rule.LOCAL_READ, Rule.UNKNOWN_CODE)
_MAX_ROUNDS = 8
# bash's statuses for a program that is missing or cannot be started.
_DID_NOT_START = (126, 127)


class _Stopped(Exception):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan


def rehearsal_passed(plan: Plan, result: Result) -> bool:
    """A rehearsal has no network, so of an action that needs one it can show only that it starts and ends."""
    if result.outcome is not Outcome.COMPLETED or result.interrupted or plan.classification.syntax_error:
        return False
    return result.status == 0 or (needs_network(plan) and result.status not in _DID_NOT_START)


def needs_network(plan: Plan) -> bool:
    return plan.profile != ISOLATED and any(effect.external for effect in plan.classification.effects)


class Pipeline:
    def __init__(
        self,
        provider: Provider,
        policy: Policy,
        approver: Approver | None,
        admit: Admit = lambda permit: None,
    ) -> None:
        self.provider = provider
        self.policy = policy
        self.planner = Planner(provider, policy)
        self.recorder = Recorder(policy, self.planner.policy_digest, provider.secrets)
        self.asker = Asker(approver, self.recorder, policy.limits.approval_seconds)
        self.refused_writes = RefusedWrites(self.planner, self.asker, self.recorder, admit)

    def close(self) -> None:
        self.recorder.writer.close()

    def run(self, action: Action, clearance: Clearance | None = None) -> Result:
        clearance = clearance or Clearance()
        with self._recording(action, RUN, clearance) as recording:
            for _ in range(_MAX_ROUNDS):
                try:
                    with self.provider.exclusive():
                        return recording.end(self._attempt(action, clearance, recording))
                except _Stopped as stop:
                    plan = stop.plan
                recording.take_back()
                # Nothing is held while a person thinks, so the plan is made again afterwards.
                if refusal := self.clear(action, plan, clearance):
                    return recording.end(refusal)
                recording.actor = self.planner.actor(action.language, clearance.limit)
            return recording.end(not_run(action, plan, Outcome.DENIED, "what this would do keeps changing."))

    def _attempt(self, action: Action, clearance: Clearance, recording: Recording) -> Result:
        actor = recording.actor
        plan = recording.plan = self.planner.plan(action, actor)
        if changed := self._rebind(action, plan, actor, clearance):
            return not_run(action, plan, Outcome.DENIED, explain(changed))
        if not clearance.covers(plan):
            raise _Stopped(plan)
        admitted = self._spend_tickets(plan, clearance)
        try:
            verification = self.provider.verify(plan)
        except SandboxLost as error:
            return not_run(action, plan, Outcome.LOST, f"{error}.", "The next action starts a new sandbox.")
        if not verification.passed:
            refusal = not_run(
                action, plan, Outcome.DENIED, verification.explain(), "That sandbox was stopped."
            )
            return replace(refusal, verification=verification)
        recording.begin(plan, verification, lasting=admitted)

        def consent(found: Iterable[Fact]) -> Plan:
            fuller = self.planner.extend(plan, found, actor)
            if not clearance.covers(fuller):
                raise _Stopped(fuller)
            recording.begin(fuller, verification)
            return fuller

        result = self.provider.execute(action, plan, verification, consent)
        return (
            self.refused_writes.offer(action, result, actor)
            if result.requests and not clearance.gate
            else result
        )

    def clear(self, action: Action, plan: Plan, clearance: Clearance) -> Result | None:
        """Get what `clearance` lacks for this plan: a dry run, then an approval. Or give the action's refusal."""
        if plan.decision is Decision.DENY:
            return not_run(action, plan, Outcome.DENIED, plan.reason)
        if clearance.gate:
            reason = f"the authorisation does not cover all that this now does.\n{plan.reason}".strip()
            return not_run(
                action, plan, Outcome.DENIED, reason, "Plan it again, and give the gate a dry run."
            )
        if clearance.binding is None:
            clearance.binding = self.planner.inspect(action, clearance.limit, staged=False)[1]
        rehearse = partial(self._rehearse_aside, action)
        if clearance.lacks_rehearsal(plan):
            rehearsal = rehearse()
            if not rehearsal_passed(plan, rehearsal):
                ending = rehearsal.reason or f"exit code {rehearsal.exit_code}"
                reason = f"policy {plan.policy} demands a dry run of this, and that failed: {ending}"
                return replace(not_run(action, plan, Outcome.DENIED, reason), err=rehearsal.err)
            clearance.rehearsed = True
        if clearance.lacks_approval(plan):
            return self.asker.ask(action, self.provider.identity(action.language), plan, clearance, rehearse)
        return None

    def dry_run(self, action: Action, clearance: Clearance | None = None) -> Result:
        with (
            self._recording(action, DRY_RUN, clearance or Clearance()) as recording,
            self.provider.exclusive(),
        ):
            plan = recording.plan = replace(self.planner.plan(action, recording.actor), profile=ISOLATED)
            # A rehearsal changes nothing and reaches nothing, but it does read, and it does run code.
            if self.planner.governor.provider_refusal(recording.actor) or any(
                f.decision is Decision.DENY and f.fact.rule in _HAPPEN_IN_REHEARSAL for f in plan.findings
            ):
                return recording.end(not_run(action, plan, Outcome.DENIED, plan.reason))
            recording.begin(plan, None)
            result = self.provider.rehearse(action, plan)
            if result.plan is not plan:
                fuller = self.planner.extend(result.plan, (), recording.actor)
                result = replace(result, plan=replace(fuller, profile=ISOLATED))
            return recording.end(result)

    def plan(self, action: Action) -> Plan:
        with self.provider.exclusive():
            return self.planner.plan(action, self.planner.actor(action.language))

    def refuse(self, action: Action, clearance: Clearance, reason: str) -> Result:
        """Record an action that is stopped for a reason outside its own plan."""
        with self._recording(action, RUN, clearance) as recording:
            return recording.end(not_run(action, self.plan(action), Outcome.DENIED, reason))

    def undo(
        self,
        language: str,
        perform: Callable[[], LogEntry],
        id: str | None,
        request_id: str | None = None,
        task_id: str | None = None,
    ) -> LogEntry:
        self.recorder.describer()
        context = {**self.recorder.shared, "target": self.provider.identity(language).target}
        return record_undo(self.recorder.writer, perform, id, request_id, task_id, context)

    def _recording(self, action: Action, stage: str, clearance: Clearance) -> Recording:
        actor = self.planner.actor(action.language, clearance.limit)
        return Recording(self.recorder, action, stage, actor, clearance.answers, clearance.gate)

    def _rehearse_aside(self, action: Action) -> Result:
        return self.dry_run(replace(action, id=new_id(), on_output=None))

    def _rebind(self, action: Action, plan: Plan, actor: Actor, clearance: Clearance) -> list[str]:
        """The parts that differ from what was authorised. A mere approval is dropped, to be asked for again."""
        if clearance.gate:
            assert clearance.binding is not None
            return changed_parts(
                clearance.binding, self.planner.bind(action, plan, actor, staged=True), clearance.written
            )
        may_have_permits = plan.profile != ISOLATED and self.asker.queue.any_with_permits()
        if clearance.binding or may_have_permits:
            binding = self.planner.bind(action, plan, actor)
            if binding != clearance.binding:
                clearance.start_over(binding)
            if may_have_permits:
                self.asker.look_in_queue(plan, clearance)
        return []

    def _spend_tickets(self, plan: Plan, clearance: Clearance) -> bool:
        """Says whether they let any write through the broker."""
        tickets, clearance.tickets = clearance.tickets, []
        if tickets and not self.asker.queue.spend([ticket.id for ticket in tickets]):
            clearance.start_over(clearance.binding)
            raise _Stopped(plan)
        return self.refused_writes.admit(tickets)
