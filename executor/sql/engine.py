"""What every engine provides, and what it is given."""

import select
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

from executor.model.rows import Schema, TableCount
from executor.model.sql import Statement, StatementKind
from executor.model.verification import Check, Status, Verification
from executor.sql.ledger import EntryWriter, LedgerEntry
from executor.sql.rows import Rows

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


class Contended(StatementFailed):
    """It lost to another transaction, as in a deadlock. The same statements may well pass in a new one."""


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


class Risk(Enum):
    STALLS = auto()  # changes nothing, and keeps the connection and its locks
    HOLDS = auto()  # changes no row, but takes locks or ids, and so runs as a write
    WRITES_ROWS = auto()  # calls a function that only writes rows, which are captured like any others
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
    # The one statement commits by itself, and yet `Engine.write` takes it: the transaction only counts and captures
    # what it would do, and its `commit` runs it.
    runs_at_commit: bool = False


class Transaction(Protocol):
    """Rolled back on leaving, unless it was committed. It may last for several calls, each after a `refresh`.

    After StatementFailed it is of use again only once it is rolled back to a savepoint, and if that fails too, it has
    ended. After any other error it has ended. Nothing that was meant for it ever runs outside it.
    """

    @property
    def token(self) -> str:
        """What `Engine.committed` needs to tell, after a crash, how it ended."""

    def run(self, queries: Sequence[Query], rows: Rows) -> None:
        """One statement that defines something, or any number that do not. They have been surveyed."""

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        """Run queries that see what the transaction wrote, and that are kept from writing."""

    def savepoint(self) -> int: ...

    def roll_back_to(self, savepoint: int) -> None:
        """Counts and captured rows go back too. This savepoint stays, and later ones go."""

    def release(self, savepoint: int) -> None:
        """This savepoint and later ones go."""

    def idle(self, seconds: float) -> None:
        """No call comes for now. If none has come after this long, the engine ends it, even if we are paused."""

    def finish(self) -> None:
        """No statement follows. Deferred constraints and triggers run."""

    def counts(self) -> tuple[TableCount, ...]:
        """All that was written so far. A table or other object that was only defined has a count of no rows."""

    def size(self, table: str, at_most: int) -> int:
        """How many rows a counted table has now."""

    def capture(self) -> None:
        """After `finish`: complete the recorder, or raise NotCaptured."""

    def commit(self) -> None: ...


class Engine(Protocol):
    """A lost or abandoned connection is opened anew by the next `refresh`.

    `refresh`, `use`, `verify`, `survey`, `check_syntax` and `schema` also work while a transaction is open. They see
    what it has defined, and leave it as it was.
    """

    # How to write the placeholder of parameter number {}.
    placeholder: str
    # Names the database, whatever the role and however the URL is spelled.
    place: str

    def refresh(self, deadline: Deadline) -> None:
        """Begin a call: connect if need be, and forget what may have changed."""

    def use(self, settings: Mapping[str, str]) -> None:
        """Survey and run statements under these settings from now on, and under no others. Undo ignores them.

        Each is a harmless setting's name, with its value as SQL. A value that the engine refuses raises
        StatementFailed, here or from the next statement. No setting lifts the deadline or the limit on lock waits.
        """

    def verify(self) -> Verification: ...

    @property
    def confined(self) -> bool: ...

    def survey(self, statements: Sequence[Statement]) -> CatalogueFindings:
        """A statement that follows a definition is surveyed again, inside the transaction, just before it runs."""

    def check_syntax(self, text: str) -> None:
        """Raise StatementFailed if the engine cannot parse this. Runs nothing."""

    def read(self, queries: Sequence[Query], rows: Rows) -> None:
        """Run in a read-only transaction, and roll it back."""

    def write(
        self, queries: Sequence[Query] | None, recorder: EntryWriter | None, isolation: str | None = None
    ) -> AbstractContextManager[Transaction]:
        """`queries` are all that it will run, or None if they come over several calls.

        `isolation` is a level that the caller asked for, such as "SERIALIZABLE".
        """

    def run_alone(self, query: Query, rows: Rows) -> None:
        """Run a statement that no transaction can hold."""

    def reset(self) -> None:
        """Drop whatever state a statement may have left on the connection. No transaction is open."""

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
