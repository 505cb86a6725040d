"""Core utilities whose effect on one operand depends on the others, or on the order of flags."""

from __future__ import annotations

from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import CHANGE, CONTROL, CREATE, DELETE, OVERWRITE, PRIVILEGE
from executor.classify.shell.values import Argument, join_path


def _sources_and_destinations(run: Invocation) -> tuple[list[Argument], list[Argument]]:
    if folders := run.values("-t"):
        return run.operands, folders
    return run.operands[:-1] or run.operands, run.operands[-1:]


def _keeps_existing(run: Invocation) -> bool:
    return bool(run.has("-n")) and not (run.has("-f", "-i", "-b", "-u") or run.possible_flag)


def handle_cp(run: Invocation) -> None:
    sources, destinations = _sources_and_destinations(run)
    run.apply_role("read", sources)
    for destination in destinations:
        run.path(CREATE if _keeps_existing(run) else OVERWRITE, destination)


def handle_mv(run: Invocation) -> None:
    """Seen from the starting folder, what is moved out of it is gone."""
    sources, destinations = _sources_and_destinations(run)
    targets = [join_path(folder, one.text or ".") for folder in run.folders for one in destinations]
    keeps = _keeps_existing(run)
    leaves = not keeps and any(target and target.startswith(("/", "~", "..")) for target in targets)
    for source in sources:
        run.path(DELETE if leaves else CHANGE, source, "move {}")
    for destination in destinations:
        run.path(CREATE if keeps else OVERWRITE, destination)


def handle_ln(run: Invocation) -> None:
    links = _sources_and_destinations(run)[1]
    if len(run.operands) == 1 and not run.has("-t"):
        links = [link.with_text(link.text.rstrip("/").rpartition("/")[2] or ".") for link in links]
    for link in links:
        run.path(OVERWRITE if run.has("-f", "-i", "-b", "-S") else CREATE, link)


def handle_date(run: Invocation) -> None:
    for operand in () if run.has("-j") else run.operands:
        if operand.text[:1].isdigit():
            run.report.add(CONTROL, None, operand.span, "set the clock")
            run.report.add(PRIVILEGE, None, operand.span, "set the clock, which needs root")
        elif not operand.literal and not operand.text.startswith("+"):
            run.unknown(operand.span, "with a word that could set the clock")
