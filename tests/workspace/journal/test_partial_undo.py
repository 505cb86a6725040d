"""An undo of some of an entry's paths."""

import pytest
from click.testing import CliRunner

from executor import History, InputError, UndoConflict
from executor.cli.history import undo_command
from tests.workspace.journal.harness import kinds, shell, snapshot

PROJECT = "mkdir -p d/e; echo 1 > a; echo 2 > ab; echo 3 > d/b; echo 4 > d/e/c"


def test_the_entry_stays_in_effect_until_nothing_is_left_of_it(root, start):
    shell(root, PROJECT)
    before = snapshot(root)
    session = start()
    action = session.run("rm -r a ab d")
    assert kinds(session.undo(action, paths=["a"]).changes) == {"a": "created"}
    session.undo(paths=[root / "d/e/c"])
    assert set(snapshot(root)) == {"a", "d", "d/e", "d/e/c"}
    assert not History(root).entry(action).undone
    assert session.undo(action, paths=["./d/", "ab"]).undoes == (action,)
    assert snapshot(root) == before


def test_only_the_named_paths_can_conflict(root, start):
    shell(root, PROJECT)
    session = start()
    action = session.run("echo new | tee a ab")
    shell(root, "echo mine > ab")
    with pytest.raises(UndoConflict):
        session.undo(action, paths=["ab"])
    assert session.undo(action, paths=["a"]).undoes == ()
    assert shell(root, "cat a ab") == "1\nmine\n"


def test_a_renamed_file_gets_its_old_name_and_links_stay_together(root, start):
    shell(root, PROJECT + "; ln ab link")
    session = start()
    action = session.run("mv a moved; echo more >> ab; rm d/b")
    session.undo(action, paths=["moved", "ab"])
    assert shell(root, "cat a link; ls d; test ab -ef link; test ! -e moved") == "1\n2\ne\n"


@pytest.mark.parametrize("paths", [[], "a", [""], [3], ["a", "ab"], ["../a"], ["/a\0"]])
def test_paths_that_name_no_change_undo_nothing(root, start, paths):
    shell(root, PROJECT)
    session = start()
    session.run("rm a")
    with pytest.raises(InputError):
        session.undo(paths=paths)
    assert not (root / "a").exists()


def test_the_command_line_takes_paths(root, start):
    shell(root, PROJECT)
    start().run("rm a ab")
    done = CliRunner().invoke(undo_command, ["--workspace", str(root), "--path", "ab"])
    assert "(only ab)" in done.output
    assert shell(root, "ls") == "ab\nd\n"
