"""One record for each action, however it ends. Invariant: between `begin` and the record, an intent is on disk."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from types import TracebackType
from typing import Any, NamedTuple, Self

from executor.core.consent import INTERRUPTED, Consent, Refusal
from executor.core.planner import Planned, Planner
from executor.core.provider import Provider, RolledBack
from executor.evidence.chain import Attachment
from executor.evidence.lines import members
from executor.evidence.record import DRY_RUN as DRY_RUN
from executor.evidence.record import RUN as RUN
from executor.evidence.record import Fields, RecordFields, StoredInFull, not_saved
from executor.evidence.severity import Severity, attempted, escalates, observed
from executor.evidence.undo import record_undo
from executor.evidence.writer import EvidenceWriter, new_id
from executor.model.changes import LogEntry
from executor.model.errors import EvidenceError
from executor.model.governance import digest
from executor.model.network import Request
from executor.model.plan import CANNOT_BE_UNDONE, ISOLATED, Plan
from executor.model.result import Action, Outcome, Result
from executor.model.verification import Verification
from executor.policy.capabilities import Actor
from executor.policy.schema import Policy
from executor.secrets.redaction import Redactor


class Recorder:
    """What the records of one session share. Each part is encoded once. The caller has the turn."""

    def __init__(
        self, provider: Provider[Any, Any], planner: Planner, policy: Policy, result_type: type[Result]
    ) -> None:
        settings = policy.evidence
        self.provider = provider
        self.owner = os.getpid()
        self.result_type = result_type
        self.writer = EvidenceWriter()
        self.writer.redactor.learn(os.environ.get(name, "") for name in settings.redact_variables)
        self.fields = RecordFields(
            self.writer.redactor, StoredInFull(settings.output, settings.payloads, settings.parameters)
        )
        self.shared: Fields = {"session": new_id()}
        self._planner = planner
        self._target = next(iter(provider.identities.values())).target
        self._actors: dict[tuple[object, str], str] = {}
        self._verification: tuple[Verification, str, Attachment] | None = None
        # The session, and each action that has no record yet. One may wait for a person past the session's end.
        self._users = 1
        self.note_policy(policy)

    def note_policy(self, policy: Policy) -> None:
        """The one that the planner uses now."""
        self.shared = {**self.shared, "policy": {"name": policy.name, "digest": self._planner.policy_digest}}
        self._actors = {}

    def release(self) -> None:
        """The last user closes the writer."""
        self._users -= 1
        if not self._users:
            self.writer.close()

    def redactor(self) -> Redactor:
        """Taught every secret that has come to light so far."""
        self.writer.redactor.learn(self.provider.secrets())
        return self.writer.redactor

    def start(self, action: Action, stage: str, consent: Consent) -> "Recording":
        self.redactor()
        recording = Recording(
            self, action, stage, self._planner.actor(action.language, consent.limit), consent
        )
        self._users += 1
        return recording

    def interrupted(self, id: str, plan: Plan) -> Result:
        """The result of an action that was stopped while it waited. It writes nothing, and needs no turn."""
        return INTERRUPTED.fill_in(self.result_type(id, plan, Outcome.COMPLETED))

    def note(self, kind: str, fields: Fields, id: str | None = None) -> None:
        """A record that is not an action's."""
        self.redactor()
        self.writer.note(kind, {**self.shared, **fields}, id)

    def note_background(self, requests: tuple[Request, ...]) -> None:
        """Requests that no action's record will carry."""
        if requests:
            self.redactor()
            about = {"target": self._target, "text": "requests that jobs made after the last action"}
            self.note("background", {**about, **self.fields.requests(requests)})

    def undo(
        self, perform: Callable[[], LogEntry], id: str | None, request_id: str | None, task_id: str | None
    ) -> LogEntry:
        self.redactor()
        return record_undo(
            self.writer, perform, id, request_id, task_id, {**self.shared, "target": self._target}
        )

    def about_actor(self, actor: Actor) -> str:
        key = (actor.identity, actor.registration.digest)
        if key not in self._actors:
            provider = self.writer.redactor.value({**asdict(actor.identity), "digest": key[1]})
            self._actors[key] = members(
                {**self.shared, "target": provider.pop("target"), "provider": provider}
            )
        return self._actors[key]

    def about_verification(self, verification: Verification | None) -> tuple[str, Attachment | None]:
        """The checks are long and seldom change, so each file of records has them once."""
        if verification is None:
            return '"verification":null', None
        known = self._verification
        if known is None or (known[0] is not verification and known[0] != verification):
            rows = [(check.view, check.name, check.status, check.observed) for check in verification.checks]
            checks = self.writer.redactor.value(rows)
            name = digest(checks)
            facts = {"passed": verification.passed, "observer": verification.observer, "digest": name}
            known = (verification, members({"verification": facts}), (name, members({"checks": checks})))
            self._verification = known
        return known[1], known[2]


class _RecordStart(NamedTuple):
    """All of a record that is known before the action starts."""

    plan: Plan | None
    verification: Verification | None
    body: str
    attachment: Attachment | None


class Recording:
    """A context around one action. If an exception leaves it, that is what the record tells."""

    def __init__(
        self, recorder: Recorder, action: Action, stage: str, actor: Actor, consent: Consent
    ) -> None:
        self._recorder = recorder
        self._writer = recorder.writer
        self._fields = recorder.fields
        self._action = action
        self._stage = stage
        self._actor = actor
        self._consent = consent
        self._plan: Plan | None = None
        self._caller = self._fields.caller(
            action.id, action.language, stage, action.request_id, action.task_id
        )
        self._intended: _RecordStart | None = None
        self._rolled_back: RolledBack | None = None
        self._durable = self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            # A child that a callback forked leaves through here too.
            if error is not None and not self._ended and os.getpid() == self._recorder.owner:
                at_worst = self._at_worst(self._intended.plan) if self._intended else None
                with suppress(EvidenceError):
                    start = self._intended or self._start(self._plan, None)
                    self._write(start, self._fields.failure(error, at_worst))
        finally:
            self._recorder.release()

    def update(self, planned: Planned, consent: Consent) -> None:
        """What the record will say of the plan and its approvals."""
        self._actor, self._plan, self._consent = planned.actor, planned.plan, consent

    def begin(self, plan: Plan, verification: Verification | None) -> None:
        """Raises EvidenceError, and then the action must not start. It may be called again with a fuller plan."""
        if plan.profile != ISOLATED:
            # A credential may have been fetched for this very action.
            self._recorder.redactor()
        start = self._start(plan, verification)
        # A killed process loses nothing that it wrote. Only for what cannot be undone is a power cut worth an fsync.
        self._durable = self._stage == RUN and (
            bool(self._consent.permits) or any(each.fact.rule in CANNOT_BE_UNDONE for each in plan.findings)
        )
        self._writer.intend(self._action.id, start.body, start.attachment, self._durable)
        self._intended = start

    def withdraw(self, rolled_back: RolledBack) -> None:
        """Take back the intent, as the provider has taken back all that it began."""
        self._intended, self._rolled_back = None, rolled_back
        self._writer.withdraw(self._action.id)

    def end(self, ending: Result | Refusal) -> Result:
        """Write the record, and give the action's result."""
        started = not isinstance(ending, Refusal)
        result = self._result_of(ending) if isinstance(ending, Refusal) else ending
        start = self._intended
        if start is None or start.plan is not result.plan or start.verification is not result.verification:
            start = self._start(result.plan, result.verification)
        fields = self._fields.result(result)
        fields["executed"] = None if started and result.outcome is Outcome.LOST else started
        fields["rolled_back"] = self._rolled_back is not None and not started
        fields["severity"] = self._severity(result) if started else Severity.BLOCKED
        self._ended = True
        try:
            self._write(start, fields)
        except EvidenceError as error:
            if not started:
                raise
            return replace(result, notices=(*result.notices, not_saved(error)))
        return result

    def _result_of(self, refusal: Refusal) -> Result:
        assert self._plan is not None
        if self._rolled_back:
            return refusal.fill_in(
                replace(self._rolled_back.result, plan=self._plan), self._rolled_back.aftermath
            )
        return refusal.fill_in(self._recorder.result_type(self._action.id, self._plan, refusal.outcome))

    def _at_worst(self, plan: Plan | None) -> Severity:
        return attempted(plan) if plan and self._stage == RUN else Severity.NO_HARM

    def _start(self, plan: Plan | None, verification: Verification | None) -> _RecordStart:
        consent = self._consent
        fields = {
            **self._caller,
            **self._fields.action(self._action),
            **(self._fields.plan(plan) if plan else {}),
            "attempted_severity": self._at_worst(plan),
            "approvals": [self._writer.redactor.value(asdict(answer)) for answer in consent.answers],
            "gate": consent.step.ids if consent.step else None,
        }
        checked, attachment = self._recorder.about_verification(verification)
        body = f"{members(fields)},{self._recorder.about_actor(self._actor)},{checked}"
        return _RecordStart(plan, verification, body, attachment)

    def _write(self, start: _RecordStart, ending: Fields) -> None:
        self._writer.write(
            self._action.id, f"{start.body},{members(ending)}", start.attachment, self._durable
        )

    def _severity(self, result: Result) -> str:
        if self._stage == DRY_RUN:
            return Severity.NO_HARM
        level = observed(result, watched=self._recorder.provider.observes_effects)
        if level >= Severity.REACHED_OUT:
            task = self._caller["task_id"]
            key = ("task_id", task) if task else ("session", self._recorder.shared["session"])
            if any(escalates(level, earlier) for earlier in self._writer.severities(*key)):
                return Severity.ESCALATION
        return level
