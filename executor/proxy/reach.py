"""Matching a plan's effects with the policy's entries, before the gate; and the scope of a grant, after it."""

from collections.abc import Iterable
from dataclasses import replace

from executor.model.effects import EffectKind
from executor.model.network import PUSH, TUNNEL, Origin, Permit, Reach, split_url
from executor.model.plan import ISOLATED, Decision, Fact, Plan, Rule
from executor.policy.gate import setting_of
from executor.policy.network import (
    AWS,
    EVERY_INDEX,
    GIT_FORGE,
    INDEX_PRESETS,
    NETWORKED,
    NPM_REGISTRY,
    PYTHON_INDEX,
)
from executor.policy.schema import Policy
from executor.proxy.predict import Destination, RequestPredictor
from executor.proxy.route_table import RouteTable
from executor.proxy.routes import GrantScope, Route

_PERMITS_SHOWN = 8
# Stored approvals hold a digest of this sentence, so its words cannot change.
_UNTOLD = "the text does not tell the request, so the broker will hold it for an approval of its own"


def _covered(permits: tuple[Permit, ...]) -> str:
    parts = [replace(permit, refs=(ref,)) for permit in permits for ref in permit.refs] or permits
    shown = [str(part) for part in parts[:_PERMITS_SHOWN]]
    if len(parts) > _PERMITS_SHOWN:
        shown.append(f"and {len(parts) - _PERMITS_SHOWN:,} more")
    return f"an approval covers only this, once: {'; '.join(shown)}"


class ReachResolver:
    """Gives each fact the entries that it needs. `approved` are the permits given for refused requests."""

    def __init__(
        self, policy: Policy, route_table: RouteTable, predictor: RequestPredictor, approved: list[Permit]
    ) -> None:
        self._policy = policy
        self._route_table = route_table
        self._predictor = predictor
        self._approved = approved
        self._has_indexes = policy.profiles.networked.package_indexes

    def resolve(self, fact: Fact) -> list[Fact]:
        """One fact for each place that the effect reaches for."""
        effect = fact.effect
        if not effect.external and not any(
            route.names(effect.target or "") for route in self._route_table.routes
        ):
            return [fact]
        return list(
            dict.fromkeys(
                self._with_reach(fact, destination)
                for destination in self._merged(self._predictor.destinations(effect))
            )
        )

    def _merged(self, destinations: list[Destination]) -> Iterable[Destination]:
        permits: dict[Destination, tuple[Permit, ...]] = {}
        for destination in destinations:
            permits[destination._replace(permits=())] = (
                permits.get(destination._replace(permits=()), ()) + destination.permits
            )
        return (destination._replace(permits=found) for destination, found in permits.items())

    def _named(self, host: str, url: str) -> list[Route]:
        """The entries for a host, in the first profile that lists the URL."""
        for name, routes in self._route_table.profiles.items():
            if url and not self._route_table.route_for(url, name):
                continue
            # `gh` names a forge, whose API is on a host of its own.
            hosts = [host] if url else [host, f"api.{host}"]
            if found := [r for r in routes if not r.host.is_tunnel and any(map(r.names, hosts))]:
                return found
        return []

    def _of_preset(self, preset: str) -> list[Route]:
        by_profile = (
            [r for r in routes if r.host.preset == preset] for routes in self._route_table.profiles.values()
        )
        return next(filter(None, by_profile), [])

    def _reach(self, host: str | None, destination: Destination) -> tuple[list[Route], tuple[str, ...]]:
        """The entries, and which kinds of the user's own indexes."""
        own = INDEX_PRESETS if self._has_indexes else ()
        every = EVERY_INDEX if self._has_indexes else ()
        if host is not None:
            url = (
                f"{destination.url}/info"
                if destination.url and destination.preset == GIT_FORGE
                else destination.url
            )
            if not destination.port and (routes := self._named(host, url)):
                return routes, ()
            tunnels = [
                route for route in self._route_table.routes if route.host.is_tunnel and route.names(host)
            ]
            if destination.preset != GIT_FORGE and (place := split_url(destination.url)):
                tunnels = [route for route in tunnels if route.origin.port == place[0].port]
            if tunnels or destination.port:
                return [route for route in tunnels if route.profile == tunnels[0].profile], ()
            return [], tuple(
                p for p in own if any(route.names(host) for _, route in self._route_table.indexes(p))
            )
        if destination.preset == AWS:
            return self._of_preset(AWS), ()
        networked = [route for route in self._route_table.profiles[NETWORKED] if not route.host.is_tunnel]
        if destination.preset == GIT_FORGE:
            return [route for route in networked if route.host.preset in (None, GIT_FORGE)], ()
        # The other package managers are build tools too, which may talk to any host.
        if destination.preset in (PYTHON_INDEX, NPM_REGISTRY) or self._of_preset(destination.preset):
            indexes = tuple(preset for preset in own if preset == destination.preset)
            routes = self._of_preset(destination.preset)
            routes = [route for route in routes if route.profile == NETWORKED or not indexes]
            # The project's own settings may name an entry that has no preset.
            return (routes, indexes) if routes or indexes else (networked, ())
        return networked, every

    def _with_reach(self, fact: Fact, destination: Destination) -> Fact:
        effect, place = fact.effect, split_url(destination.url)
        # The rule for `aws s3` gives a bucket where a host would be.
        host = place[0].host if place else None if destination.preset == AWS else effect.target
        routes, indexes = self._reach(host, destination)
        if not effect.external and not (routes and place and any(route.serves(place[0]) for route in routes)):
            return fact
        rule = Rule.EXTERNAL_READ if effect.kind is EffectKind.FETCH else Rule.EXTERNAL_WRITE
        fact = replace(fact, effect=effect._replace(target=effect.target or host), rule=rule)
        usual = Origin("tcp" if destination.port else "https", host or "", destination.port or 443)
        url = destination.url or (str(usual) if host else "")
        if not routes and not indexes:
            if host and not destination.url and not destination.port:
                url = self._predictor.origin(host) or url
            return replace(fact, reach=Reach(url=url, preset=destination.preset))
        reach = Reach(
            routes[0].profile if routes else NETWORKED,
            tuple(route.host.url for route in routes),
            indexes,
            url=url,
            preset=destination.preset,
            words=self._predictor.words(effect),
            folders=tuple(self._predictor.folders(effect)) if destination.preset == GIT_FORGE else (),
        )
        if routes and routes[0].host.is_tunnel:
            permits = tuple(Permit(TUNNEL, route.host.url) for route in routes)
            fact = replace(fact, rule=Rule.EXTERNAL_WRITE)
        else:
            permits = tuple(self._absolute(destination.permits, routes))
        fact = replace(fact, reach=reach._replace(permits=permits))
        return self._with_detail(fact, routes) if fact.rule is Rule.EXTERNAL_WRITE else fact

    def _absolute(self, permits: tuple[Permit, ...], routes: list[Route]) -> Iterable[Permit]:
        for permit in permits:
            if not permit.url.startswith("/"):
                yield permit
            elif len(routes) == 1:
                yield replace(permit, url=routes[0].host.url + permit.url)

    def _with_detail(self, fact: Fact, routes: list[Route]) -> Fact:
        assert fact.reach is not None
        if setting_of(fact, self._policy)[1] != Decision.ASK:
            return fact
        if fact.reach.permits:
            return replace(fact, detail=_covered(fact.reach.permits))
        places = (split_url(permit.url) for permit in self._approved)
        as_read = replace(fact, rule=Rule.EXTERNAL_READ, detail="only the request that was approved can pass")
        is_retry = any(place and route.serves(place[0]) for place in places for route in routes)
        # A yes would add nothing to the approval that is already given.
        if is_retry and setting_of(as_read, self._policy)[1] == Decision.RUN:
            return as_read
        return replace(fact, detail=_UNTOLD)


def _permits_of(reaches: list[Reach]) -> list[Permit]:
    """A call makes one push or one connection, however many effects it has."""
    permits: list[Permit] = []
    callers: dict[Permit, set[tuple[str | None, ...]]] = {}
    for reach in reaches:
        for permit in reach.permits:
            if permit.operation in (PUSH, TUNNEL):
                callers.setdefault(permit, set()).add(reach.words)
            else:
                permits.append(permit)
    return permits + [permit for permit, calls in callers.items() for _ in calls - {()} or calls]


def _gets_credential(route: Route, reach: Reach, unknown_code: set[str]) -> bool:
    """Whether all reads of the route do. `unknown_code` is the text of each part that cannot be judged."""
    if route.host.credential is None:
        return False
    # Installing is both at once: it fetches from the index, and runs what it fetched.
    is_install = reach.preset in INDEX_PRESETS and route.host.preset == reach.preset
    # An aws program in a venv is unknown code too, but its requests have no URL in the text to go by.
    excused = set(reach.words[:1]) if reach.preset == AWS else set()
    return route.host.credential.unknown_code or is_install or unknown_code <= excused


def scope_of(plan: Plan, policy: Policy, route_table: RouteTable) -> GrantScope:
    """The least that the plan needs."""
    scope = GrantScope(route_table.routes)
    text, reaches = plan.classification.text, []
    unknown_code = {text[slice(*fact.effect.span)] for fact in plan.facts_under(Rule.UNKNOWN_CODE)}
    for finding in plan.findings:
        fact, reach = finding.fact, finding.fact.reach
        if reach is None or not reach.profile or setting_of(fact, policy)[1] in (ISOLATED, Decision.DENY):
            continue
        routes = route_table.profiles[reach.profile]
        presets = INDEX_PRESETS if reach.indexes == EVERY_INDEX else reach.indexes
        indexes = {route: index for preset in presets for index, route in route_table.indexes(preset)}
        named = [*(route for route in routes if route.host.url in reach.hosts), *indexes]
        # A path with an entry of its own must not fall to the entry above it.
        origins = {route.origin for route in named}
        scope.reachable += [*named, *(route for route in routes if route.origin in origins)]
        scope.credentialed.update(route for route in named if _gets_credential(route, reach, unknown_code))
        if fact.rule is Rule.EXTERNAL_READ:
            scope.named_reads.add(reach.url.partition("?")[0])
        elif fact.rule is Rule.EXTERNAL_WRITE and finding.decision is Decision.RUN:
            scope.writable.update(named)
        scope.services.update(
            port for url, port in policy.profiles.service_ports.items() if url in reach.hosts
        )
        scope.folders += reach.folders
        scope.own_indexes |= indexes
        reaches.append(reach)
    scope.reachable = list(dict.fromkeys(scope.reachable))
    scope.permits = _permits_of(reaches)
    scope.listed += scope.own_indexes
    return scope
