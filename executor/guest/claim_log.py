"""The file in which a sandbox says which paths it changes, and for which action. The host's journal reads it.

The guest appends a record before it lets a call go on, so a crash loses none. No command can reach the file.
The journal writes only the header, and the records of what the host does on the sandbox's behalf.
"""

from __future__ import annotations

import stat
import struct
import time

VERSION = 1
# The version; a number that changes when the file is rewritten; how many of its bytes the journal has acted on;
# and the time from which a change may be unknown to the journal.
HEADER = struct.Struct("<IIQq")

# The path is about to change, or is open for writing.
CHANGING = 1
# The same for a folder that is renamed, and so for all that is below it.
MOVING = 2
# The sandbox is done with the path, and has left it with this stamp.
DONE = 3
# The sandbox is done with it, but another program may have written to it meanwhile.
SHARED = 4
# Whatever was still changing has ended.
ALL_DONE = 5
# From here to the next QUIET, a call that can change a file is in progress, whichever path it named.
CALLING, QUIET = 6, 7
# A call could not be understood, so the owner may have changed more than it claims.
MISSED = 8

# The kind, the lengths of the owner and the path that follow, the time, the stamp, and the inode of a hard link.
_RECORD = struct.Struct("<BBHqIqqQ")
# The clock that stamps files is at most this far behind.
CLOCK_TICK_NS = 10_000_000

ABSENT = (0, 0, 0)


def stamp_of(mode: int, size: int, mtime_ns: int) -> tuple[int, int, int]:
    """The host may take the set-id bits off a file, and a folder's size and time only echo its content."""
    if stat.S_ISDIR(mode):
        return mode, 0, 0
    return mode & ~(stat.S_ISUID | stat.S_ISGID), size, max(-(2**63) + 1, min(mtime_ns, 2**63 - 1))


def record(
    kind: int, owner: bytes = b"", path: bytes = b"", stamp: tuple[int, int, int] = ABSENT, inode: int = 0
) -> bytes:
    """`owner` is an action's id. `path` is as the host's index spells it."""
    return _RECORD.pack(kind, len(owner), len(path), time.time_ns(), *stamp, inode) + owner + path


def parse(data: bytes) -> tuple[list[tuple[int, int, bytes, bytes, int, tuple[int, int, int], int]], int]:
    """Each whole record as (its end, kind, owner, path, time, stamp, inode), and how many bytes those took."""
    records, at = [], 0
    while at + _RECORD.size <= len(data):
        kind, owner_length, path_length, moment, mode, size, mtime, inode = _RECORD.unpack_from(data, at)
        path_at = at + _RECORD.size + owner_length
        end = path_at + path_length
        if end > len(data):
            break
        records.append(
            (
                end,
                kind,
                data[at + _RECORD.size : path_at],
                data[path_at:end],
                moment,
                (mode, size, mtime),
                inode,
            )
        )
        at = end
    return records, at
