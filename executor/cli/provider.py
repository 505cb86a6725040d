"""`executor provider`: register what may run actions, and with which capabilities."""

from typing import Any

import click

from executor import InputError
from executor.cli.options import json_option, print_json, sandbox_options
from executor.cli.stages import SANDBOX_PROVIDERS, open_stages
from executor.governance.providers import Registry, fault_in
from executor.model.governance import Capability
from executor.model.text import printable
from executor.util.files import read_json


@click.group("provider")
def provider_command() -> None:
    """Register providers: shell, python, and each database."""


@provider_command.command("register")
@click.argument("provider")
@click.option(
    "--capability",
    "capabilities",
    multiple=True,
    type=click.Choice([each.value for each in Capability], case_sensitive=False),
    help="Default: all four.",
)
@click.option("--disabled", is_flag=True, help="Let it run nothing.")
@sandbox_options
def register(provider: str, capabilities: tuple[str, ...], disabled: bool, **options: Any) -> None:
    """Register PROVIDER as it is now: shell, python, or a database's URL.

    From then on it is refused if its runtime, image or database changes, under every policy.
    """
    in_sandbox = provider in SANDBOX_PROVIDERS
    with open_stages([provider], {**options, "databases": () if in_sandbox else (provider,)}) as stages:
        identity = next(each for each in stages.providers if each.name == provider or not in_sandbox)
    document = Registry().register(identity, capabilities or Capability, enabled=not disabled)
    if options["as_json"]:
        print_json(document)
    else:
        click.echo(f"Registered {_line(identity.name, document, fault_in(document, identity.name))}")


def _line(name: str, document: dict[str, Any], fault: str | None) -> str:
    if fault:
        return printable(f"{name}: its registration {fault}")
    place = " ".join(str(document[key]) for key in ("runtime", "image", "target") if document.get(key))
    line = f"{name}: {', '.join(document['capabilities'])}"
    return printable(f"{line} on {place}" if place else line)


@provider_command.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the registrations, and check their digests."""
    registry = Registry()
    rows = []
    for name in registry.names():
        try:
            document = read_json(registry.path(name), InputError)
            rows.append((name, document, fault_in(document, name)))
        except InputError as error:
            rows.append((name, {}, f"cannot be used ({error})"))
    if as_json:
        print_json([{**document, "name": name, "fault": fault} for name, document, fault in rows])
        return
    for row in rows:
        click.echo(_line(*row))
    if not rows:
        click.echo("None is registered. Each has every capability, unless a policy requires registration.")


@provider_command.command("remove")
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Remove the registration of NAME."""
    Registry().remove(name)
    if as_json:
        print_json({"removed": name})
    else:
        click.echo(f"Removed {printable(name)}.")
