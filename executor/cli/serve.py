"""The servers: `executor serve`, with named sandboxes behind an HTTP API, and `executor mcp`."""

import asyncio
import glob
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from executor import InputError
from executor.cli.console import tell
from executor.cli.options import (
    combined,
    image_option,
    json_option,
    need_extra,
    print_json,
    runtime_option,
    sandbox_options,
)
from executor.model.text import printable
from executor.service import client

if TYPE_CHECKING:
    from executor.service.config import ServiceConfig
    from executor.service.databases import NamedDatabases

_FOR_SANDBOXES = {
    "workspace": "--workspace",
    "workspaces": "--workspace",
    "roots": "--root",
    "image": "--image",
    "warm": "--warm",
}
_database_options = combined(
    click.option(
        "--database",
        "databases",
        multiple=True,
        metavar="[NAME=]URL",
        help="A database that callers may use. Repeatable.",
    ),
    click.option(
        "--no-shell",
        is_flag=True,
        help="Serve only the databases: no shell, no files and no workspace. Default database: $EXECUTOR_DATABASE.",
    ),
)
_tcp_options = combined(
    click.option("--http", metavar="[HOST:]PORT", help="Listen on TCP, with a token. HOST is 127.0.0.1."),
    click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="Another name of this host."),
    click.option(
        "--allow-origin", "origins", multiple=True, metavar="URL", help="An Origin header to accept."
    ),
)


def _is_given(name: str) -> bool:
    source = click.get_current_context().get_parameter_source(name)
    return source not in (None, ParameterSource.DEFAULT)


def _configuration(options: dict[str, Any]) -> tuple["ServiceConfig", "NamedDatabases"]:
    from executor.service.config import ServiceConfig
    from executor.service.databases import NamedDatabases
    from executor.workspace.root import objection_to

    urls, no_shell = options["databases"], options["no_shell"]
    for_sandboxes = [flag for name, flag in _FOR_SANDBOXES.items() if _is_given(name)]
    if no_shell and for_sandboxes:
        raise click.UsageError(f"--no-shell opens no sandbox, so {for_sandboxes[0]} has no use.")
    if urls and not (no_shell or for_sandboxes) and (objection := objection_to(os.path.realpath("."))):
        tell(f"serving only the databases, since this folder cannot be a workspace: {objection}.")
        no_shell = True
    if no_shell:
        if not (urls := urls or os.environ.get("EXECUTOR_DATABASE", "").splitlines()):
            raise click.UsageError("--no-shell needs --database URL, or $EXECUTOR_DATABASE.")
        config = ServiceConfig.without_sandboxes(options["policies"], options["runtime"])
    else:
        config = ServiceConfig.checked(
            *(options[name] for name in ("workspaces", "roots", "policies", "runtime", "image"))
        )
    check_trust = partial(config.check_trust, config.policies[0])
    return config, NamedDatabases(urls, config.shared_policy, config.runtime, check_trust)


def _serve(options: dict[str, Any], stack: ExitStack) -> None:
    from executor.service.access import BearerTokens, token_path
    from executor.service.http_server import serve
    from executor.service.listening import Listener
    from executor.service.pool import Capacity

    config, databases = _configuration(options)
    if options["warm"]:
        config = stack.enter_context(config.warmed(options["warm"]))
    BearerTokens.load()
    if options["http"]:
        listener = Listener.on_tcp(options["http"], options["hosts"])
    else:
        path = os.path.abspath(options["socket"] or client.shared_socket())
        if config.exposes(path) and os.path.dirname(path) != client.service_folder():
            raise InputError(f"the socket {path} would lie in a workspace. Put it outside.")
        listener = Listener.on_path(path)
    tokens = {f"{role}_token_file": token_path(role) for role in ("run", "approve")}
    if options["as_json"] or options["on_demand"]:
        click.echo(json.dumps({"address": listener.address, "pid": os.getpid(), **tokens}))
    else:
        tell(f"listening on {listener.address}. The tokens are in {client.service_folder()}")
    capacity = Capacity(options["max_sandboxes"], options["max_calls"], options["idle"])
    asyncio.run(serve(listener, config, capacity, databases, options["origins"], options["on_demand"]))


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
    help="A policy that callers may pick. Repeatable; the first is their default. Default: auto and default.",
)
@runtime_option
@image_option
@click.option(
    "--warm", type=click.IntRange(0), default=0, metavar="N", help="On Kubernetes, keep N pods ready."
)
@_database_options
@click.option("--socket", metavar="PATH", help="Default: $EXECUTOR_SOCKET, or one in the state folder.")
@_tcp_options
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


def open_sandboxes() -> Iterator[dict[str, Any]]:
    own = glob.glob(os.path.join(glob.escape(client.service_folder()), "*.sock"))
    for path in sorted({client.shared_socket(), *own}):
        if sock := client.connect(path):
            (answer,) = client.exchange(sock, "GET", "/v1/sandboxes")
            yield from ({**sandbox, "socket": path} for sandbox in answer["sandboxes"])


@serve_command.command("list")
@json_option
def list_command(as_json: bool) -> None:
    """The named sandboxes that are open, those of coding agents too."""
    sandboxes = list(open_sandboxes())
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
    chosen = [each for each in open_sandboxes() if everything or each["name"] == name]
    if name and not chosen:
        raise InputError(f"no sandbox is called {name}. `executor serve list` shows them.")
    for each in chosen:
        if sock := client.connect(each["socket"]):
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


@click.command("mcp")
@sandbox_options
@_database_options
@click.option(
    "--approval",
    type=click.Choice(["elicit", "queue"], case_sensitive=False),
    default="elicit",
    show_default=True,
    help="elicit asks in the client, if it can. queue leaves all to `executor approve`.",
)
@_tcp_options
def mcp_command(workspace: str, policy: str, **options: Any) -> None:
    """Serve shell, Python, SQL, dry run, diff and undo over MCP: on stdio, or with --http at /mcp.

    \b
      executor mcp --workspace ~/shop
      executor mcp --database postgresql://app@localhost/shop --no-shell
    """
    need_extra("mcp")
    from executor.service.access import BearerTokens, token_path
    from executor.service.listening import Listener
    from executor.service.mcp_server import McpServer, serve_stdio, serve_streamable

    config, databases = _configuration(
        {**options, "workspaces": [workspace], "roots": [], "policies": [policy]}
    )
    server = McpServer(config, databases, options["approval"] == "elicit")
    if not options["http"]:
        asyncio.run(serve_stdio(server))
        return
    BearerTokens.load()
    listener = Listener.on_tcp(options["http"], options["hosts"])
    if options["as_json"]:
        click.echo(json.dumps({"address": f"{listener.address}/mcp", "run_token_file": token_path("run")}))
    else:
        tell(f"listening on {listener.address}/mcp. The bearer token is in {token_path('run')}")
    asyncio.run(serve_streamable(server, listener, options["origins"]))
