"""Reading HTTP/1.1 with h11. What is forwarded is written afresh, so both sides agree on where a message ends."""

import hashlib
import mmap
import tempfile
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import h11

from executor.proxy.peers import Peer
from executor.proxy.refusal import RequestRefused

Headers = list[tuple[bytes, bytes]]
_ResponseHead = h11.Response | h11.InformationalResponse

MAX_HELD_BYTES = 2 << 30
_MAX_HEAD_BYTES = 1 << 17
_IN_MEMORY_BYTES = 1 << 18
_INFLATED_BYTES = 1 << 18
# h11 reads a response only after a request. Whether that one was a HEAD is settled by the caller.
_ANY_REQUEST = h11.Request(method="GET", target="/", headers=[("Host", "any")])
_UPGRADE_REQUEST = h11.Request(method="GET", target="/", headers=[("Host", "any"), ("Upgrade", "websocket")])


class Message:
    """A head, with the means to read the body that follows it."""

    def __init__(self, peer: Peer, parser: h11.Connection, head: h11.Request | _ResponseHead) -> None:
        self._peer = peer
        self._parser = parser
        self.headers: Headers = list(head.headers.raw_items())
        # By name in lower case. Repeated headers are joined, so that no single one of them is taken for all.
        self.fields: dict[str, str] = {}
        for raw_name, raw_value in self.headers:
            name, value = raw_name.decode().lower(), raw_value.decode("latin-1")
            self.fields[name] = f"{self.fields[name]}, {value}" if name in self.fields else value
        self.is_old = head.http_version < b"1.1"
        self.is_last = self.is_old or "close" in self.fields.get("connection", "").lower()
        self.is_chunked = "transfer-encoding" in self.fields
        length = self.fields.get("content-length")
        self.length = None if length is None or self.is_chunked else int(length)
        peer.unread = parser.trailing_data[0]

    def sized(self, remaining: int, limit: int = 1 << 18) -> Iterator[bytes]:
        receive = self._peer.receive
        while remaining:
            data = receive(min(remaining, limit))
            if not data:
                raise ConnectionResetError("the connection ended in the middle of a body")
            remaining -= len(data)
            yield data

    def content(self) -> Iterator[bytes]:
        if self.length is not None:
            yield from self.sized(self.length)
            return
        # The parser holds those bytes still.
        self._peer.unread = b""
        while isinstance(event := _next_event(self._peer, self._parser), h11.Data):
            yield bytes(event.data)
        self._peer.unread = self._parser.trailing_data[0]


class ClientRequest(Message):
    def __init__(self, peer: Peer, parser: h11.Connection, head: h11.Request) -> None:
        super().__init__(peer, parser, head)
        self.method = head.method.decode()
        self.target = head.target.decode()
        self.has_body = bool(self.length) or self.is_chunked

    @property
    def media_type(self) -> str:
        declared = self.fields.get("content-type", "")
        return "" if "," in declared else declared.partition(";")[0].strip().lower()


class Response(Message):
    def __init__(self, peer: Peer, parser: h11.Connection, head: _ResponseHead) -> None:
        super().__init__(peer, parser, head)
        self.status = head.status_code
        self.phrase = head.reason
        # Whether the body came with the head.
        self.is_whole = self.length is not None and self.length <= len(peer.unread)


def _next_event(peer: Peer, parser: h11.Connection) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(peer.receive())
    return event


def read_request(peer: Peer) -> ClientRequest | None:
    """None once the client has gone."""
    parser = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
    parser.receive_data(peer.receive())
    head = _next_event(peer, parser)
    return ClientRequest(peer, parser, head) if isinstance(head, h11.Request) else None


def read_response(peer: Peer, upgrading: bool = False) -> Response:
    parser = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)
    parser.send(_UPGRADE_REQUEST if upgrading else _ANY_REQUEST)
    first = peer.receive()
    if not first:
        raise ConnectionResetError("the server closed the connection without answering")
    parser.receive_data(first)
    while True:
        head = _next_event(peer, parser)
        if isinstance(head, h11.Response) or (
            isinstance(head, h11.InformationalResponse) and head.status_code == 101
        ):
            return Response(peer, parser, head)
        if not isinstance(head, h11.InformationalResponse):
            raise ConnectionResetError("the server closed the connection without answering")


def head_bytes(first_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"\r\n"])


def inflated(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """A gzip or zlib stream's content, in pieces of bounded size. Raises zlib.error."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    for piece in pieces:
        while piece:
            if inflater.eof:
                inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            if data := inflater.decompress(piece, _INFLATED_BYTES):
                yield data
            piece = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if data := inflater.flush():
        yield data
    if not inflater.eof:
        raise zlib.error("the compressed body is cut short")


class Body(NamedTuple):
    """A request's whole body: it is judged before any of it is sent."""

    data: bytes | mmap.mmap = b""
    sha256: str = hashlib.sha256().hexdigest()


class BodySpool:
    """Holds request bodies, large ones on disk, within one limit for all."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held = 0

    def _reserve(self, size: int) -> None:
        with self._lock:
            if self._held + size > MAX_HELD_BYTES:
                raise RequestRefused(
                    f"the proxy holds at most {MAX_HELD_BYTES:,} bytes of request bodies at once", 413
                )
            self._held += size

    @contextmanager
    def holding(self, request: ClientRequest) -> Iterator[Body]:
        digest, size, reserved = hashlib.sha256(), 0, request.length or 0
        self._reserve(reserved)
        try:
            with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
                for piece in request.content():
                    if request.is_chunked:
                        self._reserve(len(piece))
                        reserved += len(piece)
                    digest.update(piece)
                    size += file.write(piece)
                file.seek(0)
                if size <= _IN_MEMORY_BYTES:
                    yield Body(file.read(), digest.hexdigest())
                else:
                    with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as mapped:
                        yield Body(mapped, digest.hexdigest())
        finally:
            self._reserve(-reserved)
