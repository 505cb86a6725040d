"""What `Sandbox` and `Database` share: checking an action's input, taking turns, interrupting and closing."""

import inspect
import logging
import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, cast

from executor.core.approval import ApprovalFlow
from executor.core.call import CallCancelled, SessionCall, perform, report_progress
from executor.core.dry_run import DryRunner
from executor.core.lifecycle import Lifecycle
from executor.core.planner import LookUp, Planner
from executor.core.provider import Provider
from executor.core.recording import Recorder
from executor.core.turn import Turn
from executor.evidence.writer import new_id
from executor.model.changes import LogEntry
from executor.model.effects import Classification, Effect, EffectKind
from executor.model.errors import InputError
from executor.model.governance import Step
from executor.model.plan import Fact, Rule
from executor.model.result import Action, Approver, Result
from executor.model.spec import Progress
from executor.policy.gate import decide
from executor.policy.schema import Policy

PathLike = str | os.PathLike[str]
T = TypeVar("T")
R = TypeVar("R", bound=Result)

# How many bytes may wait for a slow `on_output`.
OUTPUT_BACKLOG = 4 << 20
_NOT_CLASSIFIED = Effect(EffectKind.UNKNOWN, None, (0, 1), "do what was never classified")


class SessionParts(NamedTuple):
    """What the stages need of a session."""

    policy: Policy
    turn: Turn
    lifecycle: Lifecycle
    dry_runner: DryRunner
    action_for: Callable[[Step], Action]
    # Whether its actions have output for a stage's `on_output`.
    streams_output: bool


def encoded(text: str, what: str, errors: str = "surrogateescape") -> bytes:
    try:
        return text.encode(errors=errors)
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid Unicode at character {error.start}.") from error


class Session(ABC, Generic[R]):
    """A subclass calls `__init__`, opens its provider, and gives that to `_start`."""

    _NOUN: ClassVar[str]
    # How many bytes or rows may wait for a slow listener before the action is made to wait too.
    _BACKLOG: ClassVar[int]

    def __init__(
        self, policy: Policy, approver: Approver | None, progress: Progress | None, task_id: str | None
    ) -> None:
        if inspect.iscoroutinefunction(approver):
            raise InputError(f"an async approver needs Async{self._NOUN.title()}.")
        self.task_id = task_id
        """Goes into the evidence of each action that names no other task."""
        self._policy = policy
        self._approver = approver
        self._progress = partial(report_progress, progress or logging.getLogger("executor").info)
        self._turn = Turn(self._NOUN)

    def _start(
        self,
        provider: Provider[Any, Any],
        result_type: type[R],
        look_up: LookUp,
        close: Callable[[Recorder | None], None],
    ) -> None:
        """`close` closes the provider. It must not refer to the session, which closes when it is collected."""
        try:
            planner = Planner(provider, self._policy, look_up)
            recorder = Recorder(provider, planner, self._policy, result_type)
        except BaseException:
            close(None)
            raise
        self._dry_runner = DryRunner(provider, planner, recorder)
        lifetime = self._policy.limits.approval_seconds
        approval = ApprovalFlow(self._approver, lifetime, self._turn, self._dry_runner)
        self._lifecycle = Lifecycle(provider, planner, approval, recorder)
        resources = ExitStack()
        resources.callback(recorder.release)
        resources.callback(close, recorder)
        self._close = partial(self._turn.close, resources.close)
        self._finalizer = weakref.finalize(self, self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Interrupt the running action, and free all that was opened. What undo needs is kept."""
        self._finalizer.detach()
        self._close()

    def interrupt(self) -> None:
        """From another thread or a callback: stop the running action, and any that waits for an approver.

        A command's processes are killed, and a statement is rolled back. The result has `interrupted` set.
        """
        self._turn.interrupt()

    @abstractmethod
    def _action_for(self, step: Step) -> Action: ...

    def _parts(self, streams_output: bool) -> SessionParts:
        return SessionParts(
            self._policy, self._turn, self._lifecycle, self._dry_runner, self._action_for, streams_output
        )

    def _check_text(self, text: object, errors: str = "surrogateescape") -> None:
        limit = self._policy.limits.text_bytes
        if not isinstance(text, str):
            raise InputError(f"the text to run must be a str, not {type(text).__name__}.")
        if len(text) > limit or len(encoded(text, "the text", errors)) > limit:
            raise InputError(f"the text is longer than {limit:,} bytes (limits.text_bytes).")
        if "\0" in text:
            raise InputError(f"the text has a NUL at character {text.index(chr(0))}, which cannot be run.")

    def _new_action(
        self, language: str, text: str, timeout: object, task_id: str | None = None, **fields: Any
    ) -> Action:
        longest = self._policy.limits.seconds
        if timeout is None:
            timeout = longest
        if not isinstance(timeout, int | float) or math.isnan(timeout) or timeout <= 0:
            raise InputError(f"the timeout must be a positive number of seconds, not {timeout!r}.")
        if timeout > longest:
            raise InputError(
                f"a timeout of {timeout:g} s is past the policy's {longest:g} s (limits.seconds)."
            )
        return Action(new_id(), language, text, timeout, task_id=task_id or self.task_id, **fields)

    def _in_turn(self, work: Callable[[SessionCall], T]) -> T:
        def with_turn(call: SessionCall) -> T:
            with self._turn.taken(call):
                return work(call)

        return perform(with_turn)

    def _perform(
        self, run: Callable[[Action, SessionCall], Result], action: Action, streams: bool = True
    ) -> R:
        """Without `streams`, the action's listener is our own, and never blocks."""

        def with_turn(call: SessionCall) -> Result:
            try:
                with self._turn.taken(call):
                    return run(action, call)
            except CallCancelled:
                return self._never_planned(action)

        return cast(R, perform(with_turn, self._BACKLOG if streams and action.listener else 0))

    def _never_planned(self, action: Action) -> Result:
        classification = Classification(action.text, (_NOT_CLASSIFIED,))
        plan = decide(classification, [Fact(_NOT_CLASSIFIED, Rule.UNKNOWN_CODE)], self._policy)
        return self._lifecycle.recorder.interrupted(action.id, plan)

    def _record_undo(
        self, undo: Callable[[], LogEntry], id: str | None, request_id: str | None, task_id: str | None
    ) -> LogEntry:
        return self._lifecycle.recorder.undo(undo, id, request_id, task_id or self.task_id)
