"""Looking paths up in git's index. The host's git is never run on a workspace: its config can execute."""

import hashlib
from collections.abc import Iterator

_STAT_BYTES = 40
_EXTENDED = 0x4000


def _entries(index: bytes, hash_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    version, count = int.from_bytes(index[4:8]), int.from_bytes(index[8:12])
    at, path = 12, b""
    for _ in range(count):
        flags_at = at + _STAT_BYTES + hash_bytes
        flags = int.from_bytes(index[flags_at : flags_at + 2])
        name_at = flags_at + (4 if flags & _EXTENDED else 2)
        kept = b""
        if version == 4:
            # How much to drop from the end of the previous path, seven bits to a byte.
            dropped = index[name_at] & 0x7F
            while index[name_at] & 0x80 and dropped <= len(path):
                name_at += 1
                dropped = (dropped + 1) << 7 | index[name_at] & 0x7F
            kept, name_at = path[: len(path) - dropped], name_at + 1
        end = index.index(b"\0", name_at)
        path = kept + index[name_at:end]
        if min(len(path), 0xFFF) != flags & 0xFFF or len(path) > 4096:
            raise ValueError("not an index entry")
        yield path, index[flags_at - hash_bytes : flags_at]
        at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8


def staged_blobs(index: bytes, paths: set[bytes]) -> dict[bytes, bytes]:
    """The object id of each of `paths` that is tracked. An index that cannot be read tracks nothing."""
    if not index.startswith(b"DIRC"):
        return {}
    if index[7:8] != b"\4" and not any(path + b"\0" in index for path in paths):
        return {}
    # The file does not say whether its ids are SHA-1 or SHA-256.
    for hash_bytes in (20, 32):
        try:
            return {path: blob for path, blob in _entries(index, hash_bytes) if path in paths}
        except (ValueError, IndexError):
            continue
    return {}


def is_blob_of(blob: bytes, content: bytes) -> bool:
    algorithm = "sha1" if len(blob) == 20 else "sha256"
    return hashlib.new(algorithm, b"blob %d\0" % len(content) + content).digest() == blob
