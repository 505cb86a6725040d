"""The files that a package index links to, which often lie on another host.

A lock file or a cache sends a client straight to a file, so the proxy reads the package's page for itself.
"""

import html
import re
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from urllib.parse import unquote, urljoin

import h11

from executor.model.network import READ, Origin, Request, split_url
from executor.policy.network import CARGO_REGISTRY, NPM_REGISTRY, PYTHON_INDEX, Host
from executor.proxy.dialing import Dialer
from executor.proxy.messages import Headers, head_bytes, inflated, read_response
from executor.proxy.peers import PeerGroup
from executor.proxy.refusal import RequestRefused
from executor.proxy.request_log import RequestLog
from executor.proxy.routes import Route
from executor.proxy.values import parse_json

_MAX_PAGE_BYTES = 64 << 20
_MAX_REMEMBERED = 20_000
_MAX_REDIRECTS = 3
_FILE = re.compile(r"([\w.+!-]{1,250})\.(?:whl|tar\.gz|tgz|zip|tar\.bz2)(?:\.metadata)?", re.A)
# Only such a request is worth reading a Cargo registry's settings for.
_CRATE = re.compile(r"\d\.\d+\.\d|[0-9a-f]{64}")
_SCOPED = re.compile(r"/(@[\w.-]+)/[\w.-]+/", re.A)
_ANCHOR = re.compile(r"""(?i)<a\s[^<>]{0,500}?href\s*=\s*["']([^"'<>]*)""")
# A quote inside a JSON string is escaped, so a package's own description cannot forge one of these.
_TARBALL = re.compile(r'(?<!\\)"dist"\s*:\s*\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*?"tarball"\s*:\s*("[^"]*")')
# What each marker in a Cargo registry's download address stands for.
_CRATE_MARKERS = {
    "{crate}": r"[\w-]{1,64}",
    "{version}": r"\d[\w.+-]{0,127}",
    **dict.fromkeys(("{prefix}", "{lowerprefix}"), r"[\w-]{1,2}(?:/[\w-]{1,2})?"),
    "{sha256-checksum}": r"[0-9a-f]{64}",
}


def _crate_downloads(config: str) -> re.Pattern[str] | None:
    """The URLs at which a Cargo registry's config.json says that its crates are."""
    settings = parse_json(config)
    template = settings.get("dl") if isinstance(settings, dict) else None
    if not isinstance(template, str):
        return None
    if not any(marker in template for marker in _CRATE_MARKERS):
        template = template.rstrip("/") + "/{crate}/{version}/download"
    # A marker in the host's name does not pass this, so the sandbox chooses no host.
    if (place := resolved("", template)) is None:
        return None
    parts = re.split(r"(\{[\w-]+\})", _key(*place))
    return re.compile("".join(_CRATE_MARKERS.get(part) or re.escape(part) for part in parts), re.A)


def _key(origin: Origin, target: str) -> str:
    """Clients differ on which characters they escape. A file's metadata goes with the file."""
    path, mark, query = target.partition("?")
    return f"{origin}{unquote(path).removesuffix('.metadata')}{mark}{unquote(query)}"


def resolved(base: str, link: str) -> tuple[Origin, str] | None:
    try:
        place = split_url(urljoin(base, link).partition("#")[0])
    except ValueError:
        return None
    return place if place and place[0].scheme != "tcp" and "*" not in place[0].host else None


def _pages(index: Route, target: str) -> Iterator[str]:
    """Where the index would list this file. A name may itself hold a dash and a digit."""
    if index.host.preset not in (PYTHON_INDEX, NPM_REGISTRY):
        return
    path = unquote(target.partition("?")[0])
    file = _FILE.fullmatch(path.rpartition("/")[2])
    if file is None or (index.host.preset == PYTHON_INDEX) == path.endswith(".tgz"):
        return
    scope = _SCOPED.search(path)
    for version in list(re.finditer(r"-(?=v?\d)", file[1]))[:3]:
        name = file[1][: version.start()]
        if index.host.preset == PYTHON_INDEX:
            yield f"{index.host.url}/{re.sub(r'[-_.]+', '-', name).lower()}/"
        elif name.strip("."):
            yield f"{index.host.url}/{scope[1]}%2f{name}" if scope else f"{index.host.url}/{name}"


def _links_on(page: str, index: Route) -> Iterator[str]:
    if index.host.preset == PYTHON_INDEX:
        return map(html.unescape, _ANCHOR.findall(page))
    return (str(parse_json(quoted)) for quoted in _TARBALL.findall(page))


def linked_route(index: Route, origin: Origin, is_on_page: bool = False) -> Route:
    """Only on the index's own origin may a link lead to a private address, or a listed file get the credential."""
    if index.serves(origin):
        credential = index.host.credential if is_on_page else None
        host = index.host.model_copy(update={"url": str(origin), "credential": credential})
        return Route(host, index.profile, proxy=index.proxy, ca_files=index.ca_files, index=index)
    return Route(Host(url=str(origin), preset=index.host.preset), proxy=index.proxy, ca_files=index.ca_files)


class IndexLinks:
    """The links that one grant has followed or been sent to."""

    def __init__(self, dialer: Dialer, peers: PeerGroup, log: RequestLog) -> None:
        self._log = log
        self._dialer = dialer
        self._peers = peers
        self._lock = threading.Lock()
        self._known: dict[str, Route] = {}
        self._downloads: dict[Route, re.Pattern[str] | None] = {}

    def remember(self, index: Route, base: str, link: str, is_on_page: bool) -> None:
        if place := resolved(base, link):
            with self._lock:
                self._known[_key(*place)] = linked_route(index, place[0], is_on_page)
                if len(self._known) > _MAX_REMEMBERED:
                    del self._known[next(iter(self._known))]

    def ports_of(self, host: str) -> set[int]:
        with self._lock:
            return {route.origin.port for route in self._known.values() if route.origin.host == host}

    def may_lead_to(self, host: str, port: int, indexes: list[Route]) -> bool:
        """An index may link to any host, and only the request itself tells whether it is for such a link."""
        with self._lock:
            if any(route.origin[1:] == (host, port) for route in self._known.values()):
                return True
        return bool(indexes) and port in (80, 443, *(index.origin.port for index in indexes))

    def route(self, origin: Origin, target: str, indexes: Iterable[tuple[Route, Headers]]) -> Route | None:
        """`indexes` come with the headers, such as a credential, that this grant would send them."""
        key = _key(origin, target)
        for index, headers in () if key in self._known else indexes:
            if index.host.preset == CARGO_REGISTRY and self._is_crate(index, headers, key):
                return linked_route(index, origin, is_on_page=True)
            for page in _pages(index, target):
                base, text = self._fetch(index, page, headers)
                name = unquote(key.partition("?")[0].rpartition("/")[2])
                for link in _links_on(text, index):
                    if name in unquote(link):
                        self.remember(index, base, link, is_on_page=base == page)
                if key in self._known:
                    return self._known.get(key)
        return self._known.get(key)

    def _is_crate(self, index: Route, headers: Headers, key: str) -> bool:
        if not _CRATE.search(key):
            return False
        if self._downloads.get(index) is None:
            self._downloads[index] = _crate_downloads(
                self._fetch(index, f"{index.host.url}/config.json", headers)[1]
            )
        pattern = self._downloads[index]
        return bool(pattern and pattern.fullmatch(key))

    def _fetch(self, index: Route, url: str, headers: Headers) -> tuple[str, str]:
        """The page's URL and text, which is empty on any failure. A redirect is taken as the client would."""
        route, place = index, split_url(url)
        try:
            for _ in range(_MAX_REDIRECTS):
                if place is None:
                    break
                url = f"{place[0]}{place[1]}"
                location, text = self._get(route, *place, headers)
                if not location:
                    return url, text
                if place := resolved(url, location):
                    route, headers = linked_route(index, place[0]), []
        except (RequestRefused, OSError, h11.ProtocolError, zlib.error):
            pass
        return url, ""

    def _get(self, route: Route, origin: Origin, target: str, headers: Headers) -> tuple[str, str]:
        """Where the page has moved to, or else its text."""
        peer, proxy = self._dialer.dial(route, origin, self._peers)
        with closing(peer):
            is_python = route.host.preset == PYTHON_INDEX
            asked = [
                (b"Host", origin.authority.encode()),
                (b"Accept", b"text/html" if is_python else b"application/vnd.npm.install-v1+json, */*;q=0.5"),
                (b"Accept-Encoding", b"gzip"),
                (b"User-Agent", b"executor"),
                *headers,
                *(proxy.headers if proxy else ()),
            ]
            peer.socket.sendall(head_bytes(f"GET {origin if proxy else ''}{target} HTTP/1.1".encode(), asked))
            number = self._log.add(Request("GET", f"{origin}{target}", READ, True, credential=bool(headers)))
            response = read_response(peer)
            self._log.amend(number, response.status)
            if response.status != 200:
                location = response.fields.get("location", "")
                is_redirect = response.status // 100 == 3 and re.fullmatch("[!-~]+", location)
                return (location if is_redirect else ""), ""
            page = bytearray()
            for piece in (
                inflated(response.content()) if "content-encoding" in response.fields else response.content()
            ):
                page += piece
                if len(page) > _MAX_PAGE_BYTES:
                    break
            return "", page.decode(errors="replace")
