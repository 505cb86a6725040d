"""awk programs: `print > file` writes, and `system()` and `|` run commands."""

from __future__ import annotations

import re

from executor.classify.shell import languages
from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import CHANGE, OVERWRITE
from executor.classify.shell.values import ANYTHING, MARKS, NUMBER, Argument

_REACHES_OUT = re.compile(r"system|[|>@]|/inet").search
_TOKEN = re.compile(
    r'(?s)"(?>(?:[^"\\\n]|\\.)*)"|#[^\n]*|\\\n|[A-Za-z_]\w*|[\d.]+|\|\||&&|>>|>=|\+\+|--|.'
).match
_REGEX = re.compile(r"/(?>(?:[^/\\\n]|\\.)*)/").match
_BEFORE_VALUE = frozenset({"print", "printf", "return", "in", "do", "else", "case", "exit", "if)"})
# After these, awks disagree on whether a slash divides.
_AMBIGUOUS = frozenset({"++", "--", "length", "getline", "$"})
_CONTINUES = frozenset({"&&", "||", *",?:+-*/%^=(<~!$"})
_STATEMENT_ENDS = frozenset({";", "\n", "}", ""})


def _tokens(program: str) -> list[str] | None:
    """None if the program cannot be split with certainty. The `)` of a condition is given as `if)`."""
    tokens: list[str] = []
    before_parentheses: list[str] = []
    position, last = 0, ""
    while match := _TOKEN(program, position):
        token = match[0]
        is_after_value = last not in _BEFORE_VALUE and (
            last[-1:].isalnum() or last[-1:] in (*'_.")]',) or (len(last) > 1 and last[0] == "/")
        )
        if token == '"' or (token == "/" and last in _AMBIGUOUS):
            return None
        if token == "/" and not is_after_value:
            regex = _REGEX(program, position)
            if not regex or "[" in re.sub(r"\\.|\[\^?+\]?+(?>(?:\[:\w+:\]|[^\]\[])*)\]", "", regex[0]):
                return None
            token = regex[0]
        position += len(token)
        if token == "(":
            before_parentheses.append(last)
        elif token == ")" and before_parentheses and before_parentheses.pop() in ("if", "while", "for"):
            token = "if)"
        is_continued = token == "\n" and last in _CONTINUES
        if not (is_continued or token in (" ", "\t", "\r", "\\\n") or token[0] == "#"):
            tokens.append(last := token)
    return tokens


def handle_awk(run: Invocation) -> None:
    files, programs = run.operands, run.values("-e")
    for path in run.values("-f"):
        programs += languages.read_scripts(run.shell, path)
    if not programs and not run.has("-f"):
        programs, files = files[:1], files[1:]
    files = [file for file in files if not re.match(r"\w+=", file.text)]
    run.apply_role(
        "overwrite" if any(value.text == "inplace" for value in run.values("-i")) else "read", files
    )
    for program in programs:
        text = program.code.replace(NUMBER, "1")
        run.shell.spend(len(text))
        if program.splits or re.search(MARKS, text):
            run.unknown(program.span, "with a program that the text does not wholly show")
        elif _REACHES_OUT(text):
            tokens = _tokens(text)
            if tokens is None or "@" in tokens or '"/inet' in "".join(tokens):
                run.unknown(program.span, "with a program that could not be followed")
            _classify(run, ["", "", *(tokens or ()), "", "", ""], program)


def _string(token: str) -> str:
    return token[1:-1] if token.startswith('"') and "\\" not in token else ANYTHING


def _classify(run: Invocation, tokens: list[str], program: Argument) -> None:
    level, printing_at = 0, None
    for index, token in enumerate(tokens):
        if token in ("(", "["):
            level += 1
        elif token in (")", "if)", "]"):
            level -= 1
        elif token in ("print", "printf"):
            printing_at = level
        elif token in _STATEMENT_ENDS:
            printing_at = None
        elif token == "system":
            code = _string(tokens[index + 2]) if tokens[index + 3] == ")" else ANYTHING
            run.run_code("shell", [Argument(code, program.span)])
        elif token == "|" and tokens[index + 1] == "getline":
            stands_alone = tokens[index - 2] in (*_STATEMENT_ENDS, "{", "(")
            run.run_code(
                "shell", [Argument(_string(tokens[index - 1]) if stands_alone else ANYTHING, program.span)]
            )
        elif token == "|" or (token in (">", ">>") and level == printing_at):
            text = _string(tokens[index + 1]) if tokens[index + 2] in _STATEMENT_ENDS else ANYTHING
            if token == "|":
                run.run_code("shell", [Argument(text, program.span)])
            else:
                run.path(OVERWRITE if token == ">" else CHANGE, Argument(text, program.span))
