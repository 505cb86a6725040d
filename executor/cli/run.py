"""`executor run` and `executor python`: one action in a sandbox of its own, or the steps of a plan."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

import executor
from executor.cli.console import pass_through, print_changes, tell
from executor.cli.options import (
    id_options,
    open_sandbox,
    plan_database_option,
    print_json,
    sandbox_options,
    timeout_option,
    yes_option,
)
from executor.model import wording


def _perform(act: "Callable[[executor.Sandbox], Callable[..., executor.Result]]", **options: Any) -> int:
    from executor.cli.prompt import choose_approver

    listener = None if options["as_json"] else pass_through
    with open_sandbox(options, task_id=options["task_id"], approver=choose_approver(options["yes"])) as box:
        try:
            result = act(box)(options["timeout"], on_output=listener, request_id=options["request_id"])
        except executor.Interrupted as interruption:
            result = interruption.result
    if options["as_json"]:
        print_json(result.to_dict())
    else:
        tell(*wording.remarks(result))
        print_changes(result, options["workspace"])
    return result.status


@click.command("run")
@click.argument("command", required=False)
@sandbox_options
@timeout_option
@click.option("--dry-run", is_flag=True, help="Run it on a throwaway layer, and show the diff.")
@click.option("--stdin", "feed", is_flag=True, help="Read standard input, and give it to the command.")
@click.option("--name", metavar="N", help="Use a sandbox that lasts, and keeps its shell between calls.")
@yes_option
@id_options
@click.option("--plan", metavar="FILE", help="Instead of COMMAND, what `executor plan` wrote.")
@click.option("--gate", metavar="FILE", help="The plan's authorisation, from `executor gate`.")
@click.option("--out", "-o", metavar="FILE", help="For the dry run of a plan. Default: dry-run.json.")
@plan_database_option
def run_command(
    command: str | None,
    dry_run: bool,
    feed: bool,
    plan: str | None,
    gate: str | None,
    out: str | None,
    **options: Any,
) -> int:
    """Run a shell COMMAND, given as one quoted argument, in a verified sandbox.

    Its output and exit status pass through. The executor's own statuses are 124 timed out, 125 the executor
    failed, 126 denied and 75 held.
    """
    if options["name"] is not None:
        # The fast path has run every call that is well formed.
        raise click.UsageError(
            "--name takes a name and a COMMAND. It goes with no plan, and no --yes: use `executor approve`"
        )
    if plan is None:
        if command is None or gate or out or options["databases"]:
            raise click.UsageError("give a COMMAND, or --plan. --gate, --out and --database go with --plan")
        stdin = sys.stdin.buffer.read((128 << 20) + 1) if feed else None
        return _perform(
            lambda box: partial(box.dry_run if dry_run else box.run, command, stdin=stdin), **options
        )
    if command is not None or feed or options["timeout"] or options["yes"] or options["request_id"]:
        raise click.UsageError(
            "a plan runs as it was made: no COMMAND, --stdin, --timeout, --yes or --request-id"
        )
    if dry_run == (gate is not None):
        raise click.UsageError("--plan needs either --dry-run, or --gate with what `executor gate` wrote")
    from executor.cli import stages

    return stages.dry_run_plan(plan, out, options) if gate is None else stages.run_plan(plan, gate, options)


@click.command("python")
@click.argument("code", nargs=-1, required=True)
@sandbox_options
@timeout_option
@yes_option
@id_options
def python_command(code: tuple[str, ...], **options: Any) -> int:
    """Run Python CODE in a verified sandbox, and print its last expression's value.

    Several arguments run as consecutive lines. `-` reads the code from standard input.
    """
    text = os.fsdecode(sys.stdin.buffer.read((4 << 20) + 1)) if code == ("-",) else "\n".join(code)
    return _perform(lambda box: partial(box.run_python, text), **options)
