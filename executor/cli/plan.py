"""`executor plan`: the first stage."""

import json
import shlex
from typing import Any

import click

import executor
from executor.cli.options import sandbox_options
from executor.cli.staging import (
    DENIED,
    database_option,
    hand_over,
    id_options,
    open_stages,
    out_path,
    show_step,
)
from executor.model.errors import InputError


def _parameters(text: str | None) -> Any:
    try:
        return () if text is None else json.loads(text)
    except ValueError as error:
        raise InputError(f"--parameters: is not valid JSON: {error}.") from None


@click.command("plan")
@click.argument("command", required=False)
@click.option("--workflow", metavar="FILE", help="Plan the steps of this JSON file instead, as a whole.")
@click.option("--provider", metavar="NAME", help="shell (the default), python, or the engine of --database.")
@click.option("--capability", multiple=True, metavar="NAME", help="Block the plan if it needs any other.")
@click.option("--parameters", metavar="JSON", help="What a SQL statement binds: a list or an object.")
@click.option("--timeout", type=float, metavar="S", help="Seconds. Default: the policy's limit.")
@click.option("--out", "-o", metavar="FILE", help="Default: plan.json.")
@sandbox_options
@database_option
@id_options
def plan_command(command: str | None, workflow: str | None, out: str | None, **options: Any) -> int:
    """Write a plan for COMMAND, and run nothing. It is READY, or BLOCKED with status 126."""
    if (command is None) == (workflow is None):
        raise click.UsageError("give either a COMMAND or --workflow FILE")
    path = out_path(out, "plan.json", executor.StagedPlan.FORMAT)
    work: executor.Workflow
    if workflow is not None:
        if any(options[name] for name in ("provider", "capability", "parameters", "timeout")):
            raise click.UsageError(
                "a workflow's steps name their own provider, capability, parameters and timeout"
            )
        work = executor.load_workflow(workflow)
    else:
        provider = options["provider"] or ""
        parameters = _parameters(options["parameters"])
        step = executor.Step(
            str(command), provider, options["capability"] or None, parameters, options["timeout"]
        )
        work = executor.Workflow("", (step,))
    with open_stages([step.provider for step in work.steps], options) as stages:
        plan = stages.plan(work, request_id=options["request_id"], task_id=options["task_id"])
    steps = plan.data["steps"]
    if not options["as_json"]:
        for saved in steps:
            show_step(saved)
    rehearse = any("dry_run" in saved.get("demands", ()) for saved in steps)
    hand_over(
        plan,
        path,
        options["as_json"],
        f"{'run --dry-run' if rehearse else 'gate'} --plan {shlex.quote(path)}",
    )
    return 0 if plan.ok else DENIED
