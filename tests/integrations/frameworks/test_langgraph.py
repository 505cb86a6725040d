import asyncio
import sqlite3
from contextlib import closing

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

import executor
from executor.integrations.langgraph import python_tool, shell_tool, sql_tool
from tests.integrations.frameworks.scripted import answers, scripted
from tests.support import write

TASK = {"messages": [("user", "Go.")]}
THREAD = {"configurable": {"thread_id": "1"}}


def one_node(model, tools, checkpointer=None):
    """All calls of a turn run in one node, which starts again on a resume."""
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)
    return graph.compile(checkpointer)


def a_task_each(model, tools, checkpointer):
    return create_agent(model, tools, checkpointer=checkpointer)


def shell(command):
    return "shell", {"command": command}


def question(state):
    return state["__interrupt__"][0].value


def resume(graph, answer):
    return graph.invoke(Command(resume=answer), THREAD)


@pytest.fixture
def strict(open_box, project):
    """Each `echo x >> /tmp/NAME` counts a run. With an `rm`, the gate asks."""
    write(project, dict.fromkeys("abc", ""))
    return open_box(policy="strict")


def runs(box):
    return sorted(box.run("cat /tmp/runs").stdout.split())


def test_shell_and_python_keep_their_state_and_report_failures(box):
    model = scripted(
        [shell("mkdir d && cd d")],
        [("python", {"code": "import os; x = os.path.basename(os.getcwd())"})],
        [
            ("python", {"code": "x"}),
            shell("echo out; echo err >&2; exit 3"),
            shell("git push"),
            shell("a\0b"),
        ],
        [shell("seq 100000")],
    )
    said = answers(one_node(model, [shell_tool(box), python_tool(box)]).invoke(TASK))
    assert [m.content for m in said[:4]] == ["(no output)"] * 2 + [
        "'d'\n",
        "out\nerr\n[executor] exit code 3\n",
    ]
    assert [m.status for m in said] == ["success"] * 3 + ["error"] * 3 + ["success"]
    assert (said[2].artifact["contained"], said[4].artifact["outcome"]) == (True, "denied")
    assert "NUL" in said[5].content
    assert said[6].content.startswith("1\n2\n") and said[6].content.endswith("100000\n")
    assert len(said[6].content) <= 30_000
    assert list(shell_tool(box).tool_call_schema.model_fields) == ["command"]


@pytest.mark.parametrize("build", [one_node, a_task_each])
def test_a_held_call_interrupts_and_every_call_runs_once(strict, project, build):
    model = scripted([shell("echo free >> /tmp/runs; echo said"), shell("rm a; echo held >> /tmp/runs")])
    saver = InMemorySaver()
    asked = question(build(model, [shell_tool(strict)], saver).invoke(TASK, THREAD))
    assert (asked["text"], "delete a" in asked["reason"]) == ("rm a; echo held >> /tmp/runs", True)
    assert (runs(strict), (project / "a").exists()) == (["free"], True)
    # New tools and a new graph, as in another process.
    graph = build(model, [shell_tool(strict)], saver)
    paused = graph.get_state(THREAD).config
    assert [m.content for m in answers(resume(graph, {"approve": asked["id"]}))] == ["said\n", "(no output)"]
    assert (runs(strict), (project / "a").exists()) == (["free", "held"], False)
    replay = build(scripted(), [shell_tool(strict)], saver)
    assert len(answers(replay.invoke(Command(resume={"approve": asked["id"]}), paused))) == 2
    assert runs(strict) == ["free", "held"]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_each_answer_goes_to_the_call_that_it_names(strict, project, asynchronous):
    model = scripted([shell(f"rm {name}; echo {name} >> /tmp/runs") for name in "abc"])
    graph = one_node(model, [shell_tool(strict)], InMemorySaver())
    invoke = (lambda *arguments: asyncio.run(graph.ainvoke(*arguments))) if asynchronous else graph.invoke
    state, asked = invoke(TASK, THREAD), []
    while "__interrupt__" in state:
        asked.append(question(state)["text"][3])
        verb = "reject" if asked[-1] == "b" else "approve"
        state = invoke(Command(resume={verb: question(state)["id"], "note": "keep it"}), THREAD)
        assert len(asked) <= 3
    assert (sorted(asked), runs(strict)) == (["a", "b", "c"], ["a", "c"])
    assert "Approval was refused: keep it" in answers(state)[1].content
    assert (project / "b").exists()


def test_an_answer_that_names_nothing_approves_nothing(strict, project):
    graph = one_node(scripted([shell("rm a")]), [shell_tool(strict)], InMemorySaver())
    asked = question(graph.invoke(TASK, THREAD))
    for answer in (True, "yes", {"approve": True}, {"approve": asked["id"][:6]}):
        assert question(resume(graph, answer)) == asked
    assert (project / "a").exists()
    executor.Approvals().approve(asked["id"])
    assert answers(graph.invoke(None, THREAD))[0].status == "success"
    assert not (project / "a").exists()


def test_it_asks_again_if_the_command_has_come_to_mean_something_else(strict, project):
    write(project, {"sub/a": ""})
    graph = one_node(scripted([shell("rm a")]), [shell_tool(strict)], InMemorySaver())
    asked = question(graph.invoke(TASK, THREAD))
    strict.run("cd sub")
    assert question(resume(graph, {"approve": asked["id"]}))["id"] != asked["id"]
    assert (project / "a").exists() and (project / "sub" / "a").exists()


def test_a_call_that_broke_off_is_not_run_again(strict, monkeypatch):
    graph = one_node(scripted([shell("echo once >> /tmp/runs")]), [shell_tool(strict)], InMemorySaver())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("executor.integrations.langgraph.report", lambda *_: 1 / 0)
        graph.invoke(TASK, THREAD)
    assert "not run again" in answers(graph.invoke(None, THREAD))[0].content
    assert runs(strict) == ["once"]


def test_without_a_thread_a_held_call_is_reported(strict):
    (said,) = answers(one_node(scripted([shell("rm a")]), [shell_tool(strict)]).invoke(TASK))
    assert f"executor approve {said.artifact['approval_id']}" in said.content


def test_sql_is_held_on_its_row_count_and_commits_once(project):
    with closing(sqlite3.connect(project / "shop.db")) as plain, plain:
        plain.execute("CREATE TABLE stock (id INTEGER PRIMARY KEY, n INTEGER)")
        plain.executemany("INSERT INTO stock VALUES (?, 0)", [[n] for n in range(200)])
    queries = ["UPDATE stock SET n = n + 1", "SELECT sum(n) AS total FROM stock", "SELECT nothing_here"]
    model = scripted(*([("sql", {"query": query})] for query in queries))
    with executor.Database(f"sqlite:///{project}/shop.db", runtime="bubblewrap") as db:
        graph = one_node(model, [sql_tool(db)], InMemorySaver())
        asked = question(graph.invoke(TASK, THREAD))
        assert ("200" in asked["reason"], db.run("SELECT sum(n) FROM stock").rows[0]) == (True, (0,))
        update, total, mistake = answers(resume(graph, {"approve": asked["id"]}))
        assert "[executor] committed: stock: 200 updated." in update.content
        assert ("total" in total.content, "200" in total.content) == (True, True)
        assert (mistake.status, "nothing_here" in mistake.content) == ("error", True)
        db.undo(update.artifact["id"])
        assert db.run("SELECT sum(n) FROM stock").rows[0] == (0,)


@pytest.fixture
def stock(project):
    """Opens the database anew, as another process would."""
    with closing(sqlite3.connect(project / "shop.db")) as plain, plain:
        plain.execute("CREATE TABLE stock (id INTEGER PRIMARY KEY, n INTEGER)")
        plain.executemany("INSERT INTO stock VALUES (?, 0)", [[n] for n in range(200)])
    return lambda: executor.Database(f"sqlite:///{project}/shop.db", runtime="bubblewrap")


def ask(db, query, call_id, thread="1"):
    config = {"configurable": {"thread_id": thread, "checkpoint_ns": "tools"}}
    return sql_tool(db).invoke(
        {"type": "tool_call", "name": "sql", "args": {"query": query}, "id": call_id}, config
    )


def test_a_transaction_is_held_at_its_commit(stock):
    queries = ["BEGIN", "UPDATE stock SET n = n + 1", "COMMIT"]
    with stock() as db:
        model = scripted(*([("sql", {"query": query})] for query in queries))
        graph = one_node(model, [sql_tool(db)], InMemorySaver())
        asked = question(graph.invoke(TASK, THREAD))
        _, update, commit = answers(resume(graph, {"approve": asked["id"]}))
        assert (update.artifact["state"], commit.artifact["state"]) == ("open", "committed")
        assert db.run("SELECT sum(n) FROM stock").rows == [(200,)]


def test_a_thread_goes_on_after_its_commit_is_rejected(stock):
    queries = ["BEGIN; UPDATE stock SET n = 1", "COMMIT", "UPDATE stock SET n = 2 WHERE id = 2"]
    with stock() as db:
        model = scripted(*([("sql", {"query": query})] for query in queries))
        graph = one_node(model, [sql_tool(db)], InMemorySaver())
        _, commit, later = answers(resume(graph, {"reject": question(graph.invoke(TASK, THREAD))["id"]}))
        assert (commit.artifact["outcome"], later.artifact["state"]) == ("denied", "committed")
        assert db.run("SELECT sum(n) FROM stock").rows == [(2,)]


def test_a_write_in_a_transaction_that_ended_with_its_process_is_not_reported_as_kept(stock):
    write = "BEGIN; UPDATE stock SET n = 1 WHERE id = 1"
    with stock() as db:
        ask(db, write, "kept")
        ask(db, "COMMIT", "commit")
        assert ask(db, write.replace("= 1", "= 2"), "lost").artifact["state"] == "open"
        assert ask(db, "UPDATE stock SET n = 9 WHERE id = 9", "other", thread="2").status == "error"
        assert ask(db, write.replace("= 1", "= 2"), "lost").status == "success"
    with stock() as db:
        assert ask(db, write, "kept").status == "success"
        again = ask(db, write.replace("= 1", "= 2"), "lost")
        assert (again.status, again.artifact["state"]) == ("error", "rolled_back")
        for query in ("UPDATE stock SET n = 3 WHERE id = 3", "COMMIT"):
            assert "nothing of it was kept" in ask(db, query, "late").content
        assert ask(db, "ROLLBACK", "end").status == ask(db, "SELECT 1", "next").status == "success"
        assert db.run("SELECT id FROM stock WHERE n").rows == [(1,)]


def test_a_threads_settings_are_its_own_and_outlast_the_process(stock):
    with stock() as db:
        ask(db, "PRAGMA cache_size = 77", "set")
        assert "77" not in ask(db, "PRAGMA cache_size", "get", thread="2").content
    with stock() as db:
        assert "77" in ask(db, "PRAGMA cache_size", "get").content


def test_the_example(example, project):
    write(project, {"build/x": ""})
    example("LangGraph", model=scripted([shell("rm -r build")]), input=lambda prompt: "y")
    assert not (project / "build").exists()
