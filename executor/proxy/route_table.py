"""All that a policy lists, as routes: its profiles' hosts, and the user's own package indexes."""

from dataclasses import replace

from executor.model.network import split_url
from executor.model.plan import Decision
from executor.policy.network import NETWORKED, Host, Profile
from executor.policy.schema import Policy
from executor.proxy.credentials import outside_workspace
from executor.proxy.indexes import own_indexes
from executor.proxy.refusal import RequestRefused
from executor.proxy.routes import PackageIndex, Route, best_route


class RouteTable:
    def __init__(self, policy: Policy, roots: tuple[str, ...]) -> None:
        self._policy = policy
        self._roots = roots
        self._indexes: dict[str, list[tuple[PackageIndex, Route]]] = {}
        self.profiles = {
            name: [self._route(host, name, profile) for host in profile.hosts]
            for name, profile in policy.profiles.by_name().items()
        }

    def _route(self, host: Host, name: str, profile: Profile) -> Route:
        base = self._policy.profiles.networked
        files = (host.ca_file, profile.ca_file or base.ca_file)
        return Route(
            host,
            name,
            profile.external_write or self._policy.gate.external_write,
            base.proxy if profile.proxy is None else profile.proxy,
            tuple(outside_workspace(path, self._roots, "ca_file") for path in files if path),
        )

    @property
    def routes(self) -> list[Route]:
        return [route for routes in self.profiles.values() for route in routes]

    def route_for(self, url: str, profile: str) -> Route | None:
        place = split_url(url)
        try:
            return best_route(self.profiles[profile], *place) if place else None
        except RequestRefused:
            return None

    def indexes(self, preset: str) -> list[tuple[PackageIndex, Route]]:
        if preset not in self._indexes:
            is_on = self._policy.profiles.networked.package_indexes
            found = own_indexes(preset, self._roots) if is_on else []
            self._indexes[preset] = [(index, self._index_route(index, preset)) for index in found]
        return self._indexes[preset]

    def _index_route(self, index: PackageIndex, preset: str) -> Route:
        """An entry that covers the index has the say. Without one it is read-only, and has no credential."""
        if listed := self.route_for(index.url, NETWORKED):
            return replace(listed, host=listed.host.model_copy(update={"url": index.url, "preset": preset}))
        # The user's settings name it, so it may be on their own network.
        host = Host.model_validate(
            {"url": index.url, "preset": preset, "private": True, "ca_file": index.ca_file}
        )
        return replace(self._route(host, NETWORKED, self._policy.profiles.networked), writes=Decision.DENY)
