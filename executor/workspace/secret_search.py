"""Which of the workspace's files hold a secret in their content, found with as little reading as can be."""

import os
import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from hashlib import blake2b

from executor.guest import files
from executor.secrets.detection import DEPENDENCY_FOLDERS
from executor.secrets.files import has_secret
from executor.util.files import write_atomically
from executor.workspace.committed import Committed
from executor.workspace.tree import Tree
from executor.workspace.tree.entry import is_recent, unpack

# A larger file is data, and only its start is searched.
LARGEST_SEARCHED = 8 << 20
_START_BYTES = 256 << 10
_SNIFF_BYTES = 16 << 10
# Of a file that has grown, this much of the old end is searched again.
_OVERLAP_BYTES = 16 << 10
# Fewer files are quicker to search than git's index is to read.
_FEW = 64

# Raise this when the rules find more, so that every file is judged again.
_HEADER = b"clean 1\n"
_KEY_BYTES = 8

# Other people's code, and caches. What looks like a secret there is public.
_PASSED_FOLDERS = frozenset(map(os.fsencode, DEPENDENCY_FOLDERS)) | frozenset(
    b".git .hg .svn vendor bower_components Pods .yarn .pnpm-store .venv .tox .nox conda-meta __pycache__ "
    b".mypy_cache .ruff_cache .pytest_cache .hypothesis".split()
)
_PASSED_PATH = re.compile(
    rb"(?:^|/)(?:\.terraform/(?:modules|providers)|pkg/mod|registry/src|lib/python3[.\d]*)/"
)
_BINARY_ENDINGS = frozenset(
    b"png jpg jpeg gif webp ico pdf woff woff2 ttf otf mp3 mp4 wav zip gz xz bz2 zst jar whl class pyc o a so dll exe "
    b"rlib rmeta wasm mo npy parquet db sqlite sqlite3 "
    b"db-wal db-shm sqlite-wal sqlite-shm sqlite3-wal sqlite3-shm".split()
)


class SecretSearch:
    """Remembers the stamps of the files that hold none, also from one sandbox to the next."""

    def __init__(self, tree: Tree, state_folder: str, visible: Iterable[str] = ()) -> None:
        self._tree = tree
        self._path = os.path.join(state_folder, "clean-files")
        self.committed = Committed(tree, visible)
        self._is_first = True
        self._searched_folders: dict[bytes, bool] = {}
        # Path -> the length and hash of a long text that held no secret. A job's log grows all the time.
        self._clean_starts: dict[bytes, tuple[int, int]] = {}

    def read(self, path: bytes, limit: int) -> bytes | None:
        try:
            with self._tree.folders() as folders, folders.reading(path) as descriptor:
                return os.pread(descriptor, min(limit, os.fstat(descriptor).st_size), 0)
        except OSError:
            return None

    def searches(self, path: bytes) -> bool:
        folder, _, name = path.rpartition(b"/")
        is_searched = self._searched_folders.get(folder)
        if is_searched is None:
            is_passed = not _PASSED_FOLDERS.isdisjoint(folder.split(b"/")) or _PASSED_PATH.search(
                folder + b"/"
            )
            is_searched = self._searched_folders[folder] = not is_passed
        _, dot, ending = name.rpartition(b".")
        return is_searched and not (dot and ending in _BINARY_ENDINGS)

    def find(self, paths: Collection[bytes]) -> set[bytes]:
        """Those of these plain files that hold a secret, or cannot be read. The first call names all there are."""
        stamps = {path: stamp for path in paths if (stamp := self._tree.stamp(path))}
        unmodified = self.committed.unmodified(stamps) if len(stamps) > _FEW else ()
        keys = {
            path: blake2b(stamp + path, digest_size=_KEY_BYTES).digest()
            for path, stamp in stamps.items()
            if path not in unmodified
        }
        remembered = self._load() if self._is_first else set()
        unknown = sorted(path for path, key in keys.items() if key not in remembered)
        now = time.time_ns()
        found = self.search(unknown)
        # A second write within the clock's tick would leave the same stamp.
        clean = {
            keys[path]
            for path in unknown
            if path not in found and not is_recent(unpack(stamps[path]).ctime_ns, now)
        }
        # The memory only saves time.
        with suppress(OSError):
            if self._is_first and (kept := clean | remembered.intersection(keys.values())) != remembered:
                write_atomically(self._path, _HEADER + b"".join(kept))
            elif not self._is_first and len(clean) > _FEW:
                write_atomically(self._path, _HEADER + b"".join(self._load() | clean))
        self._is_first = False
        return found

    def _load(self) -> set[bytes]:
        stored = files.read_or_empty(self._path)
        if not stored.startswith(_HEADER):
            return set()
        return {stored[at : at + _KEY_BYTES] for at in range(len(_HEADER), len(stored), _KEY_BYTES)}

    def search(self, paths: Iterable[bytes]) -> set[bytes]:
        """As `find`, but it reads each of them."""
        found = set()
        with self._tree.folders() as folders:
            for path in paths:
                try:
                    with folders.reading(path) as descriptor:
                        if self._has_secret(path, _searched_part(descriptor)):
                            found.add(path)
                except OSError:
                    found.add(path)
        return found

    def _has_secret(self, path: bytes, content: bytes) -> bool:
        length, digest = self._clean_starts.pop(path, (0, 0))
        part = content
        if length and hash(content[:length]) == digest:
            # The first lines tell the encoding, and a table's columns.
            cut = max(content.rfind(b"\n", 0, length - _OVERLAP_BYTES), 0)
            part = (
                content if b"\0" in content[:64] else content[: content.find(b"\n") + 1] + content[cut + 1 :]
            )
        if has_secret(os.fsdecode(path), part):
            return True
        if len(content) > 4 * _OVERLAP_BYTES and not self._is_first:
            self._clean_starts[path] = len(content), hash(content)
        return False


def _searched_part(descriptor: int) -> bytes:
    start = os.pread(descriptor, _SNIFF_BYTES, 0)
    # Text in UTF-16 has zeros too, but never four in a row.
    if len(start) < _SNIFF_BYTES or b"\0\0\0\0" in start:
        return start
    size = os.fstat(descriptor).st_size
    return os.pread(descriptor, size if size <= LARGEST_SEARCHED else _START_BYTES, 0)
