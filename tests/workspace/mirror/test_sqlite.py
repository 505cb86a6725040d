"""A SQLite database that programs at both ends use: nothing is torn, and no commit is lost."""

import os
import random
import shutil
import sqlite3
from contextlib import ExitStack, closing

import pytest

from executor.workspace.mirror import sqlite_files
from executor.workspace.mirror.original import CONFLICT
from tests.sqlite_app import App, rows_in
from tests.support import write
from tests.workspace.mirror.pair import paired

MODES = ["delete", "persist", "wal"]
SPILLING = (
    "PRAGMA cache_size=5; BEGIN; UPDATE t SET name='unfinished'; INSERT INTO t VALUES('x', zeroblob(300000))"
)


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda root, mode: stack.enter_context(App(root / "app.db", mode))


@pytest.fixture(params=["to the sandbox", "to the workspace"])
def ends(request, pair):
    return (pair.here, pair.there) if request.param == "to the sandbox" else (pair.there, pair.here)


@pytest.mark.parametrize("mode", MODES)
def test_programs_that_keep_it_open_see_each_others_commits(pair, start, mode):
    ours = start(pair.here, mode)
    ours.add("0")
    pair.push()
    theirs = start(pair.there, mode)
    for number, (writer, reader) in enumerate([(theirs, ours), (ours, theirs)] * 2, 1):
        writer.add(str(number))
        pair.sync()
        assert reader.names() == [str(each) for each in range(number + 1)]
    theirs.run("ALTER TABLE t ADD COLUMN extra DEFAULT 7")
    pair.sync()
    assert (ours.run("SELECT DISTINCT extra FROM t"), pair.original.refusals) == ([[7]], [])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_killed", [False, True])
def test_an_unfinished_transaction_does_not_travel(pair, ends, start, mode, is_killed):
    source, target = ends
    app = start(source, mode)
    app.add("committed")
    app.run(SPILLING)
    if is_killed:
        app.kill()
    pair.sync()
    assert os.listdir(target) == ["app.db"]
    assert rows_in(target / "app.db") == ["committed"]
    if not is_killed:
        app.run("COMMIT")
        pair.sync()
        assert rows_in(target / "app.db") == ["unfinished", "x"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("stays_open", [False, True])
def test_when_both_commit_the_persons_stands_and_the_sandboxs_is_beside_it(pair, start, mode, stays_open):
    ours = start(pair.here, mode)
    pair.push()
    theirs = start(pair.there, mode)
    ours.add("person")
    theirs.add("agent")
    if not stays_open:
        ours.close()
        theirs.close()
    pair.push()
    pair.sync()
    [beside] = pair.told(CONFLICT)
    for root in (pair.here, pair.there):
        assert (rows_in(root / "app.db"), rows_in(root / beside)) == (["person"], ["agent"])


def test_reading_and_checkpoints_are_no_change(pair, start):
    ours = start(pair.here, "wal")
    ours.add("0")
    pair.push()
    theirs = start(pair.there, "wal")
    assert theirs.names() == ["0"]
    pair.sent.clear()
    pair.sync()
    assert pair.sent == []
    ours.run("PRAGMA wal_checkpoint(TRUNCATE)")
    theirs.add("1")
    pair.sync()
    assert (ours.names(), pair.original.refusals) == (["0", "1"], [])


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database_at_rest_arrives_byte_for_byte(pair, ends, start, mode):
    """Otherwise git would find a tracked one modified."""
    source, target = ends
    for sql in ("SELECT 1", "INSERT INTO t VALUES('a', zeroblob(90000))", "DELETE FROM t; VACUUM"):
        with App(source / "app.db", mode) as app:
            app.run(sql)
        pair.sync()
        assert (target / "app.db").read_bytes() == (source / "app.db").read_bytes()
        assert os.listdir(target) == ["app.db"]


def test_a_database_that_is_made_anew_does_not_meet_the_old_log(pair, start):
    ours = start(pair.here, "wal")
    ours.add("old")
    pair.push()
    ours.kill()
    (pair.there / "app.db").unlink()
    pair.sync()
    assert os.listdir(pair.here) == []
    start(pair.there, "wal").add("new")
    pair.sync()
    assert rows_in(pair.here / "app.db") == ["new"]


def test_a_commit_that_is_only_in_the_log_keeps_the_database_from_deletion(pair, start):
    ours = start(pair.here, "wal")
    pair.push()
    ours.add("person")
    (pair.there / "app.db").unlink()
    pair.sync()
    assert rows_in(pair.here / "app.db") == rows_in(pair.there / "app.db") == ["person"]


def test_the_callers_own_connection_keeps_its_locks(pair, start):
    start(pair.here, "wal").close()
    with closing(sqlite3.connect(pair.here / "app.db", isolation_level=None)) as own:
        own.execute("INSERT INTO t VALUES('own', '')")
        pair.push()
        start(pair.there, "wal").add("agent")
        pair.sync()
        # The last to close deletes the log, if it finds no other's lock.
        start(pair.here, "wal").close()
        assert (pair.here / "app.db-wal").exists()
        assert own.execute("SELECT count(*) FROM t").fetchall() == [(2,)]


def test_files_that_are_only_named_like_a_journal_travel(pair):
    write(pair.here, {"travel": "", "travel-journal": "Day one", "notes": "x", "notes-wal": "y"})
    pair.push()
    assert sorted(os.listdir(pair.there)) == sorted(os.listdir(pair.here))


@pytest.mark.parametrize("writes", range(3))
def test_sqlite_repairs_a_write_that_was_cut_short(tmp_path, monkeypatch, writes):
    with App(tmp_path / "app.db", "delete") as app:
        app.add("old")
    shutil.copy(tmp_path / "app.db", tmp_path / "new")
    with App(tmp_path / "new", "delete") as app:
        app.run("UPDATE t SET name='new', data=randomblob(3000000)")
    left = iter(range(writes + 1, 0, -1))

    def write_then_fail(descriptor, data, offset):
        os.pwrite(descriptor, data, offset)
        if next(left) == 1:
            raise OSError("the disk is full")

    with open(tmp_path / "app.db", "rb") as file:
        expected = sqlite_files.content_digest(file.fileno())
    monkeypatch.setattr(sqlite_files, "_write", write_then_fail)
    with pytest.raises(OSError, match="the disk is full"):
        sqlite_files.write_image(bytes(tmp_path / "app.db"), bytes(tmp_path / "new"), expected, False, 1)
    assert rows_in(tmp_path / "app.db") == ["old"]


@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_work_and_exchanges_tears_a_database_or_loses_a_commit(seed):
    chance, mode = random.Random(seed), MODES[seed % 3]
    with paired(watch=bool(seed % 2)) as pair, ExitStack() as stack:

        def start(root):
            return stack.enter_context(App(root / "app.db", mode))

        apps = {pair.here: start(pair.here)}
        pair.push()
        apps[pair.there] = start(pair.there)
        added = {root: set() for root in apps}
        for step in range(50):
            root, action = chance.choice(list(apps)), chance.choice("aaaxxxxcrkv")
            if action == "a":
                apps[root].add(str(step))
                added[root].add(str(step))
            elif action == "x":
                (pair.pull if root == pair.here else pair.push)()
                assert apps[root].run("PRAGMA integrity_check") == [["ok"]]
            elif action in "cv":
                apps[root].run("PRAGMA wal_checkpoint(RESTART)" if action == "c" else "VACUUM")
            else:
                if action == "k":
                    apps[root].run(SPILLING)
                (apps[root].kill if action == "k" else apps[root].close)()
                apps[root] = start(root)
        pair.sync()
        assert added[pair.here] <= set(apps[pair.here].names()) == set(apps[pair.there].names())
        everywhere = {name for path in ("app.db", *pair.told(CONFLICT)) for name in rows_in(pair.here / path)}
        assert everywhere == added[pair.here] | added[pair.there]
