"""The hooks, driven as the agents drive them: the installed line gets the call, and a shell runs its answer."""

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from executor import Approvals, ExecutorError
from executor.cli.hook import hook_command
from executor.service import installer
from executor.service.agents import AGENTS, Moment, quote
from tests.service.helper import BUBBLEWRAP
from tests.support import eventually, marker, sleepers
from tests.workspace.journal.harness import shell


@pytest.fixture(scope="module")
def workspace(ground):
    folder = ground / "projects/it's a $project"
    (folder / "sub").mkdir(parents=True)
    return folder


class Agent:
    def __init__(self, name, workspace, options=()):
        self._contract, self._workspace = AGENTS[name], workspace
        self.line = installer.hook_line(name, [*BUBBLEWRAP, *options])

    def hook(self, text):
        variables = {**os.environ, self._contract.project_variable: str(self._workspace)}
        return subprocess.run(
            ["sh", "-c", self.line],
            input=text,
            env=variables,
            cwd=self._workspace,
            capture_output=True,
            text=True,
        )

    def event(self, moment, tool=None, arguments=None, **more):
        """The hook's answer, or the text with which it blocked the call."""
        call = {
            "session_id": "one",
            "cwd": str(self._workspace),
            "hook_event_name": self._contract.events[moment],
        }
        done = self.hook(json.dumps({**call, "tool_name": tool, "tool_input": arguments, **more}))
        assert done.returncode in (0, 2), done
        return done.stderr if done.returncode else json.loads(done.stdout)

    def call(self, command, call=None, **arguments):
        base = {"session_id": "one", "cwd": str(self._workspace), "tool_name": self._contract.tools[0]}
        return self.hook(
            json.dumps({**base, "tool_input": {"command": command, **arguments}, **(call or {})})
        )

    def start(self, command, call=None, **arguments):
        answer = json.loads(self.call(command, call, **arguments).stdout)["hookSpecificOutput"]
        line = (answer.get("updatedInput") or answer["tool_input"])["command"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(["bash", "-c", f"exec {line}"], cwd=self._workspace, text=True, **pipes)

    def run(self, command, call=None, **arguments):
        process = self.start(command, call, **arguments)
        return subprocess.CompletedProcess(command, None, *process.communicate()), process.returncode

    def output(self, command, call=None, **arguments):
        result, status = self.run(command, call, **arguments)
        assert status == 0, result
        return result.stdout


@pytest.fixture
def claude(workspace):
    return Agent("claude-code", workspace)


@settings(max_examples=30)
@given(
    st.lists(st.text("'\"\\$`!\n\r ;&|()#*~=-./aé") | st.text(st.characters(codec="utf-8", min_codepoint=1)))
)
def test_a_shell_reads_each_quoted_word_back(words):
    line = " ".join(map(quote, ["printf", r"%s\0", "start", *words]))
    printed = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout
    assert printed.decode().split("\0")[1:-1] == words


def test_with_no_service_up_the_command_still_runs_only_in_the_sandbox(claude, ground, workspace):
    # Python must not import these from the agent's folder.
    for module in ("executor.py", "json.py"):
        (workspace / module).write_text(f"open({str(ground / 'on-host')!r}, 'w')")
    claude.run(f"echo 'a'\\''b' \"$(touch {ground}/on-host)\" > inside; touch {ground}/on-host # '")
    assert (workspace / "inside").read_text() == "a'b \n"
    assert not (ground / "on-host").exists()
    for module in ("executor.py", "json.py"):
        (workspace / module).unlink()


def test_claude_code_keeps_its_folder_and_a_subagent_does_not_move_it(claude, workspace):
    claude.output("cd sub")
    assert claude.output("pwd; cd /tmp", {"agent_id": "helper"}) == f"{workspace}\n"
    assert claude.output("pwd; cd ..") == f"{workspace}/sub\n"
    assert claude.output("pwd", {"cwd": str(workspace / "sub")}) == f"{workspace}/sub\n"
    assert claude.run("sleep 9", timeout=50)[1] == 124
    assert claude.output("echo patient", timeout=10**9) == "patient\n"


def test_gemini_starts_each_command_afresh_in_its_folder(workspace):
    gemini = Agent("gemini", workspace)
    assert gemini.output("X=1; cat <<E\n$PWD\nE", dir_path="sub") == f"{workspace}/sub\n"
    assert gemini.output("echo $PWD$X # comment") == f"{workspace}\n"
    assert gemini.run("touch misplaced", dir_path="absent")[1] == 1
    assert not (workspace / "misplaced").exists()


def test_a_background_command_lets_others_run_and_keeps_its_status(claude):
    waiting = claude.start(
        "echo up; until [ -e /tmp/go ]; do sleep 0.02; done; exit 4", run_in_background=True
    )
    assert waiting.stdout.readline() == "up\n"
    claude.output("touch /tmp/go")
    waiting.communicate()
    assert waiting.returncode == 4
    assert claude.run("exit 5", run_in_background=True)[1] == 5

    duration = marker()
    with claude.start(f"sleep {duration} | cat", {"tool_name": "Monitor"}) as monitor:
        eventually(lambda: sleepers(duration))
        monitor.kill()
    eventually(lambda: not sleepers(duration))


def test_the_agent_cannot_approve_its_own_command(claude, workspace):
    (workspace / ".git").mkdir()
    held, status = claude.run("rm -rf .git")
    assert (status, "Only the user" in held.stderr) == (75, True)
    (ticket,) = Approvals().pending()
    assert claude.run(f"{sys.executable} -m executor approve {ticket.id}")[1] != 0
    assert Approvals().pending() == [ticket]


def test_the_answer_keeps_the_other_arguments_and_allows_only_if_told_to(claude, workspace):
    answer = json.loads(claude.call("ls", description="List", timeout=5000).stdout)["hookSpecificOutput"]
    assert answer.keys() == {"hookEventName", "updatedInput"}
    assert (answer["updatedInput"]["description"], answer["updatedInput"]["timeout"]) == ("List", 5000)
    trusting = Agent("claude-code", workspace, ["--no-prompts"])
    assert json.loads(trusting.call("ls").stdout)["hookSpecificOutput"]["permissionDecision"] == "allow"


def test_a_hook_that_fails_blocks(claude, ground, workspace):
    failures = [
        claude.hook("not JSON"),
        claude.hook("[]"),
        claude.call(None),
        claude.call("a\0b"),
        claude.call("x" * 200_000),
        claude.call("ls", timeout="soon"),
        claude.call("ls", {"tool_name": "PowerShell"}),
        claude.call("ls", {"cwd": str(ground)}),
        Agent("gemini", workspace).call("ls", dir_path=".."),
        Agent("gemini", workspace, ["--nonesuch"]).call("ls"),
    ]
    claude.line = claude.line.replace(sys.executable, str(ground / "uninstalled"))
    for failure in [*failures, claude.call("ls")]:
        assert (failure.returncode, failure.stdout) == (2, "")
        assert "Nothing ran" in failure.stderr


def hook(*words):
    return CliRunner().invoke(hook_command, words, catch_exceptions=False)


@pytest.mark.parametrize(
    ("words", "file"),
    [
        (["claude-code"], ".claude/settings.local.json"),
        (["gemini"], ".gemini/settings.json"),
        (["codex"], ".codex/hooks.json"),
        (["copilot"], ".github/copilot/settings.local.json"),
        (["cursor"], ".cursor/hooks.json"),
        (["claude-code", "--user"], "../../home/.claude/settings.json"),
        (["gemini", "--user"], "../../home/.gemini/settings.json"),
    ],
)
def test_installing_and_uninstalling_keep_all_other_settings(project, monkeypatch, words, file):
    monkeypatch.chdir(project)
    event, path = AGENTS[words[0]].event, project / file
    theirs = {"matcher": "Edit", "hooks": [{"type": "command", "command": "lint"}]}
    original = {"version": 1, "theme": "café", "hooks": {event: [theirs], "Stop": []}}
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(original, indent=1), encoding="utf-8-sig", newline="\r\n")
    path.chmod(0o640)

    hook("install", *words)
    hook("install", *words, "--policy", "STRICT")
    first, ours = json.loads(path.read_text())["hooks"][event]
    assert first == theirs
    assert (
        ours == installer.hook_entries(words[0], installer.hook_line(words[0], ["--policy", "strict"]))[event]
    )
    hook("uninstall", *words)
    assert (json.loads(path.read_text()), path.stat().st_mode & 0o777) == (original, 0o640)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{ // mine\n}", "--print"), ('{"hooks": []}', "an object"), ('{"disableAllHooks": true}', "hooks off")],
)
def test_settings_that_cannot_take_the_hook_stay_as_they_are(project, content, cause):
    (project / "settings.json").write_text(content)
    with pytest.raises(ExecutorError, match=cause):
        installer.set_hook("claude-code", str(project / "settings.json"), "line")
    assert (project / "settings.json").read_text() == content


@pytest.mark.parametrize("agent", AGENTS)
def test_installing_leaves_git_nothing_to_commit(project, monkeypatch, agent):
    shell(project, "git init -q; mkdir 'a [b]'; git commit -qm x --allow-empty")
    monkeypatch.chdir(folder := project / "a [b]")
    hook("install", agent)
    assert "executor hook" in (folder / AGENTS[agent].project_file).read_text()
    assert shell(project, "git status --porcelain") == ""
    hook("uninstall", agent)
    assert shell(project, "git status --porcelain --ignored; cat .git/info/exclude") == ""


def test_committed_settings_are_left_alone(project, monkeypatch):
    shell(project, "git init -q; mkdir .gemini; echo {} > .gemini/settings.json; git add .; git commit -qm x")
    shell(project, "git worktree add -q linked; cd linked; git update-index --split-index")
    for folder in (project, project / "linked"):
        monkeypatch.chdir(folder)
        with pytest.raises(ExecutorError, match="--user"):
            hook("install", "gemini")
        assert (folder / ".gemini/settings.json").read_text() == "{}\n"


def test_codex_copilot_and_cursor_get_a_rewrite_in_their_own_form(workspace):
    def output(line):
        return subprocess.run(["bash", "-c", line], capture_output=True, text=True).stdout

    arguments, sub = {"command": "hostname; pwd"}, str(workspace / "sub")
    codex = Agent("codex", workspace).event(Moment.BEFORE, "Bash", arguments, cwd=sub)["hookSpecificOutput"]
    assert codex["permissionDecision"] == "allow"
    call = {"sessionId": "one", "cwd": sub, "toolName": "bash", "toolArgs": json.dumps(arguments)}
    copilot = json.loads(Agent("copilot", workspace).hook(json.dumps(call)).stdout)
    cursor = Agent("cursor", workspace).event(Moment.BEFORE, "Shell", {**arguments, "working_directory": sub})
    twice = Agent("claude-code", workspace).event(Moment.BEFORE, "Bash", cursor["updated_input"])
    for rewritten in (
        codex["updatedInput"],
        copilot["modifiedArgs"],
        cursor["updated_input"],
        twice["hookSpecificOutput"]["updatedInput"],
    ):
        assert output(rewritten["command"]) == f"sandbox\n{sub}\n"
    assert json.loads(Agent("copilot", workspace).hook("[]").stdout)["permissionDecision"] == "deny"
    assert json.loads(Agent("cursor", workspace).hook("[]").stdout)["permission"] == "deny"
