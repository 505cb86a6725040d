"""Callers and callbacks that take their time, for tests of the locking rule in executor/core/turn.py."""

import os
import signal
import threading
import time
from concurrent.futures import Future

PATIENCE = 30


def on_a_thread(work, *arguments, **options):
    """A future. The thread is a daemon, so that one that hangs fails only its own test."""
    outcome = Future()

    def settle():
        try:
            outcome.set_result(work(*arguments, **options))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=settle, daemon=True).start()
    return outcome


class Blocker:
    """A callback that blocks until the end of the `with` block, and from then on gives `answer` at once."""

    def __init__(self, answer=None):
        self._answer = answer
        self._entered, self._released = threading.Event(), threading.Event()
        self.calls = []

    def __call__(self, *arguments):
        self.calls.append(arguments)
        self._entered.set()
        assert self._released.wait(2 * PATIENCE)
        return self._answer

    def await_call(self):
        assert self._entered.wait(PATIENCE), "the callback was never called"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._released.set()


def linger():
    """Until Ctrl-C. In short sleeps, since a signal that comes just before one does not end it."""
    for _ in range(50 * PATIENCE):
        time.sleep(0.02)


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
