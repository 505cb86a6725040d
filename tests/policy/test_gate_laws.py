from hypothesis import given
from hypothesis import strategies as st

from executor import Classification, Decision, Effect, EffectKind
from executor.model.plan import Fact, Rule
from executor.policy.gate import decide
from executor.policy.load import SHIPPED, load_policy
from executor.policy.network import Host, NetworkedProfile, Profiles
from executor.policy.schema import Gate

ORDER = list(Decision)
TEXT = "a \x1b[2J \u202e command\nof two lines"

spans = st.tuples(st.integers(0, len(TEXT)), st.integers(0, len(TEXT))).map(sorted).map(tuple)
targets = st.sampled_from([None, "listed.example", "other.example"])
facts = st.builds(
    Fact, st.builds(Effect, st.sampled_from(EffectKind), targets, spans, st.just(TEXT)), st.sampled_from(Rule)
)
gates = st.builds(Gate, **{rule.value: st.sampled_from(["run", "ask", "deny"]) for rule in Rule})
LISTED = Profiles(networked=NetworkedProfile(hosts=[Host(url="https://listed.example")]))
policies = st.one_of(
    st.sampled_from(SHIPPED).map(load_policy),
    gates.map(lambda gate: load_policy("default").model_copy(update={"gate": gate, "profiles": LISTED})),
)


def plan(some, policy):
    return decide(Classification(TEXT, tuple(fact.effect for fact in some)), some, policy)


@given(st.lists(facts), facts, policies)
def test_adding_an_effect_never_loosens_a_plan(some, extra, policy):
    before, after = plan(some, policy), plan([*some, extra], policy)
    assert ORDER.index(after.decision) >= ORDER.index(before.decision)
    assert after.undoable <= before.undoable
    assert after.questions() >= before.questions()


@given(st.lists(facts, min_size=1), policies)
def test_the_strictest_effect_decides_in_any_order(some, policy):
    strictest = max((plan([fact], policy).decision for fact in some), key=ORDER.index)
    assert plan(some, policy).decision == plan(some[::-1], policy).decision == strictest


@given(st.lists(facts), policies)
def test_a_refusal_has_a_reason_that_is_safe_to_print(some, policy):
    made = plan(some, policy)
    assert bool(made.reason) == (made.decision != "run")
    assert made.reason.replace("\n", "").isprintable()


@given(st.lists(facts), st.sampled_from(SHIPPED))
def test_no_shipped_policy_opens_the_network_without_a_listed_host(some, name):
    assert plan(some, load_policy(name)).profile == "isolated"
