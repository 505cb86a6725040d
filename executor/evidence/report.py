"""The report: one HTML page that loads nothing. Every value reaches it through `printable` and autoescaping."""

import base64
import hashlib
import os
from collections.abc import Callable
from typing import Any

import jinja2
from markupsafe import Markup

from executor.evidence import wording
from executor.evidence.severity import MEANINGS
from executor.evidence.wording import Record
from executor.model.governance import timestamp
from executor.model.text import printable
from executor.secrets.redaction import Redactor, secrets_in_environment

_FOLDER = os.path.join(os.path.dirname(__file__), "page")
_DIFF_LINES = 400
_LINE_LENGTH = 500
_DIFF_KINDS = {"+": "add", "-": "del", "@": "hunk", "d": "file"}
_TONES = {
    "good": ("done", "ready", "pass", "authorized", "approved"),
    "held": ("held",),
    "refused": ("denied", "blocked", "rejected", "not verified"),
    "lost": ("lost", "error"),
}


def _tone(record: Record) -> str:
    ending = wording.ending(record)
    return next((tone for tone, endings in _TONES.items() if ending in endings), "failed")


def _diff_lines(diff: str) -> list[tuple[str, str]]:
    lines = diff.removesuffix("\n").split("\n") if diff else []
    shown, in_header = [], False
    for line in lines[:_DIFF_LINES]:
        in_header = line.startswith("diff ") or (in_header and not line.startswith("@@"))
        if not in_header or line.startswith("diff "):
            shown.append((_DIFF_KINDS.get(line[:1], ""), _clip(line, _LINE_LENGTH)))
        elif not line.startswith(("---", "+++")):
            shown.append(("meta", _clip(line, _LINE_LENGTH)))
    return shown + [("hunk", f"... and {len(lines) - _DIFF_LINES:,} more lines")] * (len(lines) > _DIFF_LINES)


def _clip(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]} ... and {len(text) - length:,} more characters"


def _asset(name: str) -> tuple[Markup, str]:
    """Its text, and the hash by which the page's content security policy allows it and nothing else."""
    with open(os.path.join(_FOLDER, name), encoding="utf-8") as file:
        text = file.read()
    return Markup(text), "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _as_text(value: object) -> object:
    return value if isinstance(value, Markup) else "" if value is None else printable(str(value))


def render(
    summary: dict[str, Any],
    records: list[Record],
    checks: dict[str, Any],
    diff: Callable[[Record], str] | None,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.ChainableUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"clip": _clip, "count": "{:,}".format}
    redactor = Redactor(secrets_in_environment())
    return environment.get_template("report.html").render(
        summary=summary,
        records=records,
        checks=checks,
        say=wording,
        tone=_tone,
        diff_of=lambda record: _diff_lines(redactor.text(diff(record)) if diff else ""),
        meanings={level.value: meaning for level, meaning in MEANINGS.items()},
        tasks=sorted({str(record["task_id"]) for record in records if record.get("task_id")}),
        made=timestamp(),
        style=_asset("report.css"),
        script=_asset("report.js"),
    )
