"""Stopping a running command from another thread, or by Ctrl-C, without leaving the protocol half spoken."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Cancellation:
    def __init__(self) -> None:
        self.fd, self._trigger = os.pipe()
        os.set_blocking(self._trigger, False)
        self._lock = threading.RLock()
        self._open = True
        self.requested = False
        self.by_keyboard = False

    def request(self) -> None:
        with self._lock, suppress(BlockingIOError):
            if self._open and not self.requested:
                self.requested = True
                os.write(self._trigger, b"x")

    def reset(self) -> None:
        with self._lock:
            if self.requested:
                os.read(self.fd, 16)
            self.requested = self.by_keyboard = False

    def _on_keyboard(self, *_: object) -> None:
        self.by_keyboard = True
        self.request()

    @contextmanager
    def catching_keyboard(self) -> Iterator[None]:
        """A program that handles Ctrl-C itself keeps its handler."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._on_keyboard)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def close(self) -> None:
        with self._lock:
            self._open = False
            os.close(self.fd)
            os.close(self._trigger)
