"""`executor hook`: run a coding agent's shell commands in the sandbox. The hook itself is in `fast_path`."""

import json
import os
import subprocess
from typing import Any

import click

from executor import ExecutorError
from executor.cli.fast_path import answer_hook
from executor.cli.options import (
    POLICY_HELP,
    RUNTIME_CHOICES,
    combined,
    image_option,
    json_option,
    need_extra,
    print_json,
)
from executor.model.text import printable
from executor.service import installer
from executor.service.agents import AGENTS
from executor.service.client import SETTINGS
from executor.service.hook import PROMPT_CHECKPOINT

_agent_argument = click.argument("agent", type=click.Choice(list(AGENTS), case_sensitive=False))
_user_option = click.option("--user", is_flag=True, help="For every project, not only this folder.")


_hook_options = combined(
    click.option("--workspace", metavar="DIR", help="Default: the folder that the agent was started in."),
    click.option("--policy", metavar="P", help=POLICY_HELP),
    click.option("--runtime", type=click.Choice(RUNTIME_CHOICES, case_sensitive=False)),
    image_option,
    click.option("--no-prompts", is_flag=True, help="Have Claude Code skip its own permission prompt."),
    json_option,
)


def _given(options: dict[str, Any]) -> dict[str, str]:
    return {name: options[name] for name in SETTINGS if options[name]}


@click.group("hook")
def hook_command() -> None:
    """Run a coding agent's commands in the project's sandbox, and journal its edits."""


def _add_hook(agent: str) -> None:
    @hook_command.command(agent, help="The hook: reads one of the agent's events as JSON, and answers it.")
    @_hook_options
    def hook(**options: Any) -> int:
        return answer_hook(agent, _given(options), options["no_prompts"])


for _agent in AGENTS:
    _add_hook(_agent)


def _checked_settings(options: dict[str, Any], project: str | None) -> dict[str, str]:
    from executor.policy.load import load_policy
    from executor.service.config import policy_name
    from executor.workspace.root import resolve_workspace

    settings = _given(options)
    workspace = settings.get("workspace") or project
    if workspace:
        workspace = resolve_workspace(workspace)
    if "workspace" in settings and workspace:
        settings["workspace"] = workspace
    if "policy" in settings:
        settings["policy"] = policy_name(settings["policy"])
        load_policy(settings["policy"], workspace)
    return settings


def _try_out(agent: str, line: str, folder: str) -> None:
    """A hook that cannot start would block every command."""
    tool, arguments = AGENTS[agent].tools[0], {"command": "true"}
    call = {"session_id": "trial", "cwd": folder, "tool_name": tool, "tool_input": arguments}
    trial = subprocess.run(
        ["/bin/sh", "-c", line],
        input=json.dumps({**call, "toolName": tool, "toolArgs": arguments}),
        env={name: value for name, value in os.environ.items() if name != AGENTS[agent].project_variable},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    if trial.returncode or " hook run " not in trial.stdout:
        said = (trial.stderr or trial.stdout).strip()
        raise ExecutorError(f"the hook does not work here, so it was not installed:\n{said}")


def _report(path: str, changed: bool, message: str, as_json: bool) -> None:
    if as_json:
        print_json({"settings": path, "changed": changed})
    else:
        click.echo(printable(message))


@hook_command.command("install")
@_agent_argument
@_user_option
@click.option("--print", "only_print", is_flag=True, help="Print the settings to add, and change nothing.")
@_hook_options
def install_command(agent: str, user: bool, only_print: bool, **options: Any) -> None:
    """Add the hook to the agent's settings, and keep all the others."""
    need_extra("serve")
    if options["no_prompts"] and agent != "claude-code":
        raise click.UsageError("only Claude Code lets a hook skip its prompt. Use the agent's own option")
    project = None if user else "."
    settings = _checked_settings(options, project)
    words = [word for name, value in settings.items() for word in (f"--{name}", value)]
    if options["no_prompts"]:
        words.append("--no-prompts")
    line = installer.hook_line(agent, words)
    _try_out(agent, line, settings.get("workspace", os.getcwd()))
    if only_print:
        hooks = {event: [entry] for event, entry in installer.hook_entries(agent, line).items()}
        print_json({**AGENTS[agent].preamble, "hooks": hooks})
        return
    path = installer.settings_path(agent, project)
    changed = (installer.set_hook if user else installer.set_project_hook)(agent, path, line)
    done = (
        f"Added the hook to {path}. It applies from the agent's next start.{AGENTS[agent].next_step}\n"
        f"To take back all that the agent has done since your last prompt: executor undo {PROMPT_CHECKPOINT}"
    )
    _report(path, changed, done if changed else f"{path} already has this hook.", options["as_json"])


@hook_command.command("uninstall")
@_agent_argument
@_user_option
@json_option
def uninstall_command(agent: str, user: bool, as_json: bool) -> None:
    """Take the hook out of the agent's settings. Its commands then run on the host."""
    path = installer.settings_path(agent, None if user else ".")
    changed = (installer.set_hook if user else installer.set_project_hook)(agent, path, None)
    _report(
        path, changed, f"Took the hook out of {path}." if changed else f"{path} has no hook of ours.", as_json
    )
