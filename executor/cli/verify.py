"""`executor verify`: start a sandbox, and show every check with what it observed."""

from typing import Any

import click

import executor
from executor.cli.console import tell
from executor.cli.options import open_sandbox, print_json, sandbox_options
from executor.model import wording
from executor.model.text import printable

_MARKS = {"passed": ("ok  ", "green"), "failed": ("FAIL", "red"), "not_enforced": ("--  ", "yellow")}


def _show_checks(verification: "executor.Verification") -> None:
    view = None
    for check in verification.checks:
        if check.view != view:
            view = check.view
            reader = {"kernel": verification.observer, "sentry": "host", "gofer": "host"}.get(view)
            click.secho(f"{view}, read by the {reader}" if reader else view, bold=True)
        mark, colour = _MARKS[check.status]
        click.echo(f"  {click.style(mark, fg=colour)} {check.name:<18} {printable(check.observed)}")


@click.command("verify")
@sandbox_options
def verify_command(as_json: bool, **options: Any) -> int:
    """Start a sandbox, run no command in it, and show each check. Exits with 1 if one fails."""
    notices = []
    try:
        with open_sandbox(options) as box:
            verification, notices = box.verify(), box.notices
    except executor.VerificationError as error:
        verification = error.verification
    if as_json:
        print_json({**verification.to_dict(), "notices": notices})
    else:
        _show_checks(verification)
        click.echo(wording.verification_summary(verification))
        tell(*notices)
    return int(not verification.passed)
