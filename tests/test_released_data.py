"""What the release stored opens whole. In each test the release writes one format, and today's code uses it.

Both sides keep to the documented API. LangGraph's ledger needs that framework, so its test is in
tests/integrations/frameworks/test_released_ledger.py.
"""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import executor
from executor import Approvals, Authorisation, DryRun, Evidence, History, StagedPlan
from tests.proxy.fixtures import NETWORKED, company_ca, entry, names, own_settings, serve  # noqa: F401
from tests.release import on_release, released_code  # noqa: F401
from tests.support import git, ok, repository, snapshot, write

# ruff: noqa: F811

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.parametrize("runtime", ["bubblewrap"])]

PASSWORD = "PASSWORD=correct-horse\n"


@pytest.fixture
def cli(project):
    def call(*arguments):
        command = [sys.executable, "-m", "executor", *arguments]
        done = subprocess.run(command, cwd=project, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return call


@pytest.fixture
def shop(outside):
    (outside / "data").mkdir()
    path = outside / "data" / "shop.db"
    with closing(sqlite3.connect(path)) as database:
        database.executescript("""
            CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, photo BLOB, credit REAL);
            CREATE TABLE orders (customer INTEGER REFERENCES customers ON DELETE CASCADE, note);
            CREATE TABLE tags (name TEXT PRIMARY KEY, uses) WITHOUT ROWID;
            INSERT INTO customers VALUES (1, 'Zoë', x'00ff', 0.1), (2, NULL, NULL, 1e300);
            INSERT INTO orders VALUES (1, 'first'), (1, 9007199254740993), (2, NULL);
            INSERT INTO tags VALUES ('new', 1);
        """)
    return path


def dump(path):
    with closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


def test_the_journal_lists_shows_undoes_and_redoes(on_release, open_box, project):
    repository(project, {"edited": "one\n", "gone/deep/file": "two\n", "moved": "three\n", "tool": "four\n"})
    (project / "large").write_bytes(bytes(range(256)) * 8192)
    (project / "link").symlink_to("edited")
    before = snapshot(project)
    commands = [
        "echo more >> edited; rm -r gone link large",
        "mv moved renamed; chmod +x tool; ln tool twin; touch $'odd\\xff name'",
        "git add -A && git -c user.name=A -c user.email=a@example.com commit -qm Next",
        "echo late > late",
    ]
    ids, undo, diff = on_release(f"""
        with sandbox() as box:
            results = [box.run(command) for command in {commands!r}]
            assert all(result.exit_code == 0 for result in results), results
            ids = [result.id for result in results]
            told = ids, box.undo().id, executor.History(".").diff(ids[0])
    """)
    history = History(project)
    log = {entry.id: entry for entry in history.log()}
    assert list(log) == [undo, *reversed(ids)]
    assert [log[id].text for id in ids] == commands
    assert {("renamed", "renamed"), ("mode", "tool")} <= {(c.kind, c.path) for c in log[ids[1]].changes}
    assert "+more" in diff and history.diff(ids[0]) == diff
    history.undo(undo)
    assert (project / "late").read_text() == "late\n"
    box = open_box()
    ok(box, "echo today >> edited")
    box.undo(ids[0], back_to=True)
    after = snapshot(project)
    assert {path: after.get(path) for path in before} == before
    # An undo leaves git's new objects.
    assert all(path.startswith(".git/objects/") for path in after.keys() - before.keys())


def test_an_action_that_a_crash_cut_short_is_recovered(on_release, open_box, project):
    write(project, {"precious": "data\n"})
    on_release("""
        def crash(stream, data):
            print("null", flush=True)
            os._exit(0)

        sandbox().run("rm precious; echo done; sleep 60", on_output=crash)
    """)
    assert not (project / "precious").exists()
    open_box().undo()
    assert (project / "precious").read_text() == "data\n"
    assert "lost" in [record.get("outcome") for record in Evidence().records()]
    assert Evidence().summary()["chain"]["valid"]


def test_the_quarantine_lists_restores_and_keeps_its_trust(on_release, open_box, project, cli):
    repository(project, {".envrc": "trusted\n"})
    held = on_release("""
        with sandbox() as box:
            box.run("echo planted > .envrc; mkdir .vscode; echo '{}' > .vscode/tasks.json")
            box.run("git config core.pager planted")
        told = json.loads(cli("quarantine", "--json"))
    """)
    ids = {item["path"]: item["id"] for item in held}
    assert set(ids) == {".envrc", ".vscode/tasks.json", ".git/config"}
    assert json.loads(cli("quarantine", "--json")) == held
    with open_box() as box:
        assert box.run("echo again > .envrc").quarantined == (".envrc",)
    assert (project / ".envrc").read_text() == "trusted\n"
    assert "+planted" in cli("quarantine", "show", ids[".envrc"])
    cli("quarantine", "release", *ids.values())
    assert (project / ".envrc").read_text() == "planted\n"
    assert (project / ".vscode/tasks.json").read_text() == "{}\n"
    assert git(project, "config", "core.pager") == "planted\n"


def test_what_was_hidden_stays_hidden_and_the_sandboxs_own_stays_visible(on_release, open_box, project):
    repository(project, {".env.example": "PASSWORD=example-only\n"})
    write(project, {".env": PASSWORD, "private/customers": "Ada\n"})
    on_release("""
        Path("../hiding.toml").write_text('[workspace]\\nhide = ["private/"]')
        with sandbox("../hiding.toml") as box:
            assert "correct-horse" not in box.run("cat .env").stdout
            box.run("cp .env.example .env.local")
    """)
    # Only the stored state tells that these two were hidden, and who wrote the third.
    git(project, "add", "-f", ".env")
    write(project, {".env": PASSWORD + "MORE=1\n"})
    (project / "private").rename(project / "public")
    box = open_box(policy=project.parent / "hiding.toml")
    assert "correct-horse" not in ok(box, "cat .env")
    assert "Ada" not in ok(box, "cat public/customers")
    assert ok(box, "cat .env.local") == "PASSWORD=example-only\n"


def test_sql_writes_are_listed_and_undone(on_release, shop):
    before = dump(shop)
    ids = on_release(f"""
        with executor.Database({str(shop)!r}, runtime="bubblewrap") as db:
            results = [
                db.run("DELETE FROM customers WHERE id = ?", [1]),
                db.run("UPDATE customers SET name = 'Bo', credit = 2; UPDATE tags SET uses = 2"),
                db.run("INSERT INTO tags VALUES ('old', x'01')"),
            ]
        assert all(result.undoable for result in results), results
        told = [result.id for result in results]
    """)
    with executor.Database(str(shop), runtime="bubblewrap") as db:
        assert [entry.id for entry in db.log()] == ids[::-1]
        assert db.run("INSERT INTO tags VALUES ('today', 0)").undoable
        db.undo()
        for id in reversed(ids):
            db.undo(id)
    assert dump(shop) == before


def test_the_queue_keeps_its_questions_and_each_approval_runs_once(on_release, open_box, project):
    write(project, dict.fromkeys(["approved", "waiting", "rejected", "used"], "") | {"job.sh": "rm -f x\n"})
    approved = "rm -f approved *.tmp; bash job.sh; make -v; echo ran >> runs"
    waiting = on_release(f"""
        queue = executor.Approvals()
        with sandbox("strict") as box:
            queue.approve(box.run("rm -f used").approval_id)
            assert box.run("rm -f used").outcome == "completed"
            queue.reject(box.run("rm rejected").approval_id, note="Keep it")
            queue.approve(box.run({approved!r}, stdin="input").approval_id, by="ada")
            told = box.run("rm waiting", task_id="T").approval_id
    """)
    assert [(held.id, held.text, held.task_id) for held in Approvals().pending()] == [
        (waiting, "rm waiting", "T")
    ]
    box = open_box(policy="strict")
    assert box.run("rm -f used").outcome == "held"
    rejected = box.run("rm rejected")
    assert (rejected.outcome, "Keep it" in rejected.reason) == ("denied", True)
    assert box.run("rm waiting").approval_id == waiting
    Approvals().approve(waiting)
    assert box.run("rm waiting").outcome == "completed"
    first, second = (box.run(approved, stdin="input") for _ in range(2))
    assert (first.outcome, second.outcome, (project / "runs").read_text()) == ("completed", "held", "ran\n")
    assert Evidence().find(first.id)["approvals"][0]["by"] == "ada"


def test_approvals_of_python_and_sql_run_once(on_release, open_box, project, shop):
    write(project, {"a": ""})
    code, statement = "import os; os.remove('a'); open('a', 'w')", "DELETE FROM orders WHERE customer = ?"
    on_release(f"""
        with sandbox("strict") as box, executor.Database({str(shop)!r}, "strict", "bubblewrap") as db:
            for held in box.run_python({code!r}), db.run({statement!r}, [1]), db.run("DROP TABLE tags"):
                executor.Approvals().approve(held.approval_id)
    """)
    box = open_box(policy="strict")
    assert [box.run_python(code).outcome for _ in range(2)] == ["completed", "held"]
    with executor.Database(str(shop), "strict", "bubblewrap") as db:
        assert [db.run(statement, [1]).outcome for _ in range(2)] == ["completed", "held"]
        assert db.run("DROP TABLE tags").state == "committed"


def test_stage_files_go_on_from_any_stage(on_release, open_box, project, outside):
    write(project, {"a": "", "input": "ran\n"})
    on_release("""
        with sandbox("strict", approver=lambda request: True) as box:
            spent_plan = box.stages.plan("true")
            spent = box.stages.gate(spent_plan)
            assert box.stages.run(spent_plan, spent).ok
            plan = box.stages.plan("rm -f a; cat input >> runs", task_id="T")
            dry_run = box.stages.dry_run(plan)
            gate = box.stages.gate(plan, dry_run)
        files = {"plan": plan, "dry-run": dry_run, "gate": gate, "spent-plan": spent_plan, "spent": spent}
        for name, stage in files.items():
            stage.save(f"../{name}.json")
    """)
    stages = open_box(policy="strict", approver=lambda request: True).stages
    plan, gate = StagedPlan.load(outside / "plan.json"), Authorisation.load(outside / "gate.json")
    assert stages.dry_run(plan).status == "PASS"
    assert stages.gate(plan, DryRun.load(outside / "dry-run.json")).status == "AUTHORIZED"
    assert [stages.run(plan, gate).status for _ in range(2)] == ["COMPLETED", "BLOCKED"]
    assert (project / "runs").read_text() == "ran\n"
    spent = stages.run(
        StagedPlan.load(outside / "spent-plan.json"), Authorisation.load(outside / "spent.json")
    )
    assert "has been used" in spent.reasons[0]


def test_an_authorised_workflow_runs_from_the_command_line(on_release, project, shop, cli):
    steps = [
        {"id": "build", "provider": "shell", "capability": "local_write", "run": "echo built > out"},
        {
            "id": "note",
            "provider": "sqlite",
            "capability": "local_write",
            "run": "INSERT INTO tags VALUES (?, 0)",
            "parameters": ["built"],
        },
    ]
    write(project, {"flow.json": json.dumps({"workflow_version": "1", "name": "release", "steps": steps})})
    database = ("--database", str(shop), "--runtime", "bubblewrap")
    on_release(f"""
        cli("plan", "--workflow", "flow.json", *{database!r})
        cli("gate", "--yes", *{database!r})
    """)
    cli("run", "--plan", "plan.json", "--gate", "gate.json", *database)
    assert (project / "out").read_text() == "built\n"
    assert any("'built'" in line for line in dump(shop))


def test_an_approved_write_to_a_host_is_sent_once(on_release, open_box, project, policy_file, entry, serve):
    api = serve()
    policy = policy_file(NETWORKED + entry("http://api.test", api))
    write(project, {"send": "#!/usr/bin/perl\nexec qw(curl -sf -d one http://api.test/refused)\n"})
    (project / "send").chmod(0o755)
    predicted = "curl -sf -d two http://api.test/predicted"
    on_release(f"""
        with sandbox({str(policy)!r}) as box:
            refused, held = box.run("./send"), box.run({predicted!r})
            assert refused.requests[0].permit and held.outcome == "held", (refused, held)
            for result in refused, held:
                executor.Approvals().approve(result.approval_id)
    """)
    assert api.seen == []
    box = open_box(policy=policy)
    assert [box.run("./send").exit_code == 0 for _ in range(2)] == [True, False]
    assert [box.run(predicted).outcome for _ in range(2)] == ["completed", "held"]
    assert [(arrival.target, arrival.body) for arrival in api.log] == [
        ("/refused", b"one"),
        ("/predicted", b"two"),
    ]


def test_a_policy_reads_the_same_and_stays_trusted_until_it_is_edited(on_release, open_box, project, cli):
    write(project, {"a": ""})
    shown = on_release("""
        cli("init")
        cli("policy", "allow", "api.test", "--credential-env", "API_TOKEN")
        with open("executor.toml", "a") as file:
            file.write('\\n[gate]\\nundoable_change = "deny"\\n')
        cli("policy", "trust", "executor.toml")
        names = "executor.toml", "default", "networked", "strict", "read-only"
        told = {name: json.loads(cli("policy", "show", name, "--json")) for name in names}
    """)
    for settings in shown.values():
        settings["limits"]["disk_bytes"] = 20 << 30
        settings["limits"]["sql_idle_seconds"] = 60
        settings["sandbox"]["user_tools"] = True
        settings["workspace"]["also"] = settings["sandbox"]["read"] = []
        settings["sandbox"]["publish"] = settings["profiles"]["networked"]["services"] = []
    assert {name: json.loads(cli("policy", "show", name, "--json")) for name in shown} == shown
    with open_box(policy=project / "executor.toml") as box:
        assert box.run("rm a").outcome == "denied"
    write(project, {"executor.toml": 'extends = "default"'})
    with pytest.raises(executor.PolicyError, match="not trusted"):
        open_box(policy=project / "executor.toml")


def test_registered_providers_keep_their_capabilities(on_release, open_box, policy_file, shop, cli):
    listed = on_release(f"""
        for provider in "shell", {f"sqlite:///{shop}"!r}:
            cli("provider", "register", provider, "--capability", "local_read", "--runtime", "bubblewrap")
        told = json.loads(cli("provider", "list", "--json"))
    """)
    assert len(listed) == 2 and json.loads(cli("provider", "list", "--json")) == listed
    policy = policy_file("require_registered_providers = true")
    box = open_box(policy=policy)
    assert [box.run(command).outcome for command in ("ls", "touch a")] == ["completed", "denied"]
    with executor.Database(str(shop), policy, "bubblewrap") as db:
        assert [db.run(sql).outcome for sql in ("SELECT 1", "DELETE FROM tags")] == ["completed", "denied"]


def test_evidence_verifies_reads_the_same_and_takes_new_records(on_release, open_box, shop, outside, cli):
    records, summary = on_release(f"""
        with sandbox() as box, executor.Database({str(shop)!r}, runtime="bubblewrap") as db:
            box.run("echo one > a", task_id="T")
            box.run("sudo true")
            box.dry_run("rm a")
            box.undo()
            box.stages.gate(box.stages.plan("true"))
            db.run("DELETE FROM tags")
        Path("../key.pem").write_text(cli("evidence", "key"))
        cli("evidence", "checkpoint", "-o", "../checkpoint.json")
        cli("evidence", "export", "-o", "../old.jsonl")
        told = list(executor.Evidence().records()), executor.Evidence().summary()
    """)
    evidence = Evidence()
    assert {record["kind"] for record in records} == {"shell", "undo", "plan", "gate", "sql"}
    assert (list(evidence.records()), evidence.summary()) == (records, summary)
    new = open_box().run("echo two > b")
    assert evidence.find(new.id)["seq"] == records[-1]["seq"] + 1
    cli("evidence", "export", "-o", "../new.jsonl")
    for export in ("../old.jsonl", "../new.jsonl"):
        cli("evidence", "verify", export, "--key", "../key.pem", "--checkpoint", "../checkpoint.json")
    cli("evidence", "verify")
    cli("evidence", "report", "-o", "../report.html")
    assert "+one" in (outside / "report.html").read_text()
