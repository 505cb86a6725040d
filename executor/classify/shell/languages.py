"""Shell and Python code inside arguments and files."""

from __future__ import annotations

import re

from executor.classify.shell.analysis import Command, ShellAnalysis
from executor.classify.shell.report import FETCH, PATH_KINDS, READ
from executor.classify.shell.state import POSITIONAL, KnownState
from executor.classify.shell.values import ANYTHING, HOME, MARKS, Argument, escape_glob, join_path, shown

_INTERPRETER = (
    r"#![ \t]*(?:/usr)?/bin/(?:env[ \t]+)?(?:((?:ba|da)?sh)|python[\d.]*)(?:[ \t]+-[eux]+)?[ \t]*\n"
)


def run(shell: ShellAnalysis, role: str, value: Argument, positional: list[Argument] | None = None) -> None:
    """`role` names the language, and ends in `_file` if the value is a script's path."""
    language = role.removesuffix("_file")
    if positional is not None:
        shell.state.set(POSITIONAL, positional)
    if language == role:
        _run_code(shell, language, value)
        return
    for script in read_scripts(shell, value):
        _run_script(shell, language, script, value)


def _run_code(shell: ShellAnalysis, language: str, code: Argument) -> None:
    if language == "shell":
        shell.run_text(code.code + (ANYTHING if code.splits else ""), code.span)
    else:
        _run_python(shell, code)


def _run_script(shell: ShellAnalysis, language: str, script: Argument, path: Argument) -> None:
    effects = shell.report.effects
    first = len(effects)
    _run_code(shell, language, script)
    effects[first:] = [one._replace(reason=f"{one.reason}, in {shown(path.text)}") for one in effects[first:]]


def read_scripts(shell: ShellAnalysis, path: Argument) -> list[Argument]:
    """The texts that a script may have when it runs. Any doubt about them is reported as `unknown`."""
    report, context = shell.report, shell.context
    scripts = []
    is_certain = not report.has_written
    for folder in shell.state.folders:
        target = join_path(folder, path.text) if path.literal and path.text else None
        if target and target in shell.written:
            scripts.append(Argument(shell.written[target].text, path.span))
            continue
        text = context.read_script(target) if context and target and not target.startswith("~") else None
        if text is None or "\0" in text or re.search(MARKS, text):
            is_certain = False
        else:
            scripts.append(Argument(text, path.span))
            report.add(READ, target, path.span, f"read {shown(target or '')}")
    if not is_certain:
        report.unknown(path.span, f"run {shown(path.text)}, whose code the text does not show")
    return scripts


def run_executable(shell: ShellAnalysis, path: Argument, arguments: list[Argument]) -> None:
    """A file that is run by its path. Its first line tells its language."""
    for script in read_scripts(shell, path):
        interpreter = re.match(_INTERPRETER, script.text)
        if not interpreter and script.text.startswith("#!"):
            shell.report.unknown(path.span, f"run {shown(path.text)}, whose language is not analysed")
            continue
        outer = shell.state
        shell.state = KnownState({}, outer)
        shell.state.set(POSITIONAL, arguments)
        if interpreter and interpreter[1] and interpreter[1] != "bash":
            check_dialect(shell, interpreter[1], script)
        _run_script(shell, "python" if interpreter and not interpreter[1] else "shell", script, path)
        shell.state, shell.folders_on_success = outer, None


def check_dialect(shell: ShellAnalysis, name: str, code: Argument) -> None:
    """Other shells read some of bash's syntax in another way, and can find commands where bash finds none."""
    differs = r"\$['\[]|\[\[|&>|(?<!\$)\(\(" if name in ("sh", "dash", "ash") else r"(?<!\$)\(|\$[{~=]|>!"
    if name != "bash" and re.search(differs, code.text):
        shell.report.unknown(code.span, f"run code that {name} may read differently from bash")


def run_words(shell: ShellAnalysis, role: str, words: list[Argument], outer: Command) -> None:
    """An inner command, given as words."""
    if role == "shell_words":
        code = " ".join(word.code for word in words)
        shell.run_text(code, (words[0].span[0], max(word.span[1] for word in words)), outer)
        return
    if role == "package_command":
        name = re.sub(r"(?<=.)(?:@|==).*", "", words[0].text, flags=re.S)
        words = [words[0].with_text(name), *words[1:]]
    shell.run_program(outer.inner(words))


def _run_python(shell: ShellAnalysis, code: Argument) -> None:
    from executor.classify.python import classify_python

    report, context, folders = shell.report, shell.context, shell.state.folders
    if not code.literal or re.search(MARKS, code.text):
        report.unknown(code.span, "run Python code that the text does not wholly show")
        return
    shell.spend_on_foreign(code.text)

    def is_local_module(name: str) -> bool:
        paths = [join_path(folder, name + end) for folder in folders for end in (".py", "/__init__.py")]
        return any(path is None or (context and context.read_script(path) is not None) for path in paths)

    result = classify_python(
        code.text,
        shell=shell.classify_apart,
        is_local_module=is_local_module if context else None,
    )
    outer, report.place = report.place, shell.place_of(code.text, code.span)
    methods = dict(result.methods)
    for effect in result.effects:
        if effect.kind not in PATH_KINDS or effect.target is None:
            report.effects.append(effect._replace(span=report.locate(effect.span)))
            if effect in methods:
                report.name_method(methods[effect])
            report.has_written |= effect.kind not in (READ, FETCH)
            continue
        target = HOME + effect.target[1:] if effect.target.startswith("~") else effect.target
        for folder in folders:
            base = escape_glob(folder) if folder and effect.pattern else folder
            path = join_path(base, target)
            report.add(effect.kind, path, effect.span, effect.reason, effect.pattern and path is not None)
    report.place = outer
