"""git and SQLite at work in the sandbox and on the host at the very same time."""

import random
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.sqlite_app import App, rows_in
from tests.support import await_jobs, git, ok, repository, told, write

COMMITS = """
for n in $(seq 25); do
    echo $n > agent-$n
    git add agent-$n && git commit -qm "agent $n" && echo "agent $n" >> /tmp/done
    ((n % 10)) || git gc -q
    sleep 0.0$((n % 7))
done 2>/dev/null; touch finished
"""
INSERTS = """python3 -c '
import sqlite3, time
db = sqlite3.connect("app.db", isolation_level=None, timeout=60)
for n in range(40):
    db.execute("INSERT INTO t VALUES(?, randomblob(9000))", [f"agent {n}"])
    assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    time.sleep(n % 7 / 60)
open("sound", "w")
'; touch finished"""
CHECK = """python3 -c '
import sqlite3
db = sqlite3.connect("app.db")
print(*db.execute("PRAGMA integrity_check").fetchone(), *db.execute("SELECT sum(n) FROM accounts").fetchone())'"""
TRANSFERS = """
import itertools, select, sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=60)
db.execute("PRAGMA wal_autocheckpoint=20")
for turn in itertools.count():
    db.executescript(f'''BEGIN; UPDATE accounts SET n = n + 1, data = randomblob(3000) WHERE rowid = {turn % 500 + 1};
        UPDATE accounts SET n = n - 1 WHERE rowid = {turn * 7 % 500 + 1}; COMMIT''')
    if select.select([sys.stdin], [], [], 0.001)[0]:
        break
"""


def test_a_persons_commit_during_a_commands_stands_and_the_result_names_the_other(open_box, project):
    repository(project, {"a": "1"})

    def commit(*_):
        git(project, "commit", "-q", "--allow-empty", "-m", "person")

    box = open_box()
    with box._provider.watcher.lock:
        sound = box._provider.shell.sandbox.mirror.pull
        box._provider.shell.sandbox.mirror.pull = lambda *options: (commit(), sound(*options))[1]
    result = box.run("echo 2 > a; git commit -qam agent")
    box._provider.shell.sandbox.mirror.pull = sound
    [kept] = git(project, "branch", "--list", "main.sandbox-*").split()
    assert kept in told(result)
    ok(box, f"git checkout -q a; git cherry-pick {kept}")
    assert git(project, "log", "--format=%s").split() == ["agent", "person", "Start"]
    assert git(project, "status", "--porcelain") == ""


def test_a_job_and_a_person_commit_switch_and_collect_without_loss(open_box, project):
    repository(project, {".gitignore": "finished"})
    box, chance, made = open_box(), random.Random(1), []
    ok(box, f"({COMMITS}) &")
    while not (project / "finished").exists():
        name = f"person-{len(made)}"
        # Git gives up when it finds a lock, as it does beside any other git.
        with suppress(subprocess.CalledProcessError):
            write(project, {name: name})
            git(project, "add", name)
            git(project, "commit", "-qm", name)
            made.append(name)
            git(project, *chance.choice([["gc"], ["status"], ["switch", "-c", name], ["switch", "main"]]))
        time.sleep(chance.random() / 3)
    await_jobs(box)
    done = ok(box, "git fsck --no-dangling >&2 && cat /tmp/done").splitlines()
    git(project, "fsck")
    assert done
    assert made
    assert {*done, *made} <= set(git(project, "log", "--branches", "--format=%s").splitlines())
    assert ok(box, "git for-each-ref") == git(project, "for-each-ref")


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_job_and_an_application_write_one_database_without_loss(open_box, project, mode):
    with App(project / "app.db", mode) as app:
        box, chance, made = open_box(), random.Random(1), []
        ok(box, f"({INSERTS}) &")
        while not (project / "finished").exists():
            made.append(f"person {len(made)}")
            app.add(made[-1])
            assert app.run("PRAGMA integrity_check") == [["ok"]]
            time.sleep(chance.random())
        await_jobs(box)
        assert (project / "sound").exists()
        assert set(made) <= set(app.names())
        kept = [path for path in project.glob("app.db.sandbox-*") if path.name.count("-") == 1]
        everywhere = {name for path in (project / "app.db", *kept) for name in rows_in(path)}
        assert everywhere == {*made, *(f"agent {n}" for n in range(40))}


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_commands_read_whole_transactions_of_an_application_that_never_rests(open_box, project, mode):
    with App(project / "app.db", mode) as app:
        rows = "WITH r(i) AS (SELECT 1 UNION SELECT i + 1 FROM r LIMIT 500) SELECT 0 n, randomblob(3000) data FROM r"
        app.run(f"CREATE TABLE accounts AS {rows}")
    box = open_box()
    with subprocess.Popen(
        [sys.executable, "-c", TRANSFERS, project / "app.db"], stdin=subprocess.PIPE
    ) as writer:
        results = [box.run(CHECK) for _ in range(8)]
    assert writer.returncode == 0
    assert [(result.stdout, result.changes, result.notices) for result in results] == [("ok 0\n", (), ())] * 8


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_migration_reaches_the_running_application_and_can_be_undone_once_that_stops(
    open_box, project, mode
):
    migrate = (
        """python3 -c 'import sqlite3; sqlite3.connect("app.db").execute("ALTER TABLE t RENAME TO u")'"""
    )
    with App(project / "app.db", mode) as app:
        app.add("precious")
    box = open_box()
    with App(project / "app.db") as app:
        assert app.names() == ["precious"]
        ok(box, migrate)
        assert app.run("SELECT name FROM sqlite_master") == [["u"]]
    if mode == "delete":
        box.undo()
        assert rows_in(project / "app.db") == ["precious"]
