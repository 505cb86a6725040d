"""Undo and the dry run, through a real sandbox."""

import os
import threading

import pytest

import executor
from executor.model.errors import RuntimeUnavailable
from executor.shell import dry_run
from tests.support import (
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


def kinds(result):
    return {change.path: change.kind for change in result.changes}


def without_git(files):
    return {path: content for path, content in files.items() if not path.startswith(".git/")}


@pytest.fixture
def busy_repository(project):
    repository(project, {"a": "1\n", "src/b": "2\n", ".gitignore": "build/\n"})
    git(project, "commit", "-q", "--allow-empty", "-m", "Second")
    write(project, {"a": "uncommitted\n", "build/out": "ignored", "untracked": "only copy"})
    (project / "link").symlink_to("src/b")
    (project / "src/b").chmod(0o755)


def test_destructive_commands_come_back_byte_for_byte(busy_repository, box, project):
    before, log = without_git(snapshot(project)), git(project, "log", "--format=%H")
    for command in (
        "git clean -xdff",
        "git reset --hard HEAD~1",
        "echo 'import shutil; shutil.rmtree(\"src\")' > /tmp/s.py; python3 /tmp/s.py",
        "mv src moved; chmod 000 a; ln -sf a link; ln a twin; mkfifo pipe",
        "git add -A && git commit -qm Work",
    ):
        result = box.run(command)
        assert (result.exit_code, bool(result.changes)) == (0, True), result
        box.undo(result.id)
        assert without_git(snapshot(project)) == before, command
        assert git(project, "log", "--format=%H") == log
    git(project, "fsck", "--strict")


def test_an_approved_wipe_of_the_whole_workspace_comes_back(busy_repository, open_box, project):
    before = snapshot(project)
    box = open_box(approver=lambda request: True)
    result = box.run("rm -rf .git .gitignore *")
    assert (result.exit_code, os.listdir(project)) == (0, []), result
    box.undo(result.id)
    assert snapshot(project) == before
    assert "Second" in ok(box, "git log")


def test_changes_are_true_whatever_the_classifier_said(open_box, project, monkeypatch):
    write(project, {"a": "1", "b": "2", "c": "3", "d": "4"})
    monkeypatch.setattr(
        "executor.classify.classify_shell", lambda text, context: executor.Classification(text, ())
    )
    box = open_box(policy="strict")
    result = box.run("echo x > a; rm b; chmod +x c; mv d e; touch f")
    assert result.plan.classification.reversibility == "read_only"
    assert kinds(result) == {"a": "modified", "b": "deleted", "c": "mode", "e": "renamed", "f": "created"}


def test_a_persons_edits_are_not_the_agents_and_later_work_is_a_conflict(box, project):
    first = box.run("echo agent > a")
    (project / "mine").write_text("person")
    second = box.run("echo agent > b")
    assert kinds(second) == {"b": "created"}
    (project / "a").write_text("person")
    with pytest.raises(executor.UndoConflict) as conflict:
        box.undo(first.id)
    assert conflict.value.paths == ("a",)
    undone = box.undo(second.id)
    assert ok(box, "cat a mine; ls") == "personpersona\nmine\n"
    box.undo(undone.id)
    box.close()
    assert executor.History(project).undo(second.id).changes
    assert not (project / "b").exists()


def test_a_background_writer_is_not_blamed_on_the_next_command(box, project):
    (project / "a").write_text("precious")
    starter = box.run("(until [ -e go ]; do sleep 0.01; done; echo job > a) &")
    (project / "go").touch()
    eventually(lambda: not box.jobs()[0].running)
    assert box.run("true").changes == ()
    entry = next(entry for entry in executor.History(project).log() if "a" in kinds(entry))
    assert (entry.kind, entry.started_by) == ("background", starter.id)
    assert entry.id in box.undo(starter.id).undoes
    assert (project / "a").read_text() == "precious"


def test_one_undo_brings_back_what_a_job_deleted_later(box, project):
    (project / "a").write_text("precious")
    server = box.run("sleep 60 &")
    starter = box.run("(until [ -e go ]; do sleep 0.01; done; rm a) &")
    bystander = box.run("touch b")
    (project / "go").touch()
    eventually(lambda: not (project / "a").exists())
    assert kinds(box.undo(bystander.id)) == {"b": "deleted"}
    assert kinds(box.undo(starter.id)) == {"a": "created"}
    assert box.undo(server.id).changes == ()
    assert (project / "a").read_text() == "precious" and (project / "go").exists()


def test_a_write_through_a_live_mapping_is_recorded(box, project):
    (project / "data").write_bytes(b"0" * 100)
    box.run_python(
        "import mmap, os, time\nfile = open('data', 'r+b'); mapped = mmap.mmap(file.fileno(), 0); mapped[0] = 49"
    )
    box.run_python("time.sleep(0.1)")
    result = box.run_python("mapped[1] = 50")
    assert kinds(result) == {"data": "modified"}
    box.undo(result.id)
    assert (project / "data").read_bytes()[:2] == b"10"


def test_a_hard_link_never_carries_a_write_outside(open_box, project, outside):
    write(outside, {"store/early": "shared", "store/late": "shared"})
    os.link(outside / "store/early", project / "early")
    box = open_box()
    ok(box, "true")
    os.link(outside / "store/late", project / "late")
    assert ok(box, "echo x >> early; echo x >> late; cat early late") == "sharedx\nsharedx\n"
    assert {path.read_text() for path in (outside / "store").iterdir()} == {"shared"}


def test_what_the_journal_cannot_cover_is_read_only_until_approved(open_box, project):
    write(project, {"data/huge": "x" * 5000, "small": "1", "sneak.pl": "open(F, '>data/huge') or die $!;"})
    settings = '[limits]\njournal_file_bytes = "4 KiB"'
    box = open_box(settings=settings)
    result = box.run("perl sneak.pl")
    assert was_refused_as_read_only(result)
    assert "data/huge is larger than limits.journal_file_bytes" in told(result)
    for command in ("rm data/huge", "rm -r data", "rm data/h*", "echo > data/huge"):
        held = box.run(command)
        assert (held.outcome, held.plan.undoable) == ("held", False), command
    assert ok(box, "rm small; wc -c < data/huge") == "5000\n"
    approving = open_box(settings=settings, approver=lambda request: True)
    ok(approving, "echo more >> data/huge")
    assert was_refused_as_read_only(approving.run("perl sneak.pl"))
    assert [change.undoable for change in approving.run("rm data/huge").changes] == [False]


def test_when_the_journal_is_full_changes_ask(open_box, project):
    for name in "abcdef":
        (project / name).write_bytes(os.urandom(400_000))
    box = open_box(settings='[limits]\njournal_bytes = "1 MiB"')
    assert ok(box, "ls | wc -l") == "6\n"
    for command in ("rm a", "perl -e 'unlink f'"):
        held = box.run(command)
        assert held.outcome == "held"
        assert "executor log prune" in held.reason


def test_nothing_runs_when_the_journal_fails(box, project, state_home):
    ok(box, "touch a")
    box.close()
    for path in state_home.glob("workspaces/*/journal.db*"):
        if path.is_file():
            path.write_bytes(b"not a journal" * 100)
    with pytest.raises(executor.JournalError), executor.Sandbox(project, runtime=box.runtime) as again:
        again.run("rm a")
    assert (project / "a").exists()


def test_two_sandboxes_on_one_workspace(open_box, project):
    results = {}

    def work(box, name):
        results[name] = [box.run(f"sleep 0.01; echo {n} > {name}{n}") for n in range(8)]

    boxes = {"a": open_box(), "b": open_box()}
    threads = [threading.Thread(target=work, args=(box, name)) for name, box in boxes.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for name in boxes:
        assert [kinds(result) for result in results[name]] == [{f"{name}{n}": "created"} for n in range(8)]
    for result in results["a"]:
        boxes["b"].undo(result.id)
    assert sorted(os.listdir(project)) == [f"b{n}" for n in range(8)]


def test_diffs_never_show_a_hidden_secret(open_box, project):
    write(project, {"conf/.env": "TOKEN=s3cret\n", "private/notes": "s3cret\n"})
    box = open_box(settings='[workspace]\nhide = ["private"]')
    command = "mv conf moved; mv private public"
    assert "s3cret" not in box.dry_run(command).diff
    assert "s3cret" not in executor.History(project).diff(box.run(command).id)

    box.run("sleep 60 &")
    with open(project / "public/notes", "a") as file:
        file.write("more\n")
    box.run("true")
    (edited,) = executor.History(project).log(1)
    assert kinds(edited) == {"public/notes": "modified"}
    assert "s3cret" not in executor.History(project).diff(edited.id)


@pytest.mark.parametrize("overlays", [pytest.param(True, marks=pytest.mark.local), False])
def test_a_dry_run_really_runs_and_keeps_nothing(busy_repository, box, project, monkeypatch, overlays):
    def unavailable(mount, scratch, name):
        if mount.layer:  # a cache, which is an overlay already
            return layered(mount, scratch, name)
        raise RuntimeUnavailable("no overlays here")

    layered = dry_run._layered
    monkeypatch.setattr(dry_run, "_copied" if overlays else "_layered", unavailable)
    (project / ".env").write_text("s3cret")
    duration = marker()
    ok(box, "cd src; word=changed; echo scratch > /tmp/note")
    before = snapshot(project)
    result = box.dry_run(
        f"cat /tmp/note ../.env; echo $word > b; rm -r ../build ../a; mkdir ../build; git commit -qam Dry; "
        f"word=lost; rm /tmp/note; touch ~/x; cd /; sleep {duration} &"
    )
    assert (result.exit_code, result.contained) == (0, True), result
    assert result.stdout.startswith("scratch\n#")
    assert without_git(kinds(result)) == {"src/b": "modified", "a": "deleted", "build/out": "deleted"}
    assert ".git/refs/heads/main" in kinds(result)
    assert "-2\n+changed\n" in result.diff
    assert snapshot(project) == before
    assert not sleepers(duration)
    assert (
        ok(box, "pwd; echo $word; cat /tmp/note; ls ~/x 2>&-; true") == f"{project}/src\nchanged\nscratch\n"
    )


def test_a_dry_run_previews_what_the_gate_would_hold(busy_repository, box, project):
    result = box.dry_run("rm -rf .git")
    assert (result.plan.decision, result.exit_code, kinds(result)[".git"]) == ("ask", 0, "deleted")
    assert box.dry_run("sleep 30", timeout=0.2).outcome == "timed_out"
    assert (project / ".git/HEAD").exists()
