"""A piece of our own Python that handles untrusted input, kept in a verified sandbox that offers no shell."""

import os
import sys
from contextlib import ExitStack, suppress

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
        # Under gVisor or Kata, the database's locks would not reach this kernel.
        settings = policy.sandbox.model_copy(update={"oci_runtime": None})
        needs = Needs(
            (folder,), policy.model_copy(update={"sandbox": settings}), settings.image, {}, progress
        )
        data = Mount(_DATA, folder, writable)
        with ExitStack() as stack:
            if IS_LINUX and settings.observer != "guest":
                if not is_remote(runtime):
                    self._guest = self._start_on_this_kernel(
                        stack, runtime, needs, data, owned_like or folder
                    )
                if self._guest is None and runtime == "auto":
                    with suppress(RuntimeUnavailable):
                        self._guest = self._start_on_this_kernel(
                            stack, "bubblewrap", needs._replace(image=None), data, owned_like or folder
                        )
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

    @classmethod
    def _start_on_this_kernel(
        cls, stack: ExitStack, runtime: str, needs: Needs, data: Mount, owned_like: str
    ) -> VerifiedGuest | None:
        """None if the runtime has another kernel, whose locks this one would not honour."""
        with ExitStack() as attempt:
            opened = open_runtime(runtime, needs)
            attempt.callback(opened.close)
            if opened.is_remote:
                return None
            guest = cls._start_sandbox(attempt, opened, data, owned_like, needs.policy)
            if guest.instance.pid is None:
                return None
            stack.enter_context(attempt.pop_all())
            return guest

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
