"""The host's end of a mirrored folder.

Invariant: nothing hidden is sent, and whatever arrives is checked. It lands only inside the folder, never
through a link, never on a protected path, and never on what a person changed meanwhile.
"""

import errno
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, suppress

from executor.guest.protocol import split, split_pairs
from executor.util.spelling import folded
from executor.workspace.hiding import Cover
from executor.workspace.mirror import databases
from executor.workspace.mirror.aliases import Aliases
from executor.workspace.mirror.end import ChangedMeanwhile, MirrorEnd
from executor.workspace.mirror.git_files import Role, name_in
from executor.workspace.mirror.git_host import LockedRepository, content_of
from executor.workspace.mirror.git_merge import GitMerge
from executor.workspace.mirror.records import DIGEST_BYTES, FILE, FOLDER, GONE, LINK, SAME, WRITER, Record
from executor.workspace.mirror.sending import is_below
from executor.workspace.mirror.sqlite_files import LOG, Outcome
from executor.workspace.tree import Entry, Folders, Tree, child_of, parent_of
from executor.workspace.tree.entry import pack, stamp_of, unpack
from executor.workspace.tree.holders import holders_of

# Why a change was not taken. Anything else is the system's own word for it.
PROTECTED, OUTWARD_LINK, CHECKOUT_KEPT, GIT_LOCKED = (
    "protected",
    "outward link",
    "checkout kept",
    "git locked",
)
# Why a change was taken under another name.
CONFLICT, REF_CONFLICT, SAME_NAME = SET_ASIDE = ("conflict", "ref conflict", "same name")

_CLOSED = Cover(b"")
_UNKNOWN = Entry(0, 0, 0, 0, 0, 0, 0, 0, 0)
_MAX_NAME_BYTES = 255
# What a merge needs the agreed content of. A new repository's files are known by name alone.
_MERGED = re.compile(rb"(?:^|/)(?:(index|packed-refs|reftable/[^/]+)$|HEAD$|refs/)")
_LONGEST_REF_FILE = 1024
_LONGEST_ACTION_ID = 64

BeforeChange = Callable[[bytes, str], None]
# The agreed stamps, and the paths whose content a merge needs.
Inventory = tuple[dict[bytes, bytes], list[bytes]]


class HostEnd(MirrorEnd):
    def __init__(
        self,
        number: int,
        tree: Tree,
        skipped: Collection[bytes],
        owner: tuple[int, int],
        notes_folder: str,
        bounds: tuple[str, ...],
    ) -> None:
        """No link may lead out of `bounds`, if there are any. The first is where the sandbox has this folder."""
        super().__init__(number, tree, skipped, owner, notes_folder)
        self._bounds = tuple(map(os.fsencode, bounds))
        self._covers: Mapping[bytes, Cover] = {}
        self._protected: set[bytes] = set()
        # What the sandbox's user could not read. Only a host that runs as root can.
        self._closed: set[bytes] = set()
        # Whether a path, with this stamp, may hold a secret that has not been looked at yet.
        self.is_unjudged: Callable[[bytes, bytes], bool] = lambda path, stamp: False
        self.before_change: BeforeChange = lambda path, writer: None
        # The guest's word on who wrote each path of this exchange, and on the change in hand.
        self._writers: dict[bytes, str] = {}
        self._writer_in_hand = ""
        # (why, path), to be told.
        self.refusals: list[tuple[str, bytes]] = []
        # Path -> where the sandbox's version is kept, until the sandbox has taken the workspace's.
        self._set_aside: dict[bytes, bytes] = {}
        self._aliases = Aliases(tree, self._writer.folders, self._beside)

    def protect(self, covers: Mapping[bytes, Cover], read_only: Collection[bytes]) -> None:
        for path in {*covers, *self._covers}:
            if covers.get(path) != self._covers.get(path) and path in self.tree:
                self.resend.add(path)
        self._covers = covers
        self._protected = set(map(folded, (*covers, *read_only, *self.skipped)))

    def take_over(self, inventory: Inventory | None, report: bytes) -> None:
        """Start from a kept copy. `report` says how that differs from the guest's own inventory."""
        is_listed, missing, changed = split(report)
        if is_listed and not inventory:
            raise ValueError("it has an inventory that the host lacks")
        agreed, bases = inventory if inventory and is_listed else ({}, [])
        for path in split(missing):
            agreed.pop(path, None)
        for path, size in split_pairs(changed).items():
            if not self._is_inside(path):
                raise ValueError(f"it named the path {os.fsdecode(path[:200])!r}")
            agreed[path] = pack(_UNKNOWN._replace(size=int(size)))
        present = self.tree.stamps()
        differing = {path for path, stamp in present.items() if agreed.get(path) != stamp}
        for path in differing.intersection(agreed):
            entry, earlier = unpack(present[path]), unpack(agreed[path])
            # A database's copy includes its log.
            may_be_same = entry.size == earlier.size or earlier.ctime_ns == -1 or path + LOG in present
            if entry.is_file and may_be_same:
                # Its digest is sent first.
                agreed[path] = present[path]
                self._in_doubt.add(path)
        self._agreed = agreed
        self._cursor.pending = differing | (agreed.keys() - present.keys())
        with self.tree.folders() as folders:
            for path in set(bases).intersection(agreed) - self._cursor.pending:
                with suppress(OSError), folders.reading(path) as descriptor:
                    if stamp_of(os.fstat(descriptor)) == agreed[path]:
                        self._note_base(path, descriptor)
                if path not in self._bases:
                    self.resend.add(path)

    def inventory(self) -> Inventory:
        """Where the copy is not simply the file with that stamp, the stamp is spoiled."""
        stamps = self._agreed.copy()
        for path in {
            *self._in_doubt,
            *self.resend,
            *self._covers,
            *self._closed,
            *self._databases,
        } & stamps.keys():
            stamps[path] = pack(unpack(stamps[path])._replace(ctime_ns=-1))
        return stamps, list(self._bases)

    def _is_closed(self, entry: Entry) -> bool:
        uid, gid = self._owner
        needed = 0o5 if entry.is_folder else 0o4
        granted = entry.mode >> 3 if entry.gid == gid else entry.mode
        return entry.uid != uid and granted & needed != needed

    def _all_below(self, top: bytes) -> list[bytes]:
        """With `top` itself, and each folder before what it holds."""
        paths = [top]
        for path in paths:
            paths += self.tree.children(path)
        return paths

    def _resend_all(self, top: bytes) -> None:
        self.resend.update(self._all_below(top))

    def note_delivered(self) -> None:
        """Call after a round of `outgoing`, once what the sandbox declined is taken back."""
        for path in self._set_aside.keys() & self._before_sending.keys():
            del self._set_aside[path]

    def _describe(
        self, folders: Folders, path: bytes, sources: dict[tuple[int, int, int], bytes] | None
    ) -> Iterator[Record]:
        stamp = self._stamp(path) or b""
        entry = unpack(stamp)
        if is_below(parent_of(path), self._closed):
            return
        if self._is_closed(entry):
            self._closed.add(path)
            yield from (
                self._gone(each) for each in reversed(self._all_below(path)[1:]) if each in self._agreed
            )
        elif path in self._closed:
            self._closed.remove(path)
            self._resend_all(path)
        cover = _CLOSED if path in self._closed else self._covers.get(path)
        if cover is None:
            yield from super()._describe(folders, path, sources)
        else:
            self._note_sent(path, stamp)
            kind, mode = (FOLDER, 0o755) if entry.is_folder else (FILE, cover.mode)
            yield Record(kind, self.number, path, mode, entry.mtime_ns, data=cover.content)

    def _stamp(self, path: bytes) -> bytes | None:
        return self.tree.stamp(path) if path in self._covers else super()._stamp(path)

    def _describe_file(
        self, descriptor: int, path: bytes, sources: dict[tuple[int, int, int], bytes] | None
    ) -> Iterator[Record]:
        for record in super()._describe_file(descriptor, path, sources):
            if self.is_unjudged(path, stamp_of(os.fstat(descriptor))):
                self.take_back(path)
                return
            yield record
        self._note_base(path, descriptor)

    def _note_base(self, path: bytes, descriptor: int) -> None:
        if match := _MERGED.search(path):
            size = os.fstat(descriptor).st_size
            may_be_long = match[1] and (match[1] != b"index" or os.pread(descriptor, 4, 0) == b"DIRC")
            if may_be_long or size < _LONGEST_REF_FILE:
                self._bases[path] = os.pread(descriptor, size, 0)

    def _note_arrival(self, path: bytes, database_digest: bytes | None) -> None:
        super()._note_arrival(path, database_digest)
        if _MERGED.search(path):
            with suppress(OSError), self._writer.folders.reading(path) as descriptor:
                self._note_base(path, descriptor)

    def _read_image(self, path: bytes, image: int) -> Outcome:
        return databases.read_image(self._location(path), image)

    def _write_image(self, path: bytes, image_path: bytes, expected: bytes) -> Outcome:
        is_open = bool(holders_of(self.tree, [path]))
        return databases.write_image(self._location(path), self._location(image_path), expected, is_open)

    def _is_inside(self, path: bytes) -> bool:
        root = self.tree.root_of(path)
        names = path.removeprefix(child_of(root, b"")).split(b"/") if root and path != root else [b""]
        return b"\0" not in path and not any(name in (b"", b".", b"..") for name in names)

    def _is_protected(self, path: bytes) -> bool:
        return is_below(folded(path), self._protected) or is_below(path, self._closed)

    def _leads_out(self, path: bytes, target: bytes) -> bool:
        """A `..` after a name could follow another link, so it counts as leading out."""
        names = [name for name in target.split(b"/") if name not in (b"", b".")]
        if b".." in names[names.count(b"..") :]:
            return True
        place = os.path.normpath(os.path.join(self._bounds[0], parent_of(path), target))
        return not any((place + b"/").startswith(top + b"/") for top in self._bounds)

    def apply(self, record: Record) -> None:
        if not self._is_inside(record.path) or (record.kind == LINK and b"\0" in record.data):
            raise ValueError(f"it named the path {os.fsdecode(record.path[:200])!r}")
        if record.kind == WRITER:
            self._writers[record.path] = record.data[:_LONGEST_ACTION_ID].decode(errors="replace")
        else:
            super().apply(record)

    def _take(self, record: Record) -> None:
        path = record.path
        self._writer_in_hand = self._writers.get(path, "")
        if record.kind == GONE and not self._aliases.is_exact(path):
            # What it finds is another's. If the path was set aside, that copy stays.
            self._forget(path)
            return
        place = path if record.kind == GONE else self._aliases.place(path)
        if record.kind == SAME and place != path and record.data[DIGEST_BYTES:] == path:
            self._wanted.append(path)
        else:
            super()._take(record._replace(path=place))

    def _apply(self, record: Record) -> None:
        path = record.path
        if self._is_protected(path):
            raise OSError(errno.EROFS, PROTECTED)
        if record.kind == LINK and self._bounds and self._leads_out(path, record.data):
            found = self._found(path)
            if found and found.is_symlink and self._writer.folders.readlink(path) == record.data:
                return
            self.refusals.append((OUTWARD_LINK, path))
            record = Record(GONE, self.number, path)
        if record.kind != GONE or path in self._agreed:
            super()._apply(record)

    def _before_change(self, path: bytes) -> None:
        self.before_change(path, self._writer_in_hand)

    def _beside(self, path: bytes) -> bytes:
        """A job that goes on writing before it has the workspace's version fills no folder with copies."""
        earlier = self._set_aside.get(path)
        with suppress(OSError):
            if earlier and self._may_replace(earlier, self._found(earlier)):
                return earlier
        ending = b".sandbox-" + os.urandom(3).hex().encode()
        # Cut between two letters: macOS refuses a name that is not UTF-8.
        name = os.path.basename(path)
        if len(name + ending) > _MAX_NAME_BYTES:
            name = name[: _MAX_NAME_BYTES - len(ending)].decode(errors="ignore").encode()
        self._set_aside[path] = child_of(parent_of(path), name + ending)
        return self._set_aside[path]

    def _place_for_conflict(self, path: bytes) -> bytes:
        # An object's name says what it holds, and the rest there is a cache.
        if self._git.role(path) is Role.OBJECT:
            raise ChangedMeanwhile
        beside = self._beside(path)
        self._resend_all(path)
        self.resend.add(beside)
        self.refusals.append((CONFLICT, beside))
        return beside

    def _may_take_from(self, source: bytes) -> bool:
        is_open = self._is_inside(source) and not self._is_protected(source) and source in self._agreed
        return is_open and self._aliases.is_exact(source) and self._may_replace(source, self._found(source))

    def _could_not_apply(self, record: Record, error: OSError) -> None:
        """The sandbox's copy is put back as the workspace has it."""
        self._resend_all(record.path)
        is_object = isinstance(error, ChangedMeanwhile) and self._git.role(record.path) is Role.OBJECT
        # A folder stays for the sake of what is protected in it, and that is told.
        if not (is_object or (record.kind == GONE and error.errno == errno.ENOTEMPTY)):
            self.refusals.append((error.strerror or str(error), record.path))

    def take_wanted(self) -> list[bytes]:
        known_as = {place: path for path, place in self._aliases.displaced().items()}
        self._wanted = [known_as.get(place, place) for place in self._wanted]
        return super().take_wanted()

    def settle(self) -> None:
        try:
            self._drop_draft()
            self._settle_aliases()
        finally:
            self._aliases, self._writers = Aliases(self.tree, self._writer.folders, self._beside), {}
            super().settle()

    def _settle_aliases(self) -> None:
        """Where the other spelling has gone meanwhile, the sandbox only renamed it."""
        displaced = self._aliases.displaced()
        for wanted, substitute in sorted(self._aliases.substitutes.items(), reverse=True):
            inside = {path: place for path, place in displaced.items() if is_below(place, {substitute})}
            with suppress(OSError):
                if self._found(substitute) and not (self._found(wanted) or self._is_protected(wanted)):
                    moved = {path: wanted + place.removeprefix(substitute) for path, place in inside.items()}
                    self._rename(substitute, wanted, {inside[path]: moved[path] for path in inside})
                    displaced |= moved
                elif substitute in self._agreed:
                    self.refusals.append((SAME_NAME, substitute))
        for path, place in displaced.items():
            if path != place:
                self.resend |= {path, place}

    def _rename(self, substitute: bytes, wanted: bytes, moves: Mapping[bytes, bytes]) -> None:
        for path in moves.values():
            self.before_change(path, self._writers.get(path, ""))
        self._writer.move(substitute, wanted)
        self._writer.close()
        del self._set_aside[wanted]
        for old, new in moves.items():
            self._cursor.pending.add(new)
            for table in self._tables:
                if old in table:
                    table[new] = table.pop(old)

    def _commit(self, git_folder: bytes, held: dict[bytes, list[Record]], is_last: bool) -> None:
        unsent = self._unsent_in(git_folder)
        # The sandbox's commits may build on what a `git gc` has deleted here.
        pruned = [
            path for path, role, is_there in unsent if role is Role.OBJECT and not (is_there or path in held)
        ]
        if (pruned or self._wanted) and not is_last:
            self._wanted += [*pruned, *held]
            return
        index, head = child_of(git_folder, b"index"), child_of(git_folder, b"HEAD")
        has_own_work = any(path != index for path, _, _ in unsent)
        if git_folder in self._lacking or (has_own_work and head in held and held[head][-1].kind == GONE):
            self.resend.update(held)
            why = (
                "an object could not be written"
                if git_folder in self._lacking
                else ChangedMeanwhile().strerror
            )
            self.refusals.append((str(why), git_folder))
            return
        objects = {path: held.pop(path) for path in list(held) if self._git.role(path) is Role.OBJECT}
        gone = {path for path, records in held.items() if records[-1].kind != FILE}
        with closing(
            LockedRepository(self.tree, git_folder, gone, self._is_unchanged, self._beside)
        ) as repository:
            is_same = self._merge(git_folder, held, repository)
            # The person's commits may build on what a `git gc` has deleted there.
            if is_same and not has_own_work:
                self._take_in_order(objects, repository.locks)
            else:
                self.resend.update(objects)

    def _is_unchanged(self, path: bytes) -> bool:
        with suppress(OSError):
            return self._is_as_agreed(path, self._found(path))
        return False

    def _merge(
        self, git_folder: bytes, held: dict[bytes, list[Record]], repository: LockedRepository
    ) -> bool:
        """Gives whether the refs and the index are now the sandbox's."""
        folders = {
            path: records
            for path, records in held.items()
            if records[-1].kind == FOLDER or (records[-1].kind == GONE and repository.is_folder(path))
        }
        arrived = {name_in(git_folder, path): content_of(held[path]) for path in held.keys() - folders.keys()}
        arrived |= {name_in(git_folder, path): None for path in folders if path in self._bases}
        base = {
            name_in(git_folder, path): each
            for path, each in self._bases.items()
            if is_below(path, {git_folder})
        }
        merge = GitMerge(base, arrived, repository)
        theirs = {name: arrived.get(name, base.get(name)) for name in (*arrived, *merge.writes)}
        results = {
            name: merge.writes[name] if name in merge.writes else repository.read(name) for name in theirs
        }
        writes = {
            path: records for path, records in folders.items() if not repository.holds_file(path, results)
        }
        for name, content in merge.writes.items():
            path = child_of(git_folder, name)
            if content is not None or path not in writes:
                writes[path] = [repository.record(self.number, path, content, held.get(path))]
            with suppress(OSError):
                # The merge has weighed what is there, and holds its lock.
                if self._aliases.is_exact(path):
                    self._agree(path)
        self._take_in_order(writes, repository.locks)
        for name, content in theirs.items():
            path = child_of(git_folder, name)
            self._bases.pop(path, None)
            if content is not None and _MERGED.search(path):
                self._bases[path] = content
            if results[name] != content:
                self.resend.add(path)
            elif name not in merge.writes:
                self._agreed.pop(path, None)
                with suppress(OSError):
                    self._agree(path)
        self.resend.update(folders.keys() - writes.keys())
        self._tell_of(git_folder, merge, repository)
        return results == theirs

    def _tell_of(self, git_folder: bytes, merge: GitMerge, repository: LockedRepository) -> None:
        for why, names in (
            (REF_CONFLICT, merge.kept_refs),
            (CONFLICT, merge.kept_files),
            (CHECKOUT_KEPT, merge.kept_heads),
            (GIT_LOCKED, [name + b".lock" for name in repository.locks.refused]),
        ):
            self.refusals += [(why, child_of(git_folder, name)) for name in names]
