"""`executor serve`: from an HTTP request to an operation, and from its outcome to the answer."""

import asyncio
import logging
from collections.abc import Iterable
from functools import partial

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import executor
from executor.model.json_values import exact_number
from executor.service import schemas
from executor.service.access import Authenticator
from executor.service.config import Forbidden, ServiceConfig
from executor.service.databases import NamedDatabases
from executor.service.hook_operations import HOOK_OPERATIONS
from executor.service.listening import Listener, serve_http
from executor.service.openapi import openapi
from executor.service.operations import OPERATIONS, ApiCall, ApiOperation, ServiceState
from executor.service.pool import (
    ActiveCalls,
    Capacity,
    Conflict,
    NotFound,
    Overloaded,
    SandboxPool,
)
from executor.service.replies import EventStream, json_response
from executor.util.files import parse_json

# The default policy's 64 MiB of stdin as base64, with a command beside it.
MAX_BODY_BYTES = 96 << 20
_FIRST_REQUEST_SECONDS = 10
_PARTING_SECONDS = 0.3
_log = logging.getLogger("executor")


class TooLarge(executor.InputError):
    """The request's body is past the limit."""


_STATUSES: tuple[tuple[type[Exception] | tuple[type[Exception], ...], int], ...] = (
    (TooLarge, 413),
    ((NotFound, FileNotFoundError), 404),
    ((Forbidden, PermissionError), 403),
    ((Conflict, executor.JournalError), 409),
    ((Overloaded, executor.RuntimeUnavailable, executor.DatabaseUnavailable), 503),
    ((executor.InputError, executor.WorkspaceError, executor.FileError), 400),
)


def _problem(error: Exception) -> tuple[int, dict[str, str]]:
    if not isinstance(error, executor.ExecutorError):
        _log.error("a request failed", exc_info=error)
        return 500, {"error": "InternalError", "message": "the service failed. Its log has the cause."}
    status = next((status for kinds, status in _STATUSES if isinstance(error, kinds)), 500)
    return status, {"error": type(error).__name__, "message": str(error)}


async def _content(request: Request) -> bytes:
    declared, size, chunks = int(request.headers.get("content-length", 0)), 0, []
    if declared <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_BODY_BYTES:
                break
    if max(declared, size) > MAX_BODY_BYTES:
        raise TooLarge(f"the request is larger than {MAX_BODY_BYTES >> 20} MiB.")
    return b"".join(chunks)


async def _arguments(operation: ApiOperation, request: Request) -> tuple[dict[str, str], object]:
    query = dict(request.query_params)
    if unknown := query.keys() - operation.query.keys():
        raise executor.InputError(f"this takes no query parameter {min(unknown)[:80]!r}.")
    if missing := [name for name, required in operation.query.items() if required and name not in query]:
        raise executor.InputError(f"this needs the query parameter {missing[0]}.")
    values, content = {**query, **request.path_params}, await _content(request)
    if not isinstance(operation.takes, type):
        return values, content
    try:
        body = parse_json("the request", content or b"{}", executor.InputError, exact_number)
        return values, operation.takes.model_validate(body)
    except ValidationError as error:
        raise schemas.explain(error) from None


class _Endpoint:
    def __init__(self, service: ServiceState, operation: ApiOperation) -> None:
        self._service, self._operation = service, operation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events, status = EventStream(), 200
        try:
            values, body = await _arguments(self._operation, Request(scope, receive))
            work = partial(self._operation.perform, ApiCall(self._service, values, body, events))
            task = await events.relay(work, receive, send)
            if task.cancelled():
                raise Conflict("the sandbox was closed during this call. `executor log` shows what changed.")
            answer = task.result()
        except ClientDisconnect:
            return
        except Exception as error:
            status, answer = _problem(error)
        self._service.statuses[status] += 1
        if events.started or (events.encoding and status == 200):
            await events.finish(send, answer if status == 200 else {"event": "error", **answer})
        elif isinstance(answer, Response):
            await answer(scope, receive, send)
        else:
            retry = {"Retry-After": "1"} if status == 503 else None
            await json_response(answer, status, retry)(scope, receive, send)


async def _schema(request: Request) -> Response:
    return json_response(openapi())


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    problem = {"error": "NotFound", "message": "there is no such operation. /openapi.json lists them."}
    return json_response(problem, error.status_code)


async def _close_idle(pool: SandboxPool) -> None:
    while True:
        await asyncio.sleep(min(5, pool.capacity.idle_seconds / 2))
        pool.close_idle()


def _end_when_empty(pool: SandboxPool, listener: Listener, stop: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()

    def retire() -> None:
        if not pool.sandboxes:
            # A client that connected just now is told so, and starts another service.
            pool.retired = True
            listener.withdraw()
            loop.call_later(_PARTING_SECONDS, stop.set)

    pool.on_empty = retire
    loop.call_later(_FIRST_REQUEST_SECONDS, retire)


async def serve(
    listener: Listener,
    config: ServiceConfig,
    capacity: Capacity,
    databases: NamedDatabases,
    origins: Iterable[str],
    on_demand: bool,
) -> None:
    service = ServiceState(
        SandboxPool(config, capacity), databases, ActiveCalls("the databases", capacity.calls)
    )
    operations = [*OPERATIONS, *HOOK_OPERATIONS] if on_demand else OPERATIONS
    routes = [Route(each.path, _Endpoint(service, each), methods=[each.method]) for each in operations]
    app = Starlette(
        routes=[*routes, Route("/openapi.json", _schema)], exception_handlers={HTTPException: _no_route}
    )
    stop = asyncio.Event()
    if on_demand:
        _end_when_empty(service.pool, listener, stop)
    tending = asyncio.create_task(_close_idle(service.pool))
    try:
        await serve_http(Authenticator(app, listener.hosts, origins), listener, stop, service.close)
    finally:
        tending.cancel()
