"""Running one shell command or one piece of Python to its end, its timeout or its cancellation."""

from __future__ import annotations

import _socket as socket
import os
import signal
import time

from executor.guest import files, job_builtins, processes
from executor.guest.protocol import split_pairs
from executor.guest.shell import CONTROL_FD, Shell, exit_trap_guard, take_late_job_status
from executor.guest.state import DUMP_PATH, ShellState, parse_dump, quote
from executor.guest.supervisor import Supervisor

EXITED, TIMED_OUT, CANCELLED = b"exited", b"timed out", b"cancelled"

# Bash runs its EXIT trap for this signal, and commands have no reason to trap or ignore it.
_SAVE_AND_EXIT = signal.SIGVTALRM
_MOMENT = 0.003
_SHELL_GRACE = 0.2
_PYTHON_GRACE = 1.0
_SET_STATUS = b"\n__executor_status() { \\builtin unset -f __executor_status; return %d; }; __executor_status"


class RunRequest:
    def __init__(self, fields: list[bytes]) -> None:
        self.action, self.text, timeout, self.stdin, merge, self.grant, lent = fields
        self.timeout = float(timeout)
        self.merge = bool(merge)
        # Variables for this action alone.
        self.lent = split_pairs(lent)


class Runner:
    def __init__(self, supervisor: Supervisor, state: ShellState, interpreter_source: bytes) -> None:
        self._supervisor = supervisor
        self._interpreter_source = interpreter_source
        self.state = state
        self._last_status = 0
        self._python: Shell | None = None
        self._python_cwd = b""
        self.rebound_builtins = b""
        self._python_is_paused = False
        self._python_backlog = supervisor.jobs.new_backlog()

    def _relay(self, shell: Shell, timeout: float, watch_control: bool) -> bytes:
        """Pass output on until the process exits, parks or answers, time is up, or the host cancels."""
        supervisor = self._supervisor
        streams = {shell.stdout: b"out", shell.stderr: b"err"}
        control = [shell.control.fileno()] if watch_control else []
        started = time.monotonic()
        while shell.pid not in supervisor.exits:
            if not watch_control and self._has_parked(shell):
                break
            elapsed = time.monotonic() - started
            if supervisor.channel.next() is not None:
                return CANCELLED
            if elapsed >= timeout:
                return TIMED_OUT
            # A command that ends within moments costs one wake-up and one write to the host.
            if elapsed < _MOMENT:
                ready = supervisor.wait(control, min(timeout, _MOMENT) - elapsed, watch=False)
            else:
                # While the host does not read, the command waits at its full pipe, and its time runs on.
                readable = [] if supervisor.channel.unsent else streams
                ready = supervisor.wait([*readable, *control], timeout - elapsed, watch=True)
            for fd in ready:
                if fd in control:
                    return EXITED
                if chunk := os.read(fd, 1 << 18):
                    if supervisor.listener:
                        supervisor.listener.before_output()
                    supervisor.channel.send(streams[fd], chunk)
                else:
                    del streams[fd]
        return EXITED

    def _has_parked(self, shell: Shell) -> bool:
        supervisor = self._supervisor
        if shell.pid not in supervisor.stopped:
            return False
        supervisor.stopped.clear()
        if (status := shell.parting_status()) is None:
            return False
        supervisor.parked = shell.pid
        # It may stay only while nothing could wake it, and no grant waits for its end.
        if (
            supervisor.proxy_ports.sessions
            or self._python
            or processes.pids() - self._own_pids() != {shell.pid}
        ):
            supervisor.retire_parked()
        supervisor.exits[shell.pid] = status
        return True

    def _flush(self, shell: Shell) -> None:
        """Send what is in the pipes now. A job may hold them open, and write for ever."""
        for fd, stream in ((shell.stdout, b"out"), (shell.stderr, b"err")):
            if size := files.waiting_bytes(fd):
                self._supervisor.channel.send_with_next(stream, os.read(fd, size))

    def _await_exit(self, pid: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while pid not in self._supervisor.exits and (left := deadline - time.monotonic()) > 0:
            self._supervisor.wait([], left, watch=False)
        return pid in self._supervisor.exits

    def _kill(self, shell: Shell) -> None:
        if shell.pid not in self._supervisor.exits:
            processes.kill_families({shell.pid})
            self._await_exit(shell.pid, 5)

    def _kill_leftovers(self, session: int) -> None:
        processes.kill_families({pid for pid, p in processes.snapshot().items() if p.session == session})
        self._supervisor.reap()

    def _stop_shell(self, shell: Shell) -> None:
        self._supervisor.proxy_ports.note_servers()
        processes.send(shell.pid, signal.SIGSTOP)
        processes.kill_descendants(shell.pid, set())
        self._flush(shell)
        processes.send(shell.pid, _SAVE_AND_EXIT)
        processes.send(shell.pid, signal.SIGCONT)
        self._await_exit(shell.pid, _SHELL_GRACE)
        self._kill(shell)
        self._kill_leftovers(shell.pid)

    def _start(self, command: bytes, setup: bytes, request: RunRequest | None = None) -> Shell:
        shell, shopts = self._supervisor.take_shell()
        self._supervisor.exits.clear()
        self._supervisor.stopped.clear()
        if self._supervisor.jobs.jobs or self._python:
            self._note_limits(b"job ")
        stdin, merge, lent = (request.stdin, request.merge, request.lent) if request else (b"", False, {})
        load = self.state.loader(shopts, lent, shell.preloaded)
        load += _SET_STATUS % self._last_status if self._last_status else b"\n\\builtin :"
        if request and self._supervisor.listener:
            self._supervisor.listener.owners.begin(shell.pid, request.action)
        shell.start(load, self.state, command, setup, stdin, merge)
        return shell

    def _note_limits(self, prefix: bytes) -> set[bytes]:
        hits = self._supervisor.limits.take_hits()
        self._supervisor.events += [prefix + limit for limit in sorted(hits)]
        return hits

    def run_shell(self, request: RunRequest) -> tuple[bytes, int]:
        command, earlier = request.text, self.state
        supervisor, jobs = self._supervisor, self._supervisor.jobs
        setup = job_builtins.definitions(list(jobs.jobs.values()), command, self.state.functions)
        setup += exit_trap_guard(command)
        saves = bool(setup) or self.state.could_be_changed_by(command)
        setup += b"" if saves else b"__executor_saved="
        if b"xtrace" in self.state.options:
            command = b"set -x; " + command
        shell = self._start(command, setup + b"\nexec %d>&-" % CONTROL_FD, request)
        if request.grant:
            supervisor.proxy_ports.sessions[request.grant] = shell.pid
        shell.control.close()
        ending = self._relay(shell, request.timeout, watch_control=False)
        if ending == EXITED:
            self._flush(shell)
        else:
            self._stop_shell(shell)
        self._last_status = supervisor.exits.get(shell.pid, 137)
        listing, last_job = self._take_state() if saves else (b"", b"")
        if (folder := self.state.nearest_folder()) != self.state.cwd:
            self.state.cwd = folder
            supervisor.events.append(b"folder gone")
        if request.lent and self.state is not earlier:
            self.state.take_back(request.lent, earlier)
        supervisor.preload = self.state.inert_variables()
        self._note_limits(b"")
        backlog = jobs.new_backlog()
        if listing or last_job:
            last_job = take_late_job_status() or last_job
        if ending == EXITED and (listing or last_job):
            jobs.adopt(listing, last_job, shell.pid, backlog, supervisor.exits)
        if busy := self.is_busy():
            if supervisor.limits.table_is_full(processes.snapshot()):
                self._kill_leftovers(shell.pid)
                supervisor.limits.take_hits()
                supervisor.events += [b"processes", b"leftovers killed"]
            jobs.adopt_strays(self._own_pids(), backlog)
        for fd in (shell.stdout, shell.stderr):
            if busy or listing:
                jobs.pipes[fd] = backlog
            else:
                os.close(fd)
        return ending, self._last_status

    def _take_state(self) -> tuple[bytes, bytes]:
        parsed = parse_dump(files.read_or_empty(DUMP_PATH, 16 << 20))
        files.remove(DUMP_PATH)
        if parsed is None:
            self._supervisor.events.append(b"state lost")
        self.state, listing, last_job = parsed or (self.state, b"", b"")
        return listing, last_job

    def _wake_python(self) -> Shell:
        supervisor = self._supervisor
        supervisor.reap()
        if self._python and self._python.pid not in processes.pids():
            self._forget_python()
        if self._python is None:
            command = b"exec python3 -u -c %s %d" % (quote(self._interpreter_source), CONTROL_FD)
            self._python = self._start(command, b"")
            self._python_cwd = b""
        supervisor.exits.clear()
        supervisor.jobs.release(self._python_backlog)
        processes.send(self._python.pid, signal.SIGCONT)
        self._python_is_paused = False
        return self._python

    def _forget_python(self) -> None:
        assert self._python
        self._python.control.close()
        os.close(self._python.stdout)
        os.close(self._python.stderr)
        self._python, self.rebound_builtins = None, b""
        self._supervisor.events.append(b"namespace lost")

    def _answer(self, python: Shell) -> tuple[int, int] | None:
        python.control.settimeout(_PYTHON_GRACE)
        try:
            status, threads, self.rebound_builtins = python.control.recv(8192).split(b" ", 2)
            return int(status), int(threads)
        except (OSError, ValueError):
            return None

    def run_python(self, request: RunRequest) -> tuple[bytes, int]:
        supervisor, timeout = self._supervisor, request.timeout
        was_alone = self._python is None or self._python_is_paused
        python = self._wake_python()
        if supervisor.listener:
            supervisor.listener.begin_python(python.pid, request.action)
        earlier = {pid for pid, process in processes.snapshot().items() if process.parent == python.pid}
        if request.grant and was_alone:
            supervisor.proxy_ports.sessions[request.grant] = python.pid
        elif request.grant:
            # What earlier calls left running could not be told from this call.
            supervisor.events.append(b"grant withheld")
        if output := self._python_backlog.take():
            supervisor.channel.send(b"out", output)
        # Python follows the shell into a new folder, and otherwise keeps its own.
        cwd = self.state.cwd if self.state.cwd != self._python_cwd else b""
        self._python_cwd = self.state.cwd
        try:
            python.control.settimeout(max(timeout, 5))
            lent = [part for pair in request.lent.items() for part in pair]
            call = b"\0".join([request.text, cwd, b"merge" if request.merge else b"", *lent])
            python.control.sendall(b"%d\n" % len(call) + call, socket.MSG_NOSIGNAL)
        except OSError:
            self._kill(python)
        ending = self._relay(python, timeout, watch_control=True)
        supervisor.proxy_ports.sessions.pop(request.grant, None)
        if ending != EXITED:
            processes.send(python.pid, signal.SIGSTOP)
            processes.kill_descendants(python.pid, earlier)
            self._flush(python)
            processes.send(python.pid, signal.SIGINT)
            processes.send(python.pid, signal.SIGCONT)
        answer = self._answer(python)
        if answer is None:
            self._await_exit(python.pid, 0.05)
            self._kill(python)
        self._flush(python)
        self._note_limits(b"")
        if answer is None:
            self._forget_python()
            return ending, supervisor.exits.get(python.pid, 137)
        self._pause_python(python, threads=answer[1])
        return ending, answer[0]

    def _pause_python(self, python: Shell, threads: int) -> None:
        """Stop an idle interpreter, so that it is known to do nothing between calls."""
        table = processes.snapshot()
        if threads == 1 and not any(
            table[pid].running for pid in processes.family(table, {python.pid}) - {python.pid}
        ):
            processes.send(python.pid, signal.SIGSTOP)
            self._python_is_paused = True
        else:
            for fd in (python.stdout, python.stderr):
                self._supervisor.jobs.pipes[os.dup(fd)] = self._python_backlog

    @property
    def python_pid(self) -> int | None:
        return self._python.pid if self._python else None

    def _own_pids(self) -> set[int]:
        return {shell.pid for shell in (self._supervisor.spare, self._python) if shell}

    def is_busy(self) -> bool:
        """Whether any sandboxed code could be running. A dead child stays listed until it is reaped."""
        if self._supervisor.terminal:
            return True
        if self._supervisor.parked:
            return False
        self._supervisor.reap()
        others = processes.pids() - self._own_pids()
        if self._python is None:
            return bool(others)
        table = processes.snapshot()
        if self._python.pid not in table:
            return bool(others)
        if self._python_is_paused:
            # Another process may have woken it.
            processes.send(self._python.pid, signal.SIGSTOP)
            children = processes.family(table, {self._python.pid})
            others -= {pid for pid in children if not table[pid].running}
        return bool(others) or not self._python_is_paused

    def list_strays(self) -> None:
        self._supervisor.reap()
        self._supervisor.jobs.adopt_strays(self._own_pids(), self._supervisor.jobs.new_backlog())
