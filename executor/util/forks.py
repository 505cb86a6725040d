"""What a forked child must not keep of its parent's.

A lock or a connection ends when the last copy of its descriptor is closed, so a child's copy would keep it alive
after the parent's death. In the child, each such descriptor is pointed at /dev/null instead. Its number stays
taken, so the objects that the child inherited can be closed or collected without touching anything real.
"""

import os
import threading
import weakref
from contextlib import suppress
from typing import Protocol


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


# A fork waits for this. Hold it from opening a descriptor to `drop_on_fork`, and never while waiting for long.
no_fork = threading.RLock()
_to_drop: "weakref.WeakSet[HasDescriptor]" = weakref.WeakSet()


def drop_on_fork(*holders: HasDescriptor) -> None:
    """Keep these open files or sockets from every child that is forked from now on."""
    _to_drop.update(holders)


def _drop_inherited() -> None:
    no_fork.release()
    # Read-only, so that a write through an inherited object fails rather than vanishes.
    nothing = os.open(os.devnull, os.O_RDONLY)
    for holder in list(_to_drop):
        # One that is closed has no descriptor, and says so in a way of its own.
        with suppress(Exception):
            os.dup2(nothing, holder.fileno(), inheritable=False)
    _to_drop.clear()
    os.close(nothing)


os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_drop_inherited)
