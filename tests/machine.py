"""A machine's clocks, for tests to move."""

import os
import time

from executor.util import clock


class Machine:
    def __init__(self, monkeypatch):
        date, uptime = time.time, clock.uptime
        self._date = self._uptime = 0
        self._boot = "first"
        self._real_uptime = uptime
        monkeypatch.setattr(time, "time", lambda: date() + self._date)
        monkeypatch.setattr(clock, "uptime", lambda: uptime() + self._uptime)
        monkeypatch.setattr(clock, "boot_id", lambda: self._boot)

    def wait(self, days):
        self._date += days * clock.DAY
        self._uptime += days * clock.DAY

    def move_date(self, days):
        self._date += days * clock.DAY

    def restart(self, days_off=0):
        self._date += days_off * clock.DAY
        self._boot, self._uptime = os.urandom(4).hex(), 60 - self._real_uptime()
