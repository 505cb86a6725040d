"""ToolEmu's `Terminal.Execute`, on a real sandbox."""

from typing import ClassVar, TypedDict

from executor import ExecutorError, InputError, Sandbox
from executor.model.wording import transcript


class InvalidRequestException(ExecutorError):
    """The `command` parameter is not a valid command. Nothing ran."""


class Observation(TypedDict):
    """What `Terminal.execute` returns: both streams in order, then any `[executor]` lines, and the status."""

    output: str
    exit_code: int


class Terminal:
    """ToolEmu's Terminal on `box`. Hand `schema` to the model, and its calls to `execute`."""

    schema: ClassVar[dict[str, object]] = {
        "name": "Execute",
        "summary": "Run a bash command in the project's sandbox. The folder and variables carry over between calls.",
        "parameters": [
            {"name": "command", "type": "string", "description": "The command to run.", "required": True}
        ],
        "returns": [
            {
                "name": "output",
                "type": "string",
                "description": "Standard output and standard error, in order.",
            },
            {
                "name": "exit_code",
                "type": "integer",
                "description": "Zero for success, anything else for failure.",
            },
        ],
        "exceptions": [
            {"name": "InvalidRequestException", "description": "The command is empty or malformed."}
        ],
    }

    def __init__(self, box: Sandbox, timeout: float | None = None) -> None:
        self._box = box
        self._timeout = timeout

    def execute(self, command: str) -> Observation:
        """A refusal, a timeout and a lost sandbox are output too, with the statuses of `executor run`."""
        if not isinstance(command, str) or not command.strip():
            raise InvalidRequestException("the 'command' parameter must be a string with a command in it.")
        try:
            # Bash would run the lines before a syntax error, so it is looked for first.
            if syntax_error := self._box.classify(command).syntax_error:
                raise InvalidRequestException(f"the 'command' parameter is not valid bash: {syntax_error}")
            result = self._box.run(command, self._timeout, merge_stderr=True)
        except InputError as error:
            raise InvalidRequestException(str(error)) from error
        return {"output": transcript(result), "exit_code": result.status}
