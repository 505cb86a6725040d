"""Shells and Python: where the code comes from."""

from __future__ import annotations

import re

from executor.classify.shell import languages
from executor.classify.shell.analysis import Command
from executor.classify.shell.invocation import Invocation
from executor.classify.shell.values import Argument, join_path, shown

_PYTHON_FLAGS = re.compile(r"(?s)-[bBdEIOPqRsSuvx3]*+(?:([cmWX])(.*))?").fullmatch
# Tools that `python -m NAME` starts as their own command does. The standard library's are in a rule.
_TOOL_MODULES = re.compile(
    r"pip|pipx|pytest|pylint|flake8|mypy|black|isort|ruff|tox|nox|twine|poetry|pdm|hatch|uv|alembic|flask|celery"
    r"|coverage|virtualenv|jupyter|pre_commit|django|awscli"
).fullmatch
_COMMAND_OF_MODULE = {"pre_commit": "pre-commit", "django": "django-admin", "awscli": "aws"}


def handle_sh(run: Invocation) -> None:
    operands = run.operands[1:] if run.operands and run.operands[0].text == "-" else run.operands
    if run.has("-n") and not run.has("+n", "-i"):
        run.apply_role("read", [] if run.has("-c") else operands[:1])
        return
    if run.has("-c"):
        code, positional = (operands[0], operands[2:]) if operands else (None, [])
    elif operands and not run.has("-s"):
        for script in languages.read_scripts(run.shell, operands[0]) if run.command.name != "bash" else ():
            languages.check_dialect(run.shell, run.command.name, script)
        run.run_code("shell_file", operands[:1], operands[1:])
        return
    else:
        code, positional = run.command.input_text(), operands
    if code is None:
        run.run_input("shell")
    else:
        languages.check_dialect(run.shell, run.command.name, code)
        shifted = any(word.splits or word.pattern for word in operands[:2])
        run.run_code("shell", [code], None if shifted else positional)


def handle_python(run: Invocation) -> None:
    words = run.operands[::-1]
    if len(words) == 1 and words[0].text in ("--version", "-V", "-VV", "--help", "-h"):
        return
    while words and words[-1].text.startswith("-") and words[-1].text != "-":
        word = words.pop()
        match = _PYTHON_FLAGS(word.text)
        if not match or word.splits:
            run.unknown(word.span, f"with {shown(word.text)}, a flag that no rule covers")
        elif match[1] and (match[2] or words):
            value = word.with_text(match[2]) if match[2] else words.pop()
            if match[1] == "c":
                run.run_code("python", [value])
                return
            if match[1] == "m":
                _run_module(run, value, words[::-1])
                return
            if not (value.literal and re.fullmatch(r"\w+(?:::\w+)?", value.text)):  # -W can import a module
                run.unknown(value.span, f"with {shown(value.text)}, which no rule covers")
    if not words or words[-1].text == "-":
        run.run_input("python")
        return
    script = words.pop()
    run.run_code("python_file", [script])
    if script.text.rpartition("/")[2] == "manage.py":
        _run_as(run, "manage.py", script, words[::-1])


def _run_as(run: Invocation, name: str, at: Argument, words: list[Argument]) -> bool:
    rule = run.shell.rulebook.rule(name)
    if rule:
        run.shell.apply_rule(rule, run.command.inner([at.with_text(name), *words]))
    return rule is not None


def _run_module(run: Invocation, module: Argument, words: list[Argument]) -> None:
    shell, name = run.shell, module.text
    if _TOOL_MODULES(name):
        if not _run_as(run, _COMMAND_OF_MODULE.get(name, name), module, words):
            run.unknown(module.span, f"-m {name}, which no rule covers")
    else:
        command = Command([run.command.words[0].with_text(f"{run.title} -m"), module, *words])
        shell.apply_rule(shell.rulebook.build("_python-modules"), command)
    top = name.partition(".")[0]
    for folder in run.folders:
        paths = [join_path(folder, top + end) for end in (".py", "/__init__.py", "/__main__.py")]
        if shell.context and any(path and shell.context.read_script(path) is not None for path in paths):
            run.report.unknown(module.span, f"run the workspace's own module {shown(top)}")
