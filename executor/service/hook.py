"""The answer to one call of a coding agent's hook. A call that must not go ahead raises.

Invariant: a shell call becomes a call of the executor in which all that comes from the agent is inside single quotes,
so the host's shell runs only the executor.
"""

from __future__ import annotations

import os
import sys
from itertools import islice

from executor.model.errors import InputError
from executor.service import agent_files, agent_rules, client
from executor.service.agents import AGENTS, HOOK_SECONDS, Moment, Verdict, checksum, quote, text_in
from executor.util.paths import PACKAGE, is_within, state_home

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Table = dict[str, Any]

PROMPT_CHECKPOINT = "prompt"
# An agent relies on its shell's folder, and its user may be away for lunch.
IDLE_SECONDS = 4 * 3600
# The agent's shell gets the whole line as one argument, which Linux limits to 128 KiB.
_MAX_LINE_BYTES = 100_000
_PROMPT_SECONDS, _BEFORE_SECONDS, _AFTER_SECONDS = 10, 120, HOOK_SECONDS - 60
_SECRET_BYTES = 64 << 10
_NAMES_LOOKED_AT = 5000


def service_key(settings: Table) -> str:
    """Each project and its settings have a service of their own, whatever else is running."""
    return "agent-" + checksum(sys.prefix, *map(settings.get, client.SETTINGS))


def _unwrapped(command: str) -> str:
    """Copilot and Cursor also run Claude Code's hooks, so a call may have been rewritten already."""
    if command.startswith(" ".join(map(quote, [*client.LAUNCHER, "hook", "run", ""])).removesuffix("''")):
        import shlex

        words = shlex.split(command)
        if " ".join(map(quote, words)) == command:
            return words[-1]
    return command


class Hook:
    """`settings` are those that it was installed with. With `allow`, the agent is told not to ask about commands."""

    def __init__(self, agent: str, call: object, settings: dict[str, str], allow: bool) -> None:
        if not isinstance(call, dict):
            raise InputError("the hook expects a JSON object.")
        self._name, self._agent, self._allow = agent, AGENTS[agent], allow
        self.moment = self._agent.moment_of(call)
        self._call, self._given = self._agent.normalised(call), settings

    def answer(self) -> Table:
        agent, call = self._agent, self._call
        if self.moment is None:
            return {}
        if self.moment is Moment.PROMPT:
            return self._mark_prompt()
        tool = text_in(call, "tool_name")
        if tool not in agent.tools_at(self.moment):
            return {}
        if not isinstance(arguments := call.get("tool_input"), dict):
            raise InputError("the hook expects a JSON object with tool_name and tool_input.")
        if tool in agent.blocked:
            raise InputError(f"{tool} cannot run in the sandbox. Use {agent.tools[0]}.")
        if tool in agent.tools:
            # Without a command, Monitor watches a WebSocket.
            return {} if tool == "Monitor" and "command" not in arguments else self._rewrite(arguments)
        if tool in agent.searchers:
            return self._check_search(tool, arguments)
        if tool in agent.readers or arguments.get("command") == "view":
            self._refuse_secrets(self._resolve(agent_files.named_paths(arguments)))
            return {}
        edits = agent_files.edits_in(tool, arguments)
        return self._begin_edit(tool, edits) if self.moment is Moment.BEFORE else self._end_edit(tool, edits)

    @property
    def _project(self) -> str:
        return os.path.abspath(self._given.get("workspace") or self._agent.project(self._call))

    @property
    def _session(self) -> str:
        return checksum(self._agent.event, text_in(self._call, "session_id"))

    def _ask_service(self, operation: str, body: Table, seconds: float, start: bool = True) -> Any:
        """The answer. Without `start`, None if no service is up."""
        settings = {**self._given, "workspace": self._project}
        key, request = service_key(settings), {**body, "open": client.opening_for(settings)}
        if not (start or os.path.exists(client.own_socket(key))):
            return None
        (answer,) = client.run_events(
            f"agent-{self._session}", request, key, False, IDLE_SECONDS, f"hook/{operation}", seconds
        )
        return answer

    def _mark_prompt(self) -> Table:
        prompt = self._call.get("prompt")
        checkpoint = {"name": PROMPT_CHECKPOINT, "note": prompt[:100_000] if isinstance(prompt, str) else ""}
        answer = self._ask_service("prompt", checkpoint, _PROMPT_SECONDS, start=False)
        if not (answer and answer["marked"]):
            # A prompt does not wait for a sandbox to open.
            from executor.workspace.journal import JournalHistory

            history = JournalHistory(self._project)
            history.checkpoint(PROMPT_CHECKPOINT, note=checkpoint["note"], timeout=_PROMPT_SECONDS)
        return {}

    def _rewrite(self, arguments: Table) -> Table:
        agent, project = self._agent, self._project
        given = _unwrapped(text_in(arguments, "command"))
        command, options = agent.command_for(self._call, given, project)
        options = {
            "session": self._session,
            "state": state_home(),
            **self._given,
            "workspace": project,
            **options,
        }
        words = [f"--{name}={value}" for name, value in options.items()]
        line = " ".join(map(quote, [*client.LAUNCHER, "hook", "run", *words, "--", command]))
        if len(line.encode(errors="replace")) > _MAX_LINE_BYTES:
            raise InputError(f"the command is longer than {_MAX_LINE_BYTES:,} bytes. Put its text in a file.")
        arguments = {**arguments, "command": line}
        if rule := agent_rules.objection(self._name, given, project, self._call["cwd"]):
            cause = f"{agent.title}'s own rule `{rule.text}`, in {rule.source},"
            if rule.decision == agent_rules.DENY:
                raise InputError(f"{cause} denies this command.")
            return self._ask(arguments, f"{cause} asks about this command.")
        is_allowed = self._allow and self._call.get("permission_mode") != "plan"
        return agent.answer(arguments, Verdict.ALLOW if is_allowed else Verdict.NONE)

    def _ask(self, arguments: Table | None, reason: str) -> Table:
        if not self._agent.can_ask:
            raise InputError(f"{reason} A hook of {self._agent.title}'s cannot ask, so leave it to the user.")
        return self._agent.answer(arguments, Verdict.ASK, reason)

    def _resolve(self, paths: list[str]) -> list[str]:
        folder = text_in(self._call, "cwd")
        forms = (form for path in paths for form in agent_files.spellings(path, folder))
        return list(dict.fromkeys(map(agent_files.resolved, forms)))

    def _hidden(self) -> list[str]:
        hidden: list[str] = self._ask_service("hidden", {}, _BEFORE_SECONDS)["paths"]
        return hidden

    def _refuse_secrets(self, paths: list[str], hidden: list[str] | None = None) -> None:
        state, project = os.path.realpath(state_home()), os.path.realpath(self._project)
        if any(agent_files.below(state, path) for path in paths):
            raise InputError(f"{state} is the executor's own, and holds copies of secret files.")
        files = [path for path in paths if os.path.isfile(path)]
        if hidden is None:
            hidden = self._hidden() if files else []
        secrets = dict(zip(map(agent_files.identity, hidden), hidden, strict=True))
        for path in files:
            if secret := secrets.get(agent_files.identity(path)):
                raise InputError(
                    f"{os.path.relpath(secret, project)} is hidden as a secret, so only the user can open or change "
                    "it. `cat` in the shell shows it without its secret values. The policy's workspace.reveal shows "
                    "all of it."
                )
            if not agent_files.below(project, path) and _is_secret_by_name(path):
                raise InputError(f"{path} holds a secret, and is outside the workspace.")

    def _refuse_outside_folder(self, folder: str) -> None:
        """No list of hidden files covers it. Only the first of its names are looked at."""
        if agent_files.below(folder, os.path.realpath(state_home())):
            raise InputError(
                "this search would take in the executor's copies of secret files. Search a project."
            )
        project = os.path.realpath(self._project)
        if not agent_files.below(project, folder):
            paths = (os.path.join(top, name) for top, _, names in os.walk(folder) for name in names)
            for path in islice(paths, _NAMES_LOOKED_AT):
                if os.path.isfile(path) and not is_within(path, project) and _is_secret_by_name(path):
                    raise InputError(f"this search would take in {path}, which holds a secret.")

    def _check_search(self, tool: str, arguments: Table) -> Table:
        """A search leaves the hidden files out, or is refused. What it looks for has no say: that would tell."""
        agent, hidden = self._agent, self._hidden()
        places = self._resolve(agent_files.named_paths(arguments) or ["."])
        self._refuse_secrets(places, hidden)
        for place in places:
            self._refuse_outside_folder(place)
        globs = [arguments.get(agent.glob_argument) or arguments.get("include") or "*"]
        if tool == "read_many_files":
            # Its globs are paths too, and may lead anywhere.
            globs, places = arguments.get("include") or ["*"], ["/"]
            self._refuse_secrets(self._resolve(globs), hidden)
        reachable = {path for place in places for each in hidden if (path := agent_files.below(place, each))}
        exposed = sorted(
            path for path in reachable if any(agent_files.may_match(glob, path) for glob in globs)
        )
        if not exposed:
            return {}
        exclusions, own = list(map(agent_files.exclusion, exposed)), arguments.get(agent.glob_argument)
        if agent.most_globs > 1:
            glob = " ".join([*filter(None, [own]), *(f"!{each}" for each in exclusions)])
        elif agent.most_globs and not own:
            glob = f"!{{{','.join(exclusions)}}}"
        else:
            raise InputError(
                f"this could take in {os.path.basename(exposed[0])}, which is hidden as a secret. Give a folder or a "
                "glob that leaves it out, such as *.py, or search with rg or grep in the shell."
            )
        return agent.answer({**arguments, agent.glob_argument: glob})

    def _edit_body(self, tool: str, edits: list[Table]) -> Table:
        id = self._call.get("tool_use_id") or checksum(tool, [edit["path"] for edit in edits])
        each_way = [{**edit, "path": path} for edit in edits for path in self._resolve([edit["path"]])]
        return {"call": f"{self._session} {id}", "tool": tool, "edits": each_way}

    def _begin_edit(self, tool: str, edits: list[Table]) -> Table:
        body, project = self._edit_body(tool, edits), self._project
        paths = [edit["path"] for edit in body["edits"]]
        self._refuse_secrets(paths)
        own_code = [os.path.realpath(path) for path in (PACKAGE, sys.prefix)]
        for path in paths:
            if any(is_within(path, own) for own in own_code) or path == self._given.get("policy"):
                raise InputError(
                    f"{path} is the executor's own code or policy, so only the user can change it."
                )
        if (
            tool == "replace"
            and edits[0].get("replacements", [""])[0][:1] != [""]
            and not any(map(os.path.exists, paths))
        ):
            # Gemini CLI would look for a file of that name in other folders.
            raise InputError(f"{edits[0]['path']} does not exist. Give the file's whole path.")
        # The sandbox can leave a link to any file of the user's.
        through_links = [
            agent_files.resolved(form)
            for edit in edits
            for form in agent_files.spellings(edit["path"], self._call["cwd"])
            if any(is_within(os.path.normpath(form), top) for top in (project, os.path.realpath(project)))
        ]
        answer = self._ask_service("begin-edit", {**body, "must_be_inside": through_links}, _BEFORE_SECONDS)
        if answer["decision"] == "deny":
            raise InputError(f"denied: {answer['reason']}")
        return self._ask(None, answer["reason"]) if answer["decision"] == "ask" else {}

    def _end_edit(self, tool: str, edits: list[Table]) -> Table:
        body = {**self._edit_body(tool, edits), "failed": self.moment is Moment.FAILED}
        notices = self._ask_service("end-edit", body, _AFTER_SECONDS)["notices"]
        return (
            self._agent.remark(Moment.AFTER, "\n".join(f"[executor] {each}" for each in notices))
            if notices
            else {}
        )

    def about_failure(self, error: str) -> Table | None:
        """The answer when it fails at a prompt or after a call, where there is nothing to block. Otherwise None."""
        if self.moment is Moment.PROMPT:
            lost = (
                f"This prompt has no checkpoint, so `executor undo {PROMPT_CHECKPOINT}` would go further back"
            )
        elif self.moment in (Moment.AFTER, Moment.FAILED):
            lost = "This edit is not in the history as an action"
        else:
            return None
        return self._agent.remark(self.moment, f"[executor] {lost}: {error}")


def _is_secret_by_name(path: str) -> bool:
    from executor.secrets.files import has_secret_name, is_secret_by_name

    if not has_secret_name(path):
        return False
    with open(path, "rb") as file:
        return is_secret_by_name(path, file.read(_SECRET_BYTES))
