"""What each coding agent sends to a hook and expects back, and where it keeps its hooks.

This is loaded for every tool call, so it imports little.
"""

from __future__ import annotations

import json
import os
import re
import sys
from binascii import crc32
from enum import Enum

from executor.model.errors import InputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar

    Table = dict[str, Any]

_CLAUDE_DEFAULT_MILLISECONDS = 120_000
_PYTHON_FOLDER = os.path.dirname(os.path.realpath(sys.executable))
# Most agents let a call through when its hook takes too long, so ours gives up well before this.
HOOK_SECONDS = 660


class Moment(Enum):
    """When a hook is called."""

    PROMPT = "prompt"
    BEFORE = "before"
    AFTER = "after"
    FAILED = "failed"


class Verdict(Enum):
    """What the hook says about a call that it does not block."""

    # The agent's own rules and prompts decide.
    NONE = "none"
    ALLOW = "allow"
    ASK = "ask"


def quote(word: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9/.-][A-Za-z0-9/._-]*|--[a-z]+=[A-Za-z0-9/._-]+", word):
        return word
    return "'" + word.replace("'", "'\\''") + "'"


def checksum(*parts: object) -> str:
    """Only to tell names apart. The service compares the settings themselves."""
    return f"{crc32(ascii(parts).encode()):08x}"


def text_in(table: Table, key: str) -> str:
    value = table.get(key)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise InputError(f"the call's {key} must be text, not empty, and without NUL.")
    return value


def _in_subshell(command: str, folder: str) -> str:
    """Starts in `folder`, and leaves the shell's state as it was."""
    return f"( cd {quote(folder)} || exit; {command}\n)"


def _afresh(command: str, folder: str, project: str) -> str:
    """For an agent that promises a new shell for each command. The sandbox's own then never leaves the project."""
    folder = _folder_in_project(folder, project)
    return f"( {command}\n)" if folder == os.path.realpath(project) else _in_subshell(command, folder)


def _folder_in_project(folder: str, project: str) -> str:
    """A folder never chooses the workspace, because a command can turn it into a link."""
    for spelling in (project, os.path.realpath(project)):
        relative = os.path.relpath(folder, spelling)
        if relative.partition("/")[0] != "..":
            return os.path.normpath(os.path.join(os.path.realpath(project), relative))
    raise InputError(f"{folder} is outside the sandbox's workspace, {project}.")


class CodingAgent:
    """One agent's contract. Its calls are put into Claude Code's shape, which most of the others imitate."""

    title: str
    events: ClassVar[dict[Moment, str]]
    # Its shell tools, those that cannot run in the sandbox, and those that read, search and change files.
    tools: tuple[str, ...]
    blocked: tuple[str, ...] = ()
    readers: tuple[str, ...] = ()
    searchers: tuple[str, ...] = ()
    editors: tuple[str, ...] = ()
    # The argument of a search that picks files, and how many exclusions of ripgrep's it has room for.
    glob_argument = "glob"
    most_globs: float = 1
    can_ask = False
    project_variable = ""
    # Its settings in a project, and the folder of the user's with the variable that moves it.
    project_file: str
    home_folder: str
    home_variable = ""
    user_file = "settings.json"
    # What a file of ours must hold besides the hooks, and what the person has yet to do.
    preamble: ClassVar[Table] = {}
    next_step = ""

    @property
    def event(self) -> str:
        return self.events[Moment.BEFORE]

    def user_folder(self) -> str:
        return os.environ.get(self.home_variable) or os.path.expanduser(f"~/{self.home_folder}")

    def tools_at(self, moment: Moment) -> tuple[str, ...]:
        if moment is Moment.BEFORE:
            return (*self.tools, *self.blocked, *self.readers, *self.searchers, *self.editors)
        return () if moment is Moment.PROMPT else self.editors

    def _matcher(self, moment: Moment) -> Table:
        return {} if moment is Moment.PROMPT else {"matcher": f"^({'|'.join(self.tools_at(moment))})$"}

    def hook_entry(self, moment: Moment, line: str) -> Table:
        """An item of the event's list in its settings."""
        return {
            **self._matcher(moment),
            "hooks": [{"type": "command", "command": line, "timeout": HOOK_SECONDS}],
        }

    def normalised(self, call: Table) -> Table:
        return call

    def moment_of(self, call: Table) -> Moment | None:
        name = call.get("hook_event_name", self.event)
        return next((moment for moment, event in self.events.items() if event == name), None)

    def project(self, call: Table) -> str:
        return os.environ.get(self.project_variable) or text_in(call, "cwd")

    def command_for(self, call: Table, command: str, project: str) -> tuple[str, dict[str, str]]:
        """The text to run, and the options that it needs."""
        return _afresh(command, text_in(call, "cwd"), project), {}

    def answer(self, arguments: Table | None, verdict: Verdict = Verdict.NONE, reason: str = "") -> Table:
        """Before a call. `arguments` replace its own."""
        output: Table = {} if arguments is None else {"updatedInput": arguments}
        if verdict is not Verdict.NONE:
            output["permissionDecision"] = verdict.value
        if reason:
            output["permissionDecisionReason"] = reason
        return {"hookSpecificOutput": {"hookEventName": self.event, **output}} if output else {}

    def refusal(self, reason: str) -> Table | None:
        """None if an exit status of 2 blocks the call, and passes stderr on."""
        return None

    def remark(self, moment: Moment, text: str) -> Table:
        """For the person at a prompt, and for the model after a call."""
        if moment is Moment.PROMPT:
            return {"systemMessage": text}
        return {"hookSpecificOutput": {"hookEventName": self.events[moment], "additionalContext": text}}


class ClaudeCode(CodingAgent):
    title = "Claude Code"
    events: ClassVar = {
        Moment.PROMPT: "UserPromptSubmit",
        Moment.BEFORE: "PreToolUse",
        Moment.AFTER: "PostToolUse",
        Moment.FAILED: "PostToolUseFailure",
    }
    tools = ("Bash", "Monitor")
    blocked = ("PowerShell",)
    readers = ("Read", "NotebookRead", "LSP")
    searchers = ("Grep",)
    editors = ("Edit", "MultiEdit", "Write", "NotebookEdit")
    most_globs = float("inf")
    can_ask = True
    project_variable = "CLAUDE_PROJECT_DIR"
    project_file = ".claude/settings.local.json"
    home_folder, home_variable = ".claude", "CLAUDE_CONFIG_DIR"

    def _matcher(self, moment: Moment) -> Table:
        return {} if moment is Moment.PROMPT else {"matcher": "|".join(self.tools_at(moment))}

    def moment_of(self, call: Table) -> Moment | None:
        # It also submits prompts of its own, as when a background task ends.
        is_its_own = re.match(r"\s*<(task-notification|[a-z-]+-message)\b", str(call.get("prompt")))
        return None if is_its_own else super().moment_of(call)

    def command_for(self, call: Table, command: str, project: str) -> tuple[str, dict[str, str]]:
        arguments, folder = call["tool_input"], _folder_in_project(text_in(call, "cwd"), project)
        options = {} if folder == os.path.realpath(project) else {"folder": folder}
        if call.get("agent_id"):
            # A subagent's `cd` does not last, and must not move its parent.
            command, options = _in_subshell(command, folder), {}
        if arguments.get("run_in_background") or call["tool_name"] == "Monitor":
            return command, {**options, "mode": "background"}
        # Left to itself, Claude Code would move a slow command to the background, where it would hold up the rest.
        limit = arguments.get("timeout") or os.environ.get("BASH_DEFAULT_TIMEOUT_MS")
        return command, {**options, "timeout": f"{float(limit or _CLAUDE_DEFAULT_MILLISECONDS) / 1000:g}"}


class Gemini(CodingAgent):
    title = "Gemini CLI"
    events: ClassVar = {Moment.PROMPT: "BeforeAgent", Moment.BEFORE: "BeforeTool", Moment.AFTER: "AfterTool"}
    tools = ("run_shell_command",)
    readers = ("read_file",)
    searchers = ("grep_search", "search_file_content", "read_many_files")
    editors = ("replace", "write_file")
    # Without ripgrep it searches with `git grep` or `grep`, to which an exclusion means nothing.
    glob_argument, most_globs = "include_pattern", 0
    can_ask = True
    project_variable = "GEMINI_PROJECT_DIR"
    project_file = ".gemini/settings.json"

    def user_folder(self) -> str:
        return os.path.join(os.environ.get("GEMINI_CLI_HOME") or os.path.expanduser("~"), ".gemini")

    def hook_entry(self, moment: Moment, line: str) -> Table:
        entry = super().hook_entry(moment, line)
        entry["hooks"][0]["timeout"] *= 1000
        return entry

    def moment_of(self, call: Table) -> Moment | None:
        response = call.get("tool_response")
        return (
            Moment.FAILED if isinstance(response, dict) and response.get("error") else super().moment_of(call)
        )

    def command_for(self, call: Table, command: str, project: str) -> tuple[str, dict[str, str]]:
        arguments = call["tool_input"]
        folder = os.path.join(text_in(call, "cwd"), arguments.get("dir_path") or ".")
        options = {"mode": "background"} if arguments.get("is_background") else {}
        return _afresh(command, folder, project), options

    def answer(self, arguments: Table | None, verdict: Verdict = Verdict.NONE, reason: str = "") -> Table:
        output = (
            {"hookSpecificOutput": {"hookEventName": self.event, "tool_input": arguments}}
            if arguments
            else {}
        )
        return {**output, "decision": "ask", "systemMessage": reason} if verdict is Verdict.ASK else output


class Codex(CodingAgent):
    title = "Codex"
    events: ClassVar = {
        Moment.PROMPT: "UserPromptSubmit",
        Moment.BEFORE: "PreToolUse",
        Moment.AFTER: "PostToolUse",
    }
    tools = ("Bash",)
    readers = ("view_image",)
    editors = ("apply_patch",)
    project_file = ".codex/hooks.json"
    home_folder, home_variable, user_file = ".codex", "CODEX_HOME", "hooks.json"
    next_step = (
        "\nTrust the hooks with /hooks in Codex, and turn off its own sandbox: --sandbox danger-full-access"
    )

    def project(self, call: Table) -> str:
        # The call's `cwd` is the model's choice. The hook itself starts in the session's folder.
        return os.getcwd()

    def answer(self, arguments: Table | None, verdict: Verdict = Verdict.NONE, reason: str = "") -> Table:
        # It takes a rewrite only with "allow", which skips none of its approvals.
        return {} if arguments is None else super().answer(arguments, Verdict.ALLOW)


class Copilot(CodingAgent):
    title = "GitHub Copilot CLI"
    events: ClassVar = {
        Moment.PROMPT: "userPromptSubmitted",
        Moment.BEFORE: "preToolUse",
        Moment.AFTER: "postToolUse",
        Moment.FAILED: "postToolUseFailure",
    }
    tools = ("bash",)
    blocked = ("powershell",)
    readers = ("view",)
    searchers = ("grep", "rg")
    editors = ("edit", "create", "apply_patch", "str_replace_editor")
    can_ask = True
    project_variable = "COPILOT_PROJECT_DIR"
    project_file = ".github/copilot/settings.local.json"
    home_folder, home_variable = ".copilot", "COPILOT_HOME"
    next_step = (
        f"\nCopilot will ask for access to the executor's Python. To spare that: --add-dir {_PYTHON_FOLDER}"
    )

    def hook_entry(self, moment: Moment, line: str) -> Table:
        return {**self._matcher(moment), "type": "command", "bash": line, "timeoutSec": HOOK_SECONDS}

    def normalised(self, call: Table) -> Table:
        arguments = call.get("toolArgs")
        if isinstance(arguments, str):
            # Earlier versions send JSON as text, and a patch always comes as it is.
            arguments = (
                json.loads(arguments) if arguments.lstrip().startswith("{") else {"command": arguments}
            )
        names = {"session_id": call.get("sessionId", "copilot"), "tool_name": call.get("toolName")}
        return {**call, **names, "tool_input": arguments}

    def moment_of(self, call: Table) -> Moment | None:
        if "toolName" not in call and "prompt" in call:
            return Moment.PROMPT
        if "toolResult" in call:
            return Moment.AFTER if call["toolResult"].get("resultType") == "success" else Moment.FAILED
        return Moment.FAILED if "error" in call else Moment.BEFORE

    def command_for(self, call: Table, command: str, project: str) -> tuple[str, dict[str, str]]:
        arguments = call["tool_input"]
        lasts = arguments.get("mode") in ("async", "background") or arguments.get("detach")
        return super().command_for(call, command, project)[0], {"mode": "background"} if lasts else {}

    def answer(self, arguments: Table | None, verdict: Verdict = Verdict.NONE, reason: str = "") -> Table:
        output: Table = {} if arguments is None else {"modifiedArgs": arguments}
        if verdict is Verdict.ASK:
            output |= {"permissionDecision": "ask", "permissionDecisionReason": reason}
        return output

    def refusal(self, reason: str) -> Table | None:
        return {"permissionDecision": "deny", "permissionDecisionReason": reason}

    def remark(self, moment: Moment, text: str) -> Table:
        return {"additionalContext": text}


class Cursor(CodingAgent):
    title = "Cursor"
    events: ClassVar = {
        Moment.PROMPT: "beforeSubmitPrompt",
        Moment.BEFORE: "preToolUse",
        Moment.AFTER: "postToolUse",
        Moment.FAILED: "postToolUseFailure",
    }
    tools = ("Shell",)
    readers = ("Read",)
    searchers = ("Grep",)
    editors = ("Write", "Delete")
    # Its docs do not say that a search takes new arguments, so none is relied on.
    most_globs = 0
    project_variable = "CURSOR_PROJECT_DIR"
    project_file = ".cursor/hooks.json"
    home_folder, user_file = ".cursor", "hooks.json"
    preamble: ClassVar = {"version": 1}

    def hook_entry(self, moment: Moment, line: str) -> Table:
        closed = {"failClosed": True} if moment is Moment.BEFORE else {}
        return {**self._matcher(moment), "command": line, "timeout": HOOK_SECONDS, **closed}

    def normalised(self, call: Table) -> Table:
        folder = call.get("cwd") or self.project(call)
        return {**call, "session_id": call.get("conversation_id") or call.get("session_id"), "cwd": folder}

    def project(self, call: Table) -> str:
        roots = call.get("workspace_roots")
        return os.environ.get(self.project_variable) or (roots[0] if roots else text_in(call, "cwd"))

    def command_for(self, call: Table, command: str, project: str) -> tuple[str, dict[str, str]]:
        arguments = call["tool_input"]
        folder = os.path.join(call["cwd"], arguments.get("working_directory") or arguments.get("cwd") or ".")
        return _afresh(command, folder, project), {}

    def answer(self, arguments: Table | None, verdict: Verdict = Verdict.NONE, reason: str = "") -> Table:
        return {} if arguments is None else {"permission": "allow", "updated_input": arguments}

    def refusal(self, reason: str) -> Table | None:
        return {"permission": "deny", "user_message": reason, "agent_message": reason}

    def remark(self, moment: Moment, text: str) -> Table:
        return (
            {"continue": True, "user_message": text}
            if moment is Moment.PROMPT
            else {"additional_context": text}
        )


AGENTS = {
    "claude-code": ClaudeCode(),
    "gemini": Gemini(),
    "codex": Codex(),
    "copilot": Copilot(),
    "cursor": Cursor(),
}
