"""The host's end of the guest protocol. Whatever arrives is data: bounded, parsed strictly, never run."""

import marshal
import select
import time
from collections.abc import Callable
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from typing import TypeVar

from executor.guest.protocol import Decoder, frame
from executor.model.errors import SandboxLost
from executor.model.spec import Stream
from executor.util.paths import PACKAGE


def _modules(package: str, names: str) -> tuple[str, ...]:
    return tuple(f"{package}/{name}" for name in names.split())


# Each is in the order of its imports, and its last module's `main` runs.
WORKER = _modules("guest", "protocol files channel worker")
_SHELL = _modules(
    "guest", "system_calls lockdown view probes processes limits state shell jobs job_builtins venv"
)
_LISTENER = _modules("guest", "claim_log open_files owners claims listener")
_SERVER = _modules("guest", "relay sockets proxy_ports terminal_shell terminal supervisor commands main")
_REPLICA = (
    "model/errors",
    "util/system",
    "guest/copy_writers",
    *_modules("workspace/tree", "entry folders inotify index __init__ open_files permissions writer"),
    *_modules("workspace/mirror", "records inventory leftovers sqlite_files git_files sending end replica"),
)
GUEST = (*WORKER, *_SHELL, *_LISTENER, *_SERVER)
REMOTE_GUEST = (*WORKER, *_SHELL, *_LISTENER, *_REPLICA, *_SERVER)

_BOOTSTRAP = """\
import _signal, marshal, sys
sys.modules["signal"] = _signal
def read(size):
    data = b""
    while len(data) < size:
        data += sys.stdin.buffer.raw.read(size - len(data)) or sys.exit()
    return data
sys.version_info >= (3, 8) or sys.exit("the sandbox needs Python 3.8 or newer")
magic, modules, interpreter = marshal.loads(read(int(read(10))))
compiled_for_us = magic == sys.modules["_frozen_importlib_external"].MAGIC_NUMBER
for name, source, code in modules:
    module = sys.modules[name] = type(sys)(name)
    exec(marshal.loads(code) if compiled_for_us else compile(source, name, "exec"), vars(module))
module.main(interpreter)
"""
GUEST_COMMAND = ["python3", "-I", "-S", "-B", "-c", _BOOTSTRAP]

Rerouted = TypeVar("Rerouted", bound=Stream)

_PATIENCE = 30.0
_TICK_SECONDS = 0.1

# Descriptors, each with the poll events that count as an alarm.
Alarms = tuple[tuple[int, int], ...]
# In place of a message, when an alarm has gone off.
_ALARM = [b"alarm"]


@cache
def _payload(names: tuple[str, ...]) -> bytes:
    empty = marshal.dumps(compile("", "", "exec"))
    modules = [("executor", b"", empty), ("executor.guest", b"", empty)]
    for name in names:
        module = f"executor/{name}".removesuffix("/__init__").replace("/", ".")
        loader = SourceFileLoader(module, f"{PACKAGE}/{name}.py")
        modules.append(
            (loader.name, loader.get_data(loader.path), marshal.dumps(loader.get_code(loader.name)))
        )
    with open(f"{PACKAGE}/guest/interpreter.py", "rb") as interpreter:
        # Version 2 of the format reads the same in every Python.
        data = marshal.dumps((MAGIC_NUMBER, modules, interpreter.read()), 2)
    return b"%010d" % len(data) + data


def with_first_step(command: list[str], call: str) -> list[str]:
    """A guest's command that first makes `call`, to a function of guest/first_steps.py."""
    with open(f"{PACKAGE}/guest/first_steps.py") as source:
        return [*command[:-1], f"{source.read()}\n{call}\n{command[-1]}"]


def _ready(watched: Alarms, seconds: float) -> list[int]:
    poller = select.poll()
    for fd, events in watched:
        poller.register(fd, events)
    return [fd for fd, _ in poller.poll(min(seconds, 3600) * 1000)]


class GuestLink:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._decoder = Decoder()
        # Set when the guest says that its last job has ended.
        self.went_idle = False
        # Set when it says that no call which can change a file is in progress.
        self.went_quiet = False
        # The paths that calls are waiting to change, until the host has `saved` what is there.
        self.unsaved: list[bytes] = []
        # While `stream` attends: where output goes, and the reply, if it came during an aside.
        self._on_chunk: Callable[[bytes, bytes], None] | None = None
        self._early_reply: list[bytes] | None = None

    def reroute(self, through: Callable[[Stream, Decoder], Rerouted]) -> Rerouted:
        """Call between requests. `through` wraps the old stream, and takes over what has been read so far."""
        self._stream = stream = through(self._stream, self._decoder)
        self._decoder = Decoder()
        return stream

    def fileno(self) -> int:
        return self._stream.fileno()

    def send_guest(self, modules: tuple[str, ...]) -> None:
        self._stream.send(_payload(modules))

    def _next(self, deadline: float, alarms: Alarms = (), for_news: bool = False) -> list[bytes] | None:
        """The next message. None at the deadline, or with `for_news` once the guest has said something unasked."""
        while True:
            try:
                message = self._decoder.next()
            except ValueError as error:
                raise SandboxLost(f"the sandbox broke the protocol: {error}") from error
            if message is not None:
                if not self._take_news(message):
                    return message
                if for_news:
                    return None
                continue
            if self._stream.fileno() < 0:
                raise SandboxLost("the sandbox is closed")
            left = max(0.0, deadline - time.monotonic())
            ready = _ready(((self._stream.fileno(), select.POLLIN), *alarms), left)
            if any(fd in ready for fd, _ in alarms):
                return _ALARM
            if ready:
                self._decoder.feed(self._stream.receive())
            elif not left:
                return None

    def _take_news(self, message: list[bytes]) -> bool:
        if message == [b"idle"]:
            self.went_idle = True
        elif message == [b"quiet"]:
            self.went_quiet = True
        elif message[0] == b"save":
            self.unsaved = message[1:]
        else:
            return False
        return True

    def saved(self) -> None:
        """Let the calls go on that waited for `unsaved`."""
        self.unsaved = []
        self._stream.send(frame(b"saved"))

    def catch_up(self) -> None:
        """Take in what the guest has said unasked."""
        if self._next(0) is not None:
            raise SandboxLost("the sandbox broke the protocol: it spoke out of turn")

    def request(self, *fields: bytes, patience: float = _PATIENCE) -> list[bytes]:
        if self._on_chunk:
            return self._aside(fields, self._on_chunk, time.monotonic() + patience)
        self._stream.send(frame(*fields))
        return self._reply(self._next(time.monotonic() + patience))

    def _aside(
        self, fields: tuple[bytes, ...], on_chunk: Callable[[bytes, bytes], None], deadline: float
    ) -> list[bytes]:
        self._stream.send(frame(b"aside", *fields))
        while (message := self._next(deadline)) and time.monotonic() < deadline:
            if message[0] == b"aside":
                return message[1:]
            if len(message) == 2 and message[0] in (b"out", b"err"):
                on_chunk(*message)
            else:
                self._early_reply, self.went_idle = self._reply(message), False
        return self._reply(None)

    @staticmethod
    def _reply(message: list[bytes] | None) -> list[bytes]:
        if message is None:
            raise SandboxLost("the sandbox stopped answering")
        if message[0] != b"reply":
            raise SandboxLost("the sandbox broke the protocol: it spoke out of turn")
        return message[1:]

    def stream(
        self,
        fields: tuple[bytes, ...],
        timeout: float,
        on_chunk: Callable[[bytes, bytes], None],
        alarms: Alarms,
        hold_back: Callable[[], bool],
        attend: Callable[[], bool],
    ) -> list[bytes]:
        """A request with output. It is cancelled when an alarm goes off, or `attend` gives False.

        That is called after the guest's news, and now and then, and may make requests.
        While `hold_back` says so, no more output is read,
        which ends with the timeout or with a cancellation.
        """
        self._stream.send(frame(*fields))
        now = time.monotonic()
        timeout_at, tick_at = now + timeout, now + _TICK_SECONDS
        deadline, is_cancelled = timeout_at + _PATIENCE, False
        message: list[bytes] | None = None
        while True:
            goes_on = message is not _ALARM
            if self.unsaved or self.went_quiet or now >= tick_at:
                self._on_chunk, self._early_reply = on_chunk, None
                try:
                    goes_on = attend() and goes_on
                finally:
                    self._on_chunk = None
                if self._early_reply is not None:
                    return self._early_reply
                tick_at = time.monotonic() + _TICK_SECONDS
                deadline += time.monotonic() - now
            if not (goes_on or is_cancelled):
                self._stream.send(frame(b"cancel"))
                deadline, alarms, is_cancelled = time.monotonic() + _PATIENCE, (), True
            if not is_cancelled and now < timeout_at and hold_back():
                message = _ALARM if _ready(alarms, 0) else None
            else:
                message = self._next(tick_at, alarms, for_news=True)
            now = time.monotonic()
            if message is None or message is _ALARM:
                if now > deadline:
                    return self._reply(None)
            elif len(message) == 2 and message[0] in (b"out", b"err"):
                on_chunk(*message)
            else:
                self.went_idle = False
                return self._reply(message)
