"""What the lifecycle needs of whatever runs actions."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from executor.model.effects import Classification, Effect
from executor.model.governance import Identity
from executor.model.plan import Fact, Plan
from executor.model.result import Action, Result
from executor.model.verification import Verification
from executor.policy.domains import Tag

# The gate again, for facts that show only once an action is under way. It gives the fuller plan, or raises:
# the provider lets that pass, and takes back all that it began.
Consent = Callable[[Iterable[Fact]], Plan]


class Provider(Protocol):
    def identity(self, language: str) -> Identity: ...

    def secrets(self) -> Iterable[str]:
        """Values that must never be stored."""

    def exclusive(self) -> AbstractContextManager[object]:
        """Hold the workspace, with all that is known about it brought up to date."""

    def classify(self, action: Action) -> Classification: ...
    def place(self, classification: Classification) -> Iterable[Fact]: ...

    def touches(self, effect: Effect, tag: Tag) -> bool:
        """Whether this local write names something that carries the tag."""

    def circumstances(self, action: Action) -> Mapping[str, str]:
        """All besides its text that decides what the action does, for an approval to be bound to."""

    def verify(self, plan: Plan) -> Verification: ...
    def execute(self, action: Action, plan: Plan, verification: Verification, consent: Consent) -> Result: ...

    def rehearse(self, action: Action, plan: Plan) -> Result:
        """Run the action, verified and isolated, where nothing that it does can last."""

    def rehearsing(self) -> AbstractContextManager[object]:
        """Inside it, each rehearsal starts from what the one before it left."""
