"""Who runs an action, what it may affect, and who said that it may."""

import dataclasses
import getpass
import hashlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache, lru_cache


class Capability(StrEnum):
    """The domains of impact that follow from effects. A policy's tags add more."""

    LOCAL_READ = "local_read"
    LOCAL_WRITE = "local_write"
    EXTERNAL_READ = "external_read"
    EXTERNAL_WRITE = "external_write"


class Demand(StrEnum):
    """What a policy can want before a capability is used."""

    DRY_RUN = "dry_run"
    PERSON = "person"


ENGINES = ("sqlite", "postgres", "mysql")
PROVIDERS = ("shell", "python", *ENGINES)
_FROM_EFFECTS = frozenset(Capability)


@dataclass(frozen=True, slots=True)
class Identity:
    """A provider as it really is. `name` is "shell", "python" or ENGINE:DATABASE; `target` holds no password."""

    name: str
    target: str
    runtime: str
    image: str = ""

    @property
    def names(self) -> tuple[str, ...]:
        """What policies and workflows may call it, the most exact first."""
        return tuple(dict.fromkeys((self.name, self.name.partition(":")[0])))


@dataclass(frozen=True, slots=True)
class Registration:
    """`fault` says why the provider may not act at all."""

    digest: str
    capabilities: frozenset[str] = frozenset()
    fault: str = ""

    def grants(self, capability: str) -> bool:
        # Tags belong to a policy, which alone decides on them.
        return capability in self.capabilities or capability not in _FROM_EFFECTS


@dataclass(frozen=True, slots=True)
class Step:
    """One action of a plan. With `capabilities`, it is blocked if it would need any other.

    The default provider is the shell on a sandbox, and the database itself on a database.
    """

    text: str
    provider: str = ""
    capabilities: tuple[str, ...] | None = None
    parameters: Sequence[object] | Mapping[str, object] = ()
    timeout: float | None = None
    id: str = ""

    def __post_init__(self) -> None:
        given: object = self.capabilities
        if isinstance(given, str):
            object.__setattr__(self, "capabilities", (given,))


@dataclass(frozen=True, slots=True)
class Workflow:
    """Steps that are planned and authorised together, and then run in order."""

    name: str
    steps: tuple[Step, ...]


@cache
def current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"


@lru_cache(maxsize=1)
def _to_the_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def timestamp(seconds: float | None = None) -> str:
    """RFC 3339 in UTC. Every one has the same width, so they sort as text."""
    whole, milliseconds = divmod(int((time.time() if seconds is None else seconds) * 1000), 1000)
    return f"{_to_the_second(whole)}.{milliseconds:03}Z"


@dataclass(frozen=True, slots=True)
class Answer:
    """What an approver may return instead of a bool, so that the evidence says who decided, and how.

    `person` is False for an answer that nobody gave to this very question, such as `--yes`.
    """

    approved: bool
    by: str = field(default_factory=current_user)
    via: str = "callback"
    note: str = ""
    person: bool = True
    time: str = field(default_factory=timestamp)


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, set | frozenset):
        return sorted(map(canonical, value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return {"$bytes": value.hex()}
    return {f"${type(value).__name__}": str(value)}


def canonical(value: object) -> str:
    """Sorted, compact JSON: the same text for equal values, in every process."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, default=_plain)


def digest(value: object) -> str:
    return hashlib.sha256(canonical(value).encode(errors="surrogatepass")).hexdigest()
