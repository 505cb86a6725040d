"""The choice between a mount and a copy, against the real engine reached in each way."""

import os
import subprocess
import sys
from contextlib import closing

import pytest

import executor
from executor.runtimes import engine, images, sharing
from executor.runtimes.sharing import CopyReason, reason_to_copy
from executor.util.paths import PACKAGE
from tests.folding_disk import folding_disk
from tests.runtimes.remote import ENGINE_SOCKET, relay_in_front_of_the_engine
from tests.support import ok

SECRET = "API_TOKEN=sk-live-4f9a8b7c6d5e4f3a2b1c\n"
REASON = "import sys; from executor.runtimes.sharing import *; print(reason_to_copy(sys.argv[1:]).name)"


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_engine_beside_the_caller_mounts(project):
    assert reason_to_copy([str(project)]) is None
    with executor.Sandbox(project, runtime="docker") as box:
        assert ok(box, "stat -c %i .") == f"{project.stat().st_ino}\n"


def test_behind_a_relay_a_secret_that_is_saved_by_rename_stays_hidden(project, monkeypatch):
    (project / ".env").write_text(SECRET)
    with relay_in_front_of_the_engine() as variables:
        monkeypatch.setenv("DOCKER_HOST", variables["DOCKER_HOST"])
        assert reason_to_copy([str(project)]) is CopyReason.RELAYED
        with executor.Sandbox(project) as box:
            ok(box, "sleep 60 & echo made > a")
            (project / "new").write_text(SECRET.replace("4f9a", "0000"))
            (project / "new").rename(project / ".env")
            assert "sk-live" not in ok(box, "cat .env")
            assert [job.running for job in box.jobs()] == [True]
    assert (project / "a").read_text() == "made\n"


def test_off_linux_the_engine_is_in_a_virtual_machine(monkeypatch):
    monkeypatch.setattr(sharing, "IS_LINUX", False)
    assert reason_to_copy() is CopyReason.VIRTUAL_MACHINE


@pytest.mark.parametrize(
    ("namespaces", "prepare", "reason"),
    [
        # As one WSL2 distribution is to another.
        (["--pid", "--fork", "--mount-proc"], "true", "OUT_OF_SIGHT"),
        ([], 'mount -t tmpfs none "$0"', "OTHER_FILES"),
        ([], 'mount -t tmpfs none "$0/.." && mkdir "$0"', "OTHER_FILES"),
        ([], 'mkdir "$0/inner" && mount --bind "$0/inner" "$0"', "OTHER_FILES"),
    ],
)
def test_a_caller_with_a_view_of_its_own_gets_a_copy(project, namespaces, prepare, reason):
    unshare = ["unshare", "--mount", *namespaces] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    script = f'{prepare} && exec "$@" "$0"'
    assert output_of(*unshare, "sh", "-c", script, project, sys.executable, "-c", REASON) == f"{reason}\n"


IN_A_CONTAINER = f"""
import pathlib, sys, executor
from executor.runtimes.sharing import reason_to_copy
project = pathlib.Path(sys.argv[1])
project.mkdir(parents=True)
(project / ".env").write_text({SECRET!r})
(project / "a").write_text("the caller's")
with executor.Sandbox(project, image=sys.argv[2]) as box:
    result = box.run("cat a .env; mv a b")
    print(reason_to_copy([str(project)]).name, result.contained, "the caller's" in result.stdout)
    print("sk-live" in result.stdout, sorted(path.name for path in project.iterdir()))
    box.undo(result.id)
    print(box.run("ls").stdout, end="")
"""


@pytest.mark.parametrize(("options", "reason"), [([], "OUT_OF_SIGHT"), (["--pid=host"], "OTHER_FILES")])
def test_a_caller_in_a_container_works_on_its_own_files(project, options, reason):
    """The engine's machine has other files at the workspace's path."""
    (project / "a").write_text("the engine's")
    with closing(engine.connect()) as api:
        image = images.ensure_image(api, None, print)["Id"]
    shown = {sys.prefix, sys.base_prefix, os.path.dirname(PACKAGE), "/usr"}
    mounts = [f"--volume={folder}:{folder}:ro" for folder in shown]
    run = ["docker", "run", "--rm", "--network=none", f"--volume={ENGINE_SOCKET}:/var/run/docker.sock"]
    output = output_of(*run, *options, *mounts, image, sys.executable, "-c", IN_A_CONTAINER, project, image)
    assert output == f"{reason} True True\nFalse ['.env', 'b']\na\n"
    assert (project / "a").read_text() == "the engine's"


def test_bubblewrap_refuses_a_disk_on_which_another_spelling_passes_a_cover(monkeypatch):
    monkeypatch.delenv("EXECUTOR_TEST_CASEFOLD", raising=False)
    with folding_disk() as project, executor.Sandbox(project, runtime="bubblewrap") as box:
        ok(box, "touch a")
        (project / ".env").write_text(SECRET)
        with pytest.raises(executor.WorkspaceError, match=r"cannot hide .*Use Docker"):
            box.run("cat .ENV")
