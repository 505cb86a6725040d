"""`executor policy`: look at a policy, add a host to it, and trust one that lies in a workspace."""

import os
import shlex
from typing import TYPE_CHECKING, Any

import click

from executor.cli.options import json_option, open_sandbox, print_json, sandbox_options
from executor.model import wording
from executor.model.text import printable

if TYPE_CHECKING:
    from executor.model.plan import Fact
    from executor.policy.schema import Policy

_OWN_FILE = "executor.toml"


@click.group("policy")
def policy_command() -> None:
    """Show, explain, extend and trust policies."""


@policy_command.command("show")
@click.argument("policy", default="auto")
@json_option
def show(policy: str, as_json: bool) -> None:
    """Check POLICY, a shipped name or a file, and print every setting in force. Default: this folder's."""
    from executor.policy.load import load_policy
    from executor.policy.table import EVERY_KEY

    settings = load_policy(policy).model_dump(mode="json", exclude={"name"}, context=EVERY_KEY)
    if as_json:
        print_json(settings)
        return
    for name, setting in settings.items():
        if isinstance(setting, dict):
            for key, value in setting.items():
                click.echo(printable(f"{name}.{key} = {value!r}"))
        else:
            click.echo(printable(f"{name} = {setting!r}"))


@policy_command.command("trust")
@click.argument("file", default=_OWN_FILE)
@json_option
def trust(file: str, as_json: bool) -> None:
    """Allow FILE, as it reads now, to be a policy for the workspace that it lies in. Default: executor.toml."""
    from executor.policy.load import trust_policy

    path = trust_policy(file).name
    if as_json:
        print_json({"trusted": path})
    else:
        click.echo(f"Trusted {printable(path)}. Any edit needs trusting again.")


@policy_command.command("allow")
@click.argument("url", required=False)
@click.option(
    "--service", type=click.IntRange(1, 65535), metavar="PORT", help="Open a port of this machine inside."
)
@click.option(
    "--publish", type=click.IntRange(1, 65535), metavar="PORT", help="Open a sandbox's port on this machine."
)
@click.option(
    "--policy", "file", default=_OWN_FILE, show_default=True, metavar="FILE", help="The file to add to."
)
@click.option(
    "--extends", default="networked", show_default=True, metavar="P", help="What a new file extends."
)
@click.option("--profile", default="networked", show_default=True, metavar="NAME")
@click.option(
    "--preset", metavar="NAME", help="The kind of host, such as python-index, go-proxy, git-forge or aws."
)
@click.option("--credential-env", metavar="VARIABLE", help="The host's variable that holds a token.")
@click.option("--address", metavar="HOST:PORT", help="Dial this instead of resolving the name.")
@click.option("--private", is_flag=True, help="The name may resolve to a private address.")
@click.option("--ca-file", metavar="FILE", help="A private certificate authority.")
@json_option
def allow(
    url: str | None,
    service: int | None,
    publish: int | None,
    file: str,
    extends: str,
    profile: str,
    as_json: bool,
    **options: Any,
) -> None:
    """List URL, a service or a port in a policy file, which is made if need be. Live sandboxes take it at once.

    URL may end in a path prefix.
    """
    from executor.policy import edit as edits

    if [url, service, publish].count(None) != 2:
        raise click.UsageError("give one of URL, --service PORT and --publish PORT")
    if url is None and any(options.values()):
        raise click.UsageError("--preset, --credential-env, --address, --private and --ca-file go with a URL")
    about: dict[str, object]
    if publish is not None:
        edit, about = edits.allow_publishing(file, publish, extends), {"publish": publish}
        what = f"port {publish} as published"
    elif service is not None:
        edit, about = edits.allow_service(file, profile, service, extends), {"service": service}
        what = f"the service at port {service}"
    else:
        variable, ca_file = options.pop("credential_env"), options.pop("ca_file")
        options |= {
            "credential": variable and {"env": variable},
            "ca_file": ca_file and os.path.abspath(ca_file),
        }
        what = str(url) if "://" in str(url) else f"https://{url}"
        settings = {"url": what, **{key: value for key, value in options.items() if value}}
        edit, about = edits.allow_host(file, profile, settings, extends), {"url": what}
    if as_json:
        print_json(
            {"policy": os.path.abspath(file), **about, "changed": edit.changed, "trusted": edit.trusted}
        )
        return
    quoted = shlex.quote(file)
    lines = [f"{'Listed' if edit.changed else 'Already listed:'} {what} in {file}."]
    if os.path.basename(file) != _OWN_FILE:
        lines[0] += f" Use it with: --policy {quoted}"
    if not edit.trusted and not os.path.relpath(file).startswith("../"):
        lines.append(f"The file is not trusted yet. Read it, then run: executor policy trust {quoted}")
    if publish is None and _isolates_reads(edit.policy, profile):
        lines.append('It still runs every read isolated. To change that, let it extend "networked".')
    click.echo(printable("\n".join(lines)))


def _isolates_reads(policy: "Policy", profile: str) -> bool:
    return (policy.profiles.by_name()[profile].external_read or policy.gate.external_read) == "isolated"


@policy_command.command("explain")
@click.argument("command")
@sandbox_options
def explain(command: str, as_json: bool, **options: Any) -> None:
    """Say which rule decides each effect of COMMAND, and why. Runs nothing."""
    from executor.policy.gate import setting_of
    from executor.policy.load import load_policy

    with open_sandbox(options) as box:
        plan, policy = box.plan(command), load_policy(options["policy"], box.workspace)
    rows = []
    for finding in plan.findings:
        fact, (key, value) = finding.fact, setting_of(finding.fact, policy)
        decides = finding.decision is plan.decision
        about = {"effect": fact.effect.reason, "detail": fact.detail, "network": _network_of(fact, value)}
        rows.append(
            {**about, "setting": key, "value": str(value), "decision": finding.decision, "decides": decides}
        )
    if as_json:
        print_json(
            {"decision": plan.decision, "policy": plan.policy, "profile": plan.profile, "effects": rows}
        )
        return
    lines = [f"{plan.decision}, under policy {plan.policy}, with the {plan.profile} profile"]
    for row in rows:
        lines += [
            f"{'*' if row['decides'] else ' '} {row['effect']}",
            f'    {row["setting"]} = "{row["value"]}"',
        ]
        lines += [f"    {row[part]}" for part in ("network", "detail") if row[part]]
    lines.append("The strictest effect (*) decides." if rows else "It has no effect that the gate rules on.")
    click.echo("\n".join(wording.one_line(line) for line in lines))


def _network_of(fact: "Fact", setting: str) -> str:
    reach = fact.reach
    if reach is None or setting in ("isolated", "deny"):
        return ""
    if not reach.profile:
        return f"no profile lists {reach.origin or 'a host for it'}, so it gets no network"
    places = [*reach.hosts, *(f"your own {preset}" for preset in reach.indexes)]
    return f"profiles.{reach.profile} gives it {', '.join(places)}"
