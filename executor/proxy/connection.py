"""One client's connection, from its first byte to its last.

Invariant: upstream is dialled only once the very request in hand is authorized, and a write is sent once,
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
from executor.proxy.access import NO_CREDENTIAL, NOT_LISTED, AccessControl, Authorization
from executor.proxy.authority import CertificateAuthority
from executor.proxy.dialing import Dialer, Upstream
from executor.proxy.forwarding import outgoing, return_response, send_request
from executor.proxy.intent import RequestIntent
from executor.proxy.messages import (
    Body,
    BodySpool,
    ClientRequest,
    Response,
    head_bytes,
    read_request,
    read_response,
)
from executor.proxy.peers import Peer, PeerGroup, relay
from executor.proxy.refusal import RequestRefused
from executor.proxy.request_log import RequestLog
from executor.proxy.routes import Route

_TLS_HANDSHAKE = b"\x16"
_CONNECTION_ERRORS = (OSError, h11.ProtocolError, zlib.error)
_NO_BODY = Body()


class GrantContext(NamedTuple):
    """What the connections of one grant share."""

    access: AccessControl
    log: RequestLog
    peers: PeerGroup
    authority: CertificateAuthority
    dialer: Dialer
    spool: BodySpool


class _KeptUpstream(NamedTuple):
    """A connection to a server, which the client's next read may use again."""

    route: Route
    origin: Origin
    upstream: Upstream


def respond(client: Peer, status: int, body: bytes, media_type: bytes = b"text/plain") -> None:
    """An answer of the proxy's own, which ends the connection."""
    headers = [
        (b"Content-Type", media_type),
        (b"Content-Length", b"%d" % len(body)),
        (b"Connection", b"close"),
    ]
    first_line = b"HTTP/1.1 %d %s" % (status, HTTPStatus(status).phrase.encode())
    client.socket.sendall(head_bytes(first_line, headers) + body)


class ClientConnection:
    def __init__(self, client: Peer, context: GrantContext) -> None:
        self._client = client
        self._access, self._log, self._peers, self._authority, self._dialer, self._spool = context
        # Where the connection leads, once a CONNECT or a listener has settled that.
        self._origin: Origin | None = None
        self._kept: _KeptUpstream | None = None

    def run(self, direct: Origin | None) -> None:
        """`direct` is set for a client that believes itself connected to that host."""
        try:
            if direct and not self._connect(direct, is_connect=False):
                return
            while (request := self._next_request()) and self._handle(request):
                pass
        except _CONNECTION_ERRORS:
            pass
        except Exception as error:
            self._record_refusal(
                "?",
                str(self._origin or ""),
                READ,
                RequestRefused(f"the proxy failed ({type(error).__name__})", 500),
            )
            raise
        finally:
            self._drop_upstream()
            self._client.close()

    def _next_request(self) -> ClientRequest | None:
        try:
            return read_request(self._client)
        except h11.RemoteProtocolError:
            refusal = RequestRefused(
                "this is not HTTP/1.1. Any other protocol needs a tcp:// entry in the policy", 400
            )
            self._refuse("?", str(self._origin or ""), TUNNEL, refusal)
            return None

    def _record_refusal(self, method: str, url: str, operation: str, refusal: RequestRefused) -> None:
        self._log.add(
            Request(
                method,
                url,
                operation,
                allowed=False,
                status=refusal.status,
                reason=refusal.reason,
                permit=refusal.permit,
                unlisted=refusal.unlisted,
            )
        )

    def _refuse(self, method: str, url: str, operation: str, refusal: RequestRefused) -> None:
        self._record_refusal(method, url, operation, refusal)
        self._send_refusal(method, refusal)

    def _send_refusal(self, method: str, refusal: RequestRefused) -> None:
        message = b"" if method == "HEAD" else f"executor refused this request: {refusal.reason}.\n".encode()
        respond(self._client, refusal.status, message)

    def _handle(self, request: ClientRequest) -> bool:
        """Whether the connection goes on."""
        if request.method != "CONNECT":
            return self._exchange(request) and not request.is_last
        place = split_url(f"tcp://{request.target}")
        if place is None or self._origin or request.has_body or place[1] != "/" or "*" in request.target:
            self._refuse(
                "CONNECT",
                request.target,
                TUNNEL,
                RequestRefused("CONNECT takes a host and a port, once", 400),
            )
            return False
        return self._connect(place[0], is_connect=True)

    def _connect(self, place: Origin, is_connect: bool) -> bool:
        """Carry an opaque tunnel to its end, or get ready to read HTTP for `place`. True for the latter."""
        client = self._client
        opened = b"HTTP/1.1 200 Connected\r\n\r\n" if is_connect else b""
        route = None
        try:
            self._log.check_room()
            if route := self._access.tunnel(place.host, place.port):
                authorization = self._access.authorize_tunnel(route)
                number = self._log.add(Request("CONNECT", str(place), TUNNEL, True))
                upstream = self._dial(route, place, authorization, number)
                with closing(upstream.peer):
                    client.socket.sendall(opened)
                    relay(client, upstream.peer)
                return False
        except RequestRefused as refusal:
            guess = place if route else place._replace(scheme="http" if place.port == 80 else "https")
            self._record_refusal("CONNECT", str(guess), TUNNEL if route else READ, refusal)
            if is_connect:
                self._send_refusal("CONNECT", refusal)
            return False
        client.socket.sendall(opened)
        first = client.unread[:1] or client.socket.recv(1, socket.MSG_PEEK)
        if not first:
            if not any(self._access.reaches(place._replace(scheme=scheme)) for scheme in ("http", "https")):
                self._record_refusal("CONNECT", str(place), TUNNEL, RequestRefused(NOT_LISTED, unlisted=True))
            return False
        is_tls = first == _TLS_HANDSHAKE and not client.unread
        self._origin = place._replace(scheme="https" if is_tls else "http")
        if is_tls:
            try:
                client.secure(self._authority.context_for(place.host))
            except (ssl.SSLError, ValueError) as error:
                why = f"the program did not complete TLS with the proxy ({getattr(error, 'reason', error)})"
                self._record_refusal(
                    "CONNECT",
                    str(self._origin),
                    READ,
                    RequestRefused(f"{why}. It must trust $SSL_CERT_FILE", 400),
                )
                return False
        return True

    def _locate(self, request: ClientRequest) -> tuple[Origin, str]:
        """The origin that the request is for, and its target as a path."""
        origin, target = self._origin, request.target
        if not request.target.startswith("/") or "#" in request.target:
            place = split_url(request.target)
            if (
                place is None
                or place[0].scheme == "tcp"
                or "*" in place[0].host
                or origin not in (None, place[0])
            ):
                raise RequestRefused(
                    "the request's target is not a plain URL of the host that was asked for", 400
                )
            origin, target = place
        if origin is None:
            raise RequestRefused("this port is a proxy, and takes whole URLs", 400)
        named = request.fields.get("host", origin.authority)
        if named != origin.authority and split_url(f"{origin.scheme}://{named}") != (origin, "/"):
            raise RequestRefused(f"the Host header names another host than {origin.authority}", 421)
        if request.is_chunked and ("content-length" in request.fields or request.is_old):
            raise RequestRefused("the request gives its length in two ways", 400)
        return origin, target

    def _exchange(self, request: ClientRequest) -> bool:
        url = f"{self._origin or ''}{request.target}" if request.target.startswith("/") else request.target
        operation = READ if request.method in ("GET", "HEAD", "OPTIONS") else request.method
        is_waiting = "100-continue" in request.fields.get("expect", "").lower()
        try:
            self._log.check_room()
            origin, request.target = self._locate(request)
            route = self._access.route(origin, request)
        except RequestRefused as refusal:
            self._record_refusal(request.method, url, operation, refusal)
            # A client that is cut off while it sends never reads the reason.
            if request.has_body and not is_waiting and refusal.status != 400:
                for _ in request.content():
                    pass
            self._send_refusal(request.method, refusal)
            return False
        if not request.has_body:
            return self._inspect(route, origin, request, _NO_BODY)
        if is_waiting:
            self._client.socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        with ExitStack() as stack:
            try:
                body = stack.enter_context(self._spool.holding(request))
            except RequestRefused as refusal:
                self._refuse(request.method, url, operation, refusal)
                return False
            except _CONNECTION_ERRORS as error:
                self._refuse(
                    request.method,
                    url,
                    operation,
                    RequestRefused(f"its body could not be held: {error}", 400),
                )
                return False
            return self._inspect(route, origin, request, body)

    def _inspect(self, route: Route, origin: Origin, request: ClientRequest, body: Body) -> bool:
        url, intent = f"{origin}{request.target}", None
        try:
            intent = self._access.intent(route, origin, request, body)
            return self._forward(route, origin, request, body, intent)
        except RequestRefused as refusal:
            self._record_refusal(request.method, url, intent.operation if intent else request.method, refusal)
            if intent and intent.push and (report := git_wire.rejection(intent.push, refusal.reason)):
                respond(self._client, 200, report, b"application/x-git-receive-pack-result")
            else:
                self._send_refusal(request.method, refusal)
            return False

    def _dial(self, route: Route, origin: Origin, authorization: Authorization, record: int) -> Upstream:
        """On failure nothing was sent, so the approval stands, and the record gives way to the refusal's."""
        try:
            return self._dialer.dial(route, origin, self._peers)
        except RequestRefused:
            self._access.give_back(authorization)
            self._log.withdraw(record)
            raise

    def _drop_upstream(self) -> None:
        if self._kept:
            self._kept.upstream.peer.close()
            self._kept = None

    def _reusable(self, route: Route, origin: Origin) -> Upstream | None:
        if self._kept is None or self._kept.origin != origin or self._kept.route.host != route.host:
            return None
        upstream, poller = self._kept.upstream, select.poll()
        poller.register(upstream.peer.socket, select.POLLIN)
        return None if upstream.peer.unread or poller.poll(0) else upstream

    def _forward(
        self, route: Route, origin: Origin, request: ClientRequest, body: Body, intent: RequestIntent
    ) -> bool:
        """Raises RequestRefused only while nothing has been sent or recorded."""
        url = f"{origin}{request.target}"
        authorization = self._access.authorize(route, url, intent)
        secret = authorization.secret
        headers = outgoing(route, origin, request, body, intent, secret)
        target = intent.aws.target if intent.aws and secret else request.target

        def ask(upstream: Upstream) -> Response:
            self._kept = _KeptUpstream(route, origin, upstream)
            send_request(upstream, request.method, origin, target, headers, body)
            return read_response(upstream.peer, intent.operation == WEBSOCKET)

        kept = None if intent.write else self._reusable(route, origin)
        if kept is None:
            self._drop_upstream()
        number = self._log.add(Request(request.method, url, intent.operation, True, credential=bool(secret)))
        upstream = kept or self._dial(route, origin, authorization, number)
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
            self._log.amend(number, response.status, NO_CREDENTIAL if was_withheld else "")
            self._access.learn(route, url, intent, response.status, response.fields)
            return_response(self._client, request, response, secret, is_signed=bool(intent.aws))
        except RequestRefused as refusal:
            return self._fail(number, request, refusal.reason)
        except _CONNECTION_ERRORS as error:
            if response:
                raise
            # h11's own message would quote what the server sent.
            why = "its answer was not HTTP" if isinstance(error, h11.ProtocolError) else str(error)
            doubt = ". The write may or may not have happened" if intent.write else ""
            return self._fail(number, request, f"{origin.authority} did not answer: {why}{doubt}")
        if response.status == 101:
            relay(self._client, upstream.peer)
            return False
        if response.is_last or (response.length is None and not response.is_chunked):
            self._drop_upstream()
        return True

    def _fail(self, number: int, request: ClientRequest, reason: str) -> bool:
        self._log.amend(number, 502, reason)
        respond(self._client, 502, b"" if request.method == "HEAD" else f"executor: {reason}.\n".encode())
        return False
