"""What the engines that speak to a server share."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from executor.model.sql import Statement
from executor.sql.engine import Engine, Hazard, Risk

CONNECT_SECONDS = 10
_ASK_NOTHING = {Risk.STALLS, Risk.HOLDS, Risk.WRITES_ROWS}


class EnoughRows(Exception):
    """Nobody wants the rest of a result. A server stops sending it only when the connection is given up."""


@dataclass(slots=True)
class StatementReach:
    """All that a statement can set off, as a walk of the catalogue found it."""

    # Each reason completes "this would ...".
    risks: dict[str, Risk] = field(default_factory=dict)
    # Functions that the text or its views call, and that are not built in.
    custom: list[str] = field(default_factory=list)
    advances_sequences: bool = False

    def _is_contained(self, engine: Engine) -> bool:
        return engine.confined

    def hazards(self, statement: Statement, other_risks: dict[str, Risk], engine: Engine) -> list[Hazard]:
        """A function that seems only to read is a hazard too, where the role would not contain it."""
        risks = self.risks | other_risks
        if self.custom and set(risks.values()) <= _ASK_NOTHING and not self._is_contained(engine):
            reason = f"run the function {self.custom[0]} as a role that can reach past the database"
            risks[reason] = Risk.UNTRUSTED
        return [Hazard(risk, reason, statement.span) for reason, risk in sorted(risks.items())]


class CatalogueWalk:
    """Definitions may refer to each other in a circle, so a walk visits each once."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def _is_new(self, *key: Hashable) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new


def lasting_reason(statement: Statement) -> str:
    """Why a statement that defines things can have no dry run. It completes "this would ..."."""
    return f"run {statement.command}, whose reach the catalogue does not show"
