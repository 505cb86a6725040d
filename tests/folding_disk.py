"""A disk that keeps the spelling of a name, and finds it in any letter case and Unicode form, as APFS does."""

import os
import subprocess
import sys
import tempfile
import unicodedata
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def folding_disk():
    """Gives an empty folder. $EXECUTOR_TEST_CASEFOLD names a real one to make it in, such as ext4's casefold."""
    real = os.environ.get("EXECUTOR_TEST_CASEFOLD")
    with tempfile.TemporaryDirectory(prefix="executor-test-", dir=real or "/var/tmp") as top:
        if real:
            yield Path(top)
            return
        import pytest

        from tests.support import eventually

        if os.geteuid() and not os.access("/dev/fuse", os.W_OK):
            pytest.skip("this machine keeps FUSE for root")

        store, disk = Path(top, "store"), Path(top, "disk")
        store.mkdir()
        disk.mkdir()
        with subprocess.Popen([sys.executable, "-I", __file__, store, disk]) as server:
            try:
                assert eventually(lambda: disk.is_mount() or server.poll() is not None) and disk.is_mount()
                (disk / "Project").mkdir()
                yield disk / "Project"
            finally:
                subprocess.run(["fusermount3", "-uz", disk], check=False)
                server.kill()


def _fold(name):
    return unicodedata.normalize("NFD", name).casefold()


def _serve(store, disk):
    import mfusepy

    def real(path):
        place = store
        for name in filter(None, path.split("/")):
            if not os.path.lexists(f"{place}/{name}"):
                with suppress(OSError):
                    name = next((each for each in os.listdir(place) if _fold(each) == _fold(name)), name)
            place = f"{place}/{name}"
        return place

    class Disk(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            status = os.fstat(fh) if path is None else os.lstat(real(path))
            fields = {
                name: getattr(status, f"st_{name}") for name in ("mode", "ino", "nlink", "uid", "gid", "size")
            }
            fields |= {name: getattr(status, f"st_{name}_ns") for name in ("atime", "mtime", "ctime")}
            return {f"st_{name}": value for name, value in fields.items()}

        def readdir(self, path, fh):
            return [(entry.name, {"st_ino": entry.inode()}, 0) for entry in os.scandir(real(path))]

        def create(self, path, mode, flags):
            return os.open(real(path), os.O_RDWR | os.O_CREAT | flags & os.O_EXCL, mode)

        def open(self, path, flags):
            return os.open(real(path), flags)

        def read(self, path, size, offset, fh):
            return os.pread(fh, size, offset)

        def write(self, path, data, offset, fh):
            return os.pwrite(fh, data, offset)

        def rename(self, old, new):
            source, target = real(old), real(new)
            if source == target:
                target = f"{os.path.dirname(source)}/{os.path.basename(new)}"
            os.rename(source, target)

        def release(self, path, fh):
            os.close(fh)

        def truncate(self, path, length, fh=None):
            os.truncate(real(path), length)

        def utimens(self, path, times=None):
            os.utime(real(path), ns=times, follow_symlinks=False)

        def chmod(self, path, mode):
            os.chmod(real(path), mode)

        def chown(self, path, uid, gid):
            os.lchown(real(path), uid, gid)

        def mkdir(self, path, mode):
            os.mkdir(real(path), mode)

        def rmdir(self, path):
            os.rmdir(real(path))

        def unlink(self, path):
            os.unlink(real(path))

        def readlink(self, path):
            return os.readlink(real(path))

        def symlink(self, path, target):
            os.symlink(target, real(path))

        def link(self, path, existing):
            os.link(real(existing), real(path))

    uncached = {"entry_timeout": 0, "attr_timeout": 0, "negative_timeout": 0}
    mfusepy.FUSE(Disk(), disk, foreground=True, nothreads=True, use_ino=True, **uncached)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
