"""A transaction that lasts for several calls, between its BEGIN and its end.

Invariant: once one of its calls has failed it commits nothing, unless it is first rolled back to a savepoint.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from executor.model.effects import Classification, Effect
from executor.model.errors import DatabaseUnavailable
from executor.model.plan import Fact, Rule
from executor.model.result import Action
from executor.model.sql import StatementKind
from executor.sql.attempt import Attempt
from executor.sql.engine import ENGINE_STOPS, Query
from executor.sql.script import ROLLBACK, RunnableScript
from executor.sql.settings import Settings

# The engine's limit is for when this process does nothing, so ours comes first.
_GRACE_SECONDS = 0.5


class Call(NamedTuple):
    """What is needed to run a call again, and to see whether it then gives the same rows."""

    action: Action
    queries: Sequence[Query]
    facts: Sequence[Fact]
    reads_only: bool
    digest: bytes


class OpenTransaction:
    """`begin` starts an attempt under the given settings."""

    def __init__(
        self, id: str, settings: Settings, idle_seconds: float, begin: Callable[[Settings], Attempt]
    ) -> None:
        self.id = id
        self.calls: list[Call] = []
        self.advances_sequences = False
        # Why it can no longer commit.
        self.failure = ""
        # The call whose COMMIT waits for an approval.
        self.held_at: Action | None = None
        self._first_settings, self._idle_seconds, self._begin = settings, idle_seconds, begin
        self._used_at = time.monotonic()
        self.attempt: Attempt | None = None

    @property
    def settings(self) -> Settings:
        return self.attempt.settings if self.attempt else self._first_settings

    def begin(self) -> Attempt:
        """At first, and for its calls to be run again after a question."""
        self.attempt = self._begin(self._first_settings)
        return self.attempt

    def close(self) -> None:
        attempt, self.attempt = self.attempt, None
        if attempt:
            attempt.close()

    def fail(self, why: str, can_recover: bool = False) -> None:
        """Its locks are freed at once, unless a savepoint may yet save it."""
        if not (can_recover and self.attempt and self.attempt.has_savepoints):
            self.close()
        self.failure = self.failure or why

    def wait_for_next_call(self) -> None:
        self._used_at = time.monotonic()
        try:
            if self.attempt:
                self.attempt.idle(self._idle_seconds + _GRACE_SECONDS)
        except (*ENGINE_STOPS, DatabaseUnavailable):
            self.fail("the engine ended it")

    def expire_if_idle(self) -> None:
        if self.attempt and time.monotonic() - self._used_at > self._idle_seconds:
            self.fail(f"it was idle for more than {self._idle_seconds:g} s (limits.sql_idle_seconds)")

    def obstacle(self, script: RunnableScript, is_commit: bool) -> str:
        """Why this script cannot run in it."""
        first = script.statements[0].command if script.statements else script.ends_with
        if not self.failure or (first == "ROLLBACK TO" and self.attempt) or first == ROLLBACK:
            return ""
        if is_commit:
            return f"the transaction was rolled back: {self.failure}"
        if self.attempt:
            return f"the transaction has failed: {self.failure}. Send ROLLBACK, or ROLLBACK TO a savepoint"
        return f"the transaction was rolled back: {self.failure}. Send ROLLBACK, and begin again"

    def as_one_action(self) -> tuple[Classification, list[Fact], tuple[object, ...]]:
        """Its writes as one script, with their facts and parameters. A call that was repeated is there once."""
        writes = [call for call in self.calls if _matters_at_commit(call)]
        times = Counter(call.action.text for call in writes)
        starts: dict[str, int] = {}
        parts, length = [], 0
        for text, count in times.items():
            heading = f"-- {count:,} times:\n" if count > 1 else ""
            ending = "\n;\n" if "--" in text.rpartition("\n")[2] else "\n" if text.endswith(";") else ";\n"
            starts[text] = length + len(heading)
            parts.append(heading + text + ending)
            length += len(parts[-1])
        found = dict.fromkeys((call.action.text, fact) for call in writes for fact in call.facts)
        facts = [replace(fact, effect=_moved(fact.effect, starts[text])) for text, fact in found]
        script = "".join(parts).rstrip() or "COMMIT"
        # The order of the calls is part of what an approval is for.
        numbers = {text: number for number, text in enumerate(times, 1)}
        has_parameters = len(times) < len(writes) or any(call.action.parameters for call in writes)
        parameters = [(numbers[call.action.text], call.action.parameters) for call in writes]
        classification = Classification(script, tuple(fact.effect for fact in facts))
        return classification, facts, tuple(parameters) if has_parameters else ()


def _matters_at_commit(call: Call) -> bool:
    statements = [query.statement for query in call.queries]
    return any(fact.rule is not Rule.LOCAL_READ for fact in call.facts) or any(
        statement.kind is not StatementKind.READ for statement in statements
    )


def _moved(effect: Effect, by: int) -> Effect:
    return effect._replace(span=(effect.span[0] + by, effect.span[1] + by))


@dataclass(frozen=True, slots=True)
class TransactionAction(Action):
    """A call inside `transaction`, or with `commit`, all of it at its end."""

    transaction: OpenTransaction | None = None
    commit: tuple[Classification, Sequence[Fact]] | None = None
    # It would begin a transaction inside this one, or end that of a `with` block.
    is_misplaced: bool = False
    has_savepoint: bool = False
