"""scripts/lib/cluster.sh: the cluster that these tests run in, and a second one beside it."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import eventually

SCRIPT = Path(__file__).parents[2] / "scripts/lib/cluster.sh"


def test_no_route_leads_out_of_the_cluster():
    routes = json.loads(subprocess.check_output(["ip", "-json", "-4", "route"]))
    assert all(route["dst"].startswith("10.244.") and "gateway" not in route for route in routes), routes
    links = json.loads(subprocess.check_output(["ip", "-json", "link"]))
    up = [link["ifname"] for link in links if "UP" in link["flags"]]
    assert [name for name in up if not name.startswith("veth")] == ["lo"]


def folder_of(script):
    held = (Path(file.path) for file in psutil.Process(script.pid).open_files())
    return next((path.parent for path in held if path.name == "owner"), None)


def cgroups_of(folder):
    return [path for path, _, _ in os.walk("/sys/fs/cgroup") if path.endswith(folder.name)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_cluster_leaves_nothing_behind_however_its_script_ends(number):
    with subprocess.Popen([SCRIPT, "true"], start_new_session=True) as script:
        folder = eventually(lambda: folder_of(script), 60)
        eventually((folder / "takes-images").exists, 60)
        processes = psutil.Process(int((folder / "pid").read_text())).children(recursive=True)
        assert len(processes) >= 5 and cgroups_of(folder)
        os.killpg(script.pid, number)
    eventually(lambda: not folder.exists(), 60)
    assert not cgroups_of(folder)
    assert not psutil.wait_procs(processes, 20)[1]
    assert folder.name not in Path("/proc/self/mountinfo").read_text()


def test_a_cluster_that_cannot_start_says_why(tmp_path, monkeypatch):
    (tmp_path / "containerd").write_text("#!/bin/sh\necho 'no overlays here' >&2; exit 1\n")
    (tmp_path / "containerd").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    done = subprocess.run([SCRIPT, "echo", "ran"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (125, "")
    assert "no overlays here" in done.stderr
