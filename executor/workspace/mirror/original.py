"""The host's end of a mirrored folder.

Invariant: nothing hidden is sent, and whatever arrives is checked. It lands only inside the folder, never
through a link, never on a protected path, and never on what a person changed meanwhile.
"""

import errno
import os
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping

from executor.workspace.hiding import Cover
from executor.workspace.mirror.end import MirrorEnd, is_below
from executor.workspace.mirror.records import DIGEST_BYTES, FILE, FOLDER, GONE, LINK, PART, Record
from executor.workspace.tree import Entry, Folders, Tree, child_of, parent_of
from executor.workspace.tree.entry import identity, stamp_of, unpack

# Why a change was not taken. Anything else is the system's own word for it.
PROTECTED, OUTWARD_LINK, CONFLICT = "protected", "outward link", "conflict"

_CLOSED = Cover(b"")
_MAX_NAME_BYTES = 255


def _folded(path: bytes) -> bytes:
    """One spelling for all that a file system may take for the same name."""
    return os.fsencode(unicodedata.normalize("NFD", os.fsdecode(path)).casefold())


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
        self.before_change: Callable[[bytes], None] = lambda path: None
        # (why, path), to be told.
        self.refusals: list[tuple[str, bytes]] = []

    def protect(self, covers: Mapping[bytes, Cover], read_only: Collection[bytes]) -> None:
        for path in {*covers, *self._covers}:
            if covers.get(path) != self._covers.get(path) and path in self.tree:
                self.resend.add(path)
        self._covers = covers
        self._protected = set(map(_folded, (*covers, *read_only, *self.skipped)))

    def _is_closed(self, entry: Entry) -> bool:
        uid, gid = self._owner
        needed = 0o5 if entry.is_folder else 0o4
        granted = entry.mode >> 3 if entry.gid == gid else entry.mode
        return entry.uid != uid and granted & needed != needed

    def _resend_all(self, top: bytes) -> None:
        paths = [top]
        for path in paths:
            paths += self.tree.children(path)
        self.resend.update(paths)

    def _describe(
        self, folders: Folders, path: bytes, sources: dict[tuple[int, int, int], bytes] | None
    ) -> Iterator[Record]:
        stamp = self._stamp(path) or b""
        entry = unpack(stamp)
        if is_below(parent_of(path), self._closed):
            return
        if self._is_closed(entry):
            self._closed.add(path)
        elif path in self._closed:
            self._closed.remove(path)
            self._resend_all(path)
        cover = _CLOSED if path in self._closed else self._covers.get(path)
        if cover is None:
            yield from super()._describe(folders, path, sources)
        else:
            self._agreed[path] = stamp
            kind, mode = (FOLDER, 0o755) if entry.is_folder else (FILE, cover.mode)
            yield Record(kind, self.number, path, mode, entry.mtime_ns, data=cover.content)

    def _stamp(self, path: bytes) -> bytes | None:
        return self.tree.stamp(path) if path in self._covers else super()._stamp(path)

    def _describe_file(
        self, descriptor: int, path: bytes, sources: dict[tuple[int, int, int], bytes] | None
    ) -> Iterator[Record]:
        for record in super()._describe_file(descriptor, path, sources):
            if self.is_unjudged(path, stamp_of(os.fstat(descriptor))):
                self.resend.add(path)
                return
            yield record

    def _is_inside(self, path: bytes) -> bool:
        root = self.tree.root_of(path)
        names = path.removeprefix(child_of(root, b"")).split(b"/") if root and path != root else [b""]
        return b"\0" not in path and not any(name in (b"", b".", b"..") for name in names)

    def _is_protected(self, path: bytes) -> bool:
        return is_below(_folded(path), self._protected) or is_below(path, self._closed)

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
        super().apply(record)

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

    def _may_replace(self, path: bytes, found: Entry | None) -> bool:
        """Only what the sandbox has seen."""
        if found is None or path not in self._agreed:
            return found is None
        agreed = unpack(self._agreed[path])
        return identity(agreed) == identity(found) or (agreed.is_folder and found.is_folder)

    def _place_for(self, record: Record, found: Entry | None) -> bytes:
        path = record.path
        if self._may_replace(path, found) or (found and found.is_folder and record.kind == FOLDER):
            self.before_change(path)
            return path
        if record.kind not in (PART, FILE):
            raise OSError(errno.EEXIST, "it changed in the workspace meanwhile")
        self._resend_all(path)
        ending = b".sandbox-" + os.urandom(3).hex().encode()
        beside = child_of(parent_of(path), os.path.basename(path)[: _MAX_NAME_BYTES - len(ending)] + ending)
        self.refusals.append((CONFLICT, beside))
        self.before_change(beside)
        return beside

    def _reuse(self, record: Record, found: Entry | None, wanted: Entry) -> None:
        if self._may_take_from(source := record.data[DIGEST_BYTES:]):
            self.before_change(source)
            self.before_change(record.path)
        super()._reuse(record, found, wanted)

    def _may_take_from(self, source: bytes) -> bool:
        is_open = self._is_inside(source) and not self._is_protected(source) and source in self._agreed
        return is_open and self._may_replace(source, self._found(source))

    def _could_not_apply(self, record: Record, error: OSError) -> None:
        """The sandbox's copy is put back as the workspace has it."""
        self._resend_all(record.path)
        # A folder stays for the sake of what is protected in it, and that is told.
        if not (record.kind == GONE and error.errno == errno.ENOTEMPTY):
            self.refusals.append((error.strerror or str(error), record.path))
