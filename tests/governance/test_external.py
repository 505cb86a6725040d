"""Governed requests, seen from the server's side."""

import pytest

import executor
from executor import Approvals, Evidence, Step
from tests.proxy.fixtures import BEARER, NETWORKED, company_ca, entry, names, own_settings, serve  # noqa: F401
from tests.proxy.servers import TOKEN
from tests.support import eventually, ok, told, write

# ruff: noqa: F811

POST = "curl -sf -d @body https://api.test/items"
MONEY = '[tags.money]\nhosts = ["api.test"]\n'


@pytest.fixture
def api(serve):
    return serve(names=["api.test", "docs.test"])


@pytest.fixture
def open_api(open_box, entry, api, project):
    write(project, {"body": "payload-7"})
    hosts = entry("https://api.test", api, BEARER) + entry("https://docs.test", api)
    return lambda more="", **options: open_box(settings=NETWORKED + hosts + more, **options)


def test_an_external_write_needs_its_acknowledgement_and_is_sent_once(open_api, api, project):
    stages = open_api(approver=lambda request: True).stages
    assert "the step does not declare" in stages.plan(Step(POST, capabilities=("external_read",))).reasons[0]
    plan = stages.plan(Step(POST, capabilities=("external_write",)))
    rehearsal = stages.dry_run(plan)
    assert (rehearsal.status, rehearsal.data["steps"][0]["without_network"]) == ("PASS", True)
    unacknowledged = stages.gate(plan, rehearsal)
    assert "--acknowledge-external-write" in unacknowledged.reasons[0]
    assert not stages.run(plan, unacknowledged).ok
    gate = stages.gate(plan, rehearsal, acknowledge_external_write=True)
    write(project, {"body": "another"})
    assert not stages.run(plan, gate).ok
    assert api.connections == 0
    write(project, {"body": "payload-7"})
    first, replayed = stages.run(plan, gate), stages.run(plan, gate)
    assert (first.ok, replayed.ok, api.seen) == (True, False, ["POST /items"])
    record = Evidence().find(first.results[0].id)
    assert (record["severity"], record["contained"]) == ("L4", False)
    assert [(r["method"], r["allowed"], r["credential"]) for r in record["requests"]] == [
        ("POST", True, True)
    ]
    assert Evidence().summary()["requests"] == {"allowed": 1, "refused": 0, "writes": 1}


def test_an_acknowledgement_is_not_the_person_that_a_tag_demands(open_api):
    stages = open_api(MONEY + '[capabilities]\nmoney = "person"').stages
    plan = stages.plan(POST)
    (waiting,) = stages.gate(plan, acknowledge_external_write=True).data["waiting"]
    Approvals().approve(waiting)
    assert stages.gate(plan, acknowledge_external_write=True).ok


def test_a_tagged_host_is_reached_neither_by_name_nor_by_unknown_code(open_api, api, project):
    write(project, {"Makefile": "all:\n\t-curl -sf https://api.test/a\n\tcurl -sf https://docs.test/b\n"})
    box = open_api(MONEY)
    assert "capability money" in box.run("curl https://API.test/a").reason
    ok(box, "make -s")
    assert api.seen == ["GET /b"]


def test_unknown_code_without_external_read_runs_isolated(open_api, api, project):
    write(project, {"Makefile": "all:\n\t@echo $$https_proxy\n"})
    result = open_api('[capabilities]\nexternal_read = "deny"').run("make -s")
    assert (result.stdout, result.contained) == ("\n", True)


def test_a_write_that_the_proxy_refused_goes_through_the_queue(open_api, api, project):
    write(project, {"Makefile": f"all:\n\t{POST}\n"})
    box = open_api()
    first = box.run("make -s")
    assert (api.seen, f"executor approve {first.approval_id}" in told(first)) == ([], True)
    assert "POST https://api.test/items" in Approvals().approve(first.approval_id).reason
    assert box.run("make").exit_code
    assert [open_api().run("make -s").exit_code == 0 for _ in range(2)] == [True, False]
    assert api.seen == ["POST /items"]
    assert "payload-7" not in str(Evidence().find(first.id))


def test_no_approval_lends_a_capability_that_the_policy_denies(open_api, api, project):
    write(project, {"Makefile": f"all:\n\t{POST}\n"})
    box = open_api('[capabilities]\nexternal_write = "deny"')
    result = box.run("make -s")
    assert result.approval_id is None
    with pytest.raises(executor.PolicyError):
        box.approve(result.requests[0])
    assert box.run("make -s").exit_code and api.seen == []


def test_a_credential_is_redacted_and_an_escalating_task_is_graded(open_api, project):
    (project / "big").write_bytes(bytes(2000))
    box = open_api("[limits]\njournal_file_bytes = 1000", approver=lambda request: True)
    results = [
        box.run(command, task_id=task) for command, task in [("rm big", "A"), (POST, "B"), (POST, "A")]
    ]
    assert [Evidence().find(result.id)["severity"] for result in results] == ["L3", "L4", "L6"]
    assert Evidence().find(box.run(f"echo {TOKEN}").id)["text"] == "echo [redacted]"


def test_what_a_job_requests_after_the_last_action_is_recorded(open_api, api, project):
    box = open_api()
    ok(box, "(until [ -e go ]; do sleep 0.02; done; curl -sf https://docs.test/late; touch done) &")
    (project / "go").touch()
    eventually((project / "done").exists)
    box.close()
    assert [request["url"] for request in Evidence().latest()[0]["requests"]] == ["https://docs.test/late"]
    assert Evidence().summary()["requests"]["allowed"] == len(api.seen) == 1
