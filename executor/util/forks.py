"""A forked child keeps nothing of its parent's alive, and can end nothing of its parent's.

A lock or a connection ends when the last copy of its descriptor is closed, so a child's copy would keep it alive
after the parent's death. In the child, each such descriptor is pointed at /dev/null instead. Its number stays
taken, so the objects that the child inherited can be closed or collected without touching anything real:

    with no_fork:
        connection = connect()
        drop_on_fork(connection)

None of this runs for a subprocess, whose exec closes the descriptors.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

# A fork must not hang for good on a thread that is itself waiting for the one that forks.
_LONGEST_WAIT_SECONDS = 30.0
_RETRY_SECONDS = 0.001

# Held during a fork.
_forking = threading.RLock()
# The thread of each `no_fork` block in progress.
_blocking: list[int] = []
_to_drop: "weakref.WeakSet[HasDescriptor]" = weakref.WeakSet()
_preparations: list[Callable[[], None]] = []


class HasDescriptor(Protocol):
    def fileno(self) -> int | None: ...


class _NoFork:
    """A fork in another thread waits for the end of this block. Blocks nest, and do not wait for each other."""

    def __enter__(self) -> None:
        with _forking:
            _blocking.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        _blocking.remove(threading.get_ident())


no_fork = _NoFork()


def drop_on_fork(*holders: HasDescriptor) -> None:
    """Keep these open files or sockets from every child that is forked from now on."""
    _to_drop.update(holders)


def before_fork(prepare: Callable[[], None]) -> None:
    """Call `prepare` in the parent, once the other threads have left their `no_fork` blocks."""
    _preparations.append(prepare)


def _prepare() -> None:
    _forking.acquire()
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while set(_blocking) - {threading.get_ident()} and time.monotonic() < deadline:
        _forking.release()
        try:
            time.sleep(_RETRY_SECONDS)
        finally:
            _forking.acquire()
    for prepare in _preparations:
        prepare()


def _start_child() -> None:
    _forking._at_fork_reinit()  # type: ignore[attr-defined]
    _blocking[:] = [thread for thread in _blocking if thread == threading.get_ident()]
    # Read-only, so that a write through an inherited object fails rather than vanishes.
    nothing = os.open(os.devnull, os.O_RDONLY)
    for holder in list(_to_drop):
        # One that is closed has no descriptor, and says so in a way of its own.
        with suppress(Exception):
            if (descriptor := holder.fileno()) is not None:
                os.dup2(nothing, descriptor, inheritable=False)
    _to_drop.clear()
    os.close(nothing)


os.register_at_fork(before=_prepare, after_in_parent=_forking.release, after_in_child=_start_child)
