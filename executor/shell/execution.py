"""What the guest reports of one command, and the result that is made of that."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from executor.guest.state import ShellState
from executor.model.plan import Plan
from executor.model.result import INTERRUPTED_STATUS, NO_OUTPUT, Action, Outcome, Output, Result
from executor.model.text import Explanation
from executor.model.verification import Verification


class Ending(StrEnum):
    EXITED = "exited"
    TIMED_OUT = "timed out"
    CANCELLED = "cancelled"
    LOST = "lost"


class GuestEvent(StrEnum):
    """What else happened during a command, or since the last. notices.py has a sentence for each."""

    OUT_OF_MEMORY = "memory"
    JOB_OUT_OF_MEMORY = "job memory"
    SHARED_MEMORY_FULL = "shared memory"
    JOB_FILLED_SHARED_MEMORY = "job shared memory"
    OUT_OF_PROCESSES = "processes"
    JOBS_OUT_OF_PROCESSES = "job processes"
    LEFTOVERS_KILLED = "leftovers killed"
    JOBS_KILLED = "made room"
    STATE_LOST = "state lost"
    FOLDER_GONE = "folder gone"
    PYTHON_ENDED = "namespace lost"
    GRANT_WITHHELD = "grant withheld"
    NO_VENV = "no venv"
    COPY_UNCHANGED = "copy unchanged"


@dataclass(frozen=True, slots=True)
class Execution:
    """`trouble` says how the sandbox was lost, and `stopped_because` why the host cancelled the command."""

    ending: Ending
    started: bool = True
    status: int = 0
    out: Output = NO_OUTPUT
    err: Output = NO_OUTPUT
    # The shell's state, where it changed.
    state: ShellState | None = None
    next_job: int = 0
    rebound_builtins: frozenset[str] = frozenset()
    # Network grants that a job still holds.
    open_grants: frozenset[bytes] = frozenset()
    events: tuple[GuestEvent, ...] = ()
    trouble: str = ""
    stopped_because: str = ""

    def result(self, action: Action, plan: Plan, verification: Verification, **fields: Any) -> Result:
        outcome, exit_code, reason = self._ended_as(action)
        return Result(
            action.id,
            plan,
            outcome,
            exit_code,
            self.out,
            self.err,
            Explanation(reason, reason),
            verification=verification,
            interrupted=self.ending is Ending.CANCELLED,
            **fields,
        )

    def _ended_as(self, action: Action) -> tuple[Outcome, int | None, str]:
        if self.ending is Ending.EXITED:
            return Outcome.COMPLETED, self.status, ""
        if self.ending is Ending.CANCELLED:
            return (
                Outcome.COMPLETED,
                INTERRUPTED_STATUS,
                "interrupted: everything that it started was killed.",
            )
        if self.ending is Ending.TIMED_OUT:
            reason = (
                f"timed out after {action.timeout:g} s, and everything that it started was killed. "
                "Give it a longer timeout, or start it in the background with &."
            )
            return Outcome.TIMED_OUT, None, reason
        reason = f"lost: {self.trouble}. How far it got is unknown. The next action starts a new sandbox."
        return Outcome.LOST, None, reason


class OutputBuffer:
    """Keeps the start and the end of a stream, in bounded memory."""

    def __init__(self, limit: int) -> None:
        self._head_limit = limit // 2
        self._tail_limit = limit - self._head_limit
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if room := self._head_limit - len(self._head):
            self._head += chunk[:room]
            chunk = chunk[room:]
        self._tail += chunk
        del self._tail[: -self._tail_limit]

    def output(self) -> Output:
        return Output(bytes(self._head), bytes(self._tail), self._size) if self._size else NO_OUTPUT
