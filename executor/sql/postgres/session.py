"""A connection, and the settings under which each kind of work runs on it: the caller's, or our own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from executor.model.rows import Row
from executor.sql.address import Address
from executor.sql.engine import Deadline, Query, StatementFailed
from executor.sql.postgres.connection import (
    BEGIN_ASIDE,
    BEGIN_READ,
    END_ASIDE,
    LOCK_NOT_AVAILABLE,
    QUERY_CANCELED,
    Command,
    Parsed,
    PostgresConnection,
    Prepared,
    Streamed,
    array,
    quote,
)
from executor.sql.postgres.settings import LIMITS, apply, timeouts
from executor.sql.rows import Rows

__all__ = [
    "BEGIN_READ",
    "EXACT_TEXT",
    "LOCK_NOT_AVAILABLE",
    "PLAN_ONCE",
    "QUERY_CANCELED",
    "Command",
    "Parsed",
    "PostgresSession",
    "Prepared",
    "Streamed",
    "array",
    "quote",
]

_COMMIT_SECONDS = 60
_LIMITS = Prepared(LIMITS)
_LOOK_BEGIN = (Prepared("SAVEPOINT executor_look"), Prepared("SET LOCAL search_path = pg_catalog, pg_temp"))
_LOOK_END = (Prepared("ROLLBACK TO executor_look"), Prepared("RELEASE executor_look"))
# Under these, the text of a value of any built-in type reads back as the same value, in any later session.
EXACT_TEXT = Prepared("""
SELECT set_config('extra_float_digits', '3', true), set_config('DateStyle', 'ISO, MDY', true),
  set_config('IntervalStyle', 'postgres', true), set_config('TimeZone', 'UTC', true),
  set_config('bytea_output', 'hex', true), set_config('lc_monetary', 'C', true),
  set_config('xmloption', 'content', true), set_config('array_nulls', 'on', true)
""")
# Planning a query on the catalogue takes several times as long as running it.
PLAN_ONCE = Prepared(
    "SELECT set_config('plan_cache_mode', 'force_generic_plan', true), set_config('jit', 'off', true)"
)


class PostgresSession(PostgresConnection):
    def __init__(self, address: Address, lock_seconds: float) -> None:
        super().__init__(address)
        self.lock_seconds = lock_seconds
        self.settings: Mapping[str, str] = {}
        # Each name that was ever set, since a savepoint may bring its value back.
        self._named: set[str] = set()

    def limits(self, idle_seconds: float | None = None) -> Command:
        return _LIMITS, *timeouts(self.deadline.seconds, self.lock_seconds, idle_seconds).values()

    def as_caller(self, idle_seconds: float | None = None) -> list[Command]:
        """Commands that put the caller's settings in force, within our limits, until the transaction ends."""
        if not self.in_transaction:
            self._named.clear()
        self._named |= self.settings.keys()
        limits = timeouts(self.deadline.seconds, self.lock_seconds, idle_seconds)
        return [*self.defaults(), self.limits(idle_seconds), *apply(self.settings, limits)]

    def defaults(self) -> list[Command]:
        return [f"SET LOCAL {name} TO DEFAULT" for name in sorted(self._named)]

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """Aside inside a transaction, with exact text for values and none of the caller's settings."""
        self.send_later(BEGIN_ASIDE, *self.defaults(), self.limits(), EXACT_TEXT, PLAN_ONCE)
        try:
            yield
        except BaseException:
            self.tidy(*END_ASIDE)
            raise
        self.send_later(*END_ASIDE)

    def look_up(self, text: str, *values: str, first: Sequence[Command] = ()) -> list[Row]:
        """Query the catalogue inside a transaction, where nothing that a user defined can stand in for a built-in."""
        return self.load(self.send(*first, *_LOOK_BEGIN, (text, *values), *_LOOK_END)[-1 - len(_LOOK_END)])

    def roll_back(self) -> None:
        if self.in_transaction:
            self.tidy("ROLLBACK")

    def commit(self, *then: Command) -> None:
        """Nothing interrupts a COMMIT, since its outcome would be unknown."""
        self.deadline = Deadline(max(self.deadline.seconds, _COMMIT_SECONDS))
        if self.send("COMMIT", *then)[0].command_status != b"COMMIT":
            raise StatementFailed("the transaction had failed, and was rolled back")

    def run_alone(self, query: Query, rows: Rows) -> None:
        """Outside a transaction. The settings stay on the connection, so a pool's connection gets none."""
        if not self.pooled:
            limits = timeouts(self.deadline.seconds, self.lock_seconds)
            ours = {**limits, "standard_conforming_strings": "on"}
            self.send(*apply(ours, {}, local=False), *apply(self.settings, limits, local=False))
        elif "search_path" in self.settings:
            raise StatementFailed(
                f"behind a connection pool, search_path cannot be set for {query.statement.command}, which "
                "runs outside a transaction. Send RESET search_path, and put the schema before each name."
            )
        try:
            self.send(self.streamed(query, rows, to_the_end=True))
        finally:
            if not self.pooled:
                self.tidy("RESET ALL")
