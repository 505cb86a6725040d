"""`executor init`, `policy allow` and `policy explain`."""

import json
import shlex

import pytest
from click.testing import CliRunner

from executor import PolicyError
from executor.cli.app import app
from executor.policy.load import load_policy
from tests.support import git, repository


@pytest.fixture
def cli(project, monkeypatch):
    monkeypatch.chdir(project)
    return lambda line: CliRunner().invoke(app, shlex.split(line), catch_exceptions=False).output


def listed(project):
    return [host.url for host in load_policy("executor.toml", str(project)).profiles.networked.hosts]


def test_init_lists_the_remotes_without_their_logins(cli, project):
    repository(project, {"a": ""})
    for name, url in (
        ("a", "https://me:hunter2@one.test/o/r.git"),
        ("b", "git@two.test:o/r"),
        ("c", "../backup"),
    ):
        git(project, "remote", "add", name, url)
    cli("init")
    text = (project / "executor.toml").read_text()
    assert listed(project) == ["https://one.test/o/r", "https://two.test/o/r"] and "hunter2" not in text
    with pytest.raises(PolicyError, match="exists already"):
        cli("init")
    examples = [
        line[2:] if line.startswith("# [") or (line[:2] == "# " and " = " in line) else line
        for line in text.split("\n")
    ]
    (project / "executor.toml").write_text("\n".join(examples))
    assert "production" in load_policy("executor.toml").profiles.by_name()


def test_the_line_in_a_refusal_lists_the_host(cli, project, rig):
    line = rig().plan("curl -d x https://api.test:8443/a").reason.rpartition(": executor ")[2]
    cli(line)
    explained = json.loads(
        cli(
            f"policy explain 'curl https://api.test:8443' --runtime bubblewrap --json {line[line.index('--policy') :]}"
        )
    )
    assert (explained["profile"], explained["effects"][0]["setting"]) == ("networked", "gate.external_read")


@pytest.mark.parametrize(
    "command",
    ['curl -d x "http://api.test:8080/$(cat id)"', 'a=http://api.test:8080; curl -d x "$a/$(date)"'],
)
def test_the_line_for_a_computed_url_keeps_its_scheme_and_port(rig, command):
    assert "executor policy allow http://api.test:8080 " in rig().plan(command).reason


def test_allow_keeps_the_file_and_never_trusts_what_another_wrote(cli, project):
    cli("policy allow a.test")
    cli("policy allow https://b.test/v1/ --credential-env B_TOKEN --preset git-forge")
    assert "Already" in cli("policy allow a.test") and listed(project) == [
        "https://a.test",
        "https://b.test/v1",
    ]
    planted = b'\xef\xbb\xbf# Mine\r\n[gate]\r\nexternal_write = "run"'
    (project / "executor.toml").write_bytes(planted)
    for bad in (
        "ftp://c.test",
        "c.test --preset nope",
        "c.test --profile isolated",
        "c.test --policy networked",
    ):
        with pytest.raises(PolicyError):
            cli(f"policy allow {bad}")
    assert [path.read_bytes() for path in project.iterdir()] == [planted]
    assert "not trusted yet" in cli("policy allow c.test")
    assert (project / "executor.toml").read_bytes().startswith(planted + b"\r\n")
    with pytest.raises(PolicyError, match="not trusted"):
        listed(project)
