"""Undoing changes to refs that are kept in a reftable.

One file lists the tables of all refs, so any later fetch or branch changes it, and git merges the tables as it goes.
The undo then compares the refs themselves, and adds a table that takes back only what the entries did.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import TypeVar

from executor.git import reftable
from executor.git.reftable import LogRecord, Logs, Ref
from executor.workspace.journal.steps import UndoSteps
from executor.workspace.journal.version import Delta, Version, is_file, merged
from executor.workspace.tree import child_of, parent_of

_TABLE_NAME = re.compile(rb"0x[0-9a-f]+-0x([0-9a-f]+)-")
_NO_REF = Ref(0)
_CHECKOUT = re.compile(rb"checkout: moving from (\S+) to ")
_REMARKS = (b"ORIG_HEAD", b"AUTO_MERGE")

Key = TypeVar("Key")
Value = TypeVar("Value")


class _Conflict(Exception):
    """The rest of a sentence about the list of tables."""


class _Unknown(_Conflict):
    def __init__(self) -> None:
        super().__init__("was changed later, and git has since merged away what its refs were before")


def _value(ref: Ref) -> tuple[bytes, bytes]:
    return ref.name, ref.target


def _last_update(names: list[bytes]) -> int:
    return max((int(found[1], 16) for found in map(_TABLE_NAME.match, names) if found), default=0)


class Stack:
    """The tables that `path`, a `tables.list`, names."""

    def __init__(self, plan: UndoSteps, path: bytes) -> None:
        self._plan = plan
        self.path = path
        self._folder = parent_of(path)
        self._logs_in = cache(reftable.logs_in)
        self._table = cache(self._read_table)

    def _names(self, listing: Version | None) -> list[bytes]:
        return reftable.table_names(self._plan.content(listing))

    def _tables(self, version_of: Callable[[bytes], Version | None]) -> list[bytes]:
        names = self._names(version_of(self.path))
        return [self._plan.content(version_of(child_of(self._folder, name))) for name in names]

    def refs(self, *, undone: bool) -> dict[bytes, Ref]:
        """As they are now, or will be."""
        return reftable.merged_refs(self._tables(self._plan.final if undone else self._plan.store.version))

    def logs(self, *, undone: bool) -> dict[tuple[bytes, int], LogRecord]:
        return reftable.merged_logs(self._tables(self._plan.final if undone else self._plan.store.version))

    def objects(self, *, undone: bool) -> set[bytes]:
        """All that its refs and their logs name."""
        logged = (name for record in self.logs(undone=undone).values() for name in record[:2])
        return set(filter(any, (*(ref.name for ref in self.refs(undone=undone).values()), *logged)))

    def lacks_a_table(self) -> bool:
        names = self._names(self._plan.final(self.path))
        return not all(self._plan.final(child_of(self._folder, name)) for name in names)

    def undo_ref_by_ref(self) -> bytes | None:
        """For a list that is a conflict. Gives the path of the table that the undo adds, if it adds one."""
        plan, now = self._plan, self._plan.store.version(self.path)
        tables = [path for path in plan.histories if parent_of(path) == self._folder and path != self.path]
        history = merged(plan.histories[self.path])
        # Git never writes to a table again, so one that was rewritten is damage, which only its old bytes mend.
        is_gits_work = not any(
            delta.before and delta.after for path in tables for delta in plan.histories[path]
        )
        if not (now and is_gits_work and all(is_file(each) for delta in history for each in delta[1:])):
            return None
        try:
            table = self._reversal(history)
        except _Conflict as conflict:
            plan.refuse(self.path, str(conflict))
            table = None
        except (OverflowError, ValueError):
            return None
        else:
            del plan.conflicts[self.path]
        for path in tables:
            plan.drop(path)
            plan.conflicts.pop(path, None)
        if not table:
            return None
        update = reftable.last_update(table)
        name = b"0x%012x-0x%012x-%b.ref" % (update, update, hashlib.sha256(table).hexdigest()[:8].encode())
        path = child_of(self._folder, name)
        plan.write(path, table, like=now)
        plan.write(self.path, b"".join(each + b"\n" for each in (*self._names(now), name)), like=now)
        plan.first_target[path] = plan.first_target[self.path]
        return path

    def _reversal(self, history: list[Delta]) -> bytes | None:
        refs_now, logs_now = self.refs(undone=False), self.logs(undone=False)
        refs, logs = dict(refs_now), dict(logs_now)
        for _, before, after in history:
            self._take_back(self._names(before), self._names(after), refs, logs)
        self._check_names(refs_now, refs, _last_update(self._names(history[-1].before)))
        ref_changes = {
            name: refs.get(name, _NO_REF)
            for name in refs.keys() | refs_now.keys()
            if _value(refs.get(name, _NO_REF)) != _value(refs_now.get(name, _NO_REF))
        }
        log_changes: Logs = {key: logs.get(key) for key, _ in logs.items() ^ logs_now.items()}
        if not (ref_changes or log_changes):
            return None
        tables = self._tables(self._plan.store.version)
        if not (tables and reftable.last_update(tables[-1])):
            raise ValueError("the stack is damaged")
        update = reftable.last_update(tables[-1]) + 1
        return reftable.new_table(update, reftable.name_bytes_of(tables[-1]), ref_changes, log_changes)

    def _take_back(
        self,
        before: list[bytes],
        after: list[bytes],
        refs: dict[bytes, Ref],
        logs: dict[tuple[bytes, int], LogRecord],
    ) -> None:
        """Reverse, in `refs` and `logs`, the step from one list of tables to another."""
        differing = [self._known_table(name) for name in set(before) ^ set(after)]
        began, ended = _last_update(before), _last_update(after)
        newest = dict(sorted(key for key, record in logs.items() if any(record.new)))
        first_logged: dict[bytes, LogRecord] = {}
        for key in sorted({key for table in differing for key in self._logs_in(table)}):
            old = self._find(before, self._logs_in, key) if key[1] <= began else None
            new = self._find(after, self._logs_in, key) if key[1] <= ended else None
            # Merging tables may spell a remark otherwise.
            if (old and old[:2]) == (new and new[:2]):
                continue
            if newest.get(key[0], 0) > max(began, ended):
                raise _Conflict(f"holds {os.fsdecode(key[0])}, which was changed later")
            if new and key[1] > began:
                first_logged.setdefault(key[0], new)
            logs.pop(key, None)
            if old:
                logs[key] = old
        for name in sorted({name for table in differing for name in reftable.refs_in(table)}):
            left = self._find(after, reftable.refs_in, name) or _NO_REF
            found = self._earlier_ref(before, name, first_logged.get(name))
            if found is None or _value(found) == _value(left):
                continue
            if _value(refs.get(name, _NO_REF)) not in (_value(left), _value(found)):
                raise _Conflict(f"holds {os.fsdecode(name)}, which was changed later")
            refs.pop(name, None)
            if found.exists:
                refs[name] = found

    def _earlier_ref(self, before: list[bytes], name: bytes, logged: LogRecord | None) -> Ref | None:
        """None for one on which nothing depends, and of which nothing is known."""
        try:
            return self._find(before, reftable.refs_in, name) or _NO_REF
        except _Unknown:
            if name in _REMARKS:
                return None
            if logged and name == b"HEAD" and (left := _CHECKOUT.search(logged.remark)):
                is_detached = left[1] == logged.old.hex().encode()
                return Ref(0, logged.old) if is_detached else Ref(0, target=b"refs/heads/" + left[1])
            # Any other log does not say whether its ref was a symbolic one.
            if logged is None or name.endswith(b"HEAD"):
                raise
            return Ref(0, logged.old) if any(logged.old) else _NO_REF

    @staticmethod
    def _check_names(now: Mapping[bytes, Ref], wanted: Mapping[bytes, Ref], began: int) -> None:
        for name, ref in wanted.items():
            if ref.target in now and ref.target not in wanted and ref.update > began:
                raise _Conflict(
                    f"holds {os.fsdecode(name)}, which was pointed at {os.fsdecode(ref.target)} later"
                )
        back = wanted.keys() - now.keys()
        for name in wanted if back else ():
            for folder in (name[:at] for at in range(len(name)) if name[at : at + 1] == b"/"):
                if folder in wanted and not back.isdisjoint((name, folder)):
                    raise _Conflict(f"would hold {os.fsdecode(folder)} and {os.fsdecode(name)}, which clash")

    def _find(
        self, names: list[bytes], records: Callable[[bytes], Mapping[Key, Value]], key: Key
    ) -> Value | None:
        for name in reversed(names):
            if key in (found := records(self._known_table(name))):
                return found[key]
        return None

    def _known_table(self, name: bytes) -> bytes:
        if not (table := self._table(name)):
            raise _Unknown
        return table

    def _read_table(self, name: bytes) -> bytes:
        """A name is never used for two tables, so any version under it will do."""
        plan, path = self._plan, child_of(self._folder, name)
        logged = (version for delta in plan.histories.get(path, ()) for version in delta[1:])
        return plan.content(
            plan.store.version(path) or next(filter(None, logged), None) or self._logged.get(path)
        )

    @cached_property
    def _logged(self) -> dict[bytes, Version | None]:
        store = self._plan.store
        deltas = (delta for position, _ in store.entries() for delta in store.deltas(position))
        return {
            delta.path: delta.before or delta.after
            for delta in deltas
            if parent_of(delta.path) == self._folder
        }


def stacks_in(plan: UndoSteps, git: bytes) -> list[Stack]:
    """The repository's own, and one for each linked worktree."""
    worktrees = child_of(git, b"worktrees")
    folders = {
        git,
        *plan.tree.children(worktrees),
        *(path for path in plan.steps if parent_of(path) == worktrees),
    }
    lists = (child_of(folder, reftable.FOLDER + b"/" + reftable.LIST) for folder in sorted(folders))
    return [Stack(plan, path) for path in lists if path in plan.tree or path in plan.histories]
