"""The lifecycle, opened up: plan, dry run, gate and run, each on its own and perhaps in a process of its own.

Invariant: no step runs unless every step is authorised, and the authorisation has just been spent.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import starmap, zip_longest

from executor.core.approval import Stopped
from executor.core.call import CallCancelled, SessionCall, perform
from executor.core.consent import AuthorisedStep, Consent, Refusal, questions_of
from executor.core.dry_run import dry_run_passed, needs_network
from executor.core.recording import RUN
from executor.core.session import OUTPUT_BACKLOG, SessionParts
from executor.evidence.record import Fields, check_ids
from executor.evidence.writer import new_id
from executor.governance.documents import Authorisation, Document, DryRun, StagedPlan
from executor.governance.steps import OpenStep, label_of, open_steps, plan_step, providers_of
from executor.model.changes import summarize
from executor.model.errors import InputError
from executor.model.governance import Answer, Demand, Identity, Step, Workflow, digest, timestamp
from executor.model.plan import Plan, Rule
from executor.model.result import Outcome, OutputListener, Result
from executor.model.text import Explanation
from executor.policy.capabilities import within

COMPLETED, FAILED, BLOCKED = "COMPLETED", "FAILED", "BLOCKED"
_FORGED = "the {} is not as it was signed here: it was edited, forged, or made with another state folder."


@dataclass(frozen=True, slots=True)
class StagedRun:
    """How the last stage ended. `results` has one for each step, unless the plan itself could not be believed."""

    status: str
    reasons: tuple[str, ...]
    results: tuple[Result, ...]

    @property
    def ok(self) -> bool:
        """Whether every step ran, and exited with 0."""
        return self.status == COMPLETED

    def to_dict(self) -> dict[str, object]:
        """As JSON values."""
        return {
            "status": self.status,
            "reasons": self.reasons,
            "results": [r.to_dict() for r in self.results],
        }


class Stages:
    """`box.stages` or `db.stages`. `Stages(box.stages, db.stages)` serves a workflow that needs both."""

    def __init__(self, *sources: "SessionParts | Stages") -> None:
        if not sources or not all(isinstance(source, SessionParts | Stages) for source in sources):
            raise InputError(
                "give Stages the stages of each sandbox and database: Stages(box.stages, db.stages)."
            )
        self._sessions: list[SessionParts] = [
            session
            for source in sources
            for session in (source._sessions if isinstance(source, Stages) else [source])
        ]
        self._first = self._sessions[0]
        self._key = self._first.lifecycle.recorder.writer.chain.key
        self._queue = self._first.lifecycle.approval.queue

    @property
    def providers(self) -> list[Identity]:
        """What is open to run a step."""
        return [identity for _, identity in providers_of(self._sessions)]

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
        return perform(partial(self._plan, workflow, {"request_id": request_id, "task_id": task_id}))

    def dry_run(self, plan: StagedPlan, on_output: OutputListener | None = None) -> DryRun:
        """PASS or FAIL. The steps really run, one after another, and all that they do is thrown away."""
        return perform(partial(self._dry_run, plan, on_output), OUTPUT_BACKLOG if on_output else 0)

    def gate(
        self,
        plan: StagedPlan,
        dry_run: DryRun | None = None,
        *,
        acknowledge_external_write: bool = False,
        expires_in: float | None = None,
    ) -> Authorisation:
        """AUTHORIZED or BLOCKED. What the policy asks about goes to the approver, or else waits in the queue."""
        longest = min(session.policy.limits.approval_seconds for session in self._sessions)
        if expires_in is not None and not (isinstance(expires_in, int | float) and 0 < expires_in <= longest):
            raise InputError(
                f"an authorisation lasts more than 0 and at most {longest:g} s (limits.approval_seconds)."
            )
        return perform(partial(self._gate, plan, dry_run, acknowledge_external_write, expires_in or longest))

    def run(
        self, plan: StagedPlan, gate: Authorisation, on_output: OutputListener | None = None
    ) -> StagedRun:
        """COMPLETED, FAILED or BLOCKED. It stops at the first step that fails, and takes nothing back."""
        return perform(partial(self._run, plan, gate, on_output), OUTPUT_BACKLOG if on_output else 0)

    def _plan(self, workflow: Workflow, ids: Fields, call: SessionCall) -> StagedPlan:
        steps, reasons, count = [], [], len(workflow.steps)
        for number, step in enumerate(workflow.steps, 1):
            named = replace(step, id=step.id or str(number), provider=step.provider or self.providers[0].name)
            saved, objection = plan_step(named, count > 1, self._sessions, call)
            steps.append(saved)
            if objection:
                reasons.append(Explanation.of(label_of(named.id, count), objection))
        fields = {
            "name": workflow.name,
            **ids,
            "steps": steps,
            "unquoted_reasons": [r.unquoted for r in reasons],
        }
        plan = StagedPlan.issue(self._key, new_id(), _texts(reasons), fields)
        self._record("plan", plan, plan, reasons, call)
        return plan

    def _dry_run(self, plan: StagedPlan, on_output: OutputListener | None, call: SessionCall) -> DryRun:
        steps, reasons = self._open(plan, call)
        summaries, series = [], {}
        with ExitStack() as stack:
            for step in steps:
                if reasons:
                    break
                session, predicted = step.session, step.planned.plan
                if session.turn not in series:
                    series[session.turn] = stack.enter_context(session.lifecycle.provider.dry_run_series())
                with session.turn.taken(call):
                    action = replace(step.action, listener=on_output if session.streams_output else None)
                    result = session.dry_runner.run(action, call, step.consent, series[session.turn])
                summaries.append({"id": step.saved["id"], **_dry_run_summary(predicted, result)})
                if not dry_run_passed(predicted, result):
                    reasons.append(_ending(step, result))
        dry_run = DryRun.issue(
            self._key, new_id(), _texts(reasons), {"plan": plan.digest, "steps": summaries}
        )
        self._record("dry_run", plan, dry_run, reasons, call)
        return dry_run

    def _gate(
        self, plan: StagedPlan, dry_run: DryRun | None, acknowledged: bool, lifetime: float, call: SessionCall
    ) -> Authorisation:
        steps, reasons = self._open(plan, call)
        if dry_run is not None:
            reasons += self._faults_of(dry_run, DryRun, plan)
        consents = []
        for step in steps:
            consent = replace(step.consent, dry_run_passed=dry_run is not None)
            consent, lacks = _with_callers_part(step.planned.plan, consent, acknowledged)
            consents.append(consent)
            reasons += [Explanation.of(step.label, lack) for lack in lacks]
        waiting: list[str] = []
        for number, step in enumerate([] if reasons else steps):
            found_more = dry_run is not None and dry_run.data["steps"][number]["found_more"]
            consent = consents[number]
            if len(steps) > 1:
                # Two equal steps are two questions.
                consent = replace(consent, binding={**step.saved["binding"], "step": str(number)})
            consents[number], refusal = _ask(step, consent, found_more, call)
            if refusal:
                reasons.append(Explanation.of(step.label, refusal.explanation()))
                if refusal.approval_id is None:
                    waiting = []
                    break
                waiting.append(refusal.approval_id)
        unspent = [id for consent in consents for id in consent.unspent]
        if not reasons and unspent and not self._queue.spend(unspent):
            reasons.append(Explanation.of("an approval from the queue was used or withdrawn meanwhile."))
        grants = [_saved_consent(consent) for consent in consents]
        fields = {
            "plan": plan.digest,
            "dry_run": dry_run and dry_run.digest,
            "expires": timestamp(time.time() + lifetime),
            "waiting": waiting,
            "steps": [] if reasons else grants,
        }
        gate = Authorisation.issue(self._key, new_id(), _texts(reasons), fields)
        answers = [answer for grant in grants for answer in grant["approvals"]]
        self._record("gate", plan, gate, reasons, call, expires=fields["expires"], approvals=answers)
        return gate

    def _run(
        self, plan: StagedPlan, gate: Authorisation, on_output: OutputListener | None, call: SessionCall
    ) -> StagedRun:
        steps, reasons = self._open(plan, call)
        if faults := self._faults_of(gate, Authorisation, plan):
            reasons += faults
        elif gate.data["expires"] <= timestamp():
            reasons.append(Explanation.of(f"the authorisation expired at {gate.data['expires']}."))
        elif self._queue.is_spent(gate.id) if reasons else not self._queue.spend_authorisation(gate.id):
            # Whatever else has changed, its own first run may have changed it.
            reasons = [Explanation.of("the authorisation has been used. Each one runs its plan once.")]
        if not steps:
            self._record("run", plan, None, reasons, call)
        status = BLOCKED if reasons else COMPLETED
        results: list[Result] = []
        for number, step in enumerate(steps):
            session = step.session
            written = {change.path for result in results for change in result.changes} if results else None
            ids = {"plan": plan.id, "gate": gate.id[:64], "step": step.saved["id"]}
            consent = replace(step.consent, step=AuthorisedStep(ids, written))
            with session.turn.taken(call):
                if reasons:
                    results.append(_refuse(step, consent, reasons))
                    continue
                consent = _with_saved_consent(consent, gate.data["steps"][number], step.saved)
                action = replace(step.action, listener=on_output if session.streams_output else None)
                try:
                    result = session.lifecycle.run(action, call, consent)
                except CallCancelled:
                    # While it waited for the workspace. The results of the steps before it must not be lost.
                    result = session.lifecycle.recorder.interrupted(action.id, step.planned.plan)
            results.append(result)
            if result.status:
                status = BLOCKED if number == 0 and result.outcome is Outcome.DENIED else FAILED
                reasons.append(_ending(step, result))
        return StagedRun(status, tuple(_texts(reasons)), tuple(results))

    def _open(self, plan: StagedPlan, call: SessionCall) -> tuple[list[OpenStep], list[Explanation]]:
        """The plan's steps, and why they cannot go ahead."""
        if not self._is_genuine(plan, StagedPlan):
            return [], [Explanation.of(_FORGED.format(StagedPlan.NOUN))]
        if not plan.ok:
            both_forms = zip_longest(plan.reasons, plan.data.get("unquoted_reasons", ()), fillvalue="")
            return [], [Explanation.of(f"the plan is {plan.status}."), *starmap(Explanation, both_forms)]
        return open_steps(plan, self._sessions, call)

    def _is_genuine(self, document: Document, kind: type[Document]) -> bool:
        if not isinstance(document, kind):
            raise InputError(
                f"expected a {kind.__name__}, not {type(document).__name__}. Its load() reads a file."
            )
        return document.is_signed_by(self._key.public)

    def _faults_of(self, document: Document, kind: type[Document], plan: StagedPlan) -> list[Explanation]:
        if not self._is_genuine(document, kind):
            return [Explanation.of(_FORGED.format(kind.NOUN))]
        if document.data["plan"] != plan.digest:
            return [Explanation.of(f"the {kind.NOUN} is of another plan.")]
        return [] if document.ok else [Explanation.of(f"the {kind.NOUN} says {document.status}.")]

    def _record(
        self,
        kind: str,
        plan: StagedPlan,
        document: Document | None,
        reasons: Sequence[Explanation],
        call: SessionCall,
        **more: object,
    ) -> None:
        secrets: list[str] = []
        for session in self._sessions[1:]:
            with session.turn.taken(call):
                secrets += session.lifecycle.provider.secrets()
        fields: Fields = {"plan": plan.id[:64], "plan_digest": plan.digest}
        if plan.is_signed_by(self._key.public):
            fields |= {name: plan.data[name] for name in ("name", "request_id", "task_id")}
            fields["target"] = self.providers[0].target
            fields["text"] = "\n".join(step["given"] for step in plan.data["steps"])
        fields["reason"] = Explanation.lines(*reasons).unquoted
        fields["status"] = document.status if document else BLOCKED
        recorder = self._first.lifecycle.recorder
        with self._first.turn.taken(call):
            recorder.redactor().learn(secrets)
            recorder.note(kind, {**fields, **more}, document.id if document else None)


def _texts(reasons: Sequence[Explanation]) -> list[str]:
    return [reason.text for reason in reasons]


def _ending(step: OpenStep, result: Result) -> Explanation:
    return Explanation.of(step.label, result.explanation or f"it ended with exit code {result.exit_code}.")


def _dry_run_summary(predicted: Plan, result: Result) -> Fields:
    return {
        "action": result.id,
        "outcome": result.outcome,
        "exit_code": result.exit_code,
        "without_network": needs_network(predicted),
        "found_more": not questions_of(result.plan) <= questions_of(predicted),
        "changes": summarize(result.changes),
        "diff": result.diff,
    }


def _with_callers_part(plan: Plan, consent: Consent, acknowledged: bool) -> tuple[Consent, list[str]]:
    """What only the caller of `gate` can supply, and what is lacking of that."""
    lacks = []
    if consent.lacks_dry_run(plan):
        lacks.append(f"policy {plan.policy} demands a dry run of this. Make one, and give it to the gate.")
    writes = plan.facts_under(Rule.EXTERNAL_WRITE)
    if writes and acknowledged is not True:
        lacks.append(
            f"this would {writes[0].effect.reason}, which reaches outside this machine and cannot be undone. "
            "Acknowledge that with --acknowledge-external-write."
        )
    elif writes:
        # An acknowledgement answers the question about the write, too.
        answered = frozenset() if Demand.PERSON in plan.demands else frozenset(map(digest, writes))
        answer = Answer(True, via="acknowledgement of an external write", person=False)
        consent = consent.with_answer(answer, answered)
    return consent, lacks


def _ask(
    step: OpenStep, consent: Consent, found_more: bool, call: SessionCall
) -> tuple[Consent, Refusal | None]:
    session, planned = step.session, step.planned
    with session.turn.taken(call):
        if found_more:
            # Some facts, such as a statement's row counts, show only once it is under way.
            dry_run = session.dry_runner.run(replace(step.action, id=new_id()), call, consent)
            planned = planned._replace(plan=dry_run.plan)
        return session.lifecycle.approval.ask(Stopped(planned, consent), call)


def _refuse(step: OpenStep, consent: Consent, reasons: Sequence[Explanation]) -> Result:
    """Record a step that is stopped for a reason outside its own plan."""
    with step.session.lifecycle.recorder.start(step.action, RUN, consent) as recording:
        recording.update(step.planned, consent)
        return recording.end(Refusal(Outcome.DENIED, Explanation.lines(*reasons)))


def _saved_consent(consent: Consent) -> Fields:
    approvals = [asdict(answer) for answer in consent.answers]
    return {"approved": sorted(consent.approved), "rehearsed": consent.dry_run_passed, "approvals": approvals}


def _with_saved_consent(consent: Consent, granted: Fields, step: Fields) -> Consent:
    return replace(
        consent,
        approved=frozenset(granted["approved"]),
        dry_run_passed=granted["rehearsed"],
        answers=tuple(Answer(**answer) for answer in granted["approvals"]),
        # A script that an earlier step wrote gets no capability that the plan did not show.
        limit=within(step["capabilities"]),
    )
