"""The record of checking a sandbox."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum

from executor.model.errors import ExecutorError


class Status(StrEnum):
    """How a check came out. Only FAILED stops a sandbox."""

    PASSED = "passed"
    FAILED = "failed"
    NOT_ENFORCED = "not_enforced"  # a resource limit, or a bound on a database's role


@dataclass(frozen=True, slots=True)
class Check:
    """One thing that was checked, and what was observed."""

    view: str  # "configuration", "kernel", "probe", "image", "role", or gVisor's "sentry" and "gofer"
    name: str
    status: Status
    observed: str

    @classmethod
    def that(cls, holds: bool, view: str, name: str, observed: str) -> "Check":
        """A check that has passed if `holds`, and else has failed."""
        return cls(view, name, Status.PASSED if holds else Status.FAILED, observed)


@dataclass(frozen=True, slots=True)
class Verification:
    """The checks of a sandbox, or of a database's role, with what each observed. `failures` are those that failed.

    `observer` says who read the kernel's view: the "host", or the "guest" where the host cannot. On gVisor it
    is the guest. The views "sentry" and "gofer" are always read by the host.
    """

    runtime: str
    observer: str
    checks: tuple[Check, ...]
    failures: tuple[Check, ...] = field(init=False)

    def __post_init__(self) -> None:
        failures = tuple(check for check in self.checks if check.status is Status.FAILED)
        object.__setattr__(self, "failures", failures)

    @property
    def passed(self) -> bool:
        """Whether something was checked, and nothing failed. A limit that is not enforced is no failure."""
        return bool(self.checks) and not self.failures

    def explain(self) -> str:
        """The failures in words, one to a line."""
        lines = [f"  {check.name} ({check.view}): {check.observed}" for check in self.failures]
        return "\n".join(["the sandbox failed verification.", *lines])

    def to_dict(self) -> dict[str, object]:
        """As JSON values, with every check."""
        checks = [asdict(check) for check in self.checks]
        return {"passed": self.passed, "runtime": self.runtime, "observer": self.observer, "checks": checks}


class VerificationError(ExecutorError):
    """A new sandbox did not match its spec, and was stopped before any command ran. See its `verification`."""

    def __init__(self, verification: Verification) -> None:
        super().__init__(
            f"{verification.explain()}\nNothing ran. `executor doctor` says how to mend the machine."
        )
        self.verification = verification
