"""The shell that outlasts its sandboxes: it keeps one with the right mounts running, and carries the state over."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Protocol

from executor.core.call import SessionCall
from executor.guest.state import ShellState
from executor.model.errors import RuntimeUnavailable, SandboxLost, WorkspaceError
from executor.model.result import Action, Job
from executor.model.verification import Verification
from executor.shell import notices
from executor.shell.execution import Ending, Execution, GuestEvent
from executor.shell.grants import Grants
from executor.shell.notices import Outbox
from executor.shell.ports import Ports
from executor.shell.running import Attend, NetworkAccess, RunningSandbox, SandboxSetup
from executor.workspace.journal.claims import ClaimFile
from executor.workspace.layout import MountPlan
from executor.workspace.mirror import BeforeChange, Mirror

_MOUNTS_CHANGED = "its mounts had to change"


class OpenTerminal(Protocol):
    """A person's terminal in the running sandbox."""

    def pause(self, why: str) -> None: ...

    def end(self, why: str | None) -> None: ...


class PersistentShell:
    """With no host or service in the policy and no port published, its sandboxes have no way out at all."""

    def __init__(self, setup: SandboxSetup, grants: Grants, ports: Ports, outbox: Outbox) -> None:
        self._setup = setup
        self._layout = setup.layout
        self.git = setup.layout.git
        self._grants = grants
        self._ports = ports
        self._outbox = outbox
        self.is_remote = setup.runtime.is_remote
        # Where its sandboxes say what they change, if a journal wants to know.
        self.claims: ClaimFile | None = None
        self.sandbox: RunningSandbox | None = None
        self.terminal: OpenTerminal | None = None
        self.mount_plan: MountPlan | None = None
        # Those that the shell started with.
        self.variables: Mapping[str, str] = {}
        self.state = ShellState.initial(os.fsencode(self._layout.workspace), b"0022", {})
        self.rebound_builtins: frozenset[str] = frozenset()
        self.running_jobs: list[Job] = []
        self.has_python = False
        self._next_job = 1

    @property
    def busy(self) -> bool:
        """Whether sandboxed code may be running."""
        return self.sandbox is not None and self.sandbox.busy

    @property
    def may_write_unseen(self) -> bool:
        """A paused Python session runs nothing, but its next call may write through a file that it has mapped."""
        return self.busy or self.has_python

    @property
    def has_copy(self) -> bool:
        return self.sandbox is not None and self.sandbox.mirror is not None

    def start(
        self, mount_plan: MountPlan, while_booting: Callable[[], None] = lambda: None
    ) -> RunningSandbox:
        layout = self._layout
        layout.look_for_tools()
        with self._lent_claims() as claims:
            listens = bool(claims or (self.claims and self.is_remote))
            self.sandbox = self._launch(mount_plan, while_booting, listens)
            try:
                if not layout.venv_is_private and not self.sandbox.can_run(layout.venv):
                    self.sandbox.stop()
                    self.sandbox, layout.venv_is_covered = None, True
                    self.sandbox = self._launch(mount_plan, while_booting, listens)
                if not self.variables:
                    self._reset_state()
                self.sandbox.seal(self.state, self._next_job, claims)
            except BaseException:
                self.abandon("it did not start")
                raise
        self.mount_plan = mount_plan
        self._ports.attach(self.sandbox)
        return self.sandbox

    @contextmanager
    def _lent_claims(self) -> Iterator[str]:
        """The file's path in the sandbox, until the guest has opened it and before any command runs."""
        if self.claims is None or self.is_remote:
            yield ""
            return
        scratch, name = self._layout.scratch, f".claims-{os.urandom(8).hex()}"
        # An earlier sandbox's command may have closed the folder.
        os.chmod(folder := scratch.folder("tmp"), 0o1777)
        try:
            os.link(self.claims.path, link := os.path.join(folder, name))
        except OSError:
            yield ""
            return
        try:
            scratch.give_to_owner(link)
            yield f"/tmp/{name}"
        finally:
            os.unlink(link)

    def _launch(
        self, mount_plan: MountPlan, while_booting: Callable[[], None], listens: bool
    ) -> RunningSandbox:
        mounts = self._layout.mounts(mount_plan, self._setup.hider)
        self._layout.prepare_mount_points(mounts)
        takes_grants = self._grants.enabled
        on_connection = self._ports.on_connection if takes_grants or self._ports.published else None
        try:
            return RunningSandbox(
                self._setup, self._layout.scratch, mounts, on_connection, while_booting, listens, takes_grants
            )
        except RuntimeUnavailable:
            if not self._layout.tools.do_without_overlays():
                raise
        self._layout.look_for_tools()
        return self._launch(mount_plan, while_booting, listens)

    def _reset_state(self) -> None:
        settings = self._setup.policy.sandbox
        passed = {name: os.environ[name] for name in ("TZ", *settings.pass_variables) if name in os.environ}
        own = self._layout.variables(self._setup.system_path())
        self.variables = {**self._setup.runtime.image_environment, **own, **passed, **settings.variables}
        encoded = {os.fsencode(name): os.fsencode(value) for name, value in self.variables.items()}
        self.state = ShellState.initial(os.fsencode(self._layout.workspace), b"0022", encoded)

    def verify(self, mount_plan: MountPlan) -> Verification:
        """Leaves a sandbox running only if it passed."""
        if mount_plan != self.mount_plan:
            self._remount(mount_plan)
        elif self._tools_need_a_restart():
            self.stop(_MOUNTS_CHANGED)
        try:
            verifier = (self.sandbox or self.start(mount_plan)).verifier
            verification = verifier.verify_again()
            if verifier.detached_mounts():
                self.stop(_MOUNTS_CHANGED)
                verification = self.start(mount_plan).verifier.verify_again()
        except SandboxLost:
            self.abandon("it died")
            raise
        if self.sandbox and (checks := self._layout.folders.checks(self.sandbox.mounts)):
            verification = replace(verification, checks=(*verification.checks, *checks))
        if not verification.passed:
            self.abandon("it failed verification")
        return verification

    def _tools_need_a_restart(self) -> bool:
        """Only a credential is worth the life of a job."""
        snapshot = self._layout.tools.snapshot
        return snapshot.miss_a_credential() or (not self.may_write_unseen and snapshot.are_outdated())

    def _remount(self, mount_plan: MountPlan) -> None:
        if self.sandbox and self.sandbox.mirror:
            self.sandbox.mirror.reshape(self._layout.mounts(mount_plan, self._setup.hider))
            self._layout.write_git_settings()
            self.mount_plan = mount_plan
        else:
            self.stop(_MOUNTS_CHANGED)

    def lost_mounts(self) -> list[str]:
        """The paths whose mounts the running sandbox has lost, as when a hidden file is replaced."""
        if self.sandbox and not self.is_remote:
            with suppress(SandboxLost):
                self.sandbox.verifier.verify_again()
                detached = self.sandbox.verifier.detached_mounts()
                return [os.path.relpath(path, self._layout.workspace) for path in detached]
        return []

    def run(self, action: Action, call: SessionCall, network: NetworkAccess, attend: Attend) -> Execution:
        """In the sandbox that was just verified. Keeps what must outlast it."""
        assert self.sandbox is not None
        try:
            self.sandbox.send_changes()
            execution = self.sandbox.run(action, call, network, attend)
        except SandboxLost as error:
            execution = Execution(Ending.LOST, trouble=str(error))
        except BaseException:
            self.abandon("it died")
            raise
        if execution.ending is Ending.LOST:
            self.abandon("it died")
        elif execution.started:
            self._carry_over(self.sandbox, action.language, execution)
        return execution

    def _carry_over(self, sandbox: RunningSandbox, language: str, execution: Execution) -> None:
        if self._grants.any_service_open:
            self._ports.await_connections()
        self._grants.keep_only(execution.open_grants)
        if execution.status:
            self._layout.tools.snapshot.note_failure(s.head + s.tail for s in (execution.out, execution.err))
        self.state = execution.state or self.state
        self._next_job, self.rebound_builtins = execution.next_job, execution.rebound_builtins
        had_python = self.has_python or language == "python"
        self.has_python = had_python and GuestEvent.PYTHON_ENDED not in execution.events
        try:
            self.running_jobs = [job for job in sandbox.jobs() if job.running] if sandbox.busy else []
        except SandboxLost:
            self.abandon("it died")

    def _copy(self, transfer: Callable[[Mirror], object]) -> SandboxLost | None:
        """Gives the sandbox's loss, if that came of it. After any failure, the two sides may no longer agree."""
        try:
            if self.sandbox and self.sandbox.mirror:
                transfer(self.sandbox.mirror)
        except SandboxLost as loss:
            self.abandon("it died")
            return loss
        except BaseException:
            self.abandon("its files could not be copied")
            raise
        return None

    def take_changes(
        self, at_rest: bool = False, before_change: BeforeChange = lambda path, writer: None
    ) -> SandboxLost | None:
        """Put a remote sandbox's changes into the workspace. With `at_rest`, its processes end first."""

        def pull(mirror: Mirror) -> None:
            if at_rest and self.sandbox and self.busy:
                self.sandbox.end_processes()
            self._outbox.not_taken.update(mirror.pull(self.may_write_unseen, before_change))

        return self._copy(pull)

    def send_changes(self) -> None:
        """For the jobs of a remote sandbox. A command gets them when it starts."""
        self._copy(Mirror.push)

    def take_scratch(self) -> None:
        self._copy(Mirror.pull_scratch)

    def note_idle(self) -> None:
        """The guest has said that its last job ended."""
        if self.sandbox:
            self.sandbox.busy = False
        self._grants.keep_only(())

    def reset(self) -> None:
        """End every process and forget the shell. Whoever asks for that needs no notice of it."""
        self.stop(None)
        self._reset_state()

    def must_restart(self, why: str) -> None:
        """A terminal may hold unsaved work, so its processes are paused until the person has decided."""
        if self.terminal is None:
            self.stop(why)
            return
        try:
            self.terminal.pause(why)
        except SandboxLost:
            self.abandon("it died")

    def stop(self, why: str | None) -> None:
        """The next sandbox finds /tmp and $HOME as they are."""
        try:
            with suppress(WorkspaceError):
                self.take_scratch()
        finally:
            self.end(why)

    def abandon(self, why: str) -> None:
        """Stop a sandbox that can no longer be asked for anything."""
        if self.has_copy:
            self._outbox.notices.append(notices.COPY_LOST)
        self.end(why)

    def end(self, why: str | None) -> None:
        """Stop at once. With `why`, the next result says what that cost."""
        if self.sandbox is not None:
            jobs = self.running_jobs if self.busy else []
            sandbox, self.sandbox, self.mount_plan = self.sandbox, None, None
            if terminal := self.terminal:
                self.terminal, jobs = None, []
                terminal.end(why)
            self._ports.attach(None)
            sandbox.stop()
            if self.claims:
                self.claims.note_stopped()
            self.note_idle()
            if why and (jobs or self.has_python):
                self._outbox.notices.append(notices.about_restart(why, jobs, self.has_python))
            self.running_jobs, self.has_python, self.rebound_builtins = [], False, frozenset()
