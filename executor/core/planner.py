"""From a classified action to its plan, and to what an approval of that plan would be bound to. It runs nothing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from executor.core.binding import Binding, bind
from executor.core.provider import Classified, Provider
from executor.model.governance import Identity, Registration, digest
from executor.model.plan import Decision, Fact, Plan
from executor.model.result import Action
from executor.policy.capabilities import Actor, CapabilityGate
from executor.policy.schema import Policy

# A provider's registration, given whether the policy requires one.
LookUp = Callable[[Identity, bool], Registration]


class Planned(NamedTuple):
    """An action, who would run it, and what the policy makes of that."""

    action: Action
    actor: Actor
    plan: Plan


class Planner:
    """`plan`, `extend` and `bind` need the provider locked."""

    def __init__(self, provider: Provider[Any, Any], policy: Policy, look_up: LookUp) -> None:
        self._provider = provider
        self._look_up = look_up
        self.use(policy)

    def use(self, policy: Policy) -> None:
        """For each plan from now on. An approval given under another policy no longer fits."""
        self.gate = CapabilityGate(policy, self._provider.touches)
        # Whether a write touches a tag depends on the files as well.
        self._facts_decide = not policy.tags
        self._last: tuple[Sequence[Fact], Actor, Plan] | None = None
        self.policy_digest = digest(policy.model_dump_json(exclude={"name"}))

    def actor(self, language: str, limit: frozenset[str] | None = None) -> Actor:
        identity = self._provider.identities[language]
        return Actor(identity, self._look_up(identity, self.gate.requires_registration), limit)

    def plan(self, classified: Classified, limit: frozenset[str] | None = None) -> Planned:
        action, facts = classified.action, classified.facts
        actor = self.actor(action.language, limit)
        # Actions come in runs that differ only in their values. Only a refusal quotes the text.
        if self._last and self._last[:2] == (facts, actor):
            return Planned(action, actor, replace(self._last[2], classification=classified.classification))
        plan = self.gate.plan(classified.classification, facts, actor)
        if self._facts_decide and plan.decision is Decision.RUN:
            self._last = (facts, actor, plan)
        return Planned(action, actor, plan)

    def extend(self, planned: Planned, found: Iterable[Fact]) -> Plan:
        facts = [*(finding.fact for finding in planned.plan.findings), *found]
        return self.gate.plan(planned.plan.classification, facts, planned.actor)

    def bind(self, planned: Planned, staged: bool = False) -> Binding:
        action, actor, plan = planned
        return bind(action, plan, actor, self.policy_digest, self._provider.context(action), staged)
