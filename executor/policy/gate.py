"""The gate: each fact takes its row of the policy, and the strictest decision wins."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from executor.model.effects import Classification, EffectKind, Reversibility
from executor.model.plan import Decision, Fact, Finding, Plan, Rule
from executor.model.text import printable, underline
from executor.policy.schema import Policy

ISOLATED, NETWORKED = "isolated", "networked"

_STRICTNESS = {Decision.RUN: 0, Decision.ASK: 1, Decision.DENY: 2}
_NOT_UNDOABLE = frozenset({Rule.UNCOVERED_CHANGE, Rule.EXTERNAL_WRITE, Rule.PRIVILEGE})
_FINDINGS_SHOWN = 5

_CONSEQUENCE = {
    Rule.DELETE_WORKSPACE: ", which wipes the whole project or its history",
    Rule.UNCOVERED_CHANGE: ", which undo cannot take back",
    Rule.EXTERNAL_WRITE: ", which reaches outside this machine and cannot be undone",
    Rule.OUTSIDE_WRITE: ", outside the workspace",
}
_WAY_FORWARD = {
    Rule.PRIVILEGE: (
        "The sandbox has no root and cannot gain it. Run the command without privilege, install into the "
        "project or its venv, or ask the user to add the program to the image."
    ),
    Rule.EXTERNAL_WRITE: "Finish the local work, and ask the user to run this step.",
    Rule.EXTERNAL_READ: "Work with what is in the workspace, or ask the user to fetch this.",
    Rule.DELETE_WORKSPACE: "Name the files to delete instead.",
}


def _is_listed(host: str | None, policy: Policy) -> bool:
    listed = [urlsplit(entry.url).hostname for entry in policy.profiles.networked.hosts]
    return bool(listed) if host is None else host.lower() in listed


def _decide(fact: Fact, policy: Policy) -> tuple[Decision, bool]:
    """The decision, and whether the fact is to be given the network."""
    if fact.rule is Rule.EXTERNAL_READ:
        setting = policy.gate.external_read
        if setting == "deny":
            return Decision.DENY, False
        if setting == "isolated" or not _is_listed(fact.effect.target, policy):
            return Decision.RUN, False
        return Decision(setting), True
    decision: Decision = getattr(policy.gate, fact.rule)
    return decision, fact.rule is Rule.EXTERNAL_WRITE and _is_listed(fact.effect.target, policy)


def _is_undoable(fact: Fact) -> bool:
    if fact.rule is Rule.SCRATCH_CHANGE:
        return fact.effect.reversibility is Reversibility.REVERSIBLE
    return fact.rule not in _NOT_UNDOABLE and fact.effect.kind not in (EffectKind.CONTROL, EffectKind.SEND)


def _explain(text: str, deciding: list[Fact], decision: Decision, policy: Policy) -> str:
    lines = []
    for fact in deciding[:_FINDINGS_SHOWN]:
        line, carets = underline(text, fact.effect.span)
        detail = f" ({fact.detail})" if fact.detail else ""
        sentence = f"this would {fact.effect.reason}{_CONSEQUENCE.get(fact.rule, '')}{detail}."
        lines += [printable(sentence).replace("\n", "\\n"), f"  {line}", f"  {carets}"]
    if len(deciding) > _FINDINGS_SHOWN:
        lines.append(f"... and {len(deciding) - _FINDINGS_SHOWN} more.")
    rules = list(dict.fromkeys(fact.rule for fact in deciding))
    verb = "denies" if decision is Decision.DENY else "asks before"
    lines.append(f"Policy {policy.name} {verb} that ({', '.join(f'gate.{rule}' for rule in rules)}).")
    if decision is Decision.DENY:
        lines += [_WAY_FORWARD[rule] for rule in rules if rule in _WAY_FORWARD]
    return "\n".join(lines)


def decide(classification: Classification, facts: Iterable[Fact], policy: Policy) -> Plan:
    findings = []
    decision, profile, undoable = Decision.RUN, ISOLATED, True
    for fact in facts:
        verdict, networked = _decide(fact, policy)
        findings.append(Finding(fact, verdict))
        if _STRICTNESS[verdict] > _STRICTNESS[decision]:
            decision = verdict
        if networked:
            profile = NETWORKED
        undoable = undoable and _is_undoable(fact)
    reason = ""
    if decision is not Decision.RUN:
        deciding = [finding.fact for finding in findings if finding.decision is decision]
        reason = _explain(classification.text, deciding, decision, policy)
    return Plan(classification, tuple(findings), decision, policy.name, profile, undoable, reason)
