"""Matching a plan's effects with the policy's entries, before the gate; and the terms of a grant, after it."""

from collections.abc import Iterable
from dataclasses import replace

from executor.model.effects import EffectKind
from executor.model.network import PUSH, TUNNEL, Origin, Permit, Reach, split_url
from executor.model.plan import Decision, Fact, Plan, Rule
from executor.policy.gate import setting_of
from executor.policy.network import AWS, GIT_FORGE, INDEX_PRESETS, ISOLATED, NETWORKED
from executor.policy.schema import Policy
from executor.proxy.indexes import Index
from executor.proxy.listing import Listing
from executor.proxy.predict import Aim, Predictor
from executor.proxy.routes import Route, Terms

_PERMITS_SHOWN = 8
_UNTOLD = "the text does not tell the request, so the broker will hold it for an approval of its own"


def _covered(permits: tuple[Permit, ...]) -> str:
    parts = [replace(permit, refs=(ref,)) for permit in permits for ref in permit.refs] or permits
    more = f"; and {len(parts) - _PERMITS_SHOWN:,} more" * (len(parts) > _PERMITS_SHOWN)
    return f"an approval covers only this, once: {'; '.join(map(str, parts[:_PERMITS_SHOWN]))}{more}"


class Scout:
    """`approved` are the permits that a person has given for requests that were refused."""

    def __init__(
        self, policy: Policy, listing: Listing, predictor: Predictor, approved: list[Permit]
    ) -> None:
        self._policy = policy
        self._listing = listing
        self._predictor = predictor
        self._approved = approved
        self._has_indexes = policy.profiles.networked.package_indexes

    def place(self, fact: Fact) -> list[Fact]:
        """One fact for each place that the effect aims at."""
        effect = fact.effect
        if not effect.external and not any(
            route.names(effect.target or "") for route in self._listing.routes
        ):
            return [fact]
        return list(
            dict.fromkeys(self._aimed(fact, aim) for aim in self._merged(self._predictor.aims(effect)))
        )

    def _merged(self, aims: list[Aim]) -> Iterable[Aim]:
        permits: dict[Aim, tuple[Permit, ...]] = {}
        for aim in aims:
            permits[aim._replace(permits=())] = permits.get(aim._replace(permits=()), ()) + aim.permits
        return (aim._replace(permits=found) for aim, found in permits.items())

    def _named(self, host: str, url: str) -> list[Route]:
        """The entries for a host, in the first profile that lists the URL."""
        for name, routes in self._listing.profiles.items():
            if url and not self._listing.under(url, name):
                continue
            # `gh` names a forge, whose API is on a host of its own.
            hosts = [host] if url else [host, f"api.{host}"]
            if found := [r for r in routes if not r.host.is_tunnel and any(map(r.names, hosts))]:
                return found
        return []

    def _of_preset(self, preset: str) -> list[Route]:
        by_profile = (
            [r for r in routes if r.host.preset == preset] for routes in self._listing.profiles.values()
        )
        return next(filter(None, by_profile), [])

    def _reach(self, host: str | None, aim: Aim) -> tuple[list[Route], tuple[str, ...]]:
        """The entries, and which kinds of the user's own indexes."""
        own = INDEX_PRESETS if self._has_indexes else ()
        if host is not None:
            url = f"{aim.url}/info" if aim.url and aim.preset == GIT_FORGE else aim.url
            if not aim.port and (routes := self._named(host, url)):
                return routes, ()
            tunnels = [route for route in self._listing.routes if route.host.is_tunnel and route.names(host)]
            if aim.preset != GIT_FORGE and (place := split_url(aim.url)):
                tunnels = [route for route in tunnels if route.origin.port == place[0].port]
            if tunnels or aim.port:
                return [route for route in tunnels if route.profile == tunnels[0].profile], ()
            return [], tuple(
                p for p in own if any(route.names(host) for _, route in self._listing.indexes(p))
            )
        if aim.preset == AWS:
            return self._of_preset(AWS), ()
        everyday = [route for route in self._listing.profiles[NETWORKED] if not route.host.is_tunnel]
        if aim.preset == GIT_FORGE:
            return [route for route in everyday if route.host.preset in (None, GIT_FORGE)], ()
        if aim.preset:
            indexes = tuple(preset for preset in own if preset == aim.preset)
            routes = self._of_preset(aim.preset)
            routes = [route for route in routes if route.profile == NETWORKED or not indexes]
            # The project's own settings may name an entry that has no preset.
            return (routes, indexes) if routes or indexes else (everyday, ())
        return everyday, own

    def _aimed(self, fact: Fact, aim: Aim) -> Fact:
        effect, place = fact.effect, split_url(aim.url)
        # The rule for `aws s3` gives a bucket where a host would be.
        host = place[0].host if place else None if aim.preset == AWS else effect.target
        routes, indexes = self._reach(host, aim)
        if not effect.external and not (routes and place and any(route.serves(place[0]) for route in routes)):
            return fact
        rule = Rule.EXTERNAL_READ if effect.kind is EffectKind.FETCH else Rule.EXTERNAL_WRITE
        fact = replace(fact, effect=effect._replace(target=effect.target or host), rule=rule)
        usual = Origin("tcp" if aim.port else "https", host or "", aim.port or 443)
        url = aim.url or (str(usual) if host else "")
        if not routes and not indexes:
            if host and not aim.url and not aim.port:
                url = self._predictor.origin(host) or url
            return replace(fact, reach=Reach(url=url, preset=aim.preset))
        reach = Reach(
            routes[0].profile if routes else NETWORKED,
            tuple(route.host.url for route in routes),
            indexes,
            url=url,
            preset=aim.preset,
            words=self._predictor.words(effect),
            folders=tuple(self._predictor.folders(effect)) if aim.preset == GIT_FORGE else (),
        )
        if routes and routes[0].host.is_tunnel:
            permits = tuple(Permit(TUNNEL, route.host.url) for route in routes)
            fact = replace(fact, rule=Rule.EXTERNAL_WRITE)
        else:
            permits = tuple(self._absolute(aim.permits, routes))
        fact = replace(fact, reach=reach._replace(permits=permits))
        return self._worded(fact, routes) if fact.rule is Rule.EXTERNAL_WRITE else fact

    def _absolute(self, permits: tuple[Permit, ...], routes: list[Route]) -> Iterable[Permit]:
        for permit in permits:
            if not permit.url.startswith("/"):
                yield permit
            elif len(routes) == 1:
                yield replace(permit, url=routes[0].host.url + permit.url)

    def _worded(self, fact: Fact, routes: list[Route]) -> Fact:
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


def terms_of(plan: Plan, policy: Policy, listing: Listing) -> tuple[Terms, list[tuple[Index, Route]]]:
    """The least that the plan needs, and those of the user's own indexes that are part of it."""
    terms = Terms(listing.routes)
    own: dict[Route, Index] = {}
    text, reaches = plan.classification.text, []
    unknown_code = {text[slice(*fact.effect.span)] for fact in plan.facts_under(Rule.UNKNOWN_CODE)}
    for finding in plan.findings:
        fact, reach = finding.fact, finding.fact.reach
        if reach is None or not reach.profile or setting_of(fact, policy)[1] in (ISOLATED, Decision.DENY):
            continue
        routes = listing.profiles[reach.profile]
        indexes = {route: index for preset in reach.indexes for index, route in listing.indexes(preset)}
        named = [*(route for route in routes if route.host.url in reach.hosts), *indexes]
        # A path with an entry of its own must not fall to the entry above it.
        origins = {route.origin for route in named}
        terms.reachable += [*named, *(route for route in routes if route.origin in origins)]
        terms.credentialed.update(route for route in named if _gets_credential(route, reach, unknown_code))
        if fact.rule is Rule.EXTERNAL_READ:
            terms.named_reads.add(reach.url.partition("?")[0])
        elif fact.rule is Rule.EXTERNAL_WRITE and finding.decision is Decision.RUN:
            terms.writable.update(named)
        terms.folders += reach.folders
        own |= indexes
        reaches.append(reach)
    terms.reachable = list(dict.fromkeys(terms.reachable))
    terms.permits = _permits_of(reaches)
    terms.listed += own
    return terms, [(index, route) for route, index in own.items()]
