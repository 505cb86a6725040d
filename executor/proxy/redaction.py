"""Keeping a secret that a server echoes from reaching the sandbox."""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from urllib.parse import quote

_SHORTEST_ENCODED = 8
_INFLATED_BYTES = 1 << 18


def _base64_forms(secret: bytes) -> Iterator[bytes]:
    """Inside a longer text it may start at any of three offsets. The characters at its ends then vary."""
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + secret)
        core = encoded[(offset * 4 + 2) // 3 : (offset + len(secret)) * 4 // 3]
        yield core
        yield core.replace(b"+", b"-").replace(b"/", b"_")


def _forms(secret: str) -> Iterator[bytes]:
    raw, escaped = secret.encode(), json.dumps(secret)[1:-1]
    yield raw
    texts = (quote(secret), quote(secret, safe=""), escaped, escaped.replace("/", "\\/"), raw.hex())
    encoded = (*(text.encode() for text in texts), *_base64_forms(raw))
    yield from (form for form in encoded if len(form) >= _SHORTEST_ENCODED)


class Redactor:
    """Overwrites secrets with as many asterisks, so that a declared length stays true."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {form for secret in secrets if secret for form in _forms(secret)}
        self._forms = sorted(forms, key=len, reverse=True)

    def mask(self, data: bytes) -> bytes:
        for form in self._forms:
            data = data.replace(form, b"*" * len(form))
        return data

    def finds(self, data: bytes) -> bool:
        """A secret of a few characters would be found in any text, so that one must be all of it."""
        return any(form in data if len(form) >= _SHORTEST_ENCODED else form == data for form in self._forms)

    def _unfinished(self, data: bytes) -> int:
        """Where the end of `data` starts to read like the beginning of a secret."""
        cut = len(data)
        for form in self._forms:
            at = data.find(form[0], max(0, len(data) - len(form) + 1))
            while 0 <= at < cut and not form.startswith(data[at:]):
                at = data.find(form[0], at + 1)
            if 0 <= at < cut:
                cut = at
        return cut

    def stream(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """Holds back no more than it must, so that events still arrive as they are sent."""
        held = b""
        for piece in pieces:
            data = self.mask(held + piece)
            cut = self._unfinished(data)
            held = data[cut:]
            if cut:
                yield data[:cut]
        if held:
            yield held


@lru_cache(maxsize=16)
def redactor_for(secrets: frozenset[str]) -> Redactor:
    return Redactor(secrets)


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
