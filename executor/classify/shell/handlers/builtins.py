"""Builtins that change the shell's folder or options, or run code in the shell itself."""

from __future__ import annotations

from itertools import pairwise

from executor.classify.shell import languages
from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import CONTROL
from executor.classify.shell.state import ALIAS, ALLEXPORT, ERREXIT, LASTPIPE, ON, POSITIONAL, either
from executor.classify.shell.values import ANYTHING, HOME, Argument, shown

_PUSHED = "pushd from"
_TRACKED_OPTIONS = {"e": ERREXIT, "errexit": ERREXIT, "a": ALLEXPORT, "allexport": ALLEXPORT}
# With these, later words mean something that the parser does not see.
_CHANGES_SYNTAX = frozenset({"k", "keyword", "H", "histexpand"})


def _move(run: Invocation, target: Argument) -> None:
    shell, state = run.shell, run.shell.state
    state.set("OLDPWD", state.working_folder() if "OLDPWD" not in state.table else ANYTHING)
    if "PWD" in state.table:
        state.set("PWD", ANYTHING)
    shell.folders_on_success = shell.folders_after(state.folders, target)
    state.folders = either(shell.folders_on_success, state.folders)


def handle_cd(run: Invocation) -> None:
    state = run.shell.state
    target = run.operands[0] if run.operands else Argument(HOME, run.span)
    if run.command.name == "pushd":
        state.set(_PUSHED, state.working_folder())
        if not run.operands or run.flags or target.text.startswith("+"):
            target = Argument(ANYTHING, run.span)
    elif target.text == "-":
        target = Argument(state.variable("OLDPWD"), target.span)
    _move(run, target)


def handle_popd(run: Invocation) -> None:
    state = run.shell.state
    target = ANYTHING if len(run.command.words) > 1 else state.variable(_PUSHED)
    state.set(_PUSHED, ANYTHING)
    _move(run, Argument(target, run.span))


def handle_command(run: Invocation) -> None:
    """`command` and `builtin` pass over functions, and stay in this shell."""
    if run.operands and not run.has("-v", "-V"):
        run.shell.descend()
        run.shell.run_program(run.command.inner(run.operands))
        run.shell.depth -= 1


def handle_eval(run: Invocation) -> None:
    words = run.operands[1:] if run.operands and run.operands[0].text == "--" else run.operands
    if words:
        languages.run_words(run.shell, "shell_words", words, run.command)


def handle_source(run: Invocation) -> None:
    if not run.operands:
        return
    state = run.shell.state
    mark, folders = state.mark(), state.folders
    languages.run(run.shell, "shell_file", run.operands[0], run.operands[1:] or None)
    state.merge_branch(mark)
    state.folders, run.shell.folders_on_success = either(folders, state.folders), None


def handle_trap(run: Invocation) -> None:
    if len(run.operands) < 2 and not any(operand.splits or operand.pattern for operand in run.operands):
        return
    code = run.operands[0]
    if code.text != "-" and not run.flags:
        run.shell.run_trap(code)


def handle_alias(run: Invocation) -> None:
    for operand in run.operands:
        name, equals, value = operand.text.partition("=")
        if not operand.literal:
            run.report.unknown(operand.span, "define an alias that the text does not wholly show")
        elif equals:
            run.shell.define(ALIAS + name, value, operand.span)


def handle_set(run: Invocation) -> None:
    state, words = run.shell.state, run.operands
    index = 0
    while index < len(words):
        word = words[index]
        if word.may_be_flag:
            run.unknown(word.span, "with options that the text does not tell")
        if word.text in ("-", "--") or not word.text.startswith(("-", "+")):
            state.set(POSITIONAL, words[index + (word.text in ("-", "--")) :] if word.text != "-" else None)
            return
        index += 1
        for option in word.text[1:]:
            if option == "o" and index < len(words):
                option = words[index].text if words[index].literal else "keyword"
                index += 1
            _set_option(run, option, word, word.text[0] == "-")


def _set_option(run: Invocation, option: str, word: Argument, enabled: bool) -> None:
    if option in _TRACKED_OPTIONS:
        run.shell.state.set(_TRACKED_OPTIONS[option], ON if enabled else None)
    elif option in _CHANGES_SYNTAX and enabled:
        run.report.unknown(word.span, "change how the shell reads later commands")


def handle_shopt(run: Invocation) -> None:
    for operand in run.operands:
        if run.has("-o") and run.has("-s", "-u"):
            _set_option(run, operand.text if operand.literal else "keyword", operand, bool(run.has("-s")))
        elif operand.text == "lastpipe" or not operand.literal:
            run.shell.state.set(LASTPIPE, ON)


def handle_shift(run: Invocation) -> None:
    state = run.shell.state
    positional = state.elements(POSITIONAL)
    run.shell.spend(len(positional or ()) // 16)
    is_one_word = positional and not (positional[0].splits or positional[0].pattern)
    state.set(POSITIONAL, positional[1:] if positional and is_one_word and not run.operands else None)


def handle_kill(run: Invocation) -> None:
    """Only the first signal counts, and signal 0 sends nothing."""
    words = [word.text for word in run.operands]
    if not words or words[0] in ("-l", "-L", "--list", "--table", "--help"):
        return
    is_probe = words[0] == "-0" and not any(word.startswith("-") for word in words[1:])
    if not is_probe:
        run.report.add(CONTROL, None, run.span, f"signal process {shown(words[-1])}")
    elif any(word.may_be_flag for word in run.operands):
        run.unknown(run.span, "with a word that could name another signal")


def handle_test(run: Invocation) -> None:
    """`test -v 'a[$(cmd)]'` runs cmd, so no word that might be `-v` may precede one that might be that."""
    for word in run.operands:
        if word.splits or (word.pattern and word.may_be_flag):
            run.unknown(word.span, "with an unquoted word that could make it evaluate code")
            return
    for word, following in pairwise(run.operands):
        if (word.text == "-v" or word.may_be_flag) and ("[" in following.text or not following.literal):
            run.shell.check_name(following)
