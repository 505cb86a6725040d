"""What every engine provides, and what it is given."""

import select
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

from executor.model.rows import Row, RowListener, Schema, TableCount
from executor.model.sql import Statement, StatementKind
from executor.model.verification import Check, Status, Verification
from executor.sql.ledger import EntryWriter, LedgerEntry

ROW_WRITES = frozenset(
    {
        StatementKind.INSERT,
        StatementKind.UPDATE,
        StatementKind.DELETE,
        StatementKind.MERGE,
        StatementKind.UPSERT,
    }
)
COUNTS_DIFFER = "the rows captured in {} do not match the engine's own count"


class StatementFailed(Exception):
    """The engine refused a statement. `code` is its SQLSTATE, where it has one."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class TimedOut(Exception):
    pass


class Cancelled(Exception):
    pass


# What ends a statement early, while the connection is still of use or can be made again.
ENGINE_STOPS = (StatementFailed, TimedOut, Cancelled)


class NotCaptured(Exception):
    """Undo could not take this write back. The message says why."""


class Deadline:
    """When to give up: at a deadline, or once `alarm` can be read."""

    def __init__(self, seconds: float, alarm: int | None = None) -> None:
        self.seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._alarm = alarm

    def _ready(self, seconds: float, *watched: tuple[int, int]) -> list[int]:
        """Raises Cancelled once the alarm is among them. Two threads may ask at once."""
        poller = select.poll()
        if self._alarm is not None:
            poller.register(self._alarm, select.POLLIN)
        for fd, events in watched:
            poller.register(fd, events)
        ready = [fd for fd, _ in poller.poll(seconds * 1000)]
        if self._alarm in ready:
            raise Cancelled
        return ready

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def check(self) -> None:
        if time.monotonic() >= self._deadline:
            raise TimedOut
        self._ready(0)

    def wait(self, fd: int, events: int = select.POLLIN) -> None:
        while (left := self._deadline - time.monotonic()) > 0:
            if self._ready(min(left, 3600), (fd, events)):
                return
        raise TimedOut


class Query(NamedTuple):
    """A statement with the engine's own placeholders in `text`, and their values."""

    statement: Statement
    text: str
    values: Sequence[object]


class Rows:
    """Keeps the first rows of the last result, and passes all of them to a listener."""

    def __init__(self, limit: int, listener: RowListener | None = None) -> None:
        self._limit = limit
        self._listener = listener
        self.columns: tuple[str, ...] = ()
        self.kept: list[Row] = []
        self.more = False

    def start(self, columns: tuple[str, ...]) -> None:
        self.columns, self.kept, self.more = columns, [], False

    def add(self, rows: Sequence[Row]) -> bool:
        """False once no more rows are wanted."""
        room = self._limit - len(self.kept)
        self.kept += rows[:room]
        self.more = self.more or len(rows) > room
        if self._listener:
            self._listener(self.columns, rows)
            return True
        return not self.more


class Risk(Enum):
    STALLS = auto()  # changes nothing, and keeps the connection and its locks
    UNTRUSTED = auto()  # only reads, as far as its source shows, but nothing would contain it
    WRITES = auto()  # writes where the text does not say so; a rollback takes it back
    OPAQUE = auto()  # may do what no rollback takes back


class Hazard(NamedTuple):
    """Something in a statement's reach that needs consent. `reason` completes "this would ..."."""

    risk: Risk
    reason: str
    span: tuple[int, int]


@dataclass(slots=True)
class CatalogueFindings:
    """What the catalogue adds to the text.

    `gap` says why undo cannot cover the writes. `lasting` completes "this would ...", and forbids a dry run.
    """

    hazards: list[Hazard] = field(default_factory=list)
    gap: str = ""
    lasting: str = ""
    advances_sequences: bool = False


class Transaction(Protocol):
    """Rolled back on leaving, unless it was committed."""

    # What `Engine.committed` needs to tell, after a crash, how it ended.
    token: str

    def run(self, query: Query, rows: Rows) -> None: ...

    def run_together(self, queries: Sequence[Query]) -> None:
        """Run statements that return no rows, in one round trip if the engine can. The first error ends it."""

    def count(self) -> tuple[TableCount, ...]:
        """Call once, after the last statement. Deferred constraints and triggers run first."""

    def size(self, table: str, at_most: int) -> int:
        """How many rows a counted table has now."""

    def capture(self) -> None:
        """Complete the recorder, or raise NotCaptured."""

    def commit(self) -> None: ...


class Engine(Protocol):
    """A lost or abandoned connection is opened anew by the next `refresh`."""

    # How to write the placeholder of parameter number {}.
    placeholder: str
    # Names the database, whatever the role and however the URL is spelled.
    place: str

    def refresh(self, deadline: Deadline) -> None:
        """Begin an action: connect if need be, and forget what may have changed."""

    def verify(self) -> Verification: ...

    @property
    def confined(self) -> bool: ...

    def survey(self, statements: Sequence[Statement]) -> CatalogueFindings: ...

    def check_syntax(self, text: str) -> None:
        """Raise StatementFailed if the engine cannot parse this. Runs nothing."""

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        """Run in a read-only transaction, and roll it back."""

    def write(
        self, queries: Sequence[Query], recorder: EntryWriter | None
    ) -> AbstractContextManager[Transaction]: ...

    def run_alone(self, query: Query, rows: Rows) -> None:
        """Run a statement that no transaction can hold."""

    def reset(self) -> None:
        """Drop whatever state a statement may have left on the connection."""

    def committed(self, token: str) -> bool | None:
        """Whether the transaction that left this token committed. None if its undo can tell from the rows."""

    def undo(self, record: LedgerEntry) -> None:
        """All or nothing. Raises UndoConflict."""

    def schema(self) -> Schema: ...
    def close(self) -> None: ...


def role_check(name: str, excess: str | None) -> Check:
    """An over-privileged role still verifies. It is not contained, and more of what it runs is asked about."""
    return Check("role", name, Status.NOT_ENFORCED if excess else Status.PASSED, excess or "none")


def all_passed(verification: Verification) -> bool:
    return all(check.status is Status.PASSED for check in verification.checks)
