"""What a few commands print, for `$(...)` and for code that is piped into an interpreter."""

from __future__ import annotations

import re

from executor.classify.shell.values import ANYTHING, NAME, NUMBER, Argument

# The arguments, joined by spaces, with which each prints just numbers, or just names.
_PRINTS_NUMBERS = {
    "wc": r"-[lcwm]",
    "nproc": r"(--all)?",
    "id": r"-[ug]",
    "date": r"(-u )?\+(%[sYmdHMSjuwN])+",
    "seq": rf"(-w )?[\d{NUMBER}]+( [\d{NUMBER}]+){{0,2}}",
    "tput": r"cols|lines",
}
_PRINTS_NAMES = {
    "whoami": r"",
    "id": r"-[ug]n|-n[ug]|-[ug] -n",
    "hostname": r"(-[sf])?",
    "uname": r"(-[smrn])?",
    "date": r"(-u )?\+%[FTYmdHMSyb]([-_:.T]|%[FTYmdHMSyb])*",
    "mktemp": r"(-d)?",
    "which": r"\w[\w.+-]*",
    "tty": r"",
    "git": r"(merge-base|rev-parse( --short)?)( \w[\w/~^.-]*)+",
}


def predict_output(name: str, words: list[Argument]) -> str:
    line = " ".join(word.code for word in words)
    if (
        name == "echo"
        and not line.startswith("-")
        and "\\" not in line
        and not any(w.may_be_flag for w in words)
    ):
        return line
    if name == "printf" and len(words) == 1 and not re.search(r"^-|%|\\(?!n)", line):
        return line.replace("\\n", "\n")
    if name == "printf" and len(words) == 2 and words[0].text in ("%s", "%s\\n") and not words[1].splits:
        return words[1].code
    if name in _PRINTS_NUMBERS and re.fullmatch(_PRINTS_NUMBERS[name], line):
        return NUMBER
    if name in _PRINTS_NAMES and re.fullmatch(_PRINTS_NAMES[name], line):
        return NAME
    return "/" + ANYTHING if name == "realpath" and not re.search("(?:^| )-", line) else ANYTHING
