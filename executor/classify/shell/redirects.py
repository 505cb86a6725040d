"""The effects of redirections, and what they tell of a command's input."""

from __future__ import annotations

from executor.classify.shell.analysis import Command, ShellAnalysis
from executor.classify.shell.parser import Parser
from executor.classify.shell.report import CHANGE, FETCH, OVERWRITE, READ, SEND
from executor.classify.shell.syntax import LimitReached, Part, Redirect, ShellSyntaxError
from executor.classify.shell.values import ANYTHING, NUMBER, Argument, as_text, host_of, join_path


def apply_redirects(shell: ShellAnalysis, redirects: list[Redirect], command: Command) -> bool:
    """Returns whether the command's standard output is left as it was."""
    prints = True
    overwritten = None
    shell.spend(10 * len(redirects))
    for redirect in redirects:
        operator, descriptor, word = redirect.operator, redirect.descriptor, redirect.target
        is_input = operator[0] == "<" and descriptor in ("", "0")
        if is_input or descriptor == "0":
            command.input = command.input_file = command.source = None
        elif descriptor != "2" or operator == ">&":
            prints = False
        if (operator in ("<", "<&") and not is_input) or (
            operator == ">&" and word.text not in ("1", "2", "-")
        ):
            shell.report.outputs_may_be_files = True
        if descriptor.startswith("{"):
            shell.assign(descriptor[1:-1], NUMBER, redirect.span)
        if operator.startswith("<<"):
            text = as_text(shell.scalar(word)) if operator == "<<<" else _document(shell, redirect)
            if is_input:
                command.input = Argument(text, word.span)
            continue
        for target in shell.arguments([word]):
            if operator.endswith("&") and (
                target.text.removesuffix("-").isdigit() or target.text in ("-", NUMBER)
            ):
                continue
            _open(shell, redirect, Argument(target.text, redirect.span, target.pattern))
            if is_input and operator == "<":
                command.input_file = target
            elif operator == ">" and not descriptor and target.literal:
                overwritten = target
    if overwritten and command.input and command.name == "cat" and len(command.words) == 1:
        for folder in shell.state.folders:
            shell.written[join_path(folder, overwritten.text)] = command.input
    return prints


def _open(shell: ShellAnalysis, redirect: Redirect, target: Argument) -> None:
    operator, report = redirect.operator, shell.report
    reads = operator in ("<", "<&")
    if target.text.startswith(("/dev/tcp/", "/dev/udp/")):
        report.host(FETCH if reads else SEND, host_of(target.with_text(target.text[9:])), target.span)
    elif reads:
        report.path(READ, target, shell.state.folders)
    elif operator.endswith(">>"):
        report.path(CHANGE, target, shell.state.folders, "append to {}")
    else:
        report.path(OVERWRITE, target, shell.state.folders)


def _document(shell: ShellAnalysis, redirect: Redirect) -> str:
    word = redirect.target
    body = word.text if word.parts is None else ""
    if not redirect.expands or not ("$" in body or "`" in body or "\\" in body):
        return body
    shell.spend(4 * len(body))
    parts: list[Part] = []
    try:
        Parser(body, shell.depth).double_quoted(parts, document=True)
    except (ShellSyntaxError, LimitReached) as fault:
        shell.report_fault(fault, word.span)
        is_whole = False
    else:
        is_whole = True
    report = shell.report
    outer, report.place = report.place, shell.place_of(body, word.span)
    text = shell.joined(parts, (0, len(body)))
    report.place = outer
    return text if is_whole else text + ANYTHING
