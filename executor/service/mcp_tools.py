"""The MCP server's tools. None of them approves anything, or changes the policy or the workspace."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from mcp import types
from pydantic import BaseModel, Field

from executor import AsyncSandbox, InputError, LogEntry, Outcome, Result, SqlResult
from executor.integrations.rendering import MAX_CHARACTERS, clip, followed_by, marked, report
from executor.model.changes import Change, summarize
from executor.model.result import OutputListener
from executor.model.rows import describe_counts
from executor.model.tabular import as_json_value
from executor.service.databases import Databases
from executor.service.pool import Slot
from executor.service.shapes import Arguments, Parameters, Timeout

_CHANGES_SHOWN = 50


class Shell(Arguments):
    command: str
    timeout: Timeout = None


class Python(Arguments):
    code: str
    timeout: Timeout = None


class Diff(Arguments):
    id: str | None = Field(None, description="An action's id. The default is the last that changed files.")


class Undo(Diff):
    back_to: bool = Field(False, description="Also take back every later action.")


class Job(Arguments):
    action: Literal["list", "read", "kill"] = "list"
    id: int | None = None


class OnDatabase(Arguments):
    database: str | None = Field(None, description="Needed only if there are several.")


class Sql(OnDatabase):
    sql: str
    parameters: Parameters = None
    dry_run: bool = Field(False, description="Run it, count what it writes, and roll it back.")
    timeout: Timeout = None


class SqlUndo(OnDatabase):
    id: str | None = Field(None, description="A write's id. The default is the last.")


def _object(**properties: object) -> dict[str, Any]:
    """Plain and flat: clients check each result against it, and models read it."""
    typed = {name: kind if isinstance(kind, dict) else {"type": kind} for name, kind in properties.items()}
    return {"type": "object", "properties": typed, "required": list(typed)}


_CHANGES = {"changes": "array", "changes_total": "integer"}
_RESULT = {
    "id": "string",
    "outcome": {"enum": [outcome.value for outcome in Outcome]},
    "exit_code": ["integer", "null"],
    "output": "string",
    "truncated": "boolean",
    "reason": "string",
    "notices": "array",
    "contained": "boolean",
    "approval_id": ["string", "null"],
    **_CHANGES,
}
_ENTRY = _object(id="string", undoes="array", notes="array", **_CHANGES)
_TEXT = _object(text="string")


def _answer(text: str, structured: dict[str, Any], failed: bool = False) -> types.CallToolResult:
    content = types.TextContent(text=text.encode(errors="replace").decode())
    return types.CallToolResult(content=[content], structured_content=_encodable(structured), is_error=failed)


def _encodable(value: Any) -> Any:
    """A file's name need not be UTF-8."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {key: _encodable(each) for key, each in value.items()}
    return [_encodable(each) for each in value] if isinstance(value, list | tuple) else value


def _changes(changes: tuple[Change, ...]) -> dict[str, Any]:
    shown = [{"path": change.path, "kind": change.kind.value} for change in changes[:_CHANGES_SHOWN]]
    return {"changes": shown, "changes_total": len(changes)}


def _rows_that_fit(result: SqlResult) -> list[object]:
    rows, room = [], MAX_CHARACTERS
    for row in map(as_json_value, result.rows):
        if (room := room - len(str(row))) < 0:
            break
        rows.append(row)
    return rows


def _what_changed(result: Result) -> str:
    if isinstance(result, SqlResult):
        counts = f"{result.state.value.replace('_', ' ')}: {describe_counts(result.counts)}."
        return (
            counts + f" sql_undo takes it back, with id {result.id}." * result.undoable
            if result.counts
            else ""
        )
    if result.diff is not None:
        return f"dry run: {summarize(result.changes)}. Nothing was kept."
    return f"{summarize(result.changes)}. Its id, for diff and undo: {result.id}" if result.changes else ""


def present(outcome: Result | LogEntry | str) -> types.CallToolResult:
    """Some clients show the model only the text, and some only the structure, so each is complete."""
    if isinstance(outcome, str):
        text = clip(outcome, MAX_CHARACTERS)
        return _answer(text or "(nothing)", {"text": text})
    if isinstance(outcome, LogEntry):
        said = f"Took back {', '.join(outcome.undoes) or 'nothing'}: {summarize(outcome.changes)}.\n"
        about = {name: getattr(outcome, name) for name in ("id", "undoes", "notes")}
        return _answer(said + marked(outcome.notes), {**about, **_changes(outcome.changes)})
    # A statement's rows have fields of their own.
    output = outcome.stderr if isinstance(outcome, SqlResult) else outcome.stdout + outcome.stderr
    structured = {
        **{name: getattr(outcome, name) for name in _RESULT if hasattr(outcome, name)},
        **_changes(outcome.changes),
        "outcome": outcome.outcome.value,
        "output": clip(output, MAX_CHARACTERS),
        "truncated": outcome.truncated or len(output) > MAX_CHARACTERS,
    }
    text = report(outcome, MAX_CHARACTERS)
    if outcome.diff is not None:
        structured["diff"] = clip(outcome.diff, MAX_CHARACTERS)
        text = followed_by(text, structured["diff"])
    if isinstance(outcome, SqlResult):
        rows = _rows_that_fit(outcome)
        structured |= {"columns": outcome.columns, "rows": rows, **outcome.details()}
        structured["truncated"] |= len(rows) < len(outcome.rows)
    return _answer(followed_by(text, marked([_what_changed(outcome)])), structured, outcome.status != 0)


@dataclass(frozen=True, slots=True)
class Use:
    """What one call of a tool has to work with."""

    slot: Callable[[], Awaitable[Slot]]
    databases: Databases
    on_output: OutputListener

    async def sandbox(self) -> AsyncSandbox:
        return (await self.slot()).box


async def shell(use: Use, given: Shell) -> Result:
    """Run a bash command in the project's sandbox. The folder, variables and functions carry over between calls.
    Changes to the project's files are real, and `undo` takes them back. There is no terminal and no stdin.
    End a server with `&` to leave it running, and see `job`. A held command waits for the user's approval."""
    box = await use.sandbox()
    return await box.run(given.command, given.timeout, merge_stderr=True, on_output=use.on_output)


async def python(use: Use, given: Python) -> Result:
    """Run Python in the same sandbox, in a session that keeps its names. The last expression's value is printed."""
    box = await use.sandbox()
    return await box.run_python(given.code, given.timeout, merge_stderr=True, on_output=use.on_output)


async def dry_run(use: Use, given: Shell) -> Result:
    """Run a bash command on a throwaway copy, with no network, and show its output and diff. Nothing is kept."""
    box = await use.sandbox()
    return await box.dry_run(given.command, given.timeout, merge_stderr=True, on_output=use.on_output)


async def diff(use: Use, given: Diff) -> str:
    """Show what an action changed in the project's files."""
    return await (await use.slot()).diff(given.id)


async def undo(use: Use, given: Undo) -> LogEntry:
    """Take back an action's changes to the project's files. It refuses rather than lose later work."""
    return await (await use.sandbox()).undo(given.id, back_to=given.back_to)


async def job(use: Use, given: Job) -> str:
    """List the jobs that were started with `&`, read one's new output, or kill one."""
    box = await use.sandbox()
    if given.action == "list":
        line = "{id}  {state}  {command}\n"
        jobs = [
            (each, "running" if each.running else f"exit code {each.exit_code}") for each in await box.jobs()
        ]
        return "".join(line.format(state=state, **asdict(each)) for each, state in jobs)
    if given.id is None:
        raise InputError(f"to {given.action} a job, give its id.")
    if given.action == "read":
        return await box.read_job(given.id)
    await box.kill_job(given.id)
    return f"Killed job {given.id}."


async def sql(use: Use, given: Sql) -> Result:
    """Run one SQL statement, or a script as one transaction. A large or irreversible write waits for the user's
    approval."""
    database = await use.databases.get(given.database)
    perform = database.dry_run if given.dry_run else database.run
    return await perform(given.sql, given.parameters, timeout=given.timeout)


async def sql_schema(use: Use, given: OnDatabase) -> str:
    """List the tables and views, with their columns and keys."""
    return str(await (await use.databases.get(given.database)).schema())


async def sql_undo(use: Use, given: SqlUndo) -> LogEntry:
    """Take back a committed write. It refuses rather than lose later work."""
    return await (await use.databases.get(given.database)).undo(given.id)


@dataclass(frozen=True, slots=True)
class Tool:
    perform: Callable[[Use, Any], Awaitable[Result | LogEntry | str]]
    takes: type[BaseModel]
    listing: types.Tool


def _tool(
    perform: Callable[[Use, Any], Awaitable[Result | LogEntry | str]],
    gives: dict[str, Any],
    *,
    read_only: bool = False,
    harmless: bool = False,
    open_world: bool = False,
    more: str = "",
) -> Tool:
    takes = perform.__annotations__["given"]
    listing = types.Tool(
        name=perform.__name__,
        description=" ".join((perform.__doc__ or "").split()) + more,
        input_schema=takes.model_json_schema(),
        output_schema=gives,
        annotations=types.ToolAnnotations(
            read_only_hint=read_only,
            destructive_hint=not (read_only or harmless),
            idempotent_hint=read_only,
            open_world_hint=open_world,
        ),
    )
    return Tool(perform, takes, listing)


def tools(networked: bool, writable: bool, dialects: dict[str, str]) -> dict[str, Tool]:
    """`networked` says whether the policy can grant any network access, and `writable` any change of the workspace."""
    harmless = not (networked or writable)
    result = _object(**_RESULT)
    offered = [
        _tool(shell, result, harmless=harmless, open_world=networked),
        _tool(python, result, harmless=harmless, open_world=networked),
        _tool(dry_run, result, read_only=True),
        _tool(diff, _TEXT, read_only=True),
        _tool(undo, _ENTRY),
        _tool(job, _TEXT),
    ]
    if dialects:
        names = f" Databases: {', '.join(f'{name} ({dialect})' for name, dialect in dialects.items())}."
        rows = _object(**_RESULT, columns="array", rows="array", state="string", counts="array")
        # A server's role may be able to reach beyond the database.
        remote = set(dialects.values()) != {"sqlite"}
        offered += [
            _tool(sql, rows, open_world=remote, more=names),
            _tool(sql_schema, _TEXT, read_only=True, more=names),
            _tool(sql_undo, _ENTRY),
        ]
    return {tool.listing.name: tool for tool in offered}
