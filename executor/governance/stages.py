"""The lifecycle, opened up: plan, dry run, gate and run, each on its own and perhaps in a process of its own.

Invariant: no step runs unless every step is authorised, and the authorisation has just been spent.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from executor.core.binding import changed_parts, explain
from executor.core.consent import Clearance, questions_of
from executor.core.lifecycle import Pipeline, needs_network, rehearsal_passed
from executor.evidence.record import Fields, check_ids
from executor.evidence.writer import new_id
from executor.governance.documents import (
    Authorisation,
    Document,
    DryRun,
    StagedPlan,
    pack_parameters,
    unpack_parameters,
)
from executor.model.changes import summarize
from executor.model.errors import InputError
from executor.model.governance import Answer, Capability, Demand, Identity, Step, Workflow, digest, timestamp
from executor.model.plan import Decision, Plan, Rule
from executor.model.result import Action, OutputListener, Result
from executor.policy.capabilities import within

COMPLETED, FAILED, BLOCKED = "COMPLETED", "FAILED", "BLOCKED"
_FORGED = "the {} is not as it was signed here: it was edited, forged, or made with another state folder."


class Entrance(NamedTuple):
    """How the stages reach one sandbox or database. `turn` holds it, and `action` checks a step's input."""

    pipeline: Pipeline
    action: Callable[[Step], Action]
    turn: Callable[[], AbstractContextManager[object]]
    languages: tuple[str, ...] = ("sql",)


@dataclass(frozen=True, slots=True)
class StagedRun:
    """`results` has one for each step, unless the plan itself could not be believed."""

    status: str
    reasons: tuple[str, ...]
    results: tuple[Result, ...]

    @property
    def ok(self) -> bool:
        return self.status == COMPLETED

    def to_dict(self) -> dict[str, object]:
        return {
            "status": self.status,
            "reasons": self.reasons,
            "results": [r.to_dict() for r in self.results],
        }


class _Placed(NamedTuple):
    """A step of a plan, on the provider that will run it."""

    saved: dict[str, Any]
    entrance: Entrance
    action: Action
    clearance: Clearance
    label: str

    def inspect(self) -> tuple[Plan, list[str]]:
        """Its plan as of now, and why it cannot go ahead."""
        with self.entrance.turn():
            plan, binding = self.entrance.pipeline.planner.inspect(
                self.action, self.clearance.limit, staged=True
            )
        if changed := changed_parts(self.saved["binding"], binding):
            return plan, [self.label + explain(changed)]
        return plan, [self.label + plan.reason] * (plan.decision is Decision.DENY)


class Stages:
    """`box.stages` or `db.stages`. `Stages(box.stages, db.stages)` serves a workflow that needs both."""

    def __init__(self, *sources: "Entrance | Stages") -> None:
        if not sources or not all(isinstance(source, Entrance | Stages) for source in sources):
            raise InputError(
                "give Stages the stages of each sandbox and database: Stages(box.stages, db.stages)."
            )
        self._entrances: list[Entrance] = [
            entrance
            for source in sources
            for entrance in (source._entrances if isinstance(source, Stages) else [source])
        ]
        self._first = self._entrances[0]
        self._key = self._first.pipeline.recorder.writer.chain.key
        self._queue = self._first.pipeline.asker.queue

    @property
    def providers(self) -> list[Identity]:
        return [identity for _, identity in self._open_providers()]

    def plan(
        self, work: str | Step | Workflow, *, request_id: str | None = None, task_id: str | None = None
    ) -> StagedPlan:
        """READY or BLOCKED. Runs nothing. A str is a shell command on a sandbox, and SQL on a database."""
        check_ids(request_id, task_id)
        if isinstance(work, str):
            work = Step(work, "")
        workflow = Workflow("", (work,)) if isinstance(work, Step) else work
        if not isinstance(workflow, Workflow) or not workflow.steps:
            raise InputError("a plan needs a command, a Step, or a Workflow with at least one step.")
        steps, reasons = [], []
        for number, step in enumerate(workflow.steps, 1):
            named = replace(step, id=step.id or str(number), provider=step.provider or self.providers[0].name)
            saved, objection = self._plan_step(named, len(workflow.steps) > 1)
            steps.append(saved)
            reasons += [_label(saved, workflow.steps) + objection] * bool(objection)
        fields = {"name": workflow.name, "request_id": request_id, "task_id": task_id, "steps": steps}
        plan = StagedPlan.issue(self._key, new_id(), reasons, fields)
        self._note("plan", plan, plan, {})
        return plan

    def dry_run(self, plan: StagedPlan, on_output: OutputListener | None = None) -> DryRun:
        """PASS or FAIL. The steps really run, one after another, and all that they do is thrown away."""
        placed, _, reasons = self._examine(plan)
        steps = []
        with ExitStack() as stack:
            for entrance in dict.fromkeys(step.entrance for step in placed if not reasons):
                stack.enter_context(entrance.turn())
                stack.enter_context(entrance.pipeline.provider.rehearsing())
            for step in placed:
                if reasons:
                    break
                predicted = step.inspect()[0]
                result = step.entrance.pipeline.dry_run(
                    replace(step.action, on_output=on_output), step.clearance
                )
                steps.append({"id": step.saved["id"], **_rehearsal_summary(predicted, result)})
                if not rehearsal_passed(predicted, result):
                    reasons.append(step.label + _ending(result))
        rehearsal = DryRun.issue(self._key, new_id(), reasons, {"plan": plan.digest, "steps": steps})
        self._note("dry_run", plan, rehearsal, {})
        return rehearsal

    def gate(
        self,
        plan: StagedPlan,
        dry_run: DryRun | None = None,
        *,
        acknowledge_external_write: bool = False,
        expires_in: float | None = None,
    ) -> Authorisation:
        """AUTHORIZED or BLOCKED. What the policy asks about goes to the approver, or else waits in the queue."""
        longest = min(entrance.pipeline.policy.limits.approval_seconds for entrance in self._entrances)
        if expires_in is not None and not (isinstance(expires_in, int | float) and 0 < expires_in <= longest):
            raise InputError(
                f"an authorisation lasts more than 0 and at most {longest:g} s (limits.approval_seconds)."
            )
        placed, plans, reasons = self._examine(plan)
        if dry_run is not None:
            reasons += self._faults_of(dry_run, "dry run", plan)
        for step, now in zip(placed, plans, strict=True):
            step.clearance.rehearsed = dry_run is not None
            reasons += [step.label + lack for lack in _lacks(now, step.clearance, acknowledge_external_write)]
        waiting = [] if reasons else self._ask(placed, plans, dry_run, reasons)
        tickets = [ticket.id for step in placed for ticket in step.clearance.tickets]
        if not reasons and tickets and not self._queue.spend(tickets):
            reasons.append("an approval from the queue was used or withdrawn meanwhile.")
        grants = [_grant(step.clearance) for step in placed]
        fields = {
            "plan": plan.digest,
            "dry_run": dry_run and dry_run.digest,
            "expires": timestamp(time.time() + (expires_in or longest)),
            "waiting": waiting,
            "steps": [] if reasons else grants,
        }
        gate = Authorisation.issue(self._key, new_id(), reasons, fields)
        answers = [answer for grant in grants for answer in grant["approvals"]]
        self._note("gate", plan, gate, {"expires": fields["expires"], "approvals": answers})
        return gate

    def run(
        self, plan: StagedPlan, gate: Authorisation, on_output: OutputListener | None = None
    ) -> StagedRun:
        """COMPLETED, FAILED or BLOCKED. It stops at the first step that fails, and takes nothing back."""
        placed, _, reasons = self._examine(plan)
        faults = self._faults_of(gate, "authorisation", plan)
        if faults:
            reasons += faults
        elif gate.data["expires"] <= timestamp():
            reasons.append(f"the authorisation expired at {gate.data['expires']}.")
        elif self._is_used(gate, spend=not reasons):
            # Whatever else has changed, its own first run may have changed it.
            reasons = ["the authorisation has been used. Each one runs its plan once."]
        if not placed:
            self._note("run", plan, None, {"status": BLOCKED, "reasons": reasons})
        status = BLOCKED if reasons else COMPLETED
        results: list[Result] = []
        for number, step in enumerate(placed):
            pipeline, clearance = step.entrance.pipeline, step.clearance
            clearance.gate = {"plan": plan.id, "gate": gate.id[:64], "step": step.saved["id"]}
            with step.entrance.turn():
                if reasons:
                    results.append(pipeline.refuse(step.action, clearance, "\n".join(reasons)))
                    continue
                _take_grant(clearance, gate.data["steps"][number], step.saved, results)
                results.append(pipeline.run(replace(step.action, on_output=on_output), clearance))
            if results[-1].status:
                status = BLOCKED if number == 0 and results[0].outcome == "denied" else FAILED
                reasons.append(step.label + _ending(results[-1]))
        return StagedRun(status, tuple(reasons), tuple(results))

    def _is_used(self, gate: Authorisation, spend: bool) -> bool:
        return not self._queue.spend_authorisation(gate.id) if spend else self._queue.is_spent(gate.id)

    def _open_providers(self) -> list[tuple[Entrance, Identity]]:
        return [
            (e, e.pipeline.provider.identity(language)) for e in self._entrances for language in e.languages
        ]

    def _entrance_of(self, provider: str) -> Entrance | str:
        """The one that answers to this name, or why there is none."""
        open_ = self._open_providers()
        found = [entrance for entrance, identity in open_ if provider in identity.names]
        if len(found) == 1:
            return found[0]
        names = ", ".join(identity.name for _, identity in open_)
        return (
            f"provider {provider} is {'ambiguous' if found else 'not open'} here, where there are: {names}."
        )

    def _plan_step(self, step: Step, one_of_many: bool) -> tuple[Fields, str]:
        given = step.text
        if one_of_many and step.provider == "shell" and isinstance(step.text, str):
            # Every step is planned from the same folder and state, so none may leave another to the next.
            step = replace(step, text=f"(\n{step.text}\n)")
        saved: Fields = {
            "id": step.id,
            "provider": step.provider,
            "given": given,
            "text": step.text,
            "parameters": pack_parameters(step.parameters),
            "timeout": step.timeout,
            "declared": step.capabilities,
        }
        entrance = self._entrance_of(step.provider)
        if isinstance(entrance, str):
            return saved, entrance
        pipeline = entrance.pipeline
        known = [*Capability, *pipeline.policy.tags]
        if unknown := [name for name in step.capabilities or () if name not in known]:
            return saved, f"{unknown[0]!r} is no capability. Use one of: {', '.join(known)}."
        with entrance.turn():
            limit = None if step.capabilities is None else within(step.capabilities)
            action = entrance.action(step)
            plan, binding = pipeline.planner.inspect(action, limit, staged=True)
        identity = pipeline.provider.identity(action.language)
        saved |= {
            **plan.to_dict(),
            "policy": pipeline.policy.name,
            "runs_on": asdict(identity),
            "binding": binding,
        }
        if plan.decision is Decision.DENY:
            return saved, plan.reason
        error = plan.classification.syntax_error
        return saved, f"it has a syntax error: {error}" if error else ""

    def _examine(self, plan: StagedPlan) -> tuple[list[_Placed], list[Plan], list[str]]:
        """The plan's steps, what each would do now, and why they cannot go ahead."""
        if not self._is_genuine(plan, StagedPlan):
            return [], [], [_FORGED.format("plan")]
        if not plan.ok:
            return [], [], [f"the plan is {plan.status}.", *plan.reasons]
        placed = []
        for saved in plan.data["steps"]:
            label, entrance = _label(saved, plan.data["steps"]), self._entrance_of(saved["provider"])
            if isinstance(entrance, str):
                return [], [], [label + entrance]
            step = Step(
                saved["text"],
                saved["provider"],
                None,
                unpack_parameters(saved["parameters"]),
                saved["timeout"],
            )
            action = entrance.action(step)
            action = replace(
                action, request_id=plan.data["request_id"], task_id=plan.data["task_id"] or action.task_id
            )
            limit = None if saved["declared"] is None else within(saved["declared"])
            placed.append(_Placed(saved, entrance, action, Clearance(saved["binding"], limit=limit), label))
        inspected = [step.inspect() for step in placed]
        return (
            placed,
            [now for now, _ in inspected],
            [reason for _, reasons in inspected for reason in reasons],
        )

    def _is_genuine(self, document: Document, kind: type[Document]) -> bool:
        if not isinstance(document, kind):
            raise InputError(
                f"expected a {kind.__name__}, not {type(document).__name__}. Its load() reads a file."
            )
        return document.is_signed_by(self._key.public)

    def _faults_of(self, document: Document, what: str, plan: StagedPlan) -> list[str]:
        if not self._is_genuine(document, DryRun if what == "dry run" else Authorisation):
            return [_FORGED.format(what)]
        if document.data["plan"] != plan.digest:
            return [f"the {what} is of another plan."]
        return [] if document.ok else [f"the {what} says {document.status}."]

    def _ask(
        self, placed: list[_Placed], plans: list[Plan], dry_run: DryRun | None, reasons: list[str]
    ) -> list[str]:
        """Adds to `reasons`, and gives the ids of the questions that now wait in the queue."""
        waiting = []
        for number, (step, now) in enumerate(zip(placed, plans, strict=True)):
            if len(placed) > 1:
                # Two equal steps are two questions.
                step.clearance.binding = {**step.saved["binding"], "step": str(number)}
            with step.entrance.turn():
                if dry_run and dry_run.data["steps"][number]["found_more"]:
                    # Some facts, such as a statement's row counts, show only once it is under way.
                    now = step.entrance.pipeline.dry_run(
                        replace(step.action, id=new_id()), step.clearance
                    ).plan
                refusal = step.entrance.pipeline.clear(step.action, now, step.clearance)
            if refusal:
                reasons.append(step.label + refusal.reason)
                if refusal.approval_id is None:
                    return []
                waiting.append(refusal.approval_id)
        return waiting

    def _note(self, kind: str, plan: StagedPlan, document: Document | None, more: Fields) -> None:
        recorder = self._first.pipeline.recorder
        with self._first.turn():
            describer = recorder.describer()
            for entrance in self._entrances:
                recorder.writer.redactor.learn(entrance.pipeline.provider.secrets())
            fields: Fields = {"plan": plan.id[:64], "plan_digest": plan.digest}
            if plan.is_signed_by(self._key.public):
                steps = plan.data["steps"]
                fields |= {name: plan.data[name] for name in ("name", "request_id", "task_id")}
                fields["target"] = self.providers[0].target
                fields["text"] = "\n".join(step["given"] for step in steps)
            if document:
                more = {"status": document.status, "reasons": document.reasons, **more}
            fields["reason"] = describer.reason("\n".join(more.pop("reasons")))
            recorder.note(kind, {**fields, **more}, document.id if document else None)


def _label(saved: Fields, steps: Sequence[object]) -> str:
    return f"step {saved['id']}: " * (len(steps) > 1)


def _ending(result: Result) -> str:
    return result.reason or f"it ended with exit code {result.exit_code}."


def _rehearsal_summary(predicted: Plan, result: Result) -> Fields:
    return {
        "action": result.id,
        "outcome": result.outcome,
        "exit_code": result.exit_code,
        "without_network": needs_network(predicted),
        "found_more": not questions_of(result.plan) <= questions_of(predicted),
        "changes": summarize(result.changes),
        "diff": result.diff,
    }


def _lacks(plan: Plan, clearance: Clearance, acknowledged: bool) -> list[str]:
    """What only the caller of `gate` can supply. An acknowledgement answers the question about the write, too."""
    lacks = []
    if clearance.lacks_rehearsal(plan):
        lacks.append(f"policy {plan.policy} demands a dry run of this. Make one, and give it to the gate.")
    if writes := plan.facts_under(Rule.EXTERNAL_WRITE):
        if acknowledged is not True:
            lacks.append(
                f"this would {writes[0].effect.reason}, which reaches outside this machine and cannot be undone. "
                "Acknowledge that with --acknowledge-external-write."
            )
        else:
            answered = frozenset() if Demand.PERSON in plan.demands else frozenset(map(digest, writes))
            clearance.accept(Answer(True, via="acknowledgement of an external write", person=False), answered)
    return lacks


def _grant(clearance: Clearance) -> Fields:
    approvals = [asdict(answer) for answer in clearance.answers]
    return {"approved": sorted(clearance.approved), "rehearsed": clearance.rehearsed, "approvals": approvals}


def _take_grant(clearance: Clearance, grant: Fields, saved: Fields, earlier: list[Result]) -> None:
    clearance.approved, clearance.rehearsed = frozenset(grant["approved"]), grant["rehearsed"]
    clearance.answers += [Answer(**answer) for answer in grant["approvals"]]
    # A script that an earlier step wrote gets no capability that the plan did not show.
    clearance.limit = within(saved["capabilities"])
    if earlier:
        clearance.written = {change.path for result in earlier for change in result.changes}
