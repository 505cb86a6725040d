"""A forked child keeps nothing of its parent's alive, ends nothing of its parent's, and can work on its own."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from textwrap import dedent

import pytest

from executor import Evidence, History, Sandbox
from executor.util.locks import LockFile
from tests.sql.conftest import mariadb_instance, mysql, postgres, postgres_cluster, shop, sqlite  # noqa: F401

pytestmark = pytest.mark.timeout(120)

PRELUDE = """
import gc, os, sys, threading, time, warnings
from executor import Database, JournalError, Sandbox

warnings.simplefilter("ignore", DeprecationWarning)

def fork_a_sleeper(*_):
    "Names the child, and waits to be killed."
    # The child speaks, so that it has let go of what it inherited by then.
    if not os.fork():
        print(os.getpid(), flush=True)
    time.sleep(100)
    os._exit(0)

def in_a_child(work=lambda: None):
    "The child leaves as a program does: it unwinds, collects garbage and runs its exit handlers."
    if not (child := os.fork()):
        work()
        gc.collect()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def command(script, *arguments):
    return [sys.executable, "-c", PRELUDE + dedent(script), *map(str, arguments)]


def run(script, *arguments):
    done = subprocess.run(command(script, *arguments), capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")


@contextmanager
def orphan_of(script, *arguments):
    """The script's process is killed as soon as it has forked. Its child lives for the block."""
    with subprocess.Popen(command(script, *arguments), stdout=subprocess.PIPE) as owner:
        try:
            child = int(owner.stdout.readline())
        finally:
            owner.kill()
    try:
        yield
    finally:
        os.kill(child, signal.SIGKILL)


def locked_paths(folder):
    found = []
    for path in folder.rglob("*"):
        with suppress(OSError), LockFile(str(path), os.O_RDONLY) as lock:
            if not lock.try_acquire():
                found.append(path)
    return found


# The parent dies


def test_no_lock_of_a_dead_sandbox_stays_held(project, runtime, state_home):
    (project / "notes").write_text("draft")
    script = """
        box = Sandbox(sys.argv[1], runtime=sys.argv[2])
        box.run("sleep 100 &")
        box.run("rm notes; echo removed; sleep 100", on_output=fork_a_sleeper)
    """
    with orphan_of(script, project, runtime):
        assert locked_paths(state_home) == []
        History(project).undo()
        assert (project / "notes").read_text() == "draft"
        assert "lost" in [record.get("outcome") for record in Evidence().records()]
        with Sandbox(project, runtime=runtime):
            assert len(os.listdir(state_home / "sandboxes" / runtime)) == 1


@pytest.mark.parametrize(
    "holding",
    [
        "from executor.evidence.writer import EvidenceWriter; lock = EvidenceWriter().chain.lock",
        "from executor.runtimes.images import _build_lock; lock = _build_lock(print)",
        "from executor.sql.ledger import Ledger, JournalLimits; lock = Ledger('db', JournalLimits()).undoing()",
    ],
    ids=["evidence", "image", "ledger"],
)
def test_a_brief_lock_dies_with_its_holder_too(holding, state_home):
    with orphan_of(f"{holding}\nwith lock: fork_a_sleeper()"):
        assert locked_paths(state_home) == []


IN_A_TRANSACTION = """
    from executor.sql.ledger import EntryWriter

    def while_writing(work):
        "Once the rows are changed and locked, and before the commit."
        seal = EntryWriter.seal
        EntryWriter.seal = lambda *arguments: (work(), seal(*arguments))

    db = Database(sys.argv[1], runtime="bubblewrap")
"""


def test_a_dead_owners_transaction_is_rolled_back(shop):  # noqa: F811
    script = """
    while_writing(fork_a_sleeper)
    db.run("UPDATE orders SET total = 11 WHERE id = 1")
    """
    patience = {
        "sqlite": "PRAGMA busy_timeout = 20000",
        "postgres": "SET lock_timeout = '20s'",
        "mysql": "SET innodb_lock_wait_timeout = 20",
    }
    with orphan_of(IN_A_TRANSACTION + script, shop.url):
        shop.script(patience[shop.dialect])
        shop.script("UPDATE orders SET total = total + 5 WHERE id = 1")
        assert shop.value("SELECT total FROM orders WHERE id = 1") == 15


# The child ends


def test_a_child_that_exits_leaves_the_sandbox_as_it_was(project, runtime, state_home):
    script = """
        from executor.util.locks import LockFile

        with Sandbox(sys.argv[1], runtime=sys.argv[2]) as box:
            box.run("echo kept > /tmp/scratch; echo first > file; sleep 100 &")
            files = lambda: {os.path.join(top, name) for top, _, names in os.walk(sys.argv[3]) for name in names}
            before = {path for path in files() if not path.endswith(("-wal", "-shm"))}
            in_a_child()
            assert before <= files()
            (jobs,) = (path for path in before if path.endswith("journal.jobs"))
            assert not LockFile(jobs).try_acquire()
            assert box.run("cat /tmp/scratch; jobs | wc -l; echo second > file").stdout.split() == ["kept", "1"]
            box.undo()
    """
    run(script, project, runtime, state_home)
    assert (project / "file").read_text() == "first\n"
    assert Evidence().verify().valid


def test_a_child_that_exits_leaves_the_connection_as_it_was(shop):  # noqa: F811
    script = """
        with Database(sys.argv[1], runtime="bubblewrap", approver=lambda request: True) as db:
            db.run("SELECT 1")
            in_a_child()
            assert db.run("UPDATE orders SET total = 11 WHERE id = 1").status == 0
    """
    run(script, shop.url)
    assert shop.value("SELECT total FROM orders WHERE id = 1") == 11


@pytest.mark.parametrize("shop", ["sqlite", "postgres"], indirect=True)
def test_a_child_that_exits_during_a_write_leaves_it_whole(shop):  # noqa: F811
    script = """
    reached, forked, results = threading.Event(), threading.Event(), []
    while_writing(lambda: (reached.set(), forked.wait()))
    thread = threading.Thread(target=lambda: results.append(db.run("UPDATE orders SET total = 11 WHERE id = 1")))
    thread.start()
    reached.wait()
    in_a_child()
    forked.set()
    thread.join()
    assert db.run("SELECT total FROM orders WHERE id = 1").rows[0] == (11,)
    db.undo(results[0].id)
    """
    run(IN_A_TRANSACTION + script, shop.url)
    assert shop.value("SELECT total FROM orders WHERE id = 1") == 10


def test_a_child_does_not_hold_up_a_statement_of_mysql(mysql):  # noqa: F811
    script = """
        db = Database(sys.argv[1])
        children = []

        def fork(*_):
            children.append(os.fork() or (time.sleep(100), os._exit(0)))

        try:
            assert db.run("SELECT 1", timeout=20, on_rows=fork).status == 0
        finally:
            for child in children:
                os.kill(child, 9)
    """
    run(script, mysql.url)


# The child works on its own


def test_a_childs_history_outlasts_the_parents_closing(project):
    """With an inherited connection, the child would write to a log that the parent deleted on closing."""
    script = """
        import multiprocessing
        forking = multiprocessing.get_context("fork")
        opened, closed = forking.Event(), forking.Event()

        def work():
            own = Sandbox(sys.argv[1], runtime="bubblewrap")
            own.run("touch second")
            time.sleep(1)
            opened.set()
            closed.wait()
            own.run("touch third")
            os._exit(0)

        with Sandbox(sys.argv[1], runtime="bubblewrap") as box:
            box.run("touch first")
            child = forking.Process(target=work)
            child.start()
            opened.wait()
        closed.set()
        child.join()
    """
    run(script, project)
    assert [entry.text for entry in History(project).log()] == ["touch third", "touch second", "touch first"]


def test_children_open_their_own_while_the_parents_threads_are_busy(project, sqlite, state_home):  # noqa: F811
    script = """
        import itertools
        box = Sandbox(sys.argv[1], runtime="bubblewrap")
        stop = threading.Event()

        def write():
            for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                assert box.run(f"echo {number} > busy").status == 0

        def reopen():
            while not stop.is_set():
                with Database(sys.argv[2], runtime="bubblewrap") as db:
                    assert db.run("SELECT 1").status == 0

        def work():
            with Sandbox(sys.argv[1], runtime="bubblewrap") as own:
                assert own.run("echo child >> children").status == 0
            with Database(sys.argv[2], runtime="bubblewrap") as db:
                assert db.run("SELECT 1").status == 0

        # Python itself cannot fork safely in the middle of an import.
        work()
        threads = [threading.Thread(target=target, daemon=True) for target in (write, reopen)]
        for thread in threads:
            thread.start()
        for _ in range(6):
            in_a_child(work)
        stop.set()
        for thread in threads:
            thread.join()
    """
    workspace = project.parent / "workspace"
    workspace.mkdir()
    run(script, workspace, sqlite.url)
    assert (workspace / "children").read_text() == "child\n" * 7
    assert Evidence().verify().valid
    (journal,) = state_home.glob("workspaces/*/journal.db")
    with closing(sqlite3.connect(journal)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_child_of_a_thread_that_is_writing_the_journal_leaves_it_alone(project):
    script = """
        from executor.workspace.journal import Journal, capture
        from executor.workspace.tree import Tree

        def refused():
            try:
                with Journal(Tree(sys.argv[1])) as own:
                    own._store.last_position()
            except JournalError as error:
                assert "was forked" in str(error)
            else:
                os._exit(1)

        capture._PROGRESS_AFTER = -1
        with Journal(Tree(sys.argv[1]), progress=lambda *_: in_a_child(refused)) as journal, journal.lock():
            journal.sync()
            journal.begin("one", "remove")
            os.unlink(f"{sys.argv[1]}/notes")
            journal.finish("one")
    """
    (project / "notes").write_text("draft")
    run(script, project)
    History(project).undo()
    assert (project / "notes").read_text() == "draft"


def test_a_fork_waits_for_another_threads_block():
    script = """
        from executor.util.forks import no_fork
        inside, done = threading.Event(), []

        def block():
            with no_fork:
                inside.set()
                time.sleep(0.3)
                done.append(True)

        threading.Thread(target=block).start()
        inside.wait()
        with no_fork:
            in_a_child(lambda: done[0])
    """
    run(script)


def test_a_child_has_no_copy_of_the_proxys_connections():
    script = """
        import socket
        from executor.proxy.peers import Peer, PeerGroup
        ours, theirs = socket.socketpair()
        peer = Peer(ours, PeerGroup())
        if not (child := os.fork()):
            time.sleep(100)
        try:
            peer.close()
            theirs.settimeout(20)
            assert theirs.recv(1) == b""
        finally:
            os.kill(child, 9)
    """
    run(script)


def test_a_child_opens_the_record_of_tool_calls_for_itself():
    script = """
        from executor.integrations.call_store import CallStore
        store = CallStore()
        store.put("parent", 1)

        def work():
            assert not [fd for fd in os.listdir("/dev/fd") if "tool-calls" in os.path.realpath(f"/dev/fd/{fd}")]
            store.put("child", store.get("parent") + 1)

        in_a_child(work)
        assert store.get("child") == 2
    """
    run(script)


def test_a_child_can_classify_long_sql_while_its_parents_thread_does():
    script = """
        import signal
        from executor import classify_sql
        long = lambda name: "SELECT " + " + ".join(f"{name}{number}" for number in range(2000))
        classify_sql(long("a"))
        inside, stack_size = threading.Event(), threading.stack_size
        threading.stack_size = lambda size: (inside.set(), time.sleep(0.2), stack_size(size))[2]
        threading.Thread(target=classify_sql, args=[long("b")]).start()
        inside.wait()
        in_a_child(lambda: (signal.alarm(20), classify_sql(long("c"))))
    """
    run(script)
