"""The person's own terminal, while a sandbox has the use of it. Only bytes pass: the device never goes inside."""

import fcntl
import os
import select
import signal
import struct
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Self

from executor import Answer, ApprovalRequest, Result
from executor.cli.console import print_changes, progress, tell
from executor.cli.escapes import OutputFilter
from executor.guest.files import wakeup_pipe
from executor.model import wording
from executor.model.result import Approver
from executor.model.text import printable

# A terminal's replies to what the sandbox last wrote have all come once it has been silent for this long.
_QUIET_SECONDS = 0.1
_RESIZED, _INTERRUPTED, _LOOK_AGAIN = b"w", b"i", b"l"


def _write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


class HostConsole:
    """It implements `Console`. Unless both stdin and stdout are terminals, the sandbox gets pipes."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self.is_terminal = os.isatty(0) and os.isatty(1)
        self._settings = termios.tcgetattr(0) if self.is_terminal else None
        shared = OutputFilter()
        self._filters = {fd: shared for fd in (1, 2) if os.isatty(fd)}
        self._filter = shared
        # Whoever holds these has the screen and the keyboard to themselves.
        self._screen, self._keyboard = threading.RLock(), threading.RLock()
        self._bell, self._ring = wakeup_pipe()
        self._on_message: Callable[[bytes, bytes], None] = lambda kind, data: None
        self._is_raw = self._is_closed = self._is_asking = False
        self.leaving_with: int | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup, self._keyboard:
            self._is_closed = True
            self._cook()
            self.reset()
        try:
            sys.stderr.flush()
        except OSError:
            # The terminal has gone. Python would fail again when it flushes at exit, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def _handle(self, number: int, handler: Callable[[int, FrameType | None], object]) -> None:
        self._cleanup.callback(signal.signal, number, signal.signal(number, handler))

    def _leave(self, number: int, frame: FrameType | None) -> None:
        """The session ends in good order. Only a question is cut short."""
        if self.leaving_with is None:
            self.leaving_with = 128 + number
            if self._is_asking:
                raise KeyboardInterrupt

    def _wake(self, news: bytes) -> None:
        with suppress(BlockingIOError):
            os.write(self._ring, news)

    def size(self) -> bytes:
        if not self.is_terminal:
            return b""
        rows = columns = width = height = 0
        with suppress(OSError):
            rows, columns, width, height = struct.unpack("4H", fcntl.ioctl(1, termios.TIOCGWINSZ, bytes(8)))
        return b"%d %d %d %d" % (rows or 24, columns or 80, width, height)

    def start(self, on_input: Callable[[bytes], None], on_message: Callable[[bytes, bytes], None]) -> None:
        progress.clear()
        self._on_message = on_message
        self._handle(signal.SIGWINCH, lambda *_: self._wake(_RESIZED))
        # While this process is stopped, nothing would watch the sandbox.
        self._handle(signal.SIGTSTP, lambda *_: None)
        self._handle(signal.SIGINT, lambda *_: self._wake(_INTERRUPTED))
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT):
            self._handle(number, self._leave)
        self._make_raw()
        threading.Thread(target=self._read_keys, args=[on_input], name="executor-keys", daemon=True).start()
        threading.Thread(target=self._pass_signals, name="executor-signals", daemon=True).start()

    def _make_raw(self) -> None:
        if self.is_terminal:
            self._is_raw = True
            tty.setraw(0, termios.TCSANOW)

    def _cook(self) -> None:
        if self._is_raw and self._settings:
            self._is_raw = False
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._settings)

    def _read_keys(self, on_input: Callable[[bytes], None]) -> None:
        data = b"?"
        while data:
            try:
                select.select([0], [], [])
                with self._keyboard:
                    if self._is_closed:
                        return
                    # A question may have taken what was there.
                    if not select.select([0], [], [], 0)[0]:
                        continue
                    data = os.read(0, 1 << 16)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            if not data and self.is_terminal:
                self._stop(signal.SIGHUP)
            on_input(data)

    def _pass_signals(self) -> None:
        while select.select([self._bell], [], []):
            news = os.read(self._bell, 256)
            if _RESIZED in news and self.is_terminal:
                self._on_message(b"size", self.size())
            if _INTERRUPTED in news:
                self._on_message(b"interrupt", b"")

    def _stop(self, number: int) -> None:
        """From another thread: have the main one leave."""
        if not self._is_closed:
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def show(self, stream: int, data: bytes) -> None:
        with self._screen:
            with suppress(OSError):
                progress.clear()
            if stream in self._filters:
                data = self._filter.feed(data)
            try:
                if not self._is_closed:
                    _write(stream, data)
            except OSError:
                self._stop(signal.SIGHUP)

    def _to_screen(self, data: bytes) -> None:
        if self._filters:
            with suppress(OSError):
                _write(min(self._filters), data)

    def reset(self) -> None:
        with self._screen:
            self._to_screen(self._filter.undoing())
            self._filter.forget()

    def _say(self, speak: Callable[[], None]) -> None:
        """Words of the executor's own. The keyboard stays as it is, so that no key is lost or echoed."""
        with self._screen, suppress(OSError, termios.error), ExitStack() as stack:
            self._end_line()
            if self._is_raw and self._settings:
                raw = termios.tcgetattr(0)
                termios.tcsetattr(0, termios.TCSANOW, [raw[0], self._settings[1], *raw[2:]])
                stack.callback(termios.tcsetattr, 0, termios.TCSANOW, raw)
            speak()

    def _end_line(self) -> None:
        if self._filter.is_mid_line:
            self._to_screen(self._filter.feed(b"\r\n"))

    def tell(self, *messages: str) -> None:
        if any(messages):
            self._say(progress.clear)
            self._say(lambda: tell(*messages))

    def tell_progress(self, line: str) -> None:
        if not self._filter.is_full_screen:
            self._say(lambda: progress.show(line))

    def tell_result(self, result: Result) -> None:
        self.tell(*wording.remarks(result))
        if result.changes:
            self._say(lambda: print_changes(result, self._workspace))

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """No output of the sandbox's is shown, and no key reaches it. What was typed ahead is no answer."""
        with self._screen, self._keyboard, ExitStack() as stack:
            self._to_screen(self._filter.undoing())
            self._end_line()
            self._drop_keys()
            stack.callback(
                signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
            )
            was_raw = self._is_raw
            self._cook()
            try:
                yield
            finally:
                if was_raw:
                    with suppress(termios.error):
                        self._make_raw()
                self._to_screen(self._filter.redoing())
                self._redraw()

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """A signal to leave raises KeyboardInterrupt, also one that came while the keyboard was being taken."""
        try:
            self._is_asking = True
            if self.leaving_with is not None:
                raise KeyboardInterrupt
            yield
        finally:
            self._is_asking = False

    def _drop_keys(self) -> None:
        with suppress(OSError):
            while os.isatty(0) and select.select([0], [], [], _QUIET_SECONDS)[0] and os.read(0, 1 << 16):
                pass

    def _redraw(self) -> None:
        """A program draws its screen again when the size changes."""
        if self.is_terminal and self._filter.is_full_screen:
            rows, *rest = self.size().split()
            self._on_message(b"size", b" ".join([b"%d" % (int(rows) + 1), *rest]))
            timer = threading.Timer(_QUIET_SECONDS, self._wake, [_RESIZED])
            timer.daemon = True
            timer.start()

    def confirm(self, about: str, question: str) -> bool:
        if not self.is_terminal or self.leaving_with is not None:
            return False
        with self._alone():
            with suppress(KeyboardInterrupt, OSError, termios.error), self._asking():
                self._to_screen(f"executor: {printable(about)}\n".encode(errors="replace"))
                # The question may come while the person types something else, which must decide nothing.
                while True:
                    self._to_screen(f"{question} [y/n] ".encode())
                    if not (line := os.read(0, 4096)):
                        break
                    if (answer := line.strip().lower()) in (b"y", b"yes", b"n", b"no"):
                        return answer.startswith(b"y")
                    termios.tcflush(0, termios.TCIFLUSH)
            self._to_screen(b"\n")
            return False

    def guarding(self, approver: Approver | None) -> Approver | None:
        """`approver` asks on this terminal."""

        def ask(request: ApprovalRequest) -> bool | Answer:
            assert approver
            with self._alone():
                try:
                    with self._asking():
                        return approver(request)
                except (KeyboardInterrupt, OSError):
                    self._to_screen(b"\n")
                    return Answer(False, via="terminal")

        return ask if approver else None
