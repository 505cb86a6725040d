"""Which listed host and path a request falls under.

Servers differ on what a path means, so a path matches an entry only if every reading of it does.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from executor.model.network import Origin, Permit
from executor.model.plan import Decision
from executor.policy.network import AWS, GIT_FORGE, Host
from executor.proxy.refusal import RequestRefused

Segments = tuple[str, ...]

_NEEDS_READING = re.compile(r"[%\\;]|/\.")
_DECODINGS = 3
_GIT_ENDPOINTS = frozenset({"info", "git-upload-pack", "git-receive-pack"})


def _resolved(segments: Iterable[str]) -> Segments:
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(segment)
    return tuple(kept)


def readings(target: str) -> tuple[Segments, Segments, Segments]:
    """A path's segments: as written, with dots resolved, and as the most lenient of servers takes them."""
    path = target.partition("?")[0]
    if not _NEEDS_READING.search(path):
        plain = tuple(filter(None, path.split("/")))
        return plain, plain, plain
    literal = tuple(unquote(segment) for segment in path.split("/") if segment)
    for _ in range(_DECODINGS):
        path = unquote(path)
    lenient = (segment.partition(";")[0] for segment in re.split(r"[/\\]", path))
    return literal, _resolved(literal), _resolved(lenient)


@dataclass(eq=False, slots=True)
class Route:
    """A listed host, with the settings that its profile gives it."""

    host: Host
    profile: str = ""
    writes: Decision = Decision.DENY
    # None leaves it to the host's variables.
    proxy: str | None = None
    ca_files: tuple[str, ...] = ()
    # The index whose page links here, and whose credential applies.
    index: "Route | None" = None
    origin: Origin = field(init=False)
    prefixes: tuple[Segments, Segments, Segments] = field(init=False)

    def __post_init__(self) -> None:
        self.origin, prefix = self.host.place
        self.prefixes = readings(prefix)

    @property
    def is_aws(self) -> bool:
        return self.host.preset == AWS

    def names(self, host: str) -> bool:
        listed = self.origin.host
        return host.endswith(listed[1:]) if listed[0] == "*" else host == listed

    def serves(self, origin: Origin) -> bool:
        return (
            self.origin.port == origin.port
            and self.origin.scheme == origin.scheme
            and self.names(origin.host)
        )

    def holds(self, segments: Segments, reading: int) -> bool:
        prefix = self.prefixes[reading]
        start = segments[: len(prefix)]
        if start == prefix:
            return True
        # A forge serves a repository with and without the suffix.
        return (
            (self.host.preset == GIT_FORGE or not _GIT_ENDPOINTS.isdisjoint(segments[len(prefix) :][:1]))
            and len(start) == len(prefix)
            and start[:-1] == prefix[:-1]
            and start[-1].removesuffix(".git") == prefix[-1].removesuffix(".git")
        )


def _specificity(route: Route) -> tuple[bool, int, int, bool]:
    name = route.origin.host
    return name[0] != "*", len(route.prefixes[2]), len(name), route.host.preset is not None


def best_route(routes: Iterable[Route], origin: Origin, target: str) -> Route | None:
    """The most specific route that holds the target."""
    serving = [route for route in routes if route.serves(origin)]
    if len(serving) == 1 and not serving[0].prefixes[0]:
        return serving[0]
    chosen = {
        max((route for route in serving if route.holds(segments, reading)), key=_specificity, default=None)
        for reading, segments in enumerate(readings(target))
    }
    if len(chosen) > 1:
        raise RequestRefused(
            "servers differ on what this path means, and not every reading is under the same entry"
        )
    return chosen.pop()


class PackageIndex(NamedTuple):
    """`scope` is an npm scope such as `@acme`. `is_main` is false for that, and for pip's extra indexes."""

    url: str
    is_main: bool
    scope: str = ""
    ca_file: str | None = None
    # Whether pip's or npm's settings name it. Other clients of the same kind are then led to it too.
    is_shared: bool = True
    # The variable that names it to its client, if one must.
    variable: str = ""


@dataclass(slots=True)
class GrantScope:
    """What one grant allows. `listed` is all of the policy, and the rest is this command's share of it."""

    listed: list[Route] = field(default_factory=list)
    reachable: list[Route] = field(default_factory=list)
    credentialed: set[Route] = field(default_factory=set)
    # URLs and repositories that the text itself reads. They get their credential beside unknown code too.
    named_reads: set[str] = field(default_factory=set)
    # Where the gate lets this command write without asking.
    writable: set[Route] = field(default_factory=set)
    permits: list[Permit] = field(default_factory=list)
    # Ports of the host's loopback.
    services: set[int] = field(default_factory=set)
    # Where the command may run git.
    folders: list[str] = field(default_factory=list)
    # Those of the user's own package indexes that it reaches.
    own_indexes: dict[Route, PackageIndex] = field(default_factory=dict)
