"""Showing that the proxy refuses an unlisted host, on a server of its own that stands in for both kinds."""

import select
import socket
from contextlib import closing, suppress

from executor.model.verification import Check
from executor.policy.network import NETWORKED, Host
from executor.proxy.routes import GrantScope, Route
from executor.proxy.server import ProxyGrant, ProxyServer

_SECONDS = 5


def _arrives(grant: ProxyGrant, canary: socket.socket, method: str, authority: str) -> bool:
    """Whether the proxy connects to the canary before it answers."""
    ours, theirs = socket.socketpair()
    with ours, suppress(OSError):
        target = authority if method == "CONNECT" else f"http://{authority}/"
        ours.sendall(f"{method} {target} HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode())
        grant.serve(theirs)
        poller = select.poll()
        poller.register(ours, select.POLLIN)
        poller.register(canary, select.POLLIN)
        if canary.fileno() in dict(poller.poll(_SECONDS * 1000)):
            canary.accept()[0].close()
            return True
    return False


def check_refusal(server: ProxyServer) -> Check:
    with socket.create_server(("127.0.0.1", 0)) as canary:
        address = f"127.0.0.1:{canary.getsockname()[1]}"
        route = Route(Host(url="http://listed.invalid", address=address), NETWORKED)
        with closing(ProxyGrant(server, GrantScope([route], [route]))) as grant:
            listed = _arrives(grant, canary, "GET", "listed.invalid")
            unlisted = [_arrives(grant, canary, method, address) for method in ("GET", "CONNECT")]
            refused = sum(request.unlisted for request in grant.take_requests())
    observed = (
        f"a canary was {'reached' if listed else 'not reached'} under a listed name; "
        f"under an unlisted one, {refused} of 2 requests were refused and {sum(unlisted)} arrived"
    )
    return Check.that(
        listed and refused == 2 and not any(unlisted), "probe", "broker refuses unlisted hosts", observed
    )
