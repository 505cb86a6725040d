"""Random file operations, outside edits, restarts and undos, against plain copies of the workspace."""

import operator
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from executor import History, UndoConflict
from tests.workspace.journal.harness import Session, snapshot

PATHS = st.sampled_from(["a", "b", "d", "e", "d/a", "d/b", "d/e", "d/e/a", "e/a"])
CONTENT = st.builds(operator.mul, st.sampled_from([b"1", b"2"]), st.sampled_from([0, 1, 150_000]))


def write(path, content, mode="wb"):
    if not path.is_symlink():
        with open(path, mode) as file:
            file.write(content)


def append(path, content):
    write(path, content, "ab")


def remove(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def chmod(path, bits):
    if not path.is_symlink():
        path.chmod(0o700 | bits)


def write_through_a_passing_link(path, content):
    link = path.with_name("passing")
    os.link(path, link, follow_symlinks=False)
    append(link, content)
    link.unlink()


OPERATION = st.one_of(
    st.tuples(st.sampled_from([write, append, write_through_a_passing_link]), PATHS, CONTENT),
    st.tuples(st.sampled_from([remove, os.makedirs]), PATHS),
    st.tuples(st.sampled_from([os.rename, os.link]), PATHS, PATHS),
    st.tuples(st.just(chmod), PATHS, st.sampled_from([0, 0o44, 0o55])),
    st.tuples(st.just(lambda path: path.symlink_to("nowhere")), PATHS),
)
OPERATIONS = st.lists(OPERATION, min_size=1, max_size=4)


def folders_above(path):
    return [str(folder) for folder in Path(path).parents][:-1]


def differing(one, other):
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


def reverted(state, before, after, later_work):
    """The model's undo: None if it would overwrite later work, or leave a path with no folder."""
    result = dict(state)
    for path in differing(before, after):
        if state.get(path) not in (before.get(path), after.get(path)):
            return None
        result[path] = before.get(path)
    result = {path: value for path, value in result.items() if value}
    # A new folder stays for what a person saved in it.
    for path in [path for path in result if path in state and os.path.dirname(path) not in {"", *result}]:
        if any(f"{other}/".startswith(f"{path}/") for other in later_work & state.keys()):
            return None
        result.update({folder: state[folder] for folder in folders_above(path) if folder not in result})
    parents = {os.path.dirname(path) for path in result} - {""}
    return result if all(parent in result and stat.S_ISDIR(result[parent][0]) for parent in parents) else None


class Workspace(RuleBasedStateMachine):
    def __init__(self, scratch):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir=scratch))
        (self.root / "d/e").mkdir(parents=True)
        for name in ("a", "d/a", "d/e/a"):
            (self.root / name).write_text(name)
        self.sessions = [Session(self.root, watch=watch) for watch in (True, False)]
        self.session = self.sessions[0]
        # Id -> copies from before and after it, for the entries that are in effect.
        self.entries = {}
        # The entries since the last outside edit, with the copy from before each.
        self.points = []
        # Name -> the copies from before and after each entry since that checkpoint.
        self.checkpoints = {}

    def teardown(self):
        for session in self.sessions:
            session.close()

    def perform(self, operations):
        for function, *arguments in operations:
            with suppress(OSError):
                function(*(self.root / value if isinstance(value, str) else value for value in arguments))

    def remember(self, entry_id, before, changes):
        after = snapshot(self.root)
        named = {path for change in changes for path in (change.path, change.old_path) if path}
        assert named == differing(before, after)
        self.entries[entry_id] = before, after
        self.points.append((entry_id, before))
        for since in self.checkpoints.values():
            since.append((entry_id, before, after))

    def later_work(self, entry_id):
        later = takewhile(lambda entry: entry.id != entry_id, History(self.root).log())
        actions = [entry for entry in later if entry.kind == "action" and not entry.undone]
        return {change.path for entry in actions for change in entry.changes if change.kind != "deleted"}

    @rule(which=st.integers(0, 1))
    def switch_session(self, which):
        self.session = self.sessions[which]

    @rule(operations=OPERATIONS)
    def act(self, operations):
        before = snapshot(self.root)
        with self.session.action() as action_id:
            self.perform(operations)
        self.remember(action_id, before, self.session.changes)

    @rule(operations=OPERATIONS)
    def edit_outside(self, operations):
        self.perform(operations)
        self.points = []

    @rule(name=st.sampled_from(["one", "two"]), live=st.booleans())
    def checkpoint(self, name, live):
        (self.session.journal if live else History(self.root)).checkpoint(name)
        self.checkpoints[name] = []

    @precondition(lambda self: self.checkpoints)
    @rule(data=st.data())
    def back_to_checkpoint(self, data):
        name = data.draw(st.sampled_from(sorted(self.checkpoints)))
        since, state = list(self.checkpoints[name]), snapshot(self.root)
        # The workspace at each step. The actions' changes and the person's alternate.
        steps = [*(copy for _, *copies in since for copy in copies), state]
        by_actions = {path for _, before, after in since for path in differing(before, after)}
        by_person = {path for pair in zip(steps[1::2], steps[2::2], strict=True) for path in differing(*pair)}
        persons = by_person.union(*map(folders_above, by_person))
        changes = History(self.root).changes(name)
        assert {change.path for change in changes} <= by_actions
        try:
            undo = self.session.undo(name, back_to=True)
        except UndoConflict:
            assert not persons.isdisjoint(by_actions.union(*map(folders_above, by_actions)))
            assert snapshot(self.root) == state
            return
        now = snapshot(self.root)
        assert differing(state, now) <= by_actions
        assert differing(steps[0], now) <= persons
        for undone, *_ in since:
            self.entries.pop(undone, None)
        self.remember(undo.id, state, undo.changes)

    @rule()
    def reopen(self):
        which = self.sessions.index(self.session)
        self.session.close()
        self.session = self.sessions[which] = Session(self.root, watch=not which)

    @precondition(lambda self: self.entries)
    @rule(data=st.data())
    def undo_one(self, data):
        entry_id = list(self.entries)[data.draw(st.integers(0, len(self.entries) - 1))]
        state = snapshot(self.root)
        expected = reverted(state, *self.entries[entry_id], self.later_work(entry_id))
        if expected is None:
            with pytest.raises(UndoConflict):
                self.session.undo(entry_id)
            assert snapshot(self.root) == state
            return
        undo = self.session.undo(entry_id)
        assert snapshot(self.root) == expected
        del self.entries[entry_id]
        self.remember(undo.id, state, undo.changes)

    @precondition(lambda self: self.points)
    @rule(data=st.data())
    def undo_back_to(self, data):
        index = data.draw(st.integers(0, len(self.points) - 1))
        entry_id, expected = self.points[index]
        state = snapshot(self.root)
        undo = self.session.undo(entry_id, back_to=True)
        assert snapshot(self.root) == expected
        for undone, _ in self.points[index:]:
            self.entries.pop(undone, None)
        self.remember(undo.id, state, undo.changes)


def test_the_journal_agrees_with_plain_copies(scratch):
    run_state_machine_as_test(
        lambda: Workspace(scratch),
        settings=settings(
            max_examples=70,
            stateful_step_count=30,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
