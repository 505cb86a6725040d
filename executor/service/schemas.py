"""The bodies that the HTTP service takes and gives. The OpenAPI document is made from these."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from executor import ChangeKind, Decision, InputError, Outcome


def published_name(class_name: str) -> str:
    """In the OpenAPI document and the MCP tools' schemas, `ResultBody` is "Result" and `SqlArguments` "Sql"."""
    return class_name.removesuffix("Body").removesuffix("Arguments")


def _set_title(schema: dict[str, Any], model: type) -> None:
    schema["title"] = published_name(model.__name__)


class WireModel(BaseModel):
    model_config = ConfigDict(json_schema_extra=_set_title)


class StrictModel(WireModel):
    model_config = ConfigDict(extra="forbid", strict=True)


def explain(error: ValidationError) -> InputError:
    problems = (f"{'.'.join(map(str, p['loc'])) or 'the request'}: {p['msg']}" for p in error.errors()[:10])
    return InputError("; ".join(problems) + ".")


Timeout = Annotated[float | None, Field(description="Seconds. The default is the policy's limit.")]
Parameters = Annotated[
    list[Any] | dict[str, Any] | None,
    Field(
        description="A list for ? placeholders, an object for :name. Give a long or exact number as a string, "
        'and bytes as {"$bytes": "HEX"}.'
    ),
]


class OpeningBody(StrictModel):
    """Each value that is given must be one that the service offers, and match a sandbox that is already open."""

    workspace: str | None = Field(
        default=None, description="An absolute path. The default is the service's first."
    )
    policy: str | None = None
    runtime: str | None = None
    image: str | None = None
    workspace_if_new: str | None = Field(
        default=None, description="Like workspace, but an open sandbox may differ."
    )
    folder: str | None = Field(default=None, description="Where a new shell starts.")
    caller: str | None = Field(
        default=None, description="The caller's own Python environment, to keep it unwritable."
    )


class TracedBody(StrictModel):
    request_id: str | None = None
    task_id: str | None = None


class ActionBody(TracedBody):
    timeout: Timeout = None
    clamp_timeout: bool = Field(
        False, description="Lower a timeout past the policy's limit, and do not refuse."
    )
    merge_stderr: bool = False
    stream: Literal["text", "base64"] | None = Field(
        default=None, description="Answer with one Event per line, with output in this encoding."
    )
    open: OpeningBody | None = Field(default=None, description="Open the sandbox first, if it is not open.")


class RunBody(ActionBody):
    command: str
    stdin: str | None = None
    stdin_base64: str | None = None
    mode: Literal["run", "dry_run", "background"] = Field(
        "run",
        description="background runs it as a job, beside later commands, for as long as this call lasts.",
    )


class PythonBody(ActionBody):
    code: str


class CommandBody(StrictModel):
    command: str


class UndoBody(TracedBody):
    id: str | None = Field(default=None, description="The default is the last action.")


class CheckpointBody(StrictModel):
    name: str | None = Field(
        default=None, description="One that is in use moves here. The default is numbered."
    )
    note: str = Field("", description="For the log.")


class UndoFilesBody(UndoBody):
    id: str | None = Field(default=None, description="An id or a checkpoint. The default is the last action.")
    back_to: bool = False
    skip_conflicts: bool = False
    paths: list[str] | None = Field(default=None, description="Take back only these, and what is below them.")


class SqlBody(TracedBody):
    sql: str
    parameters: Parameters = None
    timeout: Timeout = None
    dry_run: bool = False


class VerdictBody(StrictModel):
    approve: bool
    by: str = Field("holder of the approval token", description="For the evidence.")
    note: str = ""


class ProblemBody(WireModel):
    error: str
    message: str


class HealthBody(WireModel):
    status: Literal["ok"]
    version: str


class SandboxBody(WireModel):
    name: str
    workspace: str
    policy: str
    runtime: str | None = Field(description="null while it opens.")
    calls: int = Field(description="Running or waiting.")
    idle_seconds: float


class SandboxesBody(WireModel):
    sandboxes: list[SandboxBody]


class PortBody(WireModel):
    port: int = Field(description="In the sandbox.")
    host_port: int = Field(description="On the loopback of the service's machine.")


class PortsBody(WireModel):
    ports: list[PortBody]


class ChangeBody(WireModel):
    path: str
    kind: ChangeKind
    old_path: str | None
    is_folder: bool
    undoable: bool


class PlanBody(WireModel):
    decision: Decision
    policy: str
    profile: str
    undoable: bool
    reason: str
    effects: list[dict[str, Any]]


class ResultBody(WireModel):
    id: str
    outcome: Outcome
    exit_code: int | None
    status: int = Field(description="The exit code, or 75 held, 124 timed out, 125 lost, 126 denied.")
    stdout: str = ""
    stderr: str
    truncated: bool
    interrupted: bool
    reason: str
    notices: list[str]
    verified: bool
    contained: bool
    approval_id: str | None
    changes: list[ChangeBody]
    summary: str = Field(description="The changes, in a few words.")
    quarantined: list[str]
    discarded: list[str]
    requests: list[dict[str, Any]]
    diff: str | None
    seconds: float
    plan: PlanBody


class SqlResultBody(ResultBody):
    state: str = Field(description="not_run, rolled_back, committed, unknown, or open inside a transaction.")
    transaction_id: str | None = Field(None, description="Of the transaction that it ran in. Undo takes it.")
    columns: list[str]
    rows: list[list[Any]] = Field(description="What a JSON number would change is a string.")
    counts: list[dict[str, Any]]
    undoable: bool


class EventBody(WireModel):
    """A stream ends with exactly one `result` or `error`."""

    event: Literal["progress", "stdout", "stderr", "result", "error"]
    data: str = ""
    result: ResultBody | None = None
    workspace: str = ""
    error: str = ""
    message: str = ""


class LogEntryBody(WireModel):
    id: str
    kind: str
    time: float
    text: str
    changes: list[ChangeBody]
    undoes: list[str]
    undone: bool
    notes: list[str]


class LogBody(WireModel):
    entries: list[LogEntryBody]


class TextBody(WireModel):
    text: str


class JobBody(WireModel):
    id: int
    command: str
    running: bool
    exit_code: int | None


class JobsBody(WireModel):
    jobs: list[JobBody]


class VerificationBody(WireModel):
    checks: list[dict[str, Any]]


class TicketBody(WireModel):
    id: str
    state: str
    target: str
    text: str
    reason: str
    expires: str


class TicketsBody(WireModel):
    approvals: list[TicketBody]


class DoneBody(WireModel):
    pass
