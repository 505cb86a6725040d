import json
import mmap
import os
import subprocess
import sys

import pytest

from executor.model.errors import WorkspaceError
from executor.workspace.quarantine.activity import ActivityMarker
from executor.workspace.quarantine.files import WatchedFiles
from executor.workspace.state import workspace_state
from tests.workspace.quarantine.project import Project

WATCHED = """
    .envrc sub/deep/.envrc .ENVRC .env\u200crc .mise.toml executor.toml .vscode/tasks.json .VSCode/Settings.JSON
    .v\u017fcode/launch.json app.code-workspace .idea/runConfigurations/a.xml .idea/workspace.xml .run/a.run.xml
    .devcontainer/devcontainer.json .claude/settings.json .claude/settings.local.json .claude/hooks/a.sh .mcp.json
    .cursor/mcp.json .cursor/hooks.json .gemini/settings.json .codex/config.toml .GIT/HOOKS/pre-commit
""".split()  # noqa: SIM905


def test_new_files_are_held_and_leave_no_placeholder(project):
    assert project.agent(";".join(f"plant {path}" for path in WATCHED)) == sorted(WATCHED)
    assert project.shell("find . -path ./.git -prune -o ! -type d -print") == "./file\n"


def test_changed_files_come_back_with_their_mode_and_owner(project):
    project.shell(";".join(f"put {path} mine; chmod 640 {path}" for path in WATCHED))
    owner = 4321 if os.geteuid() == 0 else os.geteuid()
    project.shell(f"chown -R {owner} .")
    assert project.agent(";".join(f"plant {path}" for path in WATCHED)) == sorted(WATCHED)
    for path in WATCHED:
        status = (project.root / path).stat()
        assert (project.read(path), status.st_mode & 0o777, status.st_uid) == ("mine\n", 0o640, owner)


def test_other_files_are_left_alone_and_cost_no_reading(project, monkeypatch):
    others = (
        "src/hooks/use.js config .github/workflows/ci.yml .claude/notes.md node_modules/a/.vscode/tasks.json"
    )
    assert project.agent(";".join(f"put {path} x" for path in others.split())) == []
    monkeypatch.setattr(WatchedFiles, "unlocked", pytest.fail)
    assert project.agent("echo 2 >>file; mkdir new; git add -A; git commit -m two") == []


def test_a_folder_swapped_for_a_link_comes_back_and_the_link_is_not_followed(project, tmp_path):
    project.shell("put .vscode/tasks.json mine; put ../outside/tasks.json theirs")
    assert project.agent("mv .vscode kept; ln -s ../outside .vscode") == [".vscode"]
    assert not (project.root / ".vscode").is_symlink()
    assert project.read(".vscode/tasks.json") == "mine\n"
    assert project.read("../outside/tasks.json") == "theirs\n"


def test_a_trusted_link_is_followed_inside_the_workspace(project):
    project.shell("put shared/editor/tasks.json mine; ln -s shared/editor .vscode; ln -s .envrc .envrc")
    assert project.agent("plant shared/editor/tasks.json") == ["shared/editor/tasks.json"]


def test_deleting_is_free_unless_it_lifts_a_restriction(project):
    project.shell(
        "put .envrc 1; put executor.toml 1; put .claude/settings.json 1; put sub/.claude/settings.json 1"
    )
    assert project.agent("rm -r .envrc sub") == []
    held = project.agent("rm -r executor.toml .claude; echo kept >.claude; mkdir executor.toml")
    assert set(held) == {".claude", ".claude/settings.json", "executor.toml"}
    assert project.read("executor.toml") == project.read(".claude/settings.json") == "1\n"
    assert "+kept" in project.review.diff(project.review.find(".claude"))


def test_a_restriction_cannot_be_rolled_back_or_copied_in(project):
    project.shell(
        "put .claude/settings.json lax; git add -A; git commit -m a; put .claude/settings.json strict"
    )
    project.shell("put vendor/.claude/settings.local.json lax")
    assert project.agent("git checkout .claude") == [".claude/settings.json"]
    assert project.agent("cp vendor/.claude/* .claude") == [".claude/settings.local.json"]


def test_the_policy_in_use_stays_watched_in_later_sessions(project):
    project.shell("put conf/policy.toml mine")
    project.extra_paths = [str(project.root / "conf/policy.toml"), "/elsewhere/policy.toml"]
    assert project.agent("mv conf other") == ["conf/policy.toml"]
    project.close()
    project.extra_paths = []
    assert project.agent("put conf/policy.toml lax") == ["conf/policy.toml"]
    assert project.read("conf/policy.toml") == "mine\n"


def test_an_ides_bookkeeping_passes_and_its_run_configurations_do_not(project):
    state = "put .idea/workspace.xml '<project><component name=\"{}\">{}</component></project>'"
    project.shell(state.format("ChangeListManager", 1))
    assert project.agent(state.format("ChangeListManager", 2)) == []
    assert project.agent(state.format("RunManager", 2)) == [".idea/workspace.xml"]


def test_a_persons_edit_between_commands_is_the_new_trusted_state(project):
    project.agent("true")
    project.shell("put .envrc mine")
    assert project.agent("true") == []
    assert project.agent("plant .envrc") == [".envrc"]
    assert project.read(".envrc") == "mine\n"


def test_a_plant_is_swept_on_opening_after_a_kill(project):
    program = f"""
import os, pathlib
from tests.workspace.quarantine.project import Project
project = Project(pathlib.Path({str(project.root)!r}))
project.begin()
project.shell("plant .envrc")
os.kill(os.getpid(), 9)
"""
    top = os.path.normpath(f"{__file__}/../../../..")
    assert subprocess.run([sys.executable, "-c", program], cwd=top).returncode == -9
    assert [item.path for item in project.open().accept_outside_edits()] == [".envrc"]
    project.shell("put .envrc mine")
    assert project.agent("true") == []


def test_one_sandbox_does_not_trust_what_another_is_writing(project):
    other = Project(project.root)
    other.begin()
    project.open().accept_outside_edits()
    other.shell("plant .envrc")
    assert [item.path for item in project.quarantine.accept_outside_edits()] == [".envrc"]
    other.close()


def test_a_write_through_a_mapping_is_found_by_rereading(project):
    project.shell("put .envrc mine")
    project.begin()
    with open(project.root / ".envrc", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:4] = b"evil"
        assert [item.path for item in project.quarantine.sweep(reread=True)] == [".envrc"]
        mapped[:4] = b"more"
        assert project.read(".envrc") == "mine\n"


def test_a_write_during_the_sweep_is_kept_too(project, monkeypatch):
    replace = WatchedFiles.replace

    def edit_first(files, path, new):
        project.shell("put .envrc second")
        return replace(files, path, new)

    monkeypatch.setattr(WatchedFiles, "replace", edit_first)
    project.agent("put .envrc first")
    assert [project.review.diff(item).split()[-1] for item in project.review.held()] == ["+first", "+second"]


def test_a_fifo_does_not_hang_the_sweep_and_can_be_released(project):
    assert project.agent("mkfifo .envrc") == [".envrc"]
    project.review.release(project.review.find(".envrc"))
    assert (project.root / ".envrc").is_fifo()
    assert project.agent("true") == []


@pytest.mark.parametrize(("state", "message"), [('{"format": 99}', "format 99"), ("{", "damaged")])
def test_a_store_that_cannot_be_read_is_refused(project, state, message):
    project.agent("true")
    project.close()
    with open(f"{workspace_state(str(project.root))}/quarantine/state.json", "w") as file:
        file.write(state)
    with pytest.raises(WorkspaceError, match=message):
        project.open().accept_outside_edits()


def cli(project, *arguments):
    command = [sys.executable, "-m", "executor", "quarantine", "--workspace", project.root, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_person_reviews_releases_and_drops(project):
    assert json.loads(cli(project, "--json").stdout) == []
    project.shell("put .envrc mine")
    project.agent(r"printf 'new\033[2J\n' >.envrc; plant .mcp.json")
    ids = {item["path"]: item["id"] for item in json.loads(cli(project, "list", "--json").stdout)}
    assert "-mine\n+new\\x1b[2J\n" in cli(project, "show", ids[".envrc"][:5]).stdout

    assert cli(project, "release", ".envrc").stdout == "Released .envrc.\n"
    assert project.agent("true") == []
    assert project.read(".envrc") == "new\033[2J\n"

    cli(project, "drop", ids[".mcp.json"])
    assert cli(project).stdout == "Nothing is in quarantine.\n"
    missing = cli(project, "release", ids[".mcp.json"])
    assert missing.returncode == 125 and "nothing named" in missing.stderr


def test_releasing_over_a_later_edit_holds_that_edit(project):
    project.agent("put .envrc agent")
    project.shell("put .envrc later")
    (displaced,) = project.review.release(project.review.find(".envrc"))
    assert project.read(".envrc") == "agent\n"
    project.review.release(displaced)
    assert project.read(".envrc") == "later\n"


def test_a_release_is_trusted_while_a_sandbox_runs_and_what_it_exposes_is_not(project):
    project.agent("plant h/pre-commit; git config core.hooksPath h")
    project.begin()
    held = project.review.release(project.review.find(".git/config"))
    assert [item.path for item in held] == ["h/pre-commit"]
    assert project.quarantine.sweep() == ()
    assert project.shell("git config core.hooksPath") == "h\n"


def test_a_change_has_the_id_that_earlier_releases_gave_it(project):
    project.agent("put .envrc x; chmod 644 .envrc")
    assert [item.id for item in project.review.held()] == ["b7c216c4"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_keeps_nor_removes_its_parents_marker(tmp_path):
    marker, observer = ActivityMarker(str(tmp_path)), ActivityMarker(str(tmp_path))
    marker.arm()
    marker.disarm()
    if (child := os.fork()) == 0:
        marker.close()
        os._exit(0)
    os.waitpid(child, 0)
    marker.arm()
    assert (observer.others().armed, observer.others().dead) == (True, [])
    waiting, release = os.pipe()
    if (child := os.fork()) == 0:
        os.read(waiting, 1)
        os._exit(0)
    try:
        marker.close()
        assert len(observer.others().dead) == 1
    finally:
        os.write(release, b"x")
        os.waitpid(child, 0)
        os.close(waiting)
        os.close(release)
