"""Overwriting secrets in traffic, so that one which a server echoes does not reach the sandbox."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from executor.secrets.patterns import NAME_ENDINGS, NAME_WORDS, QUERY_WORDS, spellings

_SHORTEST_ENCODED = 8
# Masking one too many costs little here, so most words count anywhere in the name.
_SECRET_PARAMETER = re.compile(
    rf"(?i)([?&][^=&]{{0,40}}(?:{NAME_ENDINGS}|{QUERY_WORDS}|key|credential|(?<![a-z])(?:{NAME_WORDS})(?![a-z]))"
    r"[^=&]{0,40}=)[^&]+"
)


def mask_query(url: str) -> str:
    """The URL without the values of those parameters whose names tell of a secret."""
    return _SECRET_PARAMETER.sub(r"\1***", url)


class Masker:
    """Overwrites secrets with as many asterisks, so that a declared length stays true."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {
            form.encode(errors="surrogateescape")
            for secret in secrets
            if secret
            for form in spellings(secret, _SHORTEST_ENCODED)
        }
        self._forms = sorted(forms, key=len, reverse=True)

    def mask(self, data: bytes) -> bytes:
        for form in self._forms:
            data = data.replace(form, b"*" * len(form))
        return data

    def mask_text(self, text: str) -> str:
        return self.mask(text.encode(errors="replace")).decode(errors="replace")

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
def masker_for(secrets: frozenset[str]) -> Masker:
    return Masker(secrets)
