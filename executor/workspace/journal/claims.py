"""What the sandboxes on a workspace say that they changed. guest/claim_log.py has the format.

Each open sandbox has one file, which is locked while its owner lives. Any process that updates the journal reads
them all, so a job's write is known as such by a second sandbox too, and after a crash.
"""

import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from executor.guest import claim_log
from executor.guest.claim_log import HEADER, record
from executor.util.locks import LockFile
from executor.workspace.tree import Entry, Tree, ancestors

_PREFIX = "journal.claims-"
_SPANS_KEPT = 4096
# How long a process may outlive the last word of its guest.
_DYING_NS = 200_000_000

Stamp = tuple[int, int, int]
Key = TypeVar("Key")


class ClaimState(Enum):
    CHANGING = auto()
    # It ended with a known stamp.
    DONE = auto()
    # It ended, and another program may have written to it meanwhile.
    SHARED = auto()
    # All that is known is the time by which it had ended.
    ENDED = auto()


class Claim(NamedTuple):
    """`owner` is an action's id. `end` is where its last record ends, and `start` where its first did."""

    owner: str
    state: ClaimState
    start: int
    end: int
    time_ns: int
    stamp: Stamp = claim_log.ABSENT
    # Of one that has a stamp: when the sandbox began to change the path.
    began_ns: int = 0


class ClaimFile:
    """The claims in one file that the journal has not acted on yet."""

    def __init__(self, path: str, file: LockFile) -> None:
        self.path = path
        self._file = file
        self._generation = -1
        self._read_to = self._consumed = HEADER.size
        # A record that ends past this came after the present update began to look at the files.
        self._update_began_at = HEADER.size
        self._is_updating = False
        self.paths: dict[bytes, Claim] = {}
        self.folders: dict[bytes, Claim] = {}
        self.inodes: dict[int, Claim] = {}
        self.last_owner: str | None = None
        self.missed: set[str] = set()
        # When calls were in progress. The last span has no end while one still is.
        self._spans: deque[tuple[int, int | None]] = deque(maxlen=_SPANS_KEPT)

    @classmethod
    def create(cls, folder: str) -> "ClaimFile":
        path = os.path.join(folder, _PREFIX + os.urandom(4).hex())
        # Named only once it is locked, so that it is never taken for a dead owner's.
        file = LockFile(draft := os.path.join(folder, f"new-{os.path.basename(path)}"))
        file.acquire()
        os.write(file.fileno(), HEADER.pack(claim_log.VERSION, 0, HEADER.size, 0))
        os.rename(draft, path)
        return cls(path, file)

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def close(self, remove: bool) -> None:
        if remove and not self._file.inherited:
            with suppress(FileNotFoundError):
                os.unlink(self.path)
        self._file.close()

    def is_abandoned(self) -> bool:
        if is_free := self._file.try_acquire(shared=True):
            self._file.release()
        return is_free

    def last_written_ns(self) -> int:
        return os.fstat(self._file.fileno()).st_mtime_ns

    def _append(self, records: bytes) -> None:
        if not records:
            return
        with suppress(OSError), open(self.path, "ab", buffering=0) as file:
            file.write(records)

    def read(self) -> None:
        fd = self._file.fileno()
        header = os.pread(fd, HEADER.size, 0)
        if len(header) < HEADER.size or (fields := HEADER.unpack(header))[0] != claim_log.VERSION:
            # It is damaged. The changes that it would have explained are kept, as nobody's.
            return
        if fields[1] != self._generation:
            self._generation, self._read_to, self._consumed = fields[1], HEADER.size, HEADER.size
            self.paths, self.folders, self.inodes = {}, {}, {}
        while data := os.pread(fd, 1 << 18, self._read_to):
            records, length = claim_log.parse(data)
            for end, kind, owner, path, moment, stamp, inode in records:
                self._take(
                    self._read_to + end, kind, owner.decode(errors="replace"), path, moment, stamp, inode
                )
            self._read_to += length
            if len(data) < 1 << 18:
                break
        if fields[2] > self._consumed:
            self._forget(fields[2])

    def _take(
        self, end: int, kind: int, owner: str, path: bytes, moment: int, stamp: Stamp, inode: int
    ) -> None:
        if kind == claim_log.CALLING:
            if not self._spans or self._spans[-1][1] is not None:
                self._spans.append((moment, None))
        elif kind == claim_log.QUIET:
            self._end_span(moment)
        elif kind == claim_log.MISSED:
            self.missed.add(owner)
        elif kind == claim_log.ALL_DONE:
            self.end_all(moment + _DYING_NS, end)
        elif kind in (claim_log.CHANGING, claim_log.MOVING):
            claim = self.paths[path] = Claim(owner, ClaimState.CHANGING, end, end, moment)
            self.last_owner = owner
            if kind == claim_log.MOVING:
                self.folders[path] = claim
            if inode:
                self.inodes[inode] = claim
        elif kind in (claim_log.DONE, claim_log.SHARED):
            state = ClaimState.DONE if kind == claim_log.DONE else ClaimState.SHARED
            earlier = self.paths.get(path)
            start, began_ns = (
                (earlier.start, earlier.began_ns or earlier.time_ns) if earlier else (end, moment)
            )
            self.paths[path] = Claim(owner, state, start, end, moment, stamp, began_ns)
            if (moved := self.folders.get(path)) and moved.state is ClaimState.CHANGING:
                self.folders[path] = moved._replace(state=ClaimState.ENDED, end=end, time_ns=moment)
            if inode:
                self.inodes[inode] = Claim(owner, ClaimState.ENDED, end, end, moment)

    def _end_span(self, moment: int) -> None:
        if self._spans and self._spans[-1][1] is None:
            self._spans[-1] = (self._spans[-1][0], moment)

    def end_all(self, moment: int, end: int = 0) -> None:
        self._end_span(moment)
        end = end or self._read_to
        _end_changing(self.paths, moment, end)
        _end_changing(self.folders, moment, end)
        _end_changing(self.inodes, moment, end)

    def _forget(self, consumed: int) -> None:
        def is_needed(claim: Claim) -> bool:
            return claim.state is ClaimState.CHANGING or claim.end > consumed

        self._consumed = consumed
        if self.paths:
            self.paths = {path: claim for path, claim in self.paths.items() if is_needed(claim)}
        if self.folders or self.inodes:
            self.folders = {path: claim for path, claim in self.folders.items() if is_needed(claim)}
            self.inodes = {inode: claim for inode, claim in self.inodes.items() if is_needed(claim)}

    def begin_update(self) -> None:
        self.read()
        self._update_began_at, self._is_updating = self._read_to, True

    def end_update(self, began_ns: int) -> None:
        """The journal now has all that changed before `began_ns`."""
        self._is_updating = False
        if self._generation >= 0:
            header = HEADER.pack(claim_log.VERSION, self._generation, self._update_began_at, began_ns)
            with suppress(OSError):
                os.pwrite(self._file.fileno(), header, 0)
            self._forget(self._update_began_at)
            self.last_owner = None

    def about(self, path: bytes, inode: int) -> tuple[Claim, bool] | None:
        """The newest claim that takes in the path, and whether it names that path itself.

        One that ended while the journal was looking at the files may have ended after that look.
        """
        found = self._newest(path, inode)
        if found and found[0].end > self._update_began_at and self._is_updating:
            return found[0]._replace(state=ClaimState.CHANGING), found[1]
        return found

    def _newest(self, path: bytes, inode: int) -> tuple[Claim, bool] | None:
        own = self.paths.get(path)
        if not (self.folders or inode):
            return own and (own, True)
        wider = [self.inodes.get(inode)]
        if self.folders:
            wider += map(self.folders.get, ancestors(path))
        newest = max(filter(None, wider), key=lambda claim: claim.start, default=None)
        if own and (newest is None or own.end >= newest.start):
            return own, True
        return (newest, False) if newest else None

    def was_calling(self, since_ns: int, until_ns: int) -> bool:
        """Whether any call that can change a file was in progress in that time, or nothing is known of it."""
        self.read()
        if len(self._spans) == _SPANS_KEPT and since_ns <= self._spans[0][0]:
            return True
        return any(start <= until_ns and (end is None or end >= since_ns) for start, end in self._spans)

    def claim(self, owner: str, paths: Iterable[bytes], with_folders: bool = False) -> None:
        """For what no guest can claim. `settle` must follow."""
        kind = claim_log.MOVING if with_folders else claim_log.CHANGING
        self._append(b"".join([record(kind, owner.encode(), path) for path in paths]))

    def settle(self, owner: str, paths: Iterable[bytes], tree: Tree) -> None:
        """Say that the owner left these paths as they are now."""
        tree.refresh()
        stamps = {path: stamp_of_entry(tree.get(path)) for path in paths}
        self._append(b"".join([record(claim_log.DONE, owner.encode(), *each) for each in stamps.items()]))

    def note_stopped(self) -> None:
        """The sandbox's last process has gone."""
        self._append(record(claim_log.ALL_DONE))

    def clear(self) -> None:
        """For a file that no guest has open. The caller holds the workspace's lock."""
        self.read()
        if not self.paths:
            os.ftruncate(self._file.fileno(), 0)
            os.pwrite(
                self._file.fileno(), HEADER.pack(claim_log.VERSION, self._generation + 1, HEADER.size, 0), 0
            )


def stamp_of_entry(entry: Entry | None) -> Stamp:
    return claim_log.stamp_of(entry.mode, entry.size, entry.mtime_ns) if entry else claim_log.ABSENT


def _end_changing(claims: dict[Key, Claim], moment: int, end: int) -> None:
    for key, claim in claims.items():
        if claim.state is ClaimState.CHANGING:
            claims[key] = claim._replace(state=ClaimState.ENDED, end=end, time_ns=moment)


class WorkspaceClaims:
    """The files of all sandboxes on one workspace. The caller holds its lock around an update."""

    def __init__(self, folder: str, tree: Tree) -> None:
        self._folder = folder
        self._tree = tree
        self.own: ClaimFile | None = None
        self._others: dict[str, ClaimFile] = {}
        self._abandoned: list[ClaimFile] = []
        self._files: list[ClaimFile] = []

    def open_own(self) -> ClaimFile:
        self.own = ClaimFile.create(self._folder)
        self._files.append(self.own)
        return self.own

    def close(self, is_recorded: bool) -> None:
        """A file with claims that the journal has not recorded is left for the next process."""
        for file in self._files:
            file.close(remove=is_recorded and file is self.own)

    @property
    def any_abandoned(self) -> bool:
        return bool(self._abandoned)

    def find_others(self, gone_by_ns: int) -> None:
        """`gone_by_ns` is a time by which a sandbox whose owner died in an action was gone too."""
        paths = {
            os.path.join(self._folder, name) for name in os.listdir(self._folder) if name.startswith(_PREFIX)
        }
        paths.discard(self.own.path if self.own else "")
        for path in self._others.keys() - paths:
            self._others.pop(path).close(remove=False)
        for path in paths - self._others.keys():
            with suppress(OSError):
                self._others[path] = ClaimFile(path, LockFile(path, os.O_RDWR))
        self._files = [*filter(None, [self.own]), *self._others.values()]
        self._abandoned = [file for file in self._others.values() if file.is_abandoned()]
        for file in self._abandoned:
            file.read()
            file.end_all(max(gone_by_ns, file.last_written_ns() + _DYING_NS))

    def begin_update(self) -> None:
        for file in self._files:
            file.begin_update()

    def read(self) -> None:
        for file in self._files:
            file.read()

    def end_update(self, began_ns: int) -> None:
        for file in self._files:
            file.end_update(began_ns)
        for file in self._abandoned:
            self._files.remove(self._others.pop(file.path))
            file.close(remove=True)
        self._abandoned = []

    @property
    def last_owner(self) -> str | None:
        """An action whose processes have claimed something since the last update."""
        return next((file.last_owner for file in self._files if file.last_owner), None)

    def find(self, path: bytes, inode: int) -> tuple[Claim, bool] | None:
        claims = [found for file in self._files if (found := file.about(path, inode))]
        if len(claims) < 2:
            return claims[0] if claims else None
        # A guest stamps a path a moment after its call, so the sandbox that ended last may not have written last.
        last, names_it = max(claims, key=lambda found: found[0].began_ns or found[0].time_ns)
        if last.state is ClaimState.DONE and last.stamp == stamp_of_entry(self._tree.get(path)):
            return last, names_it
        return max(claims, key=lambda found: _weight(found[0]))


def _weight(claim: Claim) -> tuple[bool, int]:
    return claim.state is ClaimState.CHANGING, claim.time_ns
