"""`executor rules`: the classifier's program rules."""

import json

import click

from executor.classify.shell.check import check_rules
from executor.classify.shell.rulebook import shipped_files, user_files, user_folder
from executor.cli.options import json_option
from executor.model.text import printable


@click.group("rules")
def rules_command() -> None:
    """List and check the rules that say what each program does."""


@rules_command.command("check")
@click.argument("files", nargs=-1)
@json_option
def check(files: tuple[str, ...], as_json: bool) -> None:
    """Validate FILES, or else every rule, and run their examples. Exits with 1 on any problem."""
    result = check_rules(files)
    if as_json:
        click.echo(json.dumps(result._asdict()))
    else:
        for problem in result.problems:
            click.echo(printable(problem))
        click.echo(f"files: {result.files}, examples: {result.examples}, problems: {len(result.problems)}")
    if result.problems:
        raise SystemExit(1)


@rules_command.command("list")
@json_option
def list_rules(as_json: bool) -> None:
    """Name each program that has a rule, and its file."""
    files = {name: path for name, path in sorted((shipped_files() | user_files()).items()) if name[0] != "_"}
    if as_json:
        click.echo(json.dumps({"rules": files, "user_folder": user_folder()}))
        return
    for name, path in files.items():
        click.echo(printable(f"{name:24} {path}"))
    click.echo(f"{len(files)} programs. Your own rules go in {printable(user_folder())}")
