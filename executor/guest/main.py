"""The guest's life: restrict itself, be inspected, be sealed, then serve commands until the channel closes."""

from __future__ import annotations

import os
import resource
import sys

from executor.guest import files, lockdown, probes, processes, venv, view, worker
from executor.guest.channel import GuestChannel
from executor.guest.commands import Runner, RunRequest
from executor.guest.jobs import JobTable
from executor.guest.limits import LimitWatch
from executor.guest.listener import FileListener
from executor.guest.protocol import join, join_pairs, split, split_pairs
from executor.guest.proxy_ports import ProxyPorts, connect_to_host
from executor.guest.shell import reserve_descriptors, reset_signals
from executor.guest.state import ShellState
from executor.guest.supervisor import Supervisor

# The host sends this module only to a remote sandbox.
_REPLICA = "executor.workspace.mirror.replica"


def _inspect(name: bytes, arguments: list[bytes]) -> list[bytes]:
    """Requests that run no sandboxed code."""
    if name == b"view":
        read = view.read_all if arguments == [b"all"] else view.read_lasting
        return [join_pairs(read("/proc/self"))]
    if name == b"probe":
        return [probes.attempt(*split(probe)) for probe in arguments]
    if name == b"image files":
        return probes.image_files(arguments)
    if name == b"heads":
        return [files.read_or_empty(os.fsdecode(path), int(arguments[0])) for path in arguments[1:]]
    if name == b"landlock":
        return [b"yes"] if lockdown.can_keep_apart() else []
    if name == b"own sockets":
        return [path for path in arguments if probes.is_own_socket(path)]
    if name == b"venv runs":
        return [path for path in arguments if venv.runs_here(os.fsdecode(path))]
    if name == b"mirror":
        return list(sys.modules[_REPLICA].handle(arguments))
    raise ValueError(f"unknown request {name!r}")


class Server:
    def __init__(
        self,
        channel: GuestChannel,
        proxy_ports: ProxyPorts,
        settings: dict[bytes, bytes],
        interpreter_source: bytes,
        listener: FileListener | None,
    ) -> None:
        lockdown.hide_from_commands()
        self._channel = channel
        limits = LimitWatch(int(settings[b"memory"]), int(settings[b"processes"]))
        self._jobs = JobTable(int(settings[b"output"]), int(settings[b"first job"]))
        self._supervisor = Supervisor(
            channel, self._jobs, limits, proxy_ports, bool(settings[b"keep apart"]), listener
        )
        self._proxy_ports = proxy_ports
        # The connections of verification's probes are no command's.
        proxy_ports.report()
        self._listener = listener
        if listener and _REPLICA in sys.modules:
            listener.on_call = sys.modules[_REPLICA].follow_writers(listener.owners)
        elif listener:
            listener.follow(settings[b"claims"], split_pairs(settings[b"roots"]), settings[b"venv"])
        self._supervisor.prepare_shell()
        if settings[b"venv"]:
            try:
                paths = (settings[b"venv"], settings[b"covered venv"], *split(settings[b"venv python"]))
                venv.ensure(*map(os.fsdecode, paths))
            except OSError:
                self._supervisor.events.append(b"no venv")
        self._host_state = settings[b"state"]
        self._runner = Runner(self._supervisor, ShellState.unpack(self._host_state), interpreter_source)
        self._busy = False

    def serve(self) -> None:
        self._channel.never_block()
        self._channel.on_aside = lambda fields: _inspect(fields[0], fields[1:])
        while True:
            message = self._channel.next()
            if message is None:
                self._supervisor.wait([], None, watch=self._busy)
                self._supervisor.exits.clear()
                if self._busy and not self._still_busy():
                    self._end_of_action(b"")
                    self._channel.send(b"idle")
                    self._supervisor.prepare_shell()
            elif message[0] != b"cancel":
                self._channel.send(b"reply", *self._answer(message[0], message[1:]))
                # Whoever carries the reply goes first.
                os.sched_yield()
                self._supervisor.prepare_shell()

    def _end_of_action(self, action: bytes) -> None:
        if self._listener:
            spare = self._supervisor.spare
            self._listener.end(action, self._busy, self._runner.python_pid, spare.pid if spare else None)

    def _still_busy(self) -> bool:
        if self._busy and not self._runner.is_busy():
            # A job could have tampered with the shell that waited beside it.
            self._supervisor.retire_spare()
            self._busy = self._runner.is_busy()
        return self._busy

    def _answer(self, name: bytes, arguments: list[bytes]) -> list[bytes]:
        if name in (b"shell", b"python"):
            return self._run(name, RunRequest(arguments))
        if name == b"terminal":
            self._busy = True
            return self._supervisor.ask_terminal(self._runner.state, arguments)
        if name == b"ports":
            return self._proxy_ports.reserve(arguments)
        if name == b"servers":
            return self._proxy_ports.report()
        if name == b"rewrite claims" and self._listener:
            self._listener.rewrite_log()
            return []
        if name == b"end all":
            processes.kill_families(processes.pids())
            self._supervisor.reap()
            return []
        if name == b"jobs":
            self._runner.list_strays()
            return [
                join(b"%d" % job.number, b"%d" % job.pids[0], job.text, b"" if job.alive else job.status)
                for job in self._jobs.jobs.values()
                if job.listed
            ]
        if name in (b"read job", b"kill job"):
            job = self._jobs.jobs.get(int(arguments[0]))
            if job is None:
                return []
            if name == b"kill job":
                processes.kill_families(job.alive)
                self._supervisor.reap()
                return [b""]
            self._jobs.drain_now(job.backlog)
            return [job.backlog.take()]
        return _inspect(name, arguments)

    def _run(self, language: bytes, request: RunRequest) -> list[bytes]:
        if language == b"shell":
            spare = self._supervisor.spare
            self._proxy_ports.begin_command(request.grant, spare.pid if spare else None)
            ending, status = self._runner.run_shell(request)
        else:
            self._supervisor.retire_spare()
            ending, status = self._runner.run_python(request)
        self._proxy_ports.end_command()
        self._busy = self._runner.is_busy()
        self._end_of_action(request.action)
        state = self._runner.state.pack()
        news = b"" if state == self._host_state else state
        self._host_state = state
        events, self._supervisor.events = self._supervisor.events, []
        if _REPLICA in sys.modules and sys.modules[_REPLICA].is_unchanged():
            events.append(b"copy unchanged")
        busy = b"busy" if self._busy else b""
        next_job = b"%d" % self._jobs.next_number
        grants = b" ".join(self._proxy_ports.sessions)
        return [ending, b"%d" % status, busy, news, next_job, self._runner.rebound_builtins, grants, *events]


def main(interpreter_source: bytes) -> None:
    channel = GuestChannel(*reserve_descriptors())
    reset_signals()
    os.chdir("/")
    while (message := channel.receive())[0] == b"mirror":
        channel.send(b"reply", *_inspect(message[0], message[1:]))
    _, max_processes, proxy_socket, listens = message
    proxy_ports = ProxyPorts(channel, connect_to_host(proxy_socket))
    if max_processes:
        resource.setrlimit(resource.RLIMIT_NPROC, (int(max_processes), int(max_processes)))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Where this fails, the kernel's view shows it, and verification names the cause.
    try:
        notifications, trouble = lockdown.filter_system_calls(bool(listens)), b""
    except OSError as error:
        notifications, trouble = None, str(error).encode()
    has_landlock = lockdown.block_outside_sockets()
    # Its thread must be in the same Landlock domain. Until it runs, a write of ours would wait for ever.
    listener = (
        None if notifications is None else FileListener(notifications, lockdown.machine_column(), channel)
    )
    channel.send(b"reply", trouble, b"landlock" if has_landlock else b"", b"listening" if listener else b"")
    while (message := channel.receive())[0] not in (b"seal", b"work"):
        channel.send(b"reply", *_inspect(message[0], message[1:]))
    if message[0] == b"work":
        lockdown.forbid_programs()
        worker.serve(channel, message[1], int(message[2]))
    server = Server(channel, proxy_ports, split_pairs(message[1]), interpreter_source, listener)
    channel.send(b"reply")
    server.serve()
