"""Keeping the journal within its limits of age and size."""

import time

from executor.model.changes import JournalLimits, Pruned
from executor.workspace.journal.baseline import Baseline
from executor.workspace.journal.lock import WorkspaceLock
from executor.workspace.journal.store import JournalStore, disk_is_full, keep_reserve

_DAY = 86400
_MAINTENANCE_SECONDS = 3600
_TOLERATED_GARBAGE = 64 * 1024 * 1024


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

    def prune(self, older_than_days: float | None) -> Pruned:
        """Drop the entries past that age. With none given: the oldest, until there is ample room."""
        used = self._store.used_bytes()
        days = self._limits.days if older_than_days is None else older_than_days
        count = self._expire(until=time.time() - days * _DAY)
        times = self._store.unexpired_times() if older_than_days is None else []
        step = len(times) // 16 + 1
        # History gets half of the room that the workspace itself leaves.
        waiting, held = self._store.workspace_bytes()
        goal = held + (self._limits.total_bytes - held - waiting) // 2
        while times and self._store.used_bytes() > goal:
            count += self._expire(until=times[:step][-1])
            del times[:step]
        left = self._store.used_bytes()
        return Pruned(count, max(0, used - left), left, self._limits.total_bytes)

    def make_room(self) -> bool:
        """Before each action. Says whether it dropped anything, so that the baseline must be updated again."""
        if time.time() < self._maintenance_due and not self._baseline.garbage:
            return False
        full = self._baseline.coverage.full
        cutoff = time.time() - self._limits.days * _DAY
        has_expired = False
        if time.time() >= self._maintenance_due:
            self._maintenance_due = time.time() + _MAINTENANCE_SECONDS
            self._lock.trim_quiet()
            if not disk_is_full(self._store.folder):
                keep_reserve(self._store.folder, self._limits.total_bytes)
            has_expired = any(moment <= cutoff for moment in self._store.unexpired_times()[:1])
        garbage = self._baseline.garbage
        is_wasteful = garbage > _TOLERATED_GARBAGE and 4 * garbage > self._store.used_bytes()
        if not (has_expired or is_wasteful or (garbage and full)):
            return False
        self._expire(until=cutoff)
        return True

    def _expire(self, until: float) -> int:
        with self._baseline.writing():
            count = self._store.expire(until)
        self._baseline.forget_everything()
        self._store.collect_garbage()
        return count
