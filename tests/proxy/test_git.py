"""What a push asks for, what a command line predicts, and the proof of a fast-forward."""

import subprocess
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor.proxy.git_wire import read_push
from tests.support import git, repository, write

ZERO = "0" * 40
HEADERS = {"Content-Type": "application/x-git-receive-pack-request"}
PUSH_URL = "http://git.test/app.git/git-receive-pack"


def packets(*lines):
    return b"".join(b"%04x%s" % (len(line) + 4, line.encode()) for line in lines) + b"0000"


def tip(project, name):
    return git(project, "rev-parse", name).strip()


@pytest.fixture
def history(project):
    """Long, like messages make git store commits as deltas."""
    repository(project, {"a": "1"})
    for number in range(4):
        git(project, "commit", "-q", "--allow-empty", "-m", "the same words " * 200 + str(number))
    git(project, "remote", "add", "origin", "http://me:hunter2@git.test/app.git")
    git(project, "tag", "v1")
    return project


def action(old, new, folders=(), pack=b"", ref="refs/heads/main"):
    return read_push(packets(f"{old} {new} {ref}\0report-status") + pack, folders).refs[0].action


def test_a_fast_forward_is_proved_from_the_pack_or_the_workspace(history):
    old, new, objects = tip(history, "HEAD~4"), tip(history, "HEAD"), [f"{history}/.git/objects"]
    for deltas in ([], ["--delta-base-offset"]):
        command = ["git", "-C", history, "pack-objects", "-q", "--revs", "--thin", "--stdout", *deltas]
        pack = subprocess.run(command, input=f"{new}\n^{old}\n".encode(), capture_output=True).stdout
        assert action(old, new, pack=pack) == "advance"
    assert action(old, new) == "overwrite"
    for _ in ("loose", "packed"):
        assert [action(old, new, objects), action(new, old, objects)] == ["advance", "overwrite"]
        git(history, "gc", "-q")
    assert action(old, new, objects, ref="refs/tags/v1") == "overwrite"
    assert [action(ZERO, new), action(old, ZERO)] == ["advance", "delete"]


def test_an_object_that_lies_about_its_parent_proves_nothing(history):
    old, new = tip(history, "HEAD"), tip(history, "HEAD~1")
    forged = f"tree {ZERO}\nparent {old}\n\n".encode()
    path = history / ".git/objects" / new[:2] / new[2:]
    path.unlink()
    path.write_bytes(zlib.compress(b"commit %d\0" % len(forged) + forged))
    assert action(old, new, [f"{history}/.git/objects"]) == "overwrite"


@given(st.binary(max_size=60), st.binary(max_size=60), st.binary(max_size=4))
def test_a_malformed_push_is_never_a_fast_forward_and_never_a_crash(noise, delta, entry):
    assert read_push(noise, []) is None
    commit = b"\x10" + zlib.compress(noise)
    pack = (
        b"PACK\0\0\0\2\0\0\0\3"
        + commit
        + b"\x60"
        + bytes([len(commit)])
        + zlib.compress(delta)
        + entry
        + noise
    )
    assert action("1" * 40, "2" * 40, pack=pack) == "overwrite"


PREDICTED = {
    "git push origin main": ["create or fast-forward refs/heads/main to"],
    "git push": ["create or fast-forward refs/heads/main to"],
    "cd .git; git push -uf origin HEAD:other": ["overwrite other to"],
    "git push origin :old v1": ["delete old", "create or fast-forward refs/tags/v1 to"],
    "git push --delete origin old": ["delete old"],
    "git push --tags": ["create or fast-forward refs/tags/v1 to"],
    "git commit -m x && git push origin main": ["create or fast-forward refs/heads/main"],
    "git push --mirror": [],
    "git switch -c new && git push origin HEAD": [],
    'git push origin "$(cat name)"': [],
}


def test_what_a_push_is_predicted_to_do(rig, entry, history):
    made = rig(entry("http://git.test", None))
    for command, expected in PREDICTED.items():
        plan = made.plan(command)
        permits = {p for f in plan.findings if f.fact.reach for p in f.fact.reach.permits}
        deeds = [
            str(change).removesuffix(" " + change.new[:12]) for permit in permits for change in permit.refs
        ]
        assert (plan.decision, deeds) == ("ask", expected), command
        assert {permit.url for permit in permits} <= {"http://git.test/app"} and "hunter2" not in plan.reason


def test_an_approved_push_covers_nothing_else(rig, entry, serve, history):
    server, new, older = serve(), tip(history, "HEAD"), tip(history, "HEAD~1")
    client = rig(entry("http://git.test", server, 'preset = "git-forge"')).grant("git push origin main")
    approved = f"{older} {new} refs/heads/main\0report-status push-options"
    for url, body in [
        (PUSH_URL, packets(approved, f"{older} {ZERO} refs/heads/keep")),
        (PUSH_URL, packets(approved.replace("main", "other"))),
        (PUSH_URL, packets(approved.replace(older, "1" * 40))),
        (PUSH_URL, packets(f"{ZERO} {older} refs/heads/main\0report-status")),
        (PUSH_URL, packets(approved) + packets("merge_request.merge_when_pipeline_succeeds")),
        (PUSH_URL.replace("app", "other"), packets(approved)),
    ]:
        assert b"ng refs/heads/" in client.ask("POST", url, body, HEADERS).content
    assert client.status("POST", PUSH_URL, packets("push-cert\0", approved), HEADERS) == 403
    assert not server.log
    for body in (b"0000", packets(approved), packets(approved)):
        client.ask("POST", PUSH_URL, body, HEADERS)
    assert [arrival.body for arrival in server.log] == [b"0000", packets(approved)]


def test_an_unlisted_remote_is_named_with_the_line_that_lists_it(rig, history):
    write(
        history,
        {
            ".git/config": '\ufeff[Remote "origin"]\r\n URL = "gh:o/r.git" ; why\r\n'
            '[url "git@forge.test:"]\r\ninsteadOf=gh:'
        },
    )
    plan = rig().plan("git push")
    assert plan.profile == "isolated" and "executor policy allow https://forge.test --policy" in plan.reason


def test_a_config_that_leads_out_of_the_workspace_is_not_read(rig, history, outside):
    (history / ".git/config").rename(outside / "config")
    (history / ".git/config").symlink_to(outside / "config")
    assert "git.test" not in rig().plan("git push").reason
