"""What undo must know about the files in a git folder. Git itself is never run: its config can execute."""

import re
import struct

_OBJECT = re.compile(
    rb"(?s)(?P<store>(?P<git>(?:.*/)?)(?:lfs/)??objects)/"
    rb"(?:[0-9a-f]{2}(?:/[0-9a-f]{2})?(?:/[0-9a-f]{38,64})?|pack(?:/pack-[0-9a-f]+\.\w+)?)"
)
_HEADER = struct.Struct(">4sII")
_STAT_BYTES = 40
_MODE = slice(24, 28)
_EXTENDED = 0x40


def object_store_of(path: bytes) -> tuple[bytes, bytes] | None:
    """For a path named like an object, a pack or their folder: its store, and its repository's HEAD."""
    match = _OBJECT.fullmatch(path)
    return (match["store"], match["git"].removesuffix(b"lfs/") + b"HEAD") if match else None


def staged_content(index: bytes) -> bytes | None:
    """An index without its caches, which `git status` rewrites. None if it is not an index."""
    for hash_bytes in (20, 32):
        try:
            return _without_caches(index, hash_bytes)
        except (ValueError, IndexError, struct.error):
            continue
    return None


def _without_caches(index: bytes, hash_bytes: int) -> bytes:
    signature, version, count = _HEADER.unpack_from(index)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not an index")
    kept = []
    offset = _HEADER.size
    for _ in range(count):
        start = offset
        flags = start + _STAT_BYTES + hash_bytes
        offset = flags + (4 if index[flags] & _EXTENDED else 2)
        if version == 4:
            # The name follows a variable-length count of bytes to drop from the previous name.
            while index[offset] & 0x80:
                offset += 1
            end = index.index(b"\0", offset + 1)
            offset = end + 1
        else:
            end = index.index(b"\0", offset)
            offset = start + (end - start + 8) // 8 * 8
        kept += [index[start : start + _STAT_BYTES][_MODE], index[start + _STAT_BYTES : end + 1]]
    while offset < len(index) - hash_bytes:
        start = offset
        name, length = struct.unpack_from(">4sI", index, offset)
        offset += 8 + length
        # Git may ignore an extension whose name starts with a capital, but not any other.
        if not name[:1].isupper():
            kept.append(index[start:offset])
    if offset != len(index) - hash_bytes:
        raise ValueError("wrong hash size")
    return b"".join(kept)
