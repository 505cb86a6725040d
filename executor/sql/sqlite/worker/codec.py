"""SQLite's five kinds of value as JSON, each exact. A blob is the only one that JSON lacks."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any

_BLOB = "\0blob"
_BATCH_BYTES = 4 << 20


def _blob(value: bytes) -> dict[str, str]:
    return {_BLOB: value.hex()}


def _object(fields: dict[str, Any]) -> Any:
    return bytes.fromhex(fields[_BLOB]) if _BLOB in fields else fields


_ENCODER = json.JSONEncoder(default=_blob, separators=(",", ":"), check_circular=False)
_DECODER = json.JSONDecoder(object_hook=_object)


def encode(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def decode(data: bytes) -> Any:
    return _DECODER.decode(data.decode())


def batches(cursor: sqlite3.Cursor, pack: Callable[[list[Any]], bytes], most_rows: int) -> Iterator[bytes]:
    """A cursor's rows, packed. The wider they turn out to be, the fewer are fetched at once."""
    size = 16
    while rows := cursor.fetchmany(size):
        batch = pack(rows)
        size = max(1, min(most_rows, size * _BATCH_BYTES // len(batch)))
        yield batch
