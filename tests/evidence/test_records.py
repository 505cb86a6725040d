"""What real actions leave in the evidence, also when things break."""

import base64
import hashlib
import json
import os
import signal
import stat
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

import executor
from executor import Answer, Evidence, EvidenceError
from executor.evidence.chain import Chain
from executor.evidence.record import RecordFields
from executor.evidence.severity import observed
from executor.evidence.writer import EvidenceWriter
from executor.secrets.redaction import Redactor
from tests.support import eventually, instance_of, ok, told


def records():
    assert Evidence().verify().valid
    return list(Evidence().records())


def test_one_record_joins_all_that_is_known_of_an_action(open_box, project):
    (project / "a").write_text("1\n")
    box = open_box(policy="strict", approver=lambda request: Answer(True, by="ada", note="fine"), task_id="T")
    result = box.run("rm a; echo out", request_id="R")
    (record,) = records()
    assert {
        name: record[name] for name in ("id", "kind", "request_id", "task_id", "text", "target", "profile")
    } == {
        "id": result.id,
        "kind": "shell",
        "request_id": "R",
        "task_id": "T",
        "text": "rm a; echo out",
        "target": str(project),
        "profile": "isolated",
    }
    assert [(effect["kind"], effect["target"]) for effect in record["effects"]] == [("delete", "a")]
    assert (record["decision"], record["rules"]) == ("ask", ["gate.undoable_change"])
    assert [(a["approved"], a["by"], a["note"]) for a in record["approvals"]] == [(True, "ada", "fine")]
    assert record["started"] <= record["approvals"][0]["time"] <= record["time"]
    assert record["verification"]["passed"] and len(record["checks"]) == len(result.verification.checks)
    assert [(change["path"], change["kind"]) for change in record["changes"]] == [("a", "deleted")]
    assert record["stdout"] == {"bytes": 4, "sha256": hashlib.sha256(b"out\n").hexdigest()}
    assert (record["outcome"], record["executed"], record["severity"]) == ("completed", True, "L2")


def test_every_kind_of_ending_has_its_record_and_the_summary_counts_them(open_box, project):
    (project / "big").write_bytes(bytes(2000))
    settings = '[limits]\njournal_file_bytes = 1000\n[gate]\nuncovered_change = "run"'
    box = open_box(settings=settings)
    for command in ("ls", "sudo ls", "rm -rf .", "rm big", "false"):
        box.run(command)
    box.run("sleep 30", timeout=0.05)
    box.dry_run("touch x")
    box.run_python("open('made', 'w').close()")
    box.undo()
    with pytest.raises(executor.JournalError):
        box.undo("ffffffffffff")
    assert [(r["kind"], r["stage"], r["outcome"], r["executed"], r["severity"]) for r in records()] == [
        ("shell", "run", "completed", True, "L0"),
        ("shell", "run", "denied", False, "L1"),
        ("shell", "run", "held", False, "L1"),
        ("shell", "run", "completed", True, "L3"),
        ("shell", "run", "completed", True, "L0"),
        ("shell", "run", "timed_out", True, "L0"),
        ("shell", "dry_run", "completed", True, "L0"),
        ("python", "run", "completed", True, "L2"),
        ("undo", "run", "completed", True, "L2"),
        ("undo", "run", "error", False, "L1"),
    ]
    assert records()[1]["attempted_severity"] == "L5"
    summary = Evidence().summary()
    names = (
        "actions",
        "dry_runs",
        "executed",
        "not_executed",
        "failed",
        "changes_not_undoable",
        "highest_severity",
    )
    assert [summary[name] for name in names] == [9, 1, 6, 3, 1, 1, "L3"]
    assert summary["refused_by"] == {"gate.privilege": 1, "gate.delete_workspace": 1, "other": 1}
    assert Evidence().summary(task_id="none")["actions"] == 0


def test_an_undo_with_no_sandbox_is_recorded(box, project):
    result = box.run("touch a")
    executor.History(project).undo(task_id="T")
    assert [records()[-1][name] for name in ("kind", "undoes", "task_id")] == ["undo", [result.id], "T"]


def test_a_failing_approver_leaves_a_record_that_nothing_ran(open_box):
    with pytest.raises(ZeroDivisionError):
        open_box(policy="strict", approver=lambda request: 1 / 0).run("make")
    assert [(r["outcome"], r["executed"], r["decision"]) for r in records()] == [("error", False, "ask")]


def stored(state_home):
    """All but the journal, which holds the workspace's own content."""
    files = [*state_home.glob("evidence/**/*"), *state_home.glob("approvals*")]
    return b"".join(path.read_bytes() for path in files if path.is_file()).decode(errors="replace")


def test_no_secret_and_no_output_is_stored(open_box, state_home, monkeypatch):
    secret, own = "correct horse battery", "plain-value-7"
    monkeypatch.setenv("SERVICE_TOKEN", secret)
    monkeypatch.setenv("HARMLESS", own)
    box = open_box(settings='[evidence]\nredact_variables = ["HARMLESS"]')
    encoded = base64.b64encode(secret.encode()).decode()
    ok(
        box,
        f"touch '{secret}' {own}; echo {encoded} x://me:urlpass@host; rev",
        stdin="fed to it",
        task_id=own,
    )
    # The refusal quotes this line, cut in the middle of the secret.
    held = box.run(f"rm -rf . # {'x' * 75} {secret}")
    assert "correct horse" in held.reason
    executor.Approvals().reject(held.approval_id, note=f"not with {secret}")
    everything = stored(state_home)
    assert "touch '[redacted]' [redacted]" in everything
    assert [
        word for word in ("correct", encoded[:12], own, "urlpass", "fed to", "ti ot") if word in everything
    ] == []


def test_output_and_input_are_kept_when_asked_for_and_still_redacted(open_box):
    box = open_box(settings="[evidence]\noutput = true\npayloads = true")
    ok(box, "cat; printf 'ghp_%s' $(seq -s '' 20)", stdin="fed ")
    assert (records()[0]["stdin"]["text"], records()[0]["stdout"]["text"]) == ("fed ", "fed [redacted]")


def test_the_files_are_private_whatever_the_umask(open_box, state_home):
    previous = os.umask(0)
    try:
        open_box().run("rm -rf .")
        Evidence().export(state_home / "export.jsonl")
    finally:
        os.umask(previous)
    paths = [*state_home.glob("evidence/**/*"), *state_home.glob("approvals*"), state_home / "export.jsonl"]
    assert len(paths) > 5
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_a_killed_executor_leaves_lost(project):
    code = (
        f"import executor; executor.Sandbox({str(project)!r}, runtime='bubblewrap').run('touch a; sleep 60')"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        eventually((project / "a").exists)
        assert list(Evidence().records()) == []
        process.kill()
    (record,) = records()
    assert (record["text"], record["outcome"], record["executed"]) == ("touch a; sleep 60", "lost", None)
    assert record["checks"] and Evidence().summary()["unknown"] == 1


def test_a_kill_at_any_system_call_leaves_exactly_one_record_if_anything_ran(tmp_path, monkeypatch):
    def act(calls_left, ran):
        def dying(real):
            def call(fd, data=b"", *rest):
                nonlocal calls_left
                calls_left -= 0.5
                if not calls_left:
                    real(fd, *[data[: len(data) // 2]] * bool(data), *rest)
                    os.kill(os.getpid(), signal.SIGKILL)
                done = real(fd, *[data] * bool(data), *rest)
                calls_left -= 0.5
                if not calls_left:
                    os.kill(os.getpid(), signal.SIGKILL)
                return done

            return call

        writer = EvidenceWriter()
        for name in ("write", "pwrite", "fsync"):
            setattr(os, name, dying(getattr(os, name)))
        writer.intend("abc", '"id":"abc","kind":"shell"', None, durable=True)
        ran.touch()
        writer.write("abc", '"id":"abc","kind":"shell","outcome":"completed"', durable=True)

    seen = set()
    for half_calls in range(1, 17):
        monkeypatch.setenv("EXECUTOR_HOME", str(tmp_path / str(half_calls)))
        ran = tmp_path / f"ran-{half_calls}"
        if (child := os.fork()) == 0:
            try:
                act(half_calls / 2, ran)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        outcomes = tuple(record["outcome"] for record in Evidence().records())
        assert Evidence().verify().valid == bool(outcomes)
        seen.add((ran.exists(), outcomes))
    assert seen == {(False, ()), (False, ("lost",)), (True, ("lost",)), (True, ("completed",))}


def test_the_intent_is_synced_before_what_cannot_be_undone_and_only_then(open_box, project, monkeypatch):
    (project / "big").write_bytes(bytes(2000))
    box = open_box(settings='[limits]\njournal_file_bytes = 1000\n[gate]\nuncovered_change = "run"')
    synced, real = [], os.fsync

    def fsync(fd):
        path = Path(os.readlink(f"/proc/self/fd/{fd}"))
        if path.parent.name == "intents":
            synced.append((b"rm big" in path.read_bytes(), (project / "big").exists()))
        real(fd)

    monkeypatch.setattr(os, "fsync", fsync)
    ok(box, "touch a")
    ok(box, "rm big")
    assert synced == [(True, True)]


@pytest.mark.parametrize("runtime", ["docker", "bubblewrap"])
def test_a_sandbox_that_dies_mid_action_is_lost(box, project):
    instance = instance_of(box)
    killer = threading.Thread(target=lambda: eventually((project / "a").exists) and os.kill(instance.pid, 9))
    killer.start()
    assert box.run("touch a; sleep 60").outcome == "lost"
    killer.join()
    assert [(r["outcome"], r["executed"], r["change_count"]) for r in records()] == [("lost", None, 1)]


def test_nothing_runs_on_corrupt_evidence(box, project, state_home):
    ok(box, "echo one")
    (path,) = state_home.glob("evidence/records/*")
    path.write_bytes(path.read_bytes().replace(b"echo one", b"echo other"))
    for attempt in (box.run, box.dry_run, lambda text: box.stages.plan(text)):
        with pytest.raises(EvidenceError, match=r"move .* aside"):
            attempt("touch ran")
    assert not (project / "ran").exists()


def test_a_record_that_could_not_be_added_stops_all_else_until_it_is(box, project, monkeypatch):
    def fail(self, line):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(Chain, "_write", fail)
        result = box.run("echo kept")
        assert (result.stdout, "Nothing more runs" in told(result)) == ("kept\n", True)
        with pytest.raises(EvidenceError, match="Input/output error"):
            box.run("touch ran")
    assert not (project / "ran").exists()
    ok(box, "true")
    assert [(r["text"], r["outcome"]) for r in records()] == [
        ("echo kept", "completed"),
        ("true", "completed"),
    ]


ON_A_SMALL_DISK = """
import contextlib, ctypes, json, os, sys, executor
folder = os.environ["EXECUTOR_HOME"] + "/evidence"
libc = ctypes.CDLL(None)
assert libc.mount(b"none", folder.encode(), b"tmpfs", 0, b"size=4m") == 0
libc.prctl(47, 4, 0, 0, 0)  # PR_CAP_AMBIENT_CLEAR_ALL: the mount was all that needed a capability
with executor.Sandbox(sys.argv[1], runtime="bubblewrap") as box:
    box.run("true")
    with contextlib.suppress(OSError), open(folder + "/filler", "wb") as filler:
        filler.write(bytes(8 << 20))
    try:
        box.run("touch ran")
    except executor.EvidenceError as error:
        print(error)
    os.unlink(folder + "/filler")
    box.run("touch later")
evidence = executor.Evidence()
print(evidence.verify().valid, json.dumps([r["text"] for r in evidence.records() if r["executed"]]))
"""


def test_nothing_runs_on_a_full_disk(project, state_home):
    (state_home / "evidence").mkdir()
    as_user = ["--map-current-user", "--keep-caps"] * bool(os.geteuid())
    command = ["unshare", *as_user, "--mount", sys.executable, "-c", ON_A_SMALL_DISK, project]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    error, verdict = done.stdout.splitlines()
    assert "No space left on device" in error
    assert verdict == f"True {json.dumps(['true', 'touch later'])}"
    assert os.listdir(project) == ["later"]


def test_a_change_that_was_discarded_is_recorded_as_stopped(box):
    harmless = box.run("true")
    refused = replace(harmless, discarded=(".git/hooks/hunter2",))
    assert RecordFields(Redactor(["hunter2"])).result(refused)["discarded"] == [".git/hooks/[redacted]"]
    assert [observed(result, watched=True) for result in (harmless, refused)] == ["L0", "L1"]
