"""What a few commands print, for `$(...)` and for code that is piped into an interpreter."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from executor.classify.shell.values import ANYTHING, NAME, NUMBER, Argument

if TYPE_CHECKING:
    from executor.classify.shell.commands import Call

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


def predict_output(call: Call) -> Argument:
    span = (call.words[0].span[0], call.words[-1].span[1])
    if not call.is_standard:
        return Argument(ANYTHING, span)
    name, words = call.name, call.words[1:]
    if name == "cat" and not words and call.input:
        return call.input
    line = " ".join(word.code for word in words)
    if (
        name == "echo"
        and not line.startswith("-")
        and "\\" not in line
        and not any(w.may_be_flag for w in words)
    ):
        return Argument(line, span)
    if name == "printf" and len(words) == 1 and not re.search(r"^-|%|\\(?!n)", line):
        return Argument(line.replace("\\n", "\n"), span)
    if name == "printf" and len(words) == 2 and words[0].text in ("%s", "%s\\n") and not words[1].splits:
        return Argument(words[1].code, span)
    if name in _PRINTS_NUMBERS and re.fullmatch(_PRINTS_NUMBERS[name], line):
        return Argument(NUMBER, span)
    if name in _PRINTS_NAMES and re.fullmatch(_PRINTS_NAMES[name], line):
        return Argument(NAME, span)
    return Argument(
        "/" + ANYTHING if name == "realpath" and not re.search("(?:^| )-", line) else ANYTHING, span
    )
