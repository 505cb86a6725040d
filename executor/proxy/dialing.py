"""Connecting to an upstream server, once a request has been allowed: the only place where a name is resolved."""

import base64
import os
import socket
import ssl
import threading
from ipaddress import ip_network
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import h11

from executor.model.errors import PolicyError
from executor.model.network import Origin, split_url
from executor.proxy import addresses
from executor.proxy.messages import Headers, head_bytes, read_response
from executor.proxy.peers import Peer, PeerGroup
from executor.proxy.refusal import RequestRefused
from executor.proxy.routes import Route

_CONNECT_SECONDS = 20
_SILENCE_SECONDS = 600


class UpstreamProxy(NamedTuple):
    host: str
    port: int
    headers: Headers


class Upstream(NamedTuple):
    """`proxy` is set where plain HTTP goes to a proxy, which wants whole URLs."""

    peer: Peer
    proxy: UpstreamProxy | None = None


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.upper(), "")).strip()


def _is_exempt(origin: Origin) -> bool:
    address = addresses.literal(origin.host)
    for entry in _variable("no_proxy").lower().replace(",", " ").split():
        name = entry.removesuffix(f":{origin.port}").lstrip("*.")
        if entry == "*" or f".{origin.host}".endswith(f".{name}"):
            return True
        if address and "/" in name and addresses.literal(name.partition("/")[0]):
            return address in ip_network(name, strict=False)
    return False


def _proxy_for(route: Route, origin: Origin) -> UpstreamProxy | None:
    url = route.proxy
    if url is None:
        url = _variable("http_proxy" if origin.scheme == "http" else "https_proxy") or _variable("all_proxy")
    if not url or route.host.address or addresses.is_loopback(origin.host) or _is_exempt(origin):
        return None
    parts = urlsplit(url if "://" in url else f"http://{url}")
    place = split_url(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}")
    if place is None or place[0].scheme != "http":
        raise RequestRefused("the host's proxy variable is not of the form http://HOST:PORT", 502)
    login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode())
    headers = [(b"Proxy-Authorization", b"Basic " + login)] if parts.username else []
    return UpstreamProxy(place[0].host, place[0].port, headers)


def _resolve(host: str, port: int) -> list[str]:
    return list(
        dict.fromkeys(str(info[4][0]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    )


def _vetted(route: Route, origin: Origin) -> list[str]:
    """Every answer is checked, and one of those very answers is dialled."""
    answers = _resolve(origin.host, origin.port)
    is_named = route.profile and (addresses.literal(origin.host) or origin.host == "localhost")
    for answer in answers:
        if not is_named and not addresses.may_dial(answer, route.host.private):
            raise RequestRefused(
                f"{origin.host} resolves to {answer}, which is not a public address. "
                "Its entry in the policy needs `address`, or `private = true`"
            )
    return answers


def _connect(answers: list[str], port: int, peers: PeerGroup) -> Peer:
    for answer in answers[:-1]:
        try:
            return Peer(socket.create_connection((answer, port), _CONNECT_SECONDS / len(answers) + 1), peers)
        except OSError:
            continue
    return Peer(socket.create_connection((answers[-1], port), _CONNECT_SECONDS), peers)


def _tunnel(peer: Peer, proxy: UpstreamProxy, origin: Origin) -> None:
    authority = origin._replace(scheme="tcp").authority.encode()
    peer.socket.sendall(
        head_bytes(b"CONNECT %s HTTP/1.1" % authority, [(b"Host", authority), *proxy.headers])
    )
    status = read_response(peer).status
    if status // 100 != 2:
        raise RequestRefused(f"the upstream proxy answered {status} when asked for {origin.authority}", 502)


class Dialer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._contexts: dict[tuple[str, ...], ssl.SSLContext] = {}

    def trust(self, ca_files: tuple[str, ...]) -> ssl.SSLContext:
        """The system's authorities, and these."""
        with self._lock:
            if ca_files not in self._contexts:
                context = ssl.create_default_context()
                # Company authorities often lack an extension that Python 3.13 asks for, and curl does not.
                context.verify_flags &= ~ssl.VERIFY_X509_STRICT
                context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
                context.set_alpn_protocols(["http/1.1"])
                for path in ca_files:
                    try:
                        with open(path, encoding="ascii", errors="ignore") as file:
                            context.load_verify_locations(cadata=file.read())
                    except (OSError, ValueError) as error:
                        raise PolicyError(
                            f"ca_file {path} cannot be read as PEM certificates: {error}."
                        ) from error
                self._contexts[ca_files] = context
            return self._contexts[ca_files]

    def dial(self, route: Route, origin: Origin, peers: PeerGroup) -> Upstream:
        try:
            return self._dial(route, origin, peers)
        except ssl.SSLCertVerificationError as error:
            raise RequestRefused(
                f"the certificate of {origin.host} was not accepted ({error.verify_message}). "
                "A private authority goes in the policy's `ca_file`",
                502,
            ) from error
        except (OSError, ValueError, h11.ProtocolError) as error:
            raise RequestRefused(f"{origin.authority} could not be reached: {error}", 502) from error

    def _dial(self, route: Route, origin: Origin, peers: PeerGroup) -> Upstream:
        proxy = _proxy_for(route, origin)
        if proxy:
            try:  # noqa: SIM105
                _vetted(route, origin)
            except socket.gaierror:
                pass  # behind a proxy, outside names often resolve only there
            peer = _connect(_resolve(proxy.host, proxy.port), proxy.port, peers)
        elif named := split_url(f"tcp://{route.host.address or ''}"):
            peer = _connect(_resolve(named[0].host, named[0].port), named[0].port, peers)
        else:
            peer = _connect(_vetted(route, origin), origin.port, peers)
        try:
            if proxy and origin.scheme != "http":
                _tunnel(peer, proxy, origin)
            if origin.scheme == "https":
                peer.secure(self.trust(route.ca_files), origin.host)
        except BaseException:
            peer.close()
            raise
        peer.socket.settimeout(_SILENCE_SECONDS)
        return Upstream(peer, proxy if origin.scheme == "http" else None)
