"""How old something is, when the date cannot be trusted.

A date can be years off for a while, so it is never enough to expire anything. Within one boot, the time since that
boot is exact. Across boots, a file in the state folder adds up the time that has passed.
"""

import json
import os
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from executor.util.files import write_atomically
from executor.util.paths import state_home
from executor.util.system import boot_uuid, seconds_since_boot

DAY = 86_400
# Only the date tells how long the machine was off, so each restart is believed for this long at most.
_LONGEST_OFF = DAY
_SAVE_SECONDS = 600
_BOOTS_KEPT = 500


class Moment(NamedTuple):
    """A point in time that no change of the date moves."""

    boot: str
    uptime: float


def uptime() -> float:
    return seconds_since_boot()


@cache
def boot_id() -> str:
    try:
        return boot_uuid()[:8]
    except OSError:
        return f"{(time.time() - uptime()) // 60:.0f}"


def moment() -> Moment:
    return Moment(boot_id(), round(uptime(), 3))


class BootRecord(NamedTuple):
    # What to add to this boot's uptime, to get the time counted over all boots.
    offset: float
    # At the last look.
    uptime: float
    date: float
    # The earliest date that the clock has implied for this boot's start.
    started: float


class Ages:
    """A look at the clocks, to judge ages by. Taking one also keeps the count of time up to date."""

    def __init__(self) -> None:
        self._now, self._date = moment(), time.time()
        path = os.path.join(state_home(), "clock-v1.json")
        self._boots = _read_boots(path)
        known = self._boots.get(self._now.boot)
        started = self._date - self._now.uptime
        self._boot = BootRecord(
            known.offset if known else self._counted_before() - self._now.uptime,
            self._now.uptime,
            self._date,
            min(started, known.started) if known else started,
        )
        if not known or self._now.uptime - known.uptime > _SAVE_SECONDS:
            earlier = [each for each in self._boots.items() if each[0] != self._now.boot][-_BOOTS_KEPT:]
            # Without the file, things only expire later.
            with suppress(OSError):
                write_atomically(path, json.dumps(dict([*earlier, (self._now.boot, self._boot)])).encode())

    def _counted_before(self) -> float:
        """At the first look in this boot."""
        if not self._boots:
            return 0
        last = next(reversed(self._boots.values()))
        gap = min(max(self._date - last.date, 0), max(self._now.uptime, _LONGEST_OFF))
        return last.offset + last.uptime + gap

    def at_least(self, made: Moment | None, date: float) -> float:
        """The seconds that have surely passed since `made`, when the clock showed `date`.

        With no moment, or one of a forgotten boot, the count runs from the first look that was ever taken.
        """
        if made and made.boot == self._now.boot:
            return self._now.uptime - made.uptime
        boot = self._boots.get(made.boot) if made else None
        then = boot.offset + made.uptime if boot and made else 0
        # One restart is not believed at all, so that no single jump of the date adds to an age.
        counted = self._boot.offset + self._now.uptime - then - _LONGEST_OFF
        return min(counted, self._date - date) if date <= self._date else counted

    def best_guess(self, made: Moment | None, date: float) -> float:
        """For a person who names an age, and judges by the dates that the log shows."""
        if made and made.boot == self._now.boot:
            return self.at_least(made, date)
        return self.earliest_date() - date

    def earliest_date(self) -> float:
        """The date now, less any jump ahead that the clock has made during this boot."""
        return self._boot.started + self._now.uptime


def _read_boots(path: str) -> dict[str, BootRecord]:
    """In the order of their last looks."""
    try:
        with open(path, "rb") as file:
            return {boot: BootRecord(*map(float, values)) for boot, values in json.load(file).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
