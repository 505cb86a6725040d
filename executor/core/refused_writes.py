"""Writes that nobody predicted. The broker refuses them, and a person may then let the next try through."""

from collections.abc import Callable
from dataclasses import asdict, replace

from executor.core.consent import Asker
from executor.core.planner import Planner
from executor.core.queue import HeldAction
from executor.core.recording import Recorder
from executor.model.errors import PolicyError
from executor.model.governance import Answer
from executor.model.network import Permit
from executor.model.result import Action, Result
from executor.policy.capabilities import Actor

# Tells the broker of a write that a person has approved.
Admit = Callable[[Permit], object]


class RefusedWrites:
    def __init__(self, planner: Planner, asker: Asker, recorder: Recorder, admit: Admit) -> None:
        self._planner = planner
        self._asker = asker
        self._recorder = recorder
        self._admit = admit

    def offer(self, action: Action, result: Result, actor: Actor) -> Result:
        """Put them in the queue, and tell the agent."""
        refused = dict.fromkeys(request.permit for request in result.requests if request.permit)
        permits = [permit for permit in refused if self._planner.governor.may_ask_to_send(permit.url, actor)]
        if not permits:
            return result
        # The next try starts from what this one left.
        plan = self._planner.plan(action, actor)
        id = self._asker.offer(action, actor.identity, plan, self._planner.bind(action, plan, actor), permits)
        notice = f"To allow the refused writes once, when this is run again: executor approve {id}"
        return replace(result, approval_id=id, notices=(*result.notices, notice)) if id else result

    def admit(self, spent: list[HeldAction]) -> bool:
        """Says whether the tickets held any."""
        permits = [Permit.from_dict(saved) for ticket in spent for saved in ticket.permits]
        for permit in permits:
            self._admit(permit)
        return bool(permits)

    def approve(self, permit: Permit, task_id: str | None) -> None:
        """The caller's own approval, with no queue."""
        actor = self._planner.actor("shell")
        if not self._planner.governor.may_ask_to_send(permit.url, actor):
            raise PolicyError(f"the policy's capabilities do not let an approval allow this: {permit}")
        about = {
            "task_id": task_id,
            "target": actor.identity.target,
            "text": f"{permit.operation} {permit.url}",
        }
        self._recorder.note("approval", {**about, "status": "APPROVED", "approvals": [asdict(Answer(True))]})
        self._admit(permit)
