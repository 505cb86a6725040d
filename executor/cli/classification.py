"""Prints a classification. It imports no more than that needs."""

import os
import sys

from executor.model.effects import Classification
from executor.model.text import printable, underline

_MOST_SHOWN = 200


def print_classification(result: Classification, as_json: bool) -> None:
    if as_json:
        import json

        text = json.dumps(result.to_dict())
    else:
        text = _rendered(result)
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # The reader has all it wants. Python flushes again at exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _rendered(result: Classification) -> str:
    lines = [f"{result.reversibility}, {result.scope}"]
    if result.syntax_error:
        lines.append(f"syntax error: {printable(result.syntax_error)}")
    shown = None
    for effect in result.effects[:_MOST_SHOWN]:
        line, carets = underline(result.text, effect.span)
        if line != shown:
            lines += ["", f"  {line}"]
            shown = line
        reason = printable(effect.reason).replace("\n", "\\n")
        lines.append(f"  {carets} {effect.kind if effect.wraps else effect.reversibility}: would {reason}")
    if len(result.effects) > _MOST_SHOWN:
        lines += ["", f"{len(result.effects) - _MOST_SHOWN} more effects: see --json"]
    return "\n".join(lines)
