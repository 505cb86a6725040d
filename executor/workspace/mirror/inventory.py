"""What each end had when a sandbox was opened, before any command ran. The next opening starts from that.

The sandbox's inventory lies in the copy, where a command can change it, so the host keeps its digest. A file counts
as unchanged only by its inode and ctime, which no command can set.
"""

from __future__ import annotations

import hashlib
import marshal
from typing import Any

# Change it when the meaning of an inventory changes. One of another version is passed over.
_HEADER = b"inventory 1\n"
DIGEST_BYTES = 32


def packed(content: dict[bytes, Any]) -> tuple[bytes, bytes]:
    """Its digest, and its bytes."""
    # Version 2 of the format reads the same in every Python.
    data = _HEADER + marshal.dumps(content, 2)
    return hashlib.sha256(data).digest(), data


def unpacked(digest: bytes, data: bytes) -> dict[bytes, Any]:
    """Empty unless the bytes are those that `packed` gave."""
    if not data.startswith(_HEADER) or hashlib.sha256(data).digest() != digest:
        return {}
    return dict(marshal.loads(memoryview(data)[len(_HEADER) :]))
