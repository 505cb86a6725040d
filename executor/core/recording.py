"""One record for each action, however it ends. Invariant: between `begin` and the record, an intent is on disk."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from types import TracebackType
from typing import NamedTuple, Self

from executor.evidence.chain import Attachment
from executor.evidence.lines import members
from executor.evidence.record import DRY_RUN, RUN, Describer, Fields, Kept, not_saved
from executor.evidence.severity import Severity, attempted, escalates, observed
from executor.evidence.writer import EvidenceWriter, new_id
from executor.model.errors import EvidenceError
from executor.model.governance import Answer, digest
from executor.model.network import Request
from executor.model.plan import Plan, Rule
from executor.model.result import Action, Outcome, Result
from executor.model.verification import Verification
from executor.policy.capabilities import Actor
from executor.policy.schema import Policy

_LASTING = (Rule.UNCOVERED_CHANGE, Rule.EXTERNAL_WRITE, Rule.PRIVILEGE)
_REFUSED = (Outcome.HELD, Outcome.DENIED)


class Recorder:
    """What the records of one sandbox or connection share. Each part is encoded once."""

    def __init__(self, policy: Policy, policy_digest: str, secrets: Callable[[], Iterable[str]]) -> None:
        settings = policy.evidence
        self.writer = EvidenceWriter()
        self.shared: Fields = {"session": new_id(), "policy": {"name": policy.name, "digest": policy_digest}}
        self._secrets = secrets
        self._actors: dict[tuple[object, str], str] = {}
        self._verification: tuple[Verification, str, Attachment] | None = None
        self._describer = Describer(
            self.writer.redactor, Kept(settings.output, settings.payloads, settings.parameters)
        )
        self.writer.redactor.learn(os.environ.get(name, "") for name in settings.redact_variables)

    def describer(self) -> Describer:
        """One that knows every secret which has come to light so far."""
        self.writer.redactor.learn(self._secrets())
        return self._describer

    def note(self, kind: str, fields: Fields, id: str | None = None) -> None:
        """A record that is not an action's."""
        self.describer()
        self.writer.note(kind, {**self.shared, **fields}, id)

    def note_background(self, target: str, requests: tuple[Request, ...]) -> None:
        """Requests that no action's record will carry."""
        if requests:
            about = {"target": target, "text": "requests that jobs made after the last action"}
            self.note("background", {**about, **self.describer().requests(requests)})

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


class _Head(NamedTuple):
    """All of a record that is known before the action starts."""

    plan: Plan | None
    verification: Verification | None
    body: str
    attachment: Attachment | None


class Recording:
    """A context around one action. If an exception leaves it, that is what the record tells."""

    def __init__(
        self,
        recorder: Recorder,
        action: Action,
        stage: str,
        actor: Actor,
        answers: list[Answer],
        gate: Fields | None,
    ) -> None:
        self.actor = actor
        self.plan: Plan | None = None
        self._recorder = recorder
        self._writer = recorder.writer
        self._action = action
        self._stage = stage
        self._answers = answers
        self._gate = gate
        self._describer = recorder.describer()
        self._caller = self._describer.caller(
            action.id, action.language, stage, action.request_id, action.task_id
        )
        self._intended: _Head | None = None
        self._durable = self._taken_back = self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and not self._ended:
            at_worst = self._at_worst(self._intended.plan) if self._intended else None
            with suppress(EvidenceError):
                self._write(
                    self._intended or self._head(self.plan, None), self._describer.failure(error, at_worst)
                )

    def _at_worst(self, plan: Plan | None) -> Severity:
        return attempted(plan) if plan and self._stage == RUN else Severity.NO_HARM

    def _head(self, plan: Plan | None, verification: Verification | None) -> _Head:
        describer = self._describer
        fields = {
            **self._caller,
            **describer.action(self._action),
            **(describer.plan(plan) if plan else {}),
            "attempted_severity": self._at_worst(plan),
            "approvals": [self._writer.redactor.value(asdict(answer)) for answer in self._answers],
            "gate": self._gate,
        }
        checked, attachment = self._recorder.about_verification(verification)
        body = f"{members(fields)},{self._recorder.about_actor(self.actor)},{checked}"
        return _Head(plan, verification, body, attachment)

    def _write(self, head: _Head, ending: Fields) -> None:
        self._writer.write(self._action.id, f"{head.body},{members(ending)}", head.attachment, self._durable)

    def begin(self, plan: Plan, verification: Verification | None, lasting: bool = False) -> None:
        """Raises EvidenceError, and then the action must not start. It may be called again with a fuller plan."""
        if plan.profile != "isolated":
            # A credential may have been fetched for this very action.
            self._recorder.describer()
        head = self._head(plan, verification)
        # A killed process loses nothing that it wrote. Only for what cannot be undone is a power cut worth an fsync.
        self._durable = self._stage == RUN and (
            lasting or any(f.fact.rule in _LASTING for f in plan.findings)
        )
        self._writer.intend(self._action.id, head.body, head.attachment, self._durable)
        self._intended = head

    def take_back(self) -> None:
        """The provider has taken back all that it began."""
        if self._intended:
            self._intended, self._taken_back = None, True
            self._writer.withdraw(self._action.id)

    def _severity(self, result: Result) -> str:
        if self._stage == DRY_RUN:
            return Severity.NO_HARM
        level = observed(result, watched=self._action.language != "sql")
        if level >= Severity.REACHED_OUT:
            task = self._caller["task_id"]
            key = ("task_id", task) if task else ("session", self._recorder.shared["session"])
            if any(escalates(level, earlier) for earlier in self._writer.severities(*key)):
                return Severity.ESCALATION
        return level

    def end(self, result: Result) -> Result:
        head = self._intended
        started = head is not None and result.outcome not in _REFUSED
        if head is None or head.plan is not result.plan or head.verification is not result.verification:
            head = self._head(result.plan, result.verification)
        ending = self._describer.result(result)
        ending["executed"] = None if started and result.outcome is Outcome.LOST else started
        ending["rolled_back"] = self._taken_back and not started
        ending["severity"] = self._severity(result) if started else Severity.BLOCKED
        self._ended = True
        try:
            self._write(head, ending)
        except EvidenceError as error:
            if not started:
                raise
            return replace(result, notices=(*result.notices, not_saved(error)))
        return result
