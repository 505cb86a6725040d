"""`executor quarantine`: review the sandbox's changes to files that the host runs by itself."""

import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click

from executor.cli.console import explaining_delay
from executor.model import wording
from executor.model.text import printable

if TYPE_CHECKING:
    from executor.workspace.quarantine import Quarantined
    from executor.workspace.quarantine.review import Review


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        context.meta[f"quarantine.{option.name}"] = value


def _options(command: Callable[..., None]) -> Callable[..., None]:
    """Accepted both before and after the subcommand's name."""
    workspace = click.option(
        "--workspace", metavar="DIR", callback=_remember, expose_value=False, help="Default: this folder."
    )
    as_json = click.option("--json", is_flag=True, callback=_remember, expose_value=False, help="Print JSON.")
    return workspace(as_json(command))


def _review() -> "Review":
    from executor.workspace.quarantine.review import Review

    return Review(click.get_current_context().meta.get("quarantine.workspace", "."))


def _answer(data: object, lines: Iterable[str]) -> None:
    if click.get_current_context().meta.get("quarantine.json"):
        click.echo(json.dumps(data))
    else:
        click.echo(printable("\n".join(lines)))


def _fields(item: "Quarantined") -> dict[str, object]:
    return {name: getattr(item, name) for name in ("id", "path", "reason", "time", "aside")}


def _summary(item: "Quarantined") -> str:
    return wording.one_line(f"{item.id}  {wording.local_time(item.time)}  {item.path}: {item.reason}")


@click.group("quarantine", invoke_without_command=True)
@_options
def quarantine_command() -> None:
    """Review held changes to hooks, settings and other files that the host runs by itself."""
    context = click.get_current_context()
    if context.invoked_subcommand is None:
        context.invoke(list_held)


@quarantine_command.command("list")
@_options
def list_held() -> None:
    """List what is held. This is the default."""
    held = _review().held()
    advice = "Next: executor quarantine show | release | drop ID" if held else "Nothing is in quarantine."
    _answer([_fields(item) for item in held], [*map(_summary, held), advice])


@quarantine_command.command("show")
@click.argument("name", metavar="ID")
@_options
def show(name: str) -> None:
    """Show what releasing a change would do. ID may be cut short, or be the file's path."""
    review = _review()
    item = review.find(name)
    diff = review.diff(item)
    _answer({**_fields(item), "diff": diff}, [_summary(item), diff.removesuffix("\n")])


@quarantine_command.command("release")
@click.argument("names", metavar="ID...", nargs=-1, required=True)
@_options
def release(names: tuple[str, ...]) -> None:
    """Put changes into the workspace, and trust them."""
    review = _review()
    items = dict.fromkeys(map(review.find, names))
    with explaining_delay():
        held = [newly_held for item in items for newly_held in review.release(item)]
    _answer(
        {"released": [_fields(item) for item in items], "held": [_fields(item) for item in held]},
        [*(f"Released {item.path}." for item in items), *(f"Now held: {_summary(item)}" for item in held)],
    )


@quarantine_command.command("drop")
@click.argument("names", metavar="ID...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Drop all that is held.")
@_options
def drop(names: tuple[str, ...], everything: bool) -> None:
    """Discard changes for good."""
    if bool(names) == everything:
        raise click.UsageError("Give either ids or --all.")
    review = _review()
    items = review.held() if everything else list(dict.fromkeys(map(review.find, names)))
    with explaining_delay():
        review.drop(items)
    lines = []
    for item in items:
        advice = f" Delete {item.aside} yourself." if item.aside else ""
        lines.append(f"Dropped the change to {item.path}.{advice}")
    _answer({"dropped": [_fields(item) for item in items]}, lines or ["Nothing is in quarantine."])
