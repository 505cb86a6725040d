"""`executor gate`: authorise a plan, once."""

import shlex
from typing import Any

import click

import executor
from executor.cli.options import sandbox_options
from executor.cli.staging import (
    DENIED,
    HELD,
    choose_approver,
    database_option,
    hand_over,
    out_path,
    reopen_stages,
    show_step,
    yes_option,
)


@click.command("gate")
@click.option("--plan", "plan_file", default="plan.json", show_default=True, metavar="FILE")
@click.option("--dry-run", "dry_run_file", metavar="FILE", help="What `executor run --dry-run --plan` wrote.")
@click.option("--acknowledge-external-write", is_flag=True, help="The plan may write to another party.")
@click.option("--expires-in", type=float, metavar="S", help="Seconds. Default: limits.approval_seconds.")
@click.option("--out", "-o", metavar="FILE", help="Default: gate.json.")
@yes_option
@sandbox_options
@database_option
def gate_command(plan_file: str, dry_run_file: str | None, out: str | None, **options: Any) -> int:
    """Write an authorisation to run a plan once. Workspace, policy and runtime default to the plan's.

    It is AUTHORIZED, or BLOCKED: with status 75 while a question waits in the queue, else with 126.
    """
    plan = executor.StagedPlan.load(plan_file)
    dry_run = None if dry_run_file is None else executor.DryRun.load(dry_run_file)
    path = out_path(out, "gate.json", executor.Authorisation.FORMAT)
    with reopen_stages(plan, options, choose_approver(options["yes"])) as stages:
        gate = stages.gate(
            plan,
            dry_run,
            acknowledge_external_write=options["acknowledge_external_write"],
            expires_in=options["expires_in"],
        )
    if gate.ok and not options["as_json"]:
        for step in plan.data["steps"]:
            show_step(step)
    hand_over(
        gate, path, options["as_json"], f"run --plan {shlex.quote(plan_file)} --gate {shlex.quote(path)}"
    )
    return 0 if gate.ok else HELD if gate.data["waiting"] else DENIED
