"""`limits.disk_bytes` stops what fills the disk, wherever it writes, and nothing else."""

import os
import threading
import time

import pytest

from tests.support import ok

pytestmark = pytest.mark.local

LIMIT = '[limits]\ndisk_bytes = "16 MiB"'


def filling(folder):
    return f"for n in $(seq 200); do head -c 1M /dev/urandom > {folder}/part$n || exit; sleep 0.02; done"


def was_stopped(result):
    return "filled" not in result.stdout and any("limits.disk_bytes" in notice for notice in result.notices)


@pytest.mark.parametrize("folder", [".", "/tmp", "$HOME", "$VIRTUAL_ENV"])
def test_a_command_is_stopped_and_the_next_can_clean_up(open_box, folder):
    box = open_box(settings=LIMIT)
    assert was_stopped(box.run(f"{filling(folder)}; echo filled"))
    ok(box, f"rm {folder}/part*")


@pytest.mark.parametrize(
    "command", ["fallocate -l 64M big", "exec 3> /tmp/big; rm /tmp/big; head -c 64M /dev/urandom >&3"]
)
def test_reserved_blocks_and_deleted_files_count(open_box, command):
    assert was_stopped(open_box(settings=LIMIT).run(f"({command}; sleep 10); echo filled"))


def test_a_dry_run_is_stopped(open_box):
    assert was_stopped(open_box(settings=LIMIT).dry_run(f"{filling('.')}; echo filled"))


def test_a_job_is_stopped_between_commands(open_box, project):
    box = open_box(settings=LIMIT)
    box.run(f"({filling('.')}) &")
    deadline = time.monotonic() + 30
    while any(job.running for job in box.jobs()) and time.monotonic() < deadline:
        time.sleep(0.5)
    assert was_stopped(box.run("true"))
    assert len(os.listdir(project)) < 150


def test_a_sparse_file_and_a_download_elsewhere_stop_nothing(open_box, outside):
    box = open_box(settings=LIMIT)
    download = threading.Timer(0.3, (outside / "download").write_bytes, [os.urandom(64 << 20)])
    download.start()
    result = box.run("truncate -s 100G /tmp/sparse; head -c 4M /dev/urandom > a; sleep 2; echo filled")
    download.join()
    assert result.stdout == "filled\n"
    assert not any("limits.disk_bytes" in notice for notice in result.notices)
