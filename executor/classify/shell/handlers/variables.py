"""Builtins that set variables. Each evaluates a subscript in the name that it is given."""

from __future__ import annotations

import re

from executor.classify.shell.invocation import Invocation
from executor.classify.shell.state import ASSOCIATIVE, EXPORTED, FUNCTION, ON, Value
from executor.classify.shell.syntax import Span
from executor.classify.shell.values import ANYTHING, Argument, is_exact


def _fill(run: Invocation, target: Argument) -> None:
    run.shell.assign(run.shell.check_name(target), ANYTHING, target.span)


def handle_declare(run: Invocation) -> None:
    shell, state = run.shell, run.shell.state
    exported = (run.command.name == "export" and not run.has("-n")) or bool(run.has("-x"))
    if run.has("-f", "-F"):
        for operand in run.operands if exported else ():
            state.set(EXPORTED + FUNCTION + operand.text, ON)
        return
    if run.has("-p") and run.command.name != "export":
        return
    declared: list[tuple[str, Value, Span]] = [(a.name, value, a.span) for a, value in run.command.declared]
    for operand in run.operands:
        name, equals, text = operand.text.partition("=")
        if not name.startswith("+"):
            name = shell.check_name(
                Argument(name.removesuffix("+"), operand.span, operand.pattern, operand.splits)
            )
            assigned = text if operand.literal and "+=" not in operand.text else ANYTHING
            declared.append((name, assigned if equals else None, operand.span))
    for name, value, span in declared:
        # As an array's value, a string such as '($(cmd))' is parsed and expanded again.
        may_be_array = run.has("-a", "-A") or state.elements(name) is not None
        if may_be_array and isinstance(value, str) and (not is_exact(value) or value.startswith("(")):
            run.report.unknown(span, "fill an array from text that is evaluated again")
        if run.has("-i"):
            state.integers.add(name)
        if run.has("-A"):
            state.set(ASSOCIATIVE + name, ON)
        if run.has("-l", "-u", "-c"):
            state.altered.add(name)
        if exported:
            state.set(EXPORTED + name, ON)
        if value is not None:
            fails = run.command.name == "local" and not shell.running
            shell.assign(name, ANYTHING if fails else value, span)
        elif exported:
            if name in state.table:
                shell.check_variable(name, state.variable(name), span, exported=True)
        elif run.command.name != "readonly":
            state.set(name, ANYTHING)
        if run.command.name == "readonly" or run.has("-r"):
            state.altered.add(name)


def handle_read(run: Invocation) -> None:
    """`read` and `mapfile`."""
    for target in (*run.values("-a"), *run.operands):
        _fill(run, target)


def handle_getopts(run: Invocation) -> None:
    for target in run.operands[1:2] if run.operands and run.operands[0].literal else run.operands:
        _fill(run, target)


def handle_printf(run: Invocation) -> None:
    words = run.operands
    if not words:
        return
    first = words[0]
    if first.text == "-v" and len(words) > 1:
        _fill(run, words[1])
    elif first.text.startswith("-v"):
        _fill(run, first.with_text(first.text[2:]))
    elif first.may_be_flag and (first.splits or first.pattern or len(words) > 1):
        run.unknown(first.span, "with a word that could be -v, which sets a variable")
    if re.search(r"%[^a-zA-Z%]{0,20}n", first.text):
        run.unknown(first.span, "with %n, which sets a variable")


def handle_unset(run: Invocation) -> None:
    state = run.shell.state
    for operand in run.operands:
        name = run.shell.check_name(operand)
        if run.has("-f"):
            state.set(FUNCTION + name, (None,))
            continue
        if not run.has("-v"):  # it removes a function if there is no such variable
            state.set(FUNCTION + name, tuple(dict.fromkeys((*state.definitions(FUNCTION + name), None))))
        if name == "PATH":  # bash then looks in the current folder
            run.shell.check_variable(name, "", operand.span, exported=True)
        if ASSOCIATIVE + name in state.table:
            state.set(ASSOCIATIVE + name, None)
        state.set(name, ANYTHING)


def handle_let(run: Invocation) -> None:
    for operand in run.operands:
        run.shell.arithmetic(operand.code, operand.span)
