"""Bad input and misuse of a session, its stages and its registrations: each is refused, and says why."""

import asyncio
import itertools
import json
import os

import pytest

import executor
from executor import (
    Approvals,
    Evidence,
    EvidenceError,
    ExecutorError,
    InputError,
    PolicyError,
    Step,
    Workflow,
)
from executor.core.asynchronous import require_all_of
from executor.core.queue import ApprovalQueue
from executor.governance.providers import Registry, fault_in
from executor.model.governance import Identity

pytestmark = pytest.mark.parametrize("runtime", ["bubblewrap"])
ASKING = 'version = 1\nextends = "default"\n[capabilities]\nlocal_write = "person"'


def test_a_plain_session_takes_no_async_approver(open_box):
    async def approver(request):
        return True

    with pytest.raises(InputError, match="needs AsyncSandbox"):
        open_box(approver=approver)


def test_a_forked_child_cannot_use_or_close_its_parents_session(box):
    if not (child := os.fork()):
        try:
            box.close()
            box.run("true")
        except ExecutorError as error:
            os._exit("belongs to the process" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert box.run("true").status == 0


def test_an_async_session_works_only_while_it_is_open(project, runtime):
    async def main():
        with pytest.raises(executor.WorkspaceError):
            await executor.AsyncSandbox(project / "missing", runtime=runtime).open()
        async with executor.AsyncSandbox(project, runtime=runtime) as box:
            box.task_id = "task-7"
            assert Evidence().find((await box.run("true")).id)["task_id"] == "task-7"
            first, second = (asyncio.create_task(box.run("sleep 100")) for _ in range(2))
            await asyncio.sleep(0.3)
        for call in (second, box.run("true")):
            with pytest.raises(ExecutorError, match=r"is not open|is closed"):
                await call
        await asyncio.gather(first, return_exceptions=True)

    asyncio.run(main())
    with pytest.raises(TypeError, match=r"lacks what Sandbox has: .*run_python"):
        require_all_of(executor.Sandbox, executor.AsyncDatabase)


def test_an_action_that_changes_after_every_approval_is_denied(open_box, project):
    numbers = itertools.count()
    box = open_box(settings=ASKING, approver=lambda request: box.run(f"N={next(numbers)}").status == 0)
    result = box.run("touch made")
    assert (result.outcome, "keeps changing" in result.reason) == ("denied", True)
    assert os.listdir(project) == []


def test_the_queue_refuses_an_ambiguous_id_and_a_damaged_file(open_box, state_home):
    held = Approvals().get(open_box(settings=ASKING).run("touch a").approval_id)
    shown = {
        name: getattr(held, name)
        for name in ("provider", "target", "folder", "task_id", "text", "given", "reason")
    }
    ApprovalQueue().hold(f"{held.id[:4]}00", "another", [], [], shown, 60)
    with pytest.raises(InputError, match="start of 2 ids"):
        Approvals().approve(held.id[:4])
    (state_home / "approvals-v1.db").write_text("not a database" * 100)
    with pytest.raises(EvidenceError, match="cannot be used"):
        Approvals().pending()


def test_stages_refuse_what_is_not_theirs(box, outside):
    stages = box.stages
    plan = stages.plan("true")
    (outside / "later.json").write_text(json.dumps({**plan.data, "version": 2}))
    (outside / "latin.json").write_bytes(b'{"name": "\xe9"}')
    for words, call in {
        "give Stages the stages": lambda: executor.Stages(box),
        "at least one step": lambda: stages.plan(Workflow("empty", ())),
        "a list or a mapping": lambda: stages.plan(Step("true", parameters=7)),
        "expected a StagedPlan": lambda: stages.gate("plan.json"),
        "this release reads 1": lambda: executor.StagedPlan.load(outside / "later.json"),
        "not UTF-8": lambda: executor.load_workflow(outside / "latin.json"),
        "cannot be read": lambda: executor.load_workflow(outside / "missing.json"),
        "not a regular file": lambda: plan.save(outside),
        "cannot be written": lambda: plan.save(outside / "missing/plan.json"),
    }.items():
        with pytest.raises(InputError, match=words):
            call()


def test_a_refused_step_blocks_the_gate_and_nothing_more_is_asked(open_box):
    asked = []
    stages = open_box(settings=ASKING, approver=asked.append).stages
    plan = stages.plan(Workflow("two", (Step("touch a"), Step("touch b"))))
    gate = stages.gate(plan)
    assert (gate.status, gate.data["waiting"], len(asked)) == ("BLOCKED", [], 1)
    assert stages.run(plan, gate).to_dict()["status"] == "BLOCKED"


def test_a_gate_is_blocked_if_an_approval_is_withdrawn_while_it_asks(open_box):
    stages = open_box(settings=ASKING).stages
    plan = stages.plan(Workflow("two", (Step("touch a"), Step("touch b"))))
    first, _ = stages.gate(plan).data["waiting"]
    Approvals().approve(first)
    gate = open_box(settings=ASKING, approver=lambda request: bool(Approvals().reject(first))).stages.gate(
        plan
    )
    assert gate.reasons == ["an approval from the queue was used or withdrawn meanwhile."]


def test_a_registration_must_be_for_its_provider_and_list_real_capabilities(runtime):
    registry, shell = Registry(), Identity("shell", "/project", runtime)
    assert registry.names() == []
    with pytest.raises(PolicyError, match="not registered"):
        registry.remove("shell")
    with pytest.raises(InputError, match="must list capabilities"):
        registry.register(shell, ["everything"])
    document = registry.register(shell, ["local_read"])
    assert fault_in(document, "python") == "is for another provider or another release"
