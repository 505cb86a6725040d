"""SQLite's five kinds of value as JSON, each exact. A blob is the only one that JSON lacks."""

from __future__ import annotations

import json
from typing import Any

_BLOB = "\0blob"


def _blob(value: bytes) -> dict[str, str]:
    return {_BLOB: value.hex()}


def _object(fields: dict[str, Any]) -> Any:
    return bytes.fromhex(fields[_BLOB]) if _BLOB in fields else fields


def encode(value: object) -> bytes:
    return json.dumps(value, default=_blob, separators=(",", ":"), check_circular=False).encode()


def decode(data: bytes) -> Any:
    return json.loads(data, object_hook=_object)
