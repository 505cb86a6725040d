"""The paths that the sandbox is changing, and the stamp with which it left each.

A change after that stamp is another program's. So is one that came before the sandbox's first call, and the host
must copy that version before the call destroys it.
"""

from __future__ import annotations

import os
import stat
import time

from executor.guest import claim_log, open_files
from executor.guest.claim_log import ABSENT, CHANGING, CLOCK_TICK_NS, DONE, HEADER, SHARED, record
from executor.guest.owners import ProcessOwners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

# Fewer finished claims than this are not worth forgetting.
_KEPT = 1000
_SECOND = 10**9


def _stamp(status: os.stat_result | None) -> tuple[int, int, int]:
    return claim_log.stamp_of(status.st_mode, status.st_size, status.st_mtime_ns) if status else ABSENT


def _lstat(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


class _Changing:
    """`call` is the last one that named the path. `link` is the inode, if the file has other names."""

    __slots__ = ("call", "holder", "inode", "kind", "link", "owner", "since", "was_unheld")

    def __init__(self, kind: int, owner: bytes, call: object, link: int) -> None:
        self.kind, self.owner, self.call, self.link = kind, owner, call, link
        self.since = time.time_ns()
        # Known once the call has ended and the file has stayed open.
        self.inode = 0
        self.holder = ""
        self.was_unheld = False


class SandboxClaims:
    """`roots` maps each folder that the journal covers to its name there. The caller holds the listener's lock."""

    def __init__(self, log: int, roots: dict[bytes, bytes], skipped: bytes, owners: ProcessOwners) -> None:
        self._log = log
        self._roots = [
            (top + b"/", b"" if name == b"." else name + b"/", name) for top, name in roots.items()
        ]
        self._skipped = skipped + b"/" if skipped else None
        self._owners = owners
        self.changing: dict[bytes, _Changing] = {}
        # Path -> its owner, its stamp, and when it got that.
        self._done: dict[bytes, tuple[bytes, tuple[int, int, int], int]] = {}
        self._forget_at = _KEPT

    def write(self, records: bytes) -> None:
        try:  # noqa: SIM105 - on a full disk the change is kept all the same, as nobody's
            os.write(self._log, records)
        except OSError:
            pass

    def name_of(self, path: bytes) -> bytes | None:
        """None for a path that the journal does not cover."""
        inside = path + b"/"
        if not (self._skipped and inside.startswith(self._skipped)):
            for top, prefix, name in self._roots:
                if inside.startswith(top):
                    return prefix + path[len(top) :] if inside != top else name
        return None

    def _known_until(self) -> int:
        """The journal has a copy of whatever changed before this."""
        header = os.pread(self._log, HEADER.size, 0)
        return int(HEADER.unpack(header)[3]) if len(header) == HEADER.size else 0

    def needs_saving(
        self, path: bytes, status: os.stat_result | None, owner: bytes, probe: bool = True
    ) -> bool:
        """Whether what is at the path may be someone else's work, of which the journal does not know."""
        if changing := self.changing.get(path):
            return changing.owner != owner
        stamp = _stamp(status)
        if done := self._done.get(path):
            if done[1] == stamp:
                return done[0] != owner and done[2] >= self._known_until()
            if done[2] >= self._known_until():
                return not (status and stat.S_ISDIR(status.st_mode))
        if status is None or stat.S_ISDIR(status.st_mode):
            return False
        if status.st_ctime_ns >= self._known_until() - CLOCK_TICK_NS:
            return True
        # A write through a mapping leaves no time and raises no event.
        return probe and stat.S_ISREG(status.st_mode) and bool(open_files.is_open_for_writing(path))

    def any_below_needs_saving(self, folder: bytes, owner: bytes) -> bool:
        known_until = self._known_until() - CLOCK_TICK_NS
        return any(
            status.st_ctime_ns >= known_until and self.needs_saving(path, status, owner, probe=False)
            for path, status in _walk(folder)
        )

    def claim(
        self, path: bytes, status: os.stat_result | None, kind: int, owner: bytes, call: object
    ) -> bytes:
        """Gives the record to write, if any."""
        link = status.st_ino if status and status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode) else 0
        earlier = self.changing.get(path)
        if earlier:
            kind, link = max(kind, earlier.kind), link or earlier.link
        self.changing[path] = _Changing(kind, owner, call, link)
        if earlier and kind == CHANGING and (earlier.owner, earlier.link) == (owner, link):
            return b""
        return record(kind, owner, self.name_of(path) or b"", inode=link)

    def follow_move(self, source: bytes, target: bytes, call: object) -> bytes:
        """A file that is open stays so when its folder is renamed."""
        moved = [(path, each) for path, each in self.changing.items() if path.startswith(source + b"/")]
        return b"".join(
            [
                self.claim(target + path[len(source) :], None, CHANGING, each.owner, call)
                for path, each in moved
            ]
        )

    def hand_over(self, earlier: bytes, later: bytes) -> None:
        """The Python session's open files go with it from call to call."""
        held = [(path, each) for path, each in self.changing.items() if each.owner == earlier]
        self.write(b"".join([self.claim(path, None, CHANGING, later, each.call) for path, each in held]))

    def finish(self, paths: list[bytes], has_ended: Callable[[object], bool], is_last_look: bool) -> None:
        """Stamp those of the paths that the sandbox is done with. `is_last_look`: no process is left to ask."""
        records, writers = [], None
        for path in paths:
            changing = self.changing.get(path)
            if changing is None or not has_ended(changing.call):
                continue
            status, kind = _lstat(path), DONE
            if changing.inode and changing.inode != (status and status.st_ino):
                kind = SHARED
            elif status and stat.S_ISREG(status.st_mode):
                if changing.holder and open_files.holds(changing.holder, status.st_ino):
                    continue
                is_open = open_files.is_open_for_writing(path)
                if is_open is not False:
                    writers = open_files.writers() if writers is None else writers
                    changing.inode = status.st_ino
                    if status.st_ino in writers:
                        records.append(self._note_holder(path, changing, *writers[status.st_ino]))
                        continue
                    # A descriptor that moves between processes can slip past one look.
                    if not (is_last_look or changing.was_unheld):
                        changing.was_unheld = True
                        continue
                    kind = SHARED if is_open else DONE
                status = _lstat(path)
            del self.changing[path]
            self._done[path] = (changing.owner, stamp := _stamp(status), time.time_ns())
            records.append(record(kind, changing.owner, self.name_of(path) or b"", stamp, changing.link))
        if data := b"".join(records):
            self.write(data)

    def _note_holder(self, path: bytes, changing: _Changing, pid: int, place: str) -> bytes:
        """A command may write to a file that a job holds. Once the journal has that, the file is the job's again."""
        changing.was_unheld, owner = False, self._owners.of(pid)
        if owner != changing.owner and changing.since >= self._known_until():
            return b""
        changing.holder = place
        if owner == changing.owner:
            return b""
        changing.owner = owner
        return record(CHANGING, owner, self.name_of(path) or b"", inode=changing.link)

    def forget_old(self) -> None:
        if len(self._done) > self._forget_at:
            known_until = self._known_until() - _SECOND
            self._done = {path: done for path, done in self._done.items() if done[2] >= known_until}
            self._forget_at = max(_KEPT, 2 * len(self._done))

    def rewrite_log(self, first: bytes) -> None:
        """Drop the records that the journal has acted on. The host holds the workspace's lock, so nobody reads."""
        version, generation, consumed, known_until = HEADER.unpack(os.pread(self._log, HEADER.size, 0))
        unread = os.pread(self._log, os.fstat(self._log).st_size, consumed)
        still_changing = [
            record(each.kind, each.owner, self.name_of(path) or b"", inode=each.link)
            for path, each in self.changing.items()
        ]
        header = HEADER.pack(version, generation + 1, HEADER.size, known_until)
        os.ftruncate(self._log, 0)
        self.write(b"".join([header, unread, first, *still_changing]))


def _walk(top: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    folders = [top]
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif status := _lstat(entry.path):
                        yield entry.path, status
        except OSError:
            continue
