"""The LangGraph part of tests/test_released_data.py."""

from executor import Sandbox
from executor.integrations.langgraph import shell_tool
from tests.release import on_release, released_code  # noqa: F401

# ruff: noqa: F811

NODE = {"configurable": {"thread_id": "1", "checkpoint_ns": "tools:1"}}


def call(id):
    return {"type": "tool_call", "id": id, "name": "shell", "args": {"command": "echo x >> runs; cat runs"}}


def test_a_call_that_the_release_ran_gives_its_first_result_and_does_not_run_again(
    on_release, runtime, project
):
    first = on_release(f"""
        from executor.integrations.langgraph import shell_tool

        with sandbox() as box:
            message = shell_tool(box).invoke({call("old")!r}, {NODE!r})
        told = [message.content, message.status, message.artifact]
    """)
    with Sandbox(project, runtime=runtime) as box:
        again = shell_tool(box).invoke(call("old"), NODE)
        assert [again.content, again.status, again.artifact] == first
        assert (project / "runs").read_text() == "x\n"
        shell_tool(box).invoke(call("new"), NODE)
        assert (project / "runs").read_text() == "x\nx\n"
