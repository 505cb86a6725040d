"""`executor sql`, as a real process."""

import csv
import io
import json
import os
import subprocess
import sys

import pytest

from tests.sql.stores import SHOP, SqliteStore


@pytest.fixture
def shop(project):
    store = SqliteStore(project)
    store.script(SHOP)
    yield store
    store.own.close()


@pytest.fixture
def cli(project):
    def call(*arguments, stdin="", **environment):
        return subprocess.run(
            [sys.executable, "-m", "executor", *arguments],
            cwd=project,
            input=stdin,
            capture_output=True,
            text=True,
            env=os.environ | environment,
        )

    return call


def test_a_write_says_how_to_undo_it(shop, cli):
    before = shop.dump()
    done = cli("sql", "shop.db", "DELETE FROM orders WHERE id = ? RETURNING total", "-p", "1")
    assert (done.returncode, done.stdout.split()) == (0, ["total", "-----", "10"]), done.stderr
    assert "committed: notes: 2 updated; orders: 1 deleted." in done.stderr
    undone = cli(*done.stderr.split("To take it back: executor ")[1].split())
    assert (undone.returncode, shop.dump()) == (0, before), undone.stderr
    assert json.loads(cli("sql", "log", "shop.db", "--json").stdout)[0]["undone"]


def test_a_held_write_runs_once_it_is_approved(shop, cli):
    shop.fill("jobs", 200)
    script = "\ufeff-- all of them\r\nDELETE FROM jobs;\r\n"
    held = cli("sql", "-", "--json", stdin=script, EXECUTOR_DATABASE=shop.url)
    result = json.loads(held.stdout)
    assert (held.returncode, result["state"], result["counts"][0]["deleted"]) == (75, "rolled_back", 200)
    assert cli("approve", result["approval_id"]).returncode == 0
    assert cli("sql", shop.url, "-", stdin=script).returncode == 0
    assert shop.value("SELECT count(*) FROM jobs") == 0


def test_a_cell_is_neither_a_formula_nor_a_terminal_command(shop, cli):
    sql = "SELECT '=1+1' AS \"@a\", -5, ' +x', 'a,\"b' || char(27), NULL, x'00ff'"
    rows = list(csv.reader(io.StringIO(cli("sql", shop.url, sql, "--csv").stdout)))
    assert (rows[0][0], rows[1]) == ("'@a", ["'=1+1", "-5", "' +x", 'a,"b\x1b', "", "\\x00ff"])
    assert "\x1b" not in cli("sql", shop.url, sql).stdout


def test_statuses_and_errors(shop, cli):
    failed = cli("sql", shop.url, "SELECT * FROM nowhere")
    assert failed.returncode == 1 and "no such table" in failed.stderr
    assert cli("sql", shop.url, "DELETE FROM notes", "--policy", "read-only").returncode == 126
    for arguments, saying in [
        (["SELECT 1"], "give the database"),
        (["oracle://u:hunter2@h/d", "SELECT 1"], "neither"),
    ]:
        wrong = cli("sql", *arguments)
        assert wrong.returncode == 125 and saying in wrong.stderr and "hunter2" not in wrong.stderr


def test_setup_prints_roles_and_connects_to_nothing(cli):
    script = cli("sql", "setup", "postgresql:///my%22shop", "--prefix", "bot").stdout
    assert "CREATE ROLE bot_reader LOGIN" in script and 'DATABASE "my""shop"' in script
