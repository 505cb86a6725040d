"""Atomic writes, and reading the files that people hand from one command to the next."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, BinaryIO

from executor.util.system import sync_to_disk

# The error to raise, with a message that names the file and the cause.
Failure = type[Exception]

_MAX_JSON_MEBIBYTES = 64


class Sync(Enum):
    """What of an atomic write is on the disk when it returns, and so outlasts a power cut."""

    NOTHING = auto()
    # The name may still lead to the old file, but never to a torn one.
    CONTENT = auto()
    CONTENT_AND_NAME = auto()


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for JSON. A reader sees the first of two equal keys, and a parser takes the last."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} appears twice")
        table[key] = value
    return table


def parse_json(
    path: str, content: bytes, failure: Failure, parse_float: Callable[[str], object] = float
) -> dict[str, Any]:
    try:
        document = json.loads(content, object_pairs_hook=without_repeats, parse_float=parse_float)
    except UnicodeDecodeError as error:
        raise failure(f"{path}: is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise failure(f"{path}: is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise failure(f"{path}: should hold one JSON object.")
    return document


def read_capped(path: str | os.PathLike[str], mebibytes: int, failure: Failure) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read((mebibytes << 20) + 1)
    except OSError as error:
        raise failure(f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > mebibytes << 20:
        raise failure(f"{path}: is larger than {mebibytes} MiB, the limit for such a file.")
    return content


def read_json(path: str | os.PathLike[str], failure: Failure) -> dict[str, Any]:
    return parse_json(os.fspath(path), read_capped(path, _MAX_JSON_MEBIBYTES, failure), failure)


def private_opener(path: str, flags: int) -> int:
    """For `open`: a new file is for the user's eyes only."""
    return os.open(path, flags, 0o600)


def write_atomically(
    path: str | os.PathLike[str],
    content: bytes | Iterable[bytes],
    *,
    mode: int | None = 0o600,
    sync: Sync = Sync.NOTHING,
    overwrite: bool = True,
) -> None:
    """A reader finds the old file or all of the new one. A link at `path` is replaced, not followed.

    A `mode` of None leaves it to the umask. Without `overwrite`, the first writer wins, and the others get
    FileExistsError.
    """
    folder = os.path.dirname(path) or "."
    draft = os.path.join(folder, f".executor-{os.urandom(6).hex()}")
    try:
        with open(draft, "xb", opener=None if mode is None else private_opener) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            if sync is not Sync.NOTHING:
                sync_file(file)
        if overwrite:
            os.replace(draft, path)
        else:
            os.link(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)
    if sync is Sync.CONTENT_AND_NAME:
        sync_folder(folder)


def write_private(path: str | os.PathLike[str], chunks: Iterable[bytes], failure: Failure) -> None:
    """Write a file that a person named, atomically and for their eyes only."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise failure(f"{path}: is not a regular file, so it will not be replaced.")
    try:
        write_atomically(path, chunks)
    except OSError as error:
        raise failure(f"{path}: cannot be written: {error.strerror}.") from None


def sync_file(file: BinaryIO) -> None:
    file.flush()
    sync_to_disk(file.fileno())


def sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        sync_to_disk(fd)
    finally:
        os.close(fd)
