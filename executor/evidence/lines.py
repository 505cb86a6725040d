"""A record's form on disk and in an export: one line of JSON, which begins with its place and ends with its signature.

The signature is over the SHA-256 of all that comes before it. `previous` is the SHA-256 of the whole line before,
signature included, so one good signature vouches for every byte of every earlier record.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from executor.evidence.keys import PublicKey, SigningKey

FORMAT_VERSION = 1
GENESIS = "0" * 64
# No record comes near this, so a file without line breaks cannot fill a reader's memory.
MAX_LINE_BYTES = 1 << 30

_START = re.compile(
    rb'\{"format":%d,"seq":([1-9]\d{0,17}),"time":"([\w:.-]{24})","previous":"([0-9a-f]{64})",'
    % FORMAT_VERSION
)
_END = re.compile(rb',"signature":"([0-9a-f]{128})"\}')
_END_BYTES = len(',"signature":""}') + 128
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False, default=str).encode


class Link(NamedTuple):
    """What a line says of its place in the chain, and what it really hashes to."""

    seq: int
    time: str
    previous: str
    hash: str
    message: bytes
    signature: str

    def is_signed_by(self, key: PublicKey) -> bool:
        return key.signed(self.message, self.signature)


BEFORE_FIRST = Link(0, "", GENESIS, GENESIS, b"", "")


def members(fields: Mapping[str, object]) -> str:
    """A JSON object without its braces, so that parts of a record can be encoded once and joined later."""
    return _encode(fields)[1:-1]


def seal(after: Link, time: str, body: str, key: SigningKey) -> tuple[bytes, Link]:
    seq = after.seq + 1
    start = (
        f'{{"format":{FORMAT_VERSION},"seq":{seq},"time":"{time}","previous":"{after.hash}",{body}'.encode()
    )
    hasher = hashlib.sha256(start)
    message = hasher.digest()
    signature = key.sign(message)
    end = f',"signature":"{signature}"}}'.encode()
    hasher.update(end)
    return start + end + b"\n", Link(seq, time, after.hash, hasher.hexdigest(), message, signature)


def trimmed(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Line endings, blank lines and a byte order mark are no part of a record."""
    return filter(None, (line.removeprefix(b"\xef\xbb\xbf").strip() for line in lines))


def link_of(line: bytes) -> Link | None:
    """None for what is not a record. `line` has no line ending."""
    start, end = _START.match(line), _END.fullmatch(line, max(0, len(line) - _END_BYTES))
    if start is None or end is None:
        return None
    hasher = hashlib.sha256(line[:-_END_BYTES])
    message = hasher.digest()
    hasher.update(end[0])
    return Link(
        int(start[1]), start[2].decode(), start[3].decode(), hasher.hexdigest(), message, end[1].decode()
    )
