"""The proxy and its grants. Each connection has a thread of its own."""

import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial

from executor.model.network import READ, RESOLVER, Listener, Origin, Request
from executor.proxy import addresses
from executor.proxy.access import AccessControl
from executor.proxy.authority import CertificateAuthority
from executor.proxy.connection import ClientConnection, GrantContext, respond
from executor.proxy.credentials import CredentialStore
from executor.proxy.dialing import Dialer
from executor.proxy.direct import answer_lookup, connect_to_service
from executor.proxy.dns import AddressBook
from executor.proxy.environment import GrantEnvironment
from executor.proxy.links import IndexLinks
from executor.proxy.messages import BodySpool
from executor.proxy.peers import Peer, PeerGroup, connection_limit
from executor.proxy.permits import PermitStore
from executor.proxy.request_log import RequestLog
from executor.proxy.routes import GrantScope
from executor.util.ports import LOOPBACK

# How long what a command sent last has to reach a service, once the command has ended.
_LINGER_SECONDS = 1


class ProxyServer:
    """What a sandbox's grants share. `host_names` gives each tcp:// host its address on the sandbox's loopback."""

    def __init__(
        self,
        roots: tuple[str, ...],
        permits: PermitStore,
        credentials: CredentialStore,
        host_names: dict[str, str],
    ) -> None:
        self.roots = roots
        self.permits = permits
        self.credentials = credentials
        self.host_names = host_names
        self.addresses = AddressBook(host_names)
        self.authority = CertificateAuthority()
        self.dialer = Dialer()
        self.spool = BodySpool()
        self.limit = connection_limit()
        self.free_connections = threading.Semaphore(self.limit)
        self.grants: set[ProxyGrant] = set()

    def close(self) -> None:
        for grant in list(self.grants):
            grant.close()


class ProxyGrant:
    """One command's access to the network. It implements `Grant`."""

    def __init__(self, server: ProxyServer, scope: GrantScope) -> None:
        self._server = server
        self._peers = peers = PeerGroup()
        self._service_peers = PeerGroup()
        self.services = tuple(sorted(scope.services))
        self._log = RequestLog(server.credentials)
        self._access = AccessControl(
            scope,
            server.permits,
            server.credentials,
            IndexLinks(server.dialer, peers, self._log),
            server.roots,
        )
        self._context = GrantContext(
            self._access, self._log, peers, server.authority, server.dialer, server.spool
        )
        self._environment = GrantEnvironment(server.authority.certificate, scope.reachable, scope.own_indexes)
        self._direct: dict[Listener, Origin] = {}
        for _, host, port in (route.origin for route in scope.reachable):
            # Programs do not ask a proxy for these.
            if host in server.host_names or (addresses.is_loopback(host) and ":" not in host):
                address = server.host_names.get(host, "127.0.0.1" if host == "localhost" else host)
                self._direct[address, port] = Origin("tcp", host, port)
        self._to_services = [(address, port) for port in self.services for address in LOOPBACK]
        server.grants.add(self)

    @property
    def files(self) -> dict[str, bytes]:
        return self._environment.files

    @property
    def listeners(self) -> tuple[Listener, ...]:
        return (*self._direct, *self._to_services)

    def variables(self, port: int, shell: Mapping[str, str]) -> dict[str, str]:
        return self._environment.variables(port, shell)

    def _handler(self, listener: Listener | None) -> Callable[[Peer], None] | None:
        if listener is None:
            return partial(self._proxy, None)
        if listener == RESOLVER:
            return partial(answer_lookup, self._access, self._log, self._server.addresses)
        if listener in self._to_services:
            return partial(connect_to_service, listener[1], self._log, self._service_peers)
        if listener in self._direct:
            return partial(self._proxy, self._direct[listener])
        if name := self._server.addresses.name_at(listener):
            return partial(self._proxy, Origin("tcp", name, listener[1]))
        return None

    def _proxy(self, direct: Origin | None, peer: Peer) -> None:
        ClientConnection(peer, self._context).run(direct)

    def serve(self, client: socket.socket, listener: Listener | None = None) -> None:
        if (handle := self._handler(listener)) is None:
            client.close()
            return
        try:
            peer = Peer(client, self._service_peers if listener in self._to_services else self._peers)
        except OSError:
            return
        if not self._server.free_connections.acquire(blocking=False):
            self._refuse_connection(peer)
            return
        try:
            threading.Thread(
                target=self._serve_connection, args=(peer, handle), name="executor-proxy", daemon=True
            ).start()
        except RuntimeError:
            self._server.free_connections.release()
            self._refuse_connection(peer)

    def _refuse_connection(self, peer: Peer) -> None:
        reason = f"the proxy serves {self._server.limit} connections at once"
        self._log.add(Request("?", "", READ, False, 503, reason))
        with closing(peer), suppress(OSError):
            peer.socket.setblocking(False)
            respond(peer, 503, f"executor refused this connection: {reason}.\n".encode())

    def _serve_connection(self, peer: Peer, handle: Callable[[Peer], None]) -> None:
        try:
            with closing(peer), suppress(OSError):
                peer.socket.setblocking(True)
                handle(peer)
        finally:
            self._server.free_connections.release()

    def take_requests(self) -> tuple[Request, ...]:
        return self._log.take()

    def close(self) -> None:
        self._peers.end()
        self._service_peers.await_end(_LINGER_SECONDS)
        self._service_peers.end()
        self._access.end()
        self._server.grants.discard(self)
