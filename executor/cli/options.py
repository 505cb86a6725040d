"""Options that several commands share, and acting on them."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import click

import executor
from executor.cli.console import showing_progress
from executor.model.spec import RUNTIMES

F = TypeVar("F", bound=Callable[..., object])

RUNTIME_CHOICES = ("auto", *RUNTIMES)
POLICY_HELP = "default, networked, strict, read-only, or a file. Default: the trusted executor.toml, if any."
_EXTRAS = {"serve": ("starlette", "uvicorn"), "mcp": ("mcp", "starlette", "uvicorn")}


def combined(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator for several options. The help lists them in this order."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
runtime_option = click.option(
    "--runtime",
    type=click.Choice(RUNTIME_CHOICES, case_sensitive=False),
    default="auto",
    show_default=True,
    help="auto is docker when an engine answers, else bubblewrap.",
)
image_option = click.option("--image", metavar="IMAGE", help="A container image to run on.")
sandbox_options = combined(
    click.option("--workspace", default=".", metavar="DIR", help="The project's folder. Default: this one."),
    click.option("--policy", default="auto", metavar="P", help=POLICY_HELP),
    runtime_option,
    image_option,
    json_option,
)
timeout_option = click.option(
    "--timeout", type=float, metavar="S", help="Seconds. Default: the policy's limit."
)
yes_option = click.option(
    "--yes", is_flag=True, help="Approve what the policy would ask about. A denial stands."
)
id_options = combined(
    click.option(
        "--task-id",
        metavar="ID",
        envvar="EXECUTOR_TASK_ID",
        show_envvar=True,
        help="The task that this is part of.",
    ),
    click.option("--request-id", metavar="ID", help="Your own id for this, kept in the evidence."),
)
plan_database_option = click.option(
    "--database",
    "databases",
    multiple=True,
    metavar="URL",
    help="A database that the plan's SQL steps run on.",
)


def limit_option(items: str) -> Callable[[F], F]:
    return click.option(
        "-n", "--limit", type=click.IntRange(min=0), default=20, help=f"{items} to list; 0 lists all."
    )


def json_parameters(text: str | None, url: str | None = None) -> Any:
    """What `--parameters` gives, for the database at `url`."""
    from executor.model.json_values import exact_number
    from executor.model.tagged import unpack_parameters
    from executor.sql.address import parse_address

    try:
        packed = [] if text is None else json.loads(text, parse_float=exact_number)
    except (ValueError, RecursionError) as error:
        raise executor.InputError(f"--parameters: is not valid JSON: {error}.") from None
    return unpack_parameters(packed, parse_address(url).dialect if url else "")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


@contextmanager
def open_sandbox(options: Mapping[str, Any], **more: Any) -> Iterator["executor.Sandbox"]:
    """The sandbox that `sandbox_options` describe, with its progress on stderr."""
    settings = {
        name: options[name] for name in ("workspace", "policy", "runtime", "image") if name in options
    }
    with showing_progress() as progress, executor.Sandbox(**settings, progress=progress, **more) as box:
        yield box


@contextmanager
def open_database(url: str, options: Mapping[str, Any], **more: Any) -> Iterator["executor.Database"]:
    settings = {name: options[name] for name in ("policy", "runtime") if name in options}
    if settings.get("policy") == "auto" and "workspace" in options:
        from executor.policy.load import WorkspacePolicy

        settings["policy"] = WorkspacePolicy(os.path.expanduser(options["workspace"]))
    with showing_progress() as progress, executor.Database(url, **settings, progress=progress, **more) as db:
        yield db


def out_path(given: str | None, default: str, mark: str) -> str:
    """A file that the user did not name is replaced only if it is an earlier one of the same kind."""
    if given is None and os.path.isfile(default):
        try:
            with open(default, "rb") as file:
                is_ours = mark.encode() in file.read(256)
        except OSError:
            is_ours = False
        if not is_ours:
            raise executor.InputError(
                f"{default} exists, and is something else. Name another file with --out."
            )
    return default if given is None else given


def need_extra(extra: str) -> None:
    from importlib.util import find_spec

    if not all(map(find_spec, _EXTRAS[extra])):
        raise executor.ExecutorError(
            f"this needs the extra `{extra}`: pip install 'contained-executor[{extra}]'"
        )
