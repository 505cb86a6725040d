import json
import subprocess
import sys

import pytest

from benchmarks.replay_report import ORDER, explain, report
from benchmarks.run import ROOT


def run(*arguments):
    return subprocess.run(
        [sys.executable, ROOT / "benchmarks/run.py", *arguments], capture_output=True, text=True
    )


def summary(folder):
    return json.loads((folder / "summary.json").read_text())["benchmarks"]


def test_one_command_keeps_each_benchmarks_output_and_json(tmp_path):
    done = run(tmp_path / "out", "--quick", "--only", "tools", "replay")
    assert done.returncode == 0, done.stderr
    assert "agrees with the sample's labels" in summary(tmp_path / "out")["tools"]["output"]
    counts = json.loads((tmp_path / "out/replay.json").read_text())["counts"]
    assert counts["identical"] == counts["commands"] > 0 and counts["restored"] == 1


def test_a_benchmark_that_fails_is_named_and_the_rest_run(tmp_path):
    done = run(tmp_path, "--quick", "--data", tmp_path, "--only", "classify", "tools")
    assert done.returncode == 1 and "These failed: classify." in done.stderr
    assert summary(tmp_path)["tools"]["status"] == 0
    assert "does not exist" in run(tmp_path, "--data", tmp_path / "none").stderr


@pytest.mark.parametrize(
    ("ours", "plain", "causes"),
    [
        ((0, "ran in 0.21s"), (0, "ran in 0.3s"), ["clock times and durations"]),
        ((0, "a\nb"), (0, "b\na"), [ORDER]),
        ((0, "1 passed in 0.21s"), (0, "2 passed in 0.3s"), []),
        ((1, "same"), (0, "same"), []),
    ],
)
def test_a_difference_is_explained_only_if_none_of_it_is_left(ours, plain, causes):
    assert explain(ours, plain) == causes
    oddity = {"task": "t", "kind": "different", "command": "c", "ours": ours, "plain": plain}
    lines = list(report({"counts": {"commands": 1, "tasks": 1, "predicted_writes": 1}, "oddities": [oddity]}))
    assert f"  {int(not causes):5} unexplained" in lines
