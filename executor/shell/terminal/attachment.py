"""The host's end of the terminal in one sandbox."""

import os
import queue
from collections.abc import Mapping
from typing import NamedTuple

from executor.guest.protocol import join_pairs, split
from executor.guest.state import ShellState
from executor.model.errors import SandboxLost
from executor.model.result import Job
from executor.shell.execution import GuestEvent
from executor.shell.running import NetworkAccess, RunningSandbox
from executor.shell.terminal.console import Console
from executor.shell.terminal.events import Ended, Event, Exited, Paused, Report, ReportKind
from executor.shell.terminal.keys import Keys
from executor.shell.terminal.stream import TerminalStream


class Activity(NamedTuple):
    """What is running besides the shell, as the guest sees it."""

    # Each process, with the action that it belongs to.
    processes: tuple[tuple[Job, str], ...] = ()
    grants: frozenset[bytes] = frozenset()
    limits_hit: tuple[GuestEvent, ...] = ()


def _pairs(variables: Mapping[str, str]) -> bytes:
    return join_pairs({os.fsencode(name): os.fsencode(value) for name, value in variables.items()})


class Attachment:
    """Whoever calls a method that asks the guest holds the watcher's lock."""

    def __init__(self, sandbox: RunningSandbox, console: Console, keys: Keys) -> None:
        self._link = sandbox.link
        self._console = console
        self._keys = keys
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._next: Event | None = None
        self.is_open = True
        self.was_hung_up = False
        # Whether the shell has acted on no key since its last report.
        self.is_between_lines = False
        # The reasons for a restart that wait for the person, and those that they have put off.
        self.undecided: list[str] = []
        self.put_off: set[str] = set()
        self.stream = self._link.reroute(
            lambda stream, decoder: TerminalStream(stream, self._on_message, decoder)
        )
        sandbox.busy = True

    def _on_message(self, message: list[bytes]) -> None:
        kind, *fields = message
        if kind == b"output":
            stream, data = fields
            self._console.show(2 if stream == b"2" else 1, data)
            self.stream.tell(b"taken", b"%d" % len(data))
        elif kind == b"taken" and self.is_open:
            self._keys.note_taken(int(*fields))
        elif kind == b"exit" and not self.was_hung_up:
            self._events.put(Exited(int(*fields)))
        elif kind == b"report":
            name, status, text, state, keys_read = fields
            report = Report(
                ReportKind(name), int(status), os.fsdecode(text), ShellState.unpack(state), int(keys_read)
            )
            self._events.put(report)

    def peek(self, seconds: float) -> Event | None:
        """The next event, which stays the next until it is `taken`."""
        if self._next is None:
            try:
                self._next = self._events.get(timeout=seconds)
            except queue.Empty:
                return None
        return self._next

    def leave(self, status: int) -> Event:
        """As if the program had exited. That is then the next event."""
        self._next = Exited(status)
        return self._next

    def take(self) -> None:
        self._next = None

    def _ask(self, *fields: bytes) -> list[bytes]:
        if not self.is_open:
            raise SandboxLost("the sandbox is closed")
        return self._link.request(b"terminal", *fields)

    def begin(self, action_id: str, network: NetworkAccess, line: str = "") -> None:
        """What starts from now on is this action's. `line` is for a shell that has not been opened yet."""
        self.is_between_lines = False
        self._ask(b"begin", action_id.encode(), network.grant, _pairs(network.variables), os.fsencode(line))

    def open(self, command: str, history_file: str, variables: Mapping[str, str]) -> None:
        """With no command, an interactive shell."""
        self._ask(
            b"open", self._console.size(), os.fsencode(command), history_file.encode(), _pairs(variables)
        )
        self._keys.connect(lambda data: self.stream.tell(b"input", data))

    def answer(self, goes_on: bool) -> None:
        """Answer a report that begins no action."""
        self._ask(b"go on" if goes_on else b"refuse")

    def look(self) -> Activity:
        limits_hit, grants, *rows = self._ask(b"look")
        processes = [
            (
                Job(int(pid), int(pid), os.fsdecode(words).replace("\0", " ").strip(), True, None),
                owner.decode(),
            )
            for pid, owner, words in map(split, rows)
        ]
        events = tuple(GuestEvent(name.decode()) for name in limits_hit.split())
        return Activity(tuple(processes), frozenset(grants.split()), events)

    def pause(self, why: str) -> None:
        if not self.was_hung_up and why not in (*self.put_off, *self.undecided):
            self._ask(b"pause")
            self.undecided.append(why)
            self._events.put(Paused(why))

    def resume(self, accepted: str) -> None:
        self.undecided.remove(accepted)
        self.put_off.add(accepted)
        if not self.undecided:
            self._ask(b"resume")

    def hang_up(self) -> None:
        self._keys.disconnect(send_again=self.is_between_lines)
        self.was_hung_up = True
        self._ask(b"hang up")

    def end(self, why: str | None) -> None:
        """The sandbox is about to stop."""
        self.is_open = False
        self._keys.disconnect(send_again=self.is_between_lines)
        self.stream.hang_up()
        self._events.put(Ended(why or "it was closed"))
