"""Classifies bash: parse the text, walk it as bash would, and ask each program's rule for its effects."""

from __future__ import annotations

import re

from executor.classify.shell.parser import Parser
from executor.classify.shell.rulebook import Rulebook, current_rulebook
from executor.classify.shell.syntax import MAX_BYTES, LimitReached, ShellSyntaxError, too_deep
from executor.classify.shell.values import MARKS
from executor.classify.shell.walker import Shell
from executor.model.effects import Classification
from executor.model.errors import InputError
from executor.model.shell import ShellContext

# A line continuation inside an operator or keyword is valid bash, which the parser does not follow.
_SPLIT_TOKEN = r"[<>&|;()\[\]=\w](?>(?:\\\n)+)[<>&|;()\[\]=\w-]"


def classify_shell(text: str, context: ShellContext | None = None) -> Classification:
    """The effects of running `text` in bash. Any text gives a result; only a broken rule file raises."""
    if not isinstance(text, str):
        raise InputError(f"a command must be a str, not {type(text).__name__}")
    return classify_with(current_rulebook(), text, context)


def classify_with(rulebook: Rulebook, text: str, context: ShellContext | None = None) -> Classification:
    shell = Shell(text, rulebook, context)
    report = shell.report
    error = None
    try:
        _refuse_unreadable(text)
        nodes, fault = Parser(text).program()
        if isinstance(fault, ShellSyntaxError) and not re.search(_SPLIT_TOKEN, text):
            error = f"line {text.count(chr(10), 0, fault.position) + 1}: {fault}"
        shell.run(nodes)
        if context is None:
            shell.run_unused_definitions()
        if fault:
            start = min(fault.position, len(text) - 1) if isinstance(fault, ShellSyntaxError) else 0
            shell.report_fault(fault, (start, start + 1 if start else len(text)))
    except (LimitReached, RecursionError) as limit:
        report.place = 0
        shell.report_fault(limit if isinstance(limit, LimitReached) else too_deep(), (0, len(text)))
    effects = report.effects
    distinct = tuple(dict.fromkeys(effects) if len(effects) > 1 else effects)
    return Classification(text, distinct, error, tuple(report.calls))


def _refuse_unreadable(text: str) -> None:
    is_ascii = text.isascii()
    if len(text) > MAX_BYTES or (not is_ascii and len(text.encode(errors="replace")) > MAX_BYTES):
        raise LimitReached(f"a command that is longer than the limit of {MAX_BYTES >> 20} MiB")
    if "\0" in text or (not is_ascii and re.search(MARKS, text)):
        raise LimitReached("text that holds a NUL or an invalid character")
