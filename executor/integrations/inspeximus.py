"""inspeximus's budget for irreversible actions, told by verification whether each one is contained."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from inspeximus import Inspeximus

from executor import InputError, Launch, Reversibility

# inspeximus asks for containment only of a tool that it knows as a universal executor, and it does not know
# one called "python". Whatever the language, the tool is the sandbox's shell.
TOOL = "shell"


class IrreversibleBudget:
    """A `veto` for `Sandbox`: each irreversible action is charged to the memories that led to it.

    `ids` are those memories, or a function that gives the present ones. Unknown code counts as irreversible.
    With `charge_undoable=False`, a contained action that undo covers is free. `terms` go to
    `spend_irreversible`: amount, budget and the like. `verdict` is its latest answer.
    """

    def __init__(
        self,
        store: Inspeximus,
        ids: Iterable[str] | Callable[[], Iterable[str]],
        *,
        charge_undoable: bool = True,
        **terms: Any,
    ) -> None:
        if own := terms.keys() & {"contained", "tool"}:
            raise InputError(
                f"{' and '.join(sorted(own))} cannot be given: the sandbox's verification decides."
            )
        self.ids = ids if callable(ids) else _listed(ids)
        self.verdict: dict[str, Any] | None = None
        self._store = store
        self._charge_undoable = charge_undoable
        self._terms = terms
        self._lock = threading.Lock()

    def __call__(self, launch: Launch) -> str | None:
        """Charge the action, if it costs anything. Gives None to let it run, or the reason to deny it."""
        if launch.plan.classification.reversibility in (Reversibility.READ_ONLY, Reversibility.REVERSIBLE):
            return None
        if launch.contained and launch.plan.undoable and not self._charge_undoable:
            return None
        ids = _listed(self.ids() if callable(self.ids) else self.ids)
        with self._lock:
            # inspeximus skips an id that it lacks, which would make the action free.
            if missing := set(ids).difference(record["id"] for record in self._store.items):
                return f"inspeximus has no memory {min(missing)!r} to charge this to."
            verdict = self._store.spend_irreversible(
                ids, tool=TOOL, contained=launch.contained, **self._terms
            )
            self.verdict = verdict
        if verdict["allowed"] is True:
            return None
        if verdict["exhausted"]:
            sources = ", ".join(verdict["exhausted"])
            return f"inspeximus: these sources have spent their budget for irreversible actions: {sources}."
        return "inspeximus allows an irreversible action only where it is contained, and this one is not."


def _listed(ids: Iterable[str]) -> list[str]:
    return [ids] if isinstance(ids, str) else list(ids)
