"""What the commands of the stages share: their options, opening what a plan runs on, and writing their files."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

import executor
from executor.cli.image import build_progress
from executor.cli.options import F, print_json
from executor.model.errors import InputError
from executor.model.governance import canonical
from executor.model.text import printable

if TYPE_CHECKING:
    from executor.governance.documents import Document
    from executor.model.result import Approver

DENIED, HELD = 126, 75
SANDBOX_PROVIDERS = ("shell", "python")
_EFFECTS_SHOWN = 20
_COLOURS = {"run": "green", "ask": "yellow", "deny": "red"}

yes_option = click.option(
    "--yes", is_flag=True, help="Approve what the policy would ask about. A denial stands."
)
database_option = click.option(
    "--database",
    "databases",
    multiple=True,
    metavar="URL",
    help="A database that the plan's SQL steps run on.",
)


def id_options(command: F) -> F:
    command = click.option("--request-id", metavar="ID", help="Your own id for this, kept in the evidence.")(
        command
    )
    return click.option(
        "--task-id",
        metavar="ID",
        envvar="EXECUTOR_TASK_ID",
        show_envvar=True,
        help="The task that this is part of.",
    )(command)


def choose_approver(yes: bool) -> "Approver | None":
    """With neither `--yes` nor a terminal, a question waits in the queue."""
    from executor.cli.prompt import ask_on_terminal, has_terminal

    if yes:
        return lambda request: executor.Answer(True, via="--yes", person=False)
    return (
        (lambda request: executor.Answer(ask_on_terminal(request), via="terminal"))
        if has_terminal()
        else None
    )


def out_path(given: str | None, default: str, mark: str) -> str:
    """A file that the user did not name is replaced only if it is an earlier one of the same kind."""
    if given is None and os.path.isfile(default):
        try:
            with open(default, "rb") as file:
                is_ours = mark.encode() in file.read(256)
        except OSError:
            is_ours = False
        if not is_ours:
            raise InputError(f"{default} exists, and is something else. Name another file with --out.")
    return default if given is None else given


@contextmanager
def open_stages(
    providers: Collection[str], options: dict[str, Any], approver: "Approver | None" = None
) -> Iterator["executor.Stages"]:
    with ExitStack() as stack:
        parts = []
        if not options["databases"] or any(name in SANDBOX_PROVIDERS for name in providers):
            settings = {name: options[name] for name in ("workspace", "policy", "runtime", "image")}
            progress = stack.enter_context(build_progress())
            box = stack.enter_context(executor.Sandbox(**settings, approver=approver, progress=progress))
            parts.append(box.stages)
        for url in options["databases"]:
            parts.append(
                stack.enter_context(
                    executor.Database(url, options["policy"], options["runtime"], approver=approver)
                ).stages
            )
        yield executor.Stages(*parts)


@contextmanager
def reopen_stages(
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


def show_step(step: dict[str, Any]) -> None:
    click.secho(printable(f"step {step['id']} on {step['provider']}"), bold=True)
    for line in step["given"].splitlines():
        click.echo(f"  | {printable(line)}")
    if step["parameters"]:
        click.echo(f"  given {printable(canonical(step['parameters']))}")
    effects = step.get("effects", [])
    for effect in effects[:_EFFECTS_SHOWN]:
        decision = click.style(f"{effect['decision']:<4}", fg=_COLOURS[effect["decision"]])
        click.echo(f"  {decision}  " + printable(effect["reason"]).replace("\n", "\\n"))
    if len(effects) > _EFFECTS_SHOWN:
        click.echo(f"  and {len(effects) - _EFFECTS_SHOWN:,} more effects")
    if "capabilities" in step:
        facts = [
            f"capabilities {', '.join(step['capabilities'])}",
            f"profile {step['profile']}",
            "undo covers it" if step["undoable"] else "cannot be undone",
            *(f"needs a {demand.replace('_', ' ')}" for demand in step["demands"]),
        ]
        click.echo(printable(f"  {'; '.join(facts)}"))


def announce(status: str, good: bool, reasons: Collection[str], ending: str, err: bool = False) -> None:
    for reason in reasons:
        click.echo(printable(reason), err=err)
    click.echo(
        f"{click.style(status, fg='green' if good else 'red', bold=True)}  {printable(ending)}", err=err
    )


def hand_over(document: "Document", path: str, as_json: bool, next_command: str) -> None:
    document.save(path)
    if as_json:
        print_json(document.data)
    else:
        announce(document.status, document.ok, document.reasons, f"Wrote {path}.")
        if document.ok:
            click.echo(printable(f"Next: executor {next_command}"))
