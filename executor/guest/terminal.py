"""A terminal inside the sandbox: one shell or program on a pty that is made here, and its bytes to and from the host.

Each side may have WINDOW bytes unacknowledged, so neither a flood of output nor a large paste holds up a request.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import struct
import termios
import time

from executor.guest import files, lockdown, processes, terminal_shell
from executor.guest.channel import GuestChannel
from executor.guest.listener import FileListener
from executor.guest.owners import LineOwners
from executor.guest.protocol import join, split_pairs
from executor.guest.proxy_ports import ProxyPorts
from executor.guest.shell import find_bash
from executor.guest.state import ShellState, exports

WINDOW = 1 << 16
# More than a pty or a pipe holds.
_DRAINED = 1 << 17
_IUTF8 = 0o40000
_UNLOCK_PTY, _PTY_NUMBER = 0x40045431, 0x80045430
_ENVIRONMENT = {"LANG": "C.UTF-8", "SHELL": "/bin/bash"}
_STILL_PAUSED_SECONDS = 0.025
# A look can catch a process of many threads on its way to a stop.
_MOST_TIMES_AWAKE = 3


class GuestTerminal:
    """`answer` takes the host's requests, and the supervisor calls `interest`, `service` and `note_child`."""

    def __init__(
        self,
        channel: GuestChannel,
        proxy_ports: ProxyPorts,
        listener: FileListener | None,
        state: ShellState,
        keep_apart: bool,
    ) -> None:
        self._channel = channel
        self._proxy_ports = proxy_ports
        self._listener = listener
        self._state = state
        self._keep_apart = keep_apart
        self._reports = terminal_shell.ShellReports()
        self._owners = LineOwners()
        self._pid = 0
        self._pty: int | None = None
        self._their_end = -1
        self._input: int | None = None
        # Descriptor -> the stream that it is shown on.
        self._outputs: dict[int, bytes] = {}
        self._unwritten = bytearray()
        self._input_ended = False
        self._credit = WINDOW
        # Action -> its network grant.
        self._grants: dict[bytes, bytes] = {}
        self._lent: dict[bytes, bytes] = {}
        # What a new shell is to do at its first prompt, and the variables lent for it.
        self._first_line: tuple[dict[bytes, bytes], bytes] | None = None
        self._keys_written = 0
        # Those that we stopped, parents first.
        self._paused: list[int] | None = None
        self._next_pause_check = 0.0
        self._times_awake = 0
        channel.on_terminal_message = self._receive
        proxy_ports.members_of_terminal = self._members

    # Requests

    def answer(self, name: bytes, *arguments: bytes) -> list[bytes]:
        if name == b"open":
            self._open(*arguments)
        elif name == b"begin":
            self._begin(*arguments)
        elif name in (b"go on", b"refuse"):
            self._answer_report(terminal_shell.RUN if name == b"go on" else terminal_shell.REFUSE)
        elif name == b"pause":
            self._pause()
        elif name == b"resume":
            self._resume()
        elif name == b"hang up":
            self._hang_up()
        elif name == b"look":
            return self._look()
        return []

    def _open(self, size: bytes, command: bytes, history_file: bytes, variables: bytes) -> None:
        """Without a size the streams are pipes. Without a command it is an interactive shell."""
        state = self._state = self._state.with_variables(split_pairs(variables))
        if command:
            start = terminal_shell.program_start(state, exports(self._lent) + command)
            arguments = ["--norc", "--noprofile", terminal_shell.START_FILE]
        else:
            start = terminal_shell.shell_start(state, history_file)
            arguments = ["--noprofile", "--rcfile", terminal_shell.START_FILE, "-i"]
        files.write(terminal_shell.START_FILE, start)
        theirs = self._make_pty(size) if size else self._make_pipes()
        for fd in (self._input, *self._outputs):
            assert fd is not None
            os.set_blocking(fd, False)
        if self._listener:
            self._listener.owners.of_terminal = self._owners
        bash = find_bash()
        self._pid = os.fork()
        if self._pid == 0:
            self._become(bash, arguments, theirs)
        self._owners.shell = 0 if command else self._pid
        # Our copy of a pty's other end stays open, so that a program which closes its own does not hang it up.
        for fd in () if size else theirs:
            os.close(fd)

    def _make_pty(self, size: bytes) -> tuple[int, ...]:
        # `os.openpty` holds the interpreter's lock, which the listener needs to let its opens go on.
        self._pty = os.open("/dev/ptmx", os.O_RDWR | os.O_NOCTTY)
        fcntl.ioctl(self._pty, _UNLOCK_PTY, bytes(4))
        (number,) = struct.unpack("I", fcntl.ioctl(self._pty, _PTY_NUMBER, bytes(4)))
        theirs = os.open(f"/dev/pts/{number}", os.O_RDWR | os.O_NOCTTY)
        settings = termios.tcgetattr(theirs)
        settings[0] |= _IUTF8
        termios.tcsetattr(theirs, termios.TCSANOW, settings)
        self._resize(size)
        self._their_end = theirs
        self._input, self._outputs = self._pty, {self._pty: b"1"}
        return theirs, theirs, theirs

    def _make_pipes(self) -> tuple[int, ...]:
        stdin, self._input = os.pipe()
        (out, stdout), (err, stderr) = os.pipe(), os.pipe()
        self._outputs = {out: b"1", err: b"2"}
        return stdin, stdout, stderr

    def _become(self, bash: str, arguments: list[str], streams: tuple[int, ...]) -> None:
        try:
            os.setsid()
            if self._keep_apart:
                lockdown.keep_apart()
            for target, fd in enumerate(streams):
                os.dup2(fd, target)
            if self._pty is not None:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            os.execve(bash, ["bash", *arguments], _ENVIRONMENT)
        finally:
            os._exit(127)

    def _begin(self, action: bytes, grant: bytes, lent: bytes, line: bytes) -> None:
        """`line` is for a shell that was not itself given it."""
        if self._listener:
            self._listener.settle()
        self._owners.begin(action)
        if grant:
            self._grants[action] = grant
            self._proxy_ports.sessions[grant] = self._pid
        # The ports that were reserved for it now last as long as a grant does.
        self._proxy_ports.end_command()
        if line:
            self._first_line = split_pairs(lent), terminal_shell.running_again(line)
        else:
            self._answer_report(terminal_shell.RUN, split_pairs(lent))

    def _answer_report(self, word: bytes, lent: dict[bytes, bytes] | None = None, then: bytes = b"") -> None:
        script = b""
        if word == terminal_shell.RUN:
            script = self._state.restoring(self._lent) + exports(lent or {}) + then
            self._lent = lent or {}
        self._reports.answer(word, script if self._owners.shell else b"")
        self._take_report()

    def _look(self) -> list[bytes]:
        """The grants that are still in use, then the owner and command of each process but the shell."""
        if self._listener:
            self._listener.settle()
        self._proxy_ports.forget_ended()
        self._grants = {
            line: grant for line, grant in self._grants.items() if grant in self._proxy_ports.sessions
        }
        jobs = [
            join(b"%d" % pid, self._owners.of(pid), files.read_or_empty(f"/proc/{pid}/cmdline", 200))
            for pid in sorted(self._jobs(processes.snapshot()))
        ]
        return [b" ".join(self._proxy_ports.sessions), *jobs]

    def _jobs(self, table: dict[int, processes.Process]) -> set[int]:
        ours = {self._owners.shell}
        # While a report is being made, the shell's own subshells are there too.
        if self._owners.shell and not self._owners.is_running:
            ours |= {pid for pid, process in table.items() if process.is_subshell_of(self._owners.shell)}
        return {pid for pid, process in table.items() if process.running} - ours

    def _members(self, table: dict[int, processes.Process]) -> dict[bytes, set[int]]:
        members: dict[bytes, set[int]] = {grant: set() for grant in self._proxy_ports.sessions}
        for pid in self._jobs(table):
            members.get(self._grants.get(self._owners.of(pid), b""), set()).add(pid)
        if self._owners.is_running and (grant := self._grants.get(self._owners.current)) in members:
            members[grant].add(self._pid)
        return members

    def _pause(self) -> None:
        """Parents stop first and go on last, so that no shell sees its job stop."""
        paused = self._paused = self._paused or []
        self._times_awake = 0
        while fresh := [p for p in processes.parents_first() if p.is_awake and p.pid not in paused]:
            for process in fresh:
                processes.send(process.pid, signal.SIGSTOP)
                processes.await_stop(process.pid)
                paused.append(process.pid)

    def _resume(self) -> None:
        paused, self._paused = self._paused or [], None
        for pid in reversed(paused):
            processes.send(pid, signal.SIGCONT)

    def _hang_up(self) -> None:
        """As when a window is closed: an editor saves what it can. What has no handler for that just ends."""
        self._pause()
        self._paused = None
        table = processes.snapshot()
        handlers = [pid for pid, process in table.items() if process.handles(signal.SIGHUP)]
        for pid in table.keys() - handlers:
            processes.send(pid, signal.SIGKILL)
        for number in (signal.SIGHUP, signal.SIGCONT):
            for pid in handlers:
                processes.send(pid, number)

    # The host's messages

    def _receive(self, kind: bytes, data: bytes) -> None:
        if kind == b"input":
            self._unwritten += data
            self._input_ended = not data
            self._write()
        elif kind == b"taken":
            self._credit += int(data)
        elif kind == b"size":
            self._resize(data)
        elif kind == b"interrupt" and self._pid:
            processes.send(-self._pid, signal.SIGINT)

    def _resize(self, size: bytes) -> None:
        if self._pty is not None:
            fcntl.ioctl(self._pty, termios.TIOCSWINSZ, struct.pack("4H", *map(int, size.split())))

    # The supervisor's loop

    def interest(self) -> dict[int, int]:
        wanted = dict.fromkeys(self._outputs, select.POLLIN) if self._credit > 0 else {}
        if self._unwritten and self._input is not None:
            wanted[self._input] = wanted.get(self._input, 0) | select.POLLOUT
        if self._reports.waiting is None:
            wanted[self._reports.fd] = select.POLLIN
        return wanted

    def seconds_to_wait(self) -> float | None:
        return None if self._paused is None else _STILL_PAUSED_SECONDS

    def watch(self) -> None:
        """A process can have a timer wake it. One that does so ends the sandbox."""
        if self._paused is not None and time.monotonic() >= self._next_pause_check:
            self._next_pause_check = time.monotonic() + _STILL_PAUSED_SECONDS
            if any(each.is_awake and not each.is_stopping() for each in processes.snapshot().values()):
                self._times_awake += 1
            if self._times_awake > _MOST_TIMES_AWAKE:
                processes.kill_families(processes.pids())

    def service(self, fd: int) -> None:
        if fd == self._reports.fd:
            self._take_report()
        if fd == self._input:
            self._write()
        if fd in self._outputs and self._credit > 0:
            self._read(fd)

    def note_child(self, pid: int, status: int | None) -> None:
        """`status` is None for one that has stopped."""
        if pid != self._pid:
            return
        if status is not None:
            self._drain()
            self._channel.send(b"tty", b"exit", b"%d" % status)
        elif self._paused is None:
            # A program that suspends itself has no shell to bring it back.
            processes.send(-pid, signal.SIGCONT)

    def _write(self) -> None:
        count = len(self._unwritten)
        try:
            if count and self._input is not None:
                count = os.write(self._input, self._unwritten)
        except BlockingIOError:
            return
        except OSError:
            # Nothing reads it any more.
            self._input_ended = True
        if count:
            del self._unwritten[:count]
            self._keys_written += count
            self._channel.send(b"tty", b"taken", b"%d" % count)
        if self._input_ended and not self._unwritten and self._input is not None and self._pty is None:
            os.close(self._input)
            self._input = None

    def _read(self, fd: int) -> int:
        try:
            data = os.read(fd, WINDOW // 2)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        if data:
            if self._listener:
                self._listener.before_output()
            self._credit -= len(data)
            self._channel.send(b"tty", b"output", self._outputs[fd], data)
        else:
            del self._outputs[fd]
        return len(data)

    def _drain(self) -> None:
        """So that what was written before an event is shown before it."""
        for fd in list(self._outputs):
            room = _DRAINED
            while room > 0 and (count := self._read(fd)):
                room -= count

    def _take_report(self) -> None:
        if self._reports.waiting is not None or not (report := self._reports.next()):
            return
        if self._first_line:
            first_line, self._first_line = self._first_line, None
            self._answer_report(terminal_shell.RUN, *first_line)
            return
        keys_read = self._keys_written
        if self._owners.shell:
            self._state = terminal_shell.reported_state(self._state, self._lent)
            self._owners.end()
            keys_read -= self._unread_keys()
        self._drain()
        self._channel.send(b"tty", b"report", *report, self._state.pack(), b"%d" % keys_read)

    def _unread_keys(self) -> int:
        """A pty counts an unfinished line only while it does not read by lines."""
        try:
            settings = termios.tcgetattr(self._their_end)
            by_keys = [*settings[:3], settings[3] & ~termios.ICANON, *settings[4:]]
            termios.tcsetattr(self._their_end, termios.TCSANOW, by_keys)
            count = files.waiting_bytes(self._their_end)
            termios.tcsetattr(self._their_end, termios.TCSANOW, settings)
        except (OSError, termios.error):
            return 0
        return count
