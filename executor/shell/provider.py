"""The lifecycle's steps for shell commands, Python and files: a workspace, and the shell that works on it."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from executor import classify
from executor.core.binding import ActionContext
from executor.core.call import SessionCall
from executor.core.consent import Refusal
from executor.core.provider import Classified, SecondGate, Verified
from executor.model.changes import Change
from executor.model.effects import Classification, Effect
from executor.model.errors import ExecutorError, SandboxLost, explained
from executor.model.governance import Identity
from executor.model.network import Permit, Request
from executor.model.plan import ISOLATED, Plan
from executor.model.result import Action, Launch, Outcome, Result, Veto
from executor.model.shell import ShellContext
from executor.model.spec import Mount, Progress
from executor.model.verification import Verification, VerificationError
from executor.policy.domains import Tag
from executor.policy.schema import Policy
from executor.proxy.network import Network
from executor.runtimes import Needs, RuntimeSource, open_runtime
from executor.shell import notices, transfer
from executor.shell.context import action_context, shell_context
from executor.shell.dry_run import ThrowawaySandboxes, throwaway_scratch
from executor.shell.execution import Execution
from executor.shell.facts import EffectPlacer
from executor.shell.git import GitWatch
from executor.shell.grants import Grants
from executor.shell.missing_folders import about_missing_folders
from executor.shell.persistent import PersistentShell
from executor.shell.ports import Ports
from executor.shell.running import NO_NETWORK, NetworkAccess, SandboxSetup, start_ahead
from executor.shell.tracking import ReadOnlyWorkspace, WritableWorkspace
from executor.shell.watcher import JobWatcher
from executor.util.programs import distrust_programs_in
from executor.workspace.devcontainer import Devcontainer
from executor.workspace.folders import host_folders
from executor.workspace.hiding import Hider
from executor.workspace.layout import Layout
from executor.workspace.quarantine import notice_of_unseen
from executor.workspace.scratch import Scratch, remove_abandoned
from executor.workspace.state import hold_state, workspace_state
from executor.workspace.tree import Tree

# A shorter wait for the workspace is not worth a line.
_QUIET_WAIT_SECONDS = 1


@dataclass(frozen=True, slots=True)
class VerifiedCommand(Verified):
    action: Action
    network: NetworkAccess


class ShellProvider:
    """Whoever uses `shell` or `workspace` holds `watcher.lock`, as `locked` does."""

    observes_effects = True

    def __init__(
        self,
        root: str,
        policy: Policy,
        runtime: str | RuntimeSource,
        image: str | None,
        progress: Progress,
        veto: Veto | None,
    ) -> None:
        self._progress = progress
        self._veto = veto
        self._context: tuple[object, ShellContext] | None = None
        self._told: set[str] = set()
        # The session's part: it takes in a change of the policy, and says what is amiss with its files.
        self.follow_policy: Callable[[], None] = lambda: None
        self.policy_notices: list[str] = []
        self.outbox = notices.Outbox()
        self.watcher = JobWatcher(lambda: self.shell.busy, self._check_jobs)
        with ExitStack() as stack, explained("open the sandbox"):
            folders = host_folders(root, policy.workspace.also, policy.sandbox.read)
            roots, shown = folders.writable, (*folders.writable, *folders.read_only)
            distrust_programs_in(roots[1:])
            self.network = network = Network(policy, root, roots[1:])
            stack.callback(network.close)
            devcontainer = Devcontainer(root, policy.workspace.hide, self.outbox.add_standing)
            image = image or policy.sandbox.image
            needs = Needs(shown, policy, image, network.host_names, progress, devcontainer)
            self.runtime = opened = open_runtime(runtime, needs)
            stack.callback(opened.close)
            remove_abandoned(opened.name, opened.clean_up)
            stack.enter_context(hold_state(workspace_state(root)))
            state, writable = workspace_state(root), not policy.workspace.read_only
            layout = Layout(folders, state, opened, policy, network.host_names)
            stack.callback(layout.scratch.remove)
            stack.callback(layout.tools.close)
            stack.callback(opened.clean_up, layout.scratch.name)
            if head_start := start_ahead(opened, layout, policy):
                stack.callback(head_start.close)
            tree = stack.enter_context(Tree(root, roots[1:]))
            hider = Hider(tree, state, policy.workspace.hide, policy.workspace.reveal)
            stack.callback(hider.close)
            for folder in folders.read:
                hider.add_read_only(folder, (*roots, *folders.read))
            hider.update(lambda sockets: ())
            layout.more_mounts = self._more_mounts(layout.scratch)
            self._setup = SandboxSetup(opened, layout, hider, policy, head_start)
            self._grants = Grants(network, layout.scratch)
            self.ports = Ports(self._grants.on_connection, self.outbox)
            stack.callback(self.ports.close)
            self.ports.follow(policy)
            self.shell = PersistentShell(self._setup, self._grants, self.ports, self.outbox)
            self.workspace = (
                WritableWorkspace(hider, self.shell, self.outbox, policy, progress)
                if writable
                else ReadOnlyWorkspace(hider, self.shell)
            )
            stack.callback(self.workspace.close)
            self._git = GitWatch(layout.git, tree, self.workspace)
            self._throwaway = ThrowawaySandboxes(self._setup, self.watcher.standing_in)
            self.shell.start(self.workspace.mount_plan(None), self.workspace.prepare)
            shell = Identity("shell", root, opened.name, opened.system_id)
            self.identities = {
                "shell": shell,
                "python": replace(shell, name="python"),
                transfer.LANGUAGE: shell,
            }
            self._resources = stack.pop_all()

    def _more_mounts(self, scratch: Scratch) -> list[Mount]:
        return []

    def close(self) -> tuple[Request, ...]:
        """Gives the requests that jobs made after the last action."""
        with self.watcher.lock:
            self._resources.close()
            return self._take_requests()

    @property
    def hider(self) -> Hider:
        return self._setup.hider

    def secrets(self) -> Iterable[str]:
        return self.network.secrets()

    def use_network_of(self, policy: Policy) -> None:
        """Take another policy's hosts, services and published ports. Jobs keep the grants that they have."""
        with self.watcher.lock:
            self.network.use(policy)
            self.ports.follow(policy)
            if self.network.enabled and self.shell.sandbox and not self.shell.sandbox.takes_grants:
                # Its jobs were not kept apart from later commands, and could take over their grants.
                self.workspace.before_stop()
                self.shell.stop("the policy now gives it a network")

    @contextmanager
    def locked(self, call: SessionCall) -> Iterator[None]:
        with self._holding(call):
            self._git.catch_up()
            yield

    @contextmanager
    def _holding(self, call: SessionCall) -> Iterator[None]:
        tell_at: float | None = time.monotonic() + _QUIET_WAIT_SECONDS

        def sleep(seconds: float) -> None:
            nonlocal tell_at
            call.raise_if_cancelled()
            with self.watcher.standing_in():
                if tell_at and time.monotonic() > tell_at:
                    tell_at = None
                    self._progress(notices.WAITING)
                time.sleep(seconds)

        self.follow_policy()
        with self.watcher.lock, self.workspace.locked(sleep):
            yield

    def classify(self, action: Action, call: SessionCall) -> Classified:
        context = self.shell_context()
        classification = self.effects_of(action, context)
        facts = self.network.refine(self._placer().place(classification), context, classification)
        return Classified(action, classification, facts)

    def effects_of(self, action: Action, context: ShellContext) -> Classification:
        if action.language == transfer.LANGUAGE:
            return transfer.classify(action.text)
        if action.language == "shell":
            return classify.classify_shell(action.text, context)
        return classify.classify_python(
            action.text,
            defined=self.shell.rebound_builtins,
            is_local_module=lambda name: any(
                context.read_script(name + end) is not None for end in (".py", "/__init__.py")
            ),
        )

    def shell_context(self) -> ShellContext:
        shell, setup = self.shell, self._setup
        if self._context is None or self._context[0] is not shell.state:
            self._context = (
                shell.state,
                shell_context(shell.state, shell.variables, setup.layout, setup.hider),
            )
        return self._context[1]

    def _placer(self) -> EffectPlacer:
        return EffectPlacer(self._setup.layout, self.shell_context().cwd, self.workspace.coverage)

    def touches(self, effect: Effect, tag: Tag) -> bool:
        return self._placer().changes_any(effect, tag.paths)

    def context(self, action: Action) -> ActionContext:
        return action_context(partial(self.effects_of, action), self.shell_context(), self._setup.hider)

    def verify(
        self, classified: Classified, plan: Plan, permits: Sequence[Permit], call: SessionCall
    ) -> VerifiedCommand | Refusal:
        for permit in permits:
            self.network.approve(permit)
        try:
            command = self._verified(classified.action, plan)
            if self._veto and (refusal := self._ask_veto(plan, command.verification, call)):
                return refusal
            if self._veto and command.verification.passed:
                # The veto may have taken its time.
                self.workspace.catch_up()
                command = self._verified(classified.action, plan)
        except SandboxLost as error:
            return Refusal(Outcome.LOST, f"{error}.", "The next action starts a new sandbox.")
        except VerificationError as error:
            self._ask_veto(plan, error.verification, call)
            raise
        return command if command.verification.passed else Refusal.unverified(command.verification)

    def _verified(self, action: Action, plan: Plan) -> VerifiedCommand:
        shell, network = self.shell, NO_NETWORK
        self._grants.close_unused()
        with explained("restart the sandbox"):
            verification = shell.verify(self.workspace.mount_plan(plan))
        checks = self.ports.checks()
        if shell.sandbox and plan.profile != ISOLATED:
            changed = self.shell_context().variables
            network, granted = self._grants.open(plan, shell.sandbox, shell.variables, changed)
            checks += granted
        if checks:
            verification = replace(verification, checks=(*verification.checks, *checks))
        return VerifiedCommand(plan, verification, action, network)

    def _ask_veto(self, plan: Plan, verification: Verification, call: SessionCall) -> Refusal | None:
        """It hears of a failed verification too, but then its answer does not count."""
        if self._veto is None:
            return None
        egress_open = self._egress_is_open()
        contained = verification.passed and plan.profile == ISOLATED and not egress_open
        with self.watcher.standing_in():
            reason = call.invoke(self._veto, Launch(plan, verification, contained))
        if reason is None or not verification.passed:
            return None
        self._grants.close_unused()
        return Refusal(Outcome.DENIED, str(reason), verification=verification, egress_open=egress_open)

    def _egress_is_open(self) -> bool:
        return self._grants.any_open or bool(self.ports.published)

    def _take_requests(self) -> tuple[Request, ...]:
        return self._grants.take_requests()

    def execute(self, command: VerifiedCommand, second_gate: SecondGate, call: SessionCall) -> Result:
        action, plan = command.action, command.plan
        started, egress_open = time.monotonic(), self._egress_is_open()
        named_writes = partial(self._placer().named_writes, plan.classification)
        # Ctrl-C waits until the command is stopped and its changes are recorded.
        with call.deferring_keyboard():
            try:
                run = partial(self.shell.run, action, call, command.network, self.workspace.attend)
                execution, changes = self.workspace.track(action, named_writes, run)
            finally:
                if self.shell.busy:
                    self.watcher.start()
            return self._result(command, execution, changes, started, egress_open)

    def _result(
        self,
        command: VerifiedCommand,
        execution: Execution,
        changes: tuple[Change, ...],
        started: float,
        egress_open: bool,
    ) -> Result:
        action, plan = command.action, command.plan
        requests, news = self._take_requests(), self.outbox.take()
        if unseen := notice_of_unseen(self._setup.hider.tree.root, changes):
            news.notices.append(unseen)
        news.notices += self._git.after(action, execution, changes)
        return execution.result(
            action,
            plan,
            command.verification,
            changes=changes,
            notices=self._notices(plan, execution, requests, news),
            discarded=notices.discarded(news.not_taken),
            quarantined=tuple(dict.fromkeys(item.path for item in news.quarantined)),
            requests=requests,
            egress_open=egress_open,
            seconds=time.monotonic() - started,
        )

    def standing_notices(self) -> list[str]:
        """It needs no lock: each thing that it reads is replaced whole."""
        setup = self._setup
        about_workspace = notices.about_workspace(setup.hider, self.workspace.coverage)
        return [*self.policy_notices, *map(notices.StandingNotice, setup.layout.notices()), *about_workspace]

    def _notices(
        self, plan: Plan, execution: Execution, requests: tuple[Request, ...], news: notices.Outbox
    ) -> tuple[str, ...]:
        policy, failed = self._setup.policy, bool(execution.status or execution.err.size)
        told = [notice for notice in self.standing_notices() if notice not in self._told]
        told = [notice for notice in told if notices.matters(notice, plan, execution, bool(news.not_taken))]
        self._told.update(told)
        told += news.notices
        if execution.events or execution.stopped_because:
            told += notices.about_execution(execution, policy)
        if failed:
            told += notices.about_failure(plan, policy)
            told += about_missing_folders(plan, execution, self._setup.layout, self.shell_context().cwd)
        told += self.network.notices(requests, plan, failed)
        told += self.ports.notices(plan, execution, self.shell.running_jobs, self.shell_context)
        told += dict.fromkeys(item.notice for item in news.quarantined)
        if news.not_taken:
            told += notices.about_copy(news.not_taken)
        return tuple(told)

    def dry_run(
        self,
        classified: Classified,
        plan: Plan,
        second_gate: SecondGate,
        call: SessionCall,
        series: Scratch | None,
    ) -> Result:
        with call.deferring_keyboard(), explained("set up the dry run"):
            self.shell.take_scratch()
            return self._throwaway.run(classified.action, plan, self.shell.state, call, series)

    def dry_run_series(self) -> AbstractContextManager[Scratch]:
        return throwaway_scratch(self._setup)

    def _check_jobs(self) -> list[int]:
        """One round of the watcher's."""
        shell, jobs_ended = self.shell, False
        try:
            if shell.sandbox and shell.busy:
                link, verifier = shell.sandbox.link, shell.sandbox.verifier
                link.catch_up()
                jobs_ended = link.went_idle
                failures = verifier.verify_again().failures
                if failures and not verifier.detached_mounts():
                    shell.abandon(f"it failed verification ({failures[0].name}: {failures[0].observed})")
                elif too_much := shell.sandbox.disk_limit.exceeded():
                    self.outbox.notices.append(too_much)
                    shell.stop("its jobs were filling the disk")
            self.workspace.check_jobs(jobs_ended)
        except SandboxLost:
            shell.abandon("it died")
        except ExecutorError as error:
            shell.stop(f"the workspace could not be watched ({error})")
        except BaseException:
            shell.stop("the workspace could not be watched")
            raise
        link_fd = shell.sandbox.link.fileno() if shell.sandbox and shell.busy else None
        return [
            fd for fd in (link_fd, *(tree.fileno() for tree in self._setup.hider.trees)) if fd is not None
        ]
