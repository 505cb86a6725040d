"""From an action to its plan, and to what an approval of that plan would be bound to. It runs nothing."""

from collections.abc import Iterable
from dataclasses import replace

from executor.core.binding import Binding, bind
from executor.core.provider import Provider
from executor.model.governance import digest
from executor.model.plan import Decision, Fact, Plan
from executor.model.result import Action
from executor.policy.capabilities import Actor, CapabilityGate
from executor.policy.registry import Registry
from executor.policy.schema import Policy


class Planner:
    """The caller holds the provider's `exclusive` around `plan` and `bind`."""

    def __init__(self, provider: Provider, policy: Policy) -> None:
        self._provider = provider
        self._registry = Registry()
        self.governor = CapabilityGate(policy, provider.touches)
        # Whether a write touches a tag depends on the files as well.
        self._facts_decide = not policy.tags
        self._last: tuple[list[Fact], Actor, Plan] | None = None
        self.policy_digest = digest(policy.model_dump_json(exclude={"name"}))

    def actor(self, language: str, limit: frozenset[str] | None = None) -> Actor:
        identity = self._provider.identity(language)
        return Actor(identity, self._registry.look_up(identity, self.governor.requires_registration), limit)

    def plan(self, action: Action, actor: Actor) -> Plan:
        classification = self._provider.classify(action)
        facts = list(self._provider.place(classification))
        # Actions come in runs that differ only in their values. Only a refusal quotes the text.
        if self._last and self._last[:2] == (facts, actor):
            return replace(self._last[2], classification=classification)
        plan = self.governor.plan(classification, facts, actor)
        if self._facts_decide and plan.decision is Decision.RUN:
            self._last = (facts, actor, plan)
        return plan

    def extend(self, plan: Plan, found: Iterable[Fact], actor: Actor) -> Plan:
        facts = [*(finding.fact for finding in plan.findings), *found]
        return self.governor.plan(plan.classification, facts, actor)

    def bind(self, action: Action, plan: Plan, actor: Actor, staged: bool = False) -> Binding:
        return bind(action, plan, actor, self.policy_digest, self._provider.circumstances(action), staged)

    def inspect(self, action: Action, limit: frozenset[str] | None, staged: bool) -> tuple[Plan, Binding]:
        actor = self.actor(action.language, limit)
        with self._provider.exclusive():
            plan = self.plan(action, actor)
            return plan, self.bind(action, plan, actor, staged)
