"""One started and verified sandbox with a shell. It takes commands only once it is sealed."""

import os
import select
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from executor.core.call import SessionCall
from executor.guest import files
from executor.guest.protocol import join, join_pairs, split
from executor.guest.state import ShellState
from executor.model.errors import SandboxLost, WorkspaceError
from executor.model.result import Action, Job
from executor.model.spec import Mount, Runtime
from executor.policy.schema import Policy
from executor.runtimes.connections import OnConnection
from executor.runtimes.head_start import HeadStart
from executor.runtimes.launch import VerifiedGuest, spec_for
from executor.runtimes.link import Alarms
from executor.shell import notices, transfer
from executor.shell.disk_limit import DiskLimit
from executor.shell.execution import Ending, Execution, GuestEvent, OutputBuffer
from executor.util.paths import SYSTEM_PATH, is_within
from executor.workspace.hiding import Hider
from executor.workspace.layout import Layout
from executor.workspace.mirror import KeptVolumes, Mirror
from executor.workspace.scratch import Scratch
from executor.workspace.toolchain import COVERED_VENV

_STREAMS = {b"out": "stdout", b"err": "stderr"}


class SandboxSetup(NamedTuple):
    """What every sandbox of one session is started from."""

    runtime: Runtime
    layout: Layout
    hider: Hider
    policy: Policy
    head_start: HeadStart | None = None

    def system_path(self) -> str:
        return _system_path(self.runtime, self.layout)


def _system_path(runtime: Runtime, layout: Layout) -> str:
    """Where the guest's own python3 and bash are found, so no folder that a command can write."""
    folders = [*runtime.image_environment.get("PATH", "").split(":"), *SYSTEM_PATH.split(":")]
    safe = (f for f in folders if f.startswith("/") and not layout.on_host(os.path.normpath(f)))
    return ":".join(dict.fromkeys(safe))


def start_ahead(runtime: Runtime, layout: Layout, policy: Policy) -> HeadStart | None:
    """A sandbox for a copy needs to know nothing of the workspace's files. Only an engine keeps one."""
    if not (runtime.is_remote and runtime.name == "docker"):
        return None
    spec = spec_for(runtime, layout.scratch, (), _system_path(runtime, layout), policy)
    return HeadStart(runtime, spec, layout.roots)


class NetworkAccess(NamedTuple):
    """For one command: the name of its grant, and the variables that lead it to the proxy."""

    grant: bytes = b""
    variables: Mapping[str, str] = {}


NO_NETWORK = NetworkAccess()
# Called while a command runs: after the guest's news, and now and then. A sentence stops the command, and says why.
Attend = Callable[[], str | None]


class RunningSandbox(VerifiedGuest):
    """`while_booting` is for host work that need not wait for the guest's interpreter to start."""

    def __init__(
        self,
        setup: SandboxSetup,
        scratch: Scratch,
        mounts: Collection[Mount],
        on_connection: OnConnection | None = None,
        while_booting: Callable[[], None] = lambda: None,
        listens: bool = False,
        takes_grants: bool = False,
    ) -> None:
        runtime, layout, _, policy, head_start = self._setup = setup
        self.takes_grants = takes_grants
        # Whether any sandboxed code may be running between commands.
        self.busy = False
        self.mounts = mounts
        # What stands in for the mounts of a remote sandbox.
        self.mirror: Mirror | None = None

        def prepare() -> None:
            layout.write_git_settings()
            while_booting()

        real_mounts = () if runtime.is_remote else mounts
        while True:
            super().__init__(
                runtime,
                scratch,
                real_mounts,
                setup.system_path(),
                policy,
                on_connection,
                prepare,
                listens,
                head_start,
            )
            if not runtime.is_remote or self._fill(scratch):
                break
        written = [mount.layer or mount.source for mount in real_mounts if mount.writable]
        self.disk_limit = DiskLimit(policy.limits.disk_bytes, written, self.host_pids)

    def _fill(self, scratch: Scratch) -> bool:
        """False if a kept copy was past repair. The next sandbox then gets a new one."""
        hider, policy = self._setup.hider, self._setup.policy
        kept = self.instance.inventory and KeptVolumes(
            self.instance.inventory, [m.target for m in self.spec.mounts]
        )
        try:
            self.mirror = Mirror(
                self.link, self.mounts, hider, scratch, policy.limits.copy_bytes, kept or None
            )
        except BaseException as error:
            self.stop()
            if not (kept and kept.was_given_up and isinstance(error, WorkspaceError | SandboxLost)):
                raise
        return self.mirror is not None

    def can_run(self, venv: str) -> bool:
        return bool(self.link.request(b"venv runs", os.fsencode(venv)))

    def seal(self, state: ShellState, first_job: int, claims: str = "") -> None:
        """`claims` is where a listening guest finds its file of claims."""
        layout, limits = self._setup.layout, self._setup.policy.limits
        covers_venv = any(is_within(mount.target, COVERED_VENV) for mount in self.mounts)
        settings = {
            b"memory": b"%d" % limits.memory_bytes,
            b"processes": b"%d" % limits.processes,
            b"output": b"%d" % limits.output_bytes,
            b"first job": b"%d" % first_job,
            b"venv": os.fsencode(layout.venv) if layout.venv_is_private else b"",
            b"venv python": join(*map(os.fsencode, layout.tools.python or ())),
            b"covered venv": COVERED_VENV.encode() if covers_venv else b"",
            # So that a job without a grant cannot take over a command that has one.
            b"keep apart": b"yes" if self.takes_grants else b"",
            b"state": state.pack(),
            b"claims": os.fsencode(claims),
            b"roots": join_pairs({top: name for name, top in self._setup.hider.tree.roots.items()}),
        }
        self.link.request(b"seal", join_pairs(settings))

    def send_changes(self) -> None:
        """Bring a remote sandbox's copy up to date."""
        if self.mirror:
            self.mirror.push()

    def run(
        self,
        action: Action,
        call: SessionCall,
        network: NetworkAccess = NO_NETWORK,
        attend: Attend = lambda: None,
    ) -> Execution:
        """Where files are hidden, the command is cancelled the moment that a mount goes away."""
        if action.language == transfer.LANGUAGE:
            command = transfer.as_command(action, self._setup.system_path())
            return transfer.as_transfer(action, self.run(command, call, network, attend))
        if call.cancelled:
            return Execution(Ending.CANCELLED, started=False)
        buffers = {stream: OutputBuffer(self._setup.policy.limits.output_bytes) for stream in _STREAMS}

        def on_chunk(stream: bytes, chunk: bytes) -> None:
            buffers[stream].add(chunk)
            if action.listener:
                call.notify(action.listener, _STREAMS[stream], chunk)

        alarms: Alarms = ((call.fileno(), select.POLLIN),)
        if self._setup.hider.covers and (mount_table := self.verifier.mount_table_fd()) is not None:
            alarms += ((mount_table, select.POLLPRI),)
        request = (
            action.language.encode(),
            action.id.encode(),
            action.text.encode(errors="surrogateescape"),
            b"%f" % action.timeout,
            action.stdin,
            b"merge" if action.merge_stderr else b"",
            network.grant,
            join_pairs({os.fsencode(name): os.fsencode(value) for name, value in network.variables.items()}),
        )
        reasons: list[str] = []

        def goes_on() -> bool:
            if (reason := attend() or self.disk_limit.exceeded()) and not reasons:
                reasons.append(reason)
            return not reasons

        self.disk_limit.start(has_jobs=self.busy)
        self.busy = True
        try:
            reply = self.link.stream(
                request, action.timeout, on_chunk, alarms, call.listener_is_behind, goes_on
            )
            execution, self.busy = _parse_reply(reply)
        except SandboxLost as error:
            execution = Execution(Ending.LOST, trouble=str(error))
        except ValueError as error:
            execution = Execution(Ending.LOST, trouble=f"the sandbox broke the protocol: {error}")
        if execution.ending is Ending.CANCELLED and not call.cancelled:
            execution = replace(execution, stopped_because=reasons[0] if reasons else notices.MOUNT_LOST)
        return replace(execution, out=buffers[b"out"].output(), err=buffers[b"err"].output())

    def ports(self, *names: str) -> list[int]:
        """Loopback ports inside the sandbox that lead to `on_connection`."""
        return [int(port) for port in self.link.request(b"ports", *(name.encode() for name in names))]

    def own_sockets(self, paths: Collection[bytes]) -> list[bytes]:
        """Those of these socket files that a process of the sandbox serves."""
        return self.link.request(b"own sockets", *paths)

    def jobs(self) -> list[Job]:
        rows = map(split, self.link.request(b"jobs"))
        return [
            Job(
                int(number),
                int(pid),
                text.decode(errors="replace"),
                not status,
                int(status) if status.isdigit() else None,
            )
            for number, pid, text, status in rows
        ]

    def read_job(self, id: int) -> bytes | None:
        """None if there is no such job."""
        return next(iter(self.link.request(b"read job", b"%d" % id)), None)

    def kill_job(self, id: int) -> bool:
        """Whether there was such a job."""
        return bool(self.link.request(b"kill job", b"%d" % id))

    def host_pids(self) -> tuple[int, ...]:
        """The sandbox's processes as the host numbers them, where it can see them."""
        found = [self.instance.pid] if self.instance.pid else []
        for pid in found:
            found += map(int, files.read_or_empty(f"/proc/{pid}/task/{pid}/children").split())
        return tuple(found[1:])

    def end_processes(self) -> None:
        """So that a remote sandbox's files can be taken back at rest, before it stops."""
        self.link.request(b"end all")

    def stop(self) -> None:
        mirror, self.mirror = self.mirror, None
        if mirror:
            mirror.close()
        super().stop()
        self.busy = False


def _parse_reply(reply: list[bytes]) -> tuple[Execution, bool]:
    """With it, whether any sandboxed code is still running."""
    ending, status, busy, state, next_job, rebound, grants, *events = reply
    execution = Execution(
        Ending(ending.decode()),
        status=int(status),
        state=ShellState.unpack(state) if state else None,
        next_job=int(next_job),
        rebound_builtins=frozenset(rebound.decode().split()),
        open_grants=frozenset(grants.split()),
        events=tuple([GuestEvent(event.decode()) for event in events]),
    )
    return execution, bool(busy)
