"""A piece of our own Python that handles untrusted input, kept in a verified sandbox that offers no shell."""

import os
import sys
from contextlib import ExitStack

from executor.model.errors import RuntimeUnavailable, SandboxLost
from executor.model.spec import Mount, Progress, Runtime
from executor.model.verification import Check, Status, Verification
from executor.policy.schema import Policy
from executor.runtimes import Needs, is_remote, open_runtime
from executor.runtimes.child import ChildProcess
from executor.runtimes.launch import VerifiedGuest
from executor.runtimes.link import GUEST_COMMAND, WORKER, GuestLink
from executor.util.paths import SYSTEM_PATH
from executor.util.system import IS_LINUX
from executor.workspace.scratch import Scratch, remove_abandoned

_DATA = "/data"
_NO_SANDBOX = (
    "file locks would not cross into a sandbox, so the worker is a child process with resource limits"
)


class WorkerProcess:
    """Runs `source`, which defines `handle(fields: list[bytes]) -> list[bytes]`, with only `folder` in reach.

    `self.folder` is where the worker finds it. As root, the worker runs as the owner of `owned_like`.
    """

    def __init__(
        self,
        folder: str,
        source: str,
        policy: Policy,
        runtime: str = "auto",
        writable: bool = True,
        owned_like: str | None = None,
        progress: Progress = lambda line: None,
    ) -> None:
        self.folder = folder = os.path.realpath(folder)
        self._guest: VerifiedGuest | None = None
        settings = policy.sandbox
        with ExitStack() as stack:
            if IS_LINUX and settings.observer != "guest" and not is_remote(runtime):
                # Under gVisor or Kata, the database's locks would not reach this kernel.
                usual = policy.model_copy(
                    update={"sandbox": settings.model_copy(update={"oci_runtime": None})}
                )
                opened = open_runtime(runtime, Needs((folder,), usual, settings.image, {}, progress))
                stack.callback(opened.close)
                if not opened.is_remote:
                    self._guest = self._start_sandbox(
                        stack, opened, Mount(_DATA, folder, writable), owned_like or folder, policy
                    )
                if self._guest is None or self._guest.instance.pid is None:
                    # The engine runs on another kernel, whose locks this one would not honour.
                    stack.close()
                    self._guest = None
            if self._guest:
                self._link, self.folder = self._guest.link, _DATA
            else:
                child = ChildProcess([sys.executable, *GUEST_COMMAND[1:]])
                stack.callback(child.stop)
                self._link = GuestLink(child)
                self._link.send_guest(WORKER)
            try:
                self._link.request(b"work", source.encode(), b"%d" % policy.limits.memory_bytes)
            except SandboxLost as error:
                raise RuntimeUnavailable(f"the worker could not start: {error}") from error
            self._resources = stack.pop_all()

    @staticmethod
    def _start_sandbox(
        stack: ExitStack, runtime: Runtime, data: Mount, owned_like: str, policy: Policy
    ) -> VerifiedGuest:
        info = os.stat(owned_like)
        owner = (info.st_uid, info.st_gid) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
        remove_abandoned(runtime.name, runtime.clean_up)
        scratch = Scratch(runtime.name, *owner)
        stack.callback(scratch.remove)
        stack.callback(runtime.clean_up, scratch.name)
        passwd = Mount("/etc/passwd", scratch.file("passwd", b"worker:x:%d:%d::/tmp:/bin/false\n" % owner))
        mounts = [data, passwd, Mount("/tmp", scratch.folder("tmp"), writable=True)]
        path = ":".join(filter(None, (runtime.image_environment.get("PATH"), SYSTEM_PATH)))
        guest = VerifiedGuest(runtime, scratch, mounts, path, policy)
        stack.callback(guest.stop)
        return guest

    @property
    def sandboxed(self) -> bool:
        return self._guest is not None

    def request(self, *fields: bytes, timeout: float = 30) -> list[bytes]:
        """Raises SandboxLost if the worker dies or is still silent after `timeout`. It is then closed."""
        try:
            return self._link.request(b"handle", *fields, patience=timeout)
        except BaseException:
            self.close()
            raise

    def verify(self) -> Verification:
        if self._guest:
            return self._guest.verifier.verify_again()
        return Verification(
            "process", "host", (Check("kernel", "sandbox", Status.NOT_ENFORCED, _NO_SANDBOX),)
        )

    def close(self) -> None:
        self._resources.close()
