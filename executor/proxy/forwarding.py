"""What changes in a request on its way out, and in a response on its way back."""

from collections.abc import Iterable

from executor.model.network import WEBSOCKET, Origin
from executor.proxy.credentials import PLACEHOLDER, Secret, header_for
from executor.proxy.dialing import Upstream
from executor.proxy.intent import RequestIntent
from executor.proxy.messages import Body, ClientRequest, Headers, Response, head_bytes, inflated
from executor.proxy.peers import Peer
from executor.proxy.refusal import RequestRefused
from executor.proxy.routes import Route
from executor.secrets.masking import masker_for

_OF_THE_CONNECTION = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization proxy-authenticate te trailer transfer-encoding "
    b"upgrade http2-settings content-length alt-svc".split()
)
# With the last of these, a server would take the request for one to another host or path.
_NOT_SENT = _OF_THE_CONNECTION | frozenset(
    b"host expect forwarded x-forwarded-host x-forwarded-prefix x-host x-original-url x-rewrite-url".split()
)
# An echoed secret must come back whole and plain to be found.
_NOT_SENT_WITH_TOKEN = _NOT_SENT | {
    b"authorization",
    b"accept-encoding",
    b"range",
    b"if-range",
    b"request-range",
}
# A session's cookie is as good as the credential that began it.
_NOT_RETURNED_WITH_TOKEN = _OF_THE_CONNECTION | {b"set-cookie", b"accept-ranges", b"content-encoding"}
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_PLACEHOLDER = PLACEHOLDER.encode()
_SEND_BYTES = 1 << 20


def outgoing(
    route: Route,
    origin: Origin,
    request: ClientRequest,
    body: Body,
    intent: RequestIntent,
    secret: Secret | None,
) -> Headers:
    if secret and not intent.aws:
        login = header_for(route, secret, is_git=bool(intent.repository))
        dropped = _NOT_SENT_WITH_TOKEN | {login[0].lower()}
        added = [login, (b"Accept-Encoding", b"identity")]
    else:
        dropped, added = _NOT_SENT, []
    headers = [
        (name, value)
        for name, value in request.headers
        if name.lower() not in dropped and not value.endswith(_PLACEHOLDER)
    ]
    if secret and intent.aws:
        from executor.proxy.aws import signed

        headers = signed(intent.aws, request, origin, headers, body, secret)
    if body.data or "content-length" in request.fields or request.is_chunked:
        added.append((b"Content-Length", b"%d" % len(body.data)))
    if intent.operation == WEBSOCKET:
        added += _UPGRADE
    return [(b"Host", origin.authority.encode()), *headers, *added]


def send_request(
    upstream: Upstream, method: str, origin: Origin, target: str, headers: Headers, body: Body
) -> None:
    if upstream.proxy:
        target, headers = f"{origin}{target}", headers + upstream.proxy.headers
    send, data = upstream.peer.socket.sendall, body.data
    send(head_bytes(f"{method} {target} HTTP/1.1".encode(), headers) + data[:_SEND_BYTES])
    try:
        for at in range(_SEND_BYTES, len(data), _SEND_BYTES):
            send(data[at : at + _SEND_BYTES])
    except (BrokenPipeError, ConnectionResetError):
        pass  # the server may have answered early, and its answer says why


def _chunked(pieces: Iterable[bytes]) -> Iterable[bytes]:
    for piece in pieces:
        if piece:
            yield b"%x\r\n%s\r\n" % (len(piece), piece)
    yield b"0\r\n\r\n"


def return_response(
    client: Peer, request: ClientRequest, response: Response, secret: Secret | None, is_signed: bool
) -> None:
    """Raises RequestRefused, before anything is sent, for a response in which an echoed token could hide."""
    has_body = request.method != "HEAD" and response.status not in (101, 204, 304)
    pieces: Iterable[bytes] = response.content() if has_body else ()
    length, dropped = response.length, _OF_THE_CONNECTION
    # A signature does not carry its key, so there ranges and encodings can stay.
    if secret and not is_signed:
        encoding = response.fields.get("content-encoding", "identity").lower()
        if response.status == 206 or encoding not in ("identity", "gzip", "x-gzip", "deflate"):
            raise RequestRefused(
                "the server's answer is partial or encoded, so it cannot be searched for the credential", 502
            )
        if encoding != "identity" and has_body and length != 0:
            pieces, length = inflated(pieces), None
        dropped = _NOT_RETURNED_WITH_TOKEN
    headers = [(name, value) for name, value in response.headers if name.lower() not in dropped]
    if response.status == 101:
        headers += _UPGRADE
    elif request.is_last:
        headers.append((b"Connection", b"close"))
    masker = masker_for(frozenset((secret.value, secret.session))) if secret else None
    if masker:
        pieces = masker.stream(pieces)
    if length is not None:
        headers.append((b"Content-Length", b"%d" % length))
    elif has_body and not request.is_old:
        headers.append((b"Transfer-Encoding", b"chunked"))
        pieces = _chunked(pieces)
    head = head_bytes(b"HTTP/1.1 %d %s" % (response.status, response.phrase), headers)
    head = masker.mask(head) if masker else head
    send = client.socket.sendall
    send(head + b"".join(pieces) if response.is_whole and length is not None else head)
    for piece in pieces:
        send(piece)
