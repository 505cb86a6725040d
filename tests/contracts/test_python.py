"""`run_python`: a session that keeps its names, with the shell's timeouts, journal and gate."""

from tests.support import marker, ok, sleepers, told


def test_names_persist_and_the_last_expression_is_shown(box, project):
    assert box.run_python("import math\nx = 20").stdout == ""
    assert box.run_python("print('a')\nmath.floor(x * 2.1)").stdout == "a\n42\n"
    assert box.run_python("_ + 1").stdout == "43\n"
    assert box.run_python("None").stdout == ""
    code = "import dataclasses, pickle\n@dataclasses.dataclass\nclass P: a: int\npickle.loads(pickle.dumps(P(1)))"
    assert box.run_python(code).stdout == "P(a=1)\n"
    ok(box, "mkdir sub; cd sub; echo 'value = 5' > local_module.py")
    assert (
        box.run_python("import os, local_module\nos.getcwd(), local_module.value").stdout
        == f"('{project}/sub', 5)\n"
    )
    merged = box.run_python("import sys\nprint(1); print(2, file=sys.stderr); print(3)", merge_stderr=True)
    assert merged.stdout == "1\n2\n3\n"


def test_errors_keep_the_session(box):
    box.run_python("x = 1")
    failure = box.run_python("y = 2\n1 / 0")
    assert failure.exit_code == 1
    assert "1 / 0" in failure.stderr
    assert failure.stderr.count("File ") == 1
    assert "SyntaxError" in box.run_python("def (").stderr
    assert box.run_python("raise SystemExit(3)").exit_code == 3
    assert "EOFError" in box.run_python("input()").stderr
    assert box.run_python("x, y").stdout == "(1, 2)\n"


def test_a_timeout_kills_what_the_call_started_and_keeps_the_names(box):
    earlier, own = marker(), marker()
    box.run_python(f"import subprocess\nkept = subprocess.Popen(['sleep', '{earlier}'])")
    result = box.run_python(
        f"print('partial')\nsubprocess.Popen(['sleep', '{own}'])\nwhile True: pass", timeout=0.5
    )
    assert (result.outcome, result.stdout) == ("timed_out", "partial\n")
    assert (len(sleepers(own)), len(sleepers(earlier))) == (0, 1)
    assert box.run_python("kept.poll() is None").stdout == "True\n"


def test_a_session_that_ends_says_so_and_a_new_one_starts(box):
    stubborn = "import time\nwhile True:\n    try: time.sleep(9)\n    except BaseException: pass"
    for code, exit_code in (("import os; os._exit(9)", 9), (stubborn, None)):
        box.run_python("x = 1")
        result = box.run_python(code, timeout=0.5)
        assert result.exit_code == exit_code
        assert "names are gone" in told(result)
        assert box.run_python("'x' in globals()").stdout == "False\n"


def test_python_is_journalled_and_gated(open_box, project):
    (project / "data").mkdir()
    (project / "data/a").write_text("precious")
    box = open_box()
    result = box.run_python("import shutil; shutil.rmtree('data')")
    assert result.contained
    assert {change.path for change in result.changes} == {"data", "data/a"}
    box.undo(result.id)
    assert (project / "data/a").read_text() == "precious"
    assert box.run_python("import shutil; shutil.rmtree('.')").outcome == "held"
    box.run_python("print = shutil.rmtree")
    assert box.run_python("print('nothing')").plan.classification.reversibility == "unknown"
    assert open_box(policy="strict").run_python("open('data/a', 'w')").outcome == "held"
    assert (project / "data/a").read_text() == "precious"
