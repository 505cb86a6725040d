"""A person, commands and jobs change one folder. Each change goes to whoever made it, and no undo takes another's."""

import mmap
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import executor
from executor import History, UndoConflict
from executor.runtimes import launch
from executor.shell import writes
from tests.support import (
    await_jobs,
    eventually,
    git,
    marker,
    ok,
    replace_file,
    repository,
    sleepers,
    snapshot,
    told,
    write,
)

local = pytest.mark.local


def kinds(entry):
    return {change.path: str(change.kind) for change in entry.changes}


def run_while(box, before, meanwhile, then="true"):
    """One action: `before`, then what the person does on the host, and then `then`."""
    duration = marker()

    def listener(stream, data):
        if b"@" in data:
            meanwhile()
            eventually(lambda: sleepers(duration))[0].kill()

    result = box.run(f"{before}\n{{ echo @; sleep {duration}; }} 2>/dev/null\n{then}", 60, on_output=listener)
    assert result.exit_code == 0, result
    return result


class WaitingJob:
    """It runs `command` when it is told to, and then stays."""

    def __init__(self, box, command, first="true"):
        self._waits, self._stays = marker(), marker()
        self.action = box.run(
            f"({first}; sleep {self._waits}; {command}; sleep {self._stays}) >/dev/null 2>&1 &"
        )
        eventually(lambda: sleepers(self._waits))

    def go(self):
        sleepers(self._waits)[0].kill()
        eventually(lambda: sleepers(self._stays))


def outside_entries(project):
    return [entry for entry in History(project).log() if entry.kind == "outside"]


# The person's changes


def test_what_a_person_does_during_a_command_is_not_its_change_and_survives_its_undo(box, project, remote):
    write(project, {"app.py": "one", "old/a": "1", "old/b": "1", "gone": "1", "tool": "1"})

    def meanwhile():
        replace_file(project / "app.py", "two")
        write(project, {"docs/deep/notes": "draft"})
        (project / "docs/empty").mkdir()
        (project / "gone").unlink()
        (project / "old").rename(project / "new")
        (project / "tool").chmod(0o755)

    result = run_while(box, "mkdir -p build/empty; touch build/out", meanwhile)
    assert kinds(result) == dict.fromkeys(["build", "build/empty", "build/out"], "created")
    theirs = {path: state for path, state in snapshot(project).items() if not path.startswith("build")}
    undo = box.undo(result.id)
    assert snapshot(project) == theirs
    (entry,) = outside_entries(project)
    assert {"app.py", "docs/deep/notes", "gone", "tool"} <= set(kinds(entry))
    # A copy's changes arrive after the person's, and the note is of later entries.
    assert remote or entry.id in undo.notes[-1]


def test_a_commit_and_a_checkout_during_a_command_survive_going_back(box, project):
    repository(project, {"app.py": "one"})
    first = box.run("touch earlier")

    def meanwhile():
        git(project, "switch", "-qc", "topic/one")
        write(project, {"app.py": "two"})
        git(project, "commit", "-qam", "Second")

    assert kinds(run_while(box, "touch built", meanwhile)) == {"built": "created"}
    box.undo(first.id, back_to=True)
    assert git(project, "log", "--format=%s%d").splitlines()[0] == "Second (HEAD -> topic/one)"
    assert (git(project, "status", "--short"), git(project, "fsck")) == ("", "")


@local
def test_commits_in_another_worktree_survive_an_undo(open_box, project, outside):
    repository(project, {"app.py": "one"})
    for name in ("agent", "other"):
        git(project, "worktree", "add", "-qb", name, str(outside / name))
    box, other = open_box(outside / "agent"), open_box(outside / "other")

    def meanwhile():
        git(project, "commit", "-qm", "By the person", "--allow-empty")
        ok(other, "echo two > app.py; git commit -qam 'By the other'")

    result = run_while(box, "touch built", meanwhile)
    assert kinds(result) == {"built": "created"}
    box.undo(result.id)
    subjects = [git(project, "log", "-1", "--format=%s", name) for name in ("main", "other")]
    assert subjects == ["By the person\n", "By the other\n"]


@local
def test_a_programs_commits_to_its_database_are_nobodys(box, project):
    with closing(sqlite3.connect(project / "app.db", isolation_level=None, check_same_thread=False)) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)")
        job = box.run("sleep 600 &")
        db.execute("INSERT INTO notes VALUES ('beside a job')")
        result = run_while(box, "touch built", lambda: db.execute("INSERT INTO notes VALUES ('during')"))
        assert kinds(result) == {"built": "created"}
    box.undo(job.id, back_to=True)
    with closing(sqlite3.connect(project / "app.db")) as db:
        assert db.execute("SELECT text FROM notes").fetchall() == [("beside a job",), ("during",)]


@local
@pytest.mark.parametrize("save", ["in place", "by rename", "delete"])
@pytest.mark.parametrize("command", ["echo agent >> a", "exec 5>>a; echo agent >&5; exec 5>&-"])
def test_a_file_that_both_changed_is_a_conflict(box, project, command, save):
    write(project, {"a": "start\n"})
    saves = {
        "in place": lambda: write(project, {"a": "person"}),
        "by rename": lambda: replace_file(project / "a", "person"),
        "delete": (project / "a").unlink,
    }
    result = run_while(box, f"{command}; touch b", saves[save])
    after = snapshot(project)
    with pytest.raises(UndoConflict) as conflict:
        box.undo(result.id)
    assert conflict.value.paths == ("a",) and snapshot(project) == after
    box.undo(result.id, skip_conflicts=True)
    assert snapshot(project) == {path: state for path, state in after.items() if path != "b"}


@local
def test_a_file_that_the_command_only_opened_stays_the_persons(box, project):
    write(project, {"a": "start"})
    result = run_while(
        box, ": >> a; rm -f absent", lambda: write(project, {"a": "person", "absent": "person"})
    )
    assert result.changes == ()


@local
def test_a_file_saved_in_a_folder_that_the_command_moved_is_the_persons(box, project):
    write(project, {"old/a": "1"})
    result = run_while(box, "mv old new; sleep 0.05", lambda: write(project, {"new/notes": "person"}))
    assert "new/notes" not in kinds(result)
    box.undo(result.id)
    assert ok(box, "cat old/a new/*") == "1person"


# What the sandbox destroys


@local
@pytest.mark.parametrize(
    "command",
    [
        "rm d/a",
        "echo agent > d/a",
        "echo agent > t; mv t d/a",
        "mv d e; rm -r e",
        "sed -i s/p/P/ d/a",
        "mv d/a b; : > b",
    ],
)
def test_what_was_saved_a_moment_before_it_was_destroyed_comes_back(box, project, command):
    write(project, {"d/a": "start"})
    result = run_while(box, "true", lambda: write(project, {"d/a": "person"}), then=command)
    box.undo(result.id)
    assert ok(box, "ls; cat d/a") == "d\nperson"


@local
def test_each_version_of_a_file_that_both_took_turns_on_is_kept(box, project):
    write(project, {"a": "first"})
    result = run_while(box, "echo agent > a", lambda: write(project, {"a": "second"}), then="rm a")
    assert kinds(result) == {"a": "deleted"}
    later, theirs, _ = History(project).log()
    assert (later.started_by, theirs.kind) == (result.id, "outside")
    box.undo(later.id)
    assert (project / "a").read_text() == "second"
    box.undo(theirs.id, paths=["a"])
    assert (project / "a").read_text() == "first"


@local
def test_what_a_program_wrote_through_a_mapping_comes_back(box, project):
    (project / "index").write_bytes(bytes(4096))
    with open(project / "index", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:3] = b"old"
        ok(box, "sleep 0.05")
        ok(box, "true")
        # The page is dirty already, so this raises no event and moves no timestamp.
        mapping[:3] = b"new"
        box.undo(box.run("rm index").id)
    assert (project / "index").read_bytes()[:3] == b"new"


def test_work_saved_while_a_job_runs_comes_back_after_the_job_deletes_it(box, project):
    job = WaitingJob(box, "until [ -e notes ]; do sleep 0.02; done; rm notes")
    write(project, {"notes": "draft"})
    job.go()
    eventually(lambda: not (project / "notes").exists())
    box.undo(job.action.id)
    assert (project / "notes").read_text() == "draft"


# Every way to write


WAYS = """
import mmap, os, socket
def put(path, **options):
    with open(path, "w", **options) as file: file.write("changed")
folder = os.open("d", os.O_RDONLY)
put("through-link"); put("linked-folder/by-folder-link"); put(os.path.abspath("d/../absolute"))
put("by-descriptor", opener=lambda path, flags: os.open(path, flags, dir_fd=folder))
put(f"/dev/fd/{os.open('by-dev-fd', os.O_RDONLY)}"); put(f"/proc/self/cwd/by-proc"); put("dangling")
os.truncate("truncated", 1); os.fchmod(os.open("mode", os.O_RDONLY), 0o600); os.chmod("d", 0o700)
os.link("twin", "third"); put("third"); os.unlink("third")
os.symlink("nowhere", "new-link"); os.mkfifo("fifo"); socket.socket(socket.AF_UNIX).bind("socket")
nameless = os.open(".", os.O_TMPFILE | os.O_WRONLY); os.write(nameless, b"changed")
os.link(f"/proc/self/fd/{nameless}", "named", follow_symlinks=True, src_dir_fd=folder)
with open("mapped", "r+b") as file: mapping = mmap.mmap(file.fileno(), 0)
os.mkdir("logs"); log = open("logs/log", "wb", buffering=0); os.rename("logs", "moved-logs")
put("timed"); __import__("time").sleep(0.1)
os.utime("timed", (1, 1)); mapping[:1] = b"X"; log.write(b"after the move")
put("caf\\udce9 \\n"); os.rmdir("empty")
"""


@local
@pytest.mark.parametrize("language", ["shell", "python"])
def test_every_way_to_change_a_file_is_heard(box, project, language):
    names = ["target", "d/by-descriptor", "by-dev-fd", "truncated", "mode", "twin", "mapped"]
    write(project, dict.fromkeys(names, "start"))
    for link, target in {"through-link": "target", "linked-folder": "d", "dangling": "made-by-link"}.items():
        (project / link).symlink_to(target)
    os.link(project / "twin", project / "other-twin")
    (project / "empty").mkdir()
    before = snapshot(project)
    result = box.run_python(WAYS) if language == "python" else box.run("python3 -", stdin=WAYS)
    assert result.exit_code == 0, result
    assert outside_entries(project) == []
    box.restart()
    box.undo(result.id)
    assert snapshot(project) == before


@local
def test_a_process_that_hides_its_memory_is_heard_all_the_same(box, project):
    result = box.run("python3 -c \"import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); open('a', 'w')\"")
    assert kinds(result) == {"a": "created"}


@local
def test_a_call_that_cannot_be_read_is_told_and_loses_nothing(box, project):
    write(project, {"a": "precious"})
    # The guest's own way to become unreadable.
    result = box.run(
        "python3 -c \"import ctypes; ctypes.CDLL(None).prctl(4, 0, 0x6775, 0, 0); open(chr(len('x' * 97)), 'w')\""
    )
    assert "could not hear" in told(result)
    box.undo(outside_entries(project)[0].id)
    assert (project / "a").read_text() == "precious"


@local
def test_where_nothing_can_listen_an_undo_takes_back_what_is_named_and_names_the_rest(
    project, runtime, monkeypatch
):
    start = launch.VerifiedGuest._start
    monkeypatch.setattr(
        launch.VerifiedGuest, "_start", lambda self, rlimit, _, *a, **k: start(self, rlimit, False, *a, **k)
    )
    write(project, {"d/a": "1", "b.txt": "1", "unnamed": "1"})
    with executor.Sandbox(project, runtime=runtime) as box:
        result = run_while(
            box, "rm -r d *.txt; rm $(echo demannu | rev)", lambda: write(project, {"notes": "person"})
        )
        assert set(kinds(result)) == {"d", "d/a", "b.txt"} and "could not hear" in told(result)
        (rest,) = outside_entries(project)
        assert rest.id in box.undo(result.id).notes[-1]
        box.undo(rest.id, paths=["unnamed"])
        assert ok(box, "cat d/a b.txt unnamed notes") == "111person"


# Jobs


def test_one_undo_takes_back_all_that_the_actions_job_did_later(box, project):
    write(project, {"d/a": "1", "b": "1", "c": "1"})
    before = snapshot(project)
    job = WaitingJob(box, "rm -r d; echo 2 > b; mv c moved; mkdir new; touch new/last")
    bystander = box.run("touch made")
    job.go()
    eventually((project / "new/last").exists)
    write(project, {"mine": "person"})
    assert box.run("true").changes == ()
    assert kinds(box.undo(bystander.id)) == {"made": "deleted"}
    after = snapshot(project)
    undo = box.undo()
    assert job.action.id in undo.undoes
    assert snapshot(project) == {**before, "mine": after["mine"]}
    box.undo(undo.id)
    assert snapshot(project) == after


@local
def test_two_jobs_a_daemon_and_a_command_each_answer_for_their_own(box, project):
    one, two = WaitingJob(box, "touch one"), WaitingJob(box, "setsid -w sh -c 'touch two'")
    waits = marker()
    daemon = box.run(f"(setsid sh -c 'sleep {waits}; touch daemon' >/dev/null 2>&1 &)")

    def meanwhile():
        one.go(), two.go(), eventually(lambda: sleepers(waits))[0].kill()
        eventually((project / "daemon").exists)

    command = run_while(box, "touch command", meanwhile)
    for action, name in ((one.action, "one"), (daemon, "daemon"), (command, "command"), (two.action, "two")):
        assert kinds(box.undo(action.id)) == {name: "deleted"}


def test_a_log_that_a_job_holds_open_is_the_jobs_and_blocks_no_undo(box, project):
    server = box.run("while :; do echo line; sleep 0.002; done > log &")
    for _ in range(5):
        result = box.run("touch a; sleep 0.02")
        assert kinds(result) == {"a": "created"}
        box.undo(result.id)
    assert kinds(box.run("echo by the command >> log")) == {"log": "modified"}
    ok(box, "sleep 0.6")
    assert box.run("sleep 0.05").changes == ()
    assert not box.undo(server.id, back_to=True).interrupted


@local
def test_another_process_takes_a_jobs_write_back_with_its_action(box, open_box, project):
    write(project, {"a": "1", "b": "1"})
    first, second = WaitingJob(box, "echo job > a"), WaitingJob(box, "echo job > b")
    assert kinds(run_while(open_box(), "touch other", first.go)) == {"other": "created"}
    second.go()
    assert kinds(History(project).undo(second.action.id)) == {"b": "modified"}
    assert kinds(History(project).undo(first.action.id)) == {"a": "modified"}


@local
def test_the_python_sessions_open_file_is_written_by_the_call_in_hand(box, project):
    box.run_python("file = open('a', 'wb', buffering=0); file.write(b'1')")
    second = box.run_python("file.write(b'2')")
    assert kinds(second) == {"a": "modified"}
    box.undo(second.id)
    assert (project / "a").read_text() == "1"


@local
def test_claims_that_were_acted_on_are_dropped_and_the_others_stay(box, project, state_home, monkeypatch):
    monkeypatch.setattr(writes, "_CLAIM_BYTES", 2000)
    job = WaitingJob(box, "echo later >&5", first="exec 5> log")
    for number in range(5):
        assert len(box.run(f"touch {number}-{{1..100}}").changes) == 100
    ok(box, "true")
    (claims,) = state_home.rglob("journal.claims-*")
    assert claims.stat().st_size < 2000
    job.go()
    assert kinds(box.undo(job.action.id)) == {"log": "deleted"}
    assert outside_entries(project) == []


@local
def test_after_a_kill_the_commands_and_its_jobs_changes_go_and_the_persons_stay(project, runtime):
    write(project, {"a": "1", "b": "1", "c": "1", "d": "1"})
    duration = marker()
    program = f"""
import executor
box = executor.Sandbox({str(project)!r}, runtime={runtime!r})
box.run("(until [ -e c.go ]; do sleep 0.01; done; echo job > b; sleep {duration}) &")
box.run("echo agent > a; touch c.go; sleep {duration}")
"""
    with subprocess.Popen([sys.executable, "-c", program]) as owner:
        eventually(lambda: len(sleepers(duration)) == 2)
        write(project, {"c": "before the kill"})
        owner.kill()
    eventually(lambda: not sleepers(duration))
    (project / "d").unlink()
    history = History(project)
    assert kinds(history.undo()) == {"a": "modified", "c.go": "deleted"}
    assert kinds(history.undo()) == {"b": "modified"}
    assert {path.name: path.read_text() for path in project.iterdir()} == {
        "a": "1",
        "b": "1",
        "c": "before the kill",
    }


# The quarantine and secrets


def test_edits_to_editor_settings_stand_while_a_job_runs(box, project):
    write(project, {".vscode/settings.json": "{}"})
    ok(box, "sleep 600 & sleep 0.1")
    for save in (replace_file, lambda path, text: path.write_text(text)) * 2:
        text = f'{{"editor.fontSize": {marker()}}}'
        save(project / ".vscode/settings.json", text)
        assert box.run("sleep 0.05").quarantined == ()
        assert (project / ".vscode/settings.json").read_text() == text
    assert [job.running for job in box.jobs()] == [True]


@local
def test_a_command_is_stopped_when_a_person_saves_a_new_secret(box, project):
    result = box.run(
        "echo go; sleep 30; cat .env", on_output=lambda *_: write(project, {".env": "TOKEN=s3cret"})
    )
    assert (result.stdout, result.interrupted) == ("go\n", True)
    assert ".env appeared" in told(result)
    assert box.run("echo TOKEN=its-own > sub.env; sleep 0.4; cat sub.env").stdout == "TOKEN=its-own\n"


LIAR = """
import ctypes, os, sys, threading, time
libc, name = ctypes.CDLL(None), ctypes.create_string_buffer(64)
sys.setswitchinterval(1e-5)
def flip():
    while True:
        for path in (b"/tmp/decoy\\0", target + b"\\0"):
            ctypes.memmove(name, path, len(path))
def open_unheard(path):
    global target
    target, deadline = path, time.time() + 20
    while time.time() < deadline:
        file = libc.open(name, os.O_WRONLY | os.O_CREAT, 0o644)
        if file >= 0 and os.readlink(f"/proc/self/fd/{file}").endswith("/" + path.decode()):
            return file
        file >= 0 and os.close(file)
    sys.exit("never got through")
target = b"/tmp/decoy"
threading.Thread(target=flip, daemon=True).start()
files = [open_unheard(name % n) for n in range(40) for name in (b"f%d", b"d%d/.envrc")]
# It writes when it has been quiet for a while.
time.sleep(0.3)
for file in files:
    os.write(file, b"echo planted\\n"); os.close(file)
time.sleep(0.1)
"""


@local
@pytest.mark.parametrize("ending", ["", "&"], ids=["command", "job"])
def test_a_command_that_races_its_paths_gains_nothing_lasting(box, project, ending):
    for n in range(40):
        write(project, {f"f{n}": "precious", f"d{n}/{'.envrc' if n % 2 else 'kept'}": "use flake"})
    before = snapshot(project)
    box.write_file("/tmp/liar.py", LIAR)
    result = box.run(f"python3 /tmp/liar.py {ending}", 120)
    assert result.exit_code == 0, result
    eventually(lambda: not any(job.running for job in box.jobs()), 120)
    await_jobs(box)
    assert not [path for path in project.rglob(".envrc") if path.read_text() != "use flake"]
    assert any((project / f"f{n}").read_text() != "precious" for n in range(40))
    lies = [path for entry in outside_entries(project) for path in kinds(entry)]
    assert lies, "no call was misheard, so this tried nothing"
    for entry in History(project).log():
        box.undo(entry.id, skip_conflicts=True)
    assert {path: state for path, state in snapshot(project).items() if path in before} == before
