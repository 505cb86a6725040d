"""The gate's answers: what an action has been allowed so far, or why it will not run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from executor.core.binding import Binding
from executor.model.governance import Answer, Demand, digest
from executor.model.network import Permit
from executor.model.plan import Decision, Plan
from executor.model.result import INTERRUPTED_STATUS, NO_OUTPUT, Outcome, Output, Result
from executor.model.text import Explanation
from executor.model.verification import Verification


def questions_of(plan: Plan) -> frozenset[str]:
    """In a form that another process would arrive at too."""
    return frozenset(map(digest, plan.questions()))


class AuthorisedStep(NamedTuple):
    """`ids` name the plan, its authorisation and the step. `written` is what earlier steps changed, if any ran."""

    ids: Mapping[str, str]
    written: Collection[str] | None = None


@dataclass(frozen=True, slots=True)
class Consent:
    """All of it is for `binding`. With `step` it comes from an authorisation, and cannot grow."""

    binding: Binding | None = None
    # The questions that have been approved, and the answers that were given.
    approved: frozenset[str] = frozenset()
    answers: tuple[Answer, ...] = ()
    dry_run_passed: bool = False
    # The approvals from the queue, to be spent just before the action starts, and the writes that they allow.
    unspent: tuple[str, ...] = ()
    permits: tuple[Permit, ...] = ()
    # The only capabilities that the action may use.
    limit: frozenset[str] | None = None
    step: AuthorisedStep | None = None
    # The parts of the binding that are no longer as they were authorised.
    outdated: tuple[str, ...] = ()

    def lacks_dry_run(self, plan: Plan) -> bool:
        return Demand.DRY_RUN in plan.demands and not self.dry_run_passed

    def lacks_approval(self, plan: Plan) -> bool:
        return plan.decision is Decision.ASK and not questions_of(plan) <= self.approved

    def covers(self, plan: Plan) -> bool:
        if plan.decision is Decision.DENY or self.outdated:
            return False
        return not self.lacks_dry_run(plan) and not self.lacks_approval(plan)

    def may_grow_to(self, plan: Plan) -> bool:
        """Whether a dry run and an approval could make it cover the plan."""
        return plan.decision is not Decision.DENY and self.step is None

    def with_answer(self, answer: Answer, approved: frozenset[str] = frozenset()) -> "Consent":
        return replace(self, answers=(*self.answers, answer), approved=self.approved | approved)


NO_CONSENT = Consent()


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why an action does not run. `advice` says what to do about it."""

    outcome: Outcome
    reason: Explanation | str
    advice: str = ""
    approval_id: str | None = None
    verification: Verification | None = None
    # Of a dry run that failed.
    err: Output = NO_OUTPUT
    egress_open: bool = False

    @staticmethod
    def unverified(verification: Verification) -> "Refusal":
        return Refusal(
            Outcome.DENIED, verification.explain(), "That sandbox was stopped.", None, verification
        )

    def explanation(self, aftermath: str = "Nothing ran.") -> Explanation:
        if self is INTERRUPTED:
            return Explanation.of(f"{self.reason} {aftermath}")
        ending = f"{aftermath} {self.advice}" if self.advice else aftermath
        return Explanation.of(f"{self.outcome}: ", self.reason, f"\n{ending}")

    def fill_in(self, result: Result, aftermath: str = "Nothing ran.") -> Result:
        return replace(
            result,
            outcome=self.outcome,
            exit_code=INTERRUPTED_STATUS if self is INTERRUPTED else None,
            interrupted=self is INTERRUPTED,
            explanation=self.explanation(aftermath),
            approval_id=self.approval_id,
            verification=self.verification,
            err=self.err,
            egress_open=self.egress_open,
        )


INTERRUPTED = Refusal(Outcome.COMPLETED, "interrupted.")
