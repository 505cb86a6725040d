"""Git's index, in versions 2 to 4: what is staged."""

import struct
from collections.abc import Iterator

_HEADER = struct.Struct(">4sII")
_EXTENSION = struct.Struct(">4sI")
# The file does not say whether its object names are SHA-1 or SHA-256.
_NAME_SIZES = (20, 32)
_MALFORMED = (ValueError, IndexError, struct.error)
_STAT_BYTES = 40
_MODE_AT = 24
_EXTENDED = 0x4000
_INTENT_TO_ADD = 0x20
_LONGEST_PATH = 4096


def _entries(index: bytes, name_bytes: int) -> Iterator[tuple[bytes, int, int, int]]:
    """Each entry's path, and three offsets: its start, the end of its flags, and its end."""
    signature, version, count = _HEADER.unpack_from(index)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not an index")
    start, path = _HEADER.size, b""
    for _ in range(count):
        at = start + _STAT_BYTES + name_bytes
        flags = index[at] << 8 | index[at + 1]
        flags_end = at + (4 if flags & _EXTENDED else 2)
        if version == 4:
            # How much to drop from the end of the previous path, seven bits to a byte.
            at = flags_end
            dropped = index[at] & 0x7F
            while index[at] & 0x80 and dropped <= len(path):
                at += 1
                dropped = (dropped + 1) << 7 | index[at] & 0x7F
            if dropped > len(path):
                raise ValueError("not an index entry")
            end = index.index(b"\0", at + 1) + 1
            path = path[: len(path) - dropped] + index[at + 1 : end - 1]
        else:
            at = index.index(b"\0", flags_end)
            path, end = index[flags_end:at], start + (at - start + 8) // 8 * 8
        length = len(path)
        if flags & 0xFFF != (length if length < 0xFFF else 0xFFF) or length > _LONGEST_PATH:
            raise ValueError("not an index entry")
        yield path, start, flags_end, end
        start = end


def staged_blobs(index: bytes, paths: set[bytes]) -> dict[bytes, bytes]:
    """The object name of each of `paths` whose content is staged. An index that cannot be read stages nothing."""
    if index[7:8] != b"\4" and not any(path + b"\0" in index for path in paths):
        return {}
    for name_bytes in _NAME_SIZES:
        try:
            return dict(_blobs(index, name_bytes, paths))
        except _MALFORMED:
            continue
    return {}


def _blobs(index: bytes, name_bytes: int, paths: set[bytes]) -> Iterator[tuple[bytes, bytes]]:
    for path, start, flags_end, _ in _entries(index, name_bytes):
        if path in paths:
            fields = index[start + _STAT_BYTES : flags_end]
            extended_flags = fields[name_bytes + 2 :]
            # `git add -N` lists a path, and stores none of its content.
            if not (extended_flags and extended_flags[0] & _INTENT_TO_ADD):
                yield path, fields[:name_bytes]


def staged_content(index: bytes) -> bytes | None:
    """An index without its caches, which `git status` rewrites. None if it is not an index."""
    for name_bytes in _NAME_SIZES:
        try:
            return _without_caches(index, name_bytes)
        except _MALFORMED:
            continue
    return None


def _without_caches(index: bytes, name_bytes: int) -> bytes:
    kept: list[bytes] = []
    at = _HEADER.size
    for path, start, flags_end, end in _entries(index, name_bytes):
        mode_at = start + _MODE_AT
        kept += (index[mode_at : mode_at + 4], index[start + _STAT_BYTES : flags_end], path, b"\0")
        at = end
    checksum_at = len(index) - name_bytes
    while at < checksum_at:
        name, length = _EXTENSION.unpack_from(index, at)
        end = at + _EXTENSION.size + length
        # Git may ignore an extension whose name starts with a capital, but not any other.
        if not name[:1].isupper():
            kept.append(index[at:end])
        at = end
    if at != checksum_at:
        raise ValueError("wrong size of object name")
    return b"".join(kept)
