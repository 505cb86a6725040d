"""The sandbox's background jobs."""

from typing import NamedTuple


class LiveJobs(NamedTuple):
    running: bool = False
    # As the host numbers them. Empty where the host cannot see them.
    pids: tuple[int, ...] = ()
    # As the sandbox numbers its jobs. A new one was started by the action that has just run.
    numbers: frozenset[int] = frozenset()


NO_JOBS = LiveJobs()
