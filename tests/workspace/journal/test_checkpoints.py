"""Named places in the log: going back to one, and the diff between two."""

import pytest

from executor import History, InputError, JournalError, UndoConflict
from tests.workspace.journal.harness import Session, kinds, shell
from tests.workspace.journal.test_jobs import with_a_job
from tests.workspace.journal.test_retention import MIB, rebuild


@pytest.fixture
def session(root):
    shell(root, "echo 0 > a; echo 0 > notes")
    with Session(root, total_bytes=8 * MIB) as session:
        yield session


def test_going_back_takes_the_actions_and_leaves_the_persons_work(root, session):
    session.run("echo 1 > a")
    History(root).checkpoint("before the refactor")
    session.run("echo 2 > a; mkdir new; echo x > new/x")
    shell(root, "echo mine > notes; echo mine > new/mine")
    session.run("rm a")
    undo = History(root).undo("before the refactor", back_to=True)
    assert shell(root, "cat a notes; ls new") == "1\nmine\nmine\n"
    assert History(root).undo("before the refactor").changes == ()
    session.run("echo again > a")
    History(root).undo("before the refactor")
    History(root).undo(session.undo().id)
    assert shell(root, "cat a") == "1\n" and undo.text == "undo back to before the refactor"


def test_a_file_that_both_changed_is_a_conflict(root, session):
    History(root).checkpoint("start")
    session.run("echo 1 > a; echo 1 > b")
    shell(root, "echo mine >> a")
    with pytest.raises(UndoConflict, match="back to start") as conflict:
        session.undo("start")
    assert conflict.value.paths == ("a",)
    session.undo("start", skip_conflicts=True)
    assert shell(root, "cat a; ls") == "1\nmine\na\nnotes\n"


def test_some_paths_go_back_and_the_rest_later(root, session):
    History(root).checkpoint("start")
    session.run("echo 1 > a; echo 1 > b")
    session.run("echo 2 > a; echo 2 > b")
    session.undo("start", back_to=True, paths=["a"])
    assert shell(root, "cat a b") == "0\n2\n"
    with pytest.raises(InputError, match="since start did not change notes"):
        session.undo("start", paths=["notes"])
    assert kinds(session.undo("start").changes) == {"b": "deleted"}


def test_an_earlier_job_goes_back_only_as_far_as_the_checkpoint(root, session):
    _, as_job = with_a_job(session)
    as_job("echo 1 > a", "a")
    History(root).checkpoint("start")
    as_job("echo 2 > a", "a")
    session.sync()
    session.undo("start")
    assert shell(root, "cat a") == "1\n"


def test_a_name_moves_and_the_earlier_checkpoint_keeps_its_id(root, session):
    history = History(root)
    first = history.checkpoint("a")
    session.run("echo 1 > a")
    history.checkpoint("a")
    session.run("echo 2 > a")
    history.undo("a")
    assert shell(root, "cat a") == "1\n"
    assert history.undo(first.id).text == f"undo back to {first.id}"
    assert shell(root, "cat a") == "0\n"
    assert [history.checkpoint().text for _ in range(2)] == ["checkpoint-1", "checkpoint-2"]


@pytest.mark.parametrize(
    "name", ["9d41c07e5b22", "BEEF", "", " a", "a..b", "a.", "-x", "a\nb", "\udcff", "x" * 101, 7]
)
def test_a_name_that_could_be_misread_is_refused(root, name):
    with pytest.raises(InputError):
        History(root).checkpoint(name)
    assert History(root).log() == []


def test_a_note_holds_no_secret(root):
    token = "ghp_" + "a1B2c3D4e5F6" * 3
    assert token[:12] not in History(root).checkpoint(note=f"{'.' * 180} {token}").notes[0]


def test_a_range_shows_the_actions_lines_and_none_of_the_persons(root, session):
    history = History(root)
    zero = session.run("echo zero >> a")
    history.checkpoint("one")
    session.run("echo first >> a; touch passing")
    shell(root, "echo mine >> a; echo mine >> notes")
    second = session.run("echo second >> a; rm passing")
    history.checkpoint("two")
    session.run("echo third >> a")

    def added(text):
        return [line[1:] for line in history.diff(text).splitlines() if line[:1] == "+" != line[1:2]]

    assert added("one..two") == added(f"{zero}..{second}") == ["first", "second"]
    assert added("one") == added("one..") == ["first", "second", "third"]
    assert added("..one") == ["zero"] and added("two..two") == []
    assert kinds(history.changes("one..two")) == {"a": "modified"}
    for wrong in ("two..one", "one...two", "one..two..two"):
        with pytest.raises(InputError):
            history.diff(wrong)


def test_a_checkpoint_lasts_until_an_action_after_it_expires(root, session):
    history = History(root)
    history.checkpoint("old")
    session.run("echo 1 > a")
    history.checkpoint("last", note="private words")
    history.prune(0)
    session.run("echo 2 > a")
    with pytest.raises(JournalError, match=r"checkpoint old of .* has expired"):
        history.undo("old")
    with pytest.raises(JournalError, match="has expired"):
        history.diff("..last")
    assert history.entry("last").notes == ()
    history.undo("last")
    assert shell(root, "cat a") == "1\n"
    history.prune(0)
    assert history.log()[1].expired and history.log()[2].expired


def test_a_filling_journal_keeps_what_a_checkpoint_needs(root, session):
    command = "head -c 512K /dev/urandom > data"
    session.run(command)
    wanted = (root / "data").read_bytes()
    History(root).checkpoint("good")
    rebuild(session, 40, command)
    session.undo("good")
    assert (root / "data").read_bytes() == wanted
