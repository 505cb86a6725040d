"""From the guest's report to a result."""

from executor.model.plan import Plan
from executor.model.result import Action, Outcome, Result
from executor.model.verification import Verification
from executor.shell.running import Execution

_INTERRUPTED = 130


def result_of(
    action: Action, plan: Plan, verification: Verification, execution: Execution, **rest: object
) -> Result:
    outcome, exit_code, reason = Outcome.COMPLETED, None, ""
    if execution.ending == "exited":
        exit_code = execution.status
    elif execution.ending == "cancelled":
        exit_code, reason = _INTERRUPTED, "interrupted: everything that it started was killed."
    elif execution.ending == "timed out":
        outcome = Outcome.TIMED_OUT
        reason = (
            f"timed out after {action.timeout:g} s, and everything that it started was killed. "
            "Give it a longer timeout, or start it in the background with &."
        )
    else:
        outcome = Outcome.LOST
        reason = (
            f"lost: {execution.trouble}. How far it got is unknown. The next action starts a new sandbox."
        )
    return Result(
        action.id,
        plan,
        outcome,
        exit_code,
        execution.out,
        execution.err,
        reason,
        verification=verification,
        interrupted=execution.ending == "cancelled",
        **rest,  # type: ignore[arg-type]
    )
