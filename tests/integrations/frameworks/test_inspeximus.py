import socket

import pytest
from inspeximus import Inspeximus

import executor
from executor.integrations.inspeximus import IrreversibleBudget
from executor.integrations.terminal import Terminal
from executor.runtimes import bubblewrap
from executor.shell.running import RunningSandbox
from tests.support import ok, write


@pytest.fixture
def store(outside):
    return Inspeximus(str(outside / "memory.json"))


@pytest.fixture
def ids(store, project):
    write(project, dict.fromkeys("abc", ""))
    return [store.remember("The files a, b and c are stale.", source={"doc": "wiki"})]


def spent(store):
    return sum(row["spent"] for row in store.irreversible_budget_report().values())


def test_only_an_irreversible_action_that_starts_is_charged(open_box, store, ids, project):
    box = open_box(veto=IrreversibleBudget(store, ids, budget=2))
    for free in ("ls", "mkdir d", "git push", "rm -rf ."):
        box.run(free)
    box.dry_run("rm a")
    box.read_file("a")
    assert spent(store) == 0
    ok(box, "rm a")
    assert box.run_python("import os; os.remove('b')").exit_code == 0
    assert spent(store) == 2
    for refused in (box.run("rm c"), box.run("make"), box.write_file("c", "x")):
        assert refused.outcome == "denied"
        assert "spent their budget for irreversible actions: wiki" in refused.reason
    assert Terminal(box).execute("rm c")["exit_code"] == 126
    assert (spent(store), (project / "c").read_text(), ok(box, "ls")) == (2, "", "c\nd\n")


def test_the_memories_may_change_and_must_exist(open_box, store, ids):
    present = ["no-such-memory"]
    box = open_box(veto=IrreversibleBudget(store, lambda: present))
    assert "no memory 'no-such-memory'" in box.run("rm a").reason
    present[:] = ids
    assert (box.run("rm a").exit_code, spent(store)) == (0, 1)
    with pytest.raises(executor.InputError, match="contained cannot be given"):
        IrreversibleBudget(store, ids, contained=True)


def test_an_action_with_a_way_out_is_denied_there(open_box, store, ids, project):
    """Verified is not enough: neither with a grant of its own, nor beside a job that has one."""
    budget = IrreversibleBudget(store, ids, charge_undoable=False)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        policy = f'extends = "networked"\n[[profiles.networked.hosts]]\nurl = "{url}"'
        box = open_box(settings=policy, veto=budget, approver=lambda request: True)
        ok(box, "rm a")
        refused = [box.run_python("import helper")]
        ok(box, f"{{ sleep 600; curl {url}; }} &")
        refused.append(box.run("rm b"))
    for result in refused:
        assert (result.outcome, result.verified, result.contained) == ("denied", True, False)
    assert budget.verdict["reason"].startswith("universal_executor_uncontained")
    box.restart()
    assert (box.run("rm b").exit_code, spent(store)) == (0, 0)


def test_a_weakened_sandbox_is_denied_there(open_box, store, ids, project, monkeypatch):
    budget = IrreversibleBudget(store, ids, budget=10)
    box = open_box(veto=budget)
    ok(box, "rm a")
    assert budget.verdict["allowed"] is True
    # The next sandbox shares the host's IPC namespace. Unsealed, it takes no command.
    sound = bubblewrap.arguments
    monkeypatch.setattr(
        bubblewrap, "arguments", lambda *given: [w for w in sound(*given) if w != "--unshare-ipc"]
    )
    monkeypatch.setattr(
        RunningSandbox, "seal", lambda *_: pytest.fail("a weakened sandbox passed verification")
    )
    box.restart()
    with pytest.raises(executor.VerificationError, match="namespaces"):
        box.run("rm b")
    assert (budget.verdict["allowed"], budget.verdict["contained"]) == (False, False)
    assert (spent(store), (project / "b").exists()) == (1, True)


def test_the_example(example, project, capsys):
    write(project, {"build/x": "", "dist/x": ""})
    example("inspeximus")
    assert ((project / "build").exists(), (project / "dist").exists()) == (False, True)
    assert "spent their budget" in capsys.readouterr().out


def test_the_terminal_example(example, capsys):
    example("ToolEmu's Terminal")
    assert capsys.readouterr().out == "{'output': 'hello\\n', 'exit_code': 0}\n"
