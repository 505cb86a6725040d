"""The stages of a run, a command each: `executor plan`, `run --dry-run --plan`, `gate` and `run --plan`."""

import shlex
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

import executor
from executor.cli.console import pass_through, print_changes, print_diff, print_status, tell
from executor.cli.options import (
    id_options,
    json_parameters,
    open_database,
    open_sandbox,
    out_path,
    plan_database_option,
    print_json,
    sandbox_options,
    timeout_option,
    yes_option,
)
from executor.model import wording
from executor.model.governance import Demand, canonical
from executor.model.text import printable

if TYPE_CHECKING:
    from executor.governance.documents import Document
    from executor.model.result import Approver

_DENIED, _HELD = 126, 75
SANDBOX_PROVIDERS = ("shell", "python")
_EFFECTS_SHOWN = 20
_COLOURS = {"run": "green", "ask": "yellow", "deny": "red"}


@contextmanager
def open_stages(
    providers: Collection[str], options: dict[str, Any], approver: "Approver | None" = None
) -> Iterator["executor.Stages"]:
    with ExitStack() as stack:
        parts = []
        if not options["databases"] or any(name in SANDBOX_PROVIDERS for name in providers):
            parts.append(stack.enter_context(open_sandbox(options, approver=approver)).stages)
        for url in options["databases"]:
            parts.append(stack.enter_context(open_database(url, options, approver=approver)).stages)
        yield executor.Stages(*parts)


@contextmanager
def _reopen_stages(
    plan: "executor.StagedPlan", options: dict[str, Any], approver: "Approver | None" = None
) -> Iterator["executor.Stages"]:
    """Where an option is not given, it is as it was for the plan. A plan that is not genuine chooses nothing."""
    steps = plan.data["steps"] if plan.is_signed_by(executor.Evidence().key) else []
    planned = {}
    for step in (step for step in steps if "runs_on" in step):
        planned["policy"] = step["policy"]
        if step["provider"] in SANDBOX_PROVIDERS:
            planned |= {"workspace": step["runs_on"]["target"], "runtime": step["runs_on"]["runtime"]}
    source = click.get_current_context().get_parameter_source
    options |= {name: value for name, value in planned.items() if source(name) is ParameterSource.DEFAULT}
    with open_stages([step["provider"] for step in steps], options, approver) as stages:
        yield stages


def _show_step(step: dict[str, Any]) -> None:
    click.secho(printable(f"step {step['id']} on {step['provider']}"), bold=True)
    for line in wording.quoted(step["given"]):
        click.echo(f"  {line}")
    if step["parameters"]:
        click.echo(f"  given {printable(canonical(step['parameters']))}")
    effects = step.get("effects", [])
    for effect in effects[:_EFFECTS_SHOWN]:
        decision = click.style(f"{effect['decision']:<4}", fg=_COLOURS[effect["decision"]])
        click.echo(f"  {decision}  " + wording.one_line(effect["reason"]))
    if len(effects) > _EFFECTS_SHOWN:
        click.echo(f"  {wording.more(len(effects) - _EFFECTS_SHOWN, 'effect')}")
    if "capabilities" in step:
        facts = [
            f"capabilities {', '.join(step['capabilities'])}",
            f"profile {step['profile']}",
            "undo covers it" if step["undoable"] else "cannot be undone",
            *(f"needs a {demand.replace('_', ' ')}" for demand in step["demands"]),
        ]
        click.echo(printable(f"  {'; '.join(facts)}"))


def _save(document: "Document", path: str, as_json: bool, next_command: str) -> None:
    document.save(path)
    if as_json:
        print_json(document.data)
    else:
        print_status(document.status, document.ok, document.reasons, f"Wrote {path}.")
        if document.ok:
            click.echo(printable(f"Next: executor {next_command}"))


@click.command("plan")
@click.argument("command", required=False)
@click.option("--workflow", metavar="FILE", help="Plan the steps of this JSON file instead, as a whole.")
@click.option("--provider", metavar="NAME", help="shell (the default), python, or the engine of --database.")
@click.option("--capability", multiple=True, metavar="NAME", help="Block the plan if it needs any other.")
@click.option("--parameters", metavar="JSON", help="What a SQL statement binds: a list or an object.")
@timeout_option
@click.option("--out", "-o", metavar="FILE", help="Default: plan.json.")
@sandbox_options
@plan_database_option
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
        parameters = json_parameters(options["parameters"], *options["databases"][:1])
        step = executor.Step(
            str(command), provider, options["capability"] or None, parameters, options["timeout"]
        )
        work = executor.Workflow("", (step,))
    with open_stages([step.provider for step in work.steps], options) as stages:
        plan = stages.plan(work, request_id=options["request_id"], task_id=options["task_id"])
    steps = plan.data["steps"]
    if not options["as_json"]:
        for saved in steps:
            _show_step(saved)
    needs_dry_run = any(Demand.DRY_RUN in saved.get("demands", ()) for saved in steps)
    _save(
        plan,
        path,
        options["as_json"],
        f"{'run --dry-run' if needs_dry_run else 'gate'} --plan {shlex.quote(path)}",
    )
    return 0 if plan.ok else _DENIED


def dry_run_plan(plan_file: str, out: str | None, options: dict[str, Any]) -> int:
    plan = executor.StagedPlan.load(plan_file)
    path = out_path(out, "dry-run.json", executor.DryRun.FORMAT)
    with _reopen_stages(plan, options) as stages:
        dry_run = stages.dry_run(plan, None if options["as_json"] else pass_through)
    steps = dry_run.data["steps"]
    if steps and not options["as_json"]:
        # Each step's diff includes those before it.
        print_diff(next((step["diff"] for step in reversed(steps) if step["diff"]), ""))
        for step in steps:
            if step["without_network"]:
                tell(
                    f"the dry run of step {step['id']} had no network, so it shows only that it starts and ends."
                )
        tell(wording.dry_run_summary(f"{len(steps)} of {len(plan.data['steps'])} steps"))
    next_command = f"gate --plan {shlex.quote(plan_file)} --dry-run {shlex.quote(path)}"
    _save(dry_run, path, options["as_json"], next_command)
    return int(not dry_run.ok)


@click.command("gate")
@click.option("--plan", "plan_file", default="plan.json", show_default=True, metavar="FILE")
@click.option("--dry-run", "dry_run_file", metavar="FILE", help="What `executor run --dry-run --plan` wrote.")
@click.option("--acknowledge-external-write", is_flag=True, help="The plan may write to another party.")
@click.option("--expires-in", type=float, metavar="S", help="Seconds. Default: limits.approval_seconds.")
@click.option("--out", "-o", metavar="FILE", help="Default: gate.json.")
@yes_option
@sandbox_options
@plan_database_option
def gate_command(plan_file: str, dry_run_file: str | None, out: str | None, **options: Any) -> int:
    """Write an authorisation to run a plan once. Workspace, policy and runtime default to the plan's.

    It is AUTHORIZED, or BLOCKED: with status 75 while a question waits in the queue, else with 126.
    """
    from executor.cli.prompt import choose_approver

    plan = executor.StagedPlan.load(plan_file)
    dry_run = None if dry_run_file is None else executor.DryRun.load(dry_run_file)
    path = out_path(out, "gate.json", executor.Authorisation.FORMAT)
    with _reopen_stages(plan, options, choose_approver(options["yes"])) as stages:
        gate = stages.gate(
            plan,
            dry_run,
            acknowledge_external_write=options["acknowledge_external_write"],
            expires_in=options["expires_in"],
        )
    if gate.ok and not options["as_json"]:
        for step in plan.data["steps"]:
            _show_step(step)
    _save(gate, path, options["as_json"], f"run --plan {shlex.quote(plan_file)} --gate {shlex.quote(path)}")
    return 0 if gate.ok else _HELD if gate.data["waiting"] else _DENIED


def run_plan(plan_file: str, gate_file: str, options: dict[str, Any]) -> int:
    plan, gate = executor.StagedPlan.load(plan_file), executor.Authorisation.load(gate_file)
    with _reopen_stages(plan, options) as stages:
        run = stages.run(plan, gate, None if options["as_json"] else pass_through)
    if options["as_json"]:
        print_json(run.to_dict())
    else:
        for result in run.results:
            tell(*result.notices)
            if isinstance(result, executor.SqlResult):
                tell(wording.row_summary(result, f"executor undo {result.id}"))
            else:
                print_changes(result, options["workspace"])
        not_run = (executor.Outcome.HELD, executor.Outcome.DENIED)
        ran = sum(result.outcome not in not_run for result in run.results)
        ending = f"Steps that ran: {ran} of {len(run.results)}." if ran else "Nothing ran."
        print_status(run.status, run.ok, run.reasons, ending, err=True)
    return next((result.status for result in run.results if result.status), 0 if run.ok else _DENIED)
