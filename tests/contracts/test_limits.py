"""A limit that verification calls enforced holds, and memory cannot be had by way of a file."""

import errno

import pytest

from executor.guest import lockdown
from executor.runtimes import bubblewrap, cgroups
from tests.support import eventually, ok, told

SMALL = '[limits]\nmemory_bytes = "200 MiB"\nprocesses = 64\ncpus = 0.5'
LISTED = "profiles.networked.hosts = [{ url = 'http://listed.test', address = '127.0.0.1:1' }]"
on_bubblewrap = pytest.mark.parametrize("runtime", ["bubblewrap"])


@pytest.fixture
def no_cgroup(monkeypatch):
    monkeypatch.setattr(cgroups, "_folders", lambda name: {})
    monkeypatch.setattr(cgroups.systemd, "has_manager", lambda: False)


def unenforced(box):
    return {check.name for check in box.verify().checks if check.status == "not_enforced"}


def fill_shared_memory(box):
    result = box.run("head -c 600M /dev/zero > /dev/shm/big")
    assert result.exit_code != 0
    assert "limits.memory_bytes" in told(result)
    assert int(ok(box, "stat -c %s /dev/shm/big; rm /dev/shm/big")) <= 200 << 20
    assert "limits.memory_bytes" not in told(box.run("true"))


@pytest.mark.local
def test_shared_memory_cannot_pass_the_memory_limit(open_box):
    fill_shared_memory(open_box(settings=SMALL))


@on_bubblewrap
def test_without_a_cgroup_each_tmpfs_has_a_size_and_no_limit_is_claimed(no_cgroup, open_box):
    box = open_box(settings=SMALL)
    assert unenforced(box) >= {"memory limit", "CPU limit"}
    fill_shared_memory(box)
    sizes = ok(box, "df -t tmpfs --output=target,size -k /dev/shm /run/executor | tail -n +2").split()
    assert sizes == ["/dev/shm", "102400", "/run/executor", "51200"]


@on_bubblewrap
def test_without_a_cgroup_files_in_memory_count_with_processes(no_cgroup, open_box):
    box = open_box(settings=SMALL)
    hold = "python3 -c \"import time; hog = b'x' * (130 << 20); time.sleep({})\""
    ok(box, hold.format(0.3))
    ok(box, "head -c 90M /dev/zero > /dev/shm/big")
    result = box.run(hold.format(60))
    assert (result.exit_code, "Out of memory" in told(result)) == (137, True)


@on_bubblewrap
def test_a_bubblewrap_that_sets_no_size_is_watched(no_cgroup, open_box, monkeypatch):
    monkeypatch.setattr(bubblewrap, "_sizes_tmpfs", lambda bwrap: False)
    box = open_box(settings=SMALL)
    writer = "for n in $(seq 60); do head -c 10M /dev/zero >> /dev/shm/big || exit; sleep 0.05; done"
    result = box.run(writer)
    assert (result.exit_code, "Out of memory" in told(result)) == (137, True)
    # The last `head` outlives its shell, and what it still adds counts against the next command.
    size = eventually(lambda: box.run("stat -c %s /dev/shm/big").stdout)
    assert int(size) < 600 << 20
    eventually(lambda: box.run("rm -f /dev/shm/big").exit_code == 0)


@on_bubblewrap
def test_landlock_is_called_absent_where_it_is(open_box, monkeypatch):
    def landlock():
        (check,) = (each for each in open_box(settings=LISTED).verify().checks if each.name == "Landlock")
        return check.status

    assert landlock() == ("passed" if lockdown.can_keep_apart() else "not_enforced")
    # To the guest, a filter that takes the call away is like a kernel without it.
    sound = bubblewrap.BubblewrapRuntime.start
    monkeypatch.setattr(
        bubblewrap.BubblewrapRuntime,
        "start",
        lambda self, spec, command: sound(self, spec, without_landlock(command)),
    )
    assert landlock() == "not_enforced"


def without_landlock(command):
    steps = [
        (0x20, 0, 0, 0),
        (0x15, 0, 1, 444),
        (0x06, 0, 0, 0x50000 | errno.ENOSYS),
        (0x06, 0, 0, 0x7FFF0000),
    ]
    program = f"""
import ctypes, os, struct, sys
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in {steps}))
assert not ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", {len(steps)}, ctypes.addressof(code)))
os.execvp(sys.argv[1], sys.argv[1:])
"""
    return ["python3", "-c", program, *command]
