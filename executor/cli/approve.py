"""`executor approve`: the queue of held actions."""

import click

import executor
from executor.cli.options import json_option, print_json
from executor.core.queue import HeldAction
from executor.model import wording


def _show(ticket: HeldAction) -> None:
    about = [ticket.id, wording.utc_time(ticket.created), ticket.provider, ticket.folder or ticket.target]
    if ticket.task_id:
        about.append(f"task {ticket.task_id}")
    click.secho(wording.one_line("  ".join(about)), bold=True)
    for line in wording.question(ticket.text, ticket.given, ticket.reason):
        click.echo(f"  {line}")


@click.command("approve")
@click.argument("id", required=False)
@click.option("--reject", is_flag=True, help="Refuse it, or withdraw an approval that has not been used.")
@click.option("--show", is_flag=True, help="Show it, and decide nothing.")
@click.option("--note", default="", metavar="TEXT", help="For the evidence. The agent is told a rejection's.")
@click.option("--by", metavar="NAME", help="Who decided. The evidence has this user's account as well.")
@json_option
def approve_command(
    id: str | None, reject: bool, show: bool, note: str, by: str | None, as_json: bool
) -> None:
    """Let the held action ID run once, when it is tried again. Without ID, list what waits."""
    queue = executor.Approvals()
    if id is None:
        if reject or note or by:
            raise click.UsageError("give the ID to decide on")
        waiting = queue.pending()
        if as_json:
            print_json([ticket.to_dict() for ticket in waiting])
            return
        for ticket in waiting:
            _show(ticket)
            click.echo()
        click.echo("To decide: executor approve ID [--reject]" if waiting else "Nothing waits for approval.")
        return
    ticket = queue.get(id) if show else (queue.reject if reject else queue.approve)(id, by=by, note=note)
    if as_json:
        print_json(ticket.to_dict())
        return
    _show(ticket)
    until = wording.utc_time(ticket.expires)
    endings = {
        "held": f"It waits until {until}.",
        "approved": f"Approved. The same action, tried again before {until}, runs once.",
        "rejected": f"Rejected. Until {until}, the same action is denied.",
        "used": "It was approved, and the approval has been used.",
    }
    click.echo(endings[ticket.state])
