import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from executor import classify_shell
from executor.classify.shell.check import check_rules, describe
from executor.model.errors import PolicyError


@pytest.fixture
def rules(tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUTOR_HOME", str(tmp_path))
    (tmp_path / "rules").mkdir()
    return tmp_path / "rules"


def changes(command):
    return {describe(effect) for effect in classify_shell(command).effects if effect.kind != "read"}


def executor(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "executor", *arguments], capture_output=True, text=True, **options
    )


def test_the_rule_in_the_manual_works_as_saved_on_windows(rules):
    manual = (Path(__file__).parents[3] / "docs/rules.md").read_text()
    assert changes("shipit status") == {"unknown"}
    rule = re.search(r"```toml\n(.*?)```", manual, re.S)[1]
    (rules / "shipit.TOML").write_text(rule, encoding="utf-8-sig", newline="\r\n")
    assert check_rules([str(rules / "shipit.TOML")]) == (1, 1, [])
    assert changes("shipit list-all --server=localhost:80") == {"fetch localhost"}
    assert changes("shipit release -n --log l") == {"fetch ?", "overwrite l"}
    assert changes("shipit release -n --dry-run=false") == {"send ?"}
    assert changes("shipit frobnicate") == changes("shipit status --new") - {"fetch ?"} == {"unknown"}


def test_a_rule_extends_the_shipped_one_and_an_edit_counts_at_once(rules):
    (rules / "git.toml").write_text('[commands]\nst = { like = "git status" }')
    assert changes("git st -s; git push") == {"send ?"}
    (rules / "git.toml").write_text('commands.status = "unknown"\ncommands.push.switches = ["--ours"]')
    assert changes("git status") == {"unknown"}
    assert changes("git diff; git ls-files; git push --ours -f") == {"send ?"}


def test_verbs_behind_groups_and_commands_in_containers(rules):
    (rules / "cloud.toml").write_text(
        'groups = 2\n[commands]\n"list|get-*" = "fetch"\n'
        'exec = { operands = ["text", "command"], runs_on = "container" }'
    )
    assert changes("cloud a b get-x name") == {"fetch ?"}
    assert changes("cloud a b c list") == changes("cloud a b") == changes("cloud $x list") == {"unknown"}
    assert changes("cloud exec box rm -rf .") == {"delete ?"}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ('swiches = ["-a"]', "swiches: .* Did you mean 'switches'"),
        (
            '[commands.a.commands]\nb = "remove x"',
            "commands.a.commands.b.effects: 'remove' is not a kind of effect",
        ),
        ('flags."-o" = "overwite"', "flags.\"-o\": .* Did you mean 'overwrite'"),
        ('operands = ["read*", "delete+"]', "operands: only one role"),
        ('operands = "read"', "operands: write a list"),
        ("switches = [1]", "switches: write a string"),
        ('switches = ["v"]', "switches: 'v' is not a flag's name"),
        ("other_flags = true", "other_flags: .* Use one of: harmless, unknown"),
        ('like = "mine"', "like: 'mine' is like itself"),
        ('like = "git nope"', "like: git has no subcommand 'nope'"),
        ('commands.a.like = "mine"', "nested without end"),
        ("effects = ", "is not valid TOML"),
    ],
)
def test_a_broken_rule_stops_every_classification_and_names_file_key_and_fix(rules, rule, message):
    (rules / "mine.toml").write_text(rule)
    with pytest.raises(PolicyError, match=rf"mine\.toml: .*{message}"):
        classify_shell("ls")


def test_check_reports_a_wrong_example_and_a_missing_file(rules):
    (rules / "mine.toml").write_text('effects = "send"\nexamples = [{ run = "mine", gives = [] }]')
    done = executor("rules", "check", "--json", str(rules / "mine.toml"), "absent.toml")
    wrong, missing = json.loads(done.stdout)["problems"]
    assert done.returncode == 1
    assert "'mine' gives ['send ?'], not []" in wrong and "absent.toml: cannot be read" in missing


def test_classify_shows_each_effect_under_its_span_and_no_escape_reaches_the_terminal():
    assert executor("classify", "git push --force origin main").stdout.splitlines() == [
        "irreversible, external",
        "",
        "  git push --force origin main",
        "           ^^^^^^^ irreversible: would overwrite branch main on origin",
    ]
    assert "\x1b" not in executor("classify", "rm \x1b[2Jx").stdout


def test_classify_gives_the_same_json_for_an_argument_and_for_input():
    by_argument = json.loads(executor("classify", "--json", "rm é").stdout)
    assert by_argument == json.loads(executor("classify", "-", "--json", input="\ufeffrm é").stdout)
    assert by_argument["effects"][0]["target"] == "é"


def test_classify_takes_python_and_tools(tmp_path):
    assert "would delete x" in executor("classify", "--python", "import os; os.system('rm x')").stdout
    schema = {"type": "object", "properties": {"command": {"type": "string"}}}
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "bash", "input_schema": schema}]))
    assert (
        "universal executor: 1\n  bash"
        in executor("classify", "--tools", str(tmp_path / "tools.json")).stdout
    )


def test_classify_reports_a_broken_rule(rules):
    (rules / "mine.toml").write_text("nonsense = 1")
    done = executor("classify", "ls")
    assert (done.returncode, done.stdout) == (125, "") and "mine.toml: nonsense" in done.stderr


def test_classify_imports_nothing_heavy():
    code = "import sys; from executor.cli import main; main(); print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code, "classify", "git status | sed 1d"], text=True
    )
    assert {"click", "pydantic", "dataclasses", "executor.classify.python", "docker"}.isdisjoint(
        loaded.split()
    )
