"""Starting a guest. Invariant: one that is handed back has passed verification, and has run nothing else."""

from collections.abc import Iterable

from executor.containment.probes import plant_variable
from executor.containment.verifier import Verifier
from executor.model.errors import RuntimeUnavailable, SandboxLost
from executor.model.spec import HOME, Mount, Resources, Runtime, SandboxSpec
from executor.model.verification import VerificationError
from executor.policy.schema import Policy
from executor.runtimes.link import GUEST_COMMAND, Link
from executor.workspace.scratch import Scratch


class VerifiedGuest:
    def __init__(
        self, runtime: Runtime, scratch: Scratch, mounts: Iterable[Mount], path: str, policy: Policy
    ) -> None:
        """`path` is the PATH on which the guest's own python3 and bash are found."""
        limits = policy.limits
        uid, gid = scratch.owner
        resources = Resources(limits.memory_bytes, limits.processes, limits.cpus)
        mounts = [*runtime.system_mounts(scratch.name, uid, resources), *mounts]
        ordered = tuple(sorted(mounts, key=lambda mount: mount.target.count("/")))
        environment = {"PATH": path, "HOME": HOME, "LANG": "C.UTF-8"}
        self.spec = SandboxSpec(scratch.name, uid, gid, ordered, environment, resources)
        plant_variable()
        self.instance = runtime.start(self.spec, GUEST_COMMAND)
        self.link = Link(self.instance)
        self.verifier = Verifier(
            runtime, self.instance, self.link, self.spec, policy.sandbox.observer == "guest"
        )
        try:
            self.link.send_guest()
            rlimit = b"%d" % limits.processes if self.instance.needs_process_rlimit else b""
            trouble, landlock = self.link.request(b"start", rlimit)
            self.blocks_host_sockets = bool(landlock)
            verification = self.verifier.verify_start(trouble.decode(errors="replace"), scratch.path)
            if not verification.passed:
                raise VerificationError(verification)
        except BaseException as error:
            self.stop()
            if isinstance(error, SandboxLost):
                raise RuntimeUnavailable(f"{runtime.name} could not start the guest: {error}") from error
            raise

    def stop(self) -> None:
        self.verifier.close()
        self.instance.stop()
