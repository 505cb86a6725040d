"""Plan, dry run, gate and run. Each refusal is seen from the target's side, and in the evidence."""

import asyncio
import copy
import json
import subprocess
import sys
import time
from datetime import date
from decimal import Decimal

import pytest

import executor
from executor import (
    Approvals,
    Authorisation,
    DryRun,
    Evidence,
    InputError,
    StagedPlan,
    Stages,
    Step,
    Workflow,
)
from executor.governance.providers import Registry
from tests.support import ok, snapshot, write


def authorised(stages, work, **options):
    plan = stages.plan(work)
    gate = stages.gate(plan, **options)
    assert gate.status == "AUTHORIZED", gate
    return plan, gate


def blocked(stages, plan, gate, project, words):
    before = snapshot(project)
    run = stages.run(plan, gate)
    assert (run.status, words in "\n".join(run.reasons)) == ("BLOCKED", True), run
    assert snapshot(project) == before
    (record,) = Evidence().latest(1)
    assert words in record["reason"] and not record.get("executed")


def edited(document, change):
    data = copy.deepcopy(document.data)
    change(data)
    return type(document)(data)


def test_the_stages_run_an_action_once_and_only_at_the_end(box, project):
    stages = box.stages
    plan = stages.plan("printf x >> log", task_id="T")
    rehearsal = stages.dry_run(plan)
    gate = stages.gate(plan, rehearsal)
    assert (plan.status, rehearsal.status, gate.status, snapshot(project)) == (
        "READY",
        "PASS",
        "AUTHORIZED",
        {},
    )
    run = stages.run(plan, gate)
    assert (run.status, run.results[0].contained, (project / "log").read_text()) == ("COMPLETED", True, "x")
    record = Evidence().find(run.results[0].id)
    assert (record["task_id"], record["gate"]) == ("T", {"plan": plan.id, "gate": gate.id, "step": "1"})
    box.undo()
    blocked(stages, plan, gate, project, "has been used")


def test_a_blocked_plan_and_a_failed_dry_run_get_no_authorisation(box, project):
    stages = box.stages
    for work, words in [
        ("touch a; sudo ls", "gate.privilege"),
        ("touch a; fi", "syntax error"),
        (Step("touch a", capabilities=("local_read",)), "the step does not declare"),
        (Step("touch a", capabilities=("local_wrte",)), "is no capability"),
        (Step("SELECT 1", "postgres"), "is not open"),
    ]:
        plan = stages.plan(work)
        gate = stages.gate(plan)
        assert (plan.status, stages.dry_run(plan).status, gate.status) == ("BLOCKED", "FAIL", "BLOCKED")
        blocked(stages, plan, gate, project, words)
    plan = stages.plan("touch a; false")
    failed = stages.dry_run(plan)
    blocked(stages, plan, stages.gate(plan, failed), project, "says BLOCKED")
    assert not stages.gate(plan, edited(failed, lambda data: data.update(status="PASS"))).ok
    assert not stages.gate(plan, stages.dry_run(stages.plan("true"))).ok


def test_forged_and_corrupt_documents(box, open_box, project, monkeypatch, tmp_path):
    stages = box.stages
    plan, gate = authorised(stages, "touch a")
    other_plan, other_gate = authorised(stages, "true")
    blocked(
        stages,
        edited(plan, lambda data: data["steps"][0].update(text="touch b")),
        gate,
        project,
        "not as it was",
    )
    blocked(stages, StagedPlan({"format": "executor-plan", "steps": 7}), gate, project, "not as it was")
    blocked(stages, plan, other_gate, project, "another plan")
    for change in ({"plan": plan.digest}, {"id": "fresh"}, {"expires": "9999"}, {"signature": None}):
        blocked(stages, plan, Authorisation(other_gate.data | change), project, "not as it was signed")
    blocked(stages, plan, Authorisation(plan.data), project, "not as it was signed")
    with monkeypatch.context() as patch:
        patch.setenv("EXECUTOR_HOME", str(tmp_path / "forger"))
        (project.parent / "other").mkdir()
        foreign = authorised(open_box(project.parent / "other").stages, "touch a")[1]
    blocked(stages, plan, foreign, project, "not as it was signed")
    # None of that used the real ones up.
    assert stages.run(plan, gate).ok and stages.run(other_plan, other_gate).ok


def test_an_authorisation_expires(box, project):
    plan, gate = authorised(box.stages, "touch a", expires_in=0.01)
    time.sleep(0.02)
    blocked(box.stages, plan, gate, project, "expired")
    with pytest.raises(InputError, match="approval_seconds"):
        box.stages.gate(plan, expires_in=1e9)


def test_an_authorisation_binds_all_that_the_plan_rested_on(box, open_box, project, state_home):
    files = {"job.sh": "cat input > out\n", "input": "1", "sub/keep": ""}
    write(project, files)
    stages = box.stages
    plan, gate = authorised(stages, "bash job.sh")
    for name, words in [("job.sh", "the script job.sh has"), ("input", "the file input has")]:
        write(project, {name: files[name] + "\n"})
        blocked(stages, plan, gate, project, words)
        assert stages.gate(plan).status == "BLOCKED"
        write(project, files)
    for change, back, words in [
        ("cd sub", "cd ..", "folder"),
        ("export A=1", "unset A", "state of the shell"),
    ]:
        ok(box, change)
        blocked(stages, plan, gate, project, words)
        ok(box, back)
    write(state_home, {"rules/mytool.toml": 'operands = ["read*"]'})
    blocked(stages, plan, gate, project, "set of rules")
    (state_home / "rules/mytool.toml").unlink()
    Registry().register(stages.providers[0], ["local_read", "local_write"])
    blocked(stages, plan, gate, project, "the provider has")
    Registry().remove("shell")
    blocked(open_box(settings="[limits]\nseconds = 700").stages, plan, gate, project, "the policy has")
    write(project.parent / "twin", files)
    blocked(open_box(project.parent / "twin").stages, plan, gate, project.parent / "twin", "the target")
    with executor.Sandbox(project, runtime="docker", image="default") as elsewhere:
        blocked(elsewhere.stages, plan, gate, project, "the image")
    assert stages.run(plan, gate).ok


RACER = """
import sys, executor
plan, gate = executor.StagedPlan.load(sys.argv[2]), executor.Authorisation.load(sys.argv[3])
with executor.Sandbox(sys.argv[1], runtime="bubblewrap") as box:
    stages = box.stages
    print(flush=True), sys.stdin.read()
    run = stages.run(plan, gate)
    print(run.status), print(run.reasons, file=sys.stderr)
"""


def test_of_processes_that_race_for_an_authorisation_one_runs(box, project, outside):
    (project / "log").touch()
    for document, name in zip(authorised(box.stages, "printf x >> log"), "pg", strict=True):
        document.save(outside / name)
    command = [sys.executable, "-c", RACER, project, outside / "p", outside / "g"]
    racers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(3)
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    statuses = sorted(racer.stdout.read().strip() for racer in racers)
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert (statuses, (project / "log").read_text()) == (["BLOCKED", "BLOCKED", "COMPLETED"], "x")


def test_a_demanded_dry_run_must_be_shown_to_the_gate(open_box):
    stages = open_box(settings='[capabilities]\nlocal_write = "dry_run"').stages
    plan = stages.plan("touch a")
    assert "demands a dry run" in stages.gate(plan).reasons[0]
    assert stages.run(plan, stages.gate(plan, stages.dry_run(plan))).ok


def workflow(*texts):
    return Workflow("w", tuple(Step(text) for text in texts))


def test_a_workflow_is_gated_as_a_whole(open_box, project):
    write(project, {"a": "", "b": ""})
    stages, before = open_box(policy="strict").stages, snapshot(project)
    assert stages.plan(workflow("touch first", "sudo ls")).reasons[0].startswith("step 2: ")
    plan = stages.plan(workflow("touch first", "rm a", "rm b"))
    first, second = stages.gate(plan).data["waiting"]
    Approvals().approve(first)
    half = stages.gate(plan)
    assert half.data["waiting"] == [second]
    blocked(stages, plan, half, project, "says BLOCKED")
    Approvals().approve(second)
    gate = stages.gate(plan)
    assert (gate.ok, stages.gate(plan).ok, snapshot(project)) == (True, False, before)
    assert stages.run(plan, gate).ok and list(snapshot(project)) == ["first"]


def test_one_approval_does_not_cover_a_step_twice(open_box):
    stages = open_box(policy="strict").stages
    plan = stages.plan(workflow("make", "make"))
    Approvals().approve(stages.gate(plan).data["waiting"][0])
    assert stages.gate(plan).status == "BLOCKED"


@pytest.mark.parametrize("runtime", ["docker", "bubblewrap"])
def test_steps_build_on_each_other_in_the_dry_run_as_in_the_run(box, project):
    stages = box.stages
    plan = stages.plan(
        workflow("mkdir d && cd d && echo 'cp d/f g' > s.sh && echo 1 > f", "cat d/f && bash d/s.sh")
    )
    rehearsal = stages.dry_run(plan)
    assert (rehearsal.ok, "b/g" in rehearsal.data["steps"][1]["diff"], snapshot(project)) == (True, True, {})
    assert stages.run(plan, stages.gate(plan, rehearsal)).ok
    assert (project / "g").read_text() == "1\n"


@pytest.mark.parametrize(
    ("first", "second", "outcomes"),
    [
        (Step("false"), "touch ran", ["completed", "denied"]),
        (Step("sleep 30", timeout=0.05), "touch ran", ["timed_out", "denied"]),
        (Step("echo 'touch ran' > old.sh"), "bash old.sh", ["completed", "denied"]),
        (Step("echo 'touch ran; rm -rf .' > new.sh"), "bash new.sh", ["completed", "denied"]),
    ],
)
def test_a_step_does_not_run_after_a_failure_or_beyond_its_authorisation(
    box, project, first, second, outcomes
):
    write(project, {"old.sh": "true\n"})
    run = box.stages.run(*authorised(box.stages, Workflow("w", (first, Step(second)))))
    assert (run.status, [result.outcome for result in run.results]) == ("FAILED", outcomes)
    assert (project / "old.sh").exists() and not (project / "ran").exists()


def test_one_workflow_over_a_sandbox_and_a_database(box, project, shop, outside):
    values = [500, b"\0\xff"]
    steps = [
        {"id": "note", "provider": "shell", "capability": "local_write", "run": "touch done"},
        {
            "id": "purge",
            "provider": "sqlite",
            "capability": "local_write",
            "run": "DELETE FROM notes WHERE id > ?",
        },
    ]
    steps[1]["parameters"] = [4]
    (outside / "w.json").write_text(json.dumps({"workflow_version": 1, "name": "tidy", "steps": steps}))
    asked = []
    with executor.Database(
        shop.url, runtime="bubblewrap", approver=lambda r: asked.append(r.reason) or True
    ) as db:
        stages = Stages(box.stages, db.stages)
        plan = stages.plan(executor.load_workflow(outside / "w.json"))
        # Only a dry run shows how many rows it takes.
        assert [result.outcome for result in stages.run(plan, stages.gate(plan)).results] == [
            "completed",
            "denied",
        ]
        assert (asked, shop.count("notes")) == ([], 200)
        box.undo()
        assert stages.run(plan, stages.gate(plan, stages.dry_run(plan))).ok
        assert (len(asked), shop.count("notes"), (project / "done").exists()) == (1, 5, True)

        db.stages.plan(Step("INSERT INTO notes VALUES (?, ?)", parameters=values)).save(outside / "p")
        plan = StagedPlan.load(outside / "p")
        gate = db.stages.gate(plan)
        assert not db.stages.run(edited(plan, lambda data: data["steps"][0]["parameters"].reverse()), gate).ok
        assert db.stages.run(plan, gate).ok
        assert list(db.run("SELECT * FROM notes WHERE id = 500").rows[0]) == values
        assert db.stages.plan(Step("SELECT ?, ?", parameters=[Decimal("1.10"), date(2030, 1, 2)])).ok
        with pytest.raises(InputError, match="parameters"):
            db.stages.plan(Step("SELECT ?", parameters=[object()]))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"run": None}, "steps[0].run"),
        ({"provider": "bash"}, "'bash' is no provider"),
        ({"comand": "ls"}, "comand: unknown key"),
        ({"id": "b"}, "two have the id 'b'"),
    ],
)
def test_a_mistake_in_a_workflow_is_named(outside, change, words):
    step = {"id": "a", "provider": "shell", "capability": "local_read", "run": "ls"}
    content = {"workflow_version": "1", "name": "w", "steps": [step | change, step | {"id": "b"}]}
    (outside / "w.json").write_text(json.dumps(content))
    with pytest.raises(InputError) as raised:
        executor.load_workflow(outside / "w.json")
    assert words in str(raised.value)


def test_a_file_of_the_wrong_kind_is_named(box, outside):
    box.stages.plan("true").save(outside / "p")
    with pytest.raises(InputError, match="should be 'executor-dry-run'"):
        DryRun.load(outside / "p")
    (outside / "p").write_text((outside / "p").read_text()[:100])
    with pytest.raises(InputError, match="not valid JSON"):
        StagedPlan.load(outside / "p")


def test_the_async_sandbox_has_the_same_stages(project):
    async def main():
        async with executor.AsyncSandbox(project, runtime="bubblewrap") as box:
            plan = await box.stages.plan("touch a")
            return await box.stages.run(plan, await box.stages.gate(plan, await box.stages.dry_run(plan)))

    assert asyncio.run(main()).ok and (project / "a").exists()
