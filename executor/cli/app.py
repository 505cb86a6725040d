"""The command group. A command's module is imported only when it is called."""

import sys
from importlib import import_module

import click

from executor.model.errors import ExecutorError
from executor.model.text import printable

EXECUTOR_FAILED = 125
INTERRUPTED = 130

# Command name -> module in this package. The module defines `NAME_command`.
_COMMANDS = {
    "run": "run",
    "python": "run",
    "sql": "sql",
    "classify": "classify",
    "log": "history",
    "diff": "history",
    "undo": "history",
    "plan": "plan",
    "gate": "gate",
    "approve": "approve",
    "evidence": "evidence",
    "provider": "provider",
    "quarantine": "quarantine",
    "mcp": "mcp",
    "serve": "serve",
    "hook": "hook",
    "verify": "verify",
    "doctor": "doctor",
    "demo": "demo",
    "init": "init",
    "image": "image",
    "policy": "policy",
    "rules": "rules",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f"executor.cli.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="contained-executor")
def app() -> None:
    """Run an agent's commands in a sandbox whose containment is verified, and take them back."""


def run_app() -> None:
    # Usage errors exit with 125 too: `run` passes every lower status through from the command.
    try:
        sys.exit(app(prog_name="executor", standalone_mode=False))
    except click.Abort:
        sys.exit(INTERRUPTED)
    except click.ClickException as error:
        error.show()
    except ExecutorError as error:
        if "--json" in sys.argv:
            import json

            click.echo(json.dumps({"error": type(error).__name__, "message": str(error)}))
        click.echo(f"executor: {printable(str(error))}", err=True)
    sys.exit(EXECUTOR_FAILED)
