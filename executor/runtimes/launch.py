"""Starting a guest. Invariant: one that is handed back has passed verification, and has run nothing else."""

from collections.abc import Iterable
from typing import Protocol

from executor.model.errors import RuntimeUnavailable, SandboxLost
from executor.model.spec import HOME, SETTINGS, Mount, Runtime, SandboxSpec
from executor.model.verification import VerificationError
from executor.policy.schema import Policy
from executor.runtimes.connections import SOCKET_NAME, OnConnection, SharedStream, SocketReceiver
from executor.runtimes.link import GUEST, GUEST_COMMAND, REMOTE_GUEST, GuestLink
from executor.runtimes.verification.probes import plant_variable
from executor.runtimes.verification.verifier import Verifier


class HostFolder(Protocol):
    """The sandbox's private folder on the host."""

    name: str
    path: str
    owner: tuple[int, int]

    def folder(self, name: str) -> str: ...


class VerifiedGuest:
    def __init__(
        self,
        runtime: Runtime,
        scratch: HostFolder,
        mounts: Iterable[Mount],
        path: str,
        policy: Policy,
        arrive: OnConnection | None = None,
    ) -> None:
        """`path` is the PATH on which the guest's own python3 and bash are found.

        With `arrive`, connections that the guest lets out are given to it. Without, there is no way out at all.
        """
        limits = policy.limits
        uid, gid = scratch.owner
        resources = limits.resources
        mounts = [*runtime.system_mounts(scratch.name, uid, resources), *mounts]
        ordered = tuple(sorted(mounts, key=lambda mount: mount.target.count("/")))
        environment = {"PATH": path, "HOME": HOME, "LANG": "C.UTF-8"}
        self.spec = SandboxSpec(scratch.name, uid, gid, ordered, environment, resources)
        plant_variable()
        self.instance = runtime.start(self.spec, GUEST_COMMAND)
        self.link = GuestLink(self.instance)
        self._shared_stream: SharedStream | None = None
        self.verifier = Verifier(
            runtime, self.instance, self.link, self.spec, policy.sandbox.observer == "guest"
        )
        try:
            self.link.send_guest(REMOTE_GUEST if runtime.is_remote else GUEST)
            self.while_booting()
            rlimit = b"%d" % limits.processes if self.instance.needs_process_rlimit else b""
            trouble, landlock = self._start(rlimit, scratch, arrive, relay=policy.sandbox.observer == "guest")
            self.blocks_host_sockets = bool(landlock)
            verification = self.verifier.verify_start(trouble.decode(errors="replace"), scratch.path)
            if not verification.passed:
                raise VerificationError(verification)
        except BaseException as error:
            self.stop()
            if isinstance(error, SandboxLost):
                raise RuntimeUnavailable(f"{runtime.name} could not start the guest: {error}") from error
            raise

    def while_booting(self) -> None:
        """For host work that need not wait for the guest's interpreter to start."""

    def _start(
        self, rlimit: bytes, scratch: HostFolder, arrive: OnConnection | None, relay: bool
    ) -> list[bytes]:
        if arrive and self.instance.pid and not relay:
            hand_over = SocketReceiver(scratch.folder("settings"), arrive)
            try:
                reply = self.link.request(b"start", rlimit, f"{SETTINGS}/{SOCKET_NAME}".encode())
            finally:
                relay = not hand_over.settle()
        else:
            reply, relay = self.link.request(b"start", rlimit, b""), True
        if arrive and relay:
            self._shared_stream = SharedStream(self.instance, arrive)
            self.link.reroute(self._shared_stream)
        return reply

    def stop(self) -> None:
        self.verifier.close()
        if self._shared_stream:
            self._shared_stream.hang_up()
        self.instance.stop()
