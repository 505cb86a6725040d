"""The service's HTTP operations. Each is declared once, for routing, validation and the OpenAPI schema."""

import asyncio
import base64
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response

from executor import Approvals, AsyncDatabase, FileError, History, InputError, Result
from executor.model.changes import summarize
from executor.model.result import Output
from executor.service import shapes
from executor.service.access import APPROVALS, HEALTH
from executor.service.background import run_in_background
from executor.service.databases import Databases
from executor.service.pool import Calls, Pool, Slot
from executor.service.replies import Events
from executor.shell.sandbox import StreamOptions

BYTES, METRICS = "application/octet-stream", "text/plain; version=0.0.4"
_SANDBOX, _DATABASE = "/v1/sandboxes/{name}", "/v1/databases/{name}"
_LOG_ENTRIES = 100


@cache
def package_version() -> str:
    return version("contained-executor")


@dataclass
class Service:
    pool: Pool
    databases: Databases
    database_calls: Calls
    outcomes: Counter[str] = field(default_factory=Counter)
    statuses: Counter[int] = field(default_factory=Counter)
    action_seconds: float = 0

    def report(self, result: Result) -> dict[str, object]:
        self.outcomes[result.outcome.value] += 1
        self.action_seconds += result.seconds
        return {**result.to_dict(), "status": result.status, "summary": summarize(result.changes)}

    async def close(self) -> None:
        await asyncio.gather(self.pool.close_all(), self.database_calls.cancel())
        await self.databases.close()


@dataclass(frozen=True, slots=True)
class Call:
    """`values` are those of the path and the query."""

    service: Service
    values: dict[str, str]
    body: Any
    events: Events

    @asynccontextmanager
    async def sandbox(self, opening: shapes.Opening | None = None) -> AsyncIterator[Slot]:
        pool, name = self.service.pool, self.values["name"]
        slot = pool.find(name) if opening is None else pool.ensure(name, opening)
        with slot.calls.admit():
            is_new = not slot.opened.done()
            await slot.ready(self.events.progress)
            if is_new:
                start = (opening and opening.folder) or slot.workspace
                self.events.progress(f"opened a sandbox, with a new shell in {start}")
            yield slot

    @asynccontextmanager
    async def database(self) -> AsyncIterator[AsyncDatabase]:
        with self.service.database_calls.admit():
            yield await self.service.databases.get(self.values["name"])

    @property
    def job(self) -> int:
        id = self.values["id"]
        if not (id.isascii() and id.isdigit() and len(id) < 10):
            raise InputError(f"a job's id is a number, not {id[:80]!r}.")
        return int(id)


Perform = Callable[[Call], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class Operation:
    """`takes` and `gives` are models of JSON, or media types. `query` maps a name to whether it is required."""

    method: str
    path: str
    takes: type[BaseModel] | str | None
    gives: type[BaseModel] | str
    query: dict[str, bool]
    perform: Perform


OPERATIONS: list[Operation] = []


def _operation(
    route: str, gives: type[BaseModel] | str, takes: type[BaseModel] | str | None = None, /, **query: bool
) -> Callable[[Perform], Perform]:
    def declare(perform: Perform) -> Perform:
        method, path = route.split()
        OPERATIONS.append(Operation(method, path, takes, gives, query, perform))
        return perform

    return declare


@_operation(f"GET {HEALTH}", shapes.Health)
async def health(call: Call) -> object:
    """Whether the service answers. Needs no token."""
    return {"status": "ok", "version": package_version()}


@_operation("GET /metrics", METRICS)
async def metrics(call: Call) -> object:
    """Counters and gauges, in Prometheus's text format."""
    service, pool = call.service, call.service.pool
    families: list[tuple[str, str, dict[str, float]]] = [
        ("sandboxes", "gauge", {"": len(pool.slots)}),
        ("sandboxes_limit", "gauge", {"": pool.capacity.sandboxes}),
        ("sandboxes_opened_total", "counter", {"": pool.opened}),
        ("calls", "gauge", {"": sum(len(slot.calls.tasks) for slot in pool.slots.values())}),
        ("actions_total", "counter", {f'{{outcome="{key}"}}': n for key, n in service.outcomes.items()}),
        ("action_seconds_total", "counter", {"": service.action_seconds}),
        ("requests_total", "counter", {f'{{status="{key}"}}': n for key, n in service.statuses.items()}),
    ]
    lines = []
    for name, kind, samples in families:
        lines.append(f"# TYPE executor_{name} {kind}\n")
        lines += [f"executor_{name}{labels} {value}\n" for labels, value in samples.items()]
    return Response("".join(lines), media_type=METRICS)


@_operation("GET /v1/sandboxes", shapes.Sandboxes)
async def list_sandboxes(call: Call) -> object:
    """The open sandboxes."""
    return {"sandboxes": [slot.describe() for slot in call.service.pool.slots.values()]}


@_operation(f"PUT {_SANDBOX}", shapes.Sandbox, shapes.Opening)
async def open_sandbox(call: Call) -> object:
    """Open a sandbox, unless it is open."""
    async with call.sandbox(call.body) as slot:
        pass
    return slot.describe()


@_operation(f"DELETE {_SANDBOX}", shapes.Done)
async def close_sandbox(call: Call) -> object:
    """End its calls and processes. The journal stays."""
    await call.service.pool.close(call.values["name"])
    return {}


def _options(call: Call) -> StreamOptions:
    body: shapes.Action = call.body
    call.events.encoding = body.stream
    return StreamOptions(
        merge_stderr=body.merge_stderr,
        on_output=call.events.on_output if body.stream else None,
        request_id=body.request_id,
        task_id=body.task_id,
    )


def _timeout(body: shapes.Action, slot: Slot) -> float | None:
    return min(body.timeout, slot.longest_timeout) if body.clamp_timeout and body.timeout else body.timeout


def _outcome(call: Call, slot: Slot, result: Result) -> object:
    if not call.body.stream:
        return call.service.report(result)
    # The events had all of it.
    result = replace(result, out=Output(size=result.out.size), err=Output(size=result.err.size))
    report = {**call.service.report(result), "stdout": "", "stderr": "", "truncated": False}
    return {"event": "result", "result": report, "workspace": slot.workspace}


def _stdin(body: shapes.Run) -> str | bytes | None:
    if body.stdin_base64 is None:
        return body.stdin
    if body.stdin is not None:
        raise InputError("give stdin or stdin_base64, not both.")
    try:
        return base64.b64decode(body.stdin_base64, validate=True)
    except ValueError as error:
        raise InputError(f"stdin_base64 is not base64: {error}.") from None


@_operation(f"POST {_SANDBOX}/run", shapes.Result, shapes.Run)
async def run(call: Call) -> object:
    """Run a shell command. Held, denied and failed commands are results too. Disconnecting kills the command."""
    body: shapes.Run = call.body
    options = _options(call)
    options["stdin"] = _stdin(body)
    if body.mode == "background" and (body.timeout is not None or not body.stream):
        raise InputError("a command in the background needs `stream`, and takes no timeout.")
    async with call.sandbox(body.open) as slot:
        if body.mode == "background":

            async def emit(data: bytes) -> None:
                await asyncio.to_thread(call.events.on_output, "stdout", data)

            return _outcome(call, slot, await run_in_background(slot, body.command, emit, **options))
        perform = slot.box.dry_run if body.mode == "dry_run" else slot.box.run
        async with slot.turn:
            return _outcome(call, slot, await perform(body.command, _timeout(body, slot), **options))


@_operation(f"POST {_SANDBOX}/python", shapes.Result, shapes.Python)
async def run_python(call: Call) -> object:
    """Run Python in a session that keeps its names."""
    options = _options(call)
    async with call.sandbox(call.body.open) as slot, slot.turn:
        return _outcome(
            call, slot, await slot.box.run_python(call.body.code, _timeout(call.body, slot), **options)
        )


@_operation(f"POST {_SANDBOX}/plan", shapes.Plan, shapes.Command)
async def plan(call: Call) -> object:
    """What the gate would decide. Runs nothing."""
    async with call.sandbox() as slot:
        return (await slot.box.plan(call.body.command)).to_dict()


@_operation(f"POST {_SANDBOX}/interrupt", shapes.Done)
async def interrupt(call: Call) -> object:
    """Kill the running action. Its call returns a result."""
    slot = call.service.pool.find(call.values["name"])
    slot.box.interrupt()
    return {}


@_operation(f"POST {_SANDBOX}/restart", shapes.Done)
async def restart(call: Call) -> object:
    """A fresh shell. Jobs and the Python session end."""
    async with call.sandbox() as slot:
        await slot.box.restart()
    return {}


@_operation(f"GET {_SANDBOX}/verify", shapes.Verification)
async def verify(call: Call) -> object:
    """Every check of the containment, with what it observed."""
    async with call.sandbox() as slot:
        return (await slot.box.verify()).to_dict()


@_operation(f"GET {_SANDBOX}/log", shapes.Log)
async def log(call: Call) -> object:
    """The workspace's last 100 actions that changed files, newest first."""
    async with call.sandbox() as slot:
        entries = await asyncio.to_thread(History(slot.workspace).log, _LOG_ENTRIES)
    return {"entries": [asdict(entry) for entry in entries]}


@_operation(f"GET {_SANDBOX}/diff", shapes.Text, id=False)
async def diff(call: Call) -> object:
    """What an action changed, or the last one."""
    async with call.sandbox() as slot:
        return {"text": await slot.diff(call.values.get("id"))}


@_operation(f"POST {_SANDBOX}/undo", shapes.LogEntry, shapes.UndoFiles)
async def undo(call: Call) -> object:
    """Take back an action. Answers 409 rather than lose later work."""
    async with call.sandbox() as slot:
        return asdict(await slot.box.undo(**dict(call.body)))


@_operation(f"GET {_SANDBOX}/file", BYTES, path=True)
async def read_file(call: Call) -> object:
    """A file's bytes, as the sandbox sees them."""
    async with call.sandbox() as slot:
        return Response(await slot.box.read_file(call.values["path"]), media_type=BYTES)


@_operation(f"PUT {_SANDBOX}/file", shapes.Result, BYTES, path=True)
async def write_file(call: Call) -> object:
    """Create or overwrite a file. It is gated and journalled like a command."""
    async with call.sandbox() as slot:
        result = await slot.box.write_file(call.values["path"], call.body)
    if error := FileError.of(result):
        raise error
    return call.service.report(result)


@_operation(f"GET {_SANDBOX}/jobs", shapes.Jobs)
async def list_jobs(call: Call) -> object:
    """The background jobs."""
    async with call.sandbox() as slot:
        return {"jobs": [asdict(job) for job in await slot.box.jobs()]}


@_operation(f"POST {_SANDBOX}/jobs/{{id}}/read", shapes.Text)
async def read_job(call: Call) -> object:
    """What a job has written since the last call."""
    async with call.sandbox() as slot:
        return {"text": await slot.box.read_job(call.job)}


@_operation(f"DELETE {_SANDBOX}/jobs/{{id}}", shapes.Done)
async def kill_job(call: Call) -> object:
    """Kill a job."""
    async with call.sandbox() as slot:
        await slot.box.kill_job(call.job)
    return {}


@_operation(f"POST {_DATABASE}/run", shapes.SqlResult, shapes.Sql)
async def run_sql(call: Call) -> object:
    """Run one statement, or a script as one transaction."""
    arguments = dict(call.body)
    async with call.database() as database:
        perform = database.dry_run if arguments.pop("dry_run") else database.run
        return call.service.report(await perform(**arguments))


@_operation(f"POST {_DATABASE}/undo", shapes.LogEntry, shapes.Undo)
async def undo_sql(call: Call) -> object:
    """Take back a committed write."""
    async with call.database() as database:
        return asdict(await database.undo(**dict(call.body)))


@_operation(f"GET {_DATABASE}/schema", shapes.Text)
async def describe_database(call: Call) -> object:
    """The tables and views, written for a prompt."""
    async with call.database() as database:
        return {"text": str(await database.schema())}


@_operation(f"GET {APPROVALS}", shapes.Tickets)
async def list_approvals(call: Call) -> object:
    """The held actions that wait. Needs the approve token."""
    return {"approvals": [ticket.to_dict() for ticket in await asyncio.to_thread(Approvals().pending)]}


@_operation(f"POST {APPROVALS}/{{id}}", shapes.Ticket, shapes.Verdict)
async def decide(call: Call) -> object:
    """Approve or reject a held action. Once approved it runs one time, when it is sent again."""
    queue, verdict = Approvals(), call.body
    answer = queue.approve if verdict.approve else queue.reject
    return (await asyncio.to_thread(answer, call.values["id"], by=verdict.by, note=verdict.note)).to_dict()
