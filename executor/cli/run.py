"""`executor run` and `executor python`: one action in a sandbox of its own, or the steps of a plan."""

import os
import shlex
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

import executor
from executor.cli.image import build_progress
from executor.cli.options import print_json, sandbox_options, tell
from executor.cli.staging import (
    DENIED,
    announce,
    choose_approver,
    database_option,
    hand_over,
    id_options,
    out_path,
    reopen_stages,
    yes_option,
)
from executor.model.changes import summarize
from executor.model.text import printable

_BROKEN_PIPE = 128 + signal.SIGPIPE

_timeout_option = click.option(
    "--timeout", type=float, metavar="S", help="Seconds. Default: the policy's limit."
)


def _pass_through(stream: str, data: bytes) -> None:
    target = sys.stdout.buffer if stream == "stdout" else sys.stderr.buffer
    target.write(data)
    target.flush()


def _end_quietly() -> int:
    # Python would complain of the broken pipe again when it flushes at exit.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return _BROKEN_PIPE


def _report(result: "executor.Result", workspace: str) -> None:
    for notice in result.notices:
        tell(notice)
    if result.diff is not None:
        click.echo(printable(result.diff), nl=False)
        tell(f"dry run: {summarize(result.changes)}. Nothing was kept.")
    elif result.changes:
        place = "" if os.path.realpath(workspace) == os.getcwd() else f" --workspace {shlex.quote(workspace)}"
        lost = sum(not change.undoable for change in result.changes)
        caveat = f" ({lost:,} cannot be undone)" * bool(lost)
        tell(f"{summarize(result.changes)}{caveat}. To take it back: executor undo {result.id}{place}")


def _perform(act: "Callable[[executor.Sandbox], Callable[..., executor.Result]]", **options: Any) -> int:
    as_json = options["as_json"]
    settings = {name: options[name] for name in ("workspace", "policy", "runtime", "image", "task_id")}
    with (
        build_progress() as progress,
        executor.Sandbox(**settings, approver=choose_approver(options["yes"]), progress=progress) as box,
    ):
        try:
            listener = None if as_json else _pass_through
            result = act(box)(options["timeout"], on_output=listener, request_id=options["request_id"])
        except executor.Interrupted as interruption:
            result = interruption.result
        except BrokenPipeError:
            return _end_quietly()
    if as_json:
        print_json(result.to_dict())
        return result.status
    if result.reason:
        tell(result.reason)
    _report(result, options["workspace"])
    return result.status


def _rehearse_plan(plan_file: str, out: str | None, options: dict[str, Any]) -> int:
    plan = executor.StagedPlan.load(plan_file)
    path = out_path(out, "dry-run.json", executor.DryRun.FORMAT)
    with reopen_stages(plan, options) as stages:
        rehearsal = stages.dry_run(plan, None if options["as_json"] else _pass_through)
    steps = rehearsal.data["steps"]
    if steps and not options["as_json"]:
        # Each step's diff includes those before it.
        click.echo(printable(next((step["diff"] for step in reversed(steps) if step["diff"]), "")), nl=False)
        for step in (step for step in steps if step["without_network"]):
            tell(
                f"step {step['id']} was rehearsed with no network, which shows only that it starts and ends."
            )
        tell("dry run: nothing was kept.")
    hand_over(
        rehearsal,
        path,
        options["as_json"],
        f"gate --plan {shlex.quote(plan_file)} --dry-run {shlex.quote(path)}",
    )
    return int(not rehearsal.ok)


def _run_plan(plan_file: str, gate_file: str, options: dict[str, Any]) -> int:
    plan, gate = executor.StagedPlan.load(plan_file), executor.Authorisation.load(gate_file)
    with reopen_stages(plan, options) as stages:
        run = stages.run(plan, gate, None if options["as_json"] else _pass_through)
    if options["as_json"]:
        print_json(run.to_dict())
    else:
        for result in run.results:
            _report(result, options["workspace"])
        ran = sum(result.outcome not in ("held", "denied") for result in run.results)
        ending = f"Steps that ran: {ran} of {len(run.results)}." if ran else "Nothing ran."
        announce(run.status, run.ok, run.reasons, ending, err=True)
    return next((result.status for result in run.results if result.status), 0 if run.ok else DENIED)


@click.command("run")
@click.argument("command", required=False)
@sandbox_options
@_timeout_option
@click.option("--dry-run", is_flag=True, help="Run it on a throwaway layer, and show the diff.")
@click.option("--stdin", "feed", is_flag=True, help="Read standard input, and give it to the command.")
@click.option("--name", metavar="N", help="Use a sandbox that lasts, and keeps its shell between calls.")
@yes_option
@id_options
@click.option("--plan", metavar="FILE", help="Instead of COMMAND, what `executor plan` wrote.")
@click.option("--gate", metavar="FILE", help="The plan's authorisation, from `executor gate`.")
@click.option("--out", "-o", metavar="FILE", help="For the dry run of a plan. Default: dry-run.json.")
@database_option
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
        # `lean` has run every call that is well formed.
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
    try:
        return _rehearse_plan(plan, out, options) if gate is None else _run_plan(plan, gate, options)
    except BrokenPipeError:
        return _end_quietly()


@click.command("python")
@click.argument("code", nargs=-1, required=True)
@sandbox_options
@_timeout_option
@yes_option
@id_options
def python_command(code: tuple[str, ...], **options: Any) -> int:
    """Run Python CODE in a verified sandbox, and print its last expression's value.

    Several arguments run as consecutive lines. `-` reads the code from standard input.
    """
    text = os.fsdecode(sys.stdin.buffer.read((4 << 20) + 1)) if code == ("-",) else "\n".join(code)
    return _perform(lambda box: partial(box.run_python, text), **options)
