"""A command that erases the project's database is local, until a server is in reach."""

import sqlite3
from contextlib import closing

import pytest

from tests.proxy.fixtures import NETWORKED, own_settings  # noqa: F401
from tests.support import write

on_the_host = pytest.mark.parametrize("runtime", ["bubblewrap"])
DEFAULT = 'extends = "default"\n'
SERVICE = "[[profiles.networked.services]]\nport = 5432\n"
MIGRATIONS = [
    "python manage.py flush --noinput",
    "uv run python manage.py reset_db",
    "alembic downgrade base",
    "flask db downgrade",
    "npx prisma migrate reset --force",
    "pnpm exec prisma db push --force-reset",
    "bin/rails db:rollback",
    "bundle exec rake db:drop",
    "npx knex migrate:rollback --all",
    "npx sequelize-cli db:migrate:undo",
    "npx typeorm migration:revert",
    "npx drizzle-kit push --force",
    "php artisan migrate:fresh",
    "mix ecto.reset",
    "dotnet ef database drop",
    "diesel migration redo",
    "diesel database reset --database-url app.db",
    "sqlx database reset -y",
    "goose sqlite3 app.db down",
    "migrate -database sqlite3://app.db -path m down",
    "dbmate rollback",
    "flyway clean",
    "bash -c 'cd api && alembic downgrade -1'",
]


def test_a_flush_of_a_sqlite_file_runs_and_is_undone(box, project):
    def query(text):
        with closing(sqlite3.connect(project / "db.sqlite3", isolation_level=None)) as db:
            return db.execute(text).fetchall()

    flush = (
        "import sqlite3\nwith sqlite3.connect('db.sqlite3') as db:\n    db.execute('DELETE FROM orders')\n"
    )
    write(project, {"manage.py": flush})
    query("CREATE TABLE orders AS SELECT 7 AS id")
    result = box.run("python3 manage.py flush --noinput")
    assert (result.exit_code, result.contained, result.plan.undoable) == (0, True, True), result
    assert query("SELECT id FROM orders") == []
    box.undo(result.id)
    assert query("SELECT id FROM orders") == [(7,)]


def decisions(box, commands):
    return {command: box.plan(command).decision for command in commands}


@on_the_host
@pytest.mark.parametrize(
    ("settings", "decision"),
    [
        (DEFAULT, "run"),
        ('extends = "strict"\n', "ask"),
        ('extends = "read-only"\n', "deny"),
        (DEFAULT + SERVICE, "deny"),
        (NETWORKED + SERVICE, "ask"),
    ],
)
def test_each_migration_tool_is_gated_by_what_is_in_reach(open_box, settings, decision):
    assert decisions(open_box(settings=settings), MIGRATIONS) == dict.fromkeys(MIGRATIONS, decision)


@on_the_host
def test_a_network_in_reach_gates_it_too(open_box):
    tunnel = '[[profiles.networked.hosts]]\nurl = "tcp://db.test:5432"\n'
    for settings, decision in ((NETWORKED, "ask"), (DEFAULT + tunnel, "deny")):
        assert open_box(settings=settings).plan("alembic downgrade base").decision == decision


@on_the_host
def test_what_is_plainly_elsewhere_stays_denied(box):
    commands = [
        "migrate -database postgres://db.test/app -path m drop",
        "ssh db.test alembic downgrade base",
        'ssh "$(cat host)" alembic downgrade base',
        "docker exec web python manage.py flush",
        'psql -h "$(cat host)" -c "DROP TABLE t"',
        "alembic downgrade base && git push",
    ]
    assert decisions(box, commands) == dict.fromkeys(commands, "deny")


@on_the_host
def test_only_what_destroys_data_in_a_service_is_asked_about(open_box):
    box = open_box(settings=NETWORKED + SERVICE)
    asked = ["psql -c 'DROP TABLE t'", "psql -c 'DELETE FROM t'", "dropdb app", "redis-cli flushall"]
    run = [
        "psql -c 'SELECT 1'",
        "psql -c 'INSERT INTO t VALUES (1)'",
        "redis-cli set a 1",
        "pytest",
        "createdb x",
    ]
    assert decisions(box, asked + run) == dict.fromkeys(asked, "ask") | dict.fromkeys(run, "run")
    assert "localhost:5432" in box.plan("dropdb app").reason
