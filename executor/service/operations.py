"""The service's HTTP operations. Each is declared once, for routing, validation and the OpenAPI schema."""

import asyncio
import base64
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response

from executor import Approvals, FileError, History, InputError, Result
from executor.model.changes import summarize
from executor.model.result import Output
from executor.service import schemas
from executor.service.access import APPROVALS, HEALTH
from executor.service.background import run_in_background
from executor.service.databases import Caller, NamedDatabase, NamedDatabases
from executor.service.pool import ActiveCalls, NamedSandbox, SandboxPool
from executor.service.replies import EventStream
from executor.shell.sandbox import StreamOptions
from executor.shell.told import without_repeats

BYTES, METRICS = "application/octet-stream", "text/plain; version=0.0.4"
_SANDBOX, _DATABASE = "/v1/sandboxes/{name}", "/v1/databases/{name}"
_LOG_ENTRIES = 100


@cache
def package_version() -> str:
    return version("contained-executor")


@dataclass
class ServiceState:
    pool: SandboxPool
    databases: NamedDatabases
    database_calls: ActiveCalls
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
class ApiCall:
    """`values` are those of the path and the query."""

    service: ServiceState
    values: dict[str, str]
    body: Any
    events: EventStream

    @asynccontextmanager
    async def sandbox(self, opening: schemas.OpeningBody | None = None) -> AsyncIterator[NamedSandbox]:
        pool, name = self.service.pool, self.values["name"]
        sandbox = pool.find(name) if opening is None else pool.ensure(name, opening)
        with sandbox.calls.admit():
            async with sandbox.ready(self.events.progress):
                if sandbox.new_shell_in and isinstance(self.body, schemas.ActionBody):
                    self.events.progress(f"opened a sandbox, with a new shell in {sandbox.new_shell_in}")
                    sandbox.new_shell_in = None
                yield sandbox

    @contextmanager
    def database(self, task_id: str | None) -> Iterator[tuple[NamedDatabase, Caller]]:
        """A connection says nothing about who calls: clients pool them, and proxies share them."""
        caller = Caller(task_id or None, task_id, "give the same `task_id` with each call")
        with self.service.database_calls.admit():
            yield self.service.databases.find(self.values["name"]), caller

    def number(self, name: str, noun: str) -> int:
        text = self.values[name]
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise InputError(f"{noun} is a number, not {text[:80]!r}.")
        return int(text)

    @property
    def job(self) -> int:
        return self.number("id", "a job's id")


Perform = Callable[[ApiCall], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class ApiOperation:
    """`takes` and `gives` are models of JSON, or media types. `query` maps a name to whether it is required."""

    method: str
    path: str
    takes: type[BaseModel] | str | None
    gives: type[BaseModel] | str
    query: dict[str, bool]
    perform: Perform


OPERATIONS: list[ApiOperation] = []


def _operation(
    route: str, gives: type[BaseModel] | str, takes: type[BaseModel] | str | None = None, /, **query: bool
) -> Callable[[Perform], Perform]:
    def declare(perform: Perform) -> Perform:
        method, path = route.split()
        OPERATIONS.append(ApiOperation(method, path, takes, gives, query, perform))
        return perform

    return declare


@_operation(f"GET {HEALTH}", schemas.HealthBody)
async def health(call: ApiCall) -> object:
    """Whether the service answers. Needs no token."""
    return {"status": "ok", "version": package_version()}


@_operation("GET /metrics", METRICS)
async def metrics(call: ApiCall) -> object:
    """Counters and gauges, in Prometheus's text format."""
    service, pool = call.service, call.service.pool
    families: list[tuple[str, str, dict[str, float]]] = [
        ("sandboxes", "gauge", {"": len(pool.sandboxes)}),
        ("sandboxes_limit", "gauge", {"": pool.capacity.sandboxes}),
        ("sandboxes_opened_total", "counter", {"": pool.opened}),
        ("calls", "gauge", {"": sum(len(sandbox.calls.tasks) for sandbox in pool.sandboxes.values())}),
        ("actions_total", "counter", {f'{{outcome="{key}"}}': n for key, n in service.outcomes.items()}),
        ("action_seconds_total", "counter", {"": service.action_seconds}),
        ("requests_total", "counter", {f'{{status="{key}"}}': n for key, n in service.statuses.items()}),
    ]
    lines = []
    for name, kind, samples in families:
        lines.append(f"# TYPE executor_{name} {kind}\n")
        lines += [f"executor_{name}{labels} {value}\n" for labels, value in samples.items()]
    return Response("".join(lines), media_type=METRICS)


@_operation("GET /v1/sandboxes", schemas.SandboxesBody)
async def list_sandboxes(call: ApiCall) -> object:
    """The open sandboxes."""
    return {"sandboxes": [sandbox.describe() for sandbox in call.service.pool.sandboxes.values()]}


@_operation(f"PUT {_SANDBOX}", schemas.SandboxBody, schemas.OpeningBody)
async def open_sandbox(call: ApiCall) -> object:
    """Open a sandbox, unless it is open."""
    async with call.sandbox(call.body) as sandbox:
        pass
    return sandbox.describe()


@_operation(f"DELETE {_SANDBOX}", schemas.DoneBody)
async def close_sandbox(call: ApiCall) -> object:
    """End its calls and processes. The journal stays."""
    await call.service.pool.close(call.values["name"])
    return {}


def _timeout(body: schemas.ActionBody, sandbox: NamedSandbox) -> float | None:
    return min(body.timeout, sandbox.longest_timeout) if body.clamp_timeout and body.timeout else body.timeout


def _options(call: ApiCall, sandbox: NamedSandbox, stdin: str | bytes | None = None) -> StreamOptions:
    body: schemas.ActionBody = call.body
    timeout = _timeout(body, sandbox) or sandbox.longest_timeout
    options = StreamOptions(
        merge_stderr=body.merge_stderr,
        on_output=call.events.listener(timeout) if body.stream else None,
        request_id=body.request_id,
        task_id=body.task_id,
    )
    if stdin is not None:
        options["stdin"] = stdin
    return options


def _answer(call: ApiCall, sandbox: NamedSandbox, result: Result, lost_reason: str = "") -> object:
    sandbox.policy_in_force = result.plan.policy
    if not call.body.stream:
        return call.service.report(result)
    if call.body.open and call.body.open.caller:
        # A command line of ours, whose sandbox may have been closed and opened since it last heard.
        result = without_repeats(result, sandbox.workspace, sandbox.name)
    # The events had all of it.
    result = replace(result, out=Output(size=result.out.size), err=Output(size=result.err.size))
    report = {**call.service.report(result), "stdout": "", "stderr": "", "truncated": False}
    if lost_reason:
        report["reason"] = lost_reason
    return {"event": "result", "result": report, "workspace": sandbox.workspace}


async def _perform(
    call: ApiCall,
    sandbox: NamedSandbox,
    method: Callable[..., Awaitable[Result]],
    text: str,
    stdin: str | bytes | None = None,
) -> object:
    async with sandbox.turn(call.events.progress, call.events.stop_waiting):
        result = await method(text, _timeout(call.body, sandbox), **_options(call, sandbox, stdin))
    return _answer(call, sandbox, result)


def _stdin(body: schemas.RunBody) -> str | bytes | None:
    if body.stdin_base64 is None:
        return body.stdin
    if body.stdin is not None:
        raise InputError("give stdin or stdin_base64, not both.")
    try:
        return base64.b64decode(body.stdin_base64, validate=True)
    except ValueError as error:
        raise InputError(f"stdin_base64 is not base64: {error}.") from None


@_operation(f"POST {_SANDBOX}/run", schemas.ResultBody, schemas.RunBody)
async def run(call: ApiCall) -> object:
    """Run a shell command. Held, denied and failed commands are results too. Disconnecting kills the command."""
    body: schemas.RunBody = call.body
    call.events.encoding = body.stream
    stdin = _stdin(body)
    if body.mode == "background" and (body.timeout is not None or not body.stream):
        raise InputError("a command in the background needs `stream`, and takes no timeout.")
    async with call.sandbox(body.open) as sandbox:
        if body.mode == "background":
            emit = partial(call.events.put, "stdout")
            job = await run_in_background(sandbox, body.command, emit, **_options(call, sandbox, stdin))
            return _answer(call, sandbox, job.result, job.lost_reason)
        method = sandbox.box.dry_run if body.mode == "dry_run" else sandbox.box.run
        return await _perform(call, sandbox, method, body.command, stdin)


@_operation(f"POST {_SANDBOX}/python", schemas.ResultBody, schemas.PythonBody)
async def run_python(call: ApiCall) -> object:
    """Run Python in a session that keeps its names."""
    call.events.encoding = call.body.stream
    async with call.sandbox(call.body.open) as sandbox:
        return await _perform(call, sandbox, sandbox.box.run_python, call.body.code)


@_operation(f"POST {_SANDBOX}/plan", schemas.PlanBody, schemas.CommandBody)
async def plan(call: ApiCall) -> object:
    """What the gate would decide. Runs nothing."""
    async with call.sandbox() as sandbox:
        return (await sandbox.box.plan(call.body.command)).to_dict()


@_operation(f"POST {_SANDBOX}/interrupt", schemas.DoneBody)
async def interrupt(call: ApiCall) -> object:
    """Kill the running action. Its call returns a result."""
    call.service.pool.find(call.values["name"]).interrupt()
    return {}


@_operation(f"POST {_SANDBOX}/restart", schemas.DoneBody)
async def restart(call: ApiCall) -> object:
    """A fresh shell. Jobs and the Python session end."""
    async with call.sandbox() as sandbox:
        await sandbox.box.restart()
    return {}


@_operation(f"GET {_SANDBOX}/verify", schemas.VerificationBody)
async def verify(call: ApiCall) -> object:
    """Every check of the containment, with what it observed."""
    async with call.sandbox() as sandbox:
        return (await sandbox.box.verify()).to_dict()


@_operation(f"GET {_SANDBOX}/log", schemas.LogBody)
async def log(call: ApiCall) -> object:
    """The workspace's last 100 actions that changed files, newest first."""
    async with call.sandbox() as sandbox:
        entries = await asyncio.to_thread(History(sandbox.workspace).log, _LOG_ENTRIES)
    return {"entries": [asdict(entry) for entry in entries]}


@_operation(f"GET {_SANDBOX}/diff", schemas.TextBody, id=False)
async def diff(call: ApiCall) -> object:
    """What an action changed, or the last one. `id` may also be a checkpoint, or FROM..TO."""
    async with call.sandbox() as sandbox:
        return {"text": await sandbox.diff(call.values.get("id"))}


@_operation(f"POST {_SANDBOX}/checkpoint", schemas.LogEntryBody, schemas.CheckpointBody)
async def checkpoint(call: ApiCall) -> object:
    """Name the present place in the history, for diff and undo."""
    async with call.sandbox() as sandbox:
        return asdict(await sandbox.box.checkpoint(**dict(call.body)))


@_operation(f"POST {_SANDBOX}/undo", schemas.LogEntryBody, schemas.UndoFilesBody)
async def undo(call: ApiCall) -> object:
    """Take back an action, or all since a checkpoint. Answers 409 rather than lose later work."""
    async with call.sandbox() as sandbox:
        return asdict(await sandbox.box.undo(**dict(call.body)))


@_operation(f"GET {_SANDBOX}/file", BYTES, path=True)
async def read_file(call: ApiCall) -> object:
    """A file's bytes, as the sandbox sees them."""
    async with call.sandbox() as sandbox:
        return Response(await sandbox.box.read_file(call.values["path"]), media_type=BYTES)


@_operation(f"PUT {_SANDBOX}/file", schemas.ResultBody, BYTES, path=True)
async def write_file(call: ApiCall) -> object:
    """Create or overwrite a file. It is gated and journalled like a command."""
    async with call.sandbox() as sandbox:
        result = await sandbox.box.write_file(call.values["path"], call.body)
    if error := FileError.of(result):
        raise error
    return call.service.report(result)


@_operation(f"GET {_SANDBOX}/jobs", schemas.JobsBody)
async def list_jobs(call: ApiCall) -> object:
    """The background jobs."""
    async with call.sandbox() as sandbox:
        return {"jobs": [asdict(job) for job in await sandbox.box.jobs()]}


@_operation(f"POST {_SANDBOX}/jobs/{{id}}/read", schemas.TextBody)
async def read_job(call: ApiCall) -> object:
    """What a job has written since the last call."""
    async with call.sandbox() as sandbox:
        return {"text": await sandbox.box.read_job(call.job)}


@_operation(f"DELETE {_SANDBOX}/jobs/{{id}}", schemas.DoneBody)
async def kill_job(call: ApiCall) -> object:
    """Kill a job."""
    async with call.sandbox() as sandbox:
        await sandbox.box.kill_job(call.job)
    return {}


@_operation(f"GET {_SANDBOX}/ports", schemas.PortsBody)
async def list_ports(call: ApiCall) -> object:
    """The published ports."""
    async with call.sandbox() as sandbox:
        return {
            "ports": [{"port": port, "host_port": outer} for port, outer in sandbox.box.published.items()]
        }


@_operation(f"PUT {_SANDBOX}/ports/{{port}}", schemas.PortBody)
async def publish(call: ApiCall) -> object:
    """Open a port of the sandbox on the loopback of the service's machine: the same port, if it is free."""
    port = call.number("port", "a port")
    async with call.sandbox() as sandbox:
        return {"port": port, "host_port": await sandbox.box.publish(port)}


@_operation(f"DELETE {_SANDBOX}/ports/{{port}}", schemas.DoneBody)
async def unpublish(call: ApiCall) -> object:
    """Close a published port, and its connections."""
    async with call.sandbox() as sandbox:
        await sandbox.box.unpublish(call.number("port", "a port"))
    return {}


@_operation(f"POST {_DATABASE}/run", schemas.SqlResultBody, schemas.SqlBody)
async def run_sql(call: ApiCall) -> object:
    """Run one statement, or a script as one transaction. Calls with one `task_id` share their settings, and a
    transaction from BEGIN to COMMIT."""
    with call.database(call.body.task_id) as (database, caller):
        return call.service.report(await database.run(caller, **dict(call.body)))


@_operation(f"POST {_DATABASE}/undo", schemas.LogEntryBody, schemas.UndoBody)
async def undo_sql(call: ApiCall) -> object:
    """Take back a committed write."""
    with call.database(call.body.task_id) as (named, caller):
        async with named.use(caller) as database:
            return asdict(await database.undo(**dict(call.body)))


@_operation(f"GET {_DATABASE}/schema", schemas.TextBody, task_id=False)
async def describe_database(call: ApiCall) -> object:
    """The tables and views, written for a prompt. With `task_id`, as that task's transaction has them."""
    with call.database(call.values.get("task_id")) as (named, caller):
        async with named.use(caller) as database:
            return {"text": str(await database.schema())}


@_operation(f"GET {APPROVALS}", schemas.TicketsBody)
async def list_approvals(call: ApiCall) -> object:
    """The held actions that wait. Needs the approve token."""
    return {"approvals": [ticket.to_dict() for ticket in await asyncio.to_thread(Approvals().pending)]}


@_operation(f"POST {APPROVALS}/{{id}}", schemas.TicketBody, schemas.VerdictBody)
async def decide(call: ApiCall) -> object:
    """Approve or reject a held action. Once approved it runs one time, when it is sent again."""
    queue, verdict = Approvals(), call.body
    answer = queue.approve if verdict.approve else queue.reject
    return (await asyncio.to_thread(answer, call.values["id"], by=verdict.by, note=verdict.note)).to_dict()
