"""Lengths of time that a plain `timedelta` would change, and their text."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

_SECOND = 1_000_000
_MINUTE, _HOUR, _DAY = 60 * _SECOND, 3600 * _SECOND, 86400 * _SECOND

# The four forms that PostgreSQL prints. The first serves `postgres` and `postgres_verbose`.
_CLOCK = r"(?:(?P<sign>[-+])?(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>[\d.]+))?"
_IN_WORDS = re.compile(
    r"(?:@ )?(?:([-+]?\d+) years? ?)?(?:([-+]?\d+) mons? ?)?(?:([-+]?\d+) days? ?)?"
    rf"(?:(-?\d+) hours? ?)?(?:(-?\d+) mins? ?)?(?:(-?[\d.]+) secs? ?)?0??{_CLOCK}(?P<ago>ago)?"
)
_ISO = re.compile(r"P(?:(-?\d+)Y)?(?:(-?\d+)M)?(?:(-?\d+)D)?T?(?:(-?\d+)H)?(?:(-?\d+)M)?(?:(-?[\d.]+)S)?")
_STANDARD = re.compile(rf"(?:([-+]?)(\d+)-(\d+) ?)?(?:([-+]?\d+) )?{_CLOCK}")
# The commonest, which is worth a short cut.
_PLAIN = re.compile(r"(?:(\d{1,8}) days? )?([01]\d|2[0-3]):(\d\d):([\d.]+)")


@dataclass(frozen=True, slots=True)
class Interval:
    """A PostgreSQL interval. Its three parts are kept apart, since months and days have no fixed length."""

    months: int = 0
    days: int = 0
    microseconds: int = 0

    def __str__(self) -> str:
        """As PostgreSQL prints it by default. It reads this the same way under every IntervalStyle."""
        years = int(self.months / 12)
        parts, plus = [], ""
        for count, unit in ((years, "year"), (self.months - 12 * years, "mon"), (self.days, "day")):
            if count:
                parts.append(f"{plus if count > 0 else ''}{count} {unit}{'' if count == 1 else 's'}")
                plus = "+" if count < 0 else ""
        if self.microseconds or not parts:
            hours, rest = divmod(abs(self.microseconds), _HOUR)
            fraction = f".{rest % _SECOND:06}".rstrip("0").rstrip(".")
            clock = f"{hours:02}:{rest // _MINUTE:02}:{rest % _MINUTE // _SECOND:02}{fraction}"
            parts.append(("-" if self.microseconds < 0 else plus) + clock)
        return " ".join(parts)


class Duration(timedelta):
    """A `timedelta` that remembers its split into days and hours: 36 hours, and not 1 day and 12 hours."""

    __slots__ = ("interval",)
    interval: Interval

    @classmethod
    def of(cls, days: int, microseconds: int) -> Self:
        duration = cls(days=days, microseconds=microseconds)
        duration.interval = Interval(0, days, microseconds)
        return duration

    def __reduce__(self) -> tuple[Any, ...]:
        interval = as_interval(self)
        return Duration.of, (interval.days, interval.microseconds)

    def __str__(self) -> str:
        return str(as_interval(self))


def as_interval(length: timedelta) -> Interval:
    remembered: Interval | None = getattr(length, "interval", None)
    return remembered or Interval(0, length.days, length.seconds * _SECOND + length.microseconds)


def _microseconds(hours: str | None, minutes: str | None, seconds: str | None) -> int:
    return int(hours or 0) * _HOUR + int(minutes or 0) * _MINUTE + round(float(seconds or 0) * _SECOND)


def _clock(match: re.Match[str]) -> int:
    length = _microseconds(*match.group("hours", "minutes", "seconds"))
    return -length if match["sign"] == "-" else length


def _parts(text: str) -> tuple[int, int, int]:
    if match := _ISO.fullmatch(text) or _IN_WORDS.fullmatch(text):
        years, months, days = (int(count or 0) for count in match.group(1, 2, 3))
        length, sign = _microseconds(*match.group(4, 5, 6)), 1
        if match.re is _IN_WORDS:
            length, sign = length + _clock(match), -1 if match["ago"] else 1
        return sign * (12 * years + months), sign * days, sign * length
    if match := _STANDARD.fullmatch(text):
        months, days = 12 * int(match[2] or 0) + int(match[3] or 0), int(match[4] or 0)
        # Here one leading sign stands for all the parts.
        length = -_clock(match) if days < 0 and not match["sign"] else _clock(match)
        return -months if match[1] == "-" else months, days, length
    raise ValueError("not an interval")


def parse_interval(text: str) -> timedelta | Interval:
    """A `timedelta` wherever there are no months. Raises ValueError."""
    if match := _PLAIN.fullmatch(text):
        seconds = int(match[2]) * 3600 + int(match[3]) * 60 + float(match[4])
        return timedelta(int(match[1] or 0), seconds)
    months, days, microseconds = _parts(text)
    if months or abs(days + microseconds // _DAY) > timedelta.max.days:
        return Interval(months, days, microseconds)
    if 0 <= microseconds < _DAY:
        return timedelta(days, 0, microseconds)
    return Duration.of(days, microseconds)
