"""sed scripts: `w` writes a file, `r` reads one, and `e` runs a command. The grammar is GNU sed's."""

from __future__ import annotations

import re

from executor.classify.shell import languages
from executor.classify.shell.invocation import Invocation
from executor.classify.shell.report import OVERWRITE, READ
from executor.classify.shell.values import HOME, NUMBER, START, Argument, is_exact

_PRINTS_LINES = re.compile(r"[0-9]+(?:,(?:\+?[0-9]+|\$))?[pdq]").fullmatch
_TEXT = r"(?s)(?>(?:[^\\\n]++|\\.?)*)"
_CLASS = (
    r"\[\^?+\]?+(?>(?:\[:[^\]\n]*+(?<=:)\]|\[\.[^\]\n]*+(?<=\.)\]|\[=[^\]\n]*+(?<==)\]"
    r"|[^\]\n\[]|\[(?![:.=]))*)\]"
)


class _InvalidScript(Exception):
    pass


class _SedScript:
    """Reads a script. `found` collects the letter and operand of each command that reaches outside sed."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.pos = 0
        self.found: list[tuple[str, str]] = []

    def _take(self, pattern: str) -> str:
        match = re.compile(pattern).match(self.text, self.pos)
        if not match:
            raise _InvalidScript
        self.pos = match.end()
        return match[0]

    def read(self) -> None:
        while True:
            self._take(r"[\s;]*")
            if self.pos == len(self.text):
                return
            self._address()
            if self._take(r"[ \t]*(?:,[ \t]*)?").strip():
                self._address()
            self._take(r"[ \t]*!?[ \t]*")
            self._command(self._take(r"."))

    def _address(self) -> None:
        opener = self._take(r"/|\\.|[+~]?\d+(?:~\d+)?|\$|")
        if opener.startswith(("/", "\\")):
            self._delimited(opener[-1], is_regex=True)
            self._take(r"(?:[ \t]*[IM])*")

    def _delimited(self, delimiter: str, is_regex: bool = False) -> None:
        if delimiter in "\\[]" or not delimiter.isascii():
            raise _InvalidScript
        end = re.escape(delimiter)
        body = rf"[^\\\n\[{end}]++|{_CLASS}" if is_regex else rf"[^\\\n{end}]++"
        self._take(rf"(?>(?:{body}|\\[\s\S])*){end}")

    def _command(self, letter: str) -> None:
        if letter in "aic":
            self._take(_TEXT)
        elif letter == "e":
            self.found.append((letter, self._take(_TEXT).strip()))
        elif letter in "rRwW":
            self.found.append((letter.lower(), self._take(r".*").lstrip()))
        elif letter == "#":
            self._take(r".*")
        elif letter in ":btTv":
            self._take(r"[ \t]*[^\s;]*")
        elif letter in "sy":
            delimiter = self._take(r".")
            self._delimited(delimiter, is_regex=letter == "s")
            self._delimited(delimiter)
            if "e" in self._take(r"[gpiImMe\d \t]*"):
                self.found.append(("e", ""))
        elif letter in "lqQL":
            self._take(r"[ \t]*\d*")
        elif letter not in "{}=dDFgGhHnNpPxz":
            raise _InvalidScript


def handle_sed(run: Invocation) -> None:
    files, in_place = run.operands, run.has("-i")
    if in_place and len(files) > 1 and not files[0].text:  # BSD's `-i ''`
        files = files[1:]
    scripts = run.values("-e")
    for path in run.values("-f"):
        scripts += languages.read_scripts(run.shell, path)
    if not scripts and not run.has("-f"):
        scripts, files = files[:1], files[1:]
    if in_place:
        for file in files:
            run.path(OVERWRITE, file, "edit {} in place")
            for suffix in in_place.values:
                name = suffix.text.replace("*", file.text) if "*" in suffix.text else file.text + suffix.text
                run.path(OVERWRITE, file.with_text(name))
    else:
        run.apply_role("read", files)
    if len(scripts) == 1 and _PRINTS_LINES(scripts[0].text):
        return
    if scripts:
        _classify_script(run, scripts)


def _classify_script(run: Invocation, scripts: list[Argument]) -> None:
    span = (
        scripts[0].span
        if len(scripts) == 1
        else (min(s.span[0] for s in scripts), max(s.span[1] for s in scripts))
    )
    text = "\n".join(script.code for script in scripts).replace(NUMBER, "1")
    script = _SedScript(text.replace(HOME, "/home/user").replace(START, "/folder"))
    run.shell.spend(len(text))
    if not is_exact(text):
        run.unknown(span, "with a script that the text does not wholly show")
        return
    try:
        script.read()
    except _InvalidScript:
        run.unknown(span, "with a script that could not be read")
    was_changed = script.text != "\n".join(one.text for one in scripts)
    for letter, operand in script.found:
        if letter == "e" and operand and not was_changed:
            run.run_code("shell", [Argument(operand, span)])
        if letter == "e":
            run.unknown(span, "with a script that runs commands")
        else:
            path = Argument(NUMBER if was_changed else operand, span)
            run.path(READ if letter == "r" else OVERWRITE, path)
