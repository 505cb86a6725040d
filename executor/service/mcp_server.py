"""`executor mcp`: one sandbox, databases, or both, as an MCP server.

A held action goes into the queue, which binds an approval to that very action. Elicitation only answers it there.
"""

import asyncio
import os
import secrets
import stat
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import anyio
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types.version import is_version_at_least
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from executor import Approvals, ExecutorError, InputError, Outcome, Result
from executor.model import wording
from executor.model.text import printable
from executor.policy.load import load_policy
from executor.proxy.network import Network
from executor.service import schemas
from executor.service.access import Authenticator
from executor.service.config import ServiceConfig
from executor.service.databases import NamedDatabases
from executor.service.listening import Listener, on_ending_signals, serve_http
from executor.service.mcp_tools import (
    Question,
    ToolContext,
    ToolOutcome,
    database_tools,
    present_refusal,
    present_result,
    sandbox_tools,
)
from executor.service.operations import package_version
from executor.service.pool import ActiveCalls, Capacity, NamedSandbox, SandboxPool

T = TypeVar("T")
Context = ServerRequestContext[Any]
Reply = types.CallToolResult | types.InputRequiredResult

# From this revision on, a server asks by answering the call, and the client calls again.
_ASKS_BY_ANSWERING = "2026-07-28"
_PROGRESS_SECONDS = 0.5
_MAX_QUESTIONS = 256
_MAX_BODY_BYTES = 32 << 20
_SESSION_HEADER = "mcp-session-id"
_QUESTION = "approval"
_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Allow it once", "default": False}},
    "required": ["approve"],
}


class _CallProgress:
    """The last line that a call has produced."""

    def __init__(self) -> None:
        self._tail = b""
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 1)

    def on_output(self, stream: str, data: bytes) -> None:
        self._tail = (self._tail + data[-400:])[-400:]

    def on_progress(self, line: str) -> None:
        self._tail = f"{line}\n".encode(errors="replace")

    def __str__(self) -> str:
        lines = self._tail.decode(errors="replace").strip().splitlines()
        return printable(lines[-1]) if lines else "running"


async def _with_progress(context: Context, work: Callable[[], Awaitable[T]], progress: _CallProgress) -> T:
    """In a task of its own: anyio would go on cancelling the work while it cleans up."""

    async def perform() -> T:
        return await work()

    task = asyncio.create_task(perform())
    try:
        while not (await asyncio.wait([task], timeout=_PROGRESS_SECONDS))[0]:
            await context.session.report_progress(progress.seconds, None, str(progress))
    finally:
        task.cancel()
    if task.cancelled():
        raise ExecutorError("the server is ending, and stopped this call.")
    return task.result()


def _can_ask(context: Context) -> bool:
    capabilities = context.session.client_capabilities
    elicitation = capabilities.elicitation if capabilities else None
    return elicitation is not None and (elicitation.form is not None or elicitation.url is None)


def _session(headers: Headers) -> str | None:
    return f"http {headers[_SESSION_HEADER]}" if _SESSION_HEADER in headers else None


def _client(context: Context) -> str | None:
    """A pipe has one client. Over HTTP, only the revisions with a handshake tell one from another."""
    return "stdio" if context.request is None else _session(context.request.headers)


def _question(result: Result) -> str:
    ticket = Approvals().get(result.approval_id or "")
    heading = f"Approval needed in {wording.one_line(ticket.folder or ticket.target)} for:"
    return "\n".join([heading, *wording.question(ticket.text, ticket.given, ticket.reason)])


def _is_yes(answer: object) -> bool:
    accepted = isinstance(answer, types.ElicitResult) and answer.action == "accept" and answer.content
    return bool(accepted and accepted.get("approve") is True)


def _settle(result: Result, answer: object) -> types.CallToolResult | None:
    """Put the person's answer in the queue. None means that the action should be sent again."""
    if not isinstance(answer, types.ElicitResult) or answer.action == "cancel":
        return present_result(result)
    queue = Approvals()
    approved = _is_yes(answer)
    (queue.approve if approved else queue.reject)(result.approval_id or "", note="answered in the MCP client")
    if result.outcome is Outcome.HELD:
        return None if approved else present_refusal(result)
    # It has run already, and only its refused writes were asked about.
    verdict = "approved the refused writes. Run it again." if approved else "rejected the refused writes."
    notices = (*result.notices, f"The user has since been asked, and {verdict}")
    return present_result(replace(result, notices=notices, approval_id=None))


class McpServer:
    """With `elicit` false, every question stays in the queue."""

    def __init__(self, config: ServiceConfig, databases: NamedDatabases, elicit: bool) -> None:
        self._pool, self._databases, self._elicit = SandboxPool(config, Capacity()), databases, elicit
        self._calls = ActiveCalls("the server", self._pool.capacity.calls)
        # The state given to a client -> the call that it belongs to, and that call's result.
        self._asked: dict[str, tuple[object, Result | Question]] = {}
        tools, instructions = database_tools(databases.dialects), []
        if config.has_sandboxes:
            workspace = config.workspaces[0]
            policy = load_policy(config.policies[0], workspace)
            with closing(Network(policy, workspace)) as network:
                tools = sandbox_tools(network.enabled, not policy.workspace.read_only) + tools
            instructions.append(
                f"Commands run in a sandbox on {printable(workspace)}. Their changes there are real and can be "
                "undone; nothing else on the machine can be changed."
            )
        if databases.dialects:
            instructions.append(
                "SQL runs on a real database. A write says whether `sql_undo` can take it back."
            )
        self._tools = {tool.listing.name: tool for tool in tools}
        self.server: Server[Any] = Server(
            "executor",
            version=package_version(),
            instructions=" ".join([*instructions, "Only the user can approve a held action."]),
            get_tool_input_schema=lambda name: (
                self._tools[name].listing.input_schema if name in self._tools else None
            ),
            on_list_tools=self._list,
            on_call_tool=self._call,
        )

    def forget(self, client: str) -> None:
        self._databases.forget(client)

    async def close(self) -> None:
        await self._calls.cancel()
        await asyncio.gather(self._pool.close_all(), self._databases.close())

    async def _list(self, context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[tool.listing for tool in self._tools.values()])

    async def _perform(
        self, context: Context, params: types.CallToolRequestParams, is_approved: bool
    ) -> ToolOutcome:
        tool, progress = self._tools[params.name], _CallProgress()
        try:
            given = tool.takes.model_validate(params.arguments or {})
        except ValidationError as error:
            raise schemas.explain(error) from None

        async def open_sandbox(stack: AsyncExitStack) -> NamedSandbox:
            sandbox = self._pool.ensure("mcp", schemas.OpeningBody())
            await stack.enter_async_context(sandbox.ready(progress.on_progress))
            return sandbox

        async def work() -> ToolOutcome:
            with self._calls.admit():
                async with AsyncExitStack() as stack:
                    available = ToolContext(
                        partial(open_sandbox, stack),
                        self._databases,
                        progress.on_output,
                        _client(context),
                        is_approved,
                    )
                    return await tool.perform(available, given)

        return await _with_progress(context, work, progress)

    async def _resume(
        self, context: Context, params: types.CallToolRequestParams, result: Result | Question, answer: object
    ) -> Reply:
        if isinstance(result, Question):
            return await self._attempt(context, params, True) if _is_yes(answer) else result.otherwise
        settled = await asyncio.to_thread(_settle, result, answer)
        return settled or await self._attempt(context, params)

    async def _attempt(
        self, context: Context, params: types.CallToolRequestParams, is_approved: bool = False
    ) -> Reply:
        result = await self._perform(context, params, is_approved)
        if isinstance(result, types.CallToolResult):
            return result
        can_ask = self._elicit and _can_ask(context)
        if isinstance(result, Question):
            if not can_ask:
                return result.otherwise
            question = result.text
        elif result.approval_id and can_ask:
            question = await asyncio.to_thread(_question, result)
        else:
            return present_result(result)
        if not is_version_at_least(context.protocol_version, _ASKS_BY_ANSWERING):
            answer = None
            with suppress(MCPError):
                answer = await context.session.elicit_form(question, _FORM, context.request_id)
            return await self._resume(context, params, result, answer)
        state = secrets.token_urlsafe(24)
        self._asked[state] = ((params.name, params.arguments), result)
        if len(self._asked) > _MAX_QUESTIONS:
            del self._asked[next(iter(self._asked))]
        form = types.ElicitRequestFormParams(message=question, requested_schema=_FORM)
        requests: types.InputRequests = {_QUESTION: types.ElicitRequest(params=form)}
        return types.InputRequiredResult(input_requests=requests, request_state=state)

    async def _call(self, context: Context, params: types.CallToolRequestParams) -> Reply:
        if params.name not in self._tools:
            raise MCPError(types.INVALID_PARAMS, f"there is no tool called {printable(params.name[:80])}.")
        try:
            if params.request_state is None:
                return await self._attempt(context, params)
            call, result = self._asked.pop(params.request_state, (None, None))
            if result is None or call != (params.name, params.arguments):
                raise InputError("that answer belongs to no open question about this call. Nothing ran.")
            return await self._resume(context, params, result, (params.input_responses or {}).get(_QUESTION))
        except ExecutorError as error:
            return types.CallToolResult(
                content=[types.TextContent(text=printable(str(error)))], is_error=True
            )


class _StdioPipes:
    """Standard input and output on the event loop. The MCP library's own take three thread switches a call."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def claim(cls) -> "_StdioPipes | None":
        """None for a terminal or a file. Afterwards a stray print goes to stderr, and spoils no message."""
        modes = [os.fstat(fd).st_mode for fd in (0, 1)]
        if not all(stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) for mode in modes) or os.path.sameopenfile(
            0, 1
        ):
            return None
        incoming, outgoing = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        # The policy's limits refuse a long text, which needs the whole message, with its id.
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit=sys.maxsize)
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), incoming)
        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader())
        transport, _ = await loop.connect_write_pipe(lambda: protocol, outgoing)
        # So that nothing is left in a buffer at exit.
        transport.set_write_buffer_limits(0)
        return cls(reader, asyncio.StreamWriter(transport, protocol, None, loop))

    async def __aiter__(self) -> AsyncIterator[str]:
        async for line in self._reader:
            yield line.decode(errors="replace")

    async def write(self, text: str) -> None:
        self._writer.write(text.encode())

    async def flush(self) -> None:
        await self._writer.drain()


async def serve_stdio(mcp: McpServer) -> None:
    async def end() -> None:
        await mcp.close()
        # The library has no way to stop reading stdin.
        os._exit(0)

    ending: list[asyncio.Task[None]] = []

    def end_once() -> None:
        if not ending:
            ending.append(asyncio.create_task(end()))

    on_ending_signals(end_once)
    pipes: Any = await _StdioPipes.claim()
    try:
        async with stdio_server(pipes, pipes) as (incoming, outgoing):
            await mcp.server.run(incoming, outgoing, mcp.server.create_initialization_options())
    finally:
        with anyio.CancelScope(shield=True):
            await mcp.close()


async def serve_streamable(mcp: McpServer, listener: Listener, origins: Iterable[str]) -> None:
    app = mcp.server.streamable_http_app(
        max_request_body_size=_MAX_BODY_BYTES,
        # Authenticator checks Host and Origin.
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )

    async def noting_partings(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "DELETE" and (client := _session(Headers(scope=scope))):
            mcp.forget(client)
        await app(scope, receive, send)

    guarded = Authenticator(noting_partings, listener.hosts, origins)
    await serve_http(guarded, listener, asyncio.Event(), mcp.close)
