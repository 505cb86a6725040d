"""`executor evidence`: read, export and check the records."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click

import executor
from executor import InputError
from executor.cli.console import print_status
from executor.cli.options import combined, json_option, limit_option, out_path, print_json
from executor.evidence.reader import REPORT_LIMIT, Record
from executor.model import wording
from executor.model.text import printable
from executor.util.files import write_private

_TIME_FORMATS = ["%Y-%m-%d", "%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"]


_selection_options = combined(
    click.option("--task-id", metavar="ID", help="Only this task."),
    click.option("--request-id", metavar="ID", help="Only this request."),
    click.option("--workspace", "--target", "target", metavar="DIR", help="Only this workspace or database."),
    click.option(
        "--since", type=click.DateTime(_TIME_FORMATS), metavar="TIME", help="Such as 2030-01-31T09:00."
    ),
)
_source_options = combined(
    click.argument("export", required=False),
    click.option("--key", metavar="FILE", help="The signer's public key. EXPORT needs it."),
    click.option("--checkpoint", metavar="FILE", help="Also check that no record up to this one is missing."),
    json_option,
)


def _print_verdict(chain: dict[str, Any], ending: str = "") -> int:
    print_status(
        "VERIFIED" if chain["valid"] else "BROKEN", chain["valid"], (), f"{chain['message']} {ending}".strip()
    )
    return int(not chain["valid"])


@click.group("evidence")
def evidence_command() -> None:
    """Read, export and check the signed record of every action."""


@evidence_command.command()
@limit_option("Records")
@_selection_options
@json_option
def log(limit: int, as_json: bool, **selection: Any) -> None:
    """List records, newest first, refused actions too."""
    records = executor.Evidence().latest(limit or None, **selection)
    if as_json:
        print_json(records)
    else:
        click.echo("\n".join(map(wording.record_line, records)) or "There is no such record.")


@evidence_command.command()
@click.argument("id")
@json_option
def show(id: str, as_json: bool) -> None:
    """Say why the action ID was allowed, whether it ran, and what it did."""
    record = executor.Evidence().find(id)
    if as_json:
        print_json(record)
        return
    why = [f"{effect['decision']:<4}  {effect['reason']}" for effect in record.get("effects", ())]
    if "decision" in record:
        why.insert(
            0, f"Policy {record['policy']['name']} says {record['decision']} ({', '.join(record['rules'])})."
        )
    why += map(wording.approval_line, record.get("approvals", ()))
    ran = [wording.record_execution(record)] if "outcome" in record else []
    did = [wording.change_line(executor.Change(**change)) for change in record.get("changes", ())]
    did += map(wording.request_line, record.get("requests", ()))
    did += [
        f"{name}: {wording.record_detail(value)}"
        for name, value in record.get("details", {}).items()
        if value
    ]
    click.echo(wording.record_line(record))
    sections = {
        "Text": wording.quoted(record.get("text", "")),
        "Decision": why,
        "Outcome": ran + record.get("reason", "").splitlines(),
        "Effects seen": did,
    }
    for name, lines in sections.items():
        if lines:
            click.secho(name, bold=True)
            click.echo("\n".join("  " + wording.one_line(line) for line in lines))


@evidence_command.command()
@_source_options
def verify(export: str | None, key: str | None, checkpoint: str | None, as_json: bool) -> int:
    """Check EXPORT, or this user's store. Exits with 1, and names the first bad record, if it is broken."""
    verdict = executor.Evidence(export, key).verify(checkpoint)
    if as_json:
        print_json(verdict.to_dict())
        return int(not verdict.valid)
    blind_spot = verdict.valid and checkpoint is None
    return _print_verdict(verdict.to_dict(), "Only --checkpoint would show a cut tail." if blind_spot else "")


@evidence_command.command()
@click.option("--out", "-o", metavar="FILE", help="Default: standard output.")
@json_option
def export(out: str | None, as_json: bool) -> None:
    """Write every record, as JSON Lines."""
    evidence = executor.Evidence()
    if out is None:
        sys.stdout.buffer.writelines(evidence.export_lines())
        return
    evidence.export(out)
    click.echo(json.dumps({"export": out}) if as_json else f"Wrote {printable(out)}.")


@evidence_command.command()
@json_option
def key(as_json: bool) -> None:
    """Print the public key, which checks an export."""
    public = executor.Evidence().key
    if as_json:
        print_json({"pem": public.pem, "fingerprint": public.fingerprint})
    else:
        click.echo(public.pem, nl=False)


@evidence_command.command()
@click.option("--out", "-o", metavar="FILE", help="Default: checkpoint.json.")
@json_option
def checkpoint(out: str | None, as_json: bool) -> None:
    """Note the last record. Kept elsewhere, that shows if the tail is ever cut."""
    path = out_path(out, "checkpoint.json", "executor-checkpoint")
    made = executor.Evidence().checkpoint(path)
    click.echo(json.dumps(asdict(made)) if as_json else f"Wrote {printable(path)}, at record {made.seq:,}.")


@evidence_command.command()
@_source_options
@_selection_options
@click.option("--out", "-o", metavar="FILE", help="Default: summary.json.")
def summary(export: str | None, key: str | None, out: str | None, as_json: bool, **options: Any) -> int:
    """Write counts for CI to assert on, from EXPORT or this user's store. Exits with 1 if the chain is broken."""
    path = out_path(out, "summary.json", "executor-summary")
    counts = executor.Evidence(export, key).summary(**options)
    write_private(path, [json.dumps(counts, indent=2).encode(), b"\n"], InputError)
    return _conclude(counts, path, as_json)


def _conclude(counts: dict[str, Any], path: str, as_json: bool) -> int:
    if as_json:
        print_json(counts)
        return int(not counts["chain"]["valid"])
    click.echo(
        f"Actions: {counts['actions']:,}. Ran: {counts['executed']:,}. Stopped: {counts['not_executed']:,}. "
        f"Unknown: {counts['unknown']:,}. Highest severity: {counts['highest_severity'] or 'none'}."
    )
    return _print_verdict(counts["chain"], f"Wrote {path}.")


def _journal_diff(record: Record) -> str:
    if record["kind"] != "sql" and record.get("stage") == "run":
        # The workspace may be gone, or the entry expired.
        with suppress(executor.ExecutorError):
            return executor.History(record["target"]).diff(record.get("undo_id", record["id"]))
    return ""


@evidence_command.command()
@_source_options
@_selection_options
@click.option(
    "--limit", "-n", type=click.IntRange(min=1), default=REPORT_LIMIT, help="Records in the timeline."
)
@click.option("--no-diffs", is_flag=True, help="Leave out the content of changed files.")
@click.option("--out", "-o", metavar="FILE", help="Default: report.html.")
def report(
    export: str | None, key: str | None, no_diffs: bool, out: str | None, as_json: bool, **options: Any
) -> int:
    """Write one HTML page, from EXPORT or this user's store. Exits with 1 if the chain is broken."""
    path = out_path(out, "report.html", "executor-report")
    diff = None if no_diffs or export else _journal_diff
    return _conclude(executor.Evidence(export, key).report(path, diff, **options), path, as_json)


@evidence_command.command()
@click.option("--older-than", type=click.FloatRange(min=0), required=True, metavar="DAYS")
@json_option
def prune(older_than: float, as_json: bool) -> None:
    """Drop old records, a day's worth at a time. The rest still verifies, and says what was dropped."""
    dropped = executor.Evidence().prune(older_than)
    click.echo(json.dumps({"dropped": dropped}) if as_json else f"Records dropped: {dropped:,}.")
