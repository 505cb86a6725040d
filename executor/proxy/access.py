"""What one command's grant lets through. Every decision is made here, before any name is resolved."""

from collections.abc import Iterator
from typing import NamedTuple

from executor.git.repository import Repository
from executor.model.errors import PolicyError
from executor.model.network import TUNNEL, Origin, Permit
from executor.model.plan import Decision
from executor.policy.network import INDEX_PRESETS
from executor.proxy.credentials import CredentialStore, Secret, header_for
from executor.proxy.intent import RequestInspector, RequestIntent
from executor.proxy.links import IndexLinks, resolved
from executor.proxy.messages import Body, ClientRequest, Headers
from executor.proxy.permits import OpenPermit, PermitStore
from executor.proxy.refusal import RequestRefused
from executor.proxy.routes import GrantScope, Route, best_route

NOT_LISTED = "the policy does not list this"
NO_CREDENTIAL = (
    "the credential was withheld, as this command runs code that cannot be judged from its text. Make the request "
    "in a command of its own, or ask the user to set `unknown_code = true` on the credential"
)


class Authorization(NamedTuple):
    """Leave to send one request. `taken` goes back to the permits if nothing could be sent."""

    taken: list[OpenPermit]
    secret: Secret | None


class AccessControl:
    """The decisions of one grant. `roots` are the workspace, then any git folder outside it."""

    def __init__(
        self,
        scope: GrantScope,
        permits: PermitStore,
        credentials: CredentialStore,
        links: IndexLinks,
        roots: tuple[str, ...],
    ) -> None:
        self._scope = scope
        self._permits = permits
        self._credentials = credentials
        self._links = links
        self._roots = roots
        self._reachable = list(scope.reachable)
        self._indexes = [route for route in scope.reachable if route.host.preset in INDEX_PRESETS]
        self._repositories: set[str] = set()
        for permit in scope.permits:
            permits.add(permit, self)

    def end(self) -> None:
        self._permits.withdraw(self)

    def give_back(self, authorization: Authorization) -> None:
        self._permits.give_back(authorization.taken)

    def _not_granted(self, is_listed: bool) -> RequestRefused:
        if is_listed:
            return RequestRefused(
                "this host is listed, but the command's text does not name it, so it was not granted"
            )
        return RequestRefused(NOT_LISTED, unlisted=True)

    def tunnel(self, host: str, port: int) -> Route | None:
        """What a CONNECT gets: an opaque tunnel, or None for HTTP that the proxy reads."""
        at_port = [route for route in self._reachable if route.origin.port == port and route.names(host)]
        if any(not route.host.is_tunnel for route in at_port):
            return None
        if at_port:
            return at_port[0]
        listed = [route for route in self._scope.listed if route.origin.port == port and route.names(host)]
        if self._links.may_lead_to(host, port, self._indexes) and not any(r.host.is_tunnel for r in listed):
            return None
        raise self._not_granted(bool(listed))

    def ports_of(self, host: str) -> set[int]:
        """Where a program that looks this name up may go on to connect. Raises RequestRefused if nowhere."""
        ports = {route.origin.port for route in self._reachable if route.names(host)}
        if ports := ports | self._links.ports_of(host):
            return ports
        raise self._not_granted(any(route.names(host) for route in self._scope.listed))

    def reaches(self, origin: Origin) -> bool:
        return any(route.serves(origin) for route in self._reachable)

    def route(self, origin: Origin, request: ClientRequest) -> Route:
        if route := best_route(self._reachable, origin, request.target):
            return route
        is_download = request.method in ("GET", "HEAD") and not request.has_body
        if is_download and (route := self._links.route(origin, request.target, self._index_logins())):
            return route
        raise self._not_granted(best_route(self._scope.listed, origin, request.target) is not None)

    def _index_logins(self) -> Iterator[tuple[Route, Headers]]:
        for index in self._indexes:
            secret = self._secret(index) if index in self._scope.credentialed else None
            yield index, [header_for(index, secret, is_git=False)] if secret else []

    def _object_folders(self) -> set[str]:
        repositories = (
            Repository.around(folder, self._roots) for folder in {*self._scope.folders, self._roots[0]}
        )
        return {
            f"{repository.common_folder}/objects" for repository in repositories if repository.common_folder
        }

    def intent(self, route: Route, origin: Origin, request: ClientRequest, body: Body) -> RequestIntent:
        is_repository = self._repositories.__contains__
        return RequestInspector(route, origin, request, body, is_repository, self._object_folders).intent()

    def _secret(self, route: Route) -> Secret | None:
        try:
            return self._credentials.secret(route) if route.host.credential else None
        except PolicyError as error:
            raise RequestRefused(str(error).rstrip("."), 502) from error

    def _take_permits(self, route: Route, write: Permit) -> list[OpenPermit]:
        if route.writes is Decision.DENY:
            raise RequestRefused(
                f"this is a write ({write.operation}), and the policy allows only reads here"
            )
        if route in self._scope.writable:
            return []
        if taken := self._permits.take(write, self):
            return taken
        raise RequestRefused("this write is not approved", permit=write)

    def authorize(self, route: Route, url: str, intent: RequestIntent) -> Authorization:
        taken = self._take_permits(route, intent.write) if intent.write else []
        # A write that has got this far is approved, so it gets the credential whoever sends it.
        is_trusted = bool(intent.write) or (route.index or route) in self._scope.credentialed
        if not is_trusted and not intent.aws:
            is_trusted = (intent.repository or url.partition("?")[0]) in self._scope.named_reads
        if intent.before_push and not is_trusted:
            is_trusted = route in self._scope.writable or self._permits.awaits_push(intent.repository, self)
        if intent.is_step:
            self._permits.give_back(taken)
            taken = []
        if intent.aws and route.host.credential and not is_trusted:
            raise RequestRefused(NO_CREDENTIAL)
        try:
            # An unsigned request to AWS stays unsigned.
            return Authorization(
                taken, self._secret(route) if is_trusted and (intent.aws or not route.is_aws) else None
            )
        except RequestRefused:
            self._permits.give_back(taken)
            raise

    def authorize_tunnel(self, route: Route) -> Authorization:
        return Authorization(self._take_permits(route, Permit(TUNNEL, route.host.url)), None)

    def learn(
        self, route: Route, url: str, intent: RequestIntent, status: int, fields: dict[str, str]
    ) -> None:
        """What a response shows that the command goes on to need. The proxy itself follows no redirect."""
        if (
            intent.repository
            and status == 200
            and fields.get("content-type", "").startswith("application/x-git-")
        ):
            self._repositories.add(intent.repository)
        location = fields.get("location", "") if status // 100 == 3 and not intent.write else ""
        if not location:
            return
        if route.host.preset in INDEX_PRESETS:
            self._links.remember(route, url, location, is_on_page=False)
        if place := resolved(url, location):
            beside = [r for r in self._scope.listed if r.profile == route.profile and r.serves(place[0])]
            self._reachable = list(dict.fromkeys([*self._reachable, *beside]))
