"""Choosing which earlier versions of files the journal gives up when room runs short. It changes nothing.

Never chosen: what the workspace holds now, what the newest actions need, and a person's own version of a file that
the sandbox overwrote or deleted.
"""

import os
import re
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from itertools import groupby, islice
from operator import itemgetter

from pathspec import GitIgnoreSpec

from executor.model.changes import EntryKind, Gap, LogEntry
from executor.workspace.journal.store import JournalStore, chunk_sizes
from executor.workspace.journal.version import Version, decode
from executor.workspace.tree.entry import identity

_NEWEST_ACTIONS = 2
_RECENT_ACTIONS = 8
_LEAST_GAIN = 1 / 32
_MAX_RULES_BYTES = 1 << 20
# A person's own ignored files are often precious, as a local database is. In these folders they are not.
_BUILD_FOLDERS = frozenset(
    b".build .cache .gradle .next .nuxt .parcel-cache .svelte-kit .tox .turbo .venv __pycache__ _build bin build "
    b"coverage dist node_modules obj out target venv".split()
)


class Worth(IntEnum):
    """What a version is, from the cheapest to lose."""

    SANDBOX_IGNORED = 0
    SANDBOX_OTHER = 1
    # From here on, a version goes only if the journal would otherwise be full.
    SANDBOX_RECENT = 2
    PERSON_BUILT = 3
    PERSON_REPLACED = 4
    AT_A_CHECKPOINT = 5
    KEPT = 6


@dataclass(slots=True)
class StoredVersion:
    """One content of one path, and the positions of the entries that hold it."""

    path: bytes
    version: Version
    # Whether it first appears as what the sandbox wrote.
    is_sandbox_made: bool
    was_destroyed_by_sandbox: bool = False
    # Going back to a checkpoint that still has its name would restore it.
    is_at_a_checkpoint: bool = False
    positions: list[int] = field(default_factory=list)


def _stored_versions(store: JournalStore, entries: dict[int, LogEntry]) -> list[StoredVersion]:
    versions: dict[tuple[bytes, bytes], StoredVersion] = {}
    # What the sandbox wrote while there was no room, and so is stored only from a later entry on.
    stored_late = set()
    # The newest of each name. `entries` has the newest first.
    named = {entry.text: at for at, entry in reversed(entries.items()) if entry.kind == EntryKind.CHECKPOINT}
    checkpoints = sorted(at for at in named.values() if not entries[at].expired)
    passed: dict[bytes, int] = {}
    for position, (path, before, after) in store.all_deltas():
        kind = entries[position].kind
        # Where the version before it is missing, this one may be the only copy of a person's edit.
        is_made = kind in (EntryKind.ACTION, EntryKind.BACKGROUND) and not (
            before and before.gap == Gap.OVERWRITTEN
        )
        if is_made and after and after.gap:
            stored_late.add((path, identity(after.entry)))
        is_first_since = False
        if kind != EntryKind.OUTSIDE:
            behind = bisect(checkpoints, position)
            is_first_since, passed[path] = behind > passed.get(path, 0), behind
        for version, is_after in ((before, False), (after, True)):
            if version and version.entry.is_file and version.content:
                by_sandbox = is_made if is_after else (path, identity(version.entry)) in stored_late
                stored = versions.setdefault(
                    (path, version.content), StoredVersion(path, version, by_sandbox)
                )
                stored.positions.append(position)
                stored.was_destroyed_by_sandbox |= not is_after and kind != EntryKind.OUTSIDE
                stored.is_at_a_checkpoint |= not is_after and is_first_since
    return list(versions.values())


class Eviction:
    def __init__(self, store: JournalStore, is_ignored: Callable[[bytes], bool]) -> None:
        self._is_ignored = is_ignored
        entries = dict(store.entries())
        actions = (position for position, entry in entries.items() if entry.kind == EntryKind.ACTION)
        recent = list(islice(actions, _RECENT_ACTIONS))
        self._recent_from = min(recent, default=0)
        # An undo needs its own versions to be taken back, but a job or an editor may write for ever.
        done = (p for p, entry in entries.items() if entry.kind in (EntryKind.ACTION, EntryKind.UNDO))
        changing = (p for p, entry in entries.items() if entry.kind != EntryKind.CHECKPOINT)
        self._newest = {*recent[:_NEWEST_ACTIONS], *islice(done, _NEWEST_ACTIONS), *islice(changing, 1)}
        self._ranked = sorted(
            ((self._worth(stored), stored) for stored in _stored_versions(store, entries)),
            key=lambda ranked: (ranked[0], ranked[1].positions[-1]),
        )
        self._kept = {digest for _, row in store.rows() for digest in decode(row).digests()}

    def _worth(self, stored: StoredVersion) -> Worth:
        if not self._newest.isdisjoint(stored.positions):
            return Worth.KEPT
        if stored.is_sandbox_made:
            if self._is_ignored(stored.path):
                return Worth.SANDBOX_RECENT if stored.is_at_a_checkpoint else Worth.SANDBOX_IGNORED
            if stored.is_at_a_checkpoint:
                return Worth.AT_A_CHECKPOINT
            return Worth.SANDBOX_RECENT if stored.positions[-1] >= self._recent_from else Worth.SANDBOX_OTHER
        if not _BUILD_FOLDERS.isdisjoint(stored.path.split(b"/")[:-1]) and self._is_ignored(stored.path):
            return Worth.PERSON_BUILT
        return Worth.KEPT if stored.was_destroyed_by_sandbox else Worth.PERSON_REPLACED

    def choose(self, wanted: int, needed: int) -> list[StoredVersion]:
        """Cheap versions that free `wanted` bytes, and dearer ones only as far as it takes to free `needed`."""
        holders = Counter(digest for _, stored in self._ranked for digest in set(stored.version.digests()))
        taken: list[StoredVersion] = []
        freed = 0
        for worth, group in groupby(self._ranked, key=itemgetter(0)):
            if worth is Worth.KEPT:
                break
            missing = (wanted if worth < Worth.SANDBOX_RECENT else needed) - freed
            left, chosen, gain = holders.copy(), [], 0
            for _, stored in group:
                if gain >= missing:
                    break
                chosen.append(stored)
                for digest, size in self._own_chunks(stored):
                    left[digest] -= 1
                    gain += 0 if left[digest] else size
            # Small edits to source are many, and are not given up for next to nothing.
            if gain >= missing * _LEAST_GAIN:
                holders, freed = left, freed + gain
                taken += chosen
        # A version whose content all stays for another's sake, as after a rename, would be lost for nothing.
        return [each for each in taken if any(not holders[digest] for digest, _ in self._own_chunks(each))]

    def _own_chunks(self, stored: StoredVersion) -> Iterator[tuple[bytes, int]]:
        return (chunk for chunk in chunk_sizes(stored.version).items() if chunk[0] not in self._kept)


def ignore_rules(store: JournalStore) -> Callable[[bytes], bool]:
    """Whether a path is ignored by the `.gitignore` files that the journal holds."""

    @cache
    def rules_in(folder: bytes) -> GitIgnoreSpec | None:
        version = store.version(folder + b".gitignore")
        if version and version.entry.is_file:
            with suppress(ValueError):
                text = os.fsdecode(store.read(version, _MAX_RULES_BYTES))
                return GitIgnoreSpec.from_lines(text.splitlines())
        return None

    @cache
    def is_ignored(path: bytes) -> bool:
        # The nearest file that has a say decides.
        for start in reversed([0, *(slash.end() for slash in re.finditer(b"/", path))]):
            rules = rules_in(path[:start])
            if rules and (verdict := rules.check_file(os.fsdecode(path[start:])).include) is not None:
                return verdict
        return False

    return is_ignored
