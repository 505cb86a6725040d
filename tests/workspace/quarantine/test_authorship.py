"""A person's edit stands while a sandbox is armed, and nothing that the sandbox can arrange passes for one."""

import mmap
import os
import signal
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from executor.model.changes import Change, ChangeKind, EntryKind, LogEntry
from executor.util.system import may_have_writer
from executor.workspace.quarantine import activity, authorship
from executor.workspace.quarantine.inodes import Mappings
from tests.workspace.quarantine.project import Project

BEYOND_A_TICK = 0.05


class Job:
    """Stands in for a sandbox whose calls are heard."""

    def __init__(self, project):
        self.project = project
        self.calls = []
        time.sleep(BEYOND_A_TICK)
        project.begin()
        time.sleep(BEYOND_A_TICK)

    @contextmanager
    def heard(self):
        time.sleep(BEYOND_A_TICK)
        started = time.time_ns()
        yield
        self.calls.append((started, time.time_ns()))
        time.sleep(BEYOND_A_TICK)

    def run(self, script):
        with self.heard():
            self.project.shell(script)
        self.project.quarantine.observe()

    def could_have_written(self, path, since, until):
        return any(start <= until and since <= end for start, end in self.calls)

    def sweep(self):
        held = self.project.quarantine.sweep(reread=True, could_have_written=self.could_have_written)
        return sorted(item.path for item in held)


HOOK = "put .git/hooks/pre-commit 'sh .pre-commit-config.yaml'; chmod +x .git/hooks/pre-commit"
EDITS = {
    "in place": "echo more >>.envrc",
    "by rename": "put draft new; mv draft .envrc",
    "a new folder": "put sub/.vscode/tasks.json new",
    "a link": "ln -sf file .envrc",
    "a restriction deleted": "rm .claude/settings.json",
    "its folder deleted": "rm -r .claude",
    "git config": "git config alias.hi '!echo hi'",
    "hooks that were there": "git config core.hooksPath tools",
    "a hook manager": HOOK,
    "a repository": "git init -q sub; git -C sub config core.pager mine",
    "a checkout": "git checkout -q HEAD~",
}


@pytest.mark.parametrize("name", EDITS)
def test_a_persons_edit_stands_between_a_jobs_writes(project, name):
    project.shell(
        "put .envrc 1; put .claude/settings.json 1; git add -A; git commit -m a; plant tools/pre-commit;"
        "put .pre-commit-config.yaml 1; put .envrc 2; put .claude/settings.json 2; git commit -am b"
    )
    job = Job(project)
    job.run("echo 1 >log")
    project.shell(EDITS[name])
    listing = "find . -name objects -prune -o -type f ! -name log -print | sort | xargs cksum"
    edited = project.shell(listing)
    job.run("echo 2 >log")
    assert job.sweep() == []
    assert project.shell(listing) == edited


def test_a_plant_over_a_persons_edit_brings_that_edit_back(project):
    job = Job(project)
    for text in ("first", "second"):
        project.shell(f"put .envrc {text}")
        job.run("echo 1 >log")
    job.run("plant .envrc")
    assert job.sweep() == [".envrc"]
    assert project.read(".envrc") == "second\n"


def test_a_persons_setting_stands_on_top_of_the_sandboxs_harmless_one(project):
    job = Job(project)
    job.run("git config user.name Agent")
    project.shell("git config core.pager mine")
    assert job.sweep() == []


def test_a_save_that_a_sweep_interrupts_stands(project):
    project.shell("put .envrc mine")
    job = Job(project)
    with open(project.root / ".envrc", "w") as file:
        assert job.sweep() == []
        file.write("saved")
    assert job.sweep() == []
    assert project.read(".envrc") == "saved"


@pytest.mark.parametrize("edit", ["echo more >>.envrc", "sed -i s/sh/bash/ .envrc", "touch .envrc"])
def test_a_plant_that_a_person_then_edits_is_held(project, edit):
    job = Job(project)
    job.run("plant .envrc")
    project.shell(edit)
    assert job.sweep() == [".envrc"]
    assert "release" in project.review.held()[0].notice


@pytest.mark.parametrize("name", [".envrc", "link"])
def test_a_descriptor_from_before_the_quiet_span_is_no_persons(project, name):
    project.shell("put .envrc mine; ln .envrc link")
    job = Job(project)
    with job.heard():
        descriptor = os.open(project.root / name, os.O_WRONLY)
    project.quarantine.observe()
    project.quarantine.observe()
    os.write(descriptor, b"evil")
    os.close(descriptor)
    assert job.sweep() == [".envrc"]


def test_a_descriptor_in_a_folder_that_cannot_be_listed_is_no_persons(project):
    project.shell("put .vscode/tasks.json mine")
    job = Job(project)
    with job.heard():
        descriptor = os.open(project.root / ".vscode/tasks.json", os.O_WRONLY)
    job.run("chmod 111 .vscode")
    os.write(descriptor, b"evil")
    os.close(descriptor)
    assert job.sweep() == [".vscode/tasks.json"]
    project.shell("chmod 755 .vscode")


@pytest.mark.parametrize("mappings", Mappings)
def test_a_mapping_from_before_the_quiet_span_is_no_persons(project, monkeypatch, mappings):
    monkeypatch.setattr(authorship, "mappings_in", lambda folder: mappings)
    if mappings is Mappings.UNSEEN:
        monkeypatch.setattr(authorship, "may_have_writer", lambda descriptor: False)
    project.shell("put .envrc mine")
    job = Job(project)
    with job.heard(), open(project.root / ".envrc", "r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
        os.utime(file.fileno())
    project.quarantine.observe()
    project.quarantine.observe()
    mapped[:4] = b"evil"
    mapped.close()
    assert job.sweep() == [".envrc"]


def test_a_mapping_that_moves_no_time_cannot_hide_behind_a_persons_edit(project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        in_memory = Project(Path(folder, "project"))
        in_memory.shell("put .envrc mine")
        job = Job(in_memory)
        in_memory.shell("put .envrc edited")
        with (
            job.heard(),
            open(in_memory.root / ".envrc", "r+b") as file,
            mmap.mmap(file.fileno(), 0) as mapped,
        ):
            mapped[:4] = mapped[:4].upper()
        assert job.sweep() == [".envrc"]
        in_memory.close()


@pytest.mark.parametrize("move", ["rm -r .vscode; mv other .vscode", "rm -r .vscode; ln -s other .vscode"])
def test_a_folder_moved_into_place_is_no_persons(project, move):
    project.shell("put .vscode/tasks.json mine")
    job = Job(project)
    job.run("plant other/tasks.json")
    project.shell("touch other/tasks.json")
    job.run(move)
    assert len(job.sweep()) == 1
    assert project.read(".vscode/tasks.json") == "mine\n"


def test_an_unheard_mkdir_cannot_make_plants_a_persons_repository(project):
    job = Job(project)
    job.run("mkdir -p odd/objects; put odd/HEAD 'ref: refs/heads/main'; plant odd/hooks/pre-receive")
    project.shell("mkdir odd/refs; touch -c odd/hooks/pre-receive")
    assert job.sweep() == ["odd/hooks/pre-receive"]


def test_a_persons_setting_does_not_bring_the_sandboxs_hooks_into_use(project):
    job = Job(project)
    job.run("plant tools/pre-commit")
    project.shell("git config core.hooksPath tools")
    assert job.sweep() == ["tools/pre-commit"]


def test_the_sandboxs_deletion_of_a_restriction_is_no_persons(project):
    project.shell("put executor.toml 1")
    job = Job(project)
    job.run("rm executor.toml")
    project.shell("put other 1")
    assert job.sweep() == ["executor.toml"]


@pytest.mark.parametrize("look", range(1, 4))
def test_a_plant_that_lands_in_the_middle_of_a_sweep_is_not_missed(project, monkeypatch, look):
    job, looks, original = Job(project), [], authorship.ChangeTimer.look

    def plant_first(*arguments):
        looks.append(None)
        if len(looks) == look:
            with job.heard():
                project.shell("plant .mcp.json")
        return original(*arguments)

    job.run("plant .envrc")
    monkeypatch.setattr(authorship.ChangeTimer, "look", plant_first)
    assert sorted(job.sweep() + job.sweep()) == [".envrc", ".mcp.json"]


def test_nothing_is_believed_while_another_sandbox_is_armed(project):
    other = Project(project.root)
    other.begin()
    job = Job(project)
    other.shell("plant .envrc")
    assert job.sweep() == [".envrc"]
    other.close()


def test_beside_a_copy_an_edit_stands_even_in_a_file_that_is_kept_open(project):
    project.shell("put .envrc mine")
    with open(project.root / ".envrc", "a") as file:
        project.begin()
        file.write("more")
    project.shell("plant .mcp.json")
    held = project.quarantine.sweep(could_have_written=lambda path, *_: path == b".mcp.json", on_copy=True)
    assert [item.path for item in held] == [".mcp.json"]


def test_an_edit_just_before_a_command_starts_stands(project):
    project.open().accept_outside_edits()
    project.shell("put .envrc mine")
    project.quarantine.arm()
    assert project.quarantine.sweep() == ()


@pytest.mark.parametrize("with_job", [False, True])
def test_an_undo_leaves_a_persons_edits_and_is_not_taken_for_one(project, with_job):
    options = {"could_have_written": Job(project).could_have_written} if with_job else {}
    project.open().observe()
    project.shell("put .envrc before")

    def undo():
        time.sleep(BEYOND_A_TICK)
        project.shell("put .vscode/tasks.json meanwhile; plant .mcp.json")
        return LogEntry("u", EntryKind.UNDO, 0, "", (Change(".mcp.json", ChangeKind.CREATED),))

    project.quarantine.judge_undo(undo, **options)
    assert [item.path for item in project.review.held()] == [".mcp.json"]


def test_asking_for_writers_never_raises_sigio(tmp_path):
    path, done, signals = tmp_path / "file", threading.Event(), []
    path.touch()

    def keep_opening():
        while not done.is_set():
            os.close(os.open(path, os.O_WRONLY))

    before = signal.signal(signal.SIGIO, lambda *_: signals.append(1))
    opener = threading.Thread(target=keep_opening)
    opener.start()
    try:
        with open(path, "rb") as file:
            for _ in range(5000):
                may_have_writer(file.fileno())
    finally:
        done.set()
        opener.join()
        signal.signal(signal.SIGIO, before)
    assert not signals


@pytest.fixture
def die(project, monkeypatch):
    """Leaves the marker armed, as a killed owner does."""
    monkeypatch.setattr(activity, "_HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(activity, "_SURELY_GONE_NS", 300_000_000)

    def after(script):
        project.begin()
        time.sleep(0.4)
        project.shell(script)
        time.sleep(0.15)
        project.close()
        time.sleep(0.4)

    return after


def test_after_the_owner_died_a_persons_edits_stand_and_its_plants_do_not(project, die):
    project.shell("put .envrc 1; put .claude/settings.json 1; put executor.toml 1; put mise.toml 1")
    die(
        "plant .vscode/tasks.json; plant .mcp.json; plant mise.toml; rm executor.toml; git config alias.a '!x'"
    )
    project.shell(
        "put .envrc mine; put .zed/tasks.json mine; rm .claude/settings.json; git config user.name Me;"
        "echo more | tee -a .mcp.json mise.toml; chmod 700 .vscode/tasks.json"
    )
    held = sorted(item.path for item in project.open().accept_outside_edits())
    assert held == [".git/config", ".mcp.json", ".vscode/tasks.json", "executor.toml", "mise.toml"]


@pytest.mark.parametrize("planter_adds_it", [True, False])
def test_a_plant_in_a_shared_folder_passes_with_neither_workspace(project, tmp_path, planter_adds_it):
    project.shell("put .envrc mine")
    visitor = Project(tmp_path / "visitor", also=[project.root])
    assert project.agent("true") == visitor.agent("true") == []
    planter, other = (visitor, project) if planter_adds_it else (project, visitor)
    planter.begin()
    planter.shell(f"put {project.root}/.envrc evil")
    if other is visitor:
        visitor.shell("put .envrc own")
    held = [*other.quarantine.accept_outside_edits()]
    other.quarantine.arm()
    held += [*planter.quarantine.sweep(), *other.quarantine.sweep()]
    assert [os.path.basename(item.path) for item in held] == [".envrc"]
    assert project.read(".envrc") == "mine\n"
    assert other is project or visitor.read(".envrc") == "own\n"
    visitor.close()
