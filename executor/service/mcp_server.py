"""`executor mcp`: one sandbox as an MCP server.

A held action goes into the queue, which binds an approval to that very action. Elicitation only answers it there.
"""

import asyncio
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, TypeVar

import anyio
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types.version import is_version_at_least
from pydantic import ValidationError

from executor import Approvals, ExecutorError, InputError, LogEntry, Outcome, Result
from executor.model.text import printable
from executor.policy.load import load_policy
from executor.proxy.network import Network
from executor.service import shapes
from executor.service.access import Guard
from executor.service.databases import Databases
from executor.service.listening import Listener, on_ending_signals, serve_http
from executor.service.mcp_tools import Use, present, tools
from executor.service.offer import Offer
from executor.service.operations import package_version
from executor.service.pipes import Pipes
from executor.service.pool import Calls, Capacity, Pool, Slot

T = TypeVar("T")
Context = ServerRequestContext[Any]
Reply = types.CallToolResult | types.InputRequiredResult

# From this revision on, a server asks by answering the call, and the client calls again.
_ASKS_BY_ANSWERING = "2026-07-28"
_PROGRESS_SECONDS = 0.5
_MAX_QUESTIONS = 256
_MAX_BODY_BYTES = 32 << 20
_QUESTION = "approval"
_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Allow it once", "default": False}},
    "required": ["approve"],
}


class _Activity:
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


async def _with_progress(context: Context, work: Callable[[], Awaitable[T]], activity: _Activity) -> T:
    """In a task of its own: anyio would go on cancelling the work while it cleans up."""

    async def perform() -> T:
        return await work()

    task = asyncio.create_task(perform())
    try:
        while not (await asyncio.wait([task], timeout=_PROGRESS_SECONDS))[0]:
            await context.session.report_progress(activity.seconds, None, str(activity))
    finally:
        task.cancel()
    if task.cancelled():
        raise ExecutorError("the server is ending, and stopped this call.")
    return task.result()


def _can_ask(context: Context) -> bool:
    capabilities = context.session.client_capabilities
    elicitation = capabilities.elicitation if capabilities else None
    return elicitation is not None and (elicitation.form is not None or elicitation.url is None)


def _question(result: Result) -> str:
    ticket = Approvals().get(result.approval_id or "")
    # The bar keeps the agent's lines apart from the executor's own.
    quoted = "".join(f"| {line}\n" for line in printable(ticket.text).split("\n"))
    return f"Approval needed in {printable(ticket.folder or ticket.target)} for:\n{quoted}\n{printable(ticket.reason)}"


def _settle(result: Result, answer: object) -> Result | None:
    """Put the person's answer in the queue. None means that the action should be sent again."""
    if not isinstance(answer, types.ElicitResult) or answer.action == "cancel":
        return result
    id, queue = result.approval_id or "", Approvals()
    approved = answer.action == "accept" and (answer.content or {}).get("approve") is True
    (queue.approve if approved else queue.reject)(id, note="answered in the MCP client")
    if result.outcome is not Outcome.HELD:
        # It has run already, and only its refused writes were asked about.
        said = "approved the refused writes. Run it again." if approved else "rejected the refused writes."
        notices = [notice for notice in result.notices if id not in notice]
        return replace(result, notices=(*notices, f"The user {said}"), approval_id=None)
    reason = f"denied: {result.plan.reason}\nNothing ran. The user refused it."
    return None if approved else replace(result, outcome=Outcome.DENIED, reason=reason, approval_id=None)


class Toolbox:
    """With `elicit` false, every question stays in the queue."""

    def __init__(self, offer: Offer, databases: Databases, elicit: bool) -> None:
        self._pool, self._databases, self._elicit = Pool(offer, Capacity()), databases, elicit
        self._calls = Calls("the server", self._pool.capacity.calls)
        # The state given to a client -> the call that it belongs to, and that call's result.
        self._asked: dict[str, tuple[object, Result]] = {}
        workspace = offer.workspaces[0]
        policy = load_policy(offer.policies[0], workspace)
        with closing(Network(policy, workspace)) as network:
            self._tools = tools(network.enabled, not policy.workspace.read_only, databases.dialects)
        self.server: Server[Any] = Server(
            "executor",
            version=package_version(),
            instructions=(
                f"Commands run in a sandbox on {printable(workspace)}. Their changes there are real and can be "
                "undone; nothing else on the machine can be changed. Only the user can approve a held action."
            ),
            get_tool_input_schema=lambda name: (
                self._tools[name].listing.input_schema if name in self._tools else None
            ),
            on_list_tools=self._list,
            on_call_tool=self._call,
        )

    async def close(self) -> None:
        await self._calls.cancel()
        await asyncio.gather(self._pool.close_all(), self._databases.close())

    async def _list(self, context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[tool.listing for tool in self._tools.values()])

    async def _perform(
        self, context: Context, params: types.CallToolRequestParams
    ) -> Result | LogEntry | str:
        tool, activity = self._tools[params.name], _Activity()
        try:
            given = tool.takes.model_validate(params.arguments or {})
        except ValidationError as error:
            raise shapes.explain(error) from None

        async def slot() -> Slot:
            return await self._pool.ensure("mcp", shapes.Opening()).ready(activity.on_progress)

        async def work() -> Result | LogEntry | str:
            with self._calls.admit():
                return await tool.perform(Use(slot, self._databases, activity.on_output), given)

        return await _with_progress(context, work, activity)

    async def _resume(
        self, context: Context, params: types.CallToolRequestParams, result: Result, answer: object
    ) -> Reply:
        settled = await asyncio.to_thread(_settle, result, answer)
        return present(settled) if settled else await self._attempt(context, params)

    async def _attempt(self, context: Context, params: types.CallToolRequestParams) -> Reply:
        result = await self._perform(context, params)
        if not (isinstance(result, Result) and result.approval_id and self._elicit and _can_ask(context)):
            return present(result)
        question = await asyncio.to_thread(_question, result)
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


async def serve_stdio(toolbox: Toolbox) -> None:
    async def end() -> None:
        await toolbox.close()
        # The library has no way to stop reading stdin.
        os._exit(0)

    ending: list[asyncio.Task[None]] = []

    def end_once() -> None:
        if not ending:
            ending.append(asyncio.create_task(end()))

    on_ending_signals(end_once)
    pipes: Any = await Pipes.claim()
    try:
        async with stdio_server(pipes, pipes) as (incoming, outgoing):
            await toolbox.server.run(incoming, outgoing, toolbox.server.create_initialization_options())
    finally:
        with anyio.CancelScope(shield=True):
            await toolbox.close()


async def serve_streamable(toolbox: Toolbox, listener: Listener, origins: Iterable[str]) -> None:
    app = toolbox.server.streamable_http_app(
        max_request_body_size=_MAX_BODY_BYTES,
        # Guard checks Host and Origin.
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )
    await serve_http(Guard(app, listener.hosts, origins), listener, asyncio.Event(), toolbox.close)
