import pytest
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output
from pydantic import ValidationError

from executor.integrations.mini_swe_agent import SandboxEnvironment
from tests.support import write

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def scripted(*commands):
    return DeterministicModel(
        outputs=[make_output("", [{"command": command}], cost=0) for command in commands]
    )


def test_minis_own_config_with_our_class(project):
    write(project, {"a": "", "sub/b": ""})
    config = get_config_from_spec("mini.yaml")
    ours = {
        "environment_class": "executor.integrations.mini_swe_agent.SandboxEnvironment",
        "cwd": str(project),
    }
    environment = get_environment(
        {**config["environment"], **ours, "runtime": "bubblewrap", "policy": "strict"}
    )
    model = scripted(
        "cd sub; x=1; exit 3", "echo $PWD [$x] $TQDM_DISABLE # why", "rm a", "echo 'open", f"{SUBMIT}; ls"
    )
    agent = DefaultAgent(model, environment, **config["agent"])
    assert agent.run("Go.") == {"exit_status": "Submitted", "submission": "a\nsub\n"}
    environment.cleanup()
    said = [message["content"] for message in agent.messages[3::2]]
    assert "<returncode>3<" in said[0]
    assert f"{project} [] 1\n" in said[1]
    assert f"delete {project}/a" in said[2] and "<returncode>75<" in said[2]
    assert agent.serialize()["info"]["config"]["environment"]["policy"] == "strict"


def test_a_submission_holds_no_notice_and_is_never_cut(open_box, project):
    write(project, {".env": "TOKEN=1"})
    environment = SandboxEnvironment(open_box(settings="[limits]\noutput_bytes = 1000"))
    agent = DefaultAgent(
        scripted(f"{SUBMIT}; echo patch"), environment, system_template="", instance_template=""
    )
    assert agent.run()["submission"] == "patch\n"
    assert (
        "cannot be a submission" in environment.execute({"command": f"{SUBMIT}; seq 9999"})["exception_info"]
    )


def test_timeouts_and_bad_input(box, monkeypatch):
    monkeypatch.setenv("HOST_TOKEN", "1")
    environment = SandboxEnvironment(box, timeout=1)
    slow = environment.execute({"command": "echo partial; sleep 30"})
    assert (slow["output"], slow["returncode"], "timed out" in slow["exception_info"]) == (
        "partial\n",
        124,
        True,
    )
    assert "NUL" in environment.execute({"command": "a\0b"})["exception_info"]
    assert environment.execute({"command": "pwd"}, cwd="/tmp")["output"] == "/tmp\n"
    assert "HOST_TOKEN" not in environment.get_template_vars()
    with pytest.raises(ValidationError, match="polcy"):
        SandboxEnvironment(polcy="strict")


def test_the_example(example, project):
    example("mini-swe-agent", model=scripted("touch made", SUBMIT))
    assert (project / "made").exists()
