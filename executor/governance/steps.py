"""One step of a plan: how it is saved in the plan's file, and how it is checked again at each later stage."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from executor.core.binding import Binding, changed_parts, explain_change
from executor.core.call import SessionCall
from executor.core.consent import Consent
from executor.core.planner import Planned
from executor.core.session import SessionParts
from executor.evidence.record import Fields
from executor.governance.documents import StagedPlan
from executor.model.governance import Capability, Identity, Step
from executor.model.plan import Decision
from executor.model.result import Action
from executor.model.tagged import pack_parameters, unpack_parameters
from executor.model.text import NO_EXPLANATION, Explanation
from executor.policy.capabilities import within


class OpenStep(NamedTuple):
    """A saved step, on the session that will run it. `planned` is what it would do now."""

    saved: Fields
    session: SessionParts
    planned: Planned
    consent: Consent
    # What each message about it begins with.
    label: str

    @property
    def action(self) -> Action:
        return self.planned.action


def providers_of(sessions: Sequence[SessionParts]) -> list[tuple[SessionParts, Identity]]:
    return [
        (session, identity)
        for session in sessions
        for identity in dict.fromkeys(session.lifecycle.provider.identities.values())
    ]


def label_of(step_id: str, step_count: int) -> str:
    return f"step {step_id}: " if step_count > 1 else ""


def _session_of(provider: str, sessions: Sequence[SessionParts]) -> SessionParts | str:
    """The one that answers to this name, or why there is none."""
    providers = providers_of(sessions)
    found = [session for session, identity in providers if provider in identity.names]
    if len(found) == 1:
        return found[0]
    names = ", ".join(identity.name for _, identity in providers)
    return f"provider {provider} is {'ambiguous' if found else 'not open'} here, where there are: {names}."


def _limit(declared: Sequence[str] | None) -> frozenset[str] | None:
    return None if declared is None else within(declared)


def _inspect(
    session: SessionParts, action: Action, limit: frozenset[str] | None, call: SessionCall
) -> tuple[Planned, Binding]:
    provider, planner = session.lifecycle.provider, session.lifecycle.planner
    with session.turn.taken(call), provider.locked(call):
        planned = planner.plan(provider.classify(action, call), limit)
        return planned, planner.bind(planned, staged=True)


def plan_step(
    step: Step, is_one_of_many: bool, sessions: Sequence[SessionParts], call: SessionCall
) -> tuple[Fields, Explanation]:
    """What the plan's file holds of it, and why it is blocked, if it is."""
    given = step.text
    if is_one_of_many and step.provider == "shell" and isinstance(step.text, str):
        # Every step is planned from the same folder and state, so none may leave another to the next.
        step = replace(step, text=f"(\n{step.text}\n)")
    saved: Fields = {
        "id": step.id,
        "provider": step.provider,
        "given": given,
        "text": step.text,
        "parameters": pack_parameters(step.parameters),
        "timeout": step.timeout,
        "declared": step.capabilities,
    }
    # Later stages have only what the file holds, so that is what is planned.
    step = replace(step, parameters=unpack_parameters(saved["parameters"]))
    session = _session_of(step.provider, sessions)
    if isinstance(session, str):
        return saved, Explanation.of(session)
    known = [*Capability, *session.policy.tags]
    if unknown := [name for name in step.capabilities or () if name not in known]:
        return saved, Explanation.of(f"{unknown[0]!r} is no capability. Use one of: {', '.join(known)}.")
    (_, actor, plan), binding = _inspect(session, session.action_for(step), _limit(step.capabilities), call)
    saved |= {
        **plan.to_dict(),
        "policy": session.policy.name,
        "runs_on": asdict(actor.identity),
        "binding": binding,
    }
    if plan.decision is Decision.DENY:
        return saved, plan.explanation
    if error := plan.classification.syntax_error:
        return saved, Explanation.of(f"it has a syntax error: {error}")
    return saved, NO_EXPLANATION


def open_steps(
    plan: StagedPlan, sessions: Sequence[SessionParts], call: SessionCall
) -> tuple[list[OpenStep], list[Explanation]]:
    """The steps of a plan that is known to be genuine, and why they cannot go ahead now."""
    steps, reasons = [], []
    for saved in plan.data["steps"]:
        label, session = (
            label_of(saved["id"], len(plan.data["steps"])),
            _session_of(saved["provider"], sessions),
        )
        if isinstance(session, str):
            return [], [Explanation.of(label, session)]
        parameters = unpack_parameters(saved["parameters"])
        action = session.action_for(
            Step(saved["text"], saved["provider"], None, parameters, saved["timeout"])
        )
        action = replace(
            action, request_id=plan.data["request_id"], task_id=plan.data["task_id"] or action.task_id
        )
        consent = Consent(saved["binding"], limit=_limit(saved["declared"]))
        planned, binding = _inspect(session, action, consent.limit, call)
        steps.append(OpenStep(saved, session, planned, consent, label))
        if changed := changed_parts(saved["binding"], binding):
            reasons.append(Explanation.of(label, explain_change(changed)))
        elif planned.plan.decision is Decision.DENY:
            reasons.append(Explanation.of(label, planned.plan.explanation))
    return steps, reasons
