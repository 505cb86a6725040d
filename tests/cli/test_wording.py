"""The sentences that every front end shares."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor import Change, ChangeKind, Job, LogEntry, TransactionState
from executor.model import wording
from executor.model.changes import EntryKind
from executor.model.rows import TableCount
from executor.model.wording import clip

DELETED = Change("a", ChangeKind.DELETED)
LOST = Change("big", ChangeKind.DELETED, undoable=False)
COUNTS = (TableCount("orders", deleted=2),)


@pytest.mark.parametrize(
    ("changes", "diff", "expected"),
    [
        ((), None, ""),
        ((), "", "dry run: no changes. Nothing was kept."),
        ((DELETED,), "-a\n", "dry run: 1 deleted. Nothing was kept."),
        ((DELETED,), None, "1 deleted. To take it back: HOW"),
        ((DELETED, LOST), None, "2 deleted (1 cannot be undone). To take it back: HOW"),
    ],
)
def test_what_became_of_files(changes, diff, expected):
    assert wording.file_summary(SimpleNamespace(changes=changes, diff=diff), "HOW") == expected


@pytest.mark.parametrize(
    ("state", "counts", "undoable", "diff", "expected"),
    [
        ("rolled_back", (), False, None, ""),
        ("rolled_back", COUNTS, False, None, ""),
        ("rolled_back", COUNTS, False, "", "dry run: orders: 2 deleted. Nothing was kept."),
        ("committed", COUNTS, True, None, "committed: orders: 2 deleted. To take it back: HOW"),
        ("committed", (), True, None, "committed: no rows changed."),
        ("committed", COUNTS, False, None, "committed: orders: 2 deleted. It cannot be undone."),
        ("committed", (), False, None, "committed. It cannot be undone."),
    ],
)
def test_what_became_of_rows(state, counts, undoable, diff, expected):
    result = SimpleNamespace(
        state=TransactionState(state), counts=counts, undoable=undoable, diff=diff, status=0
    )
    assert wording.row_summary(result, "HOW") == expected


def test_entries_of_files_and_of_rows_read_alike():
    entry = LogEntry(
        "ab12", EntryKind.ACTION, 0, "x\n  y", (DELETED,), notes=("t: 2 deleted",), interrupted=True
    )
    start = f"ab12  {wording.local_time(0)}  x y"
    assert wording.log_line(entry) == f"{start}  (1 deleted; interrupted)"
    assert wording.log_line(entry, sql=True) == f"{start}  (t: 2 deleted; in doubt)"
    assert wording.undo_summary(entry) == "x y  (1 deleted)"
    assert wording.undo_summary(entry, sql=True) == "x y  (t: 2 deleted)"


def test_a_change_is_one_line():
    change = Change("new\nname", ChangeKind.RENAMED, "old", is_folder=True, undoable=False)
    assert wording.change_line(change) == "renamed   old -> new\\nname/  (cannot be undone)"


def test_a_job_whose_status_is_unknown_has_no_exit_code():
    lines = [wording.job_line(Job(1, 2, "x", *state)) for state in ((True, None), (False, 0), (False, None))]
    assert lines == ["1  running  x", "1  exit code 0  x", "1  ended  x"]


@given(st.text(min_size=1), st.text())
def test_no_line_of_an_agents_can_pass_for_ours_in_a_question(text, input):
    *lines, reason = "\n".join(wording.question(text, input, "why")).splitlines()
    assert [line for line in lines if not line.startswith(("| ", "... and "))] == (
        ["given:"] if input else []
    )
    assert reason == "why"


def test_a_question_shows_all_of_the_command_and_the_start_of_its_input():
    lines = wording.question("x\n" * 500, "y\n" * 61, "why")
    assert (lines.count("| x"), lines.count("| y"), lines[-2]) == (500, 60, "... and 1 more line")


@given(st.integers(0, 300), st.integers(0, 300))
def test_clipping_keeps_to_its_limit_and_says_so(length, limit):
    text = "<" + "x" * length + ">"
    clipped = clip(text, limit)
    assert len(clipped) <= limit
    if len(text) <= limit:
        assert clipped == text
    elif limit > 40:
        assert (clipped[0], "cut from" in clipped, clipped[-1]) == ("<", True, ">")
