"""Providers, capabilities, tags and narrowing, each seen from the side of what would have been changed."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import executor
from executor import Evidence, PolicyError
from executor.governance.providers import Registry
from executor.model.effects import Classification, Effect, EffectKind
from executor.model.governance import Capability, Identity, Registration
from executor.model.plan import Fact, Rule
from executor.policy.capabilities import Actor, CapabilityGate
from executor.policy.gate import decide
from executor.policy.load import SHIPPED, load_policy, trust_policy
from tests.support import ok, snapshot, write

EVERYTHING = [each.value for each in Capability]


def rbek(**changes):
    shape = {
        "policy_version": "1",
        "name": "team",
        "effect": "ALLOW",
        "allowed_providers": ["shell"],
        "allowed_capabilities": EVERYTHING,
        "require_registered_providers": False,
    }
    return json.dumps(shape | changes)


def refused(box, project, command, words, method="run"):
    before = snapshot(project)
    result = getattr(box, method)(command)
    assert (result.outcome, words in result.reason) == ("denied", True), result
    assert snapshot(project) == before
    assert Evidence().find(result.id)["executed"] is False


def test_capabilities_follow_from_effects(box):
    expected = {
        "true": ("local_read",),
        "cat a > /tmp/b": ("local_read",),
        "rm a": ("local_write",),
        "make": ("local_write",),
        "curl https://api.test": ("external_read",),
        "curl -d x https://api.test": ("external_write",),
    }
    assert {command: box.plan(command).capabilities for command in expected} == expected


def test_without_local_write_even_unknown_code_changes_nothing(open_box, project):
    write(project, {"Makefile": "all:\n\ttouch made\n"})
    box = open_box(settings='[capabilities]\nlocal_write = "deny"')
    refused(box, project, "touch a", "capabilities.local_write")
    assert "Read-only" in box.run("python3 -c \"exec('open(chr(97), chr(119))')\"").stderr
    assert list(snapshot(project)) == ["Makefile"]


def test_a_denied_provider_neither_runs_nor_rehearses(open_box, project):
    box = open_box(settings='[providers]\nshell = "deny"')
    refused(box, project, "touch a", "providers.shell")
    refused(box, project, "touch a", "providers.shell", "dry_run")
    assert box.run_python("1 + 1").stdout == "2\n"


LIVE = '[tags.production]\npaths = ["deploy/live"]\n'


@pytest.mark.parametrize("runtime", ["docker", "bubblewrap"])
def test_a_tag_is_denied_by_default_and_the_mounts_enforce_it(open_box, project):
    write(project, {"deploy/live/app": "1", "deploy/notes": "2"})
    (project / "link").symlink_to("deploy/live")
    box = open_box(settings=LIVE)
    for command in (
        "rm deploy/live/app",
        "rm -r deploy",
        "rm d*/l*/a*",
        "echo x > link/app",
        "touch deploy/live/new",
    ):
        refused(box, project, command, "capability production")
    for hidden in ("echo 2 > deploy/live/app", "mv deploy moved", "rm -rf deploy/live"):
        assert box.run(
            f"echo {hidden.encode().hex()} | python3 -c 'print(bytes.fromhex(input()).decode())' | sh"
        ).status
    assert ok(box, "rm deploy/notes; mkdir -p deploy/next; cat deploy/live/app") == "1"


def test_a_link_that_comes_to_lead_to_a_tag_changes_the_same_commands_plan(open_box, project):
    write(project, {"deploy/live/app": "1", "other/app": "2"})
    (project / "link").symlink_to("other")
    box = open_box(settings=LIVE)
    assert box.plan("echo x > link/app").decision == "run"
    (project / "link").unlink()
    (project / "link").symlink_to("deploy/live")
    refused(box, project, "echo x > link/app", "capability production")


def test_a_tag_can_demand_a_dry_run_and_then_a_person(open_box, project):
    write(project, {"deploy/live/app": "1"})
    asked = []
    settings = LIVE + '[capabilities]\nproduction = ["dry_run", "person"]'
    box = open_box(settings=settings, approver=lambda request: asked.append(request.text) or True)
    refused(box, project, "rm deploy/live/app; false", "demands a dry run")
    ok(box, "touch elsewhere")
    assert asked == []
    ok(box, "echo 2 > deploy/live/app")
    assert (asked, (project / "deploy/live/app").read_text()) == (["echo 2 > deploy/live/app"], "2\n")
    assert [record["stage"] for record in Evidence().latest(2)] == ["run", "dry_run"]


def test_tags_and_providers_cover_databases(shop, policy_file):
    policy = policy_file('[tags.money]\ntables = ["Payments"]')
    with executor.Database(shop.url, policy, "bubblewrap") as database:
        assert "capability money" in database.run("INSERT INTO main.payments VALUES (1, 5)").reason
        assert database.run("INSERT INTO notes VALUES (500, '')").exit_code == 0
    with executor.Database(
        shop.url, policy_file('[providers]\n"sqlite:shop.db" = "deny"'), "bubblewrap"
    ) as database:
        assert database.run("INSERT INTO notes VALUES (501, '')").outcome == "denied"
    assert (shop.count("payments"), shop.count("notes")) == (0, 201)


def test_an_rbek_policy_narrows_and_never_widens(open_box, project, policy_file):
    box = open_box(
        policy=policy_file(rbek(allowed_capabilities=["local_read", "external_write"]), "team.json")
    )
    refused(box, project, "touch a", "policy team does not allow")
    refused(box, project, "1", "allowed_providers", "run_python")
    refused(box, project, "git push", "gate.external_write")
    assert ok(box, "echo hi") == "hi\n"
    policy_file(rbek(effect="DENY"), "team.json")
    refused(open_box(settings='narrow = ["team.json"]'), project, "echo hi", "(effect)")


def test_a_narrowing_in_the_workspace_must_be_trusted(project, policy_file):
    (project / "team.json").write_text(rbek())
    policy = policy_file('narrow = ["project/team.json"]')
    with pytest.raises(PolicyError, match="executor policy trust"):
        load_policy(policy, str(project))
    trust_policy(str(project / "team.json"))
    assert load_policy(policy, str(project)).narrow[0].name == "team"


def test_the_same_action_again_is_judged_by_what_is_so_now(box, project):
    for spelling in ("touch a", "touch a # again"):
        assert box.run(spelling).plan.classification.text == spelling
    Registry().register(box.stages.providers[0], ["local_read"])
    try:
        refused(box, project, "touch a", "is not registered with")
    finally:
        Registry().remove("shell")


def test_registration(open_box, project, policy_file):
    box = open_box(policy=policy_file(rbek(require_registered_providers=True), "team.json"))
    shell, registry = box.stages.providers[0], Registry()
    refused(box, project, "touch a", "is not registered")
    registry.register(shell, ["local_read"])
    refused(box, project, "touch a", "is not registered with")
    registry.register(shell, EVERYTHING, enabled=False)
    refused(box, project, "touch a", "is disabled")
    registry.register(Identity("shell", "", shell.runtime, "another image"), EVERYTHING)
    refused(box, project, "touch a", "the provider has changed")

    document = registry.register(shell, ["local_read"]) | {"capabilities": EVERYTHING, "note": "é"}
    path = project.parent / registry.path("shell")
    for content, words in [(json.dumps(document), "does not match its digest"), ("{", "not valid JSON")]:
        path.write_text(content)
        refused(box, project, "touch a", words)
    # The digest is RBEK's.
    del document["registration_digest"]
    compact = json.dumps(document, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    path.write_text(
        json.dumps(document | {"registration_digest": hashlib.sha256(compact.encode()).hexdigest()})
    )
    ok(box, "touch a")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.toml", '[capabilities]\nlocal_wrte = "deny"', "Did you mean local_write?"),
        ("p.toml", '[capabilities]\nmoney = "allow"', "no tag in"),
        ("p.toml", '[capabilities]\nlocal_write = "ask"', 'capabilities.local_write: write "allow"'),
        ("p.toml", '[providers]\npostgresql = "deny"', "Did you mean postgres?"),
        ("p.toml", '[tags.money]\npaths = ["../x"]', "tags.money.paths[0]"),
        ("p.toml", '[tags.money]\nhost = ["x"]', "Did you mean hosts?"),
        ("p.toml", 'narrow = ["missing.json"]', "missing.json"),
        ("p.json", rbek(effect="maybe"), "effect: should be 'ALLOW' or 'DENY'"),
        ("p.json", rbek(denied_providers=[]), "denied_providers: unknown key"),
        ("p.json", rbek(allowed_capabilities=["payments"]), "'payments' is no capability"),
        ("p.json", rbek()[:-1] + ', "effect": "DENY"}', "appears twice"),
        ("p.toml", "# nothing\n", "has no setting"),
        ("p.toml", 'extends =\xa0"strict"', "extends =\\xa0"),
        ("p.json", "[]", "one JSON object"),
    ],
)
def test_a_mistake_in_a_policy_is_named(policy_file, name, text, words):
    with pytest.raises(PolicyError) as raised:
        load_policy(policy_file(text, name))
    assert words in str(raised.value)


def test_a_narrowing_saved_on_windows_reads_the_same(outside):
    text = json.dumps(json.loads(rbek(effect="allow", allowed_providers=["Shell"])), indent=2)
    (outside / "TEAM.JSON").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    (outside / "clean.json").write_text(rbek())
    assert load_policy(outside / "TEAM.JSON").narrow == load_policy(outside / "clean.json").narrow


@given(
    st.sampled_from(SHIPPED),
    st.dictionaries(
        st.sampled_from(EVERYTHING), st.sampled_from(["allow", "deny", ("person",), ("dry_run",)])
    ),
    st.lists(st.sampled_from(Rule), max_size=4),
    st.frozensets(st.sampled_from(EVERYTHING)),
    st.none() | st.frozensets(st.sampled_from(EVERYTHING)),
)
def test_capabilities_only_tighten_the_gate_and_deny_by_default(name, capabilities, rules, registered, limit):
    policy = load_policy(name).model_copy(update={"capabilities": capabilities})
    facts = [Fact(Effect(EffectKind.DELETE, "a", (0, 1), "act"), rule) for rule in rules]
    classification = Classification("x", tuple(fact.effect for fact in facts))
    actor = Actor(Identity("shell", "", ""), Registration("", registered), limit)
    plan = CapabilityGate(policy, lambda effect, tag: False).plan(classification, facts, actor)
    rank = ["run", "ask", "deny"].index
    assert rank(plan.decision) >= rank(decide(classification, facts, policy).decision)
    allowed = {each for each in registered if capabilities.get(each, "deny") != "deny"}
    if not set(plan.capabilities) <= (allowed if limit is None else allowed & limit):
        assert plan.decision == "deny"
    assert plan.capabilities and (plan.decision != "ask" or plan.questions())


@pytest.mark.parametrize("method", ["run", "dry_run"])
def test_without_local_read_nothing_runs_at_all(open_box, project, method):
    box = open_box(settings='version = 1\nextends = "default"\n[capabilities]\nlocal_read = "deny"')
    for command in ("touch a", "make", "echo > /tmp/a", "true"):
        refused(box, project, command, "capabilities.local_read", method)
    assert box.plan("touch a").capabilities == ("local_write",)
