"""`executor serve`: named sandboxes behind an HTTP API."""

import asyncio
import glob
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import click

from executor.cli.options import json_option, print_json, runtime_option, tell
from executor.cli.serving import database_option, need_extra, tcp_options
from executor.model.errors import InputError
from executor.model.text import printable
from executor.service import client, places


def _serve(options: dict[str, Any], stack: ExitStack) -> None:
    from executor.service.access import Tokens, token_path
    from executor.service.databases import Databases
    from executor.service.listening import Listener
    from executor.service.offer import Offer
    from executor.service.pool import Capacity
    from executor.service.web import serve

    offer = Offer.checked(
        *(options[name] for name in ("workspaces", "roots", "policies", "runtime", "image"))
    )
    if options["warm"]:
        offer = stack.enter_context(offer.warmed(options["warm"]))
    databases = Databases(options["databases"], offer.policies[0], offer.runtime)
    Tokens.load()
    if options["http"]:
        listener = Listener.on_tcp(options["http"], options["hosts"])
    else:
        path = os.path.abspath(options["socket"] or places.shared_socket())
        if offer.exposes(path) and os.path.dirname(path) != places.service_folder():
            raise InputError(f"the socket {path} would lie in a workspace. Put it outside.")
        listener = Listener.on_path(path)
    tokens = {f"{role}_token_file": token_path(role) for role in ("run", "approve")}
    if options["as_json"] or options["on_demand"]:
        click.echo(json.dumps({"address": listener.address, "pid": os.getpid(), **tokens}))
    else:
        tell(f"listening on {listener.address}. The tokens are in {places.service_folder()}")
    capacity = Capacity(options["max_sandboxes"], options["max_calls"], options["idle"])
    asyncio.run(serve(listener, offer, capacity, databases, options["origins"], options["on_demand"]))


@click.group("serve", invoke_without_command=True)
@click.option(
    "--workspace",
    "workspaces",
    multiple=True,
    metavar="DIR",
    help="A folder that callers may work in. Repeatable. Default: this one.",
)
@click.option(
    "--root", "roots", multiple=True, metavar="DIR", help="Each folder directly in DIR may be a workspace."
)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="P",
    help="A policy that callers may pick. Repeatable; the first is their default.",
)
@runtime_option
@click.option("--image", metavar="IMAGE", help="A container image with bash and python3.")
@click.option(
    "--warm", type=click.IntRange(0), default=0, metavar="N", help="On Kubernetes, keep N pods ready."
)
@database_option
@click.option("--socket", metavar="PATH", help="Default: $EXECUTOR_SOCKET, or one in the state folder.")
@tcp_options
@click.option(
    "--idle",
    type=click.FloatRange(0, min_open=True),
    default=1800,
    show_default=True,
    metavar="S",
    help="Close a sandbox after this long without a call.",
)
@click.option("--max-sandboxes", type=click.IntRange(1), default=64, show_default=True, metavar="N")
@click.option(
    "--max-calls",
    type=click.IntRange(1),
    default=32,
    show_default=True,
    metavar="N",
    help="Calls that may run or wait on one sandbox.",
)
@click.option("--on-demand", is_flag=True, help="End when the last sandbox has closed.")
@json_option
@click.pass_context
def serve_command(context: click.Context, /, **options: Any) -> None:
    """Keep named sandboxes alive, for `executor run --name` and for other languages over HTTP."""
    if context.invoked_subcommand is None:
        if options["http"] and options["socket"]:
            raise click.UsageError("give --http or --socket, not both")
        need_extra("serve")
        with ExitStack() as stack:
            _serve(options, stack)


def _open_sandboxes() -> Iterator[dict[str, Any]]:
    own = glob.glob(os.path.join(glob.escape(places.service_folder()), "*.sock"))
    for path in sorted({places.shared_socket(), *own}):
        if sock := places.connect(path):
            (answer,) = client.exchange(sock, "GET", "/v1/sandboxes")
            yield from ({**sandbox, "socket": path} for sandbox in answer["sandboxes"])


@serve_command.command("list")
@json_option
def list_command(as_json: bool) -> None:
    """The named sandboxes that are open, those of coding agents too."""
    sandboxes = list(_open_sandboxes())
    if as_json:
        print_json(sandboxes)
        return
    for each in sandboxes:
        state = "busy" if each["calls"] else f"idle {each['idle_seconds']:.0f} s"
        click.echo(printable(f"{each['name']}  {each['workspace']}  {each['policy']}  {state}"))
    if not sandboxes:
        click.echo("No named sandbox is open.")


@serve_command.command("close")
@click.argument("name", required=False)
@click.option("--all", "everything", is_flag=True, help="Close every one.")
@json_option
def close_command(name: str | None, everything: bool, as_json: bool) -> None:
    """Close the sandbox NAME, and end its processes. Its changes can still be undone."""
    if everything == (name is not None):
        raise click.UsageError("give a NAME, or --all")
    chosen = [each for each in _open_sandboxes() if everything or each["name"] == name]
    if name and not chosen:
        raise InputError(f"no sandbox is called {name}. `executor serve list` shows them.")
    for each in chosen:
        if sock := places.connect(each["socket"]):
            list(client.exchange(sock, "DELETE", f"/v1/sandboxes/{each['name']}"))
    names = [each["name"] for each in chosen]
    if as_json:
        print_json({"closed": names})
    else:
        click.echo(f"Closed {', '.join(names) or 'nothing'}.")


@serve_command.command("openapi")
@json_option
def openapi_command(as_json: bool) -> None:
    """Print the API's OpenAPI schema."""
    need_extra("serve")
    from executor.service.openapi import openapi

    print_json(openapi())
