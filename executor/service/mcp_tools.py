"""The MCP server's tools. None of them approves anything, or changes the policy or the workspace."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from mcp import types
from pydantic import BaseModel, Field

from executor import AsyncSandbox, Change, InputError, LogEntry, Outcome, Result, SqlResult
from executor.model import wording
from executor.model.result import OutputListener
from executor.model.tabular import as_json_value
from executor.model.wording import MAX_CHARACTERS, clip, marked
from executor.service.databases import Caller, NamedDatabases
from executor.service.pool import NamedSandbox
from executor.service.schemas import Parameters, StrictModel, Timeout

_CHANGES_SHOWN = 50


class ShellArguments(StrictModel):
    command: str
    timeout: Timeout = None


class PythonArguments(StrictModel):
    code: str
    timeout: Timeout = None


class DiffArguments(StrictModel):
    id: str | None = Field(
        None,
        description="An action's id, a checkpoint, or FROM..TO. The default is the last that changed files.",
    )
    paths: list[str] | None = Field(
        None, description="Only these files and folders, relative to the project."
    )


class UndoArguments(DiffArguments):
    id: str | None = Field(
        None, description="An action's id, or a checkpoint. The default is the last that changed files."
    )
    back_to: bool = Field(False, description="Also take back every later action.")


class CheckpointArguments(StrictModel):
    name: str | None = Field(None, description="One that is in use moves here. The default is numbered.")


class JobArguments(StrictModel):
    action: Literal["list", "read", "kill"] = "list"
    id: int | None = None


class PublishArguments(StrictModel):
    port: int = Field(ge=1, le=65535, description="The port that the server listens on in the sandbox.")
    close: bool = Field(False, description="Stop publishing it.")


class OnDatabaseArguments(StrictModel):
    database: str | None = Field(None, description="Needed only if there are several.")
    session: str | None = Field(None, description="Leave it out, unless an answer tells you to give it.")


class SqlArguments(OnDatabaseArguments):
    sql: str
    parameters: Parameters = None
    dry_run: bool = Field(False, description="Run it, count what it writes, and roll it back.")
    timeout: Timeout = None


class SqlUndoArguments(OnDatabaseArguments):
    id: str | None = Field(
        None, description="A write's id, or a COMMIT's. The default is the last write by anyone."
    )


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


def _result_fields(result: Result) -> dict[str, Any]:
    # A statement's rows have fields of their own.
    output = result.stderr if isinstance(result, SqlResult) else result.stdout + result.stderr
    fields = {
        **{name: getattr(result, name) for name in _RESULT if hasattr(result, name)},
        **_changes(result.changes),
        "outcome": result.outcome.value,
        "output": clip(output, MAX_CHARACTERS),
        "truncated": result.truncated or len(output) > MAX_CHARACTERS,
    }
    if result.diff is not None:
        fields["diff"] = clip(result.diff, MAX_CHARACTERS)
    if isinstance(result, SqlResult):
        rows = _rows_that_fit(result)
        fields |= {"columns": result.columns, "rows": rows, **result.details()}
        fields["truncated"] |= len(rows) < len(result.rows)
    return fields


def present_result(result: Result) -> types.CallToolResult:
    """Some clients show the model only the text, and some only the structure, so each is complete."""
    fields = _result_fields(result)
    if isinstance(result, SqlResult):
        summary = wording.row_summary(result, f"sql_undo, with id {result.id}")
    else:
        summary = wording.file_summary(result, f"undo, with id {result.id}")
    text = wording.followed_by(wording.report(result, MAX_CHARACTERS), fields.get("diff", ""))
    return _answer(wording.followed_by(text, marked(summary)), fields, result.status != 0)


def present_refusal(held: Result) -> types.CallToolResult:
    """A held action that the user has just refused. It is not sent again, since it might no longer be held."""
    reason = wording.refused_by_user(held.plan)
    fields = _result_fields(held) | {"outcome": Outcome.DENIED.value, "reason": reason, "approval_id": None}
    return _answer(marked(reason, *held.notices), fields, failed=True)


def _present_text(text: str) -> types.CallToolResult:
    text = clip(text, MAX_CHARACTERS)
    return _answer(text or "(nothing)", {"text": text})


def _present_undo(entry: LogEntry, sql: bool = False) -> types.CallToolResult:
    text = f"{wording.undo_summary(entry, sql=sql)}\n{'' if sql else marked(*entry.notes)}"
    return _answer(
        text, {"id": entry.id, "undoes": entry.undoes, "notes": entry.notes, **_changes(entry.changes)}
    )


@dataclass(frozen=True, slots=True)
class ToolContext:
    """What one call of a tool has to work with. The sandbox opens at its first use."""

    sandbox: Callable[[], Awaitable[NamedSandbox]]
    databases: NamedDatabases
    on_output: OutputListener
    # Who calls, where the transport can tell.
    client: str | None
    # Whether the user has just said yes to this call's `Question`.
    is_approved: bool = False

    async def box(self) -> AsyncSandbox:
        return (await self.sandbox()).box

    def caller(self, given: OnDatabaseArguments) -> Caller:
        if self.client is not None:
            return Caller(self.client)
        how = f'give "session": "{secrets.token_hex(8)}" with this and every later SQL call'
        return Caller(f"session {given.session}" if given.session else None, None, how)


@dataclass(frozen=True, slots=True)
class Question:
    """For a tool that does nothing without the user's yes. `otherwise` is its answer when there is none."""

    text: str
    otherwise: types.CallToolResult


# A result stays as it is, since the server may have to ask about it first.
ToolOutcome = Result | Question | types.CallToolResult
Handler = Callable[[ToolContext, Any], Awaitable[ToolOutcome]]


async def shell(context: ToolContext, given: ShellArguments) -> Result:
    """Run a bash command in the project's sandbox. The folder, variables and functions carry over between calls.
    Changes to the project's files are real, and `undo` takes them back. There is no terminal and no stdin.
    End a server with `&` to leave it running, and see `job`. A held command waits for the user's approval."""
    box = await context.box()
    return await box.run(given.command, given.timeout, merge_stderr=True, on_output=context.on_output)


async def python(context: ToolContext, given: PythonArguments) -> Result:
    """Run Python in the same sandbox, in a session that keeps its names. The last expression's value is printed."""
    box = await context.box()
    return await box.run_python(given.code, given.timeout, merge_stderr=True, on_output=context.on_output)


async def dry_run(context: ToolContext, given: ShellArguments) -> Result:
    """Run a bash command on a throwaway copy, with no network, and show its output and diff. Nothing is kept."""
    box = await context.box()
    return await box.dry_run(given.command, given.timeout, merge_stderr=True, on_output=context.on_output)


async def diff(context: ToolContext, given: DiffArguments) -> types.CallToolResult:
    """Show what an action changed in the project's files, or what all have since a checkpoint."""
    return _present_text(await (await context.sandbox()).diff(given.id, given.paths or ()))


async def checkpoint(context: ToolContext, given: CheckpointArguments) -> types.CallToolResult:
    """Name the present state of the project's files, so that `undo` can take back every action after it."""
    entry = await (await context.box()).checkpoint(given.name)
    return _answer(f"Checkpoint {entry.text}.", {"id": entry.id, "name": entry.text})


async def undo(context: ToolContext, given: UndoArguments) -> types.CallToolResult:
    """Take back an action's changes to the project's files, or all since a checkpoint. It refuses rather than lose
    later work."""
    box = await context.box()
    return _present_undo(await box.undo(given.id, back_to=given.back_to, paths=given.paths))


async def job(context: ToolContext, given: JobArguments) -> types.CallToolResult:
    """List the jobs that were started with `&`, read one's new output, or kill one."""
    box = await context.box()
    if given.action == "list":
        return _present_text("".join(f"{wording.job_line(each)}\n" for each in await box.jobs()))
    if given.id is None:
        raise InputError(f"to {given.action} a job, give its id.")
    if given.action == "read":
        return _present_text(await box.read_job(given.id))
    await box.kill_job(given.id)
    return _present_text(f"Killed job {given.id}.")


async def publish(context: ToolContext, given: PublishArguments) -> Question | types.CallToolResult:
    """Let the user's browser reach a server in the sandbox, at localhost. The user is asked first."""
    box = await context.box()
    if given.close:
        await box.unpublish(given.port)
        return _present_text(f"Closed port {given.port}.")
    if not (context.is_approved or given.port in box.published):
        question = (
            f"Open port {given.port} of the sandbox in {wording.one_line(box.workspace)} on this machine's "
            "localhost? Its commands are not contained while it is open."
        )
        refusal = (
            "The port was not published, as the user did not approve that. "
            f"They can do it with: executor policy allow --publish {given.port}"
        )
        return Question(question, _answer(refusal, {"text": refusal}, failed=True))
    return _present_text(f"Port {given.port} is at localhost:{await box.publish(given.port)} for the user.")


async def sql(context: ToolContext, given: SqlArguments) -> Result:
    """Run SQL: one statement, or a script, which is all or nothing. A write commits at once, and `sql_undo` takes
    it back by its id, schema changes too. A large or irreversible write waits for the user's approval.
    For a transaction over several calls, send BEGIN, then the statements, then COMMIT or ROLLBACK. Until COMMIT
    the state is `open` and nothing is kept; a failed statement or a long pause rolls it all back; its undo is one.
    Settings such as search_path last. Long or exact numbers come as strings, and can be passed back so."""
    database, caller = context.databases.find(given.database), context.caller(given)
    return await database.run(caller, given.sql, given.parameters, given.dry_run, timeout=given.timeout)


async def sql_schema(context: ToolContext, given: OnDatabaseArguments) -> types.CallToolResult:
    """List the tables and views, with their columns and keys."""
    async with context.databases.find(given.database).use(context.caller(given)) as database:
        return _present_text(str(await database.schema()))


async def sql_undo(context: ToolContext, given: SqlUndoArguments) -> types.CallToolResult:
    """Take back a committed write, migration or transaction whose result was `undoable`. It refuses rather than
    lose later work, so take back the newest first. Inside a transaction, send ROLLBACK instead."""
    async with context.databases.find(given.database).use(context.caller(given)) as database:
        return _present_undo(await database.undo(given.id), sql=True)


@dataclass(frozen=True, slots=True)
class McpTool:
    perform: Handler
    takes: type[BaseModel]
    listing: types.Tool


def _tool(
    perform: Handler,
    gives: dict[str, Any],
    *,
    read_only: bool = False,
    harmless: bool = False,
    open_world: bool = False,
    more: str = "",
) -> McpTool:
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
    return McpTool(perform, takes, listing)


def sandbox_tools(networked: bool, writable: bool) -> list[McpTool]:
    """`networked` says whether the policy can grant any network access, and `writable` any change of the workspace."""
    harmless = not (networked or writable)
    result = _object(**_RESULT)
    return [
        _tool(shell, result, harmless=harmless, open_world=networked),
        _tool(python, result, harmless=harmless, open_world=networked),
        _tool(dry_run, result, read_only=True),
        _tool(diff, _TEXT, read_only=True),
        _tool(checkpoint, _object(id="string", name="string"), harmless=True),
        _tool(undo, _ENTRY),
        _tool(job, _TEXT),
        _tool(publish, _TEXT, harmless=True, open_world=True),
    ]


def database_tools(dialects: dict[str, str]) -> list[McpTool]:
    if not dialects:
        return []
    names = f" Databases: {', '.join(f'{name} ({dialect})' for name, dialect in dialects.items())}."
    rows = _object(**_RESULT, columns="array", rows="array", state="string", counts="array")
    # A server's role may be able to reach beyond the database.
    remote = set(dialects.values()) != {"sqlite"}
    return [
        _tool(sql, rows, open_world=remote, more=names),
        _tool(sql_schema, _TEXT, read_only=True, more=names),
        _tool(sql_undo, _ENTRY),
    ]
