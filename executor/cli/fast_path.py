"""`run --name` and the hook. They start for each of an agent's commands, so they do without click."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
from binascii import a2b_base64, b2a_base64

from executor.model.errors import ExecutorError, InputError
from executor.model.text import printable
from executor.service import agents, client, hook
from executor.service.client import SETTINGS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

_FAILED, _INTERRUPTED, _BROKEN_PIPE, _BLOCK = 125, 130, 141, 2
_NAMED_IDLE_SECONDS = 1800
_RUN_OPTIONS = (*SETTINGS, "name", "timeout", "task-id", "request-id")
_RUN_FLAGS = ("json", "dry-run", "stdin")
_AGENT_RUN_OPTIONS = (*SETTINGS, "session", "state", "folder", "mode", "timeout")


def _parse(
    words: list[str], valued: tuple[str, ...], flags: tuple[str, ...] = ()
) -> tuple[dict[str, Any], list[str]] | None:
    """Options and operands. None for anything else, which click then explains."""
    options: dict[str, Any] = {}
    operands: list[str] = []
    rest = iter(words)
    for word in rest:
        name, equals, value = word.removeprefix("--").partition("=")
        if word == "--":
            operands += rest
        elif not word.startswith("-"):
            operands.append(word)
        elif name in flags and not equals:
            options[name] = True
        elif name in valued and (given := value if equals else next(rest, "")):
            options[name] = given
        else:
            return None
    return options, operands


def command_of(words: Sequence[str], line: Sequence[str]) -> str:
    """One word is a shell's text. Several are a program and its arguments. `line` has the options too."""
    if len(words) == 1:
        return words[0]
    if list(line[-len(words) - 1 :]) != ["--", *words]:
        # Otherwise a program's own --yes or --dry-run would be taken for ours.
        raise InputError("put -- before a program and its arguments, or give the command as one quoted word.")
    import shlex

    program, *arguments = map(shlex.quote, words)
    # Left bare, the first would be taken for an assignment or one of the shell's own words.
    if program == words[0] and re.search("=|^(case|coproc|for|function|if|select|until|while)$", program):
        program = f"'{program}'"
    return " ".join((program, *arguments))


def _tell(message: str) -> None:
    print(f"executor: {printable(message)}", file=sys.stderr, flush=True)


def _seconds(given: str | float | None) -> float | None:
    try:
        return None if given is None else float(given)
    except ValueError:
        raise InputError(f"the timeout must be a number of seconds, not {given!r}.") from None


def _pass_through(events: Iterable[Any]) -> tuple[dict[str, Any], str]:
    """Gives the result and the workspace."""
    for event in events:
        if event["event"] == "progress":
            _tell(event["data"])
        elif event["event"] != "result":
            target = sys.stdout.buffer if event["event"] == "stdout" else sys.stderr.buffer
            target.write(a2b_base64(event["data"]))
            target.flush()
    result = event["result"]
    for remark in filter(None, (result["reason"], *result["notices"])):
        _tell(remark)
    return result, event["workspace"]


def _print_changes(result: dict[str, Any], workspace: str) -> None:
    """`console.print_changes` for a result's JSON form."""
    from executor.model import wording

    if result["diff"] is not None:
        print(printable(result["diff"]), end="", flush=True)
        _tell(wording.dry_run_summary(result["summary"]))
    else:
        place = "" if workspace == os.getcwd() else f" --workspace {agents.quote(workspace)}"
        not_undoable = sum(not change["undoable"] for change in result["changes"])
        _tell(wording.kept_summary(result["summary"], not_undoable, f"executor undo {result['id']}{place}"))


def _run_named(command: str, options: dict[str, Any]) -> int:
    """`options` has those that were given, by their names on the command line."""
    request = {
        "command": command,
        "open": client.opening_for(options),
        "timeout": _seconds(options.get("timeout")),
        "mode": "dry_run" if options.get("dry-run") else "run",
        "stream": None if options.get("json") else "base64",
        "request_id": options.get("request-id"),
        "task_id": options.get("task-id") or os.environ.get("EXECUTOR_TASK_ID") or None,
    }
    if options.get("stdin"):
        data = sys.stdin.buffer.read((64 << 20) + 1)
        if len(data) > 64 << 20:
            raise InputError("with --name, stdin may have at most 64 MiB.")
        request["stdin_base64"] = b2a_base64(data, newline=False).decode()
    name = options["name"]
    events = client.run_events(name, request, f"name-{name}", shared=True, idle=_NAMED_IDLE_SECONDS)
    if options.get("json"):
        (result,) = events
        print(json.dumps(result, indent=2))
        return int(result["status"])
    result, workspace = _pass_through(events)
    if result["diff"] is not None or result["changes"]:
        _print_changes(result, workspace)
    return int(result["status"])


def _run_for_agent(command: str, options: dict[str, Any]) -> int:
    """What the hook rewrites a call to."""
    # The agent's shell need not have the variables that its hooks have.
    os.environ["EXECUTOR_HOME"] = options["state"]
    key = hook.service_key(options)
    name = f"agent-{options['session']}"
    if "folder" in options:
        name += f"-{agents.checksum(options['folder'])}"
    request = {
        "command": command,
        "open": client.opening_for(options),
        "timeout": _seconds(options.get("timeout")),
        "clamp_timeout": True,
        "mode": options.get("mode", "run"),
        "stream": "base64",
        "task_id": os.environ.get("EXECUTOR_TASK_ID") or f"agent-{options['session']}",
    }
    result, _ = _pass_through(client.run_events(name, request, key, shared=False, idle=hook.IDLE_SECONDS))
    if result["approval_id"]:
        _tell(
            "Only the user can approve it, in a terminal of their own. Ask them, then run the same command."
        )
    return int(result["status"])


def _give_up(*_: object) -> None:
    raise ExecutorError("the hook took too long over this call.")


def answer_hook(agent: str, settings: dict[str, str], allow: bool) -> int:
    """Before a call, most agents take any status but 2 for leave to go ahead, so every failure there is 2."""
    called = None
    # An agent takes a hook that it has to kill for one that had no objection.
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(agents.HOOK_SECONDS - 30)
    try:
        called = hook.Hook(agent, json.loads(sys.stdin.buffer.read()), settings, allow)
        print(json.dumps(called.answer()), flush=True)
    except BaseException as error:
        reason = (
            str(error) if isinstance(error, ExecutorError) else f"the hook cannot use this call: {error!r}"
        )
        answer = called.about_failure(reason) if called else None
        if answer := answer or agents.AGENTS[agent].refusal(f"executor: {reason} Nothing ran."):
            print(json.dumps(answer), flush=True)
            return 0
        _tell(reason)
        return _BLOCK
    finally:
        signal.alarm(0)
    return 0


def _dispatch(words: list[str]) -> int | None:
    if words[0] == "run":
        options, operands = _parse(words[1:], _RUN_OPTIONS, _RUN_FLAGS) or ({}, [])
        return _run_named(command_of(operands, words), options) if "name" in options and operands else None
    if words[1:2] == ["run"]:
        options, operands = _parse(words[2:], _AGENT_RUN_OPTIONS) or ({}, [])
        complete = len(operands) == 1 and {"session", "state", "workspace"} <= options.keys()
        return _run_for_agent(operands[0], options) if complete else None
    options, operands = _parse(words[1:], SETTINGS, ("no-prompts", "json")) or ({}, [])
    if len(operands) == 1 and operands[0] in agents.AGENTS:
        settings = {name: options[name] for name in SETTINGS if name in options}
        return answer_hook(operands[0], settings, "no-prompts" in options)
    return None


def try_fast_path(words: list[str]) -> int | None:
    """The exit status, or None if these words are for the full command."""
    try:
        return _dispatch(words)
    except KeyboardInterrupt:
        # Leaving closes the connection, and the service kills the command.
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return _BROKEN_PIPE
    except (ExecutorError, OSError) as error:
        if "--json" in words:
            print(json.dumps({"error": getattr(error, "kind", type(error).__name__), "message": str(error)}))
        _tell(str(error))
        return _FAILED
