"""Undo beside programs that keep files open."""

import fcntl
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import pytest

from executor import JournalError, UndoConflict
from executor.model.changes import Gap, Uncovered
from executor.workspace.tree import holders
from executor.workspace.tree.writer import TreeWriter
from tests.workspace.journal.harness import shell, snapshot

CONNECT = "import os, sqlite3; db = sqlite3.connect('app.db', isolation_level=None); "
READ = CONNECT + "db.execute('SELECT * FROM notes').fetchall()"


@pytest.fixture
def watch():
    return True


@pytest.fixture(params=["proc", "lsof"])
def either_way(request, monkeypatch):
    if request.param == "lsof":
        if not any(map(os.path.exists, ("/usr/bin/lsof", "/usr/sbin/lsof"))):
            pytest.skip("needs lsof")
        monkeypatch.setattr(holders, "_has_proc", lambda: False)


def python(root, code):
    return subprocess.run([sys.executable, "-Sc", code], cwd=root, capture_output=True, text=True)


def insert(root, text, mode="WAL", then="db.close()"):
    statements = (f"PRAGMA journal_mode = {mode}", "CREATE TABLE IF NOT EXISTS notes (text)")
    code = "; ".join(
        f'db.execute("{each}")' for each in (*statements, f"INSERT INTO notes VALUES ('{text}')")
    )
    assert python(root, f"{CONNECT}{code}; {then}").returncode == 0


def rows(root):
    with closing(sqlite3.connect(root / "app.db")) as db:
        return [text for (text,) in db.execute("SELECT text FROM notes")]


@contextmanager
def program(root, code):
    command = [sys.executable, "-Sc", f"{code}; print(flush=True); import sys; sys.stdin.read()"]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        yield process


@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
def test_an_open_database_is_refused_until_its_program_ends(root, start, either_way, mode):
    insert(root, "before", mode)
    session = start()
    with session.action() as action:
        insert(root, "sandbox", mode)
    with program(root, READ) as process, pytest.raises(UndoConflict, match=rf"python.*\(pid {process.pid}\)"):
        session.undo(action)
    session.undo(action)
    assert rows(root) == ["before"]


def test_skipping_leaves_all_the_files_of_an_open_database(root, start):
    insert(root, "before")
    with program(root, READ):
        session = start()
        with session.action() as action:
            insert(root, "sandbox")
            (root / "other").touch()
        state = snapshot(root)
        session.undo(action, skip_conflicts=True)
        del state["other"]
        assert snapshot(root) == state


def test_an_action_that_only_read_an_open_database_goes_back(root, start):
    insert(root, "before")
    with program(root, READ):
        session = start()
        with session.action() as action:
            python(root, READ)
            shell(root, "touch other; printf x | dd of=app.db-shm bs=1 seek=30000 conv=notrunc")
        assert [change.path for change in session.undo(action).changes] == ["other"]


KILLED = "os._exit(0)"


@pytest.mark.parametrize(
    ("first", "action", "later", "expected"),
    [
        (KILLED, KILLED, "db.close()", ["first", "action", "later"]),
        ("db.close()", KILLED, "db.close()", ["first", "action", "later"]),
        ("db.close()", "db.close()", KILLED, ["first", "action", "later"]),
        (KILLED, "db.close()", "db.close()", ["first", "action", "later"]),
        (KILLED, None, "db.close()", ["later"]),
    ],
)
def test_a_log_and_a_database_of_different_ages_never_meet(root, start, first, action, later, expected):
    insert(root, "first", then=first)
    session = start()
    with session.action() as action_id:
        insert(root, "action", then=action) if action else (root / "app.db-wal").unlink()
    insert(root, "later", then=later)
    state = snapshot(root)
    with pytest.raises(UndoConflict):
        session.undo(action_id)
    session.undo(action_id, skip_conflicts=True)
    assert snapshot(root) == state
    assert rows(root) == expected


def test_undoing_in_order_walks_back_through_checkpoints(root, start):
    insert(root, "first")
    session = start()
    for ending in (KILLED, KILLED, "db.close()", KILLED):
        with session.action():
            insert(root, "action", then=ending)
    for _ in range(4):
        session.undo()
    assert rows(root) == ["first"]


def test_a_log_does_not_come_back_beside_a_database_that_failed_to(root, start, monkeypatch):
    insert(root, "first", then=KILLED)
    session = start()
    with session.action():
        insert(root, "action")
    write, failures = TreeWriter.write, [OSError("no room")]

    def fail_once(descriptor, blocks):
        if failures:
            raise failures.pop()
        write(descriptor, blocks)

    monkeypatch.setattr(TreeWriter, "write", staticmethod(fail_once))
    with pytest.raises(JournalError, match="incomplete"):
        session.undo()
    assert set(snapshot(root)) == {"app.db"}
    session.undo()
    assert rows(root) == ["first"]


def test_a_deleted_database_is_not_kept_open(root, start):
    session = start()
    session.run("echo 1 > app.db")
    session.run("rm app.db")
    assert not [
        n for n in os.listdir("/dev/fd") if os.path.realpath(f"/dev/fd/{n}").startswith(f"{root}/app")
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_deleted_database_comes_back_with_a_note_on_its_program(root, start):
    insert(root, "first")
    with program(root, READ) as process:
        session = start()
        (note,) = session.undo(session.run("rm app.db*")).notes
    assert f"(pid {process.pid}) still uses the deleted file" in note
    assert rows(root) == ["first"]


def test_naming_a_database_takes_its_log_back_too(root, start):
    insert(root, "first", then=KILLED)
    session = start()
    session.run("rm app.db*")
    session.undo(paths=["app.db"])
    assert rows(root) == ["first"]


@pytest.mark.parametrize(
    ("path", "content", "mode", "blocks"),
    [
        ("server.log", "text", "a", False),
        ("server.log", r"\0", "r+", False),
        ("output", r"\0", "a+", False),
        ("picture", r"\0", "r", False),
        ("store.bin", r"\0", "r+", True),
        ("db.json", "{}", "r+", True),
        ("appendonly.aof", "text", "a", True),
        ("cluster/base/1", "text", "r", True),
    ],
)
def test_which_open_files_block_an_undo(root, start, either_way, path, content, mode, blocks):
    shell(root, "mkdir -p cluster/base; echo 15 > cluster/PG_VERSION")
    session = start()
    session.run(f"printf '{content}' > {path}")
    with program(root, f"file = open({path!r}, {mode!r})"):
        session.undo(skip_conflicts=blocks)
    assert (root / path).exists() == blocks


def test_a_link_to_the_outside_is_not_broken_under_a_program(scratch, root, start):
    insert(root, "first", "DELETE")
    os.link(root / "app.db", scratch / "other.db")
    with program(root, READ):
        assert start().sync().uncovered == (Uncovered("app.db", Gap.LINKED_OUTSIDE),)
    assert (root / "app.db").samefile(scratch / "other.db")


def is_locked(root, name):
    code = f"import fcntl; fcntl.lockf(open({name!r}, 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    return "BlockingIOError" in python(root, code).stderr


def test_reading_a_locked_file_keeps_the_lock_and_leaks_no_descriptors(root, start):
    session = start()
    session.sync()
    with open(root / "held", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        counts = set()
        for number in range(5):
            print(number, file=file, flush=True)
            session.sync()
            with session.tree.folders() as folders, open(folders.open_file(b"held")) as copy:
                assert copy.read().split() == [str(each) for each in range(number + 1)]
            counts.add(sum(os.path.realpath(f"/dev/fd/{n}") == file.name for n in os.listdir("/dev/fd")))
        session.close()
        assert is_locked(root, "held")
    assert len(counts) == 1


def test_a_lock_that_is_taken_while_the_file_is_read_is_kept(root, start):
    (root / "held").write_text("text")
    with start().tree.folders() as folders, folders.reading(b"held"):
        late = os.open(root / "held", os.O_RDWR)
        fcntl.lockf(late, fcntl.LOCK_EX)
    assert is_locked(root, "held")
    os.close(late)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/locks")
def test_a_thread_that_keeps_reconnecting_never_loses_its_lock(root, start):
    insert(root, "first", "DELETE")
    session, lost, inode = start(), [], (root / "app.db").stat().st_ino

    def work():
        for _ in range(100):
            with closing(sqlite3.connect(root / "app.db", isolation_level=None)) as db:
                db.executescript("PRAGMA synchronous = OFF; BEGIN IMMEDIATE; INSERT INTO notes VALUES (1)")
                with open("/proc/locks") as locks:
                    lost.append(f":{inode} " not in locks.read())
                db.execute("COMMIT")

    thread = threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        session.sync()
    assert lost == [False] * 100
