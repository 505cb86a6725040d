"""The OpenAI Agents SDK's ShellTool. What the gate asks about becomes one of the SDK's own approvals."""

import asyncio
from typing import Any

from agents import (
    RunContextWrapper,
    ShellActionRequest,
    ShellCallOutcome,
    ShellCommandOutput,
    ShellCommandRequest,
    ShellResult,
    ShellTool,
    ToolApprovalItem,
)
from agents.tool import ShellOnApprovalFunction

from executor import Approvals, AsyncSandbox, InputError, Outcome, Plan, Result
from executor.integrations.call_store import CallStore
from executor.model.governance import Demand, digest
from executor.model.wording import MAX_CHARACTERS, clip, followed_by, marked, remarks


class SandboxShellTool(ShellTool):
    """The SDK's `ShellTool` on `box`. A call that the gate would ask about pauses the run for approval.

    An approval covers its call only while the folder, the shell's state and the effects are as when asked.
    """

    def __init__(
        self, box: AsyncSandbox, *, name: str = "shell", on_approval: ShellOnApprovalFunction | None = None
    ) -> None:
        if not isinstance(box, AsyncSandbox):
            raise InputError("SandboxShellTool takes an AsyncSandbox.")
        super().__init__(self._execute, name, self._needs_approval, on_approval)
        self._box = box
        self._calls = CallStore()

    def reason(self, item: ToolApprovalItem) -> str:
        """Why the gate asks about this interruption, for the person who decides."""
        asked = self._calls.get(self._key(item.call_id))
        return str(asked["reason"]) if asked else ""

    def _key(self, call_id: str | None) -> object:
        return ["openai", self._box.sync.workspace, call_id]

    async def _plan(self, action: ShellActionRequest) -> Plan:
        # As one text, so that a `cd` counts for the commands after it.
        return await self._box.plan("\n".join(action.commands))

    async def _binding(self, plan: Plan) -> str:
        """A digest of all that an approval depends on."""
        staged = await asyncio.to_thread(self._box.sync.stages.plan, plan.classification.text)
        return digest(staged.data["steps"][0]["binding"])

    async def _needs_approval(
        self, _: RunContextWrapper[Any], action: ShellActionRequest, call_id: str
    ) -> bool:
        try:
            plan = await self._plan(action)
        except InputError:
            # It will not run either, and the model is told why.
            return False
        if plan.questions():
            self._calls.put(self._key(call_id), {"reason": plan.reason, "for": await self._binding(plan)})
        return bool(plan.questions())

    async def _approved_rules(self, request: ShellCommandRequest) -> set[str]:
        """The rows of the gate that the user's approval answers."""
        context, call = request.ctx_wrapper, request.data
        if not context.is_tool_approved(self.name, call.call_id):
            return set()
        plan = await self._plan(call.action)
        if asked := self._calls.get(self._key(call.call_id)):
            stands = asked["for"] == await self._binding(plan)
        else:
            # `always_approve` answers for calls that nobody was asked about.
            stands = (
                bool(context.is_tool_approved(self.name, "any other call"))
                and Demand.PERSON not in plan.demands
            )
        return {fact.rule for fact in plan.questions() if stands}

    async def _execute(self, request: ShellCommandRequest) -> ShellResult:
        action = request.data.action
        timeout = action.timeout_ms / 1000 if action.timeout_ms else None
        approved = await self._approved_rules(request)
        results = []
        for command in action.commands:
            result = await self._box.run(command, timeout)
            asked = {fact.rule for fact in result.plan.questions()}
            if result.outcome is Outcome.HELD and result.approval_id and approved >= asked:
                await asyncio.to_thread(Approvals().approve, result.approval_id, note="OpenAI Agents SDK")
                result = await self._box.run(command, timeout)
            results.append(result)
            if result.outcome is not Outcome.COMPLETED:
                break
        # The SDK would cut at the limit, from the end, where the executor's remarks are.
        share = (action.max_output_length or MAX_CHARACTERS) // len(results)
        outputs = [_output(result, share) for result in results]
        return ShellResult(outputs + [_skipped(command) for command in action.commands[len(results) :]])


def _output(result: Result, limit: int) -> ShellCommandOutput:
    told = marked(*remarks(result))
    room = max(0, limit - len(told) - 1)
    stderr = clip(result.stderr, max(room // 2, room - len(result.stdout)))
    timed_out = result.outcome is Outcome.TIMED_OUT
    return ShellCommandOutput(
        clip(result.stdout, room - len(stderr)),
        followed_by(stderr, told),
        ShellCallOutcome("timeout") if timed_out else ShellCallOutcome("exit", result.status),
        result.plan.classification.text,
    )


def _skipped(command: str) -> ShellCommandOutput:
    told = marked("Not run, because the command before it did not complete.")
    return ShellCommandOutput("", told, ShellCallOutcome("exit", 126), command)
