"""`executor shell`: a terminal inside the sandbox."""

import os
from typing import Any

import click

import executor
from executor.cli.options import sandbox_options, yes_option


@click.command("shell", context_settings={"allow_interspersed_args": False})
@click.argument("program", nargs=-1, type=click.UNPROCESSED, metavar="[-- PROGRAM ARG...]")
@sandbox_options
@yes_option
@click.option("--task-id", metavar="ID", envvar="EXECUTOR_TASK_ID", help="The task that this is part of.")
def shell_command(program: tuple[str, ...], **options: Any) -> int:
    """Open an interactive shell in a verified sandbox, or run PROGRAM there on your terminal.

    Each line that changes files is an entry in `executor log`. With claude, codex or gemini as PROGRAM, the whole
    agent runs inside, and the proxy adds its model's key.
    """
    from executor.cli.prompt import choose_approver
    from executor.cli.tty import HostConsole
    from executor.shell.terminal.session import Terminal

    if options["as_json"]:
        raise click.UsageError("a terminal has no --json. `executor evidence` has a record of each line")
    console = HostConsole(options["workspace"])
    if not (program or console.is_terminal):
        stream = "output" if os.isatty(0) else "input"
        raise executor.InputError(
            f"`executor shell` is interactive, and standard {stream} is not a terminal. To run one command, use "
            "`executor run COMMAND`. To pipe in a script, use `executor shell -- bash`."
        )
    approver = choose_approver(options["yes"])
    settings = {name: options[name] for name in ("workspace", "policy", "runtime", "image", "task_id")}
    settings["approver"] = approver if options["yes"] else console.guarding(approver)
    with console, Terminal(program, console, **settings, progress=console.tell_progress) as terminal:
        return terminal.run()
