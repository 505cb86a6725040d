"""A terminal from its opening to its end: each line, or each prompt to an agent, is one action."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from executor.core.call import SessionCall
from executor.core.consent import NO_CONSENT, Consent
from executor.core.recording import Recorder
from executor.core.session import PathLike, Session
from executor.evidence.writer import new_id
from executor.governance.providers import Registry
from executor.model import wording
from executor.model.errors import ExecutorError, InputError
from executor.model.governance import Answer, digest
from executor.model.governance import Step as WorkflowStep
from executor.model.plan import Decision, Plan, Rule
from executor.model.result import Action, Approver, Outcome, Result
from executor.model.spec import Progress
from executor.policy.load import load_policy
from executor.runtimes import RuntimeSource
from executor.shell import notices
from executor.shell.terminal.agents import prompt_in
from executor.shell.terminal.attachment import Activity, Attachment
from executor.shell.terminal.console import Console
from executor.shell.terminal.events import Ended, Event, Exited, Paused, Report, ReportKind
from executor.shell.terminal.keys import typed_lines
from executor.shell.terminal.program import UNKNOWN_LINE, Program, Step, TerminalAction
from executor.shell.terminal.provider import NEW_MOUNTS, TerminalProvider
from executor.shell.terminal.trust import needs_the_persons_word
from executor.workspace.root import resolve_workspace

_LOST_STATUS = 125
_TICK_SECONDS = 0.5
_CTRL_C = b"\x03"
_MOST_PROMPT_CHARACTERS = 2000
# A shell that cannot get as far as a line this many times over will not get there.
_MOST_RESTARTS = 5
# These start nothing, and are how a person gets back to an editor while a restart waits.
_JOB_CONTROL = re.compile(r"\s*(fg|bg|jobs|kill|exit)(\s+[-%+\w]+)*\s*")


def _close(provider: TerminalProvider, recorder: Recorder | None) -> None:
    try:
        provider.hang_up("it was closed")
    finally:
        requests = provider.close()
    if recorder:
        recorder.note_background(requests)


class Terminal(Session[Result]):
    """`words` name a program to run in place of the shell. The other arguments are those of `Sandbox`."""

    _NOUN = "terminal"
    _BACKLOG = 0

    def __init__(
        self,
        words: Sequence[str],
        console: Console,
        workspace: PathLike = ".",
        policy: PathLike = "default",
        runtime: str | RuntimeSource = "auto",
        *,
        image: str | None = None,
        approver: Approver | None = None,
        progress: Progress | None = None,
        task_id: str | None = None,
    ) -> None:
        self._root = resolve_workspace(workspace)
        self._console = console
        self._program = Program(words, has_terminal=bool(console.size()))
        super().__init__(self._program.extend(load_policy(policy, self._root)), approver, progress, task_id)
        self._provider = TerminalProvider(
            self._root,
            self._policy,
            runtime,
            image,
            self._progress,
            self._program,
            console,
            self._take_over,
            self._wait,
        )
        # The lines that the person has typed, and that the shell has not reported yet.
        self._typed: list[str] = []
        self._restarts = 0
        self._is_planning_line = False
        # Results of an agent's prompts. Nothing is written on the screen while the agent has it.
        self._untold: list[Result] = []
        self._start(self._provider, Result, Registry().look_up, partial(_close, self._provider))

    def run(self) -> int:
        """Until the shell or the program ends. Gives its exit status, or the executor's own."""
        try:
            status = self._begin(self._action(self._program.text, Step.START), NO_CONSENT)
            while status is None:
                status = self._handle(self._wait())
            return status
        finally:
            self._provider.hang_up("it was closed")
            self._tell_untold()

    def _take_over(self) -> None:
        """Until now the terminal was as usual, so that Ctrl-C could stop a slow start."""
        self._console.start(self._on_keys, self._pass_on)

    def _on_keys(self, keys: bytes) -> None:
        # The shell drops a line that still waits for the workspace, so we must too.
        if self._is_planning_line and _CTRL_C in keys:
            self.interrupt()
        self._provider.keys.add(keys)

    def _pass_on(self, kind: bytes, data: bytes) -> None:
        if attachment := self._provider.attachment:
            attachment.stream.tell(kind, data)

    @property
    def _attachment(self) -> Attachment:
        assert self._provider.attachment
        return self._provider.attachment

    def _action(self, text: str, step: Step) -> TerminalAction:
        self._check_text(text)
        # The timeout is that of a dry run. What a person watches has none.
        return TerminalAction(
            new_id(), "shell", text, self._policy.limits.seconds, task_id=self.task_id, step=step
        )

    def _action_for(self, step: WorkflowStep) -> Action:
        raise InputError("a terminal runs no workflow.")

    def _wait(self) -> Event:
        """The next event that is not a pause. It stays the next."""
        while True:
            if self._console.leaving_with is not None:
                return self._attachment.leave(self._console.leaving_with)
            event = self._attachment.peek(_TICK_SECONDS)
            if isinstance(event, Paused):
                self._attachment.take()
                self._settle_pause()
            elif self._is_prompt(event) and not self._can_begin_prompt():
                self._attachment.take()
                self._provider.ask(partial(Attachment.answer, goes_on=True))
            elif event is not None:
                return event
            else:
                self._provider.keep_up()

    def _is_prompt(self, event: Event | None) -> bool:
        return bool(self._program.agent) and isinstance(event, Report) and event.kind is ReportKind.AGENT

    def _handle(self, event: Event) -> int | None:
        """Gives the exit status once there is one."""
        self._attachment.take()
        if isinstance(event, Exited):
            return event.status
        if isinstance(event, Ended):
            return self._restart(event)
        assert isinstance(event, Report)
        with self._provider.watcher.lock:
            if not self._attachment.is_open:
                return None
            self._provider.shell.state = event.state
            keys = self._provider.keys.note_read(event.keys_read)
            self._attachment.is_between_lines = not self._program.words
        if self._is_prompt(event):
            text = f"{self._program.name}: {prompt_in(event.text)[:_MOST_PROMPT_CHARACTERS]}"
            return self._go_on_as_approved(self._action(text, Step.PROMPT))
        if self._program.words or event.kind is ReportKind.AGENT:
            self._provider.ask(partial(Attachment.answer, goes_on=False))
        elif event.kind is ReportKind.PROMPT:
            self._typed = []
            self._at_prompt()
        else:
            self._typed += typed_lines(keys)
            self._at_line(event.text)
        return None

    def _run(self, action: TerminalAction, consent: Consent) -> Result:
        result = self._perform(partial(self._lifecycle.run, consent=consent), action)
        self._untold.append(result)
        if not self._program.words:
            self._tell_untold()
        return result

    def _tell_untold(self) -> None:
        if not self._attachment_is_open():
            self._console.reset()
        for result in self._untold:
            self._console.tell_result(result)
        self._untold = []
        with self._provider.watcher.lock:
            news = self._provider.outbox.take()
        quarantined = dict.fromkeys(item.notice for item in news.quarantined)
        self._console.tell(*news.notices, *quarantined, *notices.about_copy(news.not_taken))

    def _attachment_is_open(self) -> bool:
        return self._provider.attachment is not None and self._provider.attachment.is_open

    def _begin(self, action: TerminalAction, consent: Consent) -> int | None:
        """An action without which the terminal cannot go on."""
        result = self._run(action, consent)
        return result.status if result.outcome in (Outcome.HELD, Outcome.DENIED) else None

    def _plan(self, action: TerminalAction) -> tuple[Plan, str | None]:
        """With it, why the sandbox must restart first, if it must."""

        def plan(call: SessionCall) -> tuple[Plan, str | None]:
            with self._provider.locked(call):
                plan = self._lifecycle.planner.plan(self._provider.classify(action, call)).plan
                return plan, self._provider.reason_to_restart(plan)

        return self._in_turn(plan)

    def _go_on_as_approved(self, action: TerminalAction) -> int | None:
        """For a further part of what the gate let start."""
        plan, _ = self._plan(action)
        known = [fact for fact in plan.questions() if fact.rule in (Rule.UNKNOWN_CODE, Rule.EXTERNAL_READ)]
        return self._begin(action, Consent(approved=frozenset(map(digest, known)), dry_run_passed=True))

    def _can_begin_prompt(self) -> bool:
        """Not in a sandbox that has lost a mount, which fails verification. There the last action goes on."""
        provider = self._provider
        with provider.watcher.lock:
            has_lost_mounts = bool(provider.shell.lost_mounts())
            if (has_lost_mounts or provider.lacks_protection()) and not self._attachment.put_off:
                provider.shell.must_restart(NEW_MOUNTS)
        self._settle_pause()
        return self._attachment.is_open and not has_lost_mounts

    def _at_prompt(self) -> None:
        self._tell_untold()
        if self._attachment.put_off and not self._provider.look().processes:
            self._provider.hang_up(min(self._attachment.put_off))
        self._provider.ask(partial(Attachment.answer, goes_on=True))

    def _at_line(self, text: str) -> None:
        attachment, self._restarts = self._attachment, 0
        try:
            has_run = self._run_line(text)
        except ExecutorError as error:
            self._console.tell(str(error))
            has_run = False
        if not has_run and attachment is self._attachment and attachment.is_between_lines:
            self._provider.ask(partial(Attachment.answer, goes_on=False))

    def _run_line(self, text: str) -> bool:
        action = replace(self._action(text or UNKNOWN_LINE, Step.LINE), is_command=bool(text))
        attachment, consent = self._attachment, NO_CONSENT
        was_typed = self._take_typed(text)
        self._is_planning_line = True
        try:
            plan, why = self._plan(action)
        finally:
            self._is_planning_line = False
        if not was_typed and needs_the_persons_word(plan, self._policy):
            about = "\n".join(
                ["The shell reports this line, which you did not type out:", *wording.quoted(text)]
            )
            if not self._console.confirm(about, "It gets more than unknown code does. Is it yours?"):
                return False
            consent = consent.with_answer(Answer(True, via="terminal"))
        if why and plan.decision is not Decision.DENY and (activity := self._provider.look()).processes:
            if _JOB_CONTROL.fullmatch(text):
                self._settle_pause()
                attachment.is_between_lines = False
                self._provider.ask(partial(Attachment.answer, goes_on=True))
                return True
            about = f"This line needs a new sandbox, because {why}. {_cost(activity)}"
            if not self._console.confirm(about, "Restart it, and run the line?"):
                return False
            self._provider.hang_up(why)
            self._provider.tell_restart(why)
        result = self._run(action, consent)
        if attachment is not self._attachment and was_typed and any(self._typed):
            self._console.tell(
                "The lines that were pasted after this one did not run, because of the restart."
            )
        return result.outcome not in (Outcome.HELD, Outcome.DENIED)

    def _take_typed(self, text: str) -> bool:
        lines = text.split("\n")
        if not all(line in self._typed for line in lines):
            return False
        self._typed = [line for line in self._typed if line not in lines]
        return True

    def _settle_pause(self) -> None:
        """An idle shell restarts at once. Anything else may hold unsaved work, so the person decides."""
        attachment = self._attachment
        if not (attachment.is_open and attachment.undecided):
            return
        why, activity = attachment.undecided[0], self._provider.look()
        if activity.processes or not attachment.is_between_lines:
            about = (
                f"The sandbox is paused, and must restart, because {why}. {_cost(activity)}\n"
                "You can go on first, to save your work. Until the restart, that protection is not in force."
            )
            if self._console.confirm(about, "Go on without a restart?"):
                answer = asdict(Answer(True, via="terminal"))
                text = f"go on without a restart, though {why}"
                fields = {"task_id": self.task_id, "target": self._root, "text": text, "approvals": [answer]}
                self._lifecycle.recorder.note("approval", {**fields, "status": "APPROVED"})
                self._provider.ask(partial(Attachment.resume, accepted=why))
                return
        self._provider.hang_up(why)

    def _restart(self, event: Ended) -> int | None:
        self._tell_untold()
        self._restarts += 1
        is_wanted = not self._program.words or (self._attachment.was_hung_up and bool(self._console.size()))
        if not (self._program.can_restart and is_wanted) or self._restarts > _MOST_RESTARTS:
            self._console.tell(f"The sandbox was stopped, because {event.why}. Run it again.")
            return _LOST_STATUS
        self._provider.tell_restart(event.why)
        return self._go_on_as_approved(self._action(self._program.text, Step.RESTART))


def _cost(activity: Activity) -> str:
    names = {wording.title(job.command) for job, _ in activity.processes}
    return f"A restart hangs up: {notices.listed(names)}." if names else "A restart ends the running line."
