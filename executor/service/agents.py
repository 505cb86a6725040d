"""The hooks of coding agents: each shell call becomes a call of the executor, with the command as one word.

Invariant: all that comes from the agent is inside single quotes, so the host's shell runs only the executor.
"""

from __future__ import annotations

import os
from binascii import crc32

from executor.model.errors import InputError
from executor.service.client import LAUNCHER
from executor.util.paths import state_home

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The agent's shell gets the whole line as one argument, which Linux limits to 128 KiB.
_MAX_LINE_BYTES = 100_000
_CLAUDE_DEFAULT_MILLISECONDS = 120_000


def quote(word: str) -> str:
    if word.isascii() and word.lstrip("-").replace("/", "").replace(".", "").replace("-", "").isalnum():
        return word
    return "'" + word.replace("'", "'\\''") + "'"


def checksum(*parts: object) -> str:
    """Only to tell names apart. The service compares the settings themselves."""
    return f"{crc32(ascii(parts).encode()):08x}"


def _text(table: dict[str, Any], key: str) -> str:
    value = table.get(key)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise InputError(f"the call's {key} must be text, not empty, and without NUL.")
    return value


def _in_subshell(command: str, folder: str) -> str:
    """Starts in `folder`, and leaves the shell's state as it was."""
    return f"( cd {quote(folder)} || exit; {command}\n)"


def _folder_in_project(folder: str, project: str) -> str:
    """A folder never chooses the workspace, because a command can turn it into a link."""
    for spelling in (project, os.path.realpath(project)):
        relative = os.path.relpath(folder, spelling)
        if relative.partition("/")[0] != "..":
            return os.path.normpath(os.path.join(os.path.realpath(project), relative))
    raise InputError(f"{folder} is outside the sandbox's workspace, {project}.")


class CodingAgent:
    """One agent's contract: its settings, the call that it sends, and the answer that it expects."""

    event: str
    tools: tuple[str, ...]
    matcher: str
    project_variable: str
    folder: str
    project_file: str

    def user_folder(self) -> str:
        raise NotImplementedError

    def command_for(self, call: dict[str, Any], project: str) -> tuple[str, dict[str, str]]:
        """The text to run, and the options that it needs."""
        raise NotImplementedError

    def answer(self, arguments: dict[str, Any], allow: bool) -> dict[str, Any]:
        raise NotImplementedError

    def rewrite(self, call: object, settings: dict[str, str], allow: bool) -> dict[str, Any]:
        if not isinstance(call, dict) or not isinstance(call.get("tool_input"), dict):
            raise InputError("the hook expects a JSON object with tool_name and tool_input.")
        tool = _text(call, "tool_name")
        if tool not in self.tools:
            raise InputError(f"{tool} cannot run in the sandbox. Use {self.tools[0]}.")
        if tool == "Monitor" and "command" not in call["tool_input"]:
            return {}  # it watches a WebSocket, and runs nothing
        project = os.path.abspath(
            settings.get("workspace") or os.environ.get(self.project_variable) or _text(call, "cwd")
        )
        command, options = self.command_for(call, project)
        options = {
            "session": checksum(self.event, _text(call, "session_id")),
            "state": state_home(),
            **settings,
            "workspace": project,
            **options,
        }
        words = [word for name, value in options.items() for word in (f"--{name}", value)]
        line = " ".join(map(quote, [*LAUNCHER, "hook", "run", *words, "--", command]))
        if len(line.encode(errors="replace")) > _MAX_LINE_BYTES:
            raise InputError(f"the command is longer than {_MAX_LINE_BYTES:,} bytes. Put its text in a file.")
        return self.answer({**call["tool_input"], "command": line}, allow)


class ClaudeCode(CodingAgent):
    event = "PreToolUse"
    tools = ("Bash", "Monitor")
    matcher = "Bash|Monitor|PowerShell"
    project_variable = "CLAUDE_PROJECT_DIR"
    folder = ".claude"
    project_file = "settings.local.json"

    def user_folder(self) -> str:
        return os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")

    def command_for(self, call: dict[str, Any], project: str) -> tuple[str, dict[str, str]]:
        arguments = call["tool_input"]
        command, folder = _text(arguments, "command"), _folder_in_project(_text(call, "cwd"), project)
        options = {} if folder == os.path.realpath(project) else {"folder": folder}
        if call.get("agent_id"):
            # A subagent's `cd` does not last, and must not move its parent.
            command, options = _in_subshell(command, folder), {}
        if arguments.get("run_in_background") or call["tool_name"] == "Monitor":
            return command, {**options, "mode": "background"}
        # Left to itself, Claude Code would move a slow command to the background, where it would hold up the rest.
        limit = arguments.get("timeout") or os.environ.get("BASH_DEFAULT_TIMEOUT_MS")
        return command, {**options, "timeout": f"{float(limit or _CLAUDE_DEFAULT_MILLISECONDS) / 1000:g}"}

    def answer(self, arguments: dict[str, Any], allow: bool) -> dict[str, Any]:
        decision = {"permissionDecision": "allow"} if allow else {}
        return {"hookSpecificOutput": {"hookEventName": self.event, "updatedInput": arguments, **decision}}


class Gemini(CodingAgent):
    event = "BeforeTool"
    tools = ("run_shell_command",)
    matcher = "^run_shell_command$"
    project_variable = "GEMINI_PROJECT_DIR"
    folder = ".gemini"
    project_file = "settings.json"

    def user_folder(self) -> str:
        return os.path.join(os.environ.get("GEMINI_CLI_HOME") or os.path.expanduser("~"), ".gemini")

    def command_for(self, call: dict[str, Any], project: str) -> tuple[str, dict[str, str]]:
        # Gemini CLI promises its model a new shell for each command.
        arguments = call["tool_input"]
        folder = _folder_in_project(
            os.path.join(_text(call, "cwd"), arguments.get("dir_path") or "."), project
        )
        options = {"mode": "background"} if arguments.get("is_background") else {}
        return _in_subshell(_text(arguments, "command"), folder), options

    def answer(self, arguments: dict[str, Any], allow: bool) -> dict[str, Any]:
        return {"hookSpecificOutput": {"hookEventName": self.event, "tool_input": arguments}}


AGENTS = {"claude-code": ClaudeCode(), "gemini": Gemini()}
