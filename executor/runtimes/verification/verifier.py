"""Verifying one sandbox: three views at the start, and the kernel's again before every command."""

import hashlib
import os
import select
from collections.abc import Callable
from dataclasses import replace

from executor.guest import files, view
from executor.guest.protocol import split_pairs
from executor.model.errors import SandboxLost
from executor.model.spec import Guest, Instance, Runtime, SandboxSpec
from executor.model.verification import Check, Status, Verification
from executor.runtimes.verification import gvisor, kernel, probes
from executor.runtimes.verification.configuration import check_configuration
from executor.runtimes.verification.mounts import missing_mounts, mount_faults, parse_mountinfo, source_faults
from executor.util.files import write_atomically
from executor.util.paths import state_home

_IMAGE_SCAN_VERSION = 2
_ORDER = ("configuration", gvisor.SENTRY, gvisor.GOFER, "kernel", "probe", "image")


def _checked(view_name: str, make: Callable[[], list[Check]]) -> list[Check]:
    """A check that cannot be made has failed."""
    try:
        return make()
    except (OSError, ValueError, LookupError) as error:
        return [Check(view_name, "observation", Status.FAILED, f"could not be made: {error!r}")]


class Verifier:
    """`from_guest` takes the kernel's view through the guest, even where the host could read it itself."""

    def __init__(
        self, runtime: Runtime, instance: Instance, guest: Guest, spec: SandboxSpec, from_guest: bool
    ) -> None:
        self._runtime = runtime
        self._instance = instance
        self._guest = guest
        self._spec = spec
        self._proc = None if from_guest or instance.pid is None else f"/proc/{instance.pid}"
        uid = spec.uid if self._proc else instance.inner_uid
        self._expected = kernel.Expected(
            spec, uid, instance.runtime_filters + 1, runtime.image_environment, runtime.is_remote
        )
        # Kept open, so that they go on naming this process even if its number is reused.
        self._files: dict[bytes, int] = {}
        self._mount_changes = select.poll()
        self._mount_table_fd: int | None = None
        self._gvisor: gvisor.HostProcesses | None = None
        self._fixed_checks: list[Check] = []
        self._last_view: dict[bytes, bytes] = {}
        self._steady: list[dict[bytes, object]] = []
        self._verification = self._report([])

    def _report(self, checks: list[Check]) -> Verification:
        return Verification(self._runtime.name, "host" if self._proc else "guest", tuple(checks))

    def verify_start(self, lockdown_trouble: str, private_folder: str, has_way_out: bool) -> Verification:
        self._fixed_checks = [
            *_checked("configuration", self._check_configuration),
            *_checked(gvisor.SENTRY, self._check_gvisor),
            *_checked("kernel", self._check_fixed),
            *_checked("probe", lambda: self._probe(private_folder)),
            *_checked("image", self._check_image),
        ]
        if has_way_out:
            self._fixed_checks.append(kernel.check_landlock(bool(self._guest.request(b"landlock"))))
        if lockdown_trouble:
            self._fixed_checks.append(Check("kernel", "seccomp", Status.FAILED, lockdown_trouble))
        return self.verify_again()

    def _check_configuration(self) -> list[Check]:
        config = self._instance.configuration()
        self._expected = replace(self._expected, gvisor=config.gvisor)
        return check_configuration(config, self._spec, self._instance.inner_uid)

    def _check_gvisor(self) -> list[Check]:
        if not ((setup := self._expected.gvisor) and setup.sentry_pid):
            return []
        self._gvisor = gvisor.HostProcesses(setup, self._spec)
        return self._gvisor.check_start()

    def _probe(self, private_folder: str) -> list[Check]:
        setup = self._expected.gvisor
        return probes.run_probes(self._guest, private_folder, setup.guest_uid if setup else None)

    def _check_fixed(self) -> list[Check]:
        if self._proc is None:
            return kernel.check_fixed(split_pairs(self._guest.request(b"view", b"all")[0]), self._expected)
        for name, path in view.lasting_files(self._proc).items():
            self._files[name] = os.open(path, os.O_RDONLY)
        self._mount_changes.register(self._files[b"mountinfo"], select.POLLPRI)
        self._mount_table_fd = os.open(f"{self._proc}/mountinfo", os.O_RDONLY)
        faults = source_faults(f"{self._proc}/root", self._spec)
        sources = Check.that(
            not faults, "kernel", "mount sources", "; ".join(faults[:10]) or "the vetted files"
        )
        return [*kernel.check_fixed(view.read_all(self._proc), self._expected), sources]

    def _check_image(self) -> list[Check]:
        if self._runtime.uses_host_programs:
            return []
        # An image never changes, so a clean scan holds for whatever this user and these mounts could see.
        covered = sorted(
            {mount.target.split("/")[1] for mount in self._spec.mounts if mount.target.count("/") == 1}
        )
        user = "unprivileged" if self._runtime.is_remote else self._spec.uid
        key = hashlib.sha256(repr((self._runtime.system_id, user, covered)).encode()).hexdigest()
        marker = os.path.join(state_home(), "clean-images", f"v{_IMAGE_SCAN_VERSION}-{key}")
        if observed := files.read_or_empty(marker).decode():
            return [Check("image", "secret files", Status.PASSED, observed)]
        check = probes.check_image(self._guest, self._spec)
        if check.status is Status.PASSED:
            os.makedirs(os.path.dirname(marker), 0o700, exist_ok=True)
            write_atomically(marker, check.observed.encode())
        return [check]

    def _read_lasting(self) -> dict[bytes, bytes]:
        if self._proc is None:
            return split_pairs(self._guest.request(b"view")[0])
        try:
            # The kernel flags the table when any mount comes, goes or changes, and writing it out is slow.
            same_mounts = b"mountinfo" in self._last_view and not self._mount_changes.poll(0)
            seen = {
                name: self._last_view[name] if same_mounts and name == b"mountinfo" else kernel.read_again(fd)
                for name, fd in self._files.items()
            }
        except OSError as error:
            raise SandboxLost(f"the sandbox can no longer be observed: {error.strerror}") from error
        if b"State:\tZ" in seen.get(b"status", b""):
            raise SandboxLost("the sandbox ended")
        return seen

    def verify_again(self) -> Verification:
        self._last_view = self._read_lasting()
        outside = self._gvisor.read() if self._gvisor else {}
        steady = [kernel.steady_part(seen) for seen in (self._last_view, *outside.values())]
        if steady != self._steady:
            lasting = _checked("kernel", lambda: kernel.check_lasting(self._last_view, self._expected))
            if processes := self._gvisor:
                lasting += _checked(gvisor.SENTRY, lambda: processes.check_lasting(outside))
            checks = sorted([*lasting, *self._fixed_checks], key=lambda check: _ORDER.index(check.view))
            self._steady, self._verification = steady, self._report(checks)
        return self._verification

    def detached_mounts(self) -> list[str]:
        """The mounts that are gone, if that is all that is wrong. Replacing a file on the host does that."""
        if self._runtime.is_remote:
            return []
        if [(check.view, check.name) for check in self._verification.failures] != [("kernel", "mounts")]:
            return []
        lines = parse_mountinfo(self._last_view[b"mountinfo"])
        missing = missing_mounts(lines, self._spec)
        rest = replace(self._spec, mounts=tuple(m for m in self._spec.mounts if m.target not in missing))
        return [] if mount_faults(lines, rest) else missing

    def mount_table_fd(self) -> int | None:
        """Raises POLLPRI when a mount comes or goes."""
        return self._mount_table_fd

    def close(self) -> None:
        if self._gvisor:
            self._gvisor.close()
        if self._mount_table_fd is not None:
            os.close(self._mount_table_fd)
            self._mount_table_fd = None
        while self._files:
            os.close(self._files.popitem()[1])
