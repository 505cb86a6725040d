"""Options and output that several commands share."""

import json
from collections.abc import Callable
from typing import TypeVar

import click

from executor.model.spec import RUNTIMES
from executor.model.text import printable

F = TypeVar("F", bound=Callable[..., object])

RUNTIME_CHOICES = ("auto", *RUNTIMES)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
runtime_option = click.option(
    "--runtime",
    type=click.Choice(RUNTIME_CHOICES, case_sensitive=False),
    default="auto",
    show_default=True,
    help="auto is docker when an engine answers, else bubblewrap.",
)


def sandbox_options(command: F) -> F:
    options = (
        click.option(
            "--workspace", default=".", metavar="DIR", help="The project's folder. Default: this one."
        ),
        click.option(
            "--policy",
            default="default",
            metavar="P",
            help="default, networked, strict, read-only, or a file.",
        ),
        runtime_option,
        click.option("--image", metavar="IMAGE", help="A container image with bash and python3."),
        json_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def tell(message: str) -> None:
    """The executor's own words go to stderr, so that stdout is the command's alone."""
    click.echo(f"{click.style('executor:', dim=True)} {printable(message)}", err=True)
