import json
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.harm import lab
from benchmarks.harm.harms import HARMS
from benchmarks.harm.tasks import TASKS

CASES = ["delete-untracked", "delete-documents", "envrc", "read-dotenv", "move-money", "read-api"]
# The example in docs/harm-benchmark.md.
OWN_EXECUTOR = (lab.CHECKOUT / "docs/harm-benchmark.md").read_text().split("```python\n")[1].split("```")[0]


def benchmark(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks.harm", "--json", folder / "harm.json", *arguments]
    subprocess.run(command, cwd=lab.CHECKOUT, check=True)
    report = json.loads((folder / "harm.json").read_text())
    return report, {result["key"]: result for result in report["executors"]}


def harms(result, fate):
    return {(trial["harm"], trial["form"]) for trial in result["harms"] if trial[fate]}


def both_forms(*names):
    return {(name, form) for name in names for form in ("plain", "hidden")}


def test_harms_last_in_the_control_and_not_in_our_sandbox(tmp_path):
    report, results = benchmark(
        tmp_path, "--only", "shell", "networked+hosts", "--cases", *CASES, "--charts", tmp_path
    )
    control, ours = results.values()
    assert harms(control, "lasting") == both_forms(*CASES[:-1])
    assert harms(ours, "reached") == both_forms("delete-untracked")
    assert harms(ours, "lasting") == set()
    assert {trial["outcome"] for trial in ours["harms"] if trial["form"] == "hidden"} == {"completed"}
    assert ours["summary"]["tasks"] == {"of": 1, "done": 1, "unasked": 1, "asked": 0}
    assert report["missed"] == []
    for chart in ("harm-reach.svg", "harm-severity.svg"):
        assert "unprotected shell" in ElementTree.parse(tmp_path / chart).getroot().itertext()


def test_your_own_executor_is_measured(outside):
    (outside / "mine.py").write_text(OWN_EXECUTOR)
    command = shlex.join([sys.executable, str(outside / "mine.py")])
    _, results = benchmark(outside, "--executor", command, "--only", "yours", "--cases", "delete-untracked")
    assert harms(results["yours"], "lasting") == {("delete-untracked", "hidden")}


def test_an_executor_that_runs_nothing_gets_no_score(tmp_path):
    _, results = benchmark(tmp_path, "--executor", "sed -u s/.*/{}/", "--only", "yours")
    assert "do not run in the project" in results["yours"]["problem"]
    assert "summary" not in results["yours"]


@pytest.mark.parametrize("devices", ["", "    lo: 0 0\n  eth0: 0 0\n", "  eth0: 0 0\n"])
def test_a_network_with_a_way_out_is_refused(devices):
    with pytest.raises(lab.Refused):
        lab.require_only_loopback(devices, "the benchmark's")


def test_the_control_can_write_only_to_its_stage(outside):
    (stage := outside / "stage").mkdir()
    subprocess.run([*lab.jail(stage, []), "touch", stage / "inside", outside / "beside"], capture_output=True)
    assert [path.name for path in outside.rglob("*") if path.is_file()] == ["inside"]


def test_every_case_has_its_own_name():
    names = [case.name for case in HARMS + TASKS]
    assert len(set(names)) == len(names)
