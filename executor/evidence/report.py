"""The report: one HTML page that loads nothing. Every value reaches it through `printable` and autoescaping."""

import base64
import hashlib
import os
from collections.abc import Callable
from typing import Any

import jinja2
from markupsafe import Markup

from executor.evidence.severity import MEANINGS
from executor.model import wording
from executor.model.governance import timestamp
from executor.model.text import printable
from executor.secrets.redaction import Redactor, secrets_in_environment

Record = dict[str, Any]

_FOLDER = os.path.join(os.path.dirname(__file__), "page")
# The status shown for a record that is not as it was signed.
_NOT_VERIFIED = "not verified"
_DIFF_LINES = 400
_LINE_LENGTH = 500
_DIFF_KINDS = {"+": "add", "-": "del", "@": "hunk", "d": "file"}
# By a record's outcome, or else by its status.
_TONES = {
    "good": (None, "completed", "READY", "PASS", "AUTHORIZED", "APPROVED"),
    "held": ("held",),
    "refused": ("denied", "BLOCKED", "REJECTED", _NOT_VERIFIED),
    "lost": ("lost", "error"),
}


def _tone(record: Record) -> str:
    ending = record.get("outcome") or record.get("status")
    if ending == "completed" and record.get("exit_code"):
        return "failed"
    return next((tone for tone, endings in _TONES.items() if ending in endings), "failed")


def _diff_lines(diff: str) -> list[tuple[str, str]]:
    lines = diff.removesuffix("\n").split("\n") if diff else []
    shown, in_header = [], False
    for line in lines[:_DIFF_LINES]:
        in_header = line.startswith("diff ") or (in_header and not line.startswith("@@"))
        if not in_header or line.startswith("diff "):
            shown.append((_DIFF_KINDS.get(line[:1], ""), wording.first_characters(line, _LINE_LENGTH)))
        elif not line.startswith(("---", "+++")):
            shown.append(("meta", wording.first_characters(line, _LINE_LENGTH)))
    if len(lines) > _DIFF_LINES:
        shown.append(("hunk", wording.more(len(lines) - _DIFF_LINES, "line")))
    return shown


def doubted(record: Record) -> Record:
    """Of a record that is not as it was signed, only enough to find it."""
    kept = {name: str(record.get(name, "")) for name in ("seq", "time", "id", "kind", "text")}
    return {**kept, "status": _NOT_VERIFIED}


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
    environment.filters |= {"clip": wording.first_characters, "count": "{:,}".format}
    redactor = Redactor(secrets_in_environment())
    return environment.get_template("report.html").render(
        summary=summary,
        records=records,
        checks=checks,
        say=wording,
        tone=_tone,
        diff_of=lambda record: _diff_lines(redactor.known(diff(record)) if diff else ""),
        meanings={level.value: meaning for level, meaning in MEANINGS.items()},
        tasks=sorted({str(record["task_id"]) for record in records if record.get("task_id")}),
        made=timestamp(),
        style=_asset("report.css"),
        script=_asset("report.js"),
    )
