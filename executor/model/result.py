"""Actions, and what became of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from executor.model.changes import Change
from executor.model.governance import Answer
from executor.model.network import Request
from executor.model.plan import ISOLATED, Plan
from executor.model.text import NO_EXPLANATION, Explanation
from executor.model.verification import Verification

# Called with "stdout" or "stderr", and the bytes as they arrive.
OutputListener = Callable[[str, bytes], object]
# That, or a listener for rows.
Listener = Callable[[Any, Any], object]

INTERRUPTED_STATUS = 130


class Outcome(StrEnum):
    """How an action ended. A held one waits for an approval. With `lost`, how far it got is unknown."""

    COMPLETED = "completed"
    TIMED_OUT = "timed_out"
    HELD = "held"
    DENIED = "denied"
    LOST = "lost"


_STATUSES = {Outcome.HELD: 75, Outcome.TIMED_OUT: 124, Outcome.LOST: 125, Outcome.DENIED: 126}


@dataclass(frozen=True, slots=True)
class Action:
    """One thing to run: a command, Python code, a file to read or write, or SQL."""

    id: str
    language: str
    text: str
    timeout: float
    stdin: bytes = b""
    merge_stderr: bool = False
    listener: Listener | None = None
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
    """What became of an action. `exit_code` is None unless the outcome is `completed`.

    Show the agent `reason` and `notices` besides the output. `changes` are what `undo(id)` takes back.
    """

    id: str
    plan: Plan
    outcome: Outcome
    exit_code: int | None = None
    out: Output = NO_OUTPUT
    err: Output = NO_OUTPUT
    explanation: Explanation = NO_EXPLANATION
    notices: tuple[str, ...] = ()
    verification: Verification | None = None
    changes: tuple[Change, ...] = ()
    quarantined: tuple[str, ...] = ()
    # Paths whose change in a remote sandbox's copy the workspace did not take.
    discarded: tuple[str, ...] = ()
    requests: tuple[Request, ...] = ()
    # Whether the action, or a job still running beside it, had a network grant, or a port was published.
    egress_open: bool = False
    interrupted: bool = False
    # Set by a dry run, whose changes were thrown away.
    diff: str | None = None
    seconds: float = 0.0
    # What `executor approve` takes, for a held action or for the writes that the proxy refused.
    approval_id: str | None = None

    @property
    def reason(self) -> str:
        """Why it was held, denied, interrupted, timed out or lost, written for the agent. Otherwise empty."""
        return self.explanation.text

    @property
    def verified(self) -> bool:
        """Whether the sandbox matched its specification just before this action."""
        return self.verification is not None and self.verification.passed

    @property
    def contained(self) -> bool:
        """Verified, and nothing in the sandbox could reach the network, a service or a published port's client."""
        return self.verified and self.plan.profile == ISOLATED and not self.egress_open

    @property
    def status(self) -> int:
        """The exit code, or the executor's own status for an action that has none."""
        return _STATUSES[self.outcome] if self.exit_code is None else self.exit_code

    @property
    def stdout(self) -> str:
        """Standard output as text. If it was too long, a line in the middle says how much is left out."""
        return self.out.text()

    @property
    def stderr(self) -> str:
        """Standard error as text, cut like `stdout`."""
        return self.err.text()

    @property
    def stdout_bytes(self) -> bytes:
        """The exact bytes of standard output, or its first and last ones if it was `truncated`."""
        return self.out.head + self.out.tail

    @property
    def stderr_bytes(self) -> bytes:
        """The exact bytes of standard error, or its first and last ones if it was `truncated`."""
        return self.err.head + self.err.tail

    @property
    def stdout_size(self) -> int:
        """How many bytes were written to standard output, kept or not."""
        return self.out.size

    @property
    def stderr_size(self) -> int:
        """How many bytes were written to standard error, kept or not."""
        return self.err.size

    @property
    def truncated(self) -> bool:
        """Whether a stream was longer than the policy's `limits.output_bytes`."""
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
        """As JSON values: what `executor run --json` prints."""
        names = (
            "stdout_size",
            "stderr_size",
            "truncated",
            "interrupted",
            "quarantined",
            "discarded",
            "diff",
            "seconds",
        )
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
    """What an approver is shown. `dry_run()` really runs the action, and throws away what it does."""

    id: str
    text: str
    plan: Plan
    dry_run: Callable[[], Result]
    # The start of its parameters or its standard input, if it has any.
    given: str = ""

    @property
    def reason(self) -> str:
        """Why the gate asks, with the place in the text."""
        return self.plan.reason


Approver = Callable[[ApprovalRequest], bool | Answer]


@dataclass(frozen=True, slots=True)
class Launch:
    """What a veto is shown: an action that the gate has let through. `contained` is what its result would say."""

    plan: Plan
    verification: Verification
    contained: bool


# None lets the action start. Anything else is the reason why not. Where verification failed, it is asked all
# the same, and nothing starts whatever it says.
Veto = Callable[[Launch], str | None]


@dataclass(frozen=True, slots=True)
class Job:
    """A background process. `exit_code` is None while it runs, and where its status could not be learned."""

    id: int
    pid: int
    command: str
    running: bool
    exit_code: int | None
