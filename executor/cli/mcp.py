"""`executor mcp`: the sandbox's tools for any MCP client."""

import asyncio
import json
from typing import Any

import click

from executor.cli.options import sandbox_options, tell
from executor.cli.serving import database_option, need_extra, tcp_options


@click.command("mcp")
@sandbox_options
@database_option
@click.option(
    "--approval",
    type=click.Choice(["elicit", "queue"], case_sensitive=False),
    default="elicit",
    show_default=True,
    help="elicit asks in the client, if it can. queue leaves all to `executor approve`.",
)
@tcp_options
def mcp_command(workspace: str, policy: str, runtime: str, image: str | None, **options: Any) -> None:
    """Serve shell, Python, SQL, dry run, diff and undo over MCP: on stdio, or with --http at /mcp."""
    need_extra("mcp")
    from executor.service.access import Tokens, token_path
    from executor.service.databases import Databases
    from executor.service.listening import Listener
    from executor.service.mcp_server import Toolbox, serve_stdio, serve_streamable
    from executor.service.offer import Offer

    offer = Offer.checked([workspace], [], [policy], runtime, image)
    databases = Databases(options["databases"], offer.policies[0], runtime)
    toolbox = Toolbox(offer, databases, options["approval"] == "elicit")
    if not options["http"]:
        asyncio.run(serve_stdio(toolbox))
        return
    Tokens.load()
    listener = Listener.on_tcp(options["http"], options["hosts"])
    if options["as_json"]:
        click.echo(json.dumps({"address": f"{listener.address}/mcp", "run_token_file": token_path("run")}))
    else:
        tell(f"listening on {listener.address}/mcp. The bearer token is in {token_path('run')}")
    asyncio.run(serve_streamable(toolbox, listener, options["origins"]))
