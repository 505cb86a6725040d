"""Around the gate: which providers may act, and in which domains of impact.

Invariant: it only ever tightens what the gate decides, and what is not allowed by name is denied.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from executor.model.effects import Classification, Effect, EffectKind
from executor.model.governance import Capability, Demand, Identity, Registration
from executor.model.network import split_url
from executor.model.plan import Decision, Fact, Finding, Plan, Rule
from executor.model.text import Explanation, printable
from executor.policy.domains import Tag
from executor.policy.gate import decide, reaches_service, setting_of
from executor.policy.schema import Policy

# Whether a local write may change something that carries the tag.
Touches = Callable[[Effect, Tag], bool]

# Scratch space is the sandbox's own, so a change there alters nobody's data.
_OF_RULE = {
    Rule.LOCAL_READ: Capability.LOCAL_READ,
    Rule.SCRATCH_CHANGE: Capability.LOCAL_READ,
    Rule.EXTERNAL_READ: Capability.EXTERNAL_READ,
    Rule.EXTERNAL_WRITE: Capability.EXTERNAL_WRITE,
}
_EXTERNAL = (Capability.EXTERNAL_READ, Capability.EXTERNAL_WRITE)
_REASONS_SHOWN = 5
# An action with no effect still runs.
_MERE_RUNNING = Fact(Effect(EffectKind.READ, None, (0, 1), "run"), Rule.LOCAL_READ)


class Actor(NamedTuple):
    """Who would act. `limit` is all that a workflow's step may use."""

    identity: Identity
    registration: Registration
    limit: frozenset[str] | None = None


class Objection(NamedTuple):
    """`clause` completes "the capability X, which ..."."""

    setting: str
    clause: str


def within(declared: Iterable[str]) -> frozenset[str]:
    """All that a step may use, given what it declares: whatever writes may also read."""
    names = {*declared, Capability.LOCAL_READ}
    return frozenset({*names, Capability.EXTERNAL_READ} if Capability.EXTERNAL_WRITE in names else names)


def policy_objection(policy: Policy, capability: str) -> Objection | None:
    if policy.capabilities.get(capability, "deny") == "deny":
        return Objection(f"capabilities.{capability}", f"policy {policy.name} does not allow")
    for narrowing in policy.narrow:
        if capability not in narrowing.allowed_capabilities:
            return Objection("allowed_capabilities", f"policy {narrowing.name} does not allow")
    return None


def guarded_tags(policy: Policy) -> dict[str, Tag]:
    """The tags that are not simply allowed. Only an action that was granted one can reach its hosts and paths."""
    return {
        name: tag
        for name, tag in policy.tags.items()
        if policy.capabilities.get(name) != "allow" or policy_objection(policy, name)
    }


def _host_of(url: str) -> str:
    place = split_url(url)
    return place[0].host if place else ""


class CapabilityGate:
    def __init__(self, policy: Policy, touches: Touches) -> None:
        self._policy = policy
        self._touches = touches
        self._objections = {name: policy_objection(policy, name) for name in (*Capability, *policy.tags)}
        self._demands = {
            name: value for name, value in policy.capabilities.items() if isinstance(value, tuple)
        }
        self._guarded = guarded_tags(policy)
        self.requires_registration = policy.require_registered_providers or any(
            narrowing.require_registered_providers for narrowing in policy.narrow
        )

    def objection(self, capability: str, actor: Actor) -> Objection | None:
        if objection := self._objections[capability]:
            return objection
        if not actor.registration.grants(capability):
            return Objection("registration", f"provider {actor.identity.name} is not registered with")
        if actor.limit is not None and capability not in actor.limit:
            return Objection("step.capability", "the step does not declare")
        return None

    def may_ask_to_send(self, url: str, actor: Actor) -> bool:
        """Whether a person's approval is all that a write which nobody predicted would need."""
        tags = [name for name, tag in self._policy.tags.items() if tag.names_host(_host_of(url) or "*")]
        return not any(
            self.objection(name, actor) or Demand.DRY_RUN in self._demands.get(name, ())
            for name in (Capability.EXTERNAL_WRITE, *tags)
        )

    def provider_refusal(self, actor: Actor) -> tuple[str, str] | None:
        policy, name, names = self._policy, actor.identity.name, actor.identity.names
        setting = next((each for each in names if each in policy.providers), name)
        if policy.providers.get(setting) != "allow":
            return f"providers.{setting}", f"policy {policy.name} does not allow the provider {name}"
        for narrowing in policy.narrow:
            if not narrowing.allows_provider(names):
                key = "effect" if narrowing.effect == "DENY" else "allowed_providers"
                return key, f"policy {narrowing.name} does not allow the provider {name}"
        return ("registration", actor.registration.fault) if actor.registration.fault else None

    def _with_less_reach(self, fact: Fact, actor: Actor) -> Fact:
        """Unknown code is only lent the network. It is lent no host that it would have to be granted."""
        if fact.rule is not Rule.UNKNOWN_CODE or fact.reach is None:
            return fact
        withheld = [
            tag
            for name, tag in self._policy.tags.items()
            if name in self._guarded or self.objection(name, actor)
        ]
        hosts = tuple(
            url for url in fact.reach.hosts if not any(t.names_host(_host_of(url)) for t in withheld)
        )
        if self.objection(Capability.EXTERNAL_WRITE, actor):
            hosts = tuple(url for url in hosts if url not in self._policy.profiles.service_ports)
        if self.objection(Capability.EXTERNAL_READ, actor) or not (hosts or fact.reach.indexes):
            return replace(fact, reach=None)
        return replace(fact, reach=fact.reach._replace(hosts=hosts))

    def _capabilities_of(self, fact: Fact) -> Iterator[str]:
        unknown = fact.rule is Rule.UNKNOWN_CODE
        cannot_write = unknown and self._policy.workspace.read_only
        base = Capability.LOCAL_READ if cannot_write else _OF_RULE.get(fact.rule, Capability.LOCAL_WRITE)
        yield base.value
        if unknown and fact.reach and fact.reach.profile:
            yield Capability.EXTERNAL_READ.value
        if base is not Capability.EXTERNAL_WRITE and reaches_service(fact, self._policy):
            # Whatever can connect to a service can write to it.
            yield Capability.EXTERNAL_WRITE.value
        if self._policy.tags:
            hosts = (
                [_host_of(url) for url in (*fact.reach.hosts, fact.reach.url) if url] if fact.reach else []
            )
            if base in _EXTERNAL and fact.effect.target:
                hosts.append(fact.effect.target)
            for name, tag in self._policy.tags.items():
                changes = base is Capability.LOCAL_WRITE and self._touches(fact.effect, tag)
                if changes or any(map(tag.names_host, hosts)):
                    yield name

    def plan(self, classification: Classification, placed: Iterable[Fact], actor: Actor) -> Plan:
        facts = [self._with_less_reach(fact, actor) for fact in placed]
        plan = decide(classification, facts, self._policy)
        uses: dict[str, list[Fact]] = {}
        for fact in facts or [_MERE_RUNNING]:
            for name in self._capabilities_of(fact):
                uses.setdefault(name, []).append(fact)
        deciding = (finding.fact for finding in plan.findings if finding.decision is plan.decision)
        plan = replace(
            plan,
            capabilities=tuple(sorted(uses)),
            demands=frozenset(demand for name in uses for demand in self._demands.get(name, ())),
            rules=tuple(dict.fromkeys(setting_of(fact, self._policy)[0] for fact in deciding))
            or ("capabilities.local_read",),
        )
        if refusal := self.provider_refusal(actor):
            setting, sentence = refusal
            reason = Explanation.of(printable(f"{sentence} ({setting})."))
            return replace(plan, decision=Decision.DENY, rules=(setting,), explanation=reason)
        # Running at all takes local_read, whether or not the plan lists it.
        needed = (*uses, Capability.LOCAL_READ.value)
        if forbidden := {name: why for name in needed if (why := self.objection(name, actor))}:
            return _overrule(plan, Decision.DENY, uses, forbidden)
        if Demand.PERSON in plan.demands and plan.decision is not Decision.DENY:
            wanted = {
                name: Objection(f"capabilities.{name}", f"policy {self._policy.name} leaves to a person")
                for name in uses
                if Demand.PERSON in self._demands.get(name, ())
            }
            return _overrule(plan, Decision.ASK, uses, wanted)
        return plan


def _overrule(plan: Plan, decision: Decision, uses: dict[str, list[Fact]], why: dict[str, Objection]) -> Plan:
    lines, rules = ([plan.explanation], plan.rules) if plan.decision is decision else ([], ())
    for name, (setting, clause) in list(why.items())[:_REASONS_SHOWN]:
        effect = uses.get(name, [_MERE_RUNNING])[0].effect
        sentence = (
            f"this would {effect.reason}. That takes the capability {name}, which {clause} ({setting})."
        )
        lines.append(Explanation.pointing_at(sentence, plan.classification.text, effect.span))
    decisions = {finding.fact: finding.decision for finding in plan.findings}
    decisions |= {fact: decision for name in why for fact in uses.get(name, ())}
    return replace(
        plan,
        findings=tuple(Finding(*pair) for pair in decisions.items()),
        decision=decision,
        rules=tuple(dict.fromkeys([*rules, *(setting for setting, _ in why.values())])),
        explanation=Explanation.lines(*lines),
    )
