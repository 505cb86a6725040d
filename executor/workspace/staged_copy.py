"""The rest of the repository, for a workspace that is one of its subfolders.

Git needs the other tracked files, or it takes them for deleted. They are made from the git folder alone, which the
sandbox can read anyway. So nothing untracked comes with them, and `git commit -a` finds no change among them.
"""

import json
import os
import re
import shutil
import stat
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from executor.git.index import SUBMODULE
from executor.git.objects import ObjectReader, with_alternates
from executor.git.repository import Repository, open_regular, read_regular
from executor.guest import files
from executor.util.files import write_atomically
from executor.util.locks import locked
from executor.util.paths import is_within
from executor.workspace.git_folder import OutsideGit
from executor.workspace.scratch import remove_tree
from executor.workspace.state import workspace_state

# Past either, the sandbox does without the repository.
MOST_FILES, MOST_BYTES = 200_000, 2 << 30

_RECORD = "staged-v1.json"
_LARGEST_BLOB = 256 << 20
# A reader bounds its work, and keeps all that it has read.
_BYTES_PER_READER = 32 << 20
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\noid sha256:([0-9a-f]{64})\n")
# Husky's hooks are ignored files, which `core.hooksPath` names.
_HUSKY = ".husky/_"


class _File(NamedTuple):
    mode: int
    name: str
    # As git last saw the real file. Where both match, git reads no content.
    size: int
    mtime_ns: int


def _staged(repository: Repository, workspace: str) -> dict[str, _File]:
    inside = os.path.relpath(workspace, repository.top)
    found = {}
    for entry in repository.index():
        path = os.fsdecode(entry.path)
        is_plain = {"", ".", "..", ".git"}.isdisjoint(path.lower().split("/")) and not is_within(path, inside)
        if is_plain and entry.name and entry.stage in (0, 2) and not entry.skips_worktree:
            found[path] = _File(entry.mode, entry.name.hex(), entry.size, entry.mtime_ns)
    return found


def _fits(staged: dict[str, _File], slack: int = 1) -> bool:
    return (
        len(staged) <= slack * MOST_FILES and sum(file.size for file in staged.values()) <= slack * MOST_BYTES
    )


def can_be_copied(workspace: str, git: OutsideGit) -> bool:
    if os.path.exists(os.path.join(workspace_state(workspace, create=False), _RECORD)):
        return True
    return _fits(_staged(Repository.around(git.top, (git.folder,)), workspace))


class StagedCopy:
    """It lasts from one sandbox to the next, and no sandbox can write to it."""

    def __init__(self, workspace: str, top: str, visible: tuple[str, ...], state_folder: str) -> None:
        """`visible` are the host's folders that the sandbox can read."""
        self._workspace = workspace
        self._top = top
        self._visible = visible
        self._record = os.path.join(state_folder, _RECORD)
        self.folder = os.path.join(state_folder, "staged")
        self._git_folder = self._repository().git_folder
        self._stamp: object = ()

    def _repository(self) -> Repository:
        return Repository.around(self._top, self._visible)

    def _index_stamp(self) -> list[int | str]:
        with suppress(OSError):
            status = os.lstat(f"{self._git_folder}/index")
            return [status.st_ino, status.st_size, status.st_ctime_ns, *self._visible]
        return []

    def refresh(self) -> set[str]:
        """Follow the index. Gives the paths, from the top, of which it now has another version."""
        if (stamp := self._index_stamp()) == self._stamp:
            return set()
        with locked(self._record + ".lock"):
            recorded, shown = self._load()
            changed: set[str] = set()
            if not stamp or recorded != stamp:
                changed = self._update(shown, stamp)
            self._copy_pointers()
        self._stamp = stamp
        return changed

    def _load(self) -> tuple[object, dict[str, _File]]:
        try:
            record = json.loads(files.read_or_empty(self._record))
            if record["top"] == self._top and os.path.isdir(self.folder):
                return record["index"], {path: _File(*file) for path, file in record["files"].items()}
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        # The folder itself may be mounted in another sandbox.
        os.makedirs(self.folder, exist_ok=True)
        os.chmod(self.folder, 0o755)
        for name in os.listdir(self.folder):
            _remove(os.path.join(self.folder, name))
        return None, {}

    def _update(self, shown: dict[str, _File], stamp: object) -> set[str]:
        repository = self._repository()
        staged = _staged(repository, self._workspace)
        if not _fits(staged, slack=2):
            # No repository grows so fast, but a command can write any index.
            return set()
        # A kill from here on leaves no record, and the next sandbox starts afresh.
        with suppress(FileNotFoundError):
            os.unlink(self._record)
        for path in shown.keys() - staged.keys():
            with suppress(OSError):
                _remove(self._place(path))
        wanted = {path: file for path, file in staged.items() if shown.get(path) != file}
        missing = self._write_all(wanted, repository)
        written = staged | {path: staged[path]._replace(size=-1) for path in missing}
        record = {"top": self._top, "index": stamp, "files": written}
        write_atomically(self._record, json.dumps(record).encode())
        versions = [{(path, file.mode, file.name) for path, file in each.items()} for each in (shown, staged)]
        return {path for path, _, _ in versions[0] ^ versions[1]}

    def _stores(self, repository: Repository) -> list[str]:
        """The sandbox can write `alternates`, and links, which must not show it another repository's objects."""

        def is_visible(store: str) -> bool:
            with suppress(OSError), os.scandir(store) as children:
                is_plain = not any(child.is_symlink() for child in children)
                return is_plain and any(is_within(store, folder) for folder in self._visible)
            return False

        return list(filter(is_visible, with_alternates(f"{repository.common_folder}/objects")))

    def _write_all(self, wanted: dict[str, _File], repository: Repository) -> set[str]:
        """Gives those that could not be made."""
        stores, pending, missing = self._stores(repository), sorted(wanted.items(), reverse=True), set()
        room = MOST_BYTES
        while pending:
            with closing(ObjectReader(stores, len(pending[-1][1].name) // 2, None, _LARGEST_BLOB)) as reader:
                until = room - _BYTES_PER_READER
                while pending and room > until:
                    path, file = pending.pop()
                    content = b"" if file.mode == SUBMODULE else reader.blob(bytes.fromhex(file.name))
                    room -= len(content or b"") + 1024
                    try:
                        if content is None or room < -MOST_BYTES:
                            missing.add(path)
                            self._write_stand_in(path, file)
                        else:
                            self._write(path, file, content, repository)
                    except (OSError, ValueError, OverflowError):
                        missing.add(path)
        return missing

    def _write(self, path: str, file: _File, content: bytes, repository: Repository) -> None:
        if file.mode == SUBMODULE:
            self.make_folder(path)
            return
        _remove(place := self._place(path))
        if stat.S_ISLNK(file.mode):
            os.symlink(content, place)
        else:
            with open(place, "xb") as copy:
                if len(content) != file.size and (large := self._lfs_object(content, repository)):
                    with open(large, "rb") as source:
                        shutil.copyfileobj(source, copy)
                else:
                    with_crlf = content.replace(b"\n", b"\r\n") if file.size > len(content) else content
                    copy.write(with_crlf if len(with_crlf) == file.size else content)
                os.fchmod(copy.fileno(), 0o755 if file.mode & stat.S_IXUSR else 0o644)
        os.utime(place, ns=(file.mtime_ns, file.mtime_ns), follow_symlinks=False)

    def _write_stand_in(self, path: str, file: _File) -> None:
        """Git takes it for unchanged, and whatever opens it fails."""
        _remove(place := self._place(path))
        with open(place, "xb") as copy:
            copy.truncate(file.size)
            os.fchmod(copy.fileno(), file.mode & stat.S_IXUSR)
        os.utime(place, ns=(file.mtime_ns, file.mtime_ns))

    def _lfs_object(self, content: bytes, repository: Repository) -> int | None:
        """A descriptor of the file that an LFS pointer stands for."""
        if pointer := _LFS_POINTER.match(content):
            name = pointer[1].decode()
            path = f"{repository.common_folder}/lfs/objects/{name[:2]}/{name[2:4]}/{name}"
            with suppress(OSError):
                return open_regular(path) if os.path.realpath(path) == path else None
        return None

    def _copy_pointers(self) -> None:
        """The untracked files that git itself needs: the way to its folder, and husky's hooks."""
        wanted = {}
        if self._git_folder != f"{self._top}/.git":
            wanted[".git"] = b"gitdir: %b\n" % os.fsencode(self._git_folder)
        if os.path.realpath(husky := f"{self._top}/{_HUSKY}") == husky and os.path.isdir(husky):
            wanted |= {
                f"{_HUSKY}/{name}": read_regular(f"{husky}/{name}", 1 << 16) for name in os.listdir(husky)
            }
        for path, content in wanted.items():
            if read_regular(place := self._place(path)) != content:
                _remove(place)
                write_atomically(place, content)
                os.chmod(place, 0o755)

    def _place(self, path: str) -> str:
        self.make_folder(os.path.dirname(path))
        return os.path.join(self.folder, path)

    def make_folder(self, path: str) -> None:
        """With real folders all the way, whatever links the index has staged there."""
        place = self.folder
        for name in filter(None, path.split("/")):
            place = os.path.join(place, name)
            if os.path.islink(place) or not os.path.isdir(place):
                _remove(place)
                os.mkdir(place)
                os.chmod(place, 0o755)

    def make_mount_points(self, targets: Iterable[str]) -> None:
        """`targets` are folders in the repository."""
        with locked(self._record + ".lock"):
            for target in targets:
                self.make_folder(target.removeprefix(self._top))


def _remove(place: str) -> None:
    if os.path.isdir(place) and not os.path.islink(place):
        remove_tree(place)
    else:
        with suppress(FileNotFoundError):
            os.unlink(place)
