"""Our limits and the caller's settings, as commands that last until the transaction ends."""

import math
from collections.abc import Mapping
from functools import lru_cache

_MOST_MILLISECONDS = 2**31 - 1
_TIMEOUTS = ("statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout")
# Being a query, it also takes the snapshot, after which a transaction cannot be made writable by SET.
LIMITS = (
    "SELECT set_config('statement_timeout', $1, true), set_config('lock_timeout', $2, true), "
    "set_config('idle_in_transaction_session_timeout', $3, true), "
    "set_config('standard_conforming_strings', 'on', true), set_config('extra_float_digits', '1', true)"
)
# To the server, a timeout of 0 is none.
_CAP = """
SELECT set_config($1, least(
  nullif(extract(epoch FROM current_setting($1)::interval) * 1000, 0), $2::int)::int::text, $3::bool)
"""


def milliseconds(seconds: float) -> str:
    return str(min(max(1, math.ceil(seconds * 1000)), _MOST_MILLISECONDS))


@lru_cache(64)
def timeouts(
    call_seconds: float, lock_seconds: float, idle_seconds: float | None = None
) -> Mapping[str, str]:
    """The client's deadline comes first. The server's is for when the client has died."""
    seconds = (call_seconds + 1, lock_seconds, call_seconds + 1 if idle_seconds is None else idle_seconds)
    return dict(zip(_TIMEOUTS, map(milliseconds, seconds), strict=True))


def apply(
    settings: Mapping[str, str], limits: Mapping[str, str], *, local: bool = True
) -> list[tuple[str, ...]]:
    """A caller may shorten one of our timeouts, and cannot lengthen it."""
    commands: list[tuple[str, ...]] = []
    for name, value in settings.items():
        commands.append((f"SET {'LOCAL' if local else 'SESSION'} {name} TO {value}",))
        if name in limits:
            commands.append((_CAP, name, limits[name], str(local)))
    return commands
