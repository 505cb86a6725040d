"""Connections that do not speak to the proxy as one: name lookups, and the host's services."""

import socket
from contextlib import closing, suppress

from executor.guest.protocol import frame
from executor.model.network import READ, TUNNEL, Request
from executor.model.verification import Check
from executor.policy.network import Service
from executor.proxy.access import AccessControl
from executor.proxy.control_ports import controller_at
from executor.proxy.dns import AddressBook, parse_query
from executor.proxy.peers import Peer, PeerGroup, relay
from executor.proxy.refusal import RequestRefused
from executor.proxy.request_log import RequestLog
from executor.util.ports import LOOPBACK

LOOKUP = "LOOKUP"

_CONNECT_SECONDS = 20
# Names that tests look up in order to fail, and those of addresses.
_NEVER_HOSTS = (".invalid", ".arpa", ".localhost")


def answer_lookup(access: AccessControl, log: RequestLog, addresses: AddressBook, client: Peer) -> None:
    """Sends the guest the answer, and the ports to open at its address."""
    query = parse_query(client.receive())
    if query is None:
        return
    address, ports = None, set()
    try:
        ports = access.ports_of(query.name)
        address = addresses.address_of(query.name)
    except RequestRefused as refusal:
        if query.wants_ipv4 and "." in query.name and not query.name.endswith(_NEVER_HOSTS):
            url = f"https://{query.name}"
            log.add(
                Request(LOOKUP, url, READ, False, refusal.status, refusal.reason, unlisted=refusal.unlisted)
            )
    listeners = [f"{address}:{port}".encode() for port in ports if address]
    client.socket.sendall(frame(query.answer(address), *listeners))


def check_service(port: int) -> Check:
    controller = controller_at(port)
    observed = f"port {port} of the host's loopback is {controller or 'open to this action'}"
    return Check.that(not controller, "configuration", f"service {port}", observed)


def _connect(port: int) -> socket.socket:
    if controller := controller_at(port):
        raise RequestRefused(f"this port is {controller}, which is never a service")
    for address in LOOPBACK:
        with suppress(OSError):
            return socket.create_connection((address, port), _CONNECT_SECONDS)
    raise RequestRefused("nothing answers at this port of the host. Ask the user to start the service", 502)


def connect_to_service(port: int, log: RequestLog, peers: PeerGroup, client: Peer) -> None:
    url = Service(port=port).url
    try:
        connection = _connect(port)
    except RequestRefused as refusal:
        log.add(Request("CONNECT", url, TUNNEL, False, refusal.status, refusal.reason))
        return
    with closing(Peer(connection, peers)) as server:
        # The grant is for any number of connections, so a full log refuses none.
        with suppress(RequestRefused):
            log.check_room()
            log.add(Request("CONNECT", url, TUNNEL, True))
        relay(client, server)
