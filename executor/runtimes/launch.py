"""Starting a guest. Invariant: one that is handed back has passed verification, and has run nothing else."""

from collections.abc import Callable, Iterable
from typing import Protocol

from executor.model.errors import RuntimeUnavailable, SandboxLost
from executor.model.spec import HOME, SETTINGS, Mount, Runtime, SandboxSpec
from executor.model.verification import VerificationError
from executor.policy.schema import Policy
from executor.runtimes.connections import SOCKET_NAME, OnConnection, SharedStream, SocketReceiver
from executor.runtimes.head_start import HeadStart
from executor.runtimes.link import GUEST, GUEST_COMMAND, REMOTE_GUEST, GuestLink
from executor.runtimes.verification.probes import plant_variable
from executor.runtimes.verification.verifier import Verifier


class HostFolder(Protocol):
    """The sandbox's private folder on the host."""

    name: str
    path: str
    owner: tuple[int, int]

    def folder(self, name: str) -> str: ...


def spec_for(
    runtime: Runtime, scratch: HostFolder, mounts: Iterable[Mount], path: str, policy: Policy
) -> SandboxSpec:
    uid, gid = scratch.owner
    resources = policy.limits.resources
    mounts = [*runtime.system_mounts(scratch.name, uid, resources), *mounts]
    ordered = tuple(sorted(mounts, key=lambda mount: mount.target.count("/")))
    environment = {"PATH": path, "HOME": HOME, "LANG": "C.UTF-8"}
    return SandboxSpec(scratch.name, uid, gid, ordered, environment, resources)


class VerifiedGuest:
    def __init__(
        self,
        runtime: Runtime,
        scratch: HostFolder,
        mounts: Iterable[Mount],
        path: str,
        policy: Policy,
        on_connection: OnConnection | None = None,
        while_booting: Callable[[], None] = lambda: None,
        listens: bool = False,
        head_start: HeadStart | None = None,
    ) -> None:
        """`path` is the PATH on which the guest's own python3 and bash are found.

        `on_connection` is given each connection that the guest lets out. Without it there is no way out at all.
        `while_booting` is for host work that need not wait for the guest's interpreter to start.
        With `listens`, the guest hears the calls that can change a file, if the kernel lets it.
        """
        limits = policy.limits
        self.spec = spec_for(runtime, scratch, mounts, path, policy)
        plant_variable()
        if started := head_start and head_start.take(self.spec):
            self.instance, self.link = started
        else:
            self.instance = runtime.start(self.spec, GUEST_COMMAND)
            self.link = GuestLink(self.instance)
        self._shared_stream: SharedStream | None = None
        self._receiver: SocketReceiver | None = None
        self.verifier = Verifier(
            runtime, self.instance, self.link, self.spec, policy.sandbox.observer == "guest"
        )
        try:
            if not started:
                self.link.send_guest(REMOTE_GUEST if runtime.is_remote else GUEST)
            while_booting()
            rlimit = b"%d" % limits.processes if self.instance.needs_process_rlimit else b""
            trouble, landlock, listening = self._start(
                rlimit, listens, scratch, on_connection, relay=policy.sandbox.observer == "guest"
            )
            self.blocks_host_sockets, self.is_listening = bool(landlock), bool(listening)
            verification = self.verifier.verify_start(
                trouble.decode(errors="replace"), scratch.path, has_way_out=bool(on_connection)
            )
            if not verification.passed:
                raise VerificationError(verification)
        except BaseException as error:
            self.stop()
            if isinstance(error, SandboxLost):
                raise RuntimeUnavailable(f"{runtime.name} could not start the guest: {error}") from error
            raise

    def _start(
        self,
        rlimit: bytes,
        listens: bool,
        scratch: HostFolder,
        on_connection: OnConnection | None,
        relay: bool,
    ) -> list[bytes]:
        listen = b"listen" if listens else b""
        if on_connection and self.instance.pid and not relay:
            receiver = SocketReceiver(scratch.folder("settings"), on_connection)
            try:
                reply = self.link.request(b"start", rlimit, f"{SETTINGS}/{SOCKET_NAME}".encode(), listen)
            finally:
                self._receiver = receiver if receiver.settle() else None
        else:
            reply = self.link.request(b"start", rlimit, b"", listen)
        if on_connection:
            self.carry_connections(on_connection)
        return reply

    def carry_connections(self, on_connection: OnConnection) -> SocketReceiver | SharedStream:
        """Over the guest's own stream, unless it can pass sockets. Call between requests."""
        carrier = self._receiver or self._shared_stream
        if carrier is None:
            carrier = self._shared_stream = self.link.reroute(
                lambda stream, decoder: SharedStream(stream, on_connection, decoder)
            )
        return carrier

    def stop(self) -> None:
        self.verifier.close()
        if self._shared_stream:
            self._shared_stream.hang_up()
        self.instance.stop()
