"""Library calls that talk to a host."""

import re

from executor.classify.python.recorder import CallSite, Handler, handled_by
from executor.classify.python.values import HOLE, UNTRACKED, Value, ValueKind, is_spelled, library
from executor.model.effects import Effect, EffectKind

_READING_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
# Only a form that every client reads alike: they disagree on backslashes and on a second `@`.
_HOST = re.compile(
    r"(?i)[a-z][a-z0-9+]*://(?:[\w.~%:-]*@)?(?:([\w.-]+)|\[([0-9a-f:]+)\])(?::\d*)?(?:[/?#]|\Z)"
)
URLLIB_REQUEST = "urllib.request.Request()"
_UNNAMED = "a host that is only known at run time"


def _reach(call: CallSite, kind: EffectKind, action: str, host: str | None) -> Effect:
    return call.recorder.add(kind, call.node, f"{action} {host or _UNNAMED}", host)


def request(call: CallSite, method: str | None, url: Value) -> None:
    if method is None:
        call.unknown("make a request whose method is only known at run time")
    rerouted = call.argument(None, "proxies", "proxy", "storage_options") is not None
    for text in url.texts:
        found = None if rerouted else _HOST.match(text)
        host = (found[1] or found[2]).lower() if found else None
        if method is None or method.upper() in _READING_METHODS:
            _reach(call, EffectKind.FETCH, "read from", host)
        else:
            effect = _reach(call, EffectKind.SEND, f"send a {method.upper()} request to", host)
            if re.fullmatch("[A-Za-z]+", method):
                call.recorder.methods[effect] = method.upper()


def _http(call: CallSite, method: str | None, url: Value) -> None:
    if (
        method
        and method.upper() in _READING_METHODS
        and call.argument(None, "data", "json", "files", "content")
    ):
        call.unknown(f"make a {method.upper()} request that may carry a body")
    request(call, method, url)


def _named_method(call: CallSite) -> None:
    _http(call, call.name.rpartition(".")[2], call.required(0, "url"))


def _given_method(call: CallSite) -> None:
    if len(call.positional) > 3:
        call.unknown("make a request that may carry a body")
    _http(call, call.required(0, "method").literal, call.required(1, "url"))


def _client(call: CallSite) -> Value:
    if call.argument(None, "proxies", "proxy", "mounts", "transport"):
        call.unknown("send requests by way of another host")
    return library("http_client()")


def _urllib_request(call: CallSite) -> Value:
    method = call.argument(5, "method") or Value(
        ValueKind.TEXT, ("POST" if call.argument(1, "data") else "GET",)
    )
    return library(URLLIB_REQUEST, call.required(0, "url"), method)


def _urlopen(call: CallSite) -> None:
    url = call.required(0, "url")
    method: str | None = "GET"
    if url.name == URLLIB_REQUEST:
        url, method = url.items[0], url.items[1].literal
    elif url.kind is not ValueKind.TEXT or any(text.startswith(HOLE) for text in url.texts):
        method = None
    if call.argument(1, "data") and method == "GET":
        method = "POST"
    request(call, method, url)


def _urlretrieve(call: CallSite) -> None:
    request(call, "POST" if call.argument(3, "data") else "GET", call.required(0, "url"))
    destination = call.argument(1, "filename")
    call.path(EffectKind.OVERWRITE if destination else EffectKind.CREATE, destination or UNTRACKED)


def _hosts(value: Value) -> list[str | None]:
    if value.kind is not ValueKind.TEXT or value.pattern:
        return [None]
    return [text.lower() if text and is_spelled(text) else None for text in value.texts]


def _connects(handle: str) -> Handler:
    def handler(call: CallSite) -> Value:
        host = call.required(0, "host")
        for name in _hosts(host):
            _reach(call, EffectKind.FETCH, "connect to", name)
        return library(handle, host)

    return handler


def _sends(action: str) -> Handler:
    def handler(call: CallSite) -> None:
        for host in _hosts(call.receiver.items[0] if call.receiver.items else UNTRACKED):
            _reach(call, EffectKind.SEND, action, host)

    return handler


def _connection_request(call: CallSite) -> None:
    method = call.required(0, "method").literal
    if method is None or method.upper() not in _READING_METHODS or call.argument(2, "body"):
        _sends("send a request to")(call)


def _socket_to(position: int) -> Handler:
    """A raw socket can carry anything, so reaching a host through one counts as writing to it."""

    def handler(call: CallSite) -> Value:
        address = call.required(position, "address")
        if address.kind is ValueKind.LIST and address.items:
            for host in _hosts(address.items[0]):
                _reach(call, EffectKind.SEND, "open a raw connection to", host)
        else:
            call.unknown("talk to a Unix socket, or to an address that is only known at run time")
        return library("socket()")

    return handler


def _look_up(call: CallSite) -> None:
    for host in _hosts(call.required(0, "host")):
        _reach(call, EffectKind.FETCH, "look up", host)


def _new_socket(call: CallSite) -> Value:
    if call.argument(3, "fileno"):
        call.unknown("take over an open socket")
    return library("socket()")


FUNCTIONS: dict[str, Handler] = {
    **{
        name: handler
        for owner in ("requests", "httpx", "http_client()")
        for name, handler in (
            handled_by(_named_method, owner, "get head options post put patch delete")
            | handled_by(_given_method, owner, "request stream")
        ).items()
    },
    **dict.fromkeys(("requests.Session", "requests.session", "httpx.Client", "httpx.AsyncClient"), _client),
    "urllib.request.Request": _urllib_request,
    "urllib.request.urlopen": _urlopen,
    "urllib.request.urlretrieve": _urlretrieve,
    **handled_by(_connects("http_connection()"), "http.client", "HTTPConnection HTTPSConnection"),
    "http_connection().request": _connection_request,
    **handled_by(_connects("smtp()"), "smtplib", "SMTP SMTP_SSL"),
    **handled_by(_sends("send mail through"), "smtp()", "sendmail send_message"),
    **handled_by(_connects("ftp()"), "ftplib", "FTP FTP_TLS"),
    **handled_by(_sends("change files on"), "ftp()", "storbinary storlines delete rename mkd rmd"),
    "socket.socket": _new_socket,
    "socket.create_connection": _socket_to(0),
    **handled_by(_socket_to(0), "socket()", "connect connect_ex"),
    "socket().sendto": _socket_to(1),
    **handled_by(_look_up, "socket", "gethostbyname getaddrinfo"),
}
