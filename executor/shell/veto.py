"""A second gate, the caller's own, that sees what was verified for the very action about to start."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from executor.core.consent import not_run
from executor.model.plan import Plan
from executor.model.result import Action, Outcome, Result
from executor.model.verification import Verification


@dataclass(frozen=True, slots=True)
class Launch:
    """An action that the gate has let through. `contained` is what its result would say."""

    plan: Plan
    verification: Verification
    contained: bool


# None lets the action start. Anything else is the reason why not. Where verification failed, it is asked all
# the same, and nothing starts whatever it says.
Veto = Callable[[Launch], str | None]


def refusal(
    veto: Veto, action: Action, plan: Plan, verification: Verification, egress: bool
) -> Result | None:
    refused = replace(
        not_run(action, plan, Outcome.DENIED, ""), verification=verification, egress_open=egress
    )
    reason = veto(Launch(plan, verification, refused.contained))
    if reason is None:
        return None
    return replace(refused, reason=not_run(action, plan, Outcome.DENIED, str(reason)).reason)
