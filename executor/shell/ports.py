"""A session's published ports, and the notices about ports that a command lacked."""

import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from executor.guest.proxy_ports import PUBLISHED
from executor.model.errors import InputError, SandboxLost
from executor.model.plan import Plan
from executor.model.result import Job
from executor.model.shell import ShellContext
from executor.model.verification import Check
from executor.policy.network import allow_line
from executor.policy.schema import Policy
from executor.runtimes.connections import OnConnection
from executor.runtimes.low_ports import allow_low_ports
from executor.shell.execution import Ending, Execution
from executor.shell.mentions import ports_mentioned
from executor.shell.notices import Outbox
from executor.shell.running import RunningSandbox
from executor.util.ports import in_use

if TYPE_CHECKING:
    from executor.proxy.publishing import Publisher

_LOW_PORTS = 1024
# From here on, the kernel chooses ports for programs that want any: test servers, build daemons.
_EPHEMERAL_PORTS = 32768
_PORTS_SHOWN = 3


def _require_port(port: object) -> None:
    if not isinstance(port, int) or isinstance(port, bool) or not 0 < port < 65536:
        raise InputError(f"a port is a whole number from 1 to 65535, not {port!r}.")


class Ports:
    """`on_granted` takes each connection that is not for a published port."""

    def __init__(self, on_granted: OnConnection, outbox: Outbox) -> None:
        self._on_granted = on_granted
        self._outbox = outbox
        self._publisher: Publisher | None = None
        self._sandbox: RunningSandbox | None = None
        self._policy_name = ""
        self._services: Collection[int] = ()
        self._from_policy: set[int] = set()
        self._told_of_servers: set[int] = set()
        self._told_of_services: set[int] = set()

    @property
    def published(self) -> dict[int, int]:
        return self._publisher.ports if self._publisher else {}

    def _started(self) -> "Publisher":
        """Imported on first use, like the rest of the proxy."""
        if self._publisher is None:
            from executor.proxy.publishing import Publisher

            self._publisher = Publisher()
            self.attach(self._sandbox)
        return self._publisher

    def follow(self, policy: Policy) -> None:
        """Publish what this policy lists, and no longer what only the last one did."""
        self._policy_name, self._services = policy.name, policy.profiles.service_ports.values()
        for port in self._from_policy - set(policy.sandbox.publish):
            self.unpublish(port)
        for port in policy.sandbox.publish:
            if port not in self.published:
                outer = self.publish(port)
                self._from_policy.add(port)
                if outer != port:
                    self._outbox.notices.append(
                        f"The host's port {port} cannot be had, so the sandbox's is published at localhost:{outer}."
                    )

    def publish(self, port: int) -> int:
        _require_port(port)
        if port in self._services:
            raise InputError(f"port {port} is a service of the host's, so the sandbox cannot serve on it.")
        outer = self._started().publish(port)
        self._from_policy.discard(port)
        self.attach(self._sandbox)
        return outer

    def unpublish(self, port: int) -> None:
        _require_port(port)
        if port not in self.published:
            listed = ", ".join(map(str, self.published)) or "none"
            raise InputError(f"port {port} of the sandbox is not published. These are: {listed}.")
        self._started().unpublish(port)
        self._from_policy.discard(port)

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()

    def attach(self, sandbox: RunningSandbox | None) -> None:
        """Call when a sandbox has started, and with None before it stops."""
        self._sandbox = sandbox
        published = self.published
        if self._publisher and sandbox is None:
            self._publisher.attach(None)
        elif self._publisher and sandbox and (published or sandbox.takes_grants):
            self._publisher.attach(sandbox.carry_connections(self.on_connection).dial)
            if sandbox.instance.pid and any(port < _LOW_PORTS for port in published):
                allow_low_ports(sandbox.instance.pid)

    def on_connection(self, label: bytes, connection: socket.socket) -> None:
        name, _, key = label.partition(b" ")
        if name == PUBLISHED and self._publisher:
            self._publisher.on_connection(key, connection)
        else:
            self._on_granted(label, connection)

    def await_connections(self) -> None:
        """Return once every connection that the guest has passed out so far has arrived."""
        self._started().round_trip()

    def checks(self) -> list[Check]:
        return [self._started().check()] if self.published else []

    def notices(
        self, plan: Plan, execution: Execution, jobs: list[Job], context: Callable[[], ShellContext]
    ) -> list[str]:
        """Each port is told of once. After a command that went well and left nothing running, it costs nothing."""
        sandbox = self._sandbox
        failed = bool(execution.status or execution.err.size) or execution.ending is not Ending.EXITED
        if sandbox is None or not (failed or sandbox.busy):
            return []
        refusals, servers = 0, []
        with suppress(SandboxLost, ValueError):
            refusals, *servers = map(int, sandbox.link.request(b"servers"))
        unpublished = set(servers) - self.published.keys() - self._told_of_servers
        was_refused = failed and refusals
        if not (unpublished or was_refused):
            return []
        mentioned = ports_mentioned(plan.classification, execution, jobs, context())
        return [
            *self._about_servers(
                {port for port in unpublished if port < _EPHEMERAL_PORTS or port in mentioned}
            ),
            *(self._about_services(mentioned - set(servers)) if was_refused else ()),
        ]

    def _about_servers(self, ports: set[int]) -> list[str]:
        self._told_of_servers |= ports
        return [
            f"Port {port} has a server in the sandbox, which the user's browser cannot reach until the port is "
            f"published (`[sandbox] publish = [{port}]`). {allow_line(str(port), self._policy_name, '--publish')}"
            for port in sorted(ports)[:_PORTS_SHOWN]
        ]

    def _about_services(self, mentioned: set[int]) -> list[str]:
        from executor.proxy.control_ports import controller_at

        untold = mentioned - self._told_of_services - {*self._services, *self.published.values()}
        ports = [port for port in sorted(in_use(untold) if untold else ()) if not controller_at(port)]
        self._told_of_services.update(ports[:_PORTS_SHOWN])
        return [
            f"A connection was refused. The host has a server on port {port}, but the sandbox has a loopback of "
            f"its own, until the port is a service (`[[profiles.networked.services]] port = {port}`). "
            f"{allow_line(str(port), self._policy_name, '--service')}"
            for port in ports[:_PORTS_SHOWN]
        ]
