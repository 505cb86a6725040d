"""Dates and times as PostgreSQL prints them, under every DateStyle and time zone."""

import re
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_ZONE_AND_ERA = r"(?: (?!BC$)(?P<zone>\S*))?(?P<era> BC)?"
_IN_DIGITS = re.compile(
    rf"(?P<a>\d\d)(?P<mark>[-/.])(?P<b>\d\d).(?P<year>\d+)(?: (?P<clock>[\d:.]+))?{_ZONE_AND_ERA}"
)
_IN_WORDS = re.compile(
    rf"\w+(?P<mark> )(?P<a>\w+) (?P<b>\w+) (?P<clock>[\d:.]+) (?P<year>\d+){_ZONE_AND_ERA}"
)
# A zone that is only an offset, which POSIX counts westwards.
_FIXED_ZONE = re.compile(r"(?:<[^>]*>|[A-Za-z]*)([-+]?)(\d+)(?::(\d+))?(?::(\d+))?")
_NUMERIC_ZONE = re.compile(r"([-+])(\d\d):?(\d\d)?:?(\d\d)?")
# The calendar repeats after this many years.
_CYCLE = 400


def _offset(match: re.Match[str]) -> timedelta:
    hours, minutes, seconds = (int(part or 0) for part in match.group(2, 3, 4))
    offset = timedelta(hours=hours, minutes=minutes, seconds=seconds)
    return -offset if match[1] == "-" else offset


def zone_named(name: str) -> tzinfo | None:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        match = _FIXED_ZONE.fullmatch("UTC0" if name in ("UTC", "GMT") else name)
        return timezone(-_offset(match)) if match and abs(_offset(match)) < timedelta(days=1) else None


class DateStyle(NamedTuple):
    """What Python has no room for stays text. Each method raises ValueError for text that is best left as it is."""

    day_first: bool
    zone: tzinfo | None

    def parse_date(self, text: str) -> date:
        return date.fromisoformat(self.as_iso(text))

    def parse_timestamp(self, text: str) -> datetime:
        moment = datetime.fromisoformat(self.as_iso(text))
        if moment.tzinfo and self.zone:
            try:
                return moment.astimezone(self.zone)
            except OverflowError:
                pass
        return moment

    def as_iso(self, text: str) -> str:
        """As under the ISO style, which means the same in every session."""
        match = _IN_DIGITS.fullmatch(text) or _IN_WORDS.fullmatch(text)
        if match is None:
            return text
        day, month = match.group("a", "b")
        if day in _MONTHS or not (month in _MONTHS or match["mark"] == "." or self.day_first):
            day, month = month, day
        month_number = _MONTHS.index(month) + 1 if month in _MONTHS else int(month)
        iso = f"{match['year']}-{month_number:02}-{day}"
        if match["clock"]:
            iso += f" {match['clock']}"
        if match["zone"] is not None:
            year = 1 - int(match["year"]) if match["era"] else int(match["year"])
            # Any year with the same calendar, and on the same side of the zone's history, has the same offset.
            if not 1 < year < 9999:
                year = year % _CYCLE + (_CYCLE if year < 9999 else 20 * _CYCLE)
            local = datetime.combine(date(year, month_number, int(day)), time.fromisoformat(match["clock"]))
            # An aware time prints its offset after the clock.
            iso += time(tzinfo=timezone(self._offset_of(local, match["zone"]))).isoformat()[8:]
        return iso + (match["era"] or "")

    def _offset_of(self, local: datetime, abbreviation: str) -> timedelta:
        """An abbreviation means something only in its own zone: IST is Irish, Israeli or Indian."""
        if isinstance(self.zone, timezone):
            return self.zone.utcoffset(None)
        if match := _NUMERIC_ZONE.fullmatch(abbreviation):
            return _offset(match)
        candidates = [local.replace(tzinfo=self.zone, fold=fold) for fold in (0, 1)]
        offsets = {each.utcoffset() for each in candidates if each.tzname() == abbreviation}
        if len(offsets) != 1 or (offset := offsets.pop()) is None:
            raise ValueError("the offset is not known")
        return offset
