"""A database's files go back together or not at all, and never under a program that has them open."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable

from executor.workspace.journal.steps import UndoSteps
from executor.workspace.journal.version import Version, is_file
from executor.workspace.tree import ROOT, Tree, child_of, parent_of
from executor.workspace.tree.folders import DATABASE_ENDINGS
from executor.workspace.tree.holders import Holder, holders_of, holders_of_deleted

_SQLITE = b"SQLite format 3\0"
# SQLite's, and DuckDB's.
SIDE_ENDINGS = (b"-wal", b"-shm", b"-journal", b".wal")
_DATABASE_ENDINGS = (*DATABASE_ENDINGS, b".aof", b".rdb", b".ibd", b".fdb", b".realm")
# A folder with all the files of one line is one database: PostgreSQL, MySQL, MongoDB, LMDB, LevelDB or RocksDB.
_FOLDER_MARKS = (
    (b"PG_VERSION",),
    (b"ibdata1",),
    (b"WiredTiger",),
    (b"data.mdb", b"lock.mdb"),
    (b"CURRENT", b"LOCK"),
)
_SETTINGS_ENDINGS = (b".conf", b".cnf")
# Text in which programs keep their data.
_DATA_ENDINGS = (b".json", b".csv", b".dat", b".data")
_LOG_ENDINGS = (b".log", b".out", b".err")
_HEAD_BYTES = 4096
# With more files than this, it is quicker to ask who has them open than to look at each.
_FEW_FILES = 32


class Databases:
    """Tells which files belong together, by the names in the tree and among the `changed` paths."""

    def __init__(self, tree: Tree, changed: Collection[bytes]) -> None:
        self._tree = tree
        self._changed = changed
        self._folders: dict[bytes, bytes | None] = dict.fromkeys((ROOT, b"..", *tree.roots))

    def _exists(self, path: bytes) -> bool:
        return path in self._tree or path in self._changed

    def of(self, path: bytes) -> bytes | None:
        """The folder or main file of the database with several files that `path` is a part of."""
        if (folder := self._folder_around(parent_of(path))) and not path.endswith(_SETTINGS_ENDINGS):
            return folder
        for ending in SIDE_ENDINGS:
            if path.endswith(ending) and self._exists(path[: -len(ending)]):
                return path[: -len(ending)]
        return path if any(self._exists(path + ending) for ending in SIDE_ENDINGS) else None

    def is_folder(self, database: bytes) -> bool:
        return self._folders.get(database) == database

    def _folder_around(self, folder: bytes) -> bytes | None:
        unknown = []
        while folder not in self._folders:
            unknown.append(folder)
            folder = parent_of(folder)
        found = self._folders[folder]
        for folder in reversed(unknown):
            if not found and any(
                all(self._exists(child_of(folder, name)) for name in marks) for marks in _FOLDER_MARKS
            ):
                found = folder
            self._folders[folder] = found
        return found


class DatabaseRules:
    def __init__(self, plan: UndoSteps) -> None:
        self._plan = plan
        databases = Databases(plan.tree, plan.histories)
        changed = defaultdict(set)
        for path in plan.histories:
            if database := databases.of(path):
                changed[database].add(path)
        # A database of several files -> those files, present or not.
        self._groups: dict[bytes, set[bytes]] = {}
        for database, paths in changed.items():
            if databases.is_folder(database):
                below = plan.store.paths_below(database)
                self._groups[database] = paths.union(path for path in below if databases.of(path))
            elif self._has_side_files(database, paths):
                self._groups[database] = {database, *(database + ending for ending in SIDE_ENDINGS)}
        self.files = {path for members in self._groups.values() for path in members}

    def _has_side_files(self, database: bytes, changed: set[bytes]) -> bool:
        """Names alone do not say so: `travel-journal` may lie beside `travel`."""
        sides = (database + b"-wal", database + b"-shm")
        return any(path in changed or path in self._plan.tree for path in sides) or self.is_database(database)

    def _versions(self, path: bytes) -> list[Version]:
        history = self._plan.histories.get(path)
        versions = (self._plan.store.version(path), history[-1].before if history else None)
        return [version for version in versions if version and is_file(version)]

    def is_database(self, path: bytes) -> bool:
        return path.endswith(_DATABASE_ENDINGS) or any(
            self._plan.content(version, len(_SQLITE)) == _SQLITE for version in self._versions(path)
        )

    def _holds_data(self, path: bytes) -> bool:
        return path.endswith((*_DATABASE_ENDINGS, *_DATA_ENDINGS)) or (
            not path.endswith(_LOG_ENDINGS)
            and any(old.gap or b"\0" in self._plan.content(old, _HEAD_BYTES) for old in self._versions(path))
        )

    def refuse_those_in_use(self) -> None:
        plan = self._plan
        singles = [path for path, now, _ in plan.steps.values() if is_file(now) and path not in self.files]
        if len(singles) <= _FEW_FILES:
            singles = list(filter(self._holds_data, singles))
        holders = holders_of(plan.tree, [*singles, *self.files])
        for path in holders.keys() & singles:
            is_database = self.is_database(path)
            users = [holder for holder in holders[path] if is_database or holder.updates]
            if users and self._holds_data(path):
                self._refuse_open(path, users)
        for database, members in self._groups.items():
            users = [holder for path in sorted(members) for holder in holders.get(path, ())]
            changed = members & plan.histories.keys()
            if all(map(self._is_trace_of_reading, changed)):
                if users or not changed.isdisjoint(plan.conflicts):
                    self._forget(changed)
            elif users and not (members.isdisjoint(plan.steps) and members.isdisjoint(plan.conflicts)):
                self._refuse_open(database, users)

    def _refuse_open(self, path: bytes, users: list[Holder]) -> None:
        self._plan.refuse(path, f"is open in {_named(users)}, whose later writes would be lost")
        self._plan.in_use.add(path)

    def note_deleted_in_use(self) -> None:
        """Bringing a database back costs its program nothing, but the program will not find it by itself."""
        plan = self._plan
        returning = [
            (path, wanted.entry)
            for path, _, wanted in plan.steps.values()
            if wanted and is_file(wanted) and (path in self._groups or path.endswith(_DATABASE_ENDINGS))
            if not path.endswith(SIDE_ENDINGS)
        ]
        for path, entry in returning[:_FEW_FILES]:
            if users := holders_of_deleted(entry):
                plan.notes[path] = f"is back, but {_named(users)} still uses the deleted file: restart it"

    def _is_trace_of_reading(self, path: bytes) -> bool:
        """Whoever only reads a database rewrites its shared memory, and may make or remove an empty log."""
        versions = [version for delta in self._plan.histories[path] for version in delta[1:] if version]
        return path.endswith((b"-shm", b"/lock.mdb")) or (
            path.endswith(b"-wal") and not any(version.entry.size for version in versions)
        )

    def _forget(self, paths: Iterable[bytes]) -> None:
        for path in paths:
            self._plan.drop(path)
            self._plan.conflicts.pop(path, None)

    def refuse_mixed_ages(self) -> None:
        """A file that the entries did not change must still be what it was beside their versions."""
        plan = self._plan
        for database, members in self._groups.items():
            # The next program to open the database builds it anew.
            self._forget({database + b"-shm"} & plan.conflicts.keys())
            changed = members & plan.histories.keys()
            if all(map(self._is_trace_of_reading, changed)):
                continue
            began = plan.began_ns(changed)
            for path in members - changed:
                entry = plan.tree.get(path)
                if entry and entry.size and entry.mtime_ns >= began and not path.endswith(b"-shm"):
                    reason = f"was written later, and belongs with {os.fsdecode(min(changed))}"
                    plan.conflicts.setdefault(path, reason)

    def keep_together(self) -> None:
        plan = self._plan
        for database, members in self._groups.items():
            if database in plan.conflicts or not members.isdisjoint(plan.conflicts):
                for path in members:
                    plan.leave(
                        path, f"the files of the database {os.fsdecode(database)} only go back together"
                    )


def _named(users: list[Holder]) -> str:
    return ", ".join(list(dict.fromkeys(map(str, users)))[:3])
