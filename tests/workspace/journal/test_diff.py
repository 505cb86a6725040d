import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from executor import History
from executor.workspace.journal import diff
from executor.workspace.overlay import preview_copy, preview_overlay
from tests.workspace.journal.harness import Session, kinds, shell, snapshot

PROJECT = (
    "mkdir -p d/e gone; seq 20 > d/a; echo b > d/e/b; echo c > gone/c; echo moved > m; echo x > x; ln -s x l"
)
COMMAND = """
sed -i 's/^10$/ten/' d/a; rm -r gone; mv m n; chmod 755 x; ln -sf n l; printf 'no newline' > new
rm -r d/e; mkdir d/e; echo f > d/e/f; printf '\\0\\1' > binary; touch x
"""
TEXT = st.builds(
    lambda lines, end: "\n".join(lines) + end,
    st.lists(st.sampled_from(["a", "a", "a", "b", "c\r", "", "--- é"]), max_size=25),
    st.sampled_from(["", "\n"]),
)


@pytest.fixture
def diff_of(root):
    def run(setup, command):
        shell(root, setup)
        with Session(root) as session:
            session.run(command)
        return History(root).diff()

    return run


def test_the_format(diff_of):
    assert diff_of(
        "seq 9 > a; echo m > m", "sed -i s/5/five/ a; chmod 755 a; mv m n; mkdir d; ln -s a l"
    ) == (
        "diff --git a/a b/a\nold mode 100644\nnew mode 100755\n--- a/a\n+++ b/a\n"
        "@@ -2,7 +2,7 @@\n 2\n 3\n 4\n-5\n+five\n 6\n 7\n 8\n"
        "diff --git a/d/ b/d/\nnew folder mode 040755\n"
        "diff --git a/l b/l\nnew file mode 120777\n--- /dev/null\n+++ b/l\n"
        "@@ -0,0 +1 @@\n+a\n\\ No newline at end of file\n"
        "diff --git a/m b/n\nrename from m\nrename to n\n"
    )


@settings(
    max_examples=120, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(head=TEXT, old=TEXT, new=TEXT, tail=TEXT, most=st.sampled_from([0, 4000]))
def test_git_applies_any_text_diff(scratch, root, monkeypatch, head, old, new, tail, most):
    monkeypatch.setattr(diff, "_MOST_LINES_MATCHED", most)
    (scratch / "copy").mkdir(exist_ok=True)
    (root / 'a "b"\n').write_bytes((head + old + tail).encode())
    (scratch / 'copy/a "b"\n').write_bytes((head + new + tail).encode())
    patch = preview_copy(str(root), str(scratch / "copy")).diff
    if patch:
        subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch.encode(), cwd=root, check=True)
    assert snapshot(root) == snapshot(scratch / "copy")


@pytest.mark.parametrize(
    ("setup", "command"),
    [
        ("echo KEY=hunter2 > .env", "rm .env"),
        ("echo KEY=hunter2 > .env", "mv .env plain"),
        (":", "mkdir d; echo KEY=hunter2 > d/.env.local"),
        ("echo _authToken=hunter2 > .npmrc", "echo fund=false > .npmrc"),
        ("echo fund=false > .npmrc", "echo _authToken=hunter2 >> .npmrc"),
        ("git init -q; git remote add o https://me:hunter2@example.com/r", "git config a.b c"),
    ],
)
def test_a_secret_on_either_side_is_never_shown(scratch, root, diff_of, setup, command):
    shell(scratch, f"mkdir original; cd original; {setup}")
    for text in (diff_of(setup, command), preview_copy(str(scratch / "original"), str(root)).diff):
        assert "diff --git" in text
        assert "hunter2" not in text


def test_binary_and_huge_files_and_git_objects_are_summarised(diff_of):
    text = diff_of("git init -q", "printf 'a\\0' > binary; seq 300000 > huge; git hash-object -w binary")
    assert "Binary file, content not shown (2 bytes)" in text
    assert "Large file, content not shown (1,988,895 bytes)" in text
    assert text.endswith("git objects added or removed: 1\n")


def test_a_long_diff_is_cut_and_can_be_narrowed(root, diff_of, monkeypatch):
    monkeypatch.setattr(diff, "_LONGEST_DIFF", 100)
    assert diff_of("mkdir d", "seq 50 > a; echo x > d/b; : > dd").endswith("the diff is too long: 2\n")
    assert History(root).diff(paths=["./d/"]).count("diff --git") == 1


def test_a_copy_and_a_real_overlay_give_the_journals_answer(scratch, root):
    shell(root, PROJECT)
    before = snapshot(root)
    shell(scratch, "cp -a project copy; mkdir upper work merged")
    shell(scratch / "copy", COMMAND)
    options = "lowerdir=project,upperdir=upper,workdir=work,userxattr"
    script = f"mount -t overlay overlay -o {options} merged; cd merged; {COMMAND}"
    subprocess.run(["unshare", "-Urm", "bash", "-ec", script], cwd=scratch, check=True)
    previews = [
        preview_copy(str(root), str(scratch / "copy")),
        preview_overlay(str(root), str(scratch / "upper")),
    ]
    assert snapshot(root) == before
    assert os.getxattr(scratch / "upper/d/e", "user.overlay.opaque") == b"y"
    with Session(root) as session:
        session.run(COMMAND)
    assert kinds(session.changes)["d/e/b"] == "deleted"
    assert previews == [(session.changes, History(root).diff())] * 2


def test_a_preview_sees_through_kept_timestamps_and_mode_000(ordinary_user, scratch, root):
    shell(root, "mkdir d; echo 1 > d/a")
    shutil.copytree(root, scratch / "copy")
    shell(scratch, "echo 2 > copy/d/a; touch -r project/d/a copy/d/a; chmod 000 copy/d/a copy/d")
    preview = preview_copy(str(root), str(scratch / "copy"))
    assert kinds(preview.changes) == {"d": "mode", "d/a": "modified"}
    assert "-1\n+2\n" in preview.diff
