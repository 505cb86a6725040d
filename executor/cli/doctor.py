"""`executor doctor`: what is wrong with this machine, and how to mend it."""

import click

from executor.cli.options import RUNTIME_CHOICES, json_option, print_json
from executor.model.text import printable

_COLOURS = {"ok": "green", "note": None, "warning": "yellow", "problem": "red"}


@click.command("doctor")
@click.option("--strict", is_flag=True, help="Fail on warnings too, such as a limit that is not enforced.")
@click.option(
    "--runtime",
    type=click.Choice(RUNTIME_CHOICES, case_sensitive=False),
    default="auto",
    help="Try only this one. The default is docker and bubblewrap.",
)
@click.option("--policy", default="default", metavar="P", help="Try a sandbox with this policy's settings.")
@click.option("--image", metavar="IMAGE", help="Try this image.")
@json_option
def doctor_command(strict: bool, runtime: str, policy: str, image: str | None, as_json: bool) -> int:
    """Try each runtime on a scratch project. Exits with 1 if a sandbox cannot be had."""
    from executor.cli.diagnosis import diagnose

    findings = diagnose(runtime, policy, image)
    healthy = not any(finding.level in ("problem", *("warning",) * strict) for finding in findings)
    if as_json:
        print_json({"healthy": healthy, "findings": [finding._asdict() for finding in findings]})
        return int(not healthy)
    for level, subject, observed, fix in findings:
        click.echo(f"{click.style(f'{level:<8}', fg=_COLOURS[level])} {subject}: {printable(observed)}")
        if fix:
            click.echo(f"{'':<8} To mend it: {fix}")
    return int(not healthy)
