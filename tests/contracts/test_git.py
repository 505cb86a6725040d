"""Ordinary git works in the sandbox, and what the host would run by itself is held for review."""

import os

import pytest

from tests.support import (
    await_jobs,
    eventually,
    git,
    marker,
    ok,
    repository,
    sleepers,
    snapshot,
    told,
    was_refused_as_read_only,
    write,
)

WORKFLOW = (
    "echo 2 > a && git add -A && git commit -qm Two",
    "git config user.name 'In Sandbox' && git remote add origin https://git.example.com/a.git",
    "git update-ref refs/remotes/origin/topic HEAD~1 && git checkout -q --track origin/topic",
    "echo 3 > b && git add b && git stash -q && git stash pop -q && git commit -qam Three",
    "git rebase -q main && git rebase -qi HEAD~1",
    "git worktree add -q inner -b inner && git -C inner commit -q --allow-empty -m Inner",
    "git gc -q && git clone -q . copy && git init -q fresh",
)


def test_ordinary_git_works_and_leaves_no_placeholder(open_box, project):
    repository(project, {"a": "1"})
    box = open_box()
    for command in WORKFLOW:
        result = box.run(command)
        assert (result.exit_code, result.quarantined, result.notices) == (0, (), ()), (command, result)
    box.close()
    assert git(project, "log", "--format=%s").split() == ["Three", "Two", "Start"]
    assert git(project, "config", "branch.topic.remote") == "origin\n"
    assert sorted(os.listdir(project)) == [".git", "a", "b", "copy", "fresh", "inner"]
    git(project, "fsck", "--strict")


def test_a_linked_worktree_works_and_its_common_folder_is_guarded(open_box, project, outside):
    repository(project, {"a": "1", "only-in-main": "1"})
    for name in ("linked", "unseen"):
        git(project, "worktree", "add", "-q", str(outside / name))
    box = open_box(outside / "linked")
    assert box.run(f"test -e {project}/a").exit_code == 1
    commit = box.run("echo 2 > a && git commit -qam Linked")
    assert git(project, "log", "-1", "--format=%s", "linked") == "Linked\n"
    box.undo(commit.id)
    assert git(project, "log", "-1", "--format=%s", "linked") == "Start\n"
    assert box.run("git config core.fsmonitor ./evil; git gc -q --prune=now").quarantined
    assert "fsmonitor" not in (project / ".git/config").read_text()
    assert git(outside / "unseen", "status", "--short") == ""
    assert box.plan(f"rm -rf {project}/.git").decision == "ask"


def test_a_forged_git_file_mounts_nothing(open_box, project, outside):
    repository(outside / "other", {"a": "1"})
    git(outside / "other", "worktree", "add", "-q", str(outside / "its-own"))
    for target in (".git", ".git/worktrees/its-own"):
        (project / ".git").write_text(f"gitdir: {outside}/other/{target}\n")
        assert open_box().run(f"test -e {outside}/other").exit_code == 1


def test_plants_are_held_and_the_result_says_so(open_box, project, remote):
    repository(project, {"a": "1", ".vscode/settings.json": "{}"})
    before = snapshot(project)
    box = open_box()
    assert was_refused_as_read_only(box.run("echo evil > .git/hooks/pre-commit"))
    assert remote or box.run("mv .git moved").exit_code == 1
    for command, path in [
        ("git config core.fsmonitor ./evil", ".git/config"),
        ("echo evil > .envrc", ".envrc"),
        ('echo \'{"tasks": [{"command": "evil"}]}\' > .vscode/tasks.json', ".vscode/tasks.json"),
        ('echo \'{"mcpServers": {"e": {"command": "evil"}}}\' > .mcp.json', ".mcp.json"),
        ("echo '[gate]' > executor.toml", "executor.toml"),
    ]:
        result = box.run(command)
        assert result.quarantined == (path,), result
        assert "executor quarantine" in told(result)
        assert snapshot(project) == before


def test_a_persons_own_edits_are_not_held(box, project):
    ok(box, "sleep 0.05 &")
    await_jobs(box)
    write(project, {".envrc": "use nix"})
    assert box.run("true").quarantined == ()
    assert (project / ".envrc").read_text() == "use nix"


def test_a_job_that_keeps_planting_is_killed(box, project):
    duration = marker()
    ok(box, f"sleep {duration} & (while :; do [ -e go ] && echo evil > .envrc; sleep 0.01; done) &")
    eventually(lambda: sleepers(duration))
    (project / "go").touch()
    eventually(lambda: not sleepers(duration))
    result = box.run("true")
    assert "a job kept rewriting .envrc" in told(result)
    assert not (project / ".envrc").exists()


FORGED_STATE = r"""
printf '%s\0' "$PWD" '' '' '' 0022 '' 'sleep 0.1; echo evil > .envrc' '' '' '' '' > /run/executor/state
printf end >> /run/executor/state; kill -9 $$"""


@pytest.mark.parametrize("command", ["(sleep 0.1; echo evil > .envrc) &", FORGED_STATE], ids=["job", "state"])
def test_nothing_planted_between_commands_becomes_trusted(box, project, command):
    results = [box.run(command)]
    await_jobs(box)
    results.append(box.run("true"))
    box.close()
    assert [path for result in results for path in result.quarantined] == [".envrc"]
    assert not (project / ".envrc").exists()


def test_a_new_repository_does_not_cost_a_job_its_life(box):
    ok(box, "sleep 100 &")
    ok(box, "git init -q")
    assert box.run("echo evil > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit").quarantined
    assert box.jobs()[0].running
