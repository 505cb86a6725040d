"""`executor verify`: start a sandbox, and show every check with what it observed."""

import click

import executor
from executor.cli.image import build_progress
from executor.cli.options import print_json, sandbox_options, tell
from executor.model.text import printable

_MARKS = {"passed": ("ok  ", "green"), "failed": ("FAIL", "red"), "not_enforced": ("--  ", "yellow")}


def show_checks(verification: "executor.Verification") -> None:
    view = None
    for check in verification.checks:
        if check.view != view:
            view = check.view
            click.secho(
                f"{view}, read by the {verification.observer}" if view == "kernel" else view, bold=True
            )
        mark, colour = _MARKS[check.status]
        click.echo(f"  {click.style(mark, fg=colour)} {check.name:<18} {printable(check.observed)}")


def verdict(verification: "executor.Verification") -> str:
    total = len(verification.checks)
    if not verification.passed:
        return (
            f"Not verified: {len(verification.failures)} of {total} checks failed on {verification.runtime}."
        )
    passed = sum(check.status == "passed" for check in verification.checks)
    unenforced = f"; {total - passed} resource limits are not enforced" * (passed < total)
    return f"Verified on {verification.runtime}: {passed} checks passed{unenforced}."


@click.command("verify")
@sandbox_options
def verify_command(workspace: str, policy: str, runtime: str, image: str | None, as_json: bool) -> int:
    """Start a sandbox, run no command in it, and show each check. Exits with 1 if one fails."""
    notices = []
    try:
        with (
            build_progress() as progress,
            executor.Sandbox(workspace, policy, runtime, image=image, progress=progress) as box,
        ):
            verification, notices = box.verify(), box.notices
    except executor.VerificationError as error:
        verification = error.verification
    if as_json:
        print_json({**verification.to_dict(), "notices": notices})
    else:
        show_checks(verification)
        click.echo(verdict(verification))
        for notice in notices:
            tell(notice)
    return int(not verification.passed)
