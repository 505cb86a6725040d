"""The command group. A command's module is imported only when it is called."""

import os
import sys
from importlib import import_module

import click

from executor import ExecutorError
from executor.model.text import printable

_FAILED = 125
_INTERRUPTED = 130
_BROKEN_PIPE = 141

# Command name -> module in this package. The module defines `NAME_command`.
_COMMANDS = {
    "run": "run",
    "python": "run",
    "shell": "shell",
    "sql": "sql",
    "classify": "classify",
    "log": "history",
    "checkpoint": "history",
    "diff": "history",
    "undo": "history",
    "plan": "stages",
    "gate": "stages",
    "approve": "approve",
    "evidence": "evidence",
    "provider": "provider",
    "quarantine": "quarantine",
    "mcp": "serve",
    "serve": "serve",
    "publish": "publish",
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
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # The reader has left. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            return _BROKEN_PIPE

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
        sys.exit(_INTERRUPTED)
    except click.ClickException as error:
        error.show()
    except ExecutorError as error:
        if "--json" in sys.argv:
            import json

            click.echo(json.dumps({"error": type(error).__name__, "message": str(error)}))
        click.echo(f"executor: {printable(str(error))}", err=True)
    sys.exit(_FAILED)
