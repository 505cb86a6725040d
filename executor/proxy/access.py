"""What one command's grant lets through. Every decision is made here, before any name is resolved."""

from collections.abc import Iterator
from typing import NamedTuple

from executor.git.repository import Repository
from executor.model.errors import PolicyError
from executor.model.network import TUNNEL, Origin, Permit
from executor.model.plan import Decision
from executor.policy.network import INDEX_PRESETS
from executor.proxy.credentials import Secret, Vault, header_for
from executor.proxy.intent import Inspection, Intent
from executor.proxy.links import Links, resolved
from executor.proxy.messages import Body, ClientRequest, Headers
from executor.proxy.permits import Held, Permits
from executor.proxy.refusal import Refusal
from executor.proxy.routes import Route, Terms, choose

NOT_LISTED = "the policy does not list this"
NO_CREDENTIAL = (
    "the credential was withheld, as this command runs code that cannot be judged from its text. Make the request "
    "in a command of its own, or ask the user to set `unknown_code = true` on the credential"
)


class Clearance(NamedTuple):
    """`taken` goes back to the permits if nothing could be sent."""

    taken: list[Held]
    secret: Secret | None


class Access:
    def __init__(
        self, terms: Terms, permits: Permits, vault: Vault, links: Links, roots: tuple[str, ...]
    ) -> None:
        self._terms = terms
        self._permits = permits
        self._vault = vault
        self._links = links
        self._roots = roots
        self._reachable = list(terms.reachable)
        self._indexes = [route for route in terms.reachable if route.host.preset in INDEX_PRESETS]
        self._repositories: set[str] = set()
        for permit in terms.permits:
            permits.add(permit, self)

    def end(self) -> None:
        self._permits.withdraw(self)

    def give_back(self, clearance: Clearance) -> None:
        self._permits.give_back(clearance.taken)

    def _absent(self, is_listed: bool) -> Refusal:
        if is_listed:
            return Refusal(
                "this host is listed, but the command's text does not name it, so it was not granted"
            )
        return Refusal(NOT_LISTED, unlisted=True)

    def tunnel(self, host: str, port: int) -> Route | None:
        """What a CONNECT gets: an opaque tunnel, or None for a conversation that the broker reads."""
        at_port = [route for route in self._reachable if route.origin.port == port and route.names(host)]
        if any(not route.host.is_tunnel for route in at_port):
            return None
        if at_port:
            return at_port[0]
        listed = [route for route in self._terms.listed if route.origin.port == port and route.names(host)]
        if self._links.may_lead_to(host, port, self._indexes) and not any(r.host.is_tunnel for r in listed):
            return None
        raise self._absent(bool(listed))

    def reaches(self, origin: Origin) -> bool:
        return any(route.serves(origin) for route in self._reachable)

    def route(self, origin: Origin, request: ClientRequest) -> Route:
        if route := choose(self._reachable, origin, request.target):
            return route
        is_download = request.method in ("GET", "HEAD") and not request.has_body
        if is_download and (route := self._links.route(origin, request.target, self._index_logins())):
            return route
        raise self._absent(choose(self._terms.listed, origin, request.target) is not None)

    def _index_logins(self) -> Iterator[tuple[Route, Headers]]:
        for index in self._indexes:
            secret = self._secret(index) if index in self._terms.credentialed else None
            yield index, [header_for(index, secret, is_git=False)] if secret else []

    def _object_folders(self) -> set[str]:
        repositories = (
            Repository.around(folder, self._roots) for folder in {*self._terms.folders, self._roots[0]}
        )
        return {
            f"{repository.common_folder}/objects" for repository in repositories if repository.common_folder
        }

    def intent(self, route: Route, origin: Origin, request: ClientRequest, body: Body) -> Intent:
        is_repository = self._repositories.__contains__
        return Inspection(route, origin, request, body, is_repository, self._object_folders).intent()

    def _secret(self, route: Route) -> Secret | None:
        try:
            return self._vault.secret(route) if route.host.credential else None
        except PolicyError as error:
            raise Refusal(str(error).rstrip("."), 502) from error

    def _approval(self, route: Route, write: Permit) -> list[Held]:
        if route.writes is Decision.DENY:
            raise Refusal(f"this is a write ({write.operation}), and the policy allows only reads here")
        if route in self._terms.writable:
            return []
        if taken := self._permits.take(write, self):
            return taken
        raise Refusal("this write is not approved", permit=write)

    def clear(self, route: Route, url: str, intent: Intent) -> Clearance:
        taken = self._approval(route, intent.write) if intent.write else []
        # A write that has got this far is approved, so it gets the credential whoever sends it.
        is_trusted = bool(intent.write) or (route.index or route) in self._terms.credentialed
        if not is_trusted and not intent.aws:
            is_trusted = (intent.repository or url.partition("?")[0]) in self._terms.named_reads
        if intent.before_push and not is_trusted:
            is_trusted = route in self._terms.writable or self._permits.awaits_push(intent.repository, self)
        if intent.is_step:
            self._permits.give_back(taken)
            taken = []
        if intent.aws and route.host.credential and not is_trusted:
            raise Refusal(NO_CREDENTIAL)
        try:
            # An unsigned request to AWS stays unsigned.
            return Clearance(
                taken, self._secret(route) if is_trusted and (intent.aws or not route.is_aws) else None
            )
        except Refusal:
            self._permits.give_back(taken)
            raise

    def clear_tunnel(self, route: Route) -> Clearance:
        return Clearance(self._approval(route, Permit(TUNNEL, route.host.url)), None)

    def learn(self, route: Route, url: str, intent: Intent, status: int, fields: dict[str, str]) -> None:
        """What a response shows that the command goes on to need. The broker itself follows no redirect."""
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
            beside = [r for r in self._terms.listed if r.profile == route.profile and r.serves(place[0])]
            self._reachable = list(dict.fromkeys([*self._reachable, *beside]))
