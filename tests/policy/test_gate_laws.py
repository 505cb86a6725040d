"""What docs/policies.md and docs/governance.md promise of the gate, for any action under any policy."""

import dataclasses
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor import Classification, Decision, Effect, EffectKind
from executor.model.governance import PROVIDERS, Capability, Registration
from executor.model.network import Reach
from executor.model.plan import Fact, Rule
from executor.policy.capabilities import Actor, CapabilityGate
from executor.policy.domains import Narrowing
from executor.policy.gate import decide
from executor.policy.load import SHIPPED, load_policy
from tests.policy.strategies import CAPABILITIES, FIELDS, TEXT, actions, actors, facts, narrowings, policies

EXTERNAL = (Rule.EXTERNAL_READ, Rule.EXTERNAL_WRITE)
BANK = "https://bank.example"
strictness = list(Decision).index
thoroughly = settings(max_examples=300)


def classified(action):
    return Classification(TEXT, tuple(fact.effect for fact in action))


def gated(action, policy):
    return decide(classified(action), action, policy)


def governed(action, policy, actor):
    gate = CapabilityGate(policy, lambda effect, tag: effect.target in tag.paths)
    return gate.plan(classified(action), action, actor)


def opened(plan):
    return set(plan.profile.split("+")) - {"isolated"}


def profile_of(fact):
    return fact.reach.profile if fact.reach else ""


def setting_for(fact, policy):
    """A profile's own row comes before the one under [gate]."""
    profile = policy.profiles.by_name().get(profile_of(fact))
    own = getattr(profile, fact.rule) if profile and fact.rule in EXTERNAL else None
    return own or getattr(policy.gate, fact.rule)


def under_every_row(fact, policy):
    """The fact under each row with each of its settings. Chance alone would miss some of these."""
    for rule in Rule:
        for setting in [*Decision, "isolated"] if rule is Rule.EXTERNAL_READ else Decision:
            yield replace(fact, rule=rule), with_row(policy, rule, setting)


def with_row(policy, rule, setting):
    return policy.model_copy(update={"gate": policy.gate.model_copy(update={rule.value: setting})})


def granting_all(policy, actor, setting):
    """The policy and the actor with every provider allowed, and every capability under this setting."""
    tables = {
        "providers": dict.fromkeys(PROVIDERS, "allow"),
        "capabilities": dict.fromkeys(CAPABILITIES, setting),
    }
    return (
        policy.model_copy(update={**tables, "narrow": ()}),
        Actor(actor.identity, Registration("digest", frozenset(Capability))),
    )


@pytest.mark.parametrize("kind", FIELDS)
def test_every_field_is_generated(kind):
    names = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
    )
    assert set(FIELDS[kind]) == set(names)


# The gate


def test_the_shipped_policies_decide_as_the_docs_table_says():
    page = (Path(__file__).parents[2] / "docs/policies.md").read_text()
    rows = re.findall(r"(?m)^\| `(\w+)` \|[^|]+\| (\w+) \| (\w+) \| (\w+) \| (\w+) \|$", page)
    assert {row[0] for row in rows} == set(Rule)
    for rule, *cells in rows:
        fact = Fact(Effect(EffectKind.READ, None, (0, 1), "act"), Rule(rule))
        for name, cell in zip(SHIPPED, cells, strict=True):
            assert setting_for(fact, load_policy(name)) == cell


@given(facts, policies)
def test_an_effect_gets_the_decision_of_its_row(any_fact, any_policy):
    for fact, policy in under_every_row(any_fact, any_policy):
        setting = setting_for(fact, policy)
        # A read that can reach nothing is harmless, so nobody is asked about it.
        reaches_nothing = fact.rule is Rule.EXTERNAL_READ and (setting == "isolated" or not profile_of(fact))
        assert gated([fact], policy).decision == ("run" if reaches_nothing and setting != "deny" else setting)


@given(facts, policies)
def test_the_network_opens_only_to_a_listed_host_and_never_under_isolated_or_deny(any_fact, any_policy):
    for fact, policy in under_every_row(any_fact, any_policy):
        is_open = profile_of(fact) and setting_for(fact, policy) in ("run", "ask")
        assert gated([fact], policy).profile == (profile_of(fact) if is_open else "isolated")


@given(actions, policies)
def test_the_strictest_effect_decides_in_any_order(action, policy):
    alone = [gated([fact], policy) for fact in action]
    for plan in gated(action, policy), gated(action[::-1], policy):
        assert plan.decision == max((one.decision for one in alone), key=strictness, default="run")
        assert opened(plan) == set().union(*map(opened, alone))
        assert plan.undoable == all(one.undoable for one in alone)
        assert plan.questions() == set().union(*(one.questions() for one in alone))
    assert [finding.fact for finding in gated(action, policy).findings] == action


@given(actions, facts, policies)
def test_adding_an_effect_never_loosens_a_plan(action, extra, policy):
    before, after = gated(action, policy), gated([*action, extra], policy)
    assert strictness(after.decision) >= strictness(before.decision)
    assert after.undoable <= before.undoable
    assert after.questions() >= before.questions()


@given(actions, policies, st.sampled_from(Rule))
def test_denying_a_row_never_loosens_a_plan(action, policy, rule):
    before, after = gated(action, policy), gated(action, with_row(policy, rule, Decision.DENY))
    assert strictness(after.decision) >= strictness(before.decision)
    assert opened(after) <= opened(before)


@given(facts, policies)
def test_what_undo_cannot_cover_is_never_called_undoable(any_fact, any_policy):
    for fact, policy in under_every_row(any_fact, any_policy):
        is_lasting = fact.rule in (Rule.UNCOVERED_CHANGE, Rule.EXTERNAL_WRITE, Rule.PRIVILEGE)
        is_lost_in_scratch = fact.rule is Rule.SCRATCH_CHANGE and fact.effect.reversibility == "irreversible"
        if is_lasting or is_lost_in_scratch or fact.effect.kind in (EffectKind.SEND, EffectKind.CONTROL):
            assert not gated([fact], policy).undoable


@given(actions, policies, actors)
def test_a_refusal_has_a_reason_that_is_safe_to_print(action, policy, actor):
    for plan in gated(action, policy), governed(action, policy, actor):
        assert bool(plan.reason) == (plan.decision != "run")
        assert plan.reason.replace("\n", "").isprintable()


@given(actions, st.sampled_from(SHIPPED))
def test_no_shipped_policy_opens_the_network_without_a_listed_host(action, name):
    unlisted = [replace(fact, reach=fact.reach and fact.reach._replace(profile="")) for fact in action]
    assert gated(unlisted, load_policy(name)).profile == "isolated"


# Capabilities


def needs(fact, policy):
    """The capabilities that the docs give to a fact."""
    cannot_write = fact.rule is Rule.UNKNOWN_CODE and policy.workspace.read_only
    if fact.rule in EXTERNAL:
        names = {fact.rule.value, "money"} if fact.effect.target == "bank.example" else {fact.rule.value}
    elif fact.rule in (Rule.LOCAL_READ, Rule.SCRATCH_CHANGE) or cannot_write:
        names = {"local_read"}
    else:
        names = {"local_write", "live"} if fact.effect.target == "deploy" else {"local_write"}
    if fact.rule is Rule.UNKNOWN_CODE and profile_of(fact):
        names.add("external_read")
    if fact.reach and BANK in (*fact.reach.hosts, fact.reach.url):
        names.add("money")
    return names


def is_allowed(capability, policy, actor):
    return (
        policy.capabilities.get(capability, "deny") != "deny"
        and all(capability in narrowing.allowed_capabilities for narrowing in policy.narrow)
        and (capability in policy.tags or capability in actor.registration.capabilities)
        and (actor.limit is None or capability in actor.limit)
    )


def may_act(policy, actor):
    name = actor.identity.name
    kind = name.partition(":")[0]
    return (
        policy.providers.get(name, policy.providers.get(kind)) == "allow"
        and all(one.effect == "ALLOW" and kind in one.allowed_providers for one in policy.narrow)
        and not actor.registration.fault
    )


@thoroughly
@given(actions, policies, actors)
def test_capabilities_only_ever_tighten_the_gate(action, policy, actor):
    before, after = gated(action, policy), governed(action, policy, actor)
    assert strictness(after.decision) >= strictness(before.decision)
    assert opened(after) <= opened(before)
    assert after.undoable <= before.undoable
    for finding in before.findings:
        # Each fact is still there, with a decision as strict and no host that it did not have.
        hosts = set(finding.fact.reach.hosts if finding.fact.reach else ())
        assert any(
            replace(kept.fact, reach=None) == replace(finding.fact, reach=None)
            and strictness(kept.decision) >= strictness(finding.decision)
            and hosts.issuperset(kept.fact.reach.hosts if kept.fact.reach else ())
            for kept in after.findings
        )


@given(actions, policies, actors)
def test_capabilities_that_allow_everything_leave_the_decision_to_the_gate(action, policy, actor):
    assert governed(action, *granting_all(policy, actor, "allow")).decision == gated(action, policy).decision


@given(actions, policies, actors)
def test_leaving_a_capability_to_a_person_asks_and_never_lifts_a_denial(action, policy, actor):
    plan = governed(action, *granting_all(policy, actor, ("person",)))
    assert plan.decision == max(gated(action, policy).decision, "ask", key=strictness)


@settings(max_examples=600)
@given(actions, policies, actors)
def test_whatever_is_not_allowed_by_name_is_denied_and_every_demand_holds(action, policy, actor):
    plan = governed(action, policy, actor)
    needed = set().union(*(needs(finding.fact, policy) for finding in plan.findings)) or {"local_read"}
    assert set(plan.capabilities) >= needed
    if not may_act(policy, actor) or not all(
        is_allowed(name, policy, actor) for name in {*needed, "local_read"}
    ):
        assert plan.decision == "deny"
    for name in needed:
        if isinstance(demands := policy.capabilities.get(name), tuple):
            assert plan.demands.issuperset(demands)
    if "person" in plan.demands and plan.decision != "deny":
        assert plan.decision == "ask" and plan.questions()


@given(facts, policies, actors)
def test_unknown_code_is_lent_no_host_that_it_would_have_to_be_granted(fact, any_policy, any_actor):
    wanted = (fact.reach or Reach("networked"))._replace(hosts=(BANK, "https://other.example"))
    action = [replace(fact, rule=Rule.UNKNOWN_CODE, reach=wanted)]
    demanding = [granting_all(any_policy, any_actor, (demand,)) for demand in ("person", "dry_run")]
    for policy, actor in [(any_policy, any_actor), *demanding]:
        plan = governed(action, policy, actor)
        reach = plan.findings[0].fact.reach
        if not is_allowed("external_read", policy, actor):
            assert (plan.profile, reach) == ("isolated", None)
        elif policy.capabilities.get("money") != "allow" or not is_allowed("money", policy, actor):
            assert reach.hosts == ("https://other.example",)


@thoroughly
@given(actions, policies, actors, narrowings)
def test_a_narrowing_only_takes_away(action, policy, actor, narrowing):
    narrowed = policy.model_copy(update={"narrow": (*policy.narrow, Narrowing(**narrowing))})
    before, after = governed(action, policy, actor), governed(action, narrowed, actor)
    assert opened(after) <= opened(before)
    # Unknown code that has lost the network may no longer need a person's leave to use it.
    has_less_reach = {one.fact for one in after.findings} != {one.fact for one in before.findings}
    assert has_less_reach or strictness(after.decision) >= strictness(before.decision)


@given(policies, actors, st.sampled_from([BANK, "https://other.example", "no URL"]))
def test_no_approval_of_a_refused_write_gets_round_a_capability_or_a_dry_run(policy, actor, url):
    needed = ["external_write"] if url == "https://other.example" else ["external_write", "money"]
    is_enough = all(is_allowed(n, policy, actor) and "dry_run" not in policy.capabilities[n] for n in needed)
    assert CapabilityGate(policy, lambda effect, tag: False).may_ask_to_send(url, actor) == is_enough
