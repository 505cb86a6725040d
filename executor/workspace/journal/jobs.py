"""The sandbox's background jobs."""

from typing import NamedTuple


class Jobs(NamedTuple):
    running: bool = False
    # As the host numbers them. Empty where the host cannot see them.
    pids: tuple[int, ...] = ()


NO_JOBS = Jobs()
