"""SQLite's five kinds of value, each exact. A blob is the only one that JSON lacks.

Text need not be UTF-8. Each byte that is not becomes a lone surrogate, as in Python's file names.
"""

from __future__ import annotations

import json
import marshal
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from operator import methodcaller
from typing import Any

from executor.sql.sqlite.worker.tokens import TOKEN

_BLOB = "\0blob"
_BATCH_BYTES = 4 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")

as_text = methodcaller("decode", "utf-8", "surrogateescape")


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


def pack(rows: list[Any]) -> bytes:
    """Version 2 of the format is exact, and reads the same in every Python. Only a worker ever unpacks it."""
    return marshal.dumps(rows, 2)


def unpack(chunk: bytes) -> Any:
    return marshal.loads(chunk)


def is_raw_text(value: object) -> bool:
    return type(value) is str and not value.isascii() and _SURROGATE.search(value) is not None


def bindable(sql: str, values: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Python binds only UTF-8 as text, so other text goes as a blob that the statement turns back.

    The placeholders must be numbered. Unlike CAST, `||` gives the value no affinity.
    """
    if not any(map(is_raw_text, values)):
        return sql, values
    raw = {f"?{number}" for number, value in enumerate(values, 1) if is_raw_text(value)}
    return (
        TOKEN.sub(lambda match: f"({match[0]} || '')" if match[0] in raw else match[0], sql),
        [value.encode(errors="surrogateescape") if is_raw_text(value) else value for value in values],
    )


def placeholders(count: int) -> str:
    return ", ".join(f"?{number}" for number in range(1, count + 1))


def same(one: Any, other: Any) -> bool:
    """Python takes 1 and 1.0 for equal, and 0.0 and -0.0."""
    return type(one) is type(other) and one == other and (one != 0 or repr(one) == repr(other))


def batches(cursor: sqlite3.Cursor, packer: Callable[[list[Any]], bytes], most_rows: int) -> Iterator[bytes]:
    """A cursor's rows, packed. The wider they turn out to be, the fewer are fetched at once."""
    size = 16
    while rows := cursor.fetchmany(size):
        batch = packer(rows)
        size = max(1, min(most_rows, 4 * size, size * _BATCH_BYTES // len(batch)))
        yield batch
