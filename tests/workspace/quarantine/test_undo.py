"""An undo is judged like a command, with a sandbox open or without."""

import pytest

from executor import History, Sandbox
from tests.support import ok, snapshot

SETTING = "printf '[core]\\n\\tpager = planted\\n' > bare/config"


@pytest.fixture
def box(project):
    with Sandbox(project.root, runtime="bubblewrap") as box:
        yield box


@pytest.fixture(params=["Sandbox", "History"])
def undo(request, box, project):
    def without_a_sandbox(action_id):
        box.close()
        return History(project.root).undo(action_id)

    return box.undo if request.param == "Sandbox" else without_a_sandbox


@pytest.mark.parametrize(
    ("first", "removal", "rest"),
    [
        ("echo 'ref: refs/heads/main' > bare/HEAD", "rm bare/HEAD", SETTING),
        (SETTING, "rm bare/config", "echo 'ref: refs/heads/main' > bare/HEAD"),
    ],
)
def test_an_undo_cannot_complete_a_planted_repository(box, project, undo, first, removal, rest):
    ok(box, f"mkdir -p bare/objects bare/refs; {first}")
    removed = box.run(removal)
    assert box.run(rest).quarantined == ()
    assert "bare/config was quarantined" in undo(removed.id).notes[-1]
    assert project.shell("cd bare; git rev-parse --git-dir; git config core.pager || true") == ".\n"


def test_an_undo_brings_back_trusted_files_as_they_were(box, project, undo):
    project.shell(
        "git init -q sub; git -C sub config core.pager mine; plant sub/.git/hooks/pre-commit; plant .envrc;"
        "put sub/.claude/settings.json '{}'; put .vscode/tasks.json '{}'"
    )
    before = snapshot(project.root)
    assert undo(box.run("rm -rf sub .envrc .vscode").id).notes == ()
    assert snapshot(project.root) == before and not project.review.held()


def test_what_a_person_writes_after_an_undo_is_trusted(box, project, undo):
    undo(box.run("rm file").id)
    project.shell("plant .envrc")
    with Sandbox(project.root, runtime="bubblewrap") as later:
        assert later.run("true").quarantined == ()
