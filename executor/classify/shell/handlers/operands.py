"""Operands whose spelling changes what they mean."""

from __future__ import annotations

import re

from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import CONTROL, PRIVILEGE

_HARMLESS_START = re.compile(r"\+\+?(?:[0-9]*[gGF]?|/[ -~]*)")


def handle_pager(run: Invocation) -> None:
    """`+COMMAND` is typed into the pager, and `+!rm x` would run."""
    for operand in run.operands:
        if not operand.text.startswith("+"):
            run.play("read", [operand])
        elif not (operand.literal and _HARMLESS_START.fullmatch(operand.text)):
            run.unknown(operand.span, "with keystrokes that may run a command")


def handle_response_files(run: Invocation) -> None:
    for word in run.call.words[1:]:
        if word.text.startswith("@"):
            run.unknown(word.span, "with more arguments from a file")


def handle_sysctl(run: Invocation) -> None:
    for operand in run.operands:
        if "=" in operand.text:
            run.report.add(CONTROL, None, operand.span, "change a setting of the kernel")
            run.report.add(PRIVILEGE, None, operand.span, "change a setting of the kernel, which needs root")
        elif not operand.literal:
            run.unknown(operand.span, "with a word that could be an assignment")


def handle_finger(run: Invocation) -> None:
    run.play("fetch", [operand for operand in run.operands if "@" in operand.text or not operand.literal])
