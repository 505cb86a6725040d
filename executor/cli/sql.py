"""`executor sql`: one action on a database, and the commands that go with that."""

import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import click

import executor
from executor import InputError
from executor.cli.console import progress, tell
from executor.cli.options import (
    POLICY_HELP,
    combined,
    id_options,
    json_option,
    json_parameters,
    limit_option,
    open_database,
    print_json,
    runtime_option,
    timeout_option,
    yes_option,
)
from executor.cli.prompt import choose_approver
from executor.model import wording
from executor.model.rows import Row
from executor.model.tabular import as_csv
from executor.model.text import printable
from executor.sql.address import parse_address
from executor.sql.script import read_script

_VARIABLE = "EXECUTOR_DATABASE"
_ONLY_SETTINGS = "A setting ends with this command. Put it in one script with the statements that need it."
_LONGEST_INPUT = 4 << 20


class _RunByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["run", *args]
        return super().parse_args(ctx, args)


@click.group("sql", cls=_RunByDefault)
def sql_command() -> None:
    """Run SQL, with enforced reads, previewed writes and undo.

    \b
      executor sql sqlite:///shop.db 'SELECT * FROM orders'
      executor sql 'DELETE FROM orders WHERE id = ?' --param 7

    The database is a URL or a SQLite file. Where it is left out, $EXECUTOR_DATABASE names it.
    """


_database_argument = click.argument("database", envvar=_VARIABLE)
_connection_options = combined(
    click.option("--policy", default="auto", metavar="P", help=POLICY_HELP),
    runtime_option,
    json_option,
)


def _script(text: str) -> str:
    if text != "-":
        return text
    try:
        # Enough to be over the limit, which is then reported as for any other text.
        return sys.stdin.buffer.read(_LONGEST_INPUT + 8).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8 at byte {error.start:,}, or is too long.") from None


def _parameter(text: str) -> object:
    """Only a number's own spelling makes a number, so that 007 and 1e3 stay text."""
    try:
        return int(text) if str(int(text)) == text else text
    except ValueError:
        return text


class _CsvPrinter:
    """Results with the same columns go under one header. Other columns start a new table, after an empty line."""

    def __init__(self, verbatim: bool) -> None:
        self._verbatim = verbatim
        self._columns: tuple[str, ...] | None = None

    def __call__(self, columns: tuple[str, ...], rows: Sequence[Row]) -> None:
        progress.clear()
        text = as_csv(rows if columns == self._columns else [columns, *rows], self._verbatim)
        if self._columns not in (None, columns):
            text = "\r\n" + text
        self._columns = columns
        if sys.stdout.isatty():
            text = printable(text.replace("\r\n", "\n"))
        # SQLite may hold text that is not UTF-8.
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()


@sql_command.command("run")
@click.argument("words", metavar="[DATABASE] SQL", nargs=-1, required=True)
@click.option("--database", envvar=_VARIABLE, show_envvar=True, metavar="URL", help="In place of DATABASE.")
@click.option("-p", "--param", "values", multiple=True, metavar="VALUE", help="The next placeholder's value.")
@click.option("--parameters", metavar="JSON", help="All the values instead: a list, or an object for :name.")
@click.option("--dry-run", is_flag=True, help="Run it, count what it writes, and roll it back.")
@timeout_option
@click.option("--csv", "as_csv", is_flag=True, help="Stream every row as CSV.")
@click.option("--verbatim", is_flag=True, help="With --csv: put no apostrophe before text like a formula.")
@_connection_options
@id_options
@yes_option
def run_sql(words: tuple[str, ...], database: str | None, values: tuple[str, ...], **options: Any) -> int:
    """Run SQL as one transaction. This is the default command; `-` reads the SQL from standard input.

    The status is 1 if the SQL failed, 124 timed out, 125 the executor failed, 126 denied and 75 held.
    """
    url = words[0] if len(words) == 2 else database
    if len(words) > 2 or not url:
        raise click.UsageError(f"give the database and one quoted SQL argument, or set ${_VARIABLE}.")
    if options["as_csv"] and options["as_json"]:
        raise click.UsageError("give --csv or --json, not both.")
    if options["verbatim"] and not options["as_csv"]:
        raise click.UsageError("--verbatim goes with --csv.")
    if values and options["parameters"] is not None:
        raise click.UsageError("give --param or --parameters, not both.")
    parameters = [*map(_parameter, values)] or json_parameters(options["parameters"], url)
    sql = _script(words[-1])
    script = read_script(sql, parse_address(url).dialect)
    if script.opens and not (script.ends_with or script.forbidden):
        raise InputError(
            "this leaves its transaction open, and a transaction cannot outlast the command. "
            "Nothing ran, and nothing was committed. End the script with COMMIT."
        )
    with open_database(
        url, options, approver=choose_approver(options["yes"]), task_id=options["task_id"]
    ) as db:
        try:
            result = (db.dry_run if options["dry_run"] else db.run)(
                sql,
                parameters,
                timeout=options["timeout"],
                on_rows=_CsvPrinter(options["verbatim"]) if options["as_csv"] else None,
                request_id=options["request_id"],
            )
        except executor.Interrupted as interruption:
            assert isinstance(interruption.result, executor.SqlResult)
            result = interruption.result
    if result.status == 0 and script.statements and all(each.settings for each in script.statements):
        result = replace(result, notices=(*result.notices, _ONLY_SETTINGS))
    if options["as_json"]:
        print_json(result.to_dict())
    else:
        click.echo("" if options["as_csv"] else result.stdout, nl=False)
        tell(result.stderr.rstrip(), *wording.remarks(result))
        tell(wording.row_summary(result, f"executor undo {result.id}"))
    return result.status


@sql_command.command("schema")
@_database_argument
@_connection_options
def show_schema(database: str, **options: Any) -> None:
    """Describe the tables and views."""
    with open_database(database, options) as db:
        schema = db.schema()
    if options["as_json"]:
        print_json([asdict(table) for table in schema])
    else:
        click.echo(printable(str(schema)))


@sql_command.command("verify")
@_database_argument
@_connection_options
def show_verification(database: str, **options: Any) -> None:
    """Show what the login can do beyond its database, or the checks of SQLite's sandbox."""
    with open_database(database, options) as db:
        verification = db.verify()
    if options["as_json"]:
        print_json(verification.to_dict())
        return
    for check in verification.checks:
        click.echo(printable(f"{check.status:<12}  {check.name}: {check.observed}"))


@sql_command.command("log")
@_database_argument
@limit_option("Entries")
@_connection_options
def show_log(database: str, limit: int, **options: Any) -> None:
    """List the writes that were committed, newest first."""
    with open_database(database, options) as db:
        entries = db.log(limit or None)
    if options["as_json"]:
        print_json([asdict(entry) for entry in entries])
        return
    for entry in entries:
        click.echo(wording.log_line(entry, sql=True))


def undo_sql(id: str | None, url: str | None, as_json: bool, **options: Any) -> None:
    """No record holds a password. $EXECUTOR_DATABASE supplies it, if it names the same database and role."""
    from_variable = os.environ.get(_VARIABLE)
    if url is None and id is not None:
        url = executor.Database.url_of(id)
        if url and from_variable and parse_address(from_variable).url == url:
            url = from_variable
    if not (url := url or from_variable):
        raise InputError(
            f"no SQL action has the id {id}." if id else f"give an ID or --database, or set ${_VARIABLE}."
        )
    try:
        with open_database(url, options) as db:
            entry = db.undo(id)
    except executor.DatabaseUnavailable as error:
        advice = "\nTo give the whole URL: executor sql undo ID --database URL"
        raise executor.DatabaseUnavailable(f"{error}{advice}") from None
    if as_json:
        print_json(asdict(entry))
    else:
        click.echo(wording.undo_summary(entry, sql=True))


@sql_command.command("undo")
@click.argument("id", required=False)
@click.option("--database", "url", metavar="URL", help=f"Default: the one that ID ran on, else ${_VARIABLE}.")
@_connection_options
def undo_write(id: str | None, url: str | None, **options: Any) -> None:
    """Take back one committed write. Without ID: the last one, so repeating it walks back."""
    undo_sql(id, url, **options)


@sql_command.command("setup")
@_database_argument
@click.option("--schema", default="public", show_default=True, help="The PostgreSQL schema to open to them.")
@click.option(
    "--prefix", default="agent", show_default=True, help="The roles are PREFIX_reader and PREFIX_writer."
)
@json_option
def print_setup(database: str, schema: str, prefix: str, as_json: bool) -> None:
    """Print the SQL for a least-privileged reader and writer, with new passwords. Connects to nothing."""
    script = executor.Database.setup_sql(database, schema, prefix)
    if as_json:
        print_json({"sql": script})
    else:
        click.echo(script, nl=False)
