"""`executor classify`: what a command, a Python program, a statement or a set of tools may do."""

import json
import sys

import click

from executor import classify
from executor.classify.shell.syntax import MAX_BYTES
from executor.cli.classification import print_classification
from executor.cli.options import json_option
from executor.model import wording


@click.command("classify")
@click.argument("text", required=False)
@click.option("--python", "is_python", is_flag=True, help="TEXT is Python, not shell.")
@click.option("--sql", "is_sql", is_flag=True, help="TEXT is SQL, not shell.")
@click.option("--dialect", help="With --sql: postgres (the default), mysql or sqlite.")
@click.option("--tools", "toolset", metavar="FILE", help="Sort the tool schemas in this JSON file instead.")
@json_option
def classify_command(
    text: str | None, is_python: bool, is_sql: bool, dialect: str | None, toolset: str | None, as_json: bool
) -> None:
    """Show what TEXT may do, and run nothing. Quote it as one argument, or give - to read standard input."""
    if is_python + is_sql + (toolset is not None) > 1:
        raise click.UsageError("Choose one of --python, --sql and --tools.")
    if dialect and not is_sql:
        raise click.UsageError("--dialect needs --sql.")
    if toolset is not None:
        if text is not None:
            raise click.UsageError("--tools takes no TEXT.")
        _print_tools(toolset, as_json)
        return
    if text is None:
        raise click.UsageError("Give the command as one quoted argument, or - to read standard input.")
    if text == "-":
        text = sys.stdin.buffer.read(MAX_BYTES + 4).decode("utf-8-sig", "surrogateescape")
    if is_sql:
        result = classify.classify_sql(text, dialect=dialect or "postgres")
    else:
        result = classify.classify_python(text) if is_python else classify.classify_shell(text)
    print_classification(result, as_json)


def _print_tools(path: str, as_json: bool) -> None:
    from executor.classify.tools import ToolClass, classify_tools, load_toolset

    verdicts = classify_tools(load_toolset(path))
    if as_json:
        click.echo(json.dumps({"tools": [verdict.to_dict() for verdict in verdicts]}))
        return
    for kind in ToolClass:
        group = [verdict for verdict in verdicts if verdict.kind is kind]
        click.echo(f"{kind.value.replace('_', ' ')}: {len(group)}")
        for verdict in group:
            click.echo(wording.one_line(f"  {verdict.name}: {verdict.reason}"))
