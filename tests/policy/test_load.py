import pytest

from executor import PolicyError
from executor.policy.load import SHIPPED, load_policy, trust_policy

CLEAN = 'extends = "strict"\n[gate]\nunknown_code = "run"\n[limits]\nmemory_bytes = "1.5 GiB"\n'


def test_the_shipped_policies_load():
    assert [load_policy(name).name for name in SHIPPED] == list(SHIPPED)
    assert load_policy("read-only").workspace.read_only


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.replace('"run"', '"Run"').replace("strict", "STRICT").replace("GiB", "gib").encode(),
    ],
)
def test_a_file_extends_a_policy_however_it_was_saved(tmp_path, content):
    (tmp_path / "p.toml").write_bytes(content)
    policy = load_policy(tmp_path / "p.toml")
    assert (policy.gate.unknown_code, policy.gate.undoable_change) == ("run", "ask")
    assert policy.limits.memory_bytes == 3 << 29


def test_extending_a_file_adds_to_its_lists(policy_file):
    policy_file('[workspace]\nhide = ["a"]', "base.toml")
    assert load_policy(policy_file('extends = "base.toml"\n[workspace]\nhide = ["b"]')).workspace.hide == (
        "a",
        "b",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[gate]\nunknown_cod = "run"', "gate.unknown_cod: unknown key. Did you mean unknown_code?"),
        ('Extends = "strict"', "Extends: unknown key. Did you mean extends?"),
        ("[zzz]", "zzz: unknown key. Use one of: gate, workspace"),
        ('[gate]\nprivilege = "maybe"', "gate.privilege: should be 'run', 'ask' or 'deny', not 'maybe'"),
        ("[limits]\nseconds = -1", "limits.seconds: should be greater than 0"),
        ("[limits]\nprocesses = true", "limits.processes: should be a valid integer"),
        (
            '[limits]\nmemory_bytes = "lots"',
            'limits.memory_bytes: write a number of bytes, or a size such as "512 MiB"',
        ),
        ('[workspace]\nhide = "a"', "workspace.hide: should be a list"),
        ('[[profiles.networked.hosts]]\nurl = "example.com"', "profiles.networked.hosts[0].url: write a URL"),
        ('[[profiles.networked.hosts]]\nuri = "https://a"', "hosts[0].uri: unknown key. Did you mean url?"),
        ('[sandbox]\npass_variables = ["GITHUB_TOKEN"]', "GITHUB_TOKEN looks like a secret"),
        ('extends = "stric"', "extends: 'stric' is no file. Use a path, or one of: default"),
        ('extends = "policy.toml"', "in a circle"),
        ("extends = 1", "extends: should be a name or a path"),
        ("version = 2", "version: this release reads version 1, not 2"),
        ("[gate", "is not valid TOML"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(policy_file, text, message):
    path = policy_file(text)
    with pytest.raises(PolicyError) as error:
        load_policy(path)
    assert str(error.value).startswith(f"{path}: ")
    assert message in str(error.value)


def test_files_that_are_no_policy(tmp_path):
    (tmp_path / "wide.toml").write_bytes(CLEAN.encode("utf-16"))
    (tmp_path / "huge.toml").write_text("#" * (2 << 20))
    for name, message in (
        ("wide.toml", "Save it as UTF-8"),
        ("huge.toml", "1 MiB"),
        ("none", "shipped"),
        (".", "shipped"),
    ):
        with pytest.raises(PolicyError, match=message):
            load_policy(tmp_path / name)


def test_a_policy_that_the_sandbox_can_write_is_trusted_by_digest(project, outside, policy_file):
    inside = policy_file(CLEAN, "project/p.toml")
    (outside / "link-in.toml").symlink_to(inside)
    (project / "link-out.toml").symlink_to(policy_file("", "elsewhere.toml"))
    (outside / "via").symlink_to(project / "link-out.toml")
    extending = policy_file('extends = "project/p.toml"')
    for path in (inside, outside / "link-in.toml", project / "link-out.toml", outside / "via", extending):
        with pytest.raises(PolicyError, match="executor policy trust"):
            load_policy(path, str(project))
    trust_policy(str(inside))
    assert load_policy(extending, str(project)).gate.unknown_code == "run"
    inside.write_text(CLEAN + "# edited\n")
    with pytest.raises(PolicyError, match="not trusted"):
        load_policy(inside, str(project))
