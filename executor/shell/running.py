"""A verified sandbox with a shell. It takes commands only once it is sealed."""

import os
import select
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from executor.core.cancellation import Cancellation
from executor.guest import files
from executor.guest.protocol import join_pairs, split
from executor.guest.state import ShellState
from executor.model.errors import SandboxLost
from executor.model.result import NO_OUTPUT, Action, Job, Output
from executor.model.spec import Mount, Runtime
from executor.policy.schema import Policy
from executor.runtimes.connections import OnConnection
from executor.runtimes.launch import VerifiedGuest
from executor.runtimes.link import Alarms
from executor.shell.capture import Capture
from executor.util.paths import SYSTEM_PATH, is_within
from executor.workspace.hiding import Hider
from executor.workspace.layout import Layout
from executor.workspace.mirror import Mirror
from executor.workspace.scratch import Scratch
from executor.workspace.toolchain import COVERED_VENV

_STREAMS = {b"out": "stdout", b"err": "stderr"}


@dataclass(slots=True)
class Execution:
    """What the guest reported. `ending` is "exited", "timed out", "cancelled" or "lost"."""

    ending: str = "lost"
    started: bool = True
    status: int = 0
    out: Output = NO_OUTPUT
    err: Output = NO_OUTPUT
    # The shell's state, where it changed.
    state: ShellState | None = None
    next_job: int = 0
    rebound_builtins: frozenset[str] = frozenset()
    # Grants that a job still holds.
    open_grants: frozenset[bytes] = frozenset()
    events: list[str] = field(default_factory=list)
    trouble: str = ""
    listener_error: BaseException | None = None


def system_path(runtime: Runtime, layout: Layout) -> str:
    """Where the guest's own python3 and bash are found, so no folder that a command can write."""
    folders = [*runtime.image_environment.get("PATH", "").split(":"), *SYSTEM_PATH.split(":")]
    safe = (f for f in folders if f.startswith("/") and not layout.on_host(os.path.normpath(f)))
    return ":".join(dict.fromkeys(safe))


class Enclosure(VerifiedGuest):
    def __init__(
        self,
        runtime: Runtime,
        layout: Layout,
        scratch: Scratch,
        mounts: Collection[Mount],
        hider: Hider,
        policy: Policy,
        arrive: OnConnection | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        self._limits = policy.limits
        self._layout = layout
        self._meanwhile = meanwhile
        self._has_way_out = arrive is not None
        # Whether any sandboxed code may be running between commands.
        self.busy = False
        self.mounts = mounts
        # What stands in for the mounts of a remote sandbox.
        self.mirror: Mirror | None = None
        real_mounts = () if runtime.is_remote else mounts
        super().__init__(runtime, scratch, real_mounts, system_path(runtime, layout), policy, arrive)
        if runtime.is_remote:
            try:
                self.mirror = Mirror(self.link, mounts, hider, scratch, policy.limits.copy_bytes)
            except BaseException:
                self.stop()
                raise

    def while_booting(self) -> None:
        self._layout.write_git_settings()
        self._meanwhile()

    def can_run(self, venv: str) -> bool:
        return bool(self.link.request(b"venv runs", os.fsencode(venv)))

    def seal(self, state: ShellState, first_job: int) -> None:
        layout, limits = self._layout, self._limits
        covers = any(is_within(mount.target, COVERED_VENV) for mount in self.mounts)
        settings = {
            b"memory": b"%d" % limits.memory_bytes,
            b"processes": b"%d" % limits.processes,
            b"output": b"%d" % limits.output_bytes,
            b"first job": b"%d" % first_job,
            b"venv": os.fsencode(layout.venv) * layout.venv_is_private,
            b"covered venv": COVERED_VENV.encode() * covers,
            # So that a job without a grant cannot take over a command that has one.
            b"keep apart": b"yes" * self._has_way_out,
            b"state": state.pack(),
        }
        self.link.request(b"seal", join_pairs(settings))

    def run(
        self,
        action: Action,
        cancellation: Cancellation,
        guard_mounts: bool,
        grant: bytes = b"",
        lent: Mapping[str, str] = {},
    ) -> Execution:
        """With `guard_mounts`, the command is cancelled the moment that a mount goes away."""
        if cancellation.requested:
            return Execution("cancelled", started=False)
        execution = Execution()
        captures = {stream: Capture(self._limits.output_bytes) for stream in _STREAMS}

        def on_chunk(stream: bytes, chunk: bytes) -> None:
            captures[stream].add(chunk)
            if action.on_output and execution.listener_error is None:
                try:
                    action.on_output(_STREAMS[stream], chunk)
                except BaseException as error:
                    execution.listener_error = error
                    cancellation.request()

        alarms: Alarms = ((cancellation.fd, select.POLLIN),)
        if guard_mounts and (mount_table := self.verifier.mount_table_fd()) is not None:
            alarms += ((mount_table, select.POLLPRI),)
        text = action.text.encode(errors="surrogateescape")
        fields = (
            action.language.encode(),
            text,
            b"%f" % action.timeout,
            action.stdin,
            b"merge" * action.merge_stderr,
            grant,
            join_pairs({os.fsencode(name): os.fsencode(value) for name, value in lent.items()}),
        )
        self.busy = True
        try:
            if self.mirror:
                self.mirror.push()
            self._take_reply(execution, self.link.stream(fields, action.timeout, on_chunk, alarms))
        except SandboxLost as error:
            execution.trouble = str(error)
        except ValueError as error:
            execution.trouble = f"the sandbox broke the protocol: {error}"
        execution.out, execution.err = captures[b"out"].output(), captures[b"err"].output()
        return execution

    def _take_reply(self, execution: Execution, reply: list[bytes]) -> None:
        ending, status, busy, state, next_job, rebound, grants, *events = reply
        execution.open_grants = frozenset(grants.split())
        execution.status, execution.next_job = int(status), int(next_job)
        execution.state = ShellState.unpack(state) if state else None
        execution.rebound_builtins = frozenset(rebound.decode().split())
        execution.events = [event.decode() for event in events]
        execution.ending, self.busy = ending.decode(), bool(busy)

    def ports(self, *names: str) -> list[int]:
        """Loopback ports inside the sandbox that lead to `arrive`."""
        return [int(port) for port in self.link.request(b"ports", *(name.encode() for name in names))]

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
