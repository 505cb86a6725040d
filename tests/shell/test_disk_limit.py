"""When the limit on disk space stops a sandbox. Free space is simulated, since other programs move the real one."""

import os

import pytest

from executor.shell.disk_limit import DiskLimit

MIB = 1 << 20


class Disk:
    def __init__(self, folder, monkeypatch, free=1 << 40):
        self.folder, self.free, self.walks = folder, free, 0
        usage = DiskLimit._usage

        def counted(limit):
            self.walks += 1
            return usage(limit)

        monkeypatch.setattr(DiskLimit, "_free_space", lambda _: {0: self.free})
        monkeypatch.setattr(DiskLimit, "_usage", counted)
        self.limit = DiskLimit(16 * MIB, [str(folder), f"{folder}/sub"], lambda: [os.getpid()])

    def write(self, name, mebibytes):
        with open(self.folder / name, "ab") as file:
            file.write(os.urandom(mebibytes * MIB))
        self.free -= mebibytes * MIB
        return self.limit.exceeded()

    def download_elsewhere(self, mebibytes):
        self.free -= mebibytes * MIB
        return self.limit.exceeded()


@pytest.fixture
def disk(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    return Disk(tmp_path, monkeypatch)


def test_it_stops_past_the_limit_and_the_next_action_can_clean_up(disk):
    assert not any(disk.write(f"sub/{number}", 1) for number in range(15))
    assert "limits.disk_bytes" in disk.write("last", 4)
    assert disk.walks == 2
    disk.limit.start()
    assert not disk.write("more", 3)


def test_a_short_command_is_never_measured(disk):
    assert (disk.write("a", 1), disk.walks) == (None, 0)


def test_a_download_elsewhere_a_sparse_file_and_hard_links_cost_nothing(disk):
    disk.write("a", 8)
    for number in range(4):
        os.link(disk.folder / "a", disk.folder / f"link{number}")
    with open(disk.folder / "sparse", "wb") as file:
        file.truncate(1 << 40)
    assert not any(disk.download_elsewhere(50) for _ in range(5))


def test_room_that_another_program_frees_hides_nothing(disk):
    disk.download_elsewhere(-1000)
    assert disk.write("a", 20)


def test_a_deleted_file_that_is_open_counts(disk):
    with open(disk.folder / "a", "wb") as file:
        os.unlink(file.name)
        os.posix_fallocate(file.fileno(), 0, 20 * MIB)
        assert disk.download_elsewhere(20)


def test_an_action_does_not_renew_the_allowance_of_jobs(disk):
    disk.write("a", 10)
    disk.limit.start(has_jobs=True)
    assert disk.write("a", 10)


def test_a_disk_that_is_nearly_full_stops_only_the_one_who_fills_it(disk):
    disk.free = 20 * MIB
    disk.limit.start()
    assert not disk.download_elsewhere(11)
    assert "only 6.0 MiB left" in disk.write("a", 3)
