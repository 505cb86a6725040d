"""Work that is better done on the side, and must be done in any case."""

from __future__ import annotations

import threading
from collections.abc import Callable


def on_the_side(work: Callable[[], object], *, daemon: bool = False) -> threading.Thread | None:
    """Runs `work` at once where no thread can start, as in an exit handler."""
    thread = threading.Thread(target=work, daemon=daemon)
    try:
        thread.start()
    except RuntimeError:
        work()
        return None
    return thread
