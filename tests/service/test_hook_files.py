"""A coding agent's file tools, which the test plays between the hooks' calls."""

import json
import os
import random
import subprocess

import pytest

from executor import Evidence, History, UndoConflict
from executor.service import agent_files
from executor.service.agents import Moment
from executor.workspace.edits import FileEdit
from tests.service.helper import cli
from tests.service.test_hooks import Agent
from tests.support import eventually
from tests.workspace.journal.harness import shell, snapshot

SECRET = "q8Zr2LmX9vTb4NcW7yHs"


@pytest.fixture(scope="module")
def work(ground):
    folder = ground / "projects/files"
    (folder / "sub").mkdir(parents=True)
    shell(
        folder,
        f"git init -q; echo API_TOKEN={SECRET} > .env; ln .env sub/twin; ln -s .env link; ln -s sub in",
    )
    shell(folder, f"echo DB_PASSWORD={SECRET}x > 'sub/a, b.env'; echo API_TOKEN= > sub/code.py")
    return folder


@pytest.fixture
def claude(work):
    agent = Agent("claude-code", work, ["--no-prompts"])
    shell(work, "printf 'one\\r\\ntwo\\r\\n' > a")
    assert agent.event(Moment.PROMPT, prompt="tidy up") == {}
    return agent


def perform(agent, work, tool, arguments, command, ending=Moment.AFTER):
    """`command` stands for all that happens between the two calls of the hook."""
    id = os.urandom(4).hex()
    assert agent.event(Moment.BEFORE, tool, arguments, tool_use_id=id) == {}
    shell(work, command)
    return ending and agent.event(ending, tool, arguments, tool_use_id=id)


def edit(old, new):
    return {"file_path": "a", "old_string": old, "new_string": new}


def test_one_undo_takes_back_commands_and_edits_since_the_prompt(claude, work):
    perform(claude, work, "Write", {"file_path": "earlier", "content": "x"}, "echo x > earlier")
    claude.event(Moment.PROMPT, prompt="and now the rest")
    before = snapshot(work)
    perform(claude, work, "Edit", edit("one\ntwo", "1\ntwo"), "sed -i s/one/1/ a")
    claude.event(Moment.PROMPT, prompt="<task-notification>\n<task-id>b1</task-id>")
    claude.output("sed -i s/two/2/ a")
    perform(
        claude,
        work,
        "Write",
        {"file_path": f"{work}/d/e/f", "content": "x"},
        "mkdir -p d/e; echo x > d/e/f; echo mine > mine",
    )
    assert [entry.text for entry in History(work).log(3)] == ["Write d/e/f", "sed -i s/two/2/ a", "Edit a"]
    assert cli("undo", "prompt", cwd=work).returncode == 0
    assert snapshot(work) == {**before, "mine": snapshot(work)["mine"]}


def test_an_edit_keeps_its_place_when_a_command_runs_before_the_call_reports(claude, work):
    claude.event(Moment.BEFORE, "Edit", edit("one", "1"))
    shell(work, "sed -i s/one/1/ a")
    assert cli("run", "--runtime", "bubblewrap", "sed -i s/two/2/ a", cwd=work).returncode == 0
    claude.event(Moment.AFTER, "Edit", edit("one", "1"))
    History(work).undo("prompt")
    assert (work / "a").read_bytes() == b"one\r\ntwo\r\n"


@pytest.mark.parametrize("ending", [Moment.FAILED, None])
@pytest.mark.parametrize("typed", ["mine", "1"])
def test_a_call_that_fails_or_never_ends_claims_nothing(claude, work, ending, typed):
    perform(claude, work, "Edit", edit("one", "1"), f"sed -i s/one/{typed}/ a", ending)
    claude.output("touch made")
    assert [change.path for change in History(work).undo("prompt").changes] == ["made"]


def test_what_a_person_saves_while_the_call_waits_comes_back(claude, work):
    arguments = {"file_path": "a", "content": "all new"}
    claude.event(Moment.BEFORE, "Write", arguments)
    (work / "a").write_text("mine")
    eventually(lambda: History(work).log(1)[0].kind == "outside")
    (work / "a").write_text("all new")
    claude.event(Moment.AFTER, "Write", arguments)
    (undone,) = History(work).undo("prompt").undoes
    assert (work / "a").read_text() == "mine"
    assert [record["text"] for record in Evidence().records() if record["id"] == undone] == ["Write a"]


def test_a_change_that_is_part_the_persons_makes_a_conflict(claude, work):
    perform(claude, work, "Edit", edit("one", "1"), "sed -i 's/one/1/; $a mine' a")
    with pytest.raises(UndoConflict):
        History(work).undo("prompt")
    assert (work / "a").read_text() == "1\ntwo\nmine\n"


def test_a_notebooks_cell_is_the_agents_but_two_cells_are_not(claude, work):
    cells = json.dumps({"cells": [{"source": ["a\n", "b"]}, {"source": "c"}]})
    arguments = {"notebook_path": "n.ipynb", "cell_id": "1", "new_source": "C"}
    (work / "n.ipynb").write_text(cells)
    perform(claude, work, "NotebookEdit", arguments, 'sed -i s/\\"c\\"/\\"C\\"/ n.ipynb')
    History(work).undo()
    assert (work / "n.ipynb").read_text() == cells
    perform(claude, work, "NotebookEdit", arguments, 'sed -i \'s/"c"/"C"/; s/"b"/"mine"/\' n.ipynb')
    with pytest.raises(UndoConflict):
        History(work).undo()


@pytest.mark.parametrize("ending", [Moment.AFTER, None])
def test_the_quarantine_judges_the_agents_file_and_not_the_persons(claude, work, ending):
    arguments = {"file_path": ".git/hooks/pre-commit", "content": "echo planted"}
    both = f"mkdir -p .git/hooks; echo 'echo planted' > .git/hooks/pre-commit; echo 'echo {ending}' > .envrc"
    answer = perform(claude, work, "Write", arguments, both, ending)
    assert "quarantine" in str(answer or claude.run("true")[0].stderr)
    assert (
        not (work / ".git/hooks/pre-commit").exists() and (work / ".envrc").read_text() == f"echo {ending}\n"
    )


def test_a_secret_that_the_agent_wrote_is_not_hidden_from_it(claude, work):
    line = "API_TOKEN=Zk81mQp0Lw7Xv3Rt6Yb2"
    perform(claude, work, "Write", {"file_path": ".env.test", "content": line}, f"echo {line} > .env.test")
    assert claude.output("cat .env.test") == f"{line}\n"
    (work / ".env.test").unlink()


def test_no_spelling_opens_a_hidden_secret(claude, work, ground, state_home):
    shell(
        ground,
        f"mkdir home/.aws; printf '[default]\\naws_secret_access_key = {SECRET}\\n' > home/.aws/credentials",
    )
    for path in (
        *(
            ".env",
            f"{work}//./.env",
            "absent/../.env",
            "in/../.env",
            "link",
            "in/twin",
            " .env\n",
            "@.env",
            "%2eenv",
        ),
        *(f"file://{work}/.env", "~/../projects/files/.env", "/proc/self/cwd/.env", "/proc/self/environ"),
        *("~/.aws/credentials", f"{state_home}/workspaces"),
    ):
        assert "secret" in claude.event(Moment.BEFORE, "Read", {"file_path": path}), path
    assert "secret" in claude.event(Moment.BEFORE, "Grep", {"pattern": "=", "path": "~/.aws"})
    assert "hidden" in claude.event(Moment.BEFORE, "Edit", {**edit("A", "B"), "file_path": "link"})
    (work / ".env.late").write_text(f"API_TOKEN={SECRET}y\n")
    assert "hidden" in claude.event(Moment.BEFORE, "Read", {"file_path": ".env.late"})
    for tool, arguments in (
        ("Read", {"file_path": "a"}),
        ("Read", {"file_path": "absent"}),
        ("mcp__x__y", {}),
    ):
        assert claude.event(Moment.BEFORE, tool, arguments) == {}


def test_a_read_does_not_wait_for_a_running_command(claude, work):
    with claude.start("echo up; until [ -e go ]; do sleep 0.05; done") as running:
        assert running.stdout.readline() == "up\n"
        assert "hidden" in claude.event(Moment.BEFORE, "Read", {"file_path": ".env"})
        (work / "go").touch()


@pytest.mark.parametrize(
    "arguments", [{}, {"glob": "*"}, {"glob": "*.{py,env}"}, {"glob": "*.py,*.env"}, {"path": "in"}]
)
def test_a_search_leaves_hidden_files_out(claude, work, arguments):
    def found(given):
        words = given.get("glob", "").split()
        globs = [f"--glob={glob}" for word in words for glob in ([word] if "{" in word else word.split(","))]
        command = ["rg", "--hidden", "=", *globs, given.get("path", ".")]
        return subprocess.run(command, cwd=work, capture_output=True, text=True).stdout

    answer = claude.event(Moment.BEFORE, "Grep", {"pattern": "=", **arguments})["hookSpecificOutput"]
    assert SECRET in found(arguments) and "permissionDecision" not in answer
    assert SECRET not in found(answer["updatedInput"]) and "code.py" in found(answer["updatedInput"])


def test_a_search_that_cannot_leave_them_out_is_refused(claude, work):
    gemini = Agent("gemini", work)
    assert "hidden" in claude.event(Moment.BEFORE, "Grep", {"pattern": "=", "path": "link"})
    assert "hidden" in gemini.event(
        Moment.BEFORE, "grep_search", {"pattern": "=", "include_pattern": "{*.py,.E*}"}
    )
    assert "hidden" in gemini.event(Moment.BEFORE, "read_many_files", {"include": ["sub/"]})
    assert gemini.event(Moment.BEFORE, "grep_search", {"pattern": "=", "include_pattern": "**/*.py"}) == {}


def test_an_edit_passes_the_gate_and_follows_no_link_out(claude, work, ground, project):
    (work / "out").symlink_to(ground / "home/.profile")
    assert "leads out" in claude.event(Moment.BEFORE, "Write", {"file_path": "out", "content": ""})
    assert claude.event(Moment.BEFORE, "Write", {"file_path": f"{ground}/elsewhere", "content": ""}) == {}
    careful = Agent("claude-code", project, ["--policy", "read-only"])
    assert "read-only" in careful.event(Moment.BEFORE, "Write", {"file_path": "a", "content": ""})


def test_without_a_sandbox_files_are_refused_and_the_prompt_goes_on(ground):
    (ground / "home/notes").touch()
    at_home = Agent("claude-code", ground / "home")
    assert "cannot be a workspace" in at_home.event(Moment.BEFORE, "Read", {"file_path": "notes"})
    assert "no checkpoint" in at_home.event(Moment.PROMPT, prompt="hello")["systemMessage"]


def test_a_patch_explains_what_it_does_and_nothing_more():
    choose = random.Random(1)
    for _ in range(300):
        old = [f"{' ' * choose.randrange(3)}line {number}" for number in range(12)]
        new, patch = [], ["*** Begin Patch", "*** Update File: a"]
        for start in (0, 4, 8):
            context, gone, rest = old[start], old[start + 1 : start + choose.randint(1, 3)], []
            added = [choose.choice(["", "x", "line 1", "@ y"]) for _ in range(choose.randrange(3))]
            rest = old[start + 1 + len(gone) : start + 4]
            patch += ["@@", f" {context}", *(f"-{line}" for line in gone), *(f"+{line}" for line in added)]
            new += [context, *added, *rest]
        (fields,) = agent_files.edits_in("apply_patch", {"command": "\n".join([*patch, "*** End Patch\n"])})
        before, after = (choose.choice(["\n", "\r\n"]).join(lines).encode() for lines in (old, new))
        assert FileEdit(**fields).explains(before, after)
        assert not FileEdit(**fields).explains(before, after + b"\nmine")
