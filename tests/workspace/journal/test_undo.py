import os
import socket
import threading

import pytest

from executor import History, JournalError, UndoConflict
from executor.workspace.tree.writer import TreeWriter
from tests.workspace.journal.harness import kinds, shell, snapshot

PROJECT = """
mkdir -p src/deep empty; echo one > src/a; echo two > src/deep/b; echo 'exit 0' > run; chmod 755 run
ln -s src/a link; ln -s /nowhere dangling; mkfifo pipe; : > nothing; head -c 300000 /dev/urandom > blob
"""
SRC = ["src", "src/a", "src/deep", "src/deep/b"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("echo more >> src/a", {"src/a": "modified"}),
        ("sed -i s/one/uno/ src/a", {"src/a": "modified"}),
        ("touch -r src/a t; echo ONE > src/a; touch -r t src/a; rm t", {"src/a": "modified"}),
        ("rm -r src", dict.fromkeys(SRC, "deleted")),
        ("mkdir -p x/y; echo z > x/y/z", dict.fromkeys(["x", "x/y", "x/y/z"], "created")),
        ("chmod 644 run; chmod 700 src", {"run": "mode", "src": "mode"}),
        ("mv blob src/blob", {"src/blob": "renamed"}),
        ("mv blob src/a", {"blob": "deleted", "src/a": "modified"}),
        ("mv src/deep d", {"src/deep": "deleted", "d": "created", "d/b": "renamed"}),
        ("ln -sf run link; rm dangling pipe", {"link": "modified", "dangling": "deleted", "pipe": "deleted"}),
        ("rm -r src; ln -s .. src", {**dict.fromkeys(SRC, "deleted"), "src": "modified"}),
        ("rm run; mkdir run; : > run/x", {"run": "modified", "run/x": "created"}),
        ("rmdir empty; rm nothing", {"empty": "deleted", "nothing": "deleted"}),
        ("ln src/a b; echo x >> b; rm b", {"src/a": "modified"}),
        ("mkdir t; ln src/a t/b; echo x >> t/b; rm -r t", {"src/a": "modified"}),
        ("ln src/a b; exec 3>> b; rm b; echo x >&3", {"src/a": "modified"}),
        (r"echo x > $'\xff\n-name'; echo y > ./-rf", {"\udcff\n-name": "created", "-rf": "created"}),
        ("touch src/a; cp blob t; mv t blob; touch -d 2400-01-01 run", {}),
    ],
)
def test_changes_are_complete_and_come_back(root, start, command, expected):
    shell(root, PROJECT)
    before = snapshot(root)
    session = start()
    action = session.run(command)
    after = snapshot(root)
    assert kinds(session.changes) == expected
    undo = session.undo(action)
    assert snapshot(root) == before
    session.undo(undo.id)
    assert snapshot(root) == after


def test_repeated_undo_walks_back_from_another_process_after_close(root, start):
    session = start()
    states = []
    for command in ("echo 1 > a", "echo 2 >> a; mkdir d", "mv a d/a"):
        states.append(snapshot(root))
        session.run(command)
        session.run("ls")
    session.close()
    for state in reversed(states):
        History(root).undo()
        assert snapshot(root) == state
    with pytest.raises(JournalError, match="nothing to undo"):
        History(root).undo()


def test_an_undone_undo_puts_the_action_back_in_effect(root, start):
    session = start()
    action = session.run("echo 1 > a")
    session.undo(session.undo().id)
    assert session.undo().undoes == (action,)
    assert snapshot(root) == {}
    assert session.undo(action).notes == (f"{action} is undone already",)


def test_one_earlier_action_alone(root, start):
    session = start()
    first = session.run("echo 1 > a")
    session.run("echo 2 > b")
    session.undo(first[:6])
    assert set(snapshot(root)) == {"b"}


def test_back_to_a_point_keeps_a_persons_edits(root, start):
    shell(root, "echo 0 > a; echo 0 > c")
    session = start()
    point = session.run("ls")
    session.run("echo 1 > a")
    session.run("echo 1 > c")
    session.undo()
    shell(root, "echo mine > c; echo mine > notes")
    session.run("echo 2 >> a; mkdir d")
    assert kinds(session.changes) == {"a": "modified", "d": "created"}
    session.undo(point, back_to=True)
    assert shell(root, "ls; cat a c notes") == "a\nc\nnotes\n0\nmine\nmine\n"


def test_undoing_an_action_that_changed_nothing_does_nothing(root, start):
    session = start()
    session.run("echo 1 > a")
    assert History(root).undo(session.run("cat a")).changes == ()
    assert set(snapshot(root)) == {"a"}
    for unknown in ("nonsense", "", " "):
        with pytest.raises(JournalError, match="has no action"):
            session.undo(unknown)


@pytest.mark.parametrize(
    ("command", "later", "paths"),
    [
        ("echo 1 > d/a; echo 1 > b", "echo mine >> d/a", ("d/a",)),
        ("rm d/a; echo 1 > b", "echo mine > d/a", ("d/a",)),
        ("rm d/a; echo 1 > b", "rmdir d; ln -s .. d", ("d/a",)),
        ("echo 1 > d/a; echo 1 > b", "chmod 600 d/a", ("d/a",)),
    ],
)
def test_a_conflict_names_the_files_and_changes_nothing(root, start, command, later, paths):
    shell(root, "mkdir d; echo 0 > d/a")
    session = start()
    action = session.run(command)
    shell(root, later)
    state = snapshot(root)
    with pytest.raises(UndoConflict, match=paths[0]) as conflict:
        session.undo(action)
    assert conflict.value.paths == paths
    assert snapshot(root) == state
    assert session.undo(action, skip_conflicts=True).notes[0].startswith(f"{paths[0]} was skipped")
    del state["b"]
    assert snapshot(root) == state


def test_a_later_actions_file_in_a_new_folder_is_a_conflict(root, start):
    session = start()
    action = session.run("mkdir e; echo 1 > b")
    shell(root, "mkdir e/mine")
    session.run("echo later > e/mine/later")
    state = snapshot(root)
    with pytest.raises(UndoConflict) as conflict:
        session.undo(action)
    assert (conflict.value.paths, snapshot(root)) == (("e/mine",), state)
    assert session.undo(action, skip_conflicts=True).notes[0].startswith("e/mine was skipped")
    del state["b"]
    assert snapshot(root) == state


def test_a_new_folder_stays_for_the_file_that_a_person_saved_in_it(root, start):
    session = start()
    action = session.run("mkdir -p e/f e/g; echo 1 | tee b e/f/c")
    shell(root, "echo mine > e/f/mine")
    undo = session.undo(action)
    assert set(snapshot(root)) == {"e", "e/f", "e/f/mine"}
    assert undo.notes == ("e/f was left in place, since it holds what was saved there later",)


def test_a_conflict_names_the_later_action(root, start):
    session = start()
    first, second, _ = map(session.run, ("echo 1 > a", "echo 2 > a", "echo 3 > b"))
    with pytest.raises(UndoConflict, match=f"Undo {second} first"):
        session.undo(first)


def test_two_sessions_share_one_history(root, start):
    one, two = start(), start()
    first = one.run("echo 1 > a")
    two.run("echo 2 > b; mkdir d; echo 2 > d/c")
    assert set(kinds(two.changes)) == {"b", "d", "d/c"}
    shell(root, "rm -r d")
    one.run("echo 3 >> b; mkdir d")
    assert kinds(one.changes) == {"b": "modified", "d": "created"}
    two.undo()
    two.undo(first)
    assert shell(root, "ls; cat b") == "b\n2\n"


def test_concurrent_sessions_never_take_each_others_blame(root, start):
    seen = {}

    def work(session, name):
        for number in range(15):
            with session.action():
                (root / f"{name}{number}").write_text(name)
            seen[f"{name}{number}"] = kinds(session.changes)

    threads = [threading.Thread(target=work, args=(start(), name)) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {name: {name: "created"} for name in os.listdir(root)}
    assert len(seen) == 30


def test_the_wait_for_the_lock_is_bounded_and_reading_needs_none(root, start):
    one, two = start(), start()
    first = one.run("echo 1 > a")
    with one.action():
        (root / "b").write_text("b")
        with pytest.raises(JournalError, match="another executor is running"), two.journal.lock(timeout=0.02):
            pass
        assert [entry.id for entry in History(root).log()] == [first]
        assert "+1" in History(root).diff()


def test_folders_that_exist_keep_their_inode(root, start):
    shell(root, "mkdir d; echo 1 > d/a")
    held = os.open(root / "d", os.O_RDONLY)
    session = start()
    session.undo(session.run("rm d/a; chmod 700 d"))
    assert os.listdir(held) == ["a"]
    os.close(held)


def test_a_socket_does_not_block_an_undo(root, start, monkeypatch):
    session = start()
    with session.action(), socket.socket(socket.AF_UNIX) as server:
        (root / "run").mkdir()
        monkeypatch.chdir(root / "run")
        server.bind("socket")
        monkeypatch.chdir(root)
    session.undo()
    assert snapshot(root) == {}


def test_a_sparse_file_costs_little_and_stays_sparse(root, start):
    shell(root, "truncate -s 20M disk; echo end >> disk; truncate -s 24M disk")
    before = snapshot(root)
    session = start(total_bytes=30 * 2**20)
    session.undo(session.run("rm disk"))
    assert snapshot(root) == before
    assert (root / "disk").stat().st_blocks * 512 < 2**20


@pytest.mark.parametrize("watch", [True])
def test_paths_deeper_than_the_stack_and_longer_than_path_max(root, start):
    def descend(make):
        folder = os.open(root, os.O_RDONLY)
        for _ in range(1100):
            if make:
                os.mkdir("deep", dir_fd=folder)
            above, folder = folder, os.open("deep", os.O_RDONLY, dir_fd=folder)
            os.close(above)
        if make:
            os.symlink("bottom", "end", dir_fd=folder)
        target = os.readlink("end", dir_fd=folder)
        os.close(folder)
        return target

    descend(make=True)
    session = start()
    session.run("rm -r deep")
    assert len(session.changes) == 1101
    session.undo()
    assert descend(make=False) == "bottom"


def test_a_folder_swapped_for_a_symlink_during_an_undo_is_not_followed(scratch, root, start, monkeypatch):
    shell(scratch, "mkdir -p outside project/d/e outside/e; echo 1 > project/d/e/a; echo 1 > project/b")
    session = start()
    action = session.run("rm b d/e/a")
    write = TreeWriter.write

    def swap_then_write(descriptor, blocks):
        shell(root, "test -L d || { mv d moved; ln -s ../outside d; }")
        write(descriptor, blocks)

    monkeypatch.setattr(TreeWriter, "write", staticmethod(swap_then_write))
    with pytest.raises(JournalError, match="d/e/a could not be restored"):
        session.undo(action)
    assert set(snapshot(scratch / "outside")) == {"e"}
    monkeypatch.setattr(TreeWriter, "write", staticmethod(write))
    shell(root, "rm d; mv moved d")
    session.undo()
    assert shell(root, "cat b d/e/a") == "1\n1\n"


def test_a_file_saved_during_an_undo_is_not_overwritten(root, start, monkeypatch):
    shell(root, "echo 0 > a")
    session = start()
    session.run("echo 1 > a")
    monkeypatch.setattr(TreeWriter, "write", staticmethod(lambda *_: (root / "a").write_text("just saved")))
    with pytest.raises(JournalError, match="changed during the undo"):
        session.undo()
    assert shell(root, "ls -A; cat a") == "a\njust saved"


def test_restored_files_keep_their_owner(root, start):
    shell(root, "mkdir d; echo 1 > d/a; ln -s a d/l; mkfifo d/p; [ $UID != 0 ] || chown -hR 1234:4321 .")
    session = start()
    session.undo(session.run("rm -r d"))
    owners = shell(root, "find . -printf '%U:%G\n'").split()
    assert owners == [f"{root.stat().st_uid}:{root.stat().st_gid}"] * 5
