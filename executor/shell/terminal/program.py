"""What a terminal runs: an interactive shell, a coding agent, or any other program."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from executor.model.effects import Classification, Effect, EffectKind
from executor.model.network import Reach
from executor.model.plan import Fact, Rule
from executor.model.result import Action
from executor.policy.schema import Policy
from executor.shell.terminal.agents import KEPT_FOLDER as KEPT_FOLDER
from executor.shell.terminal.agents import MODEL_PROFILE, agent_named

_SHELL_TEXT = "executor shell"
UNKNOWN_LINE = "(a line that is not in the shell's history)"
_PASSED_VARIABLES = ("COLORTERM", "NO_COLOR", "TERM_PROGRAM")
_SHELL_REASON = "open a shell, whose lines come to the gate only as long as the shell itself reports them"
_PROGRAM_REASON = "run a whole program, whose own commands and edits do not come to the gate"
_NOT_FOUND = "is not in the sandbox. `executor shell -- bash -c 'echo $PATH'` shows where it was sought."


class Step(Enum):
    """Which part of a terminal's life an action is."""

    START = auto()
    # The start in a new sandbox.
    RESTART = auto()
    LINE = auto()
    # What an agent does between one of the person's prompts and the next.
    PROMPT = auto()


@dataclass(frozen=True, slots=True)
class TerminalAction(Action):
    step: Step = Step.LINE
    # Whether the text is a command that the shell is about to run, and not only a name for the action.
    is_command: bool = False


class Program:
    """With no `words` it is the shell."""

    def __init__(self, words: Sequence[str], has_terminal: bool) -> None:
        self.words = tuple(words)
        self.text = shlex.join(words) or _SHELL_TEXT
        self.agent = agent_named(words[0]) if words else None
        self.name = self.agent.name if self.agent else "shell"
        self._model_urls: tuple[str, ...] = ()
        # An empty one is unset.
        self.variables = {name: os.environ.get(name, "") for name in _PASSED_VARIABLES}
        if has_terminal:
            self.variables["TERM"] = os.environ.get("TERM") or "xterm-256color"
            self.variables |= {"GIT_EDITOR": "", "GIT_TERMINAL_PROMPT": ""}

    def extend(self, policy: Policy) -> Policy:
        """The policy with the agent's model listed."""
        if self.agent is None:
            return policy
        access = self.agent.access(policy)
        self._model_urls = tuple(host.url for host in access.profile.hosts)
        self.variables |= access.variables
        profiles = {**policy.profiles.by_name(), MODEL_PROFILE: access.profile}
        return policy.model_copy(update={"profiles": type(policy.profiles).model_validate(profiles)})

    @property
    def can_restart(self) -> bool:
        """Whether it takes up its work again when it is started a second time."""
        return not self.words or self.agent is not None

    def script(self, again: bool) -> str:
        """The shell text that starts it."""
        if not self.words:
            return ""
        name = shlex.quote(self.words[0])
        lines = [
            f"type -P -- {name} >/dev/null || {{ echo executor: {name} {shlex.quote(_NOT_FOUND)} >&2; exit 127; }}"
        ]
        arguments = list(self.words[1:])
        if self.agent:
            lines += self.agent.preparation()
            arguments = self.agent.arguments(arguments, again, self.variables)
        return "\n".join([*lines, f"exec -- {name} {shlex.join(arguments)}"])

    def classification(self, text: str, told: Classification | None) -> Classification:
        """Whatever its words tell, a program that has a keyboard can be made to do anything."""
        span = (0, len(text))
        effects = [Effect(EffectKind.UNKNOWN, None, span, _PROGRAM_REASON if self.words else _SHELL_REASON)]
        if told and not self.agent:
            effects += [effect for effect in told.effects if effect.kind is not EffectKind.UNKNOWN]
            return told._replace(effects=tuple(effects))
        return Classification(text, tuple(effects))

    def with_model(self, facts: list[Fact]) -> list[Fact]:
        if not self._model_urls:
            return facts
        reach = Reach(MODEL_PROFILE, self._model_urls, url=self._model_urls[0])
        reason = f"send what the agent reads to its model at {reach.origin}"
        effect = facts[0].effect._replace(
            kind=EffectKind.FETCH, target=reach.origin.partition("//")[2], reason=reason
        )
        return [*facts, replace(facts[0], effect=effect, rule=Rule.EXTERNAL_READ, reach=reach)]
