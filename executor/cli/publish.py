"""`executor publish`: open a port of a named sandbox on this machine's loopback."""

import os
from typing import Any

import click

from executor import InputError
from executor.cli.options import json_option, print_json
from executor.cli.serve import open_sandboxes
from executor.service import client
from executor.util.paths import is_within


def _chosen(name: str | None) -> dict[str, Any]:
    here = os.path.realpath(".")
    found = [
        each
        for each in open_sandboxes()
        if (each["name"] == name if name else is_within(here, each["workspace"]))
    ]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(
            f"several sandboxes are open here. Choose with --name: {', '.join(e['name'] for e in found)}"
        )
    if name:
        raise InputError(f"no sandbox is called {name}. `executor serve list` shows them.")
    raise InputError(
        "no named sandbox is open in this folder. To publish the port in each sandbox from now on: "
        "executor policy allow --publish PORT"
    )


@click.command("publish")
@click.argument("port", type=click.IntRange(1, 65535), required=False)
@click.option("--name", metavar="N", help="The sandbox. Default: the one that is open in this folder.")
@click.option("--close", is_flag=True, help="Stop publishing PORT.")
@json_option
def publish_command(port: int | None, name: str | None, close: bool, as_json: bool) -> None:
    """Open PORT of a running sandbox on this machine's loopback. Without PORT, list those that are open."""
    if close and port is None:
        raise click.UsageError("--close needs a PORT")
    sandbox = _chosen(name)
    sock = client.connect(sandbox["socket"])
    if sock is None:
        raise InputError(f"the sandbox {sandbox['name']} has just closed.")
    path = f"/v1/sandboxes/{sandbox['name']}/ports"
    method = "DELETE" if close else "PUT"
    (answer,) = client.exchange(sock, *((method, f"{path}/{port}") if port else ("GET", path)))
    ports = [] if close else [answer] if port else answer["ports"]
    if as_json:
        print_json(answer)
    elif ports:
        click.echo("\n".join(f"Port {each['port']} is at localhost:{each['host_port']}." for each in ports))
    else:
        click.echo(f"Closed port {port}." if close else "No port is published.")
