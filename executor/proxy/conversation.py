"""One client's connection, from its first byte to its last.

Invariant: upstream is dialled only with a clearance for the very request in hand, and a write is sent once,
on a connection of its own. A request is never kept waiting for a person: clients retry, and would deliver twice.
"""

import select
import socket
import ssl
import zlib
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus
from typing import NamedTuple

import h11

from executor.model.network import READ, TUNNEL, WEBSOCKET, Origin, Request, split_url
from executor.proxy import git_wire
from executor.proxy.access import NO_CREDENTIAL, NOT_LISTED, Access, Clearance
from executor.proxy.authority import Authority
from executor.proxy.dialing import Dialer, Upstream
from executor.proxy.forwarding import outgoing, return_response, send_request
from executor.proxy.intent import Intent
from executor.proxy.messages import (
    Body,
    ClientRequest,
    Response,
    Spool,
    head_bytes,
    read_request,
    read_response,
)
from executor.proxy.peers import Peer, Peers, join
from executor.proxy.records import Records
from executor.proxy.refusal import Refusal
from executor.proxy.routes import Route

_TLS_HANDSHAKE = b"\x16"
_BROKEN = (OSError, h11.ProtocolError, zlib.error)
_NO_BODY = Body()


class Facilities(NamedTuple):
    access: Access
    records: Records
    peers: Peers
    authority: Authority
    dialer: Dialer
    spool: Spool


def answer(
    client: Peer, status: int, body: bytes, media_type: bytes = b"text/plain", last: bool = True
) -> None:
    headers = [(b"Content-Type", media_type), (b"Content-Length", b"%d" % len(body))]
    first_line = b"HTTP/1.1 %d %s" % (status, HTTPStatus(status).phrase.encode())
    client.socket.sendall(head_bytes(first_line, headers + [(b"Connection", b"close")] * last) + body)


class Conversation:
    def __init__(self, client: Peer, facilities: Facilities) -> None:
        self._client = client
        self._access, self._records, self._peers, self._authority, self._dialer, self._spool = facilities
        # Where the connection leads, once a CONNECT or a listener has settled that.
        self._origin: Origin | None = None
        self._kept: tuple[Route, Origin, Upstream] | None = None

    def run(self, direct: Origin | None) -> None:
        """`direct` is set for a client that believes itself connected to that host."""
        try:
            if direct and not self._enter(direct, is_connect=False):
                return
            while (request := self._next_request()) and self._handle(request):
                pass
        except _BROKEN:
            pass
        except Exception as error:
            self._note(
                "?",
                str(self._origin or ""),
                READ,
                Refusal(f"the broker failed ({type(error).__name__})", 500),
            )
            raise
        finally:
            self._drop_upstream()
            self._client.close()

    def _next_request(self) -> ClientRequest | None:
        try:
            return read_request(self._client)
        except h11.RemoteProtocolError:
            refusal = Refusal(
                "this is not HTTP/1.1. Any other protocol needs a tcp:// entry in the policy", 400
            )
            self._refuse("?", str(self._origin or ""), TUNNEL, refusal)
            return None

    def _note(self, method: str, url: str, operation: str, refusal: Refusal) -> None:
        details = (refusal.status, refusal.reason, False, refusal.permit, refusal.unlisted)
        self._records.add(Request(method, url, operation, False, *details))

    def _refuse(self, method: str, url: str, operation: str, refusal: Refusal) -> None:
        self._note(method, url, operation, refusal)
        self._explain(method, refusal)

    def _explain(self, method: str, refusal: Refusal) -> None:
        message = b"" if method == "HEAD" else f"executor refused this request: {refusal.reason}.\n".encode()
        answer(self._client, refusal.status, message)

    def _handle(self, request: ClientRequest) -> bool:
        """Whether the connection goes on."""
        if request.method != "CONNECT":
            return self._exchange(request) and not request.is_last
        place = split_url(f"tcp://{request.target}")
        if place is None or self._origin or request.has_body or place[1] != "/" or "*" in request.target:
            self._refuse(
                "CONNECT", request.target, TUNNEL, Refusal("CONNECT takes a host and a port, once", 400)
            )
            return False
        return self._enter(place[0], is_connect=True)

    def _enter(self, place: Origin, is_connect: bool) -> bool:
        client, opened = self._client, b"HTTP/1.1 200 Connected\r\n\r\n" * is_connect
        route = None
        try:
            self._records.check_room()
            if route := self._access.tunnel(place.host, place.port):
                clearance = self._access.clear_tunnel(route)
                number = self._records.add(Request("CONNECT", str(place), TUNNEL, True))
                upstream = self._dial(route, place, clearance, number)
                with closing(upstream.peer):
                    client.socket.sendall(opened)
                    join(client, upstream.peer)
                return False
        except Refusal as refusal:
            guess = place if route else place._replace(scheme="http" if place.port == 80 else "https")
            self._note("CONNECT", str(guess), TUNNEL if route else READ, refusal)
            if is_connect:
                self._explain("CONNECT", refusal)
            return False
        client.socket.sendall(opened)
        first = client.unread[:1] or client.socket.recv(1, socket.MSG_PEEK)
        if not first:
            if not any(self._access.reaches(place._replace(scheme=scheme)) for scheme in ("http", "https")):
                self._note("CONNECT", str(place), TUNNEL, Refusal(NOT_LISTED, unlisted=True))
            return False
        is_tls = first == _TLS_HANDSHAKE and not client.unread
        self._origin = place._replace(scheme="https" if is_tls else "http")
        if is_tls:
            try:
                client.secure(self._authority.context_for(place.host))
            except (ssl.SSLError, ValueError) as error:
                why = f"the program did not complete TLS with the broker ({getattr(error, 'reason', error)})"
                self._note(
                    "CONNECT", str(self._origin), READ, Refusal(f"{why}. It must trust $SSL_CERT_FILE", 400)
                )
                return False
        return True

    def _locate(self, request: ClientRequest) -> Origin:
        """Leaves the request's target as a path."""
        origin = self._origin
        if not request.target.startswith("/") or "#" in request.target:
            place = split_url(request.target)
            if (
                place is None
                or place[0].scheme == "tcp"
                or "*" in place[0].host
                or origin not in (None, place[0])
            ):
                raise Refusal("the request's target is not a plain URL of the host that was asked for", 400)
            origin, request.target = place
        if origin is None:
            raise Refusal("this port is a proxy, and takes whole URLs", 400)
        named = request.fields.get("host", origin.authority)
        if named != origin.authority and split_url(f"{origin.scheme}://{named}") != (origin, "/"):
            raise Refusal(f"the Host header names another host than {origin.authority}", 421)
        if request.is_chunked and ("content-length" in request.fields or request.is_old):
            raise Refusal("the request gives its length in two ways", 400)
        return origin

    def _exchange(self, request: ClientRequest) -> bool:
        url = f"{self._origin or ''}{request.target}" if request.target.startswith("/") else request.target
        operation = READ if request.method in ("GET", "HEAD", "OPTIONS") else request.method
        is_waiting = "100-continue" in request.fields.get("expect", "").lower()
        try:
            self._records.check_room()
            origin = self._locate(request)
            route = self._access.route(origin, request)
        except Refusal as refusal:
            self._note(request.method, url, operation, refusal)
            # A client that is cut off while it sends never reads the reason.
            if request.has_body and not is_waiting and refusal.status != 400:
                for _ in request.content():
                    pass
            self._explain(request.method, refusal)
            return False
        if not request.has_body:
            return self._inspect(route, origin, request, _NO_BODY)
        if is_waiting:
            self._client.socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        with ExitStack() as stack:
            try:
                body = stack.enter_context(self._spool.holding(request))
            except Refusal as refusal:
                self._refuse(request.method, url, operation, refusal)
                return False
            except _BROKEN as error:
                self._refuse(
                    request.method, url, operation, Refusal(f"its body could not be held: {error}", 400)
                )
                return False
            return self._inspect(route, origin, request, body)

    def _inspect(self, route: Route, origin: Origin, request: ClientRequest, body: Body) -> bool:
        url, intent = f"{origin}{request.target}", None
        try:
            intent = self._access.intent(route, origin, request, body)
            return self._forward(route, origin, request, body, intent)
        except Refusal as refusal:
            self._note(request.method, url, intent.operation if intent else request.method, refusal)
            if intent and intent.push and (report := git_wire.rejection(intent.push, refusal.reason)):
                answer(self._client, 200, report, b"application/x-git-receive-pack-result")
            else:
                self._explain(request.method, refusal)
            return False

    def _dial(self, route: Route, origin: Origin, clearance: Clearance, record: int) -> Upstream:
        """On failure nothing was sent, so the approval stands, and the record gives way to the refusal's."""
        try:
            return self._dialer.dial(route, origin, self._peers)
        except Refusal:
            self._access.give_back(clearance)
            self._records.withdraw(record)
            raise

    def _drop_upstream(self) -> None:
        if self._kept:
            self._kept[2].peer.close()
            self._kept = None

    def _reusable(self, route: Route, origin: Origin) -> Upstream | None:
        if self._kept is None or self._kept[1] != origin or self._kept[0].host != route.host:
            return None
        upstream, poller = self._kept[2], select.poll()
        poller.register(upstream.peer.socket, select.POLLIN)
        return None if upstream.peer.unread or poller.poll(0) else upstream

    def _forward(
        self, route: Route, origin: Origin, request: ClientRequest, body: Body, intent: Intent
    ) -> bool:
        """Raises Refusal only while nothing has been sent or recorded."""
        url = f"{origin}{request.target}"
        clearance = self._access.clear(route, url, intent)
        secret = clearance.secret
        headers = outgoing(route, origin, request, body, intent, secret)
        target = intent.aws.target if intent.aws and secret else request.target

        def ask(upstream: Upstream) -> Response:
            self._kept = (route, origin, upstream)
            send_request(upstream, request.method, origin, target, headers, body)
            return read_response(upstream.peer, intent.operation == WEBSOCKET)

        kept = None if intent.write else self._reusable(route, origin)
        if kept is None:
            self._drop_upstream()
        number = self._records.add(
            Request(request.method, url, intent.operation, True, credential=bool(secret))
        )
        upstream = kept or self._dial(route, origin, clearance, number)
        response = None
        try:
            if kept:
                # The server may have just closed it. A read can be sent again.
                with suppress(ConnectionError, ssl.SSLError):
                    response = ask(upstream)
                if response is None:
                    self._drop_upstream()
                    upstream = self._dialer.dial(route, origin, self._peers)
            response = response or ask(upstream)
            was_withheld = route.host.credential and not secret and response.status in (401, 403, 404)
            self._records.amend(number, response.status, NO_CREDENTIAL if was_withheld else "")
            self._access.learn(route, url, intent, response.status, response.fields)
            return_response(self._client, request, response, secret, is_signed=bool(intent.aws))
        except Refusal as refusal:
            return self._fail(number, request, refusal.reason)
        except _BROKEN as error:
            if response:
                raise
            # h11's own message would quote what the server sent.
            why = "its answer was not HTTP" if isinstance(error, h11.ProtocolError) else str(error)
            doubt = ". The write may or may not have happened" * bool(intent.write)
            return self._fail(number, request, f"{origin.authority} did not answer: {why}{doubt}")
        if response.status == 101:
            join(self._client, upstream.peer)
            return False
        if response.is_last or (response.length is None and not response.is_chunked):
            self._drop_upstream()
        return True

    def _fail(self, number: int, request: ClientRequest, reason: str) -> bool:
        self._records.amend(number, 502, reason)
        answer(self._client, 502, b"" if request.method == "HEAD" else f"executor: {reason}.\n".encode())
        return False
