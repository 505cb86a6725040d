"""What the HTTP service takes and gives. The OpenAPI schema is made from these."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from executor import ChangeKind, Decision, InputError, Outcome


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


def explain(error: ValidationError) -> InputError:
    problems = (f"{'.'.join(map(str, p['loc'])) or 'the request'}: {p['msg']}" for p in error.errors()[:10])
    return InputError("; ".join(problems) + ".")


Timeout = Annotated[float | None, Field(description="Seconds. The default is the policy's limit.")]
Parameters = Annotated[
    list[Any] | dict[str, Any] | None, Field(description="A list for ? placeholders, an object for :name.")
]


class Opening(Arguments):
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


class Traced(Arguments):
    request_id: str | None = None
    task_id: str | None = None


class Action(Traced):
    timeout: Timeout = None
    clamp_timeout: bool = Field(
        False, description="Lower a timeout past the policy's limit, and do not refuse."
    )
    merge_stderr: bool = False
    stream: Literal["text", "base64"] | None = Field(
        default=None, description="Answer with one Event per line, with output in this encoding."
    )
    open: Opening | None = Field(default=None, description="Open the sandbox first, if it is not open.")


class Run(Action):
    command: str
    stdin: str | None = None
    stdin_base64: str | None = None
    mode: Literal["run", "dry_run", "background"] = Field(
        "run",
        description="background runs it as a job, beside later commands, for as long as this call lasts.",
    )


class Python(Action):
    code: str


class Command(Arguments):
    command: str


class Undo(Traced):
    id: str | None = Field(default=None, description="The default is the last action.")


class UndoFiles(Undo):
    back_to: bool = False
    skip_conflicts: bool = False


class Sql(Traced):
    sql: str
    parameters: Parameters = None
    timeout: Timeout = None
    dry_run: bool = False


class Verdict(Arguments):
    approve: bool
    by: str = Field("holder of the approval token", description="For the evidence.")
    note: str = ""


class Problem(BaseModel):
    error: str
    message: str


class Health(BaseModel):
    status: Literal["ok"]
    version: str


class Sandbox(BaseModel):
    name: str
    workspace: str
    policy: str
    runtime: str | None = Field(description="null while it opens.")
    calls: int = Field(description="Running or waiting.")
    idle_seconds: float


class Sandboxes(BaseModel):
    sandboxes: list[Sandbox]


class Change(BaseModel):
    path: str
    kind: ChangeKind
    old_path: str | None
    is_folder: bool
    undoable: bool


class Plan(BaseModel):
    decision: Decision
    policy: str
    profile: str
    undoable: bool
    reason: str
    effects: list[dict[str, Any]]


class Result(BaseModel):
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
    changes: list[Change]
    summary: str = Field(description="The changes, in a few words.")
    quarantined: list[str]
    discarded: list[str]
    requests: list[dict[str, Any]]
    diff: str | None
    seconds: float
    plan: Plan


class SqlResult(Result):
    state: str
    columns: list[str]
    rows: list[list[Any]]
    counts: list[dict[str, Any]]
    undoable: bool


class Event(BaseModel):
    """A stream ends with exactly one `result` or `error`."""

    event: Literal["progress", "stdout", "stderr", "result", "error"]
    data: str = ""
    result: Result | None = None
    workspace: str = ""
    error: str = ""
    message: str = ""


class LogEntry(BaseModel):
    id: str
    kind: str
    time: float
    text: str
    changes: list[Change]
    undoes: list[str]
    undone: bool
    notes: list[str]


class Log(BaseModel):
    entries: list[LogEntry]


class Text(BaseModel):
    text: str


class Job(BaseModel):
    id: int
    command: str
    running: bool
    exit_code: int | None


class Jobs(BaseModel):
    jobs: list[Job]


class Verification(BaseModel):
    checks: list[dict[str, Any]]


class Ticket(BaseModel):
    id: str
    state: str
    target: str
    text: str
    reason: str
    expires: str


class Tickets(BaseModel):
    approvals: list[Ticket]


class Done(BaseModel):
    pass
