"""The pipeline's provider for shell and Python: a workspace under guard, and the sandbox that works on it."""

import os
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial

from executor import classify
from executor.core.cancellation import Cancellation
from executor.core.provider import Consent
from executor.model.changes import LogEntry
from executor.model.effects import Classification, Effect
from executor.model.errors import ExecutorError, InputError, SandboxLost, explained
from executor.model.governance import Identity
from executor.model.network import Request
from executor.model.plan import Fact, Plan
from executor.model.result import Action, Job, Result
from executor.model.shell import ShellContext
from executor.model.spec import Progress
from executor.model.verification import Verification, VerificationError
from executor.policy.domains import Tag
from executor.policy.gate import ISOLATED
from executor.policy.schema import Policy
from executor.proxy.network import Network
from executor.runtimes import Needs, RuntimeSource, open_runtime
from executor.shell import files as transfer
from executor.shell import notices
from executor.shell.circumstances import circumstances
from executor.shell.context import shell_context
from executor.shell.dry_run import Rehearsal
from executor.shell.facts import PATH_WRITES, Surveyor
from executor.shell.grants import Grants
from executor.shell.outcome import result_of
from executor.shell.persistent import Keeper
from executor.shell.running import Execution, system_path
from executor.shell.tracking import Guard, WriteGuard
from executor.shell.veto import Launch, Veto, refusal
from executor.shell.watcher import Sentry
from executor.workspace.hiding import Hider
from executor.workspace.layout import Layout
from executor.workspace.quarantine import git_mounts
from executor.workspace.scratch import remove_abandoned
from executor.workspace.state import workspace_state
from executor.workspace.tree import Tree


class SandboxProvider:
    """The caller holds `lock` around every call but `cancellation.request`."""

    def __init__(
        self,
        workspace: str,
        policy: Policy,
        runtime: str | RuntimeSource,
        image: str | None,
        progress: Progress,
    ) -> None:
        self.lock = threading.RLock()
        self.veto: Veto | None = None
        self._policy = policy
        self._told: set[str] = set()
        self._context: tuple[object, ShellContext] | None = None
        self._sentry = Sentry(self.lock, self._patrol)
        with ExitStack() as stack, explained("open the sandbox"):
            self.cancellation = Cancellation()
            stack.callback(self.cancellation.close)
            roots = (workspace, *git_mounts(workspace).extra_roots)
            self.network = Network(policy, workspace, roots[1:])
            stack.callback(self.network.close)
            needs = Needs(roots, policy, image or policy.sandbox.image, self.network.host_names, progress)
            self.runtime = open_runtime(runtime, needs)
            stack.callback(self.runtime.close)
            remove_abandoned(self.runtime.name, self.runtime.clean_up)
            self._tree = tree = stack.enter_context(Tree(workspace, roots[1:]))
            state, writable = workspace_state(workspace), not policy.workspace.read_only
            self._hider = hider = Hider(tree, state, policy.workspace.hide, policy.workspace.reveal)
            hider.update(lambda sockets: ())
            self._layout = layout = Layout(roots, state, self.runtime, writable, self.network.host_names)
            stack.callback(layout.scratch.remove)
            stack.callback(self.runtime.clean_up, layout.scratch.name)
            self._grants = Grants(self.network, layout.scratch)
            way_out = self._grants if self.network.enabled else None
            self._keeper = keeper = Keeper(self.runtime, layout, hider, policy, way_out)
            self._guard = (
                WriteGuard(tree, hider, keeper, policy, progress) if writable else Guard(tree, hider, keeper)
            )
            stack.callback(self._guard.close)
            self._rehearsal = Rehearsal(self.runtime, layout, hider, policy)
            keeper.start(self._guard.shape(None), self._guard.get_ready)
            self._identities = {
                name: Identity(name, workspace, self.runtime.name, self.runtime.system_id)
                for name in ("shell", "python")
            }
            self._resources = stack.pop_all()

    def close(self) -> None:
        with self.lock:
            self._resources.close()

    def identity(self, language: str) -> Identity:
        return self._identities["shell" if language == transfer.LANGUAGE else language]

    def secrets(self) -> Iterable[str]:
        return self.network.secrets() if self.network.enabled else ()

    def exclusive(self) -> AbstractContextManager[None]:
        return self._guard.holding()

    def _shell_context(self) -> ShellContext:
        keeper = self._keeper
        if self._context is None or self._context[0] is not keeper.state:
            context = shell_context(keeper.state, keeper.variables, self._layout, self._tree, self._hider)
            self._context = (keeper.state, context)
        return self._context[1]

    def classify(self, action: Action) -> Classification:
        return self._classify(action, self._shell_context())

    def circumstances(self, action: Action) -> Mapping[str, str]:
        return circumstances(partial(self._classify, action), self._shell_context(), self._tree, self._hider)

    def touches(self, effect: Effect, tag: Tag) -> bool:
        return self._surveyor().changes_any(effect, tag.paths)

    def _classify(self, action: Action, context: ShellContext) -> Classification:
        if action.language == transfer.LANGUAGE:
            return transfer.classify(action.text)
        if action.language == "shell":
            return classify.classify_shell(action.text, context)
        return classify.classify_python(
            action.text,
            defined=self._keeper.rebound_builtins,
            is_local_module=lambda name: any(
                context.read_script(name + end) is not None for end in (".py", "/__init__.py")
            ),
        )

    def _surveyor(self) -> Surveyor:
        return Surveyor(self._layout, self._shell_context().cwd, self._guard.coverage)

    def place(self, classification: Classification) -> Iterable[Fact]:
        facts = self._surveyor().place(classification)
        return self.network.refine(facts, self._shell_context(), classification)

    def verify(self, plan: Plan) -> Verification:
        verification = None
        try:
            return (verification := self._verify(plan))
        except VerificationError as error:
            verification = error.verification
            raise
        finally:
            if self.veto and verification and not verification.passed:
                self.veto(Launch(plan, verification, contained=False))

    def _verify(self, plan: Plan) -> Verification:
        keeper = self._keeper
        self._grants.drop_unused()
        with explained("restart the sandbox"):
            verification = keeper.verify(self._guard.shape(plan))
        if keeper.enclosure and plan.profile != ISOLATED:
            return self._grants.prepare(plan, keeper.enclosure, dict(keeper.variables), verification)
        return verification

    def verify_now(self) -> Verification:
        self._guard.look()
        verification = self._keeper.verify(self._guard.shape(None))
        broker_checks = self.network.checks(self._keeper.variables) if self.network.enabled else ()
        return replace(verification, checks=(*verification.checks, *broker_checks))

    def _named_writes(self, plan: Plan) -> list[bytes]:
        surveyor = self._surveyor()
        effects = (effect for effect in plan.classification.effects if effect.kind in PATH_WRITES)
        paths = (surveyor.resolve(effect, effect.target) for effect in effects if effect.target)
        return [os.fsencode(os.path.relpath(path, self._layout.workspace)) for path in paths]

    def execute(self, action: Action, plan: Plan, verification: Verification, consent: Consent) -> Result:
        if self.veto and (refused := refusal(self.veto, action, plan, verification, bool(self._grants))):
            self._grants.drop_unused()
            return refused
        # Ctrl-C waits until the command is stopped and its changes are recorded.
        with self.cancellation.catching_keyboard():
            return self._execute(action, plan, verification)

    def _run(self, action: Action) -> Execution:
        assert self._keeper.enclosure is not None
        if action.language == transfer.LANGUAGE:
            return transfer.perform(action, system_path(self.runtime, self._layout), self._run)
        return self._keeper.enclosure.run(
            action, self.cancellation, bool(self._hider.covers), *self._grants.next
        )

    def _execute(self, action: Action, plan: Plan, verification: Verification) -> Result:
        keeper, guard = self._keeper, self._guard
        started = time.monotonic()
        written = self._named_writes(plan)
        egress_open = bool(self._grants)
        execution = Execution(trouble="the executor failed")
        guard.begin(action)
        keeper.copy_trouble = ""
        try:
            execution = self._run(action)
        finally:
            keeper.absorb(action.language, execution)
            try:
                changes = guard.finish(action, written)
            finally:
                if keeper.busy:
                    self._sentry.post()
        if execution.listener_error:
            raise execution.listener_error
        if keeper.copy_trouble:
            execution.ending, execution.trouble = "lost", keeper.copy_trouble
        requests = self._grants.take_requests()
        quarantined, guard.quarantined = guard.quarantined, []
        told = self._notices(plan, execution, requests) + list(
            dict.fromkeys(item.notice for item in quarantined)
        )
        refusals, keeper.refusals = keeper.refusals, set()
        return result_of(
            action,
            plan,
            verification,
            execution,
            changes=changes,
            notices=(*told, *notices.about_copy(refusals)),
            discarded=notices.discarded(refusals),
            quarantined=tuple(dict.fromkeys(item.path for item in quarantined)),
            requests=requests,
            egress_open=egress_open,
            seconds=time.monotonic() - started,
        )

    def standing_notices(self) -> list[str]:
        return [*self._layout.notices(), *notices.about_workspace(self._hider, self._guard.coverage)]

    def _notices(self, plan: Plan, execution: Execution, requests: tuple[Request, ...]) -> list[str]:
        told = [notice for notice in self.standing_notices() if notice not in self._told]
        self._told.update(told)
        told += self._keeper.notices
        self._keeper.notices = []
        if execution.ending == "cancelled" and not self.cancellation.requested:
            execution.events.append("cover fell")
        if execution.events:
            told += notices.about_events(execution.events, self._policy)
        failed = bool(execution.status or execution.err.size)
        if failed:
            told += notices.about_failure(plan, self._policy)
        return told + self.network.notices(requests, plan, failed)

    def rehearse(self, action: Action, plan: Plan) -> Result:
        if action.language == transfer.LANGUAGE:
            path = system_path(self.runtime, self._layout)
            return transfer.rehearse(action, path, partial(self.rehearse, plan=plan))
        with self.cancellation.catching_keyboard(), explained("set up the dry run"):
            self._keeper.take_scratch()
            return self._rehearsal.run(action, plan, self._keeper.state, self.cancellation)

    def rehearsing(self) -> AbstractContextManager[object]:
        return self._rehearsal.series()

    def undo(self, action_id: str | None, back_to: bool, skip_conflicts: bool) -> LogEntry:
        return self._guard.undo(action_id, back_to, skip_conflicts)

    def tell_later(self, untold: Iterable[str]) -> None:
        self._keeper.notices[:0] = untold

    def restart(self) -> None:
        self._guard.wind_up()
        self._keeper.start_afresh()
        # What the jobs wrote last is swept and recorded now, not with the next action.
        with self.exclusive():
            pass

    def last_requests(self) -> tuple[Request, ...]:
        """Those that jobs made after the last action. Call it once the sandbox is closed."""
        return self._grants.take_requests()

    def jobs(self) -> list[Job]:
        return self._keeper.enclosure.jobs() if self._keeper.enclosure else []

    def ask_job(self, request: bytes, job: int) -> bytes:
        enclosure = self._keeper.enclosure
        reply = enclosure.link.request(request, b"%d" % job) if enclosure else []
        if not reply:
            raise InputError(
                f"there is no job {job}. jobs() lists them; a restart of the sandbox ends them all."
            )
        return reply[0]

    def _patrol(self) -> list[int] | None:
        keeper = self._keeper
        try:
            if keeper.enclosure and keeper.busy:
                link, verifier = keeper.enclosure.link, keeper.enclosure.verifier
                link.catch_up()
                jobs_ended = link.went_idle
                failures = verifier.verify_again().failures
                if failures and not verifier.detached_mounts():
                    keeper.abandon(f"it failed verification ({failures[0].name}: {failures[0].observed})")
                self._guard.patrol(jobs_ended)
        except SandboxLost:
            keeper.abandon("it died")
        except ExecutorError as error:
            keeper.stop(f"the workspace could not be watched ({error})")
        except BaseException:
            keeper.stop("the workspace could not be watched")
            raise
        if keeper.enclosure is None or not keeper.busy:
            return None
        return [fd for fd in (keeper.enclosure.link.fileno(), self._tree.fileno()) if fd is not None]
