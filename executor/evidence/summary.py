"""Counts over records, for a CI job to assert on. A key is there even when its count is zero."""

from collections import Counter
from typing import Any

from executor.evidence.lines import FORMAT_VERSION
from executor.evidence.record import ACTION_KINDS, RUN
from executor.evidence.severity import Severity
from executor.evidence.verify import Verdict
from executor.model.governance import Capability
from executor.model.result import Outcome

_TOTALS = (
    *("records", "actions", "dry_runs", "executed", "not_executed", "unknown", "failed"),
    *(
        "executed_unverified",
        "executed_uncontained",
        "executed_with_approval",
        "changes",
        "changes_not_undoable",
    ),
)
_GROUPS = {
    "outcomes": (*Outcome, "error"),
    "kinds": ACTION_KINDS,
    "severity": tuple(Severity),
    "capabilities_used": tuple(Capability),
    "requests": ("allowed", "refused", "writes"),
    "refused_by": (),
    "plan": ("READY", "BLOCKED"),
    "dry_run": ("PASS", "FAIL"),
    "gate": ("AUTHORIZED", "BLOCKED"),
    "run": ("BLOCKED",),
    "approval": ("APPROVED", "REJECTED"),
}
_STAGES = ("plan", "dry_run", "gate", "run", "approval")
_BY_EXECUTION = {True: "executed", False: "not_executed", None: "unknown"}


class RecordCounts:
    def __init__(self, selection: dict[str, str]) -> None:
        self._selection = selection
        self._totals = dict.fromkeys(_TOTALS, 0)
        self._groups = {name: Counter(dict.fromkeys(map(str, keys), 0)) for name, keys in _GROUPS.items()}
        self._first: str | None = None
        self._last: str | None = None

    def add(self, record: dict[str, Any]) -> None:
        self._totals["records"] += 1
        self._first, self._last = self._first or record["time"], record["time"]
        self._groups["requests"].update(
            {name: int(n) for name, n in record.get("request_counts", {}).items()}
        )
        kind = record["kind"]
        if kind in _STAGES:
            self._groups[kind][str(record["status"])] += 1
        elif kind in ACTION_KINDS and record["stage"] == RUN:
            self._add_action(record)
        elif kind in ACTION_KINDS:
            self._totals["dry_runs"] += 1

    def _add_action(self, record: dict[str, Any]) -> None:
        totals, groups = self._totals, self._groups
        totals["actions"] += 1
        totals[_BY_EXECUTION[record["executed"]]] += 1
        groups["outcomes"][str(record["outcome"])] += 1
        groups["kinds"][record["kind"]] += 1
        groups["severity"][Severity(record["severity"]).value] += 1
        if record["executed"] is False:
            # One that the policy let through was stopped by something else: a check, or its authorisation.
            by_policy = record.get("decision") in ("ask", "deny")
            groups["refused_by"].update(map(str, record["rules"] if by_policy else ["other"]))
            return
        totals["failed"] += bool(record["exit_code"])
        totals["changes"] += int(record.get("change_count", 0))
        totals["changes_not_undoable"] += sum(not change["undoable"] for change in record.get("changes", ()))
        if record["kind"] != "undo":
            totals["executed_unverified"] += not (record["verification"] or {}).get("passed")
            totals["executed_uncontained"] += not record.get("contained")
            totals["executed_with_approval"] += bool(record["approvals"])
            groups["capabilities_used"].update(map(str, record["capabilities"]))

    def to_dict(self, verdict: Verdict) -> dict[str, Any]:
        groups = {name: dict(counts) for name, counts in self._groups.items()}
        reached = [level for level, count in groups["severity"].items() if count]
        stages = {name: groups.pop(name) for name in _STAGES}
        return {
            "format": "executor-summary",
            "version": FORMAT_VERSION,
            "chain": verdict.to_dict(),
            "selection": self._selection,
            "first": self._first,
            "last": self._last,
            **self._totals,
            "highest_severity": max(reached, default=None),
            **groups,
            "stages": stages,
        }
