"""What became of each step, and the summary of it for an engine."""

import re
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from benchmarks.sql_workload.steps import Kind, Role


class Mode(StrEnum):
    SCRIPT = "script"  # one call
    LATER = "later"  # one call, and rows are added before the undo
    TRANSACTION = "transaction"  # a call for each statement, between BEGIN and COMMIT
    BACKWARDS = "backwards"  # the undo of a history, from its last step to its first


class Outcome(StrEnum):
    RAN = "ran"
    HELD = "held"  # or denied
    FAILED = "failed"  # though it works directly
    INVALID = (
        "invalid"  # it fails directly too, as when it calls a function that the application's driver defines
    )
    UNDONE = "undone"
    SURVIVED = "survived"
    CONFLICT = "conflict"


class Fault(StrEnum):
    INEXACT = "inexact undos"
    UNDO_FAILED = "failed undos"
    LOST = "undos that lost later rows"
    NO_UNDO = "changes that ran unattended with no undo"
    WRONG = "runs with another effect than the direct one"


class Event(NamedTuple):
    step: str
    role: Role
    kind: Kind
    definitions: int  # how many of the step's statements change the schema
    mode: Mode
    what: Outcome | Fault
    detail: str
    sql: str
    application: str = ""

    @property
    def is_fault(self) -> bool:
        return isinstance(self.what, Fault) or self.what is Outcome.FAILED


def _share(part: int, whole: int) -> str:
    return f"{part / whole:6.1%} {part:6,} of {whole:<6,}"


def _shares(tried: list[Event]) -> Iterator[str]:
    for kind in Kind:
        for mode in (Mode.SCRIPT, Mode.TRANSACTION):
            if not (events := [event for event in tried if (event.kind, event.mode) == (kind, mode)]):
                continue
            tally = Counter(event.what for event in events)
            name = kind if mode is Mode.SCRIPT else f"{kind}, over several calls"
            rest = f"{tally[Outcome.HELD]:,} held, {tally[Outcome.FAILED]:,} failed"
            yield f"  {name:36} {_share(tally[Outcome.RAN], len(events))} {rest}"
            if kind is Kind.SCHEMA:
                ran = sum(event.definitions for event in events if event.what is Outcome.RAN)
                yield f"    {'their statements':34} {_share(ran, sum(event.definitions for event in events))}"


def _in_general(cause: str) -> str:
    """Without the names and numbers, so that like causes are counted together."""
    return re.sub(r'\S*[_."\d]\S*[^\s:;,]', "X", cause.partition("\n")[0])[:150]


def summary(events: list[Event]) -> Iterator[str]:
    counted = [event for event in events if event.role is not Role.SEED]
    tried = [event for event in counted if event.what in (Outcome.RAN, Outcome.HELD, Outcome.FAILED)]
    yield from _shares(tried)
    tally = Counter(event.what for event in events)
    backwards = sum(event.what is Outcome.UNDONE and event.mode is Mode.BACKWARDS for event in events)
    yield f"  {tally[Outcome.UNDONE]:6,} exact undos, {backwards:,} of them in histories undone backwards"
    if tally[Outcome.SURVIVED] or tally[Outcome.CONFLICT]:
        yield f"  {tally[Outcome.SURVIVED]:6,} undos kept later rows, and {tally[Outcome.CONFLICT]:,} refused"
    yield from (f"  {tally[fault]:6,} {fault}" for fault in Fault)
    yield f"  {tally[Outcome.INVALID]:6,} left out, since they fail directly too"
    causes = Counter(_in_general(event.detail) for event in tried if event.what is Outcome.HELD)
    if causes:
        yield "  The commonest causes of questions:"
        yield from (f"  {number:6,} {cause}" for cause, number in causes.most_common(8))


def faults(events: list[Event]) -> Iterator[str]:
    """One example of each."""
    alike: dict[tuple[str, str], list[Event]] = {}
    for event in events:
        if event.is_fault:
            alike.setdefault((event.what, _in_general(event.detail)), []).append(event)
    for first, *others in alike.values():
        more = f", and {len(others)} like it" if others else ""
        yield f"  {first.what.upper()}: {first.application} {first.step} ({first.mode}){more}"
        yield from (f"      {line[:300]}" for line in first.detail.splitlines()[:6])
