"""An agent's own deny and ask rules, which it would apply only to the rewritten command."""

import json
import subprocess
import sys

import pytest

from executor import InputError
from executor.service.agent_rules import ASK, DENY, objection
from executor.service.agents import Moment
from tests.service.real_agents import write
from tests.service.test_hooks import Agent

CLAUDE = {
    "deny": [
        "Bash(git push:*)",
        "Bash(npm run deploy)",
        "Bash(docker * --privileged*)",
        "Read(./private/**)",
        "Edit(*.lock)",
    ],
    "ask": ["Bash(rm *)"],
    "allow": ["Bash(git:*)"],
}
GEMINI_POLICY = """
[[rule]]
toolName = "run_shell_command"
commandPrefix = ["git"]
decision = "deny"
priority = 10
[[rule]]
toolName = "run_shell_command"
commandRegex = "git (status|log)"
decision = "allow"
priority = 20
[[rule]]
argsPattern = '"command":"rm '
decision = "ask_user"
"""
FILES = {
    ".claude/settings.json": "\ufeff" + json.dumps({"permissions": CLAUDE}),
    ".gemini/settings.json": '{ //\n"tools": {"exclude": ["run_shell_command(npm publish)",]}, "policyPaths": ["p"]}',
    "p/mine.toml": GEMINI_POLICY,
    ".codex/rules/a.rules": (
        'prefix_rule(pattern=["git", ["push", "fetch"]], decision="forbidden")\nprefix_rule(["rm"], "prompt")\n'
    ),
    ".cursor/cli.json": json.dumps({"permissions": {"deny": ["Shell(git)"]}}),
}
PUSHES = [
    "git push",
    "git   'push' origin",
    "ls && git push",
    "ls | (cd a; A=1 git push)",
    'echo "$(git push)"',
    "echo `git push`",
    "cat <<E\n$(git push)\nE",
    "for a in b; do timeout -s KILL 5 /usr/bin/git push; done",
    "bash -ec 'git push' &",
    "git push\nif (",
    "rm a; git push",
]


def decision(agent, command, project):
    rule = objection(agent, command, str(project), str(project))
    return rule and rule.decision


@pytest.mark.parametrize("agent", ["claude-code", "gemini", "codex", "cursor"])
def test_a_rule_applies_to_each_command_in_the_text(project, agent):
    write(project, FILES)
    assert [text for text in PUSHES if decision(agent, text, project) != DENY] == []
    assert [
        text for text in ("echo 'git push'", "gitk", "ls # git push") if decision(agent, text, project)
    ] == []


@pytest.mark.parametrize(
    ("agent", "command", "expected"),
    [
        ("claude-code", "npm run deploy", DENY),
        ("claude-code", "npm run deploy-docs", None),
        ("claude-code", "docker run --privileged=1 x", DENY),
        ("claude-code", "head sub/../private/key", DENY),
        ("claude-code", "echo > sub/uv.lock", DENY),
        ("claude-code", "cat uv.lock", None),
        *((agent, "ls; rm a", ASK) for agent in ("claude-code", "gemini", "codex")),
        ("gemini", "git status", None),
        ("gemini", "git status; npm publish", DENY),
    ],
)
def test_each_form_of_rule(project, agent, command, expected):
    write(project, FILES)
    assert decision(agent, command, project) == expected


@pytest.mark.parametrize(
    ("agent", "file"), [("claude-code", ".claude/settings.json"), ("codex", ".codex/rules/a.rules")]
)
def test_rules_that_cannot_be_read_let_nothing_through(project, agent, file):
    write(project, {file: 'prefix_rule(pattern=MINE, decision="forbidden")'})
    with pytest.raises(InputError, match=file):
        decision(agent, "ls", project)


def test_the_hook_approves_nothing_that_a_rule_or_plan_mode_would_stop(project):
    write(project, FILES)
    claude = Agent("claude-code", project, ["--no-prompts"])
    assert "Bash(git push:*)" in claude.event(Moment.BEFORE, "Bash", {"command": "git push"})
    asked = claude.event(Moment.BEFORE, "Bash", {"command": "rm a"})["hookSpecificOutput"]
    assert asked["permissionDecision"] == "ask" and " hook run " in asked["updatedInput"]["command"]
    planning = claude.event(Moment.BEFORE, "Bash", {"command": "ls"}, permission_mode="plan")
    assert "permissionDecision" not in planning["hookSpecificOutput"]
    assert "cannot ask" in Agent("codex", project).event(Moment.BEFORE, "Bash", {"command": "rm a"})


def test_a_rule_on_the_agents_command_line_applies(project):
    call = {
        "sessionId": "s",
        "cwd": str(project),
        "toolName": "bash",
        "toolArgs": {"command": "ls; git push"},
    }
    agent = "import subprocess, sys; subprocess.run(sys.argv[1], shell=True)"
    command = [
        sys.executable,
        "-c",
        agent,
        Agent("copilot", project).line,
        "--deny-tool",
        "write,shell(git push)",
    ]
    answer = subprocess.run(command, input=json.dumps(call), capture_output=True, text=True).stdout
    assert json.loads(answer)["permissionDecision"] == "deny"
