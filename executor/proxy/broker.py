"""The broker and its grants. Each connection has a thread of its own."""

import resource
import socket
import threading
from contextlib import closing, suppress

from executor.model.network import READ, Listener, Origin, Request
from executor.proxy import addresses
from executor.proxy.access import Access
from executor.proxy.authority import Authority
from executor.proxy.conversation import Conversation, Facilities, answer
from executor.proxy.credentials import Vault
from executor.proxy.dialing import Dialer
from executor.proxy.environment import Environment
from executor.proxy.indexes import Index
from executor.proxy.links import Links
from executor.proxy.messages import Spool
from executor.proxy.peers import Peer, Peers
from executor.proxy.permits import Permits
from executor.proxy.records import Records
from executor.proxy.routes import Route, Terms

MAX_CONNECTIONS = 400
_SPARE_DESCRIPTORS = 128


def _connection_limit() -> int:
    """Each takes two descriptors, and the journal must never find none left."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        MAX_CONNECTIONS
        if descriptors < 0
        else max(8, min(MAX_CONNECTIONS, (descriptors - _SPARE_DESCRIPTORS) // 2))
    )


class Broker:
    """`host_names` gives each tcp:// host its address on the sandbox's loopback."""

    def __init__(
        self, roots: tuple[str, ...], permits: Permits, vault: Vault, host_names: dict[str, str]
    ) -> None:
        self.roots = roots
        self.permits = permits
        self.vault = vault
        self.host_names = host_names
        self.authority = Authority()
        self.dialer = Dialer()
        self.spool = Spool()
        self.limit = _connection_limit()
        self.places = threading.Semaphore(self.limit)
        self.grants: set[BrokerGrant] = set()

    def close(self) -> None:
        for grant in list(self.grants):
            grant.close()


class BrokerGrant:
    """`own` are those of the user's own indexes that the terms reach."""

    def __init__(self, broker: Broker, terms: Terms, own: list[tuple[Index, Route]]) -> None:
        self._broker = broker
        self._peers = peers = Peers()
        self._records = Records(broker.vault)
        self._access = Access(
            terms, broker.permits, broker.vault, Links(broker.dialer, peers, self._records), broker.roots
        )
        self._facilities = Facilities(
            self._access, self._records, peers, broker.authority, broker.dialer, broker.spool
        )
        self._environment = Environment(broker.authority.certificate, terms.reachable, own)
        self._direct: dict[Listener, Origin] = {}
        for _, host, port in (route.origin for route in terms.reachable):
            # Programs do not ask a proxy for these.
            if host in broker.host_names or (addresses.is_loopback(host) and ":" not in host):
                address = broker.host_names.get(host, "127.0.0.1" if host == "localhost" else host)
                self._direct[address, port] = Origin("tcp", host, port)
        broker.grants.add(self)

    @property
    def files(self) -> dict[str, bytes]:
        return self._environment.files

    @property
    def listeners(self) -> tuple[Listener, ...]:
        return tuple(self._direct)

    def variables(self, port: int) -> dict[str, str]:
        return self._environment.variables(port)

    def serve(self, client: socket.socket, listener: Listener | None = None) -> None:
        if listener is not None and listener not in self._direct:
            client.close()
            return
        try:
            peer = Peer(client, self._peers)
        except OSError:
            return
        if not self._broker.places.acquire(blocking=False):
            self._turn_away(peer)
            return
        direct = self._direct[listener] if listener else None
        try:
            threading.Thread(
                target=self._converse, args=(peer, direct), name="executor-broker", daemon=True
            ).start()
        except RuntimeError:
            self._broker.places.release()
            self._turn_away(peer)

    def _turn_away(self, peer: Peer) -> None:
        reason = f"the broker serves {self._broker.limit} connections at once"
        self._records.add(Request("?", "", READ, False, 503, reason))
        with closing(peer), suppress(OSError):
            peer.socket.setblocking(False)
            answer(peer, 503, f"executor refused this connection: {reason}.\n".encode())

    def _converse(self, peer: Peer, direct: Origin | None) -> None:
        try:
            peer.socket.setblocking(True)
            Conversation(peer, self._facilities).run(direct)
        finally:
            self._broker.places.release()

    def take_requests(self) -> tuple[Request, ...]:
        return self._records.take()

    def close(self) -> None:
        self._peers.end()
        self._access.end()
        self._broker.grants.discard(self)
