"""What the lifecycle needs of whatever runs actions, and the values that their steps hand on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from executor.core.binding import ActionContext
from executor.core.call import SessionCall
from executor.core.consent import Refusal
from executor.model.effects import Classification, Effect
from executor.model.governance import Identity
from executor.model.network import Permit
from executor.model.plan import Fact, Plan
from executor.model.result import Action, Result
from executor.model.verification import Verification
from executor.policy.domains import Tag


@dataclass(frozen=True, slots=True)
class Classified:
    """An action with its effects, each placed under a rule of the gate. A provider may add what else it found."""

    action: Action
    classification: Classification
    facts: Sequence[Fact]

    @property
    def is_provisional(self) -> bool:
        """Whether it may start unapproved, as a dry run may, because nothing of it lasts without the second gate."""
        return False


@dataclass(frozen=True, slots=True)
class Verified:
    """An action that is ready to start. A provider adds what it needs for that."""

    plan: Plan
    verification: Verification


class RolledBack(NamedTuple):
    """An action that was begun and taken back whole. `aftermath` says so, in place of "Nothing ran."."""

    result: Result
    aftermath: str


# The gate again, for facts that show only once an action is under way.
# It gives the fuller plan, and whether the action may go on.
SecondGate = Callable[[Sequence[Fact]], tuple[Plan, bool]]

C = TypeVar("C", bound=Classified)
V = TypeVar("V", bound=Verified)


class Provider(Protocol[C, V]):
    """But for `dry_run_series`, each method is called with the session's turn."""

    # Whether its results list every change and request. If not, severity is judged by the plan.
    observes_effects: bool

    @property
    def identities(self) -> Mapping[str, Identity]:
        """Who runs each language. The first is the default."""

    def secrets(self) -> Iterable[str]:
        """Values that must never be stored."""

    def locked(self, call: SessionCall) -> AbstractContextManager[object]:
        """Hold what actions work on, with all that is known of it up to date. The methods below need this."""

    def classify(self, action: Action, call: SessionCall) -> C: ...

    def touches(self, effect: Effect, tag: Tag) -> bool:
        """Whether this local write names something that carries the tag."""

    def context(self, action: Action) -> ActionContext: ...

    def verify(self, classified: C, plan: Plan, permits: Sequence[Permit], call: SessionCall) -> V | Refusal:
        """`permits` are the external writes that a person has approved for this action."""

    def execute(
        self, verified: V, second_gate: SecondGate, call: SessionCall
    ) -> Result | RolledBack | Refusal:
        """A refusal too comes only once all that was begun has been taken back."""

    def dry_run(
        self, classified: C, plan: Plan, second_gate: SecondGate, call: SessionCall, series: Any
    ) -> Result | Refusal:
        """Run the action, verified and isolated, where nothing that it does can last."""

    def dry_run_series(self) -> AbstractContextManager[object]:
        """Dry runs that are given its value as `series` each start from what the one before left."""
