"""The record of checking a sandbox."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum

from executor.model.errors import ExecutorError


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_ENFORCED = "not_enforced"  # only a resource limit may be


@dataclass(frozen=True, slots=True)
class Check:
    view: str  # "configuration", "kernel", "probe" or "image"
    name: str
    status: Status
    observed: str

    @classmethod
    def that(cls, holds: bool, view: str, name: str, observed: str) -> "Check":
        return cls(view, name, Status.PASSED if holds else Status.FAILED, observed)


@dataclass(frozen=True, slots=True)
class Verification:
    """`observer` says who read the kernel's view: the "host", or the "guest" where the host cannot."""

    runtime: str
    observer: str
    checks: tuple[Check, ...]
    failures: tuple[Check, ...] = field(init=False)

    def __post_init__(self) -> None:
        failures = tuple(check for check in self.checks if check.status is Status.FAILED)
        object.__setattr__(self, "failures", failures)

    @property
    def passed(self) -> bool:
        return bool(self.checks) and not self.failures

    def explain(self) -> str:
        lines = [f"  {check.name} ({check.view}): {check.observed}" for check in self.failures]
        return "\n".join(["the sandbox failed verification.", *lines])

    def to_dict(self) -> dict[str, object]:
        checks = [asdict(check) for check in self.checks]
        return {"passed": self.passed, "runtime": self.runtime, "observer": self.observer, "checks": checks}


class VerificationError(ExecutorError):
    """A new sandbox did not match its spec. It was stopped before any command ran."""

    def __init__(self, verification: Verification) -> None:
        super().__init__(
            f"{verification.explain()}\nNothing ran. `executor doctor` says how to mend the machine."
        )
        self.verification = verification
