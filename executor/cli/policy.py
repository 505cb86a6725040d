"""`executor policy`: look at a policy, and trust one that lies in a workspace."""

import click

from executor.cli.options import json_option, print_json
from executor.model.text import printable


@click.group("policy")
def policy_command() -> None:
    """Check, show and trust policies."""


@policy_command.command("show")
@click.argument("policy", default="default")
@json_option
def show(policy: str, as_json: bool) -> None:
    """Check POLICY, a shipped name or a file, and print every setting in force."""
    from executor.policy.load import load_policy

    settings = load_policy(policy).model_dump(mode="json", exclude={"name"})
    if as_json:
        print_json(settings)
        return
    for table, values in settings.items():
        for key, value in values.items():
            click.echo(printable(f"{table}.{key} = {value!r}"))


@policy_command.command("trust")
@click.argument("file")
@json_option
def trust(file: str, as_json: bool) -> None:
    """Allow FILE, as it reads now, to be a policy for the workspace that it lies in."""
    from executor.policy.load import trust_policy

    path = trust_policy(file).name
    if as_json:
        print_json({"trusted": path})
    else:
        click.echo(f"Trusted {printable(path)}. Any edit needs trusting again.")
