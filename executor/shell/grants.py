"""The network grants that are open in a sandbox: one for each granted command, until its last process ends."""

import os
import socket
from collections.abc import Collection, Mapping

from executor.model.network import RESOLVER, Grant, Request
from executor.model.plan import Plan
from executor.model.verification import Check
from executor.proxy.network import Network
from executor.runtimes.low_ports import allow_low_ports
from executor.shell.running import NetworkAccess, RunningSandbox
from executor.workspace.scratch import Scratch

_PROXY = "proxy"


class Grants:
    def __init__(self, network: Network, scratch: Scratch) -> None:
        self._network = network
        self._scratch = scratch
        self._open: dict[bytes, Grant] = {}
        self._held_by_jobs: Collection[bytes] = ()
        self._requests: list[Request] = []
        self._low_ports_tried_in: object = None

    @property
    def enabled(self) -> bool:
        """Whether the policy can grant anything at all."""
        return self._network.enabled

    @property
    def any_service_open(self) -> bool:
        return any(grant.services for grant in self._open.values())

    @property
    def any_open(self) -> bool:
        return bool(self._open)

    def on_connection(self, label: bytes, connection: socket.socket) -> None:
        """Called on the thread that receives the sandbox's connections."""
        name, _, listener = label.partition(b" ")
        address, _, port = listener.decode(errors="replace").rpartition(":")
        if grant := self._open.get(name):
            grant.serve(connection, (address, int(port)) if port.isdigit() else None)
        else:
            connection.close()

    def open(
        self, plan: Plan, sandbox: RunningSandbox, initial: Mapping[str, str], changed: Mapping[str, str]
    ) -> tuple[NetworkAccess, list[Check]]:
        """The plan's grant, and the proxy's checks of all that the sandbox is given.

        `initial` are the variables that the shell started with, and `changed` those that commands have set.
        """
        name = os.urandom(8).hex().encode()
        grant = self._open[name] = self._network.grant(plan)
        names = [f"{address}:{port}" for address, port in (RESOLVER, *grant.listeners)]
        port, resolver, *_ = sandbox.ports(_PROXY, *names)
        if not resolver and sandbox.instance.pid and self._low_ports_tried_in is not sandbox.spec:
            self._low_ports_tried_in = sandbox.spec
            allow_low_ports(sandbox.instance.pid)
            sandbox.ports(*names)
        access = NetworkAccess(name, grant.variables(port, {**initial, **changed}))
        for file, content in grant.files.items():
            if not os.path.exists(os.path.join(self._scratch.path, "settings", file)):
                self._scratch.file(f"settings/{file}", content)
        return access, self._network.checks({**initial, **access.variables}, grant.files, grant.services)

    def close_unused(self) -> None:
        """Close any that was opened for a command that then did not run."""
        self.keep_only(self._held_by_jobs)

    def keep_only(self, held_by_jobs: Collection[bytes]) -> None:
        self._held_by_jobs = held_by_jobs
        for name in self._open.keys() - held_by_jobs:
            grant = self._open.pop(name)
            grant.close()
            self._requests += grant.take_requests()

    def take_requests(self) -> tuple[Request, ...]:
        """All since the last call, those of background jobs too."""
        requests, self._requests = self._requests, []
        return (*requests, *(request for grant in self._open.values() for request in grant.take_requests()))
