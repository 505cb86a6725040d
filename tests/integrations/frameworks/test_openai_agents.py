import pytest
from agents import Agent, Runner, RunState
from agents.testing import ScriptedModel, assistant_message
from openai.types.responses import ResponseFunctionShellToolCall

import executor
from executor.integrations.openai_agents import SandboxShellTool
from tests.support import write

pytestmark = pytest.mark.anyio


def scripted(*actions):
    calls = [
        ResponseFunctionShellToolCall(
            type="shell_call", id=f"i{n}", call_id=f"c{n}", status="completed", action=action
        )
        for n, action in enumerate(actions)
    ]
    return ScriptedModel([*([call] for call in calls), [assistant_message("Done.")]])


def agent_on(box, model, **options):
    return Agent("tester", model=model, tools=[SandboxShellTool(box, **options)])


def outputs(model):
    """What the model was sent for each command."""
    items = [item for item in model.last_call.input if item.get("type") == "shell_call_output"]
    return [output for item in items for output in item["output"]]


@pytest.fixture
async def strict(project):
    write(project, {"a": "", "b": "", "sub/a": ""})
    async with executor.AsyncSandbox(project, "strict", "bubblewrap") as box:
        yield box


async def approve(agent, run, **options):
    state = run.to_state()
    state.approve(run.interruptions[0], **options)
    return await Runner.run(agent, state)


async def test_commands_share_a_shell_and_end_in_their_own_way(strict):
    model = scripted(
        {"commands": ["cd /tmp", "pwd; echo err >&2; exit 3", "sudo ls", "touch skipped"]},
        {"commands": ["seq 9999; sleep 30"], "timeout_ms": 1000, "max_output_length": 400},
        {"commands": ["ls"], "timeout_ms": 10**9},
    )
    assert not (await Runner.run(agent_on(strict, model), "Go.")).interruptions
    _, failed, denied, skipped, slow, too_long = outputs(model)
    assert failed == {"stdout": "/tmp\n", "stderr": "err\n", "outcome": {"type": "exit", "exit_code": 3}}
    assert ("[executor] denied" in denied["stderr"], "Not run" in skipped["stderr"]) == (True, True)
    assert (slow["outcome"], slow["stdout"][-5:]) == ({"type": "timeout"}, "9999\n")
    assert slow["stderr"].endswith("in the background with &.\n")
    assert "limits.seconds" in too_long["stdout"]
    assert (await strict.run("ls /tmp/skipped")).exit_code


async def test_an_approval_survives_serialising_and_runs_each_command_once(strict, project):
    model = scripted({"commands": ["echo x >> /tmp/runs", "cd sub", "rm a"]}, {"commands": ["rm ../b"]})
    agent = agent_on(strict, model)
    run = await Runner.run(agent, "Go.")
    assert "delete sub/a" in agent.tools[0].reason(run.interruptions[0])
    assert (await strict.run("ls /tmp/runs")).exit_code
    agent = agent_on(strict, model)
    state = await RunState.from_string(agent, run.to_state().to_string())
    state.approve(state.get_interruptions()[0])
    run = await Runner.run(agent, state)
    assert (await strict.read_file("/tmp/runs"), (project / "sub" / "a").exists()) == (b"x\n", False)
    state = run.to_state()
    state.reject(run.interruptions[0])
    assert (await Runner.run(agent, state)).final_output == "Done."
    assert (project / "a").exists() and (project / "b").exists()


async def test_an_approval_lapses_if_the_command_has_come_to_mean_something_else(strict, project):
    await strict.run("cd sub")
    model = scripted({"commands": ["rm a"]})
    agent = agent_on(strict, model)
    run = await Runner.run(agent, "Go.")
    await strict.restart()
    await approve(agent, run)
    assert outputs(model)[0]["outcome"]["exit_code"] == 75
    assert (project / "a").exists() and (project / "sub" / "a").exists()


async def test_always_approve_answers_questions_but_not_denials(strict, project):
    model = scripted({"commands": ["rm a"]}, {"commands": ["rm b"]}, {"commands": ["sudo ls"]})
    agent = agent_on(strict, model)
    await approve(agent, await Runner.run(agent, "Go."), always_approve=True)
    assert [output["outcome"]["exit_code"] for output in outputs(model)] == [0, 0, 126]


async def test_always_approve_is_no_person(project, policy_file):
    model = scripted({"commands": ["touch a"]}, {"commands": ["touch b"]})
    policy = policy_file('[capabilities]\nlocal_write = "person"')
    async with executor.AsyncSandbox(project, policy, "bubblewrap") as box:
        agent = agent_on(box, model)
        await approve(agent, await Runner.run(agent, "Go."), always_approve=True)
    assert [output["outcome"]["exit_code"] for output in outputs(model)] == [0, 75]


async def test_on_approval_decides_without_a_pause(strict, project):
    def only_a(context, item):
        return {"approve": "delete a" in agent.tools[0].reason(item)}

    agent = agent_on(strict, scripted({"commands": ["rm a"]}, {"commands": ["rm b"]}), on_approval=only_a)
    assert (await Runner.run(agent, "Go.")).final_output == "Done."
    assert ((project / "a").exists(), (project / "b").exists()) == (False, True)


def test_the_example(example, project):
    write(project, {"build/x": ""})
    example("OpenAI Agents SDK", model=scripted({"commands": ["rm -r build"]}), input=lambda prompt: "y")
    assert not (project / "build").exists()
