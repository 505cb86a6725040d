"""The guest's event loop: the channel to the host, children that exit, and the output of jobs."""

from __future__ import annotations

import os
import select
import signal
import time

from executor.guest import files, processes
from executor.guest.channel import GuestChannel
from executor.guest.jobs import JobTable
from executor.guest.limits import LimitWatch
from executor.guest.listener import FileListener
from executor.guest.proxy_ports import ProxyPorts
from executor.guest.shell import Shell, find_bash
from executor.guest.state import ShellState
from executor.guest.terminal import GuestTerminal

# Jobs' pipes are read at most this often, so that a chatty one cannot slow commands down.
_DRAIN_INTERVAL = 0.005
_WATCH_INTERVAL = 0.025


class Supervisor:
    def __init__(
        self,
        channel: GuestChannel,
        jobs: JobTable,
        limits: LimitWatch,
        proxy_ports: ProxyPorts,
        keep_apart: bool,
        listener: FileListener | None,
    ) -> None:
        self.channel = channel
        self.jobs = jobs
        self.limits = limits
        self.listener = listener
        # Statuses of the children reaped since the current command started.
        self.exits: dict[int, int] = {}
        # Children that have stopped since they were last looked for here.
        self.stopped: set[int] = set()
        # A shell that has finished its command, and stays stopped until it is killed.
        self.parked: int | None = None
        self.events: list[bytes] = []
        self.spare: Shell | None = None
        # What the next shell loads while it waits.
        self.preload = b""
        self.proxy_ports = proxy_ports
        self.terminal: GuestTerminal | None = None
        self._bash = find_bash()
        self._keep_apart = keep_apart
        self._next_drain = 0.0
        self._has_forked = False
        self._wakeup, signalled = files.wakeup_pipe()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(signalled, warn_on_full_buffer=False)

    def reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if os.WIFSTOPPED(status):
                self.stopped.add(pid)
                if self.terminal:
                    self.terminal.note_child(pid, None)
                continue
            code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
            self.exits[pid] = code
            self.jobs.note_exit(pid, code)
            if self.terminal:
                self.terminal.note_child(pid, code)
            if self.spare and pid == self.spare.pid:
                self._take_spare().discard()
            elif pid == self.parked:
                self.parked = None

    def wait(self, fds: list[int], timeout: float | None, watch: bool) -> list[int]:
        """Wait for one event, do the chores, and give back which of `fds` can be read."""
        pause = self._next_drain - time.monotonic()
        waits = [] if timeout is None else [timeout]
        if pause > 0:
            waits.append(pause)
        if watch and self.limits.needs_watching:
            waits.append(_WATCH_INTERVAL)
        poller = select.poll()
        listener = self.listener
        if listener:
            poller.register(listener.wakeup, select.POLLIN)
            if watch and (due := listener.seconds_to_wait()) is not None:
                waits.append(due)
        if self.channel.unsent:
            poller.register(self.channel.outgoing, select.POLLOUT)
        for fd in (self.channel.fd, self._wakeup, *fds, *(self.jobs.pipes if pause <= 0 else ())):
            poller.register(fd, select.POLLIN)
        for fd, events in self.proxy_ports.interest():
            poller.register(fd, events)
        terminal = self.terminal
        of_terminal = terminal.interest() if terminal else {}
        for fd, events in of_terminal.items():
            poller.register(fd, events)
        if terminal and (due := terminal.seconds_to_wait()) is not None:
            waits.append(due)
        # With nothing to do, the guest gets ready for the next command as soon as its shell has.
        greeting = (
            self.spare.control.fileno() if self.spare and self._has_forked and timeout is None else None
        )
        if greeting is not None:
            poller.register(greeting, select.POLLIN)
        ready = [fd for fd, _ in poller.poll(max(0, min(*waits, 3600)) * 1000 if waits else None)]
        for fd in ready:
            if fd == self._wakeup:
                os.read(fd, 4096)
                self.reap()
                self.proxy_ports.forget_ended()
            elif listener and fd == listener.wakeup:
                os.read(fd, 4096)
            elif fd == greeting:
                self._has_forked = False
                if ready == [greeting]:
                    processes.reclaim_pages()
            elif fd == self.channel.fd:
                self.channel.fill()
            elif fd == self.channel.outgoing:
                self.channel.flush()
            elif terminal and fd in of_terminal:
                terminal.service(fd)
            elif fd in self.jobs.pipes:
                self.jobs.drain(fd)
                self._next_drain = time.monotonic() + _DRAIN_INTERVAL
            elif fd not in fds:
                self.proxy_ports.service(fd)
        if listener:
            listener.work(watch)
        if terminal:
            terminal.watch()
        if watch:
            self.limits.watch()
        return [fd for fd in fds if fd in ready]

    def ask_terminal(self, state: ShellState, arguments: list[bytes]) -> list[bytes]:
        """From the first request on, the sandbox is the terminal's, and counts as busy."""
        if self.terminal is None:
            self.retire_spare()
            self.terminal = GuestTerminal(
                self.channel, self.proxy_ports, self.listener, state, self._keep_apart
            )
        reply = self.terminal.answer(*arguments)
        if arguments[0] == b"look":
            reply.insert(0, b" ".join(sorted(self.limits.take_hits())))
        return reply

    def prepare_shell(self) -> None:
        if self.spare is None and self.terminal is None:
            try:
                if self.listener:
                    self.listener.start_waiting_shell(self._fork_spare)
                else:
                    self._fork_spare()
            except OSError:
                pass
        self.retire_parked()

    def _fork_spare(self) -> int:
        self.spare, self._has_forked = Shell(self._bash, self._keep_apart, self.preload), True
        return self.spare.pid

    def _take_spare(self) -> Shell:
        spare, self.spare = self.spare, None
        assert spare
        if self.listener:
            self.listener.forget_waiting_shell()
        return spare

    def retire_parked(self) -> None:
        if self.parked:
            processes.kill_child(self.parked)
            self.parked = None

    def retire_spare(self) -> None:
        if self.spare:
            spare = self._take_spare()
            processes.kill_child(spare.pid)
            spare.discard()

    def take_shell(self) -> tuple[Shell, bytes]:
        """A ready shell, and its default options."""
        for _ in range(20):
            self.reap()
            if self.jobs.running() and self.limits.table_is_full(processes.snapshot()):
                self._make_room()
            if self.spare and self.spare.preloaded not in (b"", self.preload):
                self.retire_spare()
            self.prepare_shell()
            if self.spare is None:
                self._make_room()
            elif shopts := self.spare.default_shopts():
                return self._take_spare(), shopts
            self.retire_spare()
        raise OSError("bash does not start in the sandbox")

    def _make_room(self) -> None:
        """Kill the jobs of whichever earlier command holds the most processes."""
        table = processes.snapshot()
        sizes: dict[int, int] = {}
        for process in table.values():
            sizes[process.session] = sizes.get(process.session, 0) + process.threads
        if sizes:
            largest = max(sizes, key=sizes.__getitem__)
            processes.kill_families({pid for pid, process in table.items() if process.session == largest})
            self.reap()
            self.events.append(b"made room")
