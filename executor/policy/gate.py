"""The gate: each fact takes its row of the policy, and the strictest decision wins."""

from collections.abc import Iterable

from executor.model.effects import Classification, EffectKind, Reversibility
from executor.model.plan import CANNOT_BE_UNDONE, ISOLATED, Decision, Fact, Finding, Plan, Rule
from executor.model.text import NO_EXPLANATION, Explanation, printable
from executor.policy.network import allow_line
from executor.policy.schema import Policy

_STRICTNESS = {Decision.RUN: 0, Decision.ASK: 1, Decision.DENY: 2}
_EXTERNAL = (Rule.EXTERNAL_READ, Rule.EXTERNAL_WRITE)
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


def setting_of(fact: Fact, policy: Policy) -> tuple[str, str]:
    """The key of the policy that decides a fact, and its value."""
    if fact.reach and fact.reach.profile and fact.rule in _EXTERNAL:
        name = fact.reach.profile
        if own := getattr(policy.profiles.by_name()[name], fact.rule):
            return f"profiles.{name}.{fact.rule}", own
    return f"gate.{fact.rule}", getattr(policy.gate, fact.rule)


def _decide(fact: Fact, policy: Policy) -> tuple[Decision, str]:
    """The decision, and the profile that the fact is to be given, if any."""
    setting = setting_of(fact, policy)[1]
    profile = fact.reach.profile if fact.reach else ""
    if fact.rule is Rule.EXTERNAL_READ and setting != Decision.DENY and (setting == ISOLATED or not profile):
        return Decision.RUN, ""
    return Decision(setting), "" if setting == Decision.DENY else profile


def _unlisted_origin(fact: Fact) -> str:
    return fact.reach.origin if fact.reach and not fact.reach.profile else ""


def _unlisted(deciding: list[Fact], policy: Policy) -> list[str]:
    urls = dict.fromkeys(filter(None, map(_unlisted_origin, deciding)))
    return [
        printable(
            f"{url} is not listed, so even an approved command cannot reach it. {allow_line(url, policy.name)}"
        )
        for url in list(urls)[:_FINDINGS_SHOWN]
    ]


def approval_is_futile(plan: Plan) -> bool:
    """Whether all that the plan does, reading aside, is to write to hosts that it cannot reach."""
    doings = [finding.fact for finding in plan.findings if finding.fact.rule is not Rule.LOCAL_READ]
    return bool(doings) and all(
        fact.rule is Rule.EXTERNAL_WRITE and _unlisted_origin(fact) for fact in doings
    )


def reaches_service(fact: Fact, policy: Policy) -> bool:
    return fact.reach is not None and not policy.profiles.service_ports.keys().isdisjoint(fact.reach.hosts)


def _is_undoable(fact: Fact, policy: Policy) -> bool:
    if fact.rule is not Rule.LOCAL_READ and reaches_service(fact, policy):
        return False
    if fact.rule is Rule.SCRATCH_CHANGE:
        return fact.effect.reversibility is Reversibility.REVERSIBLE
    return fact.rule not in CANNOT_BE_UNDONE and fact.effect.kind not in (EffectKind.CONTROL, EffectKind.SEND)


def _explain(text: str, deciding: list[Fact], decision: Decision, policy: Policy) -> Explanation:
    lines: list[Explanation | str] = []
    for fact in deciding[:_FINDINGS_SHOWN]:
        detail = f" ({fact.detail})" if fact.detail else ""
        consequence = "" if fact.advice else _CONSEQUENCE.get(fact.rule, "")
        if consequence and reaches_service(fact, policy):
            consequence = _CONSEQUENCE[Rule.UNCOVERED_CHANGE]
        sentence = f"this would {fact.effect.reason}{consequence}{detail}."
        lines.append(Explanation.pointing_at(sentence, text, fact.effect.span))
    if len(deciding) > _FINDINGS_SHOWN:
        lines.append(f"... and {len(deciding) - _FINDINGS_SHOWN} more.")
    rules = list(dict.fromkeys(fact.rule for fact in deciding if not fact.advice))
    verb = "denies" if decision is Decision.DENY else "asks before"
    keys = dict.fromkeys(setting_of(fact, policy)[0] for fact in deciding)
    lines.append(f"Policy {policy.name} {verb} that ({', '.join(keys)}).")
    lines += dict.fromkeys(fact.advice for fact in deciding if fact.advice)
    if decision is Decision.DENY:
        lines += [_WAY_FORWARD[rule] for rule in rules if rule in _WAY_FORWARD]
    else:
        lines += _unlisted(deciding, policy)
    return Explanation.lines(*lines)


def decide(classification: Classification, facts: Iterable[Fact], policy: Policy) -> Plan:
    findings = []
    decision, profiles, undoable = Decision.RUN, set(), True
    for fact in facts:
        verdict, needed = _decide(fact, policy)
        findings.append(Finding(fact, verdict))
        if _STRICTNESS[verdict] > _STRICTNESS[decision]:
            decision = verdict
        if needed:
            profiles.add(needed)
        undoable = undoable and _is_undoable(fact, policy)
    reason = NO_EXPLANATION
    if decision is not Decision.RUN:
        deciding = [finding.fact for finding in findings if finding.decision is decision]
        reason = _explain(classification.text, deciding, decision, policy)
    profile = "+".join(sorted(profiles)) or ISOLATED
    return Plan(classification, tuple(findings), decision, policy.name, profile, undoable, reason)
