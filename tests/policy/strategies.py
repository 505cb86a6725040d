"""Generators of all that the gate reads. Each table has one entry for each field of its type."""

from hypothesis import strategies as st

from executor import Effect, EffectKind, Permit
from executor.model.governance import PROVIDERS, Capability, Identity, Registration
from executor.model.network import Reach, RefAction, RefChange
from executor.model.plan import Fact, Rule
from executor.policy.capabilities import Actor
from executor.policy.load import SHIPPED, load_policy
from executor.policy.schema import Policy

TEXT = "a \x1b[2J \u202e command\nof two lines"
HOSTS = ("listed.example", "bank.example", "other.example")
PROFILES = ("networked", "production")
TAGS = {"money": {"hosts": ["bank.example"]}, "live": {"paths": ["deploy"]}}
CAPABILITIES = (*map(str, Capability), *TAGS)


def one_of(*values):
    return st.sampled_from(values)


def few(elements):
    return st.lists(elements, max_size=2).map(tuple)


def nearly_all(names):
    """Most actions would be denied outright if half of everything were missing."""
    return st.sets(st.sampled_from(names), max_size=2).map(lambda out: [n for n in names if n not in out])


texts = one_of("", "plain", TEXT)
urls = one_of(*(f"https://{host}" for host in HOSTS))
verdicts = one_of("run", "ask", "deny")

PERMIT_FIELDS = {
    "operation": one_of("POST", "git push"),
    "url": urls,
    "refs": few(st.builds(RefChange, st.just("main"), st.sampled_from(RefAction))),
    "values": few(texts),
    "body": texts,
    "request": texts,
    "preview": texts,
}
EFFECT_FIELDS = {
    "kind": st.sampled_from(EffectKind),
    "target": one_of(None, "a", "deploy", "localhost", *HOSTS),
    "span": st.tuples(st.integers(0, len(TEXT)), st.integers(0, len(TEXT))).map(sorted).map(tuple),
    "reason": texts,
    "pattern": st.booleans(),
    "wraps": st.booleans(),
}
REACH_FIELDS = {
    "profile": one_of(*PROFILES, ""),
    "hosts": few(urls),
    "indexes": few(one_of("python-index", "npm-registry")),
    "permits": few(st.builds(Permit, **PERMIT_FIELDS)),
    "url": urls | texts,
    "preset": one_of("", "git-forge", "aws"),
    "folders": few(texts),
    "words": few(texts | st.none()),
}
FACT_FIELDS = {
    "effect": st.builds(Effect, **EFFECT_FIELDS),
    # The rows that can open the network have the most cases, so they come up more often.
    "rule": one_of(Rule.EXTERNAL_READ, Rule.EXTERNAL_WRITE, Rule.UNKNOWN_CODE) | st.sampled_from(Rule),
    "detail": texts,
    "paths": few(texts),
    "reach": st.builds(Reach, **REACH_FIELDS) | st.none(),
    # Advice is the executor's own wording, never the agent's.
    "advice": one_of("", "Add a WHERE clause."),
}
FIELDS = {Permit: PERMIT_FIELDS, Effect: EFFECT_FIELDS, Reach: REACH_FIELDS, Fact: FACT_FIELDS}

facts = st.builds(Fact, **FACT_FIELDS)
actions = st.lists(facts, max_size=4)

_gates = st.fixed_dictionaries(
    {rule.value: verdicts for rule in Rule} | {"external_read": one_of("run", "isolated", "ask", "deny")}
) | st.sampled_from(SHIPPED).map(lambda name: load_policy(name).gate)
_profile = {
    "hosts": few(st.fixed_dictionaries({"url": urls})),
    "external_read": st.none() | verdicts,
    "external_write": st.none() | verdicts,
}
_profiles = st.fixed_dictionaries(
    {
        "networked": st.fixed_dictionaries(_profile | {"package_indexes": st.booleans()}),
        "production": st.fixed_dictionaries(_profile),
    }
)
narrowings = st.fixed_dictionaries(
    {
        "policy_version": st.just("1"),
        "name": texts,
        "effect": one_of("ALLOW", "ALLOW", "ALLOW", "DENY"),
        "allowed_providers": nearly_all(PROVIDERS),
        "allowed_capabilities": nearly_all(CAPABILITIES),
    }
)


def _allowed_but(names, settings, more_names=()):
    """A table that allows every name, but for a few that have another setting or none."""
    changes = st.dictionaries(st.sampled_from([*names, *more_names]), one_of(None, *settings), max_size=3)
    return changes.map(lambda some: {k: v for k, v in (dict.fromkeys(names, "allow") | some).items() if v})


policies = st.builds(
    Policy,
    name=one_of("strict", "/etc/team.toml"),
    gate=_gates,
    profiles=_profiles,
    workspace=st.fixed_dictionaries({"read_only": st.booleans()}),
    providers=_allowed_but(PROVIDERS, ["allow", "deny"], ["sqlite:shop"]),
    capabilities=_allowed_but(CAPABILITIES, ["person", "deny", "dry_run", ("dry_run", "person")]),
    tags=st.just(TAGS),
    narrow=st.just([]) | st.lists(narrowings, max_size=2),
)
actors = st.builds(
    Actor,
    st.builds(Identity, one_of("shell", "python", "sqlite:shop"), st.just("/project"), st.just("bubblewrap")),
    st.builds(
        Registration,
        st.just("digest"),
        st.just(frozenset(Capability)) | nearly_all(list(Capability)).map(frozenset),
        one_of("", "", "", "", "it is disabled"),
    ),
    st.none() | nearly_all(CAPABILITIES).map(frozenset),
)
