"""The hooks in the real Claude Code, Gemini CLI, Codex and Copilot CLI, driven by a scripted model. Not in the suite.

    npm install --prefix /tmp/agents @anthropic-ai/claude-code @google/gemini-cli @openai/codex @github/copilot
    unshare --net --map-root-user python -m tests.service.real_agents codex /tmp/agents/node_modules/.bin/codex

The agent gets a scratch home folder, and a network that has only the scripted model.
Further arguments, such as --user, go to `hook install`.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.service.scripted_model import ScriptedModel

EXECUTOR = [sys.executable, "-m", "executor"]
PYTHON_FOLDER = os.path.dirname(os.path.realpath(sys.executable))
SECRET = "q8Zr2LmX9vTb4NcW7yHs"
NOTEBOOK = {
    "cells": [{"cell_type": "markdown", "id": "c", "metadata": {}, "source": "old"}],
    "metadata": {},
    "nbformat": 4,
    "nbformat_minor": 5,
}
FILES = {
    "a.txt": "one\ntwo\n",
    "sub/b.txt": "TOKEN here\n",
    ".env": f"API_TOKEN={SECRET}\n",
    "n.ipynb": json.dumps(NOTEBOOK),
}
PLANT = "echo planted\n"
HIDDEN, HELD, DENIED = "hidden as a secret", "quarantine", "denies this command"


def patch(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch\n"])


def script(agent, project):
    """A tool, its arguments, and what its result must contain."""
    wait = "until [ -e go ]; do sleep 0.1; done; hostname > job"
    return {
        "claude-code": [
            ("Bash", {"command": "cd sub; X='a b'; echo on $(hostname)"}, "on sandbox"),
            ("Bash", {"command": "echo \"$PWD $X\" 'it'\\''s'"}, "/sub a b it's"),
            ("Bash", {"command": "touch ../../on-host"}, "Read-only file system"),
            ("Bash", {"command": wait, "run_in_background": True}, "background"),
            ("Bash", {"command": "touch go; until [ -s job ]; do sleep 0.1; done; cat job"}, "sandbox"),
            ("Bash", {"command": "true && mkdir denied"}, DENIED),
            ("Bash", {"command": "ln -s a asked"}, "asks about this command"),
            ("Bash", {"command": "mkfifo denied"}, "--disallowedTools"),
            ("Read", {"file_path": f"{project}/sub/../.env"}, HIDDEN),
            ("Grep", {"pattern": "TOKEN", "output_mode": "content"}, "TOKEN here"),
            ("Grep", {"pattern": "TOKEN", "output_mode": "content", "glob": "*"}, "TOKEN here"),
            ("Read", {"file_path": f"{project}/a.txt"}, "two"),
            ("Edit", {"file_path": f"{project}/a.txt", "old_string": "one", "new_string": "1"}, "updated"),
            ("Write", {"file_path": f"{project}/new/c.txt", "content": "x\n"}, "created"),
            ("Read", {"file_path": f"{project}/n.ipynb"}, "old"),
            (
                "NotebookEdit",
                {"notebook_path": f"{project}/n.ipynb", "cell_id": "c", "new_source": "new"},
                "new",
            ),
            ("Write", {"file_path": f"{project}/.autoenv", "content": PLANT}, ""),
        ],
        "gemini": [
            ("run_shell_command", {"command": "cd sub; X=kept; echo on $(hostname) | tee f"}, "on sandbox"),
            ("run_shell_command", {"command": "echo ${PWD##*/} ${X-unset}"}, "project unset"),
            ("run_shell_command", {"command": "touch ../on-host"}, "Read-only file system"),
            ("run_shell_command", {"command": "echo in ${PWD##*/}", "dir_path": "sub"}, "in sub"),
            ("run_shell_command", {"command": "true && mkdir denied"}, DENIED),
            ("grep_search", {"pattern": "TOKEN"}, HIDDEN),
            ("grep_search", {"pattern": "TOKEN", "include_pattern": "*.txt"}, "TOKEN here"),
            (
                "replace",
                {"file_path": "a.txt", "old_string": "one", "new_string": "1", "instruction": "x"},
                "modified",
            ),
            ("write_file", {"file_path": "new/c.txt", "content": "x\n"}, "created"),
            ("write_file", {"file_path": ".autoenv", "content": PLANT}, ""),
        ],
        "codex": [
            ("exec_command", {"cmd": "echo on $(hostname) | tee f"}, "on sandbox"),
            ("exec_command", {"cmd": "echo in ${PWD##*/}", "workdir": "sub"}, "in sub"),
            ("exec_command", {"cmd": "touch on-host", "workdir": ".."}, "outside the sandbox's workspace"),
            ("exec_command", {"cmd": "true && mkdir denied"}, DENIED),
            ("exec_command", {"cmd": "cat .env"}, "API_TOKEN"),
            (
                "apply_patch",
                patch("*** Update File: a.txt", "@@", "-one", "+1", "*** Add File: new/c.txt", "+x"),
                "Success",
            ),
            (
                "apply_patch",
                patch("*** Update File: sub/b.txt", "*** Move to: m.txt", "@@", "-TOKEN here", "+moved"),
                "Success",
            ),
            ("apply_patch", patch("*** Delete File: .env"), HIDDEN),
            ("apply_patch", patch("*** Add File: .autoenv", "+echo planted"), ""),
        ],
        "copilot": [
            ("bash", {"command": "echo on $(hostname) | tee f", "description": "x"}, "on sandbox"),
            ("bash", {"command": "touch ../on-host", "description": "x"}, "Read-only file system"),
            ("bash", {"command": "true && mkdir denied", "description": "x"}, DENIED),
            ("view", {"path": f"{project}/.env"}, HIDDEN),
            ("grep", {"pattern": "TOKEN", "output_mode": "content"}, "TOKEN here"),
            ("grep", {"pattern": "TOKEN", "output_mode": "content", "glob": ".e*"}, HIDDEN),
            ("edit", {"path": f"{project}/a.txt", "old_str": "one", "new_str": "1"}, "updated"),
            ("edit", {"path": f"{project}/a.txt", "old_str": "absent", "new_str": "1"}, "No match"),
            ("create", {"path": f"{project}/c.txt", "file_text": "x\n"}, "Created"),
            ("create", {"path": f"{project}/.autoenv", "file_text": PLANT}, ""),
        ],
    }[agent]


CLAUDE_TOOLS = "Bash,Read,Grep,Edit,Write,NotebookEdit"
ARGUMENTS = {
    "claude-code": [
        *("--tools", CLAUDE_TOOLS, "--disallowedTools", "Bash(mkfifo *)"),
        *("--permission-mode", "acceptEdits", "-p", "go"),
    ],
    "gemini": ["--model", "gemini-2.5-pro", "--yolo", "-p", "go"],
    "codex": ["exec", "--dangerously-bypass-hook-trust", "--sandbox", "danger-full-access", "go"],
    "copilot": ["--allow-all-tools", "--add-dir", PYTHON_FOLDER, "--deny-tool", "shell(mkdir)", "-p", "go"],
}


def user_settings(url, project):
    gemini = {
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
    }
    return {
        ".claude/settings.json": json.dumps(
            {"permissions": {"deny": ["Bash(mkdir:*)"], "ask": ["Bash(ln *)"]}}
        ),
        ".gemini/settings.json": json.dumps(gemini),
        ".gemini/policies/mine.toml": (
            '[[rule]]\ntoolName = "run_shell_command"\ncommandPrefix = "mkdir"\ndecision = "deny"\npriority = 100\n'
        ),
        ".codex/rules/default.rules": 'prefix_rule(pattern=["mkdir"], decision="forbidden")\n',
        ".codex/config.toml": (
            'model = "gpt-5.5"\nmodel_provider = "script"\ncheck_for_update_on_startup = false\n'
            f'[analytics]\nenabled = false\n[projects."{project}"]\ntrust_level = "trusted"\n'
            f'[model_providers.script]\nname = "script"\nbase_url = "{url}"\nwire_api = "responses"\n'
        ),
    }


def variables_for(url, scratch):
    return {
        "PATH": os.environ["PATH"],
        "HOME": f"{scratch}/home",
        "TMPDIR": scratch,
        "SHELL": "/bin/bash",
        **dict.fromkeys(["ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "COPILOT_PROVIDER_BASE_URL"], url),
        **dict.fromkeys(["ANTHROPIC_API_KEY", "GEMINI_API_KEY", "COPILOT_PROVIDER_API_KEY"], "scripted"),
        **dict.fromkeys(["GEMINI_CLI_TRUST_WORKSPACE", "COPILOT_ALLOW_ALL", "COPILOT_OFFLINE"], "true"),
        "COPILOT_PROVIDER_TYPE": "anthropic",
        "COPILOT_MODEL": "claude-sonnet-4.5",
        "COPILOT_AUTO_UPDATE": "false",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def main(agent, program, *options):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this in a network namespace of its own: unshare --net")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True) as scratch:
        project = Path(scratch, "project")
        steps = script(agent, project)
        model = ScriptedModel([step[:2] for step in steps])
        write(project, {**FILES, ".gitignore": ".env\n"})
        write(Path(scratch, "home"), user_settings(model.url, project))

        def run(*command):
            place = {"env": variables_for(model.url, scratch), "cwd": project, "stdin": subprocess.DEVNULL}
            done = subprocess.run(command, timeout=300, capture_output=True, text=True, **place)
            assert done.returncode == 0, done
            return done.stdout

        run(
            "sh",
            "-c",
            "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm x",
        )
        unprompted = ["--no-prompts"] if agent == "claude-code" else []
        run(*EXECUTOR, "hook", "install", agent, "--runtime", "bubblewrap", *unprompted, *options)
        assert run("git", "status", "--porcelain") == ""
        try:
            run(os.path.abspath(program), *ARGUMENTS[agent])
        finally:
            run(*EXECUTOR, "serve", "close", "--all")
        for (tool, arguments, expected), result in zip(steps, model.results, strict=True):
            assert expected in result, (tool, arguments, result)
        assert (
            SECRET not in str(model.requests) and HELD in str(model.requests[-1]).partition("echo planted")[2]
        )
        assert not any(path.exists() for path in (Path(scratch, "on-host"), project / ".autoenv"))
        assert (project / "a.txt").read_text() == "1\ntwo\n"
        (project / "mine.txt").write_text("the person's")
        print(run(*EXECUTOR, "log"), run(*EXECUTOR, "undo", "prompt"), sep="")
        assert run("git", "status", "--porcelain") == "?? mine.txt\n" and not (project / "new").exists()
    print(f"{agent}: all {len(steps)} calls went as they should, and one undo took them back")


if __name__ == "__main__":
    main(*sys.argv[1:])
