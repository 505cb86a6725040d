"""Putting the hook into an agent's settings, and taking it out. All other settings stay."""

import json
import os
import stat
from typing import Any

from executor import InputError
from executor.guest.terminal_shell import FOLDER as TERMINAL_FOLDER
from executor.model.errors import explained
from executor.service.agents import AGENTS, Moment, quote
from executor.service.client import LAUNCHER
from executor.service.uncommitted import FileInRepository
from executor.util.files import parse_json, write_atomically

# Most agents let a call through unless the hook exits with 2, and Gemini CLI also wants a reason.
_OR_BLOCK = " || { echo 'The executor hook blocked this call. Nothing ran.' >&2; exit 2; }"


def settings_path(agent: str, project: str | None) -> str:
    """With `project`, that project's settings, else the user's."""
    contract = AGENTS[agent]
    if project is None:
        # A dotfile manager's link stays a link.
        return os.path.realpath(os.path.join(contract.user_folder(), contract.user_file))
    path = os.path.join(os.path.realpath(project), contract.project_file)
    if os.path.realpath(path) != path:
        raise InputError(f"{path}: is reached through a link, so it may not be this project's.")
    return path


def hook_line(agent: str, options: list[str]) -> str:
    # Under `executor shell` the whole agent is in the sandbox already, and the hook could not run there.
    call = " ".join(map(quote, [*LAUNCHER, "hook", agent, *options]))
    return f"[ -d {TERMINAL_FOLDER} ] || {call}{_OR_BLOCK}"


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
    line = hook.get("command") or hook.get("bash") if isinstance(hook, dict) else None
    return f"{LAUNCHER[1]} executor hook " in str(line)


def _without_ours(entries: list[Any]) -> list[Any]:
    """An entry is a hook, or a group of them."""
    kept = []
    for entry in entries:
        hooks = entry.get("hooks") if isinstance(entry, dict) else None
        if isinstance(hooks, list) and any(map(_is_ours, hooks)):
            if others := [hook for hook in hooks if not _is_ours(hook)]:
                kept.append({**entry, "hooks": others})
        elif not _is_ours(entry):
            kept.append(entry)
    return kept


def hook_entries(agent: str, line: str) -> dict[str, dict[str, Any]]:
    """By event. A broken hook blocks the calls of tools, but not the person's prompt."""
    contract = AGENTS[agent]
    return {
        event: contract.hook_entry(moment, line if moment is Moment.BEFORE else line.removesuffix(_OR_BLOCK))
        for moment, event in contract.events.items()
    }


def set_hook(agent: str, path: str, line: str | None) -> bool:
    """Make `line` the one hook of ours in the file, or with None leave none. Says whether the file changed."""
    contract, settings = AGENTS[agent], _read(path)
    before = settings.get("hooks", {})
    events = contract.events.values()
    if not isinstance(before, dict) or not all(isinstance(before.get(event, []), list) for event in events):
        raise InputError(
            f"{path}: hooks should be an object, with a list for each event. It was left as it is."
        )
    if line and _hooks_are_off(settings):
        raise InputError(f"{path}: turns all hooks off, so commands would still run on the host.")
    after, ours = dict(before), hook_entries(agent, line) if line else {}
    for event in events:
        after[event] = _without_ours(before.get(event, [])) + ([ours[event]] if ours else [])
        if not after[event] and before.get(event) != []:
            del after[event]
    if after == before:
        return False
    settings = {**(contract.preamble if line else {}), **settings, "hooks": after}
    if not after:
        del settings["hooks"]
    content = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
    with explained(f"write {path}"):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        mode = stat.S_IMODE(os.stat(path).st_mode) if os.path.exists(path) else 0o600
        write_atomically(path, content.encode(errors="backslashreplace"), mode=mode)
    return True


def set_project_hook(agent: str, path: str, line: str | None) -> bool:
    """As `set_hook`, and leaves git nothing to commit."""
    file = FileInRepository.of(path)
    is_tracked = file is not None and file.is_tracked
    if line and is_tracked:
        raise InputError(
            f"{path} is committed, and the hook names this machine's paths, so the file was left as it is. "
            f"Install it for all your projects instead: executor hook install {agent} --user"
        )
    changed = set_hook(agent, path, line)
    if changed and not (line or is_tracked) and _read(path) in ({}, AGENTS[agent].preamble):
        with explained(f"remove {path}"):
            os.unlink(path)
    if file:
        file.set_excluded(bool(line))
    return changed


def _hooks_are_off(settings: dict[str, Any]) -> bool:
    gemini = settings.get("hooksConfig")
    return settings.get("disableAllHooks") is True or (
        isinstance(gemini, dict) and gemini.get("enabled") is False
    )
