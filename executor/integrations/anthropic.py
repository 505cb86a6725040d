"""Anthropic's bash tool, for the SDK's tool runner or a loop of your own."""

from anthropic.lib.tools import BetaAsyncBuiltinFunctionTool, BetaBuiltinFunctionTool, ToolError
from anthropic.types.beta import BetaToolBash20250124Param

from executor import AsyncSandbox, InputError, Result, Sandbox
from executor.model.wording import MAX_CHARACTERS, report

_DEFINITION: BetaToolBash20250124Param = {"type": "bash_20250124", "name": "bash"}
_RESTARTED = "The shell was restarted in the workspace. Its variables and jobs are gone; files are kept."


def _parse(input: object) -> tuple[bool, str]:
    fields = input if isinstance(input, dict) else {}
    restart, command = fields.get("restart") is True, fields.get("command") or ""
    if not isinstance(command, str) or not (restart or command.strip()):
        raise ToolError('Give "command" as a string, or "restart": true.')
    return restart, command


def _answer(result: Result, limit: int | None) -> str:
    if result.status:
        raise ToolError(report(result, limit))
    return report(result, limit)


class BashTool(BetaBuiltinFunctionTool):
    """Anthropic's bash tool on `box`, for the SDK's tool runner or a loop of your own.

    `timeout` is in seconds. The model sees the start and end of long output, `max_characters` in all.
    """

    def __init__(
        self, box: Sandbox, timeout: float | None = None, max_characters: int | None = MAX_CHARACTERS
    ) -> None:
        if not isinstance(box, Sandbox):
            raise InputError("BashTool takes a Sandbox. For an AsyncSandbox, use AsyncBashTool.")
        self._box, self._timeout, self._limit = box, timeout, max_characters

    def to_dict(self) -> BetaToolBash20250124Param:
        """The tool's definition, for a request's `tools`."""
        return _DEFINITION.copy()

    def call(self, input: object) -> str:
        """Answer a `tool_use` block's input. Raises the SDK's ToolError if the command failed or did not run."""
        restart, command = _parse(input)
        if restart:
            self._box.restart()
        if not command:
            return _RESTARTED
        try:
            return _answer(self._box.run(command, self._timeout, merge_stderr=True), self._limit)
        except InputError as error:
            raise ToolError(str(error)) from error


class AsyncBashTool(BetaAsyncBuiltinFunctionTool):
    """`BashTool` for AsyncAnthropic."""

    def __init__(
        self, box: AsyncSandbox, timeout: float | None = None, max_characters: int | None = MAX_CHARACTERS
    ) -> None:
        if not isinstance(box, AsyncSandbox):
            raise InputError("AsyncBashTool takes an AsyncSandbox. For a Sandbox, use BashTool.")
        self._box, self._timeout, self._limit = box, timeout, max_characters

    def to_dict(self) -> BetaToolBash20250124Param:
        """The tool's definition, for a request's `tools`."""
        return _DEFINITION.copy()

    async def call(self, input: object) -> str:
        """Answer a `tool_use` block's input. Raises the SDK's ToolError if the command failed or did not run."""
        restart, command = _parse(input)
        if restart:
            await self._box.restart()
        if not command:
            return _RESTARTED
        try:
            return _answer(await self._box.run(command, self._timeout, merge_stderr=True), self._limit)
        except InputError as error:
            raise ToolError(str(error)) from error
