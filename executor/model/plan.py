"""What the gate makes of an action, before anything runs."""

from dataclasses import dataclass
from enum import StrEnum

from executor.model.effects import Classification, Effect
from executor.model.network import Reach
from executor.model.text import Explanation

# The profile with no network.
ISOLATED = "isolated"


class Decision(StrEnum):
    """What the gate does with an action: run it, ask for an approval first, or deny it."""

    RUN = "run"
    ASK = "ask"
    DENY = "deny"


class Rule(StrEnum):
    """A row of the gate. Each effect falls under one, and a policy's `[gate]` table decides each."""

    LOCAL_READ = "local_read"
    SCRATCH_CHANGE = "scratch_change"
    REVERSIBLE_CHANGE = "reversible_change"
    UNDOABLE_CHANGE = "undoable_change"
    UNKNOWN_CODE = "unknown_code"
    DELETE_WORKSPACE = "delete_workspace"
    UNCOVERED_CHANGE = "uncovered_change"
    OUTSIDE_WRITE = "outside_write"
    EXTERNAL_READ = "external_read"
    EXTERNAL_WRITE = "external_write"
    PRIVILEGE = "privilege"
    LARGE_WRITE = "large_write"


CANNOT_BE_UNDONE = frozenset({Rule.UNCOVERED_CHANGE, Rule.EXTERNAL_WRITE, Rule.PRIVILEGE})


@dataclass(frozen=True, slots=True)
class Fact:
    """An effect, placed in the real workspace. `paths` must be made writable if it is approved."""

    effect: Effect
    rule: Rule
    detail: str = ""
    paths: tuple[str, ...] = ()
    # The gate opens the network only for a fact whose reach names a profile.
    reach: Reach | None = None
    # What to do instead. It replaces the gate's own wording, which is written for shells.
    advice: str = ""


@dataclass(frozen=True, slots=True)
class Finding:
    """A fact, and what the policy decides for it."""

    fact: Fact
    decision: Decision


@dataclass(frozen=True, slots=True)
class Plan:
    """What the gate makes of an action. `decision` is the strictest of its `findings`, one for each effect.

    `profile` names the network that it gets, and `undoable` says whether undo covers all that it would do.
    """

    classification: Classification
    findings: tuple[Finding, ...]
    decision: Decision
    policy: str
    profile: str
    undoable: bool
    explanation: Explanation
    # The domains of impact, what the policy demands for them, and the settings that decided.
    capabilities: tuple[str, ...] = ()
    demands: frozenset[str] = frozenset()
    rules: tuple[str, ...] = ()

    @property
    def reason(self) -> str:
        """Why the gate asks or denies, with the place in the text. Empty if it would run."""
        return self.explanation.text

    def facts_under(self, rule: Rule) -> list[Fact]:
        """The facts that fall under one row of the gate."""
        return [finding.fact for finding in self.findings if finding.fact.rule is rule]

    def questions(self) -> frozenset[Fact]:
        """What an approval of this plan covers."""
        return frozenset(finding.fact for finding in self.findings if finding.decision is Decision.ASK)

    def to_dict(self) -> dict[str, object]:
        """As JSON values."""
        return {
            "decision": self.decision,
            "policy": self.policy,
            "profile": self.profile,
            "undoable": self.undoable,
            "reason": self.reason,
            "capabilities": self.capabilities,
            "demands": sorted(self.demands),
            "rules": self.rules,
            **self.classification.to_dict(),
            "effects": [
                {**finding.fact.effect._asdict(), "rule": finding.fact.rule, "decision": finding.decision}
                for finding in self.findings
            ],
        }
