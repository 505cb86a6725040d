"""The gate, seen from the target's side: what is held or denied did not run."""

import pytest

import executor
from executor.integrations.terminal import InvalidRequestException, Terminal
from tests.support import ok, repository, snapshot, told, write

# Command -> decisions under default, networked, strict and read-only.
TABLE = {
    "cat a": "run run run run",
    "mkdir d": "run run run deny",
    "echo x > new": "run run run deny",
    "echo x > a": "run run ask deny",
    "rm -rf src": "run run ask deny",
    "make": "run run ask run",
    "rm -rf .": "ask ask ask deny",
    "rm -rf *": "ask ask ask deny",
    "cd src && rm -rf ../.git": "ask ask ask deny",
    "rm -rf ../proj*": "ask ask ask deny",
    "rm -rf src/* *.o": "run run ask deny",
    "echo x > /etc/hosts": "run run run run",
    "rm -rf /tmp/x ~/y": "run run run run",
    "curl https://api.example.com": "run run run run",
    "git push": "deny ask ask deny",
    "sudo ls": "deny deny deny deny",
    "ls; rm a; git push": "deny ask ask deny",
}


@pytest.mark.parametrize(
    ("column", "policy"), list(enumerate(["default", "networked", "strict", "read-only"]))
)
def test_the_shipped_policies_follow_the_table(open_box, project, column, policy):
    repository(project, {"a": "1", "src/b": "2"})
    before = snapshot(project)
    box = open_box(policy=policy)
    assert {command: box.plan(command).decision for command in TABLE} == {
        command: row.split()[column] for command, row in TABLE.items()
    }
    assert snapshot(project) == before


def test_held_and_denied_commands_do_not_run_in_any_part(open_box, project):
    (project / "a").touch()
    box = open_box(policy="strict")
    for tail, outcome in (("rm a", "held"), ("make", "held"), ("sudo true", "denied")):
        result = box.run(f"ran=yes; mkdir made /tmp/made; {tail}")
        assert (result.outcome, result.exit_code, result.verified, result.contained) == (
            outcome,
            None,
            False,
            False,
        )
        assert result.reason.startswith(f"{outcome}: this would")
        assert "^" in result.reason
        assert "Nothing ran." in result.reason
        assert ok(box, 'echo "[$ran]"; ls . /tmp') == "[]\n.:\na\n\n/tmp:\n"


def test_only_true_approves_and_a_denial_is_never_asked(open_box, project):
    (project / "a").write_text("1\n")
    answers, asked = [False, "yes", None, True], []

    def approver(request):
        asked.append((request.text, request.plan.undoable, request.dry_run().diff))
        assert (project / "a").exists()
        return answers.pop(0)

    box = open_box(policy="strict", approver=approver)
    assert box.run("sudo rm a").outcome == "denied"
    assert [box.run("rm a").outcome for _ in range(4)] == ["denied", "denied", "denied", "completed"]
    assert [(text, undoable, "-1\n" in diff) for text, undoable, diff in asked] == [("rm a", True, True)] * 4
    assert not (project / "a").exists()
    with pytest.raises(AssertionError):
        box.run("touch b; rm -f a")
    assert not (project / "b").exists()


def test_an_approval_does_not_cover_what_changed_while_waiting(open_box, project):
    write(project, {"a": "1", "job.sh": "rm a\n"})

    def approver(request):
        (project / "job.sh").write_text("rm a; sudo true\n")
        return True

    assert open_box(policy="strict", approver=approver).run("bash job.sh").outcome == "denied"
    assert (project / "a").exists()


def test_the_plan_knows_what_earlier_commands_left(box, project):
    (project / "sub").mkdir()
    ok(box, "tidy() { rm -rf .; }; alias up='git push'; target=..; cd sub")
    assert [box.plan(command).decision for command in ("tidy", "up", 'rm -r "$target"')] == [
        "run",
        "deny",
        "ask",
    ]
    assert box.plan("ls").classification.reversibility == "read_only"
    ok(box, "printf '\\177ELF\\0' > ls; chmod +x ls; PATH=$PWD:$PATH")
    assert box.plan("ls").classification.reversibility == "unknown"


def test_a_read_of_the_network_runs_isolated_and_says_why_it_failed(box):
    # The `false` keeps even the sandbox from looking the name up.
    result = box.run("false && curl -sS https://files.example.com/a")
    assert result.contained
    assert "no network, so this could not reach files.example.com" in told(result)


def test_a_policy_in_the_workspace_must_be_trusted_first(open_box, project):
    (project / "rules.toml").write_text('[gate]\nprivilege = "run"')
    with pytest.raises(executor.PolicyError, match="executor policy trust"):
        open_box(policy=project / "rules.toml")


def test_terminal_execute(box, project):
    terminal = Terminal(box, timeout=1)
    assert terminal.execute("echo a; echo b >&2; echo c; exit 3") == {"output": "a\nb\nc\n", "exit_code": 3}
    refusal = terminal.execute("git push --force")
    assert refusal["exit_code"] == 126
    assert "ask the user" in refusal["output"]
    timeout = terminal.execute("printf partial; sleep 30")
    assert (timeout["exit_code"], timeout["output"][:29]) == (124, "partial\n[executor] timed out ")
    for malformed in ("", "  ", None, 5, "touch made\necho 'open", "touch made\nfi", "a\0b"):
        with pytest.raises(InvalidRequestException):
            terminal.execute(malformed)
    assert not (project / "made").exists()
    assert [field["name"] for field in Terminal.schema["returns"]] == ["output", "exit_code"]
