"""Putting the hook into an agent's settings, and taking it out. All other settings stay."""

import json
import os
import stat
from typing import Any

from executor import InputError
from executor.model.errors import explained
from executor.service.agents import AGENTS, quote
from executor.service.client import LAUNCHER
from executor.util.files import parse_json, write_atomically

# Both agents let a call through unless the hook exits with 2, and Gemini CLI also wants a reason.
_OR_BLOCK = " || { echo 'The executor hook blocked this command. Nothing ran.' >&2; exit 2; }"


def settings_path(agent: str, project: str | None) -> str:
    """With `project`, that project's settings, else the user's."""
    contract = AGENTS[agent]
    if project is None:
        # A dotfile manager's link stays a link.
        return os.path.realpath(os.path.join(contract.user_folder(), "settings.json"))
    path = os.path.join(os.path.realpath(project), contract.folder, contract.project_file)
    if os.path.realpath(path) != path:
        raise InputError(f"{path}: is reached through a link, so it may not be this project's.")
    return path


def hook_line(agent: str, options: list[str]) -> str:
    return " ".join(map(quote, [*LAUNCHER, "hook", agent, *options])) + _OR_BLOCK


def _read(path: str) -> dict[str, Any]:
    if not os.path.exists(path):
        return {}
    if not os.path.isfile(path):
        raise InputError(f"{path}: is not a regular file, so it will not be replaced.")
    with explained(f"read {path}"), open(path, "rb") as file:
        content = file.read()
    try:
        return parse_json(path, content, InputError) if content.strip() else {}
    except InputError as error:
        raise InputError(
            f"{error} It was left as it is. If it has comments, add the hook yourself: --print shows it."
        ) from None


def _is_ours(hook: object) -> bool:
    return isinstance(hook, dict) and f"{LAUNCHER[1]} executor hook " in str(hook.get("command"))


def _without_ours(groups: list[Any]) -> list[Any]:
    kept = []
    for group in groups:
        hooks = group.get("hooks") if isinstance(group, dict) else None
        if not isinstance(hooks, list) or not any(map(_is_ours, hooks)):
            kept.append(group)
        elif others := [hook for hook in hooks if not _is_ours(hook)]:
            kept.append({**group, "hooks": others})
    return kept


def hook_group(agent: str, line: str) -> dict[str, Any]:
    return {"matcher": AGENTS[agent].matcher, "hooks": [{"type": "command", "command": line}]}


def set_hook(agent: str, path: str, line: str | None) -> bool:
    """Make `line` the one hook of ours in the file, or with None leave none. Says whether the file changed."""
    event, settings = AGENTS[agent].event, _read(path)
    hooks = settings.get("hooks", {})
    if not isinstance(hooks, dict) or not isinstance(before := hooks.get(event, []), list):
        raise InputError(
            f"{path}: hooks should be an object, and hooks.{event} a list. It was left as it is."
        )
    if line and _hooks_are_off(settings):
        raise InputError(f"{path}: turns all hooks off, so commands would still run on the host.")
    after = _without_ours(before) + ([hook_group(agent, line)] if line else [])
    if after == before:
        return False
    settings["hooks"] = hooks = {**hooks, event: after}
    if not after:
        del hooks[event]
    if not hooks:
        del settings["hooks"]
    content = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
    with explained(f"write {path}"):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        mode = stat.S_IMODE(os.stat(path).st_mode) if os.path.exists(path) else 0o600
        write_atomically(path, content.encode(errors="backslashreplace"), mode=mode)
    return True


def _hooks_are_off(settings: dict[str, Any]) -> bool:
    gemini = settings.get("hooksConfig")
    return settings.get("disableAllHooks") is True or (
        isinstance(gemini, dict) and gemini.get("enabled") is False
    )
