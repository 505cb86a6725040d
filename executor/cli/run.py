"""`executor run` and `executor python`: one action in a sandbox of its own, or the steps of a plan."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import click

import executor
from executor.cli.console import pass_through, print_changes, tell
from executor.cli.fast_path import command_of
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

_LINE = "executor.run.line"


def _perform(act: "Callable[[executor.Sandbox], Callable[..., executor.Result]]", **options: Any) -> int:
    from executor.cli.prompt import choose_approver
    from executor.shell.notices import StandingNotice
    from executor.shell.told import without_repeats

    listener = None if options["as_json"] else pass_through
    with open_sandbox(options, task_id=options["task_id"], approver=choose_approver(options["yes"])) as box:
        try:
            result = act(box)(options["timeout"], on_output=listener, request_id=options["request_id"])
        except executor.Interrupted as interruption:
            result = interruption.result
        # The policy's state may be why it was refused, and a refused action has no notices of its own.
        urgent = (each for each in box.notices if isinstance(each, StandingNotice) and each.is_urgent)
        notices = tuple(dict.fromkeys([*urgent, *result.notices]))
    if options["as_json"]:
        print_json(result.to_dict())
    else:
        tell(
            *wording.remarks(
                without_repeats(replace(result, notices=notices), box.workspace, options["task_id"] or "")
            )
        )
        print_changes(result, options["workspace"])
    return result.status


class _RunCommand(click.Command):
    """It keeps the words as they were typed, since click does not say where `--` stood."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_LINE] = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            hint = "If it is the program's own, put -- first: executor run -- ls -la"
            raise click.UsageError(f"{error.format_message()} {hint}", ctx) from None


@click.command("run", cls=_RunCommand)
@click.argument("words", nargs=-1, metavar="[COMMAND | -- PROGRAM ARG...]")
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
    words: tuple[str, ...],
    dry_run: bool,
    feed: bool,
    plan: str | None,
    gate: str | None,
    out: str | None,
    **options: Any,
) -> int:
    """Run a shell COMMAND, given as one quoted argument, in a verified sandbox.

    Several words are a program and its arguments, which no shell splits or expands: executor run -- ls -la

    Its output and exit status pass through. The executor's own statuses are 124 timed out, 125 the executor
    failed, 126 denied and 75 held.
    """
    command = command_of(words, click.get_current_context().meta[_LINE]) if words else None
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
