"""What a record says of a plan and of a result. Every string that came from outside passes the redactor here."""

import hashlib
import re
from typing import Any, NamedTuple

from executor.evidence.severity import Severity
from executor.model.changes import Change
from executor.model.errors import EvidenceError, InputError
from executor.model.governance import canonical, current_user, digest, timestamp
from executor.model.network import Request
from executor.model.plan import Plan
from executor.model.result import Action, Outcome, Output, Result
from executor.secrets.redaction import Redactor

Fields = dict[str, Any]

RUN, DRY_RUN = "run", "dry_run"
_MAX_ID = 256
ACTION_KINDS = ("shell", "python", "file", "sql", "undo")
# Past this many effects, changes or requests, a record lists the weightiest and counts all.
MAX_LISTED = 500
# Only the last bytes of a stream's head, and the first of its tail, can be part of a cut secret.
_CUT_END, _CUT_START = re.compile(r"\S{1,4096}\Z"), re.compile(r"\A\S{1,4096}")


class StoredInFull(NamedTuple):
    """What is stored in full, and not only as a digest."""

    output: bool = False
    payloads: bool = False
    parameters: bool = False


def check_ids(*ids: str | None) -> None:
    for value in ids:
        if value is not None and not (isinstance(value, str) and len(value) <= _MAX_ID):
            raise InputError(f"a request id or task id must be a str of at most {_MAX_ID} characters.")


def not_saved(error: EvidenceError) -> str:
    return f"This ran, but {error} Nothing more runs until its record has been added."


def _counted(requests: tuple[Request, ...]) -> dict[str, int]:
    if not requests:
        return {}
    allowed = [request for request in requests if request.allowed]
    return {
        "allowed": len(allowed),
        "refused": len(requests) - len(allowed),
        "writes": sum(r.writes for r in allowed),
    }


class RecordFields:
    """Each method gives the fields that a record has for one thing."""

    def __init__(self, redactor: Redactor, settings: StoredInFull | None = None) -> None:
        self._redactor = redactor
        self._redact = redactor.text
        self._settings = settings or StoredInFull()

    def caller(self, id: str, kind: str, stage: str, request_id: str | None, task_id: str | None) -> Fields:
        """A record begins with these."""
        check_ids(request_id, task_id)
        return {
            "id": id,
            "kind": kind,
            "stage": stage,
            "started": timestamp(),
            "user": current_user(),
            "request_id": request_id and self._redact(request_id),
            "task_id": task_id and self._redact(task_id),
        }

    def failure(self, error: BaseException, at_worst: Severity | None) -> Fields:
        """`at_worst` is None if nothing was started."""
        return {
            "outcome": "error" if at_worst is None else Outcome.LOST,
            "executed": False if at_worst is None else None,
            "exit_code": None,
            "reason": self._redact(f"{type(error).__name__}: {error}"),
            "severity": at_worst or Severity.BLOCKED,
        }

    def _content(self, data: bytes, keep: bool) -> Fields | None:
        if not data:
            return None
        fields: Fields = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        return {**fields, "text": self._redact(data.decode(errors="replace"))} if keep else fields

    def _output(self, output: Output) -> Fields | None:
        """The digest is of the bytes that the result kept."""
        fields = self._content(output.head + output.tail, self._settings.output and not output.omitted)
        if fields and output.omitted:
            fields |= {"bytes": output.size, "omitted": output.omitted}
            if self._settings.output:
                head, tail = (
                    self._redact(part.decode(errors="replace")) for part in (output.head, output.tail)
                )
                fields["text"] = f"{_CUT_END.sub('', head)}\n[...]\n{_CUT_START.sub('', tail)}"
        return fields

    def action(self, action: Action) -> Fields:
        parameters = canonical(action.parameters).encode(errors="replace") if action.parameters else b""
        return {
            "text": self._redact(action.text),
            "parameters": self._content(parameters, self._settings.parameters),
            "stdin": self._content(action.stdin, self._settings.payloads),
        }

    def plan(self, plan: Plan) -> Fields:
        findings = plan.findings
        if len(findings) > MAX_LISTED:
            findings = tuple(sorted(findings, key=lambda finding: finding.decision is not plan.decision))
        return {
            "reversibility": plan.classification.reversibility,
            "scope": plan.classification.scope,
            "effects": [
                {
                    "kind": effect.kind,
                    "target": effect.target and self._redact(effect.target),
                    "reason": self._redact(effect.reason),
                    "rule": finding.fact.rule,
                    "decision": finding.decision,
                }
                for finding in findings[:MAX_LISTED]
                for effect in [finding.fact.effect]
            ],
            "effect_count": len(findings),
            "capabilities": plan.capabilities,
            "decision": plan.decision,
            "rules": plan.rules,
            "profile": plan.profile,
            "undoable": plan.undoable,
        }

    def _change(self, change: Change) -> Fields:
        return {
            "path": self._redact(change.path),
            "kind": change.kind,
            "old_path": change.old_path and self._redact(change.old_path),
            "is_folder": change.is_folder,
            "undoable": change.undoable,
        }

    def changes(self, changes: tuple[Change, ...]) -> Fields:
        listed = sorted(changes, key=lambda change: change.undoable) if len(changes) > MAX_LISTED else changes
        return {
            "changes": [self._change(change) for change in listed[:MAX_LISTED]],
            "change_count": len(changes),
        }

    def _request(self, request: Request) -> Fields:
        fields = request.to_dict()
        if request.permit and not self._settings.payloads:
            fields["permit"] = {"sha256": digest(request.permit)}
        redacted: Fields = self._redactor.value(fields)
        return redacted

    def requests(self, requests: tuple[Request, ...]) -> Fields:
        if len(requests) > MAX_LISTED:
            requests = tuple(sorted(requests, key=lambda request: (not request.writes, request.allowed)))
        return {
            "requests": [self._request(request) for request in requests[:MAX_LISTED]],
            "request_count": len(requests),
            "request_counts": _counted(requests),
        }

    def result(self, result: Result) -> Fields:
        details = result.details()
        return {
            "outcome": result.outcome,
            "exit_code": result.exit_code,
            "reason": self._redact(result.explanation.unquoted),
            "contained": result.contained,
            "seconds": round(result.seconds, 6),
            "stdout": self._output(result.out),
            "stderr": self._output(result.err),
            **self.changes(result.changes),
            "quarantined": [self._redact(path) for path in result.quarantined[:MAX_LISTED]],
            "discarded": [self._redact(path) for path in result.discarded[:MAX_LISTED]],
            **self.requests(result.requests),
            "approval_id": result.approval_id,
            "details": details and self._redactor.value(details),
        }
