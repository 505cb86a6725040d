"""Actions, and what became of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum

from executor.model.changes import Change
from executor.model.governance import Answer
from executor.model.network import Request
from executor.model.plan import Plan
from executor.model.verification import Verification

# Called with "stdout" or "stderr", and the bytes as they arrive.
OutputListener = Callable[[str, bytes], object]


class Outcome(StrEnum):
    COMPLETED = "completed"
    TIMED_OUT = "timed_out"
    HELD = "held"
    DENIED = "denied"
    LOST = "lost"


_STATUSES = {Outcome.HELD: 75, Outcome.TIMED_OUT: 124, Outcome.LOST: 125, Outcome.DENIED: 126}


@dataclass(frozen=True, slots=True)
class Action:
    id: str
    language: str
    text: str
    timeout: float
    stdin: bytes = b""
    merge_stderr: bool = False
    on_output: OutputListener | None = None
    # What a statement binds.
    parameters: Sequence[object] | Mapping[str, object] = ()
    # The caller's own names for this request, and for the task that it is part of.
    request_id: str | None = None
    task_id: str | None = None


@dataclass(frozen=True, slots=True)
class Output:
    """One stream's first and last bytes, and how many it had in all."""

    head: bytes = b""
    tail: bytes = b""
    size: int = 0

    @property
    def omitted(self) -> int:
        return self.size - len(self.head) - len(self.tail)

    def text(self) -> str:
        gap = b"\n[... %d bytes omitted ...]\n" % self.omitted if self.omitted else b""
        return (self.head + gap + self.tail).decode(errors="replace")


NO_OUTPUT = Output()


@dataclass(frozen=True, slots=True)
class Result:
    """`exit_code` is None unless the outcome is `completed`. `notices` are for the agent to read."""

    id: str
    plan: Plan
    outcome: Outcome
    exit_code: int | None = None
    out: Output = NO_OUTPUT
    err: Output = NO_OUTPUT
    reason: str = ""
    notices: tuple[str, ...] = ()
    verification: Verification | None = None
    changes: tuple[Change, ...] = ()
    quarantined: tuple[str, ...] = ()
    # Paths whose change in a remote sandbox's copy the workspace did not take.
    discarded: tuple[str, ...] = ()
    requests: tuple[Request, ...] = ()
    # Whether the action, or a job still running beside it, had a network grant.
    egress_open: bool = False
    interrupted: bool = False
    # Set by a dry run, whose changes were thrown away.
    diff: str | None = None
    seconds: float = 0.0
    # What `executor approve` takes, for a held action or for the writes that the broker refused.
    approval_id: str | None = None

    @property
    def verified(self) -> bool:
        return self.verification is not None and self.verification.passed

    @property
    def contained(self) -> bool:
        return self.verified and self.plan.profile == "isolated" and not self.egress_open

    @property
    def status(self) -> int:
        """The exit code, or the executor's own status for an action that has none."""
        return _STATUSES[self.outcome] if self.exit_code is None else self.exit_code

    @property
    def stdout(self) -> str:
        return self.out.text()

    @property
    def stderr(self) -> str:
        return self.err.text()

    @property
    def stdout_bytes(self) -> bytes:
        return self.out.head + self.out.tail

    @property
    def stderr_bytes(self) -> bytes:
        return self.err.head + self.err.tail

    @property
    def stdout_size(self) -> int:
        return self.out.size

    @property
    def stderr_size(self) -> int:
        return self.err.size

    @property
    def truncated(self) -> bool:
        return bool(self.out.omitted or self.err.omitted)

    def details(self) -> dict[str, object]:
        """What a kind of result adds to its record: JSON values, and none of the user's data."""
        return {}

    def _summary(self) -> dict[str, object]:
        names = (
            "id",
            "outcome",
            "exit_code",
            "stdout",
            "stderr",
            "reason",
            "notices",
            "verified",
            "contained",
        )
        return {name: getattr(self, name) for name in names}

    def to_dict(self) -> dict[str, object]:
        names: tuple[str, ...] = (
            "stdout_size",
            "stderr_size",
            "truncated",
            "interrupted",
            "quarantined",
            "discarded",
        )
        names += ("diff", "seconds")
        return {
            **self._summary(),
            **{name: getattr(self, name) for name in names},
            "approval_id": self.approval_id,
            "runtime": self.verification and self.verification.runtime,
            "observer": self.verification and self.verification.observer,
            "changes": [asdict(change) for change in self.changes],
            "requests": [request.to_dict() for request in self.requests],
            "plan": self.plan.to_dict(),
        }

    def __repr__(self) -> str:
        fields = {**self._summary(), "outcome": self.outcome.value, "changes": len(self.changes)}
        return f"Result({', '.join(f'{k}={v!r}' for k, v in fields.items() if v not in ('', ()))})"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a command. `result` has its partial output and its changes."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    """What an approver is shown. Calling `dry_run` rehearses the action and changes nothing."""

    id: str
    text: str
    plan: Plan
    dry_run: Callable[[], Result]
    # The start of its parameters or its standard input, if it has any.
    given: str = ""

    @property
    def reason(self) -> str:
        return self.plan.reason


Approver = Callable[[ApprovalRequest], bool | Answer]


@dataclass(frozen=True, slots=True)
class Job:
    """A background process. `exit_code` is None while it runs, and where its status could not be learned."""

    id: int
    pid: int
    command: str
    running: bool
    exit_code: int | None
