"""The watched files as they are now, beside the versions that are trusted."""

import os
from collections.abc import Iterable
from contextlib import suppress

from executor.workspace.quarantine.checker import same_file
from executor.workspace.quarantine.files import FileSnapshot, FileVersion, WatchedFiles
from executor.workspace.quarantine.global_config import GlobalConfig, global_config
from executor.workspace.quarantine.rules import RESTRICTIONS, fold, is_anchor
from executor.workspace.quarantine.store import ABSENT, QuarantineStore, TrustedFile, Watch
from executor.workspace.quarantine.watchlist import Watchlist
from executor.workspace.tree import ROOT, Tree

# Each round follows one more link or include. Only a job that keeps writing uses them all.
MOST_ROUNDS = 64
_MOST_DISPLACED = 500


class TrustedState:
    def __init__(self, tree: Tree, store: QuarantineStore, policies: Iterable[str]) -> None:
        self.tree = tree
        self.store = store
        self.files = WatchedFiles(tree, store.folder)
        self._policies = set(map(os.fsencode, policies))
        self._global_config = global_config([tree.root, *tree.extra_roots])
        self._cursor = tree.cursor()
        self._anchors = {path for path in tree if is_anchor(fold(path.rpartition(b"/")[2]))}
        self.versions: dict[bytes, FileVersion | None] = {}
        # None whenever the workspace may differ from the trusted state.
        self.watchlist: Watchlist | None = None

    def reads_as_before(self) -> bool:
        known, self.versions = self.versions, {}
        with suppress(OSError):
            if self.watchlist:
                return all(
                    path in known and self.version(path) == known[path] for path in self.watchlist.watched
                )
        return False

    def read_changes(self) -> set[bytes]:
        self.tree.refresh()
        changed = self._cursor.take()
        for path in changed:
            self.versions.pop(path, None)
            folder, _, name = path.rpartition(b"/")
            name = fold(name)
            # Git rewrites its HEAD files all the time, and only a new or lost one matters.
            if is_anchor(name) and (path in self.tree) != (path in self._anchors):
                self._anchors ^= {path}
                self.watchlist = None
            elif self.watchlist and self.watchlist.depends_on(folder or ROOT, name):
                self.watchlist = None
        return changed

    def scan(self) -> Watchlist:
        return Watchlist(
            self.tree, self._anchors, self.store.policies, self.trusted_content, self._global_config
        )

    def version(self, path: bytes) -> FileVersion | None:
        if path not in self.versions:
            found = self.files.read(path)
            self.versions[path] = found and found.version
        return self.versions[path]

    def is_trusted(self, path: bytes) -> bool:
        trusted = self.store.trusted.get(path)
        version = trusted and self.version(path)
        return bool(trusted and version and same_file(version, trusted.version, trusted.watch.kind))

    def trusted_content(self, path: bytes) -> bytes | None:
        if not self.is_trusted(path):
            return None
        version = self.store.trusted[path].version
        if (content := self.store.content(version)) is None and (found := self.files.read(path)):
            self.store.keep(found)
            return self.store.content(version)
        return content

    def trust(self, path: bytes, watch: Watch | None, found: FileSnapshot | None, by_person: bool) -> None:
        store = self.store
        old = store.trusted.pop(path, None)
        if old is None and watch and watch.kind in RESTRICTIONS:
            old = TrustedFile(ABSENT, watch)
        if by_person:
            store.displaced = [(place, trusted) for place, trusted in store.displaced if place != path]
        elif old and (path, old) not in store.displaced:
            store.displaced = [*store.displaced, (path, old)][-_MOST_DISPLACED:]
        if watch and found:
            store.keep(found)
            store.trusted[path] = TrustedFile(found.version, watch)

    def trusted_copy(self, path: bytes) -> FileSnapshot | None:
        trusted = self.store.trusted.get(path)
        if trusted is None or not trusted.version.copied:
            return None
        content = self.store.content(trusted.version)
        return None if content is None else FileSnapshot(trusted.version, content)

    def adopt_policies(self) -> None:
        """A policy stays watched when a later sandbox uses another. One that is new to us starts as it is."""
        if new := self._policies - self.store.policies:
            self.store.policies |= new
            for _ in range(MOST_ROUNDS):
                watched = Watchlist(self.tree, (), new, self.trusted_content, GlobalConfig()).watched
                if not (unknown := watched.keys() - self.store.trusted.keys()):
                    break
                for path in unknown:
                    self.trust(path, watched[path], self.files.read(path), by_person=True)

    def adopt_roots(self) -> None:
        """A folder that is new to us starts as it is, though a sandbox that lacks it may be at work."""
        tree, trusted = self.tree, self.store.trusted
        added = set(tree.extra_roots) - self.store.roots
        self.store.roots |= added
        # An earlier release watched a linked worktree's git folder, and kept no list.
        new = {name for name, top in tree.roots.items() if os.fsdecode(top) in added}
        new.difference_update(map(tree.root_of, trusted) if new else ())
        for _ in range(MOST_ROUNDS if new else 0):
            watched = self.scan().watched
            if not (unknown := [p for p in watched.keys() - trusted.keys() if tree.root_of(p) in new]):
                break
            for path in unknown:
                self.trust(path, watched[path], self.files.read(path), by_person=True)

    def in_sight(self) -> dict[bytes, TrustedFile]:
        """The trusted files, less those in folders that only other sandboxes have."""
        return {path: file for path, file in self.store.trusted.items() if self.tree.root_of(path)}

    def mend_copies(self) -> None:
        """A damaged copy can be made again for as long as the file itself is as trusted."""
        for path in self.store.trusted:
            self.trusted_content(path)
