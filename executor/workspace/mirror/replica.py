"""The sandbox's end of a mirror. It runs in the guest, and does as the host says."""

from __future__ import annotations

import os
import select
import stat
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress

from executor.guest import processes
from executor.guest.copy_writers import CopyWriters
from executor.guest.owners import ProcessOwners
from executor.guest.protocol import RUN_FOLDER, join, join_pairs, split
from executor.model.errors import WorkspaceError
from executor.util.system import file_system_type, remove_attributes
from executor.workspace.mirror.end import ChangedMeanwhile, MirrorEnd
from executor.workspace.mirror.git_files import GitFolders, GitLocks, Role, name_in
from executor.workspace.mirror.inventory import packed, unpacked
from executor.workspace.mirror.leftovers import clear_around, make_folder, remove
from executor.workspace.mirror.records import GONE, WRITER, Record, batches, decode, flag
from executor.workspace.mirror.sending import is_below
from executor.workspace.mirror.sqlite_files import Outcome, read_image, write_image
from executor.workspace.tree import ROOT, Entry, Tree
from executor.workspace.tree.entry import is_recent, pack, unpack
from executor.workspace.tree.folders import GONE as MISSING
from executor.workspace.tree.open_files import mapped_files

# While the guest waits for a job's transaction, it serves nobody. The next exchange tries again.
_SECONDS_FOR_A_DATABASE = 0.5
# In the volume for the sandbox's own additions, which is always kept.
_INVENTORY = "/opt/executor/inventory"
_LARGEST_INVENTORY = 256 << 20
# In the second byte of a stamp.
_FOLDER_BITS = stat.S_IFDIR >> 8
# ext4, XFS, Btrfs, F2FS and ZFS.
_TRUE_STAMPS = (0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1)


def _is_open(location: bytes) -> bool:
    """Whether a job or the Python session has the file open."""
    for pid in processes.pids() - {os.getpid()}:
        with suppress(OSError):
            for number in os.listdir(b"/proc/%d/fd" % pid):
                with suppress(OSError):
                    if os.readlink(b"/proc/%d/fd/%b" % (pid, number)) == location:
                        return True
    return False


class SandboxEnd(MirrorEnd):
    def __init__(
        self, number: int, tree: Tree, skipped: Collection[bytes], owner: tuple[int, int], notes_folder: str
    ) -> None:
        super().__init__(number, tree, skipped, owner, notes_folder)
        self._declined: list[bytes] = []
        self._is_taking = False
        # What an earlier sandbox changed or left, until the host has confirmed or replaced it.
        self._unconfirmed: set[bytes] = set()

    def take_over(self, listed: dict[bytes, bytes] | None) -> bytes:
        """Of a kept copy. Says which of the `listed` paths are missing, and which paths are not as listed."""
        self._refresh()
        present = self.tree.stamps()
        with self.tree.folders() as folders:
            # Elsewhere an inode's number may be made up, or a write through a mapping may leave no ctime.
            trusted = (listed or {}) if file_system_type(folders.open(ROOT)) in _TRUE_STAMPS else {}
        changed = {}
        for path in sorted(path for path, stamp in present.items() if trusted.get(path) != stamp):
            entry = unpack(present[path])
            if is_below(path, self.skipped):
                del present[path]
            elif entry.is_folder or (entry.is_file and self._is_plain(path, entry)) or entry.is_symlink:
                # The device's number can change with a restart of the engine's machine.
                if path not in trusted or trusted[path] != pack(
                    entry._replace(device=unpack(trusted[path]).device)
                ):
                    changed[path] = b"%d" % entry.size
            else:
                del present[path]
                os.unlink(self._location(path))
        # A folder's stamp has no ctime.
        for path in [path for path, stamp in present.items() if stamp[1] & 0xF0 == _FOLDER_BITS]:
            self._remove_attributes(path)
        self._agreed, self._unconfirmed = present, set(changed)
        self._cursor.pending.clear()
        self.settle()
        missing = (listed or {}).keys() - present.keys()
        return join(flag(b"listed", listed is not None), join(*missing), join_pairs(changed))

    def _is_plain(self, path: bytes, entry: Entry) -> bool:
        """Whether its content and mode are all that there is to a file."""
        self._found(path)
        try:
            has_more = remove_attributes(self._location(path))
        except PermissionError:
            return False
        return entry.links == 1 and not (has_more or entry.mode & (stat.S_ISUID | stat.S_ISGID))

    def _remove_attributes(self, folder: bytes) -> None:
        try:
            remove_attributes(self._location(folder))
        except PermissionError:
            self._permissions.loosen(folder, stat.S_IRWXU)
            remove_attributes(self._location(folder))

    def inventory(self) -> dict[bytes, bytes]:
        """Call once the copy is filled. What the host has not confirmed goes first."""
        for path in sorted(self._unconfirmed, reverse=True):
            with suppress(NotADirectoryError):
                self._remove(path, self._found(path))
        self.settle()
        stamps, now = self._agreed.copy(), time.time_ns()
        for path in self._cursor.pending.intersection(stamps):
            # A command could still write it within the same tick of the clock.
            if is_recent((entry := unpack(stamps[path])).ctime_ns, now):
                stamps[path] = pack(entry._replace(ctime_ns=-1))
        return stamps

    def _agree(self, path: bytes) -> None:
        super()._agree(path)
        self._unconfirmed.discard(path)

    def _forget(self, path: bytes) -> None:
        super()._forget(path)
        self._unconfirmed.discard(path)

    @property
    def _is_polled(self) -> bool:
        return self.tree.fileno() is None or bool(self.tree.polled)

    def may_have_changed(self) -> bool:
        events = self.tree.fileno()
        if events is None or self._is_polled or self._cursor.pending or self.resend:
            return True
        poller = select.poll()
        poller.register(events, select.POLLIN)
        return bool(poller.poll(0))

    def _stamp(self, path: bytes) -> bytes | None:
        stamp, loosened = super()._stamp(path), self._permissions.loosened.get(path)
        return pack(unpack(stamp)._replace(mode=loosened[1])) if stamp and loosened else stamp

    def _refresh(self, suspects: Collection[bytes] = ()) -> None:
        tree = self.tree
        for root in tree.roots.values():
            make_folder(root)
        tree.refresh(suspects)
        while opened := [path for path in tree.unreadable if self._permissions.loosen(path, stat.S_IRWXU)]:
            tree.refresh(opened)

    def changes(self, reread: bool, writers: CopyWriters | None = None) -> Iterator[Record]:
        """With `reread`, also in files that a process has mapped, which change with no event."""
        mapped = mapped_files(self.tree, processes.pids()) if reread else set()
        try:
            # Without inotify, as on gVisor, nothing tells that a mapping has been written and closed.
            self._refresh(mapped | self._in_doubt if self._is_polled else mapped)
            self._in_doubt |= mapped
            for record in self.outgoing():
                if writers and not record.offset and (writer := writers.of(self._location(record.path))):
                    yield Record(WRITER, self.number, record.path, data=writer)
                yield record
            if reread:
                # A process may have mapped a file since the first look.
                self._in_doubt |= mapped | mapped_files(self.tree, processes.pids())
        finally:
            self.settle()

    def apply(self, record: Record) -> None:
        if not self._is_taking:
            # The tree says where the repositories are.
            self._refresh()
            self._git, self._is_taking = GitFolders(self.tree), True
        super().apply(record)

    def settle(self) -> None:
        self._is_taking = False
        super().settle()

    def take_declined(self) -> list[bytes]:
        """The paths that have changed here too. The host settles that when it gets them."""
        declined, self._declined = self._declined, []
        return [b"%c%b" % (self.number, path) for path in declined]

    def _may_replace(self, path: bytes, found: Entry | None) -> bool:
        return path not in self.resend and super()._may_replace(path, found)

    def _commit(self, git_folder: bytes, held: dict[bytes, list[Record]], is_last: bool) -> None:
        """All or nothing. A lock that outlasts the wait is passed over: a killed git leaves one for good."""
        with closing(GitLocks(self.tree, git_folder)) as locks:
            locks.take([b"index", b"HEAD", *(name_in(git_folder, path) for path in held)])
            self._refresh()
            unsent = any(
                role is Role.STATE or not is_there for _, role, is_there in self._unsent_in(git_folder)
            )
            is_owed = any(self._git.around(path) == git_folder for path in (*self.resend, *self._wanted))
            if unsent or is_owed or git_folder in self._lacking:
                self._declined += held
            else:
                self._take_in_order(held, locks)

    def _read_image(self, path: bytes, image: int) -> Outcome:
        return read_image(self._location(path), image, _SECONDS_FOR_A_DATABASE)

    def _write_image(self, path: bytes, image_path: bytes, expected: bytes) -> Outcome:
        location = self._location(path)
        return write_image(
            location, self._location(image_path), expected, _is_open(location), _SECONDS_FOR_A_DATABASE
        )

    def _remove_folder(self, path: bytes) -> None:
        """With whatever never leaves the sandbox, such as a socket, unless a job has written in it."""
        if any(is_below(place, {path}) for place in self.skipped):
            return
        try:
            super()._remove_folder(path)
        except OSError:
            self._refresh()
            for inside in self._cursor.pending:
                if (
                    is_below(inside, {path})
                    and (stamp := self._stamp(inside))
                    and not self._stays_here(inside)
                ):
                    entry = unpack(stamp)
                    if not (entry.is_folder or self._is_as_agreed(inside, entry)):
                        raise ChangedMeanwhile from None
            remove(self._location(path))

    def _stays_here(self, path: bytes) -> bool:
        return bool(self._database_of(path)) or self._git.role(path) is Role.LOCAL

    def _could_not_apply(self, record: Record, error: OSError) -> None:
        # The second: a job has just put something else in the place of a folder above it.
        if not (isinstance(error, ChangedMeanwhile) or error.errno in MISSING):
            raise OSError(error.errno, error.strerror, os.fsdecode(record.path))
        if record.kind == GONE and error.errno in MISSING:
            self._forget(record.path)
        else:
            self._declined.append(record.path)


_copies: list[SandboxEnd] = []
# Those whose changes the host fetches after every action.
_followed: list[SandboxEnd] = []
_writers: CopyWriters | None = None
_indexed: dict[bytes, Tree] = {}
_leaving: Iterator[tuple[list[bytes], bool]] = iter(())


def _tree_of(roots: list[bytes], watch: bool, skipped: Collection[bytes] = ()) -> Tree:
    first, *extra = map(os.fsdecode, roots)
    return Tree(first, extra, watch=watch, skipped=skipped)


def _index(roots: list[bytes]) -> None:
    """Ahead of `open`, and only where no link has taken the place of a folder."""
    if all(os.path.realpath(root) == root and os.path.isdir(root) for root in roots):
        _indexed[join(*roots)] = _tree_of(roots, watch=True)


def _open(digest: bytes, volumes: list[bytes], folders: list[list[bytes]]) -> list[bytes]:
    """With `volumes`, they may hold an earlier sandbox's copy."""
    listed = _read_inventory(digest) if digest else {}
    all_roots = [root for _, roots, _ in folders for root in split(roots)]
    for volume in volumes:
        clear_around(volume, all_roots)
    for root in all_roots:
        make_folder(root)
    for watch, roots, others in folders:
        skipped = set(split(others))
        tree = _indexed.pop(roots, None) or _tree_of(split(roots), bool(watch), skipped)
        _copies.append(SandboxEnd(len(_copies), tree, skipped, (os.getuid(), os.getgid()), RUN_FOLDER))
        if watch:
            _followed.append(_copies[-1])
    while _indexed:
        _indexed.popitem()[1].close()
    return [copy.take_over(listed.get(copy.tree.roots[ROOT])) for copy in _copies if volumes]


def _read_inventory(digest: bytes) -> dict[bytes, dict[bytes, bytes]]:
    with suppress(OSError):
        status = os.lstat(_INVENTORY)
        if stat.S_ISREG(status.st_mode) and status.st_size < _LARGEST_INVENTORY:
            with open(_INVENTORY, "rb") as file:
                return unpacked(digest, file.read())
    return {}


def _write_inventory() -> bytes:
    digest, data = packed({copy.tree.roots[ROOT]: copy.inventory() for copy in _copies})
    with open(_INVENTORY, "xb") as file:
        file.write(data)
    return digest


def _put(more: bytes, batch: list[bytes]) -> list[bytes]:
    """After the last batch, gives the files whose content must follow, and the paths that were declined."""
    for record in map(decode, batch):
        _copies[record.folder].apply(record)
    wanted, declined = [], []
    for copy in () if more else _copies:
        try:
            copy.finish()
        finally:
            copy.settle()
        wanted += copy.take_wanted()
        declined += copy.take_declined()
    return [join(*wanted), join(*declined)]


def _answer(name: bytes, arguments: list[bytes]) -> list[bytes]:
    global _leaving
    if name == b"open":
        return _open(arguments[0], split(arguments[1]), [split(folder) for folder in arguments[2:]])
    if name == b"index":
        _index(arguments)
        return []
    if name == b"list":
        return [_write_inventory()]
    if name == b"put":
        return _put(arguments[0], arguments[1:])
    if name == b"changes":
        numbers, reread, *wanted = arguments
        if _writers and not wanted:
            _writers.begin_exchange()
        for item in wanted:
            _copies[item[0]].resend.add(item[1:])
        _leaving = batches(
            record for number in numbers for record in _copies[number].changes(bool(reread), _writers)
        )
    batch, more = next(_leaving)
    return [flag(b"more", more), *batch]


def follow_writers(owners: ProcessOwners) -> Callable[..., None]:
    """Gives what the listener must tell of each call."""
    global _writers
    _writers = CopyWriters(owners)
    return _writers.hear


def is_unchanged() -> bool:
    """Spares the host a round trip after most commands."""
    return not any(copy.may_have_changed() for copy in _followed)


def handle(fields: list[bytes]) -> list[bytes]:
    """The first field of the reply says what went wrong, if anything did."""
    try:
        return [b"", *_answer(fields[0], fields[1:])]
    except (OSError, RecursionError, WorkspaceError) as error:
        return [os.fsencode(str(error))]
