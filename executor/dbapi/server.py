"""What connections to PostgreSQL and MySQL share: isolation levels, and functions that may write."""

from enum import Enum
from typing import ClassVar

from executor.dbapi.batches import Batch
from executor.dbapi.connection import Connection, looks_like_a_read
from executor.dbapi.errors import ProgrammingError
from executor.model.errors import InputError
from executor.model.plan import Plan, Rule
from executor.model.sql import ISOLATION, READ_ONLY
from executor.sql.script import RunnableScript

LEVELS = ("READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE")


def only_reads(plan: Plan) -> bool:
    return all(finding.fact.rule in (Rule.LOCAL_READ, Rule.UNKNOWN_CODE) for finding in plan.findings)


class ServerConnection(Connection):
    _default_level: str
    _LEVELS_WITH_A_SNAPSHOT: ClassVar = LEVELS[2:]

    @property
    def isolation_level(self) -> str:
        """Such as "SERIALIZABLE". Assign a name, one of psycopg's `IsolationLevel`, or None for the default."""
        return self.database.settings.get(ISOLATION, self._default_level)

    @isolation_level.setter
    def isolation_level(self, level: str | Enum | None) -> None:
        name = level.name if isinstance(level, Enum) else str(level or self._default_level)
        name = name.upper().replace("_", " ")
        if name not in LEVELS:
            raise ProgrammingError(f"the isolation level must be one of {', '.join(LEVELS)}, not {level!r}.")
        if name != self.isolation_level:
            self._set_mode(f"ISOLATION LEVEL {name}")

    @property
    def read_only(self) -> bool:
        """While this is set, every write is denied."""
        return READ_ONLY in self.database.settings

    @read_only.setter
    def read_only(self, value: bool | None) -> None:
        if bool(value) != self.read_only:
            self._set_mode("READ ONLY" if value else "READ WRITE")

    def _set_mode(self, mode: str) -> None:
        with self._using():
            self._require_no_transaction(f"change to {mode}")
            self._run(Batch(f"SET SESSION TRANSACTION {mode}", ()))

    def _needs_transaction(self, script: RunnableScript, call: Batch) -> bool:
        if not looks_like_a_read(script):
            return True
        try:
            plan = self.database.plan(*call)
        except InputError:
            # Running it gives the engine's own error.
            return True
        has_snapshot = self.isolation_level in self._LEVELS_WITH_A_SNAPSHOT
        # Nobody can be asked about a read inside a transaction.
        return not only_reads(plan) or (has_snapshot and plan.decision == "run")
