import os
from contextlib import closing

import pytest

import executor
from executor.policy.load import load_policy
from executor.sql.sqlite.process import WorkerProcess

SOURCE = """
import os, sqlite3, subprocess, time
def handle(fields):
    try:
        return [repr(eval(fields[0])).encode()]
    except OSError as error:
        return [type(error).__name__.encode()]
"""


@pytest.mark.local
def test_a_worker_sees_only_its_folder_and_starts_no_program(project, outside, runtime):
    (project / "a").touch()
    with closing(WorkerProcess(str(project), SOURCE, load_policy("default"), runtime)) as worker:
        assert (worker.sandboxed, worker.verify().passed) == (True, True)
        assert worker.request(b"os.listdir(%r)" % worker.folder) == [b"['a']"]
        assert worker.request(b"os.listdir(%r)" % os.fspath(outside)) == [b"FileNotFoundError"]
        assert worker.request(b"subprocess.run(['/bin/true'])") == [b"PermissionError"]
        with pytest.raises(executor.SandboxLost):
            worker.request(b"time.sleep(60)", timeout=0.1)


def test_where_locks_would_not_cross_the_worker_is_a_child_and_says_so(project, policy_file, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "1")
    policy = load_policy(policy_file('[sandbox]\nobserver = "guest"'))
    with closing(WorkerProcess(str(project), SOURCE, policy)) as worker:
        assert (worker.sandboxed, worker.verify().runtime, worker.folder) == (False, "process", str(project))
        assert worker.request(b"'HOST_ONLY' in os.environ") == [b"False"]


def test_beside_an_engine_that_needs_a_copy_the_worker_runs_on_bubblewrap(project, engine_behind_a_relay):
    with closing(WorkerProcess(str(project), SOURCE, load_policy("default"))) as worker:
        assert (worker.verify().passed, worker.verify().runtime) == (True, "bubblewrap")
