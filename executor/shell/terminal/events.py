"""What happens in a terminal, in the order in which its session must deal with it."""

from enum import Enum
from typing import NamedTuple

from executor.guest.state import ShellState


class ReportKind(Enum):
    # The shell is about to show its prompt.
    PROMPT = b"prompt"
    # It has read a line, and is about to run it.
    LINE = b"line"
    # An agent has been given a prompt by the person.
    AGENT = b"agent"


class Report(NamedTuple):
    """The sandbox waits for an answer. All but `keys_read` is its own word, and may be false."""

    kind: ReportKind
    last_status: int
    text: str
    state: ShellState
    keys_read: int


class Exited(NamedTuple):
    status: int


class Paused(NamedTuple):
    """The sandbox must restart, and its processes are stopped until that is settled."""

    why: str


class Ended(NamedTuple):
    """The sandbox is gone."""

    why: str


Event = Report | Exited | Paused | Ended
