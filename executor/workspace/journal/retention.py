"""Keeping the journal within its limits of age and size."""

import os
from collections.abc import Callable
from itertools import takewhile

from executor.model.changes import Gap, JournalLimits, Pruned
from executor.util import clock
from executor.workspace.journal.baseline import Baseline
from executor.workspace.journal.disk_space import disk_is_full, keep_reserve
from executor.workspace.journal.lock import WorkspaceLock
from executor.workspace.journal.store import JournalStore
from executor.workspace.journal.version import Delta, Version

_MAINTENANCE_SECONDS = 3600
_TOLERATED_GARBAGE = 64 * 1024 * 1024
# Expiring reads the whole journal, so the oldest entry may overstay by this share of its time, and take others along.
_OVERSTAY = 0.01
_CROWDED = 3 / 4
# The size after the last eviction. If that left the journal full: the log's position, and twice the entries to wait.
_NEVER_TRIED = (0, -1, 0)
_LONGEST_PAUSE = 128


class Retention:
    """The caller holds the workspace's lock, and is using the store."""

    def __init__(
        self, store: JournalStore, lock: WorkspaceLock, baseline: Baseline, limits: JournalLimits
    ) -> None:
        self._store = store
        self._lock = lock
        self._baseline = baseline
        self._limits = limits
        self._maintenance_due = 0.0
        # The log's position, and whether the journal was full, when its size was last looked at.
        self._last_seen = (0, False)

    def prune(self, older_than_days: float | None) -> Pruned:
        """Drop the entries past that age. With none given: what is cheapest to lose, until there is ample room."""
        used, ages = self._store.used_bytes(), clock.Ages()
        if older_than_days is None:
            count = self._expire(self._last_older_than(self._limits.days, ages.at_least))
            count += self._expire_for_room()
        elif older_than_days:
            count = self._expire(self._last_older_than(older_than_days, ages.best_guess))
        else:
            count = self._expire(self._store.last_position())
        left = self._store.used_bytes()
        return Pruned(count, max(0, used - left), left, self._limits.total_bytes)

    def _expire_for_room(self) -> int:
        waiting, held = self._store.workspace_bytes()
        goal = _ample(self._limits.total_bytes, held, waiting)
        if (excess := self._store.used_bytes() - goal) > 0:
            self._evict(excess, excess)
        positions = [position for position, _, _ in self._store.unexpired()]
        count, step = 0, len(positions) // 16 + 1
        while positions and self._store.used_bytes() > goal:
            count += self._expire(positions[:step][-1])
            del positions[:step]
        return count

    def make_room(self) -> bool:
        """Before each action. Says whether it dropped anything, so that the baseline must be updated again."""
        full, garbage = self._baseline.coverage.full, self._baseline.garbage
        through = self._maintain() if clock.uptime() >= self._maintenance_due else 0
        is_wasteful = garbage > _TOLERATED_GARBAGE and 4 * garbage > self._store.used_bytes()
        if through or is_wasteful or (garbage and full):
            self._expire(through)
            self._relieve(full)
            return True
        return self._last_seen != (self._baseline.last_position, full) and self._relieve(full)

    def _maintain(self) -> int:
        """Gives the position up to which entries are due to expire."""
        self._maintenance_due = clock.uptime() + min(_MAINTENANCE_SECONDS, self._limits.days * clock.DAY)
        self._lock.trim_quiet()
        if not disk_is_full(self._store.folder):
            keep_reserve(self._store.folder, self._limits.total_bytes)
        age, days = clock.Ages().at_least, self._limits.days
        return self._last_older_than(days * (1 + _OVERSTAY), age) and self._last_older_than(days, age)

    def _last_older_than(self, days: float, age: Callable[[clock.Moment | None, float], float]) -> int:
        """Entries expire in the order of the log, whatever their dates say."""
        old = takewhile(lambda entry: age(entry[1], entry[2]) >= days * clock.DAY, self._store.unexpired())
        return max((position for position, _, _ in old), default=0)

    def _relieve(self, full: bool) -> bool:
        """Give up earlier versions if room is short. That reads the whole journal, so each try puts off the next."""
        store, position, limit = self._store, self._baseline.last_position, self._limits.total_bytes
        self._last_seen = (position, full)
        used, disk = store.used_bytes(), os.statvfs(store.folder)
        # History is no reason to fill a disk that is smaller than the limit.
        capacity = min(limit, used + disk.f_bavail * disk.f_frsize // 2) if disk.f_blocks else limit
        if not full and used <= capacity * _CROWDED:
            return False
        left, tried_at, pause = store.setting("last_eviction", _NEVER_TRIED)
        is_too_soon = position <= tried_at + pause // 2 if full else left <= used <= (left + capacity) // 2
        if is_too_soon:
            return False
        waiting, held = store.workspace_bytes()
        # No loss would help a workspace that does not fit by itself.
        has_dropped = held + waiting < limit and self._evict(
            wanted=used - _ample(capacity, held, waiting),
            needed=used + waiting - (limit - (limit - held - waiting) // 8),
        )
        in_vain = (
            (position, min(2 * pause + 1, _LONGEST_PAUSE)) if full and not has_dropped else _NEVER_TRIED[1:]
        )
        with self._baseline.writing():
            store.set_setting("last_eviction", (store.used_bytes(), *in_vain))
        return has_dropped

    def _evict(self, wanted: int, needed: int) -> bool:
        """Each entry keeps the rest of its changes, and shows the dropped ones as not undoable."""
        # Not at the top: most sessions never get here.
        from executor.workspace.journal.eviction import Eviction, ignore_rules

        store, used = self._store, self._store.used_bytes()
        # What nothing refers to costs nothing to lose.
        store.collect_garbage()
        freed = used - store.used_bytes()
        chosen = Eviction(store, ignore_rules(store)).choose(wanted - freed, needed - freed)
        if chosen:
            with self._baseline.writing():
                for stored in chosen:
                    for position in set(stored.positions):
                        _, *versions = store.delta(position, stored.path) or (stored.path, None, None)
                        before, after = (_without(stored.version, version) for version in versions)
                        store.put_deltas(position, [Delta(stored.path, before, after)])
            store.collect_garbage()
        if chosen or freed > 0:
            self._baseline.forget_everything()
        return bool(chosen) or freed > 0

    def _expire(self, through: int) -> int:
        with self._baseline.writing():
            count = self._store.expire(through)
            self._store.set_setting("last_eviction", _NEVER_TRIED)
        self._baseline.forget_everything()
        self._store.collect_garbage()
        return count


def _ample(capacity: int, held: int, waiting: int) -> int:
    """A size to shrink to. History gets half of the room that the workspace itself leaves."""
    return held + (capacity - held - waiting) // 2


def _without(dropped: Version, version: Version | None) -> Version | None:
    if version and version.entry.is_file and version.content == dropped.content:
        return Version(version.entry, gap=Gap.DROPPED)
    return version
