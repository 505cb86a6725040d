"""The frames that host and guest exchange: a length, then length-prefixed byte fields.

The first field names the message. The host sends one request at a time, and may follow it with `cancel`,
or with an `aside`: a second request that runs no sandboxed code, and is answered under that name.
The guest may say `idle`, `quiet` or `save` at any time, and the host answers the last with `saved`.
"""

from __future__ import annotations

RUN_FOLDER = "/run/executor"
MAX_FRAME = 256 << 20


def join(*fields: bytes) -> bytes:
    return b"".join([part for field in fields for part in (len(field).to_bytes(4, "big"), field)])


def split(data: bytes) -> list[bytes]:
    fields = []
    at = 0
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "big")
        if end > len(data):
            raise ValueError("a field runs past its frame")
        fields.append(data[at + 4 : end])
        at = end
    return fields


def join_pairs(pairs: dict[bytes, bytes]) -> bytes:
    return join(*[part for pair in pairs.items() for part in pair])


def split_pairs(data: bytes) -> dict[bytes, bytes]:
    fields = split(data)
    return dict(zip(fields[::2], fields[1::2]))


def frame(*fields: bytes) -> bytes:
    return join(join(*fields))


class Decoder:
    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> None:
        self._pending += data

    def next(self) -> list[bytes] | None:
        """The next whole message, if one has arrived."""
        if len(self._pending) < 4:
            return None
        end = 4 + int.from_bytes(self._pending[:4], "big")
        if not 4 < end <= MAX_FRAME:
            raise ValueError("a frame has an impossible length")
        if len(self._pending) < end:
            return None
        body = bytes(self._pending[4:end])
        del self._pending[:end]
        return split(body)
