"""A workspace on a disk that takes `a` and `A`, or two forms of `é`, for one name. The sandbox tells them apart."""

import os
import random
from contextlib import suppress

import pytest

from executor.runtimes.sharing import CopyReason, reason_to_copy
from tests.folding_disk import folding_disk
from tests.support import git, ok, replace_file, repository, snapshot, told, write
from tests.workspace.mirror.pair import paired

SECRET = "API_TOKEN=sk-live-4f9a8b7c6d5e4f3a2b1c\n"
COMPOSED, DECOMPOSED = "caf\u00e9", "cafe\u0301"
TASK = '{"tasks": [{"command": "x", "runOptions": {"runOn": "folderOpen"}}]}'


@pytest.fixture
def project():
    with folding_disk() as folder:
        yield folder


def contents(root):
    return sorted(path.read_text() for path in root.rglob("*") if path.is_file())


def listing(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def test_an_engine_that_could_mount_it_gets_a_copy(project, monkeypatch):
    from tests.runtimes.remote import ENGINE_SOCKET

    monkeypatch.setenv("DOCKER_HOST", f"unix://{ENGINE_SOCKET}")
    assert reason_to_copy([str(project)]) is CopyReason.FOLDED_NAMES


def test_two_spellings_are_both_kept_and_the_result_names_the_renamed(box, project):
    pairs = [("a", "A"), (COMPOSED, DECOMPOSED), ("docs/x", "Docs/x")]
    names = [name for pair in pairs for name in pair]
    result = box.run("mkdir docs Docs; " + "; ".join(f"printf {n} > {name}" for n, name in enumerate(names)))
    assert (contents(project), result.discarded) == (list("012345"), ())
    renamed = [path.name for path in project.glob("*.sandbox-*")]
    assert len(renamed) == 3
    assert all(name in told(result) for name in renamed)
    assert sorted(ok(box, "find . -mindepth 1 -printf '%P\\n'").split()) == listing(project)
    box.undo(result.id)
    assert listing(project) == []


@pytest.mark.parametrize(
    ("command", "after"),
    [
        ("mv a A", {"A": "1", "sub/b": "2"}),
        ("mv a A; printf 3 >> A", {"A": "13", "sub/b": "2"}),
        ("mv sub Sub", {"a": "1", "Sub/b": "2"}),
        ("mv sub Sub; mv Sub/b Sub/B; printf 3 > Sub/c", {"a": "1", "Sub/B": "2", "Sub/c": "3"}),
        ("rm a; mkdir A; printf 3 > A/c", {"A/c": "3", "sub/b": "2"}),
    ],
)
def test_a_rename_that_changes_only_the_case_is_a_rename(open_box, project, command, after):
    def files():
        return {
            str(path.relative_to(project)): path.read_text() for path in project.rglob("*") if path.is_file()
        }

    write(project, before := {"a": "1", "sub/b": "2"})
    box = open_box()
    result = box.run(command)
    assert (files(), "spelling" in told(result)) == (after, False)
    assert sorted(ok(box, "find * -type f").split()) == sorted(after)
    box.undo(result.id)
    assert files() == before
    assert sorted(ok(box, "find * -type f").split()) == sorted(before)


def test_a_persons_rename_of_the_case_reaches_the_sandbox(box, project):
    write(project, {"sub/a": "1"})
    ok(box, "true")
    for old, new in (("sub/a", "sub/A"), ("sub", "Sub")):
        # Linux does nothing for two names of one file.
        (project / old).rename(project / "moving")
        (project / "moving").rename(project / new)
    assert ok(box, "find * -type f") == "Sub/A\n"


def test_a_secret_is_neither_read_nor_replaced_under_another_spelling(open_box, project):
    write(project, {".env": SECRET})
    box = open_box()
    assert box.run("cat .ENV .Env").stdout == ""
    ok(box, "echo mine > .ENV")
    ok(box, "rm -f .ENV*; mkdir .Env; rmdir .Env")
    assert (project / ".env").read_text() == SECRET
    for spelling in (".env", ".ENV"):
        replace_file(project / spelling, SECRET.replace("4f9a", "0000"))
        assert box.run("grep -r sk-live .").stdout == ""


@pytest.mark.parametrize(
    ("plant", "host_reads"),
    [
        (".GIT/hooks/pre-commit", ".git/hooks/pre-commit"),
        (".git/HOOKS/pre-commit", ".git/hooks/pre-commit"),
        (".git/CONFIG", ".git/config"),
        (".Vscode/tasks.json", ".vscode/tasks.json"),
        (".vscode/TASKS.json", ".vscode/tasks.json"),
        ("new/.VSCODE/Tasks.json", "new/.vscode/tasks.json"),
    ],
)
@pytest.mark.parametrize("first", ["true", "rm -r .vscode"])
def test_nothing_passes_the_quarantine_under_another_spelling(open_box, project, plant, host_reads, first):
    repository(project, {".vscode/tasks.json": "{}"})
    text = "[core]\nfsmonitor = runOn" if plant.endswith("CONFIG") else TASK
    open_box().run(f"{first}; mkdir -p $(dirname {plant}); cat > {plant}; chmod +x {plant}", stdin=text)
    assert not (project / host_reads).exists() or "runOn" not in (project / host_reads).read_text()


def test_branches_that_differ_in_case_keep_their_commits(open_box, project):
    repository(project, {"a": "1"})
    script = "for b in fix Fix; do git switch -qc $b main; git commit -q --allow-empty -m $b; done; git switch -q main"
    ok(open_box(), script)
    assert sorted(git(project, "log", "--branches", "--format=%s").split()) == ["Fix", "Start", "fix"]


@pytest.mark.parametrize("seed", range(4))
def test_no_content_is_lost_whatever_the_spellings(project, seed):
    chance, names = random.Random(seed), ["a", "A", COMPOSED, DECOMPOSED]
    with paired(here=project) as pair:
        for step in range(25):
            for number in range(chance.randint(1, 5)):
                path, other = (
                    pair.there.joinpath(*chance.choices(names, k=chance.randint(1, 2))) for _ in "12"
                )
                with suppress(OSError):
                    match chance.choice(["write", "write", "mkdir", "move", "move", "remove"]):
                        case "write":
                            path.write_text(f"{step}.{number}")
                        case "mkdir":
                            path.mkdir()
                        case "move":
                            path.rename(other)
                        case "remove":
                            (os.rmdir if path.is_dir() else os.unlink)(path)
            wanted = contents(pair.there)
            pair.sync()
            assert contents(project) == wanted
            assert snapshot(pair.there) == snapshot(project)
