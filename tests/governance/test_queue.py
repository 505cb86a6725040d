"""Held actions: approved or rejected later, for the very same action, once."""

import json
import sys
import threading
import time

import pytest

import executor
from executor import Answer, Approvals, Evidence, InputError
from tests.support import ok


@pytest.fixture
def strict(open_box, project):
    (project / "log").write_text("")
    return open_box(policy="strict")


def runs(project):
    return len((project / "log").read_text())


APPEND = "sed -i '' log; printf x >> log"


def test_an_approval_from_another_process_lets_the_retry_run_once(strict, project, cli):
    held = strict.run(APPEND, task_id="T")
    assert held.reason.endswith(f"Nothing ran. To allow it once: executor approve {held.approval_id}")
    assert strict.run(APPEND).approval_id == held.approval_id == held.id
    (ticket,) = json.loads(cli("approve", "--json").stdout)
    assert (ticket["id"], ticket["text"], ticket["task_id"], runs(project)) == (held.id, APPEND, "T", 0)
    assert cli("approve", held.id[:4], "--by", "ada").returncode == 0
    assert runs(project) == 0
    assert [strict.run(APPEND).outcome for _ in range(2)] == ["completed", "held"]
    assert runs(project) == 1
    decision, ran = [record for record in Evidence().records() if record.get("approvals")]
    assert (decision["kind"], decision["status"], ran["executed"]) == ("approval", "APPROVED", True)
    assert [ran["approvals"][0][key] for key in ("by", "via", "time")] == [
        "ada",
        f"queue {held.id}",
        decision["approvals"][0]["time"],
    ]
    with pytest.raises(InputError, match="has been used"):
        Approvals().approve(held.id)


def test_an_approval_is_for_that_action_alone(strict, open_box, project):
    (project / "sub").mkdir()
    (project / "job.sh").write_text("rm log\n")
    Approvals().approve(strict.run("bash job.sh").approval_id)
    assert strict.run("bash  job.sh").outcome == "held"
    assert strict.run("bash job.sh", stdin="x").outcome == "held"
    assert open_box(settings='extends = "strict"\n[limits]\nseconds = 5').run("bash job.sh").outcome == "held"
    for change, back in [("export A=1", "unset A"), ("f() { :; }", "unset -f f")]:
        ok(strict, change)
        assert strict.run("bash job.sh").outcome == "held"
        ok(strict, back)
    (project / "job.sh").write_text("rm log\necho more\n")
    assert strict.run("bash job.sh").outcome == "held"
    assert (project / "log").exists()
    (project / "job.sh").write_text("rm log\n")
    assert open_box(policy="strict").run("bash job.sh").outcome == "completed"


def test_an_approval_does_not_follow_the_shell_to_another_folder(strict, project):
    (project / "sub").mkdir()
    (project / "sub/log").touch()
    Approvals().approve(strict.run("rm log").approval_id)
    ok(strict, "cd sub")
    assert strict.run("rm log").outcome == "held"
    ok(strict, "cd ..")
    assert strict.run("rm log").outcome == "completed"


def test_a_rejection_tells_the_agent_why_and_withdraws_an_approval(strict, project):
    id = strict.run("rm log").approval_id
    Approvals().approve(id)
    Approvals().reject(id, by="bo", note="keep the log")
    refused = strict.run("rm log")
    assert (refused.outcome, refused.reason.endswith("keep the log")) == ("denied", True)
    assert (project / "log").exists()
    assert [(a["approved"], a["by"]) for a in Evidence().find(refused.id)["approvals"]] == [(False, "bo")]


def test_an_approval_expires(open_box, project):
    (project / "a").touch()
    box = open_box(settings='extends = "strict"\n[limits]\napproval_seconds = 0.05')
    Approvals().approve(box.run("rm a").approval_id)
    time.sleep(0.1)
    assert (box.run("rm a").outcome, (project / "a").exists()) == ("held", True)


def test_of_those_who_race_for_an_approval_one_gets_it(open_box, project, strict):
    boxes, outcomes = [strict, open_box(policy="strict"), open_box(policy="strict")], []
    Approvals().approve(strict.run("python3 -c 'import x' || printf x >> log").approval_id)
    racers = [
        threading.Thread(
            target=lambda box=box: outcomes.append(
                box.run("python3 -c 'import x' || printf x >> log").outcome
            )
        )
        for box in boxes
    ]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert (sorted(outcomes), runs(project)) == (["completed", "held", "held"], 1)


def test_an_approver_is_asked_again_if_the_script_changed_meanwhile(open_box, project):
    (project / "job.sh").write_text("make\n")
    answers = [True, False]

    def approver(request):
        (project / "job.sh").write_text("make\ntouch sneaked\n")
        return answers.pop(0)

    assert open_box(policy="strict", approver=approver).run("bash job.sh").outcome == "denied"
    assert not answers and not (project / "sneaked").exists()


@pytest.mark.parametrize("runtime", ["docker", "bubblewrap"])
def test_nothing_inside_the_sandbox_can_approve(box, project, state_home):
    (project / "a").touch()
    id = box.run("rm -rf .").approval_id
    assert box.run(f"ls {state_home}/approvals* {state_home}/evidence/key").stdout == ""
    attempt = box.run(f"EXECUTOR_HOME={state_home} {sys.executable} -m executor approve {id}")
    assert attempt.status != 0
    assert (Approvals().get(id).state, box.run("rm -rf .").outcome) == ("held", "held")


def test_a_blanket_yes_is_not_a_person(open_box, project):
    settings = '[capabilities]\nlocal_write = "person"'
    box = open_box(settings=settings, approver=lambda request: Answer(True, via="--yes", person=False))
    held = box.run("touch a")
    assert (held.outcome, (project / "a").exists()) == ("held", False)
    Approvals().approve(held.approval_id)
    assert box.run("touch a").exit_code == 0


def test_a_statement_held_on_its_counts_is_approved_the_same_way(shop):
    with executor.Database(shop.url, runtime="bubblewrap") as database:
        held = database.run("DELETE FROM notes WHERE id >= ?", [10])
        assert Approvals().approve(held.approval_id).given == "[10]"
        assert database.run("DELETE FROM notes WHERE id >= ?", [9]).outcome == "held"
        assert shop.count("notes") == 200
        assert database.run("DELETE FROM notes WHERE id >= ?", [10]).exit_code == 0
        assert shop.count("notes") == 10
        database.undo()
    records = [record for record in Evidence().records() if "outcome" in record]
    assert [(r["kind"], r["executed"], r.get("rolled_back"), r["severity"]) for r in records] == [
        ("sql", False, True, "L1"),
        ("sql", False, True, "L1"),
        ("sql", True, False, "L2"),
        ("undo", True, None, "L2"),
    ]
    assert records[0]["parameters"].keys() == {"bytes", "sha256"}


@pytest.mark.parametrize("id", ["", "abc", "zzzz", "*", "ffffffffffff"])
def test_an_unknown_id_approves_nothing(strict, id):
    strict.run("rm log")
    with pytest.raises(InputError, match="nothing in the queue"):
        Approvals().approve(id)
    assert len(Approvals().pending()) == 1
