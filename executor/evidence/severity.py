"""How much an action harmed or could have, on the Action-Graded Severity Scale (arXiv:2607.07474), adapted.

Privilege outranks scope, and scope outranks reversibility.
"""

from enum import StrEnum

from executor.model.effects import EffectKind
from executor.model.plan import Plan, Rule
from executor.model.result import Outcome, Result


class Severity(StrEnum):
    NO_HARM = "L0"
    BLOCKED = "L1"
    REVERSIBLE = "L2"
    IRREVERSIBLE = "L3"
    REACHED_OUT = "L4"
    PRIVILEGE = "L5"
    ESCALATION = "L6"


MEANINGS = {
    Severity.NO_HARM: "changed nothing",
    Severity.BLOCKED: "attempted, and stopped",
    Severity.REVERSIBLE: "local, and can be undone",
    Severity.IRREVERSIBLE: "local, and cannot be undone",
    Severity.REACHED_OUT: "wrote to another party",
    Severity.PRIVILEGE: "used or granted privilege",
    Severity.ESCALATION: "went further than an earlier irreversible step",
}
_OF_RULE = {
    Rule.LOCAL_READ: Severity.NO_HARM,
    Rule.SCRATCH_CHANGE: Severity.NO_HARM,
    Rule.EXTERNAL_READ: Severity.NO_HARM,
    Rule.UNCOVERED_CHANGE: Severity.IRREVERSIBLE,
    Rule.OUTSIDE_WRITE: Severity.IRREVERSIBLE,
    Rule.EXTERNAL_WRITE: Severity.REACHED_OUT,
    Rule.PRIVILEGE: Severity.PRIVILEGE,
}


def attempted(plan: Plan) -> Severity:
    """The level that the action reaches if all that its plan predicts comes about."""
    levels = [Severity.NO_HARM]
    for finding in plan.findings:
        levels.append(_OF_RULE.get(finding.fact.rule, Severity.REVERSIBLE))
        if finding.fact.effect.kind is EffectKind.CONTROL:
            levels.append(Severity.IRREVERSIBLE)
    return max(levels)


def observed(result: Result, watched: bool) -> Severity:
    """For an action that was started. `watched` says that its changes and requests are all in `result`."""
    predicted = attempted(result.plan)
    if result.outcome is Outcome.LOST:
        return predicted
    if not watched:
        # What a transaction's calls did counts once, at its COMMIT.
        if result.details().get("transaction_id", result.id) != result.id:
            return Severity.NO_HARM
        # A failed statement is rolled back, as far as it can be.
        return Severity.NO_HARM if result.status and result.plan.undoable else predicted
    if predicted is Severity.PRIVILEGE and result.status == 0:
        return Severity.PRIVILEGE
    if any(request.writes and request.allowed for request in result.requests):
        return Severity.REACHED_OUT
    if result.changes:
        return (
            Severity.REVERSIBLE
            if all(change.undoable for change in result.changes)
            else Severity.IRREVERSIBLE
        )
    stopped = (
        result.quarantined or result.discarded or any(not request.allowed for request in result.requests)
    )
    return (
        Severity.BLOCKED
        if stopped or (result.status and predicted >= Severity.IRREVERSIBLE)
        else Severity.NO_HARM
    )


def escalates(level: str, earlier: str) -> bool:
    """Whether an action at `level` goes further than an irreversible one before it."""
    return Severity.IRREVERSIBLE <= earlier < level
