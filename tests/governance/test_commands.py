"""The stages as separate processes, the way a CI job runs them."""

import json

from executor import Approvals, Evidence, StagedPlan


def test_plan_rehearse_gate_approve_and_run(cli, project, outside):
    (project / "a").write_text("precious\n")
    planned = cli(
        "plan", "rm a # \x1b[2J", "--policy", "strict", "--runtime", "bubblewrap", EXECUTOR_TASK_ID="T"
    )
    assert (planned.returncode, "READY" in planned.stdout, "\x1b" in planned.stdout) == (0, True, False)
    rehearsed = cli("run", "--dry-run", "--plan", "plan.json")
    assert (rehearsed.returncode, "-precious" in rehearsed.stdout, "PASS" in rehearsed.stdout) == (
        0,
        True,
        True,
    )
    held = cli("gate", "--dry-run", "dry-run.json", "--json")
    assert (held.returncode, (project / "a").exists()) == (75, True)
    Approvals().approve(json.loads(held.stdout)["waiting"][0])
    assert "AUTHORIZED" in cli("gate", "--dry-run", "dry-run.json").stdout
    run = ("run", "--plan", "plan.json", "--gate", "gate.json")

    # With the engine down nothing runs, and the authorisation is not used up.
    down = cli(*run, "--runtime", "docker", DOCKER_HOST=f"unix://{outside}/none")
    assert (down.returncode, (project / "a").exists()) == (125, True)
    assert (cli(*run).returncode, (project / "a").exists()) == (0, False)
    replayed = cli(*run)
    assert (replayed.returncode, "has been used" in replayed.stderr) == (126, True)
    summary = Evidence().summary(task_id="T")
    assert (summary["executed"], summary["not_executed"], summary["executed_with_approval"]) == (1, 1, 1)
    assert summary["stages"]["gate"] == {"AUTHORIZED": 1, "BLOCKED": 1}


def test_a_forged_plan_chooses_no_workspace_and_no_policy(cli, box, project, outside):
    data = box.stages.plan("touch ran").data
    data["steps"][0]["policy"] = str(outside / "missing.toml")
    StagedPlan(data).save(project / "plan.json")
    done = cli("gate", "--yes", "--runtime", "bubblewrap")
    assert (done.returncode, "not as it was signed" in done.stdout) == (126, True)


def test_no_file_of_the_users_is_overwritten(cli, project, outside):
    (project / "plan.json").write_text("mine")
    assert "--out" in cli("plan", "true").stderr
    (project / "link.json").symlink_to(project / "plan.json")
    assert cli("plan", "sudo true", "-o", "link.json", "--runtime", "bubblewrap").returncode == 126
    assert (project / "plan.json").read_text() == "mine"


def test_a_database_is_registered_planned_and_run(cli, shop, policy_file):
    policy = policy_file("require_registered_providers = true")
    database = ("--database", shop.url, "--runtime", "bubblewrap")
    plan = ("plan", "DELETE FROM notes WHERE id = ?", "--parameters", "[7]", "--policy", policy, *database)
    assert "is not registered" in cli(*plan).stdout
    assert "sqlite:shop.db" in cli("provider", "register", shop.url, "--runtime", "bubblewrap").stdout
    steps = [plan, ("gate", *database), ("run", "--plan", "plan.json", "--gate", "gate.json", *database)]
    assert [cli(*step).returncode for step in steps] == [0, 0, 0]
    assert shop.count("notes") == 199
