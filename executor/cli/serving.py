"""What `serve`, `mcp` and `hook` share: the extras that they need, and the options of a TCP listener."""

from importlib.util import find_spec

import click

from executor.cli.options import F
from executor.model.errors import ExecutorError

_EXTRAS = {"serve": ("starlette", "uvicorn"), "mcp": ("mcp", "starlette", "uvicorn")}

database_option = click.option(
    "--database",
    "databases",
    multiple=True,
    metavar="[NAME=]URL",
    help="A database that callers may use. Repeatable.",
)


def need_extra(extra: str) -> None:
    if not all(map(find_spec, _EXTRAS[extra])):
        raise ExecutorError(f"this needs the extra `{extra}`: pip install 'contained-executor[{extra}]'")


def tcp_options(command: F) -> F:
    options = (
        click.option("--http", metavar="[HOST:]PORT", help="Listen on TCP, with a token. HOST is 127.0.0.1."),
        click.option(
            "--allow-host", "hosts", multiple=True, metavar="NAME", help="Another name of this host."
        ),
        click.option(
            "--allow-origin", "origins", multiple=True, metavar="URL", help="An Origin header to accept."
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command
