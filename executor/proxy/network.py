"""A sandbox's dealings with the network: what a plan needs of it, and the grants that follow.

Each part of the proxy is imported on first use, so that an isolated command pays for none.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from executor.model.effects import Classification, EffectKind
from executor.model.errors import InputError, PolicyError
from executor.model.network import Grant, Permit, Reach, Request
from executor.model.plan import Decision, Fact, Plan, Rule
from executor.model.shell import ShellContext
from executor.model.verification import Check, Status
from executor.policy.network import EVERY_INDEX, NETWORKED, Host
from executor.policy.schema import Policy

if TYPE_CHECKING:
    from executor.proxy.credentials import CredentialStore
    from executor.proxy.permits import PermitStore
    from executor.proxy.reach import ReachResolver
    from executor.proxy.route_table import RouteTable
    from executor.proxy.server import ProxyServer

_ON_THE_NETWORK = (EffectKind.FETCH, EffectKind.SEND)


def _hosts_of(policy: Policy) -> list[Host]:
    return [host for profile in policy.profiles.by_name().values() for host in profile.hosts]


def _tunnel_addresses(hosts: list[Host]) -> dict[str, str]:
    """An address on the sandbox's loopback for each tcp:// host that has a name."""
    tunnels = dict.fromkeys(host.place[0].host for host in hosts if host.is_tunnel)
    names = [name for name in tunnels if name != "localhost" and ":" not in name and not name[-1].isdigit()]
    return {name: f"127.77.{number // 250}.{number % 250 + 1}" for number, name in enumerate(names)}


class Network:
    """One sandbox's proxy. The caller holds the sandbox's lock. A grant may be used from any thread."""

    def __init__(self, policy: Policy, workspace: str, extra_roots: Iterable[str] = ()) -> None:
        self._roots = (workspace, *extra_roots)
        self._server: ProxyServer | None = None
        self._refusal_check: Check | None = None
        self._has_credentials = False
        self.use(policy)
        # The sandbox's /etc/hosts has these. A host that is listed later is found by a lookup.
        self.host_names = _tunnel_addresses(_hosts_of(policy))

    def use(self, policy: Policy) -> None:
        """For each plan and grant from now on. After a PolicyError, the earlier policy still holds."""
        networked, hosts = policy.profiles.networked, _hosts_of(policy)
        credential_variables = {host.credential.env for host in hosts if host.credential}
        for name in policy.sandbox.pass_variables:
            if name in credential_variables:
                raise PolicyError(
                    f"{policy.name}: sandbox.pass_variables: {name} holds a credential. Remove it."
                )
        for port in policy.profiles.service_ports.values():
            from executor.proxy.control_ports import controller_at

            if controller := controller_at(port):
                raise PolicyError(
                    f"{policy.name}: services: port {port} is {controller}, through which a sandbox could "
                    "leave or approve itself. Remove it."
                )
        self._policy = policy
        vars(self).pop("_route_table", None)
        # Whether the policy can grant anything at all.
        self.enabled = bool(hosts or policy.profiles.service_ports) or networked.package_indexes
        self._has_credentials |= any(host.credential for host in hosts)
        reads_run = (networked.external_read or policy.gate.external_read) == Decision.RUN
        urls = tuple(entry.url for entry in networked.hosts if reads_run)
        urls += tuple(service.url for service in networked.services)
        indexes = EVERY_INDEX if reads_run and networked.package_indexes else ()
        self._for_unknown_code = Reach(NETWORKED, urls, indexes) if urls or indexes else None

    @cached_property
    def _route_table(self) -> "RouteTable":
        from executor.proxy.route_table import RouteTable

        return RouteTable(self._policy, self._roots)

    @cached_property
    def _permits(self) -> "PermitStore":
        from executor.proxy.permits import PermitStore

        return PermitStore(self._policy.limits.approval_seconds)

    @cached_property
    def _credentials(self) -> "CredentialStore":
        from executor.proxy.credentials import CredentialStore

        return CredentialStore(self._roots)

    def _started(self) -> "ProxyServer":
        if self._server is None:
            from executor.proxy.server import ProxyServer

            self._server = ProxyServer(self._roots, self._permits, self._credentials, self.host_names)
        return self._server

    def close(self) -> None:
        if self._server:
            self._server.close()

    def refine(
        self, facts: Iterable[Fact], context: ShellContext, classification: Classification
    ) -> list[Fact]:
        """Say of each fact which entries it needs, and for a write exactly what an approval would cover."""
        refined: list[Fact] = []
        resolver = None
        networked = self._policy.profiles.networked
        has_network = bool(networked.hosts) or networked.package_indexes
        for fact in facts:
            effect = fact.effect
            if fact.rule is Rule.UNKNOWN_CODE and self._for_unknown_code:
                refined.append(replace(fact, reach=self._for_unknown_code))
                continue
            if effect.kind not in _ON_THE_NETWORK or fact.rule is Rule.UNCOVERED_CHANGE:
                refined.append(fact)
                continue
            services = self._service_facts(fact, classification)
            refined += services
            erases_own_database = effect.target is None and effect in classification.erasures
            if erases_own_database and services:
                continue
            if erases_own_database and not has_network:
                # No server is in reach, so the database is a file, which the journal covers.
                local = effect._replace(kind=EffectKind.OVERWRITE)
                refined.append(replace(fact, effect=local, rule=Rule.UNDOABLE_CHANGE))
            elif effect.external or self.enabled:
                resolver = resolver or self._resolver(context, classification)
                refined += resolver.resolve(fact)
            else:
                refined.append(fact)
        return refined

    def _service_facts(self, fact: Fact, classification: Classification) -> list[Fact]:
        profiles = self._policy.profiles
        if not profiles.service_ports or (fact.effect.external and fact.effect.target):
            return []
        from executor.proxy.services import service_facts

        return list(service_facts(fact, classification, profiles))

    def _resolver(self, context: ShellContext, classification: Classification) -> "ReachResolver":
        from executor.proxy.predict import RequestPredictor
        from executor.proxy.reach import ReachResolver

        predictor = RequestPredictor(classification, context, self._roots)
        return ReachResolver(self._policy, self._route_table, predictor, self._permits.open_to(None))

    def grant(self, plan: Plan) -> Grant:
        """For a plan that the gate has let through. Raises PolicyError if a credential or CA cannot be had."""
        from executor.proxy.reach import scope_of
        from executor.proxy.server import ProxyGrant

        scope = scope_of(plan, self._policy, self._route_table)
        server = self._started()
        for route in scope.reachable:
            if route.is_aws and find_spec("botocore") is None:
                raise PolicyError("the aws preset needs botocore: pip install 'contained-executor[aws]'")
            if route in scope.credentialed:
                self._credentials.secret(route)
            if route.ca_files:
                server.dialer.trust(route.ca_files)
        return ProxyGrant(server, scope)

    def approve(self, request: Request | Permit) -> Permit:
        """Let a write that was refused pass, once, until the approval expires."""
        permit = request.permit if isinstance(request, Request) else request
        if not isinstance(permit, Permit):
            raise InputError(
                "only a refused write can be approved: one of a result's requests that is `approvable`."
            )
        self._permits.add(permit)
        return permit

    def notices(
        self, requests: Iterable[Request], plan: Plan | None = None, failed: bool = False
    ) -> list[str]:
        """What to tell the agent about refused requests, and about the hosts that a failed command lacked."""
        troubled = [request for request in requests if request.reason]
        was_kept_out = plan and failed and any(finding.fact.reach for finding in plan.findings)
        if not troubled and not was_kept_out:
            return []
        from executor.proxy import notices

        told = notices.about_requests(troubled, self._policy)
        return told + (notices.about_failure(plan, troubled, self._policy) if plan and failed else [])

    def secrets(self) -> list[str]:
        """Runs no credential's command: what one has printed before is included."""
        return self._credentials.known(self._route_table.routes) if self._has_credentials else []

    def checks(
        self,
        variables: Mapping[str, str],
        files: Mapping[str, bytes] | None = None,
        services: Iterable[int] = (),
    ) -> list[Check]:
        """`variables` and `files` are all that the host gives the sandbox, and `services` the ports that it opens."""
        from executor.proxy.canary import check_refusal
        from executor.proxy.direct import check_service
        from executor.secrets.masking import masker_for

        if self._refusal_check is None or self._refusal_check.status is not Status.PASSED:
            self._refusal_check = check_refusal(self._started())
        secrets = self.secrets()
        masker = masker_for(frozenset(secrets))
        given = {name: value.encode(errors="replace") for name, value in variables.items()}
        given.update(files or {})
        leaking = [name for name, content in given.items() if masker.finds(content)]
        observed = (
            f"found in {', '.join(leaking)}"
            if leaking
            else f"{len(secrets)} sought in {len(given)} variables and files"
        )
        return [
            self._refusal_check,
            Check.that(not leaking, "configuration", "no configured secret inside", observed),
            *map(check_service, services),
        ]
