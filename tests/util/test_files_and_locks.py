"""Atomic writes and locks between processes."""

import os

import pytest

from executor.util.files import Sync, write_atomically
from executor.util.locks import LockFile, locked


@pytest.mark.parametrize("sync", Sync)
def test_a_write_replaces_a_link_and_leaves_only_a_private_file(tmp_path, sync):
    (tmp_path / "target").write_text("kept")
    (tmp_path / "file").symlink_to("target")
    write_atomically(tmp_path / "file", b"new", sync=sync)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"target": "kept", "file": "new"}
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_the_mode_is_exact_or_left_to_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        write_atomically(tmp_path / "exact", b"", mode=0o664)
        write_atomically(tmp_path / "usual", b"", mode=None)
    finally:
        os.umask(before)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("exact", "usual")] == [0o664, 0o640]


def test_a_write_that_fails_changes_nothing(tmp_path):
    def torn():
        yield b"half"
        raise ValueError

    write_atomically(tmp_path / "file", b"old", overwrite=False)
    with pytest.raises(ValueError):
        write_atomically(tmp_path / "file", torn())
    with pytest.raises(FileExistsError):
        write_atomically(tmp_path / "file", b"second", overwrite=False)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_a_lock_keeps_others_out_until_it_is_closed(tmp_path):
    with LockFile(str(tmp_path), os.O_RDONLY) as other:
        with locked(str(tmp_path), os.O_RDONLY):
            assert not other.try_acquire(shared=True)
        assert other.try_acquire()


def test_shared_locks_keep_out_only_an_exclusive_one(tmp_path):
    path = str(tmp_path / "lock")
    with LockFile(path) as first, LockFile(path) as second:
        first.acquire(shared=True)
        assert second.try_acquire(shared=True)
        assert not second.try_acquire()
