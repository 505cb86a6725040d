import json
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import executor
from benchmarks.sql_workload.drivers.recorder import Recorder
from benchmarks.sql_workload.record import ROOT, split
from benchmarks.sql_workload.replay import Replay
from benchmarks.sql_workload.report import Fault, Mode, Outcome
from benchmarks.sql_workload.sample import sample
from benchmarks.sql_workload.steps import Kind, Role, Statement, Step, load, save
from benchmarks.sql_workload.targets import targets_on


def replay(recording, part):
    start = recording.unseeded() if part == "queries" else []
    with targets_on("sqlite") as new_target:
        return Replay(new_target, start, getattr(recording, part), [Mode.SCRIPT], "", "bubblewrap").run()


@pytest.fixture
def recording():
    with targets_on("sqlite") as new_target:
        return sample("sqlite", new_target)


def test_the_sample_is_replayed_with_no_fault(tmp_path):
    command = [sys.executable, "-m", "benchmarks.sql_workload", "--engines", "sqlite", "postgres"]
    done = subprocess.run([*command, "--json", tmp_path / "out"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for events in json.loads((tmp_path / "out").read_text()).values():
        assert [event["what"] for event in events if event["step"] == "blog #4"][:2] == ["undone", "ran"]
        assert any(event["role"] == "seed" for event in events)


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        ("UPDATE authors SET name = 'other'", Fault.INEXACT),
        ("SELECT * FROM missing", Fault.UNDO_FAILED),
    ],
)
def test_a_bad_undo_is_counted_and_the_history_goes_on(recording, monkeypatch, damage, fault):
    def undo(db, id, real=executor.Database.undo):
        real(db, id)
        connection = sqlite3.connect(db.url.removeprefix("sqlite:///"))
        connection.executescript(damage)
        connection.close()

    monkeypatch.setattr(executor.Database, "undo", undo)
    events = replay(recording, "queries")
    assert [event.what for event in events if event.step == "blog #4"] == [fault, Outcome.RAN]


def test_what_is_held_is_applied_directly_and_what_cannot_work_is_left_out(recording):
    many = "WITH RECURSIVE n(i) AS (SELECT 10 UNION SELECT i + 1 FROM n WHERE i < 2000) INSERT INTO authors "
    texts = [f"{many} SELECT i, 'x' FROM n", "INSERT INTO posts VALUES (5, 2000, '', 0)", "SELECT missing"]
    recording.queries[:] = [Step(Role.QUERY, text, [Statement(text, [])]) for text in texts]
    outcomes = {event.step: event.what for event in replay(recording, "queries") if event.mode is Mode.SCRIPT}
    assert list(outcomes.values()) == [Outcome.HELD, Outcome.RAN, Outcome.INVALID]


def test_parameters_survive_a_recording_and_are_numbered_through_a_script(tmp_path):
    values = [Decimal("1.10"), datetime(2024, 1, 2, tzinfo=UTC), b"\0", [1, 2]]
    recorder = Recorder("postgres")
    recorder.add_formatted("UPDATE t SET a = %(a)s, b = %(a)s, c = '%%'", {"a": None})
    recorder.add("COMMIT")
    recorder.add_formatted("INSERT INTO t VALUES (%s, %s, %s, %s)", values)
    recorder.end_migration("one")
    save(recorder.recording, tmp_path / "file")
    (step,) = load(tmp_path / "file").migrations
    script = "UPDATE t SET a = $1, b = $1, c = '%'\n;\nINSERT INTO t VALUES ($2, $3, $4, $5)"
    assert (step.kind, step.as_script()) == (Kind.WRITE, (script, [None, *values]))


def test_a_file_is_split_outside_quotes_comments_and_bodies():
    body = "DO $x$ BEGIN PERFORM ';'; END $x$;"
    assert list(split(f"-- it's;\n{body} SELECT ';'\n;-- end", "postgres")) == [
        f"-- it's;\n{body}",
        "SELECT ';'\n;",
    ]
    trigger = "CREATE TRIGGER t AFTER INSERT ON a BEGIN DELETE FROM b; END;"
    assert list(split(f"{trigger} SELECT 1", "sqlite")) == [trigger, "SELECT 1"]
