"""The network grants that are open in a sandbox: one for each granted command, until its last process ends."""

import os
import socket
from collections.abc import Collection
from dataclasses import replace

from executor.model.network import Grant, Request
from executor.model.plan import Plan
from executor.model.verification import Verification
from executor.proxy.network import Network
from executor.shell.running import Enclosure
from executor.workspace.scratch import Scratch

_PROXY = "proxy"


class Grants:
    def __init__(self, network: Network, scratch: Scratch) -> None:
        self._network = network
        self._scratch = scratch
        self._open: dict[bytes, Grant] = {}
        self._requests: list[Request] = []
        # For the command about to run: its grant's name, and its variables.
        self.next: tuple[bytes, dict[str, str]] = (b"", {})

    def __bool__(self) -> bool:
        return bool(self._open)

    def arrive(self, label: bytes, connection: socket.socket) -> None:
        """Called on the passage's thread."""
        name, _, door = label.partition(b" ")
        address, _, port = door.decode(errors="replace").rpartition(":")
        if grant := self._open.get(name):
            grant.serve(connection, (address, int(port)) if port.isdigit() else None)
        else:
            connection.close()

    def prepare(
        self, plan: Plan, enclosure: Enclosure, variables: dict[str, str], verified: Verification
    ) -> Verification:
        """Open the plan's grant, and add the broker's checks to the sandbox's."""
        name = os.urandom(8).hex().encode()
        grant = self._open[name] = self._network.grant(plan)
        self.next = (name, {})
        port, *_ = enclosure.ports(_PROXY, *(f"{address}:{port}" for address, port in grant.listeners))
        self.next = (name, grant.variables(port))
        for file, content in grant.files.items():
            if not os.path.exists(os.path.join(self._scratch.path, "settings", file)):
                self._scratch.file(f"settings/{file}", content)
        checks = self._network.checks({**variables, **self.next[1]}, grant.files)
        return replace(verified, checks=(*verified.checks, *checks))

    def drop_unused(self) -> None:
        """Close a grant that was prepared for a command that then did not run."""
        if self.next[0]:
            self.keep_only(self._open.keys() - {self.next[0]})

    def keep_only(self, held: Collection[bytes]) -> None:
        self.next = (b"", {})
        for name in self._open.keys() - held:
            grant = self._open.pop(name)
            grant.close()
            self._requests += grant.take_requests()

    def take_requests(self) -> tuple[Request, ...]:
        """All since the last call, those of background jobs too."""
        requests, self._requests = self._requests, []
        return (*requests, *(request for grant in self._open.values() for request in grant.take_requests()))
