import os
import tempfile
from importlib.metadata import entry_points

import anyio
import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python
from inspect_ai.util import OutputLimitExceededError, SandboxEnvironmentSpec, override_sandbox_output_limit
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

import executor
from executor.integrations.inspect_ai import ExecutorConfig, ExecutorEnvironment
from tests.support import eventually, marker, sleepers

pytestmark = pytest.mark.anyio

CONFIG = ExecutorConfig(runtime="bubblewrap")
NEED_ROOT = ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user")


@pytest.fixture(autouse=True)
def samples(outside, monkeypatch):
    """Where the samples' workspaces are made."""
    (outside / "samples").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(outside / "samples"))
    return outside / "samples"


@pytest.fixture
async def sandbox_env(request):
    if request.node.originalname in NEED_ROOT:
        cause = "it adds an account as root, and we promise a read-only system and no way to gain privilege"
        request.applymarker(pytest.mark.xfail(reason=cause, strict=True))
    environments = await ExecutorEnvironment.sample_init("test", CONFIG, {})
    yield environments["default"]
    await ExecutorEnvironment.sample_cleanup("test", CONFIG, environments, False)


def scripted(*calls, answer="Done."):
    outputs = [ModelOutput.for_tool_call("mockllm", name, arguments) for name, arguments in calls]
    outputs.append(ModelOutput.from_content("mockllm", answer))
    for output in outputs:
        # Or Inspect would download a tokenizer to count.
        output.usage = ModelUsage()
    return get_model("mockllm/model", custom_outputs=outputs, memoize=False)


async def test_the_gate_sees_through_the_wrapping(sandbox_env):
    await sandbox_env.write_file("a", "kept")
    held = await sandbox_env.exec(["bash", "--login", "-c", "rm -rf ."], env={"A": "b"})
    assert (held.success, held.returncode, "executor approve" in held.stderr) == (False, 75, True)
    assert (await sandbox_env.exec(["git", "push"])).returncode == 126
    assert await sandbox_env.read_file("a") == "kept"


async def test_long_output_is_whole_or_an_error(sandbox_env):
    command = ["head", "-c", "3000000", "/dev/zero"]
    assert (await sandbox_env.exec(command)).stdout == "\0" * 3_000_000
    with override_sandbox_output_limit(1000), pytest.raises(OutputLimitExceededError):
        await sandbox_env.exec(command)


async def test_a_file_past_the_policys_limit_names_that_limit(sandbox_env):
    await sandbox_env.exec(["truncate", "-s", "70M", "/tmp/sparse"])
    with pytest.raises(OutputLimitExceededError, match=r"limits\.stdin_bytes"):
        await sandbox_env.read_file("/tmp/sparse")


async def test_a_cancelled_call_kills_its_command(sandbox_env):
    duration = marker()
    async with anyio.create_task_group() as group:
        group.start_soon(sandbox_env.exec, ["sleep", duration])
        await anyio.to_thread.run_sync(eventually, lambda: sleepers(duration))
        group.cancel_scope.cancel()
    assert (await sandbox_env.exec(["true"])).success
    assert not sleepers(duration)


async def test_a_bad_policy_leaves_nothing_behind(samples):
    with pytest.raises(executor.PolicyError):
        await ExecutorEnvironment.sample_init("test", "no-such-policy", {})
    assert not os.listdir(samples)


def test_an_eval_with_files_and_a_setup_script(outside, samples, state_home):
    sample = Sample("Go.", files={"data/n.txt": "data:text/plain;base64,MjE="}, setup="cp data/n.txt m.txt")
    model = scripted(
        ("bash", {"command": "cat m.txt"}), ("python", {"code": "print(int(open('m.txt').read()) * 2)"})
    )
    solver = [use_tools(bash(), python()), generate()]
    task = Task([sample], solver=solver, sandbox=SandboxEnvironmentSpec("executor", CONFIG))
    (log,) = eval(task, model, log_dir=str(outside / "logs"))
    assert log.status == "success", log.error
    assert [m.text.strip() for m in log.samples[0].messages if m.role == "tool"] == ["21", "42"]
    assert not list(samples.glob("executor-sample-*"))
    assert not os.listdir(state_home / "workspaces")


def test_inspect_finds_the_provider_without_an_import():
    (entry,) = entry_points(group="inspect_ai", name="executor")
    assert entry.load().ExecutorEnvironment is ExecutorEnvironment


def test_the_example(example):
    logs = example("Inspect AI", model=scripted(("bash", {"command": "uname"}), answer="Linux"))["logs"]
    assert logs[0].results.scores[0].metrics["accuracy"].value == 1
    assert logs[0].samples[0].messages[-2].text == "Linux\n"
